"""Temperature tables, as thermal software and spreadsheets export them to CSV."""

import csv
import re
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from crossband.documents import decode_text
from crossband.errors import CrossbandError
from crossband.frames import Image

_MIN_SIDE = 8
_UNIT = re.compile(r"[°\ufffd] ?[CF]")  # a legacy encoding's degree sign decodes as U+FFFD
_MISSING_VALUES = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "none", "-"))


def parse_table(content: bytes) -> Image:
    """Returns (H, W) floats, without any title, header row or label column."""
    rows = _split_rows(_UNIT.sub("", decode_text(content)).replace("\u2212", "-").splitlines())
    # Titles and notes have few numbers, even when a spreadsheet pads them with empty cells.
    values = {number: _parse_cells(cells) for number, cells in rows.items()}
    data_lines = [number for number, row in values.items() if np.isfinite(row).sum() >= _MIN_SIDE]
    if len(data_lines) < _MIN_SIDE:
        raise CrossbandError(f"expected a table of at least {_MIN_SIDE}x{_MIN_SIDE} temperatures")
    if _is_index(values[data_lines[0]][1:]):
        del data_lines[0]
    width = Counter(len(rows[number]) for number in data_lines).most_common(1)[0][0]
    lines_with_cells = [
        number
        for number, cells in rows.items()
        if data_lines[0] <= number <= data_lines[-1]
        or (len(cells) == width and cells[1].strip().lower() == "nan")  # a no-data margin
    ]
    for number in lines_with_cells:
        _check_row(number, rows[number], values[number], width)
    table = np.stack([values[number] for number in lines_with_cells])
    labels = [rows[number][0].strip() for number in lines_with_cells]
    has_text_labels = np.isnan(table[:, 0]).all() and labels[-1].lower() != "nan"
    if has_text_labels or _is_index(table[:, 0]):
        if labels.count("") > len(labels) / 2 and any(labels[1:]):
            raise CrossbandError("it holds several frames: export one file for each")
        table = table[:, 1:]
    else:
        for number, label in zip(lines_with_cells, labels, strict=True):
            _check_cell(number, label, values[number][0])
    has_trailing_delimiter = not any(rows[number][-1].strip() for number in lines_with_cells)
    return table[:, :-1] if has_trailing_delimiter else table


def _split_rows(lines: list[str]) -> dict[int, list[str]]:
    """Returns the cells of each line that has any, by line number."""
    longest_line = max(lines, key=len, default="").strip()
    has_decimal_commas = "." not in longest_line and re.search(r",\d+ +-?\d", longest_line)
    delimiters = ";\t|" if has_decimal_commas else ";\t|,"
    delimiter = next((text for text in delimiters if longest_line.count(text) > 1), " ")
    if delimiter == " ":
        lines = [line.strip() for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        return {
            number: cells for number, cells in enumerate(reader, 1) if any(map(str.strip, cells))
        }
    except csv.Error as error:
        raise CrossbandError(f"line {reader.line_num} is not CSV: {error}") from None


def _parse_cells(cells: list[str]) -> NDArray[np.float64]:
    """Returns NaN for each cell that is not a number."""
    values = np.full(len(cells), np.nan)
    for index, cell in enumerate(cells):
        try:  # noqa: SIM105 (`suppress` would triple the time)
            values[index] = float(cell.replace(",", "."))
        except ValueError:
            pass
    return values


def _is_index(values: NDArray[np.float64]) -> bool:
    """Whether the values number the rows or columns."""
    values = values[np.isfinite(values)]
    return len(values) > 2 and values[0] in (0, 1, 2) and bool((np.diff(values) == 1).all())


def _check_row(number: int, cells: list[str], values: NDArray[np.float64], width: int) -> None:
    if len(cells) != width:
        raise CrossbandError(f"line {number} has {len(cells)} cells, and most lines have {width}")
    for index in np.flatnonzero(np.isnan(values[1:])) + 1:
        _check_cell(number, cells[index], values[index])


def _check_cell(number: int, cell: str, value: float) -> None:
    if np.isnan(value) and cell.strip().lower() not in _MISSING_VALUES:
        raise CrossbandError(f"line {number}: {cell[:40]!r} is not a temperature")
