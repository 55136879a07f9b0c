"""A shop's first quarter in production, against real PostgreSQL and Debezium.

The operator runs only commands that varved has printed, or that the manual gives for a request from outside. The tests
are the quarter's weeks, so they run in order and share one warehouse.
"""

import json
import re
import shlex
import signal
import sys
import time
from pathlib import Path

import pytest

from debezium import connectors, database, psql, source_rows, start_connector
from harness import Lake, json_lines, wait_for

pytestmark = pytest.mark.heavy

SETUP = """
CREATE TABLE customers (id int PRIMARY KEY, email text, name text, is_vip boolean);
CREATE TABLE orders (id int PRIMARY KEY, customer_id int, code text, details jsonb);
CREATE TABLE payments (id int PRIMARY KEY, amount numeric(10,2));
CREATE TABLE lines (order_id int PRIMARY KEY, product text);
CREATE TABLE coupons (code text PRIMARY KEY, percent int);
CREATE TABLE carts (id int PRIMARY KEY, item text);
CREATE TABLE audit_log (actor text, action text);
ALTER TABLE audit_log REPLICA IDENTITY FULL;
CREATE TABLE debezium_signal (id varchar(42) PRIMARY KEY, type varchar(32) NOT NULL, data varchar(2048));

INSERT INTO customers SELECT n, 'person' || n || '@example.com', 'Person ' || n, n % 2 = 0
    FROM generate_series(1, 20) n;
INSERT INTO orders SELECT n, n % 20 + 1, (n * 7)::text, jsonb_build_object('gift', n % 3 = 0)
    FROM generate_series(1, 60) n;
INSERT INTO payments SELECT n, n * 1.25 FROM generate_series(1, 30) n;
INSERT INTO lines SELECT n, 'product ' || n FROM generate_series(1, 30) n;
INSERT INTO coupons VALUES ('spring', 10), ('summer', 20), ('autumn', 30);
INSERT INTO carts SELECT n, 'item ' || n FROM generate_series(1, 5) n;
INSERT INTO audit_log VALUES ('ada', 'login'), ('ada', 'login'), ('bob', 'login');
"""
CONNECTOR = {
    "heartbeat.interval.ms": "1000",
    "signal.enabled.channels": "source,kafka",
    "signal.kafka.topic": "quarter-signal",
    "signal.data.collection": "public.debezium_signal",
    "signal.poll.interval.ms": "500",
    "notification.enabled.channels": "sink",
    "notification.sink.topic.name": "quarter-notification",
}
PATTERN = {"topic_pattern": r"quarter\.public\.(.*)", "name": "{1}"}
CUSTOMERS = {"topic": "quarter.public.customers", "name": "customers", "include": ["id", "email", "name", "is_vip"]}
# A downstream job, which keeps a copy of a table in a JSON file.
JOB = """
import json, pathlib, sys
file = pathlib.Path(sys.argv[1])
rows = json.loads(file.read_text()) if file.exists() else {}
for change in map(json.loads, sys.stdin):
    rows.pop(str(change["id"]), None)
    if change["_change"] != "delete":
        rows[str(change["id"])] = {name: value for name, value in change.items() if not name.startswith("_")}
file.write_text(json.dumps(rows))
"""


def as_texts(rows):
    """A column that becomes text keeps its values, so no pull reports them again in their new type."""
    return [
        {name: value if isinstance(value, str) else json.dumps(value) for name, value in row.items()} for row in rows
    ]


