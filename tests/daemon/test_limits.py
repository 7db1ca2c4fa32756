"""The limits on size and on threads, with real processes."""

import os
import re
import resource
import struct
import subprocess
import sys
import time
import zlib
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import zmq
from messages import MATCHES
from processes import (
    TIMEOUT_SECONDS,
    find_free_endpoint,
    get_error_line,
    run_checked,
    start_process,
    wait_until,
)
from synthetic_video import RIG, PushedRig, write_image, write_video

from crossband import CrossbandError, FrameSender, wire
from crossband.limits import MAX_FRAME_BYTES, MAX_MESSAGE_BYTES

MIB = 2**20
MINIMAL_ENVIRONMENT = os.environ | {"OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
OVERSIZED_SIDE = 16_000  # 256 million pixels, which the libraries' own limits would let through
JPEG_SIZE, HUGE_JPEG_SIZE = (
    struct.pack(">BHH", 8, 240, 320),
    struct.pack(">BHH", 8, OVERSIZED_SIDE, OVERSIZED_SIDE),
)
# Runs a command, then prints its libraries' peak thread count and their thread settings.
THREAD_COUNT_SCRIPT = """
import atexit, os, sys, threading, time
from crossband.cli.app import main

def sample_threads():
    while not time.sleep(0.002):
        python_ids = {thread.native_id for thread in threading.enumerate()}
        native.append(set(map(int, os.listdir("/proc/self/task"))) - python_ids)
        python.update(python_ids)

def print_report():
    import cv2, torch
    # A Python thread is not listed as it starts and ends.
    peak_count = max(len(threads - python) for threads in native)
    print(peak_count, cv2.getNumThreads(), torch.get_num_threads())

native, python = [], set()
threading.Thread(target=sample_threads, daemon=True).start()
atexit.register(print_report)
main()
"""


@cache
def measure_baseline_bytes():
    """Builds of torch differ by hundreds of megabytes."""
    code = "import av, cv2, torch; print(open('/proc/self/status').read())"
    return 1024 * int(
        re.search(
            r"VmData:\s+(\d+)", run_checked(sys.executable, "-c", code, env=MINIMAL_ENVIRONMENT)
        )[1]
    )


def limit_memory(mebibytes, get_baseline=measure_baseline_bytes):
    """Options for a process that can allocate only so much more than its libraries take."""
    limit = get_baseline() + mebibytes * MIB
    return {
        "preexec_fn": partial(resource.setrlimit, resource.RLIMIT_DATA, (limit, limit)),
        "env": MINIMAL_ENVIRONMENT,
    }


def get_peak_mebibytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


def encode_png(width, height):
    """A valid black image."""

    def encode_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    compressor, header = zlib.compressobj(1), struct.pack(">IIB4x", width, height, 8)
    rows = (
        b"".join(compressor.compress(bytes(1 + width)) for _ in range(height)) + compressor.flush()
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(encode_chunk, (b"IHDR" + header, b"IDAT" + rows, b"IEND"))
    )


def encode_tiff(width, height):
    """A valid black image, whose strips are all the same row."""
    row, tags = zlib.compress(bytes(width)), 9
    offsets = 8 + 2 + 12 * tags + 4
    counts, data = offsets + 4 * height, offsets + 8 * height
    values = {256: width, 257: height, 258: 8, 259: 8, 262: 1, 273: offsets, 277: 1, 278: 1}
    entries = [
        struct.pack("<HHII", tag, 4, height if tag in (273, 279) else 1, value)
        for tag, value in (values | {279: counts}).items()
    ]
    strips = struct.pack("<I", data) * height + struct.pack("<I", len(row)) * height
    return b"II*\0" + struct.pack("<IH", 8, tags) + b"".join(entries) + bytes(4) + strips + row


def encode_jpeg():
    return (
        cv2.imencode(".jpg", RIG.render_visible(0))[1].tobytes().replace(JPEG_SIZE, HUGE_JPEG_SIZE)
    )


def encode_avi(directory, codec, old, new):
    return (
        write_video(directory / "small.avi", [RIG.render_visible(0)] * 2, codec)
        .read_bytes()
        .replace(old, new)
    )


OVERSIZED_FILES = {
    "huge.png": lambda _: encode_png(OVERSIZED_SIDE, OVERSIZED_SIDE),
    "thin.png": lambda _: encode_png(900_000, 50),
    "huge.jpg": lambda _: encode_jpeg(),
    "huge.tif": lambda _: encode_tiff(OVERSIZED_SIDE, OVERSIZED_SIDE),
    "huge.y4m": lambda _: (
        f"YUV4MPEG2 W{OVERSIZED_SIDE} H{OVERSIZED_SIDE} F25:1 C420\nFRAME\n".encode() + bytes(999)
    ),
    "frames.avi": lambda directory: encode_avi(directory, "mjpeg", JPEG_SIZE, HUGE_JPEG_SIZE),
    "header.avi": lambda directory: encode_avi(
        directory,
        "ffv1",
        struct.pack("<II", 320, 240),
        struct.pack("<II", OVERSIZED_SIDE, OVERSIZED_SIDE),
    ),
}


@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_a_huge_frame_is_refused_from_its_header(tmp_path, name):
    """Decoding it would run out of memory, or give another error."""
    (path := tmp_path / name).write_bytes(OVERSIZED_FILES[name](tmp_path))
    sources = "--visible", path, "--thermal", path, "--threads", 2
    error = get_error_line("replay", *sources, "--output", tmp_path / "out", **limit_memory(800))
    assert name in error and "over the limit" in error


def test_a_huge_file_is_refused_from_its_length(tmp_path):
    with (huge := tmp_path / "huge.png").open("wb") as file:
        file.truncate(4000 * MIB)  # sparse
    sources = "--visible", huge, "--thermal", huge, "--output", tmp_path / "out", "--threads", 2
    assert "160 MiB" in get_error_line("replay", *sources, **limit_memory(800))
    assert "1,000,000 bytes" in get_error_line(
        "replay", *sources, "--calibration", huge, **limit_memory(800)
    )


def test_running_out_of_memory_is_a_one_line_error(tmp_path):
    large = write_image(tmp_path / "large.png", np.zeros((7000, 7000, 3), np.uint16))
    sources = "--visible", large, "--thermal", large, "--threads", 2
    error = get_error_line("replay", *sources, "--output", tmp_path / "out", **limit_memory(500))
    assert "out of memory" in error


def test_a_thread_start_failure_is_a_one_line_error(tmp_path):
    """Their stacks alone are over the cap."""
    small = write_image(tmp_path / "small.png", RIG.render_thermal(0))
    sources = "--visible", small, "--thermal", small, "--threads", 64
    error = get_error_line("replay", *sources, "--output", tmp_path / "out", **limit_memory(200))
    assert "lower --threads" in error


def test_a_daemon_refuses_huge_pushed_frames_and_keeps_matching(start_daemon):
    with PushedRig(find_free_endpoint(), find_free_endpoint()) as cameras, zmq.Context() as context:
        daemon = start_daemon("run", *cameras.arguments, "--threads", 2, **limit_memory(1000))
        daemon.wait_for_matches()
        before = get_peak_mebibytes(daemon.process)
        with context.socket(zmq.PUSH) as sender:
            dropped = sender.get_monitor_socket(zmq.EVENT_DISCONNECTED)
            sender.linger = 0
            sender.connect(cameras.arguments[3])
            topic, frame = wire.unpack(wire.encode_frame(RIG.render_thermal(0), 0, None))
            sender.send(
                wire.pack(topic, frame | {"width": OVERSIZED_SIDE, "height": OVERSIZED_SIDE})
            )
            wait_until(lambda: "over the limit" in daemon.log)
            sender.send(bytes(MAX_FRAME_BYTES + 1), copy=False)
            assert dropped.poll(TIMEOUT_SECONDS * 1000)
            dropped.close()
        daemon.wait_for_matches(after_ns=time.time_ns())
        assert get_peak_mebibytes(daemon.process) - before < 100
        daemon.stop()


@pytest.mark.parametrize("shape", [(8000, 8000), (8, 40_000), (7000, 7000, 4)])
def test_a_sender_enforces_the_daemons_limits(shape):
    with FrameSender("inproc://nobody") as sender, pytest.raises(CrossbandError, match="limit"):
        sender.send(np.zeros(shape, np.uint8))


def test_a_subscriber_refuses_a_huge_message_and_reconnects():
    endpoint = find_free_endpoint()
    script = f"from crossband import Subscriber; print(Subscriber({endpoint!r}).recv().seq)"
    with (
        zmq.Context() as context,
        context.socket(zmq.XPUB) as publisher,
        start_process(
            sys.executable,
            "-c",
            script,
            stdout=subprocess.PIPE,
            **limit_memory(200, get_baseline=int),
        ) as subscriber,
    ):
        publisher.linger, publisher.rcvtimeo = 0, TIMEOUT_SECONDS * 1000
        publisher.bind(endpoint)
        wait_until(lambda: publisher.recv() == b"\1matches/")
        publisher.send(b"matches/mast " + bytes(16 * MAX_MESSAGE_BYTES), copy=False)
        wait_until(lambda: publisher.send(wire.encode(MATCHES)) or subscriber.poll() is not None)
        assert subscriber.communicate()[0] == f"{MATCHES.seq}\n"


def test_the_thread_limit_applies_to_every_library(tmp_path):
    for modality in ("visible", "thermal"):
        frames = [getattr(RIG, f"render_{modality}")(number) for number in range(8)]
        write_video(tmp_path / f"{modality}.mp4", frames, "libx264")
    (tmp_path / "config").write_text("threads: 1")

    def count_threads(*options):
        """The peak count of native threads; OpenCV's setting; torch's."""
        command = "replay", ".", "--render", "out.mkv", "--overwrite", *options
        environment = os.environ | {"OMP_NUM_THREADS": "4"}
        output = run_checked(
            sys.executable, "-c", THREAD_COUNT_SCRIPT, *command, cwd=tmp_path, env=environment
        )
        return list(map(int, output.splitlines()[-1].split()))

    assert count_threads("--threads", 1) == count_threads("--config", "config") == [0, 1, 1]
    started, opencv, _ = count_threads("--threads", 3)
    assert started >= 4 and opencv == 3  # two helpers for each decoder, at the least
