"""Spark writes a table, varved adopts it and writes, hands it back, and Spark writes again.

`test_adoption_kinds.py` has the other kinds of table, which CI has no time for.
"""

from pathlib import Path

import pytest

from compare import differences
from events import ID, Topic, field
from harness import Judge, Lake, assert_same_rows
from writer import SparkWriter, files_of

COLUMNS = ("id", "region", "version", "note")
FIELDS = [ID, field("region", "string"), field("version", "int64"), field("note", "string")]
KEYED = {"write.table.version": "8", "write.auto.upgrade": "false", "datasource.write.recordkey.field": "id"}
BY_VERSION = {"datasource.write.precombine.field": "version", "write.record.merge.mode": "EVENT_TIME_ORDERING"}
BY_COMMIT = {"write.record.merge.mode": "COMMIT_TIME_ORDERING"}
MOR = {"datasource.write.table.type": "MERGE_ON_READ"}
BY_REGION = {"datasource.write.partitionpath.field": "region"}
NO_METADATA = {"metadata.enable": "false"}
HIVE_STYLE = {"datasource.write.hive_style_partitioning": "true", "datasource.write.partitionpath.urlencode": "true"}
LABELLED = {
    "datasource.write.keygenerator.class": "org.apache.hudi.keygen.ComplexKeyGenerator",
    "write.complex.keygen.validation.enable": "false",
}
TABLES = {
    "logs_by_version": MOR | BY_VERSION | BY_REGION,
    "labelled": MOR
    | BY_COMMIT
    | BY_REGION
    | HIVE_STYLE
    | LABELLED
    | NO_METADATA
    | {"logfile.data.block.format": "parquet"},
}


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    spark = SparkWriter(tmp_path_factory.mktemp("spark") / "log")
    yield spark
    spark.close()


@pytest.fixture
def lake(tmp_path):
    return Lake(tmp_path)


def row(key, version, note):
    return {"id": key, "region": ["asia/in", "europe/ö e"][key % 2], "version": version, "note": note}


def select(rows):
    values = ", ".join(f"({one['id']}, '{one['region']}', {one['version']}L, '{one['note']}')" for one in rows)
    return f"SELECT * FROM VALUES {values} AS t({', '.join(COLUMNS)})"


def in_order(rows):
    return sorted(rows, key=lambda one: one["id"])


def has_checkpoint(table, text):
    """In the newest plain write, which is where Streamer looks."""
    writes = [path for path in Path(table.location, ".hoodie/timeline").glob("*_*") if "replace" not in path.name]
    return f"streamer.checkpoint.key.v2{chr(2 * len(text))}{text}".encode() in max(writes).read_bytes()


def there_and_back(lake, spark, name, options):
    table, options = lake.table(name), KEYED | options | {"table.name": name}
    by_version = "datasource.write.precombine.field" in options
    spark.write(table, select(row(key, 10, "first") for key in range(40, 0, -1)), options)
    spark.write(table, select([row(1, 20, "newer"), row(2, 5, "older"), row(50, 10, "new")]), options)
    deletes = select([row(3, 20, "gone"), row(4, 5, "late delete")])
    spark.write(table, deletes, options | {"datasource.write.operation": "delete"})
    streamer = {"datasource.write.commitmeta.key.prefix": "streamer.", "streamer.checkpoint.key.v2": f"{name},0:2"}
    spark.write(table, select([row(5, 11, "last")]), options | streamer)
    before = spark.read(table, *COLUMNS, "_hoodie_commit_time", "_hoodie_record_key", "_hoodie_partition_path")
    model = {one["id"]: {column: one[column] for column in COLUMNS} for one in before}
    assert (model[2]["note"], 3 in model) == ("first" if by_version else "older", False)

    files = files_of(table)
    planned = table.do("adopt", "--dry-run").stdout.decode()
    assert files_of(table) == files
    assert f"{name},0:2" in planned and ("metadata table" in planned) == ("metadata.enable" not in options)
    table.do("adopt")
    assert_same_rows(before, table.read("--meta"))
    assert table.listing("verify") == []

    # The config repeats nothing that the table says of itself. Streamer has had the first two records.
    lake.configure({"topic": name})
    topic = Topic(name, FIELDS)
    topic.partitions = 1
    had = topic.upsert(row(6, 99, "read twice"), row(7, 99, "read twice"))
    changes = [row(8, 30, "ours"), row(60, 30, "ours"), row(9, 1, "stale")]
    lake.ingest(had + topic.upsert(*changes) + topic.delete(row(10, 30, "")))
    model |= {one["id"]: one for one in changes[: 2 if by_version else 3]}
    del model[10]
    table.assert_holds(list(model.values()))
    assert in_order(spark.read(table, *COLUMNS)) == in_order(model.values())
    table.do("clean", "--retain", "0s", "--archive-after", "0s")
    assert not any(path.exists() for path in files if path.suffix == ".parquet" and ".hoodie" not in path.parts)
    lake.ingest(topic.upsert(row(61, 30, "in a log")))
    model[61] = row(61, 30, "in a log")
    judge = Judge(lake.folder)
    judge.ask("adopted", table.location)
    assert not differences(list(model.values()), judge.result("hudi-rs", "adopted"))

    table.do("hand-back")
    assert has_checkpoint(table, f"{name},0:8")
    assert "handed back" in table.do("read", status=1).stderr
    again = [row(8, 40, "spark"), row(61, 40, "spark"), row(11, 40, "spark"), row(70, 40, "spark"), row(60, 2, "stale")]
    spark.write(table, select(again), options | {"index.type": "BLOOM"})
    model |= {one["id"]: one for one in again[: 4 if by_version else 5]}
    assert in_order(spark.read(table, *COLUMNS)) == in_order(model.values())

    table.do("adopt")
    table.assert_holds(list(model.values()))


