import json
import struct

import av
import cv2
import numpy as np
import pytest
from synthetic_video import RIG, write_image, write_video

from crossband import CrossbandError
from crossband.daemon.sources.pair_source import PlaybackSource
from crossband.daemon.sources.recordings.base import Playback
from crossband.daemon.sources.recordings.opening import is_recording_file, open_recording
from crossband.daemon.sources.video_decoding import FrameConverter


def make_tagged_image(tag):
    return np.full((16, 16), tag * 10, np.uint8)


def write_tagged_images(root, files):
    """Each file's pixels hold its tag, so that a pair shows which files it came from."""
    for name, tag in files.items():
        write_image(root / name, make_tagged_image(tag))
    return root


def read_tags(recording):
    return [
        tuple(round(frame.image.mean() / 10) for frame in (pair.visible, pair.thermal))
        for pair in recording
    ]


LAYOUTS = {
    "kaist": ("images/set00/V000/visible/I{:05}.jpg", "images/set00/V000/lwir/I{:05}.png"),
    "llvip": ("visible/train/01{:04}.jpg", "infrared/train/01{:04}.jpg"),
    "msrs": ("test/vi/{:05}D.png", "test/ir/{:05}D.png"),
    "m3fd": ("Vis/{}.PNG", "Ir/{}.PNG"),
    "lasher": ("boy/visible/v{:03}.jpg", "boy/infrared/i{:03}.jpg"),
    "rgbt234": ("car/visible/{:05}v.jpg", "car/infrared/{:05}i.jpg"),
    "flir adas": ("val/RGB/FLIR_{:05}.jpg", "val/thermal_8_bit/FLIR_{:05}.jpeg"),
    "epfl": ("country/{:04}_rgb.tiff", "country/{:04}_nir.tiff"),
    "unpadded": ("VISIBLE/frame{}.png", "Thermal/Frame{}.png"),
    "unix times": ("visible/17000000{:02}.010.png", "thermal/17000000{:02}.02.png"),
    "dji": ("DJI_202403051015{0:02}_{0:04}_W.JPG", "DJI_202403051015{0:02}_{0:04}_T.JPG"),
    "dji without times": ("100MEDIA/DJI_{:04}_W.JPG", "100MEDIA/DJI_{:04}_T.JPG"),
    "dates": ("visible/20251006_1036{:02}_100.jpg", "thermal/20251006_1036{:02}_130.png"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_data_set_layouts_pair_by_name_despite_gaps_and_stray_files(tmp_path, layout):
    visible, thermal = LAYOUTS[layout]
    write_tagged_images(tmp_path, {visible.format(n): n for n in (1, 2, 3, 9, 10, 11)})
    write_tagged_images(tmp_path, {thermal.format(n): n for n in (1, 3, 4, 9, 10, 11, 12)})
    for stray in ("Thumbs.db", "notes.txt", ".DS_Store", "._1.png"):
        (tmp_path / visible).with_name(stray).write_text("not an image")
    recording = open_recording(tmp_path)
    assert read_tags(recording) == [(n, n) for n in (1, 3, 9, 10, 11)]
    assert recording.counter.get_drop_counts("visible") == {"unpaired": 1}
    assert recording.counter.get_drop_counts("thermal") == {"unpaired": 2}


@pytest.mark.parametrize("level", ["", "set06", "set06/V001"])
def test_kaist_opens_at_any_level_and_takes_time_from_the_frame_number(tmp_path, level):
    for camera in ("visible", "lwir"):
        write_tagged_images(tmp_path, {f"set06/V001/{camera}/I{n:05}.jpg": 1 for n in (19, 39)})
    frames = [pair.thermal for pair in open_recording(tmp_path / level)]
    assert [(f.number, f.time_ns) for f in frames] == [(19, 950_000_000), (39, 1_950_000_000)]


def test_flir_adas_holds_its_thermal_frames_twice(tmp_path):
    write_tagged_images(
        tmp_path, {"RGB/a.jpg": 1, "thermal_8_bit/a.jpeg": 2, "thermal_16_bit/a.tiff": 3}
    )
    assert read_tags(open_recording(tmp_path)) == [(1, 2)]


def test_position_pairs_only_when_names_say_nothing_and_counts_agree(tmp_path):
    write_tagged_images(tmp_path, {f"visible/IMG_{n + 700}.png": n for n in (1, 2)})
    write_tagged_images(tmp_path, {f"thermal/FLIR{n + 40}.png": n for n in (1, 2)})
    assert read_tags(open_recording(tmp_path)) == [(1, 1), (2, 2)]
    write_tagged_images(tmp_path, {"thermal/FLIR43.png": 3})
    with pytest.raises(CrossbandError, match="2 visible and 3 thermal"):
        open_recording(tmp_path)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["visible/1.png", "thermal/1.png", "nir/1.png"], "nir and thermal could each be"),
        (["visible/1.png", "visible/1.jpg", "thermal/1.png"], "name the same frame"),
        (["left/1.png", "right/1.png"], "found no visible and thermal"),
        (["visible/1.png", "thermal/2.png"], "none share a name"),
        (["visible/1700000000.png", "thermal/1700009000.png"], "none share a name"),
    ],
)
def test_an_ambiguous_directory_gets_its_cause(tmp_path, files, cause):
    with pytest.raises(CrossbandError, match=cause):
        open_recording(write_tagged_images(tmp_path, dict.fromkeys(files, 1)))


