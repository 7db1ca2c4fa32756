"""USB and other V4L2 cameras, through OpenCV."""

import logging
import os
import sys
import time
from collections import deque
from itertools import compress, count
from pathlib import Path

import cv2
import numpy as np

from crossband.daemon.sources.cameras import Capture, Captures
from crossband.daemon.sources.sensor_layouts import LAYOUTS
from crossband.errors import CrossbandError
from crossband.frames import Image
from crossband.geometry import Size

log = logging.getLogger(__name__)

# The format and size to request; the driver selects the nearest size that it has.
_PRESETS: dict[str, tuple[str, Size | None]] = {
    "auto": ("Y16 ", None),
    "boson": ("Y16 ", (640, 512)),
    "lepton": ("Y16 ", (160, 120)),
    "infiray": ("YUYV", (256, 384)),
    "topdon": ("YUYV", (256, 384)),
}
_IS_LINUX = sys.platform == "linux"
_READ_TIMEOUT_SECONDS = 2  # OpenCV's default of 10 would delay reopening a silent camera
_MAX_FAILED_READS = 10  # in a row
_ZERO_YUYV_AS_BGR = cv2.cvtColor(np.zeros((1, 2, 2), np.uint8), cv2.COLOR_YUV2BGR_YUYV)[0, 0]


class DeviceCamera:
    """A camera by index or by device path. With a `preset`, it is asked for raw thermal counts."""

    has_relative_timestamps = False

    def __init__(
        self, source: str, preset: str | None, size: Size | None, fps: float | None
    ) -> None:
        self.format = ""
        self._device = int(source) if source.isdecimal() else source
        self._preset, self._size, self._fps = preset, size, fps
        os.environ.setdefault("OPENCV_VIDEOIO_V4L_SELECT_TIMEOUT", str(_READ_TIMEOUT_SECONDS))

    def read_captures(self) -> Captures:
        device = cv2.VideoCapture(self._device, cv2.CAP_V4L2 if _IS_LINUX else cv2.CAP_ANY)
        try:
            if not device.isOpened():
                raise CrossbandError(self._diagnose_open_failure())
            self._configure_device(device)
            yield from self._read_frames(device)
        finally:
            device.release()

    def close(self) -> None:
        """Each connection releases the device itself."""

    def _configure_device(self, device: cv2.VideoCapture) -> None:
        raw_fourcc = "MJPG"  # decoded here, as OpenCV does not report a truncated JPEG
        if self._preset:
            fourcc, size = _PRESETS[self._preset]
            _request_format(device, fourcc, self._size or size)
            if (layout := LAYOUTS.get(_get_size(device))) and layout.is_yuyv:
                fourcc = "Y16 " if _get_fourcc(device) == "Y16 " else "YUYV"
                _request_format(device, fourcc, None)
            if _get_fourcc(device) == fourcc:
                raw_fourcc = fourcc
            else:
                log.info("camera %s refuses 16-bit frames, so 8-bit ones are used", self._device)
        elif self._size:
            # Uncompressed, USB 2 carries only a few large frames a second.
            _request_format(device, "MJPG" if self._size[0] > 640 else None, self._size)
        if self._size and (actual := _get_size(device)) != self._size:
            log.warning("camera %s gives %dx%d, not %dx%d", self._device, *actual, *self._size)
        if self._fps:  # after the format, which determines the rates on offer
            device.set(cv2.CAP_PROP_FPS, self._fps)
            if abs((fps := device.get(cv2.CAP_PROP_FPS)) - self._fps) > 1:
                log.warning("camera %s gives %g fps, not %g", self._device, fps, self._fps)
        if _get_fourcc(device) == raw_fourcc:
            device.set(cv2.CAP_PROP_CONVERT_RGB, 0)  # not False, which OpenCV refuses

    def _read_frames(self, device: cv2.VideoCapture) -> Captures:
        size, fourcc = _get_size(device), _get_fourcc(device)
        self.format = f"V4L2 {fourcc.strip()} {size[0]}x{size[1]}"
        history, failure_count = _BufferHistory(), 0
        while failure_count < _MAX_FAILED_READS:
            started = time.monotonic()
            try:
                buffer = device.read()[1]
            except cv2.error:
                buffer = None
            if buffer is None:  # a timeout, a disconnection or an empty buffer
                if time.monotonic() - started > _READ_TIMEOUT_SECONDS / 2:
                    return
                failure_count += 1
                continue
            yield from [CrossbandError("the buffer is empty")] * failure_count
            failure_count = 0
            timestamp_ns = round(device.get(cv2.CAP_PROP_POS_MSEC) * 1e6)  # the kernel's
            try:
                image = _unpack_buffer(buffer, size, fourcc)
                if fourcc != "MJPG":
                    history.check_complete(image)
            except CrossbandError as error:
                yield error
            else:
                yield Capture(image, timestamp_ns)

    def _diagnose_open_failure(self) -> str:
        path = Path(f"/dev/video{self._device}" if isinstance(self._device, int) else self._device)
        if _IS_LINUX and not path.exists():
            return "no such device"
        if _IS_LINUX and not os.access(path, os.R_OK | os.W_OK):
            return "permission denied; join the group `video`"
        return "it is busy, or not a camera"


