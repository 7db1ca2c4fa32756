"""Keypoints as host arrays: the caller's own, OpenCV's SIFT, and the grid detector's."""

import cv2
import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from crossband.errors import CrossbandError
from crossband.frames import Image
from crossband.geometry import is_inside
from crossband.images import to_uint8
from crossband.models.keypoints import KeypointDetector
from crossband.models.matching.config import DEFAULT_CONFIG, MAX_KEYPOINTS
from crossband.models.matching.filters import is_in_frame
from crossband.models.matching.warping import WorkingFrame, pad_image

_OUTSIDE = -64.0  # a working coordinate that is never tried


def detect_sift_keypoints(gray: Image) -> NDArray[np.float32]:
    """(N, 2) xy of every keypoint of Lowe's detector, as the papers take them."""
    xy = cv2.KeyPoint.convert(cv2.SIFT.create().detect(to_uint8(gray)))
    return np.unique(np.asarray(xy, np.float32).reshape(-1, 2), axis=0)


def detect_grid_keypoints(gray: Image) -> NDArray[np.float32]:
    """(N, 2) xy of the keypoints that the dense network would detect."""
    image = torch.from_numpy(pad_image(gray).astype(np.float32))[None, None]
    xy, is_valid = KeypointDetector()(image)
    return xy[is_valid & is_in_frame(xy, gray.shape[::-1])].numpy()


def validate_keypoints(keypoints: ArrayLike) -> NDArray[np.float32]:
    try:
        xy = np.asarray(keypoints, np.float32)
    except (TypeError, ValueError) as error:
        raise CrossbandError(f"keypoints must be an (N, 2) array of x and y: {error}") from None
    if xy.size and (xy.shape[-1:] != (2,) or (xy.ndim > 2 and xy.shape[1:] != (1, 2))):
        raise CrossbandError(f"keypoints has shape {xy.shape}, not (N, 2)")
    if xy.size > 2 * MAX_KEYPOINTS:
        raise CrossbandError(f"{xy.size // 2:,} keypoints is over the limit of {MAX_KEYPOINTS:,}")
    return xy.reshape(-1, 2)


def convert_keypoints(batch: list[np.ndarray], frame: WorkingFrame) -> list[np.ndarray]:
    """Visible points to working points of one count; padding and unusable ones lie outside."""
    count, multiple = max(1, *map(len, batch)), DEFAULT_CONFIG.keypoint_multiple
    padded = np.full((len(batch), count + -count % multiple, 2), np.nan)
    for row, xy in zip(padded, batch, strict=True):
        row[: len(xy)] = xy
    visible_xy = padded.reshape(-1, 2)
    working_xy = frame.from_visible(visible_xy)
    is_usable = is_inside(visible_xy, frame.calibration.visible_size)
    is_usable &= is_inside(working_xy, frame.size)
    working_xy[~is_usable] = _OUTSIDE
    return [*working_xy.astype(np.float32).reshape(padded.shape)]
