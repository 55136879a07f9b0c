"""MongoDB, Debezium, Kafka and varved, all running."""

import math
import re
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from bson import Binary, Decimal128, Int64, ObjectId

import documents
from debezium import connectors, database
from harness import assert_same_rows, rig
from live import Follower, remove_connector
from mongodb import People

PRE_IMAGES = {"capture.mode": "change_streams_update_full_with_pre_image"}
NO_SCHEMAS = {
    "key.converter": "org.apache.kafka.connect.json.JsonConverter",
    "key.converter.schemas.enable": "false",
    "value.converter": "org.apache.kafka.connect.json.JsonConverter",
    "value.converter.schemas.enable": "false",
}
FLAT = {
    "transforms": "unwrap",
    "transforms.unwrap.type": "io.debezium.connector.mongodb.transforms.ExtractNewDocumentState",
}
POSITIONS = {"transforms.unwrap.add.fields": "op,source.ts_ms,ord"}
FLAT_COLUMNS = """id string, _id string, name string, age int, visits bigint, price string, at timestamp(3),
    tags array<string>, address struct<city: string, zip: string>"""
COLUMNS = "name string, age int, price decimal(12,2), at timestamptz, tags array<string>, address struct<city: string>"

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def client(kafka):
    with database("mongodb"), documents.connect(rig("address", "mongodb")) as client:
        yield client


@pytest.fixture
def people(request, client, kafka):
    name = "mongo_" + re.sub(r"\W", "_", request.node.name)[-50:].lower()
    yield People(client, kafka, name)
    rig("start", "connect")
    if name in connectors(""):
        connectors(name, "DELETE")


@pytest.mark.parametrize("settings", [{}, PRE_IMAGES], ids=["default", "pre_images"])
def test_writes_a_crash_and_a_second_snapshot(kafka, lake, people, settings):
    people.write(100)
    people.start_connector(settings)
    follower = Follower(kafka, lake, people.topic)
    people.write(500)
    follower.reaches(people.rows())
    follower.survives_a_crash_of_connect(people.name, people.write, people.rows)

    remove_connector(people.name)
    people.write(100)
    people.collection.delete_one({})
    people.start_connector(settings)
    follower.await_question()
    follower.table.do("answer", "--snapshot", "whole")
    follower.reaches(people.rows())
    people.write(100)
    follower.reaches(people.rows())


def test_a_resync_mends_a_dropped_collection(kafka, lake, people):
    signals, notifications = f"{people.name}-signal", f"{people.name}-notification"
    kafka.create(signals, notifications, partitions=1)
    people.write(100)
    people.start_connector(
        {
            "signal.enabled.channels": "kafka",
            "signal.kafka.bootstrap.servers": kafka.address,
            "signal.kafka.topic": signals,
            "signal.poll.interval.ms": "500",
            "notification.enabled.channels": "sink",
            "notification.sink.topic.name": notifications,
        }
    )
    follower = Follower(kafka, lake, people.topic)
    follower.reaches(dropped := people.rows())

    # Debezium sends nothing for a drop, so the old rows stay.
    people.collection.drop()
    people.collection.insert_many({"_id": n} for n in range(10))
    follower.reaches(dropped + people.rows())
    follower.table.do("resync")
    follower.reaches(people.rows())
    people.write(100)
    follower.reaches(people.rows())

    # Debezium reports no scan of a collection that does not exist, so only the operator can end this one.
    people.collection.drop()
    reports = kafka.ends(notifications)
    follower.table.do("resync")
    follower.daemon.wait_for("the snapshot", lambda: kafka.ends(notifications) != reports)
    follower.table.do("resync", "--finish")
    follower.reaches([])


def test_ids_that_mongodb_calls_equal_are_one_row(kafka, lake, people):
    people.collection.insert_many({"_id": n} for n in range(4))
    people.start_connector()
    follower = Follower(kafka, lake, people.topic)
    people.collection.update_one({"_id": 0.0}, {"$set": {"by": "double"}})
    people.collection.replace_one({"_id": Decimal128("1.0")}, {"by": "decimal"})
    people.collection.replace_one({"_id": 2}, {"_id": Int64(2), "by": "int64"})
    people.collection.delete_one({"_id": 3.0})
    follower.reaches(people.rows())


def flat_rows(people):
    """The transform sends a Decimal128 as text."""
    return [
        {
            "_id": str(document["_id"]),
            **{name: document.get(name) for name in ("name", "age", "visits", "at", "tags")},
            "price": str(document["price"]) if "price" in document else None,
        }
        for document in people.collection.find()
    ]


@pytest.mark.parametrize("settings", [{}, POSITIONS], ids=["plain", "positions"])
def test_a_field_that_one_flattened_document_lacks_stays_in_the_others(kafka, lake, people, settings):
    """Each record's schema has only the fields of its own document."""
    kafka.create(people.topic, partitions=1)
    people.collection.insert_one({"_id": 1, "name": "Ada", "age": 36})
    people.start_connector(FLAT | settings)
    follower = Follower(kafka, lake, people.topic)
    rows = [{"_id": 1, "name": "Ada", "age": 36}]
    follower.reaches(rows)
    for document in {"_id": 2, "name": "Bo"}, {"_id": 3, "name": "Cy", "age": 7}:
        people.collection.insert_one(document)
        rows.append({"age": None} | document)
        follower.reaches(rows)


