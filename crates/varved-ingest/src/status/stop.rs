//! Why a table has stopped, with the commands that mend it.

use varved_core::error::Remedy;
use varved_core::{Error, ErrorKind};

/// An error as the status shows it. Make it once, from the error as it was raised, since this puts the table's location
/// in.
#[derive(Clone)]
pub struct Stop {
    /// The commands in the message are ready to paste.
    pub error: Error,
    /// One command line for each possible answer.
    pub remedies: Vec<String>,
}

impl Stop {
    /// The stop for an error that belongs to no single table.
    pub fn anywhere(error: Error) -> Self {
        Self { error, remedies: vec![reload_command()] }
    }

    /// The stop for an error of the table at this location.
    pub fn at(error: Error, location: &str) -> Self {
        let mut remedies = Vec::new();
        for remedy in error.remedies().iter().filter(|remedy| !remedy.is_inquiry()) {
            let command = remedy.command_line(location);
            if !remedies.contains(&command) {
                remedies.push(command);
            }
        }
        if remedies.is_empty() {
            remedies.push(match error.kind() {
                ErrorKind::Damaged => Remedy::new("repair", &[]).command_line(location),
                _ => reload_command(),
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
