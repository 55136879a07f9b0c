"""Tables that a stock reader could misread. Each case feeds a table and returns the rows that it must hold."""

import base64
import shutil
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

from events import ID, Accounts, Topic, field, struct
from harness import STOCK_READERS, Judge, Lake

NOTE = field("note", "string")


def feed(lake, *commits, **settings):
    lake.configure({"topic": commits[0][0]["topic"], "compact_after_commits": 0} | settings)
    for records in commits:
        lake.ingest(records)


def truncate(lake, name):
    source = Accounts(name)
    before = [source.changes(60), source.changes(30)]
    source.by_key.clear()
    across = source.upsert({"id": 500, "region": "asia", "version": 0}) + source.truncate() + source.changes(10)
    feed(lake, *before, across, source.changes(10), partition_by=["region"])
    return source.rows


def truncate_to_nothing(lake, name):
    source = Accounts(name)
    feed(lake, source.changes(30), source.changes(30), source.truncate())
    return []


def prices(source, precision, scale, by_key):
    parameters = {"scale": str(scale), "connect.decimal.precision": str(precision)}
    source.fields = [ID, field("price", "bytes", name="org.apache.kafka.connect.data.Decimal", parameters=parameters)]
    unscaled = {key: int(Decimal(price).scaleb(scale)).to_bytes(9, signed=True) for key, price in by_key.items()}
    return source.upsert(*({"id": key, "price": base64.b64encode(raw).decode()} for key, raw in unscaled.items()))


def decimal_scale_change(lake, name):
    source = Topic(name, [])
    in_base, in_log, wide, old_shape = {1: "1.25"}, {2: "-99999999.99"}, {3: "1234567890123456.7891"}, {4: "0.01"}
    runs = [prices(source, 10, 2, in_base), prices(source, 10, 2, in_log), prices(source, 20, 4, wide)]
    # The record of the old shape is from before the change, and only comes late.
    source.lsn -= 12
    feed(lake, *runs, prices(source, 10, 2, old_shape))
    return [{"id": key, "price": Decimal(price)} for key, price in (in_base | in_log | wide | old_shape).items()]


def decimal_scale_cut(lake, name):
    source = Topic(name, [])
    stored = [prices(source, 20, 4, {1: "1.2350"}), prices(source, 20, 4, {2: "-0.0049"})]
    feed(lake, *stored, prices(source, 10, 2, {3: "9.99"}))
    return [{"id": key, "price": Decimal(price)} for key, price in {1: "1.24", 2: "0.00", 3: "9.99"}.items()]


def default_and_rename(lake, name):
    source = Topic(name, [ID, NOTE, field("n", "int32")])
    in_base = source.upsert({"id": 1, "note": "a", "n": 1})
    in_log = source.upsert({"id": 2, "note": "b", "n": 2})
    source.fields = [ID, field("remark", "string"), field("n", "int32"), field("tier", "int32", default=3)]
    newest = {"id": 3, "remark": "c", "n": 3, "tier": 5}
    feed(lake, in_base, in_log, source.upsert(newest))
    return [{"id": 1, "remark": "a", "n": 1, "tier": 3}, {"id": 2, "remark": "b", "n": 2, "tier": 3}, newest]


def key_becomes_text(lake, name):
    source = Topic(name, [ID, NOTE])
    numbers = source.upsert({"id": 9, "note": "a"}, {"id": 10, "note": "a"}, {"id": 11, "note": "a"})
    source.fields = [field("id", "string", optional=False), NOTE]
    feed(lake, numbers, source.upsert({"id": "9", "note": "b"}) + source.delete({"id": "11"}))
    return [{"id": "9", "note": "b"}, {"id": "10", "note": "a"}]


def deepest_nesting(lake, name):
    column = field("inner", "int32")
    value = 7
    for _ in range(30):
        column = struct([column], field="inner")
        value = {"inner": value}
    source = Topic(name, [ID, column])
    rows = numbered([{"inner": value}] * 2)
    feed(lake, source.upsert(rows[0]), source.upsert(rows[1]))
    return rows


def ordering_field(lake, name):
    source = Topic(name, [ID, field("version", "int64"), NOTE])

    def row(key, version, note="first"):
        return {"id": key, "version": version, "note": note}

    first = source.upsert(*(row(key, 20) for key in range(1, 6)))
    second = source.upsert(row(1, 10, "older"), row(2, 20, "tie"), row(3, 30, "newer"))
    second += source.delete(row(4, 10))[:1] + source.delete(row(5, 30))[:1]
    feed(lake, first, second, source.upsert(row(5, 25, "older than its delete")), ordering_field="version")
    return [row(1, 20), row(2, 20, "tie"), row(3, 30, "newer"), row(4, 20)]


def infinities(lake, name):
    """They are stored as the greatest number of their type, and its negation."""
    day = field("day", "int32", name="io.debezium.time.Date")
    local = field("local", "int64", name="io.debezium.time.MicroTimestamp")
    source = Topic(name, [ID, day, local, field("zoned", "string", name="io.debezium.time.ZonedTimestamp")])
    sent = [
        {"day": 2146033979, "local": 2**63 - 1, "zoned": "infinity"},
        {"day": -2147472691, "local": -(2**63), "zoned": "-infinity"},
        {"day": 0, "local": 0, "zoned": "1970-01-01T00:00:00Z"},
    ]
    stored = [
        {"day": sign * (2**31 - 1), "local": sign * (2**63 - 1), "zoned": sign * (2**63 - 1)} for sign in (1, -1, 0)
    ]
    feed(lake, source.upsert(*numbered(sent)), source.upsert(*numbered(sent, 10)))
    return numbered(stored) + numbered(stored, 10)


