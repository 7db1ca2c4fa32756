"""Runs a stream's slow work with backoff: inline, or on a background thread."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

from crossband.calib.estimation.image_pairs import GrayPair
from crossband.calib.estimation.measurement import MatchCollector
from crossband.calib.methods.automatic import AutomaticCalibrator
from crossband.calib.result import CalibrationError, CalibrationResult
from crossband.errors import CrossbandError
from crossband.geometry import Calibration
from crossband.models.matching.matcher import Matcher

BUFFERED_PAIR_COUNT, LOCAL_PAIR_COUNT = 4, 2

Outcome = CalibrationResult | CalibrationError
Result = TypeVar("Result")

log = logging.getLogger("crossband.calib")


@dataclass
class RetryPolicy:
    """Exponential backoff, in seconds of the stream's own time."""

    min_delay: float
    max_delay: float
    delay: float = 0.0
    due: float = 0.0

    def record_attempt(self, now: float) -> None:
        self.delay = min(max(3 * self.delay, self.min_delay), self.max_delay)
        self.due = now + self.delay

    def reset_backoff(self, now: float) -> None:
        self.delay, self.due = 0, now


class TaskRunner(Generic[Result]):
    """Runs one task at a time. A task that raises is logged, and its result is None."""

    def __init__(self, background: bool, description: str) -> None:
        self._executor = ThreadPoolExecutor(1, "crossband-calibrate") if background else None
        self._description = description
        self._future: Future[Result | None] | None = None

    @property
    def is_busy(self) -> bool:
        """True from `start_task` until its result is polled or discarded."""
        return self._future is not None

    def start_task(self, task: Callable[[], Result]) -> None:
        if self._executor:
            self._future = self._executor.submit(self._run_task, task)
        else:
            self._future = Future()
            self._future.set_result(self._run_task(task))

    def poll_result(self) -> Result | None:
        """Returns a finished task's result, once."""
        if self._future is None or not self._future.done():
            return None
        future, self._future = self._future, None
        return future.result()

    def discard_result(self) -> None:
        self._future = None

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown()

    def _run_task(self, task: Callable[[], Result]) -> Result | None:
        try:
            return task()
        except CancelledError:
            return None
        except Exception:  # matching goes on, and the caller's schedule retries the task
            log.exception("%s failed, and will be retried", self._description)
            return None


class CalibrationWorker:
    """Searches the newest pairs for the alignment."""

    def __init__(self, matcher: Matcher, background: bool) -> None:
        thread_count = 1 if background else min(2, matcher.threads)
        collector = MatchCollector(matcher, thread_count)
        self._calibrator = AutomaticCalibrator(collector, is_synchronized=False)
        self._runner: TaskRunner[Outcome] = TaskRunner(background, "calibration")
        self._pairs: deque[GrayPair] = deque(maxlen=BUFFERED_PAIR_COUNT)
        self._initial_retry = RetryPolicy(0.06, 5)
        # A rig that had an alignment is rarely far from it, and a global search is expensive.
        self._local_retry, self._global_retry = RetryPolicy(0.5, 4), RetryPolicy(6, 60)

    def submit_pair(self, pair: GrayPair, now: float, prior: Calibration | None) -> None:
        """Buffers the pair, and starts an attempt if one is due."""
        self._pairs.append(pair)
        retry = self._local_retry if prior else self._initial_retry
        if self._runner.is_busy or now < retry.due:
            return
        retry.record_attempt(now)
        attempt = partial(self._run_attempt, self._calibrator, list(self._pairs), now, prior)
        self._runner.start_task(attempt)

    def poll_outcome(self) -> Outcome | None:
        return self._runner.poll_result()

    def cancel_attempt(self) -> None:
        """Also discards the buffered pairs, and resets the backoff."""
        collector = self._calibrator.collector
        collector.cancelled.set()
        collector = replace(collector, cancelled=threading.Event())
        self._calibrator = replace(self._calibrator, collector=collector)
        self._runner.discard_result()
        self._pairs.clear()
        self._initial_retry.delay = self._local_retry.delay = 0

    def close(self) -> None:
        self.cancel_attempt()
        self._runner.close()

    def _run_attempt(
        self,
        calibrator: AutomaticCalibrator,
        pairs: list[GrayPair],
        now: float,
        prior: Calibration | None,
    ) -> Outcome:
        is_global_due = now >= self._global_retry.due
        if prior is None:  # only now and then for unequal pixel aspects, which takes longest
            outcome = _try_calibrate(
                replace(calibrator, max_stages=None if is_global_due else 1), pairs, None
            )
            if is_global_due:
                self._global_retry.record_attempt(now)
            return outcome
        known = prior.mapping  # a bump changes neither the lenses nor the pixel aspects
        calibrator = replace(
            calibrator, visible_lens=known.visible, thermal_lens=known.thermal, max_stages=1
        )
        outcome = _try_calibrate(calibrator, pairs[-LOCAL_PAIR_COUNT:], prior)
        if isinstance(outcome, CalibrationError) and is_global_due:
            self._global_retry.record_attempt(now)
            outcome = _try_calibrate(calibrator, pairs[-1:], None)
        return outcome


def _try_calibrate(
    calibrator: AutomaticCalibrator, pairs: list[GrayPair], prior: Calibration | None
) -> Outcome:
    try:
        return calibrator.calibrate_pairs(pairs, prior)
    except CrossbandError as error:
        return CalibrationError(str(error))  # without the traceback, which references the frames
