"""The epipolar search, and scenes that invite confident wrong matches."""

import cv2
import numpy as np
import pytest
from ambiguity import OVERLAY_STYLES, draw_lattice, translate_image
from match_assertions import assert_matches_accurate, compute_errors

from crossband import Calibration
from crossband.daemon.sources.recordings.opening import open_recording
from crossband.geometry import Extrinsics, Lens
from crossband.images import to_grayscale
from crossband.simulation.rig import SimulatedRig

RIG, SIZE = SimulatedRig(parallax=0), (640, 480)
VISIBLE, THERMAL = RIG.render_visible(0), RIG.render_thermal(0)


def with_epipole(matcher, direction):
    return matcher.with_calibration(Calibration(np.eye(3), SIZE, SIZE, epipole=(*direction, 0)))


def count_wrong_matches(matches, displacement):
    return np.sum(compute_errors(matches, matches.visible_xy + displacement) > 5)


@pytest.mark.parametrize("displacement", [(90, 0), (-70, 0), (0, 45), (60, -60)])
def test_the_search_reaches_96_px_along_the_epipolar_line(matcher, displacement):
    thermal = translate_image(THERMAL, displacement)
    matches = with_epipole(matcher, displacement).match(VISIBLE, thermal)
    assert_matches_accurate(matches, matches.visible_xy + displacement, 400, fraction=0.97)


def test_near_and_far_surfaces_on_the_line_both_match(matcher):
    thermal = np.vstack([THERMAL[:256], translate_image(THERMAL, (70, 0))[256:]])
    matches = with_epipole(matcher, (1, 0)).match(VISIBLE, thermal)
    is_near = matches.visible_xy[:, 1] >= 256
    assert min(is_near.sum(), (~is_near).sum()) > 120
    assert_matches_accurate(matches, matches.visible_xy + np.outer(is_near, (70, 0)), 1, 0.95)


def test_a_region_off_the_line_is_rejected_but_a_common_offset_is_not(matcher):
    thermal = np.hstack([THERMAL[:, :440], translate_image(THERMAL, (0, 8))[:, 440:]])
    assert np.sum(matcher.match(VISIBLE, thermal).visible_xy[:, 0] > 470) > 80
    matches = with_epipole(matcher, (1, 0)).match(VISIBLE, thermal)
    assert len(matches) > 300 and np.abs(matches.thermal_xy - matches.visible_xy)[:, 1].max() < 4
    matches = with_epipole(matcher, (1, 0)).match(VISIBLE, translate_image(THERMAL, (30, 14)))
    assert_matches_accurate(matches, matches.visible_xy + np.array([30, 14]), 500)


@pytest.mark.parametrize("offset", [-3, 4, 12])
def test_an_offset_across_the_line_is_estimated_between_wide_steps(matcher, offset):
    offsets, network = [], matcher._networks.dense
    with network.register_forward_hook(
        lambda *args: offsets.append(args[2].volume.wide.band.offset)
    ):
        with_epipole(matcher, (1, 0)).match(VISIBLE, translate_image(THERMAL, (20, offset)))
    assert offsets[0].item() == pytest.approx(offset, abs=2.5)  # the nearest step is 3 or 4 px off


@pytest.mark.parametrize("displacement", [(30, 0), (-44, 20), (0, 60), (150, 0)])
def test_a_displacement_outside_the_search_region_gives_no_matches(matcher, displacement):
    assert len(matcher.match(VISIBLE, translate_image(THERMAL, displacement))) <= 1


