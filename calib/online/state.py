"""The state machine that decides which calibration is in force. It does no matching."""

import logging
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from crossband.calib.online.drift import Drift
from crossband.calib.result import CalibrationResult
from crossband.geometry import Calibration

AlignmentState = Literal["uncalibrated", "ok", "drifted", "dark", "unmeasured"]
Origin = Literal["file", "identity", "automatic", "recovered"]

DRIFT_CHECK_COUNT = 2  # consecutive measurements that make the state `drifted`
CONFIRMATION_SECONDS = 0.5  # for which a candidate must beat the calibration on new pairs
_SAVE_HINT = (
    "to keep a calibration, run `crossband calibrate --output rig.yaml` on the same sources, "
    "then pass --calibration rig.yaml"
)

log = logging.getLogger("crossband.calib")


@dataclass(frozen=True)
class AlignmentReport:
    """The `alignment` field of a status message."""

    state: AlignmentState = "uncalibrated"
    origin: Origin | None = None
    drift_px: float | None = None  # thermal pixels; None while it cannot be measured
    parallax_px: float | None = None
    recalibrations: int = 0
    pinned: bool = False
    reason: str = "no pair has been seen yet"
    time_offset_ns: int = 0  # added to thermal times: the file's, or the estimate from motion

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


class AlignmentStateMachine:
    """The one owner of the calibration in force, the time offset and their report."""

    def __init__(self, pinned: bool, time_offset_ns: int) -> None:
        self.calibration: Calibration | None = None
        self.candidate: Calibration | None = None  # a replacement, on trial
        self.original: Calibration | None = None  # what was replaced, until it is restored
        self.report = AlignmentReport(pinned=pinned, time_offset_ns=time_offset_ns)
        self._original_origin: Origin | None = None
        self._first_win_time: float | None = None
        self._excess_count = 0
        self._has_warned = False

    def discard_calibration(self) -> None:
        self.calibration = self.candidate = self.original = None
        self._has_warned = False
        self._set_state("uncalibrated", "looking for the alignment", origin=None)

    def adopt_calibration(self, calibration: Calibration, origin: Origin | None) -> None:
        self.calibration, self._excess_count = calibration, 0
        self.set_candidate(None)
        self._set_state("unmeasured", "drift has not been measured yet", origin=origin)

    def adopt_initial_result(self, result: CalibrationResult) -> None:
        self.adopt_calibration(result.calibration, "automatic")
        residual, coverage = result.quality.residual_px, result.quality.coverage
        figures = f"id {result.calibration.id}, residual {residual:.1f} px, coverage {coverage:.0%}"
        log.info("calibrated from the first frames (%s); %s", figures, _SAVE_HINT)

    def restore_original(self) -> None:
        if original := self.original:
            self.original = None
            self._replace_calibration(original, self._original_origin)
            log.warning("calibration %s fits again, and is restored", original.id)

    def set_candidate(self, candidate: Calibration | None) -> None:
        self.candidate, self._first_win_time = candidate, None

    def set_time_offset(self, offset_ns: int) -> None:
        self.report = replace(self.report, time_offset_ns=offset_ns)

    def record_uncalibrated(self, reason: str) -> None:
        if not self._has_warned:
            log.warning("uncalibrated, and still trying: %s", reason)
        self._has_warned = True
        self._set_state("uncalibrated", reason)

    def record_blank(self, reason: str) -> None:
        self._excess_count = 0
        self.set_candidate(None)
        self._set_state("dark", reason)

    def record_drift(self, drift: Drift | None, candidate_fits: bool, now: float) -> None:
        """Takes one pair's measurement, and whether its matches fit the candidate."""
        if drift is None:
            self.set_candidate(None)
            self._set_state("unmeasured", "there are too few matches to measure drift")
        elif drift.is_acceptable:
            self._excess_count = 0
            self.set_candidate(None)
            self._set_state("ok", "", drift_px=drift.drift_px, parallax_px=drift.parallax_px)
        else:
            self._excess_count += 1
            if self._excess_count >= DRIFT_CHECK_COUNT:
                self._set_drifted(drift.drift_px)
            self._record_trial(candidate_fits, now)

    def _record_trial(self, candidate_fits: bool, now: float) -> None:
        if not (candidate_fits and self.candidate and self.calibration):
            self.set_candidate(None)
        elif self._first_win_time is None:
            self._first_win_time = now
        elif now - self._first_win_time >= CONFIRMATION_SECONDS and not self.report.pinned:
            if self.original is None:
                self.original, self._original_origin = self.calibration, self.report.origin
            recovered = replace(self.candidate, time_offset_ns=self.calibration.time_offset_ns)
            self._replace_calibration(recovered, "recovered")
            log.warning("aligned again, as calibration %s; %s", recovered.id, _SAVE_HINT)

    def _replace_calibration(self, calibration: Calibration, origin: Origin | None) -> None:
        self.adopt_calibration(calibration, origin)
        self.report = replace(self.report, recalibrations=self.report.recalibrations + 1)

    def _set_drifted(self, drift_px: float) -> None:
        action = "the calibration is pinned" if self.report.pinned else "aligning it again"
        reason = f"the rig has moved by {drift_px:.0f} thermal px; {action}"
        if self.report.state != "drifted":
            log.warning(reason)
        self._set_state("drifted", reason, drift_px=drift_px)

    def _set_state(self, state: AlignmentState, reason: str, **fields: Any) -> None:
        changes: dict[str, Any] = {"drift_px": None, "parallax_px": None} | fields
        self.report = replace(self.report, state=state, reason=reason, **changes)
