"""Image conversions, exposure tests and drawing that the whole project shares."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from crossband.destinations import check_output_path
from crossband.documents import write_atomic
from crossband.errors import CrossbandError
from crossband.frames import Image

DisplayImage = NDArray[np.uint8]  # (H, W, 3) BGR

_PANEL_HEIGHT = 480
_JPEG_QUALITY = 85
_DARK_LEVEL = 16 / 255  # of white
_NO_DATA_GAP = 4  # times the range of the other values
_BLANK_RANGE = 8  # 8-bit levels


def to_grayscale(image: Image) -> Image:
    """Converts to (H, W) in the image's own units: uint8, uint16 or finite float32."""
    if image.dtype not in (np.uint8, np.uint16):
        image = fill_missing_values(image)
    if image.shape[2:] in ((3,), (4,)):
        return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    return image.reshape(image.shape[:2])


def fill_missing_values(image: Image) -> NDArray[np.float32]:
    """Returns a float32 copy with the median in place of NaN, infinities and no-data values.

    A no-data value, such as -9999, is an extreme that lies far outside the range of all others.
    """
    with np.errstate(over="ignore"):
        values = image.astype(np.float32)
    is_valid = np.isfinite(values)
    low, high = _find_extremes(values, is_valid)
    inner_low, inner_high = _find_extremes(values, (values > low) & (values < high))
    if max_gap := _NO_DATA_GAP * (inner_high - inner_low):
        if inner_low - low > max_gap:
            is_valid &= values > low
        if high - inner_high > max_gap:
            is_valid &= values < high
    if not is_valid.all():
        values[~is_valid] = np.median(values[is_valid]) if is_valid.any() else 0
    return values


def _find_extremes(values: NDArray[np.float32], mask: NDArray[np.bool_]) -> tuple[float, float]:
    """Returns the minimum and maximum under `mask`; zeros if it is empty."""
    rows = len(values)
    return cv2.minMaxLoc(values.reshape(rows, -1), mask.reshape(rows, -1).view(np.uint8))[:2]


def compute_intensity_range(image: Image) -> tuple[float, float]:
    """Returns the black level and the span up to white: percentiles unless the image is 8-bit."""
    if image.dtype == np.uint8:
        return 0, 255
    low, high = np.percentile(image[::4, ::4], (0.1, 99.9)).tolist()
    return low, high - low or 1


def to_uint8(image: Image) -> NDArray[np.uint8]:
    """Scales the intensity range of a finite image to 0..255."""
    if image.dtype == np.uint8:
        return image
    low, span = compute_intensity_range(image)
    return np.rint((image - np.float32(low)) * (255 / span)).clip(0, 255).astype(np.uint8)


def is_dark(visible: Image) -> bool:
    """Whether 95% of a visible image is near black."""
    # 16-bit images may use only 10 of their bits.
    white = 1.0 if visible.dtype.kind == "f" else 255 if visible.itemsize == 1 else 1023
    return bool(np.percentile(_subsample_gray(visible), 95) < _DARK_LEVEL * white)


def is_blank(image: Image) -> bool:
    """Whether an image is constant, to within a video codec's noise if it is 8-bit."""
    value_range = np.ptp(_subsample_gray(image))
    return bool(value_range < _BLANK_RANGE if image.dtype == np.uint8 else value_range == 0)


def _subsample_gray(image: Image) -> Image:
    step = max(1, len(image) // 48)
    return to_grayscale(image[::step, ::step])


def to_display_image(image: Image) -> DisplayImage:
    """Converts to 8-bit BGR; any other depth is scaled between percentiles."""
    if image.dtype != np.uint8:
        image = image if image.dtype == np.uint16 else fill_missing_values(image)
        low, high = np.percentile(image[::4, ::4], (1, 99)).tolist()
        scale = 255 / max(high - low, 1e-6)
        image = cv2.addWeighted(image, scale, image, 0, -low * scale, dtype=cv2.CV_8U)
    bgr = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR) if image.ndim == 2 else image[..., :3]
    return np.ascontiguousarray(bgr, np.uint8)


def fit_size(size: tuple[int, int], box: tuple[int, int]) -> tuple[int, int]:
    """Returns the largest size inside `box` that has the aspect ratio of `size`."""
    scale = min(box[0] / size[0], box[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def resize_for_display(image: Image, size: tuple[int, int]) -> DisplayImage:
    """Averages four samples a pixel: INTER_AREA takes ten times as long on a 4K frame."""
    if image.dtype not in (np.uint8, np.uint16):  # before interpolation spreads no-data values
        image = fill_missing_values(image)
    if image.shape[1] > 1.5 * size[0]:
        image = cv2.resize(image, (2 * size[0], 2 * size[1]))
    return to_display_image(cv2.resize(image, size))


def encode_jpeg(image: Image, max_side: int | None = None) -> bytes:
    height, width = image.shape[:2]
    if max_side and max(width, height) > max_side:
        image = resize_for_display(image, fit_size((width, height), (max_side, max_side)))
    elif image.dtype != np.uint8:
        image = to_display_image(image)
    return cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY))[1].tobytes()


def decode_jpeg(data: bytes) -> DisplayImage:
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR) if data else None
    if image is None:
        raise CrossbandError(f"{len(data)} bytes are not a JPEG image")
    return np.asarray(image, np.uint8)


def sample_values(image: Image, xy: NDArray[np.float32]) -> NDArray[np.float32]:
    """Returns the gray value of the pixel at each of (N, 2) points, in the image's own units."""
    x, y = np.rint(xy).clip(0, np.subtract(image.shape[1::-1], 1)).astype(int).T
    values = image[y, x]
    return (to_grayscale(values[None])[0] if values.ndim > 1 and len(xy) else values).astype("<f4")


def draw_side_by_side(
    visible: Image,
    thermal: Image,
    visible_xy: NDArray[np.float32] | None = None,
    thermal_xy: NDArray[np.float32] | None = None,
) -> DisplayImage:
    """Draws both images at one height, and each match as a circle of one color in both."""
    return np.hstack([_draw_panel(visible, visible_xy), _draw_panel(thermal, thermal_xy)])


def check_image_output_path(path: Path) -> None:
    check_output_path(path, overwrite=False, advice="remove it or choose another name")
    if not cv2.haveImageWriter(path.name):
        raise CrossbandError(f"{path} must end in .png or .jpg")


def save_image(path: Path, image: DisplayImage) -> None:
    write_atomic(path, cv2.imencode(path.suffix, image)[1].tobytes())


def _draw_panel(image: Image, points: NDArray[np.float32] | None) -> DisplayImage:
    scale = _PANEL_HEIGHT / image.shape[0]
    size = max(1, round(image.shape[1] * scale)), _PANEL_HEIGHT
    panel = resize_for_display(image, size)
    for index, point in enumerate(() if points is None else (points + 0.5) * scale - 0.5):
        hsv = np.array([[[index * 47 % 180, 230, 255]]], np.uint8)
        color = cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR).ravel().tolist()
        cv2.circle(panel, np.rint(point).astype(int).tolist(), 3, color, 1, cv2.LINE_AA)
    return np.asarray(panel, np.uint8)
