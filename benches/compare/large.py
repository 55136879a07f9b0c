"""The scenario of a table with ten times the rows."""

import signal
from dataclasses import replace
from statistics import median

from bench import Bench, Stream
from digest import Failure

SCALE = 10
# By default a file group is compacted once it has 32 logs, so four times the headline's 10 commits include that.
CHANGES_SCALE = 4


def large(bench: Bench) -> None:
    """ten times the rows: the load, changes with default compaction, a whole compaction and a restart"""
    report, changes, rows = bench.report, CHANGES_SCALE * bench.shape.changes, SCALE * bench.shape.rows
    stream = bench.stream(replace(bench.shape, rows=rows, changes=changes))
    report.speed(f"The first load of {rows:,} rows", rows, bench.first_load(stream), "rows")

    run = bench.changes("large", stream, {"compact_after_commits": None})
    if not run.compactions:
        raise Failure("the changes were too few to include a compaction")
    work = f"{changes:,} changes on {rows:,} rows, with default compaction"
    report.speed(work, changes, run)
    report.at_least(f"{work}, against the headline", 0.5, bench.share_of_headline(changes, run))

    restart_and_compact(bench, stream)


def restart_and_compact(bench: Bench, stream: Stream) -> None:
    report, lake = bench.report, bench.copy("large-restart", stream)
    keys = bench.keys(stream.shape, stream.topic) | {"compact_after_commits": 0}
    reads, restarts = [], []
    for _ in range(bench.runs):
        with lake.start(lake.read_command()) as reader:
            reads.append(reader.finish())
    # Small commits, so that the time is that of starting. Each start but the first follows a crash.
    for _ in range(bench.runs):
        with lake.start(lake.configure(keys | {"commit_records": bench.commit_records // 100})) as daemon:
            restarts.append(daemon.wait_for(" committed "))
            daemon.send(signal.SIGKILL)
            report.record(daemon.finish(-signal.SIGKILL))
    read_s, read_mib = median(run.seconds for run in reads), max(run.peak_mib for run in reads)
    report.figure(
        f"Reading {stream.shape.rows:,} rows", "{seconds:.2f} s, {peak_mib:.0f} MiB", seconds=read_s, peak_mib=read_mib
    )
    work = f"Restart on {stream.shape.rows:,} rows, until the first commit"
    report.under(work, "a tenth of the time to read them", read_s / 10, median(restarts))

    # The rest of the changes give every file group logs to compact.
    bench.catch_up(lake, keys, stream.after_changes)
    lake.label = "large-compaction"
    run = bench.catch_up(lake, keys | {"compact_after_commits": 1}, stream.after_changes)
    if any(file["log_files"] for file in lake.listing("files")):
        raise Failure(f"{lake.table} still has logs after its compaction")
    report.speed(f"Compacting {stream.after_changes.rows:,} rows", stream.after_changes.rows, run, "rows")
