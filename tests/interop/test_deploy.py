"""The files in docker/ and config/, with the rig's addresses and logins in place of their own."""

import hmac
import json
import os
import re
import shlex
import shutil
import subprocess
import tomllib
import urllib.request
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from harness import DEADLINE_S, HTTP, RIG, Daemon, free_address, json_lines, rig, wait_for

ROOT = RIG.parents[1]
DOCKER = ROOT / "docker"
DOCKERFILE = (DOCKER / "Dockerfile").read_text()
SERVICES = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
MANIFESTS = {found["kind"]: found for found in yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text())}
POD = MANIFESTS["Deployment"]["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]
UNIT = (DOCKER / "varved.service").read_text()
CONFIG_PATH = "/etc/varved/varved.toml"
ORDERS, CUSTOMERS = "shop.public.orders", "shop.public.customers"
LAST_COMMITS_S = 25


def swap(text, old, new):
    assert old in text, f"{old} is not in {text}"
    return text.replace(old, str(new))


def mounted(service, path):
    """The file that compose shows a service at this path."""
    for source, target, *_ in (volume.split(":") for volume in SERVICES[service]["volumes"]):
        if path.startswith(target):
            return DOCKER / (source + path.removeprefix(target))
    raise AssertionError(f"{service} has nothing at {path}")


def instruction(start):
    """The JSON list that ends this line of the Dockerfile."""
    return json.loads(re.search(rf"^{start} [^[]*(\[.*\])$", DOCKERFILE, re.M)[1])


def unit_values(key):
    return re.findall(rf"^{key}=(.*)$", UNIT, re.M)


def mebibytes(size):
    number, unit = re.match(r"(\d+)([MG])", size.upper()).groups()
    return int(number) * {"M": 1, "G": 1024}[unit]


def psql(*arguments, database="shop"):
    url = rig("address", "postgres").removesuffix("postgres") + database
    return subprocess.check_output(["psql", "-XqAt", "-v", "ON_ERROR_STOP=1", *arguments, url], text=True)


def customers():
    return json_lines(psql("-c", "SELECT to_json(customers) FROM customers"))


def orders():
    columns = "id, customer_id, region, status, total::text, created_at"
    return json_lines(psql("-c", f"SELECT to_json(o) FROM (SELECT {columns} FROM orders) o"))


@pytest.fixture(scope="module")
def shop(kafka, tmp_path_factory):
    """The compose file's database and connector. Other tests use the same topics' names, so none is left behind."""

    def delete_topics():
        for topic in [topic for topic in kafka.topics() if topic.startswith("shop.")]:
            kafka.delete(topic)

    delete_topics()
    try:
        server, connect = urlsplit(rig("start", "postgres")), rig("start", "connect")
        psql("-c", f"CREATE DATABASE {SERVICES['postgres']['environment']['POSTGRES_DB']}", database="postgres")
        psql("-f", mounted("postgres", "/docker-entrypoint-initdb.d/shop.sql"))
        settings = swap(mounted("connector", "/connector.json").read_text(), '"postgres"', f'"{server.hostname}"')
        settings = swap(settings, "kafka:9092", kafka.address)
        file = tmp_path_factory.mktemp("connector") / "connector.json"
        file.write_text(swap(settings, "5432", server.port))
        command = swap(shlex.join(SERVICES["connector"]["entrypoint"]), "http://connect:8083", connect)
        command = shlex.split(swap(command, "/connector.json", file))
        subprocess.run([*command, "--noproxy", "*"], check=True, timeout=DEADLINE_S)
        yield
        HTTP.open(urllib.request.Request(command[-1].removesuffix("/config"), method="DELETE"), timeout=DEADLINE_S)
    finally:
        rig("kill", "connect")
        rig("wipe", "postgres")
        delete_topics()


class Process:
    """Runs a deployment's command lines, with its HTTP server on a free port of 127.0.0.1."""

    def __init__(self, lake, command, environment=None):
        self.lake, self.address = lake, free_address()
        self.environment = lake.environment | (environment or {}) | {"VARVED_HTTP__LISTEN": self.address}
        log_file = lake.folder / f"daemon-{len(lake.daemons)}.log"
        self.daemon = Daemon(self.here(command), self.environment, log_file)
        lake.daemons.append(self.daemon)

    def here(self, command):
        binary = os.environ["VARVED_BIN"]
        swaps = {"varved": binary, "/usr/local/bin/varved": binary, CONFIG_PATH: self.lake.config}
        return [swaps.get(word, word) for word in command]

    def succeeds(self, command):
        return subprocess.run(self.here(command), env=self.environment, timeout=DEADLINE_S).returncode == 0

    def get(self, path):
        """The body, or None unless the answer is a success."""
        token = self.environment.get("VARVED_HTTP__TOKEN")
        login = {"Authorization": f"Bearer {token}"} if token and path.startswith("/api/") else {}
        try:
            with HTTP.open(
                urllib.request.Request(f"http://{self.address}{path}", headers=login), timeout=DEADLINE_S
            ) as reply:
                return reply.read()
        except OSError:
            return None

    def running(self):
        return {table["name"] for table in json.loads(self.get("/api/tables") or "[]") if table["state"] == "running"}


def configure(lake, text, brokers):
    lake.config, lake.warehouse = lake.folder / "varved.toml", tomllib.loads(text)["warehouse"]
    lake.config.write_text(swap(text, brokers, lake.brokers))


def configure_example(lake, name):
    configure(lake, swap((ROOT / "config" / name).read_text(), '"lake"', f'"{lake.warehouse}"'), "localhost:9092")


def test_compose_shows_an_update_in_the_lake(lake, s3, shop):
    environment = SERVICES["varved"]["environment"]
    lake.environment |= environment | {"AWS_ENDPOINT": swap(environment["AWS_ENDPOINT"], "http://minio:9000", s3)}
    configure(lake, mounted("varved", CONFIG_PATH).read_text(), "kafka:9092")
    process = Process(lake, instruction("ENTRYPOINT") + instruction("CMD"))
    daemon, table = process.daemon, lake.table(ORDERS)
    health_check = [*instruction("HEALTHCHECK"), f"http://{process.address}/healthz"]
    daemon.wait_for("the health check", lambda: process.succeeds(health_check))
    daemon.wait_for_rows(table, before := orders())

    # The two commands in the file's first comment.
    comment = (DOCKER / "compose.yaml").read_text()
    psql("-c", re.search(r'psql -U postgres shop -c "(.*)"', comment)[1])
    assert re.search(r"exec varved varved read (.*)", comment)[1] == table.location
    assert orders() != before
    daemon.wait_for_rows(table, orders())
    table.assert_holds(orders())

    # The publication must leave a table without a key free to change.
    psql("-c", "CREATE TABLE keyless (n int); INSERT INTO keyless VALUES (1); DELETE FROM keyless; DROP TABLE keyless")
    psql("-c", "ALTER TABLE orders ALTER status DROP NOT NULL; TRUNCATE orders")
    psql("-c", "INSERT INTO orders (id, customer_id, region, status, total) VALUES (2, 1, 'us', NULL, 1)")
    daemon.wait_for_rows(table, orders())

    daemon.stop()
    assert not process.succeeds(health_check)


def test_two_pods_share_the_tables_and_one_takes_over(lake, s3, shop):
    lake.move_to_s3(s3)
    configure(lake, swap(MANIFESTS["ConfigMap"]["data"]["varved.toml"], "my-lake", "varved"), "kafka:9092")
    environment = {variable["name"]: variable["value"] for variable in CONTAINER["env"]}
    environment["VARVED_HTTP__TOKEN"] = "from-the-secret"
    command = instruction("ENTRYPOINT") + instruction("CMD")
    pods = [Process(lake, command, environment) for _ in range(MANIFESTS["Deployment"]["spec"]["replicas"])]
    for pod in pods:
        for probe in "livenessProbe", "readinessProbe":
            pod.daemon.wait_for(probe, partial(pod.get, CONTAINER[probe]["httpGet"]["path"]))
    table = lake.table(ORDERS)
    wait_for("a table for each pod", lambda: [len(pod.running()) for pod in pods] == [1, 1])
    other, owner = sorted(pods, key=lambda pod: table.name in pod.running())
    owner.daemon.wait_for_rows(table, orders())

    owner.daemon.process.terminate()
    assert owner.daemon.process.wait(POD["terminationGracePeriodSeconds"]) == 0
    psql("-c", "UPDATE orders SET region = 'asia', total = total + 1 WHERE id = 2")
    other.daemon.wait_for_rows(table, orders())
    table.assert_holds(orders())
    assert json_lines(owner.daemon.log)


def test_the_unit_starts_reloads_and_stops(lake, shop):
    def reloads():
        commands = (line.replace("$MAINPID", str(daemon.process.pid)) for line in unit_values("ExecReload"))
        return all(process.succeeds(command.split()) for command in commands)

    configure_example(lake, "local.toml")
    start = unit_values("ExecStart")[0].split()
    process = Process(lake, start, dict(value.split("=") for value in unit_values("Environment")))
    daemon = process.daemon
    daemon.wait_for_rows(lake.table(ORDERS), orders())

    lake.config.write_text(lake.config.read_text() + f'[[table]]\ntopic = "{CUSTOMERS}"\ncommit_interval = "1s"\n')
    assert reloads()
    daemon.wait_for_rows(lake.table(CUSTOMERS), customers())

    lake.config.write_text(lake.config.read_text() + "misspelt = 1\n")
    assert not reloads()
    daemon.stop()
    assert [str(Process(lake, start).daemon.process.wait(DEADLINE_S))] == unit_values("RestartPreventExitStatus")


def test_the_example_for_a_database_keeps_personal_data_out(kafka, lake, shop):
    configure_example(lake, "database.toml")
    lake.environment |= {"HASH_KEY": "key", "VARVED_HTTP__LISTEN": free_address()}
    wait_for("the snapshot", lambda: sum(kafka.ends(CUSTOMERS).values()) == len(customers()) and kafka.ends(ORDERS))
    lake.catch_up()
    stored = lake.table(CUSTOMERS).read()
    assert "card_number" not in stored.column_names
    hashes = [hmac.new(b"key", row["email"].encode(), "sha256").hexdigest() for row in customers()]
    assert sorted(stored["email"].to_pylist()) == sorted(hashes)
    assert {path.name for path in Path(lake.warehouse).glob("shop*")} == {"shop_public_customers", "shop_public_orders"}


def test_limits_leave_room_for_the_budget_and_the_last_commits():
    service, limits = SERVICES["varved"], CONTAINER["resources"]["limits"]
    for config, limit, grace in [
        (mounted("varved", CONFIG_PATH).read_text(), service["mem_limit"], service["stop_grace_period"]),
        (MANIFESTS["ConfigMap"]["data"]["varved.toml"], limits["memory"], POD["terminationGracePeriodSeconds"]),
        ((ROOT / "config/local.toml").read_text(), *unit_values("MemoryMax"), *unit_values("TimeoutStopSec")),
    ]:
        assert mebibytes(limit) >= 1.25 * mebibytes(tomllib.loads(config).get("memory", "1GiB"))
        assert int(str(grace).removesuffix("s")) > LAST_COMMITS_S


def test_ports_agree_and_are_published_on_loopback():
    port = re.search(r"^ENV VARVED_HTTP__LISTEN=0\.0\.0\.0:(\d+)$", DOCKERFILE, re.M)[1]
    assert CONTAINER["ports"] == [{"name": "http", "containerPort": int(port)}]
    assert SERVICES["varved"]["ports"] == [f"127.0.0.1:{port}:{port}"]
    assert SERVICES["varved"]["environment"]["VARVED_HTTP__TOKEN"]
    for service in SERVICES.values():
        assert all(published.startswith("127.0.0.1:") for published in service.get("ports", []))


def test_the_image_and_the_package_get_every_file_that_the_build_reads(tmp_path):
    context = tmp_path / "context"
    for name in re.findall(r"^!(.*)$", (ROOT / ".dockerignore").read_text(), re.M):
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
    cargo = partial(subprocess.check_output, text=True, timeout=DEADLINE_S)
    cargo(["cargo", "metadata", "--no-deps", "--format-version", "1"], cwd=context)
    packaged = cargo(["cargo", "package", "--list", "--allow-dirty"], cwd=ROOT).splitlines()
    included = [
        (file.parent / name).resolve().relative_to(ROOT)
        for file in (ROOT / "src").rglob("*.rs")
        for name in re.findall(r'include_(?:str|bytes)!\(\s*"(.*?)"', file.read_text())
    ]
    assert included
    for path in included:
        assert (context / path).exists() and str(path) in packaged, path
