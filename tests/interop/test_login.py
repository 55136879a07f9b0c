"""SCRAM, on the rig's second listener."""

import pytest


def configure(lake, accounts, mechanism, password):
    host, port = lake.brokers.split(":")
    options = {
        "security.protocol": "sasl_plaintext",
        "sasl.mechanism": mechanism,
        "sasl.username": "varved",
        "sasl.password": password,
    }
    lake.configure({"topic": accounts.name}, kafka={"brokers": f"{host}:{int(port) + 1}", "options": options})


@pytest.mark.parametrize("mechanism", ["SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_scram(kafka, lake, accounts, mechanism):
    configure(lake, accounts, mechanism, "varved-secret")
    kafka.send(accounts.changes(50))
    lake.environment["VARVED_LOG"] = "trace"
    assert "varved-secret" not in lake.catch_up()
    lake.table(accounts.name).assert_holds(accounts.rows)


@pytest.mark.parametrize("level", ["info", "trace"])
def test_wrong_password(lake, accounts, level):
    configure(lake, accounts, "SCRAM-SHA-256", "not-the-password")
    lake.environment["VARVED_LOG"] = level
    log = lake.catch_up(status=1)
    assert "not-the-password" not in log
    assert any("authentication" in line.lower() for line in log.splitlines() if line.startswith("error")), log[-2000:]
