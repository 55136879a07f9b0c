"""A stand-in for Hudi Streamer's Debezium sources, and events with all the fields that they read.

It flattens envelopes as Streamer does. Hudi's own payload classes merge the rows, in Spark's writer.
"""

import base64
import json
from decimal import Decimal

from events import Topic, field, struct
from writer import as_json, select_json

PAYLOADS = "org.apache.hudi.common.model.debezium"
PLACEHOLDER = "__debezium_unavailable_value"
# Streamer reads Avro, which has no integer narrower than 32 bits.
SPARK_TYPES = {"int8": "int", "int16": "int", "int32": "int", "int64": "bigint", "bytes": "binary"}
DECIMAL = "org.apache.kafka.connect.data.Decimal"


class Postgres:
    """`columns` has each meta column's type and its field in an event's `source`. `source` makes those fields."""

    payload, ordering = f"{PAYLOADS}.PostgresDebeziumAvroPayload", "_event_lsn"
    columns = {
        "db_shard_source_partition": ("string", "name"),
        "db_schema_source_partition": ("string", "schema"),
        "_event_origin_ts_ms": ("int64", "ts_ms"),
        "_event_tx_id": ("int64", "txId"),
        "_event_lsn": ("int64", "lsn"),
        "_event_xmin": ("int64", "xmin"),
    }

    @staticmethod
    def source(position):
        return {"connector": "postgresql", "schema": "public", "txId": position // 2, "lsn": position, "xmin": None}


class Mysql:
    """Its last meta column, `_event_seq`, comes after the row's own: see `flatten`."""

    payload, ordering = f"{PAYLOADS}.MySqlDebeziumAvroPayload", "_event_seq"
    columns = {
        "db_shard_source_partition": ("string", "name"),
        "_event_origin_ts_ms": ("int64", "ts_ms"),
        "_event_bin_file": ("string", "file"),
        "_event_pos": ("int64", "pos"),
        "_event_row": ("int32", "row"),
    }

    @staticmethod
    def source(position):
        """Each binlog file has 1,000 positions."""
        return {"connector": "mysql", "file": f"binlog.{1 + position // 1000:06}", "pos": position % 1000, "row": 0}


class PlacedTopic(Topic):
    """Events at chosen places in a database's log, so that some can come late."""

    def __init__(self, name, fields, database, key=("id",)):
        super().__init__(name, fields, key)
        self.database, self.partitions = database, 2

    def event(self, op, position, row):
        at_ms = 1_700_000_000_000 + position
        source = self.database.source(position) | {"name": "shop", "ts_ms": at_ms}
        source_fields = [
            field("connector", "string"),
            *(field(name, kind) for kind, name in self.database.columns.values()),
        ]
        images = [struct(self.fields, name=f"{self.name}.Value", field=image) for image in ("before", "after")]
        fields = [*images, struct(source_fields, field="source"), field("op", "string"), field("ts_ms", "int64")]
        payload = {"before": None, "after": None, "source": source, "op": op, "ts_ms": at_ms + 7}
        payload["before" if op == "d" else "after"] = row
        message = {"schema": struct(fields, name=f"{self.name}.Envelope"), "payload": payload}
        return self.keyed(row, json.dumps(message, default=as_json))


def spark_type(schema):
    """Only Connect's decimal has a logical type in Avro. Debezium's dates and times stay numbers or text."""
    if schema.get("name") == DECIMAL:
        parameters = schema["parameters"]
        return f"decimal({parameters['connect.decimal.precision']},{parameters['scale']})"
    if schema["type"] == "array":
        return f"array<{spark_type(schema['items'])}>"
    if schema["type"] == "struct":
        return "struct<" + ", ".join(f"{part['field']}: {spark_type(part)}" for part in schema["fields"]) + ">"
    return SPARK_TYPES.get(schema["type"], schema["type"])


def spark_value(schema, value):
    if value is None or schema.get("name") != DECIMAL:
        return value
    unscaled = int.from_bytes(base64.b64decode(value), "big", signed=True)
    return format(Decimal(f"{unscaled}e-{schema['parameters']['scale']}"), "f")


def messages_of(records):
    """Without the tombstones."""
    return [json.loads(record["payload"]) for record in records if record["payload"]]


def flatten(database, records):
    """A query with one row for each event: the meta columns, then the row, which a delete takes from `before`."""
    messages = messages_of(records)
    fields = messages[-1]["schema"]["fields"][0]["fields"]
    types = {"_change_operation_type": "string", "_upstream_event_processed_ts_ms": "bigint"}
    types |= {column: spark_type({"type": kind}) for column, (kind, _) in database.columns.items()}
    types |= {column["field"]: spark_type(column) for column in fields}
    rows = []
    for event in (message["payload"] for message in messages):
        image = event["before" if event["op"] == "d" else "after"]
        rows.append(
            {"_change_operation_type": event["op"], "_upstream_event_processed_ts_ms": event["ts_ms"]}
            | {column: event["source"][name] for column, (_, name) in database.columns.items()}
            | {column["field"]: spark_value(column, image[column["field"]]) for column in fields}
        )
    columns = [f"string({name}) AS {name}" if kind.startswith("array") else name for name, kind in types.items()]
    if database is Mysql:
        columns.append("concat(substring_index(_event_bin_file, '.', -1), '.', _event_pos) AS _event_seq")
    return f"SELECT {', '.join(columns)} FROM ({select_json(rows, types)})"


def merging(database, version):
    """The writer's options that a Streamer job for this database sets."""
    # In table version 9, Hudi orders MySQL's rows by these two columns and refuses any other setting.
    ordering = "_event_bin_file,_event_pos" if (database, version) == (Mysql, 9) else database.ordering
    return {"datasource.write.payload.class": database.payload, "datasource.write.precombine.field": ordering}


def checkpoint(version, topic, ends):
    """The options that leave Streamer's checkpoint in a commit. `ends` has each partition's next offset."""
    key = "deltastreamer.checkpoint.key" if version == 6 else "streamer.checkpoint.key.v2"
    text = ",".join([topic, *(f"{partition}:{end}" for partition, end in sorted(ends.items()))])
    return {"datasource.write.commitmeta.key.prefix": key.split(".")[0] + ".", key: text}


class Streamer:
    """A job that feeds one table. `options` are those of `SparkWriter.write`."""

    def __init__(self, database, table, version, options):
        self.database, self.table, self.version = database, table, version
        self.options = options | merging(database, version)
        self.ends = {}

    def sync(self, spark, records):
        """One commit."""
        for record in records:
            self.ends[record["partition"]] = max(self.ends.get(record["partition"], 0), record["offset"] + 1)
        options = self.options | checkpoint(self.version, records[0]["topic"], self.ends)
        spark.write(self.table, flatten(self.database, records), options)
