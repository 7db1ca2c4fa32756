"""Extracting the image from what a thermal camera sends, for live sources and recordings alike."""

import logging
from typing import NamedTuple

import cv2
import numpy as np

from crossband.errors import CrossbandError
from crossband.frames import Image
from crossband.geometry import Size

log = logging.getLogger(__name__)


class Layout(NamedTuple):
    """A frame with more rows than its image: telemetry, a preview, or both."""

    image_size: Size
    usual_row: int = 0  # where the image starts, unless the frame's content shows otherwise
    is_yuyv: bool = False  # its 16-bit counts are sent as if they were YUYV
    preview_rows: slice | None = None  # an 8-bit version of the image


LAYOUTS: dict[Size, Layout] = {
    (80, 61): Layout((80, 60)),  # Lepton 2
    (80, 63): Layout((80, 60)),
    (160, 121): Layout((160, 120)),  # Lepton 3
    (160, 122): Layout((160, 120)),
    (320, 258): Layout((320, 256), 2),  # Boson
    (640, 514): Layout((640, 512), 2),
    (256, 196): Layout((256, 192), 0, True),  # InfiRay T2 and T3
    (384, 292): Layout((384, 288), 0, True),
    (640, 516): Layout((640, 512), 0, True),
    **{  # InfiRay P2 and Topdon TC001: a preview above the counts
        (width, 2 * height + extra): Layout((width, height), height, True, slice(height))
        for width, height in ((256, 192), (384, 288))
        for extra in (0, 2, 4, 8)
    },
    (512, 484): Layout((256, 192), 0, True, slice(100, None)),  # Topdon TC002C Duo
}

_SAMPLE_SIDE = 32  # rows and columns from which a frame's statistics are estimated


class SensorDecoder:
    """Decodes one camera's frames. Unless `is_raw_thermal`, it only converts YUYV to BGR."""

    def __init__(self, is_raw_thermal: bool) -> None:
        self._is_raw_thermal = is_raw_thermal
        self._is_byte_swapped = False

    def extract_image(self, frame: Image) -> Image:
        """Takes an image, or (H, W, 2) YUYV; removes telemetry and preview, and orders bytes."""
        if _is_packed(frame) and (frame.dtype != np.uint8 or frame.shape[1] % 2):
            raise CrossbandError("a two-channel frame must be YUYV: 8-bit, and of even width")
        if self._is_raw_thermal and (layout := LAYOUTS.get((frame.shape[1], frame.shape[0]))):
            frame = _crop_to_image(frame, layout)
        if _is_packed(frame):
            return cv2.cvtColor(frame, cv2.COLOR_YUV2BGR_YUYV)
        if self._is_raw_thermal and frame.ndim == 2 and frame.dtype == np.uint16:
            return self._fix_byte_order(frame)
        return frame

    def _fix_byte_order(self, counts: Image) -> Image:
        """A frame of little contrast is smooth in either order, and keeps the last decision."""
        samples = _sample_adjacent_pixels(counts)
        current, opposite = map(_measure_roughness, (samples, samples.byteswap()))
        if self._is_byte_swapped:
            current, opposite = opposite, current
        if 0 < 3 * opposite < current:
            self._is_byte_swapped = not self._is_byte_swapped
            if self._is_byte_swapped:
                log.info("the thermal counts have their bytes swapped; restoring the byte order")
        return counts.byteswap() if self._is_byte_swapped else counts


def _is_packed(frame: Image) -> bool:
    return frame.shape[2:] == (2,)


def _crop_to_image(frame: Image, layout: Layout) -> Image:
    width, height = layout.image_size
    if layout.is_yuyv and _is_packed(frame):
        counts = np.ascontiguousarray(frame).view("<u2")[..., 0]
        if layout.preview_rows or not _has_color(frame):
            frame = counts
    if not layout.preview_rows:
        return _select_image_rows(frame, height, layout.usual_row)
    if frame.ndim == 3:  # the driver converted the frame, which destroyed its counts
        preview = frame[layout.preview_rows]
        is_stacked = _is_green(np.delete(frame, layout.preview_rows, axis=0))
        return preview if is_stacked and not _is_green(preview) else frame
    if frame.dtype != np.uint16 or not _is_neutral_yuyv(frame[layout.preview_rows]):
        return frame  # an ordinary image of this size
    if frame.shape[1] != width:  # two rows of counts fill each row of the frame
        return frame.reshape(-1, width)[:height]
    return _select_image_rows(frame[layout.usual_row :], height, 0)


def _select_image_rows(frame: Image, height: int, usual_row: int) -> Image:
    """Telemetry can precede or follow the image, and differs sharply from its adjacent row."""
    columns = frame[:, :: frame.shape[1] // _SAMPLE_SIDE].astype(np.float32)
    jumps = np.abs(np.diff(columns.reshape(len(frame), -1), axis=0)).mean(axis=1)
    costs = np.convolve(jumps, np.ones(height - 1), "valid")  # by first row
    is_elsewhere = costs[usual_row] - costs.min() > 10 * np.median(jumps)
    row = int(costs.argmin()) if is_elsewhere else usual_row
    return frame[row : row + height]


def _has_color(yuyv: Image) -> bool:
    """Whether U and V differ. In counts, those are the high bytes of two adjacent pixels."""
    chroma = yuyv[::8, :, 1].astype(np.int16)
    return bool(np.median(np.abs(chroma[:, ::2] - chroma[:, 1::2])) > 2)


def _is_neutral_yuyv(words: Image) -> bool:
    """Whether the high bytes lie around 128, as chroma does. A scene's counts lie far below."""
    return bool(np.mean(words[::8, ::7] >> 8) > 104)


def _is_green(bgr: Image) -> bool:
    """Converted as YUYV, the high byte of a count (about 73) is a strong green chroma."""
    blue, green, red = cv2.mean(bgr)[:3]
    return green > 1.5 * max(blue, red)


def _sample_adjacent_pixels(image: Image) -> Image:
    """Returns (2, N): pixels on a grid, and their right-hand neighbors."""
    rows = image[:: max(1, len(image) // _SAMPLE_SIDE)]
    step = max(1, image.shape[1] // (2 * _SAMPLE_SIDE))
    return np.stack([rows[:, :-1:step], rows[:, 1::step]]).reshape(2, -1)


def _measure_roughness(samples: Image) -> float:
    """Returns the mean squared difference of neighbors over the variance: 2 for white noise."""
    if not samples.size:
        return 0.0
    ordered = np.sort(samples[0])
    margin = len(ordered) // 50  # dead pixels are clipped
    left, right = samples.clip(ordered[margin], ordered[-1 - margin]).astype(np.float32)
    return float(np.square(left - right).mean() / (left.var() or np.inf))
