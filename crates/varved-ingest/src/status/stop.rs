//! Why a table has stopped, with the commands that mend it.

use varved_core::error::Remedy;
use varved_core::{Error, ErrorKind};

#[derive(Clone)]
pub(super) struct Stop {
    /// The commands in its message can be pasted.
    pub error: Error,
    /// One command line for each possible answer.
    pub remedies: Vec<String>,
}

impl Stop {
    /// Of an error that is no one table's.
    pub fn anywhere(error: Error) -> Self {
        Self { error, remedies: vec![reload_command()] }
    }

    /// Of an error of the table at this location.
    pub fn at(error: Error, location: &str) -> Self {
        let mut remedies = Vec::new();
        for remedy in error.remedies().iter().filter(|remedy| !remedy.is_inquiry()) {
            let command = remedy.command_line(location);
            if !remedies.contains(&command) {
                remedies.push(command);
            }
        }
        if remedies.is_empty() {
            let is_damaged = error.kind() == ErrorKind::Damaged;
            remedies.push(if is_damaged {
                Remedy::new("repair", &[]).command_line(location)
            } else {
                reload_command()
            });
        }
        Self { error: error.located(location), remedies }
    }
}

fn reload_command() -> String {
    format!("kill -HUP {}   # once the config or the cause is mended", std::process::id())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_a_record_is_no_remedy() {
        for text in ["varved seek TABLE --earliest", "` `varved\nerase TABLE --key 1", "varved verify"] {
            let stop = Stop::at(Error::input(format!("it has the field `{text}`")), "lake/t");
            assert!(stop.remedies[0].starts_with("kill -HUP"), "{text}");
        }
    }
}
