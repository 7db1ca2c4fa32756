"""Robust least squares for a homography, with or without radial distortion."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossband.calib.estimation.correspondences import (
    Correspondences,
    compute_cell_indices,
    compute_coverage,
    get_tolerance,
)
from crossband.calib.result import CalibrationError, CalibrationResult, CoverageError
from crossband.errors import CrossbandError
from crossband.geometry import Calibration, Distortion, Lens, Points
from crossband.geometry.homography import (
    Matrix,
    apply_homography,
    fit_homography,
    make_rotation_matrix,
    make_translation_matrix,
    to_homogeneous,
)
from crossband.geometry.lens import distort_points, undistort_points

Vector = NDArray[np.float64]


class TransformFamily(NamedTuple):
    prior_weight: float  # of the regularization toward a similarity, in cells of matches
    radial_term_count: int = 0  # of a thermal lens, which replaces any known one
    is_anisotropic: bool = False  # regularizes toward an affine map instead
    is_correction: bool = False  # toward a similarity that follows the initial calibration


# Cameras side by side differ by little more than a similarity, so even a full homography is
# regularized toward one, just enough to constrain what the matches do not.
SIMILARITY, HOMOGRAPHY = TransformFamily(1000), TransformFamily(0.05)
AFFINE = TransformFamily(1000, is_anisotropic=True)
CORRECTION = TransformFamily(1000, is_correction=True)

_ROBUST_SCALES = (8, 4, 2, 1, 0.7, 0.5, 0.5, 0.5)  # in tolerances: graduated non-convexity
_SIMILARITY_ALLOWANCE = 1.5  # a homography's uncertainty overstates that of a similarity
_MAX_POINTS = 3000  # more add time, and no accuracy
_MAX_DEFORMATION = 1.5  # tolerances: the RMS distance from a similarity


def fit_transform(
    points: Correspondences, initial: Calibration, family: TransformFamily
) -> Calibration:
    """Fits by reweighted Gauss-Newton steps. Raises CalibrationError if degenerate.

    With an epipole, matches at every depth constrain the fit across their lines.
    """
    points = points.take_sample(_MAX_POINTS)
    model = _TransformModel(initial, points, family)
    density_weights = _compute_density_weights(points, initial)
    parameters, axes = model.initial_parameters, np.tile(np.eye(2), (len(points), 1, 1))
    if initial.epipole is not None:
        along = initial.compute_epipolar_directions(points.thermal_xy)
        axes = np.stack([along, along[:, ::-1] * (-1, 1)], axis=1)
    try:
        for scale in get_tolerance(initial) * np.array(_ROBUST_SCALES):
            residuals = np.einsum(
                "nij,nj->ni", axes, model.project_points(parameters) - points.thermal_xy
            )
            errors = np.hypot(*residuals.T)
            across = errors if initial.epipole is None else residuals[:, 1]
            robust_weights = 1 / (1 + (np.column_stack([errors, across]) / scale) ** 2)
            whitening = (np.sqrt(density_weights)[:, None] * robust_weights)[..., None] * axes
            jacobian = model.compute_jacobian(parameters, whitening)
            gradient = jacobian.T @ model.compute_residuals(parameters, whitening)
            parameters = parameters - np.linalg.solve(jacobian.T @ jacobian, gradient)
        return model.to_calibration(parameters)
    except (CrossbandError, np.linalg.LinAlgError) as error:
        raise CalibrationError(f"the {len(points)} points fit no alignment: {error}") from None


def fit_linear_part(calibration: Calibration) -> Matrix:
    """Returns the (2, 2) linear map that best approximates the calibration over its overlap."""
    visible_xy, thermal_xy = (xy - xy.mean(axis=0) for xy in calibration.overlap)
    return np.asarray(np.linalg.lstsq(visible_xy, thermal_xy, rcond=None)[0].T, np.float64)


def fit_translation(points: Correspondences, initial: Calibration) -> Calibration:
    """Moves `initial` by the median displacement. Raises CalibrationError if out of view."""
    offset = np.median(points.compute_displacements(initial), axis=0)
    return _move_thermal_image(initial, make_translation_matrix(*offset))


def roll_calibration(initial: Calibration, degrees: float) -> Calibration:
    """Rotates the thermal image about its center. Raises CalibrationError if out of view."""
    center = np.subtract(initial.thermal_size, 1) / 2
    return _move_thermal_image(initial, make_rotation_matrix(degrees, center))


def _move_thermal_image(initial: Calibration, motion: Matrix) -> Calibration:
    homography = motion @ initial.mapping.homography
    try:
        return Calibration.from_lenses(
            replace(initial.mapping, homography=homography), *initial.sizes
        )
    except CrossbandError as error:
        raise CalibrationError(str(error)) from None


def add_lenses(calibration: Calibration, visible: Lens | None, thermal: Lens | None) -> Calibration:
    """Returns about the same alignment, expressed through known lenses."""
    if not (visible or thermal):
        return calibration
    visible_xy, thermal_xy = calibration.overlap
    homography = fit_homography(
        undistort_points(visible, visible_xy), undistort_points(thermal, thermal_xy)
    )
    return Calibration.from_lenses(Distortion(homography, visible, thermal), *calibration.sizes)


def validate_coverage(
    result: CalibrationResult, min_coverage: float, max_uncertainty: float
) -> None:
    """Raises CoverageError unless the inliers constrain the whole overlap.

    `max_uncertainty` is in tolerances.
    """
    inliers, calibration = result.inliers, result.calibration
    coverage = compute_coverage(inliers.thermal_xy, calibration)
    uncertainty = _estimate_uncertainty(inliers, calibration) / get_tolerance(calibration)
    max_uncertainty *= 1 if is_deformed(calibration) else _SIMILARITY_ALLOWANCE
    if coverage < min_coverage or uncertainty > max_uncertainty:
        raise CoverageError("the matches", coverage, result)


def is_deformed(calibration: Calibration) -> bool:
    """Returns whether a calibration is further from a similarity than parallax could bend it."""
    visible_xy = undistort_points(calibration.mapping.visible, calibration.overlap[0][::13])
    homography = calibration.mapping.homography
    projector = _make_prior_projector(visible_xy, homography, is_affine=False)
    deviations = projector @ apply_homography(homography, visible_xy).ravel()
    return bool(np.sqrt(2 * np.mean(deviations**2)) > _MAX_DEFORMATION * get_tolerance(calibration))


def _estimate_uncertainty(inliers: Correspondences, calibration: Calibration) -> float:
    """Returns the expected error over the whole overlap, in thermal pixels.

    Errors of neighboring matches are correlated, so each cell counts as one measurement.
    """
    model = _TransformModel(calibration, inliers, HOMOGRAPHY)
    weights = _compute_density_weights(inliers, calibration)
    cells = compute_cell_indices(inliers.thermal_xy, calibration)
    sums = [np.bincount(cells, weights * d) for d in inliers.compute_displacements(calibration).T]
    cell_errors = np.hypot(*sums)[cells] / np.bincount(cells, weights)[cells]
    variance = np.average(cell_errors**2, weights=weights) / 2
    jacobian = model.compute_jacobian(
        model.initial_parameters, np.sqrt(weights)[:, None, None] * np.eye(2)
    )
    covariance = variance * np.linalg.pinv(jacobian.T @ jacobian)
    gradients = model.differentiate_overlap(model.initial_parameters)
    variances = ((gradients @ covariance) * gradients).sum(axis=(1, 2))
    return float(np.sqrt(variances.clip(min=0)).mean())


def _compute_density_weights(points: Correspondences, calibration: Calibration) -> Vector:
    """Each cell's weights sum to at most 1, so that a textured region cannot dominate."""
    cells = compute_cell_indices(points.thermal_xy, calibration)
    weights = np.logaddexp(0, points.log_odds) ** 2  # softplus: weak matches keep a small weight
    totals = np.bincount(cells, weights)[cells]
    return np.asarray(weights / (totals + np.median(totals) / 2))


