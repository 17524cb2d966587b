"""Results as HTML for a notebook, with user text escaped."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from kgrl.names import format_typed_name
from kgrl.report import formatting
from kgrl.report.formatting import UNCALIBRATED_WARNING, format_count, format_fact, format_percent

if TYPE_CHECKING:
    from kgrl.inference.results import Answer, Answers, EvidencePath, Explanation, Suggestion, Suggestions

MAX_DISPLAYED_ROWS = 25
_CELL_STYLE = 'style="text-align:left;vertical-align:top"'


def render_answers_html(answers: Answers) -> str:
    body = "".join(map(_render_paragraph, formatting.format_path_constraint(answers.path_constraint)))
    body += _render_answer_table(answers.answers) + _render_paragraph(answers.error or "")
    if answers.hidden:
        body += _render_paragraph(f"{format_count(answers.hidden, 'known answer')} left out.")
    if answers.answers and not answers.calibrated:
        body += _render_paragraph(UNCALIBRATED_WARNING)
    return _render_container(formatting.format_query(answers), body)


def render_explanation_html(explanation: Explanation) -> str:
    body = "".join(map(_render_paragraph, formatting.format_explanation(explanation)))
    body += _render_paths(explanation.paths) + _render_paragraph(formatting.format_ablation(explanation))
    if explanation.outranked_by:
        body += _render_paragraph("Outranked by:") + _render_answer_table(explanation.outranked_by)
    body += "".join(map(_render_paragraph, formatting.format_confidence_notes(explanation)))
    return _render_container(format_fact(explanation), body)


def render_suggestions_html(suggestions: Suggestions) -> str:
    rows = (
        (_escape_html(format_fact(suggestion)), format_percent(suggestion.confidence), _render_evidence(suggestion))
        for suggestion in suggestions[:MAX_DISPLAYED_ROWS]
    )
    body = "".join(map(_render_paragraph, formatting.format_path_constraint(suggestions.path_constraint)))
    body += _render_table("fact", rows)
    if len(suggestions) > MAX_DISPLAYED_ROWS:
        body += _render_paragraph(f"The first {MAX_DISPLAYED_ROWS} are shown.")
    body += "".join(map(_render_paragraph, formatting.format_confidence_notes(suggestions)))
    return _render_container(format_count(len(suggestions), "suggestion"), body)


def _render_answer_table(answers: Sequence[Answer]) -> str:
    rows = []
    for answer in answers:
        confidence = "known" if answer.known else format_percent(answer.confidence)
        rows.append((_escape_html(format_typed_name(answer.name, answer.types)), confidence, _render_evidence(answer)))
    return _render_table("answer", rows) if answers else ""


def _render_table(first_heading: str, rows: Iterable[Sequence[str]]) -> str:
    header = "".join(f"<th {_CELL_STYLE}>{heading}</th>" for heading in ("", first_heading, "confidence", "evidence"))
    body = ("".join(f"<td {_CELL_STYLE}>{cell}</td>" for cell in (rank, *row)) for rank, row in enumerate(rows, 1))
    return f"<table><thead><tr>{header}</tr></thead><tbody>{''.join(f'<tr>{row}</tr>' for row in body)}</tbody></table>"


def _render_evidence(answer: Answer | Suggestion) -> str:
    return _render_paths(answer.paths) + "<br>".join(map(_escape_html, formatting.format_notes(answer)))


def _render_paths(paths: Sequence[EvidencePath]) -> str:
    blocks = []
    for path in paths:
        segments = map(_escape_html, formatting.format_path_segments(path))
        line = "".join(f"<i>{segment}</i>" if index % 2 else segment for index, segment in enumerate(segments))
        note = _escape_html(formatting.format_path_caption(path))
        blocks.append(f'<div style="margin-bottom:.4em">{line}<br><small style="opacity:.7">{note}</small></div>')
    return "".join(blocks)


def _render_container(title: str, body: str) -> str:
    """Wrap `title` and `body` in CSS classes that stop MathJax from typesetting names with dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore"><p><strong>{_escape_html(title)}</strong></p>{body}</div>'


def _render_paragraph(text: str) -> str:
    return f"<p>{_escape_html(text)}</p>" if text else ""


def _escape_html(text: str) -> str:
    return html.escape(formatting.escape_control_characters(text)).replace("$", "<span>$</span>")
