"""Images for checking an alignment: thermal edges on the visible image, and matches."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from crossband.calib.estimation.image_pairs import GrayPair, get_image_size, limit_image_size
from crossband.frames import Image, Pair
from crossband.geometry import Calibration, Points, apply_homography, is_inside
from crossband.geometry.homography import make_resize_matrix
from crossband.images import DisplayImage, draw_side_by_side, to_uint8
from crossband.models.matching.matches import Matches

_PANEL_SIDE = 720  # a panel's longer side
_EDGE_COLOR = (0, 170, 255)
_LINE_COLOR, _MAX_LINES = (80, 255, 80), 60
_EDGE_FRACTION = 0.12  # of the thermal pixels, by gradient magnitude


def draw_overlay(calibration: Calibration, pairs: Sequence[GrayPair]) -> DisplayImage:
    """Draws a row for each pair: thermal stretched over visible, then the overlap as calibrated."""
    sizes = calibration.visible_size, calibration.thermal_size
    low, high = calibration.overlap[0].min(axis=0), calibration.overlap[0].max(axis=0)
    margin = 0.04 * (high - low)
    full_box = np.zeros(2), np.subtract(sizes[0], 1.0)
    overlap_box = np.maximum(low - margin, full_box[0]), np.minimum(high + margin, full_box[1])
    height = round(_PANEL_SIDE * min(sizes[0][1] / sizes[0][0], 1))
    stages = [
        ("before", full_box, lambda xy: apply_homography(make_resize_matrix(*sizes), xy)),
        ("after", overlap_box, calibration.to_thermal),
    ]
    return np.hstack([_draw_column(pairs, *stage, height) for stage in stages])


def draw_match_lines(pair: Pair, matches: Matches) -> DisplayImage:
    """Draws both images side by side with every match, and joins a spread subset by lines."""
    frames, points = (pair.visible, pair.thermal), (matches.visible_xy, matches.thermal_xy)
    image = draw_side_by_side(frames[0].image, frames[1].image, *points)
    scales = [len(image) / frame.size[1] for frame in frames]
    starts, ends = ((xy + 0.5) * scale - 0.5 for xy, scale in zip(points, scales, strict=True))
    ends = ends + np.array([round(frames[0].size[0] * scales[0]), 0])
    lines = np.rint(np.stack([starts, ends], axis=1)).astype(np.int32)
    cv2.polylines(
        image, list(lines[:: len(lines) // _MAX_LINES + 1]), False, _LINE_COLOR, 1, cv2.LINE_AA
    )
    return image


def _draw_column(
    pairs: Sequence[GrayPair],
    title: str,
    box: tuple[Points, Points],
    to_thermal: Callable[[Points], Points],
    height: int,
) -> DisplayImage:
    (left, top), (right, bottom) = box
    width = int(np.clip(height * (right - left) / (bottom - top), 16, 4 * _PANEL_SIDE))
    columns, rows = np.linspace(left, right, width), np.linspace(top, bottom, height)
    xy = np.dstack(np.meshgrid(columns, rows)).reshape(-1, 2)
    in_thermal = np.nan_to_num(to_thermal(xy), nan=-1, posinf=-1, neginf=-1)
    in_view = is_inside(in_thermal, pairs[0].sizes[1]).reshape(height, width)
    panels = []
    for pair in pairs:
        visible = _sample_image(pair.visible, xy, (height, width))
        panel = cv2.cvtColor(cv2.createCLAHE(2.0, (4, 4)).apply(visible), cv2.COLOR_GRAY2BGR)
        panel[~in_view] = panel[~in_view] // 2
        sigma = max(1.2, 0.7 * width / np.ptp(in_thermal[in_view.ravel()], axis=0).max())
        panel[
            _detect_edges(_sample_image(pair.thermal, in_thermal, (height, width)), in_view, sigma)
        ] = _EDGE_COLOR
        panels.append(panel)
    column = np.vstack(panels)
    cv2.rectangle(column, (0, 0), (90, 30), (0, 0, 0), cv2.FILLED)
    cv2.putText(column, title, (8, 22), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (255,) * 3, 1, cv2.LINE_AA)
    return np.asarray(cv2.copyMakeBorder(column, 0, 0, 0, 4, cv2.BORDER_CONSTANT), np.uint8)


def _sample_image(gray: Image, xy: Points, shape: tuple[int, int]) -> Image:
    small = limit_image_size(gray, 2 * _PANEL_SIDE)
    sample_xy = apply_homography(
        make_resize_matrix(get_image_size(gray), get_image_size(small)), xy
    ).astype(np.float32)
    method, border = cv2.INTER_CUBIC, cv2.BORDER_REPLICATE
    return cv2.remap(to_uint8(small), sample_xy.reshape(*shape, 2), None, method, None, border)


def _detect_edges(thermal: Image, in_view: Image, sigma: float) -> Image:
    smooth = cv2.GaussianBlur(thermal.astype(np.float32), (0, 0), sigma)
    dx, dy = (np.asarray(8 * cv2.Sobel(smooth, -1, *axes), np.int16) for axes in ((1, 0), (0, 1)))
    threshold = float(np.quantile(np.hypot(dx, dy)[in_view], 1 - _EDGE_FRACTION))
    return (cv2.Canny(dx, dy, 0.6 * threshold, threshold, L2gradient=True) > 0) & in_view
