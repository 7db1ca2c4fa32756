"""Follows points through the frames of one camera, by Lucas-Kanade optical flow."""

import cv2
import numpy as np
from numpy.typing import NDArray

from crossband.frames import Image
from crossband.images import to_uint8

Floats = NDArray[np.float32]
Complexes = NDArray[np.complex64]  # x + iy

# Distances are in pixels of the halved image, in which all tracking is done.
CELL = 8  # each cell of this side gets at most one new point
WINDOW = 8, 10  # width and height; OpenCV's vector code takes 8 columns at a time
MARGIN = 2  # from the border
MERGE_DISTANCE = 1  # of two points in one square of this side, the younger is dropped
KEYFRAME_INTERVAL = 8  # frames. Flow is measured from the keyframe, so error accumulates slowly
MIN_RELATIVE_STRENGTH = 0.02  # of the median cell's gradient energy
# Along a direction whose gradient energy is under the sum of these, a point follows its neighbors.
WEAK_FRACTION = 0.25  # of the 80th percentile of the points' smaller eigenvalues
EDGE_FRACTION = 0.08  # of its own larger eigenvalue
MAX_RELATIVE_RESIDUAL, NOISE_LEVEL = 0.65, 1.5  # of a window's contrast, and in gray levels
KEYFRAME_SURVIVAL = 0.85  # with a smaller fraction of its points left, a keyframe is replaced
# The fractions of the last frame's corners below which a frame is a discontinuity, or a scene cut.
CONTINUOUS_SURVIVAL, SCENE_CUT_SURVIVAL = 0.8, 0.45
COARSE_SHAPE = 5, 6  # rows and columns of the motion estimate that initializes each point
NEIGHBOR_CELL = 24  # of the grid on which the neighbors' flow is averaged
_CRITERIA = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 6, 0.03

_POINT = np.dtype(
    [
        ("id", np.int64),
        ("xy", np.complex64),
        ("keyframe_xy", np.complex64),
        # A point's own flow z counts as gain * z + anisotropy * conj(z): a symmetric 2x2 matrix.
        ("anisotropy", np.complex64),
        ("gain", np.float32),
        ("cornerness", np.float32),  # that matrix's smaller eigenvalue, in 0..1
        ("max_residual", np.float32),
    ],
    align=True,
)