def test_a_time_offset_shifts_which_images_pair(tmp_path):
    for camera in ("visible", "lwir"):
        write_tagged_images(tmp_path, {f"{camera}/I{n:05}.png": n for n in range(4)})
    recording = open_recording(tmp_path, playback=Playback(thermal_offset_ns=50_000_000))
    assert read_tags(recording) == [(1, 0), (2, 1), (3, 2)]


def test_exif_rotation_is_applied_and_16_bits_are_kept(tmp_path):
    counts = np.arange(30_000, 30_512, dtype=np.uint16).reshape(32, 16)
    turn_clockwise = b"Exif\0\0MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x112, 3, 1, 6, 0, 0)
    jpeg = cv2.imencode(".jpg", np.repeat([[255] * 16 + [0] * 16], 16, 0).astype(np.uint8))[1]
    segment = b"\xff\xe1" + struct.pack(">H", len(turn_clockwise) + 2) + turn_clockwise
    (tmp_path / "v.jpg").write_bytes(jpeg[:2].tobytes() + segment + jpeg[2:].tobytes())
    (pair,) = open_recording(None, tmp_path / "v.jpg", write_image(tmp_path / "t.png", counts))
    assert pair.visible.size == (16, 32) and pair.visible.image[:16].min() > 250
    assert np.array_equal(pair.thermal.image, counts)


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_a_corrupt_image_is_skipped_and_counted(tmp_path, suffix, kept_fraction):
    write_tagged_images(
        tmp_path,
        {f"{modality}/{n}{suffix}": n for modality in ("visible", "thermal") for n in range(3)},
    )
    damaged = write_image(tmp_path / f"thermal/1{suffix}", RIG.render_thermal(0))
    damaged.write_bytes(damaged.read_bytes()[: int(kept_fraction * damaged.stat().st_size)])
    recording = open_recording(tmp_path)
    assert read_tags(recording) == [(0, 0), (2, 2)]
    assert recording.counter.get_drop_counts("thermal") == {"corrupt": 1}
    with pytest.raises(CrossbandError, match=f"cannot decode .*1{suffix}"):
        list(open_recording(None, tmp_path / f"visible/1{suffix}", damaged))


def test_videos_at_unequal_rates_pair_on_their_timestamps(tmp_path):
    write_video(tmp_path / "visible.mkv", [make_tagged_image(n) for n in range(12)])
    images = [make_tagged_image(n) for n in range(3)]
    write_video(tmp_path / "thermal.mkv", images, times_ms=[85, 201, 317])
    recording = open_recording(tmp_path)
    assert read_tags(recording) == [(2, 0), (5, 1), (8, 2)]
    assert recording.counter.get_drop_counts("visible") == {"unpaired": 9}
    assert [pair.skew_ns for pair in recording] == [5_000_000, 1_000_000, -3_000_000]


def test_videos_with_unrelated_clocks_start_together(tmp_path):
    images = [make_tagged_image(n) for n in range(3)]
    write_video(tmp_path / "visible.mkv", images)
    write_video(tmp_path / "thermal.mkv", images, times_ms=[90_000, 90_040, 90_080])
    assert read_tags(open_recording(tmp_path)) == [(0, 0), (1, 1), (2, 2)]


def test_16_bit_video_is_read_exactly(tmp_path):
    counts = np.random.default_rng(0).integers(0, 65536, (16, 18), np.uint16)
    write_video(tmp_path / "visible.mkv", [make_tagged_image(1)])
    write_video(tmp_path / "thermal.mkv", [counts])
    (pair,) = open_recording(tmp_path)
    assert np.array_equal(pair.thermal.image, counts)


@pytest.fixture(scope="module")
def clip():
    return [RIG.render_visible(number) for number in range(30)]


