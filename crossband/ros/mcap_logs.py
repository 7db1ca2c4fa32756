"""Match logs in MCAP files with rosbag2's layout: writing ROS 2 messages, and reading them."""

import json
import struct
from array import array
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import numpy as np

from crossband import wire
from crossband.errors import CrossbandError
from crossband.ros import require_ros_extra
from crossband.ros.images import get_timestamp_ns, to_image
from crossband.ros.messages import POINT_FIELD_TYPES

with require_ros_extra("an MCAP file"):
    from mcap.exceptions import McapError
    from mcap.reader import NonSeekingReader
    from mcap.writer import Writer
    from rosbags.serde import SerdeError
    from rosbags.typesys import Stores, get_typestore

VERSION = 2  # version 1 had no `metadata` topic
TOPIC_PREFIX = "/crossband/"
DIAGNOSTIC_FIELDS = {  # and how to parse each
    **dict.fromkeys(("seq", "visible_frame", "thermal_frame", "skew_ns", "latency_ns"), int),
    **dict.fromkeys(("sequence", "name", "model_id", "calibration_id"), str),
}

_TYPES = get_typestore(Stores.ROS2_HUMBLE)


def create_message(type_name: str, /, **fields: Any) -> Any:
    """Creates a rosbags message from field values in the form that rclpy takes."""
    for name, value in fields.items():
        if isinstance(value, array):
            fields[name] = np.frombuffer(value, np.uint8)
        elif isinstance(value, bytes):
            fields[name] = ord(value)
    return _TYPES.types[type_name](**fields)


class McapWriter:
    def __init__(self, file: IO[bytes], run_id: str) -> None:
        self._writer = Writer(file)
        self._writer.start(profile="ros2", library="crossband")
        self._writer.add_metadata("crossband", {"version": str(VERSION), "run_id": run_id})
        self._get_channel = cache(self._register_channel)

    def write(self, topic: str, message: Any, time_ns: int, sequence: int) -> None:
        data = bytes(_TYPES.serialize_cdr(message, message.__msgtype__))
        channel = self._get_channel(TOPIC_PREFIX + topic, message.__msgtype__)
        self._writer.add_message(channel, time_ns, data, time_ns, sequence)

    def write_index(self) -> None:
        self._writer.finish()

    def _register_channel(self, topic: str, type_name: str) -> int:
        definition = _TYPES.generate_msgdef(type_name, ros_version=2)[0]
        schema = self._writer.register_schema(type_name, "ros2msg", definition.encode())
        return self._writer.register_channel(topic, "cdr", schema, {"offered_qos_profiles": ""})


def read_mcap_matches(path: Path) -> Iterator[wire.MatchMessage]:
    """Reads the file front to back, so a truncated one gives the pairs before the cut."""
    try:
        with path.open("rb") as file:
            run_id = _read_run_id(file)
            file.seek(0)
            records = NonSeekingReader(file).iter_messages(log_time_order=False)
            for _, group in groupby(records, lambda record: record[2].log_time):
                topics = {
                    channel.topic.removeprefix(TOPIC_PREFIX): (message.data, schema.name)
                    for schema, channel, message in group
                    if schema
                }
                yield _parse_pair(topics, run_id)
    except CrossbandError as error:
        raise CrossbandError(f"{path}: {error}") from None
    except (LookupError, McapError, RuntimeError, SerdeError, ValueError, struct.error) as error:
        raise CrossbandError(f"{path} is truncated or corrupt: {error!r}") from None


def _read_run_id(file: IO[bytes]) -> str:
    for record in NonSeekingReader(file).iter_metadata():
        if record.name == "crossband":
            if (version := int(record.metadata["version"])) > VERSION:
                raise CrossbandError(
                    f"version {version} is newer than {VERSION}: upgrade crossband"
                )
            return record.metadata["run_id"]
    raise CrossbandError("not a match log from `--output`; for a bag, use `crossband replay`")


def _parse_pair(topics: dict[str, tuple[bytes, str]], run_id: str) -> wire.MatchMessage:
    decoded: dict[str, Any] = {  # markers are slow to decode, and repeat the cloud
        topic: _TYPES.deserialize_cdr(*record)
        for topic, record in topics.items()
        if not topic.endswith("/matches")
    }
    if "metadata" in decoded:
        body = json.loads(decoded["metadata"].data)
        wire.check_schema(body)
    else:
        body = _parse_version_1_metadata(decoded, run_id)
    columns = _parse_point_cloud(decoded["matches"])
    body["visible_xy"] = np.column_stack([columns["x"], columns["y"]])
    body["thermal_xy"] = np.column_stack([columns["thermal_x"], columns["thermal_y"]])
    body |= {name: columns.get(name) for name in ("score", "sigma_px", "track_id")}
    if "points" in decoded:
        columns = _parse_point_cloud(decoded["points"])
        body["position_xyz"] = np.column_stack([columns[axis] for axis in "xyz"])
    if "registration" in decoded:
        body["registration"]["field"] = wire.pack_image(to_image(decoded["registration"]))
    for name in wire.IMAGE_FIELDS:
        if image := decoded.get(name.replace("_", "/")):
            body[name] = wire.pack_image(to_image(image))
    return wire.build_match_message(body)


def _parse_version_1_metadata(decoded: dict[str, Any], run_id: str) -> dict[str, Any]:
    """Version 1 holds neither `clock` nor `sent_ns`, and its times are the headers'."""
    (status,) = decoded["diagnostics"].status
    body = {entry.key: DIAGNOSTIC_FIELDS[entry.key](entry.value) for entry in status.values}
    for modality in ("visible", "thermal"):
        image = decoded[f"{modality}/image/compressed"]
        body[f"{modality}_time_ns"] = get_timestamp_ns(image)
        body[f"{modality}_size"] = to_image(image).shape[1::-1]
    defaults = {"calibration_id": None, "clock": "recording", "sent_ns": 0, "run_id": run_id}
    return defaults | body | {"rig": status.hardware_id, "state": status.message}


def _parse_point_cloud(cloud: Any) -> dict[str, Any]:
    layout = np.dtype([(field.name, POINT_FIELD_TYPES[field.datatype]) for field in cloud.fields])
    table = np.frombuffer(cloud.data, layout)
    return {field.name: table[field.name] for field in cloud.fields}
