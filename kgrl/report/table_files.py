"""Writes a list of results as CSV, Parquet or JSON Lines, with one row for each."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

import pyarrow as pa

from kgrl.atomic_io import write_file
from kgrl.data.readers.review_table import escape_formula
from kgrl.errors import KgrlError
from kgrl.inference.results import Result
from kgrl.report import tables
from kgrl.tabular import ResultList

_NEGATIVE_NUMBER = re.compile(r"-(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def check_table_path(path: Path, overwrite: bool) -> None:
    """Raise unless a table can be written to `path`."""
    if path.suffix.lower() not in _RENDERERS:
        raise KgrlError(f"A table is written as .csv, .parquet or .jsonl, and {path} is none of them.")
    if path.is_dir() or not path.parent.is_dir():
        cause = "it is a directory" if path.is_dir() else "its directory does not exist"
        raise KgrlError(f"Cannot write {path}: {cause}.")
    if path.exists() and not overwrite:
        raise KgrlError(f"{path} exists. Choose another name, or replace it with --overwrite.")


def write_table(records: ResultList, path: Path, overwrite: bool) -> None:
    check_table_path(path, overwrite)
    write_file(path, _RENDERERS[path.suffix.lower()](records), overwrite)


def _render_csv(records: ResultList) -> bytes:
    """Quote all text: with a semicolon delimiter, a bare "a;=1+1" would become a formula."""
    columns, extra_columns = tables.build_columns(records)
    cells = [[name, *values] for name, values in (columns | extra_columns).items()]
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_STRINGS)
    writer.writerows(zip(*(map(_format_cell, column) for column in cells), strict=True))
    return buffer.getvalue().encode("utf-8-sig")  # Excel needs the byte order mark to detect UTF-8.


def _format_cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    return text if _NEGATIVE_NUMBER.fullmatch(text) else escape_formula(text)


def _render_parquet(records: ResultList) -> bytes:
    frame = records.to_pandas()
    for name in frame.columns[frame.dtypes == "object"]:
        try:
            pa.array(frame[name], from_pandas=True)
        except pa.ArrowException, OverflowError:  # A Parquet column has one type.
            frame[name] = frame[name].astype("string")
    return frame.to_parquet(index=False)


def _render_json_lines(records: ResultList) -> bytes:
    lines = (record.to_json() if isinstance(record, Result) else json.dumps(record, default=vars) for record in records)
    return "".join(f"{line}\n" for line in lines).encode()


_RENDERERS = {".csv": _render_csv, ".parquet": _render_parquet, ".jsonl": _render_json_lines}
