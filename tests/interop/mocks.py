"""HTTP servers that the rig has no real one of."""

import base64
import json
import re
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from harness import STREAMS


@contextmanager
def serving(handler, tls=None):
    """Yields the server's URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def relay(url, stays_up):
    """Yields a URL that leads to a server. `stays_up` sees all that is sent, and may cut off the answer."""
    parts, lines = urlsplit(url), []

    class Line(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection((parts.hostname, parts.port)) as server:
                lines.append(self.request)
                for end in server, self.request:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self.answer, args=[server], daemon=True).start()
                while sent := self.request.recv(1 << 20):
                    if not stays_up(sent):
                        self.request.shutdown(socket.SHUT_RDWR)
                    server.sendall(sent)
                server.shutdown(socket.SHUT_WR)

        def answer(self, server):
            with suppress(OSError):
                while answer := server.recv(1 << 20):
                    self.request.sendall(answer)
            with suppress(OSError):
                self.request.shutdown(socket.SHUT_RDWR)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 128

    with Server(("127.0.0.1", 0), Line) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield url.replace(f":{parts.port}", f":{server.server_address[1]}")
        finally:
            server.shutdown()
            for line in lines:
                with suppress(OSError):
                    line.shutdown(socket.SHUT_RDWR)


class Handler(BaseHTTPRequestHandler):
    def has_login(self):
        return self.headers["Authorization"] == "Basic " + base64.b64encode(b"varved:varved-secret").decode()

    def answer(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Registry(Handler):
    """The one call of Confluent's schema registry that a consumer needs, with the schemas of `pg-avro`."""

    def do_GET(self):
        asked = re.match(r"/schemas/ids/(\d+)", self.path)
        file = asked and STREAMS / "pg-avro/schemas" / f"{asked[1]}.avsc"
        if not file or not file.exists():
            return self.answer({"error_code": 40403, "message": "Schema not found"}, 404)
        self.answer({"schema": file.read_text()})


class RegistryWithLogin(Registry):
    def do_GET(self):
        return super().do_GET() if self.has_login() else self.send_error(401)


def unsigned_jwt(**claims):
    parts = (base64.urlsafe_b64encode(json.dumps(part).encode()).decode() for part in ({"alg": "none"}, claims))
    return "".join(f"{part.rstrip('=')}." for part in parts)


class TokenServer(Handler):
    """OAuth 2's client-credentials grant."""

    TOKEN = unsigned_jwt(sub="varved", exp=4_000_000_000)

    def do_POST(self):
        form = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.has_login() or b"grant_type=client_credentials" not in form:
            return self.send_error(401)
        self.answer({"access_token": self.TOKEN, "token_type": "Bearer", "expires_in": 3600})
