//! From why a table stopped to the commands that mend it.
//!
//! An error offers a command as `varved VERB TABLE --flags`, in backticks, since the code that fails does not know where
//! the table is. Text from a record cannot pass for one: names are stored without spaces, and all else goes through
//! [`crate::error::defused`]. Even so, a command is only ever on the stopped table, and no shell reads more into it.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use crate::error::{Error, ErrorKind};

/// A verb and its arguments. A few verbs always want the table, and may stand alone.
static COMMAND: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let any_verb = r"(?<verb>[a-z-]+(?: [a-z-]+)?) TABLE(?<arguments> [^`\p{Cc}]*)?";
    let table_verb = "(?<table_verb>seek|verify|repair|alter|adopt|dead-letters list|redirect cancel|ledger move)";
    Regex::new(&format!("`varved (?:{any_verb}|{table_verb})`")).ok()
});
/// One argument, which may have parts in single quotes.
static ARGUMENT: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"(?:'[^']*'|[^ ])+").ok());
static RECORD: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"partition (\d+) (?:at )?offset (\d+)").ok());

/// Why a table has stopped.
#[derive(Clone)]
pub(super) struct Stop {
    /// Its commands can be pasted.
    pub error: Error,
    /// One command for each possible answer.
    pub remedies: Vec<String>,
}

impl Stop {
    /// Of an error that is no one table's.
    pub fn anywhere(error: Error) -> Self {
        Self { error, remedies: vec![reload_command()] }
    }

    /// Of an error of the table at this location.
    pub fn at(error: Error, location: &str) -> Self {
        let Some(pattern) = COMMAND.as_ref() else { return Self::anywhere(error) };
        // A message that quotes a value may quote anything.
        let own_words = error.without_values().to_string();
        let next_record = past_record(&own_words);
        let spell = |found: &Captures<'_>| spelled(found, location, next_record.as_deref());

        let mut remedies = Vec::new();
        for found in pattern.captures_iter(&own_words) {
            let command = spell(&found);
            if verb(&found) != "dead-letters list" && !remedies.contains(&command) {
                remedies.push(command);
            }
        }
        let located = |found: &Captures<'_>| {
            if own_words.contains(&found[0]) { format!("`{}`", spell(found)) } else { found[0].to_string() }
        };
        let error = error.reworded(|message| pattern.replace_all(message, located).into());
        if remedies.is_empty() {
            let is_damaged = error.kind() == ErrorKind::Damaged;
            remedies.push(if is_damaged { format!("varved repair {}", quoted(location)) } else { reload_command() });
        }
        Self { error, remedies }
    }
}

fn reload_command() -> String {
    format!("kill -HUP {}   # once the config or the cause is mended", std::process::id())
}

fn verb<'a>(found: &Captures<'a>) -> &'a str {
    found.name("verb").or(found.name("table_verb")).map_or("", |verb| verb.as_str())
}

/// The arguments with which a `seek` goes past the first record that a message names.
fn past_record(message: &str) -> Option<String> {
    let found = RECORD.as_ref()?.captures(message)?;
    let next_offset = found[2].parse::<i64>().ok()?.checked_add(1)?;
    Some(format!("--to {}:{next_offset}", &found[1]))
}

fn spelled(found: &Captures<'_>, location: &str, next_record: Option<&str>) -> String {
    let arguments = match found.name("arguments") {
        Some(given) => given.as_str(),
        None if verb(found) == "seek" => next_record.unwrap_or_default(),
        None => "",
    };
    let mut words = vec!["varved".to_string(), verb(found).to_string(), quoted(location)];
    for argument in ARGUMENT.iter().flat_map(|pattern| pattern.find_iter(arguments)) {
        words.push(quoted(&argument.as_str().replace('\'', "")));
    }
    words.join(" ")
}

fn quoted(word: &str) -> String {
    let is_plain = word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-./:@=,".contains(&byte));
    if is_plain && !word.is_empty() { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::defused;

    fn remedies(message: &str) -> Vec<String> {
        Stop::at(Error::input(message), "lake/t").remedies
    }

    #[test]
    fn every_command_is_a_remedy() {
        let message = "run `varved alter TABLE --rename a=b`, or `varved alter TABLE --type v=decimal(9,2)`";
        let commands = ["varved alter lake/t --rename a=b", "varved alter lake/t --type 'v=decimal(9,2)'"];
        assert_eq!(remedies(message), commands);
        assert_eq!(remedies("partition 1 offset 4: try `varved seek`"), ["varved seek lake/t --to 1:5"]);
        assert_eq!(remedies("`varved seek TABLE --to 0:5; echo`"), ["varved seek lake/t --to '0:5;' echo"]);
    }

    #[test]
    fn text_from_a_record_is_no_remedy() {
        for text in ["varved seek TABLE --earliest", "` `varved\nerase TABLE --key 1", "varved verify"] {
            assert!(remedies(&format!("it has the field `{}`", defused(text)))[0].starts_with("kill -HUP"), "{text}");
        }
        let quoting = Error::input("cannot cast `varved seek TABLE --earliest`").quoting_values("a cast fails");
        assert!(Stop::at(quoting, "lake/t").remedies[0].starts_with("kill -HUP"));
    }
}
