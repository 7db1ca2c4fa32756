"""Decoding a PyAV container to images, for both files and network streams."""

from collections.abc import Iterator

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from crossband.daemon.sources.sensor_layouts import LAYOUTS
from crossband.errors import CrossbandError
from crossband.frames import SECOND, Image
from crossband.limits import MAX_FRAME_PIXELS, check_frame_size

_DECODER_LIMITS = {"max_pixels": str(MAX_FRAME_PIXELS)}
_UNSPECIFIED, _SUPPORTED_COLORSPACES = 2, (0, 1, 2, 4, 5, 6, 7, 9)  # ITU-T H.273 code points


def open_container(
    location: str, options: dict[str, str] | None = None, timeout: float | None = None
) -> InputContainer:
    options = _DECODER_LIMITS | (options or {})
    # A title may be in a legacy encoding.
    return av.open(location, options=options, timeout=timeout, metadata_errors="replace")


def open_video_stream(container: InputContainer, name: str, threads: int | None) -> VideoStream:
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise CrossbandError(f"{name} holds no video that can be decoded")
    stream = container.streams.video[0]
    check_frame_size(stream.codec_context.width, stream.codec_context.height, name)
    stream.codec_context.options = {**stream.codec_context.options, **_DECODER_LIMITS}
    stream.codec_context.thread_count = threads or 0
    return stream


def decode_frames(container: InputContainer, stream: VideoStream) -> Iterator[av.VideoFrame | None]:
    """Yields the frames, with None in place of each corrupt one."""
    # Until a keyframe, most decoders predict from a gray image. That of H.264 waits by itself,
    # which also suits streams that refresh gradually and have no keyframes.
    has_reference = stream.codec.name == "h264"
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            yield None
            continue
        for frame in frames:
            if has_reference := has_reference or frame.key_frame:
                yield None if frame.is_corrupt else frame


def get_timestamp_ns(frame: av.VideoFrame) -> int | None:
    if frame.pts is None or frame.time_base is None:
        return None
    return frame.pts * SECOND * frame.time_base.numerator // frame.time_base.denominator


class FrameConverter:
    """Converts frames to gray or BGR images, at their own bit depth."""

    def __init__(self, threads: int | None) -> None:
        self._threads = threads or 1
        self._reformatter = VideoReformatter()  # reused, as its setup costs more than a frame

    def to_image(self, frame: av.VideoFrame) -> Image:
        if frame.format.name == "yuyv422" and (frame.width, frame.height) in LAYOUTS:
            return frame.to_ndarray()  # it may hold counts, which `SensorDecoder` extracts
        # swscale rejects reserved and rare tags, of which it needs only the colorspace.
        frame.color_primaries = frame.color_trc = _UNSPECIFIED
        if frame.colorspace not in _SUPPORTED_COLORSPACES:
            frame.colorspace = _UNSPECIFIED
        components = frame.format.components
        is_gray = len(components) == 1 and not frame.format.has_palette
        formats = ("gray", "gray16le") if is_gray else ("bgr24", "bgr48le")
        converted = self._reformatter.reformat(
            frame, format=formats[components[0].bits > 8], threads=self._threads
        )
        return np.ascontiguousarray(np.rot90(converted.to_ndarray(), round(frame.rotation / 90)))
