"""The pipeline's batching, and the daemon's additions to each message."""

import logging
from contextlib import closing

import cv2
import numpy as np
import pytest
from processes import get_error_line, read_json_lines, run_crossband
from synthetic_video import RIG, WALL_RIG, write_calibration, write_image, write_metric_recording

from crossband import Matcher, Tracker, load_calibration, read_matches
from crossband.calib.online.calibrator import OnlineCalibrator
from crossband.daemon import app
from crossband.daemon.pipeline import Pipeline
from crossband.daemon.sources.pair_source import PlaybackSource
from crossband.daemon.sources.rigs import SimulatedRecording
from crossband.daemon.sources.transforms import RigTransforms
from crossband.rig_settings import RigSettings


def run_pipeline(matcher, prefetch, needs_registration=False):
    source = PlaybackSource(SimulatedRecording(RIG, 11))
    calibrator, transforms = OnlineCalibrator(matcher), RigTransforms(RigSettings())
    pipeline = Pipeline(source, calibrator, transforms, Tracker(matcher), matcher, prefetch)
    with source, closing(pipeline), closing(calibrator):
        while not pipeline.has_ended:
            if pipeline.read_pairs(timeout=0.001):
                yield pipeline.process_pair(needs_registration)


def test_full_batches_give_the_results_of_single_pairs(monkeypatch):
    matcher, batch_lengths, match_batch = Matcher(threads=2), [], Matcher.match_batch
    expected = list(run_pipeline(matcher, prefetch=False, needs_registration=True))

    def record_batch(self, pairs):
        batch_lengths.append(len(pairs))
        return match_batch(self, pairs)

    monkeypatch.setattr(Matcher, "match_batch", record_batch)
    matcher.batch_size = 4
    actual = list(run_pipeline(matcher, prefetch=True))
    assert sorted(batch_lengths)[-3:] == [2, 4, 4]  # after the pair that finds the calibration
    for first, second in zip(actual, expected, strict=True):
        assert len(first.matches) > 30 and first.registration is None and second.registration
        assert np.allclose(first.matches.thermal_xy, second.matches.thermal_xy, 0, 1e-4)  # rounding
        assert np.array_equal(first.matches.track_id, second.matches.track_id)


def test_a_metric_calibration_adds_positions_and_flags_add_extras(tmp_path):
    arguments = write_metric_recording(tmp_path, 2)
    options = "--output", "out", "--output-frames", "--output-registration", "--tracking", "off"
    assert run_crossband("replay", *arguments, *options, cwd=tmp_path).returncode == 0
    message = list(read_matches(tmp_path / "out"))[1]
    assert np.nanmedian(message.position_xyz[:, 2]) == pytest.approx(5, rel=0.1)
    assert message.calibration == load_calibration(arguments[2]) == message.registration.calibration
    assert np.array_equal(message.thermal_image, WALL_RIG.render_thermal(1))
    assert "track_id" not in read_json_lines(tmp_path / "out")[0]


def test_a_thermal_image_with_visible_edges_is_refused_under_a_given_calibration(tmp_path):
    gray = cv2.cvtColor(RIG.render_visible(0), cv2.COLOR_BGR2GRAY).astype(np.float32)
    blended = (
        cv2.GaussianBlur(RIG.render_thermal(0), (0, 0), 2)
        + gray
        - cv2.GaussianBlur(gray, (0, 0), 1.5)
    )
    write_image(tmp_path / "visible/0.png", RIG.render_visible(0))
    write_image(tmp_path / "thermal/0.png", blended.clip(0, 255).astype(np.uint8))
    arguments = (
        "--calibration",
        write_calibration(tmp_path / "rig.yaml"),
        "--output",
        tmp_path / "o",
    )
    assert "MSX" in get_error_line("replay", tmp_path, *arguments)
    assert read_json_lines(tmp_path / "o")[0]["score"] == []


@pytest.mark.parametrize(("has_driver", "expected"), [(True, 1), (False, 0)])
def test_an_unusable_gpu_logs_a_warning(tmp_path, monkeypatch, caplog, has_driver, expected):
    monkeypatch.setattr(app, "_NVIDIA_PATHS", [tmp_path if has_driver else tmp_path / "absent"])
    monkeypatch.setattr(logging.getLogger("crossband"), "propagate", True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    app.warn_of_unused_gpu()
    assert caplog.text.count("--device cuda") == expected
