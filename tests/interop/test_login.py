"""TLS and logins. Every test logs at `trace`, where no secret may show."""

import os
import ssl

import pytest
import trustme

from harness import STREAMS, json_lines, recording
from mocks import RegistryWithLogin, TokenServer, serving

SECRET = "varved-secret"
WRONG_SECRET = "not-the-password"
# The rig's other listeners, counted from its plain one.
SASL, TLS = 1, -1


@pytest.fixture(autouse=True)
def trace(lake):
    lake.environment["VARVED_LOG"] = "trace"


@pytest.fixture
def https(lake):
    """A server's TLS context, and the file of the authority that signed it."""
    authority, context, file = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), lake.folder / "ca.pem"
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(file)
    return context, str(file)


def configure(lake, accounts, listener, options, **more):
    host, port = lake.brokers.split(":")
    kafka = {"brokers": f"{host}:{int(port) + listener}", "options": options} | more
    lake.configure({"topic": accounts.name}, kafka=kafka)


def sasl(mechanism, password=None):
    options = {"security.protocol": "sasl_plaintext", "sasl.mechanism": mechanism}
    return options | ({"sasl.username": "varved", "sasl.password": password} if password else {})


def assert_ingests(kafka, lake, accounts):
    kafka.send(accounts.changes(50))
    log = lake.catch_up()
    assert SECRET not in log and TokenServer.TOKEN not in log
    lake.table(accounts.name).assert_holds(accounts.rows)


def assert_fails(lake, cause):
    log = lake.catch_up(status=1)
    assert WRONG_SECRET not in log
    assert any(cause in line.lower() for line in log.splitlines() if line.startswith("error")), log[-2000:]


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_password(kafka, lake, accounts, mechanism):
    configure(lake, accounts, SASL, sasl(mechanism, SECRET))
    assert_ingests(kafka, lake, accounts)


def test_wrong_password(lake, accounts):
    configure(lake, accounts, SASL, sasl("SCRAM-SHA-256", WRONG_SECRET))
    assert_fails(lake, "authentication")


def test_oauth_token_file(kafka, lake, accounts):
    file = lake.folder / "token"
    file.write_text(f"{TokenServer.TOKEN}\n")
    configure(lake, accounts, SASL, sasl("OAUTHBEARER"), oauth={"token_file": str(file)})
    assert_ingests(kafka, lake, accounts)


def test_oauth_token_url(kafka, lake, accounts, https):
    context, ca_file = https
    with serving(TokenServer, context) as url:
        oauth = {"token_url": f"{url}/token", "client_id": "varved", "client_secret": SECRET, "ca_file": ca_file}
        configure(lake, accounts, SASL, sasl("OAUTHBEARER"), oauth=oauth)
        assert_ingests(kafka, lake, accounts)


def test_tls(kafka, lake, accounts):
    ca_file = f"{os.environ['VARVED_RIG_STATE']}/kafka/ca.pem"
    configure(lake, accounts, TLS, {"security.protocol": "ssl", "ssl.ca.location": ca_file})
    assert_ingests(kafka, lake, accounts)


def test_untrusted_broker(lake, accounts):
    configure(lake, accounts, TLS, {"security.protocol": "ssl"})
    assert_fails(lake, "certificate")


def test_registry_over_https(lake, https):
    (context, ca_file), topic = https, "avro.public.customers"
    with serving(RegistryWithLogin, context) as url:
        registry = {"url": url, "username": "varved", "password": SECRET, "ca_file": ca_file}
        lake.configure({"topic": topic}, registry=registry)
        assert SECRET not in lake.ingest(record for record in recording("pg-avro") if record["topic"] == topic)
    lake.table(topic).assert_holds(json_lines((STREAMS / f"pg-avro/expected/{topic}.jsonl").read_text()))
