//! The Flight server, through arrow-rs's client. The interop suite has pyarrow's and ADBC's, TLS and S3.

use std::fs::File;
use std::net::TcpStream;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Int64Array, RecordBatch};
use arrow::compute::cast;
use arrow::util::display::array_value_to_string;
use arrow_flight::decode::DecodedPayload;
use arrow_flight::error::FlightError;
use arrow_flight::sql::client::FlightSqlServiceClient;
use arrow_flight::sql::{CommandGetSqlInfo, CommandStatementQuery, ProstMessageExt};
use arrow_flight::{Action, FlightClient, FlightDescriptor, FlightInfo, Ticket};
use futures::{StreamExt, TryStreamExt};
use prost::Message;
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tonic::Code;

use crate::support::{Broker, Daemon, Lake, PLACEHOLDER, Topic, binary, eventually};

const LISTEN: &str = "[flight]\nlisten = \"127.0.0.1:0\"\n";

struct Client {
    flight: FlightClient,
    runtime: Runtime,
}

impl Client {
    fn address(lake: &Lake) -> String {
        eventually("the server", || lake.log().contains("grpc://"));
        lake.log().split("grpc://").nth(1).unwrap().split_whitespace().next().unwrap().into()
    }

    fn of(lake: &Lake) -> Self {
        let address = Self::address(lake);
        let (runtime, endpoint) =
            (Runtime::new().unwrap(), tonic::transport::Channel::from_shared(format!("http://{address}")));
        Self { flight: FlightClient::new(runtime.block_on(endpoint.unwrap().connect()).unwrap()), runtime }
    }

    fn ask(&mut self, descriptor: FlightDescriptor) -> Result<FlightInfo, FlightError> {
        self.runtime.block_on(self.flight.get_flight_info(descriptor))
    }

    fn info(&mut self, path: &str) -> Result<FlightInfo, FlightError> {
        self.ask(FlightDescriptor::new_path(path.split(' ').map(String::from).collect()))
    }

    fn get(&mut self, ticket: Ticket) -> Result<Vec<RecordBatch>, FlightError> {
        self.runtime.block_on(async { self.flight.do_get(ticket).await?.try_collect().await })
    }

    fn fetch(&mut self, info: &FlightInfo) -> Vec<String> {
        let batches = info.endpoint.iter().flat_map(|endpoint| self.get(endpoint.ticket.clone().unwrap()).unwrap());
        lines(&batches.collect::<Vec<_>>())
    }

    fn rows(&mut self, path: &str) -> Vec<String> {
        let info = self.info(path).unwrap();
        self.fetch(&info)
    }

    fn sql(&mut self, query: &str) -> Result<Vec<String>, FlightError> {
        let command = CommandStatementQuery { query: query.into(), transaction_id: None };
        let info = self.ask(FlightDescriptor::new_cmd(command.as_any().encode_to_vec()))?;
        Ok(lines(&self.get(info.endpoint[0].ticket.clone().unwrap())?))
    }
}

/// Sorted, and without commit times.
fn lines(batches: &[RecordBatch]) -> Vec<String> {
    let line = |batch: &RecordBatch, row| {
        let values = batch.columns().iter().map(|column| array_value_to_string(column, row).unwrap());
        values.filter(|value| !value.is_empty() && value.len() != 17).collect::<Vec<_>>().join(" ")
    };
    let mut lines: Vec<String> =
        batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |row| line(batch, row))).collect();
    lines.sort();
    lines
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, FlightError>, code: Code, words: &str) {
    let Err(FlightError::Tonic(status)) = result else { panic!("{result:?}") };
    assert!(status.code() == code && status.message().contains(words), "{status:?}");
}

/// The partition `a` has a log, and `b` has none. The daemon only serves.
fn served(flight: &str) -> (Lake, Topic, Daemon) {
    let (lake, mut topic) =
        (Lake::new("partition_by = \"part\"\ncompact_after_commits = 0"), Topic::new("id:int64 part:string"));
    lake.ingest(topic.upsert(json!([1, "a"])).upsert(json!([2, "a"])).upsert(json!([3, "b"]))).ok();
    lake.ingest(topic.delete(json!([1])).upsert(json!([4, "a"]))).ok();
    std::fs::rename(lake.path("varved.toml"), lake.path("sources.toml")).unwrap();
    lake.write("varved.toml", format!("warehouse = \"lake\"\n{LISTEN}{flight}"));
    let daemon = Daemon::start(&lake);
    (lake, topic, daemon)
}

