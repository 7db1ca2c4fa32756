"""Subscribers of every kind: asyncio, C++, and a robot's Python that has no torch."""

import asyncio
import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zmq
from messages import COMPLETE_MATCHES, MATCHES, PAIR, STATUS
from processes import (
    CROSSBAND,
    ROOT,
    TIMEOUT_SECONDS,
    find_free_endpoint,
    find_program,
    read_json_lines,
    run_checked,
    start_process,
    wait_until,
)
from synthetic_video import write_image_recording

from crossband import Calibration, Subscriber, client, transport, wire
from crossband.daemon.outputs.publisher import Publisher

FINISHED = replace(STATUS, mode="replay", state="finished")
ROBOT_PYTHON = ROOT / ".venv/robot/bin/python"
ROBOT_SCRIPT = """
import asyncio, importlib.util, sys
from types import SimpleNamespace as Fields
from crossband import FrameSender, Mapper, Subscriber, read_matches
from crossband.ros import images, messages

async def main():
    async for message in (subscriber := Subscriber(sys.argv[1], frames=True, registration=True)):
        last = message
    headers = {"visible": None, "thermal": None}
    for topic in messages.TOPIC_TYPES:
        messages.build_topic_message(lambda kind, **fields: fields, topic, last, headers)
    assert last.registration.warp_thermal(last.thermal_image).shape == last.visible_image.shape[:2]
    assert next(read_matches(sys.argv[2])).calibration.id == last.calibration_id
    pixel = Fields(width=1, height=1, step=3, encoding="rgb8", is_bigendian=0, data=b"rgb")
    FrameSender("inproc://nobody").send(images.to_image(pixel))
    print(*Mapper(last, subscriber.calibration).to_thermal(last.visible_xy[0]), subscriber.lost)

assert not any(map(importlib.util.find_spec, ["torch", "cv2", "yaml", "pydantic"]))
asyncio.run(main())
"""


class FakeDaemon:
    """Publishes the messages that a test supplies."""

    def __init__(self, endpoint=None):
        self.endpoint = endpoint or find_free_endpoint()
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.XPUB)
        self._socket.rcvtimeo = TIMEOUT_SECONDS * 1000
        self._socket.bind(self.endpoint)
        self._subscribed = False

    def send(self, *messages):
        while not self._subscribed:
            self._subscribed = self._socket.recv().startswith(b"\1matches")
        for message in messages:
            self._socket.send(message if isinstance(message, bytes) else wire.encode(message))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._context.destroy(linger=1000)


def create_messages(*seqs, **changes):
    return [replace(MATCHES, seq=seq, **changes) for seq in seqs]


@pytest.fixture
def publisher():
    with FakeDaemon() as publisher:
        yield publisher


@pytest.fixture
def subscriber(publisher):
    with Subscriber(publisher.endpoint) as subscriber:
        yield subscriber


def run_replay(directory, endpoint):
    """Replays five pairs to a subscriber, and returns the JSON Lines rows."""
    recording, log = write_image_recording(directory / "recording", 5), directory / "matches.jsonl"
    options = "--publish", endpoint, "--wait-for-subscriber", "--output", log
    run_checked(*CROSSBAND, "replay", recording, *options)
    return read_json_lines(log)


def test_the_preview_encoding_is_pinned():
    preview = wire.PreviewMessage("mast", MATCHES.run_id, 41, b"visible JPEG", b"thermal JPEG")
    assert wire.encode(preview) == (ROOT / "tests/golden/preview.v1.bin").read_bytes()


def test_async_iteration_counts_losses_and_ends_with_the_replay(publisher, subscriber):
    async def receive():
        return [message.seq async for message in subscriber]

    publisher.send(*create_messages(0, 1, 4), replace(FINISHED, last_seq=5))
    assert asyncio.run(receive()) == [0, 1, 4]
    assert (subscriber.lost, subscriber.finished, subscriber.alive) == (3, True, False)


def test_async_receive_does_not_block_the_loop_and_is_cancellation_safe(publisher, subscriber):
    async def scenario():
        assert await subscriber.recv_async(0.02) is None
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(subscriber.recv_async(), 0.02)
        pending = asyncio.create_task(subscriber.recv_async())
        await asyncio.sleep(0.02)
        publisher.send(*create_messages(*range(20)))
        seqs = [(await asyncio.wait_for(pending, TIMEOUT_SECONDS)).seq]
        for turn_count in range(19):
            task = asyncio.create_task(subscriber.recv_async())
            for _ in range(turn_count % 3):
                await asyncio.sleep(0)
            seqs.append((await (subscriber.recv_async() if task.cancel() else task)).seq)
        return seqs

    assert asyncio.run(scenario()) == list(range(20))


