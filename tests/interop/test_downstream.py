"""Other people's clients on the Flight server, and stock readers on derived tables and rollups."""

import base64
import json
import re
import runpy
import subprocess
import sys
from collections import defaultdict
from statistics import mean
from urllib.request import ProxyHandler, build_opener

import adbc_driver_flightsql.dbapi as adbc
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trustme
from pyarrow import flight

from events import Accounts
from harness import RIG, STOCK_READERS, STREAMS, Judge, assert_same_rows, json_lines, recording

EXAMPLE = RIG.parents[1] / "examples/flight_client.py"
example = runpy.run_path(EXAMPLE)
NO_TOKEN = flight.FlightCallOptions()


def serve(lake, *tables, **settings):
    """Returns the daemon and its URL."""
    lake.configure(*tables, flight={"listen": "127.0.0.1:0"} | settings)
    daemon = lake.start()
    return daemon, daemon.wait_for("the server", lambda: re.search(r"Flight at (\S+)\n", daemon.log))[1]


def info(client, *path):
    return client.get_flight_info(flight.FlightDescriptor.for_path(*path))


def described(endpoint):
    return json.loads(base64.b64decode(endpoint.locations[0].uri.split(b",")[1]))


def loaded(lake, name="accounts", **settings):
    accounts = Accounts(name)
    lake.configure({"topic": name} | settings)
    lake.ingest(accounts.changes(300))
    return accounts


@pytest.mark.parametrize("name", sorted(path.name for path in STREAMS.glob("*types*")))
def test_tickets_and_locations_give_the_same_rows_in_every_type(lake, name):
    lake.configure({"topic_pattern": ".*"})
    lake.ingest(recording(name))
    client = flight.connect(serve(lake, topology={"zone": "a"})[1])
    listed = list(client.list_flights())
    assert listed
    for one in listed:
        table = lake.table(one.descriptor.path[0].decode())
        table.do("compact")
        endpoints = info(client, table.name).endpoints
        by_ticket = [client.do_get(endpoint.ticket).read_all() for endpoint in endpoints]
        assert sum(map(len, by_ticket)) == len(table.read())
        for endpoint, rows in zip(endpoints, by_ticket, strict=True):
            place, stored = described(endpoint), example["from_storage"](described(endpoint))
            assert rows.schema == stored.schema == one.schema == client.get_schema(one.descriptor).schema
            assert rows.to_string(preview_cols=1000) == stored.to_string(preview_cols=1000) and len(rows) == len(stored)
            assert [location.uri.decode() for location in endpoint.locations[1:2]] == [place["location"]]
            assert place["topology"] == {"zone": "a"} and endpoint.expiration_time


def test_locations_on_s3_and_presigned(lake, s3, monkeypatch):
    lake.move_to_s3(s3)
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "NO_PROXY":
        monkeypatch.setenv(name, lake.environment[name])
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    accounts = loaded(lake, partition_by="region")
    client = flight.connect(serve(lake, presign=True)[1])
    endpoints, rows = info(client, "accounts").endpoints, []
    for endpoint in endpoints:
        place, by_ticket = described(endpoint), client.do_get(endpoint.ticket).read_all()
        assert place["options"]["endpoint"] == s3 and "varved-secret" not in str(place)
        signed = build_opener(ProxyHandler({})).open(endpoint.locations[1].uri.decode()).read()
        assert (
            by_ticket
            == example["from_storage"](place)
            == pq.read_table(pa.BufferReader(signed), columns=by_ticket.column_names)
        )
        rows.append(by_ticket)
    assert len(endpoints) == 2
    assert_same_rows(accounts.rows, pa.concat_tables(rows))


def test_the_example_prefers_storage_falls_back_and_fails_clearly(lake):
    accounts = loaded(lake)
    daemon, url = serve(lake)
    printed = subprocess.check_output([sys.executable, EXAMPLE, url, "accounts"], env=lake.environment, text=True)
    assert_same_rows(accounts.rows, pa.Table.from_pylist(json_lines(printed)))

    client = flight.connect(url)
    [near] = info(client, "accounts").endpoints
    elsewhere = base64.b64encode(json.dumps(described(near) | {"location": (lake.folder / "gone").as_uri()}).encode())
    far = flight.FlightEndpoint(near.ticket, [example["DESCRIBED"] + elsewhere.decode()])
    assert_same_rows(accounts.rows, example["read_endpoint"](client, far, NO_TOKEN))
    daemon.stop()
    assert_same_rows(accounts.rows, example["read_endpoint"](client, near, NO_TOKEN))
    with pytest.raises(OSError, match=r"no location is usable: .*gone.*the server"):
        example["read_endpoint"](client, far, NO_TOKEN)


