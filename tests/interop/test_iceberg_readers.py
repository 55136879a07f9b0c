"""Five stock Iceberg readers on what varved publishes.

The tables are made once, and the readers take turns: each lives in one process, for all of its tests.
"""

import json
import os
import subprocess
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from confluent_kafka import Producer

import test_edges
from broker import Broker
from compare import differences
from events import Accounts, Topic
from harness import DEADLINE_S, RIG, Lake, assert_same_rows, rig
from metastore import Metastore, output
from published import (
    EXPECTED,
    NO_COMPACTION,
    STATES,
    Migrations,
    assert_same_table,
    catalog_url,
    files_of_log_rows,
    hinted,
    load_recordings,
    pile_up_logs,
    publish,
    source_rows,
)
from test_adoption import BY_COMMIT, BY_REGION, FIELDS, KEYED, MOR, NO_METADATA, row, select
from test_hive import PARAMETERS
from writer import SparkWriter

ALL_READERS = ["pyiceberg", "polars", "chdb", "trino", "spark"]
CHOSEN = os.environ.get("VARVED_READERS", "all")
READERS = ALL_READERS if CHOSEN == "all" else CHOSEN.split(",")
STORES = ["disk", "s3"]
EDGES = [case.__name__ for case in test_edges.CASES]
# From a record's arrival in Kafka until a query has returned its row.
FRESH_S = 10
# Values that a reader has no room for, and its error.
REFUSALS = {("chdb", "infinities"): "out of allowed Date32 range", ("trino", "infinities"): "Millis overflow"}

pytestmark = pytest.mark.heavy


