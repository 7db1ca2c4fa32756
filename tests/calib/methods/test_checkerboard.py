import cv2
import numpy as np
import pytest

from crossband import Calibration
from crossband.calib.estimation.image_pairs import GrayPair
from crossband.calib.methods.checkerboard import calibrate_from_checkerboard
from crossband.calib.result import CalibrationError
from crossband.geometry import Extrinsics, Lens

BOARD_TRUTH = Calibration(
    [[-0.45, 0.02, 300], [-0.02, -0.45, 235], [0, 0, 1]], (640, 480), (320, 240)
)


def render_board(left, top):
    """A 6x5 board of squares on a blank wall, in opposite tones in the two spectra."""
    squares = (np.indices((5, 6)).sum(axis=0) % 2 * 180 + 30).repeat(34, 0).repeat(34, 1)
    visible = np.full((480, 640), 210, np.uint8)
    visible[top : top + 170, left : left + 204] = squares
    blurred = cv2.GaussianBlur(255 - visible, (0, 0), 1.5)
    return GrayPair(
        visible, cv2.warpPerspective(blurred, BOARD_TRUTH.homography, (320, 240), None, 1, 1)
    )


def test_boards_at_several_positions_determine_the_order_of_their_corners(calibrator):
    pairs = [render_board(*corner) for corner in [(70, 60), (370, 80), (200, 250), (380, 260)]]
    estimate = calibrate_from_checkerboard(pairs, (5, 4), calibrator)
    assert BOARD_TRUTH.distance_to(estimate.calibration) < 0.3


def test_one_board_on_a_blank_wall_is_refused(calibrator):
    with pytest.raises(CalibrationError, match=r"more places|two alignments"):
        calibrate_from_checkerboard([render_board(200, 150)], (5, 4), calibrator)
    with pytest.raises(CalibrationError, match="no pair shows a board of 7x4"):
        calibrate_from_checkerboard([render_board(200, 150)], (7, 4), calibrator)


LENSES = (
    Lens("radtan", (600, 600), (319.5, 239.5), (0,) * 4),
    Lens("radtan", (330, 330), (159.5, 119.5), (0,) * 4),
)
POSE = Extrinsics(cv2.Rodrigues(np.array([0.01, 0.03, 0.02]))[0], (-0.06, 0.01, 0))
SQUARE_METERS = 0.04


def render_tilted_board(rotation_vector, position):
    """A 7x6 board of 40 px squares in a 40 px border, posed in the visible camera's frame."""
    squares = (np.indices((6, 7)).sum(axis=0) % 2 * 180 + 30).repeat(40, 0).repeat(40, 1)
    texture = cv2.GaussianBlur(
        np.pad(squares, 40, constant_values=210).astype(np.uint8), (0, 0), 1.5
    )
    rotation, meters = cv2.Rodrigues(np.array(rotation_vector, float))[0], SQUARE_METERS / 40
    plane = np.column_stack(
        [rotation[:, :2] * meters, position - rotation[:, :2] @ (180, 160) * meters]
    )
    planes = plane, POSE.rotation @ plane + np.outer(POSE.translation, (0, 0, 1))
    return GrayPair(
        *(
            cv2.warpPerspective(texture, lens.camera_matrix @ plane, size, borderValue=210)
            for lens, plane, size in zip(LENSES, planes, BOARD_TRUTH.sizes, strict=True)
        )
    )


def test_tilted_boards_and_their_square_size_give_range(calibrator):
    tilts = [
        (0.5, 0, 0),
        (0, 0.5, 0.2),
        (-0.5, 0.2, 0),
        (0.2, -0.5, -0.2),
        (0.4, 0.4, 0),
        (0, 0, 0),
    ]
    positions = [
        (-0.1, -0.1, 0.9),
        (0.15, 0.1, 1),
        (0, 0, 0.7),
        (0.2, -0.15, 1.2),
        (-0.15, 0.12, 1.1),
        (0, 0, 1),
    ]
    pairs = list(map(render_tilted_board, tilts, positions))
    calibration = calibrate_from_checkerboard(pairs, (6, 5), calibrator, SQUARE_METERS).calibration
    truth, xy = Calibration.from_stereo(LENSES, POSE, BOARD_TRUTH.sizes), [(200, 150), (450, 320)]
    depths = calibration.triangulate(xy, truth.to_thermal(xy, depth=[0.8, 2]))[:, 2]
    assert depths == pytest.approx([0.8, 2], rel=0.03)


def test_parallel_boards_do_not_determine_a_focal_length(calibrator):
    positions = [(-0.15, -0.1, 1), (0.15, 0.1, 1), (0.15, -0.1, 1.1), (-0.1, 0.1, 0.9)]
    pairs = [render_tilted_board((0, 0, 0), position) for position in positions]
    with pytest.raises(CalibrationError, match="tilt the board"):
        calibrate_from_checkerboard(pairs, (6, 5), calibrator, SQUARE_METERS)
