//! Replicas, on the embedded broker. It cannot create topics, so the tests make the seats. The interop suite has their
//! creation, which tables move and how fast, and replicas that are killed or paused.

use std::collections::BTreeSet;

use arrow::array::RecordBatch;
use arrow_flight::{FlightClient, FlightDescriptor};
use futures::TryStreamExt;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use serde_json::json;

use crate::support::{Broker, Daemon, Lake, Topic, eventually};

/// The embedded broker takes a second less than this for every deal.
const REPLICAS: &str = "replicas = true\n[kafka.options]\n\"session.timeout.ms\" = 3000";
const RUN: &str = "run --config varved.toml";

fn broker(topics: &[&str], units: &[&str]) -> Broker {
    let broker = Broker::with_topics(topics);
    units.iter().for_each(|unit| broker.0.create_topic(&seat(unit), 1, 1).unwrap());
    broker
}

fn seat(unit: &str) -> String {
    format!("__varved.varved.{}", unit.replace(' ', "."))
}

fn lake(broker: &Broker, settings: &str) -> Lake {
    Lake::new(&format!("{}\n{REPLICAS}", broker.config(settings)))
}

struct Replica<'a> {
    lake: &'a Lake,
    name: &'a str,
    daemon: Daemon,
}

impl<'a> Replica<'a> {
    fn start(lake: &'a Lake, name: &'a str) -> Self {
        Self { lake, name, daemon: Daemon::logging_to(lake, name) }
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.lake.path(self.name)).unwrap()
    }

    fn units(&self) -> BTreeSet<String> {
        let mut units = BTreeSet::new();
        for line in self.log().lines() {
            let after = |words| Some(line.split_once(words)?.1.split(',').next()?.to_string());
            units.extend(after("taking over "));
            if let Some(unit) = after("handing over ").or_else(|| after("dropping ")) {
                units.remove(&unit);
            }
        }
        units
    }

    fn count_rows(&self, path: &[&str]) -> usize {
        let address = self.log().split("grpc://").nth(1).unwrap().split_whitespace().next().unwrap().to_string();
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let endpoint = tonic::transport::Channel::from_shared(format!("http://{address}")).unwrap();
            let mut client = FlightClient::new(endpoint.connect().await.unwrap());
            let descriptor = FlightDescriptor::new_path(path.iter().map(|part| part.to_string()).collect());
            let mut rows = 0;
            for endpoint in client.get_flight_info(descriptor).await.unwrap().endpoint {
                let batches = client.do_get(endpoint.ticket.unwrap()).await.unwrap();
                rows += batches.try_collect::<Vec<_>>().await.unwrap().iter().map(RecordBatch::num_rows).sum::<usize>();
            }
            rows
        })
    }
}

fn wait_for_shares(replicas: &[&Replica], each: usize) {
    eventually("even shares", || {
        let shares: Vec<_> = replicas.iter().map(|replica| replica.units()).collect();
        let all: BTreeSet<_> = shares.iter().flatten().collect();
        shares.iter().all(|share| share.len() == each) && all.len() == each * replicas.len()
    });
}

#[test]
fn a_group_a_derived_table_and_a_stopped_table_each_have_one_owner() {
    let broker = broker(
        &["t", "bad", "shop.s.a", "shop.s.b", "shop.transaction"],
        &["table t", "table bad", "table copy", "group shop"],
    );
    let lake = lake(
        &broker,
        r#"commit_interval = "50ms"
        [[table]]
        topic = "bad"
        on_bad_record = "stop"
        commit_interval = "50ms"
        [[table]]
        topic = "shop.s.a"
        group = "shop"
        [[table]]
        topic = "shop.s.b"
        group = "shop"
        [[table]]
        name = "copy"
        sql = "SELECT id FROM t""#,
    );
    let mut topic = Topic::new("id:int64");
    topic.records.push(json!({"topic": "bad", "partition": 0, "offset": 0, "key": "?", "payload": "?"}));
    broker.send(topic.upsert(json!([1])));
    let (first, second) = (Replica::start(&lake, "first"), Replica::start(&lake, "second"));
    wait_for_shares(&[&first, &second], 2);
    lake.wait_for_rows_in("copy", json!([[1]]));
    let signs = [
        ("table t", "reading t into"),
        ("table bad", "table bad stopped"),
        ("table copy", "deriving "),
        ("group shop", "reading shop.s.a into"),
        ("group shop", "reading shop.s.b into"),
    ];
    for (unit, sign) in signs {
        let works_on_it = |replica: &Replica| replica.log().contains(sign);
        eventually(sign, || [&first, &second].iter().any(|one| one.units().contains(unit) && works_on_it(one)));
        for replica in [&first, &second] {
            assert!(!works_on_it(replica) || replica.log().contains(&format!("taking over {unit}\n")), "{unit}");
        }
    }

    assert_eq!(first.daemon.terminate(), Some(0));
    wait_for_shares(&[&second], 4);
    signs.iter().for_each(|(_, sign)| eventually(sign, || second.log().contains(sign)));
    broker.send(topic.upsert(json!([2])));
    lake.wait_for_rows_in("copy", json!([[1], [2]]));
    assert_eq!(lake.offsets(), [2]);
}

