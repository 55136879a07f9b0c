"""`varved audit`, and the daemon's healing, against PostgreSQL and Debezium."""

import itertools
import json
import random
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import psycopg
import pyarrow as pa
import pytest

from debezium import connectors, database, psql, source_rows, start_connector
from harness import HTTP, Judge, Lake, assert_same_rows, json_lines, rig, wait_for

SETUP = """
CREATE ROLE reader LOGIN;
ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO reader;

CREATE TYPE stage AS ENUM ('new', 'paid');
CREATE TABLE orders (id int PRIMARY KEY, stage stage, amount int) PARTITION BY RANGE (id);
CREATE TABLE orders_old PARTITION OF orders FOR VALUES FROM (0) TO (10);
CREATE TABLE orders_new PARTITION OF orders FOR VALUES FROM (20) TO (MAXVALUE);
CREATE TABLE orders_imported (LIKE orders INCLUDING ALL);
INSERT INTO orders SELECT n, 'new', n FROM generate_series(0, 9) n;
INSERT INTO orders SELECT n, CASE WHEN n < 27 THEN 'paid' ELSE 'new' END::stage, n FROM generate_series(20, 3000) n;
INSERT INTO orders_imported SELECT n, 'new', n FROM generate_series(10, 14) n;

CREATE TABLE "Odd; ""People" (name text COLLATE "und-x-icu" PRIMARY KEY, email text, secret text);
INSERT INTO "Odd; ""People" SELECT name, name || '@example.com', 'hush' FROM unnest('{a,B,é,Z,"o''k",""}'::text[]) name;

CREATE TABLE late (id int PRIMARY KEY, title text, body text);
ALTER TABLE late ALTER body SET STORAGE EXTERNAL;
INSERT INTO late SELECT n, 'note', repeat(md5(n::text), 400) FROM generate_series(1, 50) n;

CREATE TABLE tokens (id int PRIMARY KEY, v int);
CREATE TABLE renamed (id int PRIMARY KEY, v int);
CREATE TABLE retyped (id int PRIMARY KEY, v text);
CREATE TABLE rekeyed (id int PRIMARY KEY, v int NOT NULL);
CREATE TABLE expired (id int PRIMARY KEY, v int);
CREATE TABLE keyless (id int, v int);
ALTER TABLE keyless REPLICA IDENTITY FULL;
INSERT INTO tokens SELECT n, n FROM generate_series(1, 50) n;
INSERT INTO renamed TABLE tokens;
INSERT INTO retyped TABLE tokens;
INSERT INTO rekeyed TABLE tokens;
INSERT INTO expired TABLE tokens;
INSERT INTO keyless SELECT id / 2, 1 FROM tokens;

CREATE PUBLICATION chosen FOR TABLE orders, "Odd; ""People", tokens, renamed, retyped, rekeyed, keyless, expired
WITH (publish_via_partition_root = true);
"""
CONNECTOR = {"publication.name": "chosen", "heartbeat.interval.ms": "500", "poll.interval.ms": "100"}


@pytest.fixture(scope="module")
def source(kafka):
    """The URL of a login that can only read."""
    with database():
        psql(SETUP)
        start_connector("audit", CONNECTOR)
        yield f"postgresql://reader@127.0.0.1:{urlsplit(rig('address', 'postgres')).port}/postgres"


def topic(name):
    return f"audit.public.{name}"


@contextmanager
def steady_load():
    """Inserts, updates and deletes of the orders from 100 on, as fast as one connection makes them."""
    stop = threading.Event()

    def write():
        rng = random.Random(1)
        with psycopg.connect(rig("address", "postgres"), autocommit=True) as session:
            for amount in itertools.takewhile(lambda _: not stop.wait(0.002), itertools.count()):
                upsert = (
                    "INSERT INTO orders VALUES (%s, 'new', %s) ON CONFLICT (id) DO UPDATE SET amount = excluded.amount"
                )
                session.execute(upsert, [rng.randrange(100, 4000), amount])
                session.execute("DELETE FROM orders WHERE id = %s", [rng.randrange(100, 12000)])

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield
        assert writer.is_alive()
    finally:
        stop.set()
        writer.join()


