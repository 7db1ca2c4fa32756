"""Match messages as JSON Lines, and reading them back from JSON Lines or MCAP."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from crossband import wire
from crossband.errors import CrossbandError
from crossband.wire import MatchMessage

_MCAP_MAGIC = b"\x89MCAP"


def read_matches(path: str | PathLike[str]) -> Iterator[MatchMessage]:
    """Reads what `--output` or `crossband listen --json` wrote, one pair at a time.

    Args:
        path: A JSON Lines file, or an MCAP file, which needs the `ros` extra.

    Returns:
        An iterator over the same objects that `Subscriber` gives. A field that the file does not
        hold, such as `calibration` in a file from release 0.1, is None.

    Raises:
        OSError: The file cannot be opened.
        CrossbandError: While iterating, on reaching content that is malformed or truncated.
    """
    with Path(path).open("rb") as file:
        head = file.read(len(_MCAP_MAGIC))
    if head == _MCAP_MAGIC:
        from crossband.ros.mcap_logs import read_mcap_matches

        return read_mcap_matches(Path(path))
    return _read_json_lines(Path(path), json.detect_encoding(head))


def encode_json_line(message: MatchMessage) -> bytes:
    """Encodes every field that `message` has, with lists for points and base64 for pixels."""
    import orjson  # serializes arrays without making lists; a subscriber never needs it

    body: dict[str, Any] = {"schema": wire.SCHEMA} | wire.collect_fields(message)
    for name in wire.POINT_FIELDS.keys() & body.keys():
        if body[name].dtype.kind == "f":
            body[name] = body[name].astype(np.float64).round(4)
        body[name] = np.ascontiguousarray(body[name])
    for name in wire.IMAGE_FIELDS:
        if (image := getattr(message, name)) is not None:
            body[name] = wire.pack_image(image)
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    return orjson.dumps(body, lambda pixels: b64encode(pixels).decode(), options)


def _read_json_lines(path: Path, encoding: str) -> Iterator[MatchMessage]:
    with path.open(encoding=encoding, errors="replace") as file:
        for line_number, line in enumerate(file, 1):
            if line.isspace():
                continue
            try:
                body = json.loads(line, object_hook=_decode_pixels)
                wire.check_schema(body)
                message = wire.build_match_message(body)
            except CrossbandError as error:
                raise CrossbandError(f"{path}, line {line_number}: {error}") from None
            except (RecursionError, TypeError, ValueError):
                raise CrossbandError(f"{path}, line {line_number}: not a whole JSON row") from None
            yield message


def _decode_pixels(body: dict[str, Any]) -> dict[str, Any]:
    if "data" in body:
        body["data"] = memoryview(bytearray(b64decode(body["data"])))  # writable
    return body
