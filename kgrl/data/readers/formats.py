"""File format detection, and readers for Parquet files and workbooks."""

import io
import re
from pathlib import Path

import pyarrow as pa

from kgrl.data.limits import check_size
from kgrl.data.readers.decoding import decode_text, get_suffix, read_bytes
from kgrl.data.readers.delimited import parse_delimited
from kgrl.data.readers.json_reader import parse_json
from kgrl.data.readers.table import Table
from kgrl.data.source import InputFile
from kgrl.errors import KgrlError, format_suggestion
from kgrl.layout import Layout

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".tsv", ".txt", ".csv", ".sif", ".xlsx", ".xls", ".ods", ".parquet", *JSON_SUFFIXES)


def read_tables(path: Path, layout: Layout) -> list[Table]:
    """Read `path` as one table or, if it is a workbook, as one table per non-empty sheet."""
    source = InputFile(str(path))
    content = read_bytes(path)
    suffix = get_suffix(path)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _read_sheets(source, content, layout.sheet)
    if content.startswith(b"PAR1\x15"):
        return [_read_parquet(source, content)]
    text = decode_text(source, content)
    if text.startswith("<?xml"):
        raise KgrlError(f"{path} is XML. Name it .rdf if it is RDF/XML; otherwise export its edges as CSV.")
    if suffix in JSON_SUFFIXES or re.match(r'\[?\s*\{\s*"', text):
        return [parse_json(source, text)]
    return [parse_delimited(source, text, layout.delimiter, suffix)]


def convert_arrow(source: InputFile, table: pa.Table) -> Table:
    """Convert an Arrow table, omitting the index columns that pandas adds."""
    pairs = zip(table.column_names, table.columns, strict=True)
    columns = [(name, column.to_pylist()) for name, column in pairs if not name.startswith("__index")]
    return Table.from_columns(source, columns)


def _read_parquet(source: InputFile, content: bytes) -> Table:
    import pyarrow.parquet as pq

    source.format = "Parquet"
    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        check_size(source.name, "facts", file.metadata.num_rows)
        return convert_arrow(source, file.read())
    except pa.ArrowException, OSError, UnicodeDecodeError:
        raise KgrlError(f"{source.name} is a corrupt or incomplete Parquet file. Copy or export it again.") from None


def _read_sheets(source: InputFile, content: bytes, requested_sheet: str | None) -> list[Table]:
    from python_calamine import CalamineError, CalamineWorkbook

    tables = []
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        names = workbook.sheet_names
        if requested_sheet is not None and requested_sheet not in names:
            suggestion = format_suggestion(requested_sheet, names)
            raise source.make_error(f'no sheet "{requested_sheet}".{suggestion} It has: {", ".join(names)}.')
        for name in names if requested_sheet is None else [requested_sheet]:
            rows = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            displayed_rows = ([str(cell).upper() if isinstance(cell, bool) else cell for cell in row] for row in rows)
            sheet_source = InputFile(source.file, "workbook", name if len(names) > 1 else "")
            tables.append(Table.from_rows(sheet_source, range(1, len(rows) + 1), displayed_rows))
    except CalamineError:
        cause = "is a zip archive, or a workbook that is corrupt or password-protected"
        raise KgrlError(f"{source.name} {cause}. Extract it, or save it again.") from None
    return [table for table in tables if table] or tables[:1]
