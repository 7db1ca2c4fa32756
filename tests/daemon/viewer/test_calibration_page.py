from dataclasses import replace

import numpy as np
import pytest
from browsers import DESKTOP, PHONE, wait_for_run
from processes import wait_until
from selenium.webdriver import ActionChains, Keys
from synthetic_video import RIG

from crossband import load_calibration

# A portrait Lepton, beside frames that are larger than their previews.
LEPTON_RIG = replace(RIG, visible_size=(1280, 720), thermal_size=(120, 160), thermal_zoom=2.6)
TRUTH = LEPTON_RIG.get_calibration()
THERMAL_XY = np.array([[15, 20], [105, 18], [100, 140], [18, 135], [55, 60], [75, 100]])
POINTS = {"visible": TRUTH.to_visible(THERMAL_XY), "thermal": THERMAL_XY}
SIZES = {"visible": TRUTH.visible_size, "thermal": TRUTH.thermal_size}


@pytest.fixture
def daemon(scripted_daemon, url):
    scripted_daemon.start_run(LEPTON_RIG)
    wait_for_run(url, scripted_daemon)
    return scripted_daemon


def open_calibration(page, url, size=DESKTOP):
    page.open_url(url, size)
    wait_until(lambda: len(page.get_boxes("#live .panel:not(.stale) img")) == 4)
    page.click_button("calibrate")
    page.wait_for_text("#prompt", "Place point 1")


def locate_point(page, modality, xy):
    return page.locate_pixel(f"pick-{modality}", xy, SIZES[modality])


def place_pairs(page, indices, click=None):
    for index in indices:
        for modality, points in POINTS.items():
            (click or page.drag_mouse)(locate_point(page, modality, points[index]))


def count_markers(page):
    return [len(page.get_boxes(f"#pick-{modality} .marker")) for modality in POINTS]


def test_a_misplaced_point_is_named_and_dragged_into_place(page, daemon, url, download_directory):
    open_calibration(page, url)
    place_pairs(page, range(6))
    page.wait_for_text("#prompt", "6 points agree")
    right, wrong = (locate_point(page, "thermal", THERMAL_XY[1] - (n, 0)) for n in (0, 11))
    page.drag_mouse(right, wrong)
    page.wait_for_text("#prompt", "point 2")
    wait_until(lambda: page.get_text(".outlier") == "2 2")
    assert page.evaluate_all("#download", "element.disabled") == [True]
    assert not len(page.get_boxes("#pick-blend img"))
    page.drag_mouse(wrong, right)
    wait_until(lambda: page.evaluate_all("#pick-blend img", "element.naturalWidth") == [384])
    page.click_button("download")
    wait_until(lambda: [file.name for file in download_directory.iterdir()] == ["rig.yaml"])
    assert load_calibration(download_directory / "rig.yaml").distance_to(TRUTH) < 0.35


def test_repeated_clicks_correct_the_last_point_and_never_shift_pairs(page, daemon, url):
    open_calibration(page, url)
    page.drag_mouse(locate_point(page, "thermal", (60, 80)))  # only a visible click starts a pair
    for index in range(6):
        for modality, points in POINTS.items():
            for xy in (
                points[index] + (0, 0.09 * SIZES[modality][1]),
                points[index],
                points[index],
            ):
                page.drag_mouse(locate_point(page, modality, xy))
    page.wait_for_text("#prompt", "6 points agree")
    page.drag_mouse(locate_point(page, "thermal", (60, 30)))
    page.wait_for_text("#prompt", "Moved point 6")
    assert count_markers(page) == [6, 6]


def test_points_are_deleted_cleared_and_restored(page, daemon, url):
    open_calibration(page, url)
    place_pairs(page, range(3))
    centers = page.get_centers("#pick-thermal .marker")
    page.drag_mouse(centers[1])
    page.click_button("delete")
    assert np.allclose(page.get_centers("#pick-thermal .marker"), centers[[0, 2]])
    page.click_button("clear")
    assert count_markers(page) == [0, 0]
    page.click_button("undo")
    assert count_markers(page) == [2, 2]


