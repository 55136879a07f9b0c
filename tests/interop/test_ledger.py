"""The ledger in PostgreSQL, groups on both back ends, and a table that moves to S3."""

import json
import os
import signal
import subprocess
import threading
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
import trustme

from harness import STOCK_READERS, STREAMS, Daemon, Judge, assert_same_rows, json_lines, recording, rig, wait_for
from mocks import relay


def psql(url, statement):
    return subprocess.check_output(["psql", "-XqAt", "-v", "ON_ERROR_STOP=1", "-c", statement, url], text=True)


@pytest.fixture
def postgres():
    yield rig("start", "postgres")
    rig("kill", "postgres")


@pytest.fixture(params=["store", "postgres"])
def back_end(request):
    """The settings that choose it."""
    return {"ledger": {"url": request.getfixturevalue("postgres")}} if request.param == "postgres" else {}


@contextmanager
def load(kafka, accounts):
    """Sends changes all the while."""
    is_over = threading.Event()

    def send():
        while not is_over.wait(0.03):
            kafka.send(accounts.changes(20))

    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        is_over.set()
        sender.join()


def assert_caught_up(kafka, daemon, table, accounts):
    daemon.wait_for("every offset", lambda: table.offsets() == kafka.ends(accounts.name))
    daemon.stop()
    table.assert_holds(accounts.rows)


def test_neither_committing_nor_following_lists(kafka, lake, accounts, s3, back_end):
    requests = []
    with relay(s3, lambda sent: requests.append(sent) or True) as counted:
        lake.move_to_s3(counted)
        lake.configure({"topic": accounts.name, "commit_interval": "1s", "compact_after_commits": 3}, **back_end)
        table, daemon, out = lake.table(accounts.name), lake.start(), lake.folder / "followed.jsonl"
        with load(kafka, accounts):
            daemon.wait_for_commits(1)
            command = [os.environ["VARVED_BIN"], "pull", table.location, "--consumer", "me", "--follow", "-o", out]
            lake.daemons.insert(0, Daemon(command, lake.environment, lake.folder / "follower.log"))
            wait_for("the follower", lambda: out.exists() and out.read_text())
            assert any(b"list-type=2" in sent for sent in requests)
            requests.clear()
            lines, commits = out.read_text().count("\n"), daemon.commits
            daemon.wait_for_commits(commits + 8)
        assert out.read_text().count("\n") > lines and "compacted" in daemon.log
        assert [sent[:200] for sent in requests if b"list-type=2" in sent] == []
        assert any(b"/ledger/" in sent for sent in requests) == (not back_end)
        assert_caught_up(kafka, daemon, table, accounts)


def test_postgres_killed_and_answers_lost_in_mid_run(kafka, lake, accounts, postgres):
    """A relay cuts the connection right after every third entry is sent. Two daemons race."""
    entries = []

    def stays_up(sent):
        is_entry = b"INSERT INTO varved_entries" in sent
        entries.extend([sent] * is_entry)
        return not (is_entry and len(entries) % 3 == 0)

    with relay(postgres, stays_up) as flaky:
        lake.configure({"topic": accounts.name, "commit_interval": "50ms"}, ledger={"url": f"{flaky}?sslmode=disable"})
        table, daemons = lake.table(accounts.name), [lake.start(), lake.start()]
        with load(kafka, accounts):
            for _ in range(3):
                commits = sum(daemon.commits for daemon in daemons)
                wait_for("more commits", lambda least=commits + 10: sum(daemon.commits for daemon in daemons) >= least)
                rig("kill", "postgres")
                rig("start", "postgres")
        daemons[1].kill()
        assert_caught_up(kafka, daemons[0], table, accounts)
    assert len(entries) > 30
    assert not list((lake.folder / "lake").glob("*/.hoodie/varved/ledger/*"))
    assert int(psql(postgres, "SELECT count(*) FROM varved_files WHERE size > 0 AND least_key <= greatest_key")) > 20


