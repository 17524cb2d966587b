"""Parser for delimited text, with detection of the delimiter among tab, comma, semicolon and bar."""

import csv
import io
import re
from dataclasses import replace

from kgrl.data.limits import LIMITS
from kgrl.data.readers.table import Table, check_row_widths
from kgrl.data.readers.tsv import parse_tsv
from kgrl.data.source import InputFile
from kgrl.errors import KgrlError

_MAX_SAMPLE_LINES = 100
_MAX_SAMPLE_CHARACTERS = 50_000
_DELIMITER_NAMES = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar", " ": "space"}
_QUOTED_HEADER = '"head","relation","tail",'
_QUOTED_IDS = re.compile(r'(?:"(?:[^"]|"")*+",){3}')


def parse_delimited(source: InputFile, text: str, delimiter: str | None, suffix: str) -> Table:
    """Parse `text` with `delimiter`, or with a declared or detected delimiter if it is None."""
    if declaration := re.match(r'"?sep=(.)"?[,;\t ]*\n', text, re.IGNORECASE):  # Excel's delimiter declaration.
        text = text[declaration.end() - 1 :]
        delimiter = delimiter or declaration[1]
    delimiter = _detect_delimiter(text, suffix) if delimiter is None else _parse_delimiter(delimiter)
    source.format = f"{_DELIMITER_NAMES.get(delimiter, delimiter)}-separated text"
    return parse_tsv(source, text) if delimiter == "\t" else _parse_csv(source, text, delimiter)


def _parse_delimiter(value: str) -> str:
    aliases = {"\\t": "\t", **{name: character for character, name in _DELIMITER_NAMES.items()}}
    delimiter = aliases.get(value, value)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        names = ", ".join(_DELIMITER_NAMES.values())
        raise KgrlError(f'--delimiter takes one character, or one of {names}; not "{value}".')
    return delimiter


def _detect_delimiter(text: str, suffix: str) -> str:
    lines = [line.strip() for line in text[:_MAX_SAMPLE_CHARACTERS].split("\n") if line.strip()][:_MAX_SAMPLE_LINES]
    tab_line_count = sum("\t" in line for line in lines)
    if 2 * tab_line_count >= len(lines) or (tab_line_count and suffix == ".tsv"):
        return "\t"
    from clevercsv import Sniffer

    dialect = Sniffer().sniff("\n".join(lines), delimiters=[",", ";", "|"])
    return (dialect and dialect.delimiter) or "\t"


def _parse_csv(source: InputFile, text: str, delimiter: str) -> Table:
    if '" ' in text and delimiter != " ":  # The csv module allows padding before a quoted cell, but not after it.
        text = re.sub(rf'(?<!")((?:"")*") +(?=[{re.escape(delimiter)}\n]|$)', r"\1", text)
    csv.field_size_limit(max(csv.field_size_limit(), LIMITS["bytes"]))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    cells: list[str] = []
    row_widths = []
    start_lines = [1]
    try:
        for row in reader:
            cells += row
            row_widths.append(len(row))
            start_lines.append(reader.line_num + 1)
    except csv.Error:
        cause = "a cell starts with a quotation mark, but does not end with the closing one."
        hint = "Quote the whole cell, and double the quotation marks inside it."
        raise source.make_error(f"{cause} {hint}", start_lines[-1]) from None
    check_row_widths(source, start_lines, row_widths)
    table = Table.from_cells(source, start_lines[:-1], cells, row_widths)
    if not text.startswith(_QUOTED_HEADER):
        return table
    lines = text.split("\n")
    return replace(table, has_quoted_ids=all(_QUOTED_IDS.match(lines[line - 1]) for line in table.lines))
