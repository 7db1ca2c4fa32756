"""The largest input that is accepted."""

from crossband.errors import CrossbandError

MAX_FRAME_PIXELS = 50_000_000
MAX_FRAME_SIDE = 32_766  # the most that OpenCV can warp
MAX_FRAME_BYTES = 160 * 2**20  # an image file or a pushed frame
MAX_MESSAGE_BYTES = 16 * 2**20  # anything that the daemon publishes
FRAME_SIZE_LIMIT = f"{MAX_FRAME_PIXELS:,} pixels a frame or {MAX_FRAME_SIDE:,} a side"


def check_frame_size(width: int, height: int, name: str) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise CrossbandError(
            f"{name} is {width}x{height}, over the limit of {MAX_FRAME_PIXELS:,} pixels a frame"
        )
    if max(width, height) > MAX_FRAME_SIDE:
        raise CrossbandError(
            f"{name} is {width}x{height}, over the limit of {MAX_FRAME_SIDE:,} pixels a side"
        )


def check_opencv_size_error(error: Exception, name: str) -> None:
    """Raises if `error` is OpenCV's refusal of an image header that exceeds these limits."""
    if "CV_IO_MAX_IMAGE" in str(error):
        raise CrossbandError(f"{name} is over the limit of {FRAME_SIZE_LIMIT}") from None
