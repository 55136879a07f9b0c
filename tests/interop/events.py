"""Makes Debezium's JSON messages, as records in the shape of `kcat -J`."""

import json
import random
import zlib
from collections import Counter


def field(column, kind, **more):
    return {"field": column, "type": kind, "optional": True, **more}


def struct(fields, **more):
    return {"type": "struct", "optional": True, "fields": fields, **more}


ID = field("id", "int32", optional=False)
SOURCE = struct([field("connector", "string"), field("ts_ms", "int64"), field("lsn", "int64")], field="source")


class Topic:
    """The events of one source table, each later than the one before."""

    def __init__(self, name, fields, key=("id",)):
        self.name, self.fields, self.key = name, fields, key
        self.partitions, self.lsn, self.offsets = 3, 1000, Counter()

    def record(self, partition, key, payload):
        offset = self.offsets[partition]
        self.offsets[partition] += 1
        return {"topic": self.name, "partition": partition, "offset": offset, "key": key, "payload": payload}

    def envelope(self, op, before=None, after=None):
        self.lsn += 8
        images = [struct(self.fields, name=f"{self.name}.Value", field=image) for image in ("before", "after")]
        schema = struct([*images, SOURCE, field("op", "string")], name=f"{self.name}.Envelope")
        source = {"connector": "postgresql", "ts_ms": 1_700_000_000_000 + self.lsn, "lsn": self.lsn}
        return json.dumps({"schema": schema, "payload": {"before": before, "after": after, "source": source, "op": op}})

    def keyed(self, row, payload):
        values = {name: row[name] for name in self.key}
        schema = struct([column for column in self.fields if column["field"] in self.key], name=f"{self.name}.Key")
        partition = zlib.crc32(json.dumps(values).encode()) % self.partitions
        return self.record(partition, json.dumps({"schema": schema, "payload": values}), payload)

    def upsert(self, *rows):
        return [self.keyed(row, self.envelope("u", after=row)) for row in rows]

    def delete(self, row):
        """The event and its tombstone."""
        return [self.keyed(row, self.envelope("d", before=row)), self.keyed(row, None)]

    def truncate(self):
        return [self.record(0, None, self.envelope("t"))]


class Accounts(Topic):
    """A table that changes at random, and knows what it holds."""

    def __init__(self, name, keys=100):
        super().__init__(name, [ID, field("region", "string"), field("version", "int64")])
        self.keys, self.random, self.by_key = keys, random.Random(name), {}

    @property
    def rows(self):
        return list(self.by_key.values())

    def changes(self, count):
        records = []
        for _ in range(count):
            key = self.random.randrange(self.keys)
            if key in self.by_key and self.random.random() < 0.2:
                records += self.delete({"id": self.by_key.pop(key)["id"]})
            else:
                self.by_key[key] = {"id": key, "region": self.random.choice(["eu", "us"]), "version": self.lsn}
                records += self.upsert(self.by_key[key])
        return records