def audit(table, *arguments, status):
    return json_lines(table.do("audit", *arguments, "--format", "jsonl", status=status).stdout.decode())


def summaries(daemon):
    with HTTP.open(f"{daemon.url().rstrip('/')}/api/tables") as reply:
        return {table["name"]: table for table in json.load(reply)}


def test_under_load_it_finds_exactly_what_was_planted_and_repairs_it(lake, source):
    lake.configure({"topic": topic("orders")})
    table, daemon = lake.table(topic("orders")), lake.start()
    daemon.wait_for_rows(table, source_rows("TABLE orders"))
    with steady_load():
        assert audit(table, "--source", source, status=0) == []
        # None of these has an event.
        psql("DROP TABLE orders_old")
        psql("ALTER TABLE orders ATTACH PARTITION orders_imported FOR VALUES FROM (10) TO (20)")
        psql("ALTER TYPE stage RENAME VALUE 'paid' TO 'settled'")
        planted = [
            *({"id": id_, "_difference": "extra", "_columns": None} for id_ in range(10)),
            *({"id": id_, "_difference": "missing", "_columns": None} for id_ in range(10, 15)),
            *({"id": id_, "_difference": "changed", "_columns": ["stage"]} for id_ in range(20, 27)),
        ]
        table.do("pull", "--consumer", "downstream", "--output", lake.folder / "first.parquet")
        for arguments, status in [([], 1), (["--repair"], 0)]:
            found = audit(table, "--source", source, *arguments, status=status)
            assert sorted(found, key=lambda row: row["id"]) == planted
        assert audit(table, "--source", source, status=0) == []
    daemon.wait_for_rows(table, rows := source_rows("TABLE orders"))
    table.assert_holds(rows)
    pulled = {row["id"]: row["_change"] for row in table.listing("pull", "--consumer", "downstream") if row["id"] < 100}
    assert pulled == {row["id"]: "delete" if row["_difference"] == "extra" else "upsert" for row in planted}


def test_a_repair_keeps_private_columns_private_and_erased_rows_out(lake, source):
    privacy = {"hash": ["email"], "hash_key": "a key of the test that is long enough", "exclude": ["secret"]}
    lake.configure({"topic_pattern": r"audit\..*(People)", "name": "{1}"} | privacy)
    table, daemon = lake.table("People"), lake.start()
    daemon.wait_for("the snapshot", lambda: table.exists() and table.read().num_rows == 6)
    arguments = ["--source", source, "--config", lake.config]
    rows = table.read().to_pylist()
    assert audit(table, *arguments, status=0) == []

    table.do("erase", "--where", "name = 'B'")
    (lake.folder / "wrong.jsonl").write_text('{"name": "é", "email": "wrong"}\n')
    table.do("upsert", lake.folder / "wrong.jsonl", "--config", lake.config)
    assert audit(table, *arguments, "--repair", status=0) == [
        {"name": "é", "_difference": "changed", "_columns": ["email"]}
    ]
    table.assert_holds([row for row in rows if row["name"] != "B"])


