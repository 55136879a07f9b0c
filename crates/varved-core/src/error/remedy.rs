//! Commands that mend a stopped table.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A `varved` command on the table that has failed. The code that fails does not know where that table is, so a
/// message shows the word TABLE until [`Error::located`](super::Error::located) puts the location in.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remedy {
    command: String,
    arguments: Vec<String>,
    /// Whether it only shows more of the cause, and changes nothing.
    is_inquiry: bool,
}

impl Remedy {
    /// `command` is what comes before the table, such as `redirect cancel`.
    pub fn new(command: &str, arguments: &[&str]) -> Self {
        let arguments = arguments.iter().map(|&argument| argument.into()).collect();
        Self { command: command.into(), arguments, is_inquiry: false }
    }

    /// A command that shows more of the cause.
    pub fn inquiry(command: &str) -> Self {
        Self { is_inquiry: true, ..Self::new(command, &[]) }
    }

    /// Moves partitions to these offsets.
    pub fn seek_to(offsets: impl IntoIterator<Item = (i32, i64)>) -> Self {
        let flags =
            offsets.into_iter().flat_map(|(partition, offset)| ["--to".into(), format!("{partition}:{offset}")]);
        Self { arguments: flags.collect(), ..Self::new("seek", &[]) }
    }

    pub fn seek_to_earliest() -> Self {
        Self::new("seek", &["--earliest"])
    }

    pub fn skip_record(partition: i32, offset: i64) -> Self {
        Self::seek_to([(partition, offset.saturating_add(1))])
    }

    pub fn is_inquiry(&self) -> bool {
        self.is_inquiry
    }

    /// The line to paste into a shell, for the table at this location.
    pub fn command_line(&self, location: &str) -> String {
        let mut words = vec!["varved".to_string(), self.command.clone(), shell_quoted(location)];
        words.extend(self.arguments.iter().map(|argument| shell_quoted(argument)));
        words.join(" ")
    }
}

/// Shows the command as a message quotes it: in backticks, and with TABLE for the location.
impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", self.command_line("TABLE"))
    }
}

fn shell_quoted(word: &str) -> String {
    let is_plain = word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-./:@=,".contains(&byte));
    if is_plain && !word.is_empty() { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_nothing_more_into_a_command() {
        let line = |arguments| Remedy::new("alter", arguments).command_line("lake/t");
        assert_eq!(line(&["--rename", "a=b"]), "varved alter lake/t --rename a=b");
        assert_eq!(line(&["--type", "v=decimal(9,2)"]), "varved alter lake/t --type 'v=decimal(9,2)'");
        assert_eq!(line(&["it's; echo"]), r"varved alter lake/t 'it'\''s; echo'");
        assert_eq!(Remedy::skip_record(1, 4).command_line("lake/t"), "varved seek lake/t --to 1:5");
    }
}
