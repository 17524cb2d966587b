"""The data report as text: the summary that training logs, and the tables that `kgrl check` prints."""

import logging
from collections.abc import Iterator
from typing import Any

from kgrl.graph.distances import MAX_DISTANCE
from kgrl.names import format_typed_name
from kgrl.report.data_report import DataReport
from kgrl.report.formatting import format_count
from kgrl.report.metric_tables import ReportSection

log = logging.getLogger(__name__)

MAX_DISPLAYED_ROWS = 5
MAX_DISPLAYED_TYPES = 20
_FACT_LABELS = {"train": "train facts", "valid": "valid facts", "test": "test facts", "rejected": "known negatives"}


def log_data_report(report: DataReport) -> None:
    log.info("\n".join(f"{line}." for line in _format_summary(report)))
    for warning in report["warnings"]:
        log.warning(warning)


def _format_summary(report: DataReport) -> Iterator[str]:
    files = report["files"]
    for file in files[:MAX_DISPLAYED_ROWS]:
        clauses = [_format_file(file), *file["guessed"], *(f"dropped: {text}" for text in file["dropped"])]
        yield "; ".join(clauses).rstrip(".")
    if len(files) > MAX_DISPLAYED_ROWS:
        yield f"And {format_count(len(files) - MAX_DISPLAYED_ROWS, 'more file')}"
    sizes = (
        f"{format_count(report['facts']['train'], 'fact')}, {format_count(report['entities'], 'entity', 'entities')} "
        f"({report['named_entities']:,} with a name) and {format_count(report['relations'], 'relation')}"
    )
    if training_graph := report.get("training_graph"):
        yield f"The training graph: {_format_training_graph(training_graph)}"
        sizes = f"The inference graph: {sizes}"
    other_facts = [
        f"{count:,} {_FACT_LABELS[name]}" for name, count in report["facts"].items() if count and name != "train"
    ]
    yield f"{sizes}; also {' and '.join(other_facts)}" if other_facts else sizes
    if types := report["types"]:
        largest = ", ".join(f"{name} ({count:,})" for name, count in list(types.items())[:3])
        yield f"{format_count(len(types), 'entity type')}, led by {largest}"
    dropped = [format_count(report["duplicates"], "duplicate")] if report["duplicates"] else []
    dropped += [f"{count:,} {name.replace('_', ' ')} as overlap" for name, count in report["overlap"].items() if count]
    if dropped:
        yield f"Dropped: {', '.join(dropped)}"
    if hubs := report["hubs"]:
        largest = ", ".join(f"{hub['name']} ({hub['edges']:,} edges)" for hub in hubs[:3])
        yield f"{format_count(len(hubs), 'hub')}, led by {largest}"
    if pairs := report["mirrored"]:
        remainder = f" and {len(pairs) - 3} more" if len(pairs) > 3 else ""
        yield f"Equivalent relations: {', '.join(map(_format_equivalent_pair, pairs[:3]))}{remainder}"
    if held_out := report["reach"].get("held-out"):
        yield (
            f"Of {held_out['facts']:,} held-out answers, {held_out['within']['3']:.0%} lie within 3 edges "
            f"and {held_out['within'][str(MAX_DISTANCE)]:.0%} within {MAX_DISTANCE}"
        )


def build_sections(report: DataReport) -> list[ReportSection]:
    sections = []
    for file in report["files"]:
        notes = [f"  {key}: {text}" for key in ("guessed", "dropped") for text in file[key]]
        sections.append(ReportSection(_format_file(file), notes=notes))
    labels = _FACT_LABELS
    title = "The graph"
    if training_graph := report.get("training_graph"):
        sections.append(ReportSection("The training graph", notes=[f"  {_format_training_graph(training_graph)}"]))
        labels = labels | {"train": "inference facts"}
        title = "The inference graph"
    counts = {labels[name]: count for name, count in report["facts"].items() if count}
    counts |= {"entities": report["entities"], "entities with a name": report["named_entities"]}
    counts["entities with a type"] = report["typed_entities"]
    counts |= {"relations": report["relations"], "duplicates dropped": report["duplicates"]}
    counts |= {f"overlap {name.replace('_', ' ')}": count for name, count in report["overlap"].items()}
    counts |= {"self-loops": report["self_loops"], "hubs": len(report["hubs"])}
    counts["symmetric or inverse relations"] = len(report["mirrored"])
    sections.append(ReportSection(title, ["", "count"], [[name, f"{count:,}"] for name, count in counts.items()]))
    if type_rows := [[name, f"{count:,}"] for name, count in report["types"].items()]:
        hidden_count = len(type_rows) - MAX_DISPLAYED_TYPES
        notes = [f"And {format_count(hidden_count, 'more type')}; --json lists all."] if hidden_count > 0 else []
        sections.append(ReportSection("Entity types", ["type", "entities"], type_rows[:MAX_DISPLAYED_TYPES], notes))
    if hubs := report["hubs"][:MAX_DISPLAYED_ROWS]:
        hub_rows = [[format_typed_name(hub["name"], hub["types"]), f"{hub['edges']:,}"] for hub in hubs]
        sections.append(ReportSection("The largest hubs", ["entity", "edges"], hub_rows))
    if report["mirrored"]:
        notes = [f"  {_format_equivalent_pair(pair)}" for pair in report["mirrored"]]
        sections.append(
            ReportSection("Symmetric and inverse relations, whose facts are mostly held out in pairs", notes=notes)
        )
    if notes := [f"  {relation}" for relation in report["declared_symmetric"]]:
        sections.append(ReportSection("Relations declared symmetric", notes=notes))
    if report["reach"]:
        rows = []
        for name, reachability in report["reach"].items():
            fractions = [reachability["unseen"], *reachability["within"].values()]
            rows.append([name, f"{reachability['facts']:,}", *(f"{fraction:.1%}" for fraction in fractions)])
        headings = ["", "facts", "unseen", "1 edge", *(f"≤ {hops}" for hops in range(2, MAX_DISTANCE + 1))]
        notes = ["Unseen: with an entity or relation that no edge has. 1 edge: another fact already joins the two."]
        sections.append(ReportSection("How far the answers lie", headings, rows, notes))
    return sections


def _format_training_graph(summary: dict[str, int]) -> str:
    """Format the result of `summarize_training_graph`."""
    return (
        "{facts:,} facts, {entities:,} entities and {relations:,} relations, of which the inference graph shares "
        "{shared_facts:,} facts and {shared_entities:,} entities"
    ).format_map(summary)


def _format_file(file: dict[str, Any]) -> str:
    description = f"{file['name']}: {format_count(file['rows'], 'row')} of {file['role']}, as {file['format']}"
    return f"{description}; {file['false_rows']:,} marked false" if file["false_rows"] else description


def _format_equivalent_pair(pair: dict[str, Any]) -> str:
    description = "symmetric" if pair["mirror"] == pair["relation"] else f"the inverse of {pair['mirror']}"
    return f"{pair['relation']} is {description} ({pair['share']:.0%})"
