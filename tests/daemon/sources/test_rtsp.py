"""Faults of network cameras, against a real RTSP server and a real HTTP one."""

import base64
import queue
import signal
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import cv2
import numpy as np
import pytest
from processes import count_unaccounted_frames, get_error_line, run_crossband, wait_until
from rtsp_server import MEDIAMTX, PASSWORD, RtspRig
from synthetic_video import RIG, write_calibration, write_video

from crossband import CrossbandError
from crossband.daemon.sources.cameras.streams import StreamCamera, escape_credentials
from crossband.daemon.sources.rigs import open_live_source
from crossband.rig_settings import RigSettings


@pytest.fixture
def rig(tmp_path):
    if not MEDIAMTX:
        pytest.skip("needs mediamtx: make rtsp-server")
    with RtspRig(tmp_path) as rig:
        yield rig


def test_a_daemon_outlives_its_rtsp_cameras_faults(rig, tmp_path, start_daemon):
    daemon = start_daemon("run", *rig.arguments, "--calibration", write_calibration(tmp_path / "c"))

    def assert_recovers():
        message = daemon.wait_for_matches(after_ns=time.time_ns())
        assert np.median(np.abs(message.thermal_xy - message.visible_xy)) < 5
        daemon.wait_for_status("ok")

    assert "refused" in daemon.wait_for_status("disconnected").detail  # they start late
    rig.start_server()
    assert_recovers()

    rig.cameras["thermal"] = None  # it stays connected, and sends nothing
    assert "thermal camera" in daemon.wait_for_status("disconnected").detail
    wait_until(lambda: "timed out" in daemon.log)
    rig.cameras["thermal"] = RIG.render_thermal
    assert_recovers()

    rig.cameras["thermal"] = lambda _: RIG.render_thermal(0)
    daemon.wait_for_status("frozen")
    rig.cameras["thermal"] = RIG.render_thermal
    assert_recovers()

    rig.kill_server()
    statuses = [daemon.wait_for_status("disconnected")]
    rig.start_server()
    assert_recovers()
    assert daemon.get_metric("crossband_camera_reconnects_total", camera="visible") >= 1

    rig.server.send_signal(signal.SIGSTOP)  # every read and every open now blocks
    statuses.append(daemon.wait_for_status("disconnected"))
    metrics = daemon.http_get("/metrics")[1] + daemon.http_get("/healthz")[1]
    statuses.append(daemon.stop())
    assert count_unaccounted_frames(statuses[-1]) == [0, 0]
    assert "rtsp://" in daemon.log and PASSWORD not in f"{daemon.log}{metrics}{statuses}"


def test_probe_describes_rtsp_cameras_and_names_a_wrong_password(rig, tmp_path):
    rig.start_server()
    done = run_crossband("probe", *rig.arguments, "--seconds", 1, cwd=tmp_path)
    assert done.stdout.count("rtsp h264") == 2 and "skew" in done.stdout, done.stderr
    wrong = rig.urls["thermal"].replace(PASSWORD, "wrong-pw")
    error = get_error_line(
        "probe", "--visible", rig.urls["visible"], "--thermal", wrong, cwd=tmp_path
    )
    assert "thermal camera" in error and "wrong-pw" not in error


class MotionJpeg(BaseHTTPRequestHandler):
    """Ten frames a second, which FFmpeg takes for 25."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        with suppress(ConnectionError):
            for number in range(600):
                time.sleep(0.1 - time.time() % 0.1)
                jpeg = cv2.imencode(".jpg", getattr(RIG, f"render_{self.path[1:]}")(number))[
                    1
                ].tobytes()
                head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                self.wfile.write(head.encode() + jpeg + b"\r\n")


@contextmanager
def serve_http(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def url():
    with serve_http(MotionJpeg) as url:
        yield url


def test_a_stalled_open_does_not_hold_up_the_other_camera(url):
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        stalled = f"rtsp://127.0.0.1:{silent_server.getsockname()[1]}/visible"
        with open_live_source(RigSettings(visible=stalled, thermal=f"{url}/thermal")) as source:
            wait_until(lambda: source.counter.get_read_count("thermal") > 2)
            assert "no frame yet" in source.readers["visible"].get_fault()  # it has not timed out


def test_http_cameras_are_timed_by_arrival(url):
    with open_live_source(
        RigSettings(visible=f"{url}/visible", thermal=f"{url}/thermal")
    ) as source:
        pairs = [source.get_pair(60) for _ in range(12)]
    assert pairs[0].thermal.size == (320, 240)
    assert np.median(np.diff([pair.visible.time_ns for pair in pairs])) > 0.07e9


@pytest.mark.parametrize("password", ["pass#word", "123#x", "a/b?c", "p@ss#1", "50%25#"])
def test_reserved_characters_in_a_password_reach_the_camera(password):
    received = queue.SimpleQueue()

    class PasswordHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            if credentials := self.headers["Authorization"]:
                received.put((self.path, base64.b64decode(credentials.split()[1]).decode()))
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            self.end_headers()

    with serve_http(PasswordHandler) as url, pytest.raises(CrossbandError, match="401"):
        next(StreamCamera(url.replace("//", f"//admin:{password}@") + "/v", 1).read_captures())
    assert received.get_nowait() == ("/v", f"admin:{password.replace('%25', '%')}")


@pytest.mark.parametrize(
    "url", ["rtsp://cam.local:554/a@b", "http://u:p@cam/v?mail=a@b.org", "rtsp://[::1]:554/a@b"]
)
def test_an_at_sign_after_the_host_is_not_taken_for_credentials(url):
    assert escape_credentials(url) == url


def test_mpeg4_joined_between_keyframes_gives_only_correct_images(tmp_path):
    images = [RIG.render_visible(number) for number in range(30)]
    data = write_video(tmp_path / "whole.ts", images, "mpeg4").read_bytes()
    with av.open(tmp_path / "whole.ts") as container:
        positions = [packet.pos for packet in container.demux(video=0)]
    (tmp_path / "joined.ts").write_bytes(data[: positions[0]] + data[positions[3] :])
    captures = list(StreamCamera(str(tmp_path / "joined.ts"), 1).read_captures())
    decoded = [capture.image for capture in captures if not isinstance(capture, CrossbandError)]
    assert len(decoded) == 18  # from the keyframe at 12
    assert min(map(cv2.PSNR, decoded, images[12:])) > 20


def test_srt_is_refused_with_its_cause():
    sources = "--visible", "srt://127.0.0.1:1", "--thermal", "srt://127.0.0.1:2"
    assert "srt:// is not supported" in get_error_line("probe", *sources)
