"""The column-oriented table of strings that parsers produce, and from which facts and metadata are extracted."""

import datetime
import json
from bisect import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, compress, islice, zip_longest

import numpy as np

from kgrl.data.limits import check_size
from kgrl.data.source import InputFile
from kgrl.errors import KgrlError

_MAX_PADDING_RATIO = 20
_MAX_UNCHECKED_CELLS = 5_000_000
SQL_NULL = "\\N"


class _NestedCell(str):
    """The JSON text of a cell that holds a list or an object."""

    __slots__ = ()


@dataclass(frozen=True, eq=False)
class Table:
    """Stripped cells, with short rows padded by "". `lines` has each row's line number in the file."""

    source: InputFile
    lines: list[int]
    columns: list[list[str]]
    has_header: bool | None = None
    """Whether the first row holds column names, or None if the format does not specify that."""
    has_quoted_ids: bool = False
    """Whether every row starts with three quoted cells, as in a review file that no spreadsheet has saved."""

    @classmethod
    def from_rows(cls, source: InputFile, lines: Iterable[int], rows: Iterable[Sequence[object]]) -> Table:
        lines = list(lines)
        rows = list(rows)
        check_row_widths(source, lines, list(map(len, rows)))
        columns = [_format_cells(column) for column in zip_longest(*rows, fillvalue="")]
        return cls(source, lines, columns).trim_blanks()._check_encodable()

    @classmethod
    def from_cells(cls, source: InputFile, lines: Iterable[int], cells: list[str], row_widths: list[int]) -> Table:
        """Build a table from a flat, row-major list of `cells`, which is several times faster than `from_rows`."""
        max_width = max(row_widths, default=0)
        if min(row_widths, default=0) < max_width:
            cell_iterator = iter(cells)
            padded_rows = ([*islice(cell_iterator, width), *[""] * (max_width - width)] for width in row_widths)
            cells = list(chain.from_iterable(padded_rows))
        columns = [list(map(str.strip, cells[index::max_width])) for index in range(max_width)]
        return cls(source, list(lines), columns).trim_blanks()

    @classmethod
    def from_columns(
        cls, source: InputFile, columns: Iterable[tuple[object, Iterable[object]]], lines: Iterable[int] | None = None
    ) -> Table:
        cells = [_format_cells([name, *column]) for name, column in columns]
        for column in cells:
            if len(column) != len(cells[0]):
                cause = f'"{cells[0][0]}" has {len(cells[0]) - 1:,} values, but "{column[0]}" has {len(column) - 1:,}.'
                raise source.make_error(f"{cause} Give every column one value per fact.")
        lines = range(1, max(map(len, cells), default=1)) if lines is None else lines
        return cls(source, [0, *lines], cells, has_header=True).trim_blanks()._check_encodable()

    def __len__(self) -> int:
        return len(self.lines)

    def get_row(self, row: int) -> list[str]:
        return [column[row] for column in self.columns]

    def filter_rows(self, keep_mask: list[bool]) -> Table:
        columns = [list(compress(column, keep_mask)) for column in self.columns]
        return replace(self, lines=list(compress(self.lines, keep_mask)), columns=columns)

    def trim_blanks(self) -> Table:
        """Return the table without blank rows, and without leading or trailing blank columns."""
        non_blank = [index for index, column in enumerate(self.columns) if any(column)]
        table = replace(self, columns=self.columns[non_blank[0] : non_blank[-1] + 1] if non_blank else [])
        if any(all(column) for column in table.columns):
            return table
        return table.filter_rows([any(row) for row in zip(*table.columns, strict=True)])

    def slice_after_header(self, header_row: int) -> Table:
        """Return the rows below `header_row`, without the repeated headers of concatenated files."""
        header = self.get_row(header_row)
        columns = [column[header_row + 1 :] for column in self.columns]
        body = replace(self, lines=self.lines[header_row + 1 :], columns=columns, has_header=None)
        if not all(name in column for name, column in zip(header, body.columns, strict=True)):
            return body
        return body.filter_rows([list(row) != header for row in zip(*body.columns, strict=True)])

    def format_row(self, row: int) -> str:
        """Format `row` for a message: quoted, printable and truncated to 80 characters."""
        text = " | ".join(cell for cell in self.get_row(row) if cell)
        printable_text = "".join(character if character.isprintable() else " " for character in text[:80])
        return f'"{printable_text}{"..." if len(text) > 80 else ""}"'

    def make_error(self, row: int, message: str) -> KgrlError:
        return self.source.make_error(message, self.lines[row])

    def require_ids(self, column: list[str], role: str) -> None:
        """Raise if a cell of `column` is empty, null or nested, or contains a tab or a line break."""
        if not all(column):
            row = column.index("")
            raise self.make_error(row, f"{self.format_row(row)} has no {role}. Complete or remove the line.")
        text = "".join(column)
        if "\\" in text and SQL_NULL in column:
            cause = f"the {role} is {SQL_NULL}, which is a database's NULL."
            raise self.make_error(column.index(SQL_NULL), f"{cause} Export only the rows whose {role} is not null.")
        if ("[" in text or "{" in text) and _NestedCell in (cell_types := list(map(type, column))):
            cause = f"the {role} is a list or an object, not an id."
            raise self.make_error(cell_types.index(_NestedCell), f"{cause} Give one row for each {role}.")
        if "\t" in text or "\n" in text:
            row = next(row for row, cell in enumerate(column) if "\t" in cell or "\n" in cell)
            raise self.make_error(row, f"the {role} contains a tab or a line break. Remove it.")

    def _check_encodable(self) -> Table:
        """Raise on an unpaired surrogate, which JSON and Python strings can contain but a saved model cannot."""
        for column in self.columns:
            try:
                "".join(column).encode()
            except UnicodeEncodeError as error:
                row = bisect(list(accumulate(map(len, column))), error.start)
                message = "a cell contains an unpaired surrogate, such as a truncated emoji. Remove it."
                raise self.make_error(row, message) from None
        return self


def check_row_widths(source: InputFile, lines: Sequence[int], row_widths: list[int]) -> None:
    """Raise if a row has too many cells, or so many more than the others that padding them would exhaust memory."""
    if not row_widths:
        return
    max_width = max(row_widths)
    line = lines[row_widths.index(max_width)]
    check_size(f"{source.name}, line {line}", "columns", max_width)
    if max_width * len(row_widths) > max(_MAX_UNCHECKED_CELLS, _MAX_PADDING_RATIO * sum(row_widths)):
        cause = f"this row has {max_width:,} cells, far more than the others."
        raise source.make_error(f"{cause} Give one fact per line.", line)


def _format_cells(values: Iterable[object]) -> list[str]:
    return [value.strip() if isinstance(value, str) else _format_value(value) for value in values]


def _format_value(value: object) -> str:
    match value:
        case None:
            return ""
        case float():  # Spreadsheets, and data frames with missing values, convert the id 7 to 7.0.
            return "" if value != value else str(int(value) if value.is_integer() else value)
        case bytes():
            return value.decode(errors="backslashreplace").strip()
        case datetime.date():
            return value.isoformat()
        case list() | dict():
            return _NestedCell(json.dumps(value, ensure_ascii=False, default=str))
        case set() | np.ndarray():
            return _NestedCell(value)
    return str(value)
