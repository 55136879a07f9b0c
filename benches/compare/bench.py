"""What the scenarios share: streams with their loaded tables, and timed runs from a copy of such a table."""

import hashlib
import json
import os
import shlex
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import registry
import topics
from digest import Digest
from report import Report
from rig import Rig, say
from varved import Keys, Lake, Run, binary
from workload import COLUMNS, OTHER_FORMATS, Shape

COMPACT_AFTER_COMMITS = 5


def median(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


@dataclass
class Stream:
    """A topic that holds a snapshot and then changes, and a warehouse that varved loaded between the two."""

    shape: Shape
    topic: str
    loaded: Path
    after_snapshot: Digest
    after_changes: Digest
    # The run that loaded it, unless that was in an earlier benchmark.
    load: Run | None


@dataclass
class Bench:
    rig: Rig
    shape: Shape
    commit_records: int
    runs: int
    latency_seconds: int
    with_peers: bool
    reload: bool

    def __post_init__(self) -> None:
        self.brokers = self.rig.start("kafka")
        self.registry_port = self.rig.port_base + registry.PORT_OFFSET
        self.report = Report({**asdict(self.shape), "commit_records": self.commit_records, "runs": self.runs})
        self.streams: dict[Shape, Stream] = {}
        self.baseline_run: Run | None = None
        with open(binary(), "rb") as file:
            self.build = hashlib.file_digest(file, "sha1").hexdigest()

    def lake(self, label: str, shape: Shape) -> Lake:
        lake = Lake(label, self.rig.folder(f"runs/{label}"), self.brokers)
        if kind := registry.KINDS.get(shape.encoding):
            lake.registry = {"kind": kind, "url": f"http://127.0.0.1:{self.registry_port}"}
        if kind == "glue":
            lake.registry["region"] = registry.GLUE_LOGIN["region"]
            lake.storage = dict(registry.GLUE_LOGIN)
        return lake

    def keys(self, shape: Shape, topic: str) -> dict[str, object]:
        return {
            "topic": topic,
            "format": shape.encoding if shape.encoding in OTHER_FORMATS else None,
            "columns": COLUMNS if shape.encoding in ("json", "transactions", "maxwell") else None,
            "ordering_field": "updated_at" if shape.is_ordered else None,
            "history": shape.has_history or None,
            "group": "shop" if shape.has_transactions else None,
            "transaction_topic": shape.transaction_topic if shape.has_transactions else None,
            "partition_by": ["region"] if shape.regions != self.shape.regions else None,
            "commit_records": self.commit_records,
            "compact_after_commits": COMPACT_AFTER_COMMITS,
        }

    def catch_up(self, lake: Lake, keys: Keys, expected: Digest, cores: int | None = None) -> Run:
        """Times `run --until-caught-up`, and checks the table."""
        cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
        pinned = ["taskset", "--cpu-list", cpus] if cores else []
        with lake.start([*pinned, *lake.configure(keys), "--until-caught-up"]) as process:
            run = self.report.record(process.finish())
        lake.check(expected)
        return run

    def snapshot(self, shape: Shape, topic: str) -> Digest:
        say(f"producing {shape.rows:,} rows to {topic}")
        topics.recreate(self.brokers, topic)
        if shape.has_transactions:
            topics.recreate(self.brokers, shape.transaction_topic, partitions=1)
        return topics.fill(self.brokers, topic, shape, "snapshot")

    def stream(self, shape: Shape) -> Stream:
        if shape not in self.streams:
            self.streams[shape] = self.kept_stream(shape) or self.new_stream(shape)
        return self.streams[shape]

    def kept_stream(self, shape: Shape) -> Stream | None:
        folder = self.rig.scratch / "streams" / shape.name
        if self.reload or not (folder / "stream.json").exists():
            return None
        kept = json.loads((folder / "stream.json").read_text())
        if kept["build"] != self.build:
            self.report.notes.append(f"Another build of varved loaded the table of {shape.name}; --reload redoes it.")
        return Stream(shape, shape.topic, folder / "lake", Digest(**kept["snapshot"]), Digest(**kept["changes"]), None)

    def new_stream(self, shape: Shape) -> Stream:
        folder, topic = self.rig.folder(f"streams/{shape.name}"), shape.topic
        after_snapshot = self.snapshot(shape, topic)
        lake = self.lake(f"load-{shape.name}", shape)
        load = self.catch_up(lake, self.keys(shape, topic), after_snapshot)
        shutil.move(lake.warehouse, folder / "lake")
        say(f"producing {shape.changes:,} changes to {topic}")
        after_changes = after_snapshot + topics.fill(self.brokers, topic, shape, "changes")
        if shape.has_transactions:
            topics.fill_transactions(self.brokers, shape)
        kept = {"build": self.build, "snapshot": asdict(after_snapshot), "changes": asdict(after_changes)}
        (folder / "stream.json").write_text(json.dumps(kept))
        return Stream(shape, topic, folder / "lake", after_snapshot, after_changes, load)

    def snapshot_only(self, shape: Shape) -> tuple[str, Digest]:
        """A topic that never gets the changes, and what it makes a table hold."""
        topic = f"snapshot-{replace(shape, changes=0).name}"
        kept = self.rig.scratch / f"{topic}.json"
        if not kept.exists():
            kept.write_text(json.dumps(asdict(self.snapshot(shape, topic))))
        return topic, Digest(**json.loads(kept.read_text()))

    def first_load(self, stream: Stream) -> Run:
        """Always a run of this build. A kept topic already has its changes, so then a twin without them serves."""
        if not stream.load:
            topic, expected = self.snapshot_only(stream.shape)
            lake = self.lake(f"load-{stream.shape.name}", stream.shape)
            stream.load = self.catch_up(lake, self.keys(stream.shape, topic), expected)
        return stream.load

    def copy(self, label: str, stream: Stream) -> Lake:
        lake = self.lake(label, stream.shape)
        say(f"{label}: {shlex.join(['cp', '-a', str(stream.loaded), lake.warehouse])}")
        shutil.copytree(stream.loaded, lake.warehouse)
        return lake

    def changes(self, label: str, stream: Stream, more_keys: Keys | None = None, cores: int | None = None) -> Run:
        """The median run over the changes, each from a copy of the loaded table."""
        keys = {**self.keys(stream.shape, stream.topic), **(more_keys or {})}
        return median([self.changes_once(label, stream, keys, cores) for _ in range(self.runs)])

    def changes_once(self, label: str, stream: Stream, keys: Keys, cores: int | None = None) -> Run:
        return self.catch_up(self.copy(label, stream), keys, stream.after_changes, cores)

    def changes_in_turns(self, streams: dict[str, Stream]) -> dict[str, Run]:
        """The median run of each stream. They take turns, so that a drift in the machine's speed affects all alike."""
        done: dict[str, list[Run]] = {label: [] for label in streams}
        for _ in range(self.runs):
            for label, stream in streams.items():
                done[label].append(self.changes_once(label, stream, self.keys(stream.shape, stream.topic)))
        return {label: median(runs) for label, runs in done.items()}

    def baseline(self) -> Run:
        """The headline run, which other scenarios are held against."""
        self.baseline_run = self.baseline_run or self.changes("headline", self.stream(self.shape))
        return self.baseline_run

    def share_of_headline(self, changes: int, run: Run) -> float:
        return (changes / run.seconds) / (self.shape.changes / self.baseline().seconds)
