"""Measures correspondences under a candidate calibration, at a chosen image scale."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from crossband.calib.estimation.correspondences import Correspondences
from crossband.calib.estimation.image_pairs import GrayPair, resize_image
from crossband.frames import Image, Modality
from crossband.geometry import Calibration, Distortion, apply_homography, is_inside
from crossband.geometry.homography import make_resize_matrix, make_translation_matrix
from crossband.models.matching.config import DEFAULT_CONFIG
from crossband.models.matching.matcher import Matcher
from crossband.models.matching.matches import Matches

FIT_THRESHOLD = 0.85  # the minimum score of a match that is fitted
WEAK_FIT_THRESHOLD = 0.33  # the same, for one pair whose other matches are too few
_MARGIN = 0.08  # of the overlap, as the calibration may be inexact

Item = TypeVar("Item")
Output = TypeVar("Output")


@dataclass(frozen=True)
class MatchCollector:
    """All of calibration's use of the network. Raises CancelledError once `cancelled` is set."""

    matcher: Matcher
    thread_count: int = 1
    cancelled: threading.Event = field(default_factory=threading.Event)

    def collect_matches(
        self,
        calibration: Calibration,
        pairs: Sequence[GrayPair],
        overlap_sides: Sequence[int | None] = (None,),
        threshold: float = FIT_THRESHOLD,
        search_radius: float | None = None,
        rival_allowance: float = 0,
    ) -> Correspondences:
        """Matches with the overlap resized to each of `overlap_sides` pixels; None: unresized."""
        results = []
        for side in overlap_sides:
            crop = _OverlapCrop(calibration, side) if side else None
            matcher = self.matcher.with_dense_scorer().with_threshold(
                threshold, rival_allowance=rival_allowance
            )
            matcher = matcher.with_calibration(
                crop.calibration if crop else calibration, search_radius
            )
            for pair in pairs:
                self._raise_if_cancelled()
                results.append(
                    crop.match_pair(matcher, pair)
                    if crop
                    else matcher.match(pair.visible, pair.thermal)
                )
        points = Correspondences.from_matches(results)
        return replace(points, pair_index=points.pair_index % max(len(pairs), 1))

    def extract_descriptors(self, image: Image, modality: Modality) -> NDArray[np.float32]:
        self._raise_if_cancelled()
        return self.matcher.describe(image, modality)

    def map_parallel(self, task: Callable[[Item], Output], items: Iterable[Item]) -> list[Output]:
        with ThreadPoolExecutor(self.thread_count, "crossband-calibrate") as executor:
            return list(executor.map(task, items))

    def _raise_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError


class _OverlapCrop:
    """The overlap, cropped from the thermal image and resized to `side` pixels across.

    The matcher works at the thermal image's scale, so `side` sets its range and its precision.
    """

    def __init__(self, calibration: Calibration, side: int) -> None:
        overlap = calibration.overlap[1]
        extent = np.ptp(overlap, axis=0).max()
        left, top = (overlap.min(axis=0) - _MARGIN * extent).clip(min=0).astype(int)
        end = np.minimum(overlap.max(axis=0) + _MARGIN * extent + 1, calibration.thermal_size)
        width, height = end.astype(int) - (left, top)
        self._box = np.s_[top : top + height, left : left + width]
        self._size = max(round(width * side / extent), 1), max(round(height * side / extent), 1)
        resize = make_resize_matrix((width, height), self._size)
        self._to_crop = resize @ make_translation_matrix(-left, -top)
        # The matcher enlarges a small image, so padding keeps it at this scale.
        padded_size = list(self._size)
        padded_size[int(height > width)] = max(*self._size, DEFAULT_CONFIG.working_side_range[0])
        self._padded_size = padded_size[0], padded_size[1]
        self.calibration = Calibration(
            self._to_crop @ calibration.homography,
            calibration.visible_size,
            self._padded_size,
            calibration.distortion and self._crop_distortion(calibration.distortion),
            epipole=None if calibration.epipole is None else self._to_crop @ calibration.epipole,
        )

    def match_pair(self, matcher: Matcher, pair: GrayPair) -> Matches:
        """Returns matches in the pixels of the whole thermal image."""
        thermal = resize_image(pair.thermal[self._box].astype(np.float32), self._size)
        right, bottom = np.subtract(self._padded_size, self._size).tolist()
        padded = cv2.copyMakeBorder(thermal, 0, bottom, 0, right, cv2.BORDER_REPLICATE)
        matches = matcher.match(pair.visible, padded)
        matches = matches[is_inside(matches.thermal_xy.astype(np.float64), self._size)]
        thermal_xy = apply_homography(np.linalg.inv(self._to_crop), matches.thermal_xy)
        return replace(matches, thermal_xy=thermal_xy.astype(np.float32))

    def _crop_distortion(self, distortion: Distortion) -> Distortion:
        if lens := distortion.thermal:
            (fx, _, cx), (_, fy, cy), _ = self._to_crop @ lens.camera_matrix
            lens = replace(lens, focal=(fx, fy), center=(cx, cy))
        return Distortion(self._to_crop @ distortion.homography, distortion.visible, lens)