fn ingest(lake: &Lake, topic: &Topic) {
    lake.write("records.jsonl", topic.lines());
    lake.run("ingest --config sources.toml records.jsonl").ok();
}

fn locations(info: &FlightInfo) -> Vec<usize> {
    let mut counts: Vec<usize> = info.endpoint.iter().map(|endpoint| endpoint.location.len()).collect();
    counts.sort();
    counts
}

#[test]
fn paths_name_snapshots_the_past_and_pulls() {
    let (lake, mut topic, daemon) = served("");
    let (mut client, first) = (Client::of(&lake), lake.commits().remove(0));
    assert_eq!(client.rows("t"), ["2 a", "3 b", "4 a"]);
    assert_eq!(client.rows("t hudi"), client.rows("t"));
    assert_eq!(client.rows(&format!("t as-of {first}")), ["1 a", "2 a", "3 b"]);
    assert_eq!(client.rows("t read-optimized"), ["1 a", "2 a", "3 b"]);
    assert_eq!(client.rows(&format!("t changes {first}")), ["delete 1", "upsert 4 a"]);
    assert_refused(client.info("u"), Code::NotFound, "`t`");
    assert_refused(client.info("t changes"), Code::InvalidArgument, "an instant");

    // Only a lone Parquet file in the present schema can be read from storage.
    assert_eq!(locations(&client.info("t").unwrap()), [0, 3]);
    assert_eq!(locations(&client.info("t changes earliest").unwrap()), [0, 0, 0]);
    ingest(&lake, topic.alter("id:int64 part:string more:int32").upsert(json!([5, "c", 9])));
    assert_eq!(locations(&client.info("t").unwrap()), [0, 0, 3]);
    assert_eq!(daemon.terminate(), Some(0));
}

#[test]
fn an_endpoint_outlives_a_clean_and_a_restart_until_it_expires() {
    for (lease, lasts) in [("1h", true), ("1s", false)] {
        let (lake, mut topic, daemon) = served(&format!("lease = \"{lease}\""));
        let info = Client::of(&lake).info("t").unwrap();
        drop(daemon);
        std::thread::sleep(std::time::Duration::from_millis(if lasts { 0 } else { 2100 }));
        ingest(&lake, topic.delete(json!([3])).delete(json!([4])));
        lake.run("compact TABLE").ok();
        lake.run("clean TABLE --retain 0s").ok();
        let (_daemon, mut client) = (Daemon::start(&lake), Client::of(&lake));
        if lasts {
            assert_eq!(client.fetch(&info), ["2 a", "3 b", "4 a"]);
            lake.run("erase TABLE --key 2").ok();
        }
        assert_refused(client.get(info.endpoint[0].ticket.clone().unwrap()), Code::OutOfRange, "history");
    }
}

#[test]
fn a_forged_ticket_reads_nothing_else() {
    let (lake, _, _daemon) = served("");
    lake.run("export TABLE outside").ok();
    let mut client = Client::of(&lake);
    let real: Value =
        serde_json::from_slice(&client.info("t").unwrap().endpoint[0].ticket.clone().unwrap().ticket).unwrap();
    for (field, value, code) in [
        ("/rows/table", json!("../outside"), Code::NotFound),
        ("/rows/table", json!(lake.path("outside")), Code::NotFound),
        ("/rows/part", json!(99), Code::InvalidArgument),
        ("/rows/at/entry", json!(u64::MAX), Code::InvalidArgument),
        ("/rows/at/id", json!("another"), Code::InvalidArgument),
    ] {
        let mut forged = real.clone();
        *forged.pointer_mut(field).unwrap() = value;
        assert_refused(client.get(Ticket::new(forged.to_string())), code, "no ");
    }
    assert_refused(client.get(Ticket::new("varved.toml")), Code::InvalidArgument, "no such ticket");
    let copy = json!({"sql": {"text": "COPY t TO 'copy.csv'"}}).to_string();
    assert_refused(client.get(Ticket::new(copy)), Code::InvalidArgument, "read-only");
}

