"""Text formatting shared by the terminal, notebooks and exports."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from kgrl.graph.path_constraint import PathConstraint
from kgrl.names import format_typed_name

if TYPE_CHECKING:
    from kgrl.data.provenance import Origin
    from kgrl.inference import results

UNCALIBRATED_WARNING = "These confidences are not calibrated: few or no facts of this kind were there to fit them on."
_NO_PATH_NOTES = {
    "embedding": "No supporting path found: only the embedding and statistics of the graph support it.",
    "text": "No path, since one of the two has no facts: only names and descriptions support it.",
    "likeness": "No supporting path found: it is only like the examples, or near in the graph.",
    "no matching path": "No supporting path meets the path constraint. The rank and the confidence use all paths.",
    "none": "No supporting path found.",
}
_PATH_ORIGINS = {"policy": "found by the policy", "search": "found by search", "lookup": "a stored fact"}
_COMPLETENESS_SOURCES = {
    "assumed": "assumed, since no near-certain rule shows it",
    "graph": "estimated from its near-certain rules",
    "marks": "refined by reviewers' marks",
    "user": "as given",
}
MAX_EXTRA_LENGTH = 60
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: object) -> str:
    """Replace control characters, including the bidirectional ones, with their escape sequences."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(text))


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_percent(confidence: float) -> str:
    return "under 1%" if confidence < 0.01 else f"{min(confidence, 0.99):.0%}"


def format_fact(fact: results.Fact) -> str:
    head = format_typed_name(fact.head_name, fact.head_types)
    return f"{head} -{fact.relation_name}-> {format_typed_name(fact.tail_name, fact.tail_types)}"


def format_query(answers: results.Answers) -> str:
    entity = format_typed_name(answers.entity_name or answers.entity, answers.entity_types)
    relation = answers.relation_name or answers.relation
    return f"?  {relation}  {entity}" if answers.heads else f"{entity}  {relation}  ?"


def format_path_segments(path: results.EvidencePath) -> Iterator[str]:
    """Yield the first entity of `path`, then an arrow and an entity for each step. Inner entities show their types."""
    yield path.steps[0].tail_name if path.steps[0].reversed else path.steps[0].head_name
    for step_count, step in enumerate(path.steps, 1):
        yield f" <-{step.relation_name}- " if step.reversed else f" -{step.relation_name}-> "
        name, types = (step.head_name, step.head_types) if step.reversed else (step.tail_name, step.tail_types)
        yield format_typed_name(name, types) if step_count < len(path.steps) else name


def format_path_constraint(constraint: PathConstraint | None) -> list[str]:
    """Return the line that states `constraint`, if there is one."""
    if constraint is None:
        return []
    conditions = [f"of the type {' or '.join(constraint.via)}"] if constraint.via else []
    if constraint.max_degree is not None:
        conditions.append(f"in at most {format_count(constraint.max_degree, 'fact')}")
    return [f"Paths pass only through entities {' and '.join(conditions)}."]


def format_rule_statistics(path: results.EvidencePath) -> str:
    """Format the whole-graph support and precision of the rule of `path`. Estimates are rounded to two digits."""
    if not path.right:
        return (
            "rule held in no sampled case"
            if path.estimated
            else f"rule held in 0 of {format_count(path.cases, 'case')}"
        )
    precision = "under 1%" if 100 * path.right < path.cases else f"{100 * path.right // path.cases}%"
    statistics = f"rule held in {path.right:,} of {format_count(path.cases, 'case')} ({precision})"
    if path.estimated:
        support, groundings = (int(float(f"{count:.2g}")) for count in (path.right, path.cases))
        statistics = f"rule held in about {support:,} of {format_count(groundings, 'case')} ({precision}, estimated)"
    return statistics if path.good or path.right == 1 else f"{statistics}, no better than chance"


def format_path_origin(path: results.EvidencePath) -> str:
    return _PATH_ORIGINS[path.found_by]


def format_path_details(path: results.EvidencePath) -> str:
    """Format the rule statistics of `path`, unless it is a known fact itself, and what found it."""
    origin = format_path_origin(path)
    return origin if path.found_by == "lookup" else f"{format_rule_statistics(path)}; {origin}"


def format_completeness(completeness: results.Completeness) -> str:
    percent = f"{completeness.value:.1%}" if 0.98 < completeness.value < 1 else f"{completeness.value:.0%}"
    return f"Confidences are for a graph that is {percent} complete ({_COMPLETENESS_SOURCES[completeness.source]})."


def format_origin(origin: Origin) -> str:
    return f"{origin.file}:{origin.line}"