@pytest.mark.parametrize("name", TABLES)
def test_there_and_back(lake, spark, name):
    there_and_back(lake, spark, name, TABLES[name])


def test_a_table_of_ours_goes_to_spark(lake, spark):
    table, topic = lake.table("ours"), Topic("ours", [*FIELDS, field("day", "string")])
    lake.configure({"topic": "ours", "partition_by": ["region", "day"], "commit_records": 20})
    model = {key: row(key, 1, "ours") | {"day": "mo"} for key in range(60)}
    lake.ingest(topic.upsert(*model.values()))
    table.do("hand-back")
    again = [row(key, 2, "spark") for key in (0, 1, 58, 59, 60)]
    spark.write(table, f"SELECT *, 'mo' AS day FROM ({select(again)})", {"index.type": "BLOOM"})
    assert in_order(spark.read(table, *COLUMNS)) == [
        *again[:2],
        *(row(key, 1, "ours") for key in range(2, 58)),
        *again[2:],
    ]


def test_every_type_keeps_its_values(lake, spark):
    table = lake.table("types")
    values = """id, CAST(id / 7 AS decimal(12,3)) AS price, DATE'2024-02-29' AS day, X'00ff' AS blob, id > 2 AS flag,
        CAST(id AS float) AS weight, timestamp_micros(1700000000000000 + id * {}) AS at, array(id, 1) AS list,
        map('k', id) AS map, named_struct('a', 'x', 'b', array(1.5D)) AS nested, CAST(NULL AS string) AS nothing"""
    options = (
        KEYED | MOR | NO_METADATA | BY_VERSION | {"table.name": "types", "datasource.write.precombine.field": "at"}
    )
    options["datasource.write.recordkey.field"] = "id,day"
    spark.write(table, f"SELECT {values.format(2)} FROM range(1, 6)", options)
    spark.write(table, f"SELECT {values.format(3)}, nullif('new', '') AS added FROM range(4, 8)", options)
    spark.write(table, f"SELECT {values.format(1)}, nullif('old', '') AS added FROM range(1, 3)", options)
    own = [name for name in spark.read(table)[0] if name not in ("_hoodie_file_name", "_hoodie_commit_seqno")]
    before = in_order(spark.read(table, *own))
    table.do("adopt")
    assert len(before) == 7 and in_order(spark.read(table, *own)) == before
    assert table.listing("verify") == []


def refusal(table, cause):
    """Returns the Spark SQL that the error gives."""
    files = files_of(table)
    error = table.do("adopt", status=1).stderr
    assert cause in error and files_of(table) == files
    return error.split("In Spark SQL, run: ")[1].strip()


def test_a_refusal_names_the_spark_command_that_resolves_it(lake, spark):
    table, rows = lake.table("refused"), [row(1, 1, "a"), row(2, 1, "b")]
    options = KEYED | MOR | BY_VERSION | NO_METADATA | {"table.name": "refused"}
    spark.write(table, select(rows), options)
    spark.write(table, select(rows), options)
    planning = (
        "op => 'schedule', options => 'hoodie.compact.inline.max.delta.commits=1,hoodie.write.auto.upgrade=false'"
    )
    spark.sql(f"CALL run_compaction(path => '{table.location}', {planning})")
    spark.sql(refusal(table, "the compaction"))

    spark.write(table, select([row(1, 2, "never committed")]), options)
    max(Path(table.location, ".hoodie/timeline").glob("*_*.deltacommit")).unlink()
    spark.sql(refusal(table, "the deltacommit"))
    table.do("adopt")
    table.assert_holds(rows)


def test_what_is_fixed_at_creation_is_refused(lake, spark):
    custom, twice = lake.table("custom"), lake.table("twice")
    payload = {"datasource.write.payload.class": "org.apache.hudi.common.model.PartialUpdateAvroPayload"}
    options = KEYED | NO_METADATA | {"datasource.write.precombine.field": "version"}
    spark.write(custom, select([row(1, 1, "a")]), options | payload | {"table.name": "custom"})
    spark.sql(refusal(custom, "PartialUpdateAvroPayload").replace("<columns>", "id"))
    lake.table("custom_copy").do("adopt")
    lake.table("custom_copy").assert_holds([row(1, 1, "a")])

    rows = [row(1, 1, "a"), row(1, 1, "a") | {"region": "asia/jp"}]
    spark.write(twice, select(rows), options | BY_REGION | {"table.name": "twice"})
    refusal(twice, "two rows with the key 1")
