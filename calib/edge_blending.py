"""Detecting a thermal image that has the visible camera's edges blended in, such as FLIR's MSX.

Such an image matches its own photo wherever the camera placed the edges, which is not where the
heat is. It contains the visible image's fine detail but not its coarse structure. A thermal image
has neither, and a near-infrared image has both.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from crossband.calib.estimation.image_pairs import resize_image
from crossband.errors import CrossbandError
from crossband.frames import Image
from crossband.geometry import Calibration, Size, apply_homography
from crossband.geometry.homography import make_resize_matrix
from crossband.images import to_grayscale

Plane = Image  # (H, W) float32

EDGE_BLENDING_REASON = (
    "the thermal image has the visible camera's edges blended in (MSX), so matches would follow "
    "those edges and not the heat: turn MSX off, or use the camera's radiometric JPEG or raw data"
)

_MAX_SIDE = 640  # of the working image, in whose pixels the following are
_TILE_SIDE, _SEARCH_RADIUS, _TILE_COUNT = 32, 24, 24
_FINE_SIGMAS, _COARSE_SIGMAS = (0.7, 1.5), (3, 6)
_MIN_CORRELATION = 0.45  # of the fine band
_MAX_GAIN_RATIO = 0.5  # of the coarse band to the fine one; about 1 for near infrared
_MAX_FINE_AMPLITUDE = 0.13  # of the intensity range; outlined text in both images exceeds it
_MIN_SCORE = 0.25
_MAX_OFFSET_SPREAD = 4
_CHECK_INTERVAL = 200  # pairs; a check takes about as long as matching two


class EdgeBlendingDetector:
    """Checks the first few pairs of each calibration, then one in `_CHECK_INTERVAL`."""

    def __init__(self) -> None:
        self._calibration_id = ""
        self._pair_index = self._blended_until_index = 0

    def is_blended(self, visible: Image, thermal: Image, calibration: Calibration) -> bool:
        """Call it with each pair. A detection also covers the pairs up to two checks later."""
        if calibration.id != self._calibration_id:
            self._calibration_id, self._pair_index, self._blended_until_index = calibration.id, 0, 0
        index, self._pair_index = self._pair_index, self._pair_index + 1
        is_due = index < 3 or index % _CHECK_INTERVAL == 0
        if is_due and has_blended_edges(visible, thermal, calibration):
            self._blended_until_index = index + 2 * _CHECK_INTERVAL + 1
        return index < self._blended_until_index


def check_edge_blending(pairs: list[tuple[Image, Image]], calibration: Calibration) -> None:
    """Raises CrossbandError if half of a sample of the (visible, thermal) pairs is blended."""
    sample = pairs[:: len(pairs) // 4 + 1]
    if 2 * sum(has_blended_edges(*pair, calibration) for pair in sample) >= max(len(sample), 1):
        raise CrossbandError(EDGE_BLENDING_REASON)


def has_blended_edges(visible: Image, thermal: Image, calibration: Calibration) -> bool:
    """The images may be scaled copies. `calibration` may follow either the edges or the heat."""
    return measure_edge_blending(visible, thermal, calibration) >= _MIN_SCORE


def measure_edge_blending(visible: Image, thermal: Image, calibration: Calibration) -> float:
    """Averages over tiles: 1 for the visible fine band alone, -0.5 for both bands, else 0."""
    visible, thermal, is_valid = _align_images(visible, thermal, calibration)
    fine_visible, fine_thermal = (_filter_band(x, *_FINE_SIGMAS) for x in (visible, thermal))
    is_valid &= np.abs(fine_visible) < _MAX_FINE_AMPLITUDE * np.ptp(visible)
    corners = _select_tiles(fine_visible, is_valid)
    if len(corners) < _TILE_COUNT // 3:
        return 0
    side, radius = _TILE_SIDE, _SEARCH_RADIUS
    padded = np.pad(fine_thermal, radius)
    offsets = []
    for x, y in corners:
        region = padded[y : y + side + 2 * radius, x : x + side + 2 * radius]
        scores = cv2.matchTemplate(region, fine_visible[y : y + side, x : x + side], cv2.TM_CCORR)
        offsets.append(np.subtract(cv2.minMaxLoc(scores)[3], radius))
    # The edges are one rigid image, whereas chance and repeated structure give scattered offsets.
    is_consistent = np.abs(offsets - np.median(offsets, axis=0)).max(axis=1) <= _MAX_OFFSET_SPREAD
    targets = np.clip(corners + offsets, 0, np.subtract(thermal.shape[::-1], side))
    fine = _cut_tiles(fine_visible, corners), _cut_tiles(fine_thermal, targets)
    has_fine_band = is_consistent & (_correlate_tiles(*fine) > _MIN_CORRELATION)
    if not has_fine_band.any():
        return 0
    coarse_visible, coarse_thermal = (_filter_band(x, *_COARSE_SIGMAS) for x in (visible, thermal))
    coarse = _cut_tiles(coarse_visible, corners), _cut_tiles(coarse_thermal, targets)
    lacks_coarse_band = _fit_gain(*coarse) < _MAX_GAIN_RATIO * _fit_gain(*fine)
    return float(np.mean(has_fine_band * np.where(lacks_coarse_band, 1, -0.5)))


def _align_images(
    visible: Image, thermal: Image, calibration: Calibration
) -> tuple[Plane, Plane, NDArray[np.bool_]]:
    """Returns both in the thermal frame at the lower of their resolutions, and their overlap."""
    thermal_size = calibration.thermal_size
    corners = calibration.to_visible(np.array([[0.4, 0.4], [0.6, 0.6]]) * thermal_size)
    visible_density = np.linalg.norm(corners[1] - corners[0]) / (0.2 * np.hypot(*thermal_size))
    visible_density = visible_density if visible_density > 0 else 1  # NaN beyond a lens's range
    visible_density *= visible.shape[1] / calibration.visible_size[0]
    scale = min(_MAX_SIDE / max(thermal_size), thermal.shape[1] / thermal_size[0], visible_density)
    size = _scale_size(thermal_size, scale)
    visible_size = _scale_size((visible.shape[1], visible.shape[0]), scale / visible_density)
    # The map is smooth, so it is evaluated on a grid and interpolated.
    grid_size = size[0] // 4, size[1] // 4
    grid = np.mgrid[: grid_size[0], : grid_size[1]].T
    xy = calibration.to_visible(apply_homography(make_resize_matrix(grid_size, thermal_size), grid))
    xy = apply_homography(make_resize_matrix(calibration.visible_size, visible_size), xy)
    xy = cv2.resize(np.nan_to_num(xy, nan=-1).astype(np.float32).reshape(grid.shape), size)
    gray = resize_image(to_grayscale(visible), visible_size).astype(np.float32)
    return (
        cv2.remap(gray, xy, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE),
        resize_image(to_grayscale(thermal), size).astype(np.float32),
        cv2.inRange(xy, (0, 0), (visible_size[0] - 1, visible_size[1] - 1)) > 0,
    )


def _scale_size(size: Size, scale: float) -> Size:
    return max(round(size[0] * scale), 8), max(round(size[1] * scale), 8)


def _filter_band(image: Plane, low_sigma: float, high_sigma: float) -> Plane:
    return cv2.GaussianBlur(image, (0, 0), low_sigma) - cv2.GaussianBlur(image, (0, 0), high_sigma)


def _select_tiles(fine: Plane, is_valid: NDArray[np.bool_]) -> NDArray[np.int_]:
    """Returns (N, 2) corners, spread over the more detailed half so that no overlay has most."""
    rows, columns = (length // _TILE_SIDE for length in fine.shape)
    corners = np.mgrid[:columns, :rows].T.reshape(-1, 2) * _TILE_SIDE
    corners = corners[_cut_tiles(is_valid, corners).all(axis=1)]
    order = np.argsort(-np.abs(_cut_tiles(fine, corners)).mean(axis=1))[: (len(corners) + 1) // 2]
    return corners[order[:: len(order) // _TILE_COUNT or 1]]


def _cut_tiles(image: Image, corners: NDArray[np.int_]) -> Image:
    tiles = [image[y : y + _TILE_SIDE, x : x + _TILE_SIDE] for x, y in corners]
    return np.reshape(tiles, (len(corners), _TILE_SIDE**2))


def _correlate_tiles(first: Plane, second: Plane) -> Plane:
    """Clips the strongest pixels, so that the ink of an overlay in both images cannot dominate."""
    limits = (np.quantile(np.abs(x), 0.6, axis=1, keepdims=True) for x in (first, second))
    first, second = (x.clip(-n, n) for x, n in zip((first, second), limits, strict=True))
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return (first * second).sum(axis=1) / norms.clip(min=1e-20)


def _fit_gain(source: Plane, target: Plane) -> Plane:
    return (source * target).sum(axis=1) / np.square(source).sum(axis=1).clip(min=1e-20)
