"""Reading a bag's files sequentially, up to the first damage.

rosbags starts from the index at the end of a file, which a truncated recording lacks.
"""

import bz2
import sqlite3
import struct
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from io import BytesIO
from pathlib import Path
from typing import IO, Any, NamedTuple

import lz4.frame  # type: ignore[import-untyped]
import zstandard
from mcap.exceptions import McapError
from mcap.records import Channel, Chunk, McapRecord, Message, Schema
from mcap.stream_reader import StreamReader

from crossband.limits import MAX_FRAME_BYTES

ROS1_MAGIC, MCAP_MAGIC, SQLITE_MAGIC = b"#ROSBAG V2.0\n", b"\x89MCAP0\r\n", b"SQLite format 3\0"

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_MAX_CHUNK_BYTES = 4 * MAX_FRAME_BYTES
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    "": lambda stream: stream,
    "none": lambda stream: stream,
    "bz2": bz2.open,
    "lz4": lz4.frame.open,
    "zstd": zstandard.open,
}
_ROS1_MESSAGE, _ROS1_CHUNK, _ROS1_CONNECTION = b"\2", b"\5", b"\7"
_CORRUPTION_ERRORS = (
    *(EOFError, OSError, RuntimeError, zstandard.ZstdError),  # from the decompressors
    *(KeyError, ValueError, TypeError, struct.error, sqlite3.Error, McapError),
)


class SerializedMessage(NamedTuple):
    topic: str
    type_name: str  # such as "sensor_msgs/msg/Image"
    recorded_ns: int
    data: bytes


def recover_messages(path: Path) -> Iterator[SerializedMessage]:
    """Yields every complete message before the damage."""
    with path.open("rb") as stream, suppress(*_CORRUPTION_ERRORS):
        magic = stream.read(len(ROS1_MAGIC))
        if magic == ROS1_MAGIC:
            messages = _read_ros1_messages(stream, {})
        elif magic.startswith(MCAP_MAGIC):
            stream.seek(len(MCAP_MAGIC))
            messages = _read_mcap_messages(stream)
        else:
            messages = _read_sqlite_messages(path)
        yield from map(decompress_message, messages)


def decompress_message(message: SerializedMessage) -> SerializedMessage:
    """Undoes rosbag2's per-message compression, if the message has it."""
    if not message.data.startswith(_ZSTD_MAGIC):
        return message
    return message._replace(data=zstandard.open(BytesIO(message.data)).read(MAX_FRAME_BYTES))


def _read_ros1_messages(
    stream: IO[bytes], connections: dict[bytes, tuple[str, str]]
) -> Iterator[SerializedMessage]:
    """http://wiki.ros.org/Bags/Format/2.0"""
    while length := stream.read(4):
        header = _parse_ros1_fields(_read_exactly(stream, *struct.unpack("<I", length)))
        (size,) = struct.unpack("<I", stream.read(4))
        if header[b"op"] == _ROS1_CHUNK:
            # An unfinished chunk has size 0, and runs to the end of the file.
            chunk = BytesIO(stream.read(min(size, _MAX_CHUNK_BYTES))) if size else stream
            decompressed = _DECOMPRESSORS[header[b"compression"].decode()](chunk)
            yield from _read_ros1_messages(decompressed, connections)
            continue
        data = _read_exactly(stream, size)
        if header[b"op"] == _ROS1_CONNECTION:
            type_name = _parse_ros1_fields(data)[b"type"].decode().replace("/", "/msg/")
            connections[header[b"conn"]] = header[b"topic"].decode(), type_name
        elif header[b"op"] == _ROS1_MESSAGE:
            seconds, nanoseconds = struct.unpack("<II", header[b"time"])
            recorded_ns = seconds * 10**9 + nanoseconds
            yield SerializedMessage(*connections[header[b"conn"]], recorded_ns, data)


def _parse_ros1_fields(data: bytes) -> dict[bytes, bytes]:
    stream, fields = BytesIO(data), {}
    while length := stream.read(4):
        name, _, value = _read_exactly(stream, *struct.unpack("<I", length)).partition(b"=")
        fields[name] = value
    return fields


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    if size > MAX_FRAME_BYTES or len(data := stream.read(size)) < size:
        raise EOFError
    return data


def _read_mcap_messages(stream: IO[bytes]) -> Iterator[SerializedMessage]:
    schemas: dict[int, str] = {}
    channels: dict[int, tuple[str, str]] = {}
    for record in _read_mcap_records(stream):
        if isinstance(record, Schema):
            schemas[record.id] = record.name
        elif isinstance(record, Channel):
            channels[record.id] = record.topic, schemas.get(record.schema_id, "")
        elif isinstance(record, Message):
            yield SerializedMessage(*channels[record.channel_id], record.log_time, record.data)


class _TruncatedStream:
    """Keeps mcap's reader from raising at a short read, so that it returns the partial record."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.has_ended = stream, False

    def read(self, size: int) -> bytes:
        data = b"" if self.has_ended else self._stream.read(size)
        self.has_ended = len(data) < size
        return data or b"\0"


def _read_mcap_records(stream: IO[bytes]) -> Iterator[McapRecord]:
    """Includes the complete records within a truncated chunk."""
    source: Any = _TruncatedStream(stream)
    reader = StreamReader(
        source, skip_magic=True, emit_chunks=True, record_size_limit=_MAX_CHUNK_BYTES
    )
    with suppress(struct.error):  # the stream ends in a record's header
        for record in reader.records:
            if isinstance(record, Chunk):
                chunk = _DECOMPRESSORS[record.compression](BytesIO(record.data))
                yield from _read_mcap_records(chunk)
            elif not source.has_ended:
                yield record


def _read_sqlite_messages(path: Path) -> Iterator[SerializedMessage]:
    query = """
        SELECT messages.id, CAST(name AS TEXT), type, CAST(timestamp AS INTEGER), CAST(data AS BLOB)
        FROM messages CROSS JOIN topics ON topics.id = topic_id
        WHERE messages.id > ? AND name NOTNULL AND timestamp NOTNULL AND data NOTNULL
        ORDER BY messages.id LIMIT 1
    """  # one row at a time, as a cursor reads ahead and would lose the last intact row
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
        database.execute("PRAGMA writable_schema = ON")  # opens a file shorter than its header says
        last_id = -1
        # In a damaged table, a search can return a row that it has already passed.
        while (row := database.execute(query, [last_id]).fetchone()) and row[0] > last_id:
            last_id = row[0]
            yield SerializedMessage(*row[1:])