def format_locations(path: results.EvidencePath) -> str:
    """Format the file and line of each step, omitting a file name that repeats the previous one."""
    locations = []
    previous_file = None
    for origin in (step.sources[0] for step in path.steps if step.sources):
        locations.append(str(origin.line) if origin.file == previous_file else format_origin(origin))
        previous_file = origin.file
    return ", ".join(locations)


def format_path_caption(path: results.EvidencePath) -> str:
    """Format the details of `path` and the locations of its steps."""
    return "; ".join(filter(None, [format_path_details(path), format_locations(path)]))


def format_provenance(origins: Sequence[Origin]) -> str:
    """Format the file, line and extra columns of each occurrence of one fact."""
    return "; ".join(format_origin(origin) + _format_extra_columns(origin) for origin in origins)


def _format_extra_columns(origin: Origin) -> str:
    cells = ", ".join(
        f"{name} {cell[:MAX_EXTRA_LENGTH]}..." if len(cell) > MAX_EXTRA_LENGTH else f"{name} {cell}"
        for name, cell in origin.extra.items()
    )
    return f" ({' '.join(cells.split())})" if origin.extra else ""


def format_confidence(answer: results.Answer) -> str:
    return "already known" if answer.known else f"confidence {format_percent(answer.confidence)}"


def format_notes(answer: results.Answer | results.Suggestion) -> list[str]:
    """Return the lines that follow the paths of `answer`, or that explain why it has none."""
    if getattr(answer, "known", False):
        return []
    notes = [] if answer.paths else [_NO_PATH_NOTES[answer.support]]
    return notes + format_text_evidence(answer.text, bool(answer.paths))


def format_text_evidence(evidence: results.TextEvidence | None, has_paths: bool) -> list[str]:
    """Return at most one line about `evidence`. Text similarity is reported only for an answer without paths."""
    if evidence and evidence.stated:
        return ["Text, not a fact: the name or description of one has the other's name in it."]
    if evidence and not has_paths:
        return [f"Text, not a fact: the answer reads like {evidence.like_name} (similarity {evidence.similarity:.2f})."]
    return []


def format_few_shot_summary(summary: results.FewShotSummary) -> str:
    prefix = f"{summary.name}, from {format_count(summary.examples, 'example')}: "
    if not summary.rules:
        return prefix + "no short path joins their ends, so it ranks by similarity alone."
    steps, support = summary.rules[0]
    rule = " ".join(f"<-{name}-" if is_reversed else f"-{name}->" for name, is_reversed in steps)
    rule_count = format_count(len(summary.rules), "rule")
    return f"{prefix}the best of {rule_count} is {rule}, which joins {support} of {summary.compared}."


def format_explanation(explanation: results.Explanation) -> list[str]:
    """Return the lines that precede the paths of `explanation`."""
    if explanation.status == "known":
        return [
            f"Already known: {format_provenance(explanation.sources)}." if explanation.sources else "Already known."
        ]
    lines = []
    if explanation.status == "rejected":
        lines.append("A reviewer rejected it, so it is never offered. Otherwise it would have:")
    rank = f"Rank {explanation.rank}"
    if not explanation.shortlisted:
        rank = f"On no base model's shortlist: rank {explanation.rank} or lower"
    side = "heads" if explanation.heads else "answers"
    lines.append(f"{rank} among the new {side}, with confidence {format_percent(explanation.confidence)}.")
    lines += format_path_constraint(explanation.path_constraint)
    if path := explanation.unsupported_path:
        lines.append("No supporting path found. This one connects them, but is no evidence:")
        lines.append(f"  {''.join(format_path_segments(path))}  ({format_path_details(path)})")
    elif not explanation.paths and explanation.path_constraint:
        lines.append(_NO_PATH_NOTES["no matching path"])
    elif not explanation.paths:
        max_length = format_count(explanation.max_hops, "edge")
        lines.append(f"No path within reach: none of up to {max_length} was found between them.")
    return lines + format_text_evidence(explanation.text, bool(explanation.paths))


def format_confidence_notes(result: results.Explanation | results.Suggestions) -> list[str]:
    """Return the lines that say what the confidences of `result` assume."""
    notes = [format_completeness(result.completeness)] if result.completeness else []
    return notes if result.calibrated or getattr(result, "status", "") == "known" else [*notes, UNCALIBRATED_WARNING]


def format_ablation(explanation: results.Explanation) -> str:
    """Format the rank and confidence without the edges of the displayed paths, or return "" if there are none."""
    if explanation.rank_without is None or explanation.confidence_without is None:
        return ""
    rank = explanation.rank_without if explanation.shortlisted_without else f"{explanation.rank_without} or lower"
    return f"Without the edges shown: rank {rank}, confidence {format_percent(explanation.confidence_without)}."
