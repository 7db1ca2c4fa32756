"""Maps points and boxes between the cameras through the matches near them. Needs NumPy only."""

from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crossband.errors import CrossbandError
from crossband.geometry import Calibration, Points, apply_homography

Floats = NDArray[np.float32]
Modality = Literal["visible", "thermal"]

_MIN_AFFINE_MATCHES = 6
_CHUNK_ELEMENTS = 65_536  # of a query-by-match matrix, so that it stays in the cache
_OUTLINE = np.array([[0, 0], [0.5, 0], [1, 0], [1, 0.5], [1, 1], [0.5, 1], [0, 1], [0, 0.5]])
# Distances are in 640ths of the thermal image's long side, where matches are about 16 apart.
_SOFTENING = 8.0  # matches nearer than this weigh about equally
_RADIUS = 20.0  # of the interpolation, plus 1.5 times the distance to the nearest match
_NEIGHBOR_DISTANCE = 24.0  # the scale within which matches confirm each other, or a query
_SAME_SURFACE = 2.0  # the difference between the displacements of matches on one surface
_MAX_MEASURED_DISTANCE = 100.0  # from the nearest match, without `fall_back`
_FADE_DISTANCES = (200.0, 400.0)  # between these, the correction fades out


class HasMatches(Protocol):
    @property
    def visible_xy(self) -> Floats: ...
    @property
    def thermal_xy(self) -> Floats: ...


class MappingResult(NamedTuple):
    """Mapped points or boxes, and how far each can be trusted.

    Attributes:
        coordinates: In the other camera's pixels, shaped like the input.
        support: From 0, where no match is near or the near ones disagree, to 1.
        in_view: Whether the point, or any part of the box, is inside the other camera's image.
    """

    coordinates: Points
    support: NDArray[np.float64]
    in_view: NDArray[np.bool_]


