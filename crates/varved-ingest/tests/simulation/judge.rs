//! Holds a table against the model.

use std::collections::BTreeMap;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Decimal128Type, Int64Type};
use futures::TryStreamExt;
use varved_core::{Instant, Result};
use varved_table::dead_letters;
use varved_table::maintain::{Severity, verify};
use varved_table::read::{self, ReadOptions};
use varved_table::table::Table;

use super::model::{Model, Offsets, Row, Rows};

/// A pull, as its consumer got it. A delete has no row.
pub struct Pulled {
    pub since: Instant,
    pub until: Instant,
    pub changes: BTreeMap<i64, (Instant, Option<Row>)>,
}

fn text(batch: &RecordBatch, name: &str, row: usize) -> String {
    batch[name].as_string::<i32>().value(row).into()
}

/// The id, the commit time and the row.
fn decode(batch: &RecordBatch, row: usize) -> (i64, (Instant, Option<Row>)) {
    let amounts = batch["amount"].as_primitive::<Decimal128Type>();
    let cents = amounts.value(row) as i64 / 10i64.pow(amounts.scale() as u32 - 2);
    let is_live = batch.column_by_name("_change").is_none() || text(batch, "_change", row) == "upsert";
    let values = is_live.then(|| (text(batch, "region", row), text(batch, "body", row), cents));
    (
        batch["id"].as_primitive::<Int64Type>().value(row),
        (text(batch, "_hoodie_commit_time", row).parse().unwrap(), values),
    )
}

pub async fn collect(mut rows: varved_table::read::Rows) -> Result<BTreeMap<i64, (Instant, Option<Row>)>> {
    let mut found = BTreeMap::new();
    while let Some(batch) = rows.try_next().await? {
        for (id, row) in (0..batch.num_rows()).map(|row| decode(&batch, row)) {
            assert!(found.insert(id, row).is_none(), "key {id} came twice");
        }
    }
    Ok(found)
}

pub async fn pull(table: &Table, since: Instant, until: Option<Instant>) -> Result<Pulled> {
    let pull = read::pull(table, since, until).await?;
    Ok(Pulled { since, until: pull.until, changes: collect(pull.rows).await? })
}

/// `verify` judges the files as a stock reader finds them: by listing, and by the instants in their names.
pub async fn check_files(table: &Table) {
    let findings = verify(table).await.unwrap();
    assert!(findings.iter().all(|found| found.severity != Severity::Fault), "{findings:#?}");
}

pub async fn check_dead_letters(table: &Table, model: &Model) {
    let letters = dead_letters::list(table).await.unwrap().map_ok(|letter| (letter.partition, letter.offset));
    let mut letters: Vec<(i32, i64)> = letters.try_collect().await.unwrap();
    letters.sort();
    assert_eq!(letters, model.bad_records());
}

pub struct Judge<'a> {
    model: &'a Model,
    /// Where each commit left the offsets.
    offsets: BTreeMap<Instant, Offsets>,
}

impl<'a> Judge<'a> {
    /// Checks that the commits' ranges tile every partition, from its start to its end.
    pub async fn of(table: &Table, model: &'a Model) -> Self {
        let (mut offsets, mut at) = (BTreeMap::from([(Instant::EARLIEST, Offsets::new())]), Offsets::new());
        for commit in read::timeline(table).await.unwrap() {
            assert_eq!(commit.state, "completed");
            for range in &commit.offsets {
                assert!(range.from < range.to);
                assert_eq!(
                    at.insert(range.partition, range.to).unwrap_or(0),
                    range.from,
                    "the offsets of {}",
                    commit.instant
                );
            }
            if commit.action != "commit" || table.state().settings.is_copy_on_write() {
                offsets.insert(commit.instant, at.clone());
            }
        }
        assert_eq!(at, model.ends());
        Self { model, offsets }
    }

    pub fn commits(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Checks the table as of every commit, every commit's pull, and the dead letters.
    pub async fn check_history(&self, table: &Table) {
        let instants: Vec<Instant> = self.offsets.keys().copied().collect();
        for pair in instants.windows(2) {
            self.check_rows(table, ReadOptions::default().as_of(pair[1]), pair[1]).await;
            self.check_pull(&pull(table, pair[0], Some(pair[1])).await.unwrap());
        }
        self.check_rows(table, ReadOptions::default(), instants[instants.len() - 1]).await;
        check_dead_letters(table, self.model).await;
    }

    async fn check_rows(&self, table: &Table, options: ReadOptions, commit: Instant) {
        let found = collect(read::rows(table, options.meta(true)).await.unwrap()).await.unwrap();
        found.iter().for_each(|(&id, (time, _))| self.check_commit_time(id, *time, commit));
        let rows: Rows = found.into_iter().map(|(id, (_, row))| (id, row.unwrap())).collect();
        assert_eq!(rows, self.model.rows(&self.offsets[&commit]), "as of {commit}");
    }

    /// A row's commit time must be that of the commit that covered its last record, whatever has rewritten it since.
    fn check_commit_time(&self, id: i64, time: Instant, as_of: Instant) {
        let (before, at) = (self.offsets.range(..time).next_back().unwrap().1, &self.offsets[&time]);
        assert!(self.model.changes(before, at).contains_key(&id), "commit {time} did not write key {id}");
        assert!(!self.model.changes(at, &self.offsets[&as_of]).contains_key(&id), "key {id} changed after {time}");
    }

    pub fn check_pull(&self, pulled: &Pulled) {
        let (from, to) = (&self.offsets[&pulled.since], &self.offsets[&pulled.until]);
        let (mut expected, before) = (self.model.changes(from, to), self.model.rows(from));
        // The delete of a key that the consumer never saw may be reported or not.
        expected.retain(|id, row| row.is_some() || before.contains_key(id) || pulled.changes.contains_key(id));
        let found: BTreeMap<i64, Option<Row>> =
            pulled.changes.iter().map(|(id, (_, row))| (*id, row.clone())).collect();
        assert_eq!(found, expected, "the pull from {} to {}", pulled.since, pulled.until);
        assert!(pulled.changes.values().all(|(time, _)| pulled.since < *time && *time <= pulled.until));
    }
}
