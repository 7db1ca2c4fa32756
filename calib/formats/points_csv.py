"""A CSV of corresponding points, as people and spreadsheets save it."""

import csv
import re
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path

import numpy as np

from crossband.documents import decode_text, prefix_errors, read_document
from crossband.errors import CrossbandError
from crossband.geometry import Points

COLUMNS = ("visible_x", "visible_y", "thermal_x", "thermal_y")
_MODALITY_PATTERNS = {
    "visible": "visible|vis|rgb|colou?r|v",
    "thermal": "thermal|therm|lwir|nir|ir|th|t",
}
_NUMBER = re.compile(r"[+-]?[\d.,]*\d[.,]?(?:[eE][+-]?\d+)?")
_COMMENT = re.compile(r"#[^,;\t]*$|# |```")
_THOUSANDS = re.compile(
    r"[1-9]\d?[.,]\d{3}"
)  # 1,234 or 1.234: a decimal mark or a thousands separator

Row = tuple[int, list[str]]  # the line's number, and its cells


@dataclass(frozen=True)
class PointsFile:
    visible_xy: Points
    thermal_xy: Points
    labels: list[str]  # the name of each point in error messages


def read_points(path: Path) -> PointsFile:
    with prefix_errors(path):
        rows = _parse_table(decode_text(read_document(path)).splitlines())
        mark = _infer_decimal_mark(rows)
        table = np.array(
            [[_parse_number(cell, mark, line) for cell in cells] for line, cells in rows]
        )
    return PointsFile(table[:, :2], table[:, 2:], [f"line {line}" for line, _ in rows])


def _parse_table(lines: list[str]) -> list[Row]:
    """Returns the rows of points, with their four cells in the order of COLUMNS."""
    splits = [_split_rows(lines, delimiter) for delimiter in ";\t,| "]
    for rows in splits:
        for index, (_, header) in enumerate(rows):
            if columns := _find_columns(header):
                body = [row for row in rows[index + 1 :] if row[1] != header]
                return _select_columns(body, columns, len(header))
    for rows in splits:
        body = list(
            dropwhile(lambda row: len(row[1]) < 4 and not _count_numbers(row[1]), rows)
        )  # titles
        if body and _count_numbers(body[0][1]) >= 3 and len(body[0][1]) == 4:
            return _select_columns(body, [0, 1, 2, 3], 4)
    raise CrossbandError(f"expected a header of {', '.join(COLUMNS)}, then a point on each line")


def _split_rows(lines: list[str], delimiter: str) -> list[Row]:
    """Drops comments, empty rows and empty cells at the ends of rows."""
    reader = csv.reader(
        (line.strip(" ") for line in lines), delimiter=delimiter, skipinitialspace=True
    )
    rows = []
    try:
        for row in reader:
            cells = [cell.strip().lstrip("'") for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and (_find_columns(cells) or not _COMMENT.match(lines[reader.line_num - 1])):
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise CrossbandError(f"line {reader.line_num} is not CSV: {error}") from None
    return rows


def _find_columns(cells: list[str]) -> list[int] | None:
    """Returns the index of each of COLUMNS, if these cells are a header."""
    if len(cells) - _count_numbers(cells) < 4:
        return None
    names = [re.sub(r"[\W_]|px|pixels?", "", cell.lower()) for cell in cells]
    columns = []
    for column in COLUMNS:
        camera, axis = _MODALITY_PATTERNS[column[:-2]], column[-1]
        pattern = f"(?:{camera}){axis}|{axis}(?:{camera})"
        columns.append([index for index, name in enumerate(names) if re.fullmatch(pattern, name)])
    if all(columns) and max(map(len, columns)) > 1:
        raise CrossbandError(f"the header must name each of {', '.join(COLUMNS)} only once")
    return [indices[0] for indices in columns] if all(columns) else None


def _select_columns(rows: list[Row], columns: list[int], width: int) -> list[Row]:
    if rows and not re.search(r"\d", "".join(rows[0][1])):  # units
        rows = rows[1:]
    if not rows:
        raise CrossbandError("there are no points under the header")
    for line, cells in rows:
        if not max(columns) < len(cells) <= width:
            raise CrossbandError(f"line {line} has {len(cells)} cells, but the table has {width}")
    return [(line, [cells[column] for column in columns]) for line, cells in rows]


def _count_numbers(cells: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _infer_decimal_mark(rows: list[Row]) -> str:
    """Infers it from the first unambiguous number."""
    marked = [(line, cell) for line, cells in rows for cell in cells if re.search("[.,]", cell)]
    for _, cell in marked:
        if not _THOUSANDS.fullmatch(cell):
            return str(re.findall("[.,]", cell)[-1])
    if marked:
        line, cell = marked[0]
        raise CrossbandError(
            f"line {line}: {cell!r} may be a decimal or thousands: drop the separator, or add a 0"
        )
    return "."


def _parse_number(cell: str, mark: str, line: int) -> float:
    grouping = "," if mark == "." else "."
    text = re.sub(rf"^(\d\d?)[{grouping}'\u2019\s](?=\d{{3}}(?!\d))", r"\1", cell)
    if not re.fullmatch(rf"[+-]?(?=[{mark}]?\d)\d*[{mark}]?\d*(?:[eE][+-]?\d\d?)?", text):
        raise CrossbandError(
            f"line {line}: {cell[:40]!r} is not a number with {mark!r} as decimal mark"
        )
    return float(text.replace(mark, "."))
