//! Tables that are kept equal to a query.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::support::{Daemon, Lake, Outcome, Topic, eventually};

/// A change to one row reaches only a few of their rows, so the whole query must never be run again.
const NARROW: [&str; 14] = [
    "SELECT id, upper(note) AS note, total * 2 AS twice FROM t WHERE total > 3",
    "SELECT t.id, total, region FROM t JOIN c ON t.customer = c.id",
    "SELECT t.id, c.region, r.name FROM t LEFT JOIN c ON t.customer = c.id AND total > 2 LEFT JOIN r ON r.id = c.region",
    "SELECT t.id, c.id AS customer, total FROM t FULL JOIN c ON t.customer = c.id",
    "SELECT customer, count(*) AS n, sum(total) AS total, min(note) AS note, count(DISTINCT total) AS kinds FROM t GROUP BY customer HAVING count(*) > 1",
    "SELECT name, total % 2 AS odd, avg(total) AS mean, max(t.id) AS top FROM t JOIN c ON customer = c.id JOIN r ON r.id = region GROUP BY 1, 2",
    "SELECT c.id, count(t.id) AS n, array_agg(total ORDER BY t.id) AS totals FROM t RIGHT JOIN c ON customer = c.id GROUP BY c.id",
    "SELECT n, count(*) AS customers FROM (SELECT customer, count(*) AS n FROM t GROUP BY customer) GROUP BY n",
    "SELECT id, region FROM c WHERE NOT EXISTS (SELECT 1 FROM t WHERE customer = c.id AND total > 5)",
    "SELECT DISTINCT note, customer FROM t",
    "SELECT 't' AS source, id, total AS v FROM t UNION ALL SELECT 'c', id, region FROM c",
    "SELECT a.id, b.total FROM t a JOIN t b ON a.total = b.id",
    "SELECT region, sum(total) AS total FROM d1 GROUP BY region",
    "SELECT note, region, count(*) AS n FROM t LEFT JOIN c ON customer = c.id AND region = 1 GROUP BY 1, 2",
];
const WIDE: [&str; 4] = [
    "SELECT count(*) AS n, sum(total) AS total FROM t",
    "SELECT id FROM t WHERE total > (SELECT avg(total) FROM t)",
    "SELECT id FROM c WHERE id NOT IN (SELECT customer FROM t WHERE total = 1)",
    "SELECT t.id, r.id AS region FROM t JOIN r ON t.total < r.id",
];

fn derived(name: &str, sql: &str) -> String {
    format!("[[table]]\nname = \"{name}\"\nsql = \"{sql}\"\n")
}

fn sorted(outcome: Outcome) -> Vec<String> {
    let mut lines: Vec<String> = outcome.ok().lines().map(String::from).collect();
    lines.sort();
    lines
}

struct Shop {
    topics: [Topic; 3],
    random: StdRng,
}

impl Shop {
    const TOPICS: &str = "[[table]]\ntopic = \"c\"\n[[table]]\ntopic = \"r\"\ntype = \"copy-on-write\"\n";

    fn new(seed: u64) -> Self {
        let mut topics = [
            Topic::new("id:int64 customer:int32 total:int64 note:string"),
            Topic::new("id:int64 region:int64").named("c"),
            Topic::new("id:int64 name:string").named("r"),
        ];
        for (topic, row) in topics.iter_mut().zip([json!([0, 0, 0, ""]), json!([0, 0]), json!([0, ""])]) {
            topic.upsert(row);
        }
        Self { topics, random: StdRng::seed_from_u64(seed) }
    }

    fn change(&mut self, lake: &Lake, changes: usize) {
        for _ in 0..changes {
            let mut below = |end: i64| self.random.random_range(0..end);
            let or_null = |value: i64| if value == 0 { Value::Null } else { value.into() };
            let word = json!([null, "", "a", "__null__", "b,c:d"])[below(5) as usize].clone();
            let (topic, row) = match below(6) {
                0 => (2, json!([below(4), word])),
                1 | 2 => (1, json!([below(8), or_null(below(5))])),
                _ => (0, json!([below(25), or_null(below(9)), or_null(below(10)), word])),
            };
            match below(80) {
                0 => self.topics[topic].truncate(),
                1..20 => self.topics[topic].delete(row),
                _ => self.topics[topic].upsert(row),
            };
        }
        lake.write("records.jsonl", self.topics.iter().map(Topic::lines).collect::<String>());
    }
}

