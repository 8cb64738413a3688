"""Rows as CSV, in which names from clients stay text."""

import csv
import io
from collections.abc import Iterable, Sequence

from proxy.messages.stream.message import Json

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def as_csv(columns: Sequence[str], rows: Iterable[Json]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def for_excel(columns: Sequence[str], rows: Iterable[Json]) -> bytes:
    """A sheet for people. Excel reads UTF-8 only after a byte order mark, and a blank name would look like a gap."""
    named = ({name: f"No {name}" if value is None else value for name, value in row.items()} for row in rows)
    return as_csv(columns, named).encode("utf-8-sig")


def _cell(value: object) -> object:
    if isinstance(value, float):  # dollars, in full and never with an exponent
        return f"{value:.9f}".rstrip("0").rstrip(".")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        # Where the list separator is a semicolon, a spreadsheet starts a new cell after each one.
        return ";".join(
            f"'{part}" if part.lstrip(' "').startswith(_FORMULA_STARTS) else part for part in value.split(";")
        )
    return value