class PointTracker:
    """Keeps about one point in each 16 px cell, under ids that are never reused."""

    def __init__(self) -> None:
        self._next_id = 0
        self._coarse: Image = np.empty(0)  # the last frame, at a quarter of its size
        self._keyframe, self._keyframe_age, self._keyframe_count = np.empty(0), 0, 0
        self.reset()

    def reset(self) -> None:
        self._points = np.empty(0, _POINT)

    def update(self, gray: Image) -> tuple[Floats, NDArray[np.int64], bool]:
        """Return the next frame's (N, 2) points, their ascending ids, and if it is continuous."""
        half = to_uint8(cv2.pyrDown(gray))
        # High-pass filtered, since optical flow assumes constant brightness.
        image = cv2.addWeighted(half, 1, cv2.blur(half, (15, 15)), -1, 128)
        coarse = cv2.pyrDown(image)
        survival = self._track_points(image, coarse) if len(self._points) else 0
        self._coarse, self._keyframe_age = coarse, self._keyframe_age + 1
        is_continuous = survival >= CONTINUOUS_SURVIVAL
        is_depleted = len(self._points) <= KEYFRAME_SURVIVAL * self._keyframe_count
        if is_depleted or not is_continuous or self._keyframe_age >= KEYFRAME_INTERVAL:
            self._start_keyframe(image)
        return 2 * _to_pairs(self._points["xy"]), self._points["id"].copy(), is_continuous

    def _track_points(self, image: Image, coarse: Image) -> float:
        """Move the points and drop the lost ones. Returns the fraction of corners that are left."""
        points = self._points
        initial_xy = points["xy"] + self._estimate_motion(coarse)
        xy, is_found = self._compute_flow(image, points, initial_xy, 0)
        if len(lost := np.flatnonzero(~is_found)):  # perhaps on an object with its own motion
            xy[lost], is_found[lost] = self._compute_flow(
                image, points.take(lost), initial_xy[lost], 2
            )
        weights = points["cornerness"] * is_found
        flow = np.where(is_found, xy - points["keyframe_xy"], 0)
        neighbor_flow = _average_flow(points["keyframe_xy"], flow, weights, image.shape)
        own = flow - neighbor_flow
        own = points["gain"] * own + points["anisotropy"] * own.conj()
        points["xy"] = xy = points["keyframe_xy"] + neighbor_flow + own
        (height, width), x, y = image.shape, xy.real, xy.imag
        is_found &= (x >= MARGIN) & (y >= MARGIN) & (x < width - MARGIN) & (y < height - MARGIN)
        survival = float(weights.sum() / (points["cornerness"].sum() + 1e-6))
        self._points = points.compress(is_found & (survival >= SCENE_CUT_SURVIVAL))
        return survival

    def _estimate_motion(self, coarse: Image) -> Complexes:
        """Return each point's approximate motion since the last frame, from a sparse grid."""
        rows, columns = COARSE_SHAPE
        spacing = np.float32(np.divide(coarse.shape[::-1], (columns, rows)))
        nodes = (np.indices((columns, rows), np.float32).T.reshape(-1, 2) + 0.5) * spacing
        moved, _, _ = cv2.calcOpticalFlowPyrLK(
            self._coarse, coarse, nodes, None, None, None, (16, 16), 2, _CRITERIA
        )
        flow = 2 * (moved - nodes).reshape(rows, columns, 2)
        return _sample_flow(flow, _to_pairs(self._points["xy"]) / (2 * spacing))

    def _compute_flow(
        self, image: Image, points: NDArray, initial_xy: Complexes, max_level: int
    ) -> tuple[Complexes, NDArray[np.bool_]]:
        xy, status, residual = cv2.calcOpticalFlowPyrLK(
            self._keyframe,
            image,
            _to_pairs(points["keyframe_xy"]),
            _to_pairs(initial_xy),
            winSize=WINDOW,
            maxLevel=max_level,
            criteria=_CRITERIA,
            flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
            minEigThreshold=0,
        )
        is_found = (status[:, 0] == 1) & (residual[:, 0] <= points["max_residual"])
        return xy.view(np.complex64)[:, 0], is_found

    def _start_keyframe(self, image: Image) -> None:
        """Drop merged points, detect new ones between the others, and measure all their windows."""
        column, row = (_to_pairs(self._points["xy"]) // MERGE_DISTANCE).astype(int).T
        kept = self._points.take(np.sort(np.unique(row << 16 | column, return_index=True)[1]))
        trace, difference = _compute_structure_tensor(image)
        new_xy = _detect_points(trace - 0.8 * np.abs(difference), kept["xy"])
        self._points = points = np.zeros(len(kept) + len(new_xy), _POINT)
        points["id"] = np.append(kept["id"], self._next_id + np.arange(len(new_xy)))
        points["xy"] = points["keyframe_xy"] = np.append(kept["xy"], new_xy)
        self._next_id += len(new_xy)
        self._keyframe, self._keyframe_age, self._keyframe_count = image, 0, len(points)
        if not len(points):
            return
        pixels = tuple(np.rint(_to_pairs(points["xy"])).astype(int).T[::-1])
        spread = np.abs(difference[pixels]) + 1e-6
        eigenvalues = trace[pixels] + np.outer([1, -1], spread)
        weak = WEAK_FRACTION * np.quantile(eigenvalues[1], 0.8) + EDGE_FRACTION * eigenvalues[0]
        larger, smaller = eigenvalues**2 / (eigenvalues**2 + weak**2)
        points["gain"], points["cornerness"] = (larger + smaller) / 2, smaller
        points["anisotropy"] = (larger - smaller) / 2 * difference[pixels] / spread
        contrast = cv2.blur(cv2.absdiff(image, cv2.blur(image, (9, 9))), (9, 9))
        points["max_residual"] = MAX_RELATIVE_RESIDUAL * contrast[pixels] + NOISE_LEVEL


def _compute_structure_tensor(image: Image) -> tuple[Floats, Complexes]:
    """Return the local means of |g|² and of g², for the gradient g = dx + i dy.

    The tensor's eigenvalues are half of (first ± |second|).
    """
    dx, dy = cv2.Sobel(image, cv2.CV_32F, 1, 0), cv2.Sobel(image, cv2.CV_32F, 0, 1)
    xx, yy, xy = (cv2.blur(product, (5, 5)) for product in (dx * dx, dy * dy, 2 * dx * dy))
    return np.asarray(xx + yy, np.float32), cv2.merge([xx - yy, xy]).view(np.complex64)[..., 0]


def _detect_points(strength: NDArray, existing_xy: Complexes) -> Complexes:
    """Return the strongest point of each cell, unless it is weak or near an existing point."""
    strength[strength < cv2.dilate(strength, np.ones((3, 3), np.uint8))] *= 0.3  # maxima first
    border = MARGIN + 1
    strength[:border] = strength[-border:] = strength[:, :border] = strength[:, -border:] = 0
    rows, columns = (side // CELL for side in strength.shape)
    cells = strength[: rows * CELL, : columns * CELL].reshape(rows, CELL, columns, CELL)
    cells = cells.swapaxes(1, 2).reshape(-1, CELL * CELL)
    if not len(cells):
        return np.empty(0, np.complex64)
    index, best = np.arange(len(cells)), cells.argmax(axis=1)
    x, y = index % columns * CELL + best % CELL, index // columns * CELL + best // CELL
    is_occupied: Image = np.zeros(strength.shape, np.uint8)
    is_occupied[existing_xy.imag.astype(int), existing_xy.real.astype(int)] = 1
    is_occupied = cv2.dilate(is_occupied, np.ones((CELL + 3, CELL + 3), np.uint8))
    is_strong = cells[index, best] > MIN_RELATIVE_STRENGTH * np.median(cells[index, best])
    return (x + 1j * y)[is_strong & (is_occupied[y, x] == 0)].astype(np.complex64)


def _average_flow(
    xy: Complexes, flow: Complexes, weights: Floats, shape: tuple[int, ...]
) -> Complexes:
    """Return the weighted mean flow around each point; from further away where weights are low."""
    rows, columns = (side // NEIGHBOR_CELL + 1 for side in shape)
    position = _to_pairs(xy) / NEIGHBOR_CELL
    cells = position[:, 1].astype(int) * columns + position[:, 0].astype(int)
    terms = weights * flow.real, weights * flow.imag, weights
    sums = np.column_stack([np.bincount(cells, term, rows * columns) for term in terms])
    grid = sums.astype(np.float32).reshape(rows, columns, 3)
    grid += 0.3 * cv2.blur(grid, (5, 5)) + 0.01 * sums.mean(axis=0)
    return _sample_flow(grid[..., :2] / (grid[..., 2:] + 1e-9), position)


def _sample_flow(grid: NDArray, position: NDArray) -> Complexes:
    """Interpolate a median-filtered (h, w, 2) grid, whose cell j spans positions j to j + 1."""
    filtered, border = cv2.medianBlur(grid, 3), cv2.BORDER_REPLICATE
    flow = cv2.remap(filtered, position[None] - 0.5, None, cv2.INTER_LINEAR, None, border)
    return flow.view(np.complex64)[0, :, 0]


def _to_pairs(xy: NDArray) -> Floats:
    """Complex (N,) -> a new (N, 2) array."""
    return xy.astype(np.complex64).view(np.float32).reshape(-1, 2)
