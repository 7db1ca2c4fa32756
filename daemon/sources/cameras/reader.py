"""The thread that keeps one camera connected."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing

import cv2

from crossband.daemon.sources.cameras import Camera, Capture
from crossband.daemon.sources.cameras.clocks import CameraClock
from crossband.daemon.sources.sensor_layouts import SensorDecoder
from crossband.errors import CrossbandError
from crossband.frames import SECOND, Frame, FrameCounter, Modality
from crossband.redaction import redact_secrets

log = logging.getLogger(__name__)

FrameCallback = Callable[[Modality, Frame], None]

SILENCE_TIMEOUT_NS = 3 * SECOND // 2  # a thermal camera's shutter pauses it for about 0.9 s
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.05, 0.5


class CameraReader:
    """Passes each frame to a callback as it arrives, and reconnects indefinitely."""

    def __init__(
        self,
        modality: Modality,
        source: str,
        camera: Camera,
        counter: FrameCounter,
        is_raw_thermal: bool,
    ) -> None:
        self.modality, self.camera = modality, camera
        self.label = f"{modality} camera {redact_secrets(source)}"
        self.clock = CameraClock(camera.has_relative_timestamps)
        self.size: tuple[int, int] | None = None
        self.reconnects = 0
        self.connected_ns = 0  # when frames last began to arrive
        self._counter = counter
        self._decoder = SensorDecoder(is_raw_thermal)
        self._arrivals_ns: deque[int] = deque(maxlen=30)
        self._error = ""
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, on_frame: FrameCallback) -> None:
        # A daemon thread, as nothing can interrupt a driver that hangs.
        self._thread = threading.Thread(
            None, self._read_until_stopped, f"{self.modality} camera", [on_frame], daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()

    def join(self, timeout: float) -> None:
        if self._thread:
            self._thread.join(timeout)
        else:
            self.camera.close()

    @property
    def frames_per_second(self) -> float:
        arrivals_ns = list(self._arrivals_ns)
        if len(arrivals_ns) < 2 or self.get_fault():
            return 0.0
        return (len(arrivals_ns) - 1) * SECOND / max(arrivals_ns[-1] - arrivals_ns[0], 1)

    def get_fault(self) -> str | None:
        """Returns the reason why no frames arrive, or None."""
        arrivals_ns = list(self._arrivals_ns)
        if self._error or not arrivals_ns:
            return f"{self.label}: {self._error or 'no frame yet'}"
        silence_ns, count = time.monotonic_ns() - arrivals_ns[-1], len(arrivals_ns)
        interval_ns = (arrivals_ns[-1] - arrivals_ns[0]) / count if count > 4 else 0
        if silence_ns > max(SILENCE_TIMEOUT_NS, 2 * interval_ns):
            return f"{self.label}: no frame for {silence_ns / SECOND:.0f} s"
        return None

    def _read_until_stopped(self, on_frame: FrameCallback) -> None:
        delay = _MIN_RETRY_SECONDS
        while not self._stop.is_set():
            try:
                self._read_connection(on_frame)
                message = "it stopped sending"
            except (CrossbandError, cv2.error) as error:
                message = " ".join(str(error).split())
            except Exception as error:  # the camera is retried whatever a decoder raises
                message = redact_secrets(repr(error))
                log.exception("%s failed", self.label)
            if message != self._error and not self._stop.is_set():
                log.warning("%s: %s; retrying", self.label, message)
            delay = min(2 * delay, _MAX_RETRY_SECONDS) if self._error else _MIN_RETRY_SECONDS
            self._error = message
            self._stop.wait(delay)
        self.camera.close()

    def _read_connection(self, on_frame: FrameCallback) -> None:
        self.clock.reset()
        with closing(self.camera.read_captures()) as captures:
            for capture in captures:
                if self._stop.is_set():
                    return
                if capture is None:
                    continue
                try:
                    frame = self._make_frame(capture)
                except CrossbandError as error:
                    self._counter.count_skipped(self.modality, "corrupt")
                    log.warning("%s: skipping a frame: %s", self.label, error)
                else:
                    self._counter.count_read(self.modality)
                    on_frame(self.modality, frame)

    def _make_frame(self, capture: Capture | CrossbandError) -> Frame:
        if isinstance(capture, CrossbandError):
            raise capture
        arrived_ns, number = time.monotonic_ns(), capture.number
        image = self._decoder.extract_image(capture.image)
        if number is None:
            number = self._counter.get_read_count(self.modality)
        time_ns, clock, is_uncertain = self.clock.estimate_capture_time(
            capture.timestamp_ns, arrived_ns - capture.buffered_ns
        )
        frame = Frame(image, number, time_ns, clock, arrived_ns, is_uncertain)
        self._record_arrival(frame.size, arrived_ns)
        return frame

    def _record_arrival(self, size: tuple[int, int], arrived_ns: int) -> None:
        if self.get_fault():
            log.info("%s: receiving %dx%d frames (%s)", self.label, *size, self.camera.format)
            self.reconnects += self.size is not None
            self.connected_ns = arrived_ns
        if self.size and size != self.size:
            log.warning("%s: its size changed from %dx%d to %dx%d", self.label, *self.size, *size)
        if self._error or (self._arrivals_ns and arrived_ns - self._arrivals_ns[-1] > 10 * SECOND):
            self._arrivals_ns.clear()
        self._arrivals_ns.append(arrived_ns)
        self.size, self._error = size, ""
