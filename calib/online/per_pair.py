"""Matches independent pairs, each under a calibration of its own."""

from contextlib import suppress

import numpy as np

from crossband.calib.estimation.candidates import DECISIVE_SUPPORT
from crossband.calib.estimation.correspondences import Correspondences, get_tolerance
from crossband.calib.estimation.image_pairs import GrayPair
from crossband.calib.methods.automatic import (
    AutomaticCalibrator,
    reject_blended_edges,
)
from crossband.calib.online.calibrator import PrefetchedMatches, get_identity_if_equal
from crossband.calib.online.state import AlignmentReport
from crossband.calib.result import CalibrationError, CoverageError
from crossband.errors import CrossbandError
from crossband.frames import Pair
from crossband.geometry import Calibration
from crossband.models.matching.matcher import Matcher
from crossband.models.matching.matches import Matches

# Confident matches within so many tolerances of a guess must cover this fraction of the overlap:
_REUSE_LIMITS = 0.4, 0.6  # to skip the search
_FALLBACK_LIMITS = 1.0, 0.12  # to keep the guess where the matches are too few to fit another


class PerPairCalibrator:
    """Has the interface of `OnlineCalibrator`. A pair that cannot be aligned is `uncalibrated`."""

    time_offset_ns = 0

    def __init__(self, matcher: Matcher) -> None:
        self.calibration: Calibration | None = None  # of the last pair
        self.matcher: Matcher | None = None
        self.report = AlignmentReport()
        self._base_matcher = matcher
        self._calibrator = AutomaticCalibrator.from_matcher(matcher)
        self._previous: Calibration | None = None  # the last one that succeeded

    def match_pair(self, pair: Pair, prefetched: PrefetchedMatches | None = None) -> Matches:
        images = pair.visible.image, pair.thermal.image
        try:
            calibration = self._calibrate_pair(GrayPair.from_images(*images))
        except CrossbandError as error:
            self.calibration = self.matcher = None
            self.report = AlignmentReport(reason=str(error))
            return Matches.create_empty()
        if self.matcher is None or calibration is not self.calibration:
            self.matcher = self._base_matcher.with_calibration(calibration)
        self.calibration = self._previous = calibration
        self.report = AlignmentReport("ok", "automatic", reason="")
        if prefetched and prefetched[0] is self.matcher:
            return prefetched[1]
        return self.matcher.match(*images)

    def reload_file(self) -> None:
        """There is no file to read again."""

    def close(self) -> None:
        """There is no background work to stop."""

    def _calibrate_pair(self, pair: GrayPair) -> Calibration:
        """Tries the previous alignment or the identity, then near it, then the global search."""
        guess = self._previous
        if guess is None or guess.sizes != pair.sizes:
            guess = get_identity_if_equal(*pair.sizes)
        points = self._calibrator.collector.collect_matches(guess, [pair]) if guess else None
        if guess and points and _is_aligned(points, guess, *_REUSE_LIMITS):
            if guess is not self._previous:
                reject_blended_edges([pair], guess)
            return guess
        if guess:
            with suppress(CalibrationError):
                return self._calibrator.calibrate_pairs([pair], guess).calibration
        try:
            return self._calibrator.calibrate_pairs([pair]).calibration
        except CalibrationError as error:
            if guess and points and _is_aligned(points, guess, *_FALLBACK_LIMITS):
                return guess
            if isinstance(error, CoverageError):  # such as one object: no other pair needs more
                partial = error.result
                if partial.points.compute_support(partial.calibration) >= DECISIVE_SUPPORT:
                    return partial.calibration
            raise


def _is_aligned(
    points: Correspondences, calibration: Calibration, max_error: float, min_coverage: float
) -> bool:
    is_close = points.compute_errors(calibration) < max_error * get_tolerance(calibration)
    coverage = points[is_close].compute_confident_coverage(calibration)
    return coverage >= min_coverage and bool(np.mean(is_close) > 0.5)
