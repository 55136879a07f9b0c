"""MariaDB, Debezium, Kafka and varved, all running."""

import random
import uuid
from urllib.parse import urlsplit

import pytest

from debezium import database, mysql, mysql_session, start_mysql_connector
from harness import json_lines, rig
from live import Follower, remove_connector

ROW = """
'{"a": [1, 2.0]}', UUID(), true, 1.1, 2.5, 12.34, 'b', 'x,y', b'101', 2024, '2024-02-29', '-12:00:01.5',
'2024-02-29 01:02:03.123456', '2024-02-29 01:02:03', 'größe ', x'ff00', 4294967295"""
SETUP = f"""
CREATE DATABASE maria;
CREATE TABLE maria.things (
    id varchar(9) PRIMARY KEY, doc json, token uuid, flag boolean, rough float, exact double,
    price decimal(9, 2), one enum('a', 'b'), many set('x', 'y'), bits bit(3), y year, d date, t time(1),
    dt datetime(6), ts timestamp, c char(9), bytes blob, big int unsigned
) CHARACTER SET utf8mb4;
INSERT INTO maria.things VALUES ('snapshot', {ROW});
CREATE USER reader IDENTIFIED BY 'reader-secret';
GRANT SELECT ON maria.* TO reader"""
ORDERS = """
CREATE TABLE marialive.orders (
    id int unsigned PRIMARY KEY, token uuid, doc json, total decimal(12, 2), status enum('new', 'paid'),
    channels set('mail', 'sms'), since year, at datetime(6), stamp timestamp(3) NULL
) CHARACTER SET utf8mb4"""

pytestmark = pytest.mark.heavy


class Orders:
    """Random writes to the table `marialive.orders`."""

    def __init__(self):
        self.chance = random.Random(1)

    def rows(self):
        return mysql("SELECT * FROM marialive.orders", "mariadb")

    def some_id(self):
        """There are few, so that each is deleted and made again."""
        return 2**32 - 1 - self.chance.randrange(80)

    def some_values(self):
        chance = self.chance
        values = {
            # Debezium garbles a UUID that ends in a zero byte: see ../streams/README.md.
            "token": f"'{uuid.UUID(int=chance.getrandbits(128) | 1, version=4)}'",
            "doc": f"JSON_OBJECT('n', {chance.randrange(99)}, 'name', 'größe 🦀')",
            "total": f"{chance.randrange(-(10**11), 10**11)} / 100",
            "status": chance.randint(1, 2),
            "channels": chance.randrange(4),
            "since": chance.randint(1901, 2155),
            "at": f"TIMESTAMP '1950-01-01 00:00:00' + INTERVAL {chance.randrange(3 * 10**15)} MICROSECOND",
            "stamp": f"FROM_UNIXTIME({chance.randrange(10**3, 2 * 10**12)} / 1000)",
        }
        names = chance.sample(list(values), chance.randint(1, len(values)))
        return ", ".join(f"{name} = {values[name] if chance.random() < 0.9 else 'NULL'}" for name in names)

    def some_statement(self):
        key, values = self.some_id(), self.some_values()
        return self.chance.choice(
            [
                f"INSERT INTO orders SET id = {key}, {values} ON DUPLICATE KEY UPDATE {values}",
                f"REPLACE INTO orders SET id = {key}, {values}",
                f"UPDATE orders SET {values} WHERE id BETWEEN {key - 2} AND {key}",
                f"UPDATE IGNORE orders SET id = {self.some_id()} WHERE id = {key}",
                f"DELETE FROM orders WHERE id = {key}",
            ]
        )

    def write(self, transactions):
        with mysql_session("mariadb", database="marialive") as session, session.cursor() as cursor:
            for _ in range(transactions):
                session.begin()
                for _ in range(self.chance.randint(1, 3)):
                    cursor.execute(self.some_statement())
                cursor.execute("COMMIT" if self.chance.random() < 0.9 else "ROLLBACK")


def test_writes_a_crash_a_second_snapshot_and_a_dropped_table(kafka, lake):
    orders, signals = Orders(), "marialive-signal"
    settings = {
        "skipped.operations": "none",
        "signal.enabled.channels": "kafka",
        "signal.kafka.bootstrap.servers": kafka.address,
        "signal.kafka.topic": signals,
        "signal.poll.interval.ms": "500",
    }
    kafka.create(signals, partitions=1)
    with database("mariadb"):
        mysql(f"CREATE DATABASE marialive; {ORDERS}", "mariadb")
        orders.write(100)
        start_mysql_connector("marialive", settings, "mariadb")
        follower = Follower(kafka, lake, "marialive.marialive.orders")
        orders.write(300)
        follower.reaches(orders.rows())
        mysql("TRUNCATE marialive.orders; ALTER TABLE marialive.orders ADD note text", "mariadb")
        orders.write(50)
        mysql("UPDATE marialive.orders SET note = id WHERE id % 2", "mariadb")
        follower.reaches(orders.rows())
        follower.survives_a_crash_of_connect("marialive", orders.write, orders.rows)

        remove_connector("marialive")
        orders.write(100)
        mysql("DELETE FROM marialive.orders WHERE id % 5 = 0", "mariadb")
        start_mysql_connector("marialive", settings, "mariadb")
        follower.await_question()
        follower.table.do("answer", "--snapshot", "whole")
        orders.write(50)
        follower.reaches(orders.rows())

        # Debezium sends no delete for a drop, so the old rows stay until a resync.
        mysql(f"DROP TABLE marialive.orders; {ORDERS}", "mariadb")
        orders.write(20)
        follower.table.do("resync")
        follower.reaches(orders.rows())
        orders.write(50)
        follower.reaches(orders.rows())


def test_equal_rows_raise_no_alarm_and_a_difference_is_repaired(kafka, lake):
    """`varved audit` knows MariaDB's types as Debezium sends them."""
    with database("mariadb"):
        mysql(SETUP, "mariadb")
        start_mysql_connector("maria", service="mariadb")
        mysql(f"INSERT INTO maria.things VALUES ('Streamed', {ROW})", "mariadb")
        lake.configure({"topic": "maria.maria.things"})
        table, daemon = lake.table("maria.maria.things"), lake.start()
        daemon.wait_for("both rows", lambda: table.exists() and table.read().num_rows == 2)
        rows = table.read().to_pylist()
        source = f"mysql://reader:reader-secret@127.0.0.1:{urlsplit(rig('address', 'mariadb')).port}/maria"
        table.do("audit", "--source", source)

        (lake.folder / "gone.csv").write_text("id\nStreamed\n")
        table.do("upsert", "gone.csv", "--delete")
        done = table.do("audit", "--source", source, "--repair", "--settled", "--format", "jsonl")
        assert json_lines(done.stdout.decode()) == [{"id": "Streamed", "_difference": "missing", "_columns": None}]
        table.assert_holds(rows)
