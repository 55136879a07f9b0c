"""A MongoDB collection as the rows that its table should have, spelled by pymongo and not by Debezium."""

from typing import Any

from bson import json_util
from pymongo import MongoClient
from pymongo.collection import Collection

# Debezium writes a key in relaxed Extended JSON, and a document in the older "strict" mode.
KEY_OPTIONS = json_util.RELAXED_JSON_OPTIONS
DOCUMENT_OPTIONS = json_util.LEGACY_JSON_OPTIONS.with_options(strict_number_long=True)
READERS = [{"$currentOp": {}}, {"$match": {"op": "getmore", "cursor.tailable": True}}]


def connect(address: str) -> MongoClient:
    """The option lets it read dates outside Python's years 1 to 9999."""
    return MongoClient(address, datetime_conversion="DATETIME_AUTO")


def has_change_stream(client: MongoClient) -> bool:
    return bool(client.admin.aggregate(READERS).to_list())


def spell(value: Any, options: json_util.JSONOptions) -> str:
    return json_util.dumps(value, json_options=options, ensure_ascii=False, separators=(",", ": "))


def rows_of(collection: Collection) -> list[dict[str, str]]:
    return [
        {"id": spell(document["_id"], KEY_OPTIONS), "document": spell(document, DOCUMENT_OPTIONS)}
        for document in collection.find().sort("_id")
    ]
