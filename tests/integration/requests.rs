//! What a stream's commits ask of an object store.

use std::sync::Arc;

use futures::TryStreamExt;
use object_store::memory::InMemory;
use serde_json::json;
use varved::ErrorKind;
use varved_cdc::{Decoder, Record, Records};
use varved_core::changes::ChangeBatch;
use varved_core::config::Settings;
use varved_core::env::{Clock, Env};
use varved_table::rows::Reader;
use varved_table::storage::Storage;
use varved_table::table::Table;
use varved_table::write::{Committed, Force, TopicInfo, Writer};

use crate::support::Topic;

async fn writer_in(store: &Arc<InMemory>) -> Writer {
    let settings = Settings { name: "t".into(), topic: "t".into(), ..Settings::default() };
    let storage = Storage::new(store.clone(), "memory://t");
    let table = Table::open_or_create(storage, Env::system(0), &settings).await.unwrap();
    Writer::new(&table, TopicInfo { starts: [(0, 0)].into(), ..TopicInfo::default() }, usize::MAX)
}

/// The record at this offset, which inserts a row with that id.
fn insert(writer: &Writer, offset: i64) -> Vec<ChangeBatch> {
    let mut topic = Topic::new("id:int64");
    let row = json!([offset]);
    let key = topic.key(&row);
    let value = topic.at(offset + 1).value("c", &row);
    let mut records = Records::default();
    records.push(Record { offset, key: Some(&key), value: Some(&value), ..Record::default() });
    Decoder::new(writer.table().state().settings.clone(), None, None).unwrap().decode(&records).unwrap()
}

async fn commit(writer: &mut Writer, offset: i64) -> varved::Result<()> {
    writer.write(&mut insert(writer, offset), Force::No, &mut Committed::default()).await
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_follows_another_takes_ten_requests_for_one_log() {
    let mut writer = writer_in(&Arc::default()).await;
    commit(&mut writer, 0).await.unwrap();
    commit(&mut writer, 1).await.unwrap();
    let metrics = writer.table().storage().metrics().clone();
    let requests = || metrics.store_calls.iter().map(|calls| calls.get()).sum::<u64>();
    let before = requests();
    commit(&mut writer, 2).await.unwrap();
    // It puts a claim, two pending marks, the log, its filter, the entry and the completed instant. It reads the last
    // entry once, and the GC boundary twice.
    assert_eq!(requests() - before, 7 + 3);
}

#[tokio::test]
async fn claims_that_are_never_used_leave_instants_to_claim() {
    struct StoppedClock;
    impl Clock for StoppedClock {
        fn now_ms(&self) -> i64 {
            1_800_000_000_000
        }
    }
    let env = Arc::new(Env::simulated(Arc::new(StoppedClock), 0));
    let storage = Storage::new(Arc::new(InMemory::new()), "memory://t");
    let table = Table::open_or_create(storage, env, &Settings::default()).await.unwrap();
    let mut last = table.state().latest;
    for _ in 0..300 {
        let instant = table.claim_instant(&table.state()).await.unwrap();
        assert!(instant > last);
        last = instant;
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_loses_to_a_rivals_that_it_did_not_look_for() {
    let store = Arc::default();
    let mut writer = writer_in(&store).await;
    commit(&mut writer, 0).await.unwrap();
    commit(&mut writer_in(&store).await, 1).await.unwrap();
    assert_eq!(commit(&mut writer, 1).await.unwrap_err().kind(), ErrorKind::Conflict);
    commit(&mut writer, 1).await.unwrap();
    commit(&mut writer, 2).await.unwrap();

    let state = writer.table().state();
    let reader = Reader::new(writer.table(), &state.schema).unwrap();
    let mut rows = 0;
    for slice in state.slices.values() {
        let batches: Vec<_> = reader.live(slice).try_collect().await.unwrap();
        rows += batches.iter().map(|batch| batch.len()).sum::<usize>();
    }
    assert_eq!((rows, state.source.offsets[&0]), (3, 3));
}