def test_the_daemon_heals_migrations_with_no_command_typed(lake, source):
    migrations = {
        "tokens": "ALTER TABLE tokens ADD COLUMN token uuid DEFAULT gen_random_uuid()",
        "renamed": "ALTER TABLE renamed RENAME v TO w; UPDATE renamed SET w = -1 WHERE id = 1",
        "retyped": "ALTER TABLE retyped ALTER v TYPE int USING v::int * 2; UPDATE retyped SET v = -1 WHERE id = 1",
        "rekeyed": "ALTER TABLE rekeyed DROP CONSTRAINT rekeyed_pkey, ADD PRIMARY KEY (id, v);"
        "INSERT INTO rekeyed VALUES (1, -1)",
        "keyless": "ALTER TABLE keyless ALTER v TYPE int USING v + 1; DELETE FROM keyless WHERE id = 3",
    }
    tables = [{"topic": topic(name)} for name in [*migrations, "late"]]
    lake.configure(*tables, source={"url": source}, http={"listen": "127.0.0.1:0"})
    daemon = lake.start()
    for name in migrations:
        daemon.wait_for_rows(lake.table(topic(name)), source_rows(f"TABLE {name}"))
    for statements in migrations.values():
        psql(statements)
    # This table has had no snapshot, and its first record lacks a TOAST value.
    psql("ALTER PUBLICATION chosen ADD TABLE late")
    psql("UPDATE late SET title = 'changed' WHERE id = 1")

    for name in migrations:
        daemon.wait_for_rows(table := lake.table(topic(name)), rows := source_rows(f"TABLE {name}"))
        daemon.wait_for("the dead letters to go", lambda table=table: not table.listing("dead-letters list"))
        table.assert_holds(rows)
    late = lake.table(topic("late"))
    daemon.wait_for_rows(late, source_rows("TABLE late"))
    daemon.wait_for("the dead letter to go", lambda: not late.listing("dead-letters list"))
    name = lake.table(topic("tokens")).name
    daemon.wait_for("a proof", lambda: summaries(daemon)[name]["audit"]["proved_equal_ms"])
    assert summaries(daemon)[name]["audit"]["last_repair"]["changed"] == 50
    assert {table["state"] for table in summaries(daemon).values()} == {"running"}


def test_a_lost_snapshot_is_made_up_for_once_the_source_is_back(lake, kafka, source):
    for partition, end in kafka.ends(topic("expired")).items():
        kafka.expire(topic("expired"), partition, end)
    psql("UPDATE expired SET v = -1 WHERE id = 1")
    psql("ALTER ROLE reader CONNECTION LIMIT 0")
    tables = [{"topic": topic("expired"), "history": True, "audit_interval": "1h"}, {"topic": topic("orders")}]
    lake.configure(*tables, source={"url": source}, http={"listen": "127.0.0.1:0"})
    table, daemon = lake.table(topic("expired")), lake.start()
    try:
        daemon.wait_for("a wait", lambda: summaries(daemon).get(table.name, {}).get("waiting"))
        psql("UPDATE orders SET amount = -2 WHERE id = 31")
        orders = lake.table(topic("orders"))
        daemon.wait_for(
            "the other table", lambda: orders.exists() and -2 in orders.read().to_pydict().get("amount", [])
        )
    finally:
        psql("ALTER ROLE reader CONNECTION LIMIT -1")
    daemon.wait_for_rows(table, rows := source_rows("TABLE expired"))

    # The connector takes no signals, so these rows can only come from the source.
    (lake.folder / "gone.csv").write_text("id\n2\n")
    table.do("upsert", "gone.csv", "--delete")
    table.do("resync")
    daemon.wait_for_log("its resync has ended")
    table.assert_holds(rows)
    judge = Judge(lake.folder)
    judge.ask("history", f"{table.location}_history")
    versions = judge.result("hudi-rs", "history").to_pylist()
    assert_same_rows(
        rows, pa.Table.from_pylist([{"id": row["id"], "v": row["v"]} for row in versions if not row["_valid_to"]])
    )


def test_it_does_not_guess_while_the_connector_is_down(tmp_path, kafka, source):
    lake = Lake(tmp_path, kafka.address)
    lake.configure({"topic": topic("orders")})
    lake.catch_up()
    connectors("audit/stop", "PUT")
    wait_for("the connector to stop", lambda: not psql("SELECT 1 FROM pg_replication_slots WHERE active"))
    psql("UPDATE orders SET amount = -1 WHERE id = 30")
    done = lake.table(topic("orders")).do("audit", "--source", source, "--wait", "1s", status=1)
    assert done.stdout == b""
    assert "cannot tell" in done.stderr
    assert "the connector is down" in done.stderr
