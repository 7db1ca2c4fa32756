import logging
from pathlib import Path

import pytest
from processes import get_error_line, run_crossband
from synthetic_video import write_image_recording

from crossband import CrossbandError
from crossband.daemon.config import read_config
from crossband.daemon.logs import set_up_logging
from crossband.daemon.settings import ReplaySettings


def write_and_read_config(directory, text):
    (directory / "rig.yaml").write_text(text, encoding="utf-8")
    return read_config(directory / "rig.yaml")


def test_values_are_converted_and_paths_are_relative_to_the_file(tmp_path):
    text = """\ufeff
    visible: 0
    thermal: clips/thermal.mp4
    rig: 010
    search-radius: 32
    threshold: 1e-1
    metrics: off
    pin_calibration: yes
    calibration: rig-calibration.yaml
    visible_size: [1280, 720]
    thermal_mask: [[0, 0, 80, 20], logo.png]
    """
    assert write_and_read_config(tmp_path, text) == {
        "visible": "0",
        "thermal": str(tmp_path / "clips/thermal.mp4"),
        "rig": "010",
        "search_radius": 32,
        "threshold": 0.1,
        "metrics": "off",
        "pin_calibration": True,
        "calibration": tmp_path / "rig-calibration.yaml",
        "visible_size": "1280,720",
        "thermal_mask": ["0,0,80,20", str(tmp_path / "logo.png")],
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("scorer: sift", "scorer: Input should be"),
        ("threshold: 0,5", "threshold"),
        ("rig: my rig", "--rig must be"),
        ("rate: .nan", "rate"),
        ("threads: 0", "--threads must be 1 to"),
        ("scorer: cae\nscorer: dense", "repeats 'scorer'"),
        ("search-radius: 1\nsearch_radius: 2", "given twice"),
        ("- visible", "key: value"),
        ("homography: []", "use --calibration"),
        ("visible: [", "not valid YAML"),
    ],
)
def test_an_invalid_config_names_the_cause(tmp_path, text, expected):
    with pytest.raises(CrossbandError, match=f"rig.yaml: .*{expected}"):
        write_and_read_config(tmp_path, text)


def test_a_url_under_the_wrong_key_is_not_echoed_with_its_password(tmp_path):
    with pytest.raises(CrossbandError, match="thermal_camera") as error:
        write_and_read_config(
            tmp_path, "thermal_camera: rtsp://administrator:hunter2-and-many-more-words@camera/1"
        )
    assert "hunter2" not in str(error.value)


def test_a_flag_overrides_the_file(tmp_path):
    write_and_read_config(tmp_path, "visible: from-file\nthermal: from-file")
    assert "from-file" in get_error_line("run", tmp_path / "rig.yaml")
    assert "from-flag" in get_error_line("run", tmp_path / "rig.yaml", "--visible", "from-flag")


def test_every_setting_is_a_flag_and_is_documented():
    usage = run_crossband("replay", "--help").stdout
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    for name in ReplaySettings.list_fields("is_config_key"):
        assert ReplaySettings.get_flag(name) in usage and f"`{name}`" in page


def test_logs_are_rate_limited_and_stay_on_one_line(capsys, monkeypatch):
    logger = logging.getLogger("crossband")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    set_up_logging()
    for number in range(100):
        logger.warning("skipping %s", f"a\n{number}.png")
    assert capsys.readouterr().err.splitlines() == [
        f"warning: skipping a\\n{n}.png" for n in range(10)
    ]


@pytest.mark.parametrize("command", ["train dense", "evaluate dense", "bench", "calibrate"])
def test_commands_take_the_options_that_their_errors_name(command):
    usage = run_crossband(*command.split(), "--help").stdout
    flags = "--working-distance", "--calibration-direction", "--max-skew-ms", "--thermal-offset-ms"
    assert [flag for flag in (*flags, "--threads", "--config") if flag not in usage] == []


@pytest.mark.parametrize("line", ["weights: absent.safetensors", "device: absent"])
def test_calibrate_uses_the_weights_and_device_of_the_config(tmp_path, line):
    (tmp_path / "config.yaml").write_text(line)
    recording = write_image_recording(tmp_path / "recording", 1)
    assert "absent" in get_error_line(
        "calibrate", recording, "--config", "config.yaml", cwd=tmp_path
    )
