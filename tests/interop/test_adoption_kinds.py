"""Adoption of table versions 6 and 9, Debezium payloads, several ordering fields, buckets and folders by time.

Hudi 0.15.0 or 1.2.0 writes each table once, with late updates and late deletes, and each test takes a copy.
"""

import base64
import json
import re
import shutil
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from events import ID, Topic, field
from harness import STREAMS, Judge, Lake, json_lines, recording
from streamer import PLACEHOLDER, Mysql, PlacedTopic, Postgres, Streamer, checkpoint, flatten
from test_adoption import BY_COMMIT, BY_REGION, BY_VERSION, refusal, there_and_back
from writer import SparkWriter, as_json, files_of, select_json

pytestmark = pytest.mark.heavy

OLD, NEW = "0.15.0", "1.2.0"
META = ("_hoodie_commit_time", "_hoodie_record_key", "_hoodie_partition_path")
COMMIT_TIME, KEY, FOLDER = META
NOT_KEPT = ("_hoodie_commit_seqno", "_hoodie_file_name", "_varved_position")

# Without the limit, Hudi would merge a commit that has an insert into the small base file, and write no log.
MOR = {"datasource.write.table.type": "MERGE_ON_READ", "parquet.small.file.limit": "0"}
# Hudi 0.15's default payload lets the later commit win, whatever the precombine field says.
PRECOMBINE = {"datasource.write.precombine.field": "version"}
BY_PAYLOAD = PRECOMBINE | {"datasource.write.payload.class": "org.apache.hudi.common.model.DefaultHoodieRecordPayload"}
BY_TWO_FIELDS = BY_VERSION | {"datasource.write.precombine.field": "version,step"}
METADATA = {"metadata.enable": "true"}
BUCKETS = MOR | BY_REGION | {"index.type": "BUCKET", "index.bucket.engine": "SIMPLE", "bucket.index.num.buckets": "4"}
PAIR = {"datasource.write.recordkey.field": "id,line"}
# The one mode in which Spark starts a file group with a log.
LOGS_ONLY = {
    "table.type": "MERGE_ON_READ",
    "write.concurrency.mode": "NON_BLOCKING_CONCURRENCY_CONTROL",
    "write.lock.provider": "org.apache.hudi.client.transaction.lock.InProcessLockProvider",
    "clean.failed.writes.policy": "LAZY",
}


def by_time(column, kind, output, more=None):
    settings = {"timestamp.type": kind, "output.dateformat": output} | (more or {})
    return {
        "datasource.write.keygenerator.class": "org.apache.hudi.keygen.TimestampBasedKeyGenerator",
        "datasource.write.partitionpath.field": column,
    } | {f"keygen.timebased.{name}": value for name, value in settings.items()}


NEW_YORK = {"input.dateformat": "yyyy-MM-dd'T'HH:mm:ssZ", "timezone": "America/New_York"}
HIVE_STYLE = {"datasource.write.hive_style_partitioning": "true"}
BY_MILLIS = by_time("at_ms", "EPOCHMILLISECONDS", "yyyy/MM/dd")
BY_TEXT = by_time("at_text", "DATE_STRING", "yyyy-MM-dd-HH", NEW_YORK) | HIVE_STYLE
BY_SCALAR = by_time("at", "SCALAR", "yyyyMMdd", {"timestamp.scalar.time.unit": "microseconds"})
BY_MICROS = by_time("at", "EPOCHMICROSECONDS", "yyyy-MM")
STRFTIME = {"yyyy/MM/dd": "%Y/%m/%d", "yyyy-MM-dd-HH": "at_text=%Y-%m-%d-%H", "yyyyMMdd": "%Y%m%d", "yyyy-MM": "%Y-%m"}

TYPES = {"id": "int", "line": "string", "region": "string", "version": "bigint", "step": "int", "note": "string"}
TIMES = {"at_ms": "bigint", "at_text": "string", "at": "timestamp"}
SENT_AS = {
    "int": {"kind": "int32"},
    "bigint": {"kind": "int64"},
    "string": {"kind": "string"},
    "timestamp": {"kind": "string", "name": "io.debezium.time.ZonedTimestamp"},
}


