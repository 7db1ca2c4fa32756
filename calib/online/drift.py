"""Measures drift: the part of a pair's displacements that depth cannot explain.

Depth moves a match along its epipolar line, so drift is the error across it. While the epipole is
unknown, any one direction could be that line.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from crossband.calib.estimation.correspondences import (
    Correspondences,
    compute_cell_indices,
    get_tolerance,
)
from crossband.geometry import Calibration
from crossband.models.matching.matches import Matches

MAX_DRIFT = 2  # tolerances
_DIRECTION_ERROR = 0.08  # radians: an inexact epipole turns this much of parallax into error
_MAX_DEFORMATION = 0.1  # of the drift limit, in a pure translation
_MIN_CELLS, _MIN_MATCHES, _MAX_MATCHES = 6, 12, 250
_MIN_ON_PLANE_FRACTION = 0.15  # of the matched cells
_COLLAPSE_RATIO, _LASTING_PAIR_COUNT = 0.45, 8  # of the baseline match rate
_MIN_DROP, _DROP_SIGNIFICANCE = 0.1, 4  # of the previous rate; times its usual change


@dataclass(frozen=True)
class Drift:
    """Distances are in thermal pixels."""

    drift_px: float  # the median displacement across the line
    deformation_px: float  # the same, without the part that all matches share
    parallax_px: float  # the 90th percentile of the displacement along the line
    offset: complex  # the median displacement, as x + iy
    axis: complex | None  # the mean unit direction of the epipolar lines, if they are known
    search_px: float  # the search radius that holds 95% of the matches
    limit_px: float  # the largest `drift_px` that is acceptable
    is_on_plane: bool  # whether part of the view lies where the homography predicts

    @property
    def is_acceptable(self) -> bool:
        return self.drift_px < self.limit_px

    @property
    def is_translation(self) -> bool:
        """Whether there is drift, and all matches share it."""
        return not self.is_acceptable and self.deformation_px < _MAX_DEFORMATION * self.limit_px


def measure_drift(matches: Matches, calibration: Calibration) -> Drift | None:
    """Returns None if the matches are too few. Each cell of the view has equal weight."""
    points = Correspondences.from_matches([matches]).take_sample(_MAX_MATCHES)
    cells = compute_cell_indices(points.thermal_xy, calibration)
    if len(points) < _MIN_MATCHES or len(np.unique(cells)) < _MIN_CELLS:
        return None
    weights = 1 / np.bincount(cells)[cells]
    displacements = points.compute_displacements(calibration) @ (1, 1j)

    def compute_quantile(values: NDArray, fraction: float = 0.5) -> float:
        order = np.argsort(values)
        cumulative = np.cumsum(weights[order])
        return float(values[order[np.searchsorted(cumulative, fraction * cumulative[-1])]])

    offset = complex(compute_quantile(displacements.real), compute_quantile(displacements.imag))
    if calibration.epipole is None:
        along, across = _project_on_principal_axis(displacements, weights)
        relative_across, axis = _project_on_principal_axis(displacements - offset, weights)[1], None
        search = np.maximum(np.abs(displacements.real), np.abs(displacements.imag))
    else:
        along, across = points.decompose_displacements(calibration)
        relative_across, search = across - compute_quantile(across), np.abs(across)
        axis = complex(*calibration.compute_epipolar_directions(points.thermal_xy.mean(axis=0))[0])
    limit = MAX_DRIFT * get_tolerance(calibration)
    on_plane_fraction = np.average(np.abs(displacements) < limit, weights=weights)
    return Drift(
        drift_px=round(compute_quantile(np.abs(across)), 2),
        deformation_px=compute_quantile(np.abs(relative_across)),
        parallax_px=round(compute_quantile(np.abs(along), 0.9), 2),
        offset=offset,
        axis=axis,
        search_px=compute_quantile(search, 0.95),
        limit_px=limit + _DIRECTION_ERROR * compute_quantile(np.abs(along)),
        is_on_plane=bool(on_plane_fraction >= _MIN_ON_PLANE_FRACTION),
    )


def _project_on_principal_axis(vectors: NDArray, weights: NDArray) -> tuple[NDArray, NDArray]:
    """Returns the components of complex vectors along and across the axis that most lie on."""
    # Squaring doubles the angles, so that opposite vectors agree on an axis.
    angle = np.angle(weights @ (vectors**2 / (np.abs(vectors) + 1e-9))) / 2
    rotated = vectors * np.exp(-1j * angle)
    return rotated.real, rotated.imag


class MatchRateMonitor:
    """Compares the fraction of keypoints that match with its recent values.

    A bump beyond the search radius shows first as a drop. It may be a small one, as repeating
    structure goes on matching one period off.
    """

    def __init__(self) -> None:
        self._baseline = 0.5  # slow, and held during a collapse
        self._latest: float | None = None
        self._collapsed_count = 0  # consecutive pairs
        self._mean_change = 0.0  # from pair to pair

    def detect_drop(self, matches: Matches) -> bool:
        """Records a pair, and returns whether its rate fell by more than it usually changes."""
        rate, had_collapsed = len(matches) / max(matches.keypoints, 1), self.has_collapsed
        previous, self._latest = rate if self._latest is None else self._latest, rate
        threshold = max(_MIN_DROP * previous, _DROP_SIGNIFICANCE * self._mean_change, _MIN_DROP / 5)
        self._mean_change += 0.1 * (min(abs(rate - previous), threshold) - self._mean_change)
        self._collapsed_count = self._collapsed_count + 1 if self.has_collapsed else 0
        if not self.has_collapsed:
            self._baseline += 0.05 * (rate - self._baseline)
        return previous - rate > threshold or self.has_collapsed > had_collapsed

    @property
    def has_collapsed(self) -> bool:
        return self._latest is not None and self._latest < _COLLAPSE_RATIO * self._baseline

    @property
    def has_lasting_collapse(self) -> bool:
        return self.has_collapsed and self._collapsed_count >= _LASTING_PAIR_COUNT

    def reset_baseline(self) -> None:
        """Call when the scene, not the calibration, caused the collapse."""
        self._baseline = max(self._latest or 0, 0.02)
