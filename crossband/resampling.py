"""Image resampling in NumPy, or in OpenCV if the process has already imported it.

A subscriber needs no OpenCV, and the matcher's process gets its speed.
"""

import sys

import numpy as np
from numpy.typing import NDArray

from crossband.geometry import Size

_OPENCV_DTYPES = (np.uint8, np.uint16, np.int16, np.float32, np.float64)
_OPENCV_MAX_CHANNELS = 4
_ROWS_PER_CHUNK = 64  # bounds the temporary arrays of the NumPy path


def remap_image(image: NDArray, xy: NDArray[np.float32], nearest: bool = False) -> NDArray:
    """Sample (H, W, ...) `image` at finite (h, w, 2) positions, replicating its border."""
    shape = xy.shape[:2] + image.shape[2:]
    cv2 = sys.modules.get("cv2")
    if cv2 and image.dtype in _OPENCV_DTYPES and image[0, 0].size <= _OPENCV_MAX_CHANNELS:
        method = cv2.INTER_NEAREST if nearest else cv2.INTER_LINEAR
        return cv2.remap(image, xy, None, method, borderMode=cv2.BORDER_REPLICATE).reshape(shape)
    height, width = image.shape[:2]
    pixels, result = image.reshape(height * width, -1), np.empty(shape, image.dtype)
    for start in range(0, len(xy), _ROWS_PER_CHUNK):
        rows = slice(start, start + _ROWS_PER_CHUNK)
        x, y = xy[rows, :, 0].clip(0, width - 1), xy[rows, :, 1].clip(0, height - 1)
        if nearest:
            values = pixels.take(np.rint(y).astype(np.intp) * width + np.rint(x).astype(np.intp), 0)
        else:
            values = _interpolate_bilinear(pixels, width, x, y)
        result[rows] = values.reshape(result[rows].shape)
    return result


def enlarge_grid(grid: NDArray[np.float32], step: int, size: Size) -> NDArray[np.float32]:
    """Interpolate a (rows, columns, ...) grid to an image of `size`.

    Node (i, j) lies at pixel (step * j - 0.5, step * i - 0.5). `step` is even, and the nodes
    surround the image.
    """
    (width, height), offset = size, step // 2
    if cv2 := sys.modules.get("cv2"):
        enlarged = cv2.resize(grid, None, fx=step, fy=step)
        return enlarged[offset : offset + height, offset : offset + width]
    fraction = (np.arange(step, dtype=np.float32) + 0.5) / step
    for length in size:  # each pass transposes, then enlarges the rows
        grid = np.ascontiguousarray(grid.swapaxes(0, 1))
        blocks = np.diff(grid, axis=0)[:, None] * fraction.reshape(-1, *[1] * (grid.ndim - 1))
        blocks += grid[:-1, None]
        grid = blocks.reshape(-1, *grid.shape[1:])[:length]
    return grid


def shrink_image(image: NDArray, factor: int) -> NDArray:
    """Average each whole `factor` x `factor` block of a (H, W, ...) image, keeping its dtype."""
    height, width = (side // factor for side in image.shape[:2])
    image, shape = image[: height * factor, : width * factor], (height, width, *image.shape[2:])
    cv2 = sys.modules.get("cv2")
    if cv2 and image.dtype in _OPENCV_DTYPES and image[0, 0].size <= _OPENCV_MAX_CHANNELS:
        return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA).reshape(shape)
    rows = image.reshape(height, factor, width, factor, -1).mean(axis=1)
    return _round_like(rows.mean(axis=2), image).astype(image.dtype).reshape(shape)


def find_outside(xy: NDArray[np.float32], size: Size) -> NDArray[np.bool_]:
    """Return which of (h, w, 2) positions lie outside an image of `size`."""
    right, bottom = size[0] - 0.5, size[1] - 0.5
    if cv2 := sys.modules.get("cv2"):
        return cv2.inRange(xy, (-0.5, -0.5), (right, bottom)) == 0
    x, y = xy[..., 0], xy[..., 1]
    return (x < -0.5) | (y < -0.5) | (x > right) | (y > bottom)


def _interpolate_bilinear(pixels: NDArray, width: int, x: NDArray, y: NDArray) -> NDArray:
    """Sample (H * W, C) `pixels` at positions inside the image."""
    left, top = np.floor(x), np.floor(y)
    dx, dy = (x - left)[..., None], (y - top)[..., None]
    first = top.astype(np.intp) * width + left.astype(np.intp)
    upper, lower = (
        pixels.take(index, 0) * (1 - dx) + pixels.take(index + (x > left), 0) * dx
        for index in (first, first + width * (y > top))
    )
    return _round_like(upper + dy * (lower - upper), pixels)


def _round_like(values: NDArray, original: NDArray) -> NDArray:
    return values if original.dtype.kind == "f" else np.rint(values)
