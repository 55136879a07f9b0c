"""A real MongoDB collection under random writes, and the Debezium connector that reads it."""

import random
from datetime import datetime, timedelta

from bson import Decimal128, Int64, ObjectId

import documents
from debezium import connectors
from harness import rig, wait_for

FIELDS = {
    "name": lambda chance: chance.choice(["Ada", "Björn", "🦀", "大輔", 'O\'Neil "Jr"\n', ""]),
    "age": lambda chance: chance.randrange(100),
    "visits": lambda chance: Int64(chance.randrange(2**63)),
    "price": lambda chance: Decimal128(f"{chance.randrange(-999, 999)}.{chance.randrange(1, 100):02}"),
    "at": lambda chance: datetime(1950, 1, 1) + timedelta(milliseconds=chance.randrange(3 * 10**12)),
    "tags": lambda chance: chance.sample(["new", "é", "bulk"], chance.randint(1, 3)),
    "address": lambda chance: {"city": chance.choice(["Oslo", "東京"]), "zip": f"{chance.randrange(10**5):05}"},
}


class People:
    """The collection `people` in the database `name`. A field keeps to one type, but may be missing."""

    def __init__(self, client, kafka, name):
        self.client, self.kafka, self.name, self.topic = client, kafka, name, f"{name}.{name}.people"
        # Pre-images change nothing for a connector that does not ask for them.
        self.collection = client[name].create_collection("people", changeStreamPreAndPostImages={"enabled": True})
        self.chance = random.Random(name)

    def rows(self):
        return documents.rows_of(self.collection)

    def some_fields(self):
        names = self.chance.sample(list(FIELDS), self.chance.randint(1, len(FIELDS)))
        return {name: make(self.chance) for name, make in FIELDS.items() if name in names}

    def write(self, count):
        for _ in range(count):
            if self.chance.random() < 0.1:
                with self.client.start_session() as session, session.start_transaction():
                    for _ in range(3):
                        self.write_one(session)
            else:
                self.write_one(None)

    def write_one(self, session):
        """There are few ids, so that each is deleted and made again."""
        people, key = self.collection, {"_id": ObjectId(f"{self.chance.randrange(80):024x}")}
        kind = self.chance.choice(["set", "set", "unset", "replace", "delete", "set and delete"])
        if not people.find_one(key, session=session):
            people.insert_one(key | self.some_fields(), session=session)
        elif kind == "unset":
            people.update_one(key, {"$unset": {self.chance.choice(list(FIELDS)): ""}}, session=session)
        elif kind == "replace":
            people.replace_one(key, self.some_fields(), session=session)
        else:
            if kind != "delete":
                people.update_one(key, {"$set": self.some_fields()}, session=session)
            if kind != "set":
                people.delete_one(key, session=session)

    def records(self):
        return sum(self.kafka.ends(self.topic).values())

    def start_connector(self, settings=None):
        """Returns once its snapshot is in Kafka. The collection must not be empty."""
        least = {
            "connector.class": "io.debezium.connector.mongodb.MongoDbConnector",
            "topic.prefix": self.name,
            "mongodb.connection.string": rig("address", "mongodb"),
            "database.include.list": self.name,
        }
        if not self.kafka.partitions(self.topic):
            self.kafka.create(self.topic)
        end = self.records() + self.collection.count_documents({})
        connectors(f"{self.name}/config", "PUT", least | (settings or {}))
        wait_for("Debezium's snapshot", lambda: self.records() >= end)
