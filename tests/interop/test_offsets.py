"""Offsets that hold no record, and records that are gone."""

import os
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from events import Accounts
from harness import DEADLINE_S, rig, wait_for


def transact(kafka, producer, records, commit):
    producer.begin_transaction()
    kafka.send(records, producer)
    (producer.commit_transaction if commit else producer.abort_transaction)(DEADLINE_S)


@pytest.mark.parametrize("mode", ["until_caught_up", "daemon"])
def test_transactions(kafka, lake, accounts, mode):
    """Each partition ends in aborted records and their marker."""
    lake.configure({"topic": accounts.name})
    table, daemon = lake.table(accounts.name), lake.start() if mode == "daemon" else None
    producer, sent = kafka.producer(**{"transactional.id": accounts.name}), Counter()
    producer.init_transactions(DEADLINE_S)
    aborted = accounts.upsert(*({"id": key, "region": "aborted", "version": 0} for key in range(80, 120)))
    for _ in range(3):
        committed = accounts.changes(50)
        transact(kafka, producer, committed, commit=True)
        transact(kafka, producer, aborted, commit=False)
        sent.update(record["partition"] for record in committed + aborted)
    with_markers = {partition: count + 6 for partition, count in sent.items()}
    wait_for("the last markers", lambda: kafka.ends(accounts.name) == with_markers)

    if daemon:
        daemon.wait_for("lag 0", lambda: kafka.committed(lake.group, accounts.name) == with_markers)
    else:
        lake.catch_up()
    assert table.offsets() == kafka.committed(lake.group, accounts.name) == with_markers
    table.assert_holds(accounts.rows)


def test_compacted_topic(kafka, lake):
    accounts = Accounts("compacted", keys=20)
    eager = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}
    kafka.create(accounts.name, config=eager)
    lake.configure({"topic": accounts.name})
    kafka.send(accounts.changes(50))
    lake.catch_up()
    table = lake.table(accounts.name)
    stored = table.offsets()
    kafka.send(accounts.changes(300))

    def stored_offsets_lie_in_gaps():
        kafka.send(accounts.changes(20))  # only a new record closes a segment for the cleaner
        return all(kafka.first_offset(accounts.name, partition, at) > at for partition, at in stored.items())

    wait_for("Kafka's log cleaner", stored_offsets_lie_in_gaps)
    lake.catch_up()
    assert table.offsets() == kafka.ends(accounts.name)
    table.assert_holds(accounts.rows)


@pytest.mark.parametrize("policy", ["delete", "compact"])
def test_new_table_on_a_topic_that_starts_late(kafka, lake, policy):
    accounts = Accounts(f"starts_late_{policy}")
    kafka.create(accounts.name, partitions=3)
    rows = [{"id": key, "region": "old", "version": 0} for key in range(30)]
    old = accounts.upsert(*rows)
    kafka.send(old)
    kafka.expire(accounts.name, 0, kafka.ends(accounts.name)[0])
    kafka.send(old)
    kafka.set_config(accounts.name, "cleanup.policy", policy)
    lake.configure({"topic": accounts.name})
    table = lake.table(accounts.name)
    if policy == "delete":
        error = lake.catch_up(status=1).splitlines()[-1]
        assert "have expired:" in error and f"varved seek {table.location} --earliest" in error
        table.do("seek", "--earliest")
    lake.catch_up()
    table.assert_holds(rows)