def test_adbc_joins_prepares_and_browses_over_tls_with_a_token(lake):
    left, right = loaded(lake, "a"), loaded(lake, "b")
    authority, pem = trustme.CA(), str(lake.folder / "server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    url = serve(lake, token="s3cret", tls_cert=pem, tls_key=pem)[1]
    trust = {"adbc.flight.sql.client_option.tls_root_certs": authority.cert_pem.bytes().decode()}
    with pytest.raises(adbc.Error, match="token is wrong"):
        adbc.connect(url, db_kwargs=trust | {"username": "me", "password": "guess"}, autocommit=True)

    for login in {"adbc.flight.sql.authorization_header": "Bearer s3cret"}, {"username": "me", "password": "s3cret"}:
        with adbc.connect(url, db_kwargs=trust | login, autocommit=True) as connection, connection.cursor() as cursor:
            cursor.execute("SELECT id, a.region, b.version FROM a JOIN b USING (id)")
            both = [
                row | {"version": right.by_key[row["id"]]["version"]} for row in left.rows if row["id"] in right.by_key
            ]
            assert_same_rows(both, cursor.fetch_arrow_table())
            for region, below in ("eu", 50), ("us", 80):
                cursor.execute("SELECT count(*) FROM a WHERE region = ? AND id < ?", (region, below))
                assert cursor.fetchall() == [(sum(row["region"] == region and row["id"] < below for row in left.rows),)]

            cursor.execute("SELECT 3 * ?, ?", (1.5, 7))
            assert cursor.fetchall() == [(4.5, 7)]
            assert connection.adbc_get_info()["vendor_name"] == "varved"
            assert connection.adbc_get_table_types() == ["TABLE"]
            assert connection.adbc_get_table_schema("a").names == ["id", "region", "version"]
            [catalog] = connection.adbc_get_objects().read_all().to_pylist()
            assert [table["table_name"] for table in catalog["catalog_db_schemas"][0]["db_schema_tables"]] == ["a", "b"]
            with pytest.raises(adbc.Error, match="read-only"):
                cursor.execute("DELETE FROM a")


def test_pyarrow_follows_a_subscription_and_reads_the_buffer(kafka, lake, accounts):
    daemon, url = serve(lake, {"topic": accounts.name, "commit_interval": "1h", "commit_records": 100})
    client, records = flight.connect(url), accounts.changes(250)
    kafka.send(records)
    daemon.wait_for_commits(len(records) // 100)
    hot = info(client, accounts.name, "hot").endpoints[0].ticket
    wanted = sorted(accounts.rows, key=lambda row: row["id"])
    daemon.wait_for("the buffer", lambda: client.do_get(hot).read_all().sort_by("id").to_pylist() == wanted)

    stream = client.do_get(info(client, accounts.name, "subscribe", "earliest").endpoints[0].ticket)
    batches = []
    while (chunk := stream.read_chunk()).app_metadata is None:
        batches.append(chunk.data)
    stream.cancel()
    stored = lake.table(accounts.name).read("--as-of", json.loads(chunk.app_metadata.to_pybytes())["until"])
    pulled = pa.Table.from_batches(batches)
    assert_same_rows(stored.to_pylist(), pulled.filter(pa.compute.field("_change") == "upsert"))


def test_stock_readers_read_derived_tables_rollups_and_the_hudi_location(lake):
    accounts, versions, records = Accounts("accounts"), defaultdict(list), []
    query = "SELECT nullif(id % 7, 0) AS bucket, count(*) AS n FROM accounts GROUP BY 1"
    lake.configure({"topic": "accounts", "rollup": {"version": "avg"}}, {"name": "counts", "sql": query})
    for _ in range(3):
        for record in (batch := accounts.changes(150)):
            after = record["payload"] and json.loads(record["payload"])["payload"]["after"]
            key = json.loads(record["key"])["payload"]["id"]
            versions[key] = [*versions[key], after["version"]] if after else []
        records += batch
        lake.ingest(records)
    [whole] = info(flight.connect(serve(lake)[1]), "accounts", "hudi").endpoints
    place, judge = described(whole), Judge(lake.folder)
    assert place["format"] == "hudi"
    judge.ask("means", place["location"], as_of=place["instant"])
    judge.ask("counts", lake.table("counts").location)
    counts = [{"bucket": n or None, "n": sum(key % 7 == n for key in accounts.by_key)} for n in range(7)]
    means = [row | {"version": float(mean(versions[row["id"]]))} for row in accounts.rows]
    for reader in STOCK_READERS:
        assert_same_rows(counts, judge.result(reader, "counts"))
        assert_same_rows(means, judge.result(reader, "means"))
