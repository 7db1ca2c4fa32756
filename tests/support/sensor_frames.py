"""Frames and files as thermal cameras lay them out."""

import struct
from dataclasses import replace

import cv2
import numpy as np
from synthetic_video import RIG


def make_counts(width, height):
    return replace(RIG, thermal_size=(width, height), thermal_bits=16).render_thermal(0) - 10_000


def make_preview(width, height):
    """Returns gray YUYV, as 16-bit words."""
    return replace(RIG, thermal_size=(width, height)).render_thermal(0) | np.uint16(0x8000)


def make_telemetry(width, row_count):
    return np.random.default_rng(0).integers(0, 2**16, (row_count, width), np.uint16)


def pack_as_yuyv(*parts):
    words = np.vstack(parts)
    return words.view(np.uint8).reshape(*words.shape, 2)


def write_flir_jpeg(path, photo, counts, is_png=True):
    """Writes a black preview, with FLIR's APP1 records; `photo` may be None."""
    images = {1: (counts, cv2.imencode(".png", counts.byteswap())[1] if is_png else counts)}
    if photo is not None:
        images[14] = photo, cv2.imencode(".jpg", photo)[1]
    index, records = b"", b""
    for record_type, (image, encoded) in images.items():
        record = struct.pack("<HHH26x", 2, image.shape[1], image.shape[0]) + encoded.tobytes()
        offset = 64 + 32 * len(images) + len(records)
        index += struct.pack(">H10xII12x", record_type, offset, len(record))
        records += record
    # The record count includes the header's two rows for flyr, which counts from the start.
    block = struct.pack(">4s16xIII32x", b"FFF", 100, 64, len(images) + 2) + index + records
    chunks = [block[start : start + 60_000] for start in range(0, len(block), 60_000)]
    segments = b"".join(
        struct.pack(">HH5sBBB", 0xFFE1, len(chunk) + 10, b"FLIR", 1, n, len(chunks) - 1) + chunk
        for n, chunk in enumerate(chunks)
    )
    preview = cv2.imencode(".jpg", np.zeros((48, 64), np.uint8))[1].tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(preview[:2] + segments + preview[2:])
    return path
