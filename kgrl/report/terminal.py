"""Answers, tables and progress for a terminal. User text is never interpreted as markup or control characters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.console import Console, Group
from rich.progress import BarColumn, Progress, ProgressColumn, SpinnerColumn, Task, TextColumn
from rich.table import Table
from rich.text import Text

from kgrl.names import format_typed_name
from kgrl.report import formatting
from kgrl.report.formatting import UNCALIBRATED_WARNING, format_fact, format_path_details

if TYPE_CHECKING:
    from kgrl.data import Dataset
    from kgrl.inference.results import Answer, Answers, EvidencePath, Explanation, Suggestion, Suggestions
    from kgrl.report.metric_tables import ReportSection


def to_plain_text(text: object, style: str = "") -> Text:
    return Text(formatting.escape_control_characters(text), style)


def render_answers(answers: Answers, dataset: Dataset) -> Group:
    lines = [to_plain_text(formatting.format_query(answers), "bold")]
    lines += [to_plain_text(f"  {line}", "dim") for line in formatting.format_path_constraint(answers.path_constraint)]
    if _is_query_reversed(answers, dataset):
        side = "head" if answers.heads else "tail"
        action = "Leave out" if answers.heads else "Add"
        lines.append(
            Text(f"  The graph has this entity only as a {side} of this relation. {action} --heads?", "yellow")
        )
    if answers.hidden:
        count = formatting.format_count(answers.hidden, "known answer is", "known answers are")
        lines.append(Text(f"  {count} left out; add --known to include known answers.", "yellow"))
    lines += _render_answer_lines(answers.answers)
    if answers.answers and not answers.calibrated:
        lines.append(Text(f"  {UNCALIBRATED_WARNING}", "yellow"))
    if not answers.answers:
        lines.append(Text("  No new answer was found.", "dim"))
    return Group(*lines)


def render_explanation(explanation: Explanation) -> Group:
    lines = [to_plain_text(format_fact(explanation), "bold")]
    lines += map(to_plain_text, formatting.format_explanation(explanation))
    for rank, path in enumerate(explanation.paths, 1):
        lines += [
            Text(),
            Text.assemble(f"{rank:>3}. ", _render_path(path)),
            Text(f"     {format_path_details(path)}"),
        ]
        for step in path.steps:
            provenance = to_plain_text(formatting.format_provenance(step.sources), "dim")
            lines.append(to_plain_text(f"       {format_fact(step)}  ") + provenance)
    if ablation := formatting.format_ablation(explanation):
        lines += [Text(), Text(ablation)]
    if explanation.outranked_by:
        lines += [Text(), Text("Outranked by:"), *_render_answer_lines(explanation.outranked_by, max_paths=1)]
    lines += [Text(note, "yellow") for note in formatting.format_confidence_notes(explanation)]
    return Group(*lines)


def render_suggestions(suggestions: Suggestions) -> Group:
    lines = [Text(note, "yellow") for note in formatting.format_confidence_notes(suggestions)]
    lines += [to_plain_text(line, "dim") for line in formatting.format_path_constraint(suggestions.path_constraint)]
    for rank, suggestion in enumerate(suggestions, 1):
        fact = to_plain_text(format_fact(suggestion), "bold green")
        confidence = f"  confidence {formatting.format_percent(suggestion.confidence)}"
        lines.append(Text.assemble(f"{rank:>3}. ", fact, (confidence, "dim")))
        lines += _render_evidence(suggestion.paths[:1]) + _render_notes(suggestion)
    return Group(*lines)


def _render_answer_lines(answers: Sequence[Answer], max_paths: int | None = None) -> list[Text]:
    lines = []
    for rank, answer in enumerate(answers, 1):
        name_has_id = answer.name == answer.entity or answer.name.endswith(f" ({answer.entity})")
        name_and_id = answer.name if name_has_id else f"{answer.name} ({answer.entity})"
        name = to_plain_text(format_typed_name(name_and_id, answer.types), "bold green")
        lines.append(Text.assemble(f"{rank:>3}. ", name, (f"  {formatting.format_confidence(answer)}", "dim")))
        lines += _render_evidence(answer.paths[:max_paths]) + _render_notes(answer)
    return lines


def _render_notes(answer: Answer | Suggestion) -> list[Text]:
    return [to_plain_text(f"       {note}", "yellow") for note in formatting.format_notes(answer)]


def _render_evidence(paths: Sequence[EvidencePath]) -> list[Text]:
    lines = []
    for path in paths:
        caption = formatting.format_path_caption(path)
        lines += [Text.assemble("       ", _render_path(path)), to_plain_text(f"         {caption}", "dim")]
    return lines


def _render_path(path: EvidencePath) -> Text:
    segments = enumerate(formatting.format_path_segments(path))
    return Text.assemble(*(to_plain_text(segment, "cyan" if index % 2 else "") for index, segment in segments))


def _is_query_reversed(answers: Answers, dataset: Dataset) -> bool:
    """Return whether the query entity is on the answer side of a relation whose heads and tails are disjoint."""
    heads, _, tails = dataset.train[dataset.train[:, 1] == dataset.relations.index(answers.relation)].T
    answer_side = heads if answers.heads else tails
    return dataset.entities.index(answers.entity) in answer_side and set(heads.tolist()).isdisjoint(tails.tolist())


def render_sections(sections: Iterable[ReportSection]) -> Group:
    blocks: list[Text | Table] = []
    for section in sections:
        if blocks:
            blocks.append(Text())
        blocks.append(to_plain_text(section.title, "bold"))
        if section.rows:
            blocks.append(render_table(section.headings, section.rows))
        blocks += [to_plain_text(note, "dim") for note in section.notes]
    return Group(*blocks)


def render_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=None, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(to_plain_text, row))
    return table


def format_duration(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))


class _TimeRemainingColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        end_time = task.fields.get("end_time")
        return Text("" if end_time is None else f"{format_duration(max(end_time - task.get_time(), 0))} left", "dim")


class ProgressBar:
    """A progress bar. If `console` is not a terminal, it prints a line whenever the status changes."""

    def __init__(self, console: Console) -> None:
        columns = SpinnerColumn(), BarColumn(24), TextColumn("{task.description}", markup=False), _TimeRemainingColumn()
        self.console = console
        self.status = ""
        self.progress = Progress(
            *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
        )
        self.task = self.progress.add_task("preparing", total=None)

    def __enter__(self) -> ProgressBar:
        self.progress.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self.progress.stop()

    def update(self, fraction_done: float, status: str, seconds_left: float | None = None) -> None:
        end_time = None if seconds_left is None else self.progress.get_time() + seconds_left
        self.progress.update(self.task, completed=fraction_done, total=1, description=status, end_time=end_time)
        if not self.console.is_terminal and status != self.status:
            time_left = "" if seconds_left is None else f", {format_duration(seconds_left)} left"
            self.console.print(to_plain_text(f"{fraction_done:4.0%}  {status}{time_left}"))
        self.status = status
