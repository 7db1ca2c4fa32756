import cv2
import numpy as np
import pytest
from bags import THERMAL, VISIBLE, make_image_message, write_bag
from sensor_frames import make_counts, make_preview, make_telemetry, pack_as_yuyv
from synthetic_video import RIG, write_image, write_video

from crossband.daemon.sources.recordings.base import Playback
from crossband.daemon.sources.recordings.opening import open_recording
from crossband.daemon.sources.sensor_layouts import SensorDecoder

LEPTON, BOSON, INFIRAY = make_counts(160, 120), make_counts(640, 512), make_counts(256, 192)
PREVIEW = make_preview(256, 192)
FRAMES = {
    "lepton footer": (np.vstack([LEPTON, make_telemetry(160, 2)]), LEPTON),
    "lepton header": (np.vstack([make_telemetry(160, 2), LEPTON]), LEPTON),
    "boson header": (np.pad(BOSON, ((2, 0), (0, 0))), BOSON),
    "boson footer": (np.pad(BOSON, ((0, 2), (0, 0))), BOSON),
    "stacked": (pack_as_yuyv(PREVIEW, INFIRAY), INFIRAY),
    "stacked as 16-bit": (np.vstack([PREVIEW, INFIRAY]), INFIRAY),
    "stacked, rows below": (pack_as_yuyv(PREVIEW, INFIRAY, make_telemetry(256, 2)), INFIRAY),
    "stacked, rows between": (pack_as_yuyv(PREVIEW, make_telemetry(256, 2), INFIRAY), INFIRAY),
    "counts, rows below": (pack_as_yuyv(INFIRAY, make_telemetry(256, 4)), INFIRAY),
    "duo": (
        pack_as_yuyv(INFIRAY.reshape(96, 512), make_telemetry(512, 4), make_preview(512, 384)),
        INFIRAY,
    ),
    "swapped bytes": (BOSON.byteswap(), BOSON),
    "swapped bytes, low contrast": ((BOSON // 10 + 7000).byteswap(), BOSON // 10 + 7000),
}


@pytest.mark.parametrize("name", FRAMES)
def test_bags_and_files_give_the_same_counts_as_live_cameras(tmp_path, name):
    frame, expected = FRAMES[name]
    message = make_image_message(frame, "yuyv" if frame.ndim == 3 else None, 1)
    entries = [
        (VISIBLE, 1, make_image_message(RIG.render_visible(0), None, 1)),
        (THERMAL, 1, message),
    ]
    recordings = [open_recording(write_bag(tmp_path / "bag", entries))]
    if frame.ndim == 2:
        for path in (
            write_image(tmp_path / "a.png", frame),
            write_video(tmp_path / "a.mkv", [frame]),
        ):
            recordings.append(open_recording(None, path, path))
    assert np.array_equal(SensorDecoder(True).extract_image(frame), expected)
    for (pair,) in recordings:
        assert pair.thermal.image.dtype == np.uint16
        assert np.array_equal(pair.thermal.image, expected)


def add_dead_pixels(counts):
    counts = counts.copy()
    counts[::30, ::40] = 65535
    return counts


@pytest.mark.parametrize(
    "image",
    [
        make_counts(256, 384),
        cv2.resize(RIG.render_visible(0), (256, 384)),
        RIG.render_thermal(0).astype(np.uint16) << 8,
        RIG.render_thermal(0).astype(np.uint16) * 257,
        RIG.render_thermal(0).astype(np.uint16),
        add_dead_pixels(LEPTON // 40 + 7000),
        make_telemetry(64, 64),
        np.full((8, 8), 7000, np.uint16),
    ],
)
def test_ordinary_images_are_unchanged(image):
    assert np.array_equal(SensorDecoder(True).extract_image(image), image)


def test_a_plain_camera_keeps_every_row(tmp_path):
    path = write_image(tmp_path / "a.png", FRAMES["lepton footer"][0])
    (pair,) = open_recording(None, path, path, Playback(is_raw_thermal=False))
    assert pair.thermal.size == (160, 122)
