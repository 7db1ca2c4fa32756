"""`--output FILE.mcap`: the matches, and the frames to show them on, as ROS 2 messages."""

from array import array
from pathlib import Path

from crossband.daemon.outputs.base import EncodedOutput
from crossband.frames import Pair
from crossband.images import encode_jpeg
from crossband.ros import messages
from crossband.ros.images import COMPRESSED
from crossband.ros.mcap_logs import DIAGNOSTIC_FIELDS, McapWriter, create_message
from crossband.wire import MatchMessage

_CLIP_GAP_NS = 33_000_000  # between the last pair of one clip and the first of the next


class McapFile(EncodedOutput):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._last_ns = -_CLIP_GAP_NS
        self._offset_ns = 0

    def _open_file(self, first_message: MatchMessage) -> None:
        self._file = self.path.open("wb")
        self._writer = McapWriter(self._file, first_message.run_id)

    def _append_pair(self, message: MatchMessage, pair: Pair) -> None:
        time_ns = self._make_monotonic(message.visible_time_ns)
        headers = messages.build_headers(create_message, time_ns, message.skew_ns)
        by_topic = {
            topic: messages.build_topic_message(create_message, topic, message, headers)
            for topic in messages.TOPIC_TYPES
        }
        values = {name: getattr(message, name) for name in DIAGNOSTIC_FIELDS}
        by_topic["diagnostics"] = messages.build_diagnostics(
            create_message, time_ns, message.rig, message.state, values
        )
        for modality, header in headers.items():
            data = array("B", encode_jpeg(getattr(pair, modality).image))
            image = create_message(COMPRESSED, header=header, format="jpeg", data=data)
            by_topic[f"{modality}/image/compressed"] = image
        for topic, content in by_topic.items():
            if content is not None:
                self._writer.write(topic, content, time_ns, message.seq % 2**32)

    def _finalize_file(self) -> None:
        with self._file:
            self._writer.write_index()

    def _make_monotonic(self, time_ns: int) -> int:
        """Timestamps restart with each clip of a recording, and players sort by time."""
        if time_ns + self._offset_ns <= max(self._last_ns, -1):
            self._offset_ns = self._last_ns + _CLIP_GAP_NS - time_ns
        self._last_ns = time_ns + self._offset_ns
        return self._last_ns
