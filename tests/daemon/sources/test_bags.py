import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest
from bags import (
    START_NS,
    STEP_NS,
    THERMAL,
    VISIBLE,
    make_compressed_message,
    make_header,
    make_image_message,
    write_bag,
    write_rig_bag,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from mcap.writer import Writer
from processes import get_error_line, read_json_lines, run_crossband, wait_until
from synthetic_video import RIG, compute_precision

from crossband import CrossbandError, load_calibration
from crossband.cli.commands.train import DatasetSettings, open_samples
from crossband.daemon.sources.recordings.base import Playback
from crossband.daemon.sources.recordings.opening import open_recording

STORAGE_FORMATS = [
    "ros1",
    "ros1-lz4",
    "sqlite3",
    "sqlite3-message",
    "mcap",
    "mcap-storage",
    "mcap-file",
]
SMALL = replace(RIG, visible_size=(160, 120), thermal_size=(160, 120), thermal_bits=16)
RNG = np.random.default_rng(0)
BGRA = RNG.integers(0, 256, (6, 8, 4), np.uint8)
BGR, GRAY, COUNTS = BGRA[..., :3], BGRA[..., 0], RNG.integers(0, 2**16, (6, 8), np.uint16)


def find_storage_file(bag):
    return bag if bag.is_file() else next(f for f in bag.iterdir() if f.suffix != ".yaml")


def read_until_error(recording):
    pairs = []
    with pytest.raises(CrossbandError) as error:
        pairs.extend(recording)
    return pairs, str(error.value)


def assert_frames_equal_rig(pairs):
    for number, pair in enumerate(pairs):
        assert np.array_equal(pair.visible.image, SMALL.render_visible(number))
        assert np.array_equal(pair.thermal.image, SMALL.render_thermal(number))


def write_bag_with_timestamps(path, visible_ms, thermal_ms):
    """Image n is filled with n, and recorded at frame n's time."""
    entries = [
        (
            topic,
            START_NS + n * STEP_NS,
            make_image_message(np.full((4, 4), n, np.uint8), None, ms * 10**6),
        )
        for topic, timestamps in ((VISIBLE, visible_ms), (THERMAL, thermal_ms))
        for n, ms in enumerate(timestamps)
    ]
    return write_bag(path / "bag", entries)


def read_pixel_values(recording):
    return [(pair.visible.image[0, 0], pair.thermal.image[0, 0]) for pair in recording]


@pytest.mark.parametrize("storage", [*STORAGE_FORMATS, "ros1-bz2"])
def test_every_storage_is_paired_on_header_timestamps(tmp_path, storage):
    pairs = list(open_recording(write_rig_bag(tmp_path / "drive", SMALL, 6, storage)))
    assert [pair.visible.time_ns for pair in pairs] == [START_NS + n * STEP_NS for n in range(6)]
    assert {pair.skew_ns for pair in pairs} == {10**6}
    assert_frames_equal_rig(pairs)


@pytest.mark.parametrize("storage", ["sqlite3", "mcap", "sqlite3-file"])
def test_a_storage_file_opens_by_itself(tmp_path, storage):
    file = find_storage_file(write_rig_bag(tmp_path / "drive", SMALL, 3, storage))
    assert len(list(open_recording(file, VISIBLE.lstrip("/"), THERMAL))) == 3


def test_a_killed_reader_leaves_no_unpacked_copy(tmp_path):
    bag, temporary_directory = (
        write_rig_bag(tmp_path / "drive", SMALL, 2, "sqlite3-file"),
        tmp_path / "tmp",
    )
    temporary_directory.mkdir()
    script = f"""
import os; from crossband.daemon.sources.recordings.opening import open_recording
recording = open_recording({str(bag)!r}); os._exit(len(os.listdir({str(temporary_directory)!r})))"""
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"TMPDIR": temporary_directory}
    )
    assert result.returncode == 1
    wait_until(lambda: not any(temporary_directory.iterdir()))


def test_a_bag_without_definitions_opens(tmp_path):
    bag = write_rig_bag(tmp_path / "drive", SMALL, 3, "sqlite3")
    with closing(sqlite3.connect(find_storage_file(bag))) as database, database:
        database.execute("DELETE FROM message_definitions")
    assert len(list(open_recording(bag))) == 3


