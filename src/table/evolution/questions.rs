//! Why a table stops at a change of columns, with one command for each thing that the source may have done.

use crate::config::Settings;
use crate::error::Error;
use crate::schema::{Column, Schema};

/// The most columns that are offered as the old name of a new one.
const MAX_CANDIDATES: usize = 4;

/// Each pair is an old name, and the new name that it may have now. `added` is the new name of the first.
pub fn renamed_or_added(pairs: &[(&str, &str)], added: &str) -> Error {
    let offer = |(old, new): &(&str, &str)| {
        format!("If `{old}` was renamed to `{new}`, run `varved alter TABLE --source-renamed {old}={new}`.")
    };
    let offers: Vec<String> = pairs.iter().take(MAX_CANDIDATES).map(offer).collect();
    Error::input(format!(
        "column `{added}` has come in the place of `{}`, and the messages do not show whether it is the same column. {} \
         If `{added}` is a new column, run `varved alter TABLE --source-added {added}`. \
         The setting `on_replaced_column` answers in advance",
        pairs[0].0,
        offers.join(" ")
    ))
}

/// `other` stands where a column stood that is excluded, hashed or dropped. `added` is the newer of the two.
pub fn private_column_replaced(private: &str, other: &str, added: &str) -> Error {
    Error::input(format!(
        "column `{other}` has come in the place of `{private}`, whose values are not to be stored in the clear. \
         If it is the same column under another name, add `{other}` to `exclude`. \
         If it is another column, run `varved alter TABLE --source-added {added}`"
    ))
}

pub fn unknown_fill(name: &str) -> Error {
    Error::input(format!(
        "column `{name}` was added to rows that existed, and the messages do not show what those hold in it: \
         its default comes from a function, or it is NOT NULL and has none. \
         To leave them null until an update or a snapshot brings their values, run `varved alter TABLE --fill-null {name}`. \
         If all hold one value, run it with `--fill {name}=VALUE` instead. \
         The setting `on_unknown_default` answers in advance"
    ))
}

pub fn unusable_fill(column: &Column) -> Error {
    let name = &column.name;
    Error::input(format!(
        "the value for the older rows of `{name}` is no {}. To leave them null, run `varved alter TABLE --fill-null {name}`. \
         To give another value, run it with `--fill {name}=VALUE` instead",
        column.kind
    ))
}

pub fn returned(name: &str) -> Error {
    Error::input(format!(
        "column `{name}` left the records and has come back, and they have no positions to show why. \
         If it was dropped and added again, run `varved alter TABLE --source-added {name}`. \
         If older records were sent again, run `varved alter TABLE --source-kept {name}`. \
         The setting `on_returning_column` answers in advance"
    ))
}

pub fn type_changed(settings: &Settings, table: &Schema, old: &Column, new: &Column) -> Error {
    let name = &old.name;
    let mut message = format!(
        "column `{name}` changed from {} to {}, and neither type holds the other's values.",
        old.kind, new.kind
    );
    let setting = setting_that_names(settings, name).filter(|setting| *setting != "key");
    if let Some(setting) = setting {
        message += &format!(" {}", free_it(setting, name));
    } else if table.key.contains(name) {
        message +=
            &format!(" To store both as text, run `varved alter TABLE --as-text {name}`. {}", empty_it(&table.key));
    } else {
        message += &format!(
            " To store both as text, run `varved alter TABLE --as-text {name}`. \
             To give up its stored values and take the new type, run `varved alter TABLE --source-added {name}`. \
             To stop storing it, run `varved alter TABLE --drop {name}`"
        );
    }
    Error::input(message)
}

pub fn key_respelled(table: &Schema, old: &Column) -> Error {
    Error::input(format!(
        "key column `{}` changed from {} to text, and the source may spell the stored keys otherwise than the table. {}",
        old.name,
        old.kind,
        empty_it(&table.key)
    ))
}

pub fn ordering_became_text(old: &Column) -> Error {
    Error::input(format!(
        "column `{}` would change from {} to text, which sorts in another order. {}",
        old.name,
        old.kind,
        free_it("ordering_field", &old.name)
    ))
}

pub fn key_changed(table: &Schema, key: &[String]) -> Error {
    let mut message = format!("the key changed from ({}) to ({}).", table.key.join(", "), key.join(", "));
    let mut changed = table.key.iter().zip(key).filter(|(old, new)| old != new);
    if key.iter().all(|name| table.index_of(name).is_some()) {
        let columns = key.join(",");
        message += &format!(" To keep the rows under the new key, run `varved alter TABLE --source-key {columns}`.");
    } else if let (Some((old, new)), None) = (changed.next(), changed.next())
        && table.key.len() == key.len()
    {
        message += &format!(" If `{old}` was renamed, run `varved alter TABLE --source-renamed {old}={new}`.");
    }
    Error::input(format!("{message} {}", empty_it(key)))
}

pub fn key_does_not_serve(key: &[String]) -> Error {
    Error::input(format!("the stored rows do not each have a key ({}) of their own. {}", key.join(", "), empty_it(key)))
}

fn empty_it(key: &[String]) -> String {
    format!(
        "To give up the stored rows, run `varved alter TABLE --source-key {} --empty`, and have the connector take a snapshot",
        key.join(",")
    )
}

fn free_it(setting: &str, name: &str) -> String {
    match setting {
        "partition_by" => "First end the partitioning by it, with `varved alter TABLE --partition-by=`".into(),
        "rollup" => format!("A `rollup` cannot follow that: have the connector send `{name}` in its old type"),
        _ => format!("First take `{name}` out of `{setting}`"),
    }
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