@pytest.mark.parametrize("latest", [Subscriber.latest, lambda s: asyncio.run(s.latest_async())])
def test_latest_skips_a_backlog_without_counting_it_as_lost(publisher, subscriber, latest):
    publisher.send(*create_messages(*range(50)))
    assert latest(subscriber).seq == 49 and subscriber.lost == 0


def test_a_daemon_restart_is_not_counted_as_loss():
    endpoint = find_free_endpoint()
    with Subscriber(endpoint) as subscriber, ThreadPoolExecutor() as pool:
        received = pool.submit(lambda: [subscriber.recv(TIMEOUT_SECONDS).run_id for _ in range(2)])
        with FakeDaemon(endpoint) as first:
            first.send(
                *create_messages(41, run_id="a"), replace(STATUS, run_id="a", state="finished")
            )
        with FakeDaemon(endpoint) as second:
            second.send(*create_messages(50, run_id="b"))
            assert received.result() == ["a", "b"]
        assert subscriber.alive and subscriber.lost == 0 and subscriber.status is None


def test_a_replay_that_pauses_keeps_its_connection(monkeypatch):
    monkeypatch.setattr(transport, "_RECONNECT_SECONDS", 0.05)
    with zmq.Context() as context, context.socket(zmq.XPUB) as daemon:
        daemon.bind(endpoint := find_free_endpoint())
        with Subscriber(endpoint) as subscriber:
            assert {daemon.recv()[:7] for _ in range(3)} == {b"\1status", b"\1matche", b"\1client"}
            daemon.send(wire.encode(replace(STATUS, mode="replay")))
            time.sleep(0.2)
            assert subscriber.recv_any(TIMEOUT_SECONDS).mode == "replay"
            assert not any(subscriber.recv(0.1) for _ in range(3))
            assert not daemon.poll(0)  # no subscription has ended


def test_status_provides_the_calibration_and_alive_times_out(publisher, subscriber, monkeypatch):
    assert not subscriber.alive and subscriber.calibration is None
    publisher.send(STATUS, MATCHES)
    assert subscriber.recv(TIMEOUT_SECONDS) and subscriber.alive
    assert subscriber.calibration.to_thermal([10, 20]).tolist() == [[5, 10]]
    monkeypatch.setattr(client, "_SILENT_SECONDS", 0.02)
    assert subscriber.recv(0.03) is None and not subscriber.alive


@pytest.mark.parametrize("receive", [Subscriber.recv, Subscriber.latest])
def test_the_calibration_is_that_of_the_message_whatever_the_status(publisher, subscriber, receive):
    current = replace(MATCHES, calibration=Calibration.identity((64, 48)))
    publisher.send(STATUS, current, STATUS)
    message = receive(subscriber, TIMEOUT_SECONDS)
    assert subscriber.calibration == message.calibration == current.calibration


def test_iteration_ends_when_a_replay_disconnects_without_finishing():
    endpoint = find_free_endpoint()
    with Subscriber(endpoint) as subscriber:
        with FakeDaemon(endpoint) as daemon:
            daemon.send(replace(STATUS, mode="replay"), *create_messages(0, 1, 2))
        assert [message.seq for message in subscriber] == [0, 1, 2]
        assert subscriber.finished and subscriber.status.detail.startswith("error: ")


def test_rigs_behind_one_endpoint_are_counted_separately(publisher, subscriber):
    other = {"rig": "rover", "run_id": "other"}
    publisher.send(
        *create_messages(0),
        *create_messages(70, **other),
        *create_messages(2),
        *create_messages(71, **other),
    )
    assert all(subscriber.recv(TIMEOUT_SECONDS) for _ in range(4)) and subscriber.lost == 1


def test_the_torch_free_install_subscribes(tmp_path):
    if not ROBOT_PYTHON.exists():
        pytest.skip("needs the torch-free environment: run `make robot-python`")
    endpoint = find_free_endpoint()
    command = ROBOT_PYTHON, "-I", "-c", ROBOT_SCRIPT, endpoint, tmp_path / "matches.jsonl"
    with start_process(*command, stdout=subprocess.PIPE) as robot:
        last = run_replay(tmp_path, endpoint)[-1]
        *xy, lost = map(float, robot.communicate(timeout=TIMEOUT_SECONDS)[0].split())
    assert np.allclose(xy, last["thermal_xy"][0], atol=1.5) and lost == 0


