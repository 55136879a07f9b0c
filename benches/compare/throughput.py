"""The scenarios that time the changes: against the peers, in other encodings, and in other shapes."""

from dataclasses import replace

import peers
from bench import Bench
from registry import Registry
from report import Engine
from rig import serve
from workload import TOAST_BYTES

PEERS = {"Hudi on Spark": (peers.hudi, 20), "delta-rs": (peers.delta, 5)}
TABLE_PARTITIONS = 1000
# TOAST rows are ten times the size, so that scenario divides the rows, changes and commits by this.
TOAST_SCALE = 5


def headline(bench: Bench) -> None:
    """varved, Hudi on Spark and delta-rs on one topic"""
    report, shape, stream = bench.report, bench.shape, bench.stream(bench.shape)
    report.speed("The first load", shape.rows, bench.first_load(stream), "rows")
    own = bench.baseline()
    report.speed("The changes", shape.changes, own)
    report.engines.append(Engine("varved", shape.changes / own.seconds, own.peak_mib))
    for name, (run, goal) in PEERS.items() if bench.with_peers else []:
        peer = run(bench, stream, bench.commit_records)
        seconds = peer.seconds_after(shape.rows)
        report.engines.append(Engine(name, shape.changes / seconds, peer.peak_mib))
        report.at_least(f"The changes, against {name}", goal, seconds / own.seconds)


def encoded(bench: Bench, encoding: str, work: str, goal: float) -> None:
    run = bench.changes(encoding, bench.stream(replace(bench.shape, encoding=encoding)))
    bench.report.speed(work, bench.shape.changes, run)
    bench.report.at_least(f"{work}, against plain JSON", goal, bench.baseline().seconds / run.seconds)


def schemas(bench: Bench) -> None:
    """the same changes with Connect schemas in the messages"""
    encoded(bench, "schemas", "The changes with schemas", 0.5)


def avro(bench: Bench) -> None:
    """the same changes in Confluent-framed Avro"""
    with serve(Registry, bench.registry_port):
        encoded(bench, "avro", "The changes in Avro", 1)


def cores(bench: Bench) -> None:
    """varved pinned to one core, and to two"""
    for count, work in [(1, "The changes on one core"), (2, "The changes on two cores")]:
        run = bench.changes(f"cores-{count}", bench.stream(bench.shape), cores=count)
        bench.report.speed(work, bench.shape.changes, run)


def toast(bench: Bench) -> None:
    """every update needs a large column from its old row"""
    rows, changes = bench.shape.rows // TOAST_SCALE, bench.shape.changes // TOAST_SCALE
    stream = bench.stream(replace(bench.shape, rows=rows, changes=changes, toast=True))
    run = bench.changes("toast", stream, runs=1, commit_records=bench.commit_records // TOAST_SCALE)
    work = f"{changes:,} changes on {rows:,} rows, each update without its {TOAST_BYTES:,}-byte column (TOAST)"
    bench.report.speed(work, changes, run)


def partitions(bench: Bench) -> None:
    """a table of 1,000 partitions"""
    run = bench.changes("partitions", bench.stream(replace(bench.shape, regions=TABLE_PARTITIONS)), runs=1)
    bench.report.speed(f"The changes on {TABLE_PARTITIONS:,} partitions", bench.shape.changes, run)
