"""Runs a peer over a whole topic, and checks its table."""

import filecmp
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bench import Bench, Stream
from digest import Digest, Failure
from rig import HERE, say


@dataclass
class PeerRun:
    # The records and seconds of each batch.
    batches: list[tuple[int, float]]
    peak_mib: float

    def seconds_after(self, skipped: int) -> float:
        """The time for all but the first records, so without start-up and warm-up. A batch that has both is shared."""
        total = 0.0
        for records, seconds in self.batches:
            if records > skipped:
                total += seconds * (records - skipped) / records
            skipped = max(0, skipped - records)
        return total


def jars(engine: str) -> str:
    """Installs what `<engine>-pom.xml` lists, and returns the paths with commas between them."""
    pom = HERE / f"{engine}-pom.xml"
    folder = Path(os.environ["VARVED_RIG"]).resolve() / f"compare-{engine}-jars"
    # The copy of the list marks a finished install of those versions.
    if not (folder / pom.name).exists() or not filecmp.cmp(pom, folder / pom.name, shallow=False):
        say(f"installing the jars for {engine} in {folder}")
        shutil.rmtree(folder, ignore_errors=True)
        options = [f"-DoutputDirectory={folder}", f"-DmarkersDirectory={folder}/markers", "-DincludeScope=runtime"]
        goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
        subprocess.run(["mvn", "-B", "-q", "-f", str(pom), *options, goal], stdout=sys.stderr, check=True)
        shutil.copy(pom, folder)
    return ",".join(map(str, sorted(folder.glob("*.jar"))))


def run(bench: Bench, script: str, stream: Stream, batch: int, *more: str) -> PeerRun:
    say(f"{script} on {stream.topic}")
    folder = bench.rig.folder(f"runs/{script}-{stream.topic}")
    command = [sys.executable, str(HERE / f"{script}.py"), str(folder / "orders"), "--brokers", bench.brokers]
    command += ["--topic", stream.topic, "--batch", str(batch), *more]
    os.sync()
    with (folder / "out").open("w") as out, (folder / "log").open("w") as log:
        peer = subprocess.Popen(command, cwd=folder, stdout=out, stderr=log, start_new_session=True)
        try:
            peer.wait()
        finally:
            # A JVM is in the peer's process group, and outlives it.
            with suppress(ProcessLookupError):
                os.killpg(peer.pid, signal.SIGKILL)
    results = [line for line in (folder / "out").read_text().splitlines() if line.startswith('{"batches"')]
    if not results:
        raise Failure(f"{script} ended with {peer.returncode}; its log ends:\n{(folder / 'log').read_text()[-1500:]}")
    result = json.loads(results[0])
    stream.after_changes.check(Digest(**result["digest"]), f"the table of {script}")
    return PeerRun(result["batches"], result["peak_mib"])


def hudi(bench: Bench, stream: Stream, batch: int) -> PeerRun:
    return run(bench, "spark_hudi", stream, batch, "--jars", jars("spark"))


def delta(bench: Bench, stream: Stream, batch: int) -> PeerRun:
    return run(bench, "delta_merge", stream, batch)


def paimon(bench: Bench, stream: Stream, batch: int) -> PeerRun:
    return run(bench, "flink_paimon", stream, batch, "--jars", jars("flink"))
