//! A table of constant size, through many commits on a simulated clock: what it takes must stay level.
//!
//! Time is counted as calls to the store and bytes read, since no test is timed.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::TryStreamExt;
use object_store::ObjectStore;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use varved_cdc::{Decoder, Records};
use varved_core::config::Settings;
use varved_core::env::{Clock, Env};
use varved_ingest::source::SavedRecord;
use varved_table::maintain::{CleanOptions, compact, upkeep};
use varved_table::storage::Storage;
use varved_table::table::Table;
use varved_table::write::{Committed, Force, TopicInfo, Writer};

use super::store::{Fate, FaultyStore};
use crate::topic::Topic;

const COMMITS: usize = 20_000;
const COMMIT_INTERVAL: Duration = Duration::from_secs(10);
const COMMITS_PER_UPKEEP: usize = 60;
/// Measurements are means over this many commits, which is many rounds of everything.
const WINDOW: usize = 2000;
const MEASURES: [&str; 8] = [
    "files",
    "bytes",
    "ledger bytes",
    "history bytes",
    "state bytes",
    "calls per commit",
    "calls to open",
    "upkeep calls",
];

struct SteadyClock(tokio::time::Instant);

impl Clock for SteadyClock {
    fn now_ms(&self) -> i64 {
        1_800_000_000_000 + self.0.elapsed().as_millis() as i64
    }
}

#[tokio::test(start_paused = true)]
async fn twenty_thousand_commits_leave_a_table_no_larger_and_no_slower() {
    let fate = Arc::new(Mutex::new(Fate::new(StdRng::seed_from_u64(1), 0.0)));
    let store = FaultyStore { files: Arc::default(), fate: fate.clone() };
    let (storage, calls) = (Storage::new(Arc::new(store.clone()), "t"), || fate.lock().unwrap().calls);
    let env = Arc::new(Env::simulated(Arc::new(SteadyClock(tokio::time::Instant::now())), 1));
    let settings = Settings {
        name: "t".into(),
        topic: "t".into(),
        retain_ms: Some(1_800_000),
        file_group_bytes: Some(400),
        ..Settings::default()
    };
    let table = Table::open_or_create(storage.clone(), env.clone(), &settings).await.unwrap();
    let decoder = Decoder::new(table.state().settings.clone(), None, None).unwrap();
    let (mut writer, mut topic, mut random) =
        (Writer::new(&table, TopicInfo::default(), 100), Topic::new("id:int64 v:int64"), StdRng::seed_from_u64(2));

    let mut windows = vec![([0; MEASURES.len()], 0); COMMITS / WINDOW];
    let mut commit_calls = 0;
    for number in 0..COMMITS as i64 {
        // Keys move on, so that file groups are born and die.
        let newest = 100 + number / 10;
        match number % 10 {
            0 => topic.upsert(json!([newest, number])).event("d", json!([newest - 100])),
            _ => topic.upsert(json!([newest - random.random_range(0..100), number])),
        };
        let mut records = Records::default();
        for record in topic.records.drain(..).map(|record| SavedRecord::parse(record.to_string().as_bytes()).unwrap()) {
            records.push(record.as_record());
        }
        let before = calls();
        writer.write(&mut decoder.decode(&records).unwrap(), Force::No, &mut Committed::default()).await.unwrap();
        compact::plan(&table, |slice| compact::is_due(&settings, slice, env.clock.now_ms())).await.unwrap();
        compact::run_pending(&table).await.unwrap();
        commit_calls += calls() - before;
        tokio::time::sleep(COMMIT_INTERVAL).await;
        if !(number as usize + 1).is_multiple_of(COMMITS_PER_UPKEEP) {
            continue;
        }

        let before = calls();
        upkeep(&table, &CleanOptions::default()).await.unwrap();
        let after_upkeep = calls();
        let state = Table::open_in(storage.clone(), env.clone()).await.unwrap().state();
        let files: Vec<_> = store.files.list(None).try_collect().await.unwrap();
        let bytes_in = |folder: &str| {
            files.iter().filter(|file| file.location.as_ref().contains(folder)).map(|file| file.size).sum()
        };
        let measured = [
            files.len() as u64,
            bytes_in(""),
            bytes_in("/ledger/") + bytes_in("/checkpoints/") + bytes_in("/claims/"),
            bytes_in("/history/"),
            serde_json::to_vec(&*state).unwrap().len() as u64,
            std::mem::take(&mut commit_calls) / COMMITS_PER_UPKEEP as u64,
            calls() - after_upkeep,
            after_upkeep - before,
        ];
        let (sums, count) = &mut windows[number as usize / WINDOW];
        sums.iter_mut().zip(measured).for_each(|(sum, one)| *sum += one);
        *count += 1;
        fate.lock().unwrap().entries.clear();
    }

    for (at, name) in MEASURES.iter().enumerate() {
        let means: Vec<u64> = windows.iter().map(|(sums, count)| sums[at] / count).collect();
        println!("{name}: {means:?}");
        // In the first two windows, the history and the remembered deletes fill up.
        let (early, late) = (means[2..5].iter().max().unwrap(), means[5..].iter().max().unwrap());
        assert!(*early > 0 && late * 100 <= early * 125, "{name} grew: {means:?}");
    }
    super::judge::check_files(&table).await;
}
