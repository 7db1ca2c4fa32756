"""Recordings made of image files."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from crossband.daemon.sources.pairing import pair_by_time
from crossband.daemon.sources.recordings import file_names
from crossband.daemon.sources.recordings.base import PendingFrame, PendingPair, Playback, Recording
from crossband.daemon.sources.recordings.file_names import FilePairs, ImageFile
from crossband.daemon.sources.recordings.images import read_image
from crossband.daemon.sources.recordings.layouts import ImageSequence
from crossband.frames import MODALITIES, Image, Modality, Pair

_MAX_WORKERS = 8


class _Clip:
    """One sequence's files, on a timeline that both cameras share."""

    def __init__(self, sequence: ImageSequence) -> None:
        self.sequence = sequence
        location = str(sequence.visible_directory.parent)
        if sequence.is_paired:
            self.visible = file_names.list_files(sequence.visible_names)
            partners = dict(zip(sequence.visible_names, sequence.thermal_names, strict=True))
            self.pairs = [
                (file, file._replace(name=partners[file.name])) for file in self.visible.files
            ]
            self.thermal = self.visible._replace(files=[file for _, file in self.pairs])
            return
        visible_names, visible_strays = file_names.split_strays(sequence.visible_names)
        thermal_names, thermal_strays = file_names.split_strays(sequence.thermal_names)
        self.visible, self.thermal = map(file_names.list_files, (visible_names, thermal_names))
        self.pairs = file_names.pair_files(self.visible, self.thermal, location)
        self.pairs += self._pair_strays(visible_strays, thermal_strays, location)
        has_capture_times = self.visible.clock == self.thermal.clock != "nominal"
        if not has_capture_times or self.thermal.files[0].shot is not None:
            # Only the pairs relate the two cameras' times.
            self.visible = self.visible._replace(files=[file for file, _ in self.pairs])
            self.thermal = self.visible._replace(files=[file for _, file in self.pairs])

    def _pair_strays(self, visible: list[str], thermal: list[str], location: str) -> FilePairs:
        """Files outside the series play after it if their names agree, unless they are masks."""
        last, interval_ns = self.visible.files[-1], round(self.visible.interval_ns)
        visible_files, thermal_files = (
            [
                ImageFile(name, last.number + index, last.time_ns + index * interval_ns)
                for index, name in enumerate(sorted(names), 1)
                if "mask" not in name.lower()
            ]
            for names in (visible, thermal)
        )
        return file_names.pair_by_name(visible_files, thermal_files, location)


class ImageRecording(Recording):
    """Pairs of image files: `entries` lists them, and `recording[i]` decodes one."""

    def __init__(self, sequences: list[ImageSequence], playback: Playback) -> None:
        super().__init__(playback)
        self._clips = [
            _Clip(item) for item in sequences if item.visible_names and item.thermal_names
        ]
        self._listed_offset_ns = self.time_offset_ns
        self._clip_entries = [self._list_entries(clip) for clip in self._clips]
        self.entries = [entry for entries in self._clip_entries for entry in entries]
        self.length = len(self.entries)
        for modality in MODALITIES:
            file_count = sum(len(getattr(sequence, f"{modality}_names")) for sequence in sequences)
            self.counter.count_skipped(modality, "unpaired", file_count - self.length)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Pair:
        return self._decode_pair(self.entries[index])

    def __iter__(self) -> Iterator[Pair]:
        worker_count = min(self._playback.threads or os.cpu_count() or 1, _MAX_WORKERS)
        with ThreadPoolExecutor(worker_count, "image decoder") as pool:
            yield from self._decode_pairs(self._iterate_entries(pool, worker_count - 1))

    def _iterate_entries(self, pool: Executor, prefetch_count: int) -> Iterator[PendingPair]:
        """Pairs the rest of a clip again whenever the time offset changes."""
        for clip, entries in zip(self._clips, self._clip_entries, strict=True):
            offset_ns, previous = self._listed_offset_ns, None
            remaining = _prefetch_entries(entries, pool, prefetch_count)
            while True:
                if offset_ns != self.time_offset_ns:
                    offset_ns = self.time_offset_ns
                    later = [item for item in self._list_entries(clip) if _is_after(item, previous)]
                    remaining = _prefetch_entries(later, pool, prefetch_count)
                if (previous := next(remaining, None)) is None:
                    break
                yield previous

    def _list_entries(self, clip: _Clip) -> list[PendingPair]:
        playback, sequence, pairs = self._playback, clip.sequence, clip.pairs
        thermal_offset_ns = playback.thermal_offset_ns + self.time_offset_ns
        offset_ns = thermal_offset_ns - playback.visible_offset_ns
        if (offset_ns or playback.tolerance_ns) and len(clip.visible.files) > 1:
            tolerance_ns = self._get_tolerance_ns(
                clip.visible.interval_ns, clip.thermal.interval_ns
            )
            files = clip.visible.files, clip.thermal.files
            pairs = list(pair_by_time(*files, tolerance_ns, lambda: offset_ns))
        return [
            PendingPair(
                self._make_frame(sequence.visible_directory, visible, "visible"),
                self._make_frame(sequence.thermal_directory, thermal, "thermal"),
                clip.visible.clock,
                sequence.name,
                file_names.get_stem(visible.name),
            )
            for visible, thermal in pairs
        ]

    def _make_frame(self, directory: Path, file: ImageFile, modality: Modality) -> PendingFrame:
        time_ns = file.time_ns + self._playback.get_offset_ns(modality)
        return PendingFrame(
            file.number, time_ns, partial(_read_file, directory, file.name, modality)
        )


def _read_file(directory: Path, name: str, modality: Modality) -> Image:
    """Joins the path only now, as that would dominate the time to list a large recording."""
    return read_image(directory / name, modality)


def _prefetch_entries(
    entries: list[PendingPair], pool: Executor, count: int
) -> Iterator[PendingPair]:
    """Yields the entries while `pool` decodes the next `count` of them."""

    def submit_frame(frame: PendingFrame) -> PendingFrame:
        return frame._replace(decode=pool.submit(frame.decode).result) if count else frame

    window: deque[PendingPair] = deque()
    for entry in entries:
        window.append(
            entry._replace(visible=submit_frame(entry.visible), thermal=submit_frame(entry.thermal))
        )
        if len(window) > count:
            yield window.popleft()
    while window:
        yield window.popleft()


def _is_after(entry: PendingPair, previous: PendingPair | None) -> bool:
    return previous is None or (
        entry.visible.time_ns > previous.visible.time_ns
        and entry.thermal.time_ns > previous.thermal.time_ns
    )
