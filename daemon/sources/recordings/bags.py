"""Recordings that are ROS bags."""

import heapq
import logging
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from statistics import median_low
from typing import TYPE_CHECKING, Any

from crossband.daemon.sources.recordings.base import PendingFrame, Playback, Recording
from crossband.documents import prefix_errors
from crossband.errors import CrossbandError
from crossband.frames import SECOND, FrameCounter, Image, Modality, Pair
from crossband.ros import require_ros_extra
from crossband.ros.images import get_timestamp_ns, to_image
from crossband.ros.topics import select_topics

if TYPE_CHECKING:
    from crossband.ros.bag_files import Bag

log = logging.getLogger(__name__)

_STORAGE_FILE = re.compile(r".*\.(db3|mcap)(\.zstd)?", re.IGNORECASE)
_AUXILIARY_FILE = re.compile(r"metadata\.yaml|.*\.db3-(wal|shm|journal)|\..*")
_SAMPLE_COUNT = 12  # messages from which a topic's rate and clock are estimated
_REORDER_WINDOW = 4  # how many positions out of order a message may have been recorded
_MAX_CLOCK_DIFFERENCE_NS = 5 * SECOND  # more than any transport delay explains


def list_bag_files(path: Path) -> list[Path]:
    """Returns the files that hold a bag's messages, in order; none if `path` is not a bag."""
    if path.is_file():
        is_ros1 = path.name.lower().endswith((".bag", ".bag.active"))
        return [path] if is_ros1 or _STORAGE_FILE.fullmatch(path.name) else []
    if not path.is_dir():
        return []
    has_metadata, files = (path / "metadata.yaml").is_file(), []
    for entry in path.iterdir():
        if _AUXILIARY_FILE.fullmatch(entry.name):
            continue
        if _STORAGE_FILE.fullmatch(entry.name):
            files.append(entry)
        elif not has_metadata:  # a directory of images may hold an MCAP file of its matches
            return []
    # A recorder that is killed while compressing a file leaves both versions.
    files = [file for file in files if file.with_suffix("") not in files]
    return sorted(files, key=lambda file: (len(file.name.split(".")[0]), file.name))


def open_bag(path: Path, visible: str, thermal: str, playback: Playback) -> "BagRecording":
    """`visible` and `thermal` are topics; an empty one is inferred if only one topic fits."""
    with require_ros_extra("reading a ROS bag"):
        from crossband.ros.bag_files import Bag

    bag = Bag(path, list_bag_files(path))
    if not bag.image_counts:
        raise CrossbandError(bag.error or f"{path} holds no Image or CompressedImage messages")

    def is_radiometric(topic: str) -> bool:
        image = _read_first_image(bag, topic)
        return image.ndim == 2 and image.itemsize > 1

    try:
        with prefix_errors(path):
            topics = select_topics(bag.image_counts, visible, thermal, is_radiometric)
            for topic in topics:
                _read_first_image(bag, topic)
    except CrossbandError as error:
        raise CrossbandError("; ".join(filter(None, (str(error), bag.error)))) from None
    if not (visible and thermal):
        log.info("taking %s as visible and %s as thermal", *topics)
    return BagRecording(bag, *topics, playback)


class _ImageTopic:
    """One camera's messages."""

    def __init__(self, bag: "Bag", name: str, modality: Modality, offset_ns: int) -> None:
        self.name, self.modality = name, modality
        self._bag, self._offset_ns = bag, offset_ns
        samples = [
            (get_timestamp_ns(message), recorded_ns)
            for recorded_ns, message in islice(bag.read_messages(name), _SAMPLE_COUNT)
            if message
        ]
        header_ns, recorded_ns = zip(*samples, strict=True)
        self.has_timestamps = any(header_ns) and (len(samples) == 1 or len(set(header_ns)) > 1)
        self.clock_offset_ns = median_low(a - b for a, b in samples) + offset_ns
        times_ns = sorted(header_ns if self.has_timestamps else recorded_ns)
        self.interval_ns = median_low([b - a for a, b in pairwise(times_ns)] or [0])

    def read_frames(self, counter: FrameCounter, use_headers: bool) -> Iterator[PendingFrame]:
        """Yields in time order. An outlier timestamp stays in the heap, and blocks no others."""
        heap: list[tuple[int, PendingFrame]] = []
        for number, (recorded_ns, message) in enumerate(self._bag.read_messages(self.name)):
            if message is None:
                counter.count_skipped(self.modality, "corrupt")
                log.warning("skipping image %d of %s: it cannot be deserialized", number, self.name)
                continue
            time_ns = (get_timestamp_ns(message) if use_headers else recorded_ns) + self._offset_ns
            frame = PendingFrame(number, time_ns, partial(self._decode_image, message, number))
            heapq.heappush(heap, (time_ns, frame))
            if len(heap) > _REORDER_WINDOW:
                yield heapq.heappop(heap)[1]
        yield from (frame for _, frame in sorted(heap))

    def _decode_image(self, message: Any, number: int) -> Image:
        try:
            return to_image(message, keep_yuyv=True)
        except CrossbandError as error:
            raise CrossbandError(f"image {number} of {self.name}: {error}") from None


class BagRecording(Recording):
    """Two topics, paired by header timestamp. A truncated bag fails after its last pair."""

    def __init__(self, bag: "Bag", visible: str, thermal: str, playback: Playback) -> None:
        super().__init__(playback)
        self._bag = bag
        self._topics = (
            _ImageTopic(bag, visible, "visible", playback.visible_offset_ns),
            _ImageTopic(bag, thermal, "thermal", playback.thermal_offset_ns),
        )
        self.length = min(bag.image_counts[visible], bag.image_counts[thermal])
        intervals_ns = [topic.interval_ns for topic in self._topics if topic.interval_ns] or [0]
        self._tolerance_ns = self._get_tolerance_ns(*intervals_ns)
        self._timestamp_error = self._validate_timestamps()
        if self._timestamp_error:
            log.warning("%s, so frames are paired by the time of recording", self._timestamp_error)

    def __iter__(self) -> Iterator[Pair]:
        pair, use_headers = None, not self._timestamp_error
        visible, thermal = (topic.read_frames(self.counter, use_headers) for topic in self._topics)
        for pair in self._decode_pairs(self._pair_frames(visible, thermal, self._tolerance_ns)):
            yield pair
        if self._bag.error:
            raise CrossbandError(self._bag.error)
        if pair is None:
            raise CrossbandError(
                f"no image of {self._topics[0].name} is within {self._tolerance_ns / 1e6:.0f} ms "
                f"of one of {self._topics[1].name}: see --max-skew-ms and --thermal-offset-ms"
            )

    def _validate_timestamps(self) -> str | None:
        """Returns the reason why the header timestamps are unusable, or None."""
        visible, thermal = self._topics
        for topic in self._topics:
            if not topic.has_timestamps:
                return f"the header timestamps of {topic.name} are zero or constant"
        difference_ns = abs(thermal.clock_offset_ns + self.time_offset_ns - visible.clock_offset_ns)
        if difference_ns > _MAX_CLOCK_DIFFERENCE_NS:
            return f"the two cameras' clocks are {difference_ns / SECOND:,.0f} s apart"
        return None


def _read_first_image(bag: "Bag", topic: str) -> Image:
    """Raises if none of the first messages can be decoded, as for an unsupported encoding."""
    cause = "its messages cannot be deserialized"
    for _, message in islice(bag.read_messages(topic), _SAMPLE_COUNT):
        try:
            if message:
                return to_image(message)
        except CrossbandError as error:
            cause = str(error)
    raise CrossbandError(f"{topic}: {cause}")
