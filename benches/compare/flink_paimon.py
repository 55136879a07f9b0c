"""Peer: Flink SQL from Kafka into a Paimon primary-key table of Parquet files, until caught up.

Prints a line of JSON: the records and seconds of each commit, the JVM's peak memory, and the table's digest.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path

from confluent_kafka import Consumer, TopicPartition
from py4j.java_gateway import JavaGateway, JavaObject, JVMView
from py4j.protocol import Py4JJavaError

from digest import Digest
from workload import COLUMNS

HOST = "127.0.0.1"
PARALLELISM = 2
OPENS = ["java.base/java.lang", "java.base/java.nio", "java.base/java.util", "java.management/com.sun.jmx.mbeanserver"]
FLINK = {
    "parallelism.default": PARALLELISM,
    "pipeline.object-reuse": "true",
    "restart-strategy.type": "none",
    # Never due: `commit_every` starts each checkpoint.
    "execution.checkpointing.interval": "365 d",
    "rest.address": HOST,
    "rest.bind-address": HOST,
    "rest.bind-port": 0,
    "jobmanager.bind-host": HOST,
    "taskmanager.bind-host": HOST,
    "taskmanager.host": HOST,
}
# Paimon's fastest set-up: a bucket for each writer, and compaction that never holds up a write.
PAIMON = {
    "bucket": PARALLELISM,
    "num-sorted-run.stop-trigger": 2**31 - 1,
    "sort-spill-threshold": 10,
    "rowkind.field": "kind",
}


def topic_size(brokers: str, topic: str) -> int:
    consumer = Consumer({"bootstrap.servers": brokers, "group.id": "flink-peer"})
    partitions = consumer.list_topics(topic, timeout=30).topics[topic].partitions
    return sum(consumer.get_watermark_offsets(TopicPartition(topic, number))[1] for number in partitions)


def start_jvm(scratch: Path, jars: str) -> JVMView:
    (scratch / "tmp").mkdir(parents=True)
    flags = ["-Xmx4g", "-XX:+UseParallelGC", "-Djava.net.preferIPv4Stack=true", f"-Djava.io.tmpdir={scratch}/tmp"]
    flags += ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    flags += [f"--add-opens={package}=ALL-UNNAMED" for package in OPENS]
    return JavaGateway.launch_gateway(
        classpath=jars.replace(",", ":"), javaopts=flags, redirect_stderr=sys.stderr, die_on_exit=True, enable_auth=True
    ).jvm


def session(jvm: JVMView, scratch: Path, settings: Mapping[str, object]) -> JavaObject:
    configuration = jvm.org.apache.flink.configuration.Configuration()
    for key, value in {**FLINK, **settings}.items():
        configuration.setString(key, str(value))
    flink = jvm.org.apache.flink.table.api.TableEnvironment.create(configuration)
    flink.executeSql(f"CREATE CATALOG lake WITH ('type' = 'paimon', 'warehouse' = 'file://{scratch}')")
    flink.useCatalog("lake")
    return flink


def options(values: Mapping[str, object]) -> str:
    return ", ".join(f"'{key}' = '{value}'" for key, value in values.items())


def ingest(flink: JavaObject, brokers: str, topic: str) -> JavaObject:
    """Starts the job. The format is plain JSON because `debezium-json` refuses an update without `before`."""
    kafka = {
        "connector": "kafka",
        "properties.bootstrap.servers": brokers,
        "topic": topic,
        "scan.startup.mode": "earliest-offset",
        "format": "json",
    }
    envelope = f"`before` ROW<id STRING>, `after` ROW<{COLUMNS}>, op STRING"
    flink.executeSql(f"CREATE TEMPORARY TABLE events ({envelope}) WITH ({options(kafka)})")
    values = ", ".join(f"e.`after`.{column.split()[0]}" for column in COLUMNS.split(", ")[1:])
    row = f"COALESCE(e.`after`.id, e.`before`.id), {values}, IF(op = 'd', '-D', '+I')"
    return flink.executeSql(f"INSERT INTO orders SELECT {row} FROM events e").getJobClient().get()


def records_read(jvm: JVMView, job: JavaObject) -> Iterator[float]:
    """Yields, every 10 ms, how many records the job's consumers have read. Raises the job's error if it fails."""
    beans = jvm.java.lang.management.ManagementFactory.getPlatformMBeanServer()
    result = job.getJobExecutionResult()
    pattern = jvm.javax.management.ObjectName("kafka.consumer:type=consumer-fetch-manager-metrics,client-id=*")
    consumers: list[JavaObject] = []
    while not result.isDone():
        if len(consumers) < PARALLELISM:
            consumers = list(beans.queryNames(pattern, None))
        # A consumer that is still starting has no count yet.
        with suppress(Py4JJavaError):
            yield sum(beans.getAttribute(name, "records-consumed-total") for name in consumers)
        time.sleep(0.01)
    result.get()


def commit_every(batch: int, total: int, jvm: JVMView, job: JavaObject) -> None:
    """Flink checkpoints by the clock only, so this counts the records for it."""
    field = job.getClass().getDeclaredField("miniCluster")
    field.setAccessible(True)
    cluster = field.get(job)
    counts = records_read(jvm, job)
    # `total` twice, since the last records read may still be queued behind the first barrier.
    for mark in [*range(batch, total, batch), total, total]:
        next(count for count in counts if count >= mark)
        cluster.triggerCheckpoint(job.getJobID()).get()


def batches(table: Path, started: float) -> list[tuple[int, float]]:
    """The rows and seconds of each commit, from Paimon's snapshot files."""
    snapshots = [json.loads(file.read_text()) for file in table.glob("snapshot/snapshot-*")]
    appends = [one for one in snapshots if one["commitKind"] == "APPEND" and one["deltaRecordCount"]]
    commits = sorted((one["timeMillis"] / 1000, one["deltaRecordCount"]) for one in appends)
    return [(rows, ended - began) for (began, _), (ended, rows) in pairwise([(started, 0), *commits])]


