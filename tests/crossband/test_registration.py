"""Registration's full-size fields, its warps and its temporal filter."""

import sys

import cv2
import numpy as np
import pytest

from crossband import Calibration, CrossbandError, Registration, RegistrationFilter

VISIBLE_SIZE, THERMAL_SIZE = (403, 301), (160, 120)
CALIBRATION = Calibration(
    [[0.45, 0.02, -12], [-0.02, 0.45, 2], [2e-5, 0, 1]], VISIBLE_SIZE, THERMAL_SIZE
)
GRID_TO_THERMAL = np.array([[8, 0, 3.5], [0, 8, 3.5], [0, 0, 1]])


@pytest.fixture(params=["opencv", "numpy"], autouse=True)
def backend(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.delitem(sys.modules, "cv2")


def make_pixel_grid(size):
    return np.dstack(np.meshgrid(np.arange(size[0]), np.arange(size[1]))).astype(np.float32)


def compute_displacement(thermal_xy):
    return np.stack([3 + 2 * np.sin(thermal_xy[..., 1] / 40), thermal_xy[..., 0] / 80], axis=-1)


def make_registration(offset=0.0, confidence=0.9, calibration=CALIBRATION):
    displacement = compute_displacement(8 * make_pixel_grid((20, 15)) + 3.5) + offset
    field = np.dstack([displacement, np.full((15, 20), confidence)]).astype(np.float32)
    return Registration(calibration, field, GRID_TO_THERMAL)


def test_each_pixel_gets_the_calibration_plus_the_field():
    registration = make_registration()
    predicted = CALIBRATION.to_thermal(make_pixel_grid(VISIBLE_SIZE)).reshape(301, 403, 2)
    expected = predicted + compute_displacement(predicted)
    inner = ((predicted > 6) & (predicted < (152, 112))).all(axis=2)
    outside = ((expected < -1) | (expected > THERMAL_SIZE)).any(axis=2)
    assert registration.thermal_xy.dtype == registration.confidence.dtype == np.float32
    np.testing.assert_allclose(registration.thermal_xy[inner], expected[inner], atol=0.03)
    np.testing.assert_allclose(registration.confidence[inner], 0.9, atol=1e-5)
    assert outside.any() and not registration.confidence[outside].any()


def test_warp_visible_inverts_warp_thermal():
    registration, thermal_grid = make_registration(), make_pixel_grid(THERMAL_SIZE)
    round_trip = registration.warp_visible(registration.warp_thermal(thermal_grid))
    np.testing.assert_allclose(round_trip[8:-8, 8:-8], thermal_grid[8:-8, 8:-8], atol=0.05)


@pytest.mark.parametrize("dtype", ["u1", "u2", ">u2", "i2", "f2", "f4", "f8"])
@pytest.mark.parametrize("channels", [(), (1,), (3,), (5,)])
def test_warps_keep_dtype_and_units_up_to_the_border(dtype, channels):
    registration, rng = make_registration(), np.random.default_rng(0)
    for warp, size, output_size in [
        (registration.warp_thermal, THERMAL_SIZE, VISIBLE_SIZE),
        (registration.warp_visible, VISIBLE_SIZE, THERMAL_SIZE),
    ]:
        warped = warp(rng.integers(100, 200, (*size[::-1], *channels)).astype(dtype), fill_value=7)
        assert warped.dtype == dtype and warped.shape == (*output_size[::-1], *channels)
        assert (warped == 7).any() and 100 <= warped[warped != 7].min() <= warped.max() < 200


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint16, np.int64, np.float32])
@pytest.mark.parametrize(("label_count", "side"), [(4, 1), (80, 6)])
def test_labels_are_not_blended(dtype, label_count, side):
    registration, rng = make_registration(), np.random.default_rng(0)
    for warp, (width, height) in [
        (registration.warp_thermal, THERMAL_SIZE),
        (registration.warp_visible, VISIBLE_SIZE),
    ]:
        labels = 3 * rng.integers(label_count, size=(height, width)).repeat(side, 0).repeat(side, 1)
        warped = warp(labels := labels[:height, :width].astype(dtype))
        assert warped.dtype == dtype and set(warped.flat) == set(labels.flat)


def test_warp_thermal_agrees_with_opencv_remap():
    registration = make_registration()
    counts = np.random.default_rng(0).integers(7000, 7100, (120, 160)).astype(np.uint16)
    expected = cv2.remap(counts, registration.thermal_xy, None, cv2.INTER_LINEAR)
    warped = registration.warp_thermal(counts)
    np.testing.assert_allclose(warped[40:220, 50:330], expected[40:220, 50:330], atol=3)


def test_invalid_arguments_are_named():
    with pytest.raises(
        CrossbandError, match=r"\(301, 403\), but warp_thermal needs .*\(120, 160\)"
    ):
        make_registration().warp_thermal(np.zeros((301, 403)))
    with pytest.raises(CrossbandError, match="not 'cubic'"):
        make_registration().warp_thermal(np.zeros((120, 160)), "cubic")


def test_filter_reduces_noise_and_follows_motion():
    rng, truth = np.random.default_rng(0), make_registration().field
    temporal_filter = RegistrationFilter()
    for _ in range(30):
        filtered = temporal_filter.update(make_registration(rng.normal(0, 0.3, (15, 20, 2))))
    assert (filtered.field - truth)[..., :2].std() < 0.17
    for offset in [*np.arange(0.2, 3, 0.2), *range(4, 9), -5]:  # drift, fast motion, a jump
        moved = make_registration(offset)
        assert np.abs(temporal_filter.update(moved).field - moved.field).max() < 0.5
    lost = temporal_filter.update(make_registration(-5, confidence=0))
    assert lost.field[..., 2].max() < 0.01


def test_filter_restarts_with_another_calibration():
    temporal_filter = RegistrationFilter()
    temporal_filter.update(make_registration())
    other = make_registration(0.3, calibration=Calibration.identity(THERMAL_SIZE))
    np.testing.assert_array_equal(temporal_filter.update(other).field, other.field)
