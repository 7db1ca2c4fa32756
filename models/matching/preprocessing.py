"""Validates decoded images, and reduces a thermal one to its sensor's intensities."""

from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from crossband.errors import CrossbandError
from crossband.frames import Image
from crossband.images import to_grayscale
from crossband.limits import check_frame_size
from crossband.models.matching.config import DEFAULT_CONFIG

# The palettes whose luminance is not monotonic. Others, such as ironbow, need no inversion.
RAINBOW_PALETTES = (cv2.COLORMAP_JET, cv2.COLORMAP_RAINBOW, cv2.COLORMAP_TURBO)
_NEIGHBORS = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], np.uint8)


def validate_image(image: object, modality: str) -> Image:
    if not isinstance(image, np.ndarray):
        hint = "; did reading the file fail?" if image is None else ""
        raise CrossbandError(f"the {modality} image is {type(image).__name__}, not an array{hint}")
    if image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,), (4,)) or not image.size:
        raise CrossbandError(
            f"the {modality} image has shape {image.shape}, not (height, width) "
            "with 1, 3 or 4 channels last"
        )
    if image.dtype.kind not in "uif":
        raise CrossbandError(f"the {modality} image holds {image.dtype}, not numbers")
    check_frame_size(image.shape[1], image.shape[0], f"the {modality} image")
    return image


def preprocess_thermal(image: Image) -> Image:
    """As `to_grayscale`, with a rainbow palette inverted and dead pixels repaired."""
    is_color = image.dtype == np.uint8 and image.shape[2:] in ((3,), (4,))
    palette = _detect_palette(image) if is_color else None
    if palette is None:
        return _repair_dead_pixels(to_grayscale(image))
    colors = cv2.cvtColor(image, cv2.COLOR_BGR2BGR565).view(np.uint16)[..., 0]
    return _repair_dead_pixels(_build_inverse_palette(palette).take(colors))


def _repair_dead_pixels(gray: Image) -> Image:
    if gray.dtype == np.uint8:  # isolated pixels only: thin lines may be real, or drawn
        expected = cv2.min(cv2.max(gray, cv2.erode(gray, _NEIGHBORS)), cv2.dilate(gray, _NEIGHBORS))
    else:
        expected = cv2.medianBlur(gray, 3)
    deviation = cv2.absdiff(gray, expected)
    limit = min(DEFAULT_CONFIG.dead_pixel_ratio * cv2.mean(deviation)[0], deviation.max())
    is_dead = deviation > deviation.dtype.type(limit)
    return cv2.copyTo(expected, is_dead.view(np.uint8), gray.copy())


def _detect_palette(bgr: NDArray[np.uint8]) -> int | None:
    tolerance = DEFAULT_CONFIG.palette_tolerance
    colors = bgr[:: len(bgr) // 12 + 1, :: bgr.shape[1] // 12 + 1, :3].reshape(-1, 3)
    if np.ptp(colors, axis=1).max() < tolerance:
        return None
    error, palette = min(
        (np.percentile(_compute_squared_distances(colors, palette).min(axis=1), 90), palette)
        for palette in RAINBOW_PALETTES
    )
    return palette if error <= tolerance**2 else None


@cache
def _build_inverse_palette(palette: int) -> NDArray[np.uint8]:
    """The nearest palette index for each of the 65,536 BGR565 colors."""
    packed = np.arange(2**16, dtype=np.uint16).view(np.uint8).reshape(256, 256, 2)
    colors = cv2.cvtColor(packed, cv2.COLOR_BGR5652BGR) | np.array([4, 2, 4], np.uint8)
    indices = [_compute_squared_distances(row, palette).argmin(axis=1) for row in colors]
    return np.concatenate(indices).astype(np.uint8)


def _compute_squared_distances(colors: NDArray, palette: int) -> NDArray[np.float32]:
    """(N, 256) from (N, 3) colors to the palette's entries."""
    entries = cv2.applyColorMap(np.arange(256, dtype=np.uint8), palette).reshape(-1, 3)
    first, second = colors.astype(np.float32), entries.astype(np.float32)
    return (first**2).sum(axis=1)[:, None] - 2 * first @ second.T + (second**2).sum(axis=1)