@pytest.mark.parametrize("storage", STORAGE_FORMATS)
def test_a_truncated_bag_yields_its_complete_pairs_then_raises(tmp_path, storage):
    bag = write_rig_bag(tmp_path / "drive", SMALL, 20, storage)
    content = find_storage_file(bag).read_bytes()
    find_storage_file(bag).write_bytes(content[: len(content) * 3 // 5])
    pairs, error = read_until_error(open_recording(bag))
    assert 8 <= len(pairs) <= 12 and "truncated" in error
    assert_frames_equal_rig(pairs)


def test_split_files_play_in_order_without_their_metadata(tmp_path):
    (tmp_path / "drive").mkdir()
    for part in (9, 10):
        image = make_image_message(np.full((4, 4), part, np.uint8), None, part * STEP_NS)
        entries = [(topic, part * STEP_NS, image) for topic in (VISIBLE, THERMAL)]
        file = find_storage_file(write_bag(tmp_path / str(part), entries, "sqlite3-message"))
        file.rename(tmp_path / f"drive/drive_{part}.db3")
    assert read_pixel_values(open_recording(tmp_path / "drive")) == [(9, 9), (10, 10)]


def test_a_killed_recorder_s_write_ahead_log_is_read(tmp_path):
    bag = write_rig_bag(tmp_path / "drive", SMALL, 2, "sqlite3")
    with closing(sqlite3.connect(find_storage_file(bag), isolation_level=None)) as recorder:
        rows = recorder.execute("SELECT * FROM messages").fetchall()
        recorder.executescript("DELETE FROM messages; PRAGMA journal_mode = WAL")
        recorder.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", rows)
        shutil.copytree(bag, tmp_path / "killed", ignore=shutil.ignore_patterns("*.yaml"))
    pairs, error = read_until_error(open_recording(tmp_path / "killed"))
    assert len(pairs) == 2 and "never closed" in error


def test_an_unfinished_ros1_chunk_is_read(tmp_path):
    bag = write_rig_bag(tmp_path / "drive", SMALL, 3, "ros1")
    content = bytearray(bag.read_bytes())
    chunk = content.index(b"compression=none") - 16  # two lengths and the op field come first
    size_at = chunk + 4 + int.from_bytes(content[chunk : chunk + 4], "little")
    end = size_at + 4 + int.from_bytes(content[size_at : size_at + 4], "little")
    content[size_at : size_at + 4] = bytes(4)  # as the recorder leaves it until the chunk is full
    bag.with_suffix(".bag.active").write_bytes(content[:end])
    assert len(read_until_error(open_recording(bag.with_suffix(".bag.active")))[0]) == 3


@pytest.mark.parametrize("storage", ["ros1", "sqlite3", "mcap"])
def test_damage_anywhere_gives_pairs_or_a_clear_error(tmp_path, storage):
    tiny = replace(SMALL, visible_size=(16, 12), thermal_size=(16, 12))
    file = find_storage_file(write_rig_bag(tmp_path / "drive", tiny, 3, storage))
    content = file.read_bytes()

    @settings(max_examples=25)
    @given(st.randoms(use_true_random=False), st.booleans())
    def check_damaged_bag(random, is_truncated):
        damaged = bytearray(
            content[: random.randrange(1, len(content))] if is_truncated else content
        )
        for _ in range(20):
            damaged[random.randrange(len(damaged))] = random.randrange(256)
        file.write_bytes(damaged)
        with suppress(CrossbandError):
            assert all(pair.thermal.image.size for pair in open_recording(file))

    check_damaged_bag()


@pytest.mark.parametrize(
    ("topics", "given", "expected"),
    [
        (["/cam", "/boson/image"], {}, (0, 1)),
        (["/ir/image", "/rgb/image", "/rgb/image/compressed", "/rgb/depth/image"], {}, (1, 0)),
        (["/cam0", "/cam1/deep"], {}, (0, 1)),
        (["/cam0", "/cam1"], {"visible": "/cam1"}, (1, 0)),
        (["/left", "/right", "/lwir"], {"visible": "/right"}, (1, 2)),
        (["/left", "/right", "/lwir"], {}, None),
        (["/cam0", "/cam1"], {}, None),
        (["/first/image", "/mirror/image"], {}, None),
        (["/color/image", "/depth/deep"], {}, None),
        (["/thermal"], {}, None),
        (["/cam", "/thermal"], {"thermal": "/thermla"}, None),
    ],
)
def test_topics_are_picked_when_unambiguous_and_else_listed(tmp_path, topics, given, expected):
    images = [
        np.full((4, 4), n, "u2" if "deep" in topic else "u1") for n, topic in enumerate(topics)
    ]
    entries = [
        (topic, 1, make_image_message(image, None, 1))
        for topic, image in zip(topics, images, strict=True)
    ]
    bag = write_bag(tmp_path / "bag", [*entries, ("/chatter", 1, make_header(1))])
    if expected:
        assert read_pixel_values(open_recording(bag, **given)) == [expected]
    else:
        with pytest.raises(CrossbandError) as error:
            open_recording(bag, **given)
        assert all(f"{topic} (1 images)" in str(error.value) for topic in topics)


@pytest.mark.parametrize("thermal_ms", [[0, 0, 0], [7, 7, 7], [90_000, 90_040, 90_080]])
def test_unusable_timestamps_fall_back_to_recording_times(tmp_path, thermal_ms):
    bag = write_bag_with_timestamps(tmp_path, [1000, 1040, 1080], thermal_ms)
    assert read_pixel_values(open_recording(bag)) == [(0, 0), (1, 1), (2, 2)]


def test_unequal_rates_reordering_and_an_outlier_timestamp(tmp_path):
    bag = write_bag_with_timestamps(
        tmp_path, [40, 120, 80, 10**9, *range(200, 600, 40)], [81, 199, 321, 439]
    )
    recording = open_recording(bag)
    assert read_pixel_values(recording) == [(2, 0), (4, 1), (7, 2), (10, 3)]
    assert recording.counter.get_drop_counts("visible") == {"unpaired": 10}


def test_streams_that_never_overlap_raise_unless_an_offset_is_given(tmp_path):
    bag = write_bag_with_timestamps(tmp_path, [1000, 1040], [2000, 2040])
    assert "--thermal-offset-ms" in read_until_error(open_recording(bag))[1]
    assert (
        len(read_pixel_values(open_recording(bag, playback=Playback(thermal_offset_ns=-(10**9)))))
        == 2
    )


def test_a_corrupt_image_is_skipped_and_an_unknown_encoding_is_named(tmp_path):
    times = [n * STEP_NS for n in (1, 2, 3)]
    entries = [(THERMAL, t, make_compressed_message(COUNTS, "png", t)) for t in times]
    entries[1][2].data = entries[1][2].data[:20]
    entries += [(VISIBLE, t, make_image_message(BGR, None, t)) for t in times] + [
        ("/odd", 1, make_image_message(GRAY, "y12"))
    ]
    bag = write_bag(tmp_path / "bag", entries)
    recording = open_recording(bag, VISIBLE, THERMAL)
    assert [pair.thermal.number for pair in recording] == [0, 2]
    assert recording.counter.get_drop_counts("thermal") == {"corrupt": 1}
    with pytest.raises(CrossbandError, match="/odd: images encoded as 'y12' are not supported"):
        open_recording(bag, "/odd", THERMAL)


def test_files_that_are_not_bags_are_refused(tmp_path):
    (tmp_path / "notes.bag").write_text("shopping list")
    assert "not a ROS bag" in get_error_line("replay", tmp_path / "notes.bag")
    with (tmp_path / "other.mcap").open("wb") as file:
        (writer := Writer(file)).start(profile="ros1")
        writer.finish()
    with pytest.raises(CrossbandError, match="not of ROS 2 messages"):
        open_recording(tmp_path / "other.mcap")


@pytest.mark.parametrize("arguments", [["x.bag"], ["--visible", "simulated", "--output", "x.mcap"]])
def test_the_missing_extra_is_named(tmp_path, arguments):
    (tmp_path / "x.bag").touch()
    script = "import sys; sys.modules['rosbags'] = None; from crossband.cli.app import main; main()"
    command = [sys.executable, "-c", script, "replay", "--thermal", "simulated", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (
        result.returncode and result.stderr.count("\n") == 1 and "crossband[ros]" in result.stderr
    )


def test_replay_of_a_truncated_bag_writes_its_matches_then_fails(tmp_path):
    bag, output = write_rig_bag(tmp_path / "drive", RIG, 10, "ros1"), tmp_path / "out.jsonl"
    bag.write_bytes(bag.read_bytes()[:2_000_000])
    topics = "--visible", VISIBLE, "--thermal", THERMAL
    assert "truncated" in get_error_line("replay", bag, *topics, "--output", output)
    lines = read_json_lines(output)
    assert len(lines) >= 4 and all(compute_precision(RIG, line) > 0.8 for line in lines)


def test_calibrate_and_train_take_bags_even_truncated(tmp_path):
    rig = replace(RIG, thermal_zoom=1.3, thermal_roll=4)
    bag = write_rig_bag(tmp_path / "drive", rig, 20, topics=("/cam0", "/cam1"))
    find_storage_file(bag).write_bytes(find_storage_file(bag).read_bytes()[:-100])
    topics, file = ("--visible", "/cam0", "--thermal", "/cam1"), tmp_path / "rig.yaml"
    result = run_crossband("calibrate", bag, *topics, "--output", file)
    assert result.returncode == 0 and "truncated" in result.stderr, result.stderr
    assert load_calibration(file).distance_to(rig.get_calibration()) < 4  # parallax is up to 5 px
    settings = DatasetSettings(data=[bag], visible="/cam0", thermal="/cam1", calibration=file)
    with open_samples(settings) as samples:  # all that `train` reads
        assert len(samples) == 20 and samples[19].load().shape[2] == 4
