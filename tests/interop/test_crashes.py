"""Every record takes effect once, however the daemon is killed or stalled."""

import random
import signal
import time

import pytest

from harness import Judge, assert_same_rows

KILLS = 100
STALLS = 5
BUSY = {"partition_by": ["region"], "commit_records": 10, "compact_after_commits": 2}


def kill(daemon):
    assert daemon.kill() == -signal.SIGKILL, "it had exited by itself"
    assert " ERROR " not in daemon.log and "dead letter" not in daemon.log


def kill_again_and_again(lake, feed, chance):
    """Returns how many lives committed. Each has a backlog, so that no kill finds it idle."""
    first_commit_s, with_commits = 0, 0
    for life in range(KILLS):
        feed(60)
        began, daemon = time.monotonic(), lake.start()
        if life % 4 == 3:  # while it starts, recovers, or makes its first commit
            time.sleep(chance.uniform(0, first_commit_s))
        else:
            daemon.wait_for_commits(1)
            first_commit_s = time.monotonic() - began
            time.sleep(chance.uniform(0, min(first_commit_s, 0.3)))
        kill(daemon)
        with_commits += daemon.commits > 0
    return with_commits


def stall_beside_a_rival(lake, feed, chance):
    """The stalled process wakes in the middle of a commit that its rival has overtaken."""
    feed(300)
    stalled = lake.start()
    for _ in range(STALLS):
        stalled.wait_for_commits(stalled.commits + 1)
        time.sleep(chance.uniform(0, 0.1))
        stalled.process.send_signal(signal.SIGSTOP)
        feed(300)
        rival = lake.start()
        rival.wait_for_commits(3)
        stalled.process.send_signal(signal.SIGCONT)
        time.sleep(chance.uniform(0.2, 0.5))
        kill(rival)
        feed(300)
    stalled.wait_for_commits(stalled.commits + 1)
    stalled.stop()
    assert " ERROR " not in stalled.log


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_kills_and_stalls(request, kafka, lake, accounts, report, store):
    if store == "s3":
        lake.move_to_s3(request.getfixturevalue("s3"))
    # Far more keys than in a commit, so that the final rows still show a record lost long before.
    accounts.keys = 3000
    lake.configure({"topic": accounts.name} | BUSY)
    table, producer, chance = lake.table(accounts.name), kafka.producer(), random.Random()

    def feed(count):
        kafka.send(accounts.changes(count), producer)

    with_commits = kill_again_and_again(lake, feed, chance)
    commits, compactions = len(table.instants("deltacommit")), len(table.instants("commit"))
    torn = sum(daemon.log.count("rolled back") for daemon in lake.daemons)
    report(f"{with_commits} of {KILLS} lives committed: {commits} commits, {compactions} compactions, {torn} rollbacks")
    assert with_commits > KILLS / 2 and compactions > 0 and torn > 0
    stall_beside_a_rival(lake, feed, chance)

    lake.configure({"topic": accounts.name} | BUSY | {"commit_records": 2000})
    lake.catch_up()
    assert table.offsets() == kafka.ends(accounts.name)
    assert {row["state"] for row in table.listing("timeline")} == {"completed"}
    table.assert_holds(accounts.rows)
    if store == "disk":
        judge = Judge(lake.folder)
        judge.ask("rows", table.location)
        assert_same_rows(accounts.rows, judge.result("hudi-rs", "rows"))