#[test]
fn remote_sql_reaches_the_tables_alone() {
    // Planning the deepest query that is allowed can take over a minute, unoptimised and on busy cores.
    let (lake, _, _daemon) = served("query_timeout = \"1h\"");
    lake.write("secret.csv", "a\n1\n");
    let (mut client, first) = (Client::of(&lake), lake.commits().remove(0));
    let incremental =
        format!("SET hoodie.t.consume.mode = 'INCREMENTAL'; SET hoodie.t.consume.start.timestamp = '{first}'");
    assert_eq!(client.sql(&format!("{incremental}; SELECT id FROM t")).unwrap(), ["4"]);
    assert_eq!(client.sql("SELECT count(*) FROM t").unwrap(), ["3"]);
    assert_eq!(client.sql("SHOW TABLES").unwrap(), ["t BASE TABLE"]);
    for (statement, words) in [
        ("SELECT * FROM 'secret.csv'", "no table"),
        ("CREATE EXTERNAL TABLE s STORED AS CSV LOCATION 'secret.csv'", "read-only"),
        ("COPY t TO 'copy.csv'", "read-only"),
        ("EXPLAIN ANALYZE COPY t TO 'copy.csv'", "read-only"),
        ("SELECT * INTO u FROM t", "read-only"),
        ("INSERT INTO t VALUES (9, 'a')", "read-only"),
        ("DROP TABLE t", "read-only"),
        ("SET datafusion.runtime.memory_limit = '99G'", "read-only"),
        ("SELECT repeat('x', 2000000000)", "repeat()"),
        ("SELECT repeat(repeat('x', 1000), 1000)", "nested"),
        (&format!("SELECT id FROM t WHERE {}true", "id = 1 OR ".repeat(5000)), "IN (…)"),
        (&format!("SELECT 1{}", " UNION ALL SELECT 1".repeat(3000)), "IN (…)"),
    ] {
        assert_refused(client.sql(statement), Code::InvalidArgument, words);
    }
    assert!(!lake.path("copy.csv").exists());
    assert_eq!(client.sql(&format!("SELECT id{} FROM t", " + 0".repeat(1490))).unwrap(), ["2", "3", "4"]);
}

#[test]
fn no_nesting_overflows_the_servers_stack() {
    let (lake, _, _daemon) = served("");
    let mut client = Client::of(&lake);
    let chain = |step: &str, count: usize| {
        let steps = (1..=count).map(|at| format!(", c{at} AS ({})", step.replace("LAST", &format!("c{}", at - 1))));
        format!("WITH c0 AS (SELECT id FROM t){} SELECT * FROM c{count}", steps.collect::<String>())
    };
    for (statement, words) in [
        (format!("SELECT NULL{}", "::STRUCT<a int, b int>".repeat(40_000)), "run of operators"),
        (format!("SELECT NULL{}", "::STRUCT<a int, b int>".repeat(15_000)), "run of operators"),
        (format!("SELECT 1{} FROM t", " + t.select".repeat(30_000)), "run of operators"),
        (format!("SELECT 1{}", " MINUS SELECT 1".repeat(30_000)), "run of operators"),
        (format!("SELECT NULL::int{}", "[]".repeat(2500)), "nested deeper"),
        (format!("SELECT NULL::int{}", "[]".repeat(250)), "nested deeper"),
        (format!("SELECT arrow_cast(NULL, '{}Int8{}')", "List(".repeat(90_000), ")".repeat(90_000)), "nested deeper"),
        (format!("{}SELECT 1", "EXPLAIN ".repeat(2900)), "nested deeper"),
        (format!("SELECT 1 FROM t{}", ", t".repeat(20_000)), "at most 64 tables"),
        (format!("FROM t{}", " |> SELECT id".repeat(20_000)), "too many subqueries"),
        (chain("SELECT id FROM LAST", 5000), "too many subqueries"),
        (chain("SELECT a.id FROM LAST a, LAST b", 40), "too many subqueries"),
        (chain("SELECT [[[[id]]]] AS id FROM LAST", 20), "nested deeper"),
        (format!("SELECT '{}'", "x".repeat(2 << 20)), "1 MiB"),
    ] {
        assert_refused(client.sql(&statement), Code::InvalidArgument, words);
    }
    assert_eq!(client.sql(&chain("SELECT id FROM LAST", 100)).unwrap(), ["2", "3", "4"]);
}