class Reader:
    """`iceberg.py --serve`."""

    def __init__(self, name, folder, environment):
        self.name, self.out, self.log = name, folder / f"{name}.parquet", folder / f"{name}.log"
        command = [RIG / "iceberg.py", "--reader", name, "--serve"]
        with self.log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.process = subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes)

    def read(self, metadata=None, **query):
        print(json.dumps(query | {"metadata": metadata, "out": str(self.out)}), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, self.log.read_text()[-3000:]
        if error := json.loads(answer).get("error"):
            raise Unreadable(error)
        return pq.read_table(self.out)

    def close(self):
        self.process.stdin.close()
        self.process.wait(DEADLINE_S)


class Unreadable(Exception):
    pass


@pytest.fixture(scope="module")
def s3():
    yield rig("start", "s3")
    rig("kill", "s3")


@pytest.fixture(scope="module")
def new_lake(tmp_path_factory, s3):
    lakes = []

    def make(name, store="disk", brokers=None):
        lakes.append(Lake(tmp_path_factory.mktemp(f"{name}-{store}"), brokers))
        if store == "s3":
            lakes[-1].move_to_s3(s3)
        return lakes[-1]

    yield make
    for lake in lakes:
        lake.close()


@pytest.fixture(scope="module", params=READERS)
def reader(request, tmp_path_factory, new_lake, adopted):
    """It waits for `adopted`, so that two Sparks never run at once."""
    rigs = {name: value for name, value in os.environ.items() if name.startswith("VARVED_RIG")}
    environment = new_lake("reader", "s3").environment | rigs
    if request.param == "trino":
        subprocess.run([RIG / "trino", "start"], env=environment, check=True)
    reader = Reader(request.param, tmp_path_factory.getbasetemp(), environment)
    yield reader
    reader.close()
    if request.param == "trino":
        output(RIG / "trino", "stop")


@pytest.fixture(scope="module")
def recordings(new_lake):
    """The metadata of each table, in each state and store."""
    locations = {}
    for store in STORES:
        lake = new_lake("recordings", store)
        load_recordings(lake)
        for topic in EXPECTED:
            table = lake.table(topic)
            locations[topic, "logs", store] = publish(table)
            table.do("compact")
            locations[topic, "compacted", store] = publish(table)
    return locations


def hollow(value, kind):
    """ClickHouse has no null list, map or struct. It gives an empty one, or a struct of such values."""
    if pa.types.is_list(kind):
        return [hollow(item, kind.value_type) for item in value or []]
    if pa.types.is_map(kind):
        return value or {}
    if pa.types.is_struct(kind):
        return {member.name: hollow((value or {}).get(member.name), member.type) for member in kind}
    return value


def within_limits(reader, rows, schema):
    """The rows as this reader returns them, whoever wrote the table."""

    def returned(value, kind):
        if reader.name == "chdb":
            return hollow(value, kind)
        is_list = pa.types.is_large_list(kind) or pa.types.is_list(kind)
        if reader.name == "pyiceberg" and is_list and pa.types.is_struct(kind.value_type):
            return value or []  # It rebuilds such a list without its nulls.
        return value

    return [{name: returned(value, schema.field(name).type) for name, value in one.items()} for one in rows]


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("topic", EXPECTED)
def test_a_recording_equals_its_source(reader, recordings, topic, state, store):
    found = reader.read(recordings[topic, state, store])
    assert_same_rows(within_limits(reader, source_rows(topic), found.schema), found)


@pytest.mark.parametrize("state", STATES)
def test_a_filter_finds_its_rows(reader, recordings, state):
    topic = "shop.public.orders"
    expected = [one for one in source_rows(topic) if one["region"] == "eu" and one["id"] > 300]
    assert expected
    assert_same_rows(expected, reader.read(recordings[topic, state, "disk"], where="region = 'eu' AND id > 300"))


@pytest.fixture(scope="module")
def piled(new_lake):
    lake = new_lake("piled")
    versions, table = list(pile_up_logs(lake)), lake.table("piled")
    assert len(table.listing("files")) == 1 < len(files_of_log_rows(hinted(table)))
    return publish(table), versions


def test_a_group_with_several_files_of_log_rows(reader, piled):
    metadata, versions = piled
    assert_same_rows(versions[-1].rows, reader.read(metadata))
    for one in versions[-9:-1:2]:
        assert_same_rows(one.rows, reader.read(metadata, snapshot=one.snapshot))


@pytest.fixture(scope="module")
def migrated(new_lake):
    """The metadata of two tables, and the versions that it reaches. In the second, names have got new field ids."""
    kept, retyped = (Migrations(new_lake(name), name) for name in ("kept", "retyped"))
    for story in kept, retyped:
        story.change_in_place()
        story.rewrite()
    retyped.change_types()
    assert kept.reachable() == kept.versions
    return {story.table.name: (publish(story.table), story.reachable()) for story in (kept, retyped)}


@pytest.mark.parametrize("name", ["kept", "retyped"])
def test_time_travel_across_schema_changes(reader, migrated, name):
    metadata, versions = migrated[name]
    assert_same_table(versions[-1].rows, reader.read(metadata))
    for one in versions[:-1]:
        assert_same_table(one.rows, reader.read(metadata, snapshot=one.snapshot))


def test_filters_on_widened_columns(reader, migrated):
    metadata, versions = migrated["kept"]
    for column, least in ("n", 25), ("ratio", 5):
        expected = [one for one in versions[-1].rows if one[column] > least]
        assert_same_rows(expected, reader.read(metadata, where=f"{column} > {least}"))


@pytest.fixture(scope="module")
def adopted(new_lake):
    """Its base files and its first logs are Spark's."""
    lake = new_lake("adopted")
    table, spark = lake.table("adopted"), SparkWriter(lake.folder / "spark.log")
    options = KEYED | MOR | BY_COMMIT | BY_REGION | NO_METADATA | {"table.name": table.name}
    rows = {key: row(key, 10, "first") for key in range(40, 0, -1)}
    try:
        spark.write(table, select(rows.values()), options)
        rows |= {key: row(key, 20, "by Spark") for key in (1, 2)}
        spark.write(table, select([rows[1], rows[2]]), options)
    finally:
        spark.close()
    table.do("adopt")
    versions = {"as adopted": (publish(table), list(rows.values()))}
    source = Topic(table.name, FIELDS)
    rows |= {key: row(key, 30, "ours") for key in (2, 3, 60)}
    lake.configure({"topic": table.name}, iceberg={})
    lake.ingest(source.upsert(rows[2], rows[3], rows[60]) + source.delete(rows.pop(4)))
    return versions | {"written to": (publish(table), list(rows.values()))}


@pytest.mark.parametrize("state", ["as adopted", "written to"])
def test_an_adopted_table(reader, adopted, state):
    metadata, rows = adopted[state]
    assert_same_rows(rows, reader.read(metadata))


@pytest.fixture(scope="module")
def kinds(new_lake):
    """The metadata and the rows of each other kind of table. `ingest` published them."""
    lake, accounts, copied = new_lake("kinds"), Accounts("accounts"), Accounts("copied")
    query = "SELECT nullif(id % 7, 0) AS bucket, count(*) AS n FROM accounts GROUP BY 1"
    tables = [{"topic": "accounts", "history": True}, {"topic": "copied", "type": "copy-on-write"}]
    lake.configure(*tables, {"name": "counts", "sql": query}, iceberg={})
    for _ in range(3):
        lake.ingest(accounts.changes(100) + copied.changes(100))
    rows = {
        "counts": [{"bucket": n or None, "n": sum(key % 7 == n for key in accounts.by_key)} for n in range(7)],
        "copied": copied.rows,
        "accounts_history": lake.table("accounts_history").read().to_pylist(),
    }
    return {name: (f"file://{hinted(lake.table(name)).metadata_location}", rows[name]) for name in rows}


@pytest.mark.parametrize("name", ["counts", "copied", "accounts_history"])
def test_derived_copy_on_write_and_history_tables(reader, kinds, name):
    metadata, rows = kinds[name]
    assert_same_rows(rows, reader.read(metadata))


@pytest.fixture(scope="module")
def edges(new_lake):
    lake = new_lake("edges")
    expected = {case.__name__: case(lake, case.__name__) for case in test_edges.CASES}
    return {name: (publish(lake.table(name)), rows) for name, rows in expected.items()}


@pytest.mark.parametrize("name", EDGES)
def test_an_edge(reader, edges, name):
    metadata, rows = edges[name]
    if refusal := REFUSALS.get((reader.name, name)):
        with pytest.raises(Unreadable, match=refusal):
            reader.read(metadata)
    else:
        found = reader.read(metadata)
        test_edges.assert_equal(within_limits(reader, rows, found.schema), found)


@pytest.fixture(scope="module")
def mock_kafka():
    """librdkafka's own broker, which spares the readers a second JVM."""
    host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    [broker] = host.list_topics(timeout=DEADLINE_S).brokers.values()
    yield Broker(f"{broker.host}:{broker.port}")
    del host


@pytest.mark.parametrize("store", STORES)
def test_the_catalog_shows_a_change_within_seconds(reader, new_lake, mock_kafka, report, store):
    lake, source = new_lake("live", store, mock_kafka.address), Accounts(f"live_{reader.name}_{store}")
    producer = mock_kafka.producer()
    mock_kafka.send(source.changes(100), producer)
    lake.configure({"topic": source.name}, iceberg={"listen": "127.0.0.1:0", "token": "s3cret"})
    daemon, waits = lake.start(), []
    query = {"rest": catalog_url(daemon), "token": "s3cret", "table": f"lake.{source.name}"}
    daemon.wait_for_rows(lake.table(source.name), source.rows)
    assert_same_rows(source.rows, reader.read(**query))
    for _ in range(3):
        mock_kafka.send(source.changes(20), producer)
        sent = time.monotonic()
        daemon.wait_for("the change", lambda: not differences(source.rows, reader.read(**query)), every_s=0.05)
        waits.append(time.monotonic() - sent)
    daemon.stop()
    report(f"a change showed after {min(waits):.1f} to {max(waits):.1f} s")
    assert max(waits) < FRESH_S


def test_the_hive_metastore_takes_the_entry_and_sparks_hive_catalog_reads_it(reader, new_lake):
    if reader.name != "spark":
        pytest.skip("the rig gives only Spark a metastore")
    lake, source, metastore = new_lake("hive"), Accounts("accounts"), Metastore("lake")
    try:
        hive = {"uri": metastore.uri, "database": metastore.database}
        lake.configure({"topic": source.name, "partition_by": "region"} | NO_COMPACTION, iceberg={}, hive=hive)
        for _ in range(3):
            lake.ingest(source.changes(100))
            parameters = metastore.table("accounts_iceberg")[PARAMETERS]
            assert parameters["table_type"].upper() == "ICEBERG"
            assert parameters["metadata_location"] == publish(lake.table(source.name))
            assert_same_rows(source.rows, reader.read(metastore=metastore.uri, table="lake.accounts_iceberg"))
        assert metastore.table("accounts_rt")
    finally:
        metastore.stop()
