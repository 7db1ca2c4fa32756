"""Matches a pair under other hypotheses than the one in force, and compares the results."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from crossband.calib.estimation.correspondences import (
    GRID_SIZE,
    PARALLAX_MARGIN,
    Correspondences,
    compute_cell_indices,
    compute_coverage,
    get_tolerance,
)
from crossband.calib.estimation.epipole import estimate_epipole
from crossband.calib.estimation.fitting import (
    CORRECTION,
    fit_transform,
    fit_translation,
    roll_calibration,
)
from crossband.calib.estimation.image_pairs import GrayPair
from crossband.calib.estimation.measurement import MatchCollector
from crossband.calib.online.drift import Drift, measure_drift
from crossband.calib.result import CalibrationError
from crossband.frames import Pair
from crossband.geometry import Calibration
from crossband.models.matching.config import DEFAULT_SEARCH_RADIUS, MAX_SEARCH_RADIUS
from crossband.models.matching.matcher import Matcher
from crossband.models.matching.matches import Matches
from crossband.models.matching.warping import compute_working_scale

_MIN_CLUSTER_SIZE = 8
_MAX_CONTRADICTED_FRACTION = 0.3  # of the matches
_PROBED_ROLLS = 0, 15, -15  # degrees; the matcher corrects a roll of about 10 by itself
_MAX_FITTED_POINTS = 400
_MIN_COVERAGE = 0.4  # of the overlap, to measure a roll
_MAX_RESIDUAL = 0.15  # of the drift limit


@dataclass(frozen=True)
class Prober:
    matcher: Matcher  # the dense network at its defaults, whatever scorer is published

    def measure_matches(
        self, pair: Pair, calibration: Calibration, is_wide: bool = False
    ) -> Matches:
        """A wide search is 2-D, at the largest radius."""
        arguments = (
            (remove_epipole(calibration), MAX_SEARCH_RADIUS) if is_wide else (calibration, None)
        )
        return match_pair(self.matcher.with_calibration(*arguments), pair)

    def find_distant_alignment(self, pair: Pair, calibration: Calibration) -> Calibration | None:
        """A wide search in reduced images, which reaches a third of the overlap's side."""
        gray = GrayPair.from_images(pair.visible.image, pair.thermal.image)
        for degrees in _PROBED_ROLLS:
            with suppress(CalibrationError):
                rolled = roll_calibration(remove_epipole(calibration), degrees)
                points = MatchCollector(self.matcher).collect_matches(
                    rolled, [gray], [3 * MAX_SEARCH_RADIUS], search_radius=MAX_SEARCH_RADIUS
                )
                min_distance = 0 if degrees else DEFAULT_SEARCH_RADIUS
                if moved := propose_translation(points, rolled, min_distance):
                    return _fit_correction(points, moved) if degrees else moved
        return None


def match_pair(matcher: Matcher, pair: Pair) -> Matches:
    return matcher.match(pair.visible.image, pair.thermal.image)


@lru_cache(maxsize=2)
def remove_epipole(calibration: Calibration) -> Calibration:
    return replace(calibration, epipole=None, extrinsics=None)


def has_more_matches(first: Matches, second: Matches) -> bool:
    """Returns whether `first` has more by a clear margin."""
    return len(first) > 1.1 * len(second) + 5


def propose_translation(
    points: Correspondences, calibration: Calibration, min_distance: float = DEFAULT_SEARCH_RADIUS
) -> Calibration | None:
    """Returns `calibration` moved onto the largest cluster beyond `min_distance` working pixels.

    Repeating structure matches at the period nearest to the calibration. Where that is the wrong
    one, a distant cluster from the rest of the scene is the only sign of it.
    """
    radius_px = min_distance / compute_working_scale(calibration.thermal_size)
    distant = points[points.compute_errors(calibration) > radius_px]
    for cluster in distant.cluster_by_displacement(calibration, 1):
        if len(cluster) >= _MIN_CLUSTER_SIZE:
            with suppress(CalibrationError):
                return fit_translation(cluster, calibration)
    return None


def propose_correction(
    matches: Matches, drift: Drift, calibration: Calibration
) -> Calibration | None:
    """Returns `calibration` after the pan, tilt and roll that explain `drift`, if any do."""
    points = Correspondences.from_matches([matches])
    if drift.is_translation:
        return propose_translation(points, calibration, min_distance=0)
    with suppress(CalibrationError):
        fitted = _fit_correction(points, fit_translation(points, calibration))
        residual = measure_drift(matches, fitted)
        is_covered = compute_coverage(points.thermal_xy, fitted) >= _MIN_COVERAGE
        if is_covered and residual and residual.drift_px < _MAX_RESIDUAL * residual.limit_px:
            return fitted
    return None


def _fit_correction(points: Correspondences, initial: Calibration) -> Calibration:
    points = points.take_sample(_MAX_FITTED_POINTS)
    fitted = fit_transform(points, initial, CORRECTION)
    if depth_aware := estimate_epipole(points, fitted):  # receding ground resembles a roll
        fitted = fit_transform(points, depth_aware, CORRECTION)
    return replace(fitted, epipole=None)


def is_contradicted(matches: Matches, other: Matches, calibration: Calibration) -> bool:
    """Returns whether `other` is better supported, and puts the same regions somewhere else."""
    if not len(matches) or not has_more_matches(other, matches):
        return False
    fields = []
    for result in (matches, other):
        predicted_xy = calibration.to_thermal(result.visible_xy)
        cells = compute_cell_indices(predicted_xy, calibration)
        fields.append((cells, (result.thermal_xy - predicted_xy) @ (1, 1j)))
    (cells, displacements), (other_cells, other_displacements) = fields
    expected = np.full(GRID_SIZE**2, np.nan, complex)
    expected[other_cells] = other_displacements  # any one match stands for its cell
    differs = np.abs(displacements - expected[cells]) > PARALLAX_MARGIN * get_tolerance(calibration)
    return bool(differs.mean() > _MAX_CONTRADICTED_FRACTION)
