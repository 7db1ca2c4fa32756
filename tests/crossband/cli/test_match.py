import json
from dataclasses import replace

import cv2
import numpy as np
from processes import get_error_line, run_crossband
from synthetic_video import RIG, compute_precision, write_image

from crossband import Calibration

NARROW = replace(RIG, thermal_size=(240, 180), thermal_zoom=1.4, thermal_roll=35, parallax=0.3)


def test_one_pair_gives_its_transform_matches_and_plot(tmp_path):
    images = [
        write_image(tmp_path / f"{n}.png", getattr(NARROW, f"render_{n}")(0))
        for n in ("visible", "thermal")
    ]
    output, plot = tmp_path / "matches.json", tmp_path / "plot.png"
    process = run_crossband("match", *images, "--output", output, "--plot", plot)
    assert process.returncode == 0, process.stderr
    row = json.loads(output.read_text())
    assert f"{len(row['score'])} matches" in process.stdout and "homography" in process.stdout
    assert len(row["score"]) > 50 and compute_precision(NARROW, row) > 0.9
    estimate = Calibration(row["homography"], row["visible_size"], row["thermal_size"])
    assert NARROW.get_calibration().distance_to(estimate) < 1.5
    assert cv2.imread(str(plot)).std() > 20
    assert "this command reads it" in get_error_line(
        "match", *images, "--plot", images[0], "--overwrite"
    )


def test_a_pair_that_cannot_be_aligned_exits_1_and_writes_nothing(tmp_path):
    visible = write_image(tmp_path / "visible.png", np.full((240, 320), 5, np.uint8))
    thermal, output = (
        write_image(tmp_path / "thermal.png", RIG.render_thermal(0)),
        tmp_path / "out.json",
    )
    process = run_crossband("match", visible, thermal, "--output", output)
    assert process.returncode == 1 and "too dark" in process.stderr and not output.exists()
    assert "THERMAL is missing" in get_error_line("match", thermal)


def test_a_flir_jpeg_is_a_pair(real_data, tmp_path):
    path, output = real_data / "native/flir-radiometric.jpg", tmp_path / "out.json"
    process = run_crossband("match", path, "--output", output)
    assert process.returncode == 0, process.stderr
    row = json.loads(output.read_text())
    assert row["thermal_size"] == [240, 320] and len(row["score"]) > 15
