"""The interface of a destination for matches."""

import threading
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Protocol

from crossband.documents import prefix_errors
from crossband.frames import Pair
from crossband.wire import MatchMessage


class Output(Protocol):
    @property
    def needs_registration(self) -> bool:
        """Whether the next message must have its `registration`. Read once before each pair."""

    def write(self, message: MatchMessage, pair: Pair) -> None:
        """Called once for each pair, on the matching thread."""


class EncodedOutput(ABC):
    """A file that is created, or an old one replaced, only when the first pair arrives."""

    needs_registration = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()  # a stop signal can close it during a write
        self._is_open = self._is_closed = False

    def write(self, message: MatchMessage, pair: Pair) -> None:
        with self._lock, prefix_errors(self.path):
            if self._is_closed:
                return
            if not self._is_open:
                self._open_file(message)
                self._is_open = True
            self._append_pair(message, pair)

    def close(self) -> None:
        with self._lock, prefix_errors(self.path):
            self._is_closed = True
            if self._is_open:
                self._finalize_file()

    @abstractmethod
    def _open_file(self, first_message: MatchMessage) -> None: ...

    @abstractmethod
    def _append_pair(self, message: MatchMessage, pair: Pair) -> None: ...

    @abstractmethod
    def _finalize_file(self) -> None: ...
