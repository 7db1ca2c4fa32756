from contextlib import suppress
from dataclasses import replace

import cv2
import numpy as np
import pytest
from calibration_rigs import measure_real_rig
from random_rigs import list_aligned_pairs, make_random_case

from crossband import Calibration
from crossband.calib.estimation.correspondences import Correspondences
from crossband.calib.estimation.image_pairs import GrayPair, select_informative_pairs
from crossband.calib.methods.checkerboard import calibrate_from_checkerboard
from crossband.calib.result import CalibrationError
from crossband.daemon.sources.recordings.opening import open_recording
from crossband.geometry import Distortion, Lens
from crossband.simulation.rig import SimulatedRig

FLAT = SimulatedRig(parallax=0, thermal_size=(320, 240))  # one homography is exactly right
NOISE = np.random.default_rng(0).normal(0, 3, (480, 640))


def render_pair(rig, number=0):
    return GrayPair.from_images(rig.render_visible(number), rig.render_thermal(number))


def remount_thermal(rig, turns, mirrored):
    """A pair with the thermal camera turned, and its true calibration."""
    thermal, homography = rig.render_thermal(0), rig.get_calibration().homography
    if mirrored:
        homography = [[-1, 0, thermal.shape[1] - 1], [0, 1, 0], [0, 0, 1]] @ homography
        thermal = thermal[:, ::-1]
    for _ in range(turns):
        homography = [[0, 1, 0], [-1, 0, thermal.shape[1] - 1], [0, 0, 1]] @ homography
        thermal = np.rot90(thermal)
    truth = Calibration(homography, rig.visible_size, thermal.shape[::-1])
    return GrayPair.from_images(rig.render_visible(0), thermal.copy()), truth


@pytest.mark.parametrize(
    ("settings", "turns", "mirrored"),
    [
        ({"thermal_zoom": 1.4, "thermal_roll": 14, "thermal_shift": (20, -10)}, 1, False),
        ({"thermal_zoom": 3.8, "visible_size": (3840, 2160), "thermal_size": (160, 120)}, 2, True),
        ({"thermal_zoom": 0.7, "thermal_roll": -6, "thermal_bits": 16}, 3, True),
    ],
)
def test_one_pair_calibrates_with_no_hint(calibrator, settings, turns, mirrored):
    pair, truth = remount_thermal(replace(FLAT, **settings), turns, mirrored)
    assert truth.distance_to(calibrator.calibrate_pairs([pair]).calibration) < 1.5


@pytest.mark.parametrize(
    ("homography", "size"),
    [
        ([[0.5, 0, 0], [0, 1, 0], [0, 0, 1]], (160, 240)),
        ([[1.4, 0.3, -50], [0, 1.5, -20], [0, 1.8e-3, 1]], (320, 240)),
        ([[0.9, -0.8, 110], [0.8, 0.9, -120], [0, 0, 1]], (320, 240)),
    ],
    ids=["half-width", "keystone", "roll"],
)
def test_one_pair_calibrates_under_any_homography(calibrator, homography, size):
    thermal = cv2.warpPerspective(FLAT.render_thermal(0), np.array(homography, float), size)
    truth = Calibration(homography @ FLAT.get_calibration().homography, FLAT.visible_size, size)
    result = calibrator.calibrate_pairs([GrayPair.from_images(FLAT.render_visible(0), thermal)])
    assert truth.distance_to(result.calibration) < 1


def render_under_calibration(truth, rig, number):
    """A pair whose thermal image is the visible-aligned one, pair under `truth`."""
    width, height = truth.thermal_size
    xy = truth.to_visible(np.dstack(np.meshgrid(np.arange(width), np.arange(height))))
    sample_xy = xy.reshape(height, width, 2).astype(np.float32)
    return GrayPair.from_images(
        rig.render_visible(number),
        cv2.remap(rig.render_thermal(number), sample_xy, None, cv2.INTER_CUBIC),
    )


@pytest.mark.parametrize("k1", [0, -0.25])
def test_distortion_is_added_only_where_it_helps(calibrator, k1):
    lens = Lens("radtan", (500, 500), (319.5, 239.5), (k1, 0, 0, 0))
    mapping = Distortion([[1.3, 0.02, -100], [0, 1.3, -70], [3e-5, 0, 1]], None, lens)
    truth = Calibration.from_lenses(mapping, (640, 480), (640, 480))
    pairs = [
        render_under_calibration(truth, SimulatedRig(parallax=0), number)
        for number in (0, 60, 120, 400)
    ]
    estimate = calibrator.calibrate_pairs(pairs, prior=truth).calibration
    assert (estimate.distortion is not None) == (k1 != 0)
    assert truth.distance_to(estimate) < 1


def render_corner_only():
    full = render_pair(SimulatedRig(parallax=0))
    thermal = (100 + NOISE).astype(np.uint8)
    thermal[280:, :220] = full.thermal[280:, :220]
    return GrayPair(full.visible, thermal)