@dataclass
class Kind:
    """How a table is written."""

    release: str
    version: int
    options: dict
    # Whose Debezium payload it has, if any.
    database: type | None = None
    upkeep: str | None = None
    # Its deletes are rows with `_hoodie_is_deleted`. Those of Spark's `delete` operation have no ordering value.
    marked: bool = False

    @property
    def partition(self):
        return self.options.get("datasource.write.partitionpath.field")

    @property
    def key(self):
        return self.options.get("datasource.write.recordkey.field", "id").split(",")

    @property
    def types(self):
        return TYPES | {name: kind for name, kind in TIMES.items() if name == self.partition}

    @property
    def ordering(self):
        by_event = BY_PAYLOAD.items() <= self.options.items() or "EVENT_TIME_ORDERING" in self.options.values()
        return self.options["datasource.write.precombine.field"].split(",") if by_event else []

    @property
    def unreadable(self):
        """Under the timestamp key generator, Spark misreads the partition column, whoever has written the table."""
        return [self.partition] if self.partition in TIMES else []

    def options_for(self, table):
        options = {"table.name": table.name, "datasource.write.recordkey.field": "id", "metadata.enable": "false"}
        return options | (pinned(self.version) if self.release == NEW else {}) | self.options

    def options_after_hand_back(self, table):
        """A job for version 9 runs as it was, and upgrades the table. The others move to Hudi 1.2.0 and version 8."""
        return self.options_for(table) | pinned(max(self.version, 8))

    def folder_of(self, one):
        if self.partition not in TIMES:
            return one.get(self.partition, "")
        at = one[self.partition] or 0
        at = datetime.fromisoformat(at) if isinstance(at, str) else at
        at = datetime.fromtimestamp(at / 1000, UTC) if isinstance(at, int) else at
        zone = ZoneInfo(self.options.get("keygen.timebased.timezone", "UTC"))
        return at.astimezone(zone).strftime(STRFTIME[self.options["keygen.timebased.output.dateformat"]])

    def stored(self, one):
        """A row's columns in this table, with the key and the folder that Hudi gives it."""
        key = ",".join(f"{name}:{one[name]}" for name in self.key) if self.key[1:] else str(one["id"])
        return {name: one[name] for name in self.types} | {KEY: key, FOLDER: self.folder_of(one)}


def pinned(version):
    return {"write.table.version": str(version), "write.auto.upgrade": "true" if version == 9 else "false"}


KINDS = {
    "v6_overwrite": Kind(OLD, 6, MOR | PRECOMBINE | BY_REGION | METADATA, marked=True),
    "v6_default_payload": Kind(OLD, 6, MOR | BY_PAYLOAD | BY_REGION, marked=True),
    "v6_clustered": Kind(OLD, 6, PRECOMBINE | BY_REGION, upkeep="clustering"),
    "v6_rolled_back": Kind(OLD, 6, MOR | BY_PAYLOAD, upkeep="rollback"),
    "v6_postgres": Kind(OLD, 6, MOR, Postgres),
    "v6_mysql": Kind(OLD, 6, MOR, Mysql),
    "v6_buckets": Kind(OLD, 6, BUCKETS | BY_PAYLOAD),
    "v6_buckets_pair": Kind(OLD, 6, BUCKETS | BY_PAYLOAD | PAIR),
    "v6_millis": Kind(OLD, 6, MOR | BY_PAYLOAD | BY_MILLIS),
    "v6_date_string": Kind(OLD, 6, BY_PAYLOAD | BY_TEXT),
    "v6_scalar": Kind(OLD, 6, BY_PAYLOAD | BY_SCALAR),
    "v6_by_new_hudi": Kind(NEW, 6, MOR | BY_VERSION | BY_REGION, marked=True),
    "v8_postgres": Kind(NEW, 8, MOR, Postgres),
    "v8_mysql": Kind(NEW, 8, MOR, Mysql),
    "v9_event_time": Kind(NEW, 9, MOR | BY_VERSION | BY_REGION | METADATA, marked=True),
    "v9_commit_time": Kind(NEW, 9, MOR | BY_COMMIT),
    "v9_two_fields": Kind(NEW, 9, MOR | BY_TWO_FIELDS, marked=True),
    "v9_postgres": Kind(NEW, 9, MOR, Postgres),
    "v9_mysql": Kind(NEW, 9, MOR, Mysql),
    "v9_buckets": Kind(NEW, 9, BUCKETS | BY_VERSION),
    "v9_buckets_pair": Kind(NEW, 9, BUCKETS | BY_VERSION | PAIR | {"bucket.index.hash.field": "id"}),
    "v9_buckets_logs_only": Kind(NEW, 9, BUCKETS | BY_VERSION | LOGS_ONLY),
    "v9_millis": Kind(NEW, 9, MOR | BY_VERSION | BY_MILLIS),
    "v9_date_string": Kind(NEW, 9, MOR | BY_VERSION | BY_TEXT),
    "v9_micros": Kind(NEW, 9, BY_VERSION | BY_MICROS),
}


