"""Peer: a Kafka consumer that MERGEs each batch into a Delta table with delta-rs, until caught up.

Prints a line of JSON: the records and seconds of each batch, the peak memory, and the table's digest.
"""

import argparse
import io
import json
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pj
from confluent_kafka import Consumer, TopicPartition
from deltalake import DeltaTable, write_deltalake

from digest import CHECKED_COLUMNS, Digest
from workload import COLUMNS

TYPES = {"string": pa.string(), "bigint": pa.int64(), "int": pa.int32(), "double": pa.float64(), "boolean": pa.bool_()}
ROW = pa.schema([(name, TYPES[kind]) for name, kind in map(str.split, COLUMNS.split(", "))])
ENVELOPE = pa.schema([("before", pa.struct([("id", pa.string())])), ("after", pa.struct(ROW)), ("op", pa.string())])


def batches(brokers: str, topic: str, size: int, offsets: dict[int | None, int]) -> Iterator[tuple[int, list[bytes]]]:
    """Yields how many records each batch has, and their values. Moves `offsets` along."""
    settings = {"group.id": "delta-merge", "enable.auto.commit": False, "fetch.queue.backoff.ms": 10}
    consumer = Consumer({"bootstrap.servers": brokers, **settings})
    partitions = consumer.list_topics(topic).topics[topic].partitions
    left = sum(consumer.get_watermark_offsets(TopicPartition(topic, number))[1] for number in partitions)
    consumer.assign([TopicPartition(topic, number, 0) for number in partitions])
    while left > 0:
        messages = consumer.consume(min(size, left), timeout=30)
        left -= len(messages)
        offsets.update({message.partition(): (message.offset() or 0) + 1 for message in messages})
        yield len(messages), [value for message in messages if (value := message.value())]


def latest_changes(values: list[bytes]) -> pa.Table:
    options = pj.ParseOptions(explicit_schema=ENVELOPE, unexpected_field_behavior="ignore")
    events = pj.read_json(io.BytesIO(b"\n".join(values)), parse_options=options)
    columns = {name: pc.struct_field(events["after"], name) for name in ROW.names}
    columns["id"] = pc.coalesce(columns["id"], pc.struct_field(events["before"], "id"))
    rows = pa.table({**columns, "op": events["op"]})
    last = pa.table({"id": rows["id"], "n": pa.array(range(len(rows)))}).group_by("id").aggregate([("n", "max")])
    return rows.take(last["n_max"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--brokers", required=True)
    parser.add_argument("--topic", required=True)
    parser.add_argument("--batch", type=int, required=True)
    args = parser.parse_args()

    write_deltalake(args.table, ROW.empty_table())
    offsets: dict[int | None, int] = {}
    table, times, start = DeltaTable(args.table), [], time.monotonic()
    assign = {name: f"s.{name}" for name in ROW.names}
    for records, values in batches(args.brokers, args.topic, args.batch, offsets):
        if values:
            merge = table.merge(latest_changes(values), "t.id = s.id", source_alias="s", target_alias="t")
            merge = merge.when_matched_delete("s.op = 'd'").when_matched_update(assign)
            merge.when_not_matched_insert(assign, "s.op <> 'd'").execute()
        Path(f"{args.table}.offsets.json").write_text(json.dumps(offsets))
        times.append((records, time.monotonic() - start))
        start = time.monotonic()
    # Not ru_maxrss, which a process inherits from its parent.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    digest = Digest.of(table.to_pyarrow_dataset().to_table(columns=CHECKED_COLUMNS).to_batches())
    print(json.dumps({"batches": times, "peak_mib": peak, "digest": asdict(digest)}))


if __name__ == "__main__":
    main()
