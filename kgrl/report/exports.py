"""Export of suggestions as a review page, CSV or N-Triples."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgrl.atomic_io import wrap_write_errors, write_file
from kgrl.data.readers import review_table
from kgrl.data.readers.rdf import SUGGESTIONS_COMMENT, to_iri
from kgrl.data.readers.review_table import EVIDENCE_COLUMNS, FACT_COLUMNS, NAME_COLUMNS
from kgrl.errors import KgrlError
from kgrl.report import formatting
from kgrl.report.formatting import escape_control_characters

if TYPE_CHECKING:
    from kgrl.data.provenance import Origin
    from kgrl.inference.results import EvidencePath, Suggestion, Suggestions

_FACT_FIELDS = (*FACT_COLUMNS, *NAME_COLUMNS)
_REVIEW_COLUMNS = (review_table.KEY_COLUMN, review_table.NOTE_COLUMN, review_table.LABEL_COLUMN)
_TYPE_COLUMNS = ("head_type", "tail_type")
_TRAILING_COLUMNS = (*EVIDENCE_COLUMNS, "completeness", "completeness_source", *_REVIEW_COLUMNS)
_PAGE_SCRIPTS = ("storage.js", "search.js", "cards.js", "page.js")
_MAX_PAGE_CELL_LENGTH = 300
_UNCALIBRATED_NOTE = "(confidence not calibrated)"
_PAGE_SIGNATURE = "<!doctype html>\n<!-- Made by kgrl. -->\n"


def check_output_path(path: Path, overwrite: bool) -> None:
    """Raise unless `path` can be written. A review page needs no `overwrite`, because the browser stores its labels."""
    if path.suffix.lower() not in _RENDERERS:
        raise KgrlError(f"Suggestions are written as .html, .csv or .nt, and {path} is none of them.")
    if path.is_dir():
        raise KgrlError(f"Cannot write {path}: it is a directory.")
    if not path.parent.is_dir():
        raise KgrlError(f"Cannot write {path}: its directory does not exist.")
    with wrap_write_errors(path):
        content = path.read_bytes() if path.exists() and not overwrite else b""
    if content and not content.startswith(_PAGE_SIGNATURE.encode()):
        raise KgrlError(f"{path} exists, and may hold a review. Choose another name, or replace it with --overwrite.")


def write_suggestions(suggestions: Suggestions, path: Path, overwrite: bool) -> None:
    check_output_path(path, overwrite)
    write_file(path, _RENDERERS[path.suffix.lower()](suggestions))


def _render_csv(suggestions: Suggestions) -> bytes:
    completeness = suggestions.completeness
    completeness_cells = (f"{completeness.value:.4f}", completeness.source) if completeness else ("", "")
    has_types = any(suggestion.head_types or suggestion.tail_types for suggestion in suggestions)
    rows = [(*_FACT_FIELDS, *(_TYPE_COLUMNS if has_types else ()), *_TRAILING_COLUMNS)]
    for suggestion in suggestions:
        fact_cells = _get_fields(suggestion)
        if has_types:
            fact_cells += [";".join(suggestion.head_types), ";".join(suggestion.tail_types)]
        evidence = _format_evidence(suggestion)
        if not suggestions.calibrated:
            evidence.append(_UNCALIBRATED_NOTE)
        evidence_cells = f"{suggestion.confidence:.4f}", " | ".join(evidence)
        rows.append((*fact_cells, *evidence_cells, *completeness_cells, _build_key(suggestion), "", ""))
    return "".join(map(_format_row, rows)).encode("utf-8-sig")  # Excel needs the byte order mark to detect UTF-8.


def _format_evidence(suggestion: Suggestion) -> list[str]:
    lines = [
        f"{''.join(formatting.format_path_segments(path))} ({formatting.format_path_caption(path)})"
        for path in suggestion.paths
    ]
    return lines + formatting.format_notes(suggestion)


def _render_ntriples(suggestions: Suggestions) -> bytes:
    note = "" if suggestions.calibrated else f" {_UNCALIBRATED_NOTE}"
    lines = [SUGGESTIONS_COMMENT]
    if suggestions.completeness:
        lines.append(f"# {formatting.format_completeness(suggestions.completeness)}\n")
    lines += [f"# {_format_comment(line)}\n" for line in formatting.format_path_constraint(suggestions.path_constraint)]
    for suggestion in suggestions:
        triple = f"<{to_iri(suggestion.head)}> <{to_iri(suggestion.relation)}> <{to_iri(suggestion.tail)}>"
        lines.append(f"{triple} . # confidence {suggestion.confidence:.4f}{note}\n")
        comments = [formatting.format_fact(suggestion)] if suggestion.head_types or suggestion.tail_types else []
        lines += [f"#   {_format_comment(text)}\n" for text in comments + _format_evidence(suggestion)]
    return "".join(lines).encode()


def _format_comment(text: str) -> str:
    """Return `text` on one line, since a line break in a name would end the comment."""
    return escape_control_characters(" ".join(text.split()))


def _render_page(suggestions: Suggestions) -> bytes:
    """Render the review page. User text is embedded only as JSON, which the script inserts only as text nodes."""
    cards = [
        _build_card(suggestion, suggestions)
        for index, suggestion in enumerate(suggestions)
        if suggestion.twin is None or suggestion.twin > index
    ]
    data = {
        "header": _format_row((*_FACT_FIELDS, *_REVIEW_COLUMNS)),
        "completeness": formatting.format_completeness(suggestions.completeness) if suggestions.completeness else "",
        "constraint": _format_comment("".join(formatting.format_path_constraint(suggestions.path_constraint))),
        "warning": "" if suggestions.calibrated else formatting.UNCALIBRATED_WARNING,
        "cards": cards,
    }
    assets = files("kgrl.report") / "review"
    page = (assets / "page.html").read_text("utf-8")
    page = page.replace("/* style */", (assets / "page.css").read_text("utf-8"))
    page = page.replace("/* script */", "\n".join((assets / name).read_text("utf-8") for name in _PAGE_SCRIPTS))
    return (_PAGE_SIGNATURE + page.replace("/* data */", json.dumps(data).replace("<", "\\u003c"))).encode()


def _build_card(suggestion: Suggestion, suggestions: Suggestions) -> dict[str, Any]:
    """Return the page's data for `suggestion`. An equivalent suggestion shares its card, and so its label."""
    facts = [suggestion] if suggestion.twin is None else [suggestion, suggestions[suggestion.twin]]
    entity_types = suggestion.head_types, suggestion.tail_types
    entities = zip(
        (suggestion.head_name, suggestion.tail_name),
        (suggestion.head_description, suggestion.tail_description),
        entity_types,
        strict=True,
    )
    descriptions = ["" if name.startswith(text) or text in types else text for name, text, types in entities]
    return {
        "facts": list(map(_serialize_fact, facts)),
        "descriptions": list(map(escape_control_characters, descriptions)),
        "types": [escape_control_characters(", ".join(types)) for types in entity_types],
        "confidence": suggestion.confidence,
        "percent": formatting.format_percent(suggestion.confidence),
        "paths": list(map(_serialize_path, suggestion.paths)),
        "remarks": list(map(escape_control_characters, formatting.format_notes(suggestion))),
    }