def test_a_broker_that_loses_records(kafka, lake, tmp_path):
    """One restart serves three tables, each with one partition.

    `plain` loses records, and new ones take their offsets. `aborted` does too, but an aborted transaction hides the
    offset of its last record, so that the broker must be asked. `compacted` loses nothing, though its last record goes.
    """
    plain, aborted, compacted = sources = [Accounts(f"crash_{name}") for name in ("plain", "aborted", "compacted")]

    def records(source, keys, region="eu"):
        rows = [{"id": key, "region": region, "version": 0} for key in keys]
        source.by_key |= {row["id"]: row for row in rows}
        return [record | {"partition": 0} for record in source.upsert(*rows)]

    kafka.create(plain.name, aborted.name, partitions=1)
    eager = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}
    kafka.create(compacted.name, partitions=1, config=eager)
    kafka.send([record for source in sources for record in records(source, [0, 1])])
    data = Path(os.environ["VARVED_RIG_STATE"]) / "kafka/data"
    for source in plain, aborted:
        shutil.copytree(data / f"{source.name}-0", tmp_path / source.name)
    kafka.send([record for source in sources for record in records(source, [2, 3])])
    lake.configure(*({"topic": source.name} for source in sources))
    lake.catch_up()

    rig("kill", "kafka")
    for source in plain, aborted:
        shutil.rmtree(data / f"{source.name}-0")
        shutil.copytree(tmp_path / source.name, data / f"{source.name}-0")
    rig("start", "kafka")
    for source in sources:
        kafka.await_leaders(source.name, 1)
    kafka.send(records(plain, [12, 13, 14]) + records(aborted, [12]))
    producer = kafka.producer(**{"transactional.id": aborted.name})
    producer.init_transactions(DEADLINE_S)
    transact(kafka, producer, records(Accounts(aborted.name), [99]), commit=False)
    kafka.send(records(aborted, [14]))

    def its_last_record_is_compacted():
        kafka.send(records(compacted, [3], "us"))  # only a new record closes a segment for the cleaner
        return kafka.first_offset(compacted.name, 0, 3) > 3

    wait_for("Kafka's log cleaner", its_last_record_is_compacted)
    error = lake.catch_up(status=1).splitlines()[-1]
    assert compacted.name not in error
    for source in plain, aborted:
        table = lake.table(source.name)
        assert f"Kafka has lost records of {source.name} partition 0" in error
        assert f"varved seek {table.location} --to 0:0" in error
        table.do("seek", "--to", "0:0")
    lake.catch_up()
    for source in sources:
        lake.table(source.name).assert_holds(source.rows)


@pytest.fixture
def bystander(kafka, lake, accounts):
    """A second table beside `accounts`. Both are caught up."""
    bystander = Accounts(f"beside_{accounts.name}")
    kafka.create(bystander.name)
    lake.configure({"topic": accounts.name}, {"topic": bystander.name})
    kafka.send(accounts.changes(50) + bystander.changes(50))
    lake.catch_up()
    return bystander


def assert_stops_alone(kafka, lake, table, bystander):
    """Returns the last line of the log."""
    kafka.send(bystander.changes(50))
    before = table.listing("timeline")
    error = lake.catch_up(status=1).splitlines()[-1]
    assert table.name in error and bystander.name not in error
    assert table.listing("timeline") == before
    lake.table(bystander.name).assert_holds(bystander.rows)
    return error


def test_expired_offsets(kafka, lake, accounts, bystander):
    table = lake.table(accounts.name)
    stored = table.offsets()[0]
    lost = accounts.upsert(*({"id": key, "region": "lost", "version": 0} for key in range(200, 230)))
    kafka.send([record for record in lost if record["partition"] == 0])
    oldest = kafka.ends(accounts.name)[0]
    kafka.send(accounts.changes(50))
    kafka.expire(accounts.name, 0, oldest)

    error = assert_stops_alone(kafka, lake, table, bystander)
    assert "gap" in error and re.search(rf"partition 0\D+{stored}\b", error)
    assert f"varved seek {table.location} --to 0:{oldest}" in error
    table.do("seek", "--to", f"0:{oldest}")
    lake.catch_up()
    table.assert_holds(accounts.rows)


def test_recreated_topic(kafka, lake, accounts, bystander):
    """The new topic is the longer one, so that the stored offsets look sound."""
    table = lake.table(accounts.name)
    kafka.delete(accounts.name)
    kafka.create(accounts.name)
    kafka.send(accounts.changes(200))

    assert f"varved seek {table.location} --earliest" in assert_stops_alone(kafka, lake, table, bystander)
    table.do("seek", "--earliest")
    lake.catch_up()
    table.assert_holds(accounts.rows)


def test_topic_recreated_under_a_daemon(kafka, lake, accounts, bystander):
    table, daemon = lake.table(accounts.name), lake.start()
    kafka.send(accounts.changes(20))
    daemon.wait_for_rows(table, stored := accounts.rows)
    kafka.delete(accounts.name)
    kafka.create(accounts.name)
    kafka.send(accounts.changes(300) + bystander.changes(50))

    daemon.wait_for_log(f"varved seek {table.location} --earliest")
    daemon.wait_for_rows(lake.table(bystander.name), bystander.rows)
    table.assert_holds(stored)
    table.do("seek", "--earliest")
    daemon.wait_for_rows(table, accounts.rows)