def test_a_store_without_create_only_puts_a_password_and_tls(kafka, lake, accounts, s3, postgres):
    authority, data = trustme.CA(), psql(postgres, "SHOW data_directory").strip()
    authority.cert_pem.write_to_path(lake.folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(lake.folder / "other.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(f"{data}/server.pem")
    os.chown(f"{data}/server.pem", os.stat(data).st_uid, os.stat(data).st_gid)
    os.chmod(f"{data}/server.pem", 0o600)
    with open(f"{data}/pg_hba.conf", "r+") as file:
        rules = file.read()
        file.seek(0)
        file.write(f"hostssl all lake all scram-sha-256\nhost all lake all reject\n{rules}")
    settings = ["ssl = on", "ssl_cert_file = 'server.pem'", "ssl_key_file = 'server.pem'"]
    for statement in "CREATE USER lake PASSWORD 'hunter2'", "CREATE DATABASE lake OWNER lake":
        psql(postgres, statement)
    for statement in [*(f"ALTER SYSTEM SET {setting}" for setting in settings), "SELECT pg_reload_conf()"]:
        psql(postgres, statement)
    wait_for("TLS", lambda: psql(postgres, "SHOW ssl") == "on\n")

    def configure(root):
        url = f"postgresql://lake:hunter2@{urlsplit(postgres).netloc.split('@')[1]}/lake?sslmode=verify-full"
        lake.configure({"topic": accounts.name}, ledger={"url": f"{url}&sslrootcert={lake.folder / root}"})

    lake.move_to_s3(s3)
    lake.environment["AWS_CONDITIONAL_PUT"] = "disabled"
    kafka.send(accounts.changes(100))
    lake.configure({"topic": accounts.name})
    lake.catch_up(status=1)
    configure("other.pem")
    assert "certificate" in lake.catch_up(status=1)
    configure("ca.pem")
    assert "hunter2" not in lake.catch_up()
    table = lake.table(accounts.name)
    assert "PGPASSWORD" in table.do("read", status=1).stderr
    lake.environment["PGPASSWORD"] = "hunter2"
    assert b"hunter2" not in table.do("ledger show").stdout
    table.assert_holds(accounts.rows)


def test_a_ledger_moves_between_back_ends_under_load_and_through_kills(kafka, lake, accounts, postgres):
    lake.configure({"topic": accounts.name, "commit_interval": "50ms", "compact_after_commits": 3})
    table, daemon = lake.table(accounts.name), lake.start()
    with load(kafka, accounts):
        for number, to in enumerate([postgres, "store"] * 3):
            daemon.wait_for_commits(daemon.commits + 3)
            command = [os.environ["VARVED_BIN"], "ledger", "move", table.location, "--to", to]
            with subprocess.Popen(command, env=lake.environment) as killed:
                time.sleep(0.03 * number)
                killed.send_signal(signal.SIGKILL)
            table.do("ledger move", "--to", to)
            assert table.do("ledger show").stdout.decode().strip() == to
    assert_caught_up(kafka, daemon, table, accounts)


def test_a_group_shows_only_whole_transactions(kafka, lake, back_end):
    """The topics are fed at different speeds, and a query counts the orders that have no item."""
    prefix = "whole_pg" if back_end else "whole"
    records = [record | {"topic": record["topic"].replace("shop", prefix)} for record in recording("pg-shop")]
    topics = {
        topic: [record for record in records if record["topic"] == topic] for topic in {one["topic"] for one in records}
    }
    for topic in topics:
        kafka.create(topic)
    lake.configure({"topic_pattern": rf"{prefix}\.public\..*", "group": "shop", "commit_interval": "50ms"}, **back_end)
    daemon, seen = lake.start(), set()
    orders, items = f"{prefix}_public_orders", f"{prefix}_public_order_items"
    alone = f"SELECT count(*) FROM {orders} WHERE id NOT IN (SELECT order_id FROM {items})"
    query = f"SELECT ({alone}) AS alone, count(*) AS orders FROM {orders}"

    def look():
        answer = lake.varved("sql", "-w", lake.warehouse, "-f", "jsonl", query, status=None)
        return json_lines(answer.stdout.decode())[:1]

    for step in range(30):
        for topic, own in topics.items():
            share = [(part / 30) ** (0.7 if topic.endswith("orders") else 1) for part in (step, step + 1)]
            kafka.send(own[round(share[0] * len(own)) : round(share[1] * len(own))])
        time.sleep(0.1)
        seen |= {(row["alone"], row["orders"]) for row in look()}
    tables, judge = {topic: lake.table(topic) for topic in topics if "public" in topic}, Judge(lake.folder)
    daemon.wait_for(
        "every offset", lambda: all(table.offsets() == kafka.ends(topic) for topic, table in tables.items())
    )
    daemon.stop()
    assert len(seen) > 5 and seen <= whole_states(records, tables), seen
    for topic, table in tables.items():
        judge.ask(topic, table.location)
    for topic, table in tables.items():
        expected = json_lines((STREAMS / f"pg-shop/expected/{topic.replace(prefix, 'shop')}.jsonl").read_text())
        table.assert_holds(expected)
        for reader in STOCK_READERS if back_end else []:
            assert_same_rows(expected, judge.result(reader, topic))


def whole_states(records, tables):
    """Checks that no transaction spans two entries. Returns what the query gives after each entry."""
    timelines = {topic: table.listing("timeline") for topic, table in tables.items()}
    entry_of, changes = {}, []
    for record in (record for record in records if record["topic"] in tables and record["payload"]):
        spans = ((row["entry"], span) for row in timelines[record["topic"]] for span in row["offsets"])
        [entry] = [
            entry
            for entry, span in spans
            if span["partition"] == record["partition"] and span["from"] <= record["offset"] < span["to"]
        ]
        value, key = (json.loads(record[side])["payload"] for side in ("payload", "key"))
        if value["transaction"]:
            assert entry_of.setdefault(value["transaction"]["id"].split(":")[0], entry) == entry
        changes.append((entry, (record["topic"].rsplit(".")[-1], *key.values()), value["op"] != "d"))
    states = set()
    # Entry 0 stands for the time before the first transaction, when the tables already have their columns.
    for last in {0} | {entry for entry, _, _ in changes}:
        live = [
            key
            for key, is_live in {key: is_live for entry, key, is_live in changes if entry <= last}.items()
            if is_live
        ]
        orders, with_items = ({key[1] for key in live if key[0] == name} for name in ("orders", "order_items"))
        states.add((len(orders - with_items), len(orders)))
    return states


def test_a_table_moves_to_s3_under_load_and_spark_minds_the_source(kafka, lake, accounts, s3, postgres):
    warehouse = lake.warehouse
    lake.move_to_s3(s3)
    bucket, lake.warehouse = lake.warehouse, warehouse
    lake.configure({"topic": accounts.name, "partition_by": "region", "compact_after_commits": 4, "retain": "1h"})
    table, daemon = lake.table(accounts.name), lake.start()
    with load(kafka, accounts):
        daemon.wait_for_commits(10)
        table.do("redirect start", f"{bucket}/moved", "--ledger", postgres)
        daemon.wait_for_commits(daemon.commits + 10)
    daemon.wait_for("every offset", lambda: table.offsets() == kafka.ends(accounts.name))
    assert_same_rows(accounts.rows, table.read())
    assert lake.varved("ledger", "show", f"{bucket}/moved").stdout.decode().strip() == postgres
    blocked = Judge(lake.folder / "blocked")
    blocked.folder.mkdir()
    blocked.ask("source", table.location)
    for reader in STOCK_READERS:
        with pytest.raises(AssertionError, match="(?i)version"):
            blocked.result(reader, "source")

    with load(kafka, accounts):
        table.do("redirect drop")
        daemon.wait_for_commits(daemon.commits + 5)
    daemon.wait_for("every offset", lambda: table.offsets() == kafka.ends(accounts.name))
    last_rows, judge = accounts.rows, Judge(lake.folder)
    table.do("redirect start", lake.folder / "new", "--writer-only")
    kafka.send(accounts.changes(200))
    assert_caught_up(kafka, daemon, table, accounts)
    judge.ask("source", table.location)
    judge.ask("new", str(lake.folder / "new"))
    for reader in STOCK_READERS:
        assert_same_rows(last_rows, judge.result(reader, "source"))
        assert_same_rows(accounts.rows, judge.result(reader, "new"))