@pytest.mark.parametrize(
    ("suffix", "codec"), [(".mp4", "libx264"), (".mkv", "ffv1"), (".avi", "mjpeg")]
)
def test_a_truncated_video_gives_what_it_holds_and_then_an_error(tmp_path, clip, suffix, codec):
    complete = write_video(
        tmp_path / f"visible{suffix}", clip, codec, None, {"movflags": "faststart"}
    )
    assert len(list(open_recording(None, complete, complete))) == 30
    (tmp_path / f"thermal{suffix}").write_bytes(
        complete.read_bytes()[: -complete.stat().st_size // 4]
    )
    pairs = []
    with pytest.raises(CrossbandError, match=f"thermal{suffix} is truncated"):
        pairs.extend(open_recording(tmp_path))
    assert 0 < len(pairs) < 30


def test_a_video_cut_before_its_index_is_refused(tmp_path, clip):
    video = write_video(tmp_path / "cut.mp4", clip, "libx264")
    video.write_bytes(video.read_bytes()[:4000])
    with pytest.raises(CrossbandError, match=r"cut\.mp4: it is truncated"):
        open_recording(None, video, video)


def test_a_corrupt_frame_in_a_video_is_skipped_and_the_rest_stay_in_step(tmp_path, clip):
    data = write_video(tmp_path / "visible.avi", clip, "mjpeg").read_bytes()
    start = data.index(b"\xff\xd8", len(data) // 2)
    (tmp_path / "thermal.avi").write_bytes(data[:start] + bytes(1000) + data[start + 1000 :])
    recording = open_recording(tmp_path)
    pairs = list(recording)
    assert len(pairs) == 29 and recording.counter.get_drop_counts("thermal") == {"corrupt": 1}
    assert all(np.array_equal(pair.visible.image, pair.thermal.image) for pair in pairs)
    assert all(pair.visible.number == pair.thermal.number for pair in pairs)


def test_real_recordings_open(real_data):
    assert open_recording(real_data / "test/kaist").length == 7
    assert len(list(open_recording(real_data / "video/stairs"))) == 151
    assert open_recording(real_data / "rigs/flir-16bit")[0].thermal.image.dtype == np.uint16


NANOSECONDS = [5_000_000 + index * 83_333_333 for index in range(12)]
SECONDS = [1696588577 + index * 0.05 for index in range(12)]
NAME_SERIES = {
    "unpadded ns": [[f"1696588577_{ns + skew}" for ns in NANOSECONDS] for skew in (0, 6_000_000)],
    "unpadded ns after a dot": [
        [f"1696588577.{ns + skew}" for ns in NANOSECONDS] for skew in (0, 7)
    ],
    "unpadded ms": [[f"20231006_103617_{80 * n + skew}" for n in range(12)] for skew in (5, 9)],
    "printed floats": [[f"{round(time + skew, 3)}" for time in SECONDS] for skew in (0, 0.004)],
    "session and counter": [[f"20231006_103617_{n + 1}" for n in range(12)]] * 2,
    "counter in each second": [[f"20231006_10361{n // 11}_{n % 11}" for n in range(12)]] * 2,
    "relative seconds": [[f"{n * 0.05 + skew:g}" for n in range(12)] for skew in (0, 0.002)],
    "scene and frame": [[f"1.{n + 1}" for n in range(12)]] * 2,
    "camera prefix": [[f"cam{k}_{time + k / 300:.3f}" for time in SECONDS] for k in (0, 1)],
    "prefixed counters": [[f"{prefix}{n}" for n in range(12)] for prefix in "vi"],
}


@pytest.mark.parametrize("strays", [[], ["mask"], ["mask2", "Mask_old"]])
@pytest.mark.parametrize("series", NAME_SERIES)
def test_names_pair_and_play_in_time_order_despite_strays(tmp_path, series, strays):
    for modality, stems in zip(("visible", "thermal"), NAME_SERIES[series], strict=True):
        names = [f"{modality}/{stem}.png" for stem in stems + strays]
        write_tagged_images(tmp_path, {name: tag for tag, name in enumerate(names)})
    recording = open_recording(tmp_path)
    assert read_tags(recording) == [(n, n) for n in range(12)]
    assert (np.diff([pair.visible.time_ns for pair in recording]) > 0).all()


def test_a_pair_with_an_unusual_name_is_not_lost(tmp_path):
    for modality in ("visible", "thermal"):
        write_tagged_images(tmp_path, {f"{modality}/{n}.png": n for n in range(3)})
        write_tagged_images(tmp_path, {f"{modality}/car.png": 3})
    assert read_tags(open_recording(tmp_path)) == [(n, n) for n in range(4)]


@pytest.mark.parametrize("directories", [("visible", "thermal"), ("DCIM/DJI_001", "DCIM/DJI_001")])
@pytest.mark.parametrize(
    "seconds", [([10, 11, 12, 13], [11, 12, 13, 14]), ([10, 10, 11, 11], [10, 11, 11, 12])]
)
def test_dji_shots_pair_by_their_counter(tmp_path, directories, seconds):
    for shot, (visible, thermal) in enumerate(zip(*seconds, strict=True), 1):
        names = {
            f"{directories[0]}/DJI_202403051015{visible}_{shot:04}_W_point{shot}.JPG": shot,
            f"{directories[0]}/DJI_202403051015{visible}_{shot:04}_Z_point{shot}.JPG": 9,
            f"{directories[1]}/DJI_202403051015{thermal}_{shot:04}_T_point{shot}.JPG": shot,
        }
        write_tagged_images(tmp_path, names)
    assert read_tags(open_recording(tmp_path)) == [(shot, shot) for shot in range(1, 5)]


def test_flir_adas_2_pairs_by_its_map(tmp_path):
    partners = {
        f"video-{visible}-frame-{n:06}-x{9 - n}ir.jpg": f"video-{thermal}-frame-{n + 5:06}-7{n}.jpg"
        for visible, thermal in (("aB3", "Zz1"), ("Kk2", "Cd4"))
        for n in (1, 2)
    }
    directories = tmp_path / "video_rgb_test/data", tmp_path / "video_thermal_test/data"
    for directory, names in zip(directories, (partners, partners.values()), strict=True):
        write_tagged_images(directory, {name: tag for tag, name in enumerate([*names, "x.jpg"])})
    (tmp_path / "rgb_to_thermal_vid_map.json").write_text(json.dumps(partners), "utf-8-sig")
    for recording in (open_recording(tmp_path), open_recording(None, *directories)):
        assert read_tags(recording) == [(n, n) for n in range(4)]
        assert recording.counter.get_drop_counts("thermal") == {"unpaired": 1}
        frames = [(pair.sequence, pair.visible.number) for pair in recording]
        assert frames == [("aB3", 1), ("aB3", 2), ("Kk2", 1), ("Kk2", 2)]


@pytest.mark.parametrize("kind", ["images", "videos"])
def test_a_new_time_offset_takes_effect_at_a_fixed_pair(tmp_path, kind):
    for modality in ("visible", "thermal"):
        if kind == "videos":
            write_video(tmp_path / f"{modality}.mkv", [make_tagged_image(n) for n in range(10)])
        else:
            write_tagged_images(tmp_path, {f"{modality}/{n}.png": n for n in range(10)})
    with PlaybackSource(open_recording(tmp_path)) as source:
        pairs = [source.get_pair()]
        source.set_time_offset(36_000_000, from_index=1)
        pairs += source
    assert read_tags(pairs) == [(n, n) for n in range(5)] + [(n + 1, n) for n in range(5, 9)]
    assert [pair.time_offset_ns for pair in pairs] == [0] * 5 + [36_000_000] * 4
    assert max(abs(pair.skew_ns) for pair in pairs) <= 4_000_000


def test_a_video_title_in_a_legacy_encoding_is_ignored(tmp_path):
    path = tmp_path / "visible.avi"
    with av.open(str(path), "w", metadata_encoding="latin-1") as container:
        container.metadata["title"] = "Stra\xdfe"
        stream = container.add_stream("mjpeg", 25, width=16, height=16, pix_fmt="yuvj420p")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(make_tagged_image(5), "gray")))
    assert b"Stra\xdfe" in path.read_bytes()
    assert read_tags(open_recording(None, path, path)) == [(5, 5)]


def test_only_the_files_that_a_recording_reads_belong_to_it(tmp_path):
    names = "visible/1.png", "thermal/1.png", "rig-overlay.png"
    write_tagged_images(tmp_path, dict.fromkeys(names, 1))
    assert [is_recording_file(tmp_path, tmp_path / name) for name in names] == [True, True, False]
    assert is_recording_file(tmp_path / "visible", tmp_path / names[0])
    assert not is_recording_file(tmp_path / "visible", tmp_path / "visible/rig.yaml")


@pytest.mark.parametrize("tag", ["color_primaries", "color_trc", "colorspace"])
def test_a_reserved_color_tag_is_ignored(tag):
    frame = av.VideoFrame.from_ndarray(np.full((24, 16), 128, np.uint8), "yuv420p")
    setattr(frame, tag, 3)
    assert np.allclose(FrameConverter(1).to_image(frame), 130, atol=2)


def test_a_large_video_is_decoded_in_order_on_several_threads(tmp_path):
    images = [np.full((1008, 1008), 10 * tag, np.uint8) for tag in range(6)]
    path = write_video(tmp_path / "large.mp4", images, "mpeg4")
    assert read_tags(open_recording(None, path, path, Playback(threads=2))) == [
        (n, n) for n in range(6)
    ]
