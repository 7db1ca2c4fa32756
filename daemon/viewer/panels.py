"""Drawing the view's four panels for one pair."""

from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from crossband.frames import Image
from crossband.geometry import Calibration, Points, Size, apply_homography
from crossband.geometry.homography import make_resize_matrix
from crossband.images import DisplayImage, fit_size, resize_for_display, to_grayscale
from crossband.registration import Registration
from crossband.wire import MatchMessage

PANEL_BOX = 640, 512
ARROW_GAIN = 3
TITLES = {
    "visible": "Visible",
    "thermal": "Thermal",
    "blend": "Registered blend",
    "arrows": f"Displacement from the calibration, x{ARROW_GAIN}",
}
MIN_SCORE = 0.5  # of the color scale, which ends at 1; few published scores are lower
SCORE_COLORS = cv2.applyColorMap(
    np.linspace(0, 255, 16).astype(np.uint8)[None], cv2.COLORMAP_VIRIDIS
)[0]  # (16, 3) BGR

_FRACTION_BITS = 4  # of OpenCV's fixed-point coordinates
_OFFSETS = np.mgrid[-3:4, -3:4].reshape(2, -1).T
_OUTLINE_OFFSETS, _DOT_OFFSETS = (_OFFSETS[np.hypot(*_OFFSETS.T) < radius] for radius in (3.3, 2.3))
_MAX_COORDINATE = 10_000


def make_panel(image: Image, size: Size) -> DisplayImage:
    """Scales a frame of `size`, or a smaller copy of it, to fit `PANEL_BOX`."""
    return resize_for_display(image, fit_size(size, PANEL_BOX))


def draw_panels(message: MatchMessage, visible: Image, thermal: Image) -> dict[str, DisplayImage]:
    """Returns the panels by their names in `TITLES`; the last two only with a calibration."""
    left, right = (
        make_panel(visible, message.visible_size),
        make_panel(thermal, message.thermal_size),
    )
    return {
        "visible": _draw_dots(
            left, _to_panel(message.visible_xy, message.visible_size), message.score
        ),
        "thermal": _draw_dots(
            right, _to_panel(message.thermal_xy, message.thermal_size), message.score
        ),
        **draw_alignment_panels(message, left, right),
    }


def draw_alignment_panels(
    message: MatchMessage, visible: DisplayImage, thermal: DisplayImage
) -> dict[str, DisplayImage]:
    """Draws the blend and the arrows over two images from `make_panel`."""
    calibration = message.calibration
    if not calibration or calibration.sizes != (message.visible_size, message.thermal_size):
        return {}
    predicted_xy = _to_panel(calibration.to_thermal(message.visible_xy), message.thermal_size)
    displacements = _to_panel(message.thermal_xy, message.thermal_size) - predicted_xy
    return {
        "blend": draw_blend(visible, thermal, message.registration or calibration),
        "arrows": _draw_arrows(thermal, predicted_xy, displacements, message.score),
    }


def draw_blend(
    visible: DisplayImage, thermal: DisplayImage, alignment: Registration | Calibration
) -> DisplayImage:
    """In the thermal frame: brightness from the visible panel, and color from the thermal one."""
    if isinstance(alignment, Calibration):
        alignment = _make_zero_registration(alignment)
    scale = np.float32(visible.shape[1] / alignment.calibration.visible_size[0])
    xy = cv2.resize(alignment.visible_xy, thermal.shape[1::-1]) * scale + (scale - 1) / 2
    brightness = cv2.remap(to_grayscale(visible), xy, None, cv2.INTER_LINEAR)
    color = cv2.applyColorMap(thermal, cv2.COLORMAP_INFERNO)
    blend = cv2.addWeighted(cv2.cvtColor(brightness, cv2.COLOR_GRAY2BGR), 0.5, color, 0.6, 0)
    return np.asarray(blend, np.uint8)


@lru_cache(maxsize=2)
def _make_zero_registration(calibration: Calibration) -> Registration:
    cell_size = max(calibration.thermal_size) / 80  # sets the density of the map's nodes
    return Registration(
        calibration, np.zeros((2, 2, 3), np.float32), np.diag([cell_size] * 2 + [1])
    )


def _to_panel(xy: NDArray[Any], size: Size) -> Points:
    return apply_homography(make_resize_matrix(size, fit_size(size, PANEL_BOX)), xy)


def _draw_dots(panel: DisplayImage, xy: Points, score: NDArray[np.float32]) -> DisplayImage:
    """Assigns whole pixels, which is 20 times as fast as OpenCV's antialiased circles."""
    panel, last_pixel = panel.copy(), np.subtract(panel.shape[1::-1], 1)
    centers = np.rint(np.nan_to_num(xy)).astype(int)[:, None]
    for offsets, color in ((_OUTLINE_OFFSETS, 0), (_DOT_OFFSETS, SCORE_COLORS[_bin_scores(score)])):
        x, y = (centers + offsets).clip(0, last_pixel).T
        panel[y, x] = color
    return panel


def _draw_arrows(
    panel: DisplayImage, tails: Points, displacements: Points, score: NDArray[np.float32]
) -> DisplayImage:
    panel = np.asarray(cv2.convertScaleAbs(panel, alpha=1 / 3), np.uint8)
    tips = tails + ARROW_GAIN * displacements
    back = tails - tips
    back *= np.minimum(0.4, 4 / (np.linalg.norm(back, axis=1, keepdims=True) + 1e-9))
    across = 0.6 * back[:, ::-1] * (1, -1)
    arrows = np.stack([tails, tips, tips + back + across, tips, tips + back - across], axis=1)
    is_drawable, bins = (abs(arrows) < _MAX_COORDINATE).all(axis=(1, 2)), _bin_scores(score)
    for index in np.unique(bins):
        lines = np.rint(arrows[is_drawable & (bins == index)] * 2**_FRACTION_BITS).astype(np.int32)
        color = SCORE_COLORS[index].tolist()
        cv2.polylines(panel, list(lines), False, color, 1, cv2.LINE_AA, _FRACTION_BITS)
    return panel


def _bin_scores(score: NDArray[np.float32]) -> NDArray[np.intp]:
    """Returns indices into `SCORE_COLORS`."""
    return np.digitize(score, np.linspace(MIN_SCORE, 1, len(SCORE_COLORS) + 1)[1:-1])
