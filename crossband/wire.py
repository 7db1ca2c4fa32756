"""The messages and their encoding: an ASCII topic, one space, a msgpack map."""

import math
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Any, ClassVar, Literal, TypeVar

import msgpack
import numpy as np
from numpy.typing import NDArray

from crossband.errors import CrossbandError
from crossband.geometry import Calibration
from crossband.limits import check_frame_size
from crossband.registration import Registration

SCHEMA = 1
DEFAULT_ENDPOINT = "tcp://127.0.0.1:5757"

State = Literal[
    "starting",
    "ok",
    "no_matches",
    "dark",
    "repeat",
    "frozen",
    "uncalibrated",
    "drifted",
    "wrong_size",
    "disconnected",
    "out_of_sync",
    "stalled",
    "finished",
]
CLIENT_TOPIC, ACK_TOPIC = "client", "ack"  # see docs/wire-format.md
PUSHED_PIXEL_TYPES = "uint8", "uint16", "float32"
PIXEL_TYPES = *PUSHED_PIXEL_TYPES, "int8", "int16", "int32", "uint32", "float16", "float64"
IMAGE_FIELDS = "visible_image", "thermal_image"
# The arrays with a row for each match: their dtype, and the shape of a row.
POINT_FIELDS = {
    "visible_xy": ("<f4", (2,)),
    "thermal_xy": ("<f4", (2,)),
    "score": ("<f4", ()),
    "track_id": ("<i8", ()),
    "sigma_px": ("<f4", ()),
    "position_xyz": ("<f4", (3,)),
}

Buffer = bytes | memoryview


@dataclass(frozen=True, eq=False)
class MatchMessage:
    """The matches of one pair of frames, in each camera's original pixels."""

    kind: ClassVar = "matches"

    rig: str
    run_id: str
    seq: int
    state: str
    visible_frame: int
    thermal_frame: int
    visible_time_ns: int
    thermal_time_ns: int
    clock: str
    skew_ns: int
    visible_size: tuple[int, int]
    thermal_size: tuple[int, int]
    sequence: str
    name: str
    model_id: str
    calibration_id: str | None
    latency_ns: int
    sent_ns: int
    visible_xy: NDArray[np.float32] = field(repr=False)  # (N, 2)
    thermal_xy: NDArray[np.float32] = field(repr=False)  # (N, 2)
    score: NDArray[np.float32] = field(repr=False)  # (N,)
    # Additions, each None where it does not apply or was not requested:
    track_id: NDArray[np.int64] | None = field(default=None, repr=False)  # (N,)
    sigma_px: NDArray[np.float32] | None = field(default=None, repr=False)  # (N,) thermal px
    position_xyz: NDArray[np.float32] | None = field(default=None, repr=False)  # (N, 3)
    calibration: Calibration | None = field(default=None, repr=False)
    registration: Registration | None = field(default=None, repr=False)
    visible_image: NDArray[Any] | None = field(default=None, repr=False)
    thermal_image: NDArray[Any] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class StatusMessage:
    """The state of the daemon and its cameras."""

    kind: ClassVar = "status"

    rig: str
    run_id: str
    mode: str  # "live" or "replay"
    state: str
    detail: str
    sent_ns: int
    last_seq: int | None
    pairs_per_second: float
    matches: int
    latency_ns: int | None
    skew_ns: int | None
    cameras: dict
    scorer: str
    device: str
    model_id: str
    calibration_id: str | None
    calibration: dict | None
    alignment: dict
    publishes_images: bool | None = None

    @property
    def ends_replay(self) -> bool:
        return self.state == "finished" and self.mode == "replay"


@dataclass(frozen=True)
class PreviewMessage:
    """The two frames of the match message with this `seq`, as small JPEGs for display."""

    kind: ClassVar = "preview"

    rig: str
    run_id: str
    seq: int
    visible_jpeg: bytes = field(repr=False)
    thermal_jpeg: bytes = field(repr=False)
    thermal_values: bytes | None = field(default=None, repr=False)  # a float32 for each match


@dataclass(frozen=True)
class _FrameHeader:
    number: int
    time_ns: int | None


@dataclass(frozen=True)
class _PackedImage:
    width: int
    height: int
    channels: int
    dtype: str
    data: Buffer


Message = MatchMessage | StatusMessage | PreviewMessage
Record = TypeVar("Record")


