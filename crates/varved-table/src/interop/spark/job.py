"""Executes one of varved's compaction plans on Spark. varved submits it, with the folder of one try as its argument.

The folder holds `plan.json` and copies of the plan's logs. The job writes one Parquet file for each file slice into
it, in key order, and nothing anywhere else. So a job that fails, or is lost and runs on, cannot harm the table.
"""

from __future__ import annotations

import json
import re
import struct
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import Any

from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as F
from pyspark.sql.avro.functions import from_avro
from pyspark.sql.types import StructType

SETTINGS = {
    "spark.sql.caseSensitive": "true",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "spark.sql.parquet.writeLegacyFormat": "false",
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
    "spark.sql.avro.datetimeRebaseModeInRead": "CORRECTED",
}
KEY, ORDER, IS_LIVE, RANK = "_hoodie_record_key", "_varved_order", "_varved_is_live", "_varved_rank"
DATA_BLOCK, SCHEMA_HEADER = 3, 2
SLICES_AT_ONCE = 64


class Cursor:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def take(self, count: int) -> bytes:
        self.at += count
        return self.data[self.at - count : self.at]

    def int32(self) -> int:
        return int(struct.unpack(">i", self.take(4))[0])

    def sized(self) -> bytes:
        return self.take(self.int32())

    def avro_long(self) -> int:
        zigzag = shift = 0
        while (byte := self.take(1)[0]) >= 0x80:
            zigzag, shift = zigzag | (byte & 0x7F) << shift, shift + 7
        return (zigzag | byte << shift) >> 1

    def avro_text(self) -> str:
        self.avro_long()
        return self.take(self.avro_long()).decode()


def deleted_keys(datum: Cursor) -> Iterator[str]:
    for _ in range(datum.avro_long()):
        yield datum.avro_text()
        # The partition, and an ordering value that is always 0.
        datum.avro_text(), datum.avro_long(), datum.avro_long()


def blocks(file: Any) -> Iterator[tuple[int, str, list[bytes], list[str]]]:
    """For each block of a log: the log's number, the Avro schema, and the block's rows or deleted keys."""
    number, log = int(file.path.rsplit("/", 1)[1]), Cursor(bytes(file.content))
    while log.at < len(log.data):
        log.take(len("#HUDI#") + 8 + 4)
        kind = log.int32()
        schema = {log.int32(): log.sized() for _ in range(log.int32())}[SCHEMA_HEADER].decode()
        log.take(8 + 4)
        if kind == DATA_BLOCK:
            yield number, schema, [log.sized() for _ in range(log.int32())], []
        else:
            yield number, schema, [], list(deleted_keys(Cursor(log.sized())))
        log.take(4 + 8)


def literal(path: str) -> str:
    """Spark takes a path as a pattern."""
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", path)


def conformed(rows: DataFrame, schema: StructType, is_live: bool) -> DataFrame:
    """A file may lack a column, or have it in a narrower type."""
    columns = [
        (F.col(f.name) if f.name in rows.columns else F.lit(None)).cast(f.dataType).alias(f.name) for f in schema
    ]
    return rows.select(*columns, ORDER, F.lit(is_live).alias(IS_LIVE))


def compact(spark: SparkSession, plan: dict[str, Any], piece: dict[str, Any]) -> None:
    schema = spark.range(0).select(from_avro(F.lit(b""), piece["schema"]).alias("row")).select("row.*").schema
    files = spark.read.format("binaryFile").load(literal(piece["logs"])).select("path", "content")
    shape = f"{ORDER} int, schema string, datums array<binary>, deleted array<string>"
    logs = spark.createDataFrame(files.rdd.flatMap(blocks), shape).cache()

    versions = [
        conformed(spark.read.parquet(literal(piece["base"])).withColumn(ORDER, F.lit(-1)), schema, True),
        conformed(logs.select(ORDER, F.explode("deleted").alias(KEY)), schema, False),
    ]
    for (avro,) in logs.select("schema").distinct().collect():
        datums = logs.where(F.col("schema") == avro).select(ORDER, F.explode("datums").alias("datum"))
        rows = datums.select(ORDER, from_avro(F.col("datum"), avro).alias("row")).select(ORDER, "row.*")
        versions.append(conformed(rows, schema, True))

    newest_first = Window.partitionBy(KEY).orderBy(F.desc(ORDER), F.desc(IS_LIVE))
    ranked = reduce(DataFrame.union, versions).repartition(1).withColumn(RANK, F.row_number().over(newest_first))
    live = ranked.where((F.col(RANK) == 1) & F.col(IS_LIVE)).drop(RANK, ORDER, IS_LIVE)
    named = live.withColumn("_hoodie_partition_path", F.lit(piece["partition"]))
    named = named.withColumn("_hoodie_file_name", F.lit(piece["name"]))
    named.sortWithinPartitions(*plan["key"]).write.options(**plan["parquet"]).parquet(piece["out"], mode="overwrite")
    logs.unpersist()


def main(folder: str) -> None:
    spark = SparkSession.builder.appName("varved compaction").getOrCreate()
    for name, value in SETTINGS.items():
        spark.conf.set(name, value)
    plan = json.loads(spark.read.text(literal(f"{folder}/plan.json"), wholetext=True).collect()[0][0])
    with ThreadPoolExecutor(SLICES_AT_ONCE) as threads:
        list(threads.map(lambda piece: compact(spark, plan, piece), plan["slices"]))
    spark.stop()


if __name__ == "__main__":
    main(sys.argv[1])
