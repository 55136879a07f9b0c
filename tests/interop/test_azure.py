"""Tables in Azure's blob storage, on Azurite.

Hudi's readers judge a download of each table, and pyiceberg reads it in place.
"""

import random
import time

import pytest

from azurite import ACCOUNT, KEY, Container
from events import ID, Topic, field
from harness import STOCK_READERS, Judge, Lake, assert_same_rows, recording, rig
from published import NO_COMPACTION, STATES, assert_same_table, publish, source_rows
from test_crashes import BUSY, kill
from test_iceberg import contents
from test_upkeep import STEPS, TYPES, Life

KILLS = 20
ORDERS = "shop.public.orders"
TOPICS = ["shop.public.customers", ORDERS, "shop.public.order_items", "types.public.samples"]

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def azure():
    yield rig("start", "azure")
    rig("kill", "azure")


@pytest.fixture
def container(azure):
    return Container(azure)


@pytest.fixture
def offline(tmp_path, container):
    lake = Lake(tmp_path)
    container.hold(lake)
    return lake


def assert_hudi_rs_reads(container, table, rows):
    judge = Judge(table.lake.folder)
    judge.ask("rows", str(container.download(table, table.lake.folder / "download")))
    assert_same_rows(rows, judge.result("hudi-rs", "rows"))


@pytest.fixture(scope="module")
def recordings(azure, kafka, tmp_path_factory):
    """Two recordings through Kafka. Returns the judge of their downloads, and what pyiceberg read."""
    lake, container = Lake(tmp_path_factory.mktemp("azure"), kafka.address), Container(azure)
    container.hold(lake)
    judge, scans = Judge(lake.folder), {}
    # Other suites send the same recordings to this broker.
    topics = {topic: f"azure.{topic}" for topic in TOPICS}
    records = [record for name in ("pg-shop", "pg-types") for record in recording(name) if record["topic"] in topics]
    kafka.create(*topics.values())
    kafka.send([record | {"topic": topics[record["topic"]]} for record in records])
    tables = {topic: {"topic": topics[topic], "commit_records": 200} | NO_COMPACTION for topic in TOPICS}
    tables[ORDERS]["partition_by"] = ["region"]
    lake.configure(*tables.values(), iceberg={})
    lake.catch_up()
    for topic in TOPICS:
        table = lake.table(topics[topic])
        assert table.offsets() == kafka.ends(topics[topic])
        for state in STATES:
            if state == "compacted":
                table.do("compact")
                table.do("clean", "--retain", "0s")
                publish(table)
            assert table.has_logs() == (state == "logs")
            table.assert_holds(source_rows(topic))
            judge.ask((topic, state), str(container.download(table, lake.folder / state / table.name)))
            scans[topic, state] = container.iceberg(table).scan().to_arrow()
    return judge, scans


@pytest.mark.parametrize("reader", [*STOCK_READERS, "pyiceberg"])
@pytest.mark.parametrize("state", STATES)
def test_stock_readers_return_the_sources_rows(recordings, state, reader):
    judge, scans = recordings
    for topic in TOPICS:
        found = scans[topic, state] if reader == "pyiceberg" else judge.result(reader, (topic, state))
        assert_same_table(source_rows(topic), found)


def test_kills_under_load(kafka, lake, accounts, container, report):
    container.hold(lake)
    accounts.keys = 3000
    lake.configure({"topic": accounts.name} | BUSY, iceberg={})
    table, producer, chance = lake.table(accounts.name), kafka.producer(), random.Random()
    torn = 0
    # Only some kills leave a torn write, so go on until one has.
    while len(lake.daemons) < (KILLS if torn else 5 * KILLS):
        kafka.send(accounts.changes(60), producer)
        daemon = lake.start()
        daemon.wait_for_commits(1)
        time.sleep(chance.uniform(0, 0.6))
        kill(daemon)
        torn += daemon.log.count("rolled back")
    commits, compactions = len(table.instants("deltacommit")), len(table.instants("commit"))
    report(f"{len(lake.daemons)} kills: {commits} commits, {compactions} compactions, {torn} rollbacks")
    assert compactions > 0 and torn > 0

    lake.configure({"topic": accounts.name} | BUSY | {"commit_records": 2000}, iceberg={})
    lake.catch_up()
    assert table.offsets() == kafka.ends(accounts.name)
    assert {row["state"] for row in table.listing("timeline")} == {"completed"}
    table.assert_holds(accounts.rows)
    assert_hudi_rs_reads(container, table, accounts.rows)
    assert_same_rows(accounts.rows, container.iceberg(table).scan().to_arrow())


