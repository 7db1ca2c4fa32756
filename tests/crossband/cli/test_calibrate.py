from dataclasses import replace

import cv2
import numpy as np
import pytest
import yaml
from processes import find_free_endpoint, get_error_line, read_json_lines, run_crossband
from synthetic_video import (
    RIG,
    PushedRig,
    compute_precision,
    write_image,
    write_image_recording,
    write_video,
)

from crossband import load_calibration

NARROW = replace(RIG, thermal_size=(240, 180), thermal_zoom=1.4, thermal_roll=5, parallax=0.3)


def run_calibrate(tmp_path, *arguments):
    process = run_crossband("calibrate", *arguments, "--output", tmp_path / "rig.yaml")
    assert process.returncode == 0, process.stderr
    return load_calibration(tmp_path / "rig.yaml")


def test_a_directory_gives_a_calibration_its_quality_and_an_overlay(tmp_path):
    directory = write_image_recording(tmp_path / "frames", 4, NARROW)
    write_image(directory / "visible/0.png", np.zeros((240, 320), np.uint8))
    (directory / "thermal/1.png").write_bytes(b"corrupt")
    assert NARROW.get_calibration().distance_to(run_calibrate(tmp_path, directory)) < 1.5
    quality = yaml.safe_load((tmp_path / "rig.yaml").read_text())["quality"]
    assert quality["residual_px"] < 1 and quality["coverage"] > 0.5 and quality["frames"] == 2
    assert cv2.imread(str(tmp_path / "rig-overlay.png")).std() > 20


def test_a_time_offset_is_found_and_replay_applies_it(tmp_path):
    rig, sources = replace(NARROW, fps=25, time_offset=0.32), []
    for modality in ("visible", "thermal"):
        frames = [getattr(rig, f"render_{modality}")(number) for number in range(60)]
        sources += [f"--{modality}", write_video(tmp_path / f"{modality}.mkv", frames)]
    calibration = run_calibrate(tmp_path, *sources)
    assert calibration.time_offset_ns / 1e9 == pytest.approx(0.32, abs=1 / 25)
    assert rig.get_calibration().distance_to(calibration) < 1.5

    output = tmp_path / "matches.jsonl"
    run_crossband("replay", *sources, "--calibration", tmp_path / "rig.yaml", "--output", output)
    message = read_json_lines(output)[20]
    assert message["visible_frame"] - message["thermal_frame"] == 8
    assert compute_precision(rig, message) > 0.8


def test_live_cameras_calibrate(tmp_path):
    with PushedRig(find_free_endpoint(), find_free_endpoint(), NARROW) as cameras:
        calibration = run_calibrate(tmp_path, *cameras.arguments, "--seconds", 1)
    assert NARROW.get_calibration().distance_to(calibration) < 1.5


def test_a_refusal_leaves_the_old_file_even_with_overwrite(tmp_path):
    (output := tmp_path / "rig.yaml").write_text("existing content")
    visible = write_image(tmp_path / "v.png", np.full((240, 320), 9, np.uint8))
    thermal = write_image(tmp_path / "t.png", RIG.render_thermal(0))
    command = "calibrate", "--visible", visible, "--thermal", thermal, "--output", output
    assert "--overwrite" in get_error_line(*command)
    assert "too dark" in get_error_line(*command, "--overwrite")
    assert output.read_text() == "existing content" and not (tmp_path / "rig-overlay.png").exists()


def test_points_need_only_the_sizes(tmp_path):
    visible = np.array([(70, 60), (250, 55), (245, 180), (75, 185), (150, 130)])
    table = np.hstack([visible, NARROW.get_calibration().to_thermal(visible)])
    np.savetxt(points := tmp_path / "points.csv", table, "%.2f", ",")
    assert "--visible-size" in get_error_line("calibrate", "--points", points, cwd=tmp_path)
    sizes = "--visible-size", "320x240", "--thermal-size", "240x180"
    assert (
        NARROW.get_calibration().distance_to(run_calibrate(tmp_path, "--points", points, *sizes))
        < 0.05
    )


def test_a_bare_matrix_is_converted_in_the_direction_that_the_frames_show(tmp_path):
    np.save(matrix := tmp_path / "h.npy", np.linalg.inv(NARROW.get_calibration().homography))
    directory = write_image_recording(tmp_path / "frames", 1, NARROW)
    calibration = run_calibrate(tmp_path, directory, "--calibration", matrix)
    assert NARROW.get_calibration().distance_to(calibration) < 1e-6
