"""Pairing two cameras' frames by capture time, live and in recordings."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import Protocol, TypeVar

from crossband.frames import MODALITIES, SECOND, Frame, FrameCounter, Modality, Pair

MIN_TOLERANCE_NS = 20_000_000
MAX_LIVE_TOLERANCE_NS = 60_000_000  # what two 8.6 Hz cameras need
_INTERVAL_FRACTION = 0.6  # a stream has a frame within half its interval; the rest allows jitter
_MAX_LAG_NS = 3 * SECOND // 2  # of one live camera behind the other
_MAX_QUEUE_BYTES = 256 * 2**20


class Timestamped(Protocol):
    @property
    def time_ns(self) -> int: ...


T = TypeVar("T", bound=Timestamped)


def compute_tolerance_ns(*intervals_ns: float) -> int:
    """Returns the maximum skew of a pair from streams with these frame intervals."""
    return max(MIN_TOLERANCE_NS, round(_INTERVAL_FRACTION * min(intervals_ns)))


def pop_pairs(
    queues: Mapping[Modality, deque[T]],
    intervals_ns: Mapping[Modality, float],
    tolerance_ns: int,
    get_time_offset_ns: Callable[[], int],
    on_unpaired: Callable[[Modality], None],
) -> Iterator[tuple[T, T]]:
    """Pops nearest neighbors in time, until a decision needs a frame that is not queued yet.

    Args:
        queues: Each camera's frames, in time order.
        intervals_ns: The expected time from each queue's last frame to the next.
        tolerance_ns: The maximum skew of a pair.
        get_time_offset_ns: Returns what to add to thermal times; it may change between pairs.
        on_unpaired: Called for each frame that is popped without a partner.
    """
    visible, thermal = queues["visible"], queues["thermal"]
    while visible and thermal:
        skew_ns = thermal[0].time_ns + get_time_offset_ns() - visible[0].time_ns
        earlier: Modality = "thermal" if skew_ns < 0 else "visible"
        queue, gap_ns = queues[earlier], abs(skew_ns)
        is_next_closer = len(queue) > 1 and 0 < queue[1].time_ns - queue[0].time_ns < 2 * gap_ns
        if gap_ns > tolerance_ns or is_next_closer:
            queue.popleft()
            on_unpaired(earlier)
        elif len(queue) == 1 and gap_ns > _INTERVAL_FRACTION * intervals_ns[earlier]:
            return  # the earlier camera's next frame is expected to be closer
        else:
            yield visible.popleft(), thermal.popleft()


def pair_by_time(
    visible: Iterable[T],
    thermal: Iterable[T],
    tolerance_ns: int,
    get_time_offset_ns: Callable[[], int] = lambda: 0,
    on_unpaired: Callable[[Modality], None] = lambda modality: None,
) -> Iterator[tuple[T, T]]:
    """Runs `pop_pairs` over two recorded streams, reading each to its end."""
    streams: dict[Modality, Iterator[T]] = {"visible": iter(visible), "thermal": iter(thermal)}
    queues: dict[Modality, deque[T]] = {modality: deque() for modality in MODALITIES}
    # A recording's next frame can always be read, so it is awaited until the stream ends.
    intervals_ns = dict.fromkeys(MODALITIES, 0.0)
    while streams:
        modality = min(streams, key=lambda name: len(queues[name]))
        if (frame := next(streams[modality], None)) is None:
            del streams[modality]
            intervals_ns[modality] = math.inf
        else:
            queues[modality].append(frame)
        yield from pop_pairs(queues, intervals_ns, tolerance_ns, get_time_offset_ns, on_unpaired)
        if any(name not in streams and not queues[name] for name in MODALITIES):
            for name, queue in queues.items():
                while queue:
                    queue.popleft()
                    on_unpaired(name)


class LivePairer:
    """Runs `pop_pairs` over two live cameras, with bounded queues. Not thread-safe."""

    def __init__(
        self,
        counter: FrameCounter,
        tolerance_ns: int | None = None,
        camera_offsets_ns: Mapping[Modality, int] | None = None,
    ) -> None:
        self.time_offset_ns = 0  # the calibration's, which adds to the thermal camera's own
        self._counter, self._tolerance_ns = counter, tolerance_ns
        self._camera_offsets_ns = camera_offsets_ns or dict.fromkeys(MODALITIES, 0)
        self._queues: dict[Modality, deque[Frame]] = {name: deque() for name in MODALITIES}
        self._times_ns: dict[Modality, deque[int]] = {name: deque(maxlen=9) for name in MODALITIES}

    @property
    def tolerance_ns(self) -> int:
        automatic_ns = compute_tolerance_ns(*self._estimate_intervals_ns().values())
        return self._tolerance_ns or min(automatic_ns, MAX_LIVE_TOLERANCE_NS)

    def add_frame(self, modality: Modality, frame: Frame) -> list[Pair]:
        """Returns the pairs that this frame completes."""
        if frame.is_time_uncertain:
            self._count_unpaired(modality)
            return []
        self._enqueue_frame(modality, _shift_time(frame, self._camera_offsets_ns[modality]))
        offset_ns = self.time_offset_ns
        pairs = pop_pairs(
            self._queues,
            self._estimate_intervals_ns(),
            self.tolerance_ns,
            lambda: offset_ns,
            self._count_unpaired,
        )
        return [
            Pair(visible, _shift_time(thermal, offset_ns), time_offset_ns=offset_ns)
            for visible, thermal in pairs
        ]

    def discard_frames(self) -> None:
        for modality, queue in self._queues.items():
            self._counter.count_dropped(modality, "shutdown", len(queue))
            queue.clear()

    def describe_skew(self) -> str:
        """Explains why no frames pair."""
        visible = self._times_ns["visible"]
        thermal = [time_ns + self.time_offset_ns for time_ns in self._times_ns["thermal"]]
        skew_ns = min((b - a for a in visible for b in thermal), key=abs, default=0)
        if visible and thermal and abs(thermal[-1] - visible[-1]) > 4 * MAX_LIVE_TOLERANCE_NS:
            skew_ns = thermal[-1] - visible[-1]
        return (
            f"thermal frames are stamped {abs(skew_ns) / 1e6:.0f} ms "
            f"{'after' if skew_ns > 0 else 'before'} the visible ones, and a pair allows "
            f"{self.tolerance_ns / 1e6:g} ms: check --thermal-offset-ms and --max-skew-ms"
        )

    def _enqueue_frame(self, modality: Modality, frame: Frame) -> None:
        # Frames from before a clock step, or on another clock, would block the later ones.
        for name, queue in self._queues.items():
            while queue and (
                queue[-1].clock != frame.clock
                or (name == modality and queue[-1].time_ns > frame.time_ns)
            ):
                queue.pop()
                self._count_unpaired(name)
        queue = self._queues[modality]
        queue.append(frame)
        self._times_ns[modality].append(frame.time_ns)
        max_length = max(2, min(512, _MAX_QUEUE_BYTES // frame.image.nbytes))
        while len(queue) > max_length or frame.time_ns - queue[0].time_ns > _MAX_LAG_NS:
            queue.popleft()
            self._count_unpaired(modality)

    def _estimate_intervals_ns(self) -> dict[Modality, float]:
        return {
            modality: median([b - a for a, b in pairwise(times_ns) if b > a] or [SECOND / 30])
            for modality, times_ns in self._times_ns.items()
        }

    def _count_unpaired(self, modality: Modality) -> None:
        self._counter.count_dropped(modality, "unpaired")


def _shift_time(frame: Frame, offset_ns: int) -> Frame:
    return replace(frame, time_ns=frame.time_ns + offset_ns) if offset_ns else frame
