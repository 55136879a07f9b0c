"""Random tables, writes, migrations and faults end in tables equal to their sources, with no command typed.

README.md has the variables that choose the seeds, and that keep the servers and the lake.
"""

import os
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from harness import Lake, rig
from migrations.runner import Round

# A short script on PostgreSQL, with history, a renamed enum label, a volatile default and quick faults.
DEFAULT_SEED = "6024"
ROUND_SIZE = 25


def rounds():
    """`7` is one seed, and `0..50` is two rounds, of 0 to 24 and 25 to 49."""
    first, _, end = os.environ.get("VARVED_SEEDS", DEFAULT_SEED).partition("..")
    seeds = range(int(first), int(end or int(first) + 1))
    assert seeds, "VARVED_SEEDS names no seed"
    return [seeds[start : start + ROUND_SIZE] for start in range(0, len(seeds), ROUND_SIZE)]


def spelled(seeds):
    return f"{seeds.start}..{seeds.stop}"


@pytest.fixture(scope="module")
def servers():
    """The rounds start what they need, and share it."""
    yield
    if not os.environ.get("VARVED_KEEP_SERVERS"):
        rig("kill", "connect")
        for service in ["postgres", "mysql"]:
            rig("wipe", service)


@pytest.fixture
def folder(seeds, tmp_path):
    if not (kept := os.environ.get("VARVED_KEEP_LAKE")):
        return tmp_path
    Path(kept).mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f"seeds-{seeds.start}-", dir=kept)).resolve()


@pytest.mark.parametrize("seeds", rounds(), ids=spelled)
def test_every_table_ends_equal_to_its_source(seeds, kafka, servers, folder, report):
    started = time.monotonic()
    with closing(Round(seeds, Lake(folder, kafka.address), kafka)) as round_:
        problems = round_.play()
    failed = sorted(problems, key=lambda script: script.seed)
    summary = f"{len(failed)} of {len(seeds)} seeds failed {[script.seed for script in failed]}"
    report(f"{summary}, in {time.monotonic() - started:.0f} s; the lake, logs and scripts are in {folder}")
    if failed:
        details = [round_.describe(script, problems[script]) for script in failed]
        pytest.fail("\n".join([f"{summary}. Repeat with VARVED_SEEDS={spelled(seeds)}", *details]), pytrace=False)
