"""Calibration from a checkerboard that both cameras see."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import cv2
import numpy as np

from crossband.calib.estimation.candidates import select_calibration
from crossband.calib.estimation.correspondences import (
    PARALLAX_MARGIN,
    Correspondences,
    get_tolerance,
)
from crossband.calib.estimation.epipole import estimate_epipole
from crossband.calib.estimation.fitting import add_lenses, validate_coverage
from crossband.calib.estimation.image_pairs import GrayPair, get_image_size, resize_image
from crossband.calib.estimation.model_selection import fit_multiple_pairs
from crossband.calib.estimation.search import is_same_alignment
from crossband.calib.estimation.stereo import fit_pose_to_boards
from crossband.calib.methods.automatic import AutomaticCalibrator, reject_blended_edges
from crossband.calib.result import CalibrationError, CalibrationResult
from crossband.errors import CrossbandError
from crossband.frames import Image
from crossband.geometry import Calibration, Points, Size, apply_homography
from crossband.geometry.homography import make_resize_matrix
from crossband.images import to_uint8

Board = tuple[Points, list[Points]]  # the visible corners, and the thermal ones in each order

_SEARCH_SIDES = 480, 1280  # an image's longer side is brought within these
_MIN_COVERAGE = 0.1
_MAX_UNCERTAINTY = 1.5  # tolerances; a board is held near, so its parallax varies
_MIN_ERROR_RATIO = 2.5  # how many times worse any other order of the corners must fit


def calibrate_from_checkerboard(
    pairs: Sequence[GrayPair],
    corners: Size,
    calibrator: AutomaticCalibrator,
    square_size: float | None = None,
) -> CalibrationResult:
    """`corners` counts the inner corners, across and down. `square_size` makes it metric."""
    detections = calibrator.collector.map_parallel(
        lambda pair: (find_corners(pair.visible, corners), find_corners(pair.thermal, corners)),
        pairs,
    )
    boards = [
        (v, list(_enumerate_orders(t, corners)))
        for v, t in detections
        if v is not None and t is not None
    ]
    if not boards:
        visible, thermal = (sum(pair[index] is not None for pair in detections) for index in (0, 1))
        raise CalibrationError(
            f"no pair shows a board of {corners[0]}x{corners[1]} inner corners to both cameras: "
            f"of {len(pairs)}, the visible one found it in {visible} and the thermal in {thermal}"
        )
    initial = _resolve_corner_order(boards, pairs, calibrator)
    ordered = [(board[0], _select_order(board, initial)[1]) for board in boards]
    points = Correspondences.from_points(ordered)
    lenses = calibrator.visible_lens, calibrator.thermal_lens
    calibration = fit_multiple_pairs(points, add_lenses(initial, *lenses))
    if square_size:
        board_xyz = np.zeros((corners[0] * corners[1], 3), np.float32)
        board_xyz[:, :2] = square_size * np.indices(corners).T.reshape(-1, 2)
        calibration = fit_pose_to_boards(ordered, board_xyz, calibration, lenses)
    elif depth_aware := estimate_epipole(points, calibration, is_synchronized=True):
        calibration = fit_multiple_pairs(
            points, replace(add_lenses(initial, *lenses), epipole=depth_aware.epipole)
        )
        calibration = estimate_epipole(points, calibration, is_synchronized=True) or calibration
    # Boards at other distances than most show parallax.
    inliers = points[
        points.compute_model_errors(calibration) < PARALLAX_MARGIN * get_tolerance(calibration)
    ]
    if len(inliers) < len(points) / 2:
        raise CalibrationError(
            "the boards disagree: hold each one still, at about the working distance"
        )
    reject_blended_edges(pairs, calibration)
    result = CalibrationResult(calibration, points, inliers, "checkerboard")
    if not square_size:  # the metric fit has checked its own uncertainty
        validate_coverage(result, _MIN_COVERAGE, _MAX_UNCERTAINTY)
    return result


def find_corners(gray: Image, corners: Size) -> Points | None:
    """Returns the inner corners row by row, from any corner of the board; None if not found."""
    width, height = get_image_size(gray)
    scale = np.clip(max(width, height), *_SEARCH_SIDES) / max(width, height)
    size = round(width * scale), round(height * scale)
    image = to_uint8(resize_image(gray, size))
    is_found, xy = cv2.findChessboardCornersSB(image, corners, flags=cv2.CALIB_CB_EXHAUSTIVE)
    # The older detector copes with glare and blur, but only with dark squares on a light border.
    for polarity in () if is_found else (image, 255 - image):
        is_found, xy = cv2.findChessboardCorners(polarity, corners)
        if is_found:
            half = max(
                round(np.linalg.norm(np.diff(xy.reshape(-1, 2), axis=0), axis=1).min() / 3), 2
            )
            xy = cv2.cornerSubPix(
                polarity, xy, (half, half), (-1, -1), (cv2.TERM_CRITERIA_COUNT, 20, 0)
            )
            break
    return apply_homography(make_resize_matrix(size, (width, height)), xy) if is_found else None


def _enumerate_orders(xy: Points, corners: Size) -> Iterator[Points]:
    """A detector may start from any corner of the board."""
    grid = xy.reshape(corners[1], corners[0], 2)
    for transposed in (grid, grid.swapaxes(0, 1)) if corners[0] == corners[1] else (grid,):
        for flipped in (transposed, transposed[::-1], transposed[:, ::-1], transposed[::-1, ::-1]):
            yield flipped.reshape(-1, 2)


def _select_order(board: Board, calibration: Calibration) -> tuple[float, Points]:
    expected = calibration.to_thermal(board[0])
    errors = [float(np.hypot(*(order - expected).T).mean()) for order in board[1]]
    return min(errors), board[1][int(np.argmin(errors))]


def _resolve_corner_order(
    boards: list[Board], pairs: Sequence[GrayPair], calibrator: AutomaticCalibrator
) -> Calibration:
    """Boards in several places fit one order only. Failing that, the scene around them decides."""
    errors = {
        hypothesis: np.mean([_select_order(board, hypothesis)[0] for board in boards])
        + get_tolerance(hypothesis) / 3
        for hypothesis in _propose_hypotheses(boards, pairs[0].sizes)
    }
    candidates: list[Calibration] = []
    for hypothesis in sorted(errors, key=errors.__getitem__):
        close = errors[hypothesis] < _MIN_ERROR_RATIO * min(errors.values())
        if close and not any(is_same_alignment(other, hypothesis) for other in candidates):
            candidates.append(hypothesis)
    if len(candidates) == 1:
        return candidates[0]
    if candidates and (selected := select_calibration(calibrator.collector, candidates, pairs)):
        return selected
    raise CalibrationError(
        "a board looks the same upside down: show it in more places across the view"
    )


def _propose_hypotheses(boards: list[Board], sizes: tuple[Size, Size]) -> Iterator[Calibration]:
    """For each order of the first board, an affine fit that takes in the others one by one."""
    for order in boards[0][1]:
        visible, thermal = boards[0][0], order
        try:
            for board in boards[1:]:
                best = _select_order(board, _fit_affine(visible, thermal, sizes))[1]
                visible, thermal = np.vstack([visible, board[0]]), np.vstack([thermal, best])
            yield _fit_affine(visible, thermal, sizes)
        except CrossbandError:  # this order is degenerate
            continue


def _fit_affine(visible: Points, thermal: Points, sizes: tuple[Size, Size]) -> Calibration:
    rows = np.linalg.lstsq(np.c_[visible, np.ones(len(visible))], thermal, rcond=None)[0].T
    return Calibration(np.vstack([rows, (0, 0, 1)]), *sizes)
