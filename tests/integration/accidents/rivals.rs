//! Two processes at work that no ledger entry can decide.

use std::sync::{Arc, Once};
use std::time::Duration;

use futures::future::{pending, try_join_all};
use object_store::memory::InMemory;
use object_store::throttle::{ThrottleConfig, ThrottledStore};
use serde_json::{Value, json};
use tokio::time::sleep;
use varved::{ErrorKind, RedirectOptions, Table};
use varved_core::env::Env;
use varved_table::ledger::LedgerLocation;
use varved_table::storage::Storage;

use super::{contents, table_with_a_log};
use crate::support::Lake;

fn slow_store() -> Storage {
    let config = ThrottleConfig { wait_put_per_call: Duration::from_millis(5), ..ThrottleConfig::default() };
    Storage::new(Arc::new(ThrottledStore::new(InMemory::new(), config)), "memory://store")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_floor_never_falls() {
    let lake = Lake::new("");
    for storage in [slow_store(), Storage::open(lake.path("lake").to_str().unwrap(), &Default::default()).unwrap()] {
        let ledger = LedgerLocation::of_group(&storage, "g").await.unwrap().open(&Env::system(0), "a").unwrap();
        for top in [10, 20, 30] {
            try_join_all((top - 9..=top).rev().map(|number| ledger.raise_gc_boundary(number))).await.unwrap();
            assert_eq!(ledger.gc_boundary().await.unwrap(), top);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn in_an_object_store_a_lease_refuses_a_rival_and_outlasts_no_holder() {
    let storage = slow_store();
    let job = |token: &str, seconds| {
        let work = async move {
            sleep(Duration::from_secs(seconds)).await;
            Ok(())
        };
        storage.exclusively("lock", token.into(), work)
    };
    let late_rival = async {
        sleep(Duration::from_secs(100)).await;
        job("third", 1).await
    };
    let (first, second, third) = futures::join!(job("first", 300), job("second", 300), late_rival);
    assert!(first.is_ok() != second.is_ok() && third.unwrap_err().kind() == ErrorKind::Conflict);

    storage.put("lock", "killed 7").await.unwrap();
    job("heir", 1).await.unwrap();

    let take_over = async {
        sleep(Duration::from_secs(1)).await;
        storage.put("lock", "usurper").await.unwrap();
    };
    let (stalled, ()) = futures::join!(storage.exclusively::<()>("lock", "stalled".into(), pending()), take_over);
    assert_eq!(stalled.unwrap_err().kind(), ErrorKind::Conflict);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_move_is_refused_while_a_table_comes_back() {
    let lake = Arc::new(table_with_a_log("").0);
    lake.run("redirect start TABLE new").ok();
    let rival = lake.clone();
    let once = Once::new();
    let options = RedirectOptions::default().on_progress(move |_| {
        once.call_once(|| {
            rival.run("redirect drop TABLE").fails(1, &["another process"]);
        });
    });
    Table::open(lake.table_path().to_str().unwrap()).await.unwrap().drop_redirect(&options).await.unwrap();
    assert_eq!(lake.rows(), json!([[1, "a"], [2, "a"]]));
    assert_eq!(lake.json("verify TABLE"), Vec::<Value>::new());
}

#[test]
fn a_ledger_move_and_an_adoption_change_nothing_while_a_rival_has_the_lock() {
    let (lake, _) = table_with_a_log("");
    let is_refused = |line: &str| {
        let lock = std::fs::File::create(lake.table_path().join(".hoodie/varved/lock")).unwrap();
        lock.lock().unwrap();
        let before = contents(&lake.table_path());
        lake.run(line).fails(1, &["another process"]);
        assert!(contents(&lake.table_path()) == before);
    };
    is_refused("ledger move TABLE --to store");
    lake.run("hand-back TABLE").ok();
    is_refused("adopt TABLE");
}

#[test]
fn of_adoptions_at_once_one_wins() {
    let (lake, _) = table_with_a_log("");
    lake.run("hand-back TABLE").ok();
    let rivals = [(); 3].map(|()| lake.command(&["adopt", "lake/t"]).spawn().unwrap());
    assert_eq!(rivals.map(|mut rival| rival.wait().unwrap().success()).iter().filter(|has_won| **has_won).count(), 1);
    assert_eq!(lake.rows(), json!([[1, "a"], [2, "a"]]));
    lake.run("verify TABLE").ok();
}
