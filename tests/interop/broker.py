"""The rig's Kafka, as its producers and its administrator see it."""

import base64

from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
)

from harness import DEADLINE_S, wait_for


def results(futures):
    return {key: future.result(DEADLINE_S) for key, future in futures.items()}


def part(record, name):
    encoded = record.get(f"{name}_base64")
    return record.get(name) if encoded is None else base64.b64decode(encoded)


class Broker:
    def __init__(self, address):
        self.address = address
        self.settings = {"bootstrap.servers": address, "log_level": 0, "reconnect.backoff.max.ms": 500}
        self.admin = AdminClient(self.settings)

    def topics(self):
        return self.admin.list_topics(timeout=DEADLINE_S).topics

    def partitions(self, topic):
        found = self.topics().get(topic)
        return list(found.partitions) if found else []

    def create(self, *topics, partitions=3, config=None):
        results(self.admin.create_topics([NewTopic(topic, partitions, config=config or {}) for topic in topics]))
        self.await_leaders(topics[-1], partitions)

    def grow(self, topic, partitions):
        results(self.admin.create_partitions([NewPartitions(topic, partitions)]))
        self.await_leaders(topic, partitions)

    def set_config(self, topic, name, value):
        entry = ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
        results(self.admin.incremental_alter_configs([ConfigResource("topic", topic, incremental_configs=[entry])]))

        def has_it():
            [settings] = results(self.admin.describe_configs([ConfigResource("topic", topic)])).values()
            return settings[name].value == value

        wait_for(f"the {name} of {topic}", has_it, every_s=0.05)

    def await_leaders(self, topic, partitions):
        def has_them():
            try:
                return len(self.partitions(topic)) == partitions and self.ends(topic) is not None
            except KafkaException:
                return False

        wait_for(f"the partitions of {topic}", has_them, every_s=0.05)

    def delete(self, topic):
        results(self.admin.delete_topics([topic]))
        wait_for(f"{topic} to go", lambda: not self.partitions(topic))

    def expire(self, topic, partition, before):
        results(self.admin.delete_records([TopicPartition(topic, partition, before)]))

    def ends(self, topic):
        """The end offsets of the partitions that have records."""
        asked = {TopicPartition(topic, number): OffsetSpec.latest() for number in self.partitions(topic)}
        found = results(self.admin.list_offsets(asked))
        return {place.partition: end.offset for place, end in found.items() if end.offset}

    def committed(self, group, topic):
        """The group's offsets, which lag dashboards show."""
        asked = ConsumerGroupTopicPartitions(group, [TopicPartition(topic, n) for n in self.partitions(topic)])
        found = results(self.admin.list_consumer_group_offsets([asked]))[group].topic_partitions
        return {place.partition: place.offset for place in found if place.offset > 0}

    def first_offset(self, topic, partition, start):
        """The offset of the first record at or after `start`."""
        with Consumer(self.settings | {"group.id": "probe", "enable.auto.commit": False}) as consumer:
            consumer.assign([TopicPartition(topic, partition, start)])
            return consumer.poll(DEADLINE_S).offset()

    def producer(self, **settings):
        """One that keeps each partition's order and sends nothing twice."""
        return Producer(self.settings | {"enable.idempotence": True, "retry.backoff.max.ms": 100} | settings)

    def send(self, records, producer=None):
        producer, outcomes = self.producer() if producer is None else producer, []
        # Without this, a producer looks up a new topic only at its next tick, up to a second later.
        producer.list_topics(records[0]["topic"], timeout=DEADLINE_S)
        for record in records:
            headers = record.get("headers", [])
            producer.produce(
                record["topic"],
                partition=record["partition"],
                key=part(record, "key"),
                value=part(record, "payload"),
                headers=list(zip(headers[::2], headers[1::2], strict=True)),
                on_delivery=lambda error, _: outcomes.append(error),
            )
        producer.flush(DEADLINE_S)
        assert outcomes == [None] * len(records), set(outcomes)
