from dataclasses import replace

import numpy as np
import pytest
from browsers import PHONE, start_viewer, wait_for_run
from processes import find_free_endpoint, wait_until
from selenium.webdriver import Keys
from synthetic_video import RIG

SECOND_MATCH = "visible (160.0, 120.0), thermal (160.0, 120.0), score 0.75, thermal value 29315"


@pytest.fixture
def daemon(scripted_daemon, page, url):
    scripted_daemon.start_run(RIG)
    wait_for_run(url, scripted_daemon)
    page.open_url(url)
    wait_for_pair(page)
    return scripted_daemon


def wait_for_pair(page):
    wait_until(lambda: len(page.get_boxes("#live .panel:not(.stale) img")) == 4)
    page.wait_for_text("#fields", "Matches 3")


def locate_match(page, daemon, modality, index):
    return page.locate_pixel(modality, getattr(daemon.matches, f"{modality}_xy")[index], (320, 240))


def assert_highlighted(page, daemon, index):
    def is_highlighted():
        expected = [locate_match(page, daemon, name, index) for name in ("visible", "thermal")]
        centers = page.get_centers(".viewport .highlight")
        return centers.shape == (2, 2) and np.allclose(centers, expected, atol=1)

    wait_until(is_highlighted, 20)


@pytest.mark.parametrize("modality", ["visible", "thermal"])
def test_hovering_highlights_both_points_and_shows_their_values(page, daemon, modality):
    page.send_mouse("Moved", locate_match(page, daemon, modality, 1) + 5)
    page.wait_for_text("#selection", f"{SECOND_MATCH}, range 5.00 m")
    assert_highlighted(page, daemon, 1)
    page.send_mouse("Moved", locate_match(page, daemon, modality, 0))
    page.wait_for_text("#selection", "range unknown")
    page.send_mouse("Moved", (5, 5))
    wait_until(lambda: not len(page.get_boxes(".highlight")))


def test_the_keyboard_selects_matches(page, daemon):
    page.press_keys(*[Keys.TAB] * 6)
    page.wait_for_text("#selection", SECOND_MATCH)
    page.press_keys(Keys.RIGHT)
    assert_highlighted(page, daemon, 2)


def test_a_tap_selects_a_match_and_a_pinch_zooms(page, daemon, url):
    page.open_url(url, PHONE)
    wait_for_pair(page)
    position, width = locate_match(page, daemon, "thermal", 1), page.get_boxes("#thermal img")[0, 2]
    page.tap_screen(position + 8)
    page.wait_for_text("#selection", SECOND_MATCH)
    page.send_touch("Start", *np.add(position, [(-20, 0), (20, 0)]))
    for distance in (40, 60):
        page.send_touch("Move", *np.add(position, [(-distance, 0), (distance, 0)]))
    page.send_touch("End")
    wait_until(lambda: page.get_boxes("#thermal img")[0, 2] == pytest.approx(3 * width, abs=2), 20)
    assert_highlighted(page, daemon, 1)


def test_lines_join_every_match(page, daemon):
    page.click_button("lines")
    wait_until(
        lambda: "".join(page.evaluate_all(".line", "element.getAttribute('d')")).count("L") == 3
    )


def test_a_paused_pair_stays_and_can_be_zoomed(page, daemon):
    page.click_button("pause")
    page.wait_for_text("#visible .age", "paused")
    daemon.matches = replace(daemon.matches, score=np.float32([0.99] * 3))
    page.wait_for_text("#visible .age", "paused, 2 s old")
    position, width = locate_match(page, daemon, "visible", 1), page.get_boxes("#visible img")[0, 2]
    page.drag_mouse(position)
    page.wait_for_text("#selection", "score 0.75")
    page.click_button("live-zoom-in")
    page.send_mouse("Wheel", position, deltaX=0, deltaY=-100)
    wait_until(lambda: page.get_boxes("#visible img")[0, 2] == pytest.approx(2.25 * width, abs=1))
    assert_highlighted(page, daemon, 1)
    page.click_button("pause")
    page.wait_for_text("#selection", "score 0.99")


def test_a_finished_replay_s_pair_is_dimmed_with_its_age_and_its_own_count(page, daemon):
    daemon.sends_pairs = False
    daemon.status = replace(daemon.status, mode="replay", state="finished")
    page.wait_for_text("#thermal .age", "1 s old")
    assert page.evaluate_all("#live img", "getComputedStyle(element).opacity") == ["0.35"] * 4
    assert "Matches 3" in page.get_text("#fields")  # the status says 0
    assert page.get_text(".plot b") == "- -"


@pytest.mark.parametrize("is_open_meanwhile", [True, False])
def test_nothing_of_another_run_is_shown(page, daemon, url, is_open_meanwhile):
    daemon.seq += 10
    page.wait_for_text("#fields", "Messages lost 10")
    page.click_button("pause")
    if not is_open_meanwhile:
        page.driver.get("about:blank")
    daemon.start_run(RIG, sends_pairs=False, mode="replay", state="finished")
    if not is_open_meanwhile:
        page.open_url(url)
    page.wait_for_text("#visible", "This run ended before it sent images")
    assert not len(page.get_boxes("img")) and page.evaluate_all("#calibrate", "element.disabled")[0]
    assert "Matches -" in page.get_text("#fields") and "lost 0" in page.get_text("#fields")


def test_missing_panels_say_why(page, daemon):
    daemon.matches = replace(daemon.matches, state="wrong_size", calibration=None)
    page.wait_for_text("#blend", "The calibration is for frames of another size")
    daemon.start_run(RIG, sends_pairs=False, publishes_images=False)
    page.wait_for_text("#visible", "--publish-images")


def test_a_mistyped_rig_lists_those_that_are_heard(page, scripted_daemon):
    with start_viewer(scripted_daemon.endpoint, "--rig", "mats") as url:
        page.open_url(url)
        page.wait_for_text("#detail", "no rig named 'mats'")
        assert page.get_text("#detail").endswith("which has: mast")


def test_the_page_waits_for_a_daemon_and_outlives_its_server(page):
    with start_viewer(endpoint := find_free_endpoint()) as url:
        page.open_url(url)
        page.wait_for_text("#detail", endpoint)
    page.wait_for_text("#detail", "no answer")


def test_on_a_phone_a_long_reason_is_readable_text_and_moves_nothing(page, daemon, url):
    page.open_url(url, PHONE)
    wait_for_pair(page)
    boxes, detail = page.get_boxes(".viewport"), "<b>thermal camera</b> & <i> is silent " * 4
    daemon.status = replace(daemon.status, state="out_of_sync", detail=detail)
    page.wait_for_text("#detail", detail.strip())
    assert page.get_text("#state") == "out of sync" and page.get_boxes("#detail")[0, 2] > 320
    assert np.array_equal(page.get_boxes(".viewport"), boxes)
    assert page.get_boxes(".toolbar button")[:, 2:].min() >= 44
    assert page.evaluate_all("html", "element.scrollWidth") == [PHONE[0]]
