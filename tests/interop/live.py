"""What befalls a running connector, whichever database it reads."""

from contextlib import suppress

from debezium import connectors
from harness import json_lines, rig, wait_for


def stored_position(name):
    return [entry["offset"] for entry in connectors(f"{name}/offsets")["offsets"]]


def await_stored_position(name, write):
    """Returns just after Connect has stored a position from the log. A crash in the next 15 s repeats all since."""
    before = stored_position(name)

    def has_moved():
        write()
        now = stored_position(name)
        return now and now != before and not any(now[0].get(mark) for mark in ("snapshot", "initsync"))

    wait_for("Connect to store its position", has_moved, every_s=0.5)


def remove_connector(name):
    """With its position, so that the next one starts with a snapshot."""

    def has_stopped():
        status = connectors(f"{name}/status")
        return status["connector"]["state"] == "STOPPED" and not status["tasks"]

    connectors(f"{name}/stop", "PUT")
    wait_for(f"{name} to stop", has_stopped)
    connectors(f"{name}/offsets", "DELETE")
    connectors(name, "DELETE")


class Follower:
    """A daemon, and its table of one topic."""

    def __init__(self, kafka, lake, topic, **settings):
        lake.configure({"topic": topic} | settings)
        self.kafka, self.topic, self.table, self.daemon = kafka, topic, lake.table(topic), lake.start()

    def has_read_all(self):
        return self.kafka.committed(self.table.lake.group, self.topic) == self.kafka.ends(self.topic)

    def reaches(self, rows):
        with suppress(AssertionError):  # The check below says which rows differ.
            self.daemon.wait_for_rows(self.table, rows)
        self.table.assert_holds(rows)
        self.daemon.wait_for("every offset", self.has_read_all)
        self.table.assert_holds(rows)

    def survives_a_crash_of_connect(self, name, write, rows):
        """`write(count)` changes the source, and `rows()` reads it."""
        await_stored_position(name, lambda: write(1))
        write(100)
        self.reaches(rows())
        rig("kill", "connect")
        write(50)
        rig("start", "connect")
        self.reaches(rows())
        self.daemon.wait_for("commits of every offset", lambda: self.table.offsets() == self.kafka.ends(self.topic))

    def await_question(self):
        """The stop at a second snapshot that lacks stored rows."""

        def reasons():
            done = self.table.lake.varved(
                "status", "--config", self.table.lake.config, "--format", "jsonl", status=None
            )
            return [row["reason"] for row in json_lines(done.stdout.decode()) if row["state"] == "stopped"]

        [reason] = self.daemon.wait_for("the table to stop", reasons)
        assert "--snapshot whole" in reason