#[test]
fn a_query_that_never_ends_or_builds_a_huge_value_meets_a_limit() {
    let (lake, _, _daemon) = served("query_timeout = \"500ms\"");
    let mut client = Client::of(&lake);
    for endless in [
        "WITH RECURSIVE r AS (SELECT 1 AS n UNION ALL SELECT n + 1 FROM r) SELECT count(*) FROM r",
        "SELECT sum(value) FROM generate_series(1, 1000000000000000)",
        "SELECT * FROM generate_series(1, 1000000000000000) WHERE value % 8000 = 0",
    ] {
        assert_refused(client.sql(endless), Code::InvalidArgument, "query_timeout");
    }

    let (lake, _, _daemon) = served("");
    let mut client = Client::of(&lake);
    let grown =
        |seed: &str| (0..4).fold(seed.to_string(), |text, _| format!("replace({text}, 'a', repeat('a', 1000))"));
    let doubled = |seed: &str, twice: &str| {
        format!("WITH RECURSIVE r AS (SELECT {seed} AS v UNION ALL SELECT {twice} FROM r) SELECT count(v) FROM r")
    };
    for huge in [
        format!("SELECT length({})", grown("'a'")),
        format!("SELECT length({}) FROM t", grown("part")),
        doubled("'a'", "v || v"),
        doubled("'a'", "concat(v, v)"),
        doubled("[1]", "v || v"),
    ] {
        assert_refused(client.sql(&huge), Code::InvalidArgument, "share of the budget");
    }
    let modest = "SELECT part || '!', max(replace(concat(part, id), 'a', repeat('z', 2))), count([id, id]) FROM t GROUP BY part || '!'";
    assert_eq!(client.sql(modest).unwrap(), ["a! zz4 2", "b! b3 1"]);
    let wide = "SELECT sum(length(replace(repeat('a', 1000), 'a', repeat('b', 100)) || value)) FROM range(1000)";
    assert_eq!(client.sql(wide).unwrap(), ["100002890"]);
}

#[test]
fn no_operator_copies_a_large_value_past_the_limit() {
    let (lake, _, _daemon) = served("");
    let mut client = Client::of(&lake);
    // One value of 4 MB, which the planner cannot take for a constant.
    let large = "WITH small AS (SELECT repeat(lpad(part, 4), 1000) AS v FROM t WHERE id = 3), \
                 large AS (SELECT repeat(v, 1000) AS v FROM small)";
    assert_eq!(client.sql(&format!("{large} SELECT octet_length(v) FROM large")).unwrap(), ["4000000"]);
    let list_of = |item: fn(i32) -> String| (1..=60).map(item).collect::<Vec<_>>().join(", ");
    for copying in [
        format!("{large} SELECT v, unnest(range(1000)) FROM large"),
        format!("{large} SELECT max(v) OVER () FROM (SELECT v FROM large UNION ALL SELECT 'a' FROM range(10000))"),
        format!("{large} SELECT {} FROM large", list_of(|start| format!("substr(v, {start})"))),
        format!("{large} SELECT {} FROM small", list_of(|number| format!("repeat(v || '{number}', 1000)"))),
        format!("{large} SELECT left((SELECT v FROM large), CAST(value AS int)) FROM range(10000)"),
        "SELECT array_agg(value) OVER () FROM range(100000)".into(),
    ] {
        assert_refused(client.sql(&copying), Code::InvalidArgument, "share of the budget");
    }
    // This fits once its batches are small enough.
    let first_row = format!("{large} SELECT left(v, CAST(value AS int) + 4) FROM large, range(10000) LIMIT 1");
    assert_eq!(client.sql(&first_row).unwrap(), ["   b"]);
    for (modest, answer) in [
        ("SELECT count(*), sum(length(a.part || b.part)) FROM t a JOIN t b USING (part)", "5 10"),
        ("SELECT max(n) FROM (SELECT sum(value) OVER (ORDER BY value) AS n FROM range(1000))", "499500"),
        ("SELECT array_to_string(array_agg(id) OVER (ORDER BY id), '') FROM t ORDER BY id DESC LIMIT 1", "234"),
        (
            "SELECT count(*) FROM (SELECT part, unnest(range(1000)) FROM t WHERE part = (SELECT min(part) FROM t))",
            "2000",
        ),
        ("SELECT id, (SELECT max(part) FROM t u WHERE u.id = t.id) FROM t WHERE id = 3", "3 b"),
    ] {
        assert_eq!(client.sql(modest).unwrap(), [answer]);
    }
}

