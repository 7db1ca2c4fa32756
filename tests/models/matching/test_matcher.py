"""The Matcher with its shipped weights, on the simulated rig's exact ground truth."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from match_assertions import assert_matches_accurate

from crossband import Calibration, CrossbandError, Matcher
from crossband.geometry import Distortion, Lens, apply_homography, is_inside
from crossband.geometry.homography import make_resize_matrix
from crossband.models.matching.warping import WorkingFrame
from crossband.simulation.rig import SimulatedRig

RIG, FLAT = SimulatedRig(), SimulatedRig(parallax=0)
SIZE = (640, 480)
NOISE = np.random.default_rng(0).integers(0, 256, (2, 480, 640), np.uint8)


@pytest.mark.parametrize("scorer", ["dense", "cae", "cae-4b", "2chnet"])
def test_each_scorer_publishes_accurate_matches(scorer):
    matches = Matcher(scorer=scorer).match(RIG.render_visible(0), RIG.render_thermal(0))
    assert_matches_accurate(matches, RIG.compute_true_thermal_xy(matches.visible_xy, 0), 100)
    assert {a.dtype for a in (matches.visible_xy, matches.thermal_xy, matches.score)} == {
        np.dtype("f4")
    }
    assert (
        matches.score.shape == (len(matches),)
        and 0.5 <= matches.score.min() <= matches.score.max() <= 1
    )


@pytest.mark.parametrize("scorer", ["cae", "2chnet"])
def test_paper_preset_scores_the_prediction_and_thresholds_the_raw_score(scorer):
    pair = FLAT.render_visible(0), FLAT.render_thermal(0)
    unfiltered = Matcher(scorer=scorer, preset="paper", threshold=-1e9).match(*pair)
    assert len(unfiltered) == unfiltered.keypoints > 300
    np.testing.assert_allclose(unfiltered.thermal_xy, unfiltered.visible_xy, atol=1e-3)
    threshold = float(np.median(unfiltered.score))
    filtered = Matcher(scorer=scorer, preset="paper", threshold=threshold).match(*pair)
    np.testing.assert_array_equal(filtered.score, unfiltered.score[unfiltered.score >= threshold])


def test_matches_are_sub_pixel(matcher):
    displacement = np.float32([[1, 0, 5.3], [0, 1, -2.6]])
    matches = matcher.match(
        FLAT.render_visible(0), cv2.warpAffine(FLAT.render_thermal(0), displacement, SIZE)
    )
    assert_matches_accurate(
        matches, matches.visible_xy + displacement[:, 2], 300, fraction=0.5, tolerance=0.6
    )


def test_two_planes_are_both_recovered(matcher):
    far, near = (np.roll(FLAT.render_thermal(0), displacement, axis=1) for displacement in (3, 20))
    matches = matcher.match(FLAT.render_visible(0), np.hstack([far[:, :320], near[:, 320:]]))
    displacement = matches.thermal_xy - matches.visible_xy
    for plane, truth in (
        (matches.thermal_xy[:, 0] < 320, 3),
        (matches.thermal_xy[:, 0] >= 320, 20),
    ):
        assert plane.sum() > 100
        assert np.mean(np.linalg.norm(displacement[plane] - (truth, 0), axis=1) < 2) > 0.9


def test_search_radius_bounds_the_search(matcher):
    pair = FLAT.render_visible(0), np.roll(FLAT.render_thermal(0), 7, axis=0)
    assert len(matcher.with_calibration(None, search_radius=3).match(*pair)) == 0
    far = FLAT.render_visible(0), np.roll(FLAT.render_thermal(0), 40, axis=0)
    matches = matcher.with_calibration(None, search_radius=48).match(*far)
    assert_matches_accurate(matches, matches.visible_xy + np.array([0, 40]), 200)


@pytest.mark.parametrize(
    ("visible_size", "thermal_size", "zoom"),
    [
        ((1280, 960), (520, 400), 1.3),
        ((3840, 2160), (640, 512), 1.5),
        ((640, 480), (160, 120), 1.0),
        ((480, 360), (640, 512), 0.7),
        ((1600, 1200), (1280, 1024), 1.1),
    ],
)
def test_other_sizes_and_fields_of_view(matcher, visible_size, thermal_size, zoom):
    rig = SimulatedRig(0, visible_size, thermal_size, zoom, thermal_roll=6, thermal_bits=16)
    matches = matcher.with_calibration(rig.get_calibration()).match(
        rig.render_visible(0), rig.render_thermal(0)
    )
    assert_matches_accurate(
        matches, rig.compute_true_thermal_xy(matches.visible_xy, 0), 50, fraction=0.85
    )
    assert is_inside(matches.visible_xy, visible_size).all()
    assert is_inside(matches.thermal_xy, thermal_size).all()


def test_mirrored_camera_on_its_side(matcher):
    transposed = Calibration([[0, 1, 0], [1, 0, 0], [0, 0, 1]], SIZE, SIZE[::-1])
    matches = matcher.with_calibration(transposed).match(
        FLAT.render_visible(0), FLAT.render_thermal(0).T
    )
    assert_matches_accurate(matches, matches.visible_xy[:, ::-1], 300)


@settings(max_examples=20)
@given(st.floats(0.6, 7), st.floats(-0.3, 0.3), st.booleans())
def test_working_frame_follows_the_calibration(pixel_ratio, angle, has_distortion):
    visible_size, thermal_size = (round(400 * pixel_ratio), round(300 * pixel_ratio)), (320, 240)
    rotation = np.vstack([cv2.getRotationMatrix2D((160, 120), np.degrees(angle), 1.2), [0, 0, 1]])
    homography = rotation @ make_resize_matrix(visible_size, thermal_size)
    lens = Lens("radtan", (300, 300), (160, 120), (-0.2, 0.05, 0, 0))
    distortion = Distortion(homography, None, lens) if has_distortion else None
    frame = WorkingFrame(Calibration(homography, visible_size, thermal_size, distortion), 24)
    expected_xy = np.array(visible_size) * (0.62, 0.41)
    x, y = (
        np.exp(-(((np.arange(n) - c) / 5 / pixel_ratio) ** 2))
        for n, c in zip(visible_size, expected_xy, strict=True)
    )
    moments = cv2.moments(frame.warp_visible(np.outer(y, x).astype(np.float32)))
    centroid = np.array([[moments["m10"], moments["m01"]]]) / moments["m00"]
    np.testing.assert_allclose(
        frame.to_visible(centroid)[0], expected_xy, atol=0.1 * max(pixel_ratio, 1)
    )


@pytest.mark.parametrize(("degrees", "scale"), [(5, 1), (0, 1.1), (0, 0.9)])
def test_a_rotated_or_scaled_calibration_keeps_the_matches_in_range(matcher, degrees, scale):
    similarity = np.vstack([cv2.getRotationMatrix2D((320, 240), degrees, scale), [0, 0, 1]])
    clean = matcher.match(FLAT.render_visible(0), FLAT.render_thermal(0)).visible_xy
    in_range_count = np.sum(np.abs(apply_homography(similarity, clean) - clean).max(axis=1) <= 24)
    matches = matcher.match(
        FLAT.render_visible(0), cv2.warpPerspective(FLAT.render_thermal(0), similarity, SIZE)
    )
    assert_matches_accurate(
        matches, apply_homography(similarity, matches.visible_xy), 0.75 * in_range_count
    )
    assert np.abs(matches.thermal_xy - matches.visible_xy).max() <= 24.001
    thermal = cv2.warpPerspective(FLAT.render_thermal(0), similarity, SIZE)
    x, y = matches.visible_xy.astype(int).T
    assert_matches_accurate(
        matches, matcher.register(FLAT.render_visible(0), thermal).thermal_xy[y, x], 1
    )


def test_matching_depends_on_its_arguments_alone(matcher):
    pairs = [(RIG.render_visible(n), RIG.render_thermal(n)) for n in range(4)]
    before = [image.copy() for image in pairs[0]], torch.get_num_threads()
    sequential = [Matcher(threads=1).match(*pair) for pair in pairs]
    with ThreadPoolExecutor(4) as callers:
        concurrent = callers.map(lambda pair: matcher.match(*pair), pairs)
    for first, second in zip(sequential, concurrent, strict=True):
        np.testing.assert_array_equal(first.thermal_xy, second.thermal_xy)
        np.testing.assert_array_equal(first.score, second.score)
    assert all(map(np.array_equal, pairs[0], before[0])) and torch.get_num_threads() == before[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scorer": "sift"}, "unknown scorer 'sift'"),
        ({"device": "gpu"}, "unknown device 'gpu'"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"preset": "paper"}, "needs a paper's scorer"),
        ({"threshold": 80}, "from 0 to 1"),
        ({"search_radius": 1e6}, "search_radius"),
        ({"threads": 0}, "threads"),
        ({"calibration": "rig.yaml"}, "load_calibration"),
    ],
)
def test_bad_settings_name_their_cause(options, cause):
    with pytest.raises(CrossbandError, match=cause):
        Matcher(**options)


@pytest.mark.parametrize(
    ("thermal", "cause"),
    [
        (None, "did reading the file fail"),
        (np.zeros((3, 480, 640)), "channels last"),
        (np.zeros((480, 640), bool), "not numbers"),
        (np.zeros((120, 160)), "crossband calibrate"),
    ],
)
def test_bad_images_name_their_cause(matcher, thermal, cause):
    with pytest.raises(CrossbandError, match=cause):
        matcher.match(NOISE[0], thermal)


def test_a_calibration_for_other_sizes_is_refused(matcher):
    with pytest.raises(CrossbandError, match=r"is for visible 320x240.*are visible 640x480"):
        matcher.with_calibration(Calibration.identity((320, 240))).match(*NOISE)


def test_the_callers_keypoints_are_matched_and_indexed(matcher):
    pair = FLAT.render_visible(0), np.roll(FLAT.render_thermal(0), 9, axis=1)
    usable = matcher.match(*pair).visible_xy[::40] + np.float32(0.3)
    keypoints = np.vstack([[[-5, 20], [np.nan, 3], [1e30, 0]], usable]).astype(np.float32)
    matches = matcher.match(*pair, keypoints=keypoints)
    assert_matches_accurate(matches, matches.visible_xy + np.array([9, 0]), 0.9 * len(usable))
    np.testing.assert_array_equal(matches.visible_xy, keypoints[matches.keypoint_index])
    assert matches.keypoints == len(usable) and matches.keypoint_index.min() >= 3
    assert len(matcher.match(*pair, keypoints=matches.visible_xy[:1])) == 1
    assert len(matcher.match(*pair, keypoints=[])) == 0
    with pytest.raises(CrossbandError, match=r"keypoints has shape \(4, 3\)"):
        matcher.match(*pair, keypoints=np.zeros((4, 3)))


def test_match_batch_equals_match_for_mixed_sizes_and_keypoints(matcher):
    small = SimulatedRig(1, (400, 300), (400, 300))
    pairs = [
        (rig.render_visible(index), rig.render_thermal(index))
        for rig in (RIG, small)
        for index in (0, 9)
    ]
    pairs.append((*pairs[0], matcher.match(*pairs[0]).visible_xy[:50]))
    for pair, matches in zip(pairs, matcher.match_batch(pairs), strict=True):
        assert len(matches) > 40
        np.testing.assert_array_equal(matches.thermal_xy, matcher.match(*pair).thermal_xy)
    assert matcher.match_batch([]) == []


@pytest.mark.parametrize("thermal_size", [(640, 480), (160, 120)])
def test_sigma_describes_the_errors_in_thermal_pixels(matcher, thermal_size):
    rig = SimulatedRig(3, SIZE, thermal_size)
    matches = matcher.with_calibration(rig.get_calibration()).match(
        rig.render_visible(0), rig.render_thermal(0)
    )
    errors = np.abs(matches.thermal_xy - rig.compute_true_thermal_xy(matches.visible_xy, 0))
    assert 0.55 < np.mean(errors <= matches.sigma_px[:, None]) < 0.9


@pytest.mark.parametrize("scorer", ["dense", "cae", "2chnet"])
@pytest.mark.parametrize("size", [64, 48])
def test_score_patches_ranks_true_pairs_above_others(scorer, size):
    corners = [(y, x) for y in range(100, 400, 70) for x in range(20, 570, 70)]
    visible, thermal = (
        np.stack([image[y : y + size, x : x + size] for y, x in corners])
        for image in (FLAT.render_visible(0)[..., 1], 7000 + FLAT.render_thermal(0).astype("u2"))
    )
    score_patches = Matcher(scorer=scorer).score_patches
    assert np.mean(score_patches(visible, thermal) > score_patches(visible, thermal[::-1])) > 0.85
    with pytest.raises(CrossbandError, match="must both be numeric and"):
        score_patches(visible, thermal[1:])


def test_register_follows_a_depth_edge_and_has_no_confidence_in_an_occlusion(matcher):
    far, near = (np.roll(FLAT.render_thermal(0), displacement, axis=1) for displacement in (3, 15))
    thermal = np.hstack([far[:, :320], near[:, 320:]])
    thermal[280:440, 60:240] = SimulatedRig(seed=5).render_thermal(300)[:160, :180][::-1]
    registration = matcher.register(FLAT.render_visible(0), thermal)
    dx = registration.thermal_xy[..., 0] - np.arange(640)
    assert np.mean(np.abs(dx[100:260, 30:290] - 3) < 2) > 0.9
    assert np.mean(np.abs(dx[100:400, 330:600] - 15) < 2) > 0.9
    assert registration.confidence[100:400, 350:600].mean() > 0.7
    assert registration.confidence[310:410, 90:210].max() < 0.5
    expected = matcher.match(FLAT.render_visible(0), thermal)
    np.testing.assert_array_equal(registration.matches.thermal_xy, expected.thermal_xy)


@pytest.mark.parametrize("allowance", [-1, float("nan")])
def test_an_invalid_rival_allowance_is_refused(matcher, allowance):
    with pytest.raises(CrossbandError, match="rival_allowance must be 0 or more"):
        matcher.with_threshold(0.5, rival_allowance=allowance)
