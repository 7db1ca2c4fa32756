import os
import resource
import shutil
import signal
import socket
import subprocess
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from processes import (
    CROSSBAND,
    count_unaccounted_frames,
    find_free_endpoint,
    find_free_port,
    get_error_line,
    read_json_lines,
    run_crossband,
)
from synthetic_video import (
    RIG,
    compute_precision,
    write_calibration,
    write_image,
    write_image_recording,
    write_video,
)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return write_image_recording(tmp_path_factory.mktemp("recording"), 12)


def run_replay(directory, *arguments):
    result = run_crossband("replay", *arguments, "--output", directory / "out.jsonl", "--overwrite")
    assert result.returncode == 0, result.stderr
    return read_json_lines(directory / "out.jsonl"), result.stderr


def test_a_subscriber_gets_every_pair_and_two_replays_agree(recording, tmp_path, start_daemon):
    daemon = start_daemon("replay", recording, "--wait-for-subscriber", "--rig", "mast")
    messages = list(daemon.subscriber)
    assert [(m.rig, m.seq, m.visible_frame) for m in messages] == [
        ("mast", n, n) for n in range(12)
    ]
    assert all(len(m.score) > 30 and compute_precision(RIG, vars(m)) > 0.85 for m in messages)
    status = daemon.subscriber.status
    assert (status.state, status.last_seq, daemon.subscriber.lost) == ("finished", 11, 0)
    assert status.matches == len(messages[-1].score) and status.alignment["time_offset_ns"] == 0
    assert all(m.calibration.id == m.calibration_id and m.position_xyz is None for m in messages)
    assert len(np.intersect1d(messages[0].track_id, messages[-1].track_id)) > 20
    assert status.calibration["homography"] == np.eye(3).tolist()
    assert daemon.process.wait() == 0 and "12 pairs" in daemon.log

    lines, log = run_replay(tmp_path, recording)
    assert "publishing" not in log and "metrics" not in log
    for line, message in zip(lines, messages, strict=True):
        assert np.allclose(line["thermal_xy"], message.thermal_xy, atol=1e-4)
        assert line["track_id"] == message.track_id.tolist()
        assert np.allclose(line["sigma_px"], message.sigma_px, atol=1e-4)
        assert np.allclose(line["score"], message.score, atol=1e-4)


def test_a_replay_that_publishes_runs_in_real_time(tmp_path, start_daemon):
    times_ms = [0, 600, 1200]
    write_video(
        tmp_path / "visible.mkv", [RIG.render_visible(n) for n in range(3)], times_ms=times_ms
    )
    write_video(
        tmp_path / "thermal.mkv", [RIG.render_thermal(n) for n in range(3)], times_ms=times_ms
    )
    first, _, last = start_daemon("replay", tmp_path, "--wait-for-subscriber").subscriber
    assert last.sent_ns - (first.sent_ns - first.latency_ns) > 1.15e9


@pytest.mark.parametrize("calibrated", [True, False])
def test_cameras_of_other_sizes_and_views_match_in_original_pixels(tmp_path, calibrated):
    rig = replace(RIG, visible_size=(800, 600), thermal_zoom=1.3, thermal_roll=4, thermal_bits=16)
    arguments = ["--calibration", write_calibration(tmp_path / "rig.yaml", rig)] * calibrated
    lines, log = run_replay(
        tmp_path, write_image_recording(tmp_path / "frames", 4, rig), *arguments
    )
    assert [line["visible_size"] for line in lines] == [[800, 600]] * 4
    assert len(lines[-1]["score"]) > 30 and compute_precision(rig, lines[-1]) > 0.85
    assert calibrated or "crossband calibrate" in log


def test_pairs_without_matches_report_the_reason(tmp_path, start_daemon):
    noise = np.random.default_rng(0).integers(0, 256, (2, 240, 320), np.uint8)
    black = np.zeros_like(noise[0])
    cases = [
        (noise[0], noise[1], "no_matches"),
        (RIG.render_visible(0), replace(RIG, seed=5).render_thermal(400)[::-1], "no_matches"),
        (RIG.render_visible(50), black + 128, "no_matches"),
        (black, RIG.render_thermal(0), "dark"),
    ]
    for number, (visible, thermal, _) in enumerate(cases):
        write_image(tmp_path / f"visible/{number}.png", visible)
        write_image(tmp_path / f"thermal/{number}.png", thermal)
    arguments = "--calibration", write_calibration(tmp_path / "rig.yaml"), "--wait-for-subscriber"
    daemon = start_daemon("replay", tmp_path, "--rate", 0.1, *arguments)
    received = [daemon.wait_for_message(bool)]
    while not daemon.subscriber.finished:
        received.append(daemon.wait_for_message(bool))
    pairs = [(len(m.score), m.state) for m in received if m.kind == "matches"]
    assert pairs == [(0, state) for *_, state in cases]
    assert "no_matches" in {m.state for m in received if m.kind == "status"}


