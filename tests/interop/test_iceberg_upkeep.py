"""Published tables through all upkeep, and in Hudi's readers."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

from events import Accounts
from harness import STOCK_READERS, Judge, Lake, assert_same_rows
from metastore import Metastore
from published import EXPECTED, NO_COMPACTION, Migrations, hinted, load_recordings, publish, scan, source_rows
from test_hive import read_by_name
from test_upkeep import STEPS, TYPES, Life

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("table_type", TYPES)
def test_after_each_step_the_hinted_version_is_whole_and_the_next_is_current(tmp_path, table_type):
    life = Life(tmp_path, table_type)
    for step in STEPS:
        print(step)
        getattr(life, step)()
        if step not in ("ingest", "export"):
            iceberg = hinted(life.table)
            for snapshot in iceberg.snapshots():
                iceberg.scan(snapshot_id=snapshot.snapshot_id).to_arrow()
        publish(life.table)
        assert_same_rows(life.rows, scan(life.table))
        life.table.do("verify")


def has_field_ids(table):
    schemas = [pq.read_schema(Path(table.location, row["base_file"])) for row in table.listing("files")]
    return all(b"PARQUET:field_id" in (column.metadata or {}) for schema in schemas for column in schema)


@pytest.fixture(scope="module")
def with_ids(tmp_path_factory):
    """Each recording after a compaction, and a table that also has logs."""
    lake = Lake(tmp_path_factory.mktemp("ids"))
    judge, expected = Judge(lake.folder), {topic: source_rows(topic) for topic in EXPECTED}
    load_recordings(lake)
    story = Migrations(lake)
    story.change_in_place()
    story.rewrite()
    story.change_types()
    assert story.table.has_logs()
    expected[story.table.name] = story.versions[-1].rows
    for name in expected:
        if name in EXPECTED:
            lake.table(name).do("compact")
        assert has_field_ids(lake.table(name)), name
        judge.ask(name, lake.table(name).location)
    return judge, expected


@pytest.mark.parametrize("reader", STOCK_READERS)
def test_hudis_readers_read_base_files_with_field_ids(with_ids, reader):
    judge, expected = with_ids
    for name, rows in expected.items():
        assert_same_rows(rows, judge.result(reader, name))


def test_hudi_on_spark_still_reads_the_names_that_trino_is_kept_from(tmp_path):
    lake, source, metastore = Lake(tmp_path), Accounts("accounts"), Metastore("lake")
    try:
        hive = {"uri": metastore.uri, "database": metastore.database}
        lake.configure({"topic": source.name, "partition_by": "region"} | NO_COMPACTION, iceberg={}, hive=hive)
        for _ in range(2):
            lake.ingest(source.changes(100))
        names = ["accounts", "accounts_rt", "accounts_ro"]
        spark = read_by_name(tmp_path, metastore, {name: {"name": f"lake.{name}"} for name in names})
    finally:
        metastore.stop()
    assert_same_rows(source.rows, spark("accounts"))
    assert_same_rows(source.rows, spark("accounts_rt"))
    assert_same_rows(lake.table(source.name).read("--view", "read-optimized").to_pylist(), spark("accounts_ro"))
