"""A running daemon waits out the loss of its store or its broker."""

import subprocess

import pytest

from harness import rig


def start(kafka, lake, accounts):
    lake.configure({"topic": accounts.name, "compact_after_commits": 2})
    kafka.send(accounts.changes(100))
    daemon = lake.start()
    daemon.wait_for_rows(lake.table(accounts.name), accounts.rows)
    return daemon


def assert_resumes(kafka, daemon, table, accounts):
    daemon.wait_for_rows(table, accounts.rows)
    daemon.stop()
    table.assert_holds(accounts.rows)
    assert table.offsets() == kafka.ends(accounts.name)


def test_s3_outage(kafka, lake, accounts, s3):
    lake.move_to_s3(s3)
    daemon = start(kafka, lake, accounts)
    rig("stop", "s3")
    kafka.send(accounts.changes(100))
    daemon.wait_for_log("waiting to try again")
    rig("start", "s3")
    assert_resumes(kafka, daemon, lake.table(accounts.name), accounts)


@pytest.fixture
def small_disk(lake):
    folder = lake.folder / "lake"
    folder.mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder], capture_output=True, text=True)
    if mount.returncode:
        pytest.skip(f"cannot mount a tmpfs: {mount.stderr.strip()}")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_full_disk(kafka, lake, accounts, small_disk):
    daemon, ballast = start(kafka, lake, accounts), small_disk / "ballast"
    with pytest.raises(OSError, match="No space left"):
        ballast.write_bytes(bytes(8 << 20))
    stored = accounts.rows
    kafka.send(accounts.changes(100))
    daemon.wait_for_log("No space left")
    daemon.wait_for_rows(lake.table(accounts.name), stored)
    ballast.unlink()
    assert_resumes(kafka, daemon, lake.table(accounts.name), accounts)


def test_broker_restart(kafka, lake, accounts):
    daemon = start(kafka, lake, accounts)
    kafka.send(accounts.changes(100))
    rig("stop", "kafka")
    try:
        daemon.wait_for_log("waiting for Kafka")
    finally:
        rig("start", "kafka")
    kafka.send(accounts.changes(100))
    assert_resumes(kafka, daemon, lake.table(accounts.name), accounts)
