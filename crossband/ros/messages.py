"""Matches as standard ROS 2 messages, for rclpy and rosbags alike."""

import json
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossband import wire
from crossband.ros.images import RAW
from crossband.wire import MatchMessage

# Builds a message from a type's name, such as "std_msgs/msg/Header", and its fields as rclpy
# takes them: array("B") for a uint8[], and bytes for a byte.
MessageFactory = Callable[..., Any]

POINT_CLOUD = "sensor_msgs/msg/PointCloud2"
IMAGE_MARKER = "visualization_msgs/msg/ImageMarker"
DIAGNOSTICS = "diagnostic_msgs/msg/DiagnosticArray"
STRING = "std_msgs/msg/String"
TOPIC_TYPES = {  # what `build_topic_message` builds; see docs/ros.md
    "matches": POINT_CLOUD,
    "points": POINT_CLOUD,
    "metadata": STRING,
    "registration": RAW,
    "visible/matches": IMAGE_MARKER,
    "thermal/matches": IMAGE_MARKER,
    "visible/image": RAW,
    "thermal/image": RAW,
}
POINT_FIELD_TYPES = {6: "<u4", 7: "<f4"}  # by PointField's constants

_POINTS = 4  # a constant of ImageMarker
_COLOR_LAYOUTS = {1: "mono", 3: "bgr", 4: "bgra"}  # by channel count
_OK, _WARN, _ERROR = b"\0", b"\1", b"\2"
_LEVELS = {"ok": _OK, "repeat": _OK} | dict.fromkeys(
    ("disconnected", "out_of_sync", "wrong_size", "stalled", "no_daemon"), _ERROR
)
_MARKER_SIZE = 1 / 160  # of the image's width


def build_header(create: MessageFactory, time_ns: int, frame_id: str) -> Any:
    sec, nanosec = divmod(time_ns, 1_000_000_000)
    stamp = create("builtin_interfaces/msg/Time", sec=sec, nanosec=nanosec)
    return create("std_msgs/msg/Header", stamp=stamp, frame_id=frame_id)


def build_headers(create: MessageFactory, time_ns: int, skew_ns: int) -> dict[str, Any]:
    """Returns a header for each camera, whose frame is named after it."""
    return {
        "visible": build_header(create, time_ns, "visible"),
        "thermal": build_header(create, max(0, time_ns + skew_ns), "thermal"),
    }


def build_topic_message(
    create: MessageFactory, topic: str, matches: MatchMessage, headers: dict[str, Any]
) -> Any:
    """Returns the message for a key of TOPIC_TYPES, or None if `matches` lacks its content."""
    modality, _, content = topic.rpartition("/")
    header = headers[modality or "visible"]
    if topic == "matches":
        xyz = np.column_stack([matches.visible_xy, np.zeros(len(matches.score))])
        return build_point_cloud(create, xyz, matches, header)
    if topic == "points":
        positions = matches.position_xyz
        return None if positions is None else build_point_cloud(create, positions, matches, header)
    if topic == "metadata":
        return create(STRING, data=encode_metadata(matches))
    if topic == "registration":
        registration = matches.registration
        return registration and build_image(create, registration.field, headers["thermal"])
    if content == "matches":
        return build_image_marker(create, matches, modality, header)
    image = getattr(matches, f"{modality}_image")
    return None if image is None else build_image(create, image, header)


def encode_metadata(matches: MatchMessage) -> str:
    """Returns a JSON Lines row without the arrays that other topics hold."""
    body: dict[str, Any] = {"schema": wire.SCHEMA} | wire.collect_fields(matches)
    body.get("registration", {}).pop("field", None)
    return json.dumps({key: body[key] for key in body if key not in wire.POINT_FIELDS}, default=int)


def build_point_cloud(
    create: MessageFactory, xyz: NDArray[Any], matches: MatchMessage, header: Any
) -> Any:
    """Returns a point at `xyz` for each match, with the match's other fields."""
    columns = dict(zip(("x", "y", "z"), xyz.T, strict=True))
    columns |= dict(zip(("thermal_x", "thermal_y"), matches.thermal_xy.T, strict=True))
    for name in ("score", "track_id", "sigma_px"):
        if (values := getattr(matches, name)) is not None:
            columns[name] = values
    datatypes = {name: 6 if name == "track_id" else 7 for name in columns}
    table = np.empty(len(xyz), [(name, POINT_FIELD_TYPES[datatypes[name]]) for name in columns])
    for name, values in columns.items():
        table[name] = values
    return create(
        POINT_CLOUD,
        header=header,
        height=1,
        width=len(table),
        fields=[
            create("sensor_msgs/msg/PointField", name=name, offset=4 * n, datatype=code, count=1)
            for n, (name, code) in enumerate(datatypes.items())
        ],
        is_bigendian=False,
        point_step=table.itemsize,
        row_step=table.nbytes,
        data=array("B", table.tobytes()),
        is_dense=bool(np.isfinite(xyz).all()),
    )


def build_image(create: MessageFactory, image: NDArray[Any], header: Any) -> Any:
    """Returns an uncompressed image of the same dtype."""
    packed, kind, bits = wire.pack_image(image), image.dtype.kind, 8 * image.itemsize
    encoding = f"{bits}{kind.replace('i', 's').upper()}C{packed['channels']}"
    if kind == "u" and bits <= 16 and packed["channels"] in _COLOR_LAYOUTS:
        encoding = f"{_COLOR_LAYOUTS[packed['channels']]}{bits}"
    return create(
        RAW,
        header=header,
        height=packed["height"],
        width=packed["width"],
        encoding=encoding,
        is_bigendian=0,
        step=image.nbytes // len(image),
        data=array("B", bytes(packed["data"])),
    )


def build_image_marker(
    create: MessageFactory, matches: MatchMessage, modality: str, header: Any
) -> Any:
    """One camera's points to draw over its image, from red for a score of 0 to green for 1."""
    # Foxglove puts the origin at the first pixel's corner, not its center.
    points = (getattr(matches, f"{modality}_xy") + 0.5).tolist()

    def build_color(score: float) -> Any:
        red, green = min(1.0, 2 - 2 * score), min(1.0, 2 * score)
        return create("std_msgs/msg/ColorRGBA", r=red, g=green, b=0.0, a=1.0)

    return create(
        IMAGE_MARKER,
        header=header,
        ns="crossband",
        id=0,
        type=_POINTS,
        action=0,
        position=create("geometry_msgs/msg/Point", x=0.0, y=0.0, z=0.0),
        scale=max(1.0, getattr(matches, f"{modality}_size")[0] * _MARKER_SIZE),
        outline_color=build_color(1.0),
        filled=1,
        fill_color=build_color(1.0),
        lifetime=create("builtin_interfaces/msg/Duration", sec=0, nanosec=0),
        points=[create("geometry_msgs/msg/Point", x=x, y=y, z=0.0) for x, y in points],
        outline_colors=[build_color(score) for score in matches.score.clip(0, 1).tolist()],
    )


def build_diagnostics(
    create: MessageFactory, time_ns: int, rig: str, state: str, values: dict[str, Any]
) -> Any:
    status = create(
        "diagnostic_msgs/msg/DiagnosticStatus",
        level=_LEVELS.get(state, _WARN),
        name=f"crossband: {rig}",
        message=state,
        hardware_id=rig,
        values=[
            create("diagnostic_msgs/msg/KeyValue", key=key, value=str(value))
            for key, value in values.items()
            if value is not None
        ],
    )
    return create(DIAGNOSTICS, header=build_header(create, time_ns, ""), status=[status])
