"""The scenarios that time the changes: against the peers, in other encodings, and in other shapes."""

from dataclasses import replace

import peers
from bench import Bench
from registry import Registry
from report import Engine
from rig import serve
from workload import TOAST_BYTES, TRANSACTION_CHANGES, Shape

PEERS = {"Hudi on Spark": (peers.hudi, 20), "delta-rs": (peers.delta, 5), "Paimon on Flink": (peers.paimon, 3)}
FORMATS = {
    "protobuf": "Protobuf",
    "json-schema": "JSON Schema",
    "glue": "Avro from AWS Glue's registry",
    "canal": "Canal's JSON",
    "maxwell": "Maxwell's JSON",
}
TABLE_PARTITIONS = 1000
# TOAST rows are ten times the size, so that scenario divides the rows, changes and commits by this.
TOAST_SCALE = 5


def headline(bench: Bench) -> None:
    """varved, Hudi on Spark, delta-rs and Paimon on Flink on one topic"""
    report, shape, stream = bench.report, bench.shape, bench.stream(bench.shape)
    report.speed("The first load", shape.rows, bench.first_load(stream), "rows")
    own = bench.baseline()
    report.speed("The changes", shape.changes, own)
    uncompacted = bench.changes("uncompacted", stream, {"compact_after_commits": 0})
    report.speed("The changes with compaction off", shape.changes, uncompacted)
    report.engines.append(Engine("varved", shape.changes / own.seconds, own.peak_mib))
    for name, (run, goal) in PEERS.items() if bench.with_peers else []:
        peer = run(bench, stream, bench.commit_records)
        seconds = peer.seconds_after(shape.rows)
        report.engines.append(Engine(name, shape.changes / seconds, peer.peak_mib))
        report.at_least(f"The changes, against {name}", goal, seconds / own.seconds)


def against_headline(bench: Bench, label: str, shape: Shape, work: str, goal: float, **keys: object) -> None:
    """Times the changes of another shape, and holds their rate against the headline's."""
    run = bench.changes(label, bench.stream(shape), keys)
    bench.report.speed(work, shape.changes, run)
    bench.report.at_least(f"{work}, against the headline", goal, bench.share_of_headline(shape.changes, run))


def schemas(bench: Bench) -> None:
    """the same changes with Connect schemas in the messages"""
    against_headline(bench, "schemas", replace(bench.shape, encoding="schemas"), "The changes with schemas", 0.5)


def avro(bench: Bench) -> None:
    """the same changes in Confluent-framed Avro"""
    with serve(Registry, bench.registry_port):
        against_headline(bench, "avro", replace(bench.shape, encoding="avro"), "The changes in Avro", 1)


def formats(bench: Bench) -> None:
    """the same changes in Protobuf, JSON Schema, Glue-framed Avro, and Canal's and Maxwell's JSON"""
    with serve(Registry, bench.registry_port):
        streams = {encoding: bench.stream(replace(bench.shape, encoding=encoding)) for encoding in FORMATS}
        runs = bench.changes_in_turns({"headline": bench.stream(bench.shape)} | streams)
    bench.report.speed(
        "The changes in Debezium's JSON, in turns with the others", bench.shape.changes, runs["headline"]
    )
    for encoding, name in FORMATS.items():
        work = f"The changes in {name}"
        bench.report.speed(work, bench.shape.changes, runs[encoding])
        bench.report.at_least(f"{work}, against the headline", 0.7, runs["headline"].seconds / runs[encoding].seconds)


def cores(bench: Bench) -> None:
    """varved pinned to one core, and to two"""
    one, two = (bench.changes(f"cores-{count}", bench.stream(bench.shape), cores=count) for count in [1, 2])
    bench.report.speed("The changes on one core", bench.shape.changes, one)
    bench.report.speed("The changes on two cores", bench.shape.changes, two)
    bench.report.at_least("Two cores against one", 1.8, one.seconds / two.seconds)


def toast(bench: Bench) -> None:
    """every update needs a large column from its old row"""
    rows, changes = bench.shape.rows // TOAST_SCALE, bench.shape.changes // TOAST_SCALE
    shape = replace(bench.shape, rows=rows, changes=changes, toast=True)
    work = f"{changes:,} changes on {rows:,} rows, each update without its {TOAST_BYTES:,}-byte column (TOAST)"
    against_headline(bench, "toast", shape, work, 1 / 6, commit_records=bench.commit_records // TOAST_SCALE)


def partitions(bench: Bench) -> None:
    """a table of 1,000 partitions"""
    work = f"The changes on {TABLE_PARTITIONS:,} partitions"
    against_headline(bench, "partitions", replace(bench.shape, regions=TABLE_PARTITIONS), work, 0.8)


def ordering(bench: Bench) -> None:
    """a table with `ordering_field`, so that every change is compared with its stored row"""
    against_headline(bench, "ordering", replace(bench.shape, is_ordered=True), "The changes with `ordering_field`", 0.5)


def transactions(bench: Bench) -> None:
    """a table in a `group`, which commits only whole transactions of the source"""
    work = f"The changes in a `group`, {TRANSACTION_CHANGES} to a transaction"
    against_headline(bench, "transactions", replace(bench.shape, encoding="transactions"), work, 0.8)


def history(bench: Bench) -> None:
    """a table with `history`, so that every change also ends one version and begins another"""
    against_headline(bench, "history", replace(bench.shape, has_history=True), "The changes with `history`", 0.4)
