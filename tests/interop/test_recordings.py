"""What Debezium really sent, through real Kafka in small commits, reads the same in varved and the stock readers."""

import shutil
from pathlib import Path

import pytest

from harness import STOCK_READERS, STREAMS, Judge, Lake, assert_same_rows, json_lines, recording
from mocks import Registry, serving

EXPECTED = {file.stem: file for file in sorted(STREAMS.glob("*/expected/*.jsonl"))}
STATES = ["logs", "pending", "compacted"]
PARTITIONED = {"shop.public.orders": ["region"]}
WITH_HISTORY = ["shop.public.orders", "myshop.myshop.order_items", "ddl.public.products"]


@pytest.fixture(scope="module")
def registry():
    with serving(Registry) as url:
        yield url


@pytest.fixture(scope="module")
def lakes(kafka, registry, tmp_path_factory):
    """Every recording in three warehouses. In `pending`, the last third is committed after a compaction's plan."""
    folder = tmp_path_factory.mktemp("recordings")
    logs, pending, compacted = (Lake(folder / state, kafka.address) for state in STATES)
    tables, early, late = [], [], []
    for file in sorted(STREAMS.glob("*/records.jsonl.gz")):
        records = recording(file.parent.name)
        topics = sorted({record["topic"] for record in records})
        kafka.create(*topics)
        small = {"commit_records": len(records) // 50, "compact_after_commits": 0}
        tables.append({"topic_pattern": topics[0].split(".")[0] + r"(\..*)?"} | small)
        tables += [{"topic": t, "partition_by": PARTITIONED[t]} | small for t in topics if t in PARTITIONED]
        for topic in topics:
            own = [record for record in records if record["topic"] == topic]
            early += own[: len(own) * 2 // 3]
            late += own[len(own) * 2 // 3 :]
    for lake in logs, pending:
        lake.configure(*tables, registry={"url": registry})

    kafka.send(early)
    logs.catch_up()
    shutil.copytree(logs.warehouse, pending.warehouse)
    for topic in EXPECTED:
        pending.table(topic).do("compact", "--plan-only")
    kafka.send(late)
    logs.catch_up()
    pending.catch_up()
    shutil.copytree(pending.warehouse, compacted.warehouse)
    for topic in EXPECTED:
        compacted.table(topic).do("compact")
    return {"logs": logs, "pending": pending, "compacted": compacted}


def stretch(table):
    """Two commits, of which `pending` has one on each side of its plan."""
    commits = table.instants("deltacommit")
    return commits[len(commits) // 3], commits[-3]


@pytest.fixture(scope="module")
def judge(lakes, tmp_path_factory):
    judge = Judge(tmp_path_factory.mktemp("judge"))
    for state, lake in lakes.items():
        for topic in EXPECTED:
            judge.ask((topic, state), lake.table(topic).location)
        for topic in WITH_HISTORY:
            table = lake.table(topic)
            since, until = stretch(table)
            judge.ask((topic, state, "as of"), table.location, as_of=since["instant"])
            between = {"begin": since["completed"], "end": until["completed"]}
            judge.ask((topic, state, "between"), table.location, query="incremental", **between)
    return judge


def test_transaction_and_ddl_topics_make_no_tables(lakes):
    lake = lakes["logs"]
    assert {path.name for path in Path(lake.warehouse).iterdir()} == {lake.table(topic).name for topic in EXPECTED}


def test_each_warehouse_is_in_the_state_that_it_is_named_for(lakes):
    for topic in WITH_HISTORY:
        logs, pending, compacted = (lakes[state].table(topic) for state in STATES)
        assert logs.has_logs() and len(logs.instants("deltacommit")) >= 10
        assert not compacted.has_logs()
    for topic in PARTITIONED:
        pending = lakes["pending"].table(topic)
        (plan,) = pending.instants("compaction", "requested")
        since, until = stretch(pending)
        assert since["instant"] < plan["instant"] < until["instant"]


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("topic", EXPECTED)
def test_varved_reads_the_expected_rows(kafka, lakes, topic, state):
    table = lakes[state].table(topic)
    table.assert_holds(json_lines(EXPECTED[topic].read_text()))
    assert table.offsets() == kafka.ends(topic)


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("topic", EXPECTED)
@pytest.mark.parametrize("reader", STOCK_READERS)
def test_stock_readers_read_the_expected_rows(lakes, judge, reader, topic, state):
    theirs = judge.result(reader, (topic, state))
    assert_same_rows(json_lines(EXPECTED[topic].read_text()), theirs)
    assert_same_rows(provenance(lakes[state].table(topic)), theirs)


def provenance(table):
    return (
        table.read("--meta").select(["_hoodie_record_key", "_hoodie_commit_time", "_hoodie_commit_seqno"]).to_pylist()
    )


@pytest.mark.parametrize("topic", EXPECTED)
def test_compaction_keeps_commit_times(lakes, topic):
    assert_same_rows(provenance(lakes["pending"].table(topic)), lakes["compacted"].table(topic).read("--meta"))


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("topic", WITH_HISTORY)
def test_time_travel_agrees_with_spark(lakes, judge, topic, state):
    table = lakes[state].table(topic)
    ours = table.listing("read", "--as-of", stretch(table)[0]["instant"])
    assert ours and ours != table.listing("read")
    assert_same_rows(ours, judge.result("spark", (topic, state, "as of")))


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("topic", WITH_HISTORY)
def test_a_pull_agrees_with_an_incremental_query_of_spark(lakes, judge, topic, state):
    table = lakes[state].table(topic)
    since, until = stretch(table)
    changes = table.listing("pull", "--since", since["instant"], "--until", until["instant"])
    upserts = [row for row in changes if row.pop("_change") == "upsert"]  # Spark shows no deletes
    assert upserts
    assert_same_rows(upserts, judge.result("spark", (topic, state, "between")))
