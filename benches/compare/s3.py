"""The scenario of a table in the rig's S3."""

import os
from collections import Counter
from uuid import uuid4

from pyarrow.fs import S3FileSystem

from bench import Bench
from proxy import proxy
from varved import Keys, Lake, Run

BUCKET, REGION, LOGIN, SECRET = "varved", "us-east-1", "varved", "varved-secret"
# About what a request to Amazon's S3 takes before its first byte.
DELAY_MS = 30


def uploaded(bench: Bench, label: str, endpoint: str) -> Lake:
    """A copy of the loaded table, under a new prefix."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    store = S3FileSystem(access_key=LOGIN, secret_key=SECRET, region=REGION, endpoint_override=endpoint, scheme="http")
    loaded, prefix = bench.stream(bench.shape).loaded, f"{BUCKET}/{uuid4().hex}"
    for path in loaded.rglob("*"):
        if path.is_file():
            with store.open_output_stream(f"{prefix}/{path.relative_to(loaded)}", compression=None) as out:
                out.write(path.read_bytes())
    lake = bench.lake(label, bench.shape)
    lake.url = f"s3://{prefix}"
    lake.storage = {"endpoint": endpoint, "region": REGION, "allow_http": "true"}
    lake.storage |= {"access_key_id": LOGIN, "secret_access_key": SECRET}
    return lake


def through_proxy(bench: Bench, label: str, delay_ms: int, more_keys: Keys) -> tuple[Run, list[str]]:
    """Times the changes, and returns the first line of each request too. Those are also kept beside the run's log."""
    endpoint, stream = bench.rig.start("s3"), bench.stream(bench.shape)
    lake = uploaded(bench, label, endpoint)
    requests: list[str] = []
    with proxy(endpoint, delay_ms / 1000, requests) as url:
        lake.storage["endpoint"] = url
        command = lake.configure({**bench.keys(stream.shape, stream.topic), **more_keys})
        with lake.start([*command, "--until-caught-up"]) as process:
            run = bench.report.record(process.finish())
    (lake.folder / "requests").write_text("\n".join(requests))
    lake.storage["endpoint"] = endpoint
    lake.check(stream.after_changes)
    return run, requests


def report_requests(bench: Bench, work: str, run: Run, requests: list[str]) -> None:
    methods = Counter("LIST" if "list-type=" in line else line.split()[0] for line in requests)
    kinds = {kind: count / len(run.commits) for kind, count in methods.most_common()}
    template = "{all:.1f}: " + ", ".join(f"{{{kind}:.1f}} {kind}" for kind in kinds)
    work = f"S3 requests per commit, start-up included, {work}"
    bench.report.figure(work, template, all=len(requests) / len(run.commits), **kinds)


def s3(bench: Bench) -> None:
    """the table in MinIO: near and far, with the requests of each commit"""
    report, changes = bench.report, bench.shape.changes
    near, requests = through_proxy(bench, "s3", 0, {})
    report.speed("The changes on S3", changes, near)
    report_requests(bench, "compaction on", near, requests)
    report_requests(bench, "compaction off", *through_proxy(bench, "s3-uncompacted", 0, {"compact_after_commits": 0}))

    far, _ = through_proxy(bench, "s3-far", DELAY_MS, {})
    work = f"The changes on S3, with {DELAY_MS} ms added to each request"
    report.speed(work, changes, far)
    report.at_least(f"{work}, against none", 0.7, near.seconds / far.seconds)
