"""Prints tables of results."""

import json
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

Rows = Sequence[Mapping[str, object]]

console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_table(title: str, rows: Rows) -> None:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in rows[0]:
        table.add_column(name.replace("_", " "), overflow="fold")
    for row in rows:
        table.add_row(*map(_format_cell, row.values()))
    console.print(table, soft_wrap=False)


def print_tables(tables: Iterable[tuple[str, Rows]], as_json: bool) -> None:
    """Prints each (title, rows) as it is produced, or all as one JSON object."""
    if as_json:
        print(json.dumps(dict(tables)))
        return
    for title, rows in tables:
        print_table(title, rows)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "" if value is None else str(value)
