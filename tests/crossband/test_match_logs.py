"""`read_matches`, on new and old files of both formats."""

from dataclasses import replace

import pytest
from messages import COMPLETE_MATCHES, MATCHES, PAIR, assert_messages_equal
from processes import ROOT

from crossband import CrossbandError, read_matches
from crossband.daemon.outputs.files import JsonLinesFile
from crossband.daemon.outputs.mcap_output import McapFile
from crossband.match_logs import encode_json_line

FORMATS = {"matches.jsonl": JsonLinesFile, "matches.mcap": McapFile}
EMPTY_MATCHES = replace(
    COMPLETE_MATCHES,
    **{
        name: getattr(COMPLETE_MATCHES, name)[:0]
        for name in ("visible_xy", "thermal_xy", "score", "track_id", "sigma_px", "position_xyz")
    },
)


def write_log(path, messages):
    file = FORMATS[path.name](path)
    for message in messages:
        file.write(message, PAIR)
    file.close()
    return path


@pytest.mark.parametrize("name", FORMATS)
def test_every_field_round_trips(tmp_path, name):
    messages = [COMPLETE_MATCHES, MATCHES, EMPTY_MATCHES]
    for actual, expected in zip(
        read_matches(write_log(tmp_path / name, messages)), messages, strict=True
    ):
        assert_messages_equal(actual, expected)


def test_version_1_files_are_read():
    (from_json,) = read_matches(ROOT / "tests/golden/matches.v1.jsonl")
    assert_messages_equal(from_json, MATCHES)
    (from_mcap,) = read_matches(ROOT / "tests/golden/matches.v1.mcap")
    assert_messages_equal(from_mcap, replace(MATCHES, clock="recording", sent_ns=0))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_saved_on_windows_is_read(tmp_path, encoding):
    text = encode_json_line(MATCHES).decode() * 2 + "\n"
    (tmp_path / "log").write_text(text, encoding, newline="\r\n")
    assert [message.seq for message in read_matches(tmp_path / "log")] == [41, 41]


@pytest.mark.parametrize("name", FORMATS)
def test_a_truncated_log_gives_its_first_pairs_and_then_an_error(tmp_path, name):
    path = write_log(tmp_path / name, [replace(COMPLETE_MATCHES, seq=seq) for seq in range(60)])
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10 + 7])
    seqs = []
    with pytest.raises(CrossbandError, match=name):
        seqs.extend(message.seq for message in read_matches(path))
    assert len(seqs) > 10 and seqs == list(range(len(seqs)))


@pytest.mark.parametrize(
    ("content", "expected"),
    [("homography: []", "line 1"), ("[1]", "no schema"), ('{"schema": 2}', "upgrade")],
)
def test_another_kind_of_file_is_rejected(tmp_path, content, expected):
    (tmp_path / "log").write_text(content)
    with pytest.raises(CrossbandError, match=expected):
        next(read_matches(tmp_path / "log"))
