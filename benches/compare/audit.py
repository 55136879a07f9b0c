"""The scenarios with a source database: an audit beside `COPY`, and the changes with a source that is not needed."""

import subprocess
import time
from statistics import median

from bench import Bench
from report import Report
from rig import say
from varved import Lake, Run, binary
from workload import COLUMNS

TABLE = COLUMNS.replace("id string", "id uuid PRIMARY KEY").replace("string", "text").replace("double", "float8")
LARGE_SCALE = 10
MORE_ROWS = f"""
INSERT INTO orders
SELECT md5(id::text || copy)::uuid, {", ".join(column.split()[0] for column in COLUMNS.split(",")[1:])}
FROM orders, generate_series(2, {LARGE_SCALE}) copy"""


def psql(url: str, *statements: str, stdin: bytes | None = None) -> float:
    """Returns the seconds that the statements took. Their output is thrown away."""
    command = ["psql", "-Xq", "-v", "ON_ERROR_STOP=1", *(f"--command={statement}" for statement in statements), url]
    started = time.monotonic()
    subprocess.run(command, input=stdin, stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - started


def empty_source(bench: Bench) -> str:
    bench.rig.call("wipe", "postgres")
    url = bench.rig.start("postgres")
    psql(url, f"CREATE TABLE orders ({TABLE})")
    return url


def run_audit(report: Report, lake: Lake, url: str, *options: str) -> Run:
    """It fails unless the table then equals its source."""
    command = [binary(), "audit", lake.table, "--config", str(lake.folder / "varved.toml"), "--source", url, *options]
    with lake.start(command) as process:
        return report.record(process.finish())


def against_copy(bench: Bench, lake: Lake, url: str, rows: int) -> tuple[Run, float]:
    """Reports the median audit, and the seconds of the median `COPY`. They take turns."""
    psql(url, "VACUUM ANALYZE orders", "CHECKPOINT")
    pairs = [(psql(url, "COPY orders TO STDOUT"), run_audit(bench.report, lake, url)) for _ in range(bench.runs)]
    copy_seconds = median(seconds for seconds, _ in pairs)
    run = sorted((run for _, run in pairs), key=lambda run: run.seconds)[len(pairs) // 2]
    template = "{seconds:.2f} s, {peak_mib:.0f} MiB; `COPY` takes {copy_seconds:.2f} s"
    work = f"An audit of {rows:,} equal rows"
    bench.report.figure(work, template, seconds=run.seconds, peak_mib=run.peak_mib, copy_seconds=copy_seconds)
    return run, copy_seconds


def audit(bench: Bench) -> None:
    """`varved audit` of equal rows beside PostgreSQL's COPY, at the table's size and at ten times that"""
    stream, url, rows = bench.stream(bench.shape), empty_source(bench), bench.shape.rows
    lake = bench.copy("audit", stream)
    lake.configure(bench.keys(stream.shape, stream.topic))
    say(f"copying {rows:,} rows to PostgreSQL")
    csv = subprocess.check_output([binary(), "read", lake.table, "--format", "csv"])
    # The source holds its rows in the order of their making, which is not that of their keys.
    load = ["CREATE TEMPORARY TABLE sorted (LIKE orders)", "COPY sorted FROM STDIN (FORMAT csv, HEADER)"]
    psql(url, *load, "INSERT INTO orders SELECT * FROM sorted ORDER BY created_at", stdin=csv)
    small, copy_seconds = against_copy(bench, lake, url, rows)
    bench.report.at_least("An audit, against the speed of `COPY`", 1 / 3, copy_seconds / small.seconds)

    say(f"growing the source to {LARGE_SCALE * rows:,} rows")
    psql(url, "ALTER TABLE orders DROP CONSTRAINT orders_pkey", MORE_ROWS, "ALTER TABLE orders ADD PRIMARY KEY (id)")
    psql(url, "VACUUM ANALYZE orders")
    repair = run_audit(bench.report, lake, url, "--repair", "--settled")
    work = f"Repairing {(LARGE_SCALE - 1) * rows:,} missing rows"
    bench.report.figure(work, "{seconds:.1f} s, {peak_mib:.0f} MiB", seconds=repair.seconds, peak_mib=repair.peak_mib)
    subprocess.run([binary(), "compact", lake.table], check=True)
    large, _ = against_copy(bench, lake, url, LARGE_SCALE * rows)
    bench.report.at_least("The memory of the small audit, against the large one's", 1, small.peak_mib / large.peak_mib)


def source(bench: Bench) -> None:
    """the changes with a `[source]` that no record gives cause to ask"""
    run = bench.changes("source", bench.stream(bench.shape), {"source": empty_source(bench)})
    work = "The changes with an idle `[source]`"
    bench.report.speed(work, bench.shape.changes, run)
    bench.report.at_least(f"{work}, against the headline", 1, bench.share_of_headline(bench.shape.changes, run))
