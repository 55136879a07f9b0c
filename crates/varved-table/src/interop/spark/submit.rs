//! Handing a plan to Spark.
//!
//! Stock readers fail on two base files of one group and instant, and a job that was given up for lost may still be
//! writing. So no job writes into the table. Each try has a folder of its own; varved checks what it finds there, and a
//! ledger entry picks that result. From then on the plan is like any other: anyone may execute it, by copying the same
//! bytes to the same names.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use varved_core::env::{Backoff, Spark};
use varved_core::partition::transforms_in;
use varved_core::{Error, Result};

use super::check::checked;
use crate::hudi::base::{PAGE_ROWS, ROW_GROUP_BYTES};
use crate::hudi::{avro, paths};
use crate::layout;
use crate::ledger::{Runner, Staged};
use crate::maintain::compact::{assign, in_parallel};
use crate::publish::hudi::pending;
use crate::storage::PARALLEL_REQUESTS;
use crate::table::Table;
use crate::table::state::{Plan, Slice};

const JOB: &str = include_str!("job.py");
/// After so many failures varved compacts by itself, since ingestion would otherwise come to wait.
const TRIES: u32 = 3;

/// Submits a plan to Spark. Returns once the plan no longer waits for Spark, or Spark has failed too often.
pub async fn offer(table: &Table, spark: &Spark, plan: &Plan) -> Result<()> {
    let name = table.state().settings.name.clone();
    let instant = plan.instant;
    let mut backoff = Backoff::default();
    let is_waiting = async || {
        let head = table.publish_head().await?;
        Ok::<_, Error>(head.plans.get(&instant).is_some_and(|plan| matches!(plan.runner, Runner::Spark)))
    };
    while is_waiting().await? {
        pending::mark_compaction_begun(table.storage(), instant).await?;
        let folder = format!("{}/{}", layout::spark_jobs(instant), table.env().uuid());
        let error = match try_job(table, spark, plan, &folder).await {
            Ok(staged) => return assign(table, instant, Runner::Staged(staged)).await,
            Err(error) => error,
        };
        table.storage().delete_folder(&folder).await?;
        if error.is_transient() {
            return Err(error);
        }
        let error = error.without_values();
        if backoff.tries() + 1 == TRIES {
            tracing::warn!(table = name, "compacting {instant} here, since Spark failed {TRIES} times: {error}");
            break;
        }
        tracing::warn!(table = name, "submitting the compaction {instant} to Spark again: {error}");
        backoff.wait(table.env()).await;
    }
    Ok(())
}

/// Runs one job in its own folder, and checks the files that it leaves.
async fn try_job(table: &Table, spark: &Spark, plan: &Plan, folder: &str) -> Result<Vec<Staged>> {
    let storage = table.storage();
    let mut slices = Vec::new();
    for slice in &plan.slices {
        // Spark passes over a file whose name starts with a dot, as a log's does.
        let copy = |at: usize| storage.copy(&slice.logs[at].stored, format!("{folder}/{}/logs/{at}", slice.group));
        stream::iter(0..slice.logs.len()).map(copy).buffered(PARALLEL_REQUESTS).try_collect::<()>().await?;
        slices.push(described(table, plan, slice, folder)?);
    }
    let parquet = json!({
        "compression": "snappy",
        "parquet.block.size": ROW_GROUP_BYTES,
        "parquet.page.row.count.limit": PAGE_ROWS,
    });
    let description = json!({"key": plan.schema.key, "parquet": parquet, "slices": slices});
    storage.put(&format!("{folder}/plan.json"), description.to_string()).await?;

    tracing::debug!(table = table.state().settings.name, "submitting the compaction {} to Spark", plan.instant);
    spark.run(JOB, &storage.hadoop_path(folder)?).await?;

    let result_of = |slice: Arc<Slice>| async move {
        let mut found = storage.list(&format!("{folder}/{}/out", slice.group)).await?;
        found.retain(|path| path.ends_with(".parquet"));
        let [from] = <[String; 1]>::try_from(found).map_err(|found| {
            Error::input(format!("the job left {} files for the file group {}", found.len(), slice.group))
        })?;
        let path = paths::base_file(&slice.partition, &slice.group, plan.instant);
        Ok(Staged { base: checked(table, plan, &slice, &from, path).await?, from })
    };
    in_parallel(table, plan, result_of).await
}

/// What `job.py` needs to know of one slice.
fn described(table: &Table, plan: &Plan, slice: &Slice, folder: &str) -> Result<Value> {
    let columns = plan.schema.file_columns(transforms_in(&slice.partition).is_some());
    let own = |name: &str| table.storage().hadoop_path(&format!("{folder}/{}/{name}", slice.group));
    Ok(json!({
        "schema": avro::schema(&table.state().settings.name, &columns),
        "partition": slice.partition,
        "name": paths::base_file("", &slice.group, plan.instant),
        "base": table.storage().hadoop_path(slice.base.path())?,
        "logs": own("logs")?,
        "out": own("out")?,
    }))
}
