"""A daemon follows its topics as they change, and stops cleanly."""

import time

from events import Accounts


def test_added_partitions(kafka, lake, accounts):
    """Keys move to other partitions, old and new, while their earlier records may still be unread."""
    lake.configure({"topic": accounts.name, "commit_records": 50})
    table, daemon = lake.table(accounts.name), lake.start()
    kafka.send(accounts.changes(100))
    daemon.wait_for_rows(table, accounts.rows)
    kafka.send(accounts.changes(1500))
    kafka.grow(accounts.name, 7)
    accounts.partitions = 7
    kafka.send(accounts.changes(150))

    daemon.wait_for("every offset", lambda: table.offsets() == kafka.ends(accounts.name))
    assert len(table.offsets()) == 7
    table.assert_holds(accounts.rows)


def test_a_new_topic_becomes_a_table(kafka, lake):
    first, second = Accounts("growing.first"), Accounts("growing.second")
    lake.configure({"topic_pattern": r"growing\..*"})
    daemon = lake.start()
    for source in first, second:
        kafka.create(source.name)
        kafka.send(source.changes(50))
        daemon.wait_for_rows(lake.table(source.name), source.rows)


def test_sigterm_commits_what_is_buffered(kafka, lake, accounts):
    """Nothing shows that records are buffered, so a try that came too soon is repeated with a longer wait."""
    lake.configure({"topic": accounts.name, "commit_interval": "1h"})
    table = lake.table(accounts.name)
    kafka.send(accounts.changes(100))
    for wait_s in 1, 4, 16:
        daemon = lake.start()
        daemon.wait_for_log(f"reading {accounts.name}")
        time.sleep(wait_s)
        assert daemon.commits == 0
        daemon.stop()
        if table.offsets() == kafka.ends(accounts.name):
            break
    table.assert_holds(accounts.rows)
