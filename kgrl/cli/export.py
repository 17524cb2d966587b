"""The `score` and `rules` commands, which write tables for other programs."""

import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from kgrl.cli.ask import AddressOption, CompletenessOption, DeviceOption, load_model
from kgrl.cli.options import (
    ExcludeOption,
    MaxDegreeOption,
    OptionalOutputPath,
    ReadOptionsParameter,
    RepeatedOption,
    ViaOption,
)
from kgrl.cli.output import stderr_console
from kgrl.errors import KgrlError
from kgrl.layout import DEFAULT_LAYOUT
from kgrl.report import formatting
from kgrl.report.terminal import ProgressBar, to_plain_text

if TYPE_CHECKING:
    from kgrl.inference.rule_listing import Rule
    from kgrl.inference.scoring import ScoredPair, Scores
    from kgrl.tabular import ResultList

TablePath = Annotated[OptionalOutputPath, Parameter(help="Write a .csv, .parquet or .jsonl file. Default: print.")]


def score(
    model: Path,
    pairs: Path,
    /,
    *,
    out: TablePath = None,
    json: bool = False,
    heads: bool = False,
    top: int = 3,
    completeness: CompletenessOption = None,
    avoid: ExcludeOption = (),
    via: ViaOption = (),
    max_degree: MaxDegreeOption = None,
    overwrite: bool = False,
    layout: ReadOptionsParameter = DEFAULT_LAYOUT,
    device: DeviceOption = "auto",
    address: AddressOption = None,
) -> None:
    """Give each fact in a file its status, rank, confidence and best path: one line out for each line in.

    Args:
        model: A model directory written by `kgrl train`.
        pairs: A file of head, relation and tail. For a row without a relation, the relations are ranked.
        json: Print one line of JSON for each row.
        heads: Rank each fact among the answers to (?, relation, tail) in place of (head, relation, ?).
        top: How many relations to give for a row without one.
        overwrite: Replace an existing file.
    """
    if not pairs.exists():
        raise KgrlError(f"{pairs} does not exist. Give a file with a head, a relation and a tail on each line.")
    if out and out.exists() and out.samefile(pairs):
        raise KgrlError(f"{out} is the file to score. Write the scores to another.")
    _check_output_options(out, json, overwrite)
    loaded_model = load_model(model, completeness, device, address)
    start_time = time.monotonic()
    with ProgressBar(stderr_console) as progress_bar:

        def show_progress(fraction_done: float) -> None:
            if (elapsed_seconds := time.monotonic() - start_time) > 2:
                status = f"scoring, {int(10 * fraction_done) / 10:.0%} done"
                progress_bar.update(fraction_done, status, elapsed_seconds * (1 / fraction_done - 1))

        scores = loaded_model.score(
            pairs,
            heads=heads,
            top=top,
            avoid=avoid,
            via=via,
            max_degree=max_degree,
            layout=layout,
            on_progress=show_progress,
        )
    if not scores:
        raise KgrlError(f"{pairs} has no rows to score.")
    bad_rows = [row for row in scores if row.error]
    if len(bad_rows) == len(scores) and out:
        raise KgrlError(f"No row of {pairs} can be scored. Line {bad_rows[0].line}: {bad_rows[0].error}")
    _write_records(scores, out, json, overwrite, "row", _format_scored_pair)
    if len(bad_rows) == len(scores):
        raise KgrlError(f"No row of {pairs} can be scored.")
    for note in _format_score_notes(scores):
        stderr_console.print(to_plain_text(note, "yellow"))


def rules(
    model: Path,
    /,
    *,
    relation: RepeatedOption = (),
    top: int = 20,
    via: ViaOption = (),
    max_degree: MaxDegreeOption = None,
    out: TablePath = None,
    json: bool = False,
    overwrite: bool = False,
    address: AddressOption = None,
) -> None:
    """List each relation's best rules, one on a line, with their support, precision and an example path.

    Args:
        model: A model directory written by `kgrl train`.
        relation: Only the rules of this relation. Can be repeated.
        top: How many rules to list for each relation.
        json: Print one line of JSON for each rule.
        overwrite: Replace an existing file.
    """
    _check_output_options(out, json, overwrite)
    results = load_model(model, None, address=address).rules(relation, top=top, via=via, max_degree=max_degree)
    _write_records(results, out, json, overwrite, "rule", _format_rule)
    if not results:
        stderr_console.print(to_plain_text("No rule was found: no such path joins the ends of the facts.", "yellow"))


def _check_output_options(out: Path | None, json: bool, overwrite: bool) -> None:
    if out is None:
        return
    from kgrl.report.table_files import check_table_path

    check_table_path(out, overwrite)
    if json and out.suffix.lower() != ".jsonl":
        raise KgrlError(f"--json asks for JSON Lines, and {out} for another format. Omit one, or name it .jsonl.")


def _write_records(
    records: ResultList, out: Path | None, json: bool, overwrite: bool, noun: str, format_line: Callable[[Any], str]
) -> None:
    if out:
        records.save(out, overwrite)
        lines = [f"Wrote {formatting.format_count(len(records), noun)} to {out}."]
    else:
        lines = [record.to_json() if json else format_line(record) for record in records]
    for line in lines:
        print(formatting.escape_control_characters(line).replace("\n", " "))


def _format_scored_pair(row: ScoredPair) -> str:
    if row.error:
        return f"line {row.line}: error: {row.error}"
    parts = [formatting.format_fact(row), row.status]
    if row.status != "known":
        parts.append(f"rank {row.rank}" if row.shortlisted else f"rank {row.rank} or lower")
        parts.append(f"confidence {formatting.format_percent(row.confidence or 0)}")
    if row.path:
        path_text = "".join(formatting.format_path_segments(row.path))
        parts.append(f"{path_text} ({formatting.format_rule_statistics(row.path)})")
    for fact in (row.relations or [])[1:]:
        confidence = "known" if fact.status == "known" else formatting.format_percent(fact.confidence or 0)
        status = "rejected, " if fact.status == "rejected" else ""
        parts.append(f"or {fact.relation_name} ({status}{confidence})")
    return "  |  ".join(parts)


def _format_rule(rule: Rule) -> str:
    example = "".join(formatting.format_path_segments(rule.example))
    return f"{rule.rule}  |  {formatting.format_rule_statistics(rule.example)}  |  {example}"


def _format_score_notes(scores: Scores) -> list[str]:
    counts = Counter(row.status for row in scores)
    notes = [f"Statuses: {', '.join(f'{count:,} {status}' for status, count in counts.most_common())}."]
    if bad_row := next((row for row in scores if row.error), None):
        notes.append(f"The first error is on line {bad_row.line}: {bad_row.error}")
    if scores.completeness:
        notes.append(formatting.format_completeness(scores.completeness))
    if uncalibrated_count := sum(row.rank is not None and not row.calibrated for row in scores):
        notes.append(f"{formatting.format_count(uncalibrated_count, 'row')}: {formatting.UNCALIBRATED_WARNING}")
    return notes
