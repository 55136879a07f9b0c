"""Services start when a test first needs them. `run` stops and wipes them."""

import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness", "broker", "published")

from broker import Broker  # noqa: E402
from events import Accounts  # noqa: E402
from harness import Lake, rig  # noqa: E402

PORTS_OF_A_RIG = 100


def pytest_configure(config):
    """Under `-n`, each worker has servers of its own, since tests kill them."""
    if worker := getattr(config, "workerinput", None):
        number = int(worker["workerid"].removeprefix("gw"))
        base = int(os.environ.get("VARVED_RIG_PORT_BASE", "19000")) + PORTS_OF_A_RIG * number
        state = Path(os.environ["VARVED_RIG_STATE"], f"ports-{base}")
        state.mkdir(exist_ok=True)
        # PostgreSQL runs as another user.
        state.chmod(0o755)
        os.environ.update(VARVED_RIG_PORT_BASE=str(base), VARVED_RIG_STATE=str(state))


@pytest.fixture(scope="session")
def kafka():
    return Broker(rig("start", "kafka"))


@pytest.fixture
def lake(tmp_path, kafka):
    lake = Lake(tmp_path, kafka.address)
    yield lake
    lake.close()


@pytest.fixture
def s3():
    yield rig("start", "s3")
    rig("kill", "s3")


@pytest.fixture
def accounts(request, kafka):
    """A source table with an empty topic of its own."""
    accounts = Accounts(request.node.name.replace("[", "_").rstrip("]").lower())
    kafka.create(accounts.name)
    return accounts


@pytest.fixture
def report(record_property):
    """Takes a line of measurements, which is printed after the tests."""
    return lambda line: record_property("figures", line)


def pytest_terminal_summary(terminalreporter):
    for result in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for _, line in result.user_properties:
            terminalreporter.write_line(f"{result.head_line}: {line}")
