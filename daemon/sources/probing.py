"""Measuring the format, frame rate and skew of two sources."""

import threading
import time
from dataclasses import dataclass, field

import numpy as np

from crossband.daemon.sources.cameras.devices import list_devices
from crossband.daemon.sources.live import get_camera_offsets
from crossband.daemon.sources.observer import FrameObserver
from crossband.daemon.sources.pairing import LivePairer
from crossband.daemon.sources.rigs import has_live_sources
from crossband.errors import CrossbandError
from crossband.frames import MODALITIES, SECOND, Frame, FrameCounter, Image, Modality
from crossband.rig_settings import RigSettings

_CONNECT_TIMEOUT_SECONDS = 5.0


def describe_devices() -> str:
    lines = [f"{path}  {model}" for path, model in list_devices()]
    return "\n".join(lines) or "no V4L2 camera found; for a stream, give --visible and --thermal"


@dataclass
class _CameraStatistics:
    last_frame: Frame | None = None
    times_ns: list[int] = field(default_factory=list)
    repeat_count: int = 0

    def add_frame(self, frame: Frame) -> None:
        if self.last_frame and np.array_equal(frame.image, self.last_frame.image):
            self.repeat_count += 1
        self.times_ns.append(frame.time_ns)
        self.last_frame = frame

    def describe_rate(self) -> str:
        interval_count = len(self.times_ns) - 1
        if not (seconds := np.ptp(self.times_ns) / SECOND):
            return "too few frames to measure a rate"
        text = f"{interval_count / seconds:.1f} frames a second"
        if self.repeat_count:
            text += f", of which {(interval_count - self.repeat_count) / seconds:.1f} are new"
        return text


class Probe:
    def __init__(self, settings: RigSettings) -> None:
        self._settings, self._observer = settings, FrameObserver()
        self._cameras = {modality: _CameraStatistics() for modality in MODALITIES}
        # A recording applies the offsets itself.
        offsets_ns = get_camera_offsets(settings) if has_live_sources(settings) else None
        self._pairer = LivePairer(FrameCounter(), settings.max_skew_ns, offsets_ns)
        self._skews_ns: list[int] = []
        self._lock = threading.Lock()

    def measure_sources(self, seconds: float) -> None:
        """Observes the sources for `seconds` after both have sent a frame."""
        with self._observer.observe_frames(self._settings, self._add_frame):
            deadline, is_connected = time.monotonic() + _CONNECT_TIMEOUT_SECONDS, False
            while time.monotonic() < deadline and not self._observer.has_ended:
                if not is_connected and (is_connected := self._has_both_frames):
                    deadline = time.monotonic() + seconds
                time.sleep(0.05)

    def format_report(self) -> str:
        lines = [self._describe_camera(modality) for modality in MODALITIES]
        if self._skews_ns:
            skews_ms = np.array(self._skews_ns) / 1e6
            lines.append(
                f"skew: thermal is {np.median(skews_ms):+.1f} ms from visible (median of "
                f"{len(skews_ms)} pairs), and {np.abs(skews_ms).max():.1f} ms at most"
            )
        elif self._has_both_frames:
            lines.append(f"nothing pairs: {self._pairer.describe_skew()}")
        return "\n".join(lines)

    def get_last_images(self) -> tuple[Image, Image]:
        visible, thermal = (camera.last_frame for camera in self._cameras.values())
        if visible is None or thermal is None:
            faults = (reader.get_fault() for reader in self._observer.readers.values())
            raise CrossbandError("; ".join(filter(None, faults)) or "the sources gave no frames")
        return visible.image, thermal.image

    @property
    def _has_both_frames(self) -> bool:
        return all(camera.last_frame for camera in self._cameras.values())

    def _add_frame(self, modality: Modality, frame: Frame) -> None:
        with self._lock:
            self._cameras[modality].add_frame(frame)
            self._skews_ns += [pair.skew_ns for pair in self._pairer.add_frame(modality, frame)]

    def _describe_camera(self, modality: Modality) -> str:
        statistics, reader = self._cameras[modality], self._observer.readers.get(modality)
        if statistics.last_frame is None:
            return f"{modality}: no frames"
        image = statistics.last_frame.image
        depth = "float" if image.dtype.kind == "f" else f"{8 * image.itemsize}-bit"
        return (
            f"{modality}: {reader.camera.format if reader else 'recording'}, "
            f"{image.shape[1]}x{image.shape[0]} {depth} {'gray' if image.ndim == 2 else 'color'}, "
            f"values {np.nanmin(image):g} to {np.nanmax(image):g}, {statistics.describe_rate()}"
        )
