"""The scenario of a table that small commits of inserts grow to many file groups."""

from dataclasses import replace

from bench import Bench
from digest import Failure

GROUPS, COMMITS = 1000, 200
# Groups split when they are full, and are then partly empty. This size for each row makes about GROUPS of them.
ROW_BYTES = 290


def groups(bench: Bench) -> None:
    """filters probed for each key, as the file groups grow to 1,000"""
    shape = replace(bench.shape, rows=bench.shape.rows // 5)
    topic, expected = bench.snapshot_only(shape)
    lake = bench.lake("groups", shape)
    keys = bench.keys(shape, topic) | {
        "commit_records": max(1, shape.rows // COMMITS),
        "compact_after_commits": 0,
        "file_group_size": f"{ROW_BYTES * max(1, shape.rows // GROUPS)}B",
    }
    run = bench.catch_up(lake, keys, expected)

    # Without compaction a group's base file is as old as the group.
    births = [file["base_instant"] for file in lake.listing("files")]
    instants = [row["instant"] for row in lake.listing("timeline") if row["upserts"]]
    commits = [commit for commit in run.commits if commit["records"]]
    if len(commits) != len(instants):
        raise Failure(f"the log has {len(commits)} commits, and the timeline {len(instants)}")
    found = [sum(birth < instant for birth in births) for instant in instants]
    bench.report.speed(f"{shape.rows:,} inserts into {len(births):,} file groups", shape.rows, run, "rows")
    for target in [GROUPS // 100, GROUPS // 10, GROUPS // 2, GROUPS]:
        nearest = min(range(len(commits)), key=lambda number: abs(found[number] - target))
        commit = commits[nearest]
        bench.report.figure(
            f"A commit of {commit['records']:,} inserts on {found[nearest]:,} file groups",
            "{probes_per_key:,.1f} filters probed per key, {elapsed_ms} ms",
            probes_per_key=commit["probes"] / commit["records"],
            elapsed_ms=commit["elapsed_ms"],
        )
