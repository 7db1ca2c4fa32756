"""Runs the daemon on an RTSP camera and a pushed one, injecting one fault after another.

Fails if memory grows 2% after the warm-up, threads or descriptors grow, matches are slow to resume,
a frame is unaccounted for, or SIGTERM is slow. Needs `make rtsp-server`, and Linux.
"""

import argparse
import signal
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import zmq

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from processes import Daemon, count_unaccounted_frames, find_free_endpoint
from rtsp_server import RtspRig
from synthetic_video import RIG, PushedRig, write_calibration

from crossband import Calibration, Subscriber

WARM_UP_ROUNDS = 3


class FaultInjector:
    """Each fault lasts until the daemon has reported it."""

    def __init__(self, daemon, rtsp, pushed):
        self.daemon, self.rtsp, self.pushed = daemon, rtsp, pushed
        self.resume_seconds = {}

    def inject_all(self):
        night = np.zeros((240, 320, 3), np.uint8)
        faults = {
            "server restarts": ("disconnected", self._kill_server()),
            "server hangs": ("disconnected", self._suspend_server()),
            "stream is silent": ("disconnected", _replace_camera(self.rtsp, "visible", None)),
            "night": ("dark", _replace_camera(self.rtsp, "visible", lambda _: night)),
            "sender is silent": ("disconnected", _replace_camera(self.pushed, "thermal", None)),
            "shutter": (
                "frozen",
                _replace_camera(self.pushed, "thermal", lambda _: RIG.render_thermal(0)),
            ),
            "size changes": (
                "wrong_size",
                _replace_camera(self.pushed, "thermal", lambda n: RIG.render_thermal(n)[::2, ::2]),
            ),
        }
        for name, (state, fault) in faults.items():
            with fault:
                self.daemon.wait_for_status(state)
                self.wait_seconds(2)
            ended_ns = time.time_ns()
            resumed_ns = self.daemon.wait_for_matches(after_ns=ended_ns).sent_ns
            self.resume_seconds.setdefault(name, []).append((resumed_ns - ended_ns) / 1e9)
            self.wait_seconds(2)
        self._bump_and_restore()
        self._send_corrupt_frame()
        self.daemon.process.send_signal(signal.SIGHUP)
        self.daemon.http_get("/metrics")
        self.wait_seconds(10)

    def wait_seconds(self, seconds):
        until_ns = time.time_ns() + seconds * 1e9
        self.daemon.wait_for_message(lambda message: message.sent_ns > until_ns)

    @contextmanager
    def _kill_server(self):
        self.rtsp.kill_server()
        yield
        self.rtsp.start_server()

    @contextmanager
    def _suspend_server(self):
        self.rtsp.server.send_signal(signal.SIGSTOP)
        yield
        self.rtsp.server.send_signal(signal.SIGCONT)

    def _bump_and_restore(self):
        for rig in (replace(RIG, thermal_shift=(40, 0)), RIG):
            self.pushed.cameras["thermal"] = rig.render_thermal
            self.daemon.wait_for_message(lambda message, rig=rig: _is_aligned_to(rig, message))

    def _send_corrupt_frame(self):
        with zmq.Context() as context, context.socket(zmq.PUSH) as sender:
            sender.connect(self.pushed.arguments[3])
            sender.send(b"frame junk")


@contextmanager
def _replace_camera(rig, modality, camera):
    healthy, rig.cameras[modality] = rig.cameras[modality], camera
    yield
    rig.cameras[modality] = healthy


def _is_aligned_to(rig, message):
    calibration = message.kind == "status" and message.calibration
    return (
        calibration and Calibration.from_dict(calibration).distance_to(rig.get_calibration()) < 10
    )


def get_resource_usage(pid):
    """Resident megabytes, threads and descriptors."""
    process = Path(f"/proc/{pid}")
    kilobytes = (process / "status").read_text().split("VmRSS:")[1].split()[0]
    return int(kilobytes) / 1024, *(len(list((process / n).iterdir())) for n in ("task", "fd"))


def run_soak(minutes, directory):
    rtsp, pushed = RtspRig(directory), PushedRig(find_free_endpoint(), find_free_endpoint())
    rtsp.cameras["thermal"] = None
    del pushed.cameras["visible"]
    sources = "--visible", rtsp.urls["visible"], "--thermal", pushed.arguments[3]
    command = "run", *sources, "--calibration", write_calibration(directory / "rig.yaml")
    rtsp.start_server()
    with (
        rtsp,
        pushed,
        Daemon(command, directory) as daemon,
        Subscriber(daemon.endpoint),
    ):  # never read
        daemon.wait_for_status("ok")
        faults, samples, end = (
            FaultInjector(daemon, rtsp, pushed),
            [],
            time.monotonic() + 60 * minutes,
        )
        while time.monotonic() < end or len(samples) < WARM_UP_ROUNDS + 2:
            faults.inject_all()
            samples.append(get_resource_usage(daemon.process.pid))
            print("{:.1f} MB, {} threads, {} descriptors".format(*samples[-1]), flush=True)
        stop_time = time.monotonic()
        status = daemon.stop()
        return samples[WARM_UP_ROUNDS:], faults.resume_seconds, status, time.monotonic() - stop_time


def check_results(samples, resume_seconds, status, exit_seconds):
    first, last = (np.median(part, axis=0) for part in (samples[:3], samples[-3:]))
    growth, missing = last[0] / first[0] - 1, count_unaccounted_frames(status)
    checks = {
        f"memory: {first[0]:.1f} to {last[0]:.1f} MB, {growth:+.2%}": growth < 0.02,
        f"threads: {first[1]:.0f} to {last[1]:.0f}": last[1] <= first[1],
        f"descriptors: {first[2]:.0f} to {last[2]:.0f}": last[2] <= first[2],
        f"frames unaccounted for: {missing}": missing == [0, 0],
        f"exit after SIGTERM: {exit_seconds:.2f} s": exit_seconds < 2,
    }
    for name, times in resume_seconds.items():
        text = f"{name} x{len(times)}: matches in {median(times):.2f} s, at worst {max(times):.2f}"
        checks[text] = max(times) < 2
    print(status.detail)
    for text, passed in checks.items():
        print("ok  " if passed else "FAIL", text)
    return all(checks.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    with TemporaryDirectory() as directory:
        sys.exit(not check_results(*run_soak(parser.parse_args().minutes, Path(directory))))
