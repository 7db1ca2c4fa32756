"""A small HTTP server that binds to loopback by default."""

import socket
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from crossband.errors import CrossbandError


class Server(ThreadingTCPServer):
    """Binds on construction, and purpose after `serve_in_background`."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: str, handler: type["Handler"], option: str, purpose: str) -> None:
        """address: HOST:PORT. `option` and `purpose` appear in error messages."""
        host, _, port = address.rpartition(":")
        if not port.isdecimal() or int(port) > 65535 or "/" in host:
            raise CrossbandError(f"{option} must be HOST:PORT, not {address!r}")
        host = host or "127.0.0.1"
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._is_serving = False
        try:
            super().__init__((host.strip("[]"), int(port)), handler)
        except OSError as error:
            cause = str(error.strerror).lower()
            raise CrossbandError(f"cannot serve {purpose} on {address}: {cause}") from None
        self.origin = f"http://{host}:{self.server_address[1]}"

    def serve_in_background(self) -> None:
        threading.Thread(target=self.serve_forever, args=[0.1], name="http", daemon=True).start()
        self._is_serving = True

    def close(self) -> None:
        if self._is_serving:
            self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    timeout = 5  # seconds that an idle client may hold a thread

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        """Disables the request log."""

    def send_body(self, code: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(code)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
