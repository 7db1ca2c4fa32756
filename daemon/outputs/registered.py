"""The output of `crossband register`: both images of each pair in one camera's pixels."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from crossband.daemon.independent_pairs import format_pair_name, join_names
from crossband.daemon.settings import REGISTERED_LAYERS, RegisterSettings
from crossband.destinations import check_output_path
from crossband.documents import prefix_errors
from crossband.errors import CrossbandError
from crossband.frames import SECOND, Image, Modality, Pair
from crossband.images import to_grayscale
from crossband.registration import Registration, RegistrationFilter
from crossband.wire import MatchMessage

log = logging.getLogger(__name__)

Layers = dict[str, Image]  # the warped image first, then the unchanged one and the confidence

_MAX_BACKLOG_BYTES = 256 * 2**20
_MAX_VIDEO_GAP_NS = SECOND // 2  # pairs further apart are not filtered together
_MIN_VIDEO_CORRELATION = 0.7  # of consecutive visible thumbnails
_DEFAULT_STEP_MS, _MAX_STEP_MS = 33, 2000
_PIXEL_FORMATS = {  # by dtype and channel count: PyAV's array format, and FFV1's
    ("uint8", 1): ("gray", "gray"),
    ("uint16", 1): ("gray16le", "gray16le"),
    ("uint8", 3): ("bgr24", "bgr0"),
    ("uint8", 4): ("bgra", "bgra"),
    ("uint16", 3): ("bgr48le", "gbrp16le"),
}


def check_register_output(settings: RegisterSettings) -> None:
    output = settings.output
    if settings.preset:
        raise CrossbandError(f"--preset {settings.preset} does not search, so it cannot register")
    if settings.is_video:
        check_output_path(output, settings.overwrite)
    elif output.suffix.lower() in (".mp4", ".mov", ".avi", ".png", ".jpg") or output.is_file():
        raise CrossbandError(f"--output must be a directory or a .mkv file, not {output}")
    else:
        for path in settings.list_output_paths():
            if path.exists() and not settings.overwrite:
                raise CrossbandError(f"{path} exists; pass --overwrite to replace it")
        check_output_path(output / ".probe" if output.exists() else output, overwrite=False)


class RegisteredOutput:
    """Warps and encodes on worker threads, while the next pairs are being registered."""

    needs_registration = True

    def __init__(
        self,
        settings: RegisterSettings,
        paths: list[Path],
        register_pair: Callable[[Pair], Registration | None],
    ) -> None:
        """`paths` stand in for `settings.list_output_paths()`."""
        self._settings, self._register_pair = settings, register_pair
        self._writer = _VideoWriter(paths[0]) if settings.is_video else _ImageWriter(paths)
        self._thread_count = settings.threads or min(os.cpu_count() or 1, 8)
        self._pool = ThreadPoolExecutor(self._thread_count, "register")
        self._lock = threading.Lock()  # a stop signal can close it during a write
        self._in_progress: deque[tuple[Pair, Future[Any]]] = deque()
        self._backlog: deque[Pair] = deque()  # pairs from before the first calibration
        self._filter = RegistrationFilter()
        self._previous: Pair | None = None
        self._skipped_names: list[str] = []
        self._written_count, self._is_closed = 0, False

    def write(self, message: MatchMessage, pair: Pair) -> None:
        with self._lock:
            if self._is_closed:
                return
            if message.calibration is None and not self._settings.per_pair and not self._previous:
                self._backlog.append(pair)
                pair_bytes = pair.visible.image.nbytes + pair.thermal.image.nbytes
                if len(self._backlog) * pair_bytes > _MAX_BACKLOG_BYTES:
                    self._add_pair(self._backlog.popleft(), None)
                return
            while self._backlog:
                earlier = self._backlog.popleft()
                self._add_pair(earlier, self._register_pair(earlier))
            registration = message.registration
            self._add_pair(pair, self._register_pair(pair) if pair.freeze else registration)

    def report_result(self) -> None:
        self.close()
        skipped = self._skipped_names + list(map(format_pair_name, self._backlog))
        if not self._written_count:
            raise CrossbandError(f"none of the {len(skipped)} pairs could be aligned")
        if skipped:
            log.warning("%d unaligned pairs were skipped: %s", len(skipped), join_names(skipped))
        log.info("wrote %d pairs to %s", self._written_count, self._settings.output)

    def close(self) -> None:
        with self._lock, self._pool:
            if not self._is_closed:
                self._is_closed = True
                try:
                    self._finish_pairs(0)
                finally:
                    self._writer.close()

    def _add_pair(self, pair: Pair, registration: Registration | None) -> None:
        if registration is None:
            self._skipped_names.append(format_pair_name(pair))
            return
        if self._settings.per_pair or not _is_consecutive(self._previous, pair):
            self._filter.reset()
        self._previous = pair
        future = self._pool.submit(self._encode_pair, pair, self._filter.update(registration))
        self._in_progress.append((pair, future))
        self._finish_pairs(self._thread_count)

    def _encode_pair(self, pair: Pair, registration: Registration) -> Any:
        return self._writer.encode_layers(warp_layers(pair, registration, self._settings.to))

    def _finish_pairs(self, remaining_count: int) -> None:
        while len(self._in_progress) > remaining_count:
            pair, future = self._in_progress.popleft()
            self._writer.write_layers(pair, future.result())
            self._written_count += 1


def warp_layers(pair: Pair, registration: Registration, target: Modality) -> Layers:
    visible, thermal, confidence = pair.visible.image, pair.thermal.image, registration.confidence
    if target == "visible":
        layers = {"thermal": registration.warp_thermal(thermal, "linear"), "visible": visible}
    else:
        layers = {"visible": registration.warp_visible(visible, "linear"), "thermal": thermal}
        confidence = registration.warp_visible(confidence, "linear")
    return layers | {"confidence": cv2.convertScaleAbs(confidence, alpha=255)}


def _is_consecutive(previous: Pair | None, pair: Pair) -> bool:
    """Numbered still images have a video's timestamps, so the scenes are compared too."""
    if previous is None or previous.sequence != pair.sequence:
        return False
    if not 0 < pair.visible.time_ns - previous.visible.time_ns < _MAX_VIDEO_GAP_NS:
        return False
    first, second = (
        to_grayscale(cv2.resize(each.visible.image, (32, 24))).astype(np.float32)
        for each in (previous, pair)
    )
    return cv2.matchTemplate(first, second, cv2.TM_CCOEFF_NORMED).item() > _MIN_VIDEO_CORRELATION


