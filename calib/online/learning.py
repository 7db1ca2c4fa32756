"""What a running rig learns without changing its calibration's id: epipole and time offset."""

import logging
from collections import deque
from dataclasses import replace

import numpy as np

from crossband.calib.estimation.correspondences import Correspondences, get_tolerance
from crossband.calib.estimation.epipole import estimate_epipole
from crossband.calib.estimation.time_offset import VideoClip, estimate_time_offset
from crossband.calib.online.worker import RetryPolicy, TaskRunner
from crossband.frames import SECOND, Pair
from crossband.geometry import Calibration
from crossband.models.matching.matches import Matches

_SAMPLE_COUNT, _MATCHES_PER_SAMPLE = 8, 400
_MAX_OFF_LINE_FRACTION = 0.1  # of matches; more would be right ones that the line rejects
_MIN_DIRECTION_CHANGE = np.radians(1.5)
_CLIP_SECONDS = (1.5, 3.0, 6.0)  # the time offset is estimated at each of these lengths

log = logging.getLogger("crossband.calib")


class EpipoleLearner:
    """Learns from matches of a 2-D search, which can also refute what was learned before."""

    def __init__(self) -> None:
        self.schedule = RetryPolicy(0.1, 3)
        self._samples: deque[Matches] = deque(maxlen=_SAMPLE_COUNT)

    def update_epipole(self, matches: Matches, calibration: Calibration, now: float) -> Calibration:
        """Returns `calibration` itself unless its epipole should change."""
        self.schedule.record_attempt(now)
        self._samples.append(
            matches[np.arange(0, len(matches), len(matches) // _MATCHES_PER_SAMPLE + 1)]
        )
        points = Correspondences.from_matches(self._samples)
        estimate = estimate_epipole(points, calibration)
        if estimate and _is_consistent(points, estimate):
            return estimate if _has_direction_changed(calibration, estimate) else calibration
        if calibration.epipole is None or _is_consistent(points, calibration):
            return calibration
        return replace(calibration, epipole=None)


class TimeOffsetLearner:
    """Collects a clip when asked to, and estimates the time offset from its optical flow."""

    def __init__(self, background: bool) -> None:
        self._runner: TaskRunner[int | None] = TaskRunner(background, "time offset estimation")
        self._retry = RetryPolicy(10, 60)
        self._clip: VideoClip | None = None
        self._pending_lengths: list[float] = []

    def request_estimate(self, now: float) -> None:
        if self._clip is None and now >= self._retry.due:
            self._retry.record_attempt(now)
            self._clip, self._pending_lengths = VideoClip(), list(_CLIP_SECONDS)

    def add_pair(self, pair: Pair, calibration: Calibration) -> int | None:
        """Returns a new total time offset in nanoseconds, when there is one."""
        if (clip := self._clip) is None:
            return None
        clip.add_pair(pair)
        is_due = (
            clip.is_usable
            and self._pending_lengths
            and (clip.is_complete or clip.seconds >= self._pending_lengths[0])
        )
        if is_due and not self._runner.is_busy:
            self._pending_lengths = [] if clip.is_complete else self._pending_lengths[1:]
            snapshot = replace(clip, times_ns=list(clip.times_ns), pairs=list(clip.pairs))
            self._runner.start_task(lambda: estimate_time_offset(snapshot, calibration))
        residual_ns = self._runner.poll_result()
        is_exhausted = not self._pending_lengths or clip.restart_count > 3
        if residual_ns is not None or (is_exhausted and not self._runner.is_busy):
            self._clip = None
        if residual_ns is None or abs(residual_ns) <= clip.interval_ns / 2:
            return None
        offset_ns = clip.time_offset_ns + residual_ns
        log.info("the motion shows a time offset of %+.3f s, added to thermal", offset_ns / SECOND)
        return offset_ns

    def close(self) -> None:
        self._runner.close()


def _is_consistent(points: Correspondences, calibration: Calibration) -> bool:
    """Returns whether the matches lie on their lines, apart from one offset for each pair."""
    across = points.decompose_displacements(calibration)[1]
    for index in np.unique(points.pair_index):
        across[points.pair_index == index] -= np.median(across[points.pair_index == index])
    off_line_count = np.sum(np.abs(across) > get_tolerance(calibration))
    return bool(off_line_count <= _MAX_OFF_LINE_FRACTION * len(points))


def _has_direction_changed(old: Calibration, new: Calibration) -> bool:
    if old.epipole is None:
        return True
    first, second = (c.compute_epipolar_directions(old.overlap[1][::16]) for c in (old, new))
    return bool(np.abs((first * second).sum(axis=1)).min() < np.cos(_MIN_DIRECTION_CHANGE))
