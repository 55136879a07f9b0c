"""One daemon lives through all that can happen to its tables and its metastore. Then Spark reads them by name, once."""

import base64
import json
import subprocess
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from events import ID, Topic, field, struct
from harness import RIG, Lake, assert_same_rows
from metastore import Metastore

pytestmark = pytest.mark.heavy

# Hive's field numbers: of a table, of a partition, and of the storage of either.
OWNER, STORAGE, KEYS, PARAMETERS = 3, 7, 8, 9
VALUES, PARTITION_STORAGE = 1, 6
COLUMNS, LOCATION = 1, 2

REGION, NOTE = field("Region", "string"), field("note", "string")
REGIONS = ["eu", "a/b=50%", "New York", "Zürich", None]
PRICE = {
    "name": "org.apache.kafka.connect.data.Decimal",
    "parameters": {"scale": "2", "connect.decimal.precision": "10"},
}
POINT = [field("X", "int32"), field("select", "array", items={"type": "string", "optional": True})]
NUMBER = {"type": "int64", "optional": True}
# Each column, a value as it is sent, and as Spark returns it.
TYPES = [
    (field("Flag", "boolean"), True, True),
    (field("small", "float"), 1.5, 1.5),
    (field("large", "double"), 2.25, 2.25),
    (field("order", "bytes"), base64.b64encode(b"\0\xff").decode(), b"\0\xff"),
    (field("price", "bytes", **PRICE), base64.b64encode((1234).to_bytes(2)).decode(), Decimal("12.34")),
    (field("day", "int32", name="io.debezium.time.Date"), 1, date(1970, 1, 2)),
    (field("clock", "int64", name="io.debezium.time.MicroTime"), 5, 5),
    (field("at", "int64", name="io.debezium.time.MicroTimestamp"), 1, datetime(1970, 1, 1, 0, 0, 0, 1, UTC)),
    (struct(POINT, field="home"), {"X": 1, "select": ["a"]}, {"X": 1, "select": ["a"]}),
    (field("counts", "map", keys={"type": "string"}, values=NUMBER), {"a": 1}, [("a", 1)]),
]


def columns(storage):
    return {column[1]: column[2] for column in storage[COLUMNS]}


def is_in_step(metastore, table, views, location):
    """Whether each name has the table's columns, and a partition for each of its folders, in that place."""
    folders = {f"file:{location}/{row['partition']}" for row in table.listing("files") if row["partition"]}
    own = [name.lower() for name in table.read().column_names]
    for view in views:
        entry, partitions = metastore.table(view), metastore.partitions(view)
        if (
            not entry
            or entry[STORAGE][LOCATION] != f"file:{location}"
            or "varved.partitions.layout" not in entry[PARAMETERS]
        ):
            return False
        keys, names = [key[1] for key in entry[KEYS]], [name for name in columns(entry[STORAGE]) if name[0] != "_"]
        storages = [partition[PARTITION_STORAGE] for partition in partitions]
        if names != [name for name in own if name not in keys] or {one[LOCATION] for one in storages} != folders:
            return False
        if any(columns(one) != columns(entry[STORAGE]) for one in storages):
            return False
    return True


def read_by_name(folder, metastore, queries):
    """Returns a function from a query's label to its rows."""
    asked = [query | {"out": f"{label}.parquet"} for label, query in queries.items()]
    (folder / "queries.json").write_text(json.dumps(asked))
    command = [RIG / "judge.py", "--metastore", metastore.uri, "queries.json"]
    complaints = subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr

    def result(label):
        assert (folder / f"{label}.parquet").exists(), complaints[-3000:]
        return pq.read_table(folder / f"{label}.parquet")

    return result


class Story:
    """`orders` is Merge-on-Read, `Hive-Types` is Copy-on-Write, and Hudi's own sync registers `visits` first."""

    def __init__(self, lake, kafka, metastore):
        self.lake, self.kafka, self.metastore, self.seen = lake, kafka, metastore, SimpleNamespace()
        self.orders = Topic("hive_orders", [ID, REGION, field("count", "int32"), field("spare", "boolean"), NOTE])
        self.types = Topic("hive_types", [ID, *(column for column, _, _ in TYPES)])
        self.visits = Topic("hive_visits", [ID, REGION, TYPES[7][0]])
        self.tables = {name: lake.table(name) for name in ("hive_orders", "hive_visits", "Hive-Types")}
        self.tables["Hive-Types"].location = f"{lake.warehouse}/Hive-Types"
        self.places = {name: Path(table.location).resolve() for name, table in self.tables.items()}
        self.rows = {}

    def configure(self, **settings):
        orders = {"topic": self.orders.name, "partition_by": "Region", "compact_after_commits": 0}
        types = {"topic": self.types.name, "name": "Hive-Types", "type": "copy-on-write"}
        visits = {"topic": self.visits.name, "partition_by": "Region", "type": "copy-on-write"}
        self.lake.configure(orders, types, visits, **settings)

    def order(self, key, region, **more):
        self.rows[key] = {"id": key, "Region": region, "count": key, "spare": True, "note": "first"} | more
        return self.orders.upsert(self.rows[key])

    def commit(self, records):
        self.kafka.send(records)
        table = self.tables["hive_orders"]
        self.daemon.wait_for("a commit", lambda: table.offsets() == self.kafka.ends(self.orders.name))

    def await_sync(self, what):
        for name, table in self.tables.items():
            suffixes = ["", "_ro", "_rt"] if name == "hive_orders" else [""]
            views = [table.name.lower() + suffix for suffix in suffixes]
            arguments = (self.metastore, table, views, self.places[name])
            self.daemon.wait_for(f"{what} of {name}", lambda arguments=arguments: is_in_step(*arguments), every_s=0.5)

    def start_beside_hudis_sync(self):
        self.kafka.create(self.orders.name, self.types.name, self.visits.name)
        self.kafka.send([record for key, region in enumerate(REGIONS) for record in self.order(key, region)])
        self.kafka.send(self.types.upsert({"id": 1} | {column["field"]: sent for column, sent, _ in TYPES}))
        self.kafka.send(self.visits.upsert({"id": 1, "Region": "a/b", "at": 1}))
        self.configure()
        self.lake.catch_up()
        self.metastore.sync_by_hudi(self.tables["hive_visits"], "Region", "team=sales")
        self.seen.by_hudi = self.metastore.table("hive_visits")
        self.configure(hive={"uri": self.metastore.uri, "database": self.metastore.database})
        self.daemon = self.lake.start()
        self.await_sync("the first sync")
        self.seen.taken_over = self.metastore.table("hive_visits"), self.metastore.partitions("hive_visits")

    def outlast_an_outage(self):
        self.metastore.stop()
        self.commit(self.order(10, "during the outage"))
        self.daemon.wait_for_log("Hive sync waits")
        self.commit(self.order(11, "later in it"))
        self.metastore.start()
        self.await_sync("the catching up")

    def change_everything(self):
        self.orders.fields[2:3] = [field("count", "int64")]
        self.orders.fields.append(field("Added", "string"))
        self.commit(self.order(12, "asia", count=2**40, Added="new"))
        self.await_sync("a new partition and a new column")
        self.tables["hive_orders"].do("alter", "--drop", "spare")
        self.tables["hive_visits"].do("alter", "--partition-by", "day(at)")
        self.places["hive_orders"] = self.lake.folder.resolve() / "new home"
        self.tables["hive_orders"].do("redirect start", self.places["hive_orders"])
        # Dropping a column rewrites the table, so the update that is to stay in a log comes after it.
        self.commit(self.order(13, "after the move") + self.order(0, "eu", note="in a log"))
        self.await_sync("the alters and the redirect")