# Tables that Spark writes row by row


def moment(key):
    """Around a midnight in UTC, and the start of New York's summer time. Each 60 keys are a month later."""
    hours = [-1, 0, 6, 7][key % 4] + 24 * 30 * (key // 60)
    return None if key % 60 == 20 else datetime(2024, 3, 10, 0, 30, tzinfo=UTC) + timedelta(hours=hours)


def row(key, version, note, step=5):
    at = moment(key)
    return {
        "id": key,
        "line": "abc"[key % 3],
        "region": ["asia", "europe"][key // 4 % 2],
        "version": version,
        "step": step,
        "note": note,
        "at_ms": at and int(at.timestamp()) * 1000,
        "at_text": at and at.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "at": at,
    }


def write(spark, table, kind, rows, options, deleted=False):
    types = kind.types | ({"_hoodie_is_deleted": "boolean"} if kind.marked else {})
    spark.write(table, select_json((one | {"_hoodie_is_deleted": deleted} for one in rows), types), options)


def write_rows(spark, table, kind):
    options = kind.options_for(table)
    write(spark, table, kind, [row(key, 10, "first") for key in range(40, 0, -1)], options)
    if kind.upkeep == "rollback":
        compaction = {"compact.inline": "true", "compact.inline.max.delta.commits": "1"}
        write(spark, table, kind, [row(30, 11, "compacted")], options | compaction)
        write(spark, table, kind, [row(31, 99, "rolled back"), row(1, 99, "rolled back")], options)
        max(Path(table.location, ".hoodie").glob("*.deltacommit")).unlink()

    updates = [row(key, 20, "newer") for key in (1, 11, 12, 13, 17)] + [row(2, 5, "late"), row(50, 10, "new")]
    updates += [row(15, 10, "earlier step", 4), row(16, 10, "later step", 10)]
    clustering = {"clustering.inline": "true", "clustering.inline.max.commits": "1"}
    write(spark, table, kind, updates, options | (clustering if kind.upkeep == "clustering" else {}))

    deletes = [row(key, 20, "gone") for key in (3, 6, 7, 14)] + [row(12, 30, "gone")]
    deletes += [row(4, 5, "late, over a base row"), row(11, 15, "late, over a logged row")]
    deletes += [row(17, 20, "earlier step", 4), row(18, 10, "later step", 10)]
    if kind.marked:
        write(spark, table, kind, deletes, options, deleted=True)
    by_key = [row(19, 5, "gone"), *([] if kind.marked else deletes)]
    write(spark, table, kind, by_key, options | {"datasource.write.operation": "delete"})

    last = [row(6, 30, "back"), row(7, 15, "older than its delete"), row(14, 5, "older than its first")]
    write(spark, table, kind, [*last, row(13, 15, "late")], options | checkpoint(kind.version, table.name, {0: 2}))


def topic_of(table, kind):
    topic = Topic(table.name, [field(name, **SENT_AS[sql]) for name, sql in kind.types.items()], kind.key)
    topic.partitions = 1
    return topic


def sent(kind, one):
    return json.loads(json.dumps({name: one[name] for name in kind.types}, default=as_json))


def apply(kind, model, rows):
    """Upserts into `model`, which has a table's rows by their record keys."""
    for one in map(kind.stored, rows):
        held = model.get(one[KEY], one)
        if [one[name] for name in kind.ordering] >= [held[name] for name in kind.ordering]:
            model[one[KEY]] = one


# Tables that Streamer writes

DOCUMENT = [
    ID,
    field("note", "string"),
    field("body", "string"),
    field("scan", "bytes"),
    field("day", "int32", name="io.debezium.time.Date"),
    field("at", "int64", name="io.debezium.time.MicroTimestamp"),
    field("zoned", "string", name="io.debezium.time.ZonedTimestamp"),
]
TAGS = field("tags", "array", items={"type": "string", "optional": True})
# The rows whose last events leave their large values unchanged, and the notes of the events that had these values.
TOASTED = {8: "first", 9: "first", 17: "newer"}


def large_values(key, note):
    return {"body": f"body of {key}, {note}", "scan": f"body of {key}, {note}".encode()}


class Documents(PlacedTopic):
    """Only on PostgreSQL does it have an array, and can an update leave out its large values."""

    def __init__(self, name, database):
        super().__init__(name, [*DOCUMENT, TAGS] if database is Postgres else DOCUMENT, database)

    def change(self, op, key, position, note, toasted=False):
        values = {"id": key, "note": note, "day": 19_000 + key, "at": 1_700_000_000_000_000 + key}
        values |= {"zoned": "2024-02-29T12:00:00.120000Z"} | large_values(key, note)
        if self.database is Postgres:
            values["tags"] = ["a", None, note]
            values |= {"body": PLACEHOLDER, "scan": PLACEHOLDER.encode()} if toasted else {}
        return self.event(op, position, values)

    def removal(self, key, position):
        return self.event("d", position, {column["field"]: None for column in self.fields} | {"id": key})

    def history(self):
        """Three batches. As text, the positions 9, 20 and 99 come after 100. At 1,000, a second binlog begins."""
        first = [self.change("r", key, 10, "first") for key in range(1, 21)]
        second = [self.change("u", key, 100, "newer") for key in (1, 11, 12, 13, 17)]
        second += [self.change("u", 2, 9, "late"), self.removal(4, 9), self.change("c", 50, 100, "new")]
        second += [self.removal(key, 100) for key in (3, 6, 7)]
        second += [self.change("u", key, 100, "unchanged once", toasted=True) for key in (8, 9)]
        second += [self.change("u", 15, 900, "first file"), self.change("u", 16, 1004, "second file")]
        second += [self.change("u", 18, 99, "two digits")]
        third = [self.removal(11, 20), self.removal(12, 200), self.change("u", 13, 20, "late")]
        third += [self.change("c", 6, 200, "back"), self.change("c", 7, 20, "older than its delete")]
        third += [self.change("u", 9, 200, "unchanged twice", toasted=True)]
        third += [self.change("u", 17, 200, "unchanged after a change", toasted=True)]
        third += [self.change("u", 15, 1004, "second file"), self.change("u", 16, 900, "late")]
        third += [self.change("u", 18, 100, "three digits")]
        return first, second, third


def write_events(spark, table, kind):
    streamer = Streamer(kind.database, table, kind.version, kind.options_for(table))
    for batch in Documents(table.name, kind.database).history():
        streamer.sync(spark, batch)


def flattened(spark, database, records):
    """The rows that Streamer makes of these events, by their record keys."""
    rows = spark.arrow(sql=flatten(database, records)).to_pylist()
    return {str(one["id"]): one | {KEY: str(one["id"]), FOLDER: ""} for one in rows}


# Readers and fixtures


def by_key(arrow):
    rows = [
        {name: comparable(value) for name, value in one.items() if name not in NOT_KEPT} for one in arrow.to_pylist()
    ]
    twice = [key for key, count in Counter(one[KEY] for one in rows).items() if count > 1]
    assert not twice, f"keys that are in two rows: {twice}"
    return {one[KEY]: one for one in rows}


def comparable(value):
    if isinstance(value, datetime) and not value.tzinfo:
        return value.replace(tzinfo=UTC)
    return "NaN" if value != value else value


def without(rows, *columns):
    return {key: {name: one[name] for name in one if name not in columns} for key, one in rows.items()}


def differing(expected, arrow):
    """Compares exactly, but only the columns that each expected row has."""
    actual = by_key(arrow)
    found = [f"{key} is missing" for key in sorted(expected.keys() - actual.keys())]
    found += [f"{key} is unexpected" for key in sorted(actual.keys() - expected.keys())]
    for key in sorted(expected.keys() & actual.keys()):
        cells = ((name, want, actual[key].get(name, "no such column")) for name, want in expected[key].items())
        found += [f"{key}, {name}: want {want!r:.60}, got {got!r:.60}" for name, want, got in cells if want != got]
    return found


def assert_read(table, expected, **results):
    """`results` has each reader's rows."""
    found = {reader: differing(expected, arrow) for reader, arrow in results.items()}
    lines = [f"{reader} ({len(some)}): {'; '.join(some[:12])}" for reader, some in found.items() if some]
    assert not lines, "\n".join([table.location, *lines])


def hudi_rs(table):
    folder = table.lake.folder / "judge"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    judge = Judge(folder)
    judge.ask("rows", table.location)
    return judge.result("hudi-rs", "rows")


def assert_all_read(spark, table, expected, unreadable=()):
    assert_read(table, expected, varved=table.read("--meta"), rs=hudi_rs(table))
    assert_read(table, without(expected, *unreadable), spark=spark.arrow(table=table.location, drop=unreadable))
    assert table.listing("dead-letters list") == []
    assert table.listing("verify") == []


def assert_filters(spark, table, model, kind):
    """On the key, and on the partition column, if there is one that Spark can read."""
    filters = {f"id = {key}": lambda one, key=key: one["id"] == key for key in (1, 5, 60, 10)}
    if (column := kind.partition) and not kind.unreadable:
        value = row(62, 0, "")[column]
        filters[f"{column} = {value!r}"] = lambda one: one[column] == value
        filters[f"{column} < {value!r}"] = lambda one: one[column] is not None and one[column] < value
        filters[f"{column} IS NULL"] = lambda one: one[column] is None
    for where, passes in filters.items():
        expected = without({key: one for key, one in model.items() if passes(one)}, *kind.unreadable)
        assert_read(table, expected, **{where: spark.arrow(table=table.location, where=where, drop=kind.unreadable)})


def properties(table):
    lines = Path(table.location, ".hoodie/hoodie.properties").read_text().splitlines()
    return dict(line.split("=", 1) for line in lines if "=" in line and not line.startswith("#"))


def adopt(table, kind, *arguments):
    """Supplies the writer's settings that the table does not state. Returns what the command prints."""
    stated = properties(table)
    for name, value in kind.options.items():
        if name.startswith(("keygen.timebased.", "bucket.index.")) and f"hoodie.{name}" not in stated:
            arguments += ("--hoodie-conf", f"hoodie.{name}={value}")
    payload = kind.options.get("datasource.write.payload.class")
    if payload and "hoodie.compaction.payload.class" not in stated:
        arguments += ("--hoodie-conf", f"hoodie.compaction.payload.class={payload}")
    return table.do("adopt", *arguments).stdout.decode()


def assert_version(table, version):
    assert properties(table)["hoodie.table.version"] == str(version)


class Sparks:
    """Runs one release of Hudi at a time."""

    def __init__(self, folder):
        self.folder, self.running = folder, None

    def of(self, release):
        if not self.running or self.running.release != release:
            self.close()
            self.running = SparkWriter(self.folder / f"{release}.log", release)
        return self.running

    def close(self):
        if self.running:
            self.running.close()


@pytest.fixture(scope="module")
def sparks(tmp_path_factory):
    sparks = Sparks(tmp_path_factory.mktemp("spark"))
    yield sparks
    sparks.close()


@pytest.fixture(scope="module")
def originals(request, tmp_path_factory, sparks):
    """The table of each selected test, with the rows that its own release reads. The old release runs only once."""
    lake, written = Lake(tmp_path_factory.mktemp("originals")), {}
    tests = [test for test in request.session.items if test.path == request.path and hasattr(test, "callspec")]
    selected = {test.callspec.params.get("name") for test in tests}
    for release in OLD, NEW:
        for name, kind in (KINDS | HALVES).items():
            if name in selected and kind.release == release:
                spark, table = sparks.of(release), lake.table(name)
                (write_half if name in HALVES else write_events if kind.database else write_rows)(spark, table, kind)
                written[name] = table, by_key(spark.arrow(table=table.location, drop=kind.unreadable))
    return written


@pytest.fixture
def lake(tmp_path):
    return Lake(tmp_path)


@pytest.fixture
def table(lake, originals, name):
    table = lake.table(name)
    shutil.copytree(originals[name][0].location, table.location)
    return table


@pytest.fixture
def spark(sparks):
    return sparks.of(NEW)


def test_version_5_is_refused_with_the_command_that_upgrades_it(lake, sparks):
    spark, table, kind = sparks.of(OLD), lake.table("old"), Kind(OLD, 6, PRECOMBINE)
    write(spark, table, kind, [row(1, 1, "a")], kind.options_for(table))
    spark.sql(f"CREATE TABLE old USING hudi LOCATION '{table.location}'")
    spark.sql("CALL downgrade_table(table => 'old', to_version => 'FIVE')")
    assert_version(table, 5)
    spark.sql(refusal(table, "its table version is 5"))
    table.do("adopt")
    assert_read(table, {"1": kind.stored(row(1, 1, "a"))}, varved=table.read("--meta"))


@pytest.mark.parametrize("name", KINDS)
def test_adoption_keeps_every_row(originals, table, spark, name):
    kind, before = KINDS[name], originals[name][1]
    if kind.database is Postgres:
        # Hudi's readers lose some of these.
        before = before | {str(key): before[str(key)] | large_values(key, note) for key, note in TOASTED.items()}
    if kind.database is Mysql and kind.release == OLD:
        # This release compares the offsets as text. The new one does so only for a delete, as for the late one of 11.
        before = by_key(spark.arrow(table=table.location))
        before |= flattened(spark, Mysql, [Documents(name, Mysql).change("u", 11, 100, "newer")])
    for column in kind.unreadable:
        before = {key: one | {column: row(one["id"], 0, "")[column]} for key, one in before.items()}
    assert_version(table, kind.version)

    files = files_of(table)
    planned = adopt(table, kind, "--dry-run")
    assert files_of(table) == files
    adopt(table, kind)
    assert_version(table, 8)
    assert_all_read(spark, table, before, kind.unreadable)

    # Version 8 shuts out the readers that know only version 6, and none that knows version 9.
    if kind.version == 9:
        assert any("version 9" in line and re.search(r"\b[Nn]o(ne)?\b", line) for line in planned.splitlines()), planned
    else:
        assert ("Hudi 0." in planned) == (kind.version == 6), planned


def clean(table, files):
    table.do("clean", "--retain", "0s", "--archive-after", "0s")
    data = [
        path for path in files if ".hoodie" not in path.parts and (path.suffix == ".parquet" or ".log." in path.name)
    ]
    assert [path for path in data if path.exists() and path.suffix != ".crc"] == []


def hand_back(spark, table, kind, model):
    table.do("hand-back")
    assert_version(table, 8)
    assert_spark_reads(spark, table, kind, model)


def assert_spark_reads(spark, table, kind, model):
    assert_read(table, without(model, *kind.unreadable), spark=spark.arrow(table=table.location, drop=kind.unreadable))


@pytest.mark.parametrize("name", [name for name, kind in KINDS.items() if not kind.database])
def test_rows_go_there_and_back(lake, table, spark, name):
    kind, files = KINDS[name], files_of(table)
    adopt(table, kind)
    model = by_key(table.read("--meta"))
    assert all(one[FOLDER] == kind.folder_of(one) for one in model.values())

    # The config repeats nothing that the table says of itself. Streamer has had the first two records.
    lake.configure({"topic": name})
    topic = topic_of(table, kind)
    had = topic.upsert(sent(kind, row(5, 99, "read twice")), sent(kind, row(6, 99, "read twice")))
    changes = [row(8, 30, "ours"), row(9, 1, "stale"), row(22, 10, "earlier step", 4), row(23, 10, "later step", 10)]
    changes += [row(24, 11, "later version", 1), row(25, 9, "earlier version", 99)]
    changes += [row(key, 30, "new") for key in (60, 61, 62, 63, 80)]
    changes += [row(66, 30, "in another folder") | {"id": 21}]
    gone = row(10, 30, "")
    lake.ingest(had + topic.upsert(*(sent(kind, one) for one in changes)) + topic.delete(sent(kind, gone)))
    apply(kind, model, changes)
    del model[kind.stored(gone)[KEY]]
    assert_all_read(spark, table, model, kind.unreadable)

    clean(table, files)
    changes = [row(60, 31, "after cleaning"), row(26, 31, "after cleaning"), row(64, 31, "after cleaning")]
    lake.ingest(topic.upsert(*(sent(kind, one) for one in changes)))
    apply(kind, model, changes)
    assert_all_read(spark, table, model, kind.unreadable)
    assert_filters(spark, table, model, kind)

    # Spark would write a second row for any that is in the wrong bucket or folder.
    hand_back(spark, table, kind, model)
    again = [one | {"version": 40, "note": "spark"} for one in model.values() if one["id"] not in (1, 8, 23)]
    again += [row(8, 2, "stale"), row(23, 10, "earlier step", 9), row(70, 40, "spark")]
    write(spark, table, kind, again, kind.options_after_hand_back(table))
    apply(kind, model, again)
    assert_spark_reads(spark, table, kind, model)

    adopt(table, kind)
    assert_version(table, 8)
    assert_all_read(spark, table, model, kind.unreadable)


@pytest.mark.parametrize("name", [name for name, kind in KINDS.items() if kind.database])
def test_events_go_there_and_back(lake, table, spark, name):
    kind, files = KINDS[name], files_of(table)
    database, topic = kind.database, Documents(name, kind.database)
    adopt(table, kind)
    model = by_key(table.read("--meta"))

    # Reading what Streamer has had would change commit times, and bring late rows back.
    lake.configure({"topic": name})
    had = [record for batch in topic.history() for record in batch]
    changes = [
        topic.change("u", 1, 2009, "ours"),
        topic.change("c", 60, 2010, "ours"),
        topic.change("c", 3, 2011, "back"),
    ]
    changes += [topic.change("u", 5, 2100, "unchanged", toasted=True)]
    lake.ingest([*had, *changes, topic.removal(10, 2101)])
    model |= flattened(spark, database, changes)
    del model["10"]
    if database is Postgres:
        model["5"] |= large_values(5, "first")
    assert_all_read(spark, table, model)

    clean(table, files)
    changes = [topic.change("u", 60, 2200, "after cleaning"), topic.change("c", 61, 2201, "after cleaning")]
    lake.ingest(changes)
    model |= flattened(spark, database, changes)
    assert_all_read(spark, table, model)
    assert_filters(spark, table, model, kind)

    # The payload holds again: a late event loses to our row, and a `d` deletes.
    hand_back(spark, table, kind, model)
    streamer = Streamer(database, table, 8, kind.options_after_hand_back(table))
    changes = [topic.change("u", key, 3000 + key, "streamer") for key in (2, 61, 70)]
    streamer.ends = dict(topic.offsets)
    streamer.sync(spark, [*changes, topic.change("u", 60, 2150, "late"), topic.removal(1, 3100)])
    model |= flattened(spark, database, changes)
    del model["1"]
    assert_spark_reads(spark, table, kind, model)

    adopt(table, kind)
    assert_version(table, 8)
    assert_all_read(spark, table, model)


# Real recordings

SNAPSHOT_OF_RENUMBERED = 8


@dataclass(kw_only=True)
class Half(Kind):
    """A table to which Streamer has written the first half of a recorded topic."""

    stream: str
    topic: str

    def records(self):
        """Both halves."""
        records = [record for record in recording(self.stream) if record["topic"] == self.topic]
        # Streamer would lose the TOAST values of a row whose key changes, so it gets only the snapshot of those.
        cut = SNAPSHOT_OF_RENUMBERED if self.topic.endswith("renumbered") else len(records) // 2
        return records[:cut], records[cut:]

    def source_rows(self):
        return json_lines((STREAMS / self.stream / "expected" / f"{self.topic}.jsonl").read_text())


def halves(release, version, database, stream, prefix, *tables):
    def half(table):
        options = MOR | {"datasource.write.recordkey.field": "order_id,line" if table == "order_items" else "id"}
        return Half(release, version, options, database, stream=stream, topic=f"{prefix}.{table}")

    return {f"v{version}_{stream.replace('-', '_')}_{table}": half(table) for table in tables}


HALVES = (
    halves(OLD, 6, Postgres, "pg-shop", "shop.public", "customers", "orders")
    | halves(NEW, 9, Postgres, "pg-shop", "shop.public", "orders", "order_items")
    | halves(OLD, 6, Postgres, "pg-toast", "toast.public", "documents", "lists")
    | halves(NEW, 9, Postgres, "pg-toast", "toast.public", "documents", "renumbered")
    | halves(OLD, 6, Mysql, "mysql-shop", "myshop.myshop", "customers", "order_items")
    | halves(NEW, 9, Mysql, "mysql-shop", "myshop.myshop", "orders")
    | halves(OLD, 6, Postgres, "pg-types", "types.public", "samples")
    | halves(NEW, 9, Postgres, "pg-types", "types.public", "samples")
)
# In an array of integers, the placeholder is its bytes.
PLACEHOLDERS = [PLACEHOLDER, PLACEHOLDER.encode(), f"[{PLACEHOLDER}]", str(list(PLACEHOLDER.encode()))]


def write_half(spark, table, kind):
    """No commit has two events of a key. Hudi would keep only the later one, even if it lacks a TOAST value."""
    streamer = Streamer(kind.database, table, kind.version, kind.options_for(table))
    seen, batches = Counter(), {}
    for record in kind.records()[0]:
        seen[record["key"]] += bool(record["payload"])
        batches.setdefault(seen[record["key"]], []).append(record)
    for batch in batches.values():
        streamer.sync(spark, batch)


def as_streamer_stores(value, like):
    """A value of `expected/`, for a column that has the placeholder `like`."""
    if isinstance(value, list):
        return "[" + ", ".join("null" if item is None else str(item) for item in value) + "]"
    return base64.b64decode(value) if isinstance(like, bytes) and value is not None else value


def with_toast_values(kind, rows):
    """Puts the source's values in place of placeholders."""
    source = {str(one.get("id")): one for one in kind.source_rows()}
    for key, one in rows.items():
        for name, value in one.items():
            if value in PLACEHOLDERS:
                one[name] = as_streamer_stores(source[key][name], like=value)
    return rows


@pytest.mark.parametrize("name", HALVES)
def test_varved_goes_on_where_streamer_stopped(lake, originals, table, spark, name):
    kind, reference = HALVES[name], lake.table("by_streamer_alone")
    first, second = kind.records()
    options = Kind(NEW, 9, {"datasource.write.recordkey.field": ",".join(kind.key)}).options_for(reference)
    Streamer(kind.database, reference, 9, options).sync(spark, first + second)
    whole = spark.arrow(table=reference.location)
    assert len(whole) == len(kind.source_rows())
    expected = with_toast_values(kind, without(by_key(whole), COMMIT_TIME))

    # A row that only Streamer has written keeps its commit time.
    later = {tuple(json.loads(record["key"])["payload"].values()) for record in second}
    for key, one in expected.items():
        if tuple(one[column] for column in kind.key) not in later:
            one[COMMIT_TIME] = originals[name][1][key][COMMIT_TIME]

    adopt(table, kind)
    lake.configure({"topic": kind.topic, "name": name})
    lake.ingest(first + second)
    assert_all_read(spark, table, expected)
    ours = spark.arrow(table=table.location).drop_columns("_varved_position")
    assert [(column.name, column.type) for column in ours.schema] == [
        (column.name, column.type) for column in whole.schema
    ]


# Other tables


@pytest.mark.parametrize("name", ["v9_micros"])
def test_spark_reads_the_time_column_after_a_change_to_a_transform(table, spark, name):
    adopt(table, KINDS[name])
    model = without(by_key(table.read("--meta")), FOLDER)
    table.do("alter", "--partition-by", "month(at)")
    assert_all_read(spark, table, model)


def test_two_ordering_fields_of_our_own_go_to_spark(lake, spark):
    table, kind, model = lake.table("ours"), KINDS["v9_two_fields"], {}
    topic = topic_of(table, kind)
    lake.configure({"topic": table.name, "ordering_field": ["version", "step"]})
    orders = [(10, 4), (10, 5), (10, 10), (9, 99), (11, 1)]
    first = [row(key, 10, "first") for key in range(10)]
    second = [row(key, version, "second", step) for key, (version, step) in enumerate(orders)]
    # Each pair meets once in a batch, and once across commits.
    in_one_batch = [one | {"id": one["id"] + 100} for one in first + second]
    for changes in first, second + in_one_batch:
        lake.ingest(topic.upsert(*(sent(kind, one) for one in changes)))
        apply(kind, model, changes)
    assert [model[str(key)]["note"] for key in range(5)] == ["first", "second", "second", "first", "second"]
    assert_all_read(spark, table, model)

    hand_back(spark, table, kind, model)
    again = [row(5 + key, version, "spark", step) for key, (version, step) in enumerate(orders)]
    spark.write(table, select_json(again, kind.types), {"metadata.enable": "false"})
    apply(kind, model, again)
    assert_spark_reads(spark, table, kind, model)


def test_copy_on_write_with_a_metadata_table_goes_there_and_back(lake, spark):
    there_and_back(lake, spark, "copy_on_write", BY_VERSION)
