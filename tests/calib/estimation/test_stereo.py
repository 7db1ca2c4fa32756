from dataclasses import replace

import cv2
import numpy as np
import pytest
from random_rigs import make_metric_calibration, measure_range_errors

from crossband import Calibration
from crossband.calib.estimation.correspondences import Correspondences
from crossband.calib.estimation.epipole import estimate_epipole
from crossband.calib.estimation.stereo import fit_pose_to_scene
from crossband.calib.result import CalibrationError
from crossband.geometry import Extrinsics, Lens, is_inside
from crossband.simulation.rig import SimulatedRig

LENSES = [Lens("radtan", (450, 450), (319.5, 239.5), (k1, 0, 0, 0)) for k1 in (-0.05, -0.2)]
POSE = Extrinsics(cv2.Rodrigues(np.array([0.02, -0.03, 0.04]))[0], (0.08, -0.06, 0.005))
TRUTH = Calibration.from_stereo(LENSES, POSE, ((640, 480), (640, 480)), depth=4)
PLANAR = replace(TRUTH, epipole=None, extrinsics=None)


def make_points(min_depth, max_depth, spread=1.0, pair_offset_px=0):
    """Noisy matches in 8 pairs, 5% of them wrong."""
    rng, pairs = np.random.default_rng(0), []
    for _ in range(8):
        xy = (0.5 + spread * rng.uniform(-0.5, 0.5, (400, 2))) * (639, 479)
        depth = 1 / rng.uniform(1 / max_depth, 1 / min_depth, 400)
        thermal_xy = TRUTH.to_thermal(xy, depth) + rng.normal(0, 0.4, (400, 2))
        thermal_xy += rng.normal(0, pair_offset_px, 2)
        thermal_xy[:20] += rng.normal(0, 12, (20, 2))
        pairs.append([points[is_inside(thermal_xy, (640, 480))] for points in (xy, thermal_xy)])
    return Correspondences.from_points(pairs)


def test_the_epipole_is_found_despite_an_offset_in_each_pair():
    estimate, xy = estimate_epipole(make_points(2, 30, pair_offset_px=6), PLANAR), TRUTH.overlap[1]
    cosines = (
        estimate.compute_epipolar_directions(xy) * TRUTH.compute_epipolar_directions(xy)
    ).sum(1)
    assert np.abs(cosines).min() > np.cos(np.radians(1.5))


@pytest.mark.parametrize("is_synchronized", [False, True])
def test_one_depth_gives_no_epipole(is_synchronized):
    assert estimate_epipole(make_points(4, 4, pair_offset_px=6), PLANAR, is_synchronized) is None


def test_known_lenses_and_the_baseline_give_range():
    points = make_points(1, 30)
    calibration = fit_pose_to_scene(points, estimate_epipole(points, PLANAR), POSE.baseline)
    xy = [(100, 100), (500, 400)]
    depths = calibration.triangulate(xy, TRUTH.to_thermal(xy, depth=[1, 2]))[:, 2]
    assert depths == pytest.approx([1, 2], rel=0.03)


def test_a_scene_that_cannot_give_range_says_what_it_lacks():
    with pytest.raises(CalibrationError, match="near and far objects"):
        fit_pose_to_scene(make_points(4, 4), PLANAR, POSE.baseline)
    central = make_points(4, 30, spread=0.2)
    with pytest.raises(CalibrationError, match="detail in the image corners"):
        fit_pose_to_scene(central, replace(PLANAR, epipole=TRUTH.epipole), POSE.baseline)


def test_matches_on_the_simulated_rig_give_its_true_range(matcher):
    rig = SimulatedRig(parallax=3)
    errors = measure_range_errors(rig, make_metric_calibration(rig), matcher, [0])
    assert len(errors) > 50 and np.median(errors) < 0.03
