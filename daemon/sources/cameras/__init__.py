"""Live cameras: the interface that each kind implements."""

from collections.abc import Generator
from typing import NamedTuple, Protocol

from crossband.errors import CrossbandError
from crossband.frames import Image


class Capture(NamedTuple):
    image: Image
    timestamp_ns: int | None = None  # on the camera's own clock
    number: int | None = None
    buffered_ns: int = 0  # how long it is known to have waited on this computer


# A CrossbandError stands for a corrupt frame, and None for a poll that timed out.
Captures = Generator[Capture | CrossbandError | None, None, None]


class Camera(Protocol):
    format: str  # such as "h264 yuv420p"; set once connected
    has_relative_timestamps: bool  # they count from the start of the connection

    def read_captures(self) -> Captures:
        """Connects, and yields frames until the connection ends or raises CrossbandError."""

    def close(self) -> None: ...
