"""`varved audit` knows MariaDB's types as Debezium sends them. It runs with the seeds, and not in CI."""

import os
from urllib.parse import urlsplit

import pytest

from debezium import database, mysql, start_mysql_connector
from harness import json_lines, rig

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


@pytest.mark.skipif(not os.environ.get("VARVED_SEEDS"), reason="set VARVED_SEEDS")
def test_equal_rows_raise_no_alarm_and_a_difference_is_repaired(kafka, lake):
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
