"""Matches a stream of pairs, and connects drift measurement, the state machine and the worker."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from crossband.calib.estimation.correspondences import Correspondences, get_tolerance
from crossband.calib.estimation.image_pairs import GrayPair, diagnose_blank_pairs
from crossband.calib.formats import CalibrationFile
from crossband.calib.online.drift import Drift, MatchRateMonitor, measure_drift
from crossband.calib.online.history import DisplacementHistory
from crossband.calib.online.learning import EpipoleLearner, TimeOffsetLearner
from crossband.calib.online.probing import (
    Prober,
    has_more_matches,
    is_contradicted,
    match_pair,
    propose_correction,
    propose_translation,
    remove_epipole,
)
from crossband.calib.online.state import AlignmentReport, AlignmentStateMachine
from crossband.calib.online.worker import CalibrationWorker, RetryPolicy
from crossband.calib.result import CalibrationResult
from crossband.errors import CrossbandError
from crossband.frames import SECOND, Pair
from crossband.geometry import Calibration, Size
from crossband.models.matching.config import MAX_SEARCH_RADIUS
from crossband.models.matching.matcher import Matcher
from crossband.models.matching.matches import Matches
from crossband.models.matching.warping import compute_working_scale

PrefetchedMatches = tuple[Matcher, Matches]

CHECK_SECONDS, STEADY_CHECK_SECONDS = 0.09, 0.25  # between the pairs that drift is measured on
_RADIUS_USAGE, _RADIUS_USAGE_ACROSS = 0.7, 0.5  # of the search radius; beyond it, widen
_FIT_MARGIN = 0.75  # of the drift limit; the hysteresis between two calibrations

log = logging.getLogger("crossband.calib")


class OnlineCalibrator:
    """Matches a stream of pairs under the calibration that is correct for it now.

    Matches that leave the search radius are followed by widening the search, which keeps them
    right whether depth, lag or a bump moved them. Only drift then changes the calibration.

    All delays are in the frames' own time, so without `background` the results are deterministic.
    `report` and `calibration` may be read from any thread; the rest belongs to one.
    """

    def __init__(
        self,
        matcher: Matcher,
        file: CalibrationFile | None = None,
        pinned: bool = False,
        background: bool = False,
        get_initial_guess: Callable[[Size, Size], Calibration | None] | None = None,
    ) -> None:
        """`get_initial_guess` returns, for two frame sizes, what to try first without a file."""
        self.matcher: Matcher | None = None  # in force; a new object whenever it changes
        self._base_matcher, self._file = matcher, file
        self._prober = Prober(matcher.with_dense_scorer())
        self._is_published_dense = _get_settings(matcher) == _get_settings(self._prober.matcher)
        self._get_initial_guess = get_initial_guess or get_identity_if_equal
        self._state = AlignmentStateMachine(pinned, file.time_offset_ns if file else 0)
        self._worker = CalibrationWorker(self._prober.matcher, background)
        self._time_offset_learner = TimeOffsetLearner(background)
        self._match_rate = MatchRateMonitor()
        self._sizes: tuple[Size, Size] | None = None
        self._initial_candidates: list[Calibration] = []
        self._history: DisplacementHistory | None = None
        self._epipole_learner: EpipoleLearner | None = None
        self._is_widened, self._previous_matches = False, Matches.create_empty()
        self._is_contradicted = False  # better-supported matches say that these are wrong
        self._now, self._last_time_ns, self._check_due = 0.0, 0, 0.0
        self._probe_schedule = RetryPolicy(0.3, 3)  # of the wide search

    @property
    def calibration(self) -> Calibration | None:
        return self._state.calibration

    @property
    def report(self) -> AlignmentReport:
        return self._state.report

    @property
    def time_offset_ns(self) -> int:
        """To add to the thermal camera's times before pairing."""
        return self._state.report.time_offset_ns

    def match_pair(self, pair: Pair, prefetched: PrefetchedMatches | None = None) -> Matches:
        """Matches the next pair. `prefetched` is used if its matcher is still in force."""
        if (sizes := (pair.visible.size, pair.thermal.size)) != self._sizes:
            self._restart_alignment(self._file, sizes)
        self._advance_clock(pair.visible.time_ns)
        if self.calibration is None:
            self._find_initial_calibration(pair)
        self._handle_outcome()
        if (matcher := self.matcher) is None:
            return Matches.create_empty()
        is_prefetched = prefetched and prefetched[0] is matcher
        matches = prefetched[1] if prefetched and is_prefetched else match_pair(matcher, pair)
        if self._match_rate.detect_drop(matches):
            self._check_due = self._now
            self._probe_schedule.reset_backoff(self._now)
        if self._now >= self._check_due:
            self._check_alignment(pair, matches)
        if self.calibration:
            offset_ns = self._time_offset_learner.add_pair(pair, self.calibration)
            if offset_ns is not None:
                self._state.set_time_offset(offset_ns)
        if self.matcher and self.matcher is not matcher:
            matches = match_pair(self.matcher, pair)
        self._previous_matches = matches
        return matches[np.arange(0)] if self._is_contradicted else matches

    def reload_file(self) -> None:
        """Reads the file again. An invalid one leaves the old calibration in force."""
        if self._file is None:
            log.warning("there is no calibration file to reload")
            return
        try:
            file = self._file.reread_file()
            if self._sizes:
                self._restart_alignment(file, self._sizes)
            else:
                self._state.set_time_offset(file.time_offset_ns)
        except CrossbandError as error:
            log.error("the calibration was not reloaded, and the old one stays: %s", error)
            return
        self._file = file
        log.info("reloaded %s", file.path)

    def close(self) -> None:
        self._worker.close()
        self._time_offset_learner.close()

    def _restart_alignment(self, file: CalibrationFile | None, sizes: tuple[Size, Size]) -> None:
        """Raises CrossbandError, with nothing changed, if the file does not fit the sizes."""
        guess = None if file else self._get_initial_guess(*sizes)
        candidates = file.get_candidates(*sizes) if file else [guess] if guess else []
        was_aligned = self.report.origin == "identity"  # a data set whose pairs differ in size
        self._sizes, self._initial_candidates = sizes, candidates
        if file or not was_aligned:
            self._match_rate = MatchRateMonitor()
            self._probe_schedule.reset_backoff(self._now)
        self._state.discard_calibration()
        if len(candidates) == 1 and (file or was_aligned):
            self._adopt_given_calibration(candidates[0])
        else:
            self._start_monitoring()

    def _adopt_given_calibration(self, calibration: Calibration) -> None:
        self._state.adopt_calibration(calibration, "file" if self._file else "identity")
        if self._file:
            self._state.set_time_offset(calibration.time_offset_ns)
        self._start_monitoring()

    def _start_monitoring(self) -> None:
        """Discards what was measured under the previous calibration."""
        self._worker.cancel_attempt()
        calibration, self._check_due, self._is_widened = self.calibration, self._now, False
        self._is_contradicted = False
        self._history = DisplacementHistory(calibration) if calibration else None
        is_given = self.report.origin == "file" and calibration in self._initial_candidates
        has_given_epipole = is_given and calibration and calibration.epipole is not None
        self._epipole_learner = None if has_given_epipole else EpipoleLearner()
        self._update_matcher()

    def _update_matcher(self) -> None:
        calibration, radius = self.calibration, self._base_matcher.search_radius
        if calibration and self._is_widened:
            calibration, radius = remove_epipole(calibration), MAX_SEARCH_RADIUS
        matcher = self.matcher
        if not matcher or (matcher.calibration, matcher.search_radius) != (calibration, radius):
            self.matcher = (
                self._base_matcher.with_calibration(calibration, radius) if calibration else None
            )

    def _advance_clock(self, time_ns: int) -> None:
        """Recordings restart at each sequence and cameras pause; this clock is continuous."""
        step, self._last_time_ns = (time_ns - self._last_time_ns) / SECOND, time_ns
        self._now += min(step, 1) if step > 0 else 1 / 30

    def _find_initial_calibration(self, pair: Pair) -> None:
        """A file's interpretation is adopted even if the rig has drifted; a guess only if exact."""
        scores = {}
        for calibration in self._initial_candidates:
            matches = self._prober.measure_matches(pair, calibration)
            if not self._file:  # repeating structure may fit the guess one period off
                wide = self._prober.measure_matches(pair, calibration, is_wide=True)
                moved = propose_translation(Correspondences.from_matches([wide]), calibration)
                if moved and is_contradicted(
                    matches, self._prober.measure_matches(pair, moved), calibration
                ):
                    continue
            drift = measure_drift(matches, calibration)
            if drift and (self._file or (drift.is_acceptable and drift.is_on_plane)):
                errors = Correspondences.from_matches([matches]).compute_model_errors(calibration)
                scores[calibration] = (1 / (get_tolerance(calibration) + errors)).sum()
        if scores:
            self._adopt_given_calibration(max(scores, key=scores.__getitem__))
        elif self._file:
            self._state.record_uncalibrated(
                self._file.describe_ambiguity(pair.visible.size, pair.thermal.size)
            )
        elif reason := self._submit_pair(pair):
            self._state.record_uncalibrated(reason)

    def _check_alignment(self, pair: Pair, matches: Matches) -> None:
        state, calibration, history = self._state, self.calibration, self._history
        assert calibration and history
        scale = compute_working_scale(calibration.thermal_size)
        radius_px, reach_px = self._base_matcher.search_radius / scale, MAX_SEARCH_RADIUS / scale
        matches, drift = self._follow_matches(pair, calibration, matches, radius_px)
        self._is_contradicted = False
        if state.candidate:
            trial = self._prober.measure_matches(pair, state.candidate)
            if has_more_matches(trial, matches):
                self._is_contradicted = is_contradicted(matches, trial, calibration)
                matches, drift = trial, measure_drift(trial, calibration)
        is_centered = drift and abs(drift.offset) < drift.limit_px
        previous = None if is_centered else measure_drift(self._previous_matches, calibration)
        drift = history.interpret_drift(drift, previous, pair.visible.image, self._now)
        if self._is_contradicted:
            self._probe_schedule.reset_backoff(self._now)
            if drift and drift.axis is None:  # no epipole says that this is depth
                drift = replace(drift, drift_px=round(abs(drift.offset), 2), parallax_px=0.0)
        is_suspect = self._match_rate.has_lasting_collapse or not (drift and drift.is_acceptable)
        if (
            is_suspect or history.has_varied(get_tolerance(calibration))
        ) and not self.report.pinned:
            self._time_offset_learner.request_estimate(self._now)

        is_steady = is_centered and not is_suspect
        self._check_due = self._now + (STEADY_CHECK_SECONDS if is_steady else CHECK_SECONDS)

        candidate_fits = _is_fitting(matches, state.candidate, radius_px)
        if drift and not drift.is_acceptable and not candidate_fits:  # faster than the search
            correction = propose_correction(matches, drift, calibration)
            if candidate_fits := _is_fitting(matches, correction, radius_px):
                state.set_candidate(correction)

        if _is_fitting(matches, state.original, reach_px):
            state.restore_original()
        elif is_suspect and not state.candidate and (reason := self._submit_pair(pair)):
            state.record_blank(reason)
        else:
            if not is_suspect and self.report.state != "ok":
                self._worker.cancel_attempt()
            state.record_drift(drift, candidate_fits, self._now)
        if self.calibration is not calibration:
            return self._start_monitoring()
        if drift:
            self._learn_epipole(pair, calibration, matches)
        self._update_matcher()

    def _follow_matches(
        self, pair: Pair, calibration: Calibration, matches: Matches, radius_px: float
    ) -> tuple[Matches, Drift | None]:
        """Returns dense matches and their drift, and widens the search while they need it."""
        if not self._is_published_dense:
            matches = self._prober.measure_matches(pair, calibration, self._is_widened)
        drift = measure_drift(matches, calibration)
        is_near_limit = _is_near_limit(drift, radius_px)
        is_due = self._now >= self._probe_schedule.due
        if is_due or (is_near_limit and not self._is_widened):
            self._probe_schedule.record_attempt(self._now)
            wide = self._prober.measure_matches(pair, calibration, is_wide=True)
            wide_drift = measure_drift(wide, calibration)
            # `matches` may be at a tracker's points, so their count is not comparable.
            if is_near_limit or (
                _is_near_limit(wide_drift, radius_px)
                and has_more_matches(wide, self._prober.measure_matches(pair, calibration))
            ):
                matches, drift = wide, wide_drift
            if not self._state.candidate:
                self._state.set_candidate(
                    propose_translation(Correspondences.from_matches([wide]), calibration)
                    if wide_drift
                    else self._prober.find_distant_alignment(pair, calibration)
                )
        self._is_widened = _is_near_limit(drift, radius_px)
        return matches, drift

    def _learn_epipole(self, pair: Pair, calibration: Calibration, matches: Matches) -> None:
        if (learner := self._epipole_learner) and self._now >= learner.schedule.due:
            if calibration.epipole is not None:
                matches = self._prober.measure_matches(pair, calibration, is_wide=True)
            self._state.calibration = learner.update_epipole(matches, calibration, self._now)

    def _submit_pair(self, pair: Pair) -> str | None:
        """Passes a pair to the worker, or returns why it is blank."""
        gray = GrayPair.from_images(pair.visible.image, pair.thermal.image)
        if gray.is_blank:
            return diagnose_blank_pairs([gray])
        self._worker.submit_pair(gray, self._now, self.calibration)
        return None

    def _handle_outcome(self) -> None:
        if (outcome := self._worker.poll_outcome()) is None:
            return
        result = outcome if isinstance(outcome, CalibrationResult) else None
        if self.calibration:
            self._state.set_candidate(result.calibration if result else None)
            self._match_rate.reset_baseline()
        elif result:
            self._state.adopt_initial_result(result)
            self._start_monitoring()
        else:
            self._state.record_uncalibrated(str(outcome))


def _get_settings(matcher: Matcher) -> tuple[object, ...]:
    return matcher.model_id, matcher.threshold, matcher.search_radius


def _is_near_limit(drift: Drift | None, radius_px: float) -> bool:
    """A search along epipolar lines has less room across them than a 2-D search."""
    if drift is None:
        return False
    return (
        drift.search_px
        > (_RADIUS_USAGE if drift.axis is None else _RADIUS_USAGE_ACROSS) * radius_px
    )


def _is_fitting(matches: Matches, calibration: Calibration | None, max_parallax_px: float) -> bool:
    """Without an epipole, a calibration fits only where part of the view lies on its plane."""
    drift = measure_drift(matches, calibration) if calibration else None
    if not drift or drift.drift_px > _FIT_MARGIN * drift.limit_px:
        return False
    return drift.is_on_plane or (drift.axis is not None and abs(drift.offset) < max_parallax_px)


def get_identity_if_equal(visible_size: Size, thermal_size: Size) -> Calibration | None:
    return Calibration.identity(visible_size) if visible_size == thermal_size else None
