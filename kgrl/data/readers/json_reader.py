"""Parser for JSON Lines or a JSON array, with one row per object or list."""

import json
import re
from dataclasses import replace
from typing import Any

from kgrl.data.limits import check_size
from kgrl.data.readers.table import Table, check_row_widths
from kgrl.data.source import InputFile

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)  # Numeric ids keep their literal text.
_NON_SPACE = re.compile(r"\S")


def parse_json(source: InputFile, text: str) -> Table:
    """Parse `text` as a sequence of JSON values, each a row, or as one array of rows."""
    source.format = "JSON"
    records = {}
    line = 1
    start = end = 0
    try:
        while match := _NON_SPACE.search(text, end):
            line += text.count("\n", start, match.start())
            start = match.start()
            if line in records:
                raise json.JSONDecodeError("Extra data", text, start)
            records[line], end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        hint = "Give one object per line, or one array of objects."
        raise source.make_error(f"this is not valid JSON ({error.msg}). {hint}", error.lineno) from None
    except RecursionError:
        raise source.make_error("this JSON is nested too deeply. Give one flat object per line.", line) from None
    match list(records.values()):
        case [[dict() | list(), *_] as rows]:
            records = dict(enumerate(rows, 1))
        case [dict(document)] if keys := [key for key, value in document.items() if _is_row_array(value)]:
            key = max(keys, key=lambda key: (key in ("edges", "links"), len(document[key])))
            cause = "this JSON is one document, not a list of facts."
            raise source.make_error(f"{cause} Extract the facts, as with: jq -c '.{key}[]' FILE > edges.jsonl")
    return convert_records(source, records)


def _is_row_array(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict | list)


def convert_records(source: InputFile, records: dict[int, Any]) -> Table:
    """Convert `records`, which are keyed by line number and are all dicts or all sequences, to a table."""
    record_type = dict if isinstance(next(iter(records.values()), None), dict) else list | tuple
    for line, record in records.items():
        if not isinstance(record, record_type):
            raise source.make_error("the rows must be all objects, or all lists of head, relation and tail.", line)
    if record_type is not dict:
        return replace(Table.from_rows(source, records, records.values()), has_header=False)
    rows = list(map(_flatten_record, records.values()))
    keys = dict.fromkeys(key for row in rows for key in row)
    check_size(source.name, "keys", len(keys))
    check_row_widths(source, list(records), list(map(len, rows)))
    return Table.from_columns(source, [(key, [row.get(key) for row in rows]) for key in keys], records)


def _flatten_record(record: dict[str, Any]) -> dict[str, Any]:
    """Convert a node or relationship of Neo4j's JSON export to the columns of its CSV export."""
    match record, record.get("properties") or {}:
        case {"type": "relationship", "label": label, "start": {"id": start}, "end": {"id": end}}, dict(properties):
            return {"_id": None, "_start": start, "_type": label, "_end": end} | properties
        case {"type": "node", "id": id_, "labels": labels}, dict(properties):
            return {"_id": id_, "_labels": labels} | properties
    return record
