"""The scenario of a steady stream, timed from produce until a follower has pulled each change."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import median, quantiles

import peers
import topics
from bench import Bench
from digest import Digest, Failure
from varved import WAIT_S, Lake, environment
from workload import Event, Orders, Shape

RATE = 10_000
SMALL_ROWS, SMALL_COMMIT, SMALL_COMMITS = 20_000, 1000, 10
# Where the follower prints these columns, after `_change` and `_hoodie_commit_time`.
ID, AMOUNT, NOTE, UPDATED_AT = 2, 6, 11, 13
# Pieces of the follower's output, with the microsecond at which each arrived.
Output = list[tuple[int, bytes]]


def now_us() -> int:
    return time.time_ns() // 1000


@contextmanager
def following(lake: Lake) -> Iterator[Output]:
    """Runs the follower, from when it has pulled the snapshot. Its output is only parsed later, to spare the cores."""
    output: Output = []
    caught_up = threading.Event()

    def collect(pipe: int) -> None:
        while piece := os.read(pipe, 1 << 20):
            output.append((now_us(), piece))
            if not caught_up.is_set() and b"cursor " in b"".join(piece for _, piece in output[-2:]):
                caught_up.set()

    command = [os.environ["VARVED_FOLLOW"], lake.table]
    with subprocess.Popen(command, env=environment({}), stdout=subprocess.PIPE) as follower:
        assert follower.stdout
        collector = threading.Thread(target=collect, args=[follower.stdout.fileno()])
        collector.start()
        try:
            if not caught_up.wait(WAIT_S):
                raise Failure("the follower did not pull the snapshot")
            yield output
            if follower.poll() is not None:
                raise Failure(f"the follower ended with {follower.returncode}")
        finally:
            follower.kill()
            collector.join()


def paced(shards: list[Orders], changes: int, began: list[float]) -> Iterator[tuple[int, Event]]:
    """The changes at a steady rate, each with the time in `updated_at`. `began` gets the time of the first."""
    events, start = [orders.changes() for orders in shards], time.monotonic()
    began.append(start)
    for number in range(changes):
        if start + number / RATE > time.monotonic():
            time.sleep(0.001)
        shard = number % len(shards)
        shards[shard].now_us = now_us()
        yield shard, next(events[shard])


def replay(output: Output) -> tuple[list[float], Digest]:
    """The seconds from produce to the end of its pull for each upsert, and what the pulls add up to."""
    rows: dict[bytes, tuple[int, int]] = {}
    stamps: list[int] = []
    delays: list[float] = []
    rest, is_snapshot = b"", True
    for arrived, piece in output:
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            cells = line.split(b"\t")
            if cells[0] == b"upsert":
                rows[cells[ID]] = int(cells[AMOUNT]), int(cells[NOTE][-6:], 16)
                stamps.append(int(cells[UPDATED_AT]))
            elif cells[0] == b"delete":
                rows.pop(cells[ID], None)
            else:
                delays += [] if is_snapshot else [(arrived - stamp) / 1e6 for stamp in stamps]
                stamps, is_snapshot = [], False
    digest = Digest()
    for key, (amount, note_tail) in rows.items():
        digest.count(1, key.decode(), amount, note_tail)
    return delays, digest


def wait_until_quiet(output: Output) -> None:
    seen = -1
    while seen < len(output):
        seen = len(output)
        time.sleep(3)


def hudi_small_commit(bench: Bench) -> float:
    shape = Shape(SMALL_ROWS, SMALL_COMMIT * SMALL_COMMITS, bench.shape.seed)
    # The snapshot's commits warm the JVM up, and the last commit is not a full one.
    batches = peers.hudi(bench, bench.stream(shape), SMALL_COMMIT).batches[-SMALL_COMMITS - 1 : -1]
    times = [seconds for _, seconds in batches]
    work = f"Hudi on Spark, a commit of {SMALL_COMMIT:,} records on {SMALL_ROWS:,} rows"
    bench.report.figure(
        work, "median {median:.2f} s, fastest {fastest:.2f} s", median=median(times), fastest=min(times)
    )
    return median(times)


def latency(bench: Bench) -> None:
    """from produce to a follower's pull, at 10,000 changes a second"""
    shape, topic = replace(bench.shape, changes=RATE * bench.latency_seconds), "latency"
    lake, keys = bench.lake("latency", shape), bench.keys(shape, topic)
    loaded = bench.snapshot(shape, topic)
    bench.catch_up(lake, keys, loaded)

    shards = [Orders(shape, shard, topics.SHARDS) for shard in range(topics.SHARDS)]
    keys |= {"commit_interval": "250ms", "commit_records": None, "compact_after_commits": None}
    with following(lake) as output, lake.start(lake.configure(keys)) as daemon:
        daemon.wait_for("reading ")
        time.sleep(1)
        began: list[float] = []
        topics.send(bench.brokers, topic, shape.encoding, paced(shards, shape.changes, began), linger_ms=5)
        rate = shape.changes / (time.monotonic() - began[0])
        wait_until_quiet(output)
        daemon.send(signal.SIGTERM)
        run = bench.report.record(daemon.finish())

    expected = sum((orders.digest for orders in shards), loaded)
    delays, pulled = replay(output)
    lake.check(expected)
    expected.check(pulled, "the follower")
    percentiles = quantiles(delays, n=100, method="inclusive")
    bench.report.figure(
        f"From produce to a follower's pull, on {shape.rows:,} rows",
        "p50 {p50_ms:,.0f} ms, p99 {p99_ms:,.0f} ms, worst {worst_ms:,.0f} ms at {per_second:,.0f} changes/s: "
        "{cpu_seconds:.1f} CPU s, {peak_mib:.0f} MiB, {commits} commits, {compactions} compactions",
        p50_ms=percentiles[49] * 1000,
        p99_ms=percentiles[98] * 1000,
        worst_ms=max(delays) * 1000,
        per_second=rate,
        cpu_seconds=run.cpu_seconds,
        peak_mib=run.peak_mib,
        commits=len(run.commits),
        compactions=run.compactions,
    )
    if bench.with_peers:
        work = f"From produce to a follower's pull at {RATE:,} changes/s, p99"
        bench.report.under(work, "half of one small commit by Hudi", hudi_small_commit(bench) / 2, percentiles[98])
