"""No command writes over an input, and old outputs are replaced only by complete ones."""

import pytest
from processes import get_error_line, read_json_lines, run_crossband, wait_until
from synthetic_video import RIG, write_calibration, write_image, write_image_recording, write_video


def read_tree(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    write_image_recording(directory / "images", 2)
    (directory / "videos").mkdir()
    write_video(directory / "videos/visible.mkv", [RIG.render_visible(0)] * 2)
    write_video(directory / "videos/thermal.mkv", [RIG.render_thermal(0)] * 2)
    write_image(directory / "mask.png", RIG.render_thermal(0))
    write_calibration(directory / "calibration.yaml")
    (directory / "rig.yaml").write_text("visible: videos/visible.mkv\nthermal: videos/thermal.mkv")
    (directory / "link.yaml").symlink_to("rig.yaml")
    (directory / "hard-link.yaml").hardlink_to(directory / "rig.yaml")
    (directory / "weights.safetensors").write_text("weights")
    return directory


@pytest.mark.parametrize(
    "command",
    [
        "calibrate --config rig.yaml",
        "calibrate --config rig.yaml --output hard-link.yaml",
        "calibrate images --output new.yaml --overlay images/visible/0.png",
        "calibrate images --calibration calibration.yaml --output calibration.yaml",
        "run rig.yaml --output link.yaml",
        "replay --config rig.yaml --render videos/thermal.mkv",
        "replay videos --render videos/visible.mkv",
        "replay images --thermal-mask mask.png --output ./mask.png",
        "register images --output images",
        "register videos --output videos/thermal.mkv",
        "export dense --weights weights.safetensors --output weights.safetensors",
        "train dense images --from weights.safetensors --output weights.safetensors",
    ],
)
def test_an_input_is_never_replaced(directory, command):
    before = read_tree(directory)
    assert "this command reads it" in get_error_line(*command.split(), "--overwrite", cwd=directory)
    assert read_tree(directory) == before


def test_an_output_beside_a_recordings_files_can_be_replaced(tmp_path):
    (output := write_image_recording(tmp_path, 1) / "out.jsonl").write_text("old")
    assert run_crossband("replay", tmp_path, "--output", output, "--overwrite").returncode == 0
    assert len(read_json_lines(output)) == 1


def test_an_interrupted_replay_keeps_all_old_outputs(tmp_path, start_daemon):
    (outputs := tmp_path / "outputs").mkdir()
    (outputs / "out.jsonl").write_text("old")
    before = read_tree(outputs)
    arguments = "--output", outputs / "out.jsonl", "--render", outputs / "out.mp4", "--overwrite"
    daemon = start_daemon("replay", "--visible", "simulated", "--thermal", "simulated", *arguments)
    daemon.wait_for_matches()
    daemon.process.terminate()
    assert wait_until(daemon.process.poll) == 143 and "kept the old" in daemon.log
    assert read_tree(outputs) == before
