"""Metric calibration: the two cameras' relative pose, from a scene or from a checkerboard."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from crossband.calib.estimation.correspondences import (
    Correspondences,
    compute_cell_indices,
    get_tolerance,
)
from crossband.calib.formats.interpretations import make_lens
from crossband.calib.result import CalibrationError
from crossband.frames import MODALITIES
from crossband.geometry import Calibration, Extrinsics, Lens, Points, Size
from crossband.geometry.homography import apply_homography, to_homogeneous
from crossband.geometry.stereo import to_rays

MAX_RANGE_UNCERTAINTY = 0.1  # relative, at the nearest tenth of the matches
MAX_FOCAL_UNCERTAINTY = 0.05  # relative
MIN_BOARD_COUNT = 3
_MAX_CENTER_UNCERTAINTY = 0.015  # of the image's side; beyond it the center is held fixed
_OUTLIER_BOARD_RATIO = 3  # times the median board's reprojection error
_LENS_FLAGS = cv2.CALIB_FIX_K3 | cv2.CALIB_ZERO_TANGENT_DIST
_MIN_CELL_ERROR = 0.03  # tolerances: the systematic error of matches, which a fit can absorb
_STEP = 1e-6


def fit_pose_to_scene(
    points: Correspondences, calibration: Calibration, baseline: float
) -> Calibration:
    """Makes a calibration with two known lenses metric.

    A rotation that moves matches along their lines is indistinguishable from distance, except by
    how it bends those lines near the image corners. Its uncertainty bounds that of every range.

    Raises:
        CalibrationError: The scene does not determine the pose.
    """
    from scipy.optimize import least_squares

    visible, thermal = calibration.mapping.visible, calibration.mapping.thermal
    assert visible and thermal
    if calibration.epipole is None:
        raise CalibrationError(
            "--baseline needs matches at several depths, but the scene shows no clear parallax: "
            "show the cameras near and far objects together"
        )
    _reject_mirrored(calibration)
    rays = to_rays(visible, points.visible_xy), to_rays(thermal, points.thermal_xy)
    to_thermal_rays = np.linalg.inv(thermal.camera_matrix)
    left, _, right = np.linalg.svd(
        to_thermal_rays @ calibration.mapping.homography @ visible.camera_matrix
    )
    direction, *tangents = np.linalg.svd([to_thermal_rays @ calibration.epipole])[2]

    def make_pose(parameters: NDArray) -> Extrinsics:
        translation = direction + parameters[3:] @ tangents
        rotation = cv2.Rodrigues(parameters[:3])[0] @ left @ right
        return Extrinsics(rotation, translation * baseline / np.linalg.norm(translation))

    def compute_residuals(parameters: NDArray) -> NDArray:
        """Returns distances from the epipolar lines, in thermal pixels."""
        pose = make_pose(parameters)
        lines = np.cross(pose.translation, to_homogeneous(rays[0]) @ pose.rotation.T)
        distances = (lines * to_homogeneous(rays[1])).sum(axis=1) / np.hypot(*lines[:, :2].T)
        return np.asarray(distances * np.mean(thermal.focal))

    scale = get_tolerance(calibration) / 6
    fit = least_squares(compute_residuals, np.zeros(5), loss="cauchy", f_scale=scale, x_scale="jac")
    inverse_depth = make_pose(fit.x).compute_inverse_depth(*rays)
    sign = np.sign(np.median(inverse_depth))  # the epipole's sign is arbitrary

    # Errors of neighboring matches are correlated, so each cell counts as one measurement.
    cells = compute_cell_indices(points.thermal_xy, calibration)
    steps = [fit.x + step for step in _STEP * np.eye(5)]
    jacobian = np.column_stack([compute_residuals(x) - fit.fun for x in steps]) / _STEP
    weights = 1 / (1 + (fit.fun / scale) ** 2)
    shifts = [np.median(make_pose(x).compute_inverse_depth(*rays) - inverse_depth) for x in steps]
    influence = np.linalg.pinv((jacobian.T * weights**2) @ jacobian) @ shifts / _STEP
    far, median, near = np.quantile(sign * inverse_depth, (0.1, 0.5, 0.9))
    sensitivity = jacobian @ influence * weights  # of inverse depth to each residual
    observed = np.linalg.norm(np.bincount(cells, sensitivity * fit.fun))
    floor = (
        np.linalg.norm(np.bincount(cells, sensitivity * weights))
        * _MIN_CELL_ERROR
        * get_tolerance(calibration)
    )
    uncertainty = max(observed, floor, -far) / near
    if not uncertainty < MAX_RANGE_UNCERTAINTY:
        raise CalibrationError(
            f"the scene leaves range uncertain by {uncertainty:.0%}, over the limit of "
            f"{MAX_RANGE_UNCERTAINTY:.0%}: show the cameras nearer objects and detail in the "
            "image corners, or use --checkerboard with --square-size"
        )
    pose = make_pose(fit.x)
    pose = replace(pose, translation=sign * pose.translation)
    return Calibration.from_stereo((visible, thermal), pose, calibration.sizes, 1 / median)


def fit_pose_to_boards(
    boards: Sequence[tuple[Points, Points]],
    board_xyz: NDArray[np.float32],
    planar: Calibration,
    known_lenses: tuple[Lens | None, Lens | None],
) -> Calibration:
    """Fits the unknown lenses and the pose to boards whose corners are in the same order.

    Raises:
        CalibrationError: The boards are too few, or not tilted enough to show a focal length.
    """
    _reject_mirrored(planar)
    corners = np.array(boards, np.float32).swapaxes(0, 1)  # (camera, board, corner, 2)
    lenses, flags = [], cv2.CALIB_USE_INTRINSIC_GUESS
    for modality, lens, xy, size in zip(
        MODALITIES, known_lenses, corners, planar.sizes, strict=True
    ):
        lens, lens_flags = (
            (lens, cv2.CALIB_FIX_INTRINSIC)
            if lens
            else _fit_lens(modality, list(xy), board_xyz, size)
        )
        lenses.append(lens)
        flags |= lens_flags
    # The solver refines both lenses or neither. Undistorted corners serve any known lens model.
    intrinsics: list[Any] = []
    for lens, xy in zip(lenses, corners, strict=True):
        if any(known_lenses):
            xy[:] = lens.undistort(xy.reshape(-1, 2)).reshape(xy.shape)
        intrinsics += [
            lens.camera_matrix,
            np.zeros(5) if any(known_lenses) else np.array(lens.coefficients),
        ]
    solve: Any = cv2.stereoCalibrateExtended
    while corners.shape[1] >= MIN_BOARD_COUNT:
        points = [board_xyz] * corners.shape[1], *map(list, corners)
        _, *refined, rotation, translation, _, _, rotations, positions, errors = solve(
            *points,
            *map(np.copy, intrinsics),
            planar.visible_size,
            np.eye(3),
            np.zeros(3),
            flags=flags,
        )
        relative_errors = (errors / np.maximum(np.median(errors, axis=0), 0.1)).max(axis=1)
        if relative_errors.max() > _OUTLIER_BOARD_RATIO:
            corners = np.delete(corners, relative_errors.argmax(), axis=1)
            continue
        if not any(known_lenses):
            lenses = [make_lens(*refined[:2]), make_lens(*refined[2:])]
        center = board_xyz.mean(axis=0)
        depths = [
            cv2.Rodrigues(r)[0][2] @ center + t[2]
            for r, t in zip(rotations, positions, strict=True)
        ]
        pose, depth = Extrinsics(rotation, translation.ravel()), float(np.median(depths))
        return Calibration.from_stereo((lenses[0], lenses[1]), pose, planar.sizes, depth)
    raise CalibrationError(
        f"--square-size needs {MIN_BOARD_COUNT} boards that agree, not {corners.shape[1]}: show "
        "the board at more distances and tilts, and hold it still"
    )


def _fit_lens(
    modality: str, corners: list[NDArray], board_xyz: NDArray, size: Size
) -> tuple[Lens, int]:
    """Returns the lens, and OpenCV's flags for the parameters that were held fixed."""
    # A misdetected board is not a homography of the flat one, and would bias the lens.
    errors = np.array([_compute_planarity_error(board_xyz[:, :2], xy) for xy in corners])
    is_planar = errors <= max(_OUTLIER_BOARD_RATIO * np.median(errors), 0.5)
    corners = [xy for xy, is_kept in zip(corners, is_planar, strict=True) if is_kept]
    for flags in (_LENS_FLAGS, _LENS_FLAGS | cv2.CALIB_FIX_PRINCIPAL_POINT | cv2.CALIB_FIX_K2):
        _, matrix, coefficients, _, _, deviations, *_ = cv2.calibrateCameraExtended(
            [board_xyz] * len(corners), corners, size, np.eye(3), np.zeros(5), flags=flags
        )
        deviations = deviations.ravel()
        if (deviations[2:4] < _MAX_CENTER_UNCERTAINTY * np.array(size)).all():
            break
    uncertainty = (deviations[:2] / np.abs(np.diag(matrix)[:2])).max()
    if len(corners) < MIN_BOARD_COUNT or not 0 < uncertainty < MAX_FOCAL_UNCERTAINTY:
        raise CalibrationError(
            f"{len(corners)} board(s) do not determine the {modality} focal length: tilt the "
            f"board by 30 degrees or more in several directions, or give --{modality}-lens"
        )
    return make_lens(matrix.astype(float), coefficients.astype(float)), flags


def _compute_planarity_error(board_xy: NDArray, image_xy: NDArray) -> float:
    homography = cv2.findHomography(board_xy, image_xy)[0]
    return float(np.hypot(*(apply_homography(homography, board_xy) - image_xy).T).mean())


def _reject_mirrored(calibration: Calibration) -> None:
    if np.linalg.det(calibration.homography) < 0:
        raise CalibrationError(
            "one camera's image is mirrored, so no rotation relates the two: turn the mirroring "
            "off in that camera to get a metric calibration"
        )
