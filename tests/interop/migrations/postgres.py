"""PostgreSQL: its types, its SQL, and a database of the rig's server."""

import json
import struct
from decimal import Decimal
from urllib.parse import urlsplit

import psycopg

from debezium import postgres_connector
from harness import rig, wait_for

from . import values as v
from .values import Date, Timestamp, Type, by_name

EPOCH = "extract(epoch FROM {})"
TO_TEXT = ("text", "{}::text")
ZONES = ("+00", "+05:30", "-08")
INFINITIES = ("infinity", "-infinity")
SPECIAL_FLOATS = ("NaN", "Infinity", "-Infinity", "-0")
ODD_SCHEMA = "Odd Schema"
SETUP = f"""
CREATE EXTENSION citext; CREATE EXTENSION hstore; CREATE EXTENSION ltree;
CREATE COLLATION any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
CREATE DOMAIN quantity AS int;
CREATE SCHEMA "{ODD_SCHEMA}";
CREATE SCHEMA partitions;
CREATE TABLE pulse (id int PRIMARY KEY);
CREATE PUBLICATION everything FOR ALL TABLES WITH (publish_via_partition_root = true);
DO $$ BEGIN CREATE ROLE reader LOGIN; EXCEPTION WHEN duplicate_object THEN END $$;
GRANT USAGE ON SCHEMA "{ODD_SCHEMA}" TO reader;
ALTER DEFAULT PRIVILEGES IN SCHEMA public, "{ODD_SCHEMA}" GRANT SELECT ON TABLES TO reader;
"""


def micros(seconds):
    return int(seconds * 10**6)


