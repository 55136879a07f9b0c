#!/usr/bin/env python3
"""Hudi's writers, and spark-submit, from the Spark that judge.py installs.

spark.py submit            prints a `spark-submit` command line as a JSON list, with spark-avro and its surroundings
spark.py serve [RELEASE]   answers each line of JSON on stdin with one on stdout: {"rows": [...]} or {"error": "..."}
  {"sql": "..."}                                       runs a statement
  {"sql": "SELECT ...", "into": path, "options": {}}   writes the result to a Hudi table
  {"table": path}                                      reads a snapshot, with meta columns

A request that reads may also have "where" (a filter), "drop" (a list of columns to leave unread) and "out" (a folder
that takes the result as Parquet, in place of the answer).
RELEASE is the version of Hudi's Spark bundle, 1.2.0 by default.
"""

import json
import os
import sys
import tempfile

import judge

AVRO = "spark-avro_2.12"
SETTINGS = {
    "spark.master": "local[2]",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
    "spark.sql.shuffle.partitions": "2",
}
SURROUNDINGS = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": str(judge.VENV / "bin/python"), "TZ": "UTC"}


def submit():
    import pyspark

    artifact = f"-Dartifact=org.apache.spark:{AVRO}:{pyspark.__version__}"
    judge.install(AVRO, ["mvn", "-B", "-q", "dependency:copy", artifact, f"-DoutputDirectory={judge.HOME}"])
    home = os.path.dirname(pyspark.__file__)
    variables = [f"{name}={value}" for name, value in (SURROUNDINGS | {"SPARK_HOME": home}).items()]
    options = [word for name, value in SETTINGS.items() for word in ("--conf", f"{name}={value}")]
    jar = judge.HOME / f"{AVRO}-{pyspark.__version__}.jar"
    print(json.dumps(["env", *variables, f"{home}/bin/spark-submit", "--jars", str(jar), *options]))


def answer(spark, request):
    frame = spark.sql(request["sql"]) if "sql" in request else spark.read.format("hudi").load(request["table"])
    if "where" in request:
        frame = frame.where(request["where"])
    if "drop" in request:
        frame = frame.drop(*request["drop"])
    if "out" in request:
        frame.write.parquet(request["out"])
        return []
    if "into" not in request:
        return [json.loads(row) for row in frame.toJSON().collect()]
    frame.write.format("hudi").options(**request["options"]).mode("append").save(request["into"])
    return []


def serve(scratch, release="1.2.0"):
    os.environ.update(SURROUNDINGS)
    os.environ.pop("SPARK_HOME", None)
    # The JVM inherits stdout, and Hudi prints to it.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from pyspark.sql import SparkSession

    hudi = {
        "spark.log.level": "OFF",
        "spark.driver.memory": "2g",
        "spark.driver.extraClassPath": str(judge.bundle_jar(release)),
        "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
        "spark.sql.extensions": "org.apache.spark.sql.hudi.HoodieSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.hudi.catalog.HoodieCatalog",
        "spark.sql.warehouse.dir": scratch,
        "spark.sql.jsonGenerator.ignoreNullFields": "false",
        # It would listen on every interface.
        "hoodie.embed.timeline.server": "false",
        "hoodie.write.markers.type": "DIRECT",
    }
    spark = SparkSession.builder.config(map=SETTINGS | hudi).getOrCreate()
    for line in sys.stdin:
        try:
            result = {"rows": answer(spark, json.loads(line))}
        except Exception as error:
            result = {"error": judge.reason(error)}
        print(json.dumps(result), file=answers, flush=True)
    spark.stop()


if __name__ == "__main__":
    judge.enter_venv(judge.PYSPARK)
    with tempfile.TemporaryDirectory() as folder:
        submit() if sys.argv[1:] == ["submit"] else serve(folder, *sys.argv[2:])
