"""A bare 3x3 matrix, as text or as NumPy saves it."""

import io
import re

import numpy as np
from numpy.typing import NDArray

from crossband.errors import CrossbandError

NPY_MAGIC = b"\x93NUMPY"


def parse_npy(content: bytes) -> NDArray[np.float64]:
    try:
        return np.asarray(np.load(io.BytesIO(content), allow_pickle=False), np.float64)
    except (ValueError, TypeError, EOFError, MemoryError):
        raise CrossbandError("this .npy file is damaged, or does not hold plain numbers") from None


def is_matrix_text(text: str) -> bool:
    """Returns whether the text has digits and no keys, which every other format has."""
    return ":" not in (stripped := _strip_comments(text)) and any(map(str.isdecimal, stripped))


def parse_matrix(text: str) -> NDArray[np.float64]:
    """Parses three rows, on three lines or each in brackets."""
    text = _strip_comments(text).replace("\N{MINUS SIGN}", "-")
    rows = [re.findall(r'[^\s,;"\[]+', row) for row in re.split(r"[\n\]]", text)]
    try:
        return np.array([row for row in rows if row], np.float64).reshape(3, 3)
    except ValueError:
        raise CrossbandError("a matrix must be 3 rows of 3 numbers, with decimal points") from None


def _strip_comments(text: str) -> str:
    return re.sub(r"#.*", "", text).strip()
