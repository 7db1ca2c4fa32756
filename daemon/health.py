"""Interfaces for supervisors: /metrics, /healthz, /readyz and systemd notifications."""

import json
import os
import socket
from contextlib import suppress
from http import HTTPStatus

from prometheus_client.exposition import choose_encoder

from crossband import web
from crossband.daemon.metrics import create_registry
from crossband.daemon.status import StatusMonitor


class HealthServer(web.Server):
    def __init__(self, address: str) -> None:
        super().__init__(address, _Handler, "--metrics", "metrics")
        self.url = f"{self.origin}/metrics"

    def start(self, monitor: StatusMonitor) -> None:
        self.monitor, self.registry = monitor, create_registry(monitor)
        self.serve_in_background()


class _Handler(web.Handler):
    server: HealthServer

    def do_GET(self) -> None:
        path, monitor = self.path.partition("?")[0], self.server.monitor
        if path in ("/metrics", "/"):
            encode, content_type = choose_encoder(self.headers.get("Accept", ""))
            self.send_body(HTTPStatus.OK, content_type, encode(self.server.registry))
        elif path in ("/healthz", "/readyz"):
            state, detail = monitor.get_state()
            is_healthy = state == "ok" if path == "/readyz" else state != "stalled"
            body = json.dumps({"state": state, "detail": detail}) + "\n"
            code = HTTPStatus.OK if is_healthy else HTTPStatus.SERVICE_UNAVAILABLE
            self.send_body(code, "application/json", body.encode())
        else:
            self.send_error(HTTPStatus.NOT_FOUND)


def notify_systemd(message: str) -> None:
    """sd_notify(3); does nothing outside a unit of Type=notify."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, suppress(OSError):
            channel.setblocking(False)
            channel.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)
