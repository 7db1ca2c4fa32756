from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossband import Calibration, CrossbandError
from crossband.geometry import (
    Distortion,
    Extrinsics,
    Lens,
    apply_homography,
    is_inside,
    make_point_grid,
)
from crossband.geometry.homography import fit_homography, make_resize_matrix

HALF = [[0.5, 0, -60.25], [0, 0.5, -40.25], [0, 0, 1]]
SIZES = (1280, 960), (520, 400)
GRID = make_point_grid((640, 512), 15)
RADTAN = (-0.3, 0.1, 0.002, -0.001, 0.01, 0.02, 0.01, 0.005, 0.001, -0.002, 0.002, 0.001)


def make_lens(model, coefficients):
    return Lens(model, (510, 505), (315, 260), coefficients)


def compute_rays(lens, xy):
    return np.c_[(xy - lens.center) / lens.focal, np.ones(len(xy))]


def test_points_map_both_ways():
    calibration = Calibration(HALF, *SIZES)
    assert calibration.to_thermal([[200.5, 100.5]]).tolist() == [[40, 10]]
    assert calibration.to_visible([[40, 10]]).tolist() == [[200.5, 100.5]]
    assert calibration.to_thermal(np.empty((0, 2))).shape == (0, 2)


def test_the_id_follows_the_content():
    calibration = Calibration(HALF, *SIZES)
    assert calibration == Calibration(-2 * np.array(HALF), *SIZES)
    assert calibration.id != Calibration(HALF, *SIZES, time_offset_ns=1).id
    assert calibration.id != Calibration(HALF, SIZES[0], (520, 401)).id


@pytest.mark.parametrize(
    ("homography", "cause"),
    [
        (np.zeros((3, 3)), "singular"),
        ([[1, 2, 3], [2, 4, 6], [0, 0, 1]], "singular"),
        ([[1, 0, 0], [0, 1, 0]], "3 rows"),
        ([[1, 0], [0, 1, 0], [0, 0, 1]], "3 rows"),
        ([[1, 0, np.nan], [0, 1, 0], [0, 0, 1]], "not finite"),
        ([[1, 0, 5000], [0, 1, 0], [0, 0, 1]], "do not overlap"),
    ],
)
def test_bad_homographies_are_refused(homography, cause):
    with pytest.raises(CrossbandError, match=cause):
        Calibration(homography, *SIZES)


@pytest.mark.parametrize("size", [(0, 10), (10.5, 10), (10,), (10**9, 10)])
def test_bad_sizes_are_refused(size):
    with pytest.raises(CrossbandError, match="thermal_size"):
        Calibration(HALF, SIZES[0], size)


@pytest.mark.parametrize("count", [4, 5, 8, 12])
def test_radtan_matches_opencv(count):
    lens = make_lens("radtan", RADTAN[:count])
    identity_pose = np.zeros(3), np.zeros(3)
    expected = cv2.projectPoints(
        compute_rays(lens, GRID), *identity_pose, lens.camera_matrix, RADTAN[:count]
    )[0]
    assert np.allclose(lens.distort(GRID), expected[:, 0], atol=1e-8)


def test_equidistant_matches_opencv():
    lens = make_lens("equidistant", (-0.01, 0.05, -0.04, 0.01))
    flat = compute_rays(lens, GRID)[None, :, :2].copy()
    expected = cv2.fisheye.distortPoints(flat, lens.camera_matrix, np.array(lens.coefficients))
    assert np.allclose(lens.distort(GRID), expected[0], atol=1e-8)


@given(st.sampled_from(["radtan", "equidistant"]), st.floats(-0.4, 0.3), st.floats(-0.004, 0.004))
def test_undistorting_undoes_distorting(model, k1, p):
    lens = make_lens(model, (k1, 0.15, p, -p))
    assert np.allclose(lens.distort(lens.undistort(GRID)), GRID, atol=1e-3)


def test_far_points_do_not_fold_back_into_the_image():
    far = np.array([[315 + 510 * 1.8, 260]])  # where 1 + k1 * r * r is 0
    assert not is_inside(make_lens("radtan", (-0.3, 0, 0, 0)).distort(far), (640, 512))[0]


