//! Named consumers, and following a table.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::{Daemon, Lake, Outcome, Topic, binary, eventually};

const PULL: &str = "pull TABLE --consumer job";

#[test]
fn a_consumer_gets_each_change_once_and_can_be_reset() {
    Lake::of_both_types("", |lake| {
        let mut topic = Topic::new("id:int64");
        lake.ingest(topic.upsert(json!([1])).upsert(json!([2]))).ok();
        assert_eq!(lake.select(PULL, "id"), json!([[1], [2]]));
        assert_eq!(lake.select(PULL, "id"), json!([]));
        lake.ingest(topic.delete(json!([1])).upsert(json!([3]))).ok();
        assert_eq!(
            lake.select("consumers list TABLE", "name position state"),
            json!([["job", lake.commits()[0], "behind"]])
        );
        assert_eq!(lake.select(PULL, "id _change"), json!([[1, "delete"], [3, "upsert"]]));

        lake.run(&format!("consumers reset TABLE job --to {}", lake.commits()[0])).ok();
        assert_eq!(lake.select(PULL, "id"), json!([[1], [3]]));
        lake.run("consumers reset TABLE late --to latest").ok();
        assert_eq!(lake.select("pull TABLE --consumer late", "id"), json!([]));
        lake.run("consumers delete TABLE job").ok();
        lake.run("consumers delete TABLE job").fails(1, &["`job`"]);
    });
}

#[test]
fn a_consumer_stays_where_it_is_if_its_output_fails() {
    let lake = Lake::new("");
    lake.ingest(Topic::new("id:int64").upsert(json!([1]))).ok();
    lake.run(&format!("{PULL} --output /dev/full")).fails(1, &["/dev/full"]);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let closed = lake.command(&["pull", "lake/t", "--consumer", "job"]).stdout(writer).output().unwrap();
    assert_eq!(closed.status.code(), Some(1));
    assert_eq!(lake.select(PULL, "id"), json!([[1]]));
}

/// Runs a line of shell, in which `$0` is the binary.
fn in_shell(lake: &Lake, line: &str) -> Outcome {
    Command::new("sh").arg("-c").arg(line).arg(binary()).current_dir(lake.path("")).output().unwrap().into()
}

#[test]
fn a_consumer_stays_where_it_is_if_stdout_is_closed() {
    let lake = Lake::new("");
    lake.ingest(Topic::new("id:int64").upsert(json!([1]))).ok();
    for closed in [">&-", "<&- >&-", "--output /dev/stdout >&-", "--follow >&-"] {
        in_shell(&lake, &format!("\"$0\" pull lake/t --consumer job {closed}")).fails(1, &["cannot write"]);
    }
    assert_eq!(lake.select(PULL, "id"), json!([[1]]));
    // Python's `DEVNULL` is open for reading too.
    for (name, discarded) in [("a", ">/dev/null"), ("b", "1<>/dev/null")] {
        in_shell(&lake, &format!("\"$0\" pull lake/t --consumer {name} {discarded}")).ok();
        assert_eq!(lake.select(&format!("pull TABLE --consumer {name}"), "id"), json!([]));
    }
}

#[test]
fn a_follower_that_meets_a_full_disk_leaves_no_half_row() {
    let lake = Lake::new("");
    let mut topic = Topic::new("id:int64 body:string");
    (0..40).for_each(|id| _ = topic.upsert(json!([id, "a \"line\"\n".repeat(200)])));
    lake.ingest(&topic).ok();
    // A write past the limit fails if the signal is ignored, and otherwise kills.
    for (name, trap) in [("failed", "trap '' XFSZ;"), ("killed", "")] {
        for format in ["csv", "jsonl"] {
            let file = format!("{name}.{format}");
            let follow = format!("pull lake/t --consumer {name}-{format} --follow --output {file}");
            assert_ne!(
                in_shell(&lake, &format!("{trap} ulimit -c 0; ulimit -f 64; exec \"$0\" {follow}")).code,
                Some(0)
            );
            let _follower = Daemon::running(&lake, &follow);
            eventually("the consumer", || {
                let consumers = lake.json("consumers list TABLE");
                consumers
                    .iter()
                    .any(|row| row["name"] == format!("{name}-{format}") && row["position"] == lake.commits()[0])
            });
            lake.run(&format!("upsert {name}-{format} {file} --key id")).ok();
            assert_eq!(lake.select(&format!("read {name}-{format}"), ""), lake.rows());
        }
    }
}

