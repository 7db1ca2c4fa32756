"""Estimates the epipole from matches at several depths.

A predicted point q, its match t and the epipole e are collinear: e . (q x t) = 0, which is linear
in e. A linear term in q is regressed out first, so that an error of the homography, such as a
rotation, does not pass for depth.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from crossband.calib.estimation.correspondences import Correspondences, get_tolerance
from crossband.geometry import Calibration
from crossband.geometry.homography import to_homogeneous
from crossband.geometry.lens import undistort_points

MIN_POINTS, MAX_POINTS = 60, 4000
MIN_PARALLAX = 0.5  # tolerances: the 90th percentile of the residuals along the line
MIN_ANISOTROPY = 4.0  # that percentile over the 80th across the line; 1.3 for isotropic noise
MIN_DISPLACED_PAIRS = 3  # any one or two displaced pairs are collinear by chance
_ROBUST_SCALE = 0.4  # tolerances
_INFINITY_PRIOR = 0.1  # squared tolerances; cameras side by side have a distant epipole
_ITERATION_COUNT = 10
_INITIAL_ANGLES = np.radians(np.arange(0, 180, 5))

Vector = NDArray[np.float64]


def estimate_epipole(
    points: Correspondences, calibration: Calibration, is_synchronized: bool = False
) -> Calibration | None:
    """Returns `calibration` with an epipole, or None if the matches show no single direction.

    Time skew on a turning rig displaces a whole pair, so only depth differences within a pair are
    evidence. If `is_synchronized`, so are differences between pairs.
    """
    points = points.take_sample(MAX_POINTS)
    if len(points) < MIN_POINTS:
        return None
    # Coordinates are undistorted, and normalized so that the image corners have norm 1.
    center = np.subtract(calibration.thermal_size, 1) / 2
    radius, lens = np.hypot(*center), calibration.mapping.thermal
    predicted, measured = (
        (undistort_points(lens, xy) - center) / radius
        for xy in (calibration.to_thermal(points.visible_xy), points.thermal_xy)
    )
    lines = np.cross(to_homogeneous(predicted), to_homogeneous(measured))
    lines *= radius / get_tolerance(calibration)  # so that e . line is in tolerances
    anisotropy, epipole = _fit_epipole(lines, predicted, points.pair_index)
    is_displaced = np.hypot(*lines[:, :2].T) > 1
    displaced_pair_count = np.sum(np.bincount(points.pair_index[is_displaced]) >= 10)
    if is_synchronized and displaced_pair_count >= MIN_DISPLACED_PAIRS:
        pooled = _fit_epipole(lines, predicted, np.zeros_like(points.pair_index))
        anisotropy, epipole = max((anisotropy, epipole), pooled, key=lambda fit: fit[0])
    if anisotropy < MIN_ANISOTROPY:
        return None
    in_pixels = np.append(radius * epipole[:2] + center * epipole[2], epipole[2])
    return replace(calibration, epipole=in_pixels)


def _fit_epipole(lines: NDArray, predicted: NDArray, group_index: NDArray) -> tuple[float, Vector]:
    """Returns the anisotropy and the epipole of a robust fit with a free offset for each group."""
    is_in_group = group_index[:, None] == np.unique(group_index)
    regressors = np.hstack([is_in_group, predicted])
    residuals = lines - is_in_group @ [np.median(lines[rows], axis=0) for rows in is_in_group.T]
    initial = np.stack([np.cos(_INITIAL_ANGLES), np.sin(_INITIAL_ANGLES), 0 * _INITIAL_ANGLES])
    epipole = initial[:, _compute_robust_weights(residuals @ initial).sum(axis=0).argmax()]
    for _ in range(_ITERATION_COUNT):
        weights = _compute_robust_weights(residuals @ epipole) ** 2
        weighted = regressors.T * weights
        coefficients = np.linalg.lstsq(weighted @ regressors, weighted @ lines, rcond=None)[0]
        residuals = lines - regressors @ coefficients
        epipole = _solve_epipole((residuals.T * weights) @ residuals / weights.sum())
    across = np.quantile(np.abs(residuals @ epipole), 0.8)
    along = np.quantile(np.abs(residuals[:, :2] @ (epipole[1], -epipole[0])), 0.9)
    return float(along / (across + 1e-9) if along >= MIN_PARALLAX else 0), epipole


def _compute_robust_weights(errors: NDArray[np.float64]) -> NDArray[np.float64]:
    return 1 / (1 + (errors / _ROBUST_SCALE) ** 2)


def _solve_epipole(covariance: NDArray[np.float64]) -> Vector:
    """Minimizes e @ covariance @ e subject to hypot(e[0], e[1]) = 1."""
    slope = covariance[2, :2] / (covariance[2, 2] + _INFINITY_PRIOR)
    direction = np.linalg.eigh(covariance[:2, :2] - np.outer(covariance[2, :2], slope))[1][:, 0]
    direction = direction * np.sign(direction[np.abs(direction).argmax()])
    return np.append(direction, -slope @ direction)
