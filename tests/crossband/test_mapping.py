"""Mapper: points and boxes through one pair's matches."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from synthetic_video import RIG

from crossband import Calibration, CrossbandError, Mapper, Matcher, Matches
from crossband.geometry import is_inside, make_point_grid

HALVING = Calibration([[0.5, 0, 0], [0, 0.5, 0], [0, 0, 1]], (1280, 960), (640, 480))
GRID = make_point_grid((1280, 960), 40)
PERSON = [600, 300, 700, 600]
NO_MATCHES = Matches(np.empty((0, 2)), np.empty((0, 2)), np.empty(0))


def make_scene(visible_xy=GRID):
    """A wall displaced by 2 thermal px from the calibration, and a person displaced by 12."""
    on_person = ((visible_xy >= PERSON[:2]) & (visible_xy <= PERSON[2:])).all(axis=1)
    thermal_xy = visible_xy / 2 + np.outer(np.where(on_person, 12, 2), (1, 0))
    return Matches(np.float32(visible_xy), np.float32(thermal_xy), np.ones(len(visible_xy), "f4"))


def test_each_point_moves_with_its_own_surface_in_both_directions():
    mapper = Mapper(make_scene(), HALVING)
    visible, thermal = [[650, 450], [200, 200], [560, 450]], [[337, 225], [102, 100], [282, 225]]
    assert np.allclose(mapper.to_thermal(visible), thermal, atol=0.05)
    assert np.allclose(mapper.to_visible(thermal), visible, atol=0.1)


def test_loose_box_moves_with_the_object_at_its_center():
    mapper = Mapper(make_scene(), HALVING)
    visible, thermal = [570, 270, 730, 630], [297, 135, 377, 315]
    assert np.allclose(mapper.boxes_to_thermal(visible), thermal, atol=0.05)
    assert np.allclose(mapper.boxes_to_visible([thermal]), [visible], atol=0.1)


def test_single_outlier_is_ignored():
    matches = make_scene()
    matches.thermal_xy[205] += 15
    point = GRID[205] + 14
    assert np.allclose(Mapper(matches, HALVING).to_thermal(point), point / 2 + (2, 0), atol=0.05)


def test_far_from_matches_the_result_is_the_calibration_or_nan():
    for matches in (make_scene(GRID[GRID[:, 0] < 300]), NO_MATCHES):
        assert Mapper(matches, HALVING).to_thermal([1200, 800]).tolist() == [600, 400]
        strict = Mapper(matches, HALVING, fall_back=False)
        assert np.isnan(strict.to_thermal([1200, 800])).all()
        assert np.isnan(strict.boxes_to_thermal([1100, 700, 1200, 800])).all()


def test_affine_fit_replaces_a_missing_calibration():
    assert np.allclose(Mapper(make_scene()).to_thermal([650, 450]), (337, 225), atol=0.1)
    for few in (
        NO_MATCHES,
        make_scene(GRID[:3]),
        make_scene(GRID[:30]),
    ):  # the last lie on a line
        assert np.isnan(Mapper(few).to_thermal([650, 450])).all()


def test_shapes_are_kept_and_invalid_ones_rejected():
    mapper = Mapper(make_scene(), HALVING)
    assert mapper.to_thermal(np.zeros((3, 500, 2))).shape == (3, 500, 2)
    assert mapper.to_visible([]).shape == (0, 2) and mapper.boxes_to_thermal([]).shape == (0, 4)
    assert np.isnan(mapper.to_thermal([[np.nan, 1], [1, 1]])).any(axis=1).tolist() == [True, False]
    with pytest.raises(CrossbandError, match=r"boxes has shape \(1, 5\)"):
        mapper.boxes_to_thermal([[0, 0, 5, 5, 0.9]])


def test_real_matches_map_far_better_than_the_homography():
    rig = replace(RIG, visible_size=(800, 600), thermal_size=(480, 360), thermal_roll=6, parallax=2)
    calibration, points = rig.get_calibration(), make_point_grid(rig.visible_size, 30)
    mapper = Mapper(
        Matcher(calibration).match(rig.render_visible(40), rig.render_thermal(40)), calibration
    )
    truth = rig.compute_true_thermal_xy(points, 40)
    in_view = is_inside(truth, rig.thermal_size)
    mapper_error, calibration_error = (
        np.median(np.linalg.norm(transform.to_thermal(points) - truth, axis=1)[in_view])
        for transform in (mapper, calibration)
    )
    assert mapper_error < calibration_error / 4


@pytest.mark.parametrize("seed", range(3))
def test_correction_has_no_seams(seed):
    """Sparse matches on two surfaces that are 17.5 px apart, with a wide area of none."""
    rng = np.random.default_rng(seed)
    visible_xy = np.vstack([rng.normal(center, 30, (15, 2)) for center in (200, 450)])
    thermal_xy = visible_xy / 2 + np.repeat([[17.5, 0], [0, 0]], 15, axis=0)
    mapper = Mapper(SimpleNamespace(visible_xy=visible_xy, thermal_xy=thermal_xy), HALVING)
    path = np.linspace((0, 0), (1000, 950), 700)  # steps of one thermal pixel
    assert np.abs(np.diff(mapper.to_thermal(path) - path / 2, axis=0)).max() < 1.5
    assert np.abs(np.diff(mapper.to_visible(path / 2) - path, axis=0)).max() < 3
    assert np.allclose(mapper.to_thermal([0, 0]), (17.5, 0))


def test_support_is_low_far_from_matches_and_at_depth_edges():
    mapper = Mapper(make_scene(GRID[GRID[:, 0] < 800]), HALVING)
    wall, edge, far = mapper.map_points([[200, 200], [607, 450], [1000, 450]]).support
    assert wall > 0.9 and edge < 0.5 and far < 0.01
    person, empty = mapper.map_boxes([PERSON, [1000, 400, 1100, 500]]).support
    assert person > 0.9 and empty < 0.01
    assert Mapper(NO_MATCHES, HALVING).map_points([200, 200]).support == 0


def test_results_outside_the_other_image_are_flagged():
    mapper = Mapper(make_scene(), HALVING)
    assert mapper.map_points([[1270, 100], [1278, 100]]).in_view.tolist() == [True, False]
    assert mapper.map_points([[4, 50], [1, 50]], "visible").in_view.tolist() == [True, False]
    boxes = [[1200, 100, 1400, 200], [1300, 100, 1400, 200], [-50, -50, 1400, 1000]]
    assert mapper.map_boxes(boxes).in_view.tolist() == [True, False, True]


def test_message_supplies_its_own_calibration():
    message = SimpleNamespace(**vars(make_scene(GRID[:3])), calibration=HALVING)
    assert np.allclose(Mapper(message).to_thermal([10, 10]), (7, 5))
