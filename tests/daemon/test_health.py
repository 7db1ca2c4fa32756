"""/healthz, /readyz and the systemd watchdog of a live daemon."""

import json
import os
import socket
from contextlib import suppress

from processes import find_free_endpoint, wait_until
from synthetic_video import PushedRig


def read_available(receive):
    """Returns what a non-blocking descriptor holds now."""
    chunks = []
    with suppress(BlockingIOError):
        while chunk := receive(65536):
            chunks.append(chunk)
    return chunks


def test_a_blocked_matching_thread_is_reported_as_stalled_until_it_resumes(tmp_path, start_daemon):
    os.mkfifo(fifo := tmp_path / "matches")
    reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)  # the daemon blocks once the pipe is full
    environment = os.environ | {"NOTIFY_SOCKET": str(tmp_path / "notify")}
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as systemd,
        PushedRig(find_free_endpoint(), find_free_endpoint()) as cameras,
    ):
        systemd.bind(environment["NOTIFY_SOCKET"])
        daemon = start_daemon("run", *cameras.arguments, "--output", fifo, env=environment)
        daemon.wait_for_matches()
        assert daemon.http_get("/healthz")[0] == 200

        daemon.wait_for_status("stalled")
        code, body = daemon.http_get("/healthz")
        assert (code, json.loads(body)["state"]) == (503, "stalled")
        assert daemon.http_get("/readyz")[0] == 503
        assert daemon.get_metric("crossband_state", state="stalled") == 1
        assert b"WATCHDOG=1" in read_available(systemd.recv)
        daemon.wait_for_status("stalled")
        assert b"WATCHDOG=1" not in read_available(systemd.recv)

        def is_ready():
            read_available(lambda size: os.read(reader, size))
            return daemon.http_get("/readyz")[0] == 200

        wait_until(is_ready)
        wait_until(lambda: b"WATCHDOG=1" in read_available(systemd.recv))
    os.close(reader)
