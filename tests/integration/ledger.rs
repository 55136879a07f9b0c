//! What every back end of the ledger must do.
//!
//! `.ci/run` starts PostgreSQL for the ignored tests: `VARVED_POSTGRES=URL cargo test ledger:: -- --include-ignored`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use serde_json::json;
use tokio_postgres::{Client, NoTls};
use varved::Instant;
use varved_core::env::Env;
use varved_table::ledger::{Ledger, LedgerLocation, Member};
use varved_table::storage::{Created, Storage};

use crate::support::{Lake, Topic};

#[tokio::test(flavor = "multi_thread")]
async fn the_store_conforms() {
    conforms(None).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs PostgreSQL"]
async fn postgres_conforms() {
    conforms(Some(&std::env::var("VARVED_POSTGRES").unwrap())).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs PostgreSQL"]
async fn postgres_keeps_no_setting_in_its_session() {
    let (url, client) = new_database("pooled").await;
    let lake = Lake::new(&format!("[ledger]\nurl = \"{url}\""));
    let mut topic = Topic::new("id:int64");
    lake.ingest(topic.upsert(json!([1]))).ok();
    // Behind a pooler, the next transaction gets a session with the server's own settings. The trigger on claims does that.
    let triggers = "
        CREATE TABLE seen (settings text);
        CREATE FUNCTION forget() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            SET synchronous_commit = off; SET default_transaction_isolation = serializable; RETURN NEW;
        END $$;
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO seen VALUES (current_setting('synchronous_commit') || ', ' || current_setting('transaction_isolation'));
            RETURN NEW;
        END $$;
        CREATE TRIGGER forget AFTER INSERT ON varved_claims FOR EACH ROW EXECUTE FUNCTION forget();
        CREATE TRIGGER note AFTER INSERT ON varved_entries FOR EACH ROW EXECUTE FUNCTION note()";
    client.batch_execute(triggers).await.unwrap();
    lake.ingest(topic.upsert(json!([2]))).ok();
    let seen = client.query_one("SELECT DISTINCT settings FROM seen", &[]).await.unwrap();
    assert_eq!(seen.get::<_, &str>(0), "on, read committed");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs PostgreSQL"]
async fn postgres_and_the_store_lose_no_entry_to_moves_at_once() {
    let places = [new_database("first").await.0, new_database("second").await.0, "store".into(), "store".into()];
    let lake = Lake::new("");
    let mut topic = Topic::new("id:int64");
    for id in 1..=10 {
        lake.ingest(topic.upsert(json!([id]))).ok();
        let start = |to: &String| lake.command(&["ledger", "move", "lake/t", "--to", to]).spawn().unwrap();
        assert!(places.each_ref().map(start).map(|mut one| one.wait().unwrap().success()).contains(&true));
        assert_eq!(lake.json("read TABLE").len(), id);
    }
    lake.run("verify TABLE").ok();
}

/// Returns its URL, and a connection to it.
async fn new_database(name: &str) -> (String, Client) {
    let connect = async |url: &str| {
        let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
        tokio::spawn(connection);
        client
    };
    let server_url = std::env::var("VARVED_POSTGRES").unwrap();
    let server = connect(&server_url).await;
    server.batch_execute(&format!("DROP DATABASE IF EXISTS {name}")).await.unwrap();
    server.batch_execute(&format!("CREATE DATABASE {name}")).await.unwrap();
    let url = format!("{}/{name}", server_url.rsplit_once('/').unwrap().0);
    let client = connect(&url).await;
    (url, client)
}

async fn conforms(url: Option<&str>) {
    let lake = Lake::new("");
    let warehouse = Storage::open(lake.path("lake").to_str().unwrap(), &BTreeMap::new()).unwrap();
    // Each has connections of its own, as a process would.
    let processes: Vec<Arc<Env>> = (0..6).map(|_| Env::system(0)).collect();
    let site = async |group: &str| {
        LedgerLocation::of_group(&warehouse, group).await.unwrap().on(url, processes[0].uuid()).unwrap()
    };
    let (ours, other) = (site("ours").await, site("other").await);
    let rivals: Vec<Arc<dyn Ledger>> = processes.iter().map(|env| ours.open(env, "a").unwrap()).collect();
    let (sibling, stranger) = (ours.open(&processes[0], "b").unwrap(), other.open(&processes[0], "a").unwrap());

    one_rival_wins(&rivals).await;
    followers_wake(&*rivals[0], &*sibling).await;
    own_things_are_kept_and_forgotten(&*rivals[0], &*rivals[1]).await;
    assert_eq!(
        (
            sibling.gc_boundary().await.unwrap(),
            sibling.checkpoints().await.unwrap(),
            sibling.claims().await.unwrap().len()
        ),
        (0, vec![], 0)
    );
    shared_things_are_kept_and_forgotten(&*rivals[0], &*sibling).await;
    assert_eq!(
        (
            stranger.head(0).await.unwrap(),
            stranger.gc_boundary().await.unwrap(),
            stranger.members().await.unwrap().len()
        ),
        (0, 0, 0)
    );
}

fn winner(outcomes: &[Created]) -> usize {
    assert_eq!(outcomes.iter().filter(|outcome| **outcome == Created::Won).count(), 1, "{outcomes:?}");
    outcomes.iter().position(|outcome| *outcome == Created::Won).unwrap()
}

async fn one_rival_wins(rivals: &[Arc<dyn Ledger>]) {
    for number in 1..=20 {
        let (text, instant) =
            (|rival: usize| format!("{{\"é\":\"{rival}\\u0000\"}}"), Instant::from_unix_ms(number as i64));
        // The second time is the repeat after a lost answer.
        let mut winners = Vec::new();
        for _ in 0..2 {
            let appends = rivals.iter().enumerate().map(|(at, rival)| rival.append(number, text(at).into()));
            let claims = rivals.iter().enumerate().map(|(at, rival)| rival.claim(instant, text(at)));
            winners.push([winner(&try_join_all(appends).await.unwrap()), winner(&try_join_all(claims).await.unwrap())]);
        }
        assert_eq!(winners[0], winners[1]);
        assert_eq!(rivals[0].read(number).await.unwrap().unwrap(), text(winners[0][0]));
        assert_eq!([rivals[1].head(0).await.unwrap(), rivals[1].head(number).await.unwrap()], [number; 2]);
    }
    assert_eq!(rivals[0].read(21).await.unwrap(), None);
    assert_eq!(rivals[0].read_start(21).await.unwrap(), None);
    assert_eq!(rivals[0].read_start(20).await.unwrap(), rivals[0].read(20).await.unwrap());
}

async fn followers_wake(writer: &dyn Ledger, follower: &dyn Ledger) {
    let large = format!("\"{}\"", "x".repeat(12 << 20));
    let follow = async {
        let mut looks = 0;
        while follower.read(21).await.unwrap().is_none() {
            follower.wait_past(20).await.unwrap();
            looks += 1;
            tokio::task::yield_now().await;
        }
        looks
    };
    let write = async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        writer.append(21, large.clone().into()).await.unwrap()
    };
    let (looks, created) = futures::join!(follow, write);
    assert!(created == Created::Won && looks >= 1 && follower.read(21).await.unwrap().unwrap() == large);
}

async fn own_things_are_kept_and_forgotten(one: &dyn Ledger, another: &dyn Ledger) {
    for number in [10, 9, 20, 10] {
        one.write_checkpoint(number, number.to_string().into()).await.unwrap();
        one.raise_gc_boundary(number).await.unwrap();
    }
    assert_eq!((another.checkpoints().await.unwrap(), another.gc_boundary().await.unwrap()), (vec![9, 10, 20], 20));
    one.replace_gc_boundary(20, 11).await.unwrap();
    one.replace_gc_boundary(20, 12).await.unwrap();
    one.forget_checkpoints(10).await.unwrap();
    one.forget_claims(Instant::from_unix_ms(19)).await.unwrap();
    assert_eq!(
        [another.read_checkpoint(10).await.unwrap(), another.read_checkpoint(20).await.unwrap()],
        [None, Some("20".into())]
    );
    assert_eq!(
        (another.claims().await.unwrap(), another.gc_boundary().await.unwrap()),
        ([19, 20].map(Instant::from_unix_ms).into(), 11)
    );
}

async fn shared_things_are_kept_and_forgotten(one: &dyn Ledger, sibling: &dyn Ledger) {
    let member = |pruned| Member { id: "a".into(), pruned };
    for (name, pruned) in [("x", 1), ("y", 2), ("x", 3)] {
        one.set_member(name, &member(pruned)).await.unwrap();
    }
    assert_eq!(sibling.members().await.unwrap(), [("x".into(), member(3)), ("y".into(), member(2))].into());
    one.overwrite(11, "{}".into()).await.unwrap();
    one.forget_entries(10).await.unwrap();
    assert_eq!([sibling.read(10).await.unwrap(), sibling.read(11).await.unwrap()], [None, Some("{}".into())]);
    one.forget_entries(u64::MAX).await.unwrap();
    assert_eq!(sibling.head(0).await.unwrap(), 0);
}
