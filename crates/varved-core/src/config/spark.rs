//! The config's `[spark]`: how to start the Spark job that compacts.

use std::time::Duration;

use serde::Deserialize;

use super::{Secret, Span, TableConfig, deserializers};
use crate::env::Spark;
use crate::{Error, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(2 * 3600);
const DEFAULT_JOBS: u16 = 2;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SparkConfig {
    /// The program and its arguments, which may hold passwords.
    #[serde(deserialize_with = "deserializers::secrets")]
    submit: Vec<Secret>,
    timeout: Option<Span>,
    jobs: Option<u16>,
}

impl SparkConfig {
    pub fn launcher(&self) -> Spark {
        let command = self.submit.iter().map(|word| word.expose().into()).collect();
        let timeout = self.timeout.map_or(DEFAULT_TIMEOUT, |span| span.0);
        Spark::new(command, timeout, self.jobs.unwrap_or(DEFAULT_JOBS).into())
    }

    pub(super) fn check(spark: Option<&Self>, tables: &[TableConfig]) -> Result<()> {
        let message = match (spark, tables.iter().any(TableConfig::compacts_on_spark)) {
            (None, true) => "`compact_on = \"spark\"` needs a [spark] section with `submit`",
            (Some(_), false) => "[spark] has no use unless a table has `compact_on = \"spark\"`",
            (Some(spark), _) if spark.submit.first().is_none_or(|program| program.expose().contains(" -")) => {
                "`spark.submit` must be a list of words, such as [\"spark-submit\", \"--master\", \"yarn\"]"
            }
            (Some(spark), _) if spark.jobs == Some(0) => "`spark.jobs` must be at least 1",
            (Some(spark), _) if spark.timeout.is_some_and(|span| span.0.is_zero()) => {
                "`spark.timeout` must be more than 0"
            }
            _ => return Ok(()),
        };
        Err(Error::config(message))
    }
}
