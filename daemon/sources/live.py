"""Two live cameras as a source of pairs."""

import threading
import time
from contextlib import ExitStack
from pathlib import Path

from crossband.daemon.sources.cameras import Camera
from crossband.daemon.sources.cameras.devices import DeviceCamera
from crossband.daemon.sources.cameras.reader import SILENCE_TIMEOUT_NS, CameraReader
from crossband.daemon.sources.pair_source import PairSource, SourceFault
from crossband.daemon.sources.pairing import LivePairer
from crossband.errors import CrossbandError
from crossband.frames import MODALITIES, SECOND, Frame, FrameCounter, Modality
from crossband.rig_settings import RigSettings, SourceSettings

_STREAM_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "udp", "rtp")
_PUSH_SCHEMES = ("tcp", "ipc")


class LiveSource(PairSource):
    def __init__(self, settings: RigSettings, time_offset_ns: int = 0) -> None:
        super().__init__(FrameCounter(), is_live=True)
        self._settings = settings
        self._pairer = LivePairer(self.counter, settings.max_skew_ns, get_camera_offsets(settings))
        self._pairer_lock = threading.Lock()
        self._started_ns = self._paired_ns = 0
        self._arrived_ns = dict.fromkeys(MODALITIES, 0)
        self.set_time_offset(time_offset_ns)

    def start(self) -> None:
        self._started_ns = time.monotonic_ns()
        self.readers = open_readers(self._settings, self.counter)
        for reader in self.readers.values():
            reader.start(self._add_frame)

    def set_time_offset(self, offset_ns: int, from_index: int = 0) -> None:
        self._pairer.time_offset_ns = offset_ns

    def get_fault(self) -> SourceFault | None:
        readers = self.readers.values()
        if not readers:
            return None
        if faults := [fault for reader in readers if (fault := reader.get_fault())]:
            is_starting = not self._paired_ns and time.monotonic_ns() - self._started_ns < SECOND
            return "starting" if is_starting else "disconnected", "; ".join(faults)
        with self._pairer_lock:
            # Only time in which both cameras were sending counts as a failure to pair.
            since_ns = max(self._paired_ns, *(reader.connected_ns for reader in readers))
            if min(self._arrived_ns.values()) - since_ns > SILENCE_TIMEOUT_NS:
                return "out_of_sync", self._pairer.describe_skew()
        return super().get_fault()

    def close(self) -> None:
        super().close()
        stop_readers(self.readers)
        with self._pairer_lock:
            self._pairer.discard_frames()

    def _add_frame(self, modality: Modality, frame: Frame) -> None:
        with self._pairer_lock:
            self._arrived_ns[modality] = time.monotonic_ns()
            for pair in self._pairer.add_frame(modality, frame):
                self._paired_ns = self._arrived_ns[modality]
                self._put_pair(pair)


def is_camera(source: str) -> bool:
    """Whether `source` is live. A missing device is, as it may be plugged in later."""
    if source.isdecimal():
        return not Path(source).is_dir()
    if "://" in source:
        return True
    path = Path(source)
    is_missing_device = source.startswith("/dev/") and not (path.is_file() or path.is_dir())
    return is_missing_device or path.is_char_device() or path.is_fifo()


def get_camera_offsets(settings: SourceSettings) -> dict[Modality, int]:
    return {modality: settings.get_offset_ns(modality) for modality in MODALITIES}


def open_readers(settings: RigSettings, counter: FrameCounter) -> dict[Modality, CameraReader]:
    """Returns a reader for each camera, not yet started."""
    if settings.visible == settings.thermal:
        raise CrossbandError("--visible and --thermal name the same camera")
    readers = {}
    with ExitStack() as stack:
        for modality in MODALITIES:
            source = getattr(settings, modality)
            is_raw = modality == "thermal" and settings.thermal_camera != "plain"
            preset = settings.thermal_camera if is_raw else None
            camera = _create_camera(modality, source, preset, settings)
            stack.callback(camera.close)
            readers[modality] = CameraReader(modality, source, camera, counter, is_raw)
        stack.pop_all()
    visible, thermal = (reader.clock for reader in readers.values())
    visible.peer, thermal.peer = thermal, visible
    return readers


def stop_readers(readers: dict[Modality, CameraReader]) -> None:
    """Stops the readers, and abandons one that is blocked in its driver."""
    deadline = time.monotonic() + 0.3
    for reader in readers.values():
        reader.stop()
    for reader in readers.values():
        reader.join(deadline - time.monotonic())


def _create_camera(
    modality: Modality, source: str, preset: str | None, settings: RigSettings
) -> Camera:
    scheme, is_url, address = source.partition("://")
    if is_url and scheme in _PUSH_SCHEMES:
        from crossband.daemon.sources.cameras.pushed import PushedCamera
        from crossband.keys import ServerKeys

        return PushedCamera(source, ServerKeys.load(settings.server_key, settings.allow_clients))
    if is_url and scheme.lower() == "srt":
        raise CrossbandError(
            f"--{modality}: srt:// is not supported, as PyAV is built without it; relay the stream "
            "to RTSP, for example with MediaMTX"
        )
    if is_url and scheme.lower() not in _STREAM_SCHEMES:
        schemes = ", ".join(_STREAM_SCHEMES + _PUSH_SCHEMES)
        raise CrossbandError(f"--{modality}: unknown URL scheme {scheme!r}; use one of {schemes}")
    if is_url or Path(source).is_fifo():
        from crossband.daemon.sources.cameras.streams import StreamCamera

        return StreamCamera(f"{scheme.lower()}://{address}" if is_url else source, settings.threads)
    return DeviceCamera(
        source, preset, settings.get_size(modality), settings.get_camera_setting(modality, "fps")
    )
