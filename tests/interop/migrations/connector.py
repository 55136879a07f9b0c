"""The Debezium connector of one database."""

import itertools
import json
from urllib.error import HTTPError

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from debezium import connectors
from harness import rig, wait_for


class Connector:
    """It has the settings that docs/guides/connector.md recommends."""

    def __init__(self, database, kafka):
        self.database, self.kafka, self.name = database, kafka, database.name
        self.signals, self.notifications = f"{self.name}-signal", f"{self.name}-notification"
        self.pulses, self.last_pulse = itertools.count(), None
        self.exists, self.has_sent_snapshot = False, False
        kafka.create(self.signals, self.notifications, database.pulse_topic, partitions=1)
        self.consumer = Consumer(kafka.settings | {"group.id": self.name, "enable.auto.commit": False})
        self.consumer.assign(
            [TopicPartition(topic, 0, OFFSET_BEGINNING) for topic in [self.notifications, database.pulse_topic]]
        )

    def create(self):
        settings = {
            "skipped.operations": "none",
            "heartbeat.interval.ms": "1000",
            "poll.interval.ms": "100",
            "signal.enabled.channels": "kafka",
            "signal.kafka.bootstrap.servers": self.kafka.address,
            "signal.kafka.topic": self.signals,
            "signal.kafka.groupId": self.signals,
            "signal.poll.interval.ms": "500",
            "notification.enabled.channels": "sink",
            "notification.sink.topic.name": self.notifications,
            "value.converter": "org.apache.kafka.connect.json.JsonConverter",
            "value.converter.replace.null.with.default": "false",
        }
        connectors(f"{self.name}/config", "PUT", self.database.connector_settings() | settings)
        self.exists, self.has_sent_snapshot = True, False

    def remove(self):
        """With its position, so that the next one starts with a snapshot."""
        connectors(f"{self.name}/stop", "PUT")
        wait_for(
            f"{self.name} to stop",
            lambda: self.status()["connector"]["state"] == "STOPPED" and not self.status()["tasks"],
        )
        self.database.forget_connector()
        connectors(f"{self.name}/offsets", "DELETE")
        connectors(self.name, "DELETE")
        self.exists = False

    def ask_for_snapshot(self):
        signal = {"type": "execute-snapshot", "data": {"type": "blocking", "data-collections": [r".*\.s\d+_.*"]}}
        self.kafka.send([{"topic": self.signals, "partition": 0, "key": self.name, "payload": json.dumps(signal)}])
        self.has_sent_snapshot = False

    def wait_for_snapshot(self):
        self.wait_for("its snapshot", lambda: self.has_sent_snapshot)
        # After a restart, Debezium would obey the signal again, in the middle of migrations.
        if signals := self.kafka.ends(self.signals):
            self.kafka.expire(self.signals, 0, signals[0])

    def stored_position(self):
        """None until Connect has stored one from after the snapshot."""
        stored = connectors(f"{self.name}/offsets")["offsets"]
        return stored[0]["offset"] if stored and not stored[0]["offset"].get("snapshot") else None

    def wait_for_position_after(self, earlier):
        self.catch_up()
        self.wait_for("its position", lambda: self.stored_position() not in (None, earlier))

    def catch_up(self):
        """Returns once a new row of the table `pulse` has reached Kafka, and so all that was written before it."""
        pulse = next(self.pulses)
        self.database.execute(f"INSERT INTO pulse VALUES ({pulse})")
        self.wait_for("the end of the log", lambda: self.last_pulse == pulse)

    def status(self):
        return connectors(f"{self.name}/status")

    def wait_for(self, what, look):
        def look_while_alive():
            self.read_topics()
            return look() or self.assert_alive()

        wait_for(f"{self.name} to send {what}", look_while_alive)

    def assert_alive(self):
        try:
            traces = [task["trace"] for task in self.status()["tasks"] if task["state"] == "FAILED"]
        except HTTPError:
            # Connect has no status for a connector that it is only now starting.
            return
        causes = [line for trace in traces for line in trace.splitlines() if not line.startswith("\t")]
        assert not traces, "\n".join([f"Debezium itself failed, in {self.name}:", *causes])

    def read_topics(self):
        while (message := self.consumer.poll(0)) is not None:
            payload = json.loads(message.value())["payload"]
            if message.topic() == self.notifications:
                self.has_sent_snapshot |= payload["type"] == "COMPLETED"
            else:
                self.last_pulse = payload["after"]["id"]

    def close(self):
        """Connect keeps its connectors in Kafka, and would start this one again."""
        self.consumer.close()
        rig("start", "connect")
        if self.name in connectors(""):
            connectors(self.name, "DELETE")
        self.database.forget_connector()