@pytest.mark.parametrize("has_epipole", [False, True])
@pytest.mark.parametrize(("period", "offset"), [(14, 9), (24, 20), (40, 36), (40, 10), (90, 80)])
def test_repeating_structure_gives_right_matches_or_none(matcher, period, offset, has_epipole):
    visible, thermal = draw_lattice(VISIBLE, THERMAL, period, "windows")
    matcher = with_epipole(matcher, (1, 0)) if has_epipole else matcher
    matches = matcher.match(visible, translate_image(thermal, (offset, 0)))
    assert count_wrong_matches(matches, (offset, 0)) <= 5
    # At a period of 24 px the aliases on the line are rivals, so few points remain.
    is_sparse = offset > 24 or (period == 24 and has_epipole)
    assert len(matches) > (15 if is_sparse else 50) or (offset > 24 and not has_epipole)


@pytest.mark.parametrize(
    ("period", "kind", "displacement"),
    [
        (72, "checks", (52, -95)),
        (72, "tiles", (-4, -95)),
        (53, "windows", (-48, -91)),  # the top rows' true positions are out of view
        (72, "tiles", (44, -88)),
    ],
)
def test_a_repetition_on_the_line_does_not_outvote_the_truth(matcher, period, kind, displacement):
    visible, thermal = draw_lattice(VISIBLE, THERMAL, period, kind)
    matcher = with_epipole(matcher, displacement)
    matches = matcher.match(visible, translate_image(thermal, displacement))
    assert count_wrong_matches(matches, displacement) <= 5


@pytest.mark.parametrize(
    ("period", "kind", "displacement", "is_occluded"),
    [
        (13, "windows", (-18, -21), False),
        (14, "windows", (2, 22), True),
        (28, "checks", (-1, 11), True),
    ],
)
def test_the_edge_of_a_pattern_does_not_select_a_repetition(
    matcher, period, kind, displacement, is_occluded
):
    visible, thermal = draw_lattice(VISIBLE, 255 - to_grayscale(VISIBLE), period, kind)
    if is_occluded:  # by 10 px, so that the lower edge is misleading
        thermal[430:] = thermal[430:].mean()
    matcher = with_epipole(matcher, displacement)
    matches = matcher.match(visible, translate_image(thermal, displacement))
    assert len(matches) > 15 and count_wrong_matches(matches, displacement) <= 5


def read_gray_pair(directory, index):
    pair = open_recording(directory)[index]
    return to_grayscale(pair.visible.image), to_grayscale(pair.thermal.image)


def test_high_confidence_does_not_outweigh_a_rival_of_nearly_equal_height(matcher, real_data):
    images, displacement = read_gray_pair(real_data / "train/m3svd", 9), (-8.3, 14.8)
    visible, thermal = draw_lattice(*images, 14, "checks")
    matcher = with_epipole(matcher, displacement)
    matches = matcher.match(visible, translate_image(thermal, displacement))
    assert len(matches) > 100 and count_wrong_matches(matches, displacement) <= 5


@pytest.mark.parametrize(
    ("index", "period", "displacement"), [(18, 14, (0, 1)), (11, 14, (0, -9)), (8, 18, (20, -9))]
)
def test_the_edge_of_a_fine_pattern_is_not_half_a_period_off(
    matcher, real_data, index, period, displacement
):
    visible, thermal = draw_lattice(
        *read_gray_pair(real_data / "train/m3svd", index), period, "checks"
    )
    matches = matcher.match(visible, translate_image(thermal, displacement))
    assert len(matches) > 30 and count_wrong_matches(matches, displacement) <= 5


def test_aliases_three_wide_steps_apart_are_rivals(matcher, real_data):
    images, displacement = read_gray_pair(real_data / "train/m3svd", 17), (8, 32)
    visible, thermal = draw_lattice(*images, 24, "tiles")
    matches = matcher.match(visible, translate_image(thermal, displacement))
    assert count_wrong_matches(matches, displacement) <= 5


@pytest.mark.parametrize(
    ("index", "period", "displacement", "has_epipole"),
    [(10, 28, (-19, 17), False), (18, 21, (23, 48), True)],
)
def test_faint_tiles_do_not_repeat_a_chance_correlation(
    matcher, real_data, index, period, displacement, has_epipole
):
    images = read_gray_pair(real_data / "train/m3svd", index)
    visible, thermal = draw_lattice(*images, period, "tiles")
    matcher = with_epipole(matcher, displacement) if has_epipole else matcher
    matches = matcher.match(visible, translate_image(thermal, displacement))
    assert count_wrong_matches(matches, displacement) <= 5


