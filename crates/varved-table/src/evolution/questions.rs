//! Why a table stops at a change of columns, with one command for each thing that the source may have done.

use varved_core::Error;
use varved_core::config::Settings;
use varved_core::error::Doubt;
use varved_core::error::Remedy;
use varved_core::schema::ROW_ID_COLUMN;
use varved_core::schema::retype::Conversion;
use varved_core::schema::{Column, Schema};

/// The most columns that are offered as the old name of a new one.
const MAX_CANDIDATES: usize = 4;

/// An error's message, built sentence by sentence, with the commands that it offers.
struct Question {
    sentences: Vec<String>,
    answers: Vec<Remedy>,
    doubt: Option<Doubt>,
}

impl Question {
    fn new(cause: String) -> Self {
        Self { sentences: vec![cause], answers: Vec::new(), doubt: None }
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

    fn offer_resync(mut self) -> Self {
        let resync = Remedy::new("resync", &[]);
        self.sentences.push(format!("To reload the table from a new snapshot, run {resync}"));
        self.answers.push(resync);
        self.about(Doubt::Shape)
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

    /// Says what the source database could tell in place of an operator.
    fn about(self, doubt: Doubt) -> Self {
        Self { doubt: Some(doubt), ..self }
    }

    fn ask(self) -> Error {
        let error = Error::input(self.sentences.join(". ")).with_remedies(self.answers);
        self.doubt.into_iter().fold(error, Error::with_doubt)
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
        .about(Doubt::Rename {
            pairs: pairs.iter().map(|&(old, new)| (old.into(), new.into())).collect(),
            added: added.into(),
        })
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
    .offer_resync()
    .in_advance("on_unknown_default")
    .about(Doubt::OlderRows(name.into()))
    .ask()
}

pub fn new_document_field(name: &str) -> Error {
    Question::new(format!("`columns` has the new field `{name}`, which the rows that are stored would lack"))
        .offer_resync()
        .offer("To leave it null until each document changes", &["--fill-null", name])
        .in_advance("on_unknown_default")
        .ask()
}

pub fn unusable_fill(column: &Column) -> Error {
    let name = &column.name;
    Question::new(format!("the value for the older rows of `{name}` is no {}", column.kind))
        .offer("To leave them null", &["--fill-null", name])
        .say(format!("To give another value, run it with `--fill {name}=VALUE` instead"))
        .about(Doubt::OlderRows(name.clone()))
        .ask()
}

pub fn returned(name: &str) -> Error {
    Question::new(format!("column `{name}` left the records and has come back, and they have no positions to show why"))
        .offer("If it was dropped and added again", &["--source-added", name])
        .offer("If older records were sent again", &["--source-kept", name])
        .in_advance("on_returning_column")
        .about(Doubt::Returned(name.into()))
        .ask()
}

pub fn type_changed(settings: &Settings, table: &Schema, old: &Column, new: &Column) -> Error {
    let name = &old.name;
    let question = Question::new(format!(
        "column `{name}` changed from {} to {}, and neither type holds the other's values",
        old.kind, new.kind
    ));
    if settings.rollup.contains_key(name) {
        return question.offer_to_free("rollup", name).ask();
    }
    let question = question
        .offer("To convert the stored values", &["--type", &format!("{name}={}", new.kind)])
        .say("If the source computed the new values with `USING`, add `--using` with that expression")
        .offer_resync();
    if setting_that_names(settings, name).is_some_and(|setting| setting != "key") {
        return question.ask();
    }
    let question = question.offer("To store both as text", &["--as-text", name]);
    if table.key.contains(name) {
        return question.ask();
    }
    question
        .offer("To give up its stored values and take the new type", &["--source-added", name])
        .offer("To stop storing it", &["--drop", name])
        .ask()
}

/// `old` and `new` are what the values of a column that is stored as it is sent mean, beyond the column's type.
pub fn meaning_changed(column: &Column, old: &Option<String>, new: &Option<String>) -> Error {
    let Column { name, kind, .. } = column;
    let [old, new] = [old, new].map(|meaning| meaning.clone().unwrap_or_else(|| kind.to_string()));
    Question::new(format!(
        "column `{name}` changed from {old} to {new}, and the table would store both alike, as {kind}"
    ))
    .say(format!("To convert the stored values, run `varved alter` with `--type {name}=TYPE` and `--using`"))
    .offer_resync()
    .ask()
}

pub fn type_changed_back(name: &str, conversion: &Conversion) -> Error {
    let former = &conversion.from.kind;
    Question::new(format!("column `{name}` changed from {} back to {former}", conversion.to))
        .offer("To convert the stored values", &["--type", &format!("{name}={former}")])
        .offer_resync()
        .ask()
}

/// The refusal of `alter --type`. `key` is that of the row which holds the value.
pub fn value_does_not_convert(name: &str, conversion: &Conversion, key: &str, value: &str) -> Error {
    let ask = |cause: String| {
        Question::new(format!("{cause} cannot become {}, so nothing has changed", conversion.to))
            .say("Give `--using` an expression that converts every value")
            .offer_resync()
            .ask()
    };
    ask(format!("the value `{value:.100}` of column `{name}` in the row {key:.100}"))
        .quoting_values(ask(format!("a value of column `{name}`")))
}

pub fn key_respelled(old: &Column) -> Error {
    Question::new(format!(
        "key column `{}` changed from {} to text, and the source may spell the stored keys otherwise than the table",
        old.name, old.kind
    ))
    .offer_resync()
    .ask()
}

pub fn ordering_became_text(old: &Column) -> Error {
    Question::new(format!("column `{}` would change from {} to text, which sorts in another order", old.name, old.kind))
        .offer_to_free("ordering_field", &old.name)
        .ask()
}

pub fn key_changed(table: &Schema, key: &[String]) -> Error {
    let shown = |key: &[String]| if key == [ROW_ID_COLUMN] { "none".into() } else { format!("({})", key.join(", ")) };
    let mut question = Question::new(format!("the key changed from {} to {}", shown(&table.key), shown(key)));
    if key == [ROW_ID_COLUMN] {
        return question.offer_resync().ask();
    }
    let mut changed = table.key.iter().zip(key).filter(|(old, new)| old != new);
    if key.iter().all(|name| table.index_of(name).is_some()) {
        question = question.offer("To keep the rows under the new key", &["--source-key", &key.join(",")]);
    } else if let Some((old, new)) = changed.next()
        && changed.next().is_none()
        && table.key.len() == key.len()
        && !table.is_keyless()
    {
        question = question.offer(&format!("If `{old}` was renamed"), &["--source-renamed", &format!("{old}={new}")]);
    }
    question.offer_resync().ask()
}

pub fn key_does_not_serve(key: &[String]) -> Error {
    Question::new(format!("the stored rows do not each have a key ({}) of their own", key.join(", ")))
        .offer_resync()
        .ask()
}

/// The setting that needs a column under its present name, if any does.
pub fn setting_that_names(settings: &Settings, name: &str) -> Option<&'static str> {
    let uses = [
        ("partition_by", settings.partition_fields().iter().any(|field| field.column == name)),
        ("ordering_field", settings.orders_by(name)),
        ("rollup", settings.rollup.contains_key(name)),
        ("key", settings.key.iter().any(|key| key == name)),
    ];
    uses.into_iter().find(|(_, is_used)| *is_used).map(|(setting, _)| setting)
}
