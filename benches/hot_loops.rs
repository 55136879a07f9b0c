//! The loops that a change passes through, each on one core and in memory. `benches/compare` measures the whole.

use std::sync::Arc;

use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use futures::TryStreamExt;
use object_store::memory::InMemory;
use tokio::runtime::Runtime;
use varved::ReadOptions;
use varved_cdc::{Decoder, Record, Records};
use varved_core::changes::ChangeBatch;
use varved_core::config::Settings;
use varved_core::env::{Clock, Env};
use varved_table::maintain::compact;
use varved_table::read;
use varved_table::storage::Storage;
use varved_table::table::Table;
use varved_table::write::{Committed, Force, TopicInfo, Writer};

const ROWS: i64 = 50_000;
const CHUNK_ROWS: i64 = 1000;
const COLUMNS: &str = "id string, customer bigint, status string, discount double, note string, updated_at timestamp";

struct StoppedClock;

impl Clock for StoppedClock {
    fn now_ms(&self) -> i64 {
        0
    }
}

fn settings() -> Settings {
    Settings { name: "t".into(), topic: "t".into(), columns: Some(COLUMNS.into()), ..Settings::default() }
}

/// An update of every row, in chunks as a source hands them over.
fn chunks(round: i64) -> Vec<Records> {
    let chunk = |first: i64| {
        let mut records = Records::default();
        for row in first..first + CHUNK_ROWS {
            let (id, offset) = (xxhash_rust::xxh3::xxh3_128(&row.to_le_bytes()), round * ROWS + row);
            let after = format!(
                r#"{{"id":"{id:032x}","customer":{row},"status":"paid","discount":0.25,"note":"leave it with the neighbour, reference {offset}","updated_at":1790000000000000}}"#
            );
            let source = format!(
                r#"{{"version":"3.7.1.Final","connector":"postgresql","ts_ms":1790000000000,"db":"shop","table":"orders","lsn":{offset}}}"#
            );
            let value = format!(r#"{{"before":null,"after":{after},"source":{source},"op":"u"}}"#);
            let key = format!(r#"{{"id":"{id:032x}"}}"#);
            records.push(Record {
                offset,
                key: Some(key.as_bytes()),
                value: Some(value.as_bytes()),
                ..Record::default()
            });
        }
        records
    };
    (0..ROWS).step_by(CHUNK_ROWS as usize).map(chunk).collect()
}

fn decode(chunks: &[Records]) -> Vec<ChangeBatch> {
    let decoder = Decoder::new(Arc::new(settings()), None, None).unwrap();
    chunks.iter().flat_map(|records| decoder.decode(records).unwrap()).collect()
}

async fn commit(table: &Table, mut changes: Vec<ChangeBatch>) {
    Writer::new(table, TopicInfo::default(), usize::MAX)
        .write(&mut changes, Force::No, &mut Committed::default())
        .await
        .unwrap();
}

async fn table_with(commits: &[Vec<ChangeBatch>]) -> Table {
    let env = Arc::new(Env::simulated(Arc::new(StoppedClock), 0));
    let table = Table::open_or_create(Storage::new(Arc::new(InMemory::new()), "t"), env, &settings()).await.unwrap();
    for changes in commits {
        commit(&table, changes.clone()).await;
    }
    table
}

async fn read(table: &Table) {
    read::rows(table, ReadOptions::default()).await.unwrap().try_for_each(async |_| Ok(())).await.unwrap();
}

async fn fold(table: &Table) {
    compact::plan_all(table).await.unwrap();
    compact::run_pending(table).await.unwrap();
}

fn hot_loops(criterion: &mut Criterion) {
    let (runtime, raw) = (Runtime::new().unwrap(), chunks(0));
    let rounds = [decode(&raw), decode(&chunks(1))];
    let after = |commits: usize| runtime.block_on(table_with(&rounds[..commits]));
    let mut group = criterion.benchmark_group("rows");
    group.throughput(Throughput::Elements(ROWS as u64)).sample_size(10);
    group.bench_function("decode JSON", |bench| bench.iter(|| decode(&raw)));
    for (name, commits) in [("sort and write Parquet", 0), ("sort, probe and write a log", 1)] {
        let next = |table: Table| runtime.block_on(commit(&table, rounds[commits].clone()));
        group.bench_function(name, |bench| bench.iter_batched(|| after(commits), next, BatchSize::PerIteration));
    }
    group.bench_function("merge a base file and a log", |bench| {
        let table = after(2);
        bench.iter(|| runtime.block_on(read(&table)));
    });
    group.bench_function("compact", |bench| {
        bench.iter_batched(|| after(2), |table| runtime.block_on(fold(&table)), BatchSize::PerIteration)
    });
}

criterion_group!(benches, hot_loops);
criterion_main!(benches);
