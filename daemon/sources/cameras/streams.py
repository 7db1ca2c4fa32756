"""RTSP, HTTP and other network streams, through PyAV."""

import re
import time
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from urllib.parse import quote

import av

from crossband.daemon.sources import video_decoding
from crossband.daemon.sources.cameras import Capture, Captures
from crossband.errors import CrossbandError

_TIMEOUT_SECONDS = 3.0  # to open, and to read
_OPTIONS = {
    "rtsp_transport": "tcp",  # UDP loses packets, and with them every frame up to a keyframe
    "allowed_media_types": "video",
    "analyzeduration": "100000",  # microseconds; the default delays the first frame by seconds
    "fpsprobesize": "0",
}
# These carry no timestamps, so FFmpeg generates some at 25 frames a second.
_UNTIMED_FORMATS = ("mpjpeg", "mjpeg", "h264", "hevc", "image2", "_pipe")

_HOST = r"(?:[\w.-]+|\[[\w:.%]+\])(?::\d+)?(?=[/?]|$)"
_VALID_AUTHORITY = re.compile(rf"\w+://(?:[^/?#]*@|(?=[^:/?]*[./?[]|localhost:)){_HOST}")
_CREDENTIALS = re.compile(rf"(?<=://).*?(?=@{_HOST})")


class StreamCamera:
    has_relative_timestamps = True

    def __init__(self, url: str, threads: int | None) -> None:
        self.format = ""
        self._url, self._threads = escape_credentials(url), threads

    def read_captures(self) -> Captures:
        try:
            yield from self._decode_stream()
        except av.ExitError:
            raise CrossbandError("timed out") from None
        except av.FFmpegError as error:  # its full text includes the URL's password
            raise CrossbandError(str(error.strerror)) from None

    def close(self) -> None:
        """Each connection closes its own socket."""

    def _decode_stream(self) -> Captures:
        with video_decoding.open_container(self._url, _OPTIONS, _TIMEOUT_SECONDS) as container:
            stream = video_decoding.open_video_stream(container, "the stream", self._threads)
            format_name, codec_name = container.format.name, stream.codec.name
            has_timestamps = not format_name.endswith(_UNTIMED_FORMATS)
            # FFmpeg's parser ends such a frame only at the start of the next, one interval later.
            is_delayed = format_name == "rtsp" and codec_name in ("h264", "hevc")
            recent_ns: deque[int] = deque(maxlen=8)
            converter = video_decoding.FrameConverter(self._threads)
            for frame in _read_until_timeout(video_decoding.decode_frames(container, stream)):
                if frame is None:
                    yield CrossbandError("it could not be decoded")
                    continue
                self.format = f"{format_name} {codec_name} {frame.format.name}"
                timestamp_ns = video_decoding.get_timestamp_ns(frame) if has_timestamps else None
                if is_delayed and timestamp_ns is not None:
                    recent_ns.append(timestamp_ns)
                interval_ns = min((b - a for a, b in pairwise(recent_ns) if b > a), default=0)
                yield Capture(converter.to_image(frame), timestamp_ns, buffered_ns=interval_ns)


def escape_credentials(url: str) -> str:
    """Percent-encodes a password that has `#`, `/` or `?`, at which FFmpeg would end the host."""
    if _VALID_AUTHORITY.match(url):
        return url
    return _CREDENTIALS.sub(lambda found: quote(found[0], safe="%:"), url, count=1)


def _read_until_timeout(frames: Iterator[av.VideoFrame | None]) -> Iterator[av.VideoFrame | None]:
    """On a timeout FFmpeg returns its buffered frame, and then loses the later timestamps."""
    deadline = None
    for frame in frames:
        if deadline and time.monotonic() > deadline:
            raise CrossbandError("timed out")
        yield frame
        deadline = time.monotonic() + _TIMEOUT_SECONDS
