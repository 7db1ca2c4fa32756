"""Endpoints and keys, through real sockets."""

import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress

import numpy as np
import pytest
from messages import MATCHES, PAIR
from processes import (
    TIMEOUT_SECONDS,
    find_free_endpoint,
    find_free_port,
    get_error_line,
    run_crossband,
    wait_until,
)
from synthetic_video import PushedRig

from crossband import CrossbandError, FrameSender, Subscriber
from crossband.daemon.outputs.publisher import Publisher
from crossband.daemon.sources.cameras.pushed import PushedCamera
from crossband.keys import ServerKeys, create_key_pair
from crossband.redaction import redact_secrets


def has_ipv6_loopback():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


def open_publisher(endpoint, keys=None):
    return closing(Publisher(endpoint, "mast", keys, threading.Event()))


@pytest.mark.parametrize("name", ["Subscriber", "FrameSender"])
def test_clients_import_no_heavy_library(name):
    code = f"import sys; from crossband import {name}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "cv2", "av", "pydantic", "yaml", "typer", "rich"} & set(loaded)


@pytest.mark.skipif(not has_ipv6_loopback(), reason="needs the address ::1")
def test_an_ipv6_endpoint_carries_matches_and_pushed_frames():
    with open_publisher("tcp://[::1]:*") as publisher, Subscriber(publisher.endpoint) as subscriber:
        publisher.wait_for_subscriber()
        publisher.write(MATCHES, PAIR)
        assert subscriber.recv(TIMEOUT_SECONDS).seq == MATCHES.seq and publisher.publishes_images
    endpoint = f"tcp://[::1]:{find_free_port()}"
    with closing(PushedCamera(endpoint, None)), FrameSender(endpoint) as sender:
        wait_until(lambda: sender.send(PAIR.thermal.image))


def test_an_ipc_endpoint_is_exclusive_and_deletes_no_file(tmp_path):
    endpoint = f"ipc://{tmp_path}/rig"
    with open_publisher(endpoint), pytest.raises(CrossbandError, match="already in use"):
        open_publisher(endpoint)
    with socket.socket(socket.AF_UNIX) as other_program:
        other_program.bind(f"{tmp_path}/foreign")
        other_program.listen()
        with pytest.raises(CrossbandError, match="already in use"):
            open_publisher(f"ipc://{tmp_path}/foreign")
    with open_publisher(f"ipc://{tmp_path}/foreign"):  # left behind, as by a killed daemon
        (tmp_path / "notes").write_text("user data")
    with pytest.raises(CrossbandError, match="not a socket"):
        open_publisher(f"ipc://{tmp_path}/notes")
    assert (tmp_path / "notes").read_text() == "user data"


def test_curve_admits_only_listed_clients(tmp_path, start_daemon):
    names = [tmp_path / name for name in ("server", "clients/robot", "unlisted")]
    assert run_crossband("keys", *names).returncode == 0
    assert "never replaced" in get_error_line("keys", names[0])
    assert (tmp_path / "server.key_secret").stat().st_mode & 0o077 == 0
    robot, unlisted = ((tmp_path / "server.key", f"{name}.key_secret") for name in names[1:])
    options = (
        "--server-key",
        tmp_path / "server.key_secret",
        "--allow-clients",
        tmp_path / "clients",
    )
    with PushedRig(find_free_endpoint(), find_free_endpoint(), keys=robot) as cameras:
        daemon = start_daemon("run", *cameras.arguments, *options, keys=robot)
        daemon.wait_for_matches()
        for keys in (unlisted, ()):
            with (
                Subscriber(daemon.endpoint, None, *keys) as subscriber,
                FrameSender(cameras.arguments[3], *keys) as sender,
            ):
                sender.send(np.zeros((8, 8), np.uint8))
                daemon.wait_for_matches(after_ns=time.time_ns() + 500_000_000)
                assert subscriber.recv_any(0) is None
        daemon.stop()
    assert "8x8" not in daemon.log


def test_rejected_clients_connect_once_a_restarted_daemon_lists_them(tmp_path):
    server, other, robot = (
        create_key_pair(tmp_path / name) for name in ("server", "other", "robot")
    )
    publish_endpoint, push_endpoint = find_free_endpoint(), find_free_endpoint()
    with (
        Subscriber(publish_endpoint, None, server[0], robot[1]) as subscriber,
        FrameSender(push_endpoint, server[0], robot[1]) as sender,
    ):
        for listed in (other, robot):
            keys = ServerKeys.load(server[1], listed[0])
            with (
                open_publisher(publish_endpoint, keys=keys) as daemon,
                closing(PushedCamera(push_endpoint, keys)) as camera,
            ):

                def try_exchange():
                    daemon.write(MATCHES, PAIR)
                    sender.send(np.zeros((8, 8), np.uint8), np.int64(1), np.int64(1))
                    return [bool(subscriber.recv(0.1)), bool(next(camera.read_captures()))]

                if listed is robot:
                    wait_until(lambda: all(try_exchange()))
                else:
                    assert not any(any(try_exchange()) for _ in range(4))


def test_a_server_key_without_an_allow_list_is_refused(tmp_path):
    with pytest.raises(CrossbandError, match="only together"):
        ServerKeys.load(tmp_path / "server.key_secret", None)


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://admin:hunter2@127.0.0.1/stream",
        "RTSP://admin:a@b/c hunter2@127.0.0.1/stream",
        "rtps://admin:hunter2@127.0.0.1/stream",
        "rtsp:/admin:hunter2@127.0.0.1/stream",
        "http://127.0.0.1/video?user=admin&pwd=hunter2&channel=1",
        "rtsp://127.0.0.1/user=admin_password=hunter2_channel=1",
    ],
)
def test_passwords_are_redacted(url):
    assert "hunter2" not in redact_secrets(url) and "127.0.0.1" in redact_secrets(url)


@pytest.mark.parametrize(
    "arguments", [["replay"], ["replay", "--thermal", "x", "--visible"], ["run", "a"]]
)
def test_a_misplaced_url_is_not_echoed_with_its_password(arguments):
    done = run_crossband(*arguments, "rtsp://admin:hunter2@127.0.0.1/stream")
    assert done.returncode and "hunter2" not in done.stdout + done.stderr
