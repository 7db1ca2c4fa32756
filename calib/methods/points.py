"""Calibration from corresponding points that a person picked, each checked by leave-one-out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crossband.calib.estimation.correspondences import Correspondences, get_tolerance
from crossband.calib.result import CalibrationError, CalibrationResult
from crossband.errors import CrossbandError
from crossband.frames import MODALITIES
from crossband.geometry import Calibration, Distortion, Lens, Points, Size, is_inside
from crossband.geometry.homography import (
    Matrix,
    apply_homography,
    make_normalization,
    to_homogeneous,
)
from crossband.geometry.lens import undistort_points

MIN_POINTS, MAX_POINTS = 4, 10_000
_MAX_ERROR = 2.5  # tolerances: allows for click error and some parallax
_MIN_WIDTH = 0.01  # of the points' spread across their main axis, in image diagonals
_MAX_SCALE_CHANGE = 0.6  # of the homogeneous coordinate across the points
_MAX_SUSPECTS = 20
# Weights of the regularization against anisotropy and against perspective.
_PRIOR_WEIGHTS = [(w, w) for w in (1e-9, 1e-3, 0.01, 0.1, 1, 10, 1e3)] + [(1e-9, 1e3)]


class OutlierPointError(CalibrationError):
    """The other points contradict one of them.

    Attributes:
        point_index: The point without which the rest agree; None if that is not one point.
        error_px: Its distance from where the others predict it, in thermal pixels.
    """

    def __init__(self, message: str, point_index: int | None, error_px: float) -> None:
        super().__init__(message)
        self.point_index, self.error_px = point_index, error_px


class _Fit(NamedTuple):
    homography: Matrix
    leave_one_out_px: NDArray[np.float64]

    @property
    def rms_px(self) -> float:
        return float(np.sqrt(np.mean(self.leave_one_out_px**2)))


def calibrate_from_points(
    visible_xy: ArrayLike,
    thermal_xy: ArrayLike,
    sizes: tuple[Size, Size],
    lenses: tuple[Lens | None, Lens | None] = (None, None),
    labels: Sequence[str] | None = None,
) -> CalibrationResult:
    """Fits all the points. One that the rest contradict is named, not dropped.

    Args:
        visible_xy: (N, 2) visible pixels.
        thermal_xy: (N, 2) thermal pixels of the same points.
        sizes: The visible and the thermal image's width and height.
        lenses: The visible and the thermal lens, where known.
        labels: The name of each point in error messages; by default `point 1` and so on.

    Returns:
        The calibration, with each point's leave-one-out error if there are more than four.

    Raises:
        OutlierPointError: A leave-one-out error exceeds the limit.
        CalibrationError: The points are too few, outside the images, or degenerate.
    """
    points = Correspondences.from_points([(np.asarray(visible_xy), np.asarray(thermal_xy))])
    labels = labels or [f"point {index + 1}" for index in range(len(points))]
    if not MIN_POINTS <= len(points) <= MAX_POINTS:
        raise CalibrationError(
            f"a homography takes {MIN_POINTS} to {MAX_POINTS:,} points, not {len(points)}"
        )
    raw_xy = points.visible_xy, points.thermal_xy
    for modality, xy, size in zip(MODALITIES, raw_xy, sizes, strict=True):
        _validate_distribution(modality, xy, size, labels)
    source, target = map(undistort_points, lenses, raw_xy)
    is_checkable = len(points) > MIN_POINTS
    fit = _select_fit(source, target, _PRIOR_WEIGHTS if is_checkable else _PRIOR_WEIGHTS[:1])
    limit = _MAX_ERROR * get_tolerance(Calibration.identity(sizes[1]))
    if is_checkable and not fit.leave_one_out_px.max() <= limit:
        raise _diagnose_outlier(source, target, fit, limit, labels)
    try:
        scale = to_homogeneous(source) @ fit.homography[2]
        if np.ptp(scale) > _MAX_SCALE_CHANGE * np.abs(scale).max():
            raise CrossbandError("some are out of order")
        calibration = Calibration.from_lenses(Distortion(fit.homography, *lenses), *sizes)
    except CrossbandError as error:
        raise CalibrationError(f"the points fit no alignment: {error}") from None
    errors = fit.leave_one_out_px if is_checkable else None
    return CalibrationResult(calibration, points, points, "points", errors)


def _validate_distribution(modality: str, xy: Points, size: Size, labels: Sequence[str]) -> None:
    # Half a pixel more, for tools that put the origin at a corner.
    if (outside := np.flatnonzero(~(is_inside(xy, size) | is_inside(xy - 0.5, size)))).size:
        x, y = xy[outside[0]]
        raise CalibrationError(
            f"{labels[outside[0]]}: ({x:g}, {y:g}) is outside the "
            f"{size[0]}x{size[1]} {modality} image"
        )
    # All but one point on a line leave a homography undetermined.
    distinct = np.unique(xy, axis=0)
    is_few = len(distinct) < _MAX_SUSPECTS
    subsets = [np.delete(distinct, n, axis=0) for n in range(len(distinct))] if is_few else [xy]
    min_width = _MIN_WIDTH * np.hypot(*size)
    if len(distinct) < MIN_POINTS or min(map(_measure_width, subsets)) < min_width:
        raise CalibrationError(
            f"the {modality} points lie along a line or in one cluster: spread them over "
            "the shared view"
        )


def _measure_width(xy: Points) -> float:
    return float(np.sqrt(max(np.linalg.eigvalsh(np.cov(xy.T))[0], 0)))


def _select_fit(source: Points, target: Points, prior_weights: list[tuple[float, float]]) -> _Fit:
    """Returns the ridge fit, between a similarity and a homography, that cross-validates best.

    A free homography bends through a wrong point among a few, and extrapolates click errors.
    The direct linear transform is linear, so leave-one-out errors have a closed form.
    """
    from_source, from_target = make_normalization(source), make_normalization(target)
    x, y = (
        to_homogeneous(xy) @ m.T / m[2, 2]
        for xy, m in ((source, from_source), (target, from_target))
    )
    design = np.zeros((len(x), 2, 8))
    design[:, 0, :3] = design[:, 1, 3:6] = x
    design[..., 6:] = -y[:, :2, None] * x[:, None, :2]
    sign = np.sign(np.linalg.det(x[:, :2].T @ y[:, :2]))  # -1 for a mirrored rig
    anisotropy = np.array([[1, 0, 0, 0, -sign, 0, 0, 0], [0, 1, 0, sign, 0, 0, 0, 0]])
    priors = np.stack([anisotropy.T @ anisotropy, np.diag([0] * 6 + [1, 1])])
    rows, fits = design.reshape(-1, 8), []
    for weights in prior_weights:
        inverse = np.linalg.pinv(rows.T @ rows + np.tensordot(weights, priors, 1))
        parameters = inverse @ rows.T @ y[:, :2].ravel()
        leverage = design @ inverse @ design.transpose(0, 2, 1)
        residuals = (y[:, :2] - design @ parameters)[..., None]
        errors = np.linalg.solve((1 + 1e-12) * np.eye(2) - leverage, residuals)
        homography = (
            np.linalg.inv(from_target) @ np.append(parameters, 1).reshape(3, 3) @ from_source
        )
        fits.append(_Fit(homography, np.linalg.norm(errors, axis=(1, 2)) * from_target[2, 2]))
    return min(fits, key=lambda fit: fit.rms_px)


def _diagnose_outlier(
    source: Points, target: Points, fit: _Fit, limit: float, labels: Sequence[str]
) -> OutlierPointError:
    """Names the point without which the rest agree clearly best, if there is one."""
    suspects = np.argsort(-fit.leave_one_out_px)[:_MAX_SUSPECTS].tolist()
    refits = {
        index: _select_fit(
            np.delete(source, index, axis=0), np.delete(target, index, axis=0), _PRIOR_WEIGHTS
        )
        for index in suspects
    }
    best, second = sorted(suspects, key=lambda index: refits[index].rms_px)[:2]
    if len(source) >= 2 * MIN_POINTS or refits[second].rms_px > 1.3 * refits[best].rms_px:
        error = float(
            np.linalg.norm(apply_homography(refits[best].homography, source[best]) - target[best])
        )
        message = (
            f"the other points put {labels[best]} {error:.1f} thermal px away: check {labels[best]}"
        )
        return OutlierPointError(f"{message}, and pick points at about one distance", best, error)
    error = float(fit.leave_one_out_px.max())
    message = f"the points disagree by up to {error:.1f} thermal px, over the limit of {limit:.1f}"
    return OutlierPointError(
        f"{message}: check each, or add more at about one distance", None, error
    )
