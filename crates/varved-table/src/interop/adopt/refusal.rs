//! The errors that say why a table cannot be adopted as it is, each with the Spark SQL that removes the obstacle.

use std::fmt::Display;

use varved_core::{Error, Instant};

/// Builds those errors for one table.
pub struct Refuser {
    /// The table's path, as Spark would be given it.
    pub path: String,
    pub name: String,
}

impl Refuser {
    pub fn because(&self, cause: impl Display, remedy: impl Display) -> Error {
        Error::input(format!("cannot adopt {}, which is left as it was: {cause}. {remedy}", self.path))
    }

    fn in_spark(&self, cause: impl Display, sql: String) -> Error {
        self.because(cause, format!("In Spark SQL, run: {sql}"))
    }

    /// The remedy is a call of a procedure that takes a table by its name alone.
    fn calling(&self, cause: impl Display, procedure: &str, arguments: &str) -> Error {
        self.by_name(cause, format!("CALL {procedure}(table => '{}'{arguments})", self.name))
    }

    /// The remedy needs the table in Spark's catalog, so it registers the table first.
    fn by_name(&self, cause: impl Display, sql: String) -> Error {
        self.in_spark(
            cause,
            format!("CREATE TABLE IF NOT EXISTS {} USING hudi LOCATION '{}'; {sql}", self.name, self.path),
        )
    }

    pub fn version(&self, version: &str) -> Error {
        let (procedure, target) = match version.parse::<u32>() {
            Ok(10..) => ("downgrade_table", "EIGHT"),
            Ok(7) => ("upgrade_table", "EIGHT"),
            // Hudi 0.x, which wrote the table, knows no later version.
            _ => ("upgrade_table", "SIX"),
        };
        let cause = format!("its table version is {version}, not 6, 8 or 9");
        self.calling(cause, procedure, &format!(", to_version => '{target}'"))
    }

    pub fn pending(&self, instant: Instant, action: &str) -> Error {
        let cause = format!("the {action} {instant} is pending");
        let path = &self.path;
        match action {
            "compaction" | "clustering" => {
                self.in_spark(cause, format!("CALL run_{action}(op => 'execute', path => '{path}')"))
            }
            _ => self.calling(
                format!("{cause}; stop its writer"),
                "run_clean",
                ", options => 'hoodie.clean.failed.writes.policy=LAZY'",
            ),
        }
    }

    pub fn savepoint(&self, instant: Instant) -> Error {
        self.in_spark(
            format!("it has the savepoint {instant}, whose files varved would clean away"),
            format!("CALL delete_savepoint(path => '{}', instant_time => '{instant}')", self.path),
        )
    }

    /// Hudi's writer takes the timestamp key generator's settings from its own config, and need not store them.
    pub fn needs_generator_settings(&self, cause: impl Display) -> Error {
        let example = "--hoodie-conf hoodie.keygen.timebased.output.dateformat=yyyy/MM/dd";
        self.because(
            cause,
            format!("Give the settings of the writer's key generator, time zone included, as in: {example}"),
        )
    }

    /// The table has logs that only Hudi can read.
    pub fn needs_compaction(&self, cause: impl Display) -> Error {
        let options = "options => 'hoodie.compact.inline.max.delta.commits=1'";
        self.in_spark(cause, format!("CALL run_compaction(op => 'run', path => '{}', {options})", self.path))
    }

    /// The obstacle was fixed when the table was made, so only a copy can be without it.
    pub fn needs_copy(&self, cause: impl Display) -> Error {
        let Self { path, name } = self;
        let made = "TBLPROPERTIES (primaryKey = '<columns>', 'hoodie.write.table.version' = '8')";
        let copy = format!("CREATE TABLE {name}_copy USING hudi {made} LOCATION '{path}_copy' AS SELECT * FROM {name}");
        self.by_name(format!("{cause}; adopt a copy that has no such thing"), copy)
    }
}