class _TransformModel:
    """Parameters: 8 increments to a homography, then any radial terms of the thermal lens.

    The increment applies in normalized thermal coordinates, where the image corners have norm 1.
    """

    def __init__(
        self, initial: Calibration, points: Correspondences, family: TransformFamily
    ) -> None:
        self.initial_parameters = np.zeros(8 + family.radial_term_count)
        self._initial, self._target_xy = initial, points.thermal_xy
        x, y = self._center = tuple(np.subtract(initial.thermal_size, 1) / 2)
        self._radius = float(np.hypot(x, y))
        self._denormalize = np.array([[self._radius, 0, x], [0, self._radius, y], [0, 0, 1]])
        self._normalize = np.linalg.inv(self._denormalize) @ initial.mapping.homography
        overlap_xy = initial.overlap[0][:: len(initial.overlap[0]) // 100 + 1]
        overlap_xy = undistort_points(initial.mapping.visible, overlap_xy)
        source_xy = undistort_points(initial.mapping.visible, points.visible_xy)
        self._sources = to_homogeneous(source_xy) @ self._normalize.T
        self._overlap = to_homogeneous(overlap_xy) @ self._normalize.T
        homography = initial.mapping.homography
        if family.is_correction:
            overlap_xy, homography = apply_homography(homography, overlap_xy), np.eye(3)
        projector = _make_prior_projector(overlap_xy, homography, family.is_anisotropic)
        self._prior = np.sqrt(family.prior_weight / len(overlap_xy)) * projector
        # The weak prior of a homography must not undo a deformation that is already established.
        is_relative = family.prior_weight < 1 and is_deformed(initial)
        self._prior_mean = is_relative * self._warp_points(self.initial_parameters, self._overlap)

    def project_points(self, parameters: Vector) -> Points:
        return distort_points(
            self._make_lens(parameters), self._warp_points(parameters, self._sources)
        )

    def compute_residuals(self, parameters: Vector, whitening: NDArray) -> Vector:
        """`whitening` is (N, 2, 2): each point's weighted axes."""
        data = np.einsum("nij,nj->ni", whitening, self.project_points(parameters) - self._target_xy)
        prior = (
            self._prior @ (self._warp_points(parameters, self._overlap) - self._prior_mean).ravel()
        )
        return np.concatenate([data.ravel(), prior])

    def compute_jacobian(self, parameters: Vector, whitening: NDArray) -> Matrix:
        data = self._differentiate_warp(parameters, self._sources)
        if lens := self._make_lens(parameters):
            ideal_xy = self._warp_points(parameters, self._sources)
            data = lens.compute_jacobians(ideal_xy) @ data
            offset = ideal_xy - self._center
            squared_radius = (offset**2).sum(axis=1, keepdims=True) / self._radius**2
            for index in range(8, len(parameters)):
                data[..., index] = offset * squared_radius ** (index - 7)
        prior = self._prior @ self.differentiate_overlap(parameters).reshape(-1, len(parameters))
        return np.vstack([(whitening @ data).reshape(-1, len(parameters)), prior])

    def differentiate_overlap(self, parameters: Vector) -> NDArray[np.float64]:
        return self._differentiate_warp(parameters, self._overlap)

    def to_calibration(self, parameters: Vector) -> Calibration:
        homography = self._denormalize @ _make_increment(parameters) @ self._normalize
        mapping = Distortion(homography, self._initial.mapping.visible, self._make_lens(parameters))
        fitted = Calibration.from_lenses(mapping, *self._initial.sizes)
        initial = self._initial
        return replace(fitted, time_offset_ns=initial.time_offset_ns, epipole=initial.epipole)

    def _warp_points(self, parameters: Vector, sources: NDArray[np.float64]) -> Points:
        warped = sources @ _make_increment(parameters).T
        with np.errstate(divide="ignore", invalid="ignore"):
            return warped[:, :2] / warped[:, 2:] * self._radius + self._center

    def _differentiate_warp(
        self, parameters: Vector, sources: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Returns (N, 2, parameter count)."""
        warped = sources @ _make_increment(parameters).T
        scaled = self._radius * sources / warped[:, 2:]
        jacobian = np.zeros((len(sources), 2, len(parameters)))
        jacobian[:, 0, :3] = jacobian[:, 1, 3:6] = scaled
        jacobian[..., 6:8] = -(warped[:, :2] / warped[:, 2:])[..., None] * scaled[:, None, :2]
        return jacobian

    def _make_lens(self, parameters: Vector) -> Lens | None:
        if len(parameters) == 8:
            return self._initial.mapping.thermal
        # The true focal length is unknown, and any other gives the same family of curves.
        coefficients = (*parameters[8:], 0, 0, 0)[:4]
        return Lens("radtan", (self._radius, self._radius), self._center, coefficients)


def _make_increment(parameters: Vector) -> Matrix:
    return np.eye(3) + np.append(parameters[:8], 0).reshape(3, 3)


def _make_prior_projector(xy: Points, homography: Matrix, is_affine: bool) -> Matrix:
    """Projects flattened images of `xy` onto the complement of its similarities, or affine maps."""
    x, y = (xy - xy.mean(axis=0)).T
    x = x * np.sign(np.linalg.det(homography))  # a mirrored rig
    one, zero = np.ones_like(x), np.zeros_like(x)
    basis = np.stack([(x, -y, one, zero, x, y), (y, x, zero, one, -y, x)]).transpose(2, 0, 1)
    basis = basis.reshape(-1, 6)[:, : 6 if is_affine else 4]
    return np.asarray(np.eye(len(basis)) - basis @ np.linalg.pinv(basis))