def encode(message: Message) -> bytes:
    """Encodes a message for its own topic. Images are sent only by `encode_parts`."""
    return pack(f"{message.kind}/{message.rig}", collect_fields(message))


def encode_parts(topic: str, message: MatchMessage) -> list[Any]:
    """Encodes a multipart message: the map, then the uncopied pixels of each image that it has."""
    body, pixels = collect_fields(message), []
    for name in IMAGE_FIELDS:
        if (image := getattr(message, name)) is not None:
            body[name] = pack_image(image)
            pixels.append(body[name].pop("data"))
    return [pack(topic, body), *pixels]


def decode(data: Buffer, *pixels: Buffer) -> Message:
    """Decodes the parts of one message.

    Raises:
        CrossbandError: The message is malformed, or has a newer schema.
    """
    topic, body = unpack(data)
    kind = topic.partition("/")[0]
    if kind == StatusMessage.kind:
        return _build_record(StatusMessage, body)
    if kind == PreviewMessage.kind:
        return _build_record(PreviewMessage, body)
    if kind not in (MatchMessage.kind, CLIENT_TOPIC):
        raise CrossbandError(f"unknown topic {topic!r}")
    for name, part in zip(IMAGE_FIELDS, pixels, strict=False):
        if isinstance(body.get(name), dict):
            body[name]["data"] = part
    return build_match_message(body)


def collect_fields(message: Message) -> dict[str, Any]:
    """Returns the fields as plain data and NumPy arrays, without images or absent additions."""
    body = {  # a field's default is a class attribute
        name: value
        for name, value in vars(message).items()
        if name not in IMAGE_FIELDS and (value is not None or not hasattr(type(message), name))
    }
    if isinstance(message, MatchMessage):
        for name in POINT_FIELDS.keys() & body.keys():
            body[name] = np.asarray(body[name], POINT_FIELDS[name][0])
        if message.calibration:
            body["calibration"] = message.calibration.as_dict()
        if message.registration is not None:
            body["registration"] = {
                "field": pack_image(message.registration.field),
                "grid_to_thermal": message.registration.grid_to_thermal.tolist(),
            }
    return body


def build_match_message(body: dict[str, Any]) -> MatchMessage:
    """The inverse of `collect_fields`; an array may be bytes or nested lists."""
    values, name = dict(body), "score"
    try:
        count = len(_unpack_array(body[name], "<f4"))
        for name, (dtype, shape) in POINT_FIELDS.items():
            if body.get(name) is not None:
                values[name] = _unpack_array(body[name], dtype).reshape(count, *shape)
        for name in ("visible_size", "thermal_size"):
            width, height = body[name]
            values[name] = int(width), int(height)
        for name in IMAGE_FIELDS:
            values[name] = None if body.get(name) is None else unpack_image(body[name])
        name = "calibration"
        values[name] = calibration = load_calibration_fields(body.get(name))
        name = "registration"
        if (compact := body.get(name)) is not None:
            grid_to_thermal = np.array(compact["grid_to_thermal"], np.float64).reshape(3, 3)
            if calibration is None:
                raise ValueError("it has no calibration")
            values[name] = Registration(
                calibration, unpack_image(compact["field"]), grid_to_thermal
            )
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise CrossbandError(f"a match message's {name} is malformed: {error}") from None
    return _build_record(MatchMessage, values)


def load_calibration_fields(data: dict[str, Any] | None) -> Calibration | None:
    """`Calibration.from_dict`, cached: consecutive messages repeat one calibration."""
    return None if data is None else _load_packed_calibration(msgpack.packb(data))


@lru_cache(maxsize=8)
def _load_packed_calibration(packed: bytes) -> Calibration:
    return Calibration.from_dict(msgpack.unpackb(packed))


def encode_frame(image: NDArray[Any], number: int, time_ns: int | None) -> bytes:
    """Encodes an image as `FrameSender` pushes it."""
    if image.ndim not in (2, 3) or not image.size or np.atleast_3d(image).shape[2] > 4:
        raise CrossbandError(f"image must be (H, W) or (H, W, 1 to 4), not {image.shape}")
    if image.dtype.kind != "f" and image.dtype.name not in PUSHED_PIXEL_TYPES:
        raise CrossbandError(f"image must hold uint8, uint16 or floats, not {image.dtype.name}")
    check_frame_size(image.shape[1], image.shape[0], "the image")
    pixels = image.astype(np.float32, copy=False) if image.dtype.kind == "f" else image
    return pack("frame", {"number": number, "time_ns": time_ns} | pack_image(pixels))