@pytest.fixture(scope="module")
def cpp_subscriber(tmp_path_factory):
    if not all(Path("/usr/include", name).exists() for name in ("zmq.hpp", "msgpack.hpp")):
        pytest.skip("needs cppzmq-dev and libmsgpack-cxx-dev: run `make system-packages`")
    binary = tmp_path_factory.mktemp("cpp") / "subscriber"
    flags = "-std=c++17", "-DMSGPACK_NO_BOOST", "-Wall", "-Wextra", "-Werror"
    run_checked(
        find_program("g++"), *flags, ROOT / "examples/cpp/subscriber.cpp", "-lzmq", "-o", binary
    )
    return binary


def run_cpp_subscriber(binary, *messages):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with FakeDaemon() as publisher, start_process(binary, publisher.endpoint, **streams) as process:
        publisher.send(*messages)
        return process.communicate(timeout=TIMEOUT_SECONDS)[0].splitlines(), process.returncode


def test_cpp_receives_the_logged_matches(cpp_subscriber, tmp_path):
    endpoint = find_free_endpoint()
    with start_process(cpp_subscriber, endpoint, stdout=subprocess.PIPE) as process:
        logged = run_replay(tmp_path, endpoint)
        *lines, last_line = process.communicate(timeout=TIMEOUT_SECONDS)[0].splitlines()
    assert last_line == "finished, 0 lost" and len(lines) == 5
    for line, pair in zip(lines, logged, strict=True):
        seq, count, *match = map(float, re.findall(r"-?[\d.]+", line))
        table = np.column_stack([pair["visible_xy"], pair["thermal_xy"], pair["score"]])
        assert (seq, count) == (pair["seq"], len(table))
        assert abs(table - match).max(axis=1).min() < 0.01


def test_cpp_receives_every_optional_field(cpp_subscriber):
    endpoint, pair = find_free_endpoint(), PAIR
    with start_process(cpp_subscriber, endpoint, "--extras", stdout=subprocess.PIPE) as process:
        with closing(Publisher(endpoint, "mast", None, threading.Event(), True)) as publisher:
            wait_until(lambda: publisher.needs_registration)
            for _ in range(200):  # more than it is sent without acknowledging
                publisher.write(COMPLETE_MATCHES, pair)
            publisher.send_final_status(FINISHED)
        lines = process.communicate(timeout=TIMEOUT_SECONDS)[0].splitlines()
    assert len(lines) == 6 * 200 + 1 and lines[1:6] == [
        "  first: track 7, sigma 0.50",
        "  first: z 8.50",
        "  scale 0.50",
        "  field 8x6",
        f"  thermal 64x48 uint16, byte sum {pair.thermal.image.view(np.uint8).sum()}",
    ]


def test_cpp_ends_when_a_replay_disconnects_without_finishing(cpp_subscriber):
    endpoint = find_free_endpoint()
    with start_process(cpp_subscriber, endpoint, stdout=subprocess.PIPE) as process:
        with FakeDaemon(endpoint) as daemon:
            daemon.send(replace(STATUS, mode="replay"), MATCHES)
        assert process.communicate(timeout=TIMEOUT_SECONDS)[0].endswith("finished, 0 lost\n")


def test_cpp_reads_the_golden_messages_and_counts_losses(cpp_subscriber):
    golden = [(ROOT / f"tests/golden/{kind}.v1.bin").read_bytes() for kind in ("status", "matches")]
    last_line = replace(FINISHED, last_seq=43, calibration=None)
    assert run_cpp_subscriber(cpp_subscriber, *golden, last_line) == (
        ["mast #41: 2 matches, best (10.00, 20.50) -> (5.00, 10.25) at 0.75", "finished, 2 lost"],
        0,
    )


@pytest.mark.parametrize(
    ("changes", "cause"), [({"schema": 2}, "schema 2"), ({"score": b""}, "differ in number")]
)
def test_cpp_rejects_invalid_messages(cpp_subscriber, changes, cause):
    topic, body = wire.unpack(wire.encode(MATCHES))
    lines, code = run_cpp_subscriber(cpp_subscriber, wire.pack(topic, body | changes))
    assert code == 1 and cause in lines[-1]
