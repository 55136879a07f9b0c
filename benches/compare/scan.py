"""The scenario of a full scan, on a table whose every file group has logs."""

import json
import subprocess
import sys
from statistics import median

from bench import Bench
from digest import Digest, Failure
from peers import jars
from rig import HERE, say
from varved import binary


def scan(bench: Bench) -> None:
    """a full scan with logs outstanding, beside Spark and hudi-rs"""
    report, stream = bench.report, bench.stream(bench.shape)
    lake, expected = bench.copy("scan", stream), stream.after_changes
    bench.catch_up(lake, bench.keys(stream.shape, stream.topic) | {"compact_after_commits": 0}, expected)
    slices = lake.listing("files")
    if not all(one["log_files"] for one in slices):
        raise Failure(f"a file group of {lake.table} has no log")
    work = f"Scanning {expected.rows:,} rows in {len(slices)} file group(s)"

    runs, name = [], lake.table.rsplit("/", 1)[1]
    for _ in range(bench.runs):
        with lake.start([binary(), "sql", "-w", lake.warehouse, "--format", "arrow", f"SELECT * FROM {name}"]) as query:
            runs.append(query.finish())
    ours, peak_mib = median(run.seconds for run in runs), max(run.peak_mib for run in runs)
    report.figure(f"{work}: varved", "{seconds:.2f} s, {peak_mib:.0f} MiB", seconds=ours, peak_mib=peak_mib)

    for reader in ["spark", "hudi-rs"] * bench.with_peers:
        say(f"{reader} scans {lake.table}")
        command = [sys.executable, str(HERE / "stock_scan.py"), reader, lake.table, str(bench.runs), jars("spark")]
        folder = bench.rig.folder(f"runs/scan-{reader}")
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise Failure(f"{reader} ended with {done.returncode}; its log ends:\n{done.stderr[-1500:]}")
        result = json.loads(done.stdout.splitlines()[-1])
        expected.check(Digest(**result["digest"]), f"the scan of {reader}")
        report.figure(f"{work}: {reader}", "{seconds:.2f} s", seconds=median(result["seconds"]))
        report.at_least(f"A full scan with logs outstanding, against {reader}", 1, median(result["seconds"]) / ours)