def decode_frame(data: Buffer) -> tuple[NDArray[Any], int, int | None]:
    """Returns a pushed image, its number and its time."""
    body = unpack(data)[1]
    header, image = _build_record(_FrameHeader, body), unpack_image(body, PUSHED_PIXEL_TYPES)
    if max(abs(header.number), abs(header.time_ns or 0)) >= 2**62:
        raise CrossbandError(f"number {header.number} or time_ns {header.time_ns} is over 2**62")
    return image, header.number, header.time_ns


def pack_image(image: NDArray[Any]) -> dict[str, Any]:
    """Returns the layout and the little-endian pixels, uncopied if they are contiguous."""
    height, width, channels = np.atleast_3d(image).shape
    data = np.ascontiguousarray(image, image.dtype.newbyteorder("<")).data.cast("B")
    return vars(_PackedImage(width, height, channels, image.dtype.name, data))


def unpack_image(body: dict[str, Any], dtypes: tuple[str, ...] = PIXEL_TYPES) -> NDArray[Any]:
    packed = _build_record(_PackedImage, body)
    shape = packed.height, packed.width, packed.channels
    if packed.dtype not in dtypes or min(shape) < 1 or packed.channels > 4:
        raise CrossbandError(f"a frame cannot be {shape} of {packed.dtype[:20]!r}")
    check_frame_size(packed.width, packed.height, "a received frame")
    dtype = np.dtype(packed.dtype).newbyteorder("<")
    if len(packed.data) != math.prod(shape) * dtype.itemsize:
        raise CrossbandError(f"{len(packed.data)} bytes do not make {shape} of {packed.dtype}")
    return np.frombuffer(packed.data, dtype).reshape(shape if packed.channels > 1 else shape[:2])


def pack(topic: str, body: dict[str, Any]) -> bytes:
    packed = msgpack.packb(
        {"schema": SCHEMA} | body, default=np.ndarray.tobytes, unicode_errors="replace"
    )
    return topic.encode("ascii") + b" " + packed


def unpack(data: Buffer) -> tuple[str, dict[str, Any]]:
    try:
        space = bytes(data[:256]).index(b" ")
        topic = bytes(data[:space]).decode("ascii")
        body = _unpack_bounded(memoryview(data)[space + 1 :])
    except (ValueError, TypeError, msgpack.UnpackException):
        raise CrossbandError("not a crossband message") from None
    check_schema(body)
    return topic, body


def check_schema(body: Any) -> None:
    if not isinstance(body, dict) or type(body.get("schema")) is not int:
        raise CrossbandError("not a crossband message: it has no schema")
    if body["schema"] > SCHEMA:
        raise CrossbandError(
            f"a message has schema {body['schema']}, and this release reads up to {SCHEMA}: "
            "upgrade crossband"
        )


def _unpack_bounded(data: memoryview) -> Any:
    """Bulk data travels as bytes; nested containers could expand to many times their size."""
    containers = 0

    def count_container(container: Any) -> Any:
        nonlocal containers
        containers += 1
        if containers > 1024:
            raise ValueError("too many containers")
        return container

    return msgpack.unpackb(
        data,
        max_array_len=256,
        max_map_len=256,
        list_hook=count_container,
        object_hook=count_container,
    )


def _unpack_array(value: Any, dtype: str) -> NDArray[Any]:
    return np.array(np.frombuffer(value, dtype) if isinstance(value, bytes) else value, dtype)


def _build_record(record: type[Record], body: dict[str, Any]) -> Record:
    """Ignores unknown fields, so that later releases can add some."""
    values = {}
    for spec in fields(record):  # type: ignore[arg-type]
        value = values[spec.name] = body.get(spec.name, spec.default)
        if spec.name in POINT_FIELDS or spec.name.endswith(("_size", "_image")):
            is_valid = value is spec.default is None or isinstance(value, np.ndarray | tuple)
        else:
            expected: Any = int | float if spec.type is float else spec.type
            is_valid = isinstance(value, expected)
        if not is_valid:
            raise CrossbandError(f"a message's {spec.name} is missing or of the wrong type")
    return record(**values)