def test_two_daemons_commit_each_record_once(kafka, lake, accounts, container):
    """Only Azure's conditional put keeps them apart."""
    container.hold(lake, "az")
    lake.configure({"topic": accounts.name} | BUSY)
    table, daemons = lake.table(accounts.name), [lake.start(), lake.start()]
    for _ in range(5):
        kafka.send(accounts.changes(30))
        daemons[0].wait_for_rows(table, accounts.rows)
    for daemon in daemons:
        daemon.stop()
        assert " ERROR " not in daemon.log
    assert table.offsets() == kafka.ends(accounts.name)
    table.assert_holds(accounts.rows)


@pytest.mark.parametrize("table_type", TYPES)
def test_every_kind_of_upkeep(tmp_path, container, table_type):
    life, judge, expected = Life(tmp_path, table_type), Judge(tmp_path), {}
    container.hold(life.lake)
    life.lake.configure({"topic": "t", "type": table_type, "partition_by": ["region"], "commit_records": 20})
    life.table = life.lake.table("t")
    for step in STEPS:
        print(step)
        getattr(life, step)()
        expected[step] = life.rows
        publish(life.table)
        life.table.assert_holds(life.rows)
        assert_same_rows(life.rows, container.iceberg(life.table).scan().to_arrow())
        judge.ask(step, str(container.download(life.table, tmp_path / step)))
    for step, rows in expected.items():
        assert_same_rows(rows, judge.result("hudi-rs", step))


def test_a_clean_deletes_blobs_and_verify_misses_one(offline, container):
    source, table = Topic("firms", [ID, field("name", "string")]), offline.table("firms")
    names = ["Acme Inc.", "a b", "50%", "a+b", "a/b", "why?", "#1", "日本", None]
    rows = [{"id": key, "name": name} for key, name in enumerate(names)]
    offline.configure({"topic": source.name, "partition_by": ["name"]} | NO_COMPACTION)
    for _ in range(2):
        offline.ingest(source.upsert(*rows))

    def data_files():
        return {blob for blob in container.blobs(table) if ".parquet" in blob or ".log." in blob}

    table.do("compact")
    live = {row["base_file"] for row in table.listing("files")}
    assert live < data_files()
    table.do("clean", "--retain", "0s")
    assert live == data_files()
    table.assert_holds(rows)
    publish(table)
    assert_same_rows(rows, container.iceberg(table).scan().to_arrow())
    lost = min(live)
    container.files.delete_file(f"{container.path(table)}/{lost}")
    done = table.do("verify", status=1)
    assert lost.rpartition("/")[2] in done.stdout.decode() + done.stderr


def test_an_erased_row_is_in_no_blob(offline, container):
    source, table = Topic("people", [ID, field("name", "string")]), offline.table("people")
    others = [{"id": key, "name": f"name {key}"} for key in range(20)]
    offline.configure({"topic": source.name} | NO_COMPACTION, iceberg={})
    offline.ingest(source.upsert(*others, {"id": 77, "name": "zz-secret-1"}))
    offline.ingest(source.upsert({"id": 77, "name": "zz-secret-2"}))
    table.do("compact")
    offline.ingest(source.upsert(others[0], {"id": 77, "name": "zz-secret-3"}))

    def traces(when):
        files = container.download(table, offline.folder / when).rglob("*")
        return [file for file in files if file.is_file() and b"zz-secret" in contents(file)]

    assert {".parquet", ".avro"} <= {file.suffix for file in traces("before")}
    table.do("erase", "--key", "77")
    assert traces("after") == []
    table.assert_holds(others)
    assert_same_rows(others, container.iceberg(table).scan().to_arrow())
    assert_hudi_rs_reads(container, table, others)


def test_the_configs_login_overrides_the_environments(offline, container):
    source, wrong = Topic("t", [ID]), "bm90LXRoZS1rZXk="
    container.hold(offline, "az")
    offline.environment |= {"AZURE_STORAGE_ACCOUNT_KEY": wrong, "VARVED_LOG": "trace"}
    storage = {"endpoint": container.endpoint, "account_name": ACCOUNT, "access_key": KEY}
    offline.configure({"topic": "t"}, storage=storage)
    assert KEY not in offline.ingest(source.upsert({"id": 1}))
    refusal = offline.table("t").do("read", status=1).stderr
    assert "403" in refusal and wrong not in refusal
    container.hold(offline, "az")
    offline.table("t").assert_holds([{"id": 1}])
    assert "write it as abfss://" in offline.table("t").do("iceberg", status=None).stderr