class _BufferHistory:
    """Detects incomplete USB transfers, whose error flag and byte count OpenCV discards.

    The driver cycles through a few buffers, so the end of an incomplete frame still holds an
    earlier frame, or zeros on a buffer's first use.
    """

    def __init__(self) -> None:
        self._samples: deque[Image] = deque(maxlen=8)  # OpenCV allocates 4 buffers

    def check_complete(self, image: Image) -> None:
        rows = image[:: -max(1, len(image) // 16)].copy()  # from the bottom up
        zeros = np.zeros_like(rows) + (_ZERO_YUYV_AS_BGR if rows.shape[2:] == (3,) else 0)
        previous_count, *older_counts = [
            _count_equal_rows(rows, sample) for sample in self._samples
        ] or [0]
        if (rows[0] == rows[0, 0]).all():  # a clipped row can recur by chance
            older_counts = []
        older_counts.append(_count_equal_rows(rows, zeros))
        self._samples.appendleft(rows)
        # Rows that equal the previous frame's as well are static, such as a black border.
        if previous_count < max(older_counts) < len(rows):
            raise CrossbandError("the USB transfer is incomplete")


def list_devices(sysfs: Path = Path("/sys/class/video4linux")) -> list[tuple[Path, str]]:
    """Returns each camera's path, stable_paths across replugging if possible, and its model."""
    stable_paths = {link.resolve(): link for link in Path("/dev/v4l/by-id").glob("*")}
    cameras = []
    for node in sorted(sysfs.glob("video*"), key=lambda node: int(node.name[5:])):
        if (node / "index").read_text().strip() == "0":  # the others carry metadata
            path = Path("/dev") / node.name
            model = (node / "name").read_text(errors="replace").strip()
            cameras.append((stable_paths.get(path, path), model))
    return cameras


def _count_equal_rows(first: Image, second: Image) -> int:
    """Counts the leading rows that are equal."""
    differs = (a.tobytes() != b.tobytes() for a, b in zip(first, second, strict=False))
    return next(compress(count(), differs), len(first))


def _unpack_buffer(buffer: Image, size: Size, fourcc: str) -> Image:
    """Returns rows and columns, as some versions of OpenCV return a raw buffer flat."""
    width, height = size
    if buffer.ndim > 1 and buffer.shape[0] > 1:
        if fourcc != "Y16 " or buffer.dtype != np.uint8 or buffer.size != 2 * width * height:
            return buffer
    elif fourcc == "MJPG":
        if not buffer.size or (image := cv2.imdecode(buffer, cv2.IMREAD_COLOR)) is None:
            raise CrossbandError(f"{buffer.nbytes} bytes are not a complete JPEG image")
        return image
    elif buffer.nbytes != 2 * width * height or not buffer.nbytes:
        raise CrossbandError(f"{buffer.nbytes} bytes are not a {width}x{height} {fourcc} frame")
    packed = np.ascontiguousarray(buffer).view(np.uint8).reshape(height, width, 2)
    return packed.view("<u2")[..., 0] if fourcc == "Y16 " else packed


def _request_format(device: cv2.VideoCapture, fourcc: str | None, size: Size | None) -> None:
    if fourcc:
        device.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*fourcc))
    if size:  # nothing changes until both are set
        device.set(cv2.CAP_PROP_FRAME_WIDTH, size[0])
        device.set(cv2.CAP_PROP_FRAME_HEIGHT, size[1])


def _get_size(device: cv2.VideoCapture) -> Size:
    return int(device.get(cv2.CAP_PROP_FRAME_WIDTH)), int(device.get(cv2.CAP_PROP_FRAME_HEIGHT))


def _get_fourcc(device: cv2.VideoCapture) -> str:
    code = int(device.get(cv2.CAP_PROP_FOURCC)) & 0xFFFFFFFF
    return code.to_bytes(4, "little").decode("latin-1")