def test_points_survive_reload_and_back_but_not_another_rig(page, daemon, url):
    open_calibration(page, url)
    place_pairs(page, range(2))
    page.driver.refresh()
    page.wait_for_text("#prompt", "Place point 3")
    page.driver.back()
    wait_until(lambda: len(page.get_boxes("#live img")))
    page.driver.forward()
    wait_until(lambda: count_markers(page) == [2, 2])
    daemon.start_run(replace(LEPTON_RIG, seed=1))
    page.wait_for_text("#prompt", "of another run")
    assert count_markers(page) == [0, 0]


def test_new_frame_says_when_there_is_none(page, daemon, url):
    open_calibration(page, url)
    daemon.sends_pairs = False
    daemon.status = replace(daemon.status, state="finished")
    page.wait_for_text("#state", "finished")
    wait_until(lambda: page.click_button("new-frame") or "no newer" in page.get_text("#prompt"))


def test_the_keyboard_alone_places_moves_and_deletes_a_point(page, daemon, url):
    open_calibration(page, url)
    assert page.get_focus()[0].startswith("Visible image")
    ActionChains(page.driver).key_down(Keys.SHIFT).send_keys(Keys.LEFT).key_up(Keys.SHIFT).perform()
    page.press_keys(Keys.ENTER, Keys.ENTER)
    assert count_markers(page) == [1, 1]
    offset = page.get_centers("#pick-visible .marker") - page.get_centers("#pick-visible img")
    assert np.allclose(offset, (-20, 0), atol=0.1)
    page.press_keys(Keys.TAB, Keys.TAB, Keys.TAB)
    assert page.get_focus() == ["thermal point 1"]
    before = page.get_centers("#pick-thermal .marker")
    page.press_keys(Keys.RIGHT)
    assert (page.get_centers("#pick-thermal .marker") - before)[0, 0] >= 1
    page.press_keys(Keys.DELETE)
    assert count_markers(page) == [0, 0] and page.get_focus()[0].startswith("Thermal image")
    page.click_button("back")
    wait_until(lambda: page.get_focus() == ["calibrate"])


@pytest.mark.parametrize("size", [DESKTOP, PHONE])
def test_the_buttons_the_prompt_and_both_images_fit_the_window(page, daemon, url, size):
    open_calibration(page, url, size)
    boxes = page.get_boxes(".toolbar button, #prompt, #pick-visible img, #pick-thermal img")
    assert len(boxes) == 11 and boxes[:, :2].min() >= 0
    assert (boxes[:, :2] + boxes[:, 2:] <= size).all() and boxes[:8, 2:].min() >= 44


def test_touch_places_points_under_a_magnifier(page, daemon, url):
    open_calibration(page, url, PHONE)
    boxes = page.get_boxes(".viewport")
    target = locate_point(page, "visible", POINTS["visible"][0])
    page.send_touch("Start", target + 30)
    page.send_touch("Move", target)
    wait_until(lambda: np.allclose(page.get_centers(".marker"), target, atol=1))
    ((_, top, _, height),) = page.get_boxes("#magnifier")
    assert top >= 0 and top + height < target[1] - 20  # clear of the finger
    page.send_touch("End")
    page.tap_screen(locate_point(page, "thermal", THERMAL_XY[0]))
    place_pairs(page, range(1, 6), page.tap_screen)
    page.wait_for_text("#prompt", "6 points agree")
    assert page.get_boxes(".marker span")[:, 3].min() >= 16 and not len(
        page.get_boxes("#magnifier")
    )
    assert np.array_equal(page.get_boxes(".viewport"), boxes)

    center, width = (
        locate_point(page, "visible", (200, 360)),
        page.get_boxes("#pick-visible img")[0, 2],
    )
    page.send_touch("Start", center, center + 20)  # a pinch zooms, and places nothing
    page.send_touch("Move", center - 10, center + 30)
    page.send_touch("End")
    wait_until(lambda: page.get_boxes("#pick-visible img")[0, 2] > 1.9 * width)
    assert count_markers(page) == [6, 6]