fn ingest_and_log(lake: &Lake) -> String {
    let mut command = lake.command(&["ingest", "--config", "varved.toml", "records.jsonl"]);
    let outcome = Outcome::from(command.env("VARVED_LOG", "varved=debug").env("NO_COLOR", "1").output().unwrap());
    assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
    outcome.stderr
}

#[test]
fn under_random_changes_and_restarts_each_table_equals_its_query() {
    let queries = || NARROW.iter().chain(&WIDE).enumerate();
    let tables: String = queries().map(|(number, sql)| derived(&format!("d{number}"), sql)).collect();
    for seed in 0..std::env::var("VARVED_DERIVED_SEEDS").map_or(1, |count| count.parse().unwrap()) {
        let (lake, mut shop) =
            (Lake::new(&format!("compact_after_commits = 3\n{}{tables}", Shop::TOPICS)), Shop::new(seed));
        for changes in [60, 1, 4, 20, 2, 0, 8, 3, 12] {
            shop.change(&lake, changes);
            let log = ingest_and_log(&lake);
            for (number, sql) in queries() {
                assert_eq!(
                    sorted(lake.run(&format!("read lake/d{number} -f jsonl"))),
                    sorted(lake.sql(sql)),
                    "seed {seed}: {sql}"
                );
                let whole =
                    log.lines().find(|line| line.contains("whole query") && line.contains(&format!("\"d{number}\"")));
                assert!(whole.is_none() || number >= NARROW.len(), "seed {seed}: {sql}: {whole:?}");
            }
        }
        queries().for_each(|(number, _)| _ = lake.run(&format!("verify lake/d{number}")).ok());
    }
}

#[test]
fn a_daemon_that_is_killed_again_and_again_ends_up_right() {
    let (lake, mut shop) = (Lake::new(Shop::TOPICS), Shop::new(7));
    std::fs::rename(lake.path("varved.toml"), lake.path("sources.toml")).unwrap();
    let table = derived("d", NARROW[5]);
    lake.write(
        "varved.toml",
        format!(
            "warehouse = \"lake\"\n{table}commit_interval = \"20ms\"\npartition_by = \"odd\"\ncompact_after_commits = 2"
        ),
    );
    let is_right = || {
        lake.run("read lake/d").code == Some(0)
            && sorted(lake.run("read lake/d -f jsonl")) == sorted(lake.sql(NARROW[5]))
    };
    for round in 0..12 {
        shop.change(&lake, 25);
        lake.run("ingest --config sources.toml records.jsonl").ok();
        let _daemon = Daemon::start(&lake);
        std::thread::sleep(std::time::Duration::from_millis(shop.random.random_range(0..600)));
        if round % 4 == 3 {
            shop.change(&lake, 10);
            lake.run("ingest --config sources.toml records.jsonl").ok();
            eventually("the query's rows", is_right);
        }
    }
    lake.run("run --config varved.toml --until-caught-up").ok();
    lake.run("verify lake/d").ok();
}

fn totals() -> (Lake, Topic) {
    let lake = Lake::new(&derived("d", "SELECT kind, sum(v) AS v FROM t GROUP BY kind"));
    let mut topic = Topic::new("id:int64 kind:string v:int64");
    lake.ingest(topic.upsert(json!([1, "a", 1])).upsert(json!([2, "b", 2])).upsert(json!([3, "c", 3]))).ok();
    (lake, topic)
}

#[test]
fn a_pull_of_it_has_only_the_rows_that_changed() {
    let (lake, mut topic) = totals();
    lake.run("pull lake/d --consumer me").ok();
    lake.ingest(topic.upsert(json!([1, "b", 1])).upsert(json!([4, "c", 0]))).ok();
    assert_eq!(
        lake.select("pull lake/d --consumer me", "kind _change v"),
        json!([["a", "delete", null], ["b", "upsert", 3]])
    );
    let commits = lake.json("timeline lake/d").len();
    lake.ingest(&topic).ok();
    assert_eq!(lake.json("timeline lake/d").len(), commits);
}

