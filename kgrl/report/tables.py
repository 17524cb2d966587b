"""The table of each result, which `to_pandas` returns and which CSV and Parquet files hold.

A record's fields are its columns, so a new field needs no change here unless it holds other records.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any

from kgrl.data.changes import Changes
from kgrl.data.readers.review_table import FACT_COLUMNS, NAME_COLUMNS
from kgrl.errors import KgrlError
from kgrl.inference.results import Answer, Answers, EvidencePath, Suggestion, Suggestions
from kgrl.report import formatting
from kgrl.tabular import ResultIterator, ResultList

if TYPE_CHECKING:
    from pandas import DataFrame

Row = dict[str, Any]
Columns = dict[str, list[Any]]
_SIDES = ("tail", "head", "both")
_COLUMNS_BY_DTYPE = {
    "Int64": "rank rank_without twin rule_support rule_groundings",
    "float64": "score confidence confidence_without rule_precision completeness",
    "boolean": "known shortlisted shortlisted_without walked calibrated rule_estimated",
    "string": "error path path_sources head_types tail_types text",
}
_DTYPES = {name: dtype for dtype, names in _COLUMNS_BY_DTYPE.items() for name in names.split()}
"""The types of the columns that can have missing values, which must not depend on whether they do."""


def build_frame(result: Any) -> DataFrame:
    import pandas as pd

    columns, extra_columns = build_columns(result)
    arrays = {name: pd.Series(values, dtype=_DTYPES.get(name)) for name, values in columns.items()}
    return pd.DataFrame(arrays | {name: pd.Series(values) for name, values in extra_columns.items()})


def build_dict_frame(result: Mapping[str, Any], key: str | None) -> DataFrame:
    """Return the table under `key` of an evaluation or a data report, or its summary. Nested keys are joined by "_"."""
    import pandas as pd

    tables = {name: value for name, value in result.items() if isinstance(value, list | dict)}
    if key is None and "intervals" in result:
        rows = [{"side": side, **result[side], "interval": result["intervals"][side]} for side in _SIDES]
    elif key is None:
        rows = [{name: len(value) if isinstance(value, list) else value for name, value in result.items()}]
    elif key not in tables:
        raise KgrlError(f'This result has no table "{key}". It has: {", ".join(tables)}.')
    elif isinstance(table := tables[key], list):
        rows = [row if isinstance(row, dict) else {key: row} for row in table]
    elif "bins" in table:
        rows = table["bins"]
    elif all(isinstance(row, dict) for row in table.values()):
        rows = [{key: name} | row for name, row in table.items()]
    else:
        rows = [table]
    return pd.json_normalize(rows, sep="_")


def build_columns(result: Any) -> tuple[Columns, Columns]:
    """Return the columns of `result`, and those of the user's input. A name that is taken gets the prefix "input_"."""
    rows = list(_list_rows(result))
    template = _build_template(result)
    extra_rows = [row.pop("extra", None) or {} for row in rows]
    template.pop("extra", None)
    columns = _to_columns(rows, template)
    if completeness := getattr(result, "completeness", None):
        columns["completeness"] = [completeness.value] * len(rows)
    extra_columns: Columns = {}
    for name, values in _to_columns(extra_rows, {}).items():
        while name in columns or name in extra_columns:
            name = f"input_{name}"
        extra_columns[name] = values
    return columns, extra_columns


