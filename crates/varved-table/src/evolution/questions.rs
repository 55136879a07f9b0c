//! Why a table stops at a change of columns, with one command for each thing that the source may have done.

use varved_core::Error;
use varved_core::config::Settings;
use varved_core::error::Remedy;
use varved_core::schema::{Column, Schema};

/// The most columns that are offered as the old name of a new one.
const MAX_CANDIDATES: usize = 4;

/// An error's message, built sentence by sentence, with the commands that it offers.
struct Question {
    sentences: Vec<String>,
    answers: Vec<Remedy>,
}

impl Question {
    fn new(cause: String) -> Self {
        Self { sentences: vec![cause], answers: Vec::new() }
    }

    fn say(mut self, sentence: impl Into<String>) -> Self {
        self.sentences.push(sentence.into());
        self
    }

    /// Offers `varved alter` with these flags. `lead` says when, or to what end.
    fn offer(mut self, lead: &str, flags: &[&str]) -> Self {
        let answer = Remedy::new("alter", flags);
        self.sentences.push(format!("{lead}, run {answer}"));
        self.answers.push(answer);
        self
    }

    fn offer_to_empty(self, key: &[String]) -> Self {
        self.offer("To give up the stored rows", &["--source-key", &key.join(","), "--empty"])
            .say("Then have the connector take a snapshot")
    }

    /// Says how to make a setting let go of a column.
    fn offer_to_free(self, setting: &str, name: &str) -> Self {
        match setting {
            "partition_by" => self.offer("To end the partitioning by it first", &["--partition-by="]),
            "rollup" => {
                self.say(format!("A `rollup` cannot follow that: have the connector send `{name}` in its old type"))
            }
            _ => self.say(format!("First take `{name}` out of `{setting}`")),
        }
    }

    /// Names the setting that answers such questions without a stop.
    fn in_advance(self, setting: &str) -> Self {
        self.say(format!("The setting `{setting}` answers in advance"))
    }

    fn ask(self) -> Error {
        Error::input(self.sentences.join(". ")).with_remedies(self.answers)
    }
}

/// Each pair is an old name, and the new name that it may have now. `added` is the new name of the first.
pub fn renamed_or_added(pairs: &[(&str, &str)], added: &str) -> Error {
    let mut question = Question::new(format!(
        "column `{added}` has come in the place of `{}`, and the messages do not show whether it is the same column",
        pairs[0].0
    ));
    for (old, new) in pairs.iter().take(MAX_CANDIDATES) {
        question = question
            .offer(&format!("If `{old}` was renamed to `{new}`"), &["--source-renamed", &format!("{old}={new}")]);
    }
    question
        .offer(&format!("If `{added}` is a new column"), &["--source-added", added])
        .in_advance("on_replaced_column")
        .ask()
}

/// `other` stands where a column stood that is excluded, hashed or dropped. `added` is the newer of the two.
pub fn private_column_replaced(private: &str, other: &str, added: &str) -> Error {
    Question::new(format!(
        "column `{other}` has come in the place of `{private}`, whose values are not to be stored in the clear"
    ))
    .say(format!("If it is the same column under another name, add `{other}` to `exclude`"))
    .offer("If it is another column", &["--source-added", added])
    .ask()
}

pub fn unknown_fill(name: &str) -> Error {
    Question::new(format!(
        "column `{name}` was added to rows that existed, and the messages do not show what those hold in it: \
         its default comes from a function, or it is NOT NULL and has none"
    ))
    .offer("To leave them null until an update or a snapshot brings their values", &["--fill-null", name])
    .say(format!("If all hold one value, run it with `--fill {name}=VALUE` instead"))
    .in_advance("on_unknown_default")
    .ask()
}

pub fn unusable_fill(column: &Column) -> Error {
    let name = &column.name;
    Question::new(format!("the value for the older rows of `{name}` is no {}", column.kind))
        .offer("To leave them null", &["--fill-null", name])
        .say(format!("To give another value, run it with `--fill {name}=VALUE` instead"))
        .ask()
}

pub fn returned(name: &str) -> Error {
    Question::new(format!("column `{name}` left the records and has come back, and they have no positions to show why"))
        .offer("If it was dropped and added again", &["--source-added", name])
        .offer("If older records were sent again", &["--source-kept", name])
        .in_advance("on_returning_column")
        .ask()
}

pub fn type_changed(settings: &Settings, table: &Schema, old: &Column, new: &Column) -> Error {
    let name = &old.name;
    let question = Question::new(format!(
        "column `{name}` changed from {} to {}, and neither type holds the other's values",
        old.kind, new.kind
    ));
    if let Some(setting) = setting_that_names(settings, name).filter(|setting| *setting != "key") {
        return question.offer_to_free(setting, name).ask();
    }
    let question = question.offer("To store both as text", &["--as-text", name]);
    if table.key.contains(name) {
        return question.offer_to_empty(&table.key).ask();
    }
    question
        .offer("To give up its stored values and take the new type", &["--source-added", name])
        .offer("To stop storing it", &["--drop", name])
        .ask()
}

pub fn key_respelled(table: &Schema, old: &Column) -> Error {
    Question::new(format!(
        "key column `{}` changed from {} to text, and the source may spell the stored keys otherwise than the table",
        old.name, old.kind
    ))
    .offer_to_empty(&table.key)
    .ask()
}

pub fn ordering_became_text(old: &Column) -> Error {
    Question::new(format!("column `{}` would change from {} to text, which sorts in another order", old.name, old.kind))
        .offer_to_free("ordering_field", &old.name)
        .ask()
}

pub fn key_changed(table: &Schema, key: &[String]) -> Error {
    let mut question =
        Question::new(format!("the key changed from ({}) to ({})", table.key.join(", "), key.join(", ")));
    let mut changed = table.key.iter().zip(key).filter(|(old, new)| old != new);
    if key.iter().all(|name| table.index_of(name).is_some()) {
        question = question.offer("To keep the rows under the new key", &["--source-key", &key.join(",")]);
    } else if let Some((old, new)) = changed.next()
        && changed.next().is_none()
        && table.key.len() == key.len()
    {
        question = question.offer(&format!("If `{old}` was renamed"), &["--source-renamed", &format!("{old}={new}")]);
    }
    question.offer_to_empty(key).ask()
}

pub fn key_does_not_serve(key: &[String]) -> Error {
    Question::new(format!("the stored rows do not each have a key ({}) of their own", key.join(", ")))
        .offer_to_empty(key)
        .ask()
}

/// The setting that needs a column under its present name, if any does.
pub fn setting_that_names(settings: &Settings, name: &str) -> Option<&'static str> {
    let uses = [
        ("partition_by", settings.partition_fields().iter().any(|field| field.column == name)),
        ("ordering_field", settings.ordering_field.as_deref() == Some(name)),
        ("rollup", settings.rollup.contains_key(name)),
        ("key", settings.key.iter().any(|key| key == name)),
    ];
    uses.into_iter().find(|(_, is_used)| *is_used).map(|(setting, _)| setting)
}
