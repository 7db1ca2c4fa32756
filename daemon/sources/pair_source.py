"""The queue of pairs between the threads that decode them and the thread that matches them."""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

from crossband.daemon.sources.cameras.reader import CameraReader
from crossband.daemon.sources.freezes import StaleFrame, StaleFrameTracker, detect_freeze
from crossband.daemon.sources.recordings.base import Recording
from crossband.frames import SECOND, DropReason, FrameCounter, Freeze, Modality, Pair
from crossband.geometry import Calibration
from crossband.wire import State

SourceFault = tuple[State, str]  # the state and its detail
Source = TypeVar("Source", bound="PairSource")

_QUEUE_LENGTH = 3
_MAX_PAUSE_NS = 2 * SECOND  # a longer gap in a recording is shortened to this


class _QueuedPair(NamedTuple):
    pair: Pair
    stale_frames: list[StaleFrame]

    @property
    def is_brief_repeat(self) -> bool:
        return any(stale.is_brief_repeat for stale in self.stale_frames)


class PairSource(ABC):
    """A live source replaces a queued pair with a newer one; any other source drops nothing."""

    length: int | None = None  # pairs, if known

    def __init__(self, counter: FrameCounter, is_live: bool) -> None:
        self.counter, self.is_live = counter, is_live
        self.readers: dict[Modality, CameraReader] = {}  # empty for a recording
        self.has_ended = False  # every pair has been returned
        self._queue: deque[_QueuedPair | Exception | None] = deque()  # None marks the end
        self._queue_changed = threading.Condition()
        self._closed = threading.Event()
        self._stale_frame_tracker = StaleFrameTracker()
        self._last_freeze: tuple[Freeze, int] | None = None  # with its monotonic time

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def set_time_offset(self, offset_ns: int, from_index: int = 0) -> None:
        """Sets the calibration's time offset, which adds to `--thermal-offset-ms`.

        Args:
            offset_ns: Added to thermal capture times before pairing.
            from_index: An upper bound on the number of pairs returned so far. A recording applies
                the offset at a fixed distance after it, so that a replay is deterministic.
        """

    def get_pair(
        self, timeout: float | None = None, calibration: Calibration | None = None
    ) -> Pair | None:
        """Returns the next pair, or None after `timeout` seconds or at the end.

        A live source counts and skips frozen pairs; any other source sets their `freeze`. With a
        `calibration`, motion outside the cameras' overlap is no evidence of a freeze.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        while queued := self._pop_queue(deadline and deadline - time.monotonic()):
            freeze = detect_freeze(queued.stale_frames, calibration)
            if not freeze:
                self._last_freeze = None
                return queued.pair
            if not self.is_live:
                return replace(queued.pair, freeze=freeze)
            self._last_freeze = None if freeze.is_brief else (freeze, time.monotonic_ns())
            self.counter.count_pair_dropped("repeat" if freeze.is_brief else "frozen")
        return None

    def get_fault(self) -> SourceFault | None:
        """Returns the reason why no pairs arrive, or None."""
        last_freeze = self._last_freeze
        if last_freeze and time.monotonic_ns() - last_freeze[1] < SECOND:
            return "frozen", last_freeze[0].description
        return None

    def close(self) -> None:
        with self._queue_changed:
            self._closed.set()
            self._clear_queue("shutdown")
            self._queue_changed.notify_all()

    def __iter__(self) -> Iterator[Pair]:
        """Yields the pairs that are not frozen."""
        while not self.has_ended:
            if (pair := self.get_pair()) and not pair.freeze:
                yield pair

    def __enter__(self: Source) -> Source:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _pop_queue(self, timeout: float | None) -> _QueuedPair | None:
        with self._queue_changed:
            self._queue_changed.wait_for(lambda: self._queue or self._closed.is_set(), timeout)
            if not self._queue:
                self.has_ended = self._closed.is_set()
                return None
            item = self._queue.popleft()
            self._queue_changed.notify_all()
        self.has_ended = not isinstance(item, _QueuedPair)
        if isinstance(item, Exception):
            raise item
        return item

    def _put_pair(self, pair: Pair) -> None:
        queued = _QueuedPair(pair, self._stale_frame_tracker.find_stale_frames(pair))
        with self._queue_changed:
            if self.is_live and self._queue:
                if queued.is_brief_repeat:  # it may be skipped, so it must not evict a new frame
                    self.counter.count_pair_dropped("overload")
                    return
                self._clear_queue("overload")
            self._queue_changed.wait_for(lambda: len(self._queue) < _QUEUE_LENGTH)
            self._queue.append(queued)
            if self._closed.is_set():
                self._clear_queue("shutdown")
            self._queue_changed.notify_all()

    def _put_end(self, error: Exception | None) -> None:
        with self._queue_changed:
            self._queue.append(error)
            self._queue_changed.notify_all()

    def _clear_queue(self, reason: DropReason) -> None:
        while self._queue:
            if isinstance(self._queue.pop(), _QueuedPair):
                self.counter.count_pair_dropped(reason)


class PlaybackSource(PairSource):
    """A recording, decoded ahead on its own thread; `rate` 1 is real time, and 0 full speed."""

    def __init__(self, recording: Recording, rate: float = 0, is_live: bool = False) -> None:
        super().__init__(recording.counter, is_live)
        self.length = recording.length
        self._recording, self._rate = recording, rate
        self._offset_changes: deque[tuple[int, int]] = deque()  # pair index, offset
        self._thread = threading.Thread(target=self._decode_pairs, name="decoder", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def set_time_offset(self, offset_ns: int, from_index: int = 0) -> None:
        # The decoder may have filled the queue, and begun one more pair.
        self._offset_changes.append((from_index + _QUEUE_LENGTH + 1, offset_ns))

    def close(self) -> None:
        super().close()
        if self._thread.is_alive():
            self._thread.join(0.3)

    def _decode_pairs(self) -> None:
        try:
            pairs = self._pace_pairs() if self._rate else self._recording
            for next_index, pair in enumerate(pairs, 1):
                self._put_pair(pair)
                if self._closed.is_set():
                    return
                while self._offset_changes and self._offset_changes[0][0] <= next_index:
                    self._recording.time_offset_ns = self._offset_changes.popleft()[1]
        except Exception as error:  # raised again by `get_pair`
            self._put_end(error)
        else:
            self._put_end(None)

    def _pace_pairs(self) -> Iterator[Pair]:
        due_ns, previous = 0, None
        for pair in self._recording:
            if previous is None:
                due_ns = time.monotonic_ns()
            else:
                step_ns = pair.visible.time_ns - previous.visible.time_ns
                if step_ns < 0 or pair.sequence != previous.sequence:
                    step_ns = SECOND // 30
                due_ns += round(min(step_ns, _MAX_PAUSE_NS) / self._rate)
            # After a stall, continue at the normal rate instead of catching up.
            due_ns = max(due_ns, time.monotonic_ns() - SECOND // 2)
            self._closed.wait((due_ns - time.monotonic_ns()) / SECOND)
            previous = pair
            yield replace(pair, thermal=replace(pair.thermal, arrived_ns=time.monotonic_ns()))
