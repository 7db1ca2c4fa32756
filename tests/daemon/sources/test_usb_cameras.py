"""USB cameras, against a stand-in for OpenCV's V4L2 capture that hands over mock buffers."""

import time

import cv2
import numpy as np
import pytest
from processes import wait_until
from sensor_frames import make_counts, make_preview, make_telemetry, pack_as_yuyv
from synthetic_video import RIG

from crossband import CrossbandError
from crossband.daemon.sources.cameras.devices import DeviceCamera, list_devices
from crossband.daemon.sources.rigs import open_live_source
from crossband.rig_settings import RigSettings


class MockDriver:
    """A device with (fourcc, width, height) modes; `buffer` makes a frame, given CONVERT_RGB."""

    def __init__(self, modes, buffer):
        self.modes, self.buffer, self.plugged, self.fps = modes, buffer, True, 30


class MockCapture:
    def __init__(self, driver):
        self._driver, self._mode = driver, driver.modes[0]
        self._convert, self._width = True, None

    def isOpened(self):
        return self._driver.plugged

    def set(self, name, value):
        assert not isinstance(value, bool)
        fourcc, *size = self._mode
        if name == cv2.CAP_PROP_CONVERT_RGB:
            self._convert = bool(value)
        elif name == cv2.CAP_PROP_FRAME_WIDTH:
            self._width = value
        elif name == cv2.CAP_PROP_FRAME_HEIGHT:
            size = self._width, value
        elif name == cv2.CAP_PROP_FPS:
            self._driver.fps = value
        elif name == cv2.CAP_PROP_FOURCC:
            fourcc = value.to_bytes(4, "little").decode()
        if modes := [mode for mode in self._driver.modes if mode[0] == fourcc]:
            self._mode = min(modes, key=lambda mode: np.abs(np.subtract(mode[1:], size)).sum())

    def get(self, name):
        return {
            cv2.CAP_PROP_FOURCC: cv2.VideoWriter.fourcc(*self._mode[0]),
            cv2.CAP_PROP_FRAME_WIDTH: self._mode[1],
            cv2.CAP_PROP_FRAME_HEIGHT: self._mode[2],
            cv2.CAP_PROP_FPS: self._driver.fps,
            cv2.CAP_PROP_POS_MSEC: time.monotonic() * 1000,
        }[name]

    def read(self):
        time.sleep(0.02)
        if not self._driver.plugged:
            return False, None
        buffer = self._driver.buffer(self._convert, self._mode)
        return buffer is not None, buffer

    def release(self):
        pass


def make_webcam_buffer(image, convert):
    return image if convert else cv2.imencode(".jpg", image)[1].reshape(1, -1)


@pytest.fixture
def open_source(monkeypatch):
    """Opens a source whose thermal camera is the given driver."""

    def open_source(thermal, **settings):
        webcam = MockDriver(
            [("YUYV", 640, 480), ("MJPG", 1280, 720)],
            lambda convert, mode: make_webcam_buffer(
                np.zeros((mode[2], mode[1], 3), "u1"), convert
            ),
        )
        drivers = {0: webcam, "/dev/thermal": thermal}
        monkeypatch.setattr(cv2, "VideoCapture", lambda device, api: MockCapture(drivers[device]))
        return open_live_source(RigSettings(visible="0", thermal="/dev/thermal", **settings))

    return open_source


def flatten_buffer(rows):
    return rows.view(np.uint8).reshape(1, -1)


def read_captures(monkeypatch, mode, buffers):
    """Returns each capture's image, or its error, until the buffers run out."""
    buffers = iter(buffers)
    driver = MockDriver([mode], lambda *_: next(buffers, None))
    monkeypatch.setattr(cv2, "VideoCapture", lambda device, api: MockCapture(driver))
    captures = DeviceCamera("0", "auto", None, None).read_captures()
    return [getattr(capture, "image", capture) for capture in captures]


LEPTON, BOSON, INFIRAY = make_counts(160, 120), make_counts(640, 512), make_counts(256, 192)
STACKED = pack_as_yuyv(make_preview(256, 192), INFIRAY)
WITH_FOOTER = np.vstack([LEPTON, make_telemetry(160, 2)])
CAMERAS = {
    "lepton": ([("UYVY", 160, 120), ("Y16 ", 160, 120)], LEPTON, LEPTON),
    "lepton with telemetry": ([("Y16 ", 160, 122)], WITH_FOOTER, LEPTON),
    "lepton, flat": ([("Y16 ", 160, 122)], flatten_buffer(WITH_FOOTER), LEPTON),
    "boson": ([("YU12", 640, 512), ("Y16 ", 640, 512)], BOSON, BOSON),
    "boson with telemetry": ([("Y16 ", 640, 514)], np.pad(BOSON, ((2, 0), (0, 0))), BOSON),
    "infiray": ([("YUYV", 256, 384), ("YUYV", 256, 192)], STACKED, INFIRAY),
    "infiray 386": (
        [("YUYV", 256, 386)],
        pack_as_yuyv(make_preview(256, 192), INFIRAY, make_telemetry(256, 2)),
        INFIRAY,
    ),
    "infiray 196": ([("YUYV", 256, 196)], pack_as_yuyv(INFIRAY, make_telemetry(256, 4)), INFIRAY),
    "topdon, flat": ([("YUYV", 256, 384)], flatten_buffer(STACKED), INFIRAY),
}