class Shop:
    """The warehouse, its daemon, and what the operator does with them."""

    def __init__(self, lake):
        self.lake = lake
        self.queries = {name: f"SELECT * FROM {name}" for name in ["lines", "coupons", "carts", "audit_log"]}
        self.queries["orders"] = "SELECT id, customer_id, code, details::text FROM orders"
        self.queries["customers"] = "SELECT id, email, name, is_vip FROM customers"
        self.queries["payments"] = "SELECT id, amount::text FROM payments"
        lake.configure(CUSTOMERS, PATTERN)

    def start(self):
        self.daemon = self.lake.start()

    def varved(self, *arguments, status=0):
        return self.lake.varved("--config", self.lake.config, *arguments, status=status)

    def status(self, name):
        reports = json_lines(self.varved("status", "--format", "jsonl", status=None).stdout.decode())
        return next((report for report in reports if report["name"] == name), {})

    def remedy(self, name):
        """Waits until `status` has a command for the table."""
        return self.daemon.wait_for(f"a command for {name}", lambda: self.status(name).get("remedy"))

    def run_printed(self, command):
        program, *arguments = shlex.split(command)
        assert program == "varved"
        return self.lake.varved(*arguments)

    def mend(self, name, expected):
        command = self.remedy(name)
        assert expected in command
        self.run_printed(command)

    def wait_until_equal(self, *names):
        for name in names:
            table, rows = self.lake.table(name), source_rows(self.queries[name])
            self.daemon.wait_for_rows(table, rows)
            self.daemon.wait_for(f"{name} to run", lambda name=name: self.status(name)["state"] == "running")

    def run_job(self):
        """Pulls into the downstream copies, which must then equal the source."""
        for name in ["customers", "orders"]:
            copy = self.lake.folder / f"{name}.json"
            self.varved("pull", name, "--consumer", "billing", "--", sys.executable, "-c", JOB, copy)
            copied = sorted(json.loads(copy.read_text()).values(), key=lambda row: row["id"])
            assert as_texts(copied) == as_texts(source_rows(f"{self.queries[name]} ORDER BY id"))

    def pending_ids(self, name):
        pull = self.varved("pull", name, "--consumer", "billing", "--no-ack", "--format", "jsonl")
        return sorted(change["id"] for change in json_lines(pull.stdout.decode()))

    def stored_texts(self):
        """Every value that any instant of any table shows."""
        texts = ""
        for name in ["customers", "orders"]:
            table = self.lake.table(name)
            for instant in table.listing("timeline"):
                past = table.do("read", "--as-of", instant["instant"], "--format", "jsonl", status=None)
                texts += past.stdout.decode()
        return texts


@pytest.fixture(scope="module")
def shop(kafka, tmp_path_factory):
    lake = Lake(tmp_path_factory.mktemp("quarter"), kafka.address)
    kafka.create("quarter-signal", partitions=1)
    with database():
        psql(SETUP)
        start_connector("quarter", CONNECTOR | {"signal.kafka.bootstrap.servers": kafka.address})
        yield Shop(lake)
    lake.close()


def test_the_first_day(shop, kafka):
    wait_for("every topic", lambda: all(f"quarter.public.{name}" in kafka.topics() for name in shop.queries))
    preview = shop.varved("validate").stdout.decode()
    assert all(word in preview for word in [*shop.queries, "decimal(10,2)"]), preview
    assert not list(Path(shop.lake.warehouse).glob("*/.hoodie"))

    shop.start()
    shop.wait_until_equal(*shop.queries)
    shop.run_job()
    gifts = shop.varved(
        "sql", "--format", "jsonl", "SELECT count(*) AS n FROM orders WHERE details ->> 'gift' = 'true'"
    )
    assert json_lines(gifts.stdout.decode()) == [{"n": 20}]


def test_an_audit_log_keeps_its_equal_rows(shop):
    psql("""
        INSERT INTO audit_log SELECT 'eve', 'export' FROM generate_series(1, 4);
        UPDATE audit_log SET action = 'logout' WHERE ctid = (SELECT min(ctid) FROM audit_log WHERE actor = 'ada');
        DELETE FROM audit_log WHERE ctid = (SELECT min(ctid) FROM audit_log WHERE actor = 'eve');
    """)
    psql("COPY audit_log FROM PROGRAM $$printf 'sam\\tread\\n%.0s' 1 2 3$$")
    shop.wait_until_equal("audit_log")


def test_columns_change_their_types(shop):
    psql("""
        ALTER TABLE orders ALTER code TYPE int USING code::int;
        UPDATE orders SET code = 5 WHERE id = 1;
        ALTER TABLE customers ALTER is_vip TYPE text, ADD ssn text;
        UPDATE customers SET is_vip = 'gold', ssn = '078-05-1120' WHERE id = 2;
        ALTER TABLE payments ALTER amount TYPE numeric;
        UPDATE payments SET amount = 1.23456 WHERE id = 1;
    """)
    shop.remedy("orders")
    assert "has stopped" in shop.varved("read", "orders").stderr
    shop.mend("orders", "--type code=int")
    shop.wait_until_equal("orders", "customers", "payments")

    psql("ALTER TABLE payments ALTER amount TYPE numeric(10,2); UPDATE payments SET amount = 9.99 WHERE id = 2")
    shop.wait_until_equal("payments")
    assert "ssn" not in shop.lake.table("customers").read().column_names
    assert "code" in shop.varved("schema", "orders", "--changes").stdout.decode()
    shop.run_job()


