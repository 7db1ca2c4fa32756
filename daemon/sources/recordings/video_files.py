"""Recordings made of two video files or image stacks."""

import logging
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import av
from av.container import InputContainer

from crossband.daemon.sources import video_decoding
from crossband.daemon.sources.recordings.base import (
    NOMINAL_RATE,
    PendingFrame,
    PendingPair,
    Playback,
    Recording,
)
from crossband.daemon.sources.recordings.layouts import VideoSequence
from crossband.daemon.sources.recordings.stacks import STACK_SUFFIXES, open_stack
from crossband.errors import CrossbandError
from crossband.frames import MODALITIES, SECOND, FrameCounter, Modality, Pair
from crossband.limits import FRAME_SIZE_LIMIT

log = logging.getLogger(__name__)

_LARGE_FRAME_PIXELS = 1_000_000  # from which decoding takes longer than matching


class _VideoFile:
    """One camera's video, with the timing that its header states."""

    def __init__(self, path: Path, modality: Modality, playback: Playback) -> None:
        self.path, self.modality, self._threads = path, modality, playback.threads
        self.offset_ns = playback.get_offset_ns(modality)
        self.error: str | None = None  # why the last read ended early
        with self._open_container() as container:
            stream = video_decoding.open_video_stream(container, str(path), self._threads)
            self.interval_ns = SECOND / float(stream.guessed_rate or NOMINAL_RATE)
            tick_ns = float(stream.time_base or 0) * SECOND
            self.start_ns = round((stream.start_time or 0) * tick_ns)
            self.duration_ns = round((stream.duration or 0) * tick_ns)
            if not self.duration_ns and len(container.streams) == 1 and container.duration:
                # Matroska's duration is the end time, wherever the stream starts.
                self.duration_ns = max(0, container.duration * 1000 - self.start_ns)
            self.has_arbitrary_start = container.format.name in ("mpeg", "mpegts")
            self.frame_count = stream.frames or round(self.duration_ns / self.interval_ns)
            if container.format.name == "avi":  # its duration is estimated from the file size
                self.duration_ns = round(self.frame_count * self.interval_ns)

    def read_frames(self, counter: FrameCounter) -> Iterator[PendingFrame]:
        self.error, count, time_ns = None, 0, self.start_ns - round(self.interval_ns)
        converter, has_frames = video_decoding.FrameConverter(self._threads), False
        with self._open_container() as container:
            stream = video_decoding.open_video_stream(container, str(self.path), self._threads)
            if stream.width * stream.height > _LARGE_FRAME_PIXELS:
                stream.thread_type = "AUTO"  # adds frame threads, as most files have one slice
            try:
                for count, frame in enumerate(video_decoding.decode_frames(container, stream), 1):
                    pts_ns = video_decoding.get_timestamp_ns(frame) if frame else None
                    time_ns = time_ns + round(self.interval_ns) if pts_ns is None else pts_ns
                    if frame:
                        has_frames = True
                        decode = partial(converter.to_image, frame)
                        yield PendingFrame(count - 1, time_ns + self.offset_ns, decode)
                    else:
                        counter.count_skipped(self.modality, "corrupt")
                        log.warning("skipping a corrupt frame in %s, near %d", self.path, count)
            except av.FFmpegError as error:
                self.error = f"{self.path} is corrupt after frame {count}: {error.strerror}"
                return
        missing_ns = self.start_ns + self.duration_ns - time_ns - self.interval_ns
        if not has_frames:
            self.error = (
                f"cannot decode {self.path}: its frames are corrupt, missing, or over the limit of "
                f"{FRAME_SIZE_LIMIT}"
            )
        elif count < self.frame_count and missing_ns > 1.5 * self.interval_ns:
            self.error = (
                f"{self.path} is truncated: it ends after {count} of {self.frame_count} frames"
            )

    def _open_container(self) -> InputContainer:
        try:
            return video_decoding.open_container(str(self.path.absolute()))
        except OSError as error:
            raise CrossbandError(f"cannot read {self.path}: {error.strerror}") from None
        except av.FFmpegError:
            raise CrossbandError(
                f"cannot open {self.path}: it is truncated, corrupt or not a video"
            ) from None


