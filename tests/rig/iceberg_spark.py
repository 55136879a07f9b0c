"""Iceberg's own reader on the Spark that judge.py installs, for iceberg.py."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import judge

VERSION = "1.12.0"
RUNTIME = f"org.apache.iceberg:iceberg-spark-runtime-3.5_2.12:{VERSION}"
# A REST catalog's tables are read with Iceberg's S3 client, and a metadata file's with Hadoop's.
FOR_S3 = [
    f"org.apache.iceberg:iceberg-aws-bundle:{VERSION}",
    "org.apache.hadoop:hadoop-aws:3.3.4",
    "com.amazonaws:aws-java-sdk-bundle:1.12.262",
]


def jar(artifact):
    name = "-".join(artifact.split(":")[1:])
    copy = ["mvn", "-B", "-q", "dependency:copy", f"-Dartifact={artifact}", f"-DoutputDirectory={judge.HOME}"]
    judge.install(name, copy)
    return str(judge.HOME / f"{name}.jar")


class Spark:
    def __init__(self, scratch):
        self.scratch, self.catalogs, self.s3 = scratch, {}, os.environ.get("AWS_ENDPOINT")
        self.region = os.environ.get("AWS_REGION", "us-east-1")
        s3 = {
            "spark.hadoop.fs.s3.impl": "org.apache.hadoop.fs.s3a.S3AFileSystem",
            "spark.hadoop.fs.s3a.endpoint": self.s3,
            "spark.hadoop.fs.s3a.endpoint.region": self.region,
            "spark.hadoop.fs.s3a.path.style.access": "true",
            "spark.hadoop.fs.s3a.aws.credentials.provider": "com.amazonaws.auth.EnvironmentVariableCredentialsProvider",
        }
        class_path = ":".join(map(jar, [RUNTIME, *(FOR_S3 if self.s3 else [])]))
        self.session = judge.start_reading_spark(scratch, class_path, s3 if self.s3 else {})

    def catalog(self, query):
        """Returns its name."""
        settings = {"type": "rest" if query.rest else "hive", "uri": query.rest or query.metastore}
        # By default Spark keeps a table's metadata until 30 s after its last use.
        settings["cache-enabled"] = "false"
        if query.token:
            settings["token"] = query.token
        if self.s3:
            settings |= {"s3.endpoint": self.s3, "s3.path-style-access": "true", "client.region": self.region}
        name = self.catalogs.setdefault((settings["uri"], query.token), f"catalog{len(self.catalogs)}")
        self.session.conf.set(f"spark.sql.catalog.{name}", "org.apache.iceberg.spark.SparkCatalog")
        for key, value in settings.items():
            self.session.conf.set(f"spark.sql.catalog.{name}.{key}", value)
        return name

    def save(self, query, out):
        reader = self.session.read.format("iceberg")
        if query.snapshot is not None:
            reader = reader.option("versionAsOf" if query.table else "snapshot-id", query.snapshot)
        frame = reader.table(f"{self.catalog(query)}.{query.table}") if query.table else reader.load(query.metadata)
        if query.where:
            frame = frame.where(query.where)
        frame.coalesce(1).write.mode("overwrite").parquet(str(self.scratch / "result"))
        shutil.move(next((self.scratch / "result").glob("part-*.parquet")), out)


@contextmanager
def started():
    with tempfile.TemporaryDirectory() as scratch:
        spark = Spark(Path(scratch))
        try:
            yield spark
        finally:
            spark.session.stop()