def _serialize_fact(fact: Suggestion) -> dict[str, Any]:
    return {
        # The browser stores labels under `row`, so changing its format loses a review that is in progress.
        "row": _format_row(_get_fields(fact)).rstrip("\n"),
        "key": _build_key(fact),
        "ids": [escape_control_characters(getattr(fact, name)) for name in FACT_COLUMNS],
        "names": [escape_control_characters(getattr(fact, name)) for name in NAME_COLUMNS],
    }


def _serialize_path(path: EvidencePath) -> dict[str, Any]:
    steps = [
        {
            "ids": [step.head, step.relation, step.tail],
            "relation": escape_control_characters(step.relation_name),
            "reversed": step.reversed,
            "sources": list(map(_serialize_origin, step.sources)),
        }
        for step in path.steps
    ]
    entities = [escape_control_characters(name) for name in list(formatting.format_path_segments(path))[::2]]
    details = formatting.format_path_details(path)
    return {"entities": entities, "steps": steps, "details": details, "above_base_rate": path.good}


def _serialize_origin(origin: Origin) -> dict[str, Any]:
    cells = [
        f"{name}: {cell[:_MAX_PAGE_CELL_LENGTH]}{'...' if len(cell) > _MAX_PAGE_CELL_LENGTH else ''}"
        for name, cell in origin.extra.items()
    ]
    extra = list(map(escape_control_characters, cells))
    return {"file": escape_control_characters(origin.file), "line": origin.line, "extra": extra}


def _get_fields(suggestion: Suggestion) -> list[str]:
    return [getattr(suggestion, name) for name in _FACT_FIELDS]


def _build_key(suggestion: Suggestion) -> str:
    return review_table.encode_key([suggestion.head, suggestion.relation, suggestion.tail])


def _format_row(cells: Iterable[str]) -> str:
    """Format a CSV row with every cell quoted: with a semicolon delimiter, a bare "a;=1+1" would become a formula."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_ALL).writerow(map(review_table.escape_formula, cells))
    return buffer.getvalue()


_RENDERERS = {".html": _render_page, ".htm": _render_page, ".csv": _render_csv, ".nt": _render_ntriples}