@pytest.mark.parametrize(
    ("connector", "table"),
    [
        pytest.param({"transforms.unwrap.delete.tombstone.handling.mode": "tombstone"}, {}, id="tombstone"),
        pytest.param({"transforms.unwrap.delete.tombstone.handling.mode": "rewrite"}, {}, id="rewrite"),
        pytest.param(NO_SCHEMAS, {"columns": FLAT_COLUMNS}, id="no_schemas"),
    ],
)
def test_flattened_documents(kafka, lake, people, connector, table):
    people.write(100)
    people.start_connector(FLAT | connector)
    follower = Follower(kafka, lake, people.topic, **table)
    people.write(500)
    follower.reaches(flat_rows(people))
    follower.survives_a_crash_of_connect(people.name, people.write, lambda: flat_rows(people))
    addresses = {str(document["_id"]): document.get("address") for document in people.collection.find()}
    assert {row["_id"]: row["address"] for row in follower.table.read().to_pylist()} == addresses


def declared_fields(document):
    """As `COLUMNS` should store them."""
    return {
        "name": document.get("name"),
        "age": document.get("age"),
        "price": document["price"].to_decimal() if "price" in document else None,
        "at": document["at"].replace(tzinfo=UTC) if "at" in document else None,
        "tags": document.get("tags"),
        "address": {"city": document["address"]["city"]} if "address" in document else None,
    }


def typed_values(table):
    """The columns beside `id` and `document`, by id."""
    return {row["id"]: row for row in table.read().drop_columns("document").to_pylist()}


@pytest.mark.parametrize("settings", [{}, NO_SCHEMAS], ids=["schemas", "no_schemas"])
def test_declared_fields_are_columns(kafka, lake, people, settings):
    people.write(100)
    people.start_connector(settings)
    follower = Follower(kafka, lake, people.topic, columns=COLUMNS)
    people.write(500)
    follower.reaches(people.rows())

    by_id = {documents.spell(one["_id"], documents.KEY_OPTIONS): one for one in people.collection.find()}
    assert typed_values(follower.table) == {key: {"id": key} | declared_fields(one) for key, one in by_id.items()}
    schema = follower.table.read().schema
    assert [schema.field(name).type for name in ("age", "price")] == [pa.int32(), pa.decimal128(12, 2)]


def test_declared_fields_are_unwrapped(kafka, lake, people):
    oid, moon = "65e000000000000000abcdef", datetime(1969, 7, 20, 20, 17, 40, 1000, UTC)
    # A column, what MongoDB has in its field, and what the table should have.
    cases = [
        ("big", Int64(2**63 - 1), 2**63 - 1),
        ("big", 7, 7),
        ("big", None, None),
        ("small", Int64(-(2**31)), -(2**31)),
        ("real", 0.1, 0.1),
        ("real", math.inf, math.inf),
        ("real", -math.inf, -math.inf),
        ("exact", Decimal128("-9999999999.99"), Decimal("-9999999999.99")),
        ("exact", Decimal128("1E+3"), Decimal(1000)),
        ("at", moon, moon),
        ("text", ObjectId(oid), oid),
        ("text", "NaN, 🦀", "NaN, 🦀"),
        ("data", b"\x00\xff", b"\x00\xff"),
        ("data", Binary(bytes(range(16)), 4), bytes(range(16))),
        ("many", [Int64(1), 2, None], [1, 2, None]),
        ("many", [], []),
        ("inner", {"at": moon, "undeclared": 1}, {"at": moon}),
        ("inner", {}, {"at": None}),
    ]
    types = {"big": "bigint", "small": "int", "real": "double", "exact": "decimal(12,2)", "at": "timestamptz"}
    types |= {"text": "string", "data": "bytes", "many": "array<bigint>", "inner": "struct<at: timestamptz>"}
    # A bare NaN makes the document invalid JSON, even where no column wants it.
    people.collection.insert_many({"_id": n, name: sent, "other": math.nan} for n, (name, sent, _) in enumerate(cases))
    people.collection.insert_one({"_id": -1, "real": math.nan})
    people.start_connector()
    follower = Follower(kafka, lake, people.topic, columns=", ".join(map(" ".join, types.items())))
    follower.reaches(people.rows())

    found = typed_values(follower.table)
    assert math.isnan(found.pop("-1")["real"])
    nulls = dict.fromkeys(types)
    assert found == {str(n): nulls | {"id": str(n), name: stored} for n, (name, _, stored) in enumerate(cases)}


def test_a_value_that_does_not_fit_is_a_dead_letter(kafka, lake, people):
    misfits = [
        ("age", "old"),
        ("age", Int64(2**31)),
        ("age", 1.5),
        ("price", Decimal128("0.001")),
        ("price", Decimal128("1E+10")),
        ("price", Decimal128("NaN")),
        ("at", "soon"),
        ("tags", "one"),
        ("address", "Oslo"),
    ]
    people.write(100)
    fitting = people.rows()
    people.start_connector()
    follower = Follower(kafka, lake, people.topic, columns=COLUMNS)
    follower.reaches(fitting)

    def letters():
        return {(row["partition"], row["offset"]): row for row in follower.table.listing("dead-letters list")}

    for n, (name, value) in enumerate(misfits):
        earlier = letters()
        people.collection.insert_one({"_id": n, name: value})
        [place] = follower.daemon.wait_for(f"{value} to be refused", lambda old=earlier: letters().keys() - old.keys())
        assert f"`{name}" in letters()[place]["reason"]
    assert_same_rows(fitting, follower.table.read())
