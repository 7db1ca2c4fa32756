"""SIGINT, SIGTERM and SIGHUP, as events for the main thread."""

import os
import queue
import signal
import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import Literal

from crossband.errors import CrossbandError

Event = Literal["stop", "reload", "changed", "done"]

_EVENTS: dict[str, Event] = {"SIGINT": "stop", "SIGTERM": "stop", "SIGHUP": "reload"}


class InterruptError(CrossbandError):
    """A stop signal arrived before the command's output was complete."""


class Signals:
    """Enter it before any slow import: until `arm` is called, a stop exits immediately."""

    def __init__(self, stop_is_error: bool = False) -> None:
        """With `stop_is_error`, an interrupted command exits with 128 plus the signal's number."""
        self.stop_is_error = stop_is_error
        self.stop = threading.Event()
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()  # safe in a signal handler
        self._is_armed = False
        self._stop_signal: signal.Signals | None = None

    def arm(self) -> None:
        """Makes a stop an event, once there is output to flush."""
        self._is_armed = True

    def create_error(self, progress: str) -> InterruptError:
        return InterruptError(f"interrupted by {getattr(self._stop_signal, 'name', '')} {progress}")

    def post(self, event: Event) -> None:
        self._events.put(event)

    def wait(self, timeout: float) -> Event | None:
        with suppress(queue.Empty):
            return self._events.get(timeout=max(timeout, 0))
        return None

    def __enter__(self) -> "Signals":
        numbers = [getattr(signal, name) for name in _EVENTS if hasattr(signal, name)]
        self._previous_handlers = {
            number: signal.signal(number, self._handle_signal) for number in numbers
        }
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if self._stop_signal and error is None:
            _exit_immediately(0)
        if self._stop_signal and isinstance(error, InterruptError):
            with suppress(OSError):
                print(f"error: {error}", file=sys.stderr, flush=True)
            _exit_immediately(128 + self._stop_signal)
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        event = _EVENTS[signal.Signals(number).name]
        if event == "stop":
            if not self._is_armed:
                os._exit(128 + number if self.stop_is_error else 0)
            self._stop_signal = signal.Signals(number)
            # From another thread, as this one may have been interrupted inside `stop.wait`.
            threading.Thread(target=self.stop.set).start()
        self.post(event)


def interrupt_on_sigterm() -> None:
    """For commands whose only clean-up is to leave a loop on KeyboardInterrupt."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _exit_immediately(code: int) -> None:
    """A thread that is stuck in a driver could hang or crash the interpreter's own shutdown."""
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(code)
