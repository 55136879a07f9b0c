//! The daemon on librdkafka's embedded broker. The interop suite has what that cannot show, such as transactions.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rdkafka::types::RDKafkaApiKey;
use serde_json::json;

use crate::support::{Broker, Daemon, Lake, Monitor, Outcome, PLACEHOLDER, Server, Topic, eventually};

const CATCH_UP: &str = "run --config varved.toml --until-caught-up";

/// The command that an error advises, without `varved`.
fn advice_in(outcome: &Outcome) -> String {
    let advice = outcome.stderr.split('`').find_map(|quoted| quoted.strip_prefix("varved "));
    advice.unwrap_or_else(|| panic!("there is no advice in {}", outcome.stderr)).into()
}

#[test]
fn the_daemon_follows_a_topic_through_an_outage_and_stops_on_sigterm() {
    Broker::with_outage(|| {
        let (broker, mut topic) = (Broker::with_topics(&["t"]), Topic::new("id:int64"));
        let lake = Lake::new(&broker.config("commit_interval = \"50ms\""));
        let daemon = Daemon::start(&lake);
        broker.send(topic.upsert(json!([1])));
        lake.wait_for_rows(json!([[1]]));
        broker.0.broker_down(1).unwrap();
        eventually("a warning", || std::fs::read_to_string(lake.path("log")).unwrap().contains("WARN"));
        broker.0.broker_up(1).unwrap();
        broker.send(topic.on(1).upsert(json!([2])));
        lake.wait_for_rows(json!([[1], [2]]));
        assert_eq!(daemon.terminate(), Some(0));
    });
}

#[test]
fn sigterm_commits_what_is_buffered() {
    let (broker, mut topic) = (Broker::with_topics(&["t"]), Topic::new("id:int64"));
    let lake = Lake::new(&broker.config("commit_interval = \"1h\"\ncommit_records = 2"));
    broker.send(topic.upsert(json!([1])).upsert(json!([2])).upsert(json!([3])));
    let daemon = Daemon::start(&lake);
    lake.wait_for_rows(json!([[1], [2]]));
    assert_eq!((daemon.terminate(), lake.rows()), (Some(0), json!([[1], [2], [3]])));
}

#[test]
fn a_key_change_holds_its_partition_until_its_delete_comes() {
    let (broker, mut topic) = (Broker::with_topics(&["t"]), Topic::new("id:int64 body:string"));
    let lake = Lake::new(&broker.config("commit_interval = \"50ms\""));
    broker.send(
        topic
            .upsert(json!([1, "older"]))
            .on(1)
            .upsert(json!([3, "x"]))
            .at(500)
            .take_key(&json!([1]), json!([2, PLACEHOLDER])),
    );
    let _daemon = Daemon::start(&lake);
    lake.wait_for_rows(json!([[1, "older"], [3, "x"]]));
    broker.send(
        topic
            .upsert(json!([4, "y"]))
            .on(0)
            .at(400)
            .upsert(json!([1, "newer"]))
            .at(500)
            .give_up_key(json!([1]), &json!([2])),
    );
    lake.wait_for_rows(json!([[2, "newer"], [3, "x"], [4, "y"]]));
}

#[test]
fn expired_offsets_stop_that_table_alone_until_a_seek() {
    let (broker, mut topic) = (Broker::with_topics(&["t", "u"]), Topic::new("id:int64 v:string"));
    let mut lake = Lake::new(&broker.config("[[table]]\ntopic = \"u\""));
    broker.send(topic.upsert(json!([1, ""])));
    lake.run(CATCH_UP).ok();
    // The embedded broker keeps 5 MiB of a partition.
    (0..12).for_each(|_| _ = topic.upsert(json!([2, "x".repeat(600_000)])));
    topic.upsert(json!([2, ""])).name = "u".into();
    broker.send(topic.upsert(json!([7, ""])));

    let outcome = lake.run(CATCH_UP);
    let advice = advice_in(&outcome);
    outcome.fails(1, &["table t stopped", "partition 0 is to go on at offset 1, but now starts at"]);
    assert_eq!(lake.rows(), json!([[1, ""]]));
    lake.run(&advice).ok();
    lake.run(CATCH_UP).ok();
    assert_eq!(lake.rows(), json!([[1, ""], [2, ""]]));
    lake.table = "u".into();
    assert_eq!(lake.rows(), json!([[7, ""]]));
}