def nested_types(lake, name):
    text, number = {"type": "string", "optional": True}, {"type": "int64", "optional": True}
    point = [field("x", "int32"), field("tags", "array", items=text)]
    columns = [struct(point, field="home"), field("path", "array", items=struct(point))]
    source = Topic(name, [ID, *columns, field("counts", "map", keys=text | {"optional": False}, values=number)])
    rows = [
        {"home": {"x": 1, "tags": ["a", None]}, "path": [{"x": 2, "tags": []}, None], "counts": {"a": 1, "b": None}},
        {"home": {"x": None, "tags": None}, "path": [], "counts": {}},
        {"home": None, "path": None, "counts": None},
    ]
    feed(lake, source.upsert(*numbered(rows)), source.upsert(*numbered(rows, 10)))
    return numbered(rows) + numbered(rows, 10)


def partitioned_by(lake, name, values):
    """Each row starts in one partition and moves to the next."""
    source = Topic(name, [ID, field("place", "string")])
    first, moved = (numbered([{"place": value} for value in order]) for order in (values, values[1:] + values[:1]))
    feed(lake, source.upsert(*first), source.upsert(*moved), partition_by=["place"])
    return moved


def null_partition(lake, name):
    return partitioned_by(lake, name, [None, "plain"])


def partitions_with_slashes(lake, name):
    return partitioned_by(lake, name, ["a/b", "../up", "k=v:w"])


def partitions_with_percents(lake, name):
    return partitioned_by(lake, name, ["100%", "a%2Fb"])


def partitions_with_spaces(lake, name):
    return partitioned_by(lake, name, ["New York", "a+b"])


def partitions_with_unicode(lake, name):
    return partitioned_by(lake, name, ["Zürich", "東京"])


def composite_key(lake, name):
    """Hudi's own spelling would give the first two one key, `a:1,b:2,b:3`."""
    source = Topic(name, [field("a", "string"), field("b", "string"), NOTE], key=("a", "b"))
    keys = [("1,b:2", "3"), ("1", "2,b:3"), ("x:y", "p,q"), ("", "__empty__"), ("__empty__", ""), (",", ":")]
    rows = [{"a": a, "b": b, "note": "first"} for a, b in keys]
    updated = [row | {"note": "second"} for row in (rows[0], rows[3])]
    feed(lake, source.upsert(*rows), source.upsert(*updated) + source.delete(rows[5]))
    return [*updated, rows[1], rows[2], rows[4]]


def staging_files(lake, name):
    """A put on a local disk writes `<name>#<number>` first, and a crash can leave that behind."""
    source = Accounts(name)
    feed(lake, source.changes(50), source.changes(50))
    for file in [path for path in Path(lake.table(name).location).rglob("*") if path.is_file()]:
        file.with_name(f"{file.name}#1").write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    feed(lake, source.changes(50))
    return source.rows


CASES = [
    truncate,
    truncate_to_nothing,
    decimal_scale_change,
    decimal_scale_cut,
    default_and_rename,
    key_becomes_text,
    deepest_nesting,
    ordering_field,
    infinities,
    nested_types,
    null_partition,
    partitions_with_slashes,
    partitions_with_percents,
    partitions_with_spaces,
    partitions_with_unicode,
    composite_key,
    staging_files,
]
STATES = ["logs", "compacted"]


def numbered(rows, first=1):
    return [{"id": key} | row for key, row in enumerate(rows, first)]


def assert_equal(expected, table):
    """Dates and timestamps are compared as their numbers, since Python has no infinite ones."""
    assert table.num_rows == len(expected)
    if not expected:
        return
    table = table.select(list(expected[0]))
    numbers = [
        (column.name, f"int{column.type.bit_width}") if pa.types.is_temporal(column.type) else column
        for column in table.schema
    ]
    rows = table.cast(pa.schema(numbers)).to_pylist(maps_as_pydicts="strict")
    assert sorted(rows, key=repr) == sorted(expected, key=repr)


@pytest.fixture(scope="module")
def edges(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edges")
    lakes, judge = {state: Lake(folder / state) for state in STATES}, Judge(folder)
    expected = {case.__name__: case(lakes["logs"], case.__name__) for case in CASES}
    shutil.copytree(lakes["logs"].warehouse, lakes["compacted"].warehouse)
    for name in expected:
        lakes["compacted"].table(name).do("compact")
        for state, lake in lakes.items():
            judge.ask((name, state), lake.table(name).location)
    return lakes, judge, expected


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("name", [case.__name__ for case in CASES])
class TestEdge:
    def test_varved(self, edges, name, state):
        lakes, _, expected = edges
        table = lakes[state].table(name)
        assert_equal(expected[name], table.read())
        assert table.listing("dead-letters list") == []
        table.do("verify")

    @pytest.mark.parametrize("reader", STOCK_READERS)
    def test_stock(self, edges, name, state, reader):
        _, judge, expected = edges
        assert_equal(expected[name], judge.result(reader, (name, state)))
