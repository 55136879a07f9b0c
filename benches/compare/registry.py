"""A schema registry that knows the workload's two Avro schemas. `registry.py PORT` runs it alone, for profiling."""

import json
import signal
import sys
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from rig import serve
from schemas import AVRO

PORT_OFFSET = 81
ANSWERS = {f"/schemas/ids/{number}": json.dumps({"schema": schema}).encode() for number, schema in AVRO.items()}


class Registry(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        body = ANSWERS.get(urlsplit(self.path).path, b"")
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


if __name__ == "__main__":
    with serve(Registry, int(sys.argv[1])):
        signal.pause()
