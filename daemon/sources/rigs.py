"""Opening the source that the settings name: cameras, a recording or the simulated rig."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

from crossband.daemon.sources.live import LiveSource, is_camera
from crossband.daemon.sources.pair_source import PairSource, PlaybackSource
from crossband.daemon.sources.recordings.base import Playback, Recording
from crossband.daemon.sources.recordings.opening import open_recording
from crossband.errors import CrossbandError
from crossband.frames import Frame, Pair
from crossband.rig_settings import SIMULATED, RigSettings, SourceSettings
from crossband.simulation.rig import SimulatedRig


class SimulatedRecording(Recording):
    """The simulated rig's frames; endless unless `length` is given."""

    def __init__(self, rig: SimulatedRig, length: int | None = None) -> None:
        super().__init__(Playback())
        self.rig, self.length = rig, length

    def __iter__(self) -> Iterator[Pair]:
        for number in count() if self.length is None else range(self.length):
            self.counter.count_pair_read()
            time_ns = self.rig.get_time_ns(number)
            yield Pair(
                Frame(self.rig.render_visible(number), number, time_ns, "recording"),
                Frame(self.rig.render_thermal(number), number, time_ns, "recording"),
            )


def require_both_sources(settings: RigSettings) -> None:
    if not (settings.visible and settings.thermal):
        raise CrossbandError("name both cameras, with --visible and --thermal or in a config file")


def has_live_sources(settings: RigSettings) -> bool:
    """Whether both sources are live cameras; raises CrossbandError if only one is."""
    if settings.visible is None or settings.thermal is None:
        return False
    if (settings.visible == SIMULATED) != (settings.thermal == SIMULATED):
        raise CrossbandError(f"the simulated rig is both cameras: give {SIMULATED} for each")
    is_live = is_camera(settings.visible)
    if is_live != is_camera(settings.thermal):
        modality = "thermal" if is_live else "visible"
        source = getattr(settings, modality)
        cause = "is a recording" if Path(source).exists() else "does not exist"
        raise CrossbandError(
            f"--{modality} {source} {cause}, and the other source is a live camera"
        )
    return is_live


def open_rig_recording(
    settings: SourceSettings, path: Path | None = None, time_offset_ns: int = 0
) -> Recording:
    """Opens `path`, or else the settings' two sources, with the calibration's `time_offset_ns`."""
    if path is None and settings.visible == settings.thermal == SIMULATED:
        return SimulatedRecording(SimulatedRig())
    playback = Playback(
        visible_offset_ns=settings.get_offset_ns("visible"),
        thermal_offset_ns=settings.get_offset_ns("thermal"),
        tolerance_ns=settings.max_skew_ns,
        threads=settings.threads,
        time_offset_ns=time_offset_ns,
        is_raw_thermal=settings.thermal_camera != "plain",
        visible_fps=settings.visible_fps,
        thermal_fps=settings.thermal_fps,
    )
    return open_recording(path, settings.visible, settings.thermal, playback)


def open_live_source(settings: RigSettings, time_offset_ns: int = 0) -> PairSource:
    """Opens a source that returns the newest pair. A recording plays in real time."""
    require_both_sources(settings)
    if has_live_sources(settings):
        return LiveSource(settings, time_offset_ns)
    return PlaybackSource(open_rig_recording(settings, None, time_offset_ns), rate=1, is_live=True)
