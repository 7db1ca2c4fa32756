"""A live daemon through one fault after another, on pushed frames."""

import json
import os
import signal
import socket
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import zmq
from processes import Daemon, count_unaccounted_frames, find_free_endpoint, wait_until
from synthetic_video import RIG, PushedRig, compute_precision, write_calibration

from crossband import FrameSender
from crossband.daemon.sources.rigs import open_live_source
from crossband.rig_settings import RigSettings

SECOND = 10**9


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    directory = tmp_path_factory.mktemp("live")
    cameras = PushedRig(find_free_endpoint(), find_free_endpoint())
    calibration = write_calibration(directory / "rig.yaml")
    with Daemon(["run", *cameras.arguments, "--calibration", calibration], directory) as daemon:
        daemon.wait_for_status("disconnected")  # the cameras start late
        with cameras:
            yield daemon, cameras, calibration


@pytest.fixture
def live(running):
    """Each test starts from a healthy rig, and must leave a daemon that recovers."""
    daemon, cameras, _ = running
    daemon.wait_for_matches(after_ns=time.time_ns())
    yield daemon, cameras
    cameras.set_rig(RIG)
    cameras.clock_errors_ns = {"visible": 0, "thermal": 0}
    wait_until(
        lambda: compute_precision(RIG, vars(daemon.wait_for_matches(after_ns=time.time_ns()))) > 0.8
    )
    daemon.wait_for_status("ok")


def assert_fault_state(daemon, state, expected_detail):
    assert expected_detail in daemon.wait_for_status(state).detail
    wait_until(lambda: json.loads(daemon.http_get("/readyz")[1])["state"] == state)
    assert (daemon.http_get("/healthz")[0], daemon.http_get("/readyz")[0]) == (200, 503)
    assert daemon.get_metric("crossband_state", state=state) == 1


def test_a_healthy_rig_is_ready_and_has_metrics(live):
    daemon, _ = live
    wait_until(lambda: daemon.http_get("/readyz")[0] == 200)
    message = daemon.wait_for_matches()
    assert (message.clock, message.skew_ns) == ("unix", 0)
    assert message.visible_frame == message.thermal_frame
    for name in ("pairs_total", "matches_total", "match_score_sum", "latency_seconds_sum"):
        assert daemon.get_metric(f"crossband_{name}", rig="rig") > 0
    assert daemon.get_metric("crossband_frames_total", camera="thermal") > 0
    assert daemon.get_metric("crossband_stage_seconds_count", stage="match") > 0
    lines = daemon.http_get("/metrics")[1].splitlines()
    assert all(line.startswith(("#", "crossband_")) for line in lines)


def test_a_silent_camera_is_disconnected(live):
    daemon, cameras = live
    cameras.cameras["thermal"] = None
    assert_fault_state(daemon, "disconnected", "thermal camera")
    assert daemon.get_metric("crossband_camera_connected", camera="thermal") == 0


def test_night_is_dark(live):
    daemon, cameras = live
    cameras.cameras["visible"] = lambda n: np.random.default_rng(n).integers(0, 4, (240, 320), "u1")
    assert_fault_state(daemon, "dark", "light")


def test_a_frozen_camera_is_not_matched(live):
    daemon, cameras = live
    cameras.cameras["thermal"] = lambda _: RIG.render_thermal(0)
    assert_fault_state(daemon, "frozen", "thermal")
    assert daemon.wait_for_status().last_seq == daemon.wait_for_status().last_seq
    assert (
        daemon.get_metric("crossband_frames_dropped_total", camera="thermal", reason="frozen") > 0
    )


def test_a_shutter_that_stops_the_stream_is_no_disconnection(live):
    daemon, cameras = live
    before = daemon.get_metric("crossband_camera_reconnects_total", camera="thermal")
    cameras.cameras["thermal"] = None
    time.sleep(0.8)
    cameras.set_rig(RIG)
    daemon.wait_for_matches(after_ns=time.time_ns())
    assert daemon.get_metric("crossband_camera_reconnects_total", camera="thermal") == before


def test_a_change_of_resolution_is_reported_and_not_matched(live):
    daemon, cameras = live
    cameras.cameras["thermal"] = lambda n: RIG.render_thermal(n)[::2, ::2]
    assert_fault_state(daemon, "wrong_size", "160x120")
    message = daemon.wait_for_message(lambda m: m.kind == "matches")
    assert (message.thermal_size, len(message.score)) == ((160, 120), 0)


