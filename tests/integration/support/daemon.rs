//! A `varved run` in the background, which logs to the file `log`.

use std::process::{Child, Command, Stdio};

use super::Lake;

pub struct Daemon(Child);

impl Daemon {
    pub fn start(lake: &Lake) -> Self {
        Self::logging_to(lake, "log")
    }

    pub fn logging_to(lake: &Lake, file: &str) -> Self {
        let log = std::fs::File::create(lake.path(file)).unwrap();
        Self(lake.command(&["run", "--config", "varved.toml"]).stderr(Stdio::from(log)).spawn().unwrap())
    }

    /// Any command, with the same log.
    pub fn spawn(lake: &Lake, command: &mut Command) -> Self {
        Self(command.stderr(std::fs::File::create(lake.path("log")).unwrap()).spawn().unwrap())
    }

    /// Any other command line that does not end by itself.
    pub fn running(lake: &Lake, line: &str) -> Self {
        Self(lake.command(&line.split(' ').collect::<Vec<_>>()).spawn().unwrap())
    }

    pub fn signal(&self, name: &str) {
        let line = format!("kill -s {name} {}", self.0.id());
        assert!(Command::new("sh").args(["-c", &line]).status().unwrap().success());
    }

    pub fn terminate(mut self) -> Option<i32> {
        self.signal("TERM");
        self.0.wait().unwrap().code()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}
