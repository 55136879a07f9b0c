#!/usr/bin/env python3
"""Reads a table over Arrow Flight: from storage where it can, and from the server where it cannot.

pip install pyarrow
examples/flight_client.py grpc://127.0.0.1:8815 orders
"""

import base64
import json
import os
import sys
from typing import Any
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import flight, fs

DESCRIBED = "data:application/json;base64,"


def from_storage(place: dict[str, Any]) -> pa.Table:
    """The credentials are this process's own."""
    if place["format"] != "parquet":
        raise ValueError(f"this client cannot read the format {place['format']}")
    url, options = urlsplit(place["location"]), place["options"]
    if url.scheme == "s3":
        store = fs.S3FileSystem(endpoint_override=options.get("endpoint"), region=options.get("region"))
        path = url.netloc + unquote(url.path)
    else:
        store, path = fs.FileSystem.from_uri(place["location"])
    with store.open_input_file(path) as file:
        return pq.ParquetFile(file).read(columns=options["columns"])


def read_endpoint(
    client: flight.FlightClient, endpoint: flight.FlightEndpoint, call: flight.FlightCallOptions
) -> pa.Table:
    failures = []
    for uri in (location.uri.decode() for location in endpoint.locations):
        if uri.startswith(DESCRIBED):
            place = json.loads(base64.b64decode(uri.removeprefix(DESCRIBED)))
            try:
                return from_storage(place)
            except (OSError, ValueError) as error:
                failures.append(f"{place['location']}: {error}")
    try:
        return client.do_get(endpoint.ticket, call).read_all()
    except (OSError, pa.ArrowException) as error:
        raise OSError("no location is usable: " + "; ".join([*failures, f"the server: {error}"])) from error


def main(server: str, *path: str) -> None:
    token = os.environ.get("FLIGHT_TOKEN")
    call = flight.FlightCallOptions(headers=[(b"authorization", f"Bearer {token}".encode())] if token else [])
    client = flight.connect(server)
    info = client.get_flight_info(flight.FlightDescriptor.for_path(*path), call)
    for endpoint in info.endpoints:
        for row in read_endpoint(client, endpoint, call).to_pylist():
            print(json.dumps(row, default=str))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except (OSError, pa.ArrowException) as failure:
        sys.exit(f"error: {failure}")