def test_a_column_joins_the_primary_key(shop):
    psql("""
        ALTER TABLE lines ADD line serial, DROP CONSTRAINT lines_pkey, ADD PRIMARY KEY (order_id, line);
        INSERT INTO lines VALUES (1, 'a second product');
    """)
    shop.mend("lines", "resync")
    # The resync outlives the daemon.
    shop.daemon.wait_for_log("for a snapshot of public.lines")
    shop.daemon.kill()
    shop.start()
    shop.wait_until_equal("lines")


def test_a_table_is_dropped_and_made_again(shop):
    psql("""
        DROP TABLE carts;
        CREATE TABLE carts (id int PRIMARY KEY, item text);
        INSERT INTO carts VALUES (1, 'a new start');
    """)
    shop.mend("carts", "resync")
    shop.wait_until_equal("carts")


def test_a_table_is_renamed(shop):
    psql("ALTER TABLE coupons RENAME TO vouchers; UPDATE vouchers SET percent = 15 WHERE code = 'spring'")
    shop.queries["coupons"] = "SELECT * FROM vouchers"
    shop.remedy("vouchers")
    advice = shop.run_printed(re.search(r"`(varved resync [^`]* --topic [^`]*)`", shop.status("vouchers")["reason"])[1])
    assert 'topic = "quarter.public.vouchers"' in advice.stderr

    coupons = {"topic": "quarter.public.vouchers", "name": "coupons"}
    shop.lake.configure(CUSTOMERS, coupons, PATTERN | {"except": ["quarter.public.coupons"]})
    shop.daemon.process.send_signal(signal.SIGHUP)
    shop.wait_until_equal("coupons")
    shop.varved("drop", "vouchers", "--yes")


def test_an_incremental_resync_reports_only_the_rows_that_differ(shop):
    psql("ALTER PUBLICATION dbz_publication SET (publish = 'insert')")
    psql("DELETE FROM orders WHERE id = 10; UPDATE orders SET code = 0 WHERE id = 11")
    psql("ALTER PUBLICATION dbz_publication SET (publish = 'insert, update, delete, truncate')")
    shop.varved("resync", "orders", "--snapshot", "incremental")
    psql("UPDATE orders SET code = 1 WHERE id = 12")
    shop.wait_until_equal("orders")
    assert shop.pending_ids("orders") == [10, 11, 12]
    shop.run_job()


def test_a_dead_connector_shows_and_a_quiet_table_does_not(shop):
    shop.varved("status", "--wait-until", "now", "--timeout", "100s")
    connectors("quarter/stop", "PUT")
    wait_for("the connector to stop", lambda: not psql("SELECT 1 FROM pg_stat_replication"))
    psql("INSERT INTO orders VALUES (100, 1, 1, '{}')")
    time.sleep(3)
    late = shop.varved("status", "--wait-until", "now", "--timeout", "10s", status=1)
    assert "not complete" in late.stderr

    connectors("quarter/resume", "PUT")
    shop.varved("status", "orders", "--wait-until", "now", "--timeout", "100s")
    shop.lake.table("orders").assert_holds(source_rows(shop.queries["orders"]))


def test_erasures_cost_the_consumer_nothing(shop):
    psql("""
        DELETE FROM orders WHERE customer_id = 7;
        DELETE FROM customers WHERE id = 7;
        UPDATE customers SET email = 'anonymous', name = 'Anonymous' WHERE id = 8;
    """)
    shop.wait_until_equal("customers", "orders")
    assert "person7@" in shop.stored_texts()
    shop.varved("erase", "--where", "customer_id = 7")
    shop.varved("erase", "customers", "--where", "email = 'person7@example.com'")
    shop.varved("erase", "customers", "--key", "8", "--old-versions")
    assert not re.search('person[78]@|"customer_id":7,', shop.stored_texts())
    assert shop.pending_ids("customers") == [7, 8]
    shop.run_job()


def test_every_table_equals_its_source_under_its_first_name(shop):
    shop.daemon.stop()
    reports = json_lines(shop.varved("status", "--format", "jsonl").stdout.decode())
    assert {report["name"]: report["reason"] for report in reports} == dict.fromkeys(shop.queries)
    for name, query in shop.queries.items():
        shop.lake.table(name).assert_holds(source_rows(query))
