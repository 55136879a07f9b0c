//! `varved completions` prints a shell's completion script.

use clap::Args;
use clap_complete::Shell;

use super::output::print_line;
use crate::Result;

#[derive(Args)]
pub struct Completions {
    /// The shell that will load the script
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> Result<()> {
        // The generator panics if a write fails, so it must not write to stdout itself.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut super::command(), "varved", &mut script);
        print_line(String::from_utf8_lossy(&script).trim_end())
    }
}
