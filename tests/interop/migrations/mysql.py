"""MySQL: its types, its SQL, and a database of the rig's server."""

import datetime as dt
import json
import struct
from urllib.parse import urlsplit

from debezium import mysql_connector, mysql_session
from harness import rig

from . import values as v
from .values import Date, Timestamp, Type, by_name

EPOCH = dt.datetime(1970, 1, 1)
MICROSECOND = dt.timedelta(microseconds=1)
TO_TEXT = ("varchar(100)", None)
READER, READER_PASSWORD = "reader", "reader-secret"
# These take a default only as an expression, in brackets.
STORED_APART = ("text", "blob", "json")


def to_date(date):
    return Date((date - EPOCH.date()).days)


def to_timestamp(moment):
    return Timestamp((moment - EPOCH) // MICROSECOND)


def to_micros(span):
    return span // MICROSECOND


def to_number(bits):
    return int.from_bytes(bits, "big")


def binary(length):
    """Debezium cannot parse `x''` in a default, and stops."""
    return lambda rng: f"x'{digits}'" if (digits := v.hex_bytes(rng, length)) else "''"


def long_text(rng):
    return f"repeat('{rng.randrange(999)} größe 😀', 1500)"


def shapes(*texts):
    return lambda rng: f"ST_GeomFromText({v.one_of(*texts)(rng)})"


def vectors(rng):
    return f"STRING_TO_VECTOR('[{rng.randint(-9, 9)}, 0.1, -1e10]')"


def decimal(precision, scale, **more):
    return Type(f"decimal({precision},{scale})", v.decimals(precision, scale), from_table=v.exact_number, **more)


def shape(sql, *texts):
    limits = {"takes_default": False, "can_be_partitioned": False}
    return Type(sql, shapes(*texts), "ST_AsBinary({})", from_table=lambda stored: stored["wkb"], **limits)


# Left out, since Debezium does not deliver them:
# - The zero date, which it sends as null.
# - A float of more than 6 digits, which a snapshot rounds and the binlog does not.
TYPES = by_name(
    Type("tinyint", v.signed(8), widens_to=("smallint", "int")),
    Type("tinyint(1)", v.signed(8)),
    # Debezium sends a boolean if it has read the column's DDL in the binlog, and a number after a snapshot.
    Type("boolean", v.one_of("0", "1"), from_table=lambda stored: int(stored) if isinstance(stored, bool) else stored),
    Type("tinyint unsigned", v.unsigned(8), widens_to=("smallint", "int unsigned")),
    Type("smallint", v.signed(16), widens_to=("mediumint", "bigint")),
    Type("smallint unsigned", v.unsigned(16), widens_to=("int",)),
    Type("mediumint", v.signed(24), widens_to=("int",)),
    Type("mediumint unsigned", v.unsigned(24), widens_to=("int unsigned",)),
    Type(
        "int",
        v.signed(32),
        key=v.integer_keys(32),
        widens_to=("bigint", "decimal(20,4)", "varchar(100)"),
        converts_to=(("double", None),),
        volatile="(serial_no * 7)",
    ),
    Type("int unsigned", v.unsigned(32), widens_to=("bigint", "bigint unsigned")),
    Type("bigint", v.signed(64), key=v.integer_keys(64), widens_to=("decimal(38,10)", "varchar(100)")),
    Type("bigint unsigned", v.unsigned(64), key=lambda rng, serial: str(rng.choice([serial, 2**64 - serial]))),
    Type("float", v.floats(6, "3.4e38", "1.2e-38"), "CAST({} AS DOUBLE)", widens_to=("double",)),
    Type("double", v.floats(17, "1.7976931348623157e308", "2.2250738585072014e-308"), volatile="(serial_no / 8)"),
    decimal(
        10,
        2,
        key=v.decimal_keys,
        widens_to=("decimal(12,2)", "decimal(20,4)"),
        converts_to=(("bigint", None), ("double", None), TO_TEXT),
    ),
    decimal(12, 2, key=v.decimal_keys, widens_to=("decimal(20,4)",)),
    decimal(20, 4, widens_to=("decimal(38,10)",), converts_to=(("decimal(20,0)", None),)),
    decimal(20, 0),
    decimal(38, 10, widens_to=("decimal(65,30)",)),
    decimal(65, 30),
    Type("char(8)", v.texts(8), widens_to=("varchar(20)",)),
    Type(
        "varchar(20)",
        v.texts(20),
        key=v.text_keys,
        widens_to=("varchar(100)", "text"),
        converts_to=(("char(20)", None),),
    ),
    Type("char(20)", v.texts(20)),
    Type("varchar(100)", v.texts(), key=v.text_keys, volatile="(concat('row ', serial_no))"),
    Type("varchar(40) COLLATE utf8mb4_bin", v.texts(40), key=v.text_keys),
    Type("varchar(40) COLLATE utf8mb4_general_ci", v.texts(40), key=v.text_keys),
    Type("varchar(20) CHARACTER SET latin1", v.texts(20, ["", "a", "größe", "ÿ", "€"]), widens_to=("varchar(100)",)),
    Type("char(36)", v.uuids, key=v.uuid_keys),
    Type("tinytext", v.texts(40), widens_to=("text",)),
    Type("text", v.texts(), large=long_text, widens_to=("mediumtext",), converts_to=(("blob", None),)),
    Type("mediumtext", v.texts(), large=long_text, widens_to=("longtext",)),
    Type("longtext", v.texts(), large=long_text),
    Type("binary(4)", binary(4), widens_to=("varbinary(16)",)),
    Type("binary(16)", binary(16), key=lambda rng, _serial: f"x'{rng.randbytes(15).hex()}00'"),
    Type("varbinary(16)", binary(16), widens_to=("blob",)),
    Type("tinyblob", binary(12)),
    Type("blob", binary(12), large=long_text, widens_to=("mediumblob", "longblob")),
    Type("mediumblob", binary(12)),
    Type("longblob", binary(12), large=long_text),
    # A snapshot puts spaces into a document, and the binlog does not.
    Type(
        "json",
        v.documents,
        from_source=lambda text: [json.loads(text)],
        from_table=lambda text: [json.loads(text)],
        large=lambda rng: f"json_array({long_text(rng)})",
        converts_to=(("longtext", None),),
    ),
    Type("set('a','b c','größe')", v.one_of("", "a", "größe,a", "a,b c,größe"), converts_to=(TO_TEXT,)),
    Type("bit(1)", v.bits(1), from_source=any),
    Type("bit(12)", v.bits(12), from_source=to_number, widens_to=("bit(64)",)),
    Type("bit(64)", v.bits(64), from_source=to_number),
    Type("year", v.one_of("1901", "1970", "2024", "2155"), widens_to=("int",)),
    Type(
        "date",
        v.dates("1000-01-01", "1582-10-04", "9999-12-31"),
        from_source=to_date,
        key=v.date_keys,
        widens_to=("datetime(6)",),
        converts_to=(TO_TEXT,),
    ),
    Type(
        "datetime",
        v.timestamps("1000-01-01 00:00:00", "1970-01-01 00:00:00", "9999-12-31 23:59:59"),
        from_source=to_timestamp,
        widens_to=("datetime(3)", "datetime(6)"),
        converts_to=(("date", None), TO_TEXT),
        volatile="CURRENT_TIMESTAMP",
    ),
    Type("datetime(3)", v.timestamps("1969-12-31 23:59:59.999"), from_source=to_timestamp, widens_to=("datetime(6)",)),
    Type(
        "datetime(6)",
        v.timestamps("1000-01-01 00:00:00", "1969-12-31 23:59:59.999999", "9999-12-31 23:59:59.499999"),
        from_source=to_timestamp,
        key=v.timestamp_keys,
        converts_to=(("datetime", None),),
        volatile="CURRENT_TIMESTAMP(6)",
    ),
    Type(
        "timestamp",
        v.timestamps("1970-01-01 00:00:01", "2038-01-19 03:14:07", years=(1971, 2037)),
        from_source=to_timestamp,
        widens_to=("timestamp(6)", "datetime"),
        volatile="CURRENT_TIMESTAMP",
    ),
    Type("timestamp(6)", v.timestamps(years=(1971, 2037)), from_source=to_timestamp, key=v.timestamp_keys),
    Type("time", v.times("00:00:00", "838:59:59", "-838:59:59"), from_source=to_micros, widens_to=("time(6)",)),
    Type("time(6)", v.times("23:59:59.999999", "-00:00:00.5", "-12:34:56.000007"), from_source=to_micros),
    shape("geometry", "POINT(1 2)", "LINESTRING(0 0,1.5 -1)", "POLYGON((0 0,1 0,1 1,0 0))"),
    shape("point", "POINT(0 0)", "POINT(1.5 -2.25)"),
    Type("vector(3)", vectors, "CAST({} AS BINARY)", lambda packed: struct.unpack("<3f", packed), takes_default=False),
)


class Mysql:
    """The same methods as `Postgres`."""

    service = "mysql"
    types = TYPES
    schemas = (None,)

    def quote(self, name):
        return "`" + name.replace("`", "``") + "`"

    def is_delivered(self, column_name):
        """Debezium doubles a backtick in a name that it reads from the binlog."""
        return "`" not in column_name

    def spelled(self, statement):
        """A backslash occurs only in literals, where MySQL takes it as an escape."""
        return statement.replace("\\", "\\\\")

    def default(self, type_, literal):
        return f"({literal})" if type_.sql.endswith(STORED_APART) else literal

    def enum(self, _name, labels):
        sql = f"enum({','.join(map(v.quoted, labels))})"
        return Type(sql, v.one_of(*labels), labels=tuple(labels), converts_to=(TO_TEXT,)), []

    def rename_label(self, table, column, old, new):
        """MySQL has no statement for it. The new label goes first, which changes the numbers of all the others."""
        name, labels = self.quote(column.name), [new, *column.type.labels]
        column.type, _ = self.enum(None, labels)
        with_both = self.change_type(table, column, None)
        column.type, _ = self.enum(None, [label for label in labels if label != old])
        update = f"UPDATE {table.sql} SET {name} = {v.quoted(new)} WHERE {name} = {v.quoted(old)}"
        return [*with_both, update, *self.change_type(table, column, None)]

    def create(self, table, body):
        partitions = ", ".join(f"PARTITION p{number} VALUES IN ({number})" for number in table.partitions)
        return [f"CREATE TABLE {table.sql} ({body})" + (partitions and f" PARTITION BY LIST (part) ({partitions})")]

    def drop_partition(self, table, number):
        return [f"ALTER TABLE {table.sql} DROP PARTITION p{number}"]

    def set_identity(self, _table):
        return []

    def primary_key(self, table):
        return f"PRIMARY KEY ({table.names(table.key)})"

    def drop_primary_key(self, _table):
        return "DROP PRIMARY KEY"

    def place(self, table, rng):
        return rng.choice(["", "", " FIRST", f" AFTER {self.quote(rng.choice(table.columns).name)}"])

    def change_type(self, table, column, _using):
        return [f"ALTER TABLE {table.sql} MODIFY {table.definition(column)}"]

    def only_one(self, _table, condition):
        return f"{condition} LIMIT 1"


class MysqlDatabase:
    """A new database in the rig's server."""

    def __init__(self, name):
        self.name, self.session, self.connectors = name, mysql_session(), 0
        self.execute(f"CREATE DATABASE {name}")
        self.execute(f"USE {name}")
        self.execute("CREATE TABLE pulse (id int PRIMARY KEY)")
        self.execute(f"CREATE USER IF NOT EXISTS {READER}@'127.0.0.1' IDENTIFIED BY '{READER_PASSWORD}'")
        self.execute(f"GRANT SELECT ON {name}.* TO {READER}@'127.0.0.1'")
        port = urlsplit(rig("address", "mysql")).port
        self.reader_url = f"mysql://{READER}:{READER_PASSWORD}@127.0.0.1:{port}/{name}"
        self.pulse_topic = f"{name}.{name}.pulse"

    def execute(self, statement):
        with self.session.cursor() as cursor:
            cursor.execute(statement)
            return list(cursor.fetchall())

    def connector_settings(self):
        return mysql_connector(self.name) | {
            "schema.history.internal.kafka.topic": f"history-{self.name}-{self.connectors}",
            "schema.history.internal.store.only.captured.databases.ddl": "true",
            # By default it wraps from 2^63.
            "bigint.unsigned.handling.mode": "precise",
        }

    def forget_connector(self):
        """The next one starts a history of schemas of its own."""
        self.connectors += 1