#[test]
fn it_recovers_from_lost_history_an_erasure_and_a_restore() {
    let (lake, mut topic) = totals();
    let first = lake.json("timeline lake/d").last().unwrap()["instant"].as_str().unwrap().to_string();
    lake.write("more.csv", "id,kind,v\n1,b,5\n");
    for command in ["upsert TABLE more.csv", "compact TABLE", "clean TABLE --retain 0s"] {
        lake.run(command).ok();
    }
    lake.ingest(topic.delete(json!([3]))).ok();
    assert_eq!(lake.select("read lake/d", ""), json!([["b", 7]]));
    lake.run(&format!("restore lake/d --to {first}")).ok();
    lake.ingest(&topic).ok();
    assert_eq!(lake.select("read lake/d", ""), json!([["b", 7]]));
    lake.run("erase TABLE --key 2").ok();
    lake.run(&format!("restore lake/d --to {first}")).fails(1, &["an erasure ended the history"]);
    lake.ingest(&topic).ok();
    assert_eq!(lake.select("read lake/d", ""), json!([["b", 5]]));
    lake.run("upsert lake/d more.csv").fails(1, &["derived table"]);
}

#[test]
fn it_follows_new_columns_and_a_new_query() {
    let (lake, mut topic) = (Lake::new(&derived("d", "SELECT * FROM t")), Topic::new("id:int32 v:int32"));
    lake.ingest(topic.upsert(json!([1, 1]))).ok();
    lake.ingest(topic.alter("id:int64 v:int64 w:string").upsert(json!([2, 1i64 << 40, "x"]))).ok();
    assert_eq!(lake.select("read lake/d", ""), json!([[1, 1, null], [2, 1i64 << 40, "x"]]));
    lake.configure(&derived("d", "SELECT id, -v AS v, w FROM t WHERE id = 1"));
    lake.ingest(&topic).ok();
    assert_eq!(lake.select("read lake/d", ""), json!([[1, -1, null]]));
    let chain = |first: &str| derived("d", first) + &derived("e", "SELECT id, x FROM d");
    for (value, want) in [("'a'", json!("a")), ("v + 1", json!(2))] {
        lake.configure(&chain(&format!("SELECT id, {value} AS x FROM t WHERE id = 1")));
        lake.ingest(&topic).ok();
        assert_eq!(
            [lake.select("read lake/d", ""), lake.select("read lake/e", "")],
            [json!([[1, want]]), json!([[1, want]])]
        );
    }
    lake.run("pull lake/d --since 2020-01-01").ok();
    lake.configure(&chain("SELECT v AS id, count(*) AS n, w AS x FROM t GROUP BY v, w"));
    lake.ingest(&topic).fails(2, &["another key", "new `name`"]);
}

#[test]
fn it_may_read_the_snapshot_view_of_a_table_that_is_yet_to_be_made() {
    let lake = Lake::new(&derived("d", "SELECT id FROM t_rt"));
    lake.ingest(Topic::new("id:int64").upsert(json!([1]))).ok();
    assert_eq!(lake.select("read lake/d", ""), json!([[1]]));
}

#[test]
fn a_key_that_cannot_be_proved_is_taken_on_trust_and_checked() {
    let lake = Lake::new(&(derived("d", "SELECT md5(v) AS k, length(v) AS n FROM t") + "key = \"k\""));
    let mut topic = Topic::new("id:int64 v:string");
    lake.ingest(topic.upsert(json!([1, "a"])).upsert(json!([2, "bb"]))).ok();
    lake.ingest(topic.upsert(json!([3, "a"]))).fails(1, &["two rows with the same key (k)"]);
    lake.ingest(topic.delete(json!([2])).upsert(json!([3, "ccc"]))).ok();
    assert_eq!(lake.select("read lake/d", "n"), json!([[1], [3]]));
}

#[test]
fn an_error_of_its_query_quotes_no_value() {
    for (sql, settings, cause) in [
        ("SELECT id, CAST(v AS int) AS n FROM t", "", "cannot be cast"),
        ("SELECT id, to_timestamp(v) AS at FROM t", "", "its query fails"),
        ("SELECT id, date_trunc(v, TIMESTAMP '2024-01-01') AS at FROM t", "", "its query fails"),
        ("SELECT lower(v) AS k FROM t", "key = \"k\"", "same key"),
    ] {
        let lake = Lake::new(&(derived("d", sql) + settings));
        let mut topic = Topic::new("id:int64 v:string");
        lake.write("records.jsonl", topic.upsert(json!([1, "ada@example"])).upsert(json!([2, "ada@example"])).lines());
        let mut command = lake.command(&["ingest", "--config", "varved.toml", "records.jsonl"]);
        let outcome = Outcome::from(command.env("VARVED_LOG", "varved=debug").output().unwrap());
        assert!(!outcome.stderr.contains("ada@"), "{}", outcome.stderr);
        outcome.fails(1, &[cause, "`varved sql`"]);
    }
}

