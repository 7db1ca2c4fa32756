"""The interface that every kind of recording implements."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from crossband.daemon.sources.pairing import compute_tolerance_ns, pair_by_time
from crossband.daemon.sources.sensor_layouts import SensorDecoder
from crossband.errors import CrossbandError
from crossband.frames import MODALITIES, Clock, Frame, FrameCounter, Image, Modality, Pair

log = logging.getLogger(__name__)

NOMINAL_RATE = 30  # frames a second, where a recording states none


@dataclass(frozen=True)
class Playback:
    """Options for reading a recording."""

    visible_offset_ns: int = 0  # added to each camera's times before pairing
    thermal_offset_ns: int = 0
    tolerance_ns: int | None = None  # the maximum skew in a pair; by default, from the frame rates
    threads: int | None = None  # for each decoder
    time_offset_ns: int = 0  # the initial `Recording.time_offset_ns`
    is_raw_thermal: bool = True  # see `SensorDecoder`
    visible_fps: float | None = None  # of an image stack, which states none
    thermal_fps: float | None = None

    def get_offset_ns(self, modality: Modality) -> int:
        return self.visible_offset_ns if modality == "visible" else self.thermal_offset_ns


class PendingFrame(NamedTuple):
    """A frame that is decoded only if it pairs."""

    number: int
    time_ns: int
    decode: Callable[[], Image]  # raises CrossbandError if the frame is corrupt


class PendingPair(NamedTuple):
    visible: PendingFrame
    thermal: PendingFrame
    clock: Clock = "recording"
    sequence: str = ""
    name: str = ""


class Recording(ABC):
    """Pairs in order. Each iteration starts from the beginning, and adds to `counter`."""

    length: int | None = None  # pairs; an estimate for video

    def __init__(self, playback: Playback) -> None:
        self.counter = FrameCounter()
        # The calibration's offset. The iterating thread may change it between pairs.
        self.time_offset_ns = playback.time_offset_ns
        self._playback = playback
        self._decoders = SensorDecoder(False), SensorDecoder(playback.is_raw_thermal)

    @abstractmethod
    def __iter__(self) -> Iterator[Pair]: ...

    def _get_tolerance_ns(self, *intervals_ns: float) -> int:
        return self._playback.tolerance_ns or compute_tolerance_ns(*intervals_ns)

    def _pair_frames(
        self,
        visible: Iterable[PendingFrame],
        thermal: Iterable[PendingFrame],
        tolerance_ns: int,
        sequence: str = "",
    ) -> Iterator[PendingPair]:
        def count_unpaired(modality: Modality) -> None:
            self.counter.count_skipped(modality, "unpaired")

        for frames in pair_by_time(
            visible, thermal, tolerance_ns, lambda: self.time_offset_ns, count_unpaired
        ):
            yield PendingPair(*frames, sequence=sequence)

    def _decode_pairs(self, pending_pairs: Iterable[PendingPair]) -> Iterator[Pair]:
        """Skips and counts corrupt frames; raises if there are pairs and none can be decoded."""
        last_error, has_pairs = None, False
        for pending in pending_pairs:
            self.counter.count_pair_read()
            try:
                pair = self._decode_pair(pending)
            except _CorruptFrameError as error:
                for modality in MODALITIES:
                    is_corrupt = modality == error.modality
                    self.counter.count_dropped(modality, "corrupt" if is_corrupt else "unpaired")
                if self.length != 1:
                    log.warning("skipping a pair: %s", error)
                last_error = error
            else:
                has_pairs = True
                yield pair
        if last_error and not has_pairs:
            raise last_error

    def _decode_pair(self, pending: PendingPair) -> Pair:
        frames = []
        for modality, decoder, offset_ns in zip(
            MODALITIES, self._decoders, (0, self.time_offset_ns), strict=True
        ):
            number, time_ns, decode = getattr(pending, modality)
            try:
                image = decoder.extract_image(decode())
            except CrossbandError as error:
                raise _CorruptFrameError(str(error), modality) from None
            frames.append(Frame(image, number, time_ns + offset_ns, pending.clock))
        visible, thermal = frames
        return Pair(visible, thermal, pending.sequence, pending.name, None, self.time_offset_ns)


class _CorruptFrameError(CrossbandError):
    def __init__(self, message: str, modality: Modality = "visible") -> None:
        super().__init__(message)
        self.modality = modality


def read_until_corrupt(recording: Iterable[Pair]) -> Iterator[Pair]:
    """Yields a truncated recording's pairs, then logs a warning; raises if it has none."""
    pair_count = 0
    try:
        for pair in recording:
            pair_count += 1
            yield pair
    except CrossbandError as error:
        if not pair_count:
            raise
        log.warning("%s; using its %d pairs", error, pair_count)