@pytest.mark.parametrize(
    ("render", "reason"),
    [
        (
            lambda: GrayPair(
                render_pair(FLAT).visible, render_pair(replace(FLAT, seed=5), 90).thermal
            ),
            None,
        ),
        (
            lambda: GrayPair((12 + NOISE).clip(0).astype(np.uint8), render_pair(FLAT).thermal),
            "too dark",
        ),
        (
            lambda: GrayPair(render_pair(FLAT).visible, np.full((240, 320), 7000, np.uint16)),
            "thermal camera",
        ),
        (lambda: GrayPair(*[(100 + NOISE).astype(np.uint8)] * 2), "blank surface"),
        (render_corner_only, "cover only|no alignment"),
    ],
    ids=["unrelated", "dark", "covered", "wall", "corner"],
)
def test_weak_evidence_is_refused(calibrator, render, reason):
    with pytest.raises(CalibrationError, match=reason):
        calibrator.calibrate_pairs([render()])


def test_matches_in_one_corner_are_refused_even_from_the_right_start(calibrator):
    with pytest.raises(CalibrationError, match="cover only"):
        calibrator.refine_calibration(Calibration.identity((640, 480)), [render_corner_only()])


def test_a_scene_that_mirrors_itself_is_refused(calibrator):
    halves = [
        image[:, : image.shape[1] // 2]
        for image in (FLAT.render_visible(0), FLAT.render_thermal(0))
    ]
    with pytest.raises(CalibrationError, match="two alignments"):
        calibrator.calibrate_pairs(
            [GrayPair.from_images(*(np.hstack([half, half[:, ::-1]]) for half in halves))]
        )


def test_informative_frames_are_the_varied_ones():
    dark = GrayPair((12 + NOISE).clip(0).astype(np.uint8), render_pair(FLAT).thermal)
    same, other = (
        [render_pair(replace(FLAT, motion=0), n) for n in range(4)],
        render_pair(FLAT, 150),
    )
    assert other in select_informative_pairs([dark, *same, other], 2)
    assert dark not in select_informative_pairs([dark, *same, other], 6)


def read_rig_pairs(real_data, rig):
    pairs = open_recording(real_data / "rigs" / rig)
    return [GrayPair.from_images(pair.visible.image, pair.thermal.image) for pair in pairs]


def test_two_halves_of_a_real_rig_agree(calibrator, real_data):
    pairs = read_rig_pairs(real_data, "drone-hd")
    first, second = (
        calibrator.calibrate_pairs(half).calibration for half in (pairs[:5], pairs[5:])
    )
    assert first.distance_to(second) < 1.5


def test_weak_real_pairs_are_refused_or_accurate(calibrator, real_data):
    """Seeds 17, 57 and 84 have few confident matches, whose homography is 5 to 25 px off."""
    paths, errors = list_aligned_pairs(real_data / "train/m3svd"), []
    for seed in (17, 57, 84, 0):
        case = make_random_case(*paths[seed % len(paths)], seed)
        with suppress(CalibrationError):
            result = calibrator.calibrate_pairs([GrayPair.from_images(case.visible, case.thermal)])
            errors.append(case.truth.distance_to(result.calibration))
    assert errors and max(errors) < 2


@pytest.mark.parametrize(
    ("seed", "variant"),
    [(132, "roll"), (155, "roll"), (1014, "roll"), (502, "keystone"), (801, "half-width")],
)
def test_faint_or_striped_real_pairs_are_calibrated(calibrator, real_data, seed, variant):
    paths = list_aligned_pairs(real_data / "train/m3svd")
    case = make_random_case(*paths[seed % len(paths)], seed, variant=variant)
    result = calibrator.calibrate_pairs([GrayPair.from_images(case.visible, case.thermal)])
    assert case.truth.distance_to(result.calibration) < 2


def test_a_road_that_fits_at_several_zooms_is_not_calibrated_wrongly(calibrator, real_data):
    case = make_random_case(*list_aligned_pairs(real_data / "train/roadscene")[140], 905)
    pair = GrayPair.from_images(case.visible, case.thermal)
    with pytest.raises(CalibrationError):
        replace(calibrator, max_stages=1).calibrate_pairs([pair])


def test_a_real_board_agrees_with_the_scene_around_it(calibrator, real_data):
    pairs = read_rig_pairs(real_data, "lepton-board")
    by_board = calibrate_from_checkerboard(pairs, (4, 6), calibrator).calibration
    # The wall behind is 8 px off by parallax, and so is the board's next square.
    assert by_board.distance_to(calibrator.calibrate_pairs(pairs).calibration) < 1.5
    # Half of the pairs may have their dominant plane at another depth, which is no error.
    for subset in (pairs[:9], pairs[9:]):
        plane = Correspondences.from_points(
            [calibrator.calibrate_pairs(subset).calibration.overlap]
        )
        assert plane.compute_model_errors(by_board).mean() < 1


def test_a_fit_between_two_depths_loses_to_a_plane_at_one_of_them(matcher, real_data):
    assert measure_real_rig(real_data / "rigs/lepton-board", matcher)["halves_px"] < 1.5


def test_a_real_board_contributes_to_the_fit_although_it_repeats(calibrator, real_data):
    result = calibrator.calibrate_pairs(read_rig_pairs(real_data, "lepton-board"))
    assert len(result.inliers) > 600
