"""PostgreSQL, Debezium, Kafka and varved, all running."""

import pytest

from debezium import connectors, database, psql, source_rows, start_connector
from harness import rig, wait_for

TOPIC = "live.public.notes"
SETUP = """
CREATE TABLE notes (id int PRIMARY KEY, title text, body text);
ALTER TABLE notes ALTER body SET STORAGE EXTERNAL;
INSERT INTO notes SELECT n, 'note ' || n, repeat(md5(n::text), 400) FROM generate_series(1, 10) n;
"""


def stored_position():
    return [entry["offset"] for entry in connectors("live/offsets")["offsets"]]


@pytest.fixture
def debezium(kafka):
    with database():
        psql(SETUP)
        start_connector("live")
        yield


def test_changes_in_psql_show_in_the_table(kafka, lake, debezium):
    lake.configure({"topic_pattern": r"live\..*"})
    table, daemon = lake.table(TOPIC), lake.start()

    def follows(statement):
        psql(statement)
        daemon.wait_for_rows(table, rows := source_rows("SELECT * FROM notes"))
        return rows

    def records():
        return sum(kafka.ends(TOPIC).values())

    follows("UPDATE notes SET title = 'typed in psql', body = 'short' WHERE id = 1")
    # Connect has just stored its position, and a crash before it does so again repeats all that follows.
    before = stored_position()
    follows("DELETE FROM notes WHERE id = 2")
    wait_for("Connect to store its position", lambda: stored_position() != before)
    follows("UPDATE notes SET title = 'the body is an unchanged TOAST value' WHERE id > 2")
    follows("UPDATE notes SET id = id + 100 WHERE id IN (3, 4, 5)")

    rig("kill", "connect")
    sent = records()
    rig("start", "connect")
    rows = follows("INSERT INTO notes VALUES (200, 'after the crash', '')")
    daemon.wait_for("every offset", lambda: table.offsets() == kafka.ends(TOPIC))
    table.assert_holds(rows)
    if records() == sent + 1:
        pytest.skip("all else held, but Connect stored its position before the crash and repeated nothing")
