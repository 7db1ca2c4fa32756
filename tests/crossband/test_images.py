import numpy as np
import pytest
from synthetic_video import RIG

from crossband.images import is_blank, is_dark, to_display_image, to_grayscale

CELSIUS = RIG.render_thermal(0) / 10


@pytest.mark.parametrize("no_data", [-np.inf, -9999, -999, -3.4028235e38, -1.7e308, 9.97e36, 65535])
def test_no_data_values_are_treated_like_nan(no_data):
    with_nan, with_no_data = CELSIUS.copy(), CELSIUS.copy()
    with_nan[:, :200], with_no_data[:, :200] = np.nan, no_data
    assert np.array_equal(to_grayscale(with_no_data), to_grayscale(with_nan))
    assert np.array_equal(to_display_image(with_no_data), to_display_image(with_nan))


def test_a_fire_and_a_binary_image_are_data():
    fire = CELSIUS.copy()
    fire[100:110, 100:110] = np.linspace(300, 600, 10)
    for image in (fire, np.float32(CELSIUS > 12)):
        assert np.array_equal(to_grayscale(image), np.float32(image))


def test_darkness_and_blankness_are_told_apart():
    images = RIG.render_visible(0), RIG.render_visible(0) // 20, np.full((48, 64), 128, np.uint8)
    assert [is_dark(image) for image in images] == [False, True, False]
    assert [is_blank(image) for image in images] == [False, False, True]
