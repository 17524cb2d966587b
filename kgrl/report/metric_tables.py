"""Evaluation results as titled tables of plain text, for a terminal or for Markdown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from kgrl.report.formatting import format_count

if TYPE_CHECKING:
    from kgrl.data import Vocabulary
    from kgrl.evaluation.backtest import BacktestResult
    from kgrl.evaluation.breakdowns import GroupMetrics
    from kgrl.evaluation.evaluator import EvaluationResult

Breakdown = Literal["relation", "distance", "cluster", "confidence"]
SMALL_SAMPLE_SIZE = 100
_SIDES = ("tail", "head", "both")
_BASE_MODEL_NAMES = {"walker": "policy", "surveyor": "GNN", "embedding": "KGE model"}
"""The display names of the keys of `EvaluationResult["alone"]`. Other keys are displayed unchanged."""
_METHOD_NAMES = {"suggest": "kgrl suggest", "rules": "rule counting"}
"""The same for the keys of `BacktestResult["methods"]`."""


class ReportSection(NamedTuple):
    title: str
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()


def build_sections(result: EvaluationResult, by: Iterable[Breakdown], relations: Vocabulary) -> list[ReportSection]:
    sections = [build_summary_section(result), _build_evidence_section(result)]
    sections += [_build_backtest_section(backtest, relations) for backtest in result.get("backtest", [])]
    if "false_facts" in result:
        metrics = result["false_facts"]
        title = f"Telling {metrics['true']:,} true facts from {metrics['false']:,} false ones by confidence"
        row = list(map(_format_metric, (metrics["auc"], metrics["accuracy"], metrics["accuracy_at_half"])))
        sections.append(ReportSection(title, ["AUC", "accuracy, cross-validated threshold", "accuracy at 0.5"], [row]))
    for breakdown in dict.fromkeys(by):
        if breakdown == "confidence":
            sections.append(_build_calibration_section(result))
        else:
            sections.append(_build_breakdown_section(result, breakdown, relations))
    return sections


def build_summary_section(result: EvaluationResult) -> ReportSection:
    metrics: Any = result  # A TypedDict cannot be indexed by a variable.
    rows = [
        [
            side,
            *(_format_with_interval(value, result["intervals"][side][name]) for name, value in metrics[side].items()),
        ]
        for side in _SIDES
    ]
    title = f"Filtered ranks of {format_count(result['facts'], 'fact')} ({result['split']})"
    notes = ["In brackets: 95% bootstrap intervals."]
    if result["facts"] < SMALL_SAMPLE_SIZE:
        notes.append("So few facts give only a rough figure.")
    if restriction := result.get("restriction"):
        candidates = format_count(restriction["entities"], "candidate")
        notes.append(f"Each {restriction['end']} is ranked among {candidates}, and the other end among all entities.")
        if restriction["omitted_facts"]:
            omitted = format_count(restriction["omitted_facts"], "fact")
            notes.append(f"Not scored: {omitted} whose {restriction['end']} is not a candidate.")
    return ReportSection(title, ["asked", "MRR", "Hits@1", "Hits@3", "Hits@10"], rows, notes)


def _build_backtest_section(backtest: BacktestResult, relations: Vocabulary) -> ReportSection:
    rows = [
        [
            _METHOD_NAMES.get(method, method),
            *(
                f"{_format_metric(metrics['precision'][cutoff])} ({count:,})"
                for cutoff, count in metrics["hits"].items()
            ),
            _format_metric(metrics["auprc"]),
            _format_metric(metrics["recall"]),
        ]
        for method, metrics in backtest["methods"].items()
    ]
    headings = ["", *(f"P@{int(cutoff):,}" for cutoff in backtest["methods"]["suggest"]["hits"]), "AUPRC", "recall"]
    relation = backtest["relation"]
    scope = "the default relations" if relation is None else relations.get_display_name(relation)
    title = f"Back-test of suggest on {format_count(backtest['withheld'], 'withheld fact')} ({scope})"
    notes = [
        "P@k: the fraction (and number) of the first k suggestions that are withheld facts. Others may be true too.",
        f"AUPRC and recall are those of the first {backtest['top']:,} suggestions.",
    ]
    if backtest["asked"] < backtest["plausible"]:
        notes.append(format_search_note(backtest["asked"], backtest["plausible"]))
    return ReportSection(title, headings, rows, notes)


def format_search_note(query_count: int, eligible_query_count: int) -> str:
    return f"Asked the {query_count:,} most promising of about {eligible_query_count:,} queries. --questions asks more."


def _build_evidence_section(result: EvaluationResult) -> ReportSection:
    base_models = {_BASE_MODEL_NAMES.get(key, key): metrics for key, metrics in result["alone"].items()}
    rankings: dict[str, Any] = {f"the {name} alone": metrics for name, metrics in base_models.items()}
    rankings["only answers with a path"] = result["paths_only"]
    rows = [
        [f"MRR, {name}", *(_format_metric(metrics[side]["mrr"]) for side in _SIDES)]
        for name, metrics in rankings.items()
    ]
    rows.append(["answers that a walk reached", *(f"{result['reached'][side]:.1%}" for side in _SIDES)])
    rows.append(["first answers with a good path", *(f"{result['first_with_path'][side]:.1%}" for side in _SIDES)])
    notes = ["Only answers with a path: the model's own order, without those that no walk reached."]
    notes.append("A good path's rule does better than the relation's base rate.")
    tied_with_reranker = [name for name, metrics in base_models.items() if metrics["both"] == result["both"]]
    if tied_with_reranker and len(base_models) > 1:
        notes.append(f"On these facts the reranker adds nothing to the {tied_with_reranker[0]} alone.")
    if "GNN" in base_models:
        notes.append("The GNN also ranks the other base models' candidates.")
    if "calibration" in result:
        error = _format_metric(result["calibration"]["error"])
        notes.append(f"Calibration error of first answers: {error}, on {result['calibration']['questions']:,} queries.")
    return ReportSection("Evidence", ["", *_SIDES], rows, notes)


def _build_breakdown_section(result: EvaluationResult, breakdown: Breakdown, relations: Vocabulary) -> ReportSection:
    from kgrl.evaluation.breakdowns import COVERAGE_THRESHOLD

    def format_group_name(group: GroupMetrics) -> str:
        if "mostly" in group:
            return f"{group['group']}: mostly {relations.get_display_name(group['mostly'])}"
        if breakdown == "relation" and group["group"] in relations:
            return relations.get_display_name(group["group"])
        return group["group"]

    groups: Any = result.get(f"by_{breakdown}")
    if groups is None:
        return ReportSection("By cluster", notes=["Clusters come from the embedding, and this model keeps none."])
    rows = [
        [
            format_group_name(group),
            f"{group['facts']:,}",
            _format_with_interval(group["tail"]["mrr"], group["intervals"]["tail"]),
            _format_metric(group["tail"]["hits@1"]),
            _format_with_interval(group["head"]["mrr"], group["intervals"]["head"]),
            _format_metric(group["both"]["mrr"]),
        ]
        for group in groups
    ]
    notes = ["Where all of a group's facts rank alike, it has no interval. A small group's figures are rough."]
    if breakdown == "cluster" and "cluster_coverage" in result:
        notes.append(f"Tail Hits@1 is above {COVERAGE_THRESHOLD} in {result['cluster_coverage']:.1%} of clusters.")
    headings = [breakdown, "facts", "tail MRR", "tail Hits@1", "head MRR", "both MRR"]
    return ReportSection(f"By {breakdown}", headings, rows, notes)


def _build_calibration_section(result: EvaluationResult) -> ReportSection:
    if "calibration" not in result:
        return ReportSection("By confidence", notes=["Calibration is measured on a test split or on given facts only."])
    bins = result["calibration"]["bins"]
    rows = [[f"{value:.1%}" for value in (bin_["confidence"], bin_["right"], bin_["share"])] for bin_ in bins]
    return ReportSection("By confidence", ["mean confidence", "proved right", "share of first answers"], rows)


def _format_with_interval(value: float, bounds: Sequence[float]) -> str:
    """Format `value` with its confidence interval, unless that has zero width, which would suggest certainty."""
    low, high = map(_format_metric, bounds)
    return _format_metric(value) if low == high else f"{_format_metric(value)} ({low}-{high})"


def _format_metric(value: float) -> str:
    return f"{value:.3f}".removeprefix("0")
