"""Peer: Spark Structured Streaming from Kafka into a Hudi Merge-on-Read table with the bucket index, until caught up.

Prints a line of JSON: the records and seconds of each micro-batch, the JVM's peak memory, and the table's digest.
"""

import argparse
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

import pyarrow.dataset
from pyspark.sql import DataFrame, SparkSession, functions

from digest import CHECKED_COLUMNS, Digest
from workload import COLUMNS

SPARK = {
    "spark.driver.memory": "4g",
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": str(len(os.sched_getaffinity(0))),
    "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    "spark.kryo.registrator": "org.apache.spark.HoodieSparkKryoRegistrar",
    "spark.sql.extensions": "org.apache.spark.sql.hudi.HoodieSparkSessionExtension",
    "spark.sql.streaming.numRecentProgressUpdates": "10000",
}
HUDI = {
    "hoodie.table.name": "orders",
    "hoodie.datasource.write.table.type": "MERGE_ON_READ",
    "hoodie.datasource.write.operation": "upsert",
    "hoodie.datasource.write.recordkey.field": "id",
    "hoodie.table.ordering.fields": "offset",
    "hoodie.embed.timeline.server": "false",
    "hoodie.compact.inline": "true",
    "hoodie.compact.inline.max.delta.commits": "5",
    # Hudi's fastest set-up: no look-up at all, but the bucket count is fixed when the table is made.
    "hoodie.index.type": "BUCKET",
    "hoodie.bucket.index.num.buckets": "4",
    "hoodie.metadata.enable": "false",
}


def session(jars: str) -> SparkSession:
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    spark = SparkSession.builder.master("local[*]").config(map={**SPARK, "spark.jars": jars}).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    return spark


def changes(spark: SparkSession, brokers: str, topic: str, batch: int) -> DataFrame:
    source = spark.readStream.format("kafka").option("kafka.bootstrap.servers", brokers)
    raw = source.options(subscribe=topic, startingOffsets="earliest", maxOffsetsPerTrigger=batch).load()
    envelope = f"before struct<id: string>, after struct<{COLUMNS}>, op string"
    event = functions.from_json(functions.col("value").cast("string"), envelope).alias("e")
    values = [f"e.after.{column.split()[0]}" for column in COLUMNS.split(", ")[1:]]
    columns = ["coalesce(e.after.id, e.before.id) as id", *values, "offset", "e.op = 'd' as _hoodie_is_deleted"]
    return raw.where("value is not null").select(event, "offset").selectExpr(*columns)


def peak_mib(spark: SparkSession) -> float:
    assert spark._jvm
    status = Path(f"/proc/{spark._jvm.ProcessHandle.current().pid()}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--brokers", required=True)
    parser.add_argument("--topic", required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--jars", required=True, help="comma-separated: Hudi's bundle, and Spark's Kafka source")
    args = parser.parse_args()

    spark = session(args.jars)

    def write(batch: DataFrame, _: int) -> None:
        batch.write.format("hudi").options(**HUDI).mode("append").save(args.table)

    writer = changes(spark, args.brokers, args.topic, args.batch).writeStream.foreachBatch(write)
    query = writer.option("checkpointLocation", f"{args.table}.checkpoint").trigger(availableNow=True).start()
    query.awaitTermination()
    batches, before = [], 0
    for progress in query.recentProgress:
        # Not numInputRows, which counts a record again each time that Hudi reads it.
        end = sum(progress["sources"][0]["endOffset"][args.topic].values())
        batches.append((end - before, progress["durationMs"]["triggerExecution"] / 1000))
        before = end
    peak = peak_mib(spark)
    spark.read.format("hudi").load(args.table).select(*CHECKED_COLUMNS).write.parquet(f"{args.table}.rows")
    digest = Digest.of(pyarrow.dataset.dataset(f"{args.table}.rows").to_batches())
    print(json.dumps({"batches": batches, "peak_mib": peak, "digest": asdict(digest)}))


if __name__ == "__main__":
    main()