def hex_number(digits: str, length: int) -> str:
    """SQL for the number that a text of hex digits spells."""
    digit = "CAST(POSITION(SUBSTRING({}, {}, 1) IN '0123456789abcdef') - 1 AS BIGINT) * {}"
    return " + ".join(digit.format(digits, at + 1, 16 ** (length - 1 - at)) for at in range(length))


def digest(reader: JavaObject) -> Digest:
    weight = f"CAST({hex_number('id', 5)} + 1 AS DECIMAL(12, 0))"
    note_tail = hex_number("RIGHT(note, 6)", 6)
    sums = f"COUNT(*), SUM({weight} * (amount_cents + 1)), SUM({weight} * ({note_tail} + 1))"
    row = reader.executeSql(f"SELECT {sums} FROM orders").collect().next()
    return Digest(*(int(row.getField(at)) for at in range(3)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("warehouse", type=Path)
    parser.add_argument("--brokers", required=True)
    parser.add_argument("--topic", required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--jars", required=True, help="comma-separated: Flink, its Kafka source, and Paimon")
    args = parser.parse_args()

    scratch = args.warehouse.resolve()
    jvm = start_jvm(scratch, args.jars)
    checkpoints = f"file://{scratch}/checkpoints"
    writer = session(jvm, scratch, {"execution.checkpointing.dir": checkpoints})
    columns = f"{COLUMNS}, kind STRING, PRIMARY KEY (id) NOT ENFORCED"
    writer.executeSql(f"CREATE TABLE orders ({columns}) WITH ({options(PAIMON)})")
    total = topic_size(args.brokers, args.topic)
    started = time.time()
    job = ingest(writer, args.brokers, args.topic)
    commit_every(args.batch, total, jvm, job)
    job.stopWithSavepoint(False, checkpoints, jvm.org.apache.flink.core.execution.SavepointFormatType.DEFAULT).get()
    status = Path(f"/proc/{jvm.ProcessHandle.current().pid()}/status").read_text()
    peak = int(status.split("VmHWM:")[1].split()[0]) / 1024
    found = digest(session(jvm, scratch, {"execution.runtime-mode": "batch"}))
    times = batches(scratch / "default.db/orders", started)
    print(json.dumps({"batches": times, "peak_mib": peak, "digest": asdict(found)}))


if __name__ == "__main__":
    main()
