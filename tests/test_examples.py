"""The Python examples, against the simulated rig's ground truth."""

import re
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
from processes import (
    CROSSBAND,
    ROOT,
    TIMEOUT_SECONDS,
    find_free_endpoint,
    run_checked,
    start_process,
)
from synthetic_video import RIG, write_image, write_image_recording, write_metric_recording


def test_detection_temperature_reads_the_counts_at_the_true_position(tmp_path):
    rig, box = replace(RIG, thermal_bits=16, thermal_shift=(12, -9)), (150, 130, 170, 150)
    recording, endpoint = write_image_recording(tmp_path, 3, rig), find_free_endpoint()
    command = sys.executable, ROOT / "examples/detection_temperature.py", *box
    with start_process(*command, "--endpoint", endpoint, stdout=subprocess.PIPE) as example:
        options = "--publish", endpoint, "--metrics", "off", "--wait-for-subscriber"
        run_checked(*CROSSBAND, "replay", recording, *options)
        last_line = example.communicate(timeout=TIMEOUT_SECONDS)[0].splitlines()[-1]
    xy = np.mgrid[box[0] : box[2], box[1] : box[3]].reshape(2, -1).T
    true_xy = rig.compute_true_thermal_xy(xy, 2)
    expected, unregistered = (
        np.median(rig.render_thermal(2)[y, x]) / 100 - 273.15
        for x, y in (true_xy[np.isfinite(true_xy[:, 0])].round().astype(int).T, xy.T)
    )
    actual = float(re.fullmatch(r"frame 2: (.+) C", last_line)[1])
    assert abs(actual - expected) < abs(unregistered - expected) / 4


def test_tracks_3d_finds_the_wall(tmp_path):
    arguments = write_metric_recording(tmp_path, 5)
    run_checked(*CROSSBAND, "replay", *arguments, "--output", tmp_path / "out.mcap")
    output = run_checked(sys.executable, ROOT / "examples/tracks_3d.py", tmp_path / "out.mcap")
    depths = re.findall(r"track \d+: 5 frames, from .* (\S+)$", output, re.M)
    assert len(depths) == 10 and np.median(np.float64(depths)) == pytest.approx(5, rel=0.1)


def test_align_dataset_carries_labels_and_skips_a_blank_pair(tmp_path):
    rig, labels = replace(RIG, thermal_zoom=1.4, thermal_roll=6), np.zeros((240, 320), np.uint8)
    labels[130:151, 150:171] = 7
    for name, thermal in (("a.png", rig.render_thermal(0)), ("blank.png", labels * 0)):
        for layer, image in (
            ("visible", rig.render_visible(0)),
            ("thermal", thermal),
            ("labels", labels),
        ):
            write_image(tmp_path / "in" / layer / name, image)
    example = ROOT / "examples/align_dataset.py"
    assert "skipped blank.png" in run_checked(sys.executable, example, "in", "out", cwd=tmp_path)
    warped = cv2.imread(str(tmp_path / "out/labels/a.png"), cv2.IMREAD_UNCHANGED)
    assert set(np.unique(warped)) == {0, 7}
    expected_xy = np.nanmean(rig.compute_true_thermal_xy(np.argwhere(labels)[:, ::-1], 0), axis=0)
    assert np.argwhere(warped).mean(axis=0)[::-1] == pytest.approx(expected_xy, abs=2)
