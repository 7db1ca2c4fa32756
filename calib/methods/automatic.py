"""Calibration without a target: search, match and fit, and fail unless one alignment is clear."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from crossband.calib.edge_blending import check_edge_blending
from crossband.calib.estimation.candidates import (
    COARSE_SIDE,
    FINE_SIDES,
    NO_ALIGNMENT_MESSAGE,
    SEARCH_PAIR_COUNT,
    SMALL_SIDE,
    VERIFICATION_PAIR_COUNT,
    AmbiguousSceneError,
    measure_overlap_side,
    search_alignment,
)
from crossband.calib.estimation.correspondences import (
    Correspondences,
    get_tolerance,
)
from crossband.calib.estimation.epipole import estimate_epipole
from crossband.calib.estimation.fitting import (
    add_lenses,
    fit_translation,
    is_deformed,
    validate_coverage,
)
from crossband.calib.estimation.image_pairs import (
    GrayPair,
    diagnose_blank_pairs,
    select_informative_pairs,
)
from crossband.calib.estimation.measurement import FIT_THRESHOLD, WEAK_FIT_THRESHOLD, MatchCollector
from crossband.calib.estimation.model_selection import (
    fit_multiple_pairs,
    fit_single_pair,
)
from crossband.calib.estimation.search import (
    plan_global_search,
    plan_local_search,
)
from crossband.calib.result import CalibrationError, CalibrationResult, CoverageError
from crossband.geometry import Calibration, Lens
from crossband.models.matching.matcher import Matcher

PLANE_PAIR_COUNT, FIT_PAIR_COUNT = 12, 16
MAX_FIT_ITERATIONS = 8  # under keystone, the matched region grows by little in each
MAX_PLANE_ITERATIONS = 5
MAX_PLANES = 3
DOMINANT_PLANE_FRACTION = 0.75  # of the matches; no other plane is then tried
MIN_INLIERS = 15
MIN_COVERAGE, MIN_DEFORMED_COVERAGE = 0.25, 0.4
MAX_UNCERTAINTY = 0.4  # tolerances
# Logits. Several pairs outvote a few matches on the wrong repetition, and need those on a board.
RIVAL_ALLOWANCE = 15.0


@dataclass(frozen=True)
class AutomaticCalibrator:
    """Calibrates from scene content. Its methods raise CalibrationError on weak evidence."""

    collector: MatchCollector
    visible_lens: Lens | None = None  # known lenses, which are not refitted
    thermal_lens: Lens | None = None
    is_synchronized: bool = True  # see estimate_epipole
    max_stages: int | None = None  # of the global search

    @classmethod
    def from_matcher(
        cls, matcher: Matcher, visible_lens: Lens | None = None, thermal_lens: Lens | None = None
    ) -> "AutomaticCalibrator":
        return cls(MatchCollector(matcher, min(2, matcher.threads)), visible_lens, thermal_lens)

    def calibrate_pairs(
        self, pairs: Sequence[GrayPair], prior: Calibration | None = None
    ) -> CalibrationResult:
        """Searches globally, or near the rotation and scale of `prior`."""
        pairs = _select_pairs(pairs, FIT_PAIR_COUNT)
        stages = [[plan_local_search(prior)]] if prior else plan_global_search()[: self.max_stages]
        errors: list[CalibrationError] = []
        for searches in stages:
            try:
                initial = search_alignment(self.collector, pairs, searches)
                if len(pairs) == 1:
                    with suppress(CalibrationError):
                        return self.refine_calibration(initial, pairs)
                    return self.refine_calibration(initial, pairs, WEAK_FIT_THRESHOLD)
                result = self.refine_calibration(initial, pairs)
                fitted = replace(result.calibration, epipole=None)
                plane = self._select_dominant_plane(fitted, initial, pairs)
                if plane is fitted:
                    return result
                return self.refine_calibration(replace(plane, distortion=None), pairs)
            except AmbiguousSceneError:
                raise
            except CalibrationError as error:
                errors.append(error)
        raise max(
            errors, key=lambda e: len(e.result.inliers) if isinstance(e, CoverageError) else 0
        )

    def calibrate_unsynchronized(self, pairs: Sequence[GrayPair]) -> Calibration:
        """Returns a coarse calibration although a time offset displaces each pair differently."""
        pairs = _select_pairs(pairs, SEARCH_PAIR_COUNT)
        for pair in pairs:
            with suppress(CalibrationError):
                return self.calibrate_pairs([pair]).calibration
        return search_alignment(self.collector, pairs, plan_global_search()[0])

    def refine_calibration(
        self, initial: Calibration, pairs: Sequence[GrayPair], threshold: float = FIT_THRESHOLD
    ) -> CalibrationResult:
        """Alternates matching at full resolution and fitting until the fit converges."""
        calibration = initial = add_lenses(initial, self.visible_lens, self.thermal_lens)
        allowance = RIVAL_ALLOWANCE if len(pairs) > 1 else 0
        for _ in range(MAX_FIT_ITERATIONS):
            sides = _select_overlap_sides(calibration, len(pairs))
            points = self.collector.collect_matches(
                calibration, pairs, sides, threshold, rival_allowance=allowance
            )
            if len(points) < MIN_INLIERS:
                raise CalibrationError(NO_ALIGNMENT_MESSAGE)
            fit = fit_single_pair if len(pairs) == 1 else fit_multiple_pairs
            depth_aware = estimate_epipole(points, calibration, self.is_synchronized)
            epipole = depth_aware.epipole if depth_aware else None
            previous, calibration = calibration, fit(points, replace(initial, epipole=epipole))
            calibration = replace(calibration, epipole=None)  # the next search stays 2-D
            initial = calibration if initial.distortion else replace(calibration, distortion=None)
            if calibration.distance_to(previous) < get_tolerance(calibration) / 4:
                break
        calibration = estimate_epipole(points, calibration, self.is_synchronized) or calibration
        inliers = points[points.compute_errors(calibration) < get_tolerance(calibration)]
        if len(inliers) < MIN_INLIERS:
            raise CalibrationError(NO_ALIGNMENT_MESSAGE)
        reject_blended_edges(pairs, calibration)
        result = CalibrationResult(calibration, points, inliers, "automatic")
        validate_coverage(result, MIN_COVERAGE, MAX_UNCERTAINTY)
        # One scene's depths can pass for keystone, and weak matches then confirm it.
        coverage = inliers.compute_confident_coverage(calibration)
        if is_deformed(calibration) and coverage < MIN_DEFORMED_COVERAGE:
            raise CoverageError("confident matches", coverage, result)
        return result

    def _select_dominant_plane(
        self, fitted: Calibration, initial: Calibration, pairs: Sequence[GrayPair]
    ) -> Calibration:
        """A fit to several pairs can converge between their depths, or a pattern's periods.

        So it competes, by inlier confidence, with its translation onto each displacement cluster.
        Those of the search's `initial` alignment compete too, since such a fit has a wrong scale.
        """
        pairs = pairs[:PLANE_PAIR_COUNT]

        def score_plane(plane: Calibration) -> tuple[float, Calibration, Correspondences]:
            points = self.collector.collect_matches(
                plane, pairs, [COARSE_SIDE], rival_allowance=RIVAL_ALLOWANCE
            )
            is_inlier = points.compute_errors(plane) < get_tolerance(plane)
            return float(points.log_odds[is_inlier].sum()), plane, points

        best_score, best, points = score_plane(fitted)
        bases = [fitted, initial]
        for _ in range(MAX_PLANE_ITERATIONS):
            if best_score >= DOMINANT_PLANE_FRACTION * points.log_odds.sum():
                break
            planes = []
            for base in bases:
                for cluster in points.cluster_by_displacement(base, MAX_PLANES):
                    with suppress(CalibrationError):
                        planes.append(fit_translation(cluster, base))
            scored = max(
                self.collector.map_parallel(score_plane, planes), key=lambda s: s[0], default=None
            )
            if not scored or scored[0] < 1.05 * best_score:
                break
            best_score, best, points = scored
            bases = [best]
        return best


def reject_blended_edges(pairs: Sequence[GrayPair], calibration: Calibration) -> None:
    """Raises CrossbandError for MSX images, which align by the visible camera's own edges."""
    images = [
        (p.visible, p.thermal if p.unrepaired_thermal is None else p.unrepaired_thermal)
        for p in pairs
    ]
    check_edge_blending(images, calibration)


def _select_pairs(pairs: Sequence[GrayPair], count: int) -> list[GrayPair]:
    if selected := select_informative_pairs(pairs, count):
        return selected
    raise CalibrationError(diagnose_blank_pairs(pairs))


def _select_overlap_sides(calibration: Calibration, pair_count: int) -> list[int | None]:
    """A small overlap matches more precisely when enlarged. Few pairs use several scales."""
    native_side = measure_overlap_side(calibration)
    larger = [side for side in FINE_SIDES if side > 1.15 * native_side]
    if pair_count >= VERIFICATION_PAIR_COUNT:
        return [COARSE_SIDE] if native_side < SMALL_SIDE else [*larger[:1]] or [None]
    return [SMALL_SIDE, COARSE_SIDE, FINE_SIDES[0]] if native_side < SMALL_SIDE else [None, *larger]