#[test]
fn a_time_is_bound_in_milliseconds_as_jdbc_writes_it() {
    let (lake, _, _daemon) = served("");
    lake.write("times.csv", "id,at\n1,2024-01-01T00:00:00\n2,2024-01-01T00:00:00.0005\n");
    lake.run("upsert lake/times times.csv --key id").ok();
    let Client { flight, runtime } = Client::of(&lake);
    let rows: Vec<RecordBatch> = runtime.block_on(async {
        let mut client = FlightSqlServiceClient::new_from_inner(flight.into_inner());
        let mut statement = client.prepare("SELECT id FROM times WHERE at = ?".into(), None).await.unwrap();
        let schema = Arc::new(statement.parameter_schema().unwrap().clone());
        let millis = cast(&Int64Array::from(vec![1_704_067_200_000]), schema.field(0).data_type()).unwrap();
        statement.set_parameters(RecordBatch::try_new(schema, vec![millis]).unwrap()).unwrap();
        let ticket = statement.execute().await.unwrap().endpoint.remove(0).ticket.unwrap();
        client.do_get(ticket).await.unwrap().try_collect().await.unwrap()
    });
    assert_eq!(lines(&rows), ["1"]);
}

#[test]
fn it_answers_what_jdbc_asks_of_a_session_and_of_the_server() {
    let (lake, _, _daemon) = served("");
    let mut client = Client::of(&lake);
    let mut act = |name: &str, body: &'static [u8]| -> Vec<u8> {
        let results = async { client.flight.do_action(Action::new(name, body)).await?.try_collect::<Vec<_>>().await };
        client.runtime.block_on(results).unwrap().concat()
    };
    // In Protobuf: the option `catalog` with a text, and the same with the error INVALID_VALUE.
    assert_eq!(act("SetSessionOptions", b"\n\x13\n\x07catalog\x12\x08\n\x06varved"), b"");
    assert_eq!(
        act("SetSessionOptions", b"\n\x13\n\x07catalog\x12\x08\n\x06others"),
        b"\n\x0d\n\x07catalog\x12\x02\x08\x02"
    );
    assert_eq!(act("CloseSession", b""), b"\x08\x01");

    // The numbers from `SQL_KEYWORDS` to `SQL_SUPPORTED_RESULT_SET_TYPES`.
    let asked = CommandGetSqlInfo { info: (508..=567).collect() };
    let info = client.ask(FlightDescriptor::new_cmd(asked.as_any().encode_to_vec())).unwrap();
    assert_eq!(client.fetch(&info).len(), asked.info.len());
}

#[test]
fn idle_connections_shut_out_no_client_and_leave_the_daemon_its_files() {
    let (lake, _, daemon) = served("");
    drop(daemon);
    let line = "ulimit -n 128; exec \"$0\" run --config varved.toml";
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(line).arg(binary()).current_dir(lake.path("")).stderr(File::create(lake.path("log")).unwrap());
    let mut daemon = shell.spawn().unwrap();
    let address = Client::address(&lake).parse().unwrap();
    let connect = |_| TcpStream::connect_timeout(&address, Duration::from_secs(5));
    let _idle: Vec<_> = (0..125).map(connect).collect();
    let (sender, answer) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(|| sender.send(Client::of(&lake).sql("SELECT count(*) FROM t").ok()));
        let rows = answer.recv_timeout(Duration::from_secs(60));
        daemon.kill().unwrap();
        assert_eq!(rows, Ok(Some(vec!["3".into()])));
    });
    daemon.wait().unwrap();
}

#[test]
fn a_token_guards_every_call() {
    let (lake, _, _daemon) = served("token = [\"old-secret\", \"new-secret\"]");
    let mut client = Client::of(&lake);
    assert_refused(client.info("t"), Code::Unauthenticated, "Bearer");
    client.flight.add_header("authorization", "Bearer new-secret").unwrap();
    let ticket = client.info("t").unwrap().endpoint.remove(0).ticket.unwrap();
    client.flight.add_header("authorization", "Bearer new").unwrap();
    assert_refused(client.get(ticket), Code::Unauthenticated, "wrong");
    assert!(!lake.log().contains("-secret"));

    for (settings, words) in
        [("listen = \"0.0.0.0:1\"", "allow_anonymous"), ("listen = \"8815\"", "address and a port")]
    {
        Lake::new(&format!("[flight]\n{settings}")).run("validate --config varved.toml --offline").fails(2, &[words]);
    }
}

