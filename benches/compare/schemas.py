"""The schemas that Debezium 3's PostgreSQL connector gives the table, in Kafka Connect's form and in Avro's."""

import json
from typing import Any

Schema = dict[str, Any]
PREFIX = "bench.public.orders"


def field(name: str, kind: str, optional: bool = True, logical: str | None = None) -> Schema:
    return {"type": kind, "optional": optional, **({"name": logical, "version": 1} if logical else {}), "field": name}


def struct(name: str, fields: list[Schema], optional: bool, **more: object) -> Schema:
    return {"type": "struct", "fields": fields, "optional": optional, "name": name, **more}


ROW = [
    field("id", "string", False, "io.debezium.data.Uuid"),
    field("customer_id", "int64"),
    field("status", "string"),
    field("region", "string"),
    field("amount_cents", "int64"),
    field("quantity", "int32"),
    field("discount", "double"),
    field("gift", "boolean"),
    field("email", "string"),
    field("note", "string"),
    field("created_at", "int64", logical="io.debezium.time.MicroTimestamp"),
    field("updated_at", "int64", logical="io.debezium.time.MicroTimestamp"),
]
SNAPSHOT_KINDS = "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental"
SOURCE = [
    *(field(name, "string", False) for name in ["version", "connector", "name"]),
    field("ts_ms", "int64", False),
    field("snapshot", "string", logical="io.debezium.data.Enum")
    | {"parameters": {"allowed": SNAPSHOT_KINDS}, "default": "false"},
    field("db", "string", False),
    field("sequence", "string"),
    *(field(name, "int64") for name in ["ts_us", "ts_ns"]),
    *(field(name, "string", False) for name in ["schema", "table"]),
    *(field(name, "int64") for name in ["txId", "lsn", "xmin"]),
    field("origin", "string"),
    field("origin_lsn", "int64"),
]
TRANSACTION = [
    field("id", "string", False),
    *(field(name, "int64", False) for name in ["total_order", "data_collection_order"]),
]
KEY = struct(f"{PREFIX}.Key", ROW[:1], False)
ENVELOPE = struct(
    f"{PREFIX}.Envelope",
    [
        struct(f"{PREFIX}.Value", ROW, True, field="before"),
        struct(f"{PREFIX}.Value", ROW, True, field="after"),
        struct("io.debezium.connector.postgresql.Source", SOURCE, False, version=1, field="source"),
        struct("event.block", TRANSACTION, True, version=1, field="transaction"),
        field("op", "string", False),
        *(field(name, "int64") for name in ["ts_ms", "ts_us", "ts_ns"]),
    ],
    False,
    version=2,
)


def compact(schema: object) -> str:
    return json.dumps(schema, separators=(",", ":"))


def avro_type(schema: Schema, defined: set[str]) -> object:
    """Translates as the Avro converters do. `defined` holds the records that are by now known by name."""
    notes = {f"connect.{key}": schema[key] for key in ["version", "parameters", "default", "name"] if key in schema}
    if schema["type"] != "struct":
        kind = {"int32": "int", "int64": "long"}.get(schema["type"], schema["type"])
        return {"type": kind, **notes} if notes else kind
    if schema["name"] in defined:
        return schema["name"]
    defined.add(schema["name"])
    namespace, _, name = schema["name"].rpartition(".")
    fields = [avro_field(inner, defined) for inner in schema["fields"]]
    return {"type": "record", "name": name, "namespace": namespace, "fields": fields, **notes}


def avro_field(schema: Schema, defined: set[str]) -> Schema:
    kind = avro_type(schema, defined)
    if not schema["optional"]:
        return {"name": schema["field"], "type": kind}
    union = [kind, "null"] if "default" in schema else ["null", kind]
    return {"name": schema["field"], "type": union, "default": schema.get("default")}


KEY_ID, ENVELOPE_ID = 1, 2
AVRO = {KEY_ID: compact(avro_type(KEY, set())), ENVELOPE_ID: compact(avro_type(ENVELOPE, set()))}
