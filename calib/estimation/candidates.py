"""Finds the one coarse alignment that the pairs support: proposes, verifies and compares."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from crossband.calib.estimation.correspondences import PARALLAX_MARGIN, get_tolerance
from crossband.calib.estimation.dense_alignment import align_hypotheses
from crossband.calib.estimation.image_pairs import GrayPair, select_informative_pairs
from crossband.calib.estimation.measurement import MatchCollector
from crossband.calib.estimation.model_selection import fit_simplest_transform
from crossband.calib.estimation.search import (
    Hypothesis,
    ScaleSearch,
    is_same_alignment,
    plan_translation_search,
    rank_hypotheses,
)
from crossband.calib.result import CalibrationError
from crossband.geometry import Calibration

SEARCH_PAIR_COUNT, ALIGNED_PAIR_COUNT, VERIFICATION_PAIR_COUNT = 3, 2, 4
MIN_RELATIVE_SCORE = 0.6  # of the search's best hypothesis
HYPOTHESIS_COUNT, CANDIDATE_COUNT = 32, 3  # that are aligned; that are verified on every pair
DEFORMATION_PENALTY = 1.3  # divides the scores of a homography, which always fits a little better
SMALL_SIDE, COARSE_SIDE, FINE_SIDES = 220, 288, (400, 560)  # pixels across the overlap
VERIFICATION_THRESHOLD = 0.6  # few matches are confident under a coarse hypothesis
VERIFICATION_RADIUS = 40  # working pixels
MIN_POINTS_TO_FIT = 5
MIN_SUPPORT, DECISIVE_SUPPORT = 10, 100  # see Correspondences.compute_support
CHANCE_SCORE, MIN_SCORE_RATIO = 40, 1.6  # a pair's dense score by chance; the ratio that counts
CHANCE_SUPPORT_RATIO = 0.75  # the least support of matches, over the second dense score
MAX_RUNNER_UP_RATIO = 0.4  # the support of any other alignment over that of the best
PERIOD_COUNT, MAX_PERIOD_RATIO = 8, 0.8  # the same, for translations of the best

NO_ALIGNMENT_MESSAGE = (
    "no alignment fits: check that both cameras see the same scene at the same time, "
    "and point them at objects with clear outlines"
)


class AmbiguousSceneError(CalibrationError):
    """Several alignments fit, so a wider search cannot help."""


class _Candidate(NamedTuple):
    calibration: Calibration
    support: float


def select_calibration(
    collector: MatchCollector, calibrations: Sequence[Calibration], pairs: Sequence[GrayPair]
) -> Calibration | None:
    """Returns the one calibration that the pairs support, or None if they support none."""
    pairs = select_informative_pairs(pairs, VERIFICATION_PAIR_COUNT)
    candidates = [
        _Candidate(c, collector.collect_matches(c, pairs).compute_support(c)) for c in calibrations
    ]
    return _select_unique_candidate(candidates, len(pairs))


def search_alignment(
    collector: MatchCollector, pairs: Sequence[GrayPair], searches: list[ScaleSearch]
) -> Calibration:
    """Searches a few pairs. If indecisive, searches more, and verifies on all of them."""
    count = VERIFICATION_PAIR_COUNT
    candidates, verified_count = _propose_candidates(collector, pairs[:count], searches), count
    if len(pairs) > count and not _is_decisive(candidates):
        candidates += _propose_candidates(collector, pairs[count : 2 * count], searches)
        leading = _deduplicate_candidates(candidates)[:CANDIDATE_COUNT]
        candidates = collector.map_parallel(
            lambda candidate: _verify_hypothesis(collector, candidate.calibration, pairs), leading
        )
        verified_count = len(pairs)
    if best := _select_unique_candidate(candidates, min(verified_count, len(pairs))):
        return _resolve_periodicity(collector, best, pairs[:count])
    raise CalibrationError(NO_ALIGNMENT_MESSAGE)


def _resolve_periodicity(
    collector: MatchCollector, initial: Calibration, pairs: Sequence[GrayPair]
) -> Calibration:
    """The search keeps one translation for each warp, which on a facade may be periods off.

    All periods share the repeating structure's support, so a smaller lead decides here.
    """
    search = plan_translation_search(initial, PERIOD_COUNT)
    hypotheses = search.find_hypotheses(pairs[:1], collector.extract_descriptors)
    min_distance = PARALLAX_MARGIN * get_tolerance(initial)
    ranked = rank_hypotheses(hypotheses, initial.sizes, PERIOD_COUNT, MIN_RELATIVE_SCORE, spacing=0)
    periods = [Calibration(hypothesis.homography, *initial.sizes) for hypothesis in ranked]
    others = [other for other in periods if initial.distance_to(other) > min_distance]
    if not others:
        return initial
    candidates = collector.map_parallel(
        lambda c: _verify_hypothesis(collector, c, pairs), [initial, *others]
    )
    best = _select_unique_candidate(candidates, len(pairs), MAX_PERIOD_RATIO)
    return best if best and initial.distance_to(best) > min_distance else initial


def _propose_candidates(
    collector: MatchCollector, pairs: Sequence[GrayPair], searches: list[ScaleSearch]
) -> list[_Candidate]:
    extract, sizes = collector.extract_descriptors, pairs[0].sizes
    results = collector.map_parallel(
        lambda search: search.find_hypotheses(pairs[:SEARCH_PAIR_COUNT], extract), searches
    )
    ranked = rank_hypotheses(list(chain(*results)), sizes, HYPOTHESIS_COUNT, MIN_RELATIVE_SCORE)
    aligned_pairs = pairs[:ALIGNED_PAIR_COUNT]
    rigid, deformed = align_hypotheses(collector, ranked, aligned_pairs)
    if not rigid:
        raise CalibrationError(NO_ALIGNMENT_MESSAGE)
    # The runner-up shows how well this scene fits by chance, as a road does at any zoom.
    runner_up = rigid[1].score if len(rigid) > 1 else 0
    significant_score = MIN_SCORE_RATIO * max(runner_up, CHANCE_SCORE * len(aligned_pairs))

    def verify_trial(trial: tuple[Hypothesis, float]) -> _Candidate:
        (score, homography, _), penalty = trial
        fitted, support = _verify_hypothesis(collector, Calibration(homography, *sizes), pairs)
        # Faint texture aligns clearly as a whole, although no single match is confident.
        return _Candidate(fitted, support / penalty + max(score / penalty - significant_score, 0))

    min_score = DEFORMATION_PENALTY * rigid[0].score
    trials = [(hypothesis, 1.0) for hypothesis in rigid]
    trials += [(other, DEFORMATION_PENALTY) for other in deformed if other.score > min_score]
    candidates = collector.map_parallel(verify_trial, trials)
    is_by_chance = max(each.support for each in candidates) < CHANCE_SUPPORT_RATIO * runner_up
    if is_by_chance and rigid[0].score < significant_score:
        return [candidate._replace(support=0) for candidate in candidates]
    return candidates


def _verify_hypothesis(
    collector: MatchCollector, initial: Calibration, pairs: Sequence[GrayPair]
) -> _Candidate:
    """Fits a hypothesis to its matches, and averages their support over two scales."""
    is_small = measure_overlap_side(initial) < SMALL_SIDE
    first, second = (SMALL_SIDE, COARSE_SIDE) if is_small else (COARSE_SIDE, FINE_SIDES[0])
    points = collector.collect_matches(
        initial, pairs, [first], VERIFICATION_THRESHOLD, VERIFICATION_RADIUS
    )
    if len(points) < MIN_POINTS_TO_FIT:
        return _Candidate(initial, 0)
    try:
        fitted = fit_simplest_transform(points, initial)
    except CalibrationError:
        return _Candidate(initial, 0)
    if (support := points.compute_support(fitted)) < MIN_SUPPORT / 10:
        return _Candidate(fitted, support)
    points = collector.collect_matches(fitted, pairs, [second])
    return _Candidate(fitted, (support + points.compute_support(fitted)) / 2)


def _deduplicate_candidates(candidates: list[_Candidate]) -> list[_Candidate]:
    """Returns the best candidate of each alignment, the best first."""
    distinct: list[_Candidate] = []
    for candidate in sorted(candidates, key=lambda candidate: -candidate.support):
        if not any(is_same_alignment(c.calibration, candidate.calibration) for c in distinct):
            distinct.append(candidate)
    return distinct


def _is_decisive(candidates: list[_Candidate]) -> bool:
    best, runner_up, *_ = *(c.support for c in _deduplicate_candidates(candidates)), 0
    return best > DECISIVE_SUPPORT and runner_up < MAX_RUNNER_UP_RATIO / 2 * best


def _select_unique_candidate(
    candidates: list[_Candidate], pair_count: int, max_ratio: float = MAX_RUNNER_UP_RATIO
) -> Calibration | None:
    """Returns the best alignment if it has enough support. Raises CalibrationError on a tie."""
    best, *others = _deduplicate_candidates(candidates)
    if best.support < MIN_SUPPORT * (pair_count + 1) / 2:  # false matches add up over pairs too
        return None
    if others and others[0].support > max_ratio * best.support:
        raise AmbiguousSceneError(
            f"two alignments fit about as well (support {best.support:.0f} and "
            f"{others[0].support:.0f}), as the scene repeats or mirrors itself: point the rig at "
            "something else too"
        )
    return best.calibration


def measure_overlap_side(calibration: Calibration) -> float:
    return float(np.ptp(calibration.overlap[1], axis=0).max())