#[test]
fn any_replica_answers_a_hot_read_and_a_hand_over_commits_the_buffer() {
    let broker = broker(&["t", "u"], &["table t", "table u"]);
    let slow = "commit_interval = \"1h\"";
    let lake = lake(&broker, &format!("{slow}\n[[table]]\ntopic = \"u\"\n{slow}\n[flight]\nlisten = \"127.0.0.1:0\""));
    let mut topics = ["t", "u"].map(|name| Topic { name: name.into(), ..Topic::new("id:int64") });
    topics.iter_mut().for_each(|topic| broker.send(topic.upsert(json!([1]))));
    lake.run(&format!("{RUN} --until-caught-up")).ok();
    let first = Replica::start(&lake, "first");
    wait_for_shares(&[&first], 2);
    for topic in &mut topics {
        broker.send(topic.upsert(json!([2])));
        eventually("a buffered row", || first.count_rows(&[&topic.name, "hot"]) == 2);
    }

    let second = Replica::start(&lake, "second");
    wait_for_shares(&[&first, &second], 1);
    let moved = second.units().pop_first().unwrap().replace("table ", "");
    assert_eq!(first.count_rows(&[&moved]), 2);
    for topic in &mut topics {
        broker.send(topic.upsert(json!([1])).on(1).upsert(json!([3])));
        for replica in [&first, &second] {
            eventually("the newest row", || replica.count_rows(&[&topic.name, "hot"]) == 3);
            assert!(replica.count_rows(&[&topic.name]) < 3);
        }
    }
    assert_eq!([first, second].map(|replica| replica.daemon.terminate()), [Some(0); 2]);
    assert_eq!((lake.rows(), lake.offsets()), (json!([[1], [2], [3]]), vec![3, 1]));
}

#[test]
fn a_replica_that_is_cut_off_drops_its_tables_until_it_is_back() {
    Broker::with_outage(|| {
        let (broker, mut topic) = (broker(&["t"], &["table t"]), Topic::new("id:int64"));
        let lake = lake(&broker, "commit_interval = \"50ms\"");
        let replica = Replica::start(&lake, "log");
        wait_for_shares(&[&replica], 1);
        broker.0.broker_down(1).unwrap();
        wait_for_shares(&[&replica], 0);
        broker.0.broker_up(1).unwrap();
        broker.send(topic.upsert(json!([1])));
        lake.wait_for_rows_in("t", json!([[1]]));
    });
}

#[test]
fn so_does_one_that_is_cut_off_in_the_middle_of_a_deal() {
    let (broker, mut topic) = (broker(&["t"], &["table t"]), Topic::new("id:int64"));
    let lake = lake(&broker, "commit_interval = \"50ms\"");
    let replica = Replica::start(&lake, "log");
    wait_for_shares(&[&replica], 1);
    broker.0.request_errors(RDKafkaApiKey::JoinGroup, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_NOT_COORDINATOR; 10_000]);
    broker.0.request_errors(RDKafkaApiKey::Heartbeat, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_REBALANCE_IN_PROGRESS]);
    wait_for_shares(&[&replica], 0);
    broker.0.clear_request_errors(RDKafkaApiKey::JoinGroup);
    broker.send(topic.upsert(json!([1])));
    lake.wait_for_rows_in("t", json!([[1]]));
}

#[test]
fn a_refused_seat_is_named_and_runs_that_end_need_none() {
    let (broker, mut topic) = (broker(&["t"], &["table t"]), Topic::new("id:int64"));
    let lake = lake(&broker, "");
    lake.run("validate --config varved.toml").ok();
    broker.0.topic_error(&seat("table t"), RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED).unwrap();
    for line in ["validate --config varved.toml", RUN] {
        lake.run(line)
            .fails(1, &["`kafka.replicas`", "authorization failed", "one partition: __varved.varved.table.t"]);
    }
    broker.send(topic.upsert(json!([1])));
    lake.run(&format!("{RUN} --until-caught-up")).ok();
    lake.ingest(topic.upsert(json!([2]))).ok();
    assert_eq!(lake.rows(), json!([[1], [2]]));
}

#[test]
fn a_refused_group_and_settings_that_break_the_sharing_are_named() {
    let broker = broker(&["t"], &["table t"]);
    let refusals = [RDKafkaRespErr::RD_KAFKA_RESP_ERR_GROUP_AUTHORIZATION_FAILED; 100];
    broker.0.request_errors(RDKafkaApiKey::JoinGroup, &refusals);
    lake(&broker, "").run(RUN).fails(1, &["consumer group varved.replicas", "let this Kafka user read"]);
    for (name, value) in [("partition.assignment.strategy", "range"), ("group.instance.id", "one")] {
        let lake = Lake::new(&format!("{}\n{REPLICAS}\n\"{name}\" = \"{value}\"", broker.config("")));
        lake.run("validate --config varved.toml --offline").fails(2, &["cannot set", name]);
    }
}
