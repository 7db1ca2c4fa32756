"""Every frame of both cameras, unpaired, for `probe` and `record`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from crossband.daemon.sources.cameras.reader import CameraReader, FrameCallback
from crossband.daemon.sources.live import open_readers, stop_readers
from crossband.daemon.sources.pair_source import PlaybackSource
from crossband.daemon.sources.rigs import has_live_sources, open_rig_recording, require_both_sources
from crossband.frames import FrameCounter, Modality
from crossband.rig_settings import RigSettings


@dataclass
class FrameObserver:
    counter: FrameCounter = field(default_factory=FrameCounter)
    readers: dict[Modality, CameraReader] = field(default_factory=dict)  # empty for a recording
    has_ended: bool = False
    error: Exception | None = None

    @contextmanager
    def observe_frames(self, settings: RigSettings, on_frame: FrameCallback) -> Iterator[None]:
        """Calls `on_frame` from other threads. A recording plays in real time."""
        require_both_sources(settings)
        if has_live_sources(settings):
            self.readers = open_readers(settings, self.counter)
            for reader in self.readers.values():
                reader.start(on_frame)
            try:
                yield
            finally:
                stop_readers(self.readers)
        else:
            recording = open_rig_recording(settings)
            recording.counter = self.counter
            with PlaybackSource(recording, rate=1) as source:
                arguments = source, on_frame
                threading.Thread(target=self._forward_frames, args=arguments, daemon=True).start()
                yield
        if self.error:
            raise self.error

    def _forward_frames(self, source: PlaybackSource, on_frame: FrameCallback) -> None:
        try:
            while pair := source.get_pair():
                on_frame("visible", pair.visible)
                on_frame("thermal", pair.thermal)
        except Exception as error:  # raised again by `observe_frames`
            self.error = error
        self.has_ended = True