def _to_columns(rows: list[Row], template: Row) -> Columns:
    names = dict.fromkeys(name for row in [template, *rows] for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _build_template(result: Any) -> Row:
    """Return a row of missing values, which gives an empty table its columns."""
    match result:
        case Answers() | ResultIterator():
            return _flatten_answer(None, None, None)
        case Suggestions():
            return _flatten_record(None, Suggestion) | {"calibrated": None}
        case Changes():
            return dict.fromkeys(["change", *FACT_COLUMNS, "entity"])
        case ResultList() if result.record_type:
            return _flatten_record(None, result.record_type)
    return {}


def _list_rows(result: Any) -> Iterator[Row]:
    match result:
        case Answers():
            yield from (_flatten_answer(result, answer, rank) for rank, answer in enumerate(result.answers, 1))
        case ResultIterator():
            for query, answers in enumerate(result):
                rows = list(_list_rows(answers)) or [_flatten_answer(answers, None, None)]
                yield from (row | {"query": query} for row in rows)
        case Suggestions():
            yield from (_flatten_record(suggestion) | {"calibrated": result.calibrated} for suggestion in result)
        case Changes():
            for change, items in vars(result).items():
                kind = "entity" if change.endswith("entities") else "relation"
                for item in items:
                    ids = {kind: item} if isinstance(item, str) else dict(zip(FACT_COLUMNS, item, strict=True))
                    yield {"change": change} | ids
        case list(records) | object(trials=records):
            yield from map(_flatten_record, records)
        case _:
            yield _flatten_record(result)


def _flatten_answer(answers: Answers | None, answer: Answer | None, rank: int | None) -> Row:
    """Return `answer` as the fact that it makes with the query of `answers`."""
    query_row = _flatten_record(answers, Answers)
    answer_row = _flatten_record(answer, Answer)
    query_role, answer_role = ("tail", "head") if query_row["heads"] else ("head", "tail")
    row = dict.fromkeys(FACT_COLUMNS + NAME_COLUMNS) | {"rank": rank}
    row |= {name.replace("entity", query_role): query_row.pop(name) for name in list(query_row) if "entity" in name}
    row[answer_role] = answer_row.pop("entity")
    row |= {f"{answer_role}_{name}": answer_row.pop(name) for name in ("name", "types") if name in answer_row}
    return row | answer_row | query_row


def _flatten_record(record: Any, record_type: Any = None) -> Row:
    """Return the columns of the dataclass `record`, or missing values for those of `record_type` if it is None."""
    row: Row = {}
    for name in vars(record) if record is not None else (field.name for field in fields(record_type)):
        value = getattr(record, name, None)
        if name in _FIELD_CONVERTERS:
            row |= _FIELD_CONVERTERS[name](value)
        elif name.endswith("types"):
            row[name] = ", ".join(value) if value else None
        elif name not in _OMITTED_FIELDS and not is_dataclass(value):
            row[name] = value
    return row


def _flatten_path(path: EvidencePath | None) -> Row:
    has_rule = path is not None and path.found_by != "lookup"
    return {
        "path": path and _format_path(path),
        "rule_support": path.right if path and has_rule else None,
        "rule_groundings": path.cases if path and has_rule else None,
        "rule_precision": path.right / max(path.cases, 1) if path and has_rule else None,
        "rule_estimated": path.estimated if path and has_rule else None,
        "path_sources": path and formatting.format_locations(path),
    }


def _format_path(path: EvidencePath) -> str:
    return "".join(formatting.format_path_segments(path))


def _flatten_other_relations(facts: list[Any] | None) -> Row:
    row: Row = {}
    for rank, fact in enumerate((facts or [])[1:], 2):
        row |= {f"{name}_{rank}": getattr(fact, name) for name in ("relation", "status", "confidence")}
    return row


def _flatten_few_shot_rules(rules: list[tuple[Iterable[tuple[str, bool]], int]] | None) -> Row:
    steps, support = rules[0] if rules else ((), None)
    best_rule = " ".join(f"<-{name}-" if is_reversed else f"-{name}->" for name, is_reversed in steps)
    return {"rules": len(rules or ()), "best_rule": best_rule or None, "rule_support": support}


_OMITTED_FIELDS = ("answers", "body", "unsupported_path", "path_constraint")
_FIELD_CONVERTERS: dict[str, Callable[[Any], Row]] = {
    "path": _flatten_path,
    "paths": lambda paths: _flatten_path(paths[0] if paths else None),
    "example": lambda path: {"example": path and _format_path(path)},
    "sources": lambda origins: {"sources": formatting.format_provenance(origins) if origins else None},
    "text": lambda evidence: {"text": " ".join(formatting.format_text_evidence(evidence, False)) or None},
    "outranked_by": lambda answers: {"outranked_by": [answer.entity for answer in answers or ()]},
    "completeness": lambda completeness: {"completeness": completeness and completeness.value},
    "relations": _flatten_other_relations,
    "rules": _flatten_few_shot_rules,
    "settings": lambda settings: settings or {},
    "scores": lambda scores: {f"mrr_{rung}": score for rung, score in enumerate(scores or (), 1)},
}