def test_a_near_object_matches_although_the_background_outvotes_it(matcher):
    mask = cv2.ellipse(np.zeros_like(THERMAL), (300, 300), (110, 130), 0, 0, 360, 1, -1)
    background = np.where(mask, THERMAL[::-1, ::-1], THERMAL)
    near_mask, near = (translate_image(image, (65, 0)) for image in (mask, THERMAL))
    matches = with_epipole(matcher, (1, 0)).match(VISIBLE, np.where(near_mask, near, background))
    x, y = matches.visible_xy.astype(int).T
    matches = matches[mask[y, x] > 0]
    assert_matches_accurate(matches, matches.visible_xy + np.array([65, 0]), 30, fraction=0.9)


@pytest.mark.parametrize("style", OVERLAY_STYLES)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_an_overlay_does_not_match_and_the_scene_still_does(matcher, style, dtype):
    images = VISIBLE[..., 1], translate_image(THERMAL, (-12, 9))
    matches = matcher.match(*(OVERLAY_STYLES[style](image).astype(dtype) for image in images))
    assert np.linalg.norm(matches.thermal_xy - matches.visible_xy, axis=1).min() > 5
    assert len(matches) > 0.7 * len(matcher.match(*images))


@pytest.mark.parametrize("style", OVERLAY_STYLES)
@pytest.mark.parametrize("scale", [1, 1.03])
def test_an_overlay_on_a_dark_scene_does_not_match(matcher, style, scale):
    homography = np.vstack([cv2.getRotationMatrix2D((320, 240), 0, scale), [0, 0, 1]])
    dark = np.random.default_rng(0).integers(4, 9, THERMAL.shape, np.uint8)
    matcher = matcher.with_calibration(Calibration(homography, SIZE, SIZE))
    assert len(matcher.match(OVERLAY_STYLES[style](dark), OVERLAY_STYLES[style](THERMAL))) == 0


@pytest.mark.parametrize(("style", "principal_offset"), [("white", 0), ("outlined", 9)])
def test_an_overlay_does_not_attract_the_refined_matches_near_it(matcher, style, principal_offset):
    lenses = [Lens("radtan", (500, 500), (320 + dx, 240), (0,) * 4) for dx in (0, principal_offset)]
    calibration = Calibration.from_stereo(lenses, Extrinsics(np.eye(3), (-0.1, 0, 0)), (SIZE, SIZE))
    draw, matcher = OVERLAY_STYLES[style], matcher.with_calibration(calibration)
    matches = matcher.match(draw(VISIBLE[..., 1]), draw(translate_image(THERMAL, (-2.5, 0))))
    x, y = matches.visible_xy.astype(int).T
    is_near = cv2.dilate(draw(np.zeros_like(THERMAL)), np.ones((17, 17)))[y, x] > 0
    errors = (matches.thermal_xy - matches.visible_xy)[is_near, 0] + 2.5
    assert len(errors) > 20 and abs(np.median(errors)) < 0.7


def test_two_copies_of_one_image_match(matcher):
    assert len(matcher.match(VISIBLE, translate_image(VISIBLE, (5, 0)))) > 600


def test_register_is_not_confident_of_a_repetition(matcher):
    visible, thermal = draw_lattice(VISIBLE, THERMAL, 72, "checks")
    field = with_epipole(matcher, (52, -95)).register(visible, translate_image(thermal, (52, -95)))
    errors = np.linalg.norm(field.thermal_xy - np.indices(SIZE).T - (52, -95), axis=2)
    assert np.mean((field.confidence >= 0.5) & (errors > 6)) < 0.01