#[test]
fn a_subscription_streams_each_commit_and_says_how_far_it_is() {
    let (lake, mut topic, daemon) = served("");
    let mut client = Client::of(&lake);
    let ticket = client.info("t subscribe").unwrap().endpoint.remove(0).ticket.unwrap();
    let mut stream = client.runtime.block_on(client.flight.do_get(ticket)).unwrap().into_inner();
    for (row, want) in [(json!([5, "b"]), ["delete 2", "upsert 5 b"]), (json!([2, "b"]), ["delete 5", "upsert 2 b"])] {
        ingest(&lake, topic.delete(json!([7 - row[0].as_i64().unwrap()])).upsert(row));
        let mut batches = Vec::new();
        let mark = loop {
            let message = client.runtime.block_on(stream.next()).unwrap().unwrap();
            match message.payload {
                _ if !message.app_metadata().is_empty() => break message.app_metadata(),
                DecodedPayload::RecordBatch(batch) => batches.push(batch),
                _ => {}
            }
        };
        assert_eq!(lines(&batches), want);
        assert_eq!(serde_json::from_slice::<Value>(&mark).unwrap(), json!({"until": lake.commits().last()}));
    }
    assert_eq!(daemon.terminate(), Some(0));
    assert!(client.runtime.block_on(stream.next()).unwrap().is_err());
}

#[test]
fn a_hot_read_merges_the_buffer_by_the_tables_rules() {
    let (broker, mut topic) = (Broker::with_topics(&["t"]), Topic::new("id:int64 body:string n:int64"));
    let lake = Lake::new(&broker.config(&format!("commit_interval = \"1h\"\nrollup = {{ n = \"sum\" }}\n{LISTEN}")));
    broker.send(topic.upsert(json!([1, "long", 1])).upsert(json!([2, "b", 1])).upsert(json!([3, "c", 1])));
    lake.run("run --config varved.toml --until-caught-up").ok();
    let (daemon, mut client) = (Daemon::start(&lake), Client::of(&lake));
    topic.upsert(json!([1, PLACEHOLDER, 5])).delete(json!([2]));
    broker.send(topic.alter("id:int64 body:string n:int64 more:string").upsert(json!([4, "d", 1, "new"])));
    let hot = ["1 long 6", "3 c 1", "4 d 1 new"];
    eventually("the buffered rows", || client.rows("t hot") == hot);
    assert_eq!(client.rows("t"), ["1 long 1", "2 b 1", "3 c 1"]);
    assert_eq!(daemon.terminate(), Some(0));
    let (_daemon, mut client) = (Daemon::start(&lake), Client::of(&lake));
    assert_eq!([client.rows("t"), client.rows("t hot")], [hot, hot]);
}

#[test]
fn heavy_queries_and_stalled_clients_stall_neither_ingestion_nor_other_readers() {
    let (broker, mut topic) = (Broker::with_topics(&["t"]), Topic::new("id:int64"));
    let lake = Lake::new(&broker.config(&format!("commit_interval = \"50ms\"\n{LISTEN}")));
    lake.write(
        "varved.toml",
        format!("memory = \"128MiB\"\n{}", std::fs::read_to_string(lake.path("varved.toml")).unwrap()),
    );
    let _daemon = Daemon::start(&lake);
    let joined = "count(*) FROM range(999) a, range(999) b, range(999) c, range(999) d WHERE a.value + b.value + c.value + d.value < 0";
    let endless = ["* FROM generate_series(1, 1000000000000000)"; 5].into_iter().chain([joined; 2]).map(|select| {
        let ticket = json!({"sql": {"text": format!("SELECT {select}")}});
        let mut client = Client::of(&lake);
        (client.runtime.block_on(client.flight.do_get(Ticket::new(ticket.to_string()))).unwrap(), client)
    });
    let _unread: Vec<_> = endless.collect();
    broker.send(topic.upsert(json!([1])));
    eventually("the row", || lake.run("read TABLE").code == Some(0) && lake.rows() == json!([[1]]));
    assert_eq!(Client::of(&lake).rows("t"), ["1"]);
}
