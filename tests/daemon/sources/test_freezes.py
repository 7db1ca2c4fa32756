from dataclasses import replace
from itertools import repeat

import numpy as np
import pytest
from synthetic_video import RIG, write_video

from crossband.daemon.sources.freezes import StaleFrameTracker, detect_freeze
from crossband.daemon.sources.recordings.opening import open_recording
from crossband.frames import Frame, Pair

STATIC = replace(RIG, motion=0)


def detect_freezes(pairs, calibrations=None):
    tracker = StaleFrameTracker()
    return [
        detect_freeze(tracker.find_stale_frames(pair), calibration)
        for pair, calibration in zip(pairs, calibrations or repeat(None), strict=False)
    ]


def make_pairs(visible, thermal, count=60):
    for number in range(count):
        time_ns = RIG.get_time_ns(number)
        yield Pair(Frame(visible(number), number, time_ns), Frame(thermal(number), number, time_ns))


def add_shutter_freeze(camera):
    """Holds frame 10 for 0.9 s."""
    return lambda n: camera(10 if 10 <= n < 37 else n)


def draw_moving_shadow(number):
    image = STATIC.render_visible(number)
    image[100:160, 3 * number : 3 * number + 20] = 0
    return image


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(
    ("visible", "rig"), [(RIG.render_visible, RIG), (draw_moving_shadow, STATIC)]
)
def test_a_frozen_frame_is_marked_once_the_scene_has_moved(visible, rig, bits):
    freezes = detect_freezes(
        make_pairs(visible, add_shutter_freeze(replace(rig, thermal_bits=bits).render_thermal))
    )
    assert set(freezes[14:37]) == {("thermal", False)}
    assert not any(freezes[:11] + freezes[37:])


def test_a_frozen_visible_camera_is_marked_too():
    assert detect_freezes(make_pairs(lambda _: RIG.render_visible(0), RIG.render_thermal))[-1] == (
        "visible",
        False,
    )


@pytest.mark.parametrize(
    ("visible", "thermal"),
    [
        (STATIC.render_visible, STATIC.render_thermal),
        (STATIC.render_visible, add_shutter_freeze(STATIC.render_thermal)),
        (lambda _: STATIC.render_visible(0), lambda _: STATIC.render_thermal(0)),
        (
            lambda n: STATIC.render_visible(n) // (1 + n // 20),
            lambda _: STATIC.render_thermal(0),
        ),  # exposure
        (draw_moving_shadow, STATIC.render_thermal),  # a shadow, which has no heat
        (RIG.render_visible, RIG.render_thermal),
        (lambda _: np.zeros((240, 320), np.uint8), RIG.render_thermal),  # night, after a codec
    ],
)
def test_a_still_or_a_healthy_scene_is_never_marked(visible, thermal):
    assert not any(detect_freezes(make_pairs(visible, thermal)))


def test_a_camera_that_sends_each_frame_three_times_is_not_at_fault():
    freezes = detect_freezes(
        make_pairs(RIG.render_visible, lambda n: RIG.render_thermal(n - n % 3))
    )
    assert not any(freezes[::3]) and all(freeze.is_brief for freeze in freezes if freeze)


def test_a_freeze_is_seen_through_lossy_compression(tmp_path):
    write_video(tmp_path / "visible.mp4", [RIG.render_visible(n) for n in range(90)], "libx264")
    frozen = [RIG.render_thermal(min(n, 10)) for n in range(90)]
    write_video(tmp_path / "thermal.mp4", frozen, "libx264", options={"g": "25"})
    freezes = detect_freezes(open_recording(tmp_path))
    assert all(freezes[15:]) and not any(freezes[:10])


def test_real_video_from_a_fixed_camera_is_never_marked(real_data):
    assert not any(detect_freezes(open_recording(real_data / "video/stairs")))


def draw_warm_object(number):
    image = STATIC.render_thermal(number)
    image[100:160, 3 * number :][:, :20] = 255
    return image


@pytest.mark.parametrize("codec", ["ffv1", "libx264"])
def test_a_frozen_visible_camera_is_marked_on_a_fixed_rig(tmp_path, codec):
    write_video(
        tmp_path / "visible.mkv", [STATIC.render_visible(0)] * 75, codec, options={"g": "25"}
    )
    write_video(tmp_path / "thermal.mkv", [draw_warm_object(number) for number in range(75)])
    freezes = detect_freezes(open_recording(tmp_path))
    assert set(freezes[45:]) == {("visible", False)} and not any(freezes[:25])


def darken_middle(image):
    image[90:170] = 2
    return image


def draw_warming_object(number):
    image = STATIC.render_thermal(number)
    image[100:160, 100:160] = 100 + number
    return image


@pytest.mark.parametrize(
    ("visible", "thermal"),
    [
        (STATIC.render_visible, draw_warm_object),  # sensor noise shows that the camera is live
        (lambda _: darken_middle(STATIC.render_visible(0)), draw_warm_object),
        (lambda _: STATIC.render_visible(0), draw_warming_object),
        (lambda _: STATIC.render_visible(0), STATIC.render_thermal),
    ],
)
def test_thermal_changes_that_a_healthy_visible_camera_misses_are_no_freeze(visible, thermal):
    assert not any(detect_freezes(make_pairs(visible, thermal, 90)))


def test_adopting_a_calibration_freezes_nothing():
    rig = replace(STATIC, thermal_zoom=1.4)
    calibrations = [None] * 5 + [rig.get_calibration()] * 25
    assert not any(
        detect_freezes(make_pairs(rig.render_visible, rig.render_thermal, 30), calibrations)
    )


def test_motion_outside_the_overlap_is_no_evidence():
    rig = replace(STATIC, thermal_zoom=2)
    pairs = list(make_pairs(draw_moving_shadow, lambda _: rig.render_thermal(0), 15))
    assert any(detect_freezes(pairs))
    assert not any(detect_freezes(pairs, repeat(rig.get_calibration())))