def test_corrupt_frames_are_reported_and_skipped(recording, tmp_path):
    damaged = shutil.copytree(recording, tmp_path / "damaged")
    (damaged / "thermal/3.png").write_text("not an image")
    (damaged / "thermal/5.png").unlink()
    write_image(damaged / "thermal/7.png", RIG.render_thermal(7)[::2, ::2])
    lines, log = run_replay(
        tmp_path, damaged, "--calibration", write_calibration(tmp_path / "rig.yaml")
    )
    states = {line["visible_frame"]: (line["state"], bool(line["score"])) for line in lines}
    expected_states = dict.fromkeys((0, 1, 2, 4, 6, 8, 9, 10, 11), ("ok", True))
    assert states == expected_states | {7: ("wrong_size", False)}
    assert "3.png" in log and "2 visible unpaired" in log and "1 thermal corrupt" in log


def test_rotation_crop_and_masks_leave_coordinates_original(tmp_path):
    write_image(
        tmp_path / "visible/0.png", np.pad(RIG.render_visible(0), ((0, 0), (50, 0), (0, 0)))
    )
    write_image(tmp_path / "thermal/0.png", np.rot90(RIG.render_thermal(0)[:, ::-1]))
    (tmp_path / "rig.yaml").write_text(
        "visible_crop: [50, 0, 320, 240]\nvisible_mask: [[50, 0, 100, 240]]\n"
        "thermal-rotation: 90\nthermal-flip: horizontal\n"
    )
    (line,), log = run_replay(tmp_path, tmp_path, "--config", tmp_path / "rig.yaml")
    visible_xy = np.array(line["visible_xy"]) - (50, 0)
    upright = line | {"visible_xy": visible_xy, "thermal_xy": np.array(line["thermal_xy"])[:, ::-1]}
    assert len(visible_xy) > 20 and visible_xy[:, 0].min() > 100
    assert compute_precision(RIG, upright) > 0.85 and "crossband calibrate" not in log