@pytest.mark.parametrize("with_preset", [False, True])
@pytest.mark.parametrize("camera", CAMERAS)
def test_raw_counts_come_out_exactly(open_source, camera, with_preset):
    modes, buffer, expected = CAMERAS[camera]
    converted = np.zeros((8, 8, 3), np.uint8)
    driver = MockDriver(modes, lambda convert, _: converted if convert else buffer)
    preset = camera.split()[0].strip(",") if with_preset else "auto"
    with open_source(driver, thermal_camera=preset) as source:
        image = source.get_pair(60).thermal.image
    assert image.dtype == np.uint16 and np.array_equal(image, expected)


def test_a_stacked_frame_that_comes_as_three_channels_gives_its_preview(open_source):
    converted = cv2.cvtColor(STACKED, cv2.COLOR_YUV2BGR_YUYV)
    with open_source(MockDriver([("YUYV", 256, 384)], lambda *_: converted)) as source:
        assert np.array_equal(source.get_pair(60).thermal.image, converted[:192])


def test_a_camera_that_refuses_16_bits_is_used_in_8_and_sizes_are_requested(open_source):
    driver = MockDriver(
        [("YUYV", 320, 240)], lambda convert, _: RIG.render_visible(0) if convert else None
    )
    with open_source(driver, visible_size="1280x720") as source:
        pair = source.get_pair(60)
    assert (pair.visible.size, pair.thermal.image.shape) == ((1280, 720), (240, 320, 3))


def test_a_short_buffer_is_skipped_and_an_unplugged_camera_comes_back(open_source):
    buffers = iter([flatten_buffer(LEPTON)[:, :1000]])
    driver = MockDriver([("Y16 ", 160, 120)], lambda *_: next(buffers, LEPTON))
    with open_source(driver) as source:
        assert source.get_pair(60) and source.counter.get_drop_counts("thermal")["corrupt"] == 1
        driver.plugged = False
        wait_until(lambda: "no such device" in str(source.get_fault()))
        assert source.get_fault()[0] == "disconnected"
        driver.plugged, unplugged_ns = True, time.time_ns()
        wait_until(lambda: source.get_pair(60).thermal.time_ns > unplugged_ns)
        assert source.readers["thermal"].reconnects == 1


def test_cameras_are_listed_without_their_metadata_nodes(tmp_path):
    for node, index, model in ((90, 0, "Boson"), (91, 1, "Boson"), (100, 0, "Webcam")):
        (directory := tmp_path / f"video{node}").mkdir()
        (directory / "index").write_text(f"{index}\n")
        (directory / "name").write_text(f"{model}\n")
    found = [(str(path), model) for path, model in list_devices(tmp_path)]
    assert found == [("/dev/video90", "Boson"), ("/dev/video100", "Webcam")]


def test_the_frame_rate_is_requested(open_source):
    driver = MockDriver([("Y16 ", 160, 120)], lambda *_: LEPTON)
    with open_source(driver, thermal_fps=60) as source:
        assert source.get_pair(60) and driver.fps == 60


@pytest.mark.parametrize("fourcc", ["Y16 ", "YUYV"])
@pytest.mark.parametrize("received_fraction", [0.1, 0.5, 0.98])
def test_incomplete_transfers_into_reused_buffers_are_corrupt(
    monkeypatch, fourcc, received_fraction
):
    rng, ring, buffers = np.random.default_rng(0), np.zeros((4, 120 * 160), np.uint16), []
    incomplete = [0, 2, 9, 10]
    for index in range(12):
        length = int(ring.shape[1] * (received_fraction if index in incomplete else 1))
        ring[index % 4, :length] = 0x8000 + rng.integers(16, 235, length)
        frame = ring[index % 4].reshape(120, 160).copy()
        is_converted = fourcc == "YUYV"
        buffers.append(
            cv2.cvtColor(pack_as_yuyv(frame), cv2.COLOR_YUV2BGR_YUYV) if is_converted else frame
        )
    captures = read_captures(monkeypatch, (fourcc, 160, 120), buffers)
    assert [n for n, item in enumerate(captures) if isinstance(item, CrossbandError)] == incomplete


def test_repeated_frames_and_a_static_border_are_complete(monkeypatch):
    frames = [
        np.pad(RIG.render_visible(n // 3)[:200], ((0, 40), (0, 0), (0, 0))) for n in range(12)
    ]
    captures = read_captures(monkeypatch, ("YUYV", 320, 240), frames)
    assert np.array_equal(captures, frames)


def test_empty_and_truncated_jpeg_buffers_do_not_end_the_connection(monkeypatch):
    jpeg = make_webcam_buffer(RIG.render_visible(0), convert=False)
    buffers = [jpeg, None, jpeg[:, :0], jpeg[:, :4000], jpeg]
    captures = read_captures(monkeypatch, ("MJPG", 320, 240), buffers)
    assert [isinstance(item, CrossbandError) for item in captures] == [0, 1, 1, 1, 0]
    assert cv2.PSNR(captures[-1], RIG.render_visible(0)) > 25