#[test]
fn a_result_larger_than_memory_shows_whole_or_not_at_all() {
    let lake = Lake::new("");
    lake.write("t.csv", (0..60_000).fold("id,v\n".to_string(), |text, id| text + &format!("{id},{id:0100}x\n")));
    lake.run("upsert TABLE t.csv --key id").ok();
    let query = "SELECT a.id, a.v, b.v AS next FROM t a JOIN t b ON a.id + 1 = b.id";
    lake.write("varved.toml", format!("warehouse = \"lake\"\nmemory = \"64MiB\"\n{}", derived("d", query)));
    let mut killed = lake.command(&["run", "--config", "varved.toml", "--until-caught-up"]).spawn().unwrap();
    let commits_begun = || {
        let names = std::fs::read_dir(lake.path("lake/d/.hoodie/timeline")).into_iter().flatten().flatten();
        names.filter(|entry| entry.path().extension().is_some_and(|end| end == "inflight")).count()
    };
    // There is no deadline, since queries have the lowest priority and other tests may keep every core busy.
    while commits_begun() < 3 {
        assert_eq!(killed.try_wait().unwrap(), None);
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    killed.kill().unwrap();
    killed.wait().unwrap();
    assert!([0, 59_999].contains(&lake.sql("SELECT id FROM d").ok().lines().count()));
    lake.run("run --config varved.toml --until-caught-up").ok();
    lake.run("verify lake/d").ok();
    assert!(lake.json("timeline lake/d").len() > 3);
    assert_eq!(sorted(lake.sql("SELECT * FROM d")), sorted(lake.sql(query)));
}

#[test]
fn a_query_that_cannot_be_kept_right_is_refused_before_any_table_exists() {
    for (sql, reason) in [
        ("SELECT * FROM t ORDER BY v LIMIT 3", "LIMIT"),
        ("SELECT id, rank() OVER (ORDER BY v) AS r FROM t", "window function rank()"),
        ("SELECT id, now() AS at FROM t", "now()"),
        ("SELECT id FROM t WHERE random() < 0.5 AND current_date > v", "random()"),
        ("SELECT kind, array_agg(v) AS vs FROM t GROUP BY kind", "ORDER BY"),
        ("SELECT kind, sum(v) FROM t GROUP BY ROLLUP (kind)", "ROLLUP"),
        ("SELECT * FROM changes(t, 'earliest')", "changes()"),
        ("SELECT id, _hoodie_file_name FROM t", "_hoodie_file_name"),
        ("SELECT * FROM d", "itself"),
        ("DELETE FROM t", "one SELECT"),
        ("SELEC 1", "cannot be read"),
    ] {
        Lake::new(&derived("d", sql)).run("validate --config varved.toml --offline").fails(2, &["table d", reason]);
    }
}

#[test]
fn a_query_that_does_not_fit_its_sources_is_refused_at_start() {
    let (lake, topic) = totals();
    for (sql, settings, reason) in [
        ("SELECT kind, v FROM t", "", "tell its rows apart"),
        ("SELECT * FROM t", "key = \"kind\"", "set `key = [\"id\"]`"),
        ("SELECT a.id, b.id AS other FROM t a JOIN t b ON a.kind = b.kind", "key = \"id\"", "same key"),
        ("SELECT id FROM t UNION ALL SELECT id FROM t", "", "tell its rows apart"),
        ("SELECT * FROM t JOIN d ON t.kind = d.kind", "", "two columns named `kind`"),
        ("SELECT id, w FROM t", "", "No field named w"),
        ("SELECT * FROM t_ro", "", "t_ro"),
        ("SELECT * FROM tt", "", "nearest name is `t`"),
    ] {
        lake.configure(&(derived("e", sql) + settings));
        lake.ingest(&topic).fails(2, &["table e", reason]);
        assert!(!lake.path("lake/e").exists());
    }
}
