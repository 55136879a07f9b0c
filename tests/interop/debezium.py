"""A real PostgreSQL, and a Debezium connector that reads it."""

import json
import subprocess
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlsplit

from harness import DEADLINE_S, HTTP, json_lines, rig, wait_for

IS_STREAMING = "SELECT 1 FROM pg_stat_replication WHERE state = 'streaming'"


def psql(statement):
    command = ["psql", "-XqAt", "-v", "ON_ERROR_STOP=1", "-c", statement, rig("address", "postgres")]
    return subprocess.check_output(command, text=True)


def source_rows(query):
    return json_lines(psql(f"SELECT row_to_json(source) FROM ({query}) source"))


def connectors(path, method="GET", settings=None):
    """Asks Kafka Connect's REST API."""
    url = f"{rig('address', 'connect')}/connectors/{path}"
    body = None if settings is None else json.dumps(settings).encode()
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"}, method=method)
    with HTTP.open(request, timeout=DEADLINE_S) as reply:
        return json.loads(reply.read() or "null")


@contextmanager
def database():
    """PostgreSQL and Kafka Connect, with no table and no connector of another test."""
    try:
        rig("wipe", "postgres")
        rig("start", "postgres")
        rig("start", "connect")
        yield
        # Connect keeps its connectors in Kafka, and would start them again.
        for name in connectors(""):
            connectors(name, "DELETE")
    finally:
        rig("kill", "connect")
        rig("wipe", "postgres")


def start_connector(name, settings=None):
    """Returns once the connector has taken its snapshot, and streams changes."""
    server = urlsplit(rig("address", "postgres"))
    connection = {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "topic.prefix": name,
        "slot.name": name,
        "database.hostname": server.hostname,
        "database.port": str(server.port),
        "database.user": "postgres",
        "database.dbname": "postgres",
        "plugin.name": "pgoutput",
    }
    connectors(f"{name}/config", "PUT", connection | (settings or {}))
    wait_for("Debezium to stream", lambda: psql(IS_STREAMING))