#[test]
fn another_topic_of_the_same_name_stops_the_table_and_a_seek_resumes_the_running_daemon() {
    let (old, new, mut topic) = (Broker::with_topics(&["t"]), Broker::with_topics(&["t"]), Topic::new("id:int64"));
    let lake = Lake::new(&old.config(""));
    old.send(topic.upsert(json!([1])));
    lake.run(CATCH_UP).ok();
    new.send(topic.upsert(json!([2])).upsert(json!([3])));
    lake.configure(&new.config("commit_interval = \"50ms\""));
    lake.run("validate --config varved.toml").fails(1, &["stored offsets mean nothing"]);

    let _daemon = Daemon::start(&lake);
    eventually("the stop", || std::fs::read_to_string(lake.path("log")).unwrap().contains("table t stopped"));
    lake.run("seek TABLE --earliest").ok();
    lake.wait_for_rows(json!([[1], [2], [3]]));
}

#[test]
fn a_missing_topic_and_an_unreachable_broker_are_named() {
    Broker::with_outage(|| {
        let broker = Broker::with_topics(&["other"]);
        let lake = Lake::new(&broker.config(""));
        lake.run(CATCH_UP).fails(1, &["has no topic t"]);
        assert!(!lake.table_path().exists());
        broker.0.broker_down(1).unwrap();
        lake.run("run --config varved.toml")
            .fails(1, &["cannot reach Kafka", &broker.0.bootstrap_servers(), "`kafka.brokers`"]);
    });
}

#[test]
fn an_oauth_token_is_asked_for_with_client_credentials_and_never_logged() {
    let (broker, server) =
        (Broker::with_topics(&["t"]), Server::start(|_, _| (200, json!({"access_token": "SECRET"}).to_string())));
    let login = format!(
        "[kafka.oauth]\ntoken_url = \"{}/token\"\nclient_id = \"id\"\nclient_secret = \"SECRET\"\nscope = \"a b\"",
        server.url
    );
    let lake = Lake::new(&format!("{}\n{login}", broker.config("")));
    let outcome: Outcome =
        lake.command(&["validate", "--config", "varved.toml"]).env("VARVED_LOG", "trace").output().unwrap().into();
    assert!(!outcome.stderr.contains("SECRET"), "{}", outcome.stderr);
    // The embedded broker speaks neither TLS nor SASL, so the login itself is the interop suite's to test.
    assert!(outcome.code == Some(1) && outcome.stderr.contains("error: cannot reach Kafka"), "{}", outcome.stderr);
    let request = &server.requests.lock().unwrap()[0];
    assert!(
        request.contains("Basic aWQ6U0VDUkVU") && request.ends_with("grant_type=client_credentials&scope=a+b"),
        "{request}"
    );
}

#[test]
fn a_key_change_that_waits_in_vain_does_not_end_the_wait_of_another() {
    let (broker, mut topic) = (Broker::with_topics(&["t"]), Topic::new("id:int64 body:string"));
    let lake = Lake::new(&broker.config("commit_interval = \"50ms\""));
    topic.upsert(json!([1, "older"])).upsert(json!([5, "x"])).at(200).take_key(&json!([5]), json!([6, PLACEHOLDER]));
    broker.send(topic.on(1).upsert(json!([3, "y"])).at(500).take_key(&json!([1]), json!([2, PLACEHOLDER])));
    let _daemon = Daemon::start(&lake);
    lake.wait_for_rows(json!([[1, "older"], [3, "y"], [5, "x"]]));
    broker.send(topic.on(0).at(400).upsert(json!([1, "newer"])).at(500).give_up_key(json!([1]), &json!([2])));
    lake.wait_for_rows(json!([[2, "newer"], [3, "y"], [5, "x"]]));
    assert_eq!(lake.select("dead-letters list TABLE", "partition offset"), json!([[0, 2]]));
}