def test_a_truncated_video_fails_after_its_complete_frames(tmp_path):
    write_video(tmp_path / "visible.mkv", [RIG.render_visible(n) for n in range(10)])
    thermal = write_video(tmp_path / "thermal.mkv", [RIG.render_thermal(n) for n in range(10)])
    thermal.write_bytes(thermal.read_bytes()[: thermal.stat().st_size // 2])
    assert "thermal.mkv is truncated" in get_error_line(
        "replay", tmp_path, "--output", tmp_path / "o"
    )
    assert 3 <= len(read_json_lines(tmp_path / "o")) <= 5


def test_a_full_disk_leaves_complete_lines(recording, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    output = tmp_path / "out.jsonl"
    error = get_error_line("replay", recording, "--output", output, preexec_fn=limit_file_size)
    assert "cannot write" in error and 0 < len(read_json_lines(output)) < 12


def test_an_existing_output_is_kept_unless_there_is_something_to_replace_it(recording, tmp_path):
    output = tmp_path / "out.jsonl"
    output.write_text("user data\n")
    assert "--overwrite" in get_error_line("replay", recording, "--output", output)
    other = write_calibration(tmp_path / "rig.yaml", replace(RIG, thermal_size=(160, 120)))
    error = get_error_line(
        "replay", recording, "--output", output, "--overwrite", "--calibration", other
    )
    assert "160x120" in error and "320x240" in error
    assert output.read_text() == "user data\n"


@pytest.mark.parametrize(
    ("option", "content", "expected"),
    [
        ("--calibration", None, "No such file"),
        ("--calibration", "homography: [[1, 0, 0], [1, 0, 0], [0, 0, 1]]\n{sizes}", "singular"),
        ("--config", "serach_radius: 3", "unknown key 'serach_radius'; is it 'search_radius'?"),
        ("--weights", "not a checkpoint", "input"),
    ],
)
def test_an_invalid_file_gives_one_error_line_and_leaves_no_output(
    recording, tmp_path, option, content, expected
):
    if content:
        sizes = "visible_size: [320, 240]\nthermal_size: [320, 240]"
        (tmp_path / "input").write_text(content.format(sizes=sizes))
    output = tmp_path / "out.jsonl"
    assert expected in get_error_line(
        "replay", recording, option, tmp_path / "input", "--output", output
    )
    assert not output.exists()


def test_a_missing_recording_is_named(tmp_path):
    assert "absent" in get_error_line("replay", tmp_path / "absent")


@pytest.mark.parametrize("option", ["--publish", "--metrics"])
def test_a_port_in_use_is_named(recording, option):
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        address = "{}:{}".format(*occupied.getsockname())
        sockets = {"--publish": find_free_endpoint(), "--metrics": f"127.0.0.1:{find_free_port()}"}
        sockets[option] = f"tcp://{address}" if option == "--publish" else address
        error = get_error_line(
            "replay", recording, *(word for item in sockets.items() for word in item)
        )
    assert f"{address}: address already in use" in error


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_replay_fails_and_names_its_incomplete_output(
    tmp_path, start_daemon, number
):
    output = tmp_path / "out.jsonl"
    sources = "--visible", "simulated", "--thermal", "simulated"
    daemon = start_daemon("replay", *sources, "--output", output)
    daemon.wait_for_matches()
    daemon.process.send_signal(number)
    status = daemon.wait_for_status("finished")
    assert daemon.process.wait() == 128 + number and status.detail.startswith("error: interrupted")
    assert daemon.log.splitlines()[-1].endswith(f"incomplete output in {output}")
    assert read_json_lines(output)[-1]["seq"] == status.last_seq
    assert count_unaccounted_frames(status) == [0, 0]


def test_listen_prints_what_replay_writes(recording, tmp_path):
    endpoint, output = f"ipc://{tmp_path}/rig", tmp_path / "out.jsonl"
    command = [*CROSSBAND, "listen", endpoint, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as listener:
        arguments = "--publish", endpoint, "--wait-for-subscriber", "--rate", 0
        assert run_crossband("replay", recording, "--output", output, *arguments).returncode == 0
        assert listener.communicate(timeout=60)[0] == output.read_text()
    assert listener.returncode == 0


def test_the_demo_reports_its_true_error_and_saves_an_image(tmp_path):
    result = run_crossband("demo", "--seconds", 0.5, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split("true error ")[-1].split()[0]) < 1.5
    assert (tmp_path / "crossband-demo.png").stat().st_size > 10_000


@pytest.mark.parametrize("scorer", ["dense", "cae", "2chnet"])
def test_every_scorer_replays_kaist(real_data, tmp_path, scorer):
    lines, _ = run_replay(tmp_path, real_data / "kaist/set08", "--scorer", scorer)
    assert len(lines) == 2 and sum(len(line["score"]) for line in lines) > 100


def test_a_calibrations_time_offset_pairs_the_right_frames(tmp_path):
    rig = replace(RIG, time_offset=0.1)
    calibration = write_calibration(tmp_path / "rig.yaml", rig)
    lines, _ = run_replay(
        tmp_path, write_image_recording(tmp_path, 8, rig), "--calibration", calibration
    )
    frames = [(line["visible_frame"], line["thermal_frame"]) for line in lines]
    assert frames == [(n + 3, n) for n in range(5)]
    assert compute_precision(rig, lines[-1]) > 0.85


def test_the_time_offset_and_the_image_policy_are_reported(tmp_path, start_daemon):
    calibration = write_calibration(tmp_path / "rig.yaml", replace(RIG, time_offset=0.1))
    arguments = "--calibration", calibration, "--wait-for-subscriber", "--publish-images", "off"
    daemon = start_daemon("replay", write_image_recording(tmp_path, 8), *arguments, "--rate", 0.01)
    status = daemon.wait_for_status()
    assert (status.alignment["time_offset_ns"], status.publishes_images) == (10**8, False)
    assert daemon.get_metric("crossband_time_offset_seconds") == 0.1


def test_status_keeps_the_match_count_of_a_pair_that_is_seconds_old(recording, start_daemon):
    daemon = start_daemon("replay", recording, "--wait-for-subscriber", "--rate", 0.001)
    count = len(daemon.wait_for_matches().score)
    status = daemon.wait_for_message(lambda m: m.last_seq == 0 and not m.pairs_per_second)
    assert status.matches == count


def test_a_pinned_calibration_reports_drift_and_stays(tmp_path):
    rig = replace(RIG, bump=(32, 0), bump_at=0.2)  # a smaller one could be depth
    arguments = "--calibration", write_calibration(tmp_path / "rig.yaml"), "--pin-calibration"
    lines, _ = run_replay(tmp_path, write_image_recording(tmp_path, 60, rig), *arguments)
    assert {line["calibration_id"] for line in lines} == {RIG.get_calibration().id}
    assert (lines[0]["state"], lines[-1]["state"]) == ("ok", "drifted")


def test_a_terminal_gets_a_progress_line(recording, tmp_path):
    terminal, daemon_terminal = os.openpty()
    command = [*CROSSBAND, "replay", recording, "--output", tmp_path / "out"]
    with subprocess.Popen(command, stderr=daemon_terminal, env=os.environ | {"TERM": "xterm"}):
        os.close(daemon_terminal)
        output = b""
        with suppress(OSError):  # how Linux reports that the other end has closed
            while chunk := os.read(terminal, 4096):
                output += chunk
    os.close(terminal)
    assert b"/12" in output and b"pairs/s" in output and b"12 pairs in" in output