class _ImageWriter:
    """A directory for each layer, of PNG files; TIFF for dtypes that PNG lacks."""

    def __init__(self, paths: list[Path]) -> None:
        self._directories = dict(zip(REGISTERED_LAYERS, paths, strict=True))

    def encode_layers(self, layers: Layers) -> dict[str, tuple[str, Any]]:
        suffixes = {
            name: ".png" if image.dtype in (np.uint8, np.uint16) else ".tiff"
            for name, image in layers.items()
        }
        return {name: (s, cv2.imencode(s, layers[name])[1]) for name, s in suffixes.items()}

    def write_layers(self, pair: Pair, files: dict[str, tuple[str, Any]]) -> None:
        for name, (suffix, content) in files.items():
            path = self._directories[name] / f"{format_pair_name(pair)}{suffix}"
            with prefix_errors(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:  # two pairs of one name must not pass silently
                    file.write(content)

    def close(self) -> None:
        """Each file is complete already."""


class _VideoWriter:
    """A Matroska file with an FFV1 stream for each layer, at the recording's own pace."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._container: Any = None
        self._previous: Pair | None = None
        self._time_ms = 0

    def encode_layers(self, layers: Layers) -> dict[str, tuple[str, av.VideoFrame]]:
        frames = {}
        for name, image in layers.items():
            key = image.dtype.name, np.atleast_3d(image).shape[2]
            if key not in _PIXEL_FORMATS:
                raise CrossbandError(
                    f"a video cannot hold {name} frames of {key[0]} with {key[1]} channels "
                    "losslessly: give a directory as --output"
                )
            array_format, stream_format = _PIXEL_FORMATS[key]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), array_format)
            frames[name] = stream_format, frame
        return frames

    def write_layers(self, pair: Pair, frames: dict[str, tuple[str, av.VideoFrame]]) -> None:
        if previous := self._previous:
            step_ms = round(pair.visible.time_ns / 1e6) - round(previous.visible.time_ns / 1e6)
            is_new_clip = step_ms < 1 or pair.sequence != previous.sequence
            self._time_ms += _DEFAULT_STEP_MS if is_new_clip else min(step_ms, _MAX_STEP_MS)
        self._previous = pair
        with prefix_errors(self._path):
            self._container = self._container or self._open_container(frames)
            streams = self._container.streams.video
            for stream, (pixel_format, frame) in zip(streams, frames.values(), strict=True):
                layout = frame.width, frame.height, pixel_format
                if layout != (stream.width, stream.height, stream.pix_fmt):
                    raise CrossbandError(
                        f"pair {format_pair_name(pair)} differs from the first in size or depth: "
                        "give a directory as --output"
                    )
                frame.pts, frame.time_base = self._time_ms, Fraction(1, 1000)
                self._container.mux(stream.encode(frame))

    def close(self) -> None:
        if self._container:
            with prefix_errors(self._path), self._container:
                for stream in self._container.streams.video:
                    self._container.mux(stream.encode())

    def _open_container(self, frames: dict[str, tuple[str, av.VideoFrame]]) -> Any:
        container = av.open(str(self._path.absolute()), "w", format="matroska")
        for name, (pixel_format, frame) in frames.items():
            # Version 3 encodes slices on several threads, and has checksums.
            stream = container.add_stream("ffv1", 30, options={"level": "3"})
            stream.width, stream.height, stream.pix_fmt = frame.width, frame.height, pixel_format
            stream.codec_context.time_base = Fraction(1, 1000)
            stream.metadata["title"] = name
        return container