def test_with_lenses_the_homography_is_the_best_plain_fit():
    mapping = Distortion(np.eye(3), None, make_lens("radtan", RADTAN[:4]))
    calibration = Calibration.from_lenses(mapping, (640, 512), (640, 512))
    plain = Calibration(calibration.homography, (640, 512), (640, 512))
    assert calibration.distance_to(plain) < calibration.distance_to(plain.identity((640, 512))) / 2
    assert Calibration.from_dict(calibration.as_dict()) == calibration


def test_a_homography_is_recovered_from_its_points():
    homography = np.array([[0.1, -0.9, 500], [0.8, 0.05, -20], [1e-4, -2e-4, 1]])
    assert np.allclose(fit_homography(GRID, apply_homography(homography, GRID)), homography)


def test_resizing_keeps_the_images_edges():
    edges = apply_homography(
        make_resize_matrix((640, 480), (160, 120)), [(-0.5, -0.5), (639.5, 479.5)]
    )
    assert edges.tolist() == [[-0.5, -0.5], [159.5, 119.5]]


POSE = np.array([0.02, -0.03, 0.05]), np.array([-0.08, 0.01, 0.02])  # rotation vector, meters
LENSES = make_lens("radtan", (-0.1, 0.02, 0, 0)), make_lens("radtan", RADTAN[:5])
METRIC = Calibration.from_stereo(
    LENSES, Extrinsics(cv2.Rodrigues(POSE[0])[0], POSE[1]), ((640, 512), (640, 512)), depth=4
)


def project_with_opencv(xyz):
    poses = (np.zeros(3), np.zeros(3)), POSE
    return [
        cv2.projectPoints(xyz, *pose, lens.camera_matrix, lens.coefficients)[0][:, 0]
        for pose, lens in zip(poses, LENSES, strict=True)
    ]


@given(st.floats(0.5, 200))
def test_depth_and_triangulation_match_opencv(depth):
    xyz = compute_rays(LENSES[0], GRID) * depth
    visible_xy, thermal_xy = project_with_opencv(xyz)
    assert np.allclose(METRIC.to_thermal(visible_xy, depth=depth), thermal_xy, atol=1e-3)
    assert np.allclose(METRIC.triangulate(visible_xy, thermal_xy), xyz, atol=1e-3 * depth)


def test_epipolar_directions_point_toward_nearer_depths():
    far, near = (METRIC.to_thermal(GRID, depth=depth) for depth in (4, 3.99))
    expected = (near - far) / np.hypot(*(near - far).T)[:, None]
    assert np.allclose(METRIC.compute_epipolar_directions(far), expected, atol=1e-3)
    assert np.allclose(far, METRIC.to_thermal(GRID))


def test_invalid_depths_and_diverging_rays_give_nan():
    mapped = METRIC.to_thermal(GRID[:4], depth=[0, -1, np.nan, np.inf])
    assert np.isnan(mapped[:3]).all() and np.isfinite(mapped[3]).all()
    beyond_infinity = mapped[3:] - METRIC.compute_epipolar_directions(mapped[3:])
    assert np.isnan(METRIC.triangulate(GRID[3:4], beyond_infinity)).all()


def test_range_needs_a_metric_calibration():
    calibration = Calibration(HALF, *SIZES, epipole=(1, 0, 0))
    assert not calibration.is_metric
    with pytest.raises(CrossbandError, match="--baseline"):
        calibration.triangulate(GRID, GRID)
    with pytest.raises(CrossbandError, match="both lenses"):
        replace(calibration, extrinsics=METRIC.extrinsics)


def test_the_epipole_round_trips_and_keeps_the_id():
    plain = Calibration(HALF, *SIZES)
    learned = replace(plain, epipole=(3, -4, 1e-3))
    assert learned.id == plain.id and learned != plain
    for calibration in (learned, METRIC):
        assert Calibration.from_dict(calibration.as_dict()) == calibration
