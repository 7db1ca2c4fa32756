"""Each camera's crop, masks, rotation and flip. None of them changes its coordinates."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from crossband.daemon.sources.recordings.images import read_image
from crossband.errors import CrossbandError
from crossband.frames import Frame, Modality, Pair
from crossband.geometry import Calibration, Size
from crossband.rig_settings import RigSettings, parse_integers

Box = tuple[int, ...]  # x, y, width, height

_MASK_MARGIN = 1 / 64  # of the frame's width: about the patch that a match is measured from
_MIN_FRAME_SIDE = 8


class CameraTransform:
    def __init__(self, modality: Modality, settings: RigSettings) -> None:
        self._modality = modality
        self._quarter_turns = int(settings.get_camera_setting(modality, "rotation")) // 90
        self._flip = settings.get_camera_setting(modality, "flip")
        crop, masks = (
            settings.get_camera_setting(modality, "crop"),
            settings.get_camera_setting(modality, "mask"),
        )
        self._crop = _parse_box(crop, f"--{modality}-crop") if crop else None
        self._mask_boxes = [
            _parse_box(mask, f"--{modality}-mask") for mask in masks if not is_mask_path(mask)
        ]
        self._mask_images = [_read_mask(Path(mask)) for mask in masks if is_mask_path(mask)]
        self._is_masked = bool(crop or masks)
        self._get_mask = lru_cache(maxsize=2)(self._build_mask)

    def apply_mask(self, frame: Frame) -> Frame:
        """Returns the frame with its masked pixels filled, so that they attract no matches."""
        if min(frame.size) < _MIN_FRAME_SIDE:
            raise CrossbandError(
                f"{self._describe_frame(frame.size)} is under {_MIN_FRAME_SIDE} pixels a side"
            )
        if not self._is_masked:
            return frame
        # A local average leaves a weaker edge than a constant would.
        small = cv2.resize(frame.image, (64, 48), interpolation=cv2.INTER_NEAREST)
        fill = cv2.resize(cv2.blur(small, (13, 13)), frame.size, interpolation=cv2.INTER_NEAREST)
        image = cv2.copyTo(fill, self._get_mask(frame.size), frame.image.copy())
        return replace(frame, image=image)

    def find_unmasked(self, xy: NDArray[np.float32], size: Size) -> NDArray[np.bool_]:
        """Returns which of (N, 2) points are clear of the mask, in a frame of `size`."""
        if not self._is_masked:
            return np.ones(len(xy), bool)
        width, height = size
        offsets = np.mgrid[-1:1.1:0.5, -1:1.1:0.5].reshape(2, -1).T * width * _MASK_MARGIN
        x, y = np.rint(xy[:, None] + offsets).astype(int).T
        return ~self._get_mask(size)[y.clip(0, height - 1), x.clip(0, width - 1)].any(axis=0)

    def compute_upright_transform(self, size: Size) -> tuple[NDArray[np.float64], Size]:
        """Returns the matrix to the cropped, rotated and flipped image, and that image's size."""
        x, y, width, height = self._crop or (0, 0, *size)
        matrix = np.array([[1.0, 0, -x], [0, 1, -y], [0, 0, 1]])
        for _ in range(self._quarter_turns):
            matrix = np.array([[0, -1, height - 1], [1, 0, 0], [0, 0, 1]]) @ matrix
            width, height = height, width
        if self._flip == "horizontal":
            matrix = np.array([[-1, 0, width - 1], [0, 1, 0], [0, 0, 1]]) @ matrix
        if self._flip == "vertical":
            matrix = np.array([[1, 0, 0], [0, -1, height - 1], [0, 0, 1]]) @ matrix
        return matrix, (width, height)

    def _describe_frame(self, size: Size) -> str:
        return f"the {size[0]}x{size[1]} {self._modality} frame"

    def _build_mask(self, size: Size) -> NDArray[np.uint8]:
        """Returns (H, W), 1 where masked."""
        mask = np.full(size[::-1], self._crop is not None, np.uint8)
        option, frame = f"--{self._modality}", self._describe_frame(size)
        if self._crop:
            x, y, width, height = self._crop
            if x + width > size[0] or y + height > size[1]:
                raise CrossbandError(
                    f"{option}-crop {x},{y},{width},{height} reaches outside {frame}"
                )
            mask[y : y + height, x : x + width] = 0
        for x, y, width, height in self._mask_boxes:
            if x >= size[0] or y >= size[1]:
                raise CrossbandError(f"{option}-mask {x},{y},{width},{height} is outside {frame}")
            mask[y : y + height, x : x + width] = 1
        for image in self._mask_images:
            if image.shape != mask.shape:
                height, width = image.shape
                raise CrossbandError(
                    f"{option}-mask is a {width}x{height} image, of another size than {frame}"
                )
            mask[image] = 1
        if mask.all():
            raise CrossbandError(f"{option}-mask hides all of {frame}")
        return mask


class RigTransforms:
    """Both cameras' transforms."""

    def __init__(self, settings: RigSettings) -> None:
        self.visible = CameraTransform("visible", settings)
        self.thermal = CameraTransform("thermal", settings)

    def apply_masks(self, pair: Pair) -> Pair:
        """Raises CrossbandError if a crop or a mask does not fit its frame."""
        visible = self.visible.apply_mask(pair.visible)
        return replace(pair, visible=visible, thermal=self.thermal.apply_mask(pair.thermal))

    def get_initial_calibration(self, visible_size: Size, thermal_size: Size) -> Calibration | None:
        """Returns the calibration that aligns the two upright images, if they have one size."""
        from_visible, upright_visible_size = self.visible.compute_upright_transform(visible_size)
        from_thermal, upright_thermal_size = self.thermal.compute_upright_transform(thermal_size)
        if upright_visible_size != upright_thermal_size:
            return None
        return Calibration(np.linalg.inv(from_thermal) @ from_visible, visible_size, thermal_size)


def is_mask_path(mask: str) -> bool:
    return any(character.isalpha() and character != "x" for character in mask)


def _parse_box(text: str, option: str) -> Box:
    box = parse_integers(text, 4)
    if not box or not box[2] or not box[3]:
        raise CrossbandError(f"{option} must be X,Y,WIDTH,HEIGHT in whole pixels, not {text!r}")
    return box


def _read_mask(path: Path) -> NDArray[np.bool_]:
    """Returns True where the image is below half of its maximum."""
    image = np.atleast_3d(read_image(path)).max(axis=2)
    if not image.any():
        raise CrossbandError(f"the mask {path} is all black, which would hide the whole frame")
    return image < image.max() / 2
