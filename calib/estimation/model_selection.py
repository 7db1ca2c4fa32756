"""Selects the family of transforms that the matches justify, and fits it."""

from contextlib import suppress

import numpy as np

from crossband.calib.estimation.correspondences import Correspondences, get_tolerance
from crossband.calib.estimation.fitting import (
    AFFINE,
    HOMOGRAPHY,
    SIMILARITY,
    TransformFamily,
    fit_transform,
    is_deformed,
)
from crossband.calib.result import CalibrationError
from crossband.geometry import Calibration

_RADIAL_SIMILARITY = TransformFamily(1000, 1)
_RADIAL_HOMOGRAPHIES = TransformFamily(0.05, 1), TransformFamily(0.05, 2)
_MIN_HELD_OUT_POINTS, _MAX_HELD_OUT_POINTS = 20, 1500
_MIN_RADIAL_GAIN = 0.12
_NOISE_FLOOR = 0.15  # tolerances: a median error that no family can halve
_FAMILY_PENALTIES = 1, 1.15, 1.3  # on the errors of a similarity, an affine map and a homography
_MISFIT_ERROR = 0.8  # tolerances; a lower median error may be parallax
_MIN_COVERAGE_IF_MISFIT, _MIN_COVERAGE_FOR_HOMOGRAPHY = 0.4, 0.7
_MAX_COARSE_POINTS = 400


def fit_simplest_transform(points: Correspondences, initial: Calibration) -> Calibration:
    """Fits a similarity, unless a richer family halves the residual.

    Within one scene a homography always fits slightly better, by tilting toward near objects,
    and then extrapolates worse.
    """
    points = points.take_sample(_MAX_COARSE_POINTS)
    similarity = fit_transform(points, initial, SIMILARITY)
    return _upgrade_transform(similarity, points, initial, [AFFINE, HOMOGRAPHY])


def fit_multiple_pairs(points: Correspondences, initial: Calibration) -> Calibration:
    """Selects the family by cross-validation between pairs. Known lenses are kept."""
    sample = points.take_sample(_MAX_HELD_OUT_POINTS)
    pair_indices = np.unique(sample.pair_index)
    is_first_fold = np.isin(sample.pair_index, pair_indices[: len(pair_indices) // 2])
    folds = is_first_fold, ~is_first_fold
    if min(fold.sum() for fold in folds) < _MIN_HELD_OUT_POINTS:
        similarity = fit_transform(points, initial, SIMILARITY)
        return _upgrade_transform(similarity, points, initial, _list_richer_families(initial))

    def cross_validate(family: TransformFamily) -> float:
        errors = [
            compute_errors(sample[~fold], fitted)
            for fold, fitted in ((f, fit_transform(sample[f], initial, family)) for f in folds)
            for compute_errors in (
                Correspondences.compute_errors,
                Correspondences.compute_model_errors,
            )
        ]
        return float(np.concatenate(errors).clip(max=2 * get_tolerance(initial)).mean())

    best_error, best = min((cross_validate(family), family) for family in (SIMILARITY, HOMOGRAPHY))
    for family in () if initial.distortion else _RADIAL_HOMOGRAPHIES:
        if (error := cross_validate(family)) > (1 - _MIN_RADIAL_GAIN) * best_error:
            break
        best_error, best = error, family
    return fit_transform(points, initial, best)


def fit_single_pair(points: Correspondences, initial: Calibration) -> Calibration:
    """A richer family overfits one scene's depths, so it needs a clear misfit or wide coverage."""
    similarity, tolerance = fit_transform(points, initial, SIMILARITY), get_tolerance(initial)

    def compute_mean_error(calibration: Calibration) -> float:
        return float(points.compute_errors(calibration).clip(max=2 * tolerance).mean())

    is_misfit = np.median(points.compute_errors(similarity)) > _MISFIT_ERROR * tolerance
    if is_misfit and is_deformed(initial):
        fits = [similarity, *(fit_transform(points, initial, f) for f in (AFFINE, HOMOGRAPHY))]
        return fits[np.argmin(np.multiply([*map(compute_mean_error, fits)], _FAMILY_PENALTIES))]
    min_coverage = _MIN_COVERAGE_IF_MISFIT if is_misfit else _MIN_COVERAGE_FOR_HOMOGRAPHY
    if points.compute_confident_coverage(initial) < min_coverage:
        return similarity
    return _upgrade_transform(similarity, points, initial, _list_richer_families(initial))


def _list_richer_families(initial: Calibration) -> list[TransformFamily]:
    if initial.distortion:
        return [AFFINE, HOMOGRAPHY]
    return [_RADIAL_SIMILARITY, AFFINE, HOMOGRAPHY, _RADIAL_HOMOGRAPHIES[0]]


def _upgrade_transform(
    best: Calibration,
    points: Correspondences,
    initial: Calibration,
    families: list[TransformFamily],
) -> Calibration:
    """Replaces `best` by each richer family that halves its median error."""
    for family in families:
        if np.median(points.compute_errors(best)) < _NOISE_FLOOR * get_tolerance(initial):
            break
        with suppress(CalibrationError):
            richer = fit_transform(points, initial, family)
            if (
                np.median(points.compute_errors(richer))
                < np.median(points.compute_errors(best)) / 2
            ):
                best = richer
    return best