class Mapper:
    """Corrects the calibration, which is exact at one depth only, by one pair's matches.

    The correction is a weighted mean of the nearest matches' displacements, so it is continuous
    everywhere. Far from all matches it fades out, and the calibration alone answers.

    Args:
        matches: A `Matches`, or a subscriber's message.
        calibration: By default the message's own; failing that, an affine fit to the matches.
        fall_back: If False, results that have no match near are NaN.
    """

    def __init__(
        self, matches: HasMatches, calibration: Calibration | None = None, fall_back: bool = True
    ) -> None:
        visible_xy = np.asarray(matches.visible_xy, np.float64)
        thermal_xy = np.asarray(matches.thermal_xy, np.float64)
        self._transform = (
            calibration or getattr(matches, "calibration", None) or _AffineTransform(matches)
        )
        self._unit, self._fall_back = max(self._transform.thermal_size) / 640, fall_back
        predicted_xy = self._transform.to_thermal(visible_xy)
        is_finite = np.isfinite(predicted_xy + thermal_xy).all(axis=1)
        # Complex x + iy, in units. Queries for either direction are made at the thermal scale.
        self._anchors = {
            "thermal": self._to_units(predicted_xy[is_finite]),
            "visible": self._to_units(thermal_xy[is_finite]),
        }
        self._displacements = self._anchors["visible"] - self._anchors["thermal"]
        self._reliability = np.zeros(len(self._displacements), np.float32)  # 0 until first needed

    def to_thermal(self, xy: ArrayLike) -> Points:
        """Map (2,) or (N, 2) visible points to thermal pixels; see `map_points`."""
        return self.map_points(xy, "thermal").coordinates

    def to_visible(self, xy: ArrayLike) -> Points:
        """Map (2,) or (N, 2) thermal points to visible pixels; see `map_points`."""
        return self.map_points(xy, "visible").coordinates

    def boxes_to_thermal(self, boxes: ArrayLike) -> Points:
        """Map (4,) or (N, 4) visible boxes to thermal pixels; see `map_boxes`."""
        return self.map_boxes(boxes, "thermal").coordinates

    def boxes_to_visible(self, boxes: ArrayLike) -> Points:
        """Map (4,) or (N, 4) thermal boxes to visible pixels; see `map_boxes`."""
        return self.map_boxes(boxes, "visible").coordinates

    def map_points(self, xy: ArrayLike, to: Modality = "thermal") -> MappingResult:
        """Map points to the other camera.

        Args:
            xy: (..., 2) x and y.
            to: The camera to map to.

        Returns:
            The points, with the support of each and whether it is in view.

        Raises:
            CrossbandError: `xy` has another shape, or `to` is unknown.
        """
        points = _validate_query("xy", xy, "x, y", to)
        flat = points.reshape(-1, 2)
        queries = self._transform.to_thermal(flat) if to == "thermal" else flat
        displacement, support = self._interpolate_displacements(self._to_units(queries), None, to)
        if to == "thermal":
            mapped = queries + displacement
        else:
            mapped = self._transform.to_visible(queries - displacement)
        return self._make_result(mapped.reshape(points.shape), support, to)

    def map_boxes(self, boxes: ArrayLike, to: Modality = "thermal") -> MappingResult:
        """Map boxes to the other camera. Each moves whole, with the object at its center.

        Args:
            boxes: (..., 4) x0, y0, x1, y1.
            to: The camera to map to.

        Returns:
            The boxes, unclipped, with the support of each and whether any of it is in view.

        Raises:
            CrossbandError: `boxes` has another shape, or `to` is unknown.
        """
        corners = _validate_query("boxes", boxes, "x0, y0, x1, y1", to)
        flat = corners.reshape(-1, 4)
        queries = (
            _compute_bounds(self._transform.to_thermal(_sample_outlines(flat)))
            if to == "thermal"
            else flat
        )
        first, last = queries[:, :2], queries[:, 2:]
        centers, half_sizes = (
            self._to_units((first + last) / 2),
            self._to_units(abs(last - first) / 2),
        )
        displacement, support = self._interpolate_displacements(centers, half_sizes, to)
        if to == "thermal":
            mapped = queries + np.tile(displacement, 2)
        else:
            outlines = _sample_outlines(queries - np.tile(displacement, 2))
            mapped = _compute_bounds(self._transform.to_visible(outlines))
        return self._make_result(mapped.reshape(corners.shape), support, to)

    def _apply_reliability(self, weights: Floats) -> Floats:
        """Scale (N, M) weights to near 0 for each match that no neighbor agrees with."""
        anchors = self._anchors["thermal"]
        missing = np.flatnonzero((weights > 0).any(axis=0) & (self._reliability == 0))
        for chunk in _split_rows(len(missing), len(anchors)):
            squared = _compute_squared_distances(anchors[rows := missing[chunk]], anchors)
            nearness = _compute_taper(squared, 2 * _NEIGHBOR_DISTANCE)
            counts = (nearness * self._compute_agreement(rows, slice(None))).sum(axis=1) - 1
            self._reliability[rows] = (counts + 1e-3) / (counts + 0.5)
        return weights * self._reliability

    def _compute_agreement(self, rows: NDArray, columns: NDArray | slice) -> Floats:
        """Return how similar the displacements of two sets of matches are, in 0..1."""
        values = self._displacements / _SAME_SURFACE
        return np.reciprocal(
            np.square(1 + _compute_squared_distances(values[rows], values[columns]))
        )

    def _interpolate_displacements(
        self, queries: NDArray, half_sizes: NDArray | None, to: Modality
    ) -> tuple[Points, NDArray[np.float64]]:
        """Return the (N, 2) displacements in thermal pixels, and their (N,) support."""
        anchors, values = self._anchors[to], self._displacements
        moments = np.column_stack(
            [values.real, values.imag, abs(values) ** 2, np.ones_like(values.real)]
        )
        sums, distance = np.ones((len(queries), 4)), np.full(len(queries), np.inf)
        for rows in _split_rows(len(queries), len(anchors)):
            squared = _compute_squared_distances(queries[rows], anchors)
            distance[rows] = nearest = np.sqrt(squared.min(axis=1))
            weights = _compute_taper(squared, _RADIUS + 1.5 * nearest[:, None])
            weights = self._apply_reliability(weights / (squared + _SOFTENING**2))
            if half_sizes is not None:
                weights *= 1e-3 / weights.sum(axis=1, keepdims=True)  # for a box with no match
                offsets = anchors - queries[rows, None]
                has_matches = self._add_box_weights(weights, offsets, half_sizes[rows])
                distance[rows] *= ~has_matches
            sums[rows] = weights @ moments
        means = sums[:, :3] / sums[:, 3:]
        variance = (means[:, 2] - (means[:, :2] ** 2).sum(axis=1)).clip(0)
        support = np.exp(-0.5 * (distance / _NEIGHBOR_DISTANCE) ** 2)
        support /= 1 + variance / (2 * _SAME_SURFACE) ** 2
        gain = np.interp(distance, _FADE_DISTANCES, (self._unit, 0))
        if not self._fall_back:
            gain[distance > _MAX_MEASURED_DISTANCE] = np.nan
        return gain[:, None] * means[:, :2], np.nan_to_num(support)

    def _add_box_weights(
        self, weights: Floats, offsets: NDArray, half_sizes: NDArray
    ) -> NDArray[np.bool_]:
        """Weight the dominant surface of each box. Returns which boxes contain a match."""
        x = offsets.real / (half_sizes.real[:, None] + 1)
        y = offsets.imag / (half_sizes.imag[:, None] + 1)
        centrality = self._apply_reliability(_compute_taper(x * x, 1) * _compute_taper(y * y, 1))
        for row, values in zip(weights, centrality, strict=True):
            if len(inside := np.flatnonzero(values > 0)):
                votes = self._compute_agreement(inside, inside) @ values[inside]
                row[inside] += values[inside] * (votes / votes.max()) ** 4
        return np.count_nonzero(centrality > 0, axis=1) > 0

    def _make_result(self, mapped: Points, support: NDArray, to: Modality) -> MappingResult:
        size = self._transform.thermal_size if to == "thermal" else self._transform.visible_size
        first, last = mapped[..., :2], mapped[..., -2:]
        low, high = np.minimum(first, last), np.maximum(first, last)
        in_view = (high >= -0.5) & (low <= np.subtract(size, 0.5))
        return MappingResult(
            mapped, support.reshape(mapped.shape[:-1]), in_view[..., 0] & in_view[..., 1]
        )

    def _to_units(self, xy: Points) -> NDArray[np.complex64]:
        return np.ascontiguousarray(xy / self._unit, np.float32).view(np.complex64)[:, 0]


