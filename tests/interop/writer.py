"""Hudi's own writer, in one Spark that lives as long as a test file."""

import base64
import json
import subprocess
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from harness import DEADLINE_S, RIG, STOCK_READERS, Judge, assert_same_rows

# The embedded timeline server would listen on every interface.
ALWAYS = {"embed.timeline.server": "false", "write.markers.type": "DIRECT", "upsert.shuffle.parallelism": "1"}


class SparkWriter:
    def __init__(self, log_file, release="1.2.0"):
        """`release` is the version of Hudi's Spark bundle."""
        self.release = release
        with log_file.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            command = [RIG / "spark.py", "serve", release]
            self.process = subprocess.Popen(command, cwd=log_file.parent, text=True, **pipes)

    def ask(self, **request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        assert "error" not in answer, f"{answer['error']}, in {request!s:.2000}"
        return answer["rows"]

    def sql(self, statements):
        return [self.ask(sql=statement) for statement in statements.split("; ")][-1]

    def write(self, table, select, options):
        """Options are named without their leading `hoodie.`, unless they are Streamer's."""
        named = {name if "streamer" in name else f"hoodie.{name}": value for name, value in (ALWAYS | options).items()}
        self.ask(sql=select, into=table.location, options=named)

    def read(self, table, *columns):
        return [{name: row[name] for name in columns or row} for row in self.ask(table=table.location)]

    def arrow(self, **request):
        """The answer to a request, with the types and the digits that JSON would lose."""
        with tempfile.TemporaryDirectory() as folder:
            self.ask(**request, out=f"{folder}/result")
            return pq.read_table(f"{folder}/result", coerce_int96_timestamp_unit="us")

    def close(self):
        self.process.stdin.close()
        self.process.wait(DEADLINE_S)


def as_json(value):
    """For `json.dumps`: bytes and timestamps, as both Debezium and Spark spell them."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value.isoformat().replace("+00:00", "Z")


def select_json(rows, types):
    """A query that returns the rows. `types` has each column's type in Spark SQL."""
    text = base64.b64encode(json.dumps(list(rows), default=as_json).encode()).decode()
    columns = ", ".join(f"`{name}`: {kind}" for name, kind in types.items())
    return f"SELECT inline(from_json(string(unbase64('{text}')), 'array<struct<{columns}>>', map('mode', 'FAILFAST')))"


def files_of(table):
    return {path: path.read_bytes() for path in Path(table.location).rglob("*") if path.is_file()}


def assert_all_readers_hold(folder, tables):
    """`tables` has the expected rows of each table. Each stock reader starts once."""
    judge = Judge(folder)
    for table, rows in tables.items():
        table.assert_holds(rows)
        judge.ask(table.name, table.location)
    for reader in STOCK_READERS:
        for table, rows in tables.items():
            assert_same_rows(rows, judge.result(reader, table.name))
