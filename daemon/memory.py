"""Returns freed memory to the system, so that resident size does not grow with each fault."""

import ctypes
import os
import platform
import time

_STATE_CHANGE_DELAY_SECONDS, _PERIOD_SECONDS = 3.0, 60.0
_M_ARENA_MAX = -8  # from malloc.h

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def configure_allocator() -> None:
    """Bounds caches and arenas. Call it before loading torch or starting threads."""
    # Each calibration brings new image shapes, and oneDNN and torch each cache 1024 kernels.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    if _glibc:  # a per-thread arena never shrinks below its peak
        _glibc.mallopt(_M_ARENA_MAX, 1)


class MemoryTrimmer:
    """Releases the heap that a frame backlog or a calibration used.

    Trimming slows the next pair, so it is rare: soon after a change of state, and each minute.
    """

    def __init__(self) -> None:
        self._next_trim_time = time.monotonic() + _PERIOD_SECONDS

    def trim_if_due(self, state_has_changed: bool) -> None:
        now = time.monotonic()
        if state_has_changed:
            self._next_trim_time = min(self._next_trim_time, now + _STATE_CHANGE_DELAY_SECONDS)
        if _glibc and now >= self._next_trim_time:
            _glibc.malloc_trim(0)
            self._next_trim_time = now + _PERIOD_SECONDS
