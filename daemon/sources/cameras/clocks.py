"""Converting two cameras' timestamps to one clock."""

import time
from collections import deque
from typing import NamedTuple

from crossband.frames import SECOND, Clock

_SAME_CLOCK_NS = SECOND  # no camera has more latency, so a longer delay means another clock
_WINDOW_NS = 5 * SECOND
_MAX_JITTER_NS = 150_000_000  # a later frame is from a backlog, or its clock paused
_SETTLING_NS = SECOND // 2
_BURST_NS = 15_000_000


class CaptureTime(NamedTuple):
    time_ns: int
    clock: Clock = "unix"
    is_uncertain: bool = False


class CameraClock:
    """Tracks the offset between one camera's timestamps and the host's clock.

    Arrival is capture plus a delay that jitters but is never negative, so the minimum of arrival
    minus timestamp over a sliding window is the best estimate of the offset.
    """

    def __init__(self, is_relative: bool) -> None:
        self.peer: CameraClock | None = None  # the other camera's
        self._is_relative = is_relative
        self._offset_ns: int | None = None  # host monotonic minus camera
        self._previous: tuple[int, int] | None = None  # timestamp and arrival
        # Streaming time excludes silences, which must not expire the estimate.
        self._streaming_ns = self._last_on_time_ns = 0
        self._minima: deque[tuple[int, int]] = deque()  # streaming time and offset, both rising

    def reset(self) -> None:
        self._previous = None

    def estimate_capture_time(self, timestamp_ns: int | None, arrived_ns: int) -> CaptureTime:
        """Converts a camera's timestamp, given the frame's monotonic time of arrival."""
        to_unix_ns = time.time_ns() - time.monotonic_ns()
        is_stuck = self._previous is not None and timestamp_ns == self._previous[0]
        if timestamp_ns is None or is_stuck or (timestamp_ns == 0 and not self._is_relative):
            return CaptureTime(arrived_ns + to_unix_ns)
        offset_ns, is_uncertain = self._update_offset(timestamp_ns, arrived_ns)
        if not self._is_relative:
            if abs(offset_ns + to_unix_ns) < _SAME_CLOCK_NS:
                return CaptureTime(timestamp_ns)
            if abs(offset_ns) < _SAME_CLOCK_NS:  # V4L2 uses the host's monotonic clock
                return CaptureTime(timestamp_ns + to_unix_ns)
            if self._shares_peer_clock(offset_ns):
                return CaptureTime(timestamp_ns, "sender")
        return CaptureTime(timestamp_ns + offset_ns + to_unix_ns, is_uncertain=is_uncertain)

    def _update_offset(self, timestamp_ns: int, arrived_ns: int) -> tuple[int, bool]:
        """Returns the offset, and whether this frame is inconsistent with it."""
        offset_ns, minima = arrived_ns - timestamp_ns, self._minima
        if self._previous is None or timestamp_ns < self._previous[0]:  # the camera restarted
            minima.clear()
            self._streaming_ns = self._last_on_time_ns = 0
        else:
            self._streaming_ns += min(max(arrived_ns - self._previous[1], 0), _SETTLING_NS // 2)
        delay_ns = offset_ns - minima[0][1] if minima else -SECOND
        # On connecting, buffered frames arrive in a burst, each with less delay than the last.
        is_uncertain = delay_ns < -_BURST_NS and self._streaming_ns < _SETTLING_NS
        if delay_ns <= _MAX_JITTER_NS:
            self._last_on_time_ns = self._streaming_ns
        elif self._streaming_ns - self._last_on_time_ns > _SETTLING_NS:  # too long for a backlog
            minima.clear()
            self._last_on_time_ns = self._streaming_ns
        else:
            is_uncertain = True
        while minima and minima[-1][1] >= offset_ns:
            minima.pop()
        minima.append((self._streaming_ns, offset_ns))
        while minima[0][0] < self._streaming_ns - _WINDOW_NS:
            minima.popleft()
        self._previous, self._offset_ns = (timestamp_ns, arrived_ns), minima[0][1]
        return self._offset_ns, is_uncertain

    def _shares_peer_clock(self, offset_ns: int) -> bool:
        """True when both cameras use ROS's simulated time, or one remote computer's clock."""
        peer = self.peer
        if peer is None or peer._is_relative or peer._offset_ns is None:
            return False
        return abs(peer._offset_ns - offset_ns) < _SAME_CLOCK_NS
