"""`replay --render`: the view as a video."""

from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import av
import cv2

from crossband.daemon.outputs.base import EncodedOutput
from crossband.daemon.viewer.composite import CompositeImage
from crossband.daemon.viewer.status_fields import PlotHistory
from crossband.frames import Pair
from crossband.wire import MatchMessage, StatusMessage

_TICKS_PER_SECOND = 90_000
_DEFAULT_STEP, _MAX_STEP = _TICKS_PER_SECOND // 30, 2 * _TICKS_PER_SECOND
# Fragmented while it is written, so that a killed replay's video plays; an ordinary file after.
_MP4_OPTIONS = {"movflags": "hybrid_fragmented", "frag_duration": "1000000", "flush_packets": "1"}
_H264_OPTIONS = {"preset": "ultrafast", "crf": "23", "tune": "zerolatency"}


class Rendering(EncodedOutput):
    """One frame for each pair, with the recording's own timing."""

    needs_registration = True

    def __init__(
        self, path: Path, get_status: Callable[[], StatusMessage], threads: int | None
    ) -> None:
        super().__init__(path)
        self._get_status, self._threads = get_status, threads
        self._history = PlotHistory()
        self._previous: MatchMessage | None = None
        self._pts = 0

    def _open_file(self, first_message: MatchMessage) -> None:
        self._composite = CompositeImage(first_message.visible_size, first_message.thermal_size)
        options = {} if self.path.suffix.lower() == ".mkv" else _MP4_OPTIONS
        self._container = av.open(str(self.path.absolute()), "w", options=options)
        self._stream = self._container.add_stream("libx264", 30, options=_H264_OPTIONS)
        self._stream.width, self._stream.height = self._composite.size
        self._stream.codec_context.time_base = Fraction(1, _TICKS_PER_SECOND)
        self._stream.codec_context.thread_count = self._threads or 0

    def _append_pair(self, message: MatchMessage, pair: Pair) -> None:
        self._pts += _compute_step(self._previous, message) if self._previous else 0
        self._previous, status, seconds = message, self._get_status(), self._pts / _TICKS_PER_SECOND
        self._history.add_sample(seconds, status.pairs_per_second, message.latency_ns)
        image = self._composite.draw_pair(message, pair, status, self._history.get_plots(seconds))
        planes = cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420)
        frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")  # type: ignore[arg-type]
        frame.pts = self._pts
        self._container.mux(self._stream.encode(frame))

    def _finalize_file(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode())


def _compute_step(previous: MatchMessage, message: MatchMessage) -> int:
    """Returns the ticks between two pairs."""
    step = round((message.visible_time_ns - previous.visible_time_ns) * _TICKS_PER_SECOND / 1e9)
    is_new_clip = step < _TICKS_PER_SECOND / 1000 or message.sequence != previous.sequence
    return _DEFAULT_STEP if is_new_clip else min(step, _MAX_STEP)