def test_a_camera_on_a_clock_of_its_own_still_pairs(live):
    daemon, cameras = live
    cameras.clock_errors_ns["thermal"] = -3600 * SECOND
    message = daemon.wait_for_matches(after_ns=time.time_ns() + SECOND)
    assert abs(message.visible_frame - message.thermal_frame) <= 1


def test_a_corrupt_pushed_frame_is_counted(live):
    daemon, cameras = live
    with zmq.Context() as context, context.socket(zmq.PUSH) as sender:
        sender.connect(cameras.arguments[3])
        sender.send(b"frame junk")
    labels = {"camera": "thermal", "reason": "corrupt"}
    wait_until(lambda: daemon.get_metric("crossband_frames_dropped_total", **labels) == 1)


def test_sighup_reloads_the_calibration_and_a_bad_file_changes_nothing(live, running):
    daemon, _, path = running
    moved = replace(RIG, thermal_shift=(0.5, 0))
    write_calibration(path, moved)
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_for_message(lambda m: m.calibration_id == moved.get_calibration().id)
    path.write_text("homography: nonsense")
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "not reloaded" in daemon.log)
    assert (
        daemon.wait_for_matches(after_ns=time.time_ns()).calibration_id
        == moved.get_calibration().id
    )


def test_a_bumped_rig_is_flagged_and_realigned(live):
    daemon, cameras = live
    before = daemon.wait_for_matches().calibration_id
    cameras.set_rig(bumped := replace(RIG, thermal_shift=(40, 0)))
    assert daemon.wait_for_status("drifted").alignment["drift_px"] > 3
    message = daemon.wait_for_message(lambda m: m.kind == "matches" and m.calibration_id != before)
    assert compute_precision(bumped, vars(daemon.wait_for_matches(message.visible_time_ns))) > 0.8
    assert daemon.get_metric("crossband_recalibrations_total") == 1


def test_at_the_end_every_frame_is_accounted_for(start_daemon):
    with PushedRig(find_free_endpoint(), find_free_endpoint()) as cameras:
        cameras.clock_errors_ns["thermal"] = SECOND // 30
        daemon = start_daemon("run", *cameras.arguments, "--max-skew-ms", 0.01)
        assert_fault_state(daemon, "out_of_sync", "--max-skew-ms")
        cameras.clock_errors_ns["thermal"] = 0
        daemon.wait_for_matches()
        assert count_unaccounted_frames(daemon.stop()) == [0, 0]


def test_under_overload_the_newest_pair_is_taken_and_the_rest_are_counted():
    endpoints = find_free_endpoint(), find_free_endpoint()
    with (
        open_live_source(RigSettings(visible=endpoints[0], thermal=endpoints[1])) as source,
        ExitStack() as stack,
    ):
        senders = [stack.enter_context(FrameSender(endpoint)) for endpoint in endpoints]
        for number in range(20):
            now_ns = time.time_ns()
            for sender, image in zip(
                senders, (RIG.render_visible(number), RIG.render_thermal(number)), strict=True
            ):
                wait_until(partial(sender.send, image, now_ns, number))
            time.sleep(0.01)
        wait_until(lambda: source.counter.get_drop_counts("thermal") == {"overload": 19})
        assert source.get_pair(60).thermal.number == 19 and source.get_pair(0) is None


def test_systemd_hears_of_a_daemon_that_is_blocked_in_an_open(tmp_path, start_daemon):
    for name in ("visible", "thermal"):
        os.mkfifo(tmp_path / name)  # opening one blocks until there is a writer
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(60)
        daemon = start_daemon(
            *("run", "--visible", tmp_path / "visible", "--thermal", tmp_path / "thermal"),
            *("--log-format", "json"),
            env=os.environ | {"NOTIFY_SOCKET": str(tmp_path / "notify")},
        )
        assert systemd.recv(99) == b"READY=1"
        assert b"WATCHDOG=1" in list(iter(lambda: systemd.recv(99), b"STATUS=disconnected"))
        assert systemd.recv(99) == b"WATCHDOG=1"
        daemon.stop()
    assert {json.loads(line)["level"] for line in daemon.log.splitlines()} == {"info"}
