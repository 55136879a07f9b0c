//! A warehouse in a temporary folder, driven through the binary as a user would.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

use super::{Topic, eventually};

/// The binary under test. `VARVED_BIN` names another, such as the last release, to show that a new test fails there.
pub fn binary() -> PathBuf {
    std::env::var_os("VARVED_BIN").map_or_else(|| env!("CARGO_BIN_EXE_varved").into(), PathBuf::from)
}

pub fn varved() -> Command {
    let mut command = Command::new(binary());
    command.env_clear();
    command
}

#[must_use]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        Self {
            code: output.status.code(),
            stdout: output.stdout,
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }
}

impl Outcome {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        String::from_utf8_lossy(&self.stdout).into()
    }

    /// Checks the exit code, and that the error is one line with all of these words.
    #[track_caller]
    pub fn fails(self, code: i32, words: &[&str]) {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        let error = self.stderr.lines().last().unwrap_or_default();
        assert!(error.starts_with("error: ") && words.iter().all(|word| error.contains(word)), "{}", self.stderr);
    }
}

pub struct Lake {
    folder: TempDir,
    /// The table that the commands are about.
    pub table: String,
}

impl Lake {
    /// A table `t` for the topic `t`. More of the config may follow its settings.
    pub fn new(settings: &str) -> Self {
        let lake = Self { folder: TempDir::new().unwrap(), table: "t".into() };
        lake.configure(settings);
        lake
    }

    /// Runs a test once for each of these ways to commit, since a rule must hold within a commit and across commits.
    pub fn in_any_commits(settings: &str, test: impl Fn(&Self)) {
        for records in [1, 3, 1000] {
            println!("with commit_records = {records}");
            test(&Self::new(&format!("commit_records = {records}\n{settings}")));
        }
    }

    pub fn of_both_types(settings: &str, test: impl Fn(&Self)) {
        for table_type in ["merge-on-read", "copy-on-write"] {
            println!("on a {table_type} table");
            test(&Self::new(&format!("type = \"{table_type}\"\n{settings}")));
        }
    }

    pub fn configure(&self, settings: &str) {
        self.write("varved.toml", format!("warehouse = \"lake\"\n[[table]]\ntopic = \"t\"\n{settings}\n"));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn table_path(&self) -> PathBuf {
        self.path("lake").join(&self.table)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn command(&self, arguments: &[impl AsRef<OsStr>]) -> Command {
        let mut command = varved();
        command.current_dir(self.folder.path()).args(arguments);
        command
    }

    /// Runs a command line, in which `TABLE` stands for the table.
    pub fn run(&self, line: &str) -> Outcome {
        let words: Vec<String> =
            line.split_whitespace().map(|word| word.replace("TABLE", &format!("lake/{}", self.table))).collect();
        self.command(&words).output().unwrap().into()
    }

    pub fn ingest(&self, topic: &Topic) -> Outcome {
        self.write("records.jsonl", topic.lines());
        self.run("ingest --config varved.toml records.jsonl")
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Vec<Value> {
        self.run(&format!("{line} --format jsonl"))
            .ok()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// The rows that a command prints, as a sorted array of arrays. These fields are kept, or all if none is named.
    #[track_caller]
    pub fn select(&self, line: &str, fields: &str) -> Value {
        let values = |row: &Value| match fields {
            "" => row.as_object().unwrap().values().cloned().collect(),
            _ => fields.split_whitespace().map(|name| row[name].clone()).collect(),
        };
        let mut rows: Vec<Value> = self.json(line).iter().map(values).collect();
        rows.sort_by_key(|row| (row[0].as_i64(), row.to_string()));
        rows.into()
    }

    pub fn sql(&self, statements: &str) -> Outcome {
        self.command(&["sql", "--warehouse", "lake", "--format", "jsonl", statements]).output().unwrap().into()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.path("log")).unwrap()
    }

    #[track_caller]
    pub fn rows(&self) -> Value {
        self.select("read TABLE", "")
    }

    pub fn wait_for_rows(&self, rows: Value) {
        self.wait_for_rows_in(&self.table, rows);
    }

    pub fn wait_for_rows_in(&self, table: &str, rows: Value) {
        let read = format!("read lake/{table}");
        eventually(&format!("{rows} in {table}"), || self.run(&read).code == Some(0) && self.select(&read, "") == rows);
    }

    /// The instants of the commits that covered records.
    pub fn commits(&self) -> Vec<String> {
        let commits = self.json("timeline TABLE").into_iter().filter(|row| row["offsets"] != Value::Array(Vec::new()));
        commits.map(|row| row["instant"].as_str().unwrap().into()).collect()
    }

    /// The next offset of each partition, after checking that the commits' ranges join.
    #[track_caller]
    pub fn offsets(&self) -> Vec<i64> {
        let mut ends = std::collections::BTreeMap::new();
        for range in self.json("timeline TABLE").iter().flat_map(|row| row["offsets"].as_array().unwrap().clone()) {
            let before = ends.insert(range["partition"].as_i64(), range["to"].as_i64().unwrap());
            assert!(before.is_none_or(|end| range["from"] == end), "{range} does not follow {before:?}");
        }
        ends.into_values().collect()
    }

    /// Ingests the topic, and checks that the table holds these rows, and that the records at these offsets are refused.
    #[track_caller]
    pub fn expect_with_letters(&self, topic: &Topic, rows: Value, offsets: &[i64]) {
        self.ingest(topic).ok();
        assert_eq!(self.rows(), rows);
        let letters = self.json("dead-letters list TABLE");
        assert_eq!(letters.iter().map(|letter| letter["offset"].as_i64().unwrap()).collect::<Vec<_>>(), offsets);
    }

    /// Ingests one of the inputs in `tests/reports`.
    pub fn ingest_report(&self, name: &str) -> Outcome {
        self.write("records.jsonl", std::fs::read(super::fixture(&format!("reports/{name}.jsonl"))).unwrap());
        self.run("ingest --config varved.toml records.jsonl")
    }

    /// Ingests the topic, and checks that the table holds these rows and no dead letter, before and after a compaction.
    #[track_caller]
    pub fn expect(&self, topic: &Topic, rows: Value) {
        self.ingest(topic).ok();
        assert_eq!(self.select("dead-letters list TABLE", "offset reason"), Value::Array(Vec::new()));
        assert_eq!(self.rows(), rows);
        self.run("compact TABLE").ok();
        assert_eq!(self.select("read TABLE --view read-optimized", ""), rows, "after a compaction");
        self.run("verify TABLE").ok();
    }
}
