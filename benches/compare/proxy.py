"""A proxy for HTTP that counts requests, and holds each one back as a distant server would.

It parses nothing, and the kernel moves the bytes, so it takes little from the cores that it shares with varved.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

PIPE_BYTES = 1 << 16


def relay(source: socket.socket, target: socket.socket, before_sending: Callable[[], None]) -> None:
    """Moves bytes until either side hangs up. `before_sending` runs while they still wait in `source`."""
    outlet, inlet = os.pipe()
    with suppress(OSError):
        while source.recv(1, socket.MSG_PEEK):
            before_sending()
            waiting = os.splice(source.fileno(), inlet, PIPE_BYTES)
            while waiting:
                waiting -= os.splice(outlet, target.fileno(), waiting)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
    os.close(outlet)
    os.close(inlet)


@contextmanager
def proxy(endpoint: str, delay_s: float, requests: list[str]) -> Iterator[str]:
    """Gives the proxy's URL, and adds the first line of each request to `requests`."""
    host, port = endpoint.removeprefix("http://").split(":")

    class Connection(BaseRequestHandler):
        def handle(self) -> None:
            client = self.request
            # A client sends its next request only after the answer, so its first bytes after an answer start one.
            answered = threading.Event()
            answered.set()

            def note_request() -> None:
                if answered.is_set():
                    answered.clear()
                    requests.append(client.recv(1024, socket.MSG_PEEK).split(b"\r")[0].decode(errors="replace"))
                    time.sleep(delay_s)

            with socket.create_connection((host, int(port))) as server:
                for side in [client, server]:
                    side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                answers = threading.Thread(target=relay, args=(server, client, answered.set), daemon=True)
                answers.start()
                relay(client, server, note_request)
                answers.join()

    class Server(ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Connection) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_address[1]}"
        finally:
            listener.shutdown()