#[test]
fn it_stays_unready_through_an_outage_though_it_has_no_topic_and_is_reloaded() {
    Broker::with_outage(|| {
        let broker = Broker::with_topics(&["other"]);
        let lake = Lake::new(&broker.config(Monitor::CONFIG));
        let (daemon, monitor) = (Daemon::start(&lake), Monitor::of(&lake));
        let stays_unready = |tenths: u32| {
            for _ in 0..tenths {
                assert_eq!(monitor.get("/readyz").0, 503);
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
        };
        eventually("readiness", || monitor.get("/readyz").0 == 200);
        broker.0.broker_down(1).unwrap();
        eventually("no readiness", || monitor.get("/readyz").0 == 503);
        // Until the next search for topics has begun.
        stays_unready(40);
        daemon.signal("HUP");
        eventually("the reload", || lake.log().contains("reloaded"));
        stays_unready(10);
    });
}

#[test]
fn a_table_that_is_paused_holds_no_records() {
    let broker = Broker::with_topics(&["t"]);
    let config = |more: &str| broker.config(&format!("commit_interval = \"1h\"\n{more}\n{}", Monitor::CONFIG));
    let lake = Lake::new(&config(""));
    let (daemon, monitor) = (Daemon::start(&lake), Monitor::of(&lake));
    broker.send(Topic::new("id:int64").upsert(json!([1])));
    eventually("a buffered record", || monitor.of_t("buffered_bytes") > Some(0.0));
    lake.configure(&config("paused = true"));
    daemon.signal("HUP");
    lake.wait_for_rows(json!([[1]]));
    eventually("an empty buffer", || monitor.of_t("buffered_bytes") == Some(0.0));
}

#[test]
fn a_new_table_on_a_topic_whose_first_records_expired_stops_until_a_seek() {
    let broker = Broker::with_topics(&["t"]);
    let mut topic = Topic::new("id:int64 v:string");
    topic.upsert(json!([1, "snapshot"]));
    // The embedded broker keeps 5 MiB of a partition.
    for _ in 0..12 {
        broker.send(topic.upsert(json!([2, "x".repeat(600_000)])));
    }
    broker.send(topic.upsert(json!([2, ""])));
    for table in ["topic = \"t\"", "topic_pattern = \"t.*\""] {
        let lake = Lake::new("");
        lake.write("varved.toml", broker.config(&format!("warehouse = \"lake\"\n[[table]]\n{table}")));
        lake.run(CATCH_UP).fails(1, &["table t stopped", "first records of t have expired"]);
        lake.run(&advice_in(&lake.run(CATCH_UP))).ok();
        lake.run(CATCH_UP).ok();
        assert_eq!(lake.rows(), json!([[2, ""]]));
    }
    let lake = Lake::new(&broker.config("accept_expired_start = true"));
    lake.run(CATCH_UP).ok();
    assert_eq!(lake.rows(), json!([[2, ""]]));
}

/// A broker that tells neither its cluster's id nor its topics', so that another can stand for it after a crash.
fn broker_without_ids() -> Broker {
    let broker = Broker::with_topics(&["t"]);
    broker.0.apiversion(RDKafkaApiKey::Metadata, Some(0), Some(1)).unwrap();
    broker.0.apiversion(RDKafkaApiKey::Fetch, Some(0), Some(11)).unwrap();
    broker
}

fn send_ids(broker: &Broker, ids: &[i64]) {
    let mut topic = Topic::new("id:int64");
    for id in ids {
        topic.upsert(json!([id]));
    }
    broker.send(&mut topic);
}

#[test]
fn a_broker_that_has_lost_records_stops_the_table_until_it_reads_them_again() {
    for new_ids in [&[12, 13][..], &[12, 13, 14]] {
        let before = broker_without_ids();
        send_ids(&before, &[0, 1, 2, 3]);
        let lake = Lake::new(&before.config(""));
        lake.run(CATCH_UP).ok();

        let after = broker_without_ids();
        send_ids(&after, &[0, 1]);
        after.0.partition_leader("t", 0, Some(1)).unwrap();
        send_ids(&after, new_ids);
        lake.configure(&after.config(""));
        let outcome = lake.run(CATCH_UP);
        let advice = advice_in(&outcome);
        outcome.fails(1, &["table t stopped", "Kafka has lost records of t partition 0"]);
        assert_eq!(lake.rows(), json!([[0], [1], [2], [3]]));

        lake.run(&advice).ok();
        lake.run(CATCH_UP).ok();
        let all: Vec<[i64; 1]> = [0, 1, 2, 3].iter().chain(new_ids).map(|id| [*id]).collect();
        assert_eq!(lake.rows(), json!(all));
    }
}

#[test]
fn a_new_leader_that_has_every_record_stops_nothing() {
    let broker = Broker::with_topics(&["t"]);
    let lake = Lake::new(&broker.config("commit_records = 1"));
    for id in [1, 3] {
        send_ids(&broker, &[id]);
        broker.0.partition_leader("t", 0, Some(1)).unwrap();
        lake.run(CATCH_UP).ok();
        send_ids(&broker, &[id + 1]);
    }
    lake.run(CATCH_UP).ok();
    assert_eq!(lake.rows(), json!([[1], [2], [3], [4]]));
}

/// Answers as a broker until the client sends its SASL login, and returns that request.
fn sasl_login_of(mut client: TcpStream) -> String {
    const API_VERSIONS: u8 = 18;
    const SASL_HANDSHAKE: u8 = 17;
    const SASL_AUTHENTICATE: u8 = 36;
    loop {
        let mut length = [0; 4];
        client.read_exact(&mut length).unwrap();
        let mut request = vec![0; u32::from_be_bytes(length) as usize];
        client.read_exact(&mut request).unwrap();
        // The request's correlation id, and no error.
        let mut reply = [&request[4..8], &[0, 0]].concat();
        match request[1] {
            // Version 3: two calls, each in versions 0 to 1, and no throttling.
            API_VERSIONS => {
                reply.push(3);
                reply.extend([SASL_HANDSHAKE, SASL_AUTHENTICATE].iter().flat_map(|&key| [0, key, 0, 0, 0, 1, 0]));
                reply.extend([0; 5]);
            }
            SASL_HANDSHAKE => reply.extend(b"\0\0\0\x01\0\x0bOAUTHBEARER"),
            _ => return String::from_utf8_lossy(&request).into(),
        }
        client.write_all(&[&(reply.len() as u32).to_be_bytes()[..], &reply].concat()).unwrap();
    }
}

#[test]
fn oauth_extensions_are_sent_with_the_token() {
    let broker = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = |extensions: &str| {
        format!(
            "[kafka]\nbrokers = \"{}\"\n[kafka.oauth]\ntoken_file = \"token\"\n[kafka.options]\n\
             \"security.protocol\" = \"sasl_plaintext\"\n\"sasl.oauthbearer.extensions\" = \"{extensions}\"",
            broker.local_addr().unwrap()
        )
    };
    let lake = Lake::new(&config("logicalCluster"));
    lake.write("token", "abc");
    lake.run("validate --config varved.toml --offline").fails(2, &["sasl.oauthbearer.extensions", "identityPoolId="]);
    lake.configure(&config("logicalCluster=lkc-1, identityPoolId=pool-2"));
    lake.run("validate --config varved.toml --offline").ok();

    let _daemon = Daemon::start(&lake);
    let login = sasl_login_of(broker.accept().unwrap().0);
    assert!(login.contains("auth=Bearer abc\x01logicalCluster=lkc-1\x01identityPoolId=pool-2\x01"), "{login:?}");
}
