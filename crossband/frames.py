"""Frames, pairs of frames, and counters of the frames read and dropped."""

import threading
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

Image = NDArray[Any]  # (H, W) gray or (H, W, 3 | 4) BGR(A); 8-bit, 16-bit or float
Modality = Literal["visible", "thermal"]
MODALITIES: tuple[Modality, Modality] = ("visible", "thermal")

# unix: since 1970. sender: the clock that both cameras' pushed frames share.
# recording: the recording's own timeline.
# nominal: derived from the frame number, where the recording has no timestamps.
Clock = Literal["unix", "sender", "recording", "nominal"]

DropReason = Literal["corrupt", "unpaired", "overload", "repeat", "frozen", "shutdown"]

SECOND = 1_000_000_000  # nanoseconds


@dataclass(frozen=True)
class Frame:
    """One decoded image, in its camera's original pixels."""

    image: Image
    number: int
    time_ns: int  # capture time on `clock`
    clock: Clock = "nominal"
    arrived_ns: int | None = None  # time.monotonic_ns() when a live camera delivered it
    is_time_uncertain: bool = False  # the camera's clock offset has not converged yet

    @property
    def size(self) -> tuple[int, int]:
        """Width, height."""
        return self.image.shape[1], self.image.shape[0]


class Freeze(NamedTuple):
    """One camera repeats an earlier image, and the scene has moved since."""

    modality: Modality
    is_brief: bool  # within the time for which a slow camera normally repeats a frame

    @property
    def description(self) -> str:
        return f"the {self.modality} camera repeats an old frame while the scene moves"


@dataclass(frozen=True)
class Pair:
    """A visible and a thermal frame that were captured at the same time."""

    visible: Frame
    thermal: Frame
    sequence: str = ""  # the clip or directory within a recording, such as "set00/V000"
    name: str = ""  # the visible file's stem, in a recording of images
    freeze: Freeze | None = None
    time_offset_ns: int = 0  # the calibration's time offset that `thermal.time_ns` includes

    @property
    def skew_ns(self) -> int:
        """The thermal capture time minus the visible one."""
        return self.thermal.time_ns - self.visible.time_ns


class FrameCounter:
    """Counts each camera's frames read, and frames dropped by reason. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read: Counter[Modality] = Counter()
        self._dropped: dict[Modality, Counter[str]] = {name: Counter() for name in MODALITIES}

    def count_read(self, modality: Modality, count: int = 1) -> None:
        with self._lock:
            self._read[modality] += count

    def count_dropped(self, modality: Modality, reason: DropReason, count: int = 1) -> None:
        if count:
            with self._lock:
                self._dropped[modality][reason] += count

    def count_skipped(self, modality: Modality, reason: DropReason, count: int = 1) -> None:
        """Counts frames as both read and dropped."""
        self.count_read(modality, count)
        self.count_dropped(modality, reason, count)

    def count_pair_read(self) -> None:
        for modality in MODALITIES:
            self.count_read(modality)

    def count_pair_dropped(self, reason: DropReason) -> None:
        for modality in MODALITIES:
            self.count_dropped(modality, reason)

    def get_read_count(self, modality: Modality) -> int:
        return self._read[modality]

    def get_drop_counts(self, modality: Modality) -> dict[str, int]:
        with self._lock:
            return dict(self._dropped[modality])
