"""The rank of one fact among the answers to its query, optionally with some edges ablated."""

from typing import Literal, NamedTuple

import numpy as np

from kgrl.graph.equivalent_relations import replace_relations
from kgrl.graph.query_sampling import invert_edges
from kgrl.inference.filters import KnownFactFilter
from kgrl.inference.predictor import LinkPredictor, RankingResult


def classify_fact(is_rejected: bool, has_path: bool, rank: int) -> Literal["rejected", "no path", "outranked", "first"]:
    """Return the status of a fact that is not known. `has_path` includes the paths whose rules never hold."""
    if is_rejected:
        return "rejected"
    if not has_path:
        return "no path"
    return "outranked" if rank > 1 else "first"


class FactRank(NamedTuple):
    result: RankingResult
    candidate: int
    higher_ranked: np.ndarray
    """The candidate indices of the novel answers that `ask` lists before the fact."""
    is_proposed: bool
    """Whether a base model proposed the fact. If not, other unproposed entities may outrank it too."""
    confidence: float
    """From the queries of both of the fact's ends."""

    @classmethod
    def from_edge(cls, predictor: LinkPredictor, fact_filter: KnownFactFilter, edge: np.ndarray) -> FactRank:
        """Rank `edge` in a batch of its own, so that its competitors equal the answers of `ask` to the last bit."""
        return cls._from_edges(predictor, fact_filter, edge[None])

    @classmethod
    def from_ablation(
        cls, predictor: LinkPredictor, fact_filter: KnownFactFilter, edge: np.ndarray, removed_edges: np.ndarray
    ) -> FactRank:
        """Rank `edge` without `removed_edges` and without their equivalents, which would form the same paths."""
        equivalent_edges = replace_relations(removed_edges, fact_filter.strict_equivalent_relation)
        graph = predictor.graph.remove_edges(np.concatenate([removed_edges, equivalent_edges]))
        edges = edge[None]
        if not predictor.is_few_shot(edge[1]):  # One batch of both ends costs little more than a single query.
            edges = np.concatenate([edges, invert_edges(edges)])
        return cls._from_edges(predictor.with_graph(graph), fact_filter, edges)

    @property
    def rank(self) -> int:
        return len(self.higher_ranked) + 1

    @classmethod
    def _from_edges(cls, predictor: LinkPredictor, fact_filter: KnownFactFilter, edges: np.ndarray) -> FactRank:
        """Rank the first of `edges`. A second one is its inverse."""
        scored_by_row = {
            row: (result, candidate, not is_forced)
            for rows, result, candidates, is_forced in predictor.score_edges(edges)
            for row, candidate in zip(rows.tolist(), candidates.tolist(), strict=True)
        }
        confidence = np.array(
            [result.confidence_C[candidate] for result, candidate, _ in scored_by_row.values()], float
        )
        if len(edges) == 1:
            confidence = predictor.compute_fact_confidence(edges, confidence)
        result, candidate, is_proposed = scored_by_row[0]
        rank_C = result.scores.compute_ranks()
        is_higher_C = (result.scores.query_C == result.scores.query_C[candidate]) & (rank_C < rank_C[candidate])
        higher_ranked = np.flatnonzero(is_higher_C & fact_filter.is_novel(result.features.edges_C3))
        higher_ranked = higher_ranked[np.argsort(rank_C[higher_ranked])]
        return cls(result, candidate, higher_ranked, is_proposed, float(confidence.mean()))
