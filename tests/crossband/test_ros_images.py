from dataclasses import replace

import cv2
import numpy as np
import pytest
from bags import (
    make_compressed_message,
    make_image_message,
)
from synthetic_video import RIG

from crossband import CrossbandError
from crossband.ros.images import to_image

RNG = np.random.default_rng(0)
BGRA = RNG.integers(0, 256, (6, 8, 4), np.uint8)
BGR, GRAY, COUNTS = BGRA[..., :3], BGRA[..., 0], RNG.integers(0, 2**16, (6, 8), np.uint16)


@pytest.mark.parametrize(
    ("encoding", "stored", "expected"),
    [
        ("bgr8", BGR, BGR),
        ("rgb8", BGR[..., ::-1], BGR),
        ("rgba8", BGRA[..., [2, 1, 0, 3]], BGRA),
        ("rgb16", BGR[..., ::-1].astype("u2") * 257, BGR.astype("u2") * 257),
        ("8UC3", BGR, BGR),
        ("mono8", GRAY, GRAY),
        ("mono16", COUNTS, COUNTS),
        ("16UC1", COUNTS, COUNTS),
        ("16SC1", COUNTS.view("i2"), COUNTS.view("i2").astype("f4")),
        ("32FC1", COUNTS / np.float32(8), COUNTS / np.float32(8)),
        ("64FC1", COUNTS / 8, COUNTS / np.float32(8)),
    ],
)
@pytest.mark.parametrize(("padding", "big_endian"), [(0, False), (3, True)])
def test_raw_images_honor_encoding_step_and_byte_order(
    encoding, stored, expected, padding, big_endian
):
    image = to_image(make_image_message(stored, encoding, padding=padding, big_endian=big_endian))
    assert image.dtype == expected.dtype and np.array_equal(image, expected)


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_bayer_images_keep_their_colors(pattern):
    levels = {"b": 10, "g": 100, "r": 200}
    mosaic = np.tile(np.uint8([levels[c] for c in pattern]).reshape(2, 2), (4, 4))
    for message in (
        make_image_message(mosaic, f"bayer_{pattern}8"),
        make_compressed_message(mosaic, f"bayer_{pattern}8; png"),
    ):
        assert (to_image(message) == (10, 100, 200)).all()


@pytest.mark.parametrize(
    ("encoding", "red"), [("yuv422", [90, 81, 240, 81]), ("yuv422_yuy2", [81, 90, 81, 240])]
)
def test_packed_yuv_keeps_its_colors(encoding, red):
    image = to_image(make_image_message(np.tile(np.uint8(red).reshape(2, 2), (4, 3, 1)), encoding))
    assert image.shape == (4, 6, 3) and np.allclose(image, (0, 0, 255), atol=2)


def test_compressed_images_keep_their_depth_and_colors():
    assert np.array_equal(
        to_image(make_compressed_message(COUNTS, "mono16; png compressed ")), COUNTS
    )
    assert np.array_equal(to_image(make_compressed_message(BGR, "rgb8; png compressed bgr8")), BGR)
    depth = make_compressed_message(COUNTS, "16UC1; compressedDepth png", prefix=bytes(12))
    assert np.array_equal(to_image(depth), COUNTS)
    assert (
        cv2.PSNR(
            to_image(make_compressed_message(RIG.render_visible(0), "jpeg")), RIG.render_visible(0)
        )
        > 25
    )


def test_images_with_inconsistent_headers_are_refused():
    with pytest.raises(CrossbandError, match="48 bytes do not make a 8x60"):
        to_image(replace(make_image_message(GRAY), height=60))
    with pytest.raises(CrossbandError, match="over the limit"):
        to_image(replace(make_image_message(GRAY), height=60_000, width=60_000))


@pytest.mark.parametrize("padding", [0, 8])
@pytest.mark.parametrize("encoding", ["nv12", "nv21", "nv24"])
def test_semiplanar_yuv_keeps_its_colors(encoding, padding):
    luma = np.repeat([81, 145], 4 * (6 + padding))  # red above green
    chroma = [[240, 90], [34, 54]] if encoding == "nv21" else [[90, 240], [54, 34]]
    chroma = np.repeat(chroma, (6 + padding) * (4 if encoding == "nv24" else 1), axis=0)
    data = np.concatenate([luma, chroma.ravel()]).astype(np.uint8)
    message = make_image_message(np.zeros((8, 6), np.uint8), encoding, padding=padding)
    image = to_image(replace(message, data=data))
    assert image.shape == (8, 6, 3)
    assert np.allclose(image[:4], (0, 0, 255), atol=2) and np.allclose(
        image[4:], (0, 255, 0), atol=2
    )
    with pytest.raises(CrossbandError, match="bytes do not make a 6x8"):
        to_image(message)
