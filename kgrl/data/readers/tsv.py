"""Parser and serializer for tab-separated text, with or without spreadsheet-style quoting."""

import csv
import io
import re
from collections.abc import Sequence

import numpy as np

from kgrl.data.readers.table import Table, check_row_widths
from kgrl.data.source import InputFile

_CELL = re.compile(r'(?: *"((?:[^"]|"")*+)" *|([^"\t\n]*))(\t|\n)')
_NON_SEPARATORS = bytes(byte for byte in range(256) if byte not in b"\t\n")
_NUMBER = re.compile(r"[-+.\deE]*")


def parse_tsv(source: InputFile, text: str) -> Table:
    """Parse `text`. Quotation marks are literal unless they are consistent with the quoting of a CSV writer."""
    text = text.rstrip("\n")
    literal_table = _split_at_tabs(source, text)
    unquoted_table = _unquote_cells(literal_table, text) if '"' in text else None
    return unquoted_table or literal_table


def _split_at_tabs(source: InputFile, text: str) -> Table:
    separators = np.frombuffer(text.encode().translate(None, _NON_SEPARATORS) + b"\n", np.uint8)
    row_widths = np.diff(np.flatnonzero(separators == ord("\n")), prepend=-1).tolist()
    lines = range(1, len(row_widths) + 1)
    check_row_widths(source, lines, row_widths)  # Before the cells are allocated.
    return Table.from_cells(source, lines, text.replace("\n", "\t").split("\t"), row_widths)


def _unquote_cells(literal_table: Table, text: str) -> Table | None:
    """Parse `text` as quoted TSV, or return None if its quotation marks are literal."""
    rows: list[list[str]] = [[]]
    start_lines = [1]
    line = 1
    quoted_cells: list[tuple[int, str]] = []
    has_unquoted_text = False
    text += "\n"
    offset = 0
    while offset < len(text):
        match = _CELL.match(text, offset)
        if match is None:
            return None  # A CSV writer would have quoted this cell and doubled its quotation marks.
        quoted, unquoted, terminator = match.groups()
        if quoted is None:
            has_unquoted_text = has_unquoted_text or not _NUMBER.fullmatch(unquoted.strip())
            rows[-1].append(unquoted.strip())
        else:
            quoted_cells.append((line, quoted))
            rows[-1].append(quoted.replace('""', '"').strip())
        offset = match.end()
        line += match[0].count("\n")
        if terminator == "\n":
            rows.append([])
            start_lines.append(line)
    if not _is_csv_quoting(literal_table, quoted_cells, has_unquoted_text):
        return None
    return Table.from_rows(literal_table.source, start_lines, rows)


def _is_csv_quoting(literal_table: Table, quoted_cells: list[tuple[int, str]], has_unquoted_text: bool) -> bool:
    """Return whether a CSV writer produced `quoted_cells`: it quotes either all text or only cells that need it."""
    if any("\t" in cell or "\n" in cell for _, cell in quoted_cells):
        # If the literal table has no empty cell, two unrelated quotation marks must not merge the cells between them.
        return not all(all(column) for column in literal_table.columns)
    if not has_unquoted_text or any('"' in cell or not cell for _, cell in quoted_cells):
        return True
    needlessly_quoted = [(line, cell) for line, cell in quoted_cells if "," not in cell and ";" not in cell]
    line, cell = (needlessly_quoted or quoted_cells)[0]
    if needlessly_quoted:
        explanation = "as part of the text. Remove them if they are not."
    else:
        explanation = f'as spreadsheet quoting, and removed. To keep them, write """{cell}""".'
    literal_table.source.warn_inferred(f'the quotation marks in cells like "{cell}" are read {explanation}', line)
    return not needlessly_quoted


def serialize_tsv(rows: Sequence[Sequence[str]]) -> bytes:
    """Encode `rows` as UTF-8 TSV, with spreadsheet-style quoting only if some cell starts with a quotation mark."""
    if not any(cell.startswith('"') for row in rows for cell in row):
        return "".join("\t".join(row) + "\n" for row in rows).encode()
    buffer = io.StringIO()
    csv.writer(buffer, delimiter="\t", lineterminator="\n").writerows(rows)
    return buffer.getvalue().encode()