def to_date(seconds):
    return Date(int(seconds) // 86400 if seconds.is_finite() else int(Decimal(2**31 - 1).copy_sign(seconds)))


def to_timestamp(seconds):
    return Timestamp(micros(seconds) if seconds.is_finite() else int(Decimal(2**63 - 1).copy_sign(seconds)))


def to_real(number):
    return struct.unpack("f", struct.pack("f", number))[0]


def to_bytes(digits):
    """Debezium sends bits with the lowest byte first, and no zeros after the highest."""
    return int(digits, 2).to_bytes((len(digits) + 7) // 8, "little").rstrip(b"\0")


def noise(rng):
    """Text that does not compress, so that it is stored apart from its row."""
    return f"(SELECT string_agg(md5(n || '-{rng.randrange(999)}'), '') FROM generate_series(1, 300) n)"


def series(expression):
    return lambda rng: f"ARRAY(SELECT {expression} FROM generate_series({rng.randrange(999)}, 3000) n)"


def plain_numerics(rng):
    return v.decimals(*rng.choice([(3, 0), (6, 2), (6, 2), (12, 6), (20, 10)]))(rng)


def as_text(sql, value, **more):
    """A type that Debezium sends as PostgreSQL prints it."""
    printed = "CASE WHEN {0} IS NOT NULL THEN format('%s', {0}) END"
    return Type(sql, value, printed, **more)


def numeric(precision, scale, **more):
    return Type(f"numeric({precision},{scale})", v.decimals(precision, scale), from_table=v.exact_number, **more)


def array(element, **more):
    """Debezium sends only arrays of one dimension."""

    def value(rng):
        items = [element.value(rng) if rng.random() < 0.85 else "NULL" for _ in range(rng.choice([0, 1, 3]))]
        return f"ARRAY[{', '.join(items)}]::{element.sql}[]"

    def each(convert):
        return lambda items: [None if item is None else convert(item) for item in items]

    items = f"ARRAY(SELECT {element.select.format('item')} FROM unnest({{0}}) item)"
    select = f"CASE WHEN {{0}} IS NOT NULL THEN {items} END"
    return Type(f"{element.sql}[]", value, select, each(element.from_source), each(element.from_table), **more)


# Left out, since Debezium does not deliver them:
# - NaN and infinity in a numeric, which it sends as null.
SCALARS = by_name(
    Type("boolean", v.one_of("true", "false"), converts_to=(TO_TEXT, ("int", "{}::int")), volatile="random() < 0.5"),
    Type("smallint", v.signed(16), widens_to=("int", "bigint"), converts_to=(("boolean", "{} > 0"),)),
    Type(
        "int",
        v.signed(32),
        key=v.integer_keys(32),
        widens_to=("bigint", "numeric(20,4)", "text"),
        converts_to=(("int", "{} / 2"), ("smallint", "{} % 1000"), ("double precision", "{} / 4.0")),
        volatile="(random() * 1000)::int",
    ),
    Type(
        "bigint",
        v.signed(64),
        key=v.integer_keys(64),
        widens_to=("numeric(38,10)", "numeric", "text"),
        converts_to=(("int", "{} % 1000"), ("bigint", "{} / 10")),
        volatile="txid_current()",
    ),
    Type("oid", v.unsigned(32)),
    Type("quantity", v.signed(32)),
    Type(
        "real",
        v.floats(8, "3.4028235e38", "1e-45", *SPECIAL_FLOATS),
        from_source=to_real,
        widens_to=("double precision",),
    ),
    Type(
        "double precision",
        v.floats(17, "1.7976931348623157e308", "5e-324", *SPECIAL_FLOATS),
        converts_to=(TO_TEXT, ("double precision", "-{}")),
        volatile="random()",
    ),
    numeric(
        10,
        2,
        key=v.decimal_keys,
        widens_to=("numeric(12,2)", "numeric(20,4)", "numeric"),
        converts_to=(("bigint", "{} * 100"), ("double precision", "{}"), TO_TEXT),
    ),
    numeric(12, 2, key=v.decimal_keys, widens_to=("numeric(20,4)",)),
    numeric(20, 4, widens_to=("numeric(38,10)",), converts_to=(("numeric(10,2)", "{} % 1000"),)),
    numeric(38, 10, widens_to=("numeric(50,15)",)),
    numeric(50, 15),
    Type(
        "numeric",
        v.with_edges(plain_numerics, "0", "1.500", "-0.000001", "100", "1e20", "1e-20"),
        from_table=v.exact_number,
        converts_to=(("numeric(10,2)", "{} % 1000"),),
        volatile="round(random()::numeric, 3)",
    ),
    Type("money", v.decimals(12, 2), "{}::numeric"),
    Type(
        "text",
        v.texts(),
        large=noise,
        key=v.text_keys,
        converts_to=(("text", "upper({})"), ("int", "length({})"), ("varchar(20)", "left({}, 5)")),
        volatile="md5(random()::text)",
    ),
    Type('text COLLATE "en-x-icu"', v.texts(), key=v.text_keys),
    Type("text COLLATE any_case", v.texts(), key=v.text_keys),
    as_text("citext", v.texts(), key=v.text_keys),
    Type("varchar(20)", v.texts(20), key=v.text_keys, widens_to=("text",), converts_to=(("jsonb", "to_jsonb({})"),)),
    Type("char(8)", v.texts(8), converts_to=(TO_TEXT,)),
    Type(
        "bytea",
        lambda rng: f"'\\x{v.hex_bytes(rng)}'",
        large=lambda rng: f"decode({noise(rng)}, 'hex')",
        converts_to=(("text", "encode({}, 'hex')"),),
    ),
    as_text("uuid", v.uuids, key=v.uuid_keys, widens_to=("text",), volatile="gen_random_uuid()"),
    as_text("json", v.documents, large=lambda rng: f"to_json({noise(rng)})", converts_to=(("jsonb", "{}::jsonb"),)),
    as_text("jsonb", v.documents, large=lambda rng: f"to_jsonb({noise(rng)})", converts_to=(TO_TEXT,)),
    as_text("xml", v.one_of("<a/>", '<a b="1">größe &amp; 😀</a>', "plain", "")),
    Type("hstore", v.one_of("", "a=>1", 'b=>NULL, "a b"=>"😀"'), "hstore_to_json({})", from_table=json.loads),
    as_text("ltree", v.one_of("", "a", "Top.Science.Stars")),
    as_text("tsvector", v.one_of("", "a fat cat", "cat:3A fat:2,4")),
    as_text("inet", v.one_of("192.0.2.1", "192.0.2.1/24", "2001:db8::1")),
    as_text("cidr", v.one_of("192.0.2.0/24", "2001:db8::/32")),
    as_text("macaddr", v.one_of("08:00:2b:01:02:03", "FF-FF-FF-FF-FF-FF")),
    as_text("macaddr8", v.one_of("08:00:2b:01:02:03:04:05")),
    as_text("int4range", v.one_of("empty", "[1,5]", "(,0)")),
    as_text("int8range", v.one_of("empty", "[1,9223372036854775807)")),
    as_text("numrange", v.one_of("[1.50,2.5]", "(,)")),
    as_text("daterange", v.one_of("[2024-01-01,2024-02-29]", "[2024-01-01,infinity)")),
    as_text("tsrange", v.one_of("[2024-01-01 10:00,2024-01-01 11:00:00.5)", "empty")),
    as_text("tstzrange", v.one_of("[2024-01-01 10:00+02,)", "empty")),
    Type(
        "point",
        v.one_of("(0,0)", "(1.5,-2.25)", "(1e100,0.1)"),
        "CASE WHEN {0} IS NOT NULL THEN ARRAY[{0}[0], {0}[1]] END",
        from_table=lambda point: [point["x"], point["y"]],
    ),
    Type("bit(1)", v.bits(1), "{} = b'1'"),
    Type("bit(12)", v.bits(12), "{}::text", lambda digits: int(digits, 2)),
    Type("bit(64)", v.bits(64), "{}::text", lambda digits: int(digits, 2)),
    Type("bit(70)", v.bits(70), "{}::text", to_bytes),
    Type("varbit(20)", lambda rng: v.bits(rng.randint(1, 20))(rng), "{}::text", lambda digits: int(digits, 2)),
    Type(
        "date",
        v.dates("0001-01-01", "1582-10-10", "9999-12-31", "12345-01-01", "0044-03-15 BC", *INFINITIES),
        EPOCH,
        to_date,
        key=v.date_keys,
        widens_to=("timestamp",),
        converts_to=(TO_TEXT, ("date", "{} + 1")),
        volatile="current_date",
    ),
    Type(
        "timestamp",
        v.timestamps(
            "1970-01-01", "1969-12-31 23:59:59.999999", "0001-01-01", "9999-12-31 23:59:59.999999", *INFINITIES
        ),
        EPOCH,
        to_timestamp,
        key=v.timestamp_keys,
        converts_to=(("date", "{}::date"), ("timestamptz", "{} AT TIME ZONE 'Etc/GMT+5'")),
        volatile="clock_timestamp()",
    ),
    Type(
        "timestamp(3)",
        v.timestamps("1969-12-31 23:59:59.999", *INFINITIES),
        EPOCH,
        to_timestamp,
        widens_to=("timestamp",),
    ),
    Type(
        "timestamptz",
        v.timestamps("1970-01-01+00", "0001-01-01+00", "9999-12-31 23:59:59.999999+00", *INFINITIES, zones=ZONES),
        EPOCH,
        to_timestamp,
        key=v.timestamp_keys,
        converts_to=(("timestamp", "{} AT TIME ZONE 'Etc/GMT-2'"),),
        volatile="now()",
    ),
    Type("time", v.times("00:00", "23:59:59.999999", "24:00"), EPOCH, micros, volatile="localtime"),
    Type("time(3)", v.times("00:00", "23:59:59.999"), EPOCH, micros, widens_to=("time",)),
    Type("timetz", v.times("00:00+00", "00:30+02", zones=ZONES), EPOCH.format("({} AT TIME ZONE 'UTC')::time"), micros),
    Type(
        "interval",
        v.one_of(
            "0", "1 microsecond", "-1 day 2 hours", "1 month", "2 years 3 months 4 days 05:06:07.000008", "-0.5 s"
        ),
        # Debezium gives a month a twelfth of 365.25 days, and PostgreSQL gives it 30.
        "extract(epoch FROM {0}) + extract(month FROM {0}) * 0.4375 * 86400",
        micros,
    ),
)
ARRAYS = by_name(
    array(SCALARS["int"], large=series("hashint4(n)"), widens_to=("bigint[]",)),
    array(SCALARS["text"], large=series("left(md5(n::text), 6)"), converts_to=(("text", "array_to_string({}, ',')"),)),
    # Debezium has no placeholder for it, and sends null when an update leaves a large one unchanged.
    array(SCALARS["double precision"], large=series("sqrt(n)")),
    *(array(SCALARS[name]) for name in ["boolean", "smallint", "bigint", "real", "numeric(10,2)", "numeric"]),
    *(array(SCALARS[name]) for name in ["varchar(20)", "char(8)", "bytea", "uuid", "jsonb", "inet", "int4range"]),
    *(array(SCALARS[name]) for name in ["date", "timestamp", "timestamptz", "time"]),
)


class Postgres:
    """The SQL that differs between the databases. Each method that changes a table returns a list of statements."""

    service = "postgres"
    types = SCALARS | ARRAYS
    schemas = ("public", "public", ODD_SCHEMA)

    def quote(self, name):
        return '"' + name.replace('"', '""') + '"'

    def is_delivered(self, _column_name):
        return True

    def spelled(self, statement):
        return statement

    def default(self, _type, literal):
        return literal

    def enum(self, name, labels):
        """Returns the type, and the statements that make it."""
        made = f"CREATE TYPE {name} AS ENUM ({', '.join(map(v.quoted, labels))})"
        return as_text(name, v.one_of(*labels), labels=tuple(labels), converts_to=(TO_TEXT,)), [made]

    def rename_label(self, _table, column, old, new):
        labels = [new if label == old else label for label in column.type.labels]
        column.type, _ = self.enum(column.type.sql, labels)
        return [f"ALTER TYPE {column.type.sql} RENAME VALUE {v.quoted(old)} TO {v.quoted(new)}"]

    def create(self, table, body):
        if not table.partitions:
            return [f"CREATE TABLE {table.sql} ({body})", *self.set_identity(table)]
        partitions = [
            f"CREATE TABLE {self.partition(table, number)} PARTITION OF {table.sql} FOR VALUES IN ({number})"
            for number in table.partitions
        ]
        return [f"CREATE TABLE {table.sql} ({body}) PARTITION BY LIST (part)", *partitions, *self.set_identity(table)]

    def partition(self, table, number):
        return f"partitions.{table.lake_name}_{number}"

    def drop_partition(self, table, number):
        return [f"DROP TABLE {self.partition(table, number)}"]

    def set_identity(self, table):
        if table.key and not table.logs_old_rows:
            return []
        names = [table.sql, *(self.partition(table, number) for number in table.partitions)]
        return [f"ALTER TABLE {name} REPLICA IDENTITY FULL" for name in names]

    def primary_key(self, table):
        return f"CONSTRAINT {table.lake_name}_key PRIMARY KEY ({table.names(table.key)})"

    def drop_primary_key(self, table):
        return f"DROP CONSTRAINT {table.lake_name}_key"

    def place(self, _table, _rng):
        """The words that say where a new column goes."""
        return ""

    def change_type(self, table, column, using):
        name = self.quote(column.name)
        change = f"ALTER {name} TYPE {column.type.sql}" + (f" USING {using.format(name)}" if using else "")
        return [f"ALTER TABLE {table.sql} ALTER {name} DROP DEFAULT, {change}"]

    def only_one(self, table, condition):
        """What follows `WHERE` to pick one of several equal rows."""
        return f"{condition} AND ctid = (SELECT min(ctid) FROM {table.sql} WHERE {condition})"


class PostgresDatabase:
    """A new database in the rig's server."""

    def __init__(self, name):
        self.name, address = name, rig("address", "postgres")
        with psycopg.connect(address, autocommit=True) as admin:
            admin.execute(f"CREATE DATABASE {name}")
        self.session = psycopg.connect(address, dbname=name, autocommit=True)
        self.session.execute(SETUP)
        self.reader_url = f"postgresql://reader@127.0.0.1:{urlsplit(address).port}/{name}"
        self.pulse_topic = f"{name}.public.pulse"

    def execute(self, statement):
        cursor = self.session.execute(statement)
        return cursor.fetchall() if cursor.description else []

    def connector_settings(self):
        return postgres_connector(self.name) | {
            "database.dbname": self.name,
            "publication.name": "everything",
            "publication.autocreate.mode": "disabled",
            "schema.exclude.list": "partitions",
        }

    def forget_connector(self):
        slot = f"FROM pg_replication_slots WHERE slot_name = '{self.name}'"
        wait_for("the slot to be released", lambda: not self.execute(f"SELECT 1 {slot} AND active"))
        self.execute(f"SELECT pg_drop_replication_slot(slot_name) {slot}")
