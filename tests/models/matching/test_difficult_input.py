"""Unusual thermal formats keep their matches, and unrelated or blank images give none."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from match_assertions import assert_matches_accurate
from processes import read_json_lines, run_crossband
from synthetic_video import write_image

from crossband import Matcher
from crossband.daemon.sources.recordings.opening import open_recording
from crossband.simulation.rig import SimulatedRig

RIG, FLAT = SimulatedRig(), SimulatedRig(parallax=0)
NOISE = np.random.default_rng(0).integers(0, 256, (2, 480, 640), np.uint8)


def to_raw_counts(gray):
    return 7000 + 2 * gray.astype(np.uint16)


def add_dead_pixels(image, value):
    return np.where(NOISE[0] == 0, image.dtype.type(value), image)


THERMAL_VARIANTS = {
    "16-bit": to_raw_counts,
    "celsius with holes": lambda gray: add_dead_pixels(gray / 10 - 5, np.nan),
    "big-endian": lambda gray: to_raw_counts(gray).astype(">u2"),
    "dead pixels": lambda gray: add_dead_pixels(to_raw_counts(gray), 0),
    "stuck 8-bit pixels": lambda gray: add_dead_pixels(gray // 3, 255),
    "hot object": lambda gray: cv2.circle(to_raw_counts(gray), (200, 200), 20, 40000, -1),
    "black-hot": lambda gray: 255 - gray,
    "one channel last": lambda gray: gray[..., None],
    "with alpha": lambda gray: cv2.cvtColor(gray, cv2.COLOR_GRAY2BGRA),
    "jet": lambda gray: cv2.applyColorMap(gray, cv2.COLORMAP_JET),
    "compressed jet": lambda gray: cv2.imdecode(
        cv2.imencode(".jpg", cv2.applyColorMap(gray, cv2.COLORMAP_JET))[1], cv2.IMREAD_COLOR
    ),
    "rainbow": lambda gray: cv2.applyColorMap(gray, cv2.COLORMAP_RAINBOW),
    "inferno": lambda gray: cv2.applyColorMap(gray, cv2.COLORMAP_INFERNO),
}


@pytest.mark.parametrize("kind", THERMAL_VARIANTS)
def test_difficult_thermal_input_keeps_its_matches(matcher, kind):
    clean = matcher.match(RIG.render_visible(0), RIG.render_thermal(0))
    matches = matcher.match(RIG.render_visible(0), THERMAL_VARIANTS[kind](RIG.render_thermal(0)))
    assert_matches_accurate(
        matches, RIG.compute_true_thermal_xy(matches.visible_xy, 0), 0.85 * len(clean)
    )


def test_replay_keeps_the_matches_of_difficult_thermal_input(tmp_path):
    kinds = ["one channel last", "dead pixels", "hot object", "black-hot", "jet", "inferno"]
    for index, kind in enumerate(kinds):
        write_image(tmp_path / f"visible/{index}.png", FLAT.render_visible(index))
        write_image(
            tmp_path / f"thermal/{index}.png", THERMAL_VARIANTS[kind](FLAT.render_thermal(index))
        )
    done = run_crossband("replay", tmp_path, "--output", tmp_path / "matches.jsonl")
    assert done.returncode == 0, done.stderr
    clean, *hard = (len(line["score"]) for line in read_json_lines(tmp_path / "matches.jsonl"))
    assert len(hard) == 5 and min(hard) >= 0.85 * clean > 300


@pytest.mark.parametrize("scorer", ["dense", "cae", "2chnet"])
def test_blank_and_noise_images_give_no_matches(scorer):
    matcher, blank = Matcher(scorer=scorer), np.full((480, 640), 90, np.uint8)
    visible, thermal = RIG.render_visible(0), RIG.render_thermal(0)
    bordered = np.pad(NOISE[:, 3:-3, 3:-3] // 32 + 100, ((0, 0), (3, 3), (3, 3)))
    pairs = [
        (blank, blank),
        (blank, thermal),
        (visible, blank),
        NOISE,
        (visible, NOISE[0]),
        bordered,
    ]
    for pair in pairs:
        matches = matcher.match(*pair)
        assert matches.visible_xy.shape == matches.thermal_xy.shape == (0, 2)


def test_similar_windows_of_other_streets_do_not_match(matcher):
    streets = [SimulatedRig(seed=seed).render_thermal(9 * seed) for seed in range(11, 19)]
    assert [len(matcher.match(RIG.render_visible(0), street)) for street in streets] == [0] * 8


def test_one_object_in_fog_still_matches(matcher):
    foggy = 120 + NOISE[0] // 64
    foggy[300:420, 80:230] = FLAT.render_visible(0)[300:420, 80:230, 1]
    matches = matcher.match(foggy, np.roll(FLAT.render_thermal(0), 18, axis=1))
    assert_matches_accurate(matches, matches.visible_xy + np.array([18, 0]), 25)


def test_unrelated_real_scenes_give_no_matches(matcher, real_data):
    pairs = open_recording(real_data / "train/m3svd")
    for index in range(0, 20, 5):
        assert not len(matcher.match(pairs[index].visible.image, pairs[index - 5].thermal.image))


@settings(max_examples=25)
@given(st.integers(1, 70), st.integers(1, 70))
def test_tiny_frames_give_no_matches_and_no_crash(matcher, width, height):
    assert len(matcher.match(*NOISE[:, :height, :width])) == 0
