#!/usr/bin/env python3
"""Fills the fuzz targets' corpora from the recordings and from the sample table."""

import base64
import gzip
import json
from collections.abc import Iterator
from pathlib import Path

FUZZ = Path(__file__).resolve().parent
TESTS = FUZZ.parent / "tests"
RECORDS_PER_SEED = 97


def seeds() -> Iterator[tuple[str, bytes]]:
    for recording in sorted(TESTS.glob("streams/*/records.jsonl.gz")):
        for line in gzip.decompress(recording.read_bytes()).splitlines()[::RECORDS_PER_SEED]:
            record = json.loads(line)
            if framed := base64.b64decode(record.get("payload_base64") or ""):
                schema = recording.parent / "schemas" / f"{int.from_bytes(framed[1:5], 'big')}.avsc"
                yield "avro", schema.read_bytes() + b"\0" + framed[5:]
            elif record.get("key") and record.get("payload"):
                parts = [record["key"], record["payload"]]
                yield "json", "\0".join(parts).encode()
                yield "json", "\0".join(json.dumps(json.loads(part)["payload"]) for part in parts).encode()
    for path in sorted(TESTS.glob("released/**/*")):
        if ".log." in path.name or path.suffix == ".blocks":
            yield "log", path.read_bytes()


if __name__ == "__main__":
    for number, (target, content) in enumerate(seeds()):
        folder = FUZZ / "corpus" / target
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"seed-{number}").write_bytes(content)
