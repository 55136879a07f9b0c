"""Spark executes our plans while we go on committing."""

import json
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from events import Accounts
from harness import RIG, Lake, recording
from writer import SparkWriter, assert_all_readers_hold

pytestmark = pytest.mark.heavy


def submit():
    return json.loads(subprocess.check_output([RIG / "spark.py", "submit"]))


def writers_of(table, instant):
    bases = Path(table.location).rglob(f"*_{instant}.parquet")
    return {pq.read_metadata(base).created_by.split()[0] for base in bases}


def test_the_job_runs_beside_ingestion_and_a_failed_one_is_retried(lake, kafka, accounts):
    accounts.keys, table = 2000, lake.table(accounts.name)
    fails_once = ["sh", "-c", f'mkdir {lake.folder}/tried 2>/dev/null && exit 3; exec "$@"', "sh", *submit()]
    settings = {"topic": accounts.name, "partition_by": "region", "compact_on": "spark", "compact_after_commits": 30}
    lake.configure(settings, spark={"submit": fails_once, "jobs": 1})
    daemon = lake.start()

    def feed():
        kafka.send(accounts.changes(50))
        return "compacted as" in daemon.log

    daemon.wait_for("Spark's compaction", feed)
    daemon.wait_for_rows(table, accounts.rows)
    daemon.stop()
    assert "to Spark again: the job ended with exit status: 3" in daemon.log
    done = table.instants("commit")[0]
    assert writers_of(table, done["instant"]) == {"parquet-mr"}
    meanwhile = [row for row in table.instants("deltacommit") if done["instant"] < row["instant"] < done["completed"]]
    assert meanwhile and table.offsets() == kafka.ends(accounts.name)
    assert_all_readers_hold(lake.folder, {table: accounts.rows})


def test_the_job_gives_the_values_that_varved_would(tmp_path):
    """For every type, and for logs of older schemas."""
    records = recording("pg-types") + recording("pg-ddl")
    topics = sorted({record["topic"] for record in records if ".public." in record["topic"]})
    tables = [{"topic": topic, "commit_records": 2, "compact_after_commits": 1000} for topic in topics]
    ours, sparks = Lake(tmp_path / "ours"), Lake(tmp_path / "spark [1]")
    ours.configure(*tables)
    sparks.configure(*(table | {"compact_on": "spark"} for table in tables), spark={"submit": submit()})
    for lake in (ours, sparks):
        lake.ingest(records)
        for topic in topics:
            lake.table(topic).do("compact", "--plan-only")
        assert "Spark again" not in lake.ingest(records)
    compacted = [topic for topic in topics if sparks.table(topic).instants("commit")]
    assert len(compacted) >= 2
    for topic in compacted:
        table = sparks.table(topic)
        assert writers_of(table, table.instants("commit")[0]["instant"]) == {"parquet-mr"} and not table.has_logs()
        assert table.listing("read") and table.listing("verify") == []
        assert sorted(map(str, table.listing("read"))) == sorted(map(str, ours.table(topic).listing("read")))


def test_hudis_own_run_compaction_is_adopted(tmp_path):
    lake, spark = Lake(tmp_path), SparkWriter(tmp_path / "spark.log")
    # Hudi puts new keys at a file's end, so only the first of these comes back in key order.
    updated, grown = Accounts("updated"), Accounts("grown", keys=500)
    lake.configure(*({"topic": one.name, "compact_after_commits": 0} for one in (updated, grown)))
    updated.by_key = {key: {"id": key, "region": "eu", "version": 1} for key in range(100)}
    lake.ingest(updated.upsert(*updated.rows) + grown.changes(100))
    lake.ingest(updated.upsert(*updated.rows[::3]) + grown.changes(100))
    for source, writer in [(updated, "parquet-mr"), (grown, "varved")]:
        table = lake.table(source.name)
        table.do("compact", "--plan-only")
        lake.ingest(source.changes(30))
        instant = table.instants("compaction", "requested")[0]["instant"]
        spark.sql(f"CALL run_compaction(op => 'execute', path => '{table.location}', instants => '{instant}')")
        lake.ingest(source.changes(30))
        assert [row["instant"] for row in table.instants("commit")] == [instant]
        assert writers_of(table, instant) == {writer}
    spark.close()
    assert_all_readers_hold(tmp_path, {lake.table(source.name): source.rows for source in (updated, grown)})
