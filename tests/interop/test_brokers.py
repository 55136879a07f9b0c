"""Three brokers with ACLs.

The daemon's login may only read its topics and its group.
"""

import json
import signal
import time

import pytest

from brokers import LOGIN, NODES, Brokers
from events import Accounts
from harness import HTTP, Judge, Lake, assert_same_rows, rig

# What the login may do with a forbidden topic at first.
ACCESS = {"none": None, "describe": "DESCRIBE", "revoked": "READ"}

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def brokers():
    brokers = Brokers()
    yield brokers
    brokers.kill_all()


@pytest.fixture
def lake(tmp_path, brokers):
    brokers.start_all()
    brokers.await_replicas()
    lake = Lake(tmp_path, brokers.login_address)
    brokers.grant("GROUP", lake.group)
    yield lake
    lake.close()


def create(brokers, name, operation="READ"):
    # Far more keys than in a commit, so that the final rows still show a record lost long before.
    source = Accounts(name, keys=20_000)
    brokers.create(name)
    if operation:
        brokers.grant("TOPIC", name, operation)
    brokers.send(source.changes(100))
    return source


def start(lake, *sources):
    tables = [{"topic": source.name, "commit_interval": "500ms"} for source in sources]
    lake.configure(*tables, kafka={"options": LOGIN}, http={"listen": "127.0.0.1:0"})
    return lake.start()


def shown(daemon, source):
    [table] = [one for one in json.load(HTTP.open(f"{daemon.url()}/api/tables")) if one["name"] == source.name]
    return table


def hindrance(daemon, source):
    table = shown(daemon, source)
    return table["reason"] if table["state"] == "stopped" else table.get("waiting")


def keeps_up(brokers, daemon, table):
    """Waits until each partition has committed over 100 more records. Returns the seconds."""
    began, before = time.monotonic(), table.offsets()

    def has_moved_on():
        now = table.offsets()
        return all(now[partition] > before[partition] + 100 for partition in before)

    daemon.wait_for("commits from every partition", has_moved_on, every_s=0.5)
    return time.monotonic() - began


def assert_equals_source(brokers, lake, daemon, *sources):
    judge = Judge(lake.folder)
    for source in sources:
        table, ends = lake.table(source.name), brokers.ends(source.name)
        assert ends == source.offsets
        daemon.wait_for("the last record", lambda t=table, e=ends: t.exists() and t.offsets() == e, every_s=0.5)
        judge.ask(source.name, table.location)
    daemon.stop()
    for source in sources:
        lake.table(source.name).assert_holds(source.rows)
        assert_same_rows(source.rows, judge.result("hudi-rs", source.name))
        assert brokers.committed(lake.group, source.name) == source.offsets


def test_leaders_are_killed_under_load(brokers, lake, report):
    source, waits = create(brokers, "killed"), []
    daemon, table = start(lake, source), lake.table(source.name)
    daemon.wait_for_rows(table, source.rows)
    with brokers.load(source):
        for partition in range(source.partitions):
            leader = brokers.leader(source.name, partition)
            rig("kill", f"broker{leader}")
            waits.append(keeps_up(brokers, daemon, table))
            assert brokers.leader(source.name, partition) != leader
            rig("start", f"broker{leader}")
            brokers.await_replicas()
    assert_equals_source(brokers, lake, daemon, source)
    assert " ERROR " not in daemon.log
    report(f"{source.offsets.total()} records; every partition moved on at most {max(waits):.0f} s after a kill")


def test_rolling_restart_under_load(brokers, lake, report):
    source, waits = create(brokers, "rolled"), []
    daemon, table = start(lake, source), lake.table(source.name)
    daemon.wait_for_rows(table, source.rows)
    with brokers.load(source):
        for node in NODES:
            rig("stop", f"broker{node}")
            waits.append(keeps_up(brokers, daemon, table))
            rig("start", f"broker{node}")
            brokers.await_replicas()
    assert_equals_source(brokers, lake, daemon, source)
    assert " ERROR " not in daemon.log
    report(f"{source.offsets.total()} records; every partition moved on at most {max(waits):.0f} s after a stop")


def test_a_daemon_starts_while_a_leader_is_dead(brokers, lake):
    source = create(brokers, "restarted")
    first, table = start(lake, source), lake.table(source.name)
    first.wait_for_rows(table, source.rows)
    with brokers.load(source):
        keeps_up(brokers, first, table)
        first.kill()
        rig("kill", f"broker{brokers.leader(source.name, 0)}")
        daemon = lake.start()
        keeps_up(brokers, daemon, table)
    assert_equals_source(brokers, lake, daemon, source)
    assert " ERROR " not in daemon.log


def start_with_a_forbidden_topic(brokers, lake, name, access):
    """Returns once the daemon says that something hinders the second table."""
    allowed = create(brokers, f"{name}_allowed_{access}")
    forbidden = create(brokers, f"{name}_forbidden_{access}", ACCESS[access])
    daemon = start(lake, allowed, forbidden)
    if access == "revoked":
        daemon.wait_for_rows(lake.table(forbidden.name), forbidden.rows)
        brokers.revoke("TOPIC", forbidden.name)
    daemon.wait_for("the refusal", lambda: hindrance(daemon, forbidden))
    return daemon, allowed, forbidden


@pytest.mark.parametrize("access", ACCESS)
def test_a_forbidden_topic_holds_up_only_its_table_until_it_is_granted(brokers, lake, report, access):
    daemon, allowed, forbidden = start_with_a_forbidden_topic(brokers, lake, "held", access)
    for source in allowed, forbidden:
        brokers.send(source.changes(100))
    daemon.wait_for_rows(lake.table(allowed.name), allowed.rows)
    assert hindrance(daemon, forbidden) and not hindrance(daemon, allowed)
    assert HTTP.open(f"{daemon.url()}/readyz").status == 200

    brokers.grant("TOPIC", forbidden.name)
    began = time.monotonic()
    # A table that waits resumes by itself. A stopped one would take five minutes without a reload.
    if shown(daemon, forbidden)["state"] == "stopped":
        daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_for_rows(lake.table(forbidden.name), forbidden.rows)
    daemon.wait_for("the table to show as running", lambda: not hindrance(daemon, forbidden))
    report(f"running {time.monotonic() - began:.0f} s after the grant")
    assert_equals_source(brokers, lake, daemon, allowed, forbidden)


@pytest.mark.parametrize("access", ACCESS)
def test_a_forbidden_topic_names_its_cause(brokers, lake, access):
    """In the words that `docs/guides/stopped.md` explains."""
    daemon, _, forbidden = start_with_a_forbidden_topic(brokers, lake, "named", access)
    cause = f"may not read the topic {forbidden.name}"
    assert cause in hindrance(daemon, forbidden)
    daemon.wait_for_log(cause)
