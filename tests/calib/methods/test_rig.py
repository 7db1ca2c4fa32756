from dataclasses import replace

import cv2
import numpy as np
import pytest
from synthetic_video import RIG

from crossband import CrossbandError, estimate_calibration
from crossband.calib.estimation.image_pairs import GrayPair
from crossband.calib.formats import read_calibration_file
from crossband.calib.methods.rig import verify_file

SHIFTED = replace(RIG, thermal_shift=(20, -12))


def render_images(rig, number=0):
    return rig.render_visible(number), rig.render_thermal(number)


def test_a_scene_with_depth_gives_the_epipole_and_a_flat_one_none(matcher):
    rig = replace(RIG, parallax=3, thermal_roll=30, thermal_zoom=1.3)
    calibration = estimate_calibration([render_images(rig)], matcher)
    [(x, y)] = calibration.compute_epipolar_directions([(160, 120)])
    assert np.degrees(np.arctan(y / x)) == pytest.approx(30, abs=3)
    assert estimate_calibration([render_images(replace(RIG, parallax=0))], matcher).epipole is None


def test_pairs_with_different_alignments_are_refused(matcher):
    shifts = [(0, 0), (45, 10), (-30, 40), (5, -45)]
    pairs = [
        render_images(replace(RIG, thermal_shift=shift), 40 * n) for n, shift in enumerate(shifts)
    ]
    with pytest.raises(CrossbandError, match=r"1 of 4 pairs agree.*--per-pair"):
        estimate_calibration(pairs, matcher)


@pytest.mark.parametrize(
    ("pairs", "cause"),
    [
        ([], "pairs is empty"),
        (render_images(RIG), r"pairs\[0\] is a ndarray"),
        ([(None, RIG.render_thermal(0))], "visible image"),
        (
            [render_images(RIG), (RIG.render_visible(0), RIG.render_thermal(0)[:200])],
            "not of one rig",
        ),
    ],
)
def test_malformed_pairs_are_named(pairs, cause):
    with pytest.raises(CrossbandError, match=cause):
        estimate_calibration(pairs)


def test_a_matrix_that_the_frames_contradict_is_refused(calibrator, tmp_path):
    np.savetxt(path := tmp_path / "h.txt", [[0.8, 0, 0], [0, 0.8, 60], [0, 0, 1]])
    file = read_calibration_file(path, direction="visible-to-thermal")
    with pytest.raises(CrossbandError, match="the frames contradict"):
        verify_file(calibrator, file, [GrayPair.from_images(*render_images(SHIFTED))])


def test_the_frames_decide_between_fisheye_and_radtan(calibrator, tmp_path):
    matrix, fisheye = (
        np.array([[230, 0, 159.5], [0, 230, 119.5], [0, 0, 1]]),
        np.array([0.02, 0.01, 0, 0]),
    )
    storage = cv2.FileStorage(str(path := tmp_path / "stereo.yml"), cv2.FILE_STORAGE_WRITE)
    entries = {"K1": matrix, "D1": np.zeros(5), "K2": matrix, "D2": fisheye, "R": np.eye(3)}
    for name, value in (entries | {"T": np.array([-0.05, 0, 0])}).items():
        storage.write(name, value)
    storage.release()
    raw_xy = np.indices((320, 240), np.float32).T.reshape(1, -1, 2)
    sample_xy = cv2.fisheye.undistortPoints(raw_xy, matrix, fisheye, P=matrix).reshape(240, 320, 2)
    thermal = cv2.remap(RIG.render_thermal(0), sample_xy, None, cv2.INTER_CUBIC)
    pairs = [GrayPair.from_images(RIG.render_visible(0), thermal)]
    calibration = verify_file(calibrator, read_calibration_file(path), pairs)
    assert calibration.mapping.thermal.model == "equidistant"
