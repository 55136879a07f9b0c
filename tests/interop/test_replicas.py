"""Processes with one config share out its tables."""

import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from broker import results
from events import Accounts
from harness import wait_for

pytestmark = pytest.mark.heavy

PARTITIONS = [1, 1, 1, 2, 2, 3, 3, 3, 4, 5, 8, 16]
MOVE = re.compile(r"(taking over|handing over|dropping) table (\w+)")
SESSION_S = 10


def moves(daemon):
    return MOVE.findall(daemon.log)


def tables_of(daemon):
    last_moves = {table: move for move, table in moves(daemon)}
    return {table for table, move in last_moves.items() if move == "taking over"}


def written_in(log):
    return set(re.findall(r' committed table="(\w+)"', log))


def wait_for_shares(daemons, tables):
    """Waits until each table has one owner, and no replica has two more than another."""

    def even_shares():
        assert [daemon.process.poll() for daemon in daemons] == [None] * len(daemons)
        shares = [tables_of(daemon) for daemon in daemons]
        sizes = [len(share) for share in shares]
        is_whole = sorted(table for share in shares for table in share) == sorted(tables)
        return is_whole and max(sizes) - min(sizes) <= 1 and shares

    return wait_for("even shares", even_shares, every_s=0.05)


def change(daemons, tables, action):
    """Returns the seconds until every table is written by its new owner, and all that `daemons` took and gave up."""
    before, began = [len(moves(daemon)) for daemon in daemons], time.monotonic()
    action()
    before += [0] * (len(daemons) - len(before))
    for daemon, share in zip(daemons, wait_for_shares(daemons, tables), strict=True):
        for table in share:
            daemon.wait_for(f"a commit to {table}", lambda d=daemon, t=table: has_written(d, t), every_s=0.05)
    seconds = time.monotonic() - began
    since = [move for daemon, count in zip(daemons, before, strict=True) for move in moves(daemon)[count:]]
    taken = sorted(table for move, table in since if move == "taking over")
    return seconds, taken, sorted(table for move, table in since if move != "taking over")


def has_written(daemon, table):
    return table in written_in(daemon.log.rpartition(f"taking over table {table}\n")[2])


def create(kafka, name, partitions):
    source = Accounts(name)
    source.partitions = partitions
    kafka.create(name, partitions=partitions)
    return source


def seats(kafka, lake):
    return sorted(topic for topic in kafka.topics() if topic.startswith(f"__varved.{lake.group}."))


@contextmanager
def load(kafka, sources):
    is_over, producer = threading.Event(), kafka.producer()

    def send():
        while not is_over.wait(0.2):
            kafka.send([record for source in sources for record in source.changes(5)], producer)

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        try:
            yield
        finally:
            is_over.set()
        sending.result()


def wait_until_stored(kafka, lake, sources):
    """It asks the consumer group, so this also shows that lag dashboards work."""
    for source in sources:
        wait_for(source.name, lambda s=source: kafka.committed(lake.group, s.name) == dict(s.offsets))


def assert_committed_once(kafka, lake, sources):
    for source in sources:
        table = lake.table(source.name)
        assert table.offsets() == kafka.ends(source.name)
        table.assert_holds(source.rows)


