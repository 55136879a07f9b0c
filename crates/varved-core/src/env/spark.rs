//! Running a Python job through `spark-submit`.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tokio::sync::Semaphore;

use crate::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_CAUSE_CHARS: usize = 400;

pub struct Spark {
    command: Vec<String>,
    timeout: Duration,
    jobs: Semaphore,
}

/// Kills the process when the future that waits for it is dropped.
struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Spark {
    pub fn new(command: Vec<String>, timeout: Duration, jobs: usize) -> Self {
        Self { command, timeout, jobs: Semaphore::new(jobs) }
    }

    /// Finds the program, and returns its path.
    pub fn check(&self) -> Result<String> {
        let program = self.program();
        let search_path = std::env::var_os("PATH").unwrap_or_default();
        let on_path = std::env::split_paths(&search_path).map(|folder| folder.join(program));
        let candidates = if program.contains('/') { vec![program.into()] } else { Vec::from_iter(on_path) };
        let found = candidates.into_iter().find(|file| file.is_file()).map(|file| file.display().to_string());
        found.ok_or_else(|| Error::config(format!("`spark.submit` names `{program}`, which is not found")))
    }

    fn program(&self) -> &str {
        self.command.first().map_or("", String::as_str)
    }

    /// Runs a job to its end, once fewer than `jobs` others are running. After a failure the job may still be running
    /// in its cluster.
    pub async fn run(&self, script: &str, argument: &str) -> Result<()> {
        let _permit = self.jobs.acquire().await.map_err(Error::internal)?;
        let failed = |error: io::Error| Error::input(format!("cannot run `{}`: {error}", self.program()));
        let folder = tempfile::tempdir().map_err(failed)?;
        let log = folder.path().join("log");
        let mut job = self.start(script, argument, &log).map_err(failed)?;
        let end = async {
            loop {
                match job.0.try_wait().map_err(failed)? {
                    None => tokio::time::sleep(POLL_INTERVAL).await,
                    Some(status) if status.success() => return Ok(()),
                    Some(status) => return Err(Error::input(format!("the job ended with {status}: {}", cause(&log)))),
                }
            }
        };
        let too_slow =
            |_| Error::input(format!("the job took longer than {}", humantime::format_duration(self.timeout)));
        tokio::time::timeout(self.timeout, end).await.map_err(too_slow)?
    }

    fn start(&self, script: &str, argument: &str, log: &Path) -> io::Result<KillOnDrop> {
        let job = log.with_file_name("varved_compact.py");
        let output = File::create(log)?;
        std::fs::write(&job, script)?;
        let mut command = Command::new(self.program());
        command.args(self.command.iter().skip(1)).arg(job).arg(argument);
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).spawn().map(KillOnDrop)
    }
}

/// The last line of a job's output that names an error, or else its last line.
fn cause(log: &Path) -> String {
    let lines =
        File::open(log).map(BufReader::new).into_iter().flat_map(|file| file.split(b'\n').map_while(Result::ok));
    let names_error = |line: &String| line.contains("Error:") || line.contains("Exception:");
    let line = lines.map(|line| String::from_utf8_lossy(&line).into_owned()).max_by_key(names_error);
    line.unwrap_or_else(|| "it printed nothing".into()).chars().take(MAX_CAUSE_CHARS).collect()
}