#[test]
fn a_paused_consumers_files_are_held_for_the_stated_time_and_then_it_expires() {
    let (lake, mut topic) =
        (Lake::new("retain = \"0s\"\ncompact_after_commits = 1\ncommit_records = 1"), Topic::new("id:int64"));
    lake.ingest(topic.upsert(json!([1])).upsert(json!([2]))).ok();
    lake.run(PULL).ok();
    lake.ingest(topic.delete(json!([1])).upsert(json!([3])).upsert(json!([4]))).ok();
    lake.run("clean TABLE --archive-after 0s").ok();
    assert_eq!(lake.select(PULL, "id _change"), json!([[1, "delete"], [3, "upsert"], [4, "upsert"]]));

    lake.configure("retain = \"0s\"\nwait_for_consumers = \"0s\"");
    lake.ingest(topic.delete(json!([2]))).ok();
    lake.run(PULL).fails(1, &["expired", "consumers reset"]);
    assert_eq!(lake.select("consumers list TABLE", "state"), json!([["expired"]]));
    lake.run("consumers reset TABLE job").ok();
    assert_eq!(lake.select(PULL, "id"), json!([[3], [4]]));
}

#[test]
fn a_follower_prints_each_commit_and_ends_with_its_reader() {
    let (lake, mut topic) = (Lake::new(""), Topic::new("id:int64"));
    lake.ingest(topic.upsert(json!([0]))).ok();
    let arguments = ["pull", "lake/t", "--consumer", "job", "--follow", "--format", "jsonl"];
    let mut follower = lake.command(&arguments).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    for id in 0..3 {
        lake.ingest(topic.upsert(json!([id + 1]))).ok();
        assert_eq!(serde_json::from_str::<Value>(&lines.next().unwrap().unwrap()).unwrap()["_change"], "upsert");
    }
    lines.next().unwrap().unwrap();
    drop(lines);
    lake.ingest(topic.upsert(json!([9]))).ok();
    assert!(follower.wait().unwrap().success());
    assert_eq!(lake.select(PULL, "id"), json!([[9]]));
}

#[test]
fn a_consumer_moves_only_once_its_job_has_succeeded_or_it_is_acknowledged() {
    let (lake, mut topic) = (Lake::new(""), Topic::new("id:int64"));
    let pull_into = |script: &str| {
        let arguments = ["pull", "lake/t", "--consumer", "job", "--", "/bin/sh", "-c", script];
        Outcome::from(lake.command(&arguments).output().unwrap())
    };
    lake.ingest(topic.upsert(json!([1]))).ok();
    pull_into("cat; exit 3").fails(1, &["3", "has not moved"]);
    lake.run(&format!("{PULL} -- no-such-job")).fails(1, &["no-such-job"]);
    assert!(pull_into("cat").ok().contains(r#""id":1"#));
    assert_eq!(pull_into("cat").ok(), "");

    lake.ingest(topic.upsert(json!([2]))).ok();
    let unacknowledged = lake.run(&format!("{PULL} --no-ack")).stderr;
    lake.ingest(topic.upsert(json!([3]))).ok();
    assert_eq!(lake.select(&format!("{PULL} --no-ack"), "id"), json!([[2], [3]]));
    lake.run(unacknowledged.split('`').nth(1).unwrap().strip_prefix("varved ").unwrap()).ok();
    assert_eq!(lake.select(PULL, "id"), json!([[3]]));
}