@pytest.fixture(scope="module")
def story(tmp_path_factory, kafka):
    lake, metastore = Lake(tmp_path_factory.mktemp("hive"), kafka.address), Metastore("lake")
    try:
        story = Story(lake, kafka, metastore)
        story.start_beside_hudis_sync()
        story.outlast_an_outage()
        story.change_everything()
        story.daemon.stop()
        names = ["hive_orders", "hive_orders_rt", "hive_orders_ro", "hive_types", "hive_visits"]
        queries = {name: {"name": f"lake.{name}"} for name in names}
        queries["filtered"] = {"name": "lake.hive_orders", "where": "region = 'a/b=50%'"}
        story.spark = read_by_name(lake.folder, metastore, queries)
        yield story
    finally:
        lake.close()
        metastore.stop()


@pytest.mark.parametrize("name", ["hive_orders", "hive_orders_rt"])
def test_spark_reads_by_name_after_an_outage_a_new_partition_a_new_column_and_a_redirect(story, name):
    rows = [{"Added": None} | {k: v for k, v in row.items() if k != "spare"} for row in story.rows.values()]
    assert_same_rows(rows, story.spark(name))
    assert "spare" not in story.spark(name).column_names
    assert story.spark("filtered")["id"].to_pylist() == [1]


def test_the_read_optimized_name_leaves_out_the_logs(story):
    own = story.tables["hive_orders"].read("--view", "read-optimized")
    assert_same_rows(own.to_pylist(), story.spark("hive_orders_ro"))
    assert "in a log" not in own["note"].to_pylist()


def test_copy_on_write_has_one_name_and_every_type_reads_right(story):
    (row,) = story.spark("hive_types").to_pylist()
    wanted = {column["field"]: returned for column, _, returned in TYPES}
    assert {name: row[name] for name in wanted} == wanted
    assert story.metastore.table("hive_types_ro") is story.metastore.table("hive_types_rt") is None
    entry = story.metastore.table("hive_types")
    assert list(columns(entry[STORAGE]).values())[-len(TYPES) :] == [
        *["boolean", "float", "double", "binary", "decimal(10,2)", "date", "bigint", "timestamp"],
        *["struct<x:int,select:array<string>>", "map<string,bigint>"],
    ]
    assert "totalSize" not in entry[PARAMETERS], "Spark would plan its joins by a size that is soon wrong"


def test_partitions_have_the_rows_own_values(story):
    wanted = {row["Region"] or "__HIVE_DEFAULT_PARTITION__" for row in story.rows.values()}
    assert {partition[VALUES][0] for partition in story.metastore.partitions("hive_orders_ro")} == wanted


def test_a_new_partitioning_is_registered(story):
    rows = [{"id": 1, "Region": "a/b", "_varved_partition": "at_day_1970-01-01"}]
    assert_same_rows(rows, story.spark("hive_visits"))
    assert [key[1] for key in story.metastore.table("hive_visits")[KEYS]] == ["_varved_partition"]


def test_hudis_own_entry_is_taken_over_as_it_is(story):
    before, (after, partitions) = story.seen.by_hudi, story.seen.taken_over
    assert (after[OWNER], after[PARAMETERS]["team"]) == (before[OWNER], "sales")
    assert (after[STORAGE], after[KEYS]) == (before[STORAGE], before[KEYS])
    schema = "spark.sql.sources.schema.part.0"
    assert json.loads(after[PARAMETERS][schema]) == json.loads(before[PARAMETERS][schema])
    assert [partition[VALUES] for partition in partitions] == [["a/b"]]


def test_an_outage_is_warned_of_once(story):
    assert story.daemon.log.count("Hive sync waits") == story.daemon.log.count("answers again") == 1
