"""`crossband register`, and `--per-pair` for it and for `replay`."""

from dataclasses import replace

import av
import cv2
import numpy as np
import pytest
from processes import get_error_line, read_json_lines, run_crossband
from synthetic_video import RIG, compute_precision, write_image, write_image_recording

from crossband.daemon.independent_pairs import are_independent

ZOOMED_RIG = replace(RIG, visible_size=(400, 300), thermal_zoom=1.2, thermal_bits=16)
INDEPENDENT_RIGS = [
    replace(RIG, seed=seed, thermal_zoom=zoom, thermal_roll=roll)
    for seed, (zoom, roll) in enumerate([(1.5, 8), (1.0, -12), (1.9, 0), (1.3, -5)])
]


def run_register(*arguments):
    result = run_crossband("register", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stderr


def read_layers(directory, stem):
    paths = (directory / name / f"{stem}.png" for name in ("visible", "thermal", "confidence"))
    return [cv2.imread(str(path), cv2.IMREAD_UNCHANGED) for path in paths]


def assert_thermal_aligned(rig, number, warped, confidence):
    """Compares the warped counts with those at each visible pixel's true thermal position."""
    xy = np.argwhere(confidence > 127)[::7, ::-1]
    true_xy = rig.compute_true_thermal_xy(xy, number)
    xy, true_xy = xy[np.isfinite(true_xy[:, 0])], true_xy[np.isfinite(true_xy[:, 0])]
    thermal = rig.render_thermal(number).astype(np.float32)

    def compute_error(offset_px):
        positions = (true_xy + offset_px).astype(np.float32)[None]
        return np.abs(
            cv2.remap(thermal, positions, None, cv2.INTER_LINEAR) - warped[tuple(xy.T[::-1])]
        )

    assert len(xy) > 100 and compute_error(0).mean() < 0.6 * compute_error(3).mean()


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return write_image_recording(tmp_path_factory.mktemp("recording"), 4, ZOOMED_RIG)


@pytest.fixture(scope="module")
def independent_pairs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("independent")
    for name, rig in zip("abcd", INDEPENDENT_RIGS, strict=True):
        write_image(directory / f"visible/{name}.png", rig.render_visible(0))
        write_image(directory / f"thermal/{name}.png", rig.render_thermal(0))
    write_image(directory / "visible/blank.png", RIG.render_visible(0))
    write_image(directory / "thermal/blank.png", np.full((240, 320), 128, np.uint8))
    return directory


def test_every_pair_is_written_losslessly_as_images_and_as_video(recording, tmp_path):
    run_register(recording, "--to", "visible", "--output", tmp_path / "out")
    run_register(recording, "--to", "visible", "--output", tmp_path / "out.mkv")
    with av.open(str(tmp_path / "out.mkv")) as container:
        video_frames = [frame.to_ndarray() for frame in container.decode(video=0)]
    assert len(video_frames) == 4
    for number, video_frame in enumerate(video_frames):
        visible, thermal, confidence = read_layers(tmp_path / "out", number)
        assert np.array_equal(visible, ZOOMED_RIG.render_visible(number))
        assert thermal.dtype == np.uint16 and np.array_equal(video_frame, thermal)
        assert_thermal_aligned(ZOOMED_RIG, number, thermal, confidence)
        assert confidence[:, :10].max() == 0  # outside the narrower thermal view


def test_to_thermal_replaces_an_old_output_only_on_request(recording, tmp_path):
    stale = write_image(tmp_path / "thermal/stale.png", RIG.render_thermal(0))
    arguments = recording, "--to", "thermal", "--output", tmp_path
    assert "--overwrite" in get_error_line("register", *arguments)
    run_register(*arguments, "--overwrite")
    visible, thermal, confidence = read_layers(tmp_path, 3)
    assert np.array_equal(thermal, ZOOMED_RIG.render_thermal(3)) and not stale.exists()
    assert visible.shape == (240, 320, 3) and confidence.shape == (240, 320)


def test_a_recording_that_cannot_be_aligned_is_an_error(tmp_path):
    write_image(tmp_path / "in/visible/0.png", RIG.render_visible(0))
    write_image(tmp_path / "in/thermal/0.png", np.zeros((100, 100), np.uint8))
    error = get_error_line("register", tmp_path / "in", "--output", tmp_path / "out")
    assert "none of the 1 pairs" in error and not (tmp_path / "out").exists()


def test_independent_pairs_need_per_pair(independent_pairs, tmp_path):
    arguments = "replay", independent_pairs, "--output", tmp_path / "out.jsonl"
    assert "--per-pair" in get_error_line(*arguments)
    result = run_crossband(*arguments, "--per-pair")
    assert "1 of 5 pairs could not be aligned: blank" in result.stderr and result.returncode == 0
    rows = [row for row in read_json_lines(tmp_path / "out.jsonl") if row["name"] != "blank"]
    for row, rig in zip(rows, INDEPENDENT_RIGS, strict=True):
        row |= {"visible_frame": 0, "thermal_frame": 0}
        assert len(row["score"]) > 20 and compute_precision(rig, row) > 0.8


def test_per_pair_registers_each_pair_and_skips_those_that_fail(independent_pairs, tmp_path):
    assert "blank" in run_register(independent_pairs, "--per-pair", "--output", tmp_path)
    assert sorted(path.stem for path in (tmp_path / "thermal").iterdir()) == list("abcd")
    for name, rig in zip("abcd", INDEPENDENT_RIGS, strict=True):
        assert_thermal_aligned(rig, 0, *read_layers(tmp_path, name)[1:])


@pytest.mark.parametrize(
    ("shifts", "expected"),
    [
        ([(0, 0), (40, 30), (-30, 25), (10, -40), (-45, -20), (35, -10)], True),
        ([(0, 0), (40, 4), (10, 1), (70, 7), (20, 2), (50, 5)], False),  # depth
        ([(0, 0), (30, 0), (30, 0), (30, 40), (30, 40), (30, 40)], False),  # two bumps
    ],
)
def test_only_frequent_changes_across_one_direction_count_as_independent(shifts, expected):
    xy = np.random.default_rng(0).uniform(0, 480, (40, 2))
    pairs = [np.hstack([xy, xy + shift]) / 640 for shift in shifts]
    assert are_independent(pairs, 640) == expected
