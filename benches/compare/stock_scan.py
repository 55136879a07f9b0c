"""Peer: stock_scan.py spark|hudi-rs TABLE RUNS JARS scans every column of a table, once it is warm.

Prints a line of JSON: the seconds of each scan, without the reader's start, and the digest of the rows.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict

import pyarrow.dataset
from hudi import HudiReadOptions, HudiTableBuilder

from digest import CHECKED_COLUMNS, Digest
from spark_hudi import session


def spark(table: str, jars: str) -> tuple[Digest, Callable[[], object]]:
    started = session(jars)
    started.read.format("hudi").load(table).select(*CHECKED_COLUMNS).write.parquet("rows")

    def scan() -> None:
        frame = started.read.format("hudi").load(table)
        own = [name for name in frame.columns if not name.startswith("_")]
        frame.select(*own).write.format("noop").mode("overwrite").save()

    scan()
    return Digest.of(pyarrow.dataset.dataset("rows").to_batches()), scan


def hudi_rs(table: str) -> tuple[Digest, Callable[[], object]]:
    def scan() -> list[pyarrow.RecordBatch]:
        return HudiTableBuilder.from_base_uri(table).build().read(HudiReadOptions())

    return Digest.of(scan()), scan


def main(reader: str, table: str, runs: str, jars: str) -> None:
    digest, scan = spark(table, jars) if reader == "spark" else hudi_rs(table)
    seconds = []
    for _ in range(int(runs)):
        began = time.monotonic()
        scan()
        seconds.append(time.monotonic() - began)
    print(json.dumps({"seconds": seconds, "digest": asdict(digest)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
