"""The back-test of `suggest`: how many withheld facts lead its list, and the lists of two baselines."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypedDict

import numpy as np

from kgrl.data import Dataset
from kgrl.data.fact_keys import pack_facts
from kgrl.evaluation.baselines import Baselines, ScoredPairs
from kgrl.graph.csr import edges_to_facts, encode_relation, to_forward_edges
from kgrl.inference.discovery import SuggestionRequest, discover_facts
from kgrl.inference.filters import KnownFactFilter
from kgrl.inference.predictor import LinkPredictor

CUTOFFS = (10, 100, 1000)
MAX_RULE_PATHS = 30_000_000
"""The paths that rule counting follows, divided among the relations."""
MIN_RULE_PATHS_PER_RELATION = 1_000_000


class ListMetrics(TypedDict):
    hits: dict[str, int]
    """By cutoff k: the number of withheld facts among the first k suggestions."""
    precision: dict[str, float]
    """`hits` over k, even if the list is shorter than k."""
    auprc: float
    """The average precision. A withheld fact that the list lacks contributes 0."""
    recall: float


class BacktestResult(TypedDict):
    relation: str | None
    """The relation's id, or None for a list of several relations."""
    withheld: int
    top: int
    asked: int
    plausible: int
    methods: dict[str, ListMetrics]
    """By "suggest", "rules" and "popularity"."""


def run_backtest(
    predictor: LinkPredictor,
    known_facts: KnownFactFilter,
    dataset: Dataset,
    request: SuggestionRequest,
    withheld_facts: np.ndarray,
) -> BacktestResult:
    """Make the list that `suggest` would if `dataset` lacked `withheld_facts`, and find those facts in it."""
    withheld = np.unique(np.concatenate([withheld_facts, known_facts.reverse_symmetric_facts(withheld_facts)]), axis=0)
    held_out = np.concatenate([dataset.valid, dataset.test])
    is_withheld = np.isin(pack_facts(held_out), pack_facts(withheld))
    fact_filter = replace(known_facts, held_out_facts=held_out[~is_withheld])
    edges = to_forward_edges(withheld)
    scope = replace(request, type_filter=None)  # A withheld fact that the type filter drops counts as missed.
    is_requested = np.isin(withheld[:, 1], request.relations) & scope.is_allowed_edge(fact_filter.graph, edges)
    expected_keys = pack_facts(withheld[is_requested & ~fact_filter.is_true(edges)])
    discovery = discover_facts(predictor, fact_filter, request)
    facts_by_method = {"suggest": edges_to_facts(discovery.edges)} | suggest_with_baselines(fact_filter, request)
    return BacktestResult(
        relation=dataset.relations.ids[request.relations[0]] if len(request.relations) == 1 else None,
        withheld=len(expected_keys),
        top=request.top,
        asked=discovery.query_count,
        plausible=discovery.eligible_query_count,
        methods={
            method: compute_list_metrics(np.isin(pack_facts(facts), expected_keys), len(expected_keys))
            for method, facts in facts_by_method.items()
        },
    )


def compute_list_metrics(is_hit: np.ndarray, withheld_count: int) -> ListMetrics:
    """Score a list in which `is_hit` marks the withheld facts."""
    hit_ranks = np.flatnonzero(is_hit) + 1
    precision_at_hits = np.arange(1, len(hit_ranks) + 1) / hit_ranks
    hits = {str(cutoff): int(is_hit[:cutoff].sum()) for cutoff in CUTOFFS}
    return ListMetrics(
        hits=hits,
        precision={cutoff: count / int(cutoff) for cutoff, count in hits.items()},
        auprc=float(precision_at_hits.sum()) / max(withheld_count, 1),
        recall=len(hit_ranks) / max(withheld_count, 1),
    )


def suggest_with_baselines(fact_filter: KnownFactFilter, request: SuggestionRequest) -> dict[str, np.ndarray]:
    """Return each baseline's `request.top` novel facts, best first."""
    baselines = Baselines(fact_filter.graph, request.cold_start_relations)
    max_paths = max(MAX_RULE_PATHS // len(request.relations), MIN_RULE_PATHS_PER_RELATION)

    def score_by_popularity(relation: int) -> ScoredPairs:
        graphs = (fact_filter.graph, fact_filter.held_out_graph, fact_filter.rejected_graph)
        omitted_count = sum(int(np.count_nonzero(graph.relation == relation)) for graph in graphs)
        pair_count = request.top + 2 * omitted_count  # There are no more self-loops than facts.
        return baselines.score_by_popularity(relation, request.restriction.is_allowed_entity, pair_count)

    return {
        "rules": _select_facts(lambda relation: baselines.score_by_rules(relation, max_paths), fact_filter, request),
        "popularity": _select_facts(score_by_popularity, fact_filter, request),
    }


def _select_facts(
    score_pairs: Callable[[int], ScoredPairs], fact_filter: KnownFactFilter, request: SuggestionRequest
) -> np.ndarray:
    """Return the best facts that `suggest` could list too. Ties are in random order.

    `score_pairs` is given the directed relation that starts at the restricted end.
    """
    rng = np.random.default_rng(0)
    best_facts = np.zeros((0, 3), np.int32)
    best_scores = np.zeros(0)
    for relation in encode_relation(request.relations, reverse=not request.restriction.heads).tolist():
        source, target, score = score_pairs(relation)
        edges = np.column_stack([source, np.full(len(source), relation), target])
        is_eligible = request.is_allowed_edge(fact_filter.graph, edges) & fact_filter.is_novel(edges)
        is_eligible &= (source != target) | fact_filter.graph.has_self_loop[relation]
        facts = np.concatenate([best_facts, edges_to_facts(edges[is_eligible])])
        scores = np.append(best_scores, score[is_eligible])
        shuffled = rng.permutation(len(scores))
        best = shuffled[np.argsort(-scores[shuffled], kind="stable")[: request.top]]
        best_facts = facts[best]
        best_scores = scores[best]
    return best_facts
