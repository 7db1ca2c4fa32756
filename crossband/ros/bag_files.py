"""The image messages of a ROS 1 bag or a rosbag2, complete or truncated."""

import subprocess
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import zstandard
from rosbags import rosbag1, rosbag2
from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_typestore

from crossband.documents import prefix_errors
from crossband.errors import CrossbandError
from crossband.ros.images import COMPRESSED, RAW
from crossband.ros.recovery import (
    MCAP_MAGIC,
    ROS1_MAGIC,
    SQLITE_MAGIC,
    SerializedMessage,
    decompress_message,
    recover_messages,
)

_MCAP_PROFILE = slice(21, 25)  # of the file's first bytes


class RecordedMessage(NamedTuple):
    recorded_ns: int
    message: Any  # an Image or a CompressedImage; None if it is corrupt


class Bag:
    def __init__(self, path: Path, files: list[Path]) -> None:
        """`files` hold the messages, in order: `path` itself, unless it is a directory."""
        self.path = path
        self.error: str | None = None  # why some messages are missing
        self.image_counts: Counter[str] = Counter()  # by topic
        self._temporary_directory: Path | None = None
        self._files = [self._decompress_file(file) for file in files]
        # A directory's files are often copied without the metadata.yaml that lists them.
        self._has_metadata = (path / "metadata.yaml").is_file() and not self._temporary_directory
        self._is_indexed = not any(map(_has_write_ahead_log, self._files))
        self._is_ros1 = _read_magic(self._files[0]).startswith(ROS1_MAGIC)
        # The image types have never changed, so the bag's own definitions, if any, go unused.
        types = get_typestore(Stores.ROS1_NOETIC if self._is_ros1 else Stores.ROS2_HUMBLE)
        self._deserialize = types.deserialize_ros1 if self._is_ros1 else types.deserialize_cdr
        try:
            self._count_indexed_images()
        except Exception:  # rosbags propagates whatever its libraries raise on damage
            self._is_indexed = False
        if not self._is_indexed:
            self.image_counts = Counter(message.topic for message in self._recover_images())
            self.error = (
                f"{self.path} is truncated or was never closed: it ends after "
                f"{self.image_counts.total()} images"
            )

    def read_messages(self, topic: str) -> Iterator[RecordedMessage]:
        for serialized in self._read_indexed(topic) if self._is_indexed else self._recover_images():
            if serialized.topic == topic:
                try:
                    message = self._deserialize(serialized.data, serialized.type_name)
                except SerdeError:
                    message = None
                yield RecordedMessage(serialized.recorded_ns, message)

    def _open_readers(self) -> Iterator[rosbag1.Reader | rosbag2.Reader]:
        for path in [self.path] if self._has_metadata else self._files:
            with rosbag1.Reader(path) if self._is_ros1 else rosbag2.Reader(path) as reader:
                yield reader

    def _count_indexed_images(self) -> None:
        for reader in self._open_readers():
            for connection in reader.connections:
                if connection.msgtype in (RAW, COMPRESSED) and connection.msgcount:
                    self.image_counts[connection.topic] += connection.msgcount

    def _recover_images(self) -> Iterator[SerializedMessage]:
        for file in self._files:
            for message in recover_messages(file):
                if message.type_name in (RAW, COMPRESSED):
                    yield message

    def _read_indexed(self, topic: str) -> Iterator[SerializedMessage]:
        count = 0
        try:
            for reader in self._open_readers():
                if connections := [item for item in reader.connections if item.topic == topic]:
                    for connection, recorded_ns, data in reader.messages(connections):
                        count += 1
                        message = SerializedMessage(topic, connection.msgtype, recorded_ns, data)
                        yield decompress_message(message)
        except Exception as error:  # rosbags propagates whatever its libraries raise on damage
            self.error = f"{self.path} is corrupt after image {count} of {topic}: {error}"

    def _decompress_file(self, file: Path) -> Path:
        """Returns a temporary copy of a .zstd file, which rosbags would decompress on each open."""
        if file.suffix != ".zstd":
            return file
        self._temporary_directory = self._temporary_directory or self._make_temporary_directory()
        copy = self._temporary_directory / file.stem
        with (
            prefix_errors(copy),
            file.open("rb") as source,
            copy.open("wb") as target,
            suppress(zstandard.ZstdError),  # the copy is then reported as truncated
        ):
            zstandard.ZstdDecompressor().copy_stream(source, target)
        return copy

    def _make_temporary_directory(self) -> Path:
        """It may hold gigabytes, so a shell removes it when its stdin closes, even on SIGKILL."""
        directory = mkdtemp(prefix="crossband-bag-")
        command = ["sh", "-c", 'read -r _; rm -rf -- "$0"', directory]
        cleanup = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        weakref.finalize(self, cleanup.communicate)
        return Path(directory)


def _read_magic(file: Path) -> bytes:
    """Returns the file's first bytes; raises if they are not those of a bag."""
    with file.open("rb") as stream:
        magic = stream.read(32)
    if not magic.startswith((ROS1_MAGIC, MCAP_MAGIC, SQLITE_MAGIC)):
        raise CrossbandError(f"{file} is {'not a ROS bag' if magic else 'empty'}")
    if magic.startswith(MCAP_MAGIC) and len(magic) == 32 and magic[_MCAP_PROFILE] != b"ros2":
        raise CrossbandError(f"{file} is an MCAP file, but not of ROS 2 messages")
    return magic


def _has_write_ahead_log(file: Path) -> bool:
    """A killed recorder leaves its last messages in one, which rosbags ignores."""
    log = file.with_name(f"{file.name}-wal")
    return log.is_file() and log.stat().st_size > 0
