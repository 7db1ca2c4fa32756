"""Saving two cameras losslessly: a PNG for each frame, named by its number and capture time.

Each file is written atomically, so a recording replays wherever it was cut off.
"""

import json
import os
import queue
import threading
import time
from pathlib import Path

import cv2

from crossband.daemon.sources.recordings.layouts import MANIFEST_NAME, RECORDING_VERSION
from crossband.errors import CrossbandError
from crossband.frames import MODALITIES, Frame, FrameCounter, Modality

_MAX_QUEUE_BYTES = 256 * 2**20
# Twice the size in an eighth of the time, which is better than dropping frames.
_UNCOMPRESSED = [cv2.IMWRITE_PNG_COMPRESSION, 0]
if hasattr(cv2, "IMWRITE_PNG_FILTER"):  # absent from OpenCV 4.10
    _UNCOMPRESSED += [cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE]


class Recorder:
    """Writes frames on background threads, and counts those it drops. Thread-safe."""

    def __init__(self, directory: Path, counter: FrameCounter, threads: int | None = None) -> None:
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise CrossbandError(
                f"{directory} exists and is not an empty directory; choose another"
            )
        self.error: CrossbandError | None = None
        self.saved_counts = dict.fromkeys(MODALITIES, 0)
        self._directory, self._counter = directory, counter
        self._queue: queue.SimpleQueue[tuple[Modality, Frame] | None] = queue.SimpleQueue()
        self._queued_bytes = 0
        self._lock = threading.Lock()
        self._is_closed = False
        self._writers = [
            threading.Thread(target=self._write_frames, name="recorder", daemon=True)
            for _ in range(threads or min(os.cpu_count() or 1, 8))
        ]
        for writer in self._writers:
            writer.start()

    def add_frame(self, modality: Modality, frame: Frame) -> None:
        with self._lock:
            if self._is_closed or self._queued_bytes > _MAX_QUEUE_BYTES:
                self._counter.count_dropped(modality, "shutdown" if self._is_closed else "overload")
                return
            self._queued_bytes += frame.image.nbytes
            self._queue.put((modality, frame))

    def close(self) -> None:
        """Stops accepting frames. Those that are queued are still written."""
        with self._lock:
            self._is_closed = True
        for _ in self._writers:
            self._queue.put(None)

    def join(self, timeout: float | None = None) -> bool:
        """After `close`, returns whether all frames were written within `timeout` seconds."""
        deadline = None if timeout is None else time.monotonic() + timeout
        for writer in self._writers:
            writer.join(deadline and deadline - time.monotonic())
        return not any(writer.is_alive() for writer in self._writers)

    def _write_frames(self) -> None:
        while item := self._queue.get():
            modality, frame = item
            is_saved = not self.error and self._write_frame(modality, frame)
            with self._lock:
                self._queued_bytes -= frame.image.nbytes
                self.saved_counts[modality] += is_saved
            self._counter.count_dropped(modality, "shutdown", not is_saved)

    def _write_frame(self, modality: Modality, frame: Frame) -> bool:
        image, suffix = frame.image, ".png"
        options = _UNCOMPRESSED if self._queued_bytes > _MAX_QUEUE_BYTES // 8 else []
        if image.dtype.kind == "f":  # OpenCV cannot read back a float TIFF with alpha
            image, suffix, options = image[..., :3] if image.ndim == 3 else image, ".tiff", []
        path = self._directory / modality / f"{abs(frame.number):06d}_{frame.time_ns}ns{suffix}"
        temporary_path = path.with_name(f".{path.name}")  # hidden from replay
        try:
            if not self.saved_counts[modality]:
                self._create_directory(modality)
            temporary_path.write_bytes(cv2.imencode(suffix, image, options)[1].data)
            temporary_path.replace(path)
        except OSError as error:
            if temporary_path.exists():
                temporary_path.unlink()
            self.error = CrossbandError(f"cannot write to {self._directory}: {error.strerror}")
            return False
        return True

    def _create_directory(self, modality: Modality) -> None:
        """Deferred to the first frame, so that a run that records nothing leaves nothing."""
        with self._lock:
            (self._directory / modality).mkdir(parents=True, exist_ok=True)
            if not (manifest := self._directory / MANIFEST_NAME).exists():
                manifest.write_text(json.dumps({"version": RECORDING_VERSION}))
