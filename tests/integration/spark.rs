//! Plans for Spark, with shell scripts in its place. The interop suite has the real one.

use serde_json::{Value, json};

use crate::support::{Lake, Topic, binary, files_in};

/// The script gets the job's file and then its folder's URL, and `$out` is where its result belongs.
fn lake_with(script: &str, more: &str) -> Lake {
    let script = format!("folder=$${{2#file://}}; out=$(dirname $folder/*/logs)/out; mkdir $out; {script}");
    let submit = json!(["/bin/sh", "-c", script, "sh"]);
    Lake::new(&format!(
        "commit_records = 2\ncompact_after_commits = 1\ncompact_on = \"spark\"\n[spark]\nsubmit = {submit}\n{more}"
    ))
}

fn history() -> (Topic, Value) {
    let mut topic = Topic::new("id:int64 name:string");
    topic.upsert(json!([1, "a"])).upsert(json!([2, "b"])).upsert(json!([1, "c"]));
    (topic, json!([[1, "c"], [2, "b"]]))
}

#[test]
fn a_job_that_fails_in_any_way_is_tried_again_and_then_done_here() {
    for (script, more, cause) in [
        ("echo 'ValueError: no room'; echo bye; exit 1", "", "exit status: 1: ValueError: no room"),
        ("exec sleep 60", "timeout = \"300ms\"", "took longer than 300ms"),
        ("true", "", "left 0 files"),
        ("touch $out/part.parquet", "", "part.parquet"),
        ("cp lake/t/*.parquet $out/", "", "has 2 rows, which are not its slice's 2"),
    ] {
        let (lake, (topic, rows)) = (lake_with(script, more), history());
        let log = lake.ingest(&topic).stderr;
        assert_eq!(log.matches(cause).count(), 3, "{log}");
        assert!(log.contains("here, since Spark failed 3 times"), "{log}");
        assert_eq!(
            (lake.select("read TABLE --view read-optimized", ""), lake.json("verify TABLE")),
            (rows, Vec::new())
        );
        assert_eq!(files_in(&lake.path("lake")).iter().find(|file| file.to_string_lossy().contains("/spark/")), None);
    }
}

#[test]
fn a_good_result_is_taken_and_its_keys_are_found() {
    let varved = binary().display().to_string();
    let script = format!("{varved} read lake/t --meta --output $out/part.parquet && cp $out/part.parquet result");
    let (lake, (mut topic, rows)) = (lake_with(&script, ""), history());
    let log = lake.ingest(&topic).stderr;
    assert!(!log.contains("Spark"), "{log}");
    let base = lake.table_path().join(lake.json("files TABLE")[0]["base_file"].as_str().unwrap());
    assert_eq!(std::fs::read(base).unwrap(), std::fs::read(lake.path("result")).unwrap());
    assert_eq!((lake.rows(), lake.json("verify TABLE")), (rows, Vec::new()));
    lake.configure("");
    lake.expect(topic.delete(json!([2])), json!([[1, "c"]]));
}

#[test]
fn half_a_setup_is_refused() {
    for (settings, cause) in [
        ("compact_on = \"spark\"", "needs a [spark] section"),
        ("[spark]\nsubmit = \"spark-submit\"", "no use unless"),
        ("compact_on = \"spark\"\n[spark]\nsubmit = \"spark-submit --master yarn\"", "a list of words"),
        ("compact_on = \"spark\"\n[spark]\nsubmit = \"no-such-program\"", "not found"),
    ] {
        Lake::new(settings).run("validate --config varved.toml").fails(2, &[cause]);
    }
}
