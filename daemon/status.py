"""The daemon's state and running totals, from which status messages and metrics are built."""

import math
import threading
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossband.daemon.pipeline import PairResult, Pipeline
from crossband.daemon.sources.pair_source import SourceFault
from crossband.frames import MODALITIES, Modality
from crossband.wire import MatchMessage, StatusMessage

STALL_SECONDS = 10.0
_DEBOUNCE_SECONDS = 0.5  # a few empty pairs among good ones do not change the state
_RATE_WINDOW_SECONDS = 2.0
_TIME_BOUNDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.2, 0.5, 1, 2)


class Histogram:
    """Accepts a whole array, where prometheus_client's would cost one call for each match."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = [*bounds, math.inf]  # inclusive upper bounds
        self.counts = [0] * len(self.bounds)
        self.sum = 0.0

    def add_value(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value

    def add_values(self, values: NDArray[np.float32]) -> None:
        added = np.bincount(np.searchsorted(self.bounds, values), minlength=len(self.bounds))
        self.counts = list(map(add, self.counts, added.tolist()))
        self.sum += float(values.sum())

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def mean(self) -> float:
        return self.sum / max(self.count, 1)


class Statistics:
    """Totals over a run's pairs, in constant memory."""

    def __init__(self) -> None:
        self.matches = Histogram((0, 5, 10, 25, 50, 100, 200, 400, 800))
        self.scores = Histogram((0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1))
        self.latency = Histogram(_TIME_BOUNDS)
        self.skew = Histogram(_TIME_BOUNDS)
        self.stages: dict[str, Histogram] = {}

    def add_pair(self, message: MatchMessage, stage_seconds: dict[str, float]) -> None:
        self.matches.add_value(len(message.score))
        self.scores.add_values(message.score)
        self.latency.add_value(message.latency_ns / 1e9)
        self.skew.add_value(abs(message.skew_ns) / 1e9)
        for stage, seconds in stage_seconds.items():
            if stage not in self.stages:  # copied, since a scrape may be iterating over it
                self.stages = {**self.stages, stage: Histogram(_TIME_BOUNDS)}
            self.stages[stage].add_value(seconds)


class StatusMonitor:
    """The `record_` methods belong to the matching thread; the rest are safe from any thread."""

    def __init__(self, pipeline: Pipeline, identity: dict[str, Any]) -> None:
        """`identity` holds the fields that are the same in every status, such as `rig`."""
        self.identity = identity
        self.statistics = Statistics()
        self._source, self._calibrator = pipeline.source, pipeline.calibrator
        self._lock = threading.Lock()
        self._last_message: MatchMessage | None = None
        self._pair_state: SourceFault = "starting", ""
        self._finish_times: deque[float] = deque(maxlen=1024)
        self._heartbeat_time = time.monotonic()
        self._last_ok_time = -math.inf

    def record_heartbeat(self) -> None:
        self._heartbeat_time = time.monotonic()

    def record_pair(
        self, message: MatchMessage, result: PairResult, stage_seconds: dict[str, float]
    ) -> bool:
        """Returns whether the state has changed."""
        now, previous_state = time.monotonic(), self._pair_state[0]
        self.statistics.add_pair(message, stage_seconds)
        with self._lock:
            self._last_message = message
            self._finish_times.append(now)
        if result.state == "ok":
            self._last_ok_time = now
        is_empty = result.state in ("no_matches", "dark")
        is_transient = is_empty and now - self._last_ok_time < _DEBOUNCE_SECONDS
        if not is_transient and result.state != "repeat":
            self._pair_state = result.state, result.detail
        return self._pair_state[0] != previous_state

    @property
    def is_alive(self) -> bool:
        """A replay never stalls, since its subscribers may block it indefinitely."""
        return not self._source.is_live or time.monotonic() - self._heartbeat_time < STALL_SECONDS

    def get_state(self) -> SourceFault:
        if not self.is_alive:
            return "stalled", f"matching has been blocked for over {STALL_SECONDS:g} s"
        return self._source.get_fault() or self._pair_state

    def get_status(self) -> StatusMessage:
        state, detail = self.get_state()
        message, calibration = self._last_message, self._calibrator.calibration
        return StatusMessage(
            **self.identity,
            mode="live" if self._source.is_live else "replay",
            state=state,
            detail=detail,
            sent_ns=time.time_ns(),
            last_seq=message.seq if message else None,
            pairs_per_second=self._compute_pair_rate(),
            matches=len(message.score) if message else 0,
            latency_ns=message.latency_ns if message else None,
            skew_ns=message.skew_ns if message else None,
            cameras={modality: self._get_camera_status(modality) for modality in MODALITIES},
            calibration_id=calibration.id if calibration else None,
            calibration=calibration.as_dict() if calibration else None,
            alignment=self._calibrator.report.as_dict(),
        )

    def _compute_pair_rate(self) -> float:
        now = time.monotonic()
        with self._lock:
            times = [t for t in self._finish_times if now - t < _RATE_WINDOW_SECONDS]
        if len(times) < 2:
            return len(times) / _RATE_WINDOW_SECONDS
        # Pairs that were in flight together finish together, so the interval has a floor.
        return round((len(times) - 1) / max(times[-1] - times[0], _DEBOUNCE_SECONDS), 1)

    def _get_camera_status(self, modality: Modality) -> dict[str, Any]:
        counter, reader = self._source.counter, self._source.readers.get(modality)
        size = reader.size if reader else getattr(self._last_message, f"{modality}_size", None)
        return {
            "connected": not (reader and reader.get_fault()),
            "size": size,
            "frames": counter.get_read_count(modality),
            "dropped": counter.get_drop_counts(modality),
            "frames_per_second": round(reader.frames_per_second, 1) if reader else None,
            "reconnects": reader.reconnects if reader else 0,
        }
