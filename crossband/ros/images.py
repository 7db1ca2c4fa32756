"""sensor_msgs images, from rclpy or rosbags alike, as arrays in OpenCV's channel order.

OpenCV itself is imported only for Bayer, YUV and compressed images.
"""

import re
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossband.errors import CrossbandError
from crossband.limits import check_frame_size, check_opencv_size_error

RAW, COMPRESSED = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"

_CHANNELS = {"mono": 1, "rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4}
# OpenCV names a Bayer pattern by its second row, and ROS by its first.
_BAYER = {"bayer_rggb": "BG", "bayer_bggr": "RG", "bayer_gbrg": "GR", "bayer_grbg": "GB"}
_PACKED_YUV = {"yuv422": "UYVY", "uyvy": "UYVY", "yuv422_yuy2": "YUY2", "yuyv": "YUY2"}
# The chroma subsampling, and the order of U and V.
_SEMIPLANAR_YUV = {"nv12": (2, "UV"), "nv21": (2, "VU"), "nv24": (1, "UV"), "nv42": (1, "VU")}
_DEPTH_HEADER_BYTES = 12  # what compressed_depth_image_transport puts before its PNG


def get_timestamp_ns(message: Any) -> int:
    return int(message.header.stamp.sec) * 1_000_000_000 + int(message.header.stamp.nanosec)


def to_image(message: Any, keep_yuyv: bool = False) -> NDArray[Any]:
    """Decodes an Image or a CompressedImage to gray, BGR or BGRA, at its own bit depth.

    With `keep_yuyv`, a YUYV image stays (H, W, 2), as some thermal cameras send counts that way.
    """
    if hasattr(message, "format"):
        return _decode_compressed(message)
    return np.require(_decode_raw(message, keep_yuyv), requirements="W")  # a view is read-only


def _decode_raw(message: Any, keep_yuyv: bool) -> NDArray[Any]:
    encoding = message.encoding.strip().lower()
    if encoding in _PACKED_YUV:
        packed = _unpack_pixels(message, "u1", 2)
        if keep_yuyv and _PACKED_YUV[encoding] == "YUY2":
            return packed
        return _convert_color(packed, f"YUV2BGR_{_PACKED_YUV[encoding]}")
    if encoding in _SEMIPLANAR_YUV:
        return _decode_semiplanar(message, *_SEMIPLANAR_YUV[encoding])
    if generic := re.fullmatch(r"(8u|8s|16u|16s|32s|32f|64f)c([134]?)", encoding):
        type_code = generic[1][-1].replace("s", "i") + str(int(generic[1][:-1]) // 8)
        image = _unpack_pixels(message, type_code, int(generic[2] or 1))
        return image if type_code[0] == "u" else image.astype(np.float32)
    named = re.fullmatch(r"([a-z_]+)(8|16)", encoding)
    if not named or named[1] not in _CHANNELS | _BAYER:
        raise CrossbandError(f"images encoded as {message.encoding[:40]!r} are not supported")
    image = _unpack_pixels(message, f"u{int(named[2]) // 8}", _CHANNELS.get(named[1], 1))
    return _convert_to_bgr(image, named[1])


def _unpack_pixels(message: Any, type_code: str, channels: int) -> NDArray[Any]:
    """Returns the pixels without row padding, in native byte order."""
    width, height = int(message.width), int(message.height)
    check_frame_size(width, height, "an image")
    dtype = np.dtype((">" if message.is_bigendian else "<") + type_code)
    data, row_bytes = np.frombuffer(message.data, np.uint8), width * channels * dtype.itemsize
    # Some drivers leave the step at 0, or count it in pixels.
    step = row_bytes if len(data) == height * row_bytes else int(message.step)
    if not 0 < row_bytes <= step or not 0 < height * step <= len(data):
        raise CrossbandError(
            f"{len(data)} bytes do not make a {width}x{height} {message.encoding} image "
            f"with a step of {message.step}"
        )
    rows = np.ascontiguousarray(data[: height * step].reshape(height, step)[:, :row_bytes])
    shape = (height, width, channels) if channels > 1 else (height, width)
    return rows.view(dtype).astype(type_code, copy=False).reshape(shape)


def _decode_semiplanar(message: Any, subsampling: int, order: str) -> NDArray[Any]:
    """A plane of luma precedes one of interleaved chroma."""
    width, height, data = int(message.width), int(message.height), np.frombuffer(message.data, "u1")
    check_frame_size(width, height, "an image")
    # Drivers disagree on whether `step` covers the chroma, so the data's length gives the stride.
    row_count = height + 2 * height // subsampling**2
    stride = len(data) // max(row_count, 1)
    if not 0 < width <= stride or not height or len(data) % row_count or height % subsampling:
        raise CrossbandError(
            f"{len(data)} bytes do not make a {width}x{height} {message.encoding} image"
        )
    rows = data.reshape(row_count, stride)
    if subsampling == 2:
        return _convert_color(rows[:, :width], "YUV2BGR_NV12" if order == "UV" else "YUV2BGR_NV21")
    # OpenCV converts video-range YUV only when it is subsampled, so every other chroma is used.
    chroma = rows[height:].reshape(height, stride, 2)[:, :width:2, :: 1 if order == "UV" else -1]
    packed = np.dstack([rows[:height, :width], chroma.reshape(height, -1)[:, :width]])
    return _convert_color(packed, "YUV2BGR_YUY2")


def _decode_compressed(message: Any) -> NDArray[Any]:
    """The format is "jpeg", or image_transport's "rgb8; jpeg compressed bgr8"."""
    import cv2

    format_name, data = message.format.lower(), np.frombuffer(message.data, np.uint8)
    if "compresseddepth" in format_name:
        data = data[_DEPTH_HEADER_BYTES:]
    name = f"an image compressed as {message.format[:60]!r}"
    try:
        image = cv2.imdecode(data, cv2.IMREAD_UNCHANGED)
    except cv2.error as error:
        check_opencv_size_error(error, name)
        image = None
    if image is None:
        raise CrossbandError(f"{name} cannot be decoded")
    check_frame_size(image.shape[1], image.shape[0], name)
    if image.ndim == 2:
        return _convert_to_bgr(image, format_name[:10]) if format_name[:10] in _BAYER else image
    return _convert_to_bgr(image, "rgb") if "compressed rgb" in format_name else image


def _convert_to_bgr(image: NDArray[Any], layout: str) -> NDArray[Any]:
    if layout in _BAYER:
        return _convert_color(image, f"Bayer{_BAYER[layout]}2BGR")
    if layout.startswith("rgb") and "cv2" in sys.modules:  # several times as fast
        return _convert_color(image, "RGBA2BGRA" if image.shape[2] == 4 else "RGB2BGR")
    if layout.startswith("rgb"):
        swapped = image.copy()
        swapped[..., 0], swapped[..., 2] = image[..., 2], image[..., 0]
        return swapped
    return image


def _convert_color(image: NDArray[Any], conversion: str) -> NDArray[Any]:
    import cv2

    try:
        return cv2.cvtColor(image, getattr(cv2, f"COLOR_{conversion}"))
    except cv2.error:
        height, width = image.shape[:2]
        raise CrossbandError(
            f"a {width}x{height} image cannot be converted with {conversion}"
        ) from None
