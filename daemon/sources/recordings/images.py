"""Reading one image file: ordinary formats, FLIR radiometric JPEG, TIFF pages, NPY and CSV."""

from io import BytesIO
from os import SEEK_CUR
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np

from crossband.daemon.sources.recordings.stacks import STACK_SUFFIXES, open_stack, to_frame_dtype
from crossband.daemon.sources.recordings.tables import parse_table
from crossband.documents import prefix_errors
from crossband.errors import CrossbandError
from crossband.frames import Image, Modality
from crossband.limits import MAX_FRAME_BYTES, check_frame_size, check_opencv_size_error

_OWN_DEPTH = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR  # IMREAD_UNCHANGED would ignore EXIF
_JPEG_START, _JPEG_APP1 = b"\xff\xd8", 0xE1


def read_image(path: Path, modality: Modality | None = None) -> Image:
    """Reads an image at its own bit depth, with its EXIF rotation applied.

    Args:
        path: The file.
        modality: Selects the photo or the raw data from a file that holds several images.

    Raises:
        CrossbandError: The file is unreadable, corrupt, over a size limit, or a sequence of frames.
    """
    suffix = path.suffix.lower()
    try:
        if suffix in STACK_SUFFIXES and (stack := open_stack(path, modality or "visible")):
            with stack:
                if len(stack) > 1:
                    raise CrossbandError(
                        f"{path} has {len(stack)} pages, but one image is expected here"
                    )
                return stack.read_frame(0)
        if path.stat().st_size > MAX_FRAME_BYTES:
            raise CrossbandError(f"{path} is over the limit of {MAX_FRAME_BYTES >> 20} MiB a frame")
        content = path.read_bytes()
    except OSError as error:
        raise CrossbandError(f"cannot read {path}: {error.strerror}") from None
    if suffix == ".csv":
        with prefix_errors(path):
            image = parse_table(content)
    elif modality and _has_flir_segment(BytesIO(content)):
        image = _decode_flir_image(content, path, modality)
    else:
        image = _decode_image(content, path)
    check_frame_size(image.shape[1], image.shape[0], str(path))
    return to_frame_dtype(image)


def is_flir_jpeg(path: Path) -> bool:
    """Whether the file is a JPEG with FLIR's radiometric records."""
    try:
        with path.open("rb") as stream:
            return _has_flir_segment(stream)
    except OSError:
        return False


def _decode_image(content: bytes, path: Path) -> Image:
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), _OWN_DEPTH)
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:  # not caused by the file
            raise
        check_opencv_size_error(error, str(path))
        image = None
    if image is None:
        raise CrossbandError(f"cannot decode {path}: it is corrupt or not an image")
    return image


def _has_flir_segment(stream: BinaryIO) -> bool:
    if stream.read(2) != _JPEG_START:
        return False
    # Each segment is 0xFF, a marker, and a length that counts itself. 0xDA starts the pixels.
    while len(header := stream.read(9)) == 9 and header[0] == 0xFF and header[1] != 0xDA:
        if header[1] == _JPEG_APP1 and header[4:] == b"FLIR\0":
            return True
        stream.seek(int.from_bytes(header[2:4], "big") - 7, SEEK_CUR)
    return False


def _decode_flir_image(content: bytes, path: Path, modality: Modality) -> Image:
    """The JPEG's own pixels are a preview, often with the photo's edges blended in."""
    from flyr.embedded_image import parse_embedded_image
    from flyr.records import RecordIndex, extract_flir_app1, parse_flir_records
    from flyr.thermal import parse_raw_data

    is_thermal = modality == "thermal"
    index = (RecordIndex.RAW_DATA if is_thermal else RecordIndex.EMBEDDED_IMAGE).value
    try:
        stream = extract_flir_app1(BytesIO(content))
        records = parse_flir_records(stream)
        parse_record = parse_raw_data if is_thermal else parse_embedded_image
        image = parse_record(stream, records[index])[2] if index in records else None
    except Exception:  # flyr raises whatever damage causes in its parser and in Pillow
        raise CrossbandError(f"cannot decode {path}: its FLIR records are corrupt") from None
    if image is None:
        if RecordIndex.RAW_DATA.value not in records:  # an ordinary photo from a FLIR camera
            return _decode_image(content, path)
        raise CrossbandError(f"{path} holds thermal data but no photo: give one with --visible")
    if is_thermal:
        return image.astype(np.uint16)
    return cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image.ndim == 3 else image
