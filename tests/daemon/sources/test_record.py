import json
import resource
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from processes import CROSSBAND, find_free_endpoint, get_error_line, run_crossband, wait_until
from synthetic_video import RIG, PushedRig, write_image

from crossband import CrossbandError
from crossband.daemon.sources.recorder import Recorder
from crossband.daemon.sources.recordings.opening import open_recording
from crossband.frames import MODALITIES, Frame, FrameCounter

RAW = replace(RIG, thermal_bits=16)


@pytest.fixture
def cameras():
    with PushedRig(find_free_endpoint(), find_free_endpoint(), RAW) as cameras:
        yield cameras


def count_saved_frames(directory):
    return min(len(list(directory.glob(f"{modality}/[0-9]*"))) for modality in MODALITIES)


def assert_lossless(directory, min_pair_count):
    pairs = list(recording := open_recording(directory))
    assert len(pairs) >= min_pair_count and not any(
        "corrupt" in recording.counter.get_drop_counts(name) for name in MODALITIES
    )
    for pair in pairs:
        assert pair.visible.clock == "unix" and pair.visible.time_ns == pair.thermal.time_ns
        assert np.array_equal(pair.visible.image, RAW.render_visible(pair.visible.number))
        assert np.array_equal(pair.thermal.image, RAW.render_thermal(pair.thermal.number))


@pytest.mark.parametrize(
    ("stop_signal", "exit_code"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -9)]
)
def test_a_recording_is_lossless_however_it_ends(cameras, tmp_path, stop_signal, exit_code):
    with subprocess.Popen([*CROSSBAND, "record", tmp_path, *cameras.arguments]) as recorder:
        wait_until(lambda: count_saved_frames(tmp_path) > 12)
        recorder.send_signal(stop_signal)
    assert recorder.returncode == exit_code
    assert_lossless(tmp_path, 10)
    assert "not an empty directory" in get_error_line("record", tmp_path, *cameras.arguments)


def test_a_full_disk_ends_a_recording_that_still_replays(cameras, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    def make_growing_image(number):
        enough = count_saved_frames(tmp_path) > 12
        return (
            np.tile(RAW.render_visible(number), (4, 4, 1)) if enough else RAW.render_visible(number)
        )

    cameras.cameras["visible"] = make_growing_image
    error = get_error_line("record", tmp_path, *cameras.arguments, preexec_fn=limit_file_size)
    assert "cannot write" in error and not list(tmp_path.glob("*/.*"))
    assert_lossless(tmp_path, 5)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_float_frames_come_back_exactly(tmp_path, channels):
    image = np.random.default_rng(0).normal(20, 50, (12, 16, channels)).astype("f4")
    recorder = Recorder(tmp_path, FrameCounter())
    for modality in MODALITIES:
        recorder.add_frame(modality, Frame(image.squeeze(), 0, 0))
    recorder.close()
    recorder.join()
    (pair,) = open_recording(tmp_path)
    assert np.array_equal(pair.thermal.image, image[..., :3].squeeze())


def test_the_recording_format_is_pinned_and_a_newer_one_refused(tmp_path):
    write_image(tmp_path / "visible/000007_1700000000000000000ns.png", RAW.render_visible(0))
    write_image(tmp_path / "thermal/000002_1700000000004000000ns.png", RAW.render_thermal(0))
    (tmp_path / "crossband-recording.json").write_text('{"version": 1}')
    (pair,) = open_recording(tmp_path)
    assert (pair.visible.number, pair.thermal.number, pair.skew_ns) == (7, 2, 4_000_000)
    (tmp_path / "crossband-recording.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(CrossbandError, match="newer release"):
        open_recording(tmp_path)


def test_probe_reports_depth_repeats_and_skew(cameras, tmp_path):
    cameras.cameras["thermal"] = lambda n: RAW.render_thermal(n - n % 3)
    cameras.clock_errors_ns["thermal"] = 7_000_000
    result = run_crossband("probe", *cameras.arguments, "--seconds", 1.5, cwd=tmp_path)
    visible, thermal, skew, _ = result.stdout.splitlines()
    assert "320x240 8-bit color" in visible and "are new" not in visible
    assert "320x240 16-bit gray" in thermal and "are new" in thermal
    assert "+7.0 ms" in skew and (tmp_path / "crossband-probe.png").exists()


def test_ctrl_c_saves_every_queued_frame_on_a_slow_disk(tmp_path):
    script = """
import pathlib, time
from crossband.cli.app import main
write_bytes = pathlib.Path.write_bytes
pathlib.Path.write_bytes = lambda *arguments: time.sleep(0.1) or write_bytes(*arguments)
main()"""
    command = [sys.executable, "-c", script, "record", tmp_path, "--threads", "1"]
    command += ["--visible", "simulated", "--thermal", "simulated"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as recorder:
        wait_until(lambda: count_saved_frames(tmp_path) > 3)
        recorder.send_signal(signal.SIGINT)
        log = recorder.stderr.read()
    assert recorder.returncode == 0 and "writing the queued frames" in log
    numbers = [pair.thermal.number for pair in open_recording(tmp_path)]
    assert len(numbers) > 9 and numbers == list(range(len(numbers)))
