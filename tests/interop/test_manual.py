"""The manual's commands and programs, as written.

`cargo run -- X` runs as `varved X`. The other cargo commands are left to `tests/install` and `.ci/run`.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import pytest

from harness import DEADLINE_S, RIG, Lake

ROOT = RIG.parents[1]
CARGO = {"cargo install --locked --path .", "cargo test"}


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.M | re.S)
    assert found, f"{page} has no {language}"
    return found


class Clone:
    """A folder with the project's files, and varved on the path."""

    def __init__(self, folder):
        self.folder = folder
        for name in "config", "docker", "tests":
            (folder / name).symlink_to(ROOT / name)
        binaries = os.path.dirname(os.environ["VARVED_BIN"])
        self.environment = {name: value for name, value in Lake(folder).environment.items() if name != "VARVED_LOG"} | {
            "PATH": f"{binaries}:{os.environ['PATH']}",
            "VARVED_RIG": os.environ["VARVED_RIG"],
            "VARVED_RIG_STATE": f"{os.environ['VARVED_RIG_STATE']}/manual",
        }

    def run(self, *command):
        """Returns its stdout, and ends whatever it has left running."""
        options = {"cwd": self.folder, "env": self.environment, "start_new_session": True}
        with (self.folder / "stdout").open("w+") as out, subprocess.Popen(command, stdout=out, **options) as process:
            try:
                assert process.wait(3 * DEADLINE_S) == 0, command
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            out.seek(0)
            return out.read()

    def follow(self, page):
        script = re.sub(r"^cargo run -- ", "varved ", "".join(blocks(page, "sh")), flags=re.M)
        lines = [line for line in script.splitlines() if line not in CARGO]
        return self.run("bash", "-euo", "pipefail", "-c", "\n".join(lines))


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)


def test_the_readme(clone):
    shown = clone.follow("README.md")
    assert "deltacommit" in shown and "count(*)" in shown
    (clone.folder / "varved.toml").write_text(*blocks("README.md", "toml"))
    clone.run("varved", "validate", "--config", "varved.toml", "--offline")


def test_the_quick_start(clone):
    try:
        shown = clone.follow("docs/guides/quickstart.md")
    finally:
        clone.run("env", "VARVED_RIG_PORT_BASE=9000", RIG / "rig", "wipe", "all")
    assert re.search(r"^shipped +19\.90$", shown, re.M)
    assert 'varved_records_total{table="shop_public_orders"}' in shown
    assert "ada@example.com" in shown and "0000-0001" not in shown
    assert "ERROR" not in (clone.folder / "varved.log").read_text()


@pytest.mark.parametrize("module", ["pyspark", "hudi", "duckdb"])
def test_a_reader_counts_the_rows(clone, module):
    clone.run("varved", "demo", "--dir", "demo")
    rows = clone.run("varved", "read", "demo/shop_public_orders", "--format", "jsonl").splitlines()
    programs = blocks("docs/guides/reading.md", "python")
    [program] = [block for block in programs if re.search(rf"^\w+ {module}", block, re.M)]
    (clone.folder / "program.py").write_text(program)
    runner = [sys.executable]
    if module == "pyspark":
        bundle = subprocess.check_output([RIG / "judge.py", "--print-bundle"], text=True).strip()
        runner = json.loads(subprocess.check_output([RIG / "spark.py", "submit"]))
        runner += ["--driver-class-path", bundle]
        runner += ["--conf", "spark.serializer=org.apache.spark.serializer.KryoSerializer"]
    assert str(len(rows)) in clone.run(*runner, "program.py").splitlines()