class _AffineTransform:
    """Replaces an unknown calibration. It gives NaN if the matches do not determine it."""

    def __init__(self, matches: HasMatches) -> None:
        visible_xy, thermal_xy = np.asarray([matches.visible_xy, matches.thermal_xy], np.float64)
        # A message has the image sizes. For bare matches, their extent is all that is known.
        self.visible_size = getattr(matches, "visible_size", visible_xy.max(axis=0, initial=0) + 1)
        self.thermal_size = getattr(matches, "thermal_size", thermal_xy.max(axis=0, initial=0) + 1)
        self._forward = self._inverse = np.full((3, 3), np.nan)
        if len(visible_xy) >= _MIN_AFFINE_MATCHES:
            design = np.column_stack([visible_xy, np.ones(len(visible_xy))])
            rows, _, rank, _ = np.linalg.lstsq(design, thermal_xy, rcond=None)
            matrix = np.vstack([rows.T, (0, 0, 1)])
            if rank == 3 and np.linalg.matrix_rank(matrix) == 3:
                self._forward, self._inverse = matrix, np.linalg.inv(matrix)

    def to_thermal(self, xy: ArrayLike) -> Points:
        return apply_homography(self._forward, xy)

    def to_visible(self, xy: ArrayLike) -> Points:
        return apply_homography(self._inverse, xy)


def _validate_query(name: str, values: ArrayLike, columns: str, to: str) -> Points:
    if to not in ("visible", "thermal"):
        raise CrossbandError(f"to must be 'visible' or 'thermal', not {to!r}")
    array, length = np.asarray(values, np.float64), len(columns.split())
    if array.shape == (0,):
        return array.reshape(0, length)
    if array.shape[-1:] != (length,):
        raise CrossbandError(f"{name} has shape {array.shape}, but each row must be {columns}")
    return array


def _split_rows(row_count: int, column_count: int) -> list[slice]:
    step = _CHUNK_ELEMENTS // (column_count + 1) + 1
    return [
        slice(start, start + step) for start in range(0, row_count if column_count else 0, step)
    ]


def _compute_squared_distances(first: NDArray, second: NDArray) -> Floats:
    """Complex (N,) and (M,) -> (N, M)."""
    x = first.real[:, None] - second.real.copy()  # copied, since strided rows do not vectorize
    y = first.imag[:, None] - second.imag.copy()
    return x * x + y * y


def _compute_taper(squared_distance: Floats, radius: float | Floats) -> Floats:
    """Return 1 at distance 0, falling smoothly to 0 at `radius`."""
    return np.square(np.maximum(1 - squared_distance * (1 / radius**2), 0))


def _sample_outlines(boxes: Points) -> Points:
    """Return eight points around each of (N, 4) boxes, since a lens bends its sides: (N * 8, 2)."""
    first, last = boxes[:, None, :2], boxes[:, None, 2:]
    return (first + _OUTLINE * (last - first)).reshape(-1, 2)


def _compute_bounds(outlines: Points) -> Points:
    points = outlines.reshape(-1, len(_OUTLINE), 2)
    return np.hstack([points.min(axis=1), points.max(axis=1)])
