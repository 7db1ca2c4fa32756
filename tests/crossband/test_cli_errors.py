"""Usage errors end in one line that names the cause."""

import pytest
from processes import get_error_line, run_crossband
from synthetic_video import RIG, write_image_recording, write_video

VIDEOS = "--visible v.mkv --thermal t.mkv"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("errors")
    write_image_recording(directory / "walk", 1)
    write_video(directory / "v.mkv", [RIG.render_visible(0)] * 2)
    write_video(directory / "t.mkv", [RIG.render_thermal(0)] * 2)
    return directory


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run walk", "use `crossband replay`"),
        ("run v.mkv", "use `crossband replay`"),
        ("run --visible simulated --thermal t.mkv", "simulated for each"),
        ("replay --visible 0 --thermal 2", "use `crossband run`"),
        ("replay walk --output out.mp4", "--render"),
        ("replay walk --output -", "/dev/stdout"),
        ("replay walk --output walk/visible", "reads it"),
        ("replay walk --output out --thermal-mask 0,0,320,240", "hides all"),
        (f"replay {VIDEOS} --output out --thermal-offset-ms 9000", "--max-skew-ms"),
        (f"record new {VIDEOS} --seconds 0", "--seconds"),
        (f"probe {VIDEOS} --picture absent/a.png", "cannot write absent/a.png"),
        ("demo --output absent/a.png", "cannot write absent/a.png"),
        ("export dense --output walk --overwrite", "not a file"),
        ("keys v.mkv/key", "error: v.mkv: "),
    ],
)
def test_an_error_names_its_cause_and_creates_no_file(directory, command, expected):
    before = set(directory.iterdir())
    assert expected in get_error_line(*command.split(), cwd=directory)
    assert set(directory.iterdir()) == before


def test_one_recording_as_both_cameras_logs_a_warning(directory):
    command = "replay --visible v.mkv --thermal ./v.mkv --output /dev/stdout"
    result = run_crossband(*command.split(), cwd=directory)
    assert "warning: --visible and --thermal are the same" in result.stderr
    assert len(result.stdout.splitlines()) == 2
