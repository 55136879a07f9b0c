"""A real PostgreSQL, MySQL or MariaDB, and a Debezium connector that reads it."""

import json
import subprocess
import urllib.request
import zlib
from contextlib import contextmanager
from urllib.parse import urlsplit

import pymysql

from harness import DEADLINE_S, HTTP, json_lines, rig, wait_for

IS_STREAMING = "SELECT 1 FROM pg_stat_replication WHERE state = 'streaming'"
BINLOG_READERS = "SELECT id FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'"
BINLOG_CONNECTORS = {
    "mysql": "io.debezium.connector.mysql.MySqlConnector",
    "mariadb": "io.debezium.connector.mariadb.MariaDbConnector",
}


def psql(statement):
    command = ["psql", "-XqAt", "-v", "ON_ERROR_STOP=1", "-c", statement, rig("address", "postgres")]
    return subprocess.check_output(command, text=True)


def source_rows(query):
    return json_lines(psql(f"SELECT row_to_json(source) FROM ({query}) source"))


def mysql_session(service="mysql", **options):
    """A connection to the rig's `mysql` or `mariadb`."""
    server = urlsplit(rig("address", service))
    login = {"host": server.hostname, "port": server.port, "user": server.username, "password": server.password}
    return pymysql.connect(autocommit=True, **login, **options)


def mysql(statements, service="mysql"):
    """Returns the rows of the last statement, as dicts."""
    options = {"client_flag": pymysql.constants.CLIENT.MULTI_STATEMENTS, "cursorclass": pymysql.cursors.DictCursor}
    with mysql_session(service, **options) as session, session.cursor() as cursor:
        cursor.execute(statements.strip())
        while cursor.nextset():
            pass
        return list(cursor.fetchall())


def connectors(path, method="GET", settings=None):
    """Asks Kafka Connect's REST API."""
    url = f"{rig('address', 'connect')}/connectors/{path}"
    body = None if settings is None else json.dumps(settings).encode()
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"}, method=method)
    with HTTP.open(request, timeout=DEADLINE_S) as reply:
        return json.loads(reply.read() or "null")


@contextmanager
def database(service="postgres"):
    """A database server and Kafka Connect, with no table and no connector of another test."""
    try:
        rig("wipe", service)
        rig("start", service)
        rig("start", "connect")
        yield
        # Connect keeps its connectors in Kafka, and would start them again.
        for name in connectors(""):
            connectors(name, "DELETE")
    finally:
        rig("kill", "connect")
        rig("wipe", service)


def postgres_connector(name):
    """The least settings that follow the database `postgres`."""
    server = urlsplit(rig("address", "postgres"))
    return {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "topic.prefix": name,
        "slot.name": name,
        "database.hostname": server.hostname,
        "database.port": str(server.port),
        "database.user": "postgres",
        "database.dbname": "postgres",
        "plugin.name": "pgoutput",
    }


def mysql_connector(name, service="mysql"):
    """The least settings that follow the database `name`, whose topics are then `<name>.<name>.<table>`."""
    server = urlsplit(rig("address", service))
    return {
        "connector.class": BINLOG_CONNECTORS[service],
        "topic.prefix": name,
        "database.hostname": server.hostname,
        "database.port": str(server.port),
        "database.user": server.username,
        "database.password": server.password,
        "database.include.list": name,
        # The server drops a reader when another comes with the same id.
        "database.server.id": str(2 + zlib.crc32(name.encode()) // 2),
        "schema.history.internal.kafka.bootstrap.servers": rig("address", "kafka"),
        "schema.history.internal.kafka.topic": f"history-{name}",
    }


def start_connector(name, settings=None):
    """Returns once the connector has taken its snapshot, and streams changes."""
    connectors(f"{name}/config", "PUT", postgres_connector(name) | (settings or {}))
    wait_for("Debezium to stream", lambda: psql(IS_STREAMING))


def start_mysql_connector(name, settings=None, service="mysql"):
    """Returns once the connector has taken its snapshot, and streams changes."""

    def readers():
        return {row["id"] for row in mysql(BINLOG_READERS, service)}

    # The server lists a dead reader until it next has something to send.
    earlier = readers()
    connectors(f"{name}/config", "PUT", mysql_connector(name, service) | (settings or {}))
    wait_for("Debezium to stream", lambda: readers() - earlier)
