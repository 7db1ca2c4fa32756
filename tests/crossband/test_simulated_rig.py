import cv2
import numpy as np
import pytest

from crossband.geometry import make_point_grid
from crossband.simulation import sprites
from crossband.simulation.rig import SimulatedRig, _get_street

GRID = make_point_grid((640, 480), 80)


def test_frames_depend_on_seed_and_number_alone():
    first = SimulatedRig(seed=3).render_thermal(7)
    _get_street.cache_clear()
    assert np.array_equal(SimulatedRig(seed=3).render_thermal(7), first)
    assert not np.array_equal(SimulatedRig(seed=3).render_thermal(8), first)
    assert not np.array_equal(SimulatedRig(seed=4).render_thermal(7), first)


def test_cameras_have_their_own_size_and_depth():
    rig = SimulatedRig(visible_size=(1280, 720), thermal_size=(160, 120), thermal_bits=16)
    assert (rig.render_visible(0).shape, rig.render_visible(0).dtype) == ((720, 1280, 3), np.uint8)
    assert (rig.render_thermal(0).shape, rig.render_thermal(0).dtype) == ((120, 160), np.uint16)


def test_depth_shows_as_parallax_about_the_calibration():
    rig = SimulatedRig()
    parallax = rig.compute_true_thermal_xy(GRID, 0) - rig.get_calibration().to_thermal(GRID)
    assert np.nanmin(parallax[:, 0]) < -6 and np.nanmax(parallax[:, 0]) > 3
    assert np.nanmax(np.abs(parallax[:, 1])) < 1e-6


def test_a_bump_moves_the_calibration_from_its_moment_on():
    rig = SimulatedRig(bump=(24, -32), bump_at=1)
    assert rig.get_calibration(29) == rig.get_calibration(0)
    assert rig.get_calibration(30).distance_to(rig.get_calibration(0)) == pytest.approx(40)


@pytest.fixture
def temperature_equals_green(monkeypatch):
    """Makes the two spectra alike, so that pixel values can check the ground truth."""
    green = property(
        lambda sprite: sprite.color[..., 1] / np.float32(10), lambda sprite, value: None
    )
    monkeypatch.setattr(sprites.Sprite, "temperature", green, raising=False)
    _get_street.cache_clear()
    yield
    _get_street.cache_clear()


@pytest.mark.parametrize(
    "settings",
    [{}, {"thermal_zoom": 1.3, "thermal_roll": 9}, {"time_offset": 0.2}, {"bump": (20, 5)}],
)
def test_ground_truth_leads_to_the_same_surface(temperature_equals_green, settings):
    rig = SimulatedRig(thermal_bits=16, **settings)
    visible = cv2.GaussianBlur(rig.render_visible(40)[..., 1].astype(np.float32), (0, 0), 0.8)
    thermal = (rig.render_thermal(40).astype(np.float32) - 27315) / 10
    truth = rig.compute_true_thermal_xy(GRID, 40)
    is_unoccluded = ~np.isnan(truth[:, 0])

    def sample_image(image, xy):
        return cv2.remap(image, xy[None, is_unoccluded].astype(np.float32), None, cv2.INTER_LINEAR)

    def measure_error(shift):
        return np.abs(sample_image(visible, GRID) - sample_image(thermal, truth + shift)).mean()

    assert measure_error((0, 0)) < 4
    assert measure_error((0, 0)) < min(
        map(measure_error, [(0.5, 0), (-0.5, 0), (0, 0.5), (0, -0.5)])
    )


def test_true_boxes_follow_the_ground_truth():
    rig = SimulatedRig(thermal_zoom=1.1, thermal_size=(320, 240))
    visible, thermal = rig.compute_true_boxes(12)
    centers = [(boxes[:, :2] + boxes[:, 2:]) / 2 for boxes in (visible, thermal)]
    assert len(visible) >= 3
    assert np.allclose(rig.compute_true_thermal_xy(centers[0], 12), centers[1])