def test_three_replicas_share_12_tables(kafka, lake, report):
    sources = [create(kafka, f"shared.t{number}", partitions) for number, partitions in enumerate(PARTITIONS)]
    tables = [lake.table(source.name).name for source in sources]
    lake.configure(*({"topic": source.name, "commit_interval": "1s"} for source in sources), kafka={"replicas": True})
    replicas = [lake.start(), lake.start()]
    with load(kafka, sources):
        change(replicas, tables, lambda: None)

        join_s, taken, given = change(replicas, tables, lambda: replicas.append(lake.start()))
        assert [len(tables_of(replica)) for replica in replicas] == [4, 4, 4]
        assert taken == given == sorted(tables_of(replicas[2]))

        killed, paused, survivor = replicas
        kill_s, taken, given = change([paused, survivor], tables, killed.kill)
        assert (taken, given) == (sorted(tables_of(killed)), [])

        paused.wait_for_commits(paused.commits + 1)
        pause_s, taken, given = change([survivor], tables, lambda: paused.process.send_signal(signal.SIGSTOP))
        former = sorted(tables_of(paused))
        assert (taken, given) == (former, [])

        resume_s, taken, given = change([paused, survivor], tables, lambda: paused.process.send_signal(signal.SIGCONT))
        assert sorted(table for move, table in moves(paused) if move == "dropping") == former
        assert taken == sorted(tables_of(paused))
        assert given == sorted(former + taken)

        marks = {replica: len(replica.log) for replica in (paused, survivor)}
        for replica, mark in marks.items():
            replica.wait_for("five more commits a table", lambda r=replica, m=mark: r.log[m:].count(" committed ") > 30)
        for replica, mark in marks.items():
            since = replica.log[mark:]
            assert written_in(since) == tables_of(replica)
            assert not re.search("rolled back|another writer|taking over|handing over|dropping", since), since

        stop_s, taken, given = change([paused], tables, survivor.stop)
        assert (taken, given) == (sorted(tables_of(survivor)), [])
    report(
        f"until every moved table had a new commit: {join_s:.1f} s after a start, {kill_s:.1f} s after SIGKILL, "
        f"{pause_s:.1f} s after SIGSTOP, {resume_s:.1f} s after SIGCONT, {stop_s:.1f} s after SIGTERM"
    )
    assert max(kill_s, pause_s) < 30
    assert stop_s < SESSION_S
    wait_until_stored(kafka, lake, sources)
    paused.stop()
    assert_committed_once(kafka, lake, sources)


def test_a_pattern_shares_out_the_topics_that_make_tables(kafka, lake):
    sources = [create(kafka, f"matched.t{number}", 1 + number) for number in range(2)]
    kafka.create("matched.empty")
    kafka.send([record for source in sources for record in source.changes(20)])
    lake.group = "matched"
    lake.configure({"topic_pattern": r"matched\..*"}, kafka={"replicas": True})
    lake.varved("validate", "--config", lake.config)
    assert not seats(kafka, lake)
    replicas = [lake.start(), lake.start()]
    wait_for_shares(replicas, ["matched_t0", "matched_t1"])

    sources += [create(kafka, f"matched.t{number}", 1 + number) for number in range(2, 4)]
    kafka.send([record for source in sources for record in source.changes(20)])
    tables = [lake.table(source.name).name for source in sources]
    wait_for_shares(replicas, tables)
    assert sorted(seat.rpartition(".")[2] for seat in seats(kafka, lake)) == tables

    # A run that ends takes every table, beside the replicas.
    kafka.send([record for source in sources for record in source.changes(20)])
    lake.catch_up()
    assert_committed_once(kafka, lake, sources)

    deleted = seats(kafka, lake)[0]
    results(kafka.admin.delete_topics([deleted]))
    wait_for("the seat to be made again", lambda: deleted in seats(kafka, lake))
    kafka.send([record for source in sources for record in source.changes(20)])
    wait_until_stored(kafka, lake, sources)
    wait_for_shares(replicas, tables)
    assert {table for replica in replicas for move, table in moves(replica) if move == "dropping"} <= {"matched_t0"}


def test_a_seat_that_kafka_will_not_create_is_named(kafka, lake, accounts):
    lake.group = "refused"
    seat = f"__varved.{lake.group}.table.{accounts.name}"
    # Kafka refuses a name that differs from another only in dots and underscores.
    kafka.create(seat.replace(".", "_"))
    lake.configure({"topic": accounts.name}, kafka={"replicas": True})
    for command in "validate", "run":
        error = lake.varved(command, "--config", lake.config, status=1).stderr.splitlines()[-1]
        assert "collides" in error
        assert error.endswith(f"make each with one partition: {seat}")
