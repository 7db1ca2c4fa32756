"""Observers of a recording whose pairs may each have their own alignment."""

import logging
import math
from contextlib import closing
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from crossband.daemon.sources.transforms import RigTransforms
from crossband.errors import CrossbandError
from crossband.frames import Pair
from crossband.geometry.homography import apply_homography, fit_homography, to_homogeneous
from crossband.models.matching.matches import Matches
from crossband.wire import MatchMessage

if TYPE_CHECKING:
    from crossband.calib.online.per_pair import PerPairCalibrator
    from crossband.models.matching.matcher import Matcher

log = logging.getLogger(__name__)

PairPoints = NDArray[np.float64]  # (N, 4): visible x, y and thermal x, y, each in image widths

_MAX_LISTED_NAMES = 50
_CHECKED_PAIR_COUNT = 24  # from the start of a recording
_MAX_SAMPLE_COUNT, _MAX_FAILED_SAMPLES = 5, 2  # of unmatched pairs, calibrated singly
_MIN_POINT_COUNT, _MAX_POINT_COUNT = 12, 50  # of a pair
# As fractions of the thermal width: a change of alignment, and an error that depth cannot explain.
_MIN_JUMP, _MIN_CROSS_ERROR = 0.02, 0.012
_MIN_CROSS_ERROR_PX = 3


class IndependentPairsError(CrossbandError):
    """The results so far assume one rig, so they are not worth keeping."""


class AlignmentFailures:
    """Reports the pairs that `--per-pair` could not align."""

    needs_registration = False

    def __init__(self, calibrator: "PerPairCalibrator") -> None:
        self._calibrator = calibrator
        self._pair_count = 0
        self._names: list[str] = []

    def write(self, message: MatchMessage, pair: Pair) -> None:
        self._pair_count += 1
        if message.calibration is None:
            self._names.append(format_pair_name(pair))
            log.warning("cannot align %s: %s", self._names[-1], self._calibrator.report.reason)

    def report_result(self) -> None:
        if self._names:
            text = f"{len(self._names)} of {self._pair_count} pairs could not be aligned"
            if len(self._names) == self._pair_count:
                raise CrossbandError(f"{text}: {join_names(self._names)}")
            log.warning("%s: %s", text, join_names(self._names))


class IndependentPairsCheck:
    """Raises IndependentPairsError if a directory's first pairs cannot be from one rig."""

    needs_registration = False

    def __init__(self, matcher: "Matcher", transforms: RigTransforms) -> None:
        self._matcher, self._transforms = matcher, transforms
        self._points: list[PairPoints | None] = []  # None for an unmatched pair
        self._samples: dict[int, Pair] = {}  # unmatched pairs, by index
        self._thermal_width, self._is_checked = 1, False

    def write(self, message: MatchMessage, pair: Pair) -> None:
        if self._is_checked or not pair.name or message.state in ("dark", "repeat", "frozen"):
            return
        self._thermal_width = pair.thermal.size[0]
        self._points.append(points := _sample_points(message, pair))
        if points is None and len(self._samples) < _MAX_SAMPLE_COUNT:
            self._samples[len(self._points) - 1] = pair
        if len(self._points) == _CHECKED_PAIR_COUNT:
            self.report_result()

    def report_result(self) -> None:
        if self._is_checked or len(self._points) < 2:
            return
        self._is_checked = True
        matched = [points for points in self._points if points is not None]
        change_count = count_jumps(matched) + len(self._points) - len(matched)
        if change_count >= 0.6 * (len(self._points) - 1):
            self._match_samples()
            matched = [points for points in self._points if points is not None]
            if are_independent(matched, self._thermal_width):
                raise IndependentPairsError(
                    f"the first {len(self._points)} pairs do not fit one calibration, since each "
                    "has its own alignment: pass --per-pair"
                )
        self._samples.clear()

    def _match_samples(self) -> None:
        from crossband.calib.online.per_pair import PerPairCalibrator

        failed_count = 0
        with closing(PerPairCalibrator(self._matcher)) as calibrator:
            for index, pair in self._samples.items():
                if failed_count < _MAX_FAILED_SAMPLES:
                    matches = calibrator.match_pair(self._transforms.apply_masks(pair))
                    self._points[index] = points = _sample_points(matches, pair)
                    failed_count += points is None


def are_independent(pairs: list[PairPoints], thermal_width: int) -> bool:
    """A bump or lag changes a rig's alignment rarely, and depth only along one direction."""
    if len(pairs) < 2 or 2 * count_jumps(pairs) < len(pairs):
        return False
    limit = max(_MIN_CROSS_ERROR, _MIN_CROSS_ERROR_PX / thermal_width)
    return bool(np.median(compute_cross_errors(pairs)) > limit)


def count_jumps(pairs: list[PairPoints]) -> int:
    """Counts the pairs that the previous pair's affine transform does not fit."""
    count = 0
    for previous, pair in pairwise(pairs):
        transform = np.linalg.lstsq(to_homogeneous(previous[:, :2]), previous[:, 2:], rcond=None)[0]
        errors = np.hypot(*(to_homogeneous(pair[:, :2]) @ transform - pair[:, 2:]).T)
        count += bool(np.median(errors) > _MIN_JUMP)
    return count


def compute_cross_errors(pairs: list[PairPoints]) -> list[float]:
    """Returns each pair's median residual from one homography, across the residuals' main axis."""
    points = np.concatenate(pairs)
    homography = fit_homography(points[:, :2], points[:, 2:])
    residuals = [pair[:, 2:] - apply_homography(homography, pair[:, :2]) for pair in pairs]
    normal = np.linalg.svd(np.concatenate(residuals), full_matrices=False)[2][1]
    return [float(np.median(np.abs(residual @ normal))) for residual in residuals]


def format_pair_name(pair: Pair) -> str:
    """Returns the clip and the file's stem; for a video or a bag, the frame number."""
    return "/".join(filter(None, (pair.sequence, pair.name or f"{pair.visible.number:06}")))


def join_names(names: list[str]) -> str:
    return ", ".join(names[:_MAX_LISTED_NAMES] + ["..."] * (len(names) > _MAX_LISTED_NAMES))


def _sample_points(matches: MatchMessage | Matches, pair: Pair) -> PairPoints | None:
    if len(matches.score) < _MIN_POINT_COUNT:
        return None
    points = np.hstack(
        [matches.visible_xy / pair.visible.size[0], matches.thermal_xy / pair.thermal.size[0]]
    )
    return points[:: math.ceil(len(points) / _MAX_POINT_COUNT)].astype(np.float64)