class _StackFile:
    """One camera's image stack, which has no timestamps."""

    error, start_ns = None, 0

    def __init__(self, path: Path, modality: Modality, playback: Playback) -> None:
        self.path, self.modality = path, modality
        self.offset_ns = playback.get_offset_ns(modality)
        self.fps: float | None = getattr(playback, f"{modality}_fps")
        self.interval_ns = SECOND / (self.fps or NOMINAL_RATE)
        if not (stack := open_stack(path, modality)):
            raise CrossbandError(f"{path} is an image, and the other source is a sequence")
        self._stack, self.frame_count = stack, len(stack)
        weakref.finalize(self, stack.close)

    def adopt_timing(self, other: "_VideoFile | _StackFile") -> None:
        """Starts with the other camera, and without a stated rate pairs with it by position."""
        self.start_ns = other.start_ns
        if self.fps:
            return
        self.interval_ns = other.interval_ns
        if abs(self.frame_count - other.frame_count) > 1:
            raise CrossbandError(
                f"{self.path} has {self.frame_count} pages and {other.path} has "
                f"{other.frame_count} frames: give the pages' rate with --{self.modality}-fps"
            )

    def read_frames(self, counter: FrameCounter) -> Iterator[PendingFrame]:
        for index in range(self.frame_count):
            time_ns = self.start_ns + round(index * self.interval_ns) + self.offset_ns
            yield PendingFrame(index, time_ns, partial(self._stack.read_frame, index))


class VideoRecording(Recording):
    """Pairs of video files, paired by timestamp. A truncated file fails after its last pair."""

    def __init__(self, sequences: list[VideoSequence], playback: Playback) -> None:
        super().__init__(playback)
        self._clips = [(sequence.name, _open_videos(sequence, playback)) for sequence in sequences]
        counts = (min(video.frame_count for video in videos) for _, videos in self._clips)
        self.length = sum(counts) or None

    def __iter__(self) -> Iterator[Pair]:
        pair = None
        for pair in self._decode_pairs(self._pair_clips()):
            yield pair
        if errors := [video.error for _, videos in self._clips for video in videos if video.error]:
            raise CrossbandError("; ".join(errors))
        if pair is None:
            raise CrossbandError(
                "no two frames of the videos are close enough in time to pair: see --max-skew-ms "
                "and --thermal-offset-ms"
            )

    def _pair_clips(self) -> Iterator[PendingPair]:
        for name, videos in self._clips:
            visible, thermal = (video.read_frames(self.counter) for video in videos)
            tolerance_ns = self._get_tolerance_ns(*(video.interval_ns for video in videos))
            yield from self._pair_frames(visible, thermal, tolerance_ns, name)


def _open_videos(sequence: VideoSequence, playback: Playback) -> list[_VideoFile | _StackFile]:
    files: list[_VideoFile | _StackFile] = []
    for modality, path in zip(MODALITIES, sequence.list_paths(), strict=True):
        is_stack = path.suffix.lower() in STACK_SUFFIXES
        files.append(
            _StackFile(path, modality, playback)
            if is_stack
            else _VideoFile(path, modality, playback)
        )
    visible, thermal = files
    if isinstance(visible, _VideoFile) and isinstance(thermal, _VideoFile):
        _align_clocks(visible, thermal)
    for file, other in ((visible, thermal), (thermal, visible)):
        if isinstance(file, _StackFile):
            file.adopt_timing(other)
    return files


def _align_clocks(*videos: _VideoFile) -> None:
    early, late = sorted(videos, key=lambda video: video.start_ns)
    lag_ns = late.start_ns - early.start_ns
    if lag_ns and (
        late.has_arbitrary_start != early.has_arbitrary_start or lag_ns >= early.duration_ns > 0
    ):
        log.warning("the two videos' clocks are unrelated, so they are taken to start together")
        late.offset_ns -= lag_ns
