"""Grayscale image pairs, and the selection of those that are worth calibrating from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from crossband.frames import MODALITIES, Image
from crossband.geometry import Size
from crossband.images import is_dark, to_grayscale
from crossband.models.matching.preprocessing import preprocess_thermal

MIN_DETAIL = 0.05  # see measure_detail
_SIGNATURE_SIZE = (96, 72)


@dataclass(frozen=True, eq=False)
class GrayPair:
    visible: Image  # (H, W), in the camera's own units
    thermal: Image
    unrepaired_thermal: Image | None = None  # its luminance, with no palette undone

    @classmethod
    def from_images(cls, visible: Image, thermal: Image) -> "GrayPair":
        return cls(to_grayscale(visible), preprocess_thermal(thermal), to_grayscale(thermal))

    @property
    def sizes(self) -> tuple[Size, Size]:
        return get_image_size(self.visible), get_image_size(self.thermal)

    @cached_property
    def detail_by_modality(self) -> dict[str, float]:
        return {"visible": measure_detail(self.visible), "thermal": measure_detail(self.thermal)}

    @property
    def detail(self) -> float:
        return min(self.detail_by_modality.values())

    @property
    def is_blank(self) -> bool:
        return self.detail < MIN_DETAIL

    @cached_property
    def signature(self) -> NDArray[np.float32]:
        """A unit vector whose dot product with another pair's is 1 for the same scene."""
        thumbnail = resize_image(self.visible, _SIGNATURE_SIZE).astype(np.float32)
        edges = (thumbnail - cv2.blur(thumbnail, (9, 9))).ravel()
        return np.asarray(edges / (np.linalg.norm(edges) or 1), np.float32)


def get_image_size(image: Image) -> Size:
    return image.shape[1], image.shape[0]


def resize_image(image: Image, size: Size) -> Image:
    """Resizes without aliasing. Exact halving is several times as fast as any other ratio."""
    while image.shape[1] >= 2 * size[0] and image.shape[0] >= 2 * size[1]:
        height, width = image.shape[:2]
        if width % 2 or height % 2:
            break
        image = cv2.resize(image, (width // 2, height // 2), interpolation=cv2.INTER_AREA)
    method = cv2.INTER_AREA if image.shape[1] > size[0] else cv2.INTER_CUBIC
    return cv2.resize(image, size, interpolation=method)


def limit_image_size(image: Image, max_side: float) -> Image:
    """Downscales an image whose longer side exceeds `max_side` pixels."""
    scale = max_side / max(image.shape[:2])
    width, height = (max(round(scale * length), 1) for length in get_image_size(image))
    return resize_image(image, (width, height)) if scale < 1 else image


def make_thumbnail(image: Image, min_side: int) -> Image:
    """Returns a grayscale copy, reduced by an integer factor to `min_side` pixels or more.

    It reads few of a large image's pixels, and so is fast enough for every frame of a stream.
    """
    factor = max(max(image.shape[:2]) // min_side, 1)
    width, height = (max(length // factor, 1) for length in get_image_size(image))
    if factor > 2:
        image = cv2.resize(image, (2 * width, 2 * height), interpolation=cv2.INTER_NEAREST)
    return cv2.resize(to_grayscale(image), (width, height), interpolation=cv2.INTER_AREA)


def measure_detail(gray: Image) -> float:
    """Returns the fraction of an image with structure well above its noise, in any unit."""
    step = max(min(gray.shape) // 240, 1)
    image = gray[::step, ::step].astype(np.float32)
    fine = np.abs(image - cv2.blur(image, (3, 3)))
    coarse = np.abs(cv2.blur(image, (3, 3)) - cv2.blur(image, (7, 7)))
    fine, coarse = (cv2.resize(x, (16, 12), interpolation=cv2.INTER_AREA) for x in (fine, coarse))
    # White noise has a third of its fine-scale amplitude at the coarse scale.
    quantization_noise = 0.3 if gray.dtype.kind == "u" else 0
    return float((coarse > np.maximum(0.5 * fine, 2 * quantization_noise)).mean())


def select_informative_pairs(pairs: Iterable[GrayPair], count: int) -> list[GrayPair]:
    """Returns up to `count` pairs that are detailed and mutually dissimilar, the best first."""
    remaining = [pair for pair in pairs if not pair.is_blank]
    novelty = np.ones(len(remaining))
    selected: list[GrayPair] = []
    while remaining and len(selected) < count:
        best_index = int(np.argmax(novelty * [pair.detail for pair in remaining]))
        selected.append(remaining.pop(best_index))
        distances = [1.05 - float(pair.signature @ selected[-1].signature) for pair in remaining]
        novelty = np.minimum(np.delete(novelty, best_index), distances)
    return selected


def diagnose_blank_pairs(pairs: Sequence[GrayPair]) -> str:
    """Returns a message that names the camera without detail."""
    details = [pair.detail_by_modality for pair in pairs]
    blank = [name for name in MODALITIES if all(detail[name] < MIN_DETAIL for detail in details)]
    if blank == ["visible"] or ("visible" in blank and all(is_dark(p.visible) for p in pairs)):
        return "the visible camera shows no detail: it is too dark, covered, or faces a blank wall"
    if len(blank) != 1:
        return "the cameras show no detail: they face a blank surface"
    return "the thermal camera shows no detail: it is covered, or faces a uniform surface"
