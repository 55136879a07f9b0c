"""What `varved audit --repair` must not do, on PostgreSQL and records from files."""

import json

import pytest

from debezium import psql
from harness import Lake, json_lines, rig


@pytest.fixture(scope="module")
def source():
    rig("wipe", "postgres")
    yield rig("start", "postgres")
    rig("wipe", "postgres")


@pytest.fixture
def lake(tmp_path):
    return Lake(tmp_path)


def load(lake, name, columns, rows, key=("id",), database="postgres", **settings):
    """Ingests an insert of each row, in JSON without schemas."""
    records = []
    for offset, row in enumerate(rows):
        origin = {"db": database, "schema": "public", "table": name, "lsn": offset + 1, "ts_ms": 1_790_000_000_000}
        value = {"op": "c", "after": row, "source": origin}
        kafka_key = json.dumps({column: row[column] for column in key}) if key else None
        records.append(
            {"topic": name, "partition": 0, "offset": offset, "key": kafka_key, "payload": json.dumps(value)}
        )
    lake.configure({"topic": name, "columns": columns} | settings)
    lake.ingest(records)
    return lake.table(name)


def repair(table, source, status):
    return table.do("audit", "--source", source, "--repair", "--settled", "--format", "jsonl", status=status)


def test_a_table_with_no_key_neither_loses_nor_shows_rows_after_an_erasure(lake, source):
    psql("CREATE TABLE visits (name text, n int); INSERT INTO visits VALUES ('ada', 2), ('bob', 2)")
    table = load(lake, "visits", "name string, n int", [{"name": name, "n": 1} for name in ["ada", "bob"]], key=None)
    table.do("erase", "--where", "name = 'ada'")
    done = repair(table, source, status=1)
    assert "cannot be told from erased ones" in done.stderr
    assert [row["name"] for row in json_lines(done.stdout.decode())] == ["bob"]
    table.assert_holds([{"name": "bob", "n": 1}])


def test_an_erased_row_stays_out_when_its_key_is_spelled_anew(lake, source):
    psql("CREATE TABLE people (id numeric(10, 2) PRIMARY KEY); INSERT INTO people VALUES (1), (2)")
    table = load(lake, "people", "id int", [{"id": 1}, {"id": 2}])
    table.do("erase", "--key", "1")
    table.do("alter", "--type", "id=decimal(10,2)")
    assert "cannot be told from erased ones" in repair(table, source, status=1).stderr
    assert table.read()["id"].to_pylist() == [2]


def test_a_table_of_another_database_or_with_a_similar_name_is_not_its_source(lake, source):
    psql("CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (9)")
    psql("CREATE DATABASE shop")
    for name, database, cause in [("orders", "shop", "the database `shop`"), ("Orders", "postgres", "has no table")]:
        table = load(lake, name, "id int", [{"id": 1}], database=database)
        assert cause in repair(table, source, status=1).stderr
        table.assert_holds([{"id": 1}])


def test_rows_that_a_publication_filters_out_stay_out(lake, source):
    psql("CREATE TABLE notes (id int PRIMARY KEY); INSERT INTO notes VALUES (1), (2)")
    psql("CREATE PUBLICATION some_notes FOR TABLE notes WHERE (id < 2)")
    table = load(lake, "notes", "id int", [{"id": 1}])
    assert "publication" in repair(table, source, status=1).stderr
    table.assert_holds([{"id": 1}])


def test_times_that_are_declared_as_numbers_stay_in_debezium_s_units(lake, source):
    psql("CREATE TABLE events (id int PRIMARY KEY, day date, at timestamp)")
    psql("INSERT INTO events SELECT n, '2024-01-01', '2024-01-01' FROM generate_series(1, 2) n")
    rows = [{"id": id_, "day": 19723, "at": 1_704_067_200_000_000} for id_ in [1, 2]]
    table = load(lake, "events", "id int, day int, at bigint", rows[:1])
    assert [row["id"] for row in json_lines(repair(table, source, status=0).stdout.decode())] == [2]
    table.assert_holds(rows)


def test_a_login_that_may_not_read_and_a_password_that_is_not_escaped_get_clear_errors(lake, source):
    psql("CREATE TABLE secrets (id int PRIMARY KEY); CREATE ROLE stranger LOGIN")
    table = load(lake, "secrets", "id int", [{"id": 1}])
    assert "grant it SELECT" in repair(table, source.replace("postgres@", "stranger@"), status=1).stderr
    message = repair(table, "mysql://reader:123/hush@127.0.0.1/shop", status=2).stderr
    assert "%2F" in message
    assert "hush" not in message
