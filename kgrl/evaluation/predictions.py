"""Runs the predictor on evaluation queries, and collects ranks and top-1 predictions."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from kgrl.base_models.candidates import NUM_CANDIDATES
from kgrl.graph.csr import Graph, edges_to_facts
from kgrl.graph.packed_keys import pack_keys
from kgrl.inference.predictor import LinkPredictor, RankingResult
from kgrl.inference.restriction import CANDIDATE_GROWTH, NO_RESTRICTION, FactRestriction, rank_with_allowed_entities
from kgrl.ranking.ranks import compute_filtered_ranks, count_competitors
from kgrl.ranking.sparse_scores import SparseScores

RERANKER = "reranker"
PATHS_ONLY = "paths only"


class Top1Predictions(NamedTuple):
    """Each query's top-1 answer, as `ask` would return it. The target is -1 where there is none."""

    edges_Q3: np.ndarray
    confidence_Q: np.ndarray
    supported_Q: np.ndarray

    @classmethod
    def create_empty(cls, queries: np.ndarray) -> Top1Predictions:
        count = len(queries)
        return cls(np.column_stack([queries[:, :2], np.full(count, -1)]), np.zeros(count), np.zeros(count, bool))

    @classmethod
    def concatenate(cls, chunks: list[Top1Predictions]) -> Top1Predictions:
        return cls(*map(np.concatenate, zip(cls.create_empty(np.zeros((0, 2), int)), *chunks, strict=True)))

    def record_batch(self, batch: np.ndarray, result: RankingResult, known_graph: Graph) -> None:
        """Store the best candidate that is not in `known_graph`, for each query whose index is in `batch`."""
        novel = np.flatnonzero(~known_graph.has_edges(result.features.edges_C3))
        best = novel[result.scores.select(novel).compute_ranks() == 0]
        rows = batch[result.scores.query_C[best]]
        self.edges_Q3[rows, 2] = result.scores.entity_C[best]
        self.confidence_Q[rows] = result.confidence_C[best]
        self.supported_Q[rows] = result.path_scores.is_supported_C[best]


class EvaluationRanks(NamedTuple):
    ranks: dict[str, np.ndarray]
    """By `RERANKER`, `PATHS_ONLY` (the reranker on the candidates that a walk reached), and base model name."""
    reached_Q: np.ndarray
    """Whether a walk ended at the target."""
    top1: Top1Predictions


def collect_ranks(
    predictor: LinkPredictor,
    edges: np.ndarray,
    filter_graph: Graph,
    known_graph: Graph,
    restriction: FactRestriction = NO_RESTRICTION,
) -> EvaluationRanks:
    """Rank each edge's target, unseen by `predictor`.

    `filter_graph` and `restriction`, which must allow `edges`, filter the ranks. `known_graph` filters the top-1.
    """
    ranks = _create_default_ranks(_count_allowed_competitors(edges, filter_graph, restriction))
    reached_Q = np.zeros(len(edges), bool)
    top1_chunks = []
    rank_chunk = partial(_rank_chunk, filter_graph, known_graph, restriction)
    for rows, chunk in predictor.map_chunks("evaluate", rank_chunk, edges):
        for name, chunk_ranks in chunk.ranks.items():
            ranks[name][rows] = chunk_ranks
        reached_Q[rows] = chunk.reached_Q
        top1_chunks.append(chunk.top1)
    return EvaluationRanks(dict(ranks), reached_Q, Top1Predictions.concatenate(top1_chunks))


def predict_top1(predictor: LinkPredictor, queries: np.ndarray, known_graph: Graph) -> Top1Predictions:
    def predict_chunk(predictor: LinkPredictor, queries: np.ndarray) -> Top1Predictions:
        top1 = Top1Predictions.create_empty(queries)
        for batch, result in predictor.rank_queries(queries[:, 0], queries[:, 1]):
            top1.record_batch(batch, result, known_graph)
        return top1

    return Top1Predictions.concatenate([top1 for _, top1 in predictor.map_chunks("evaluate", predict_chunk, queries)])


def _rank_chunk(
    filter_graph: Graph, known_graph: Graph, restriction: FactRestriction, predictor: LinkPredictor, edges: np.ndarray
) -> EvaluationRanks:
    competitor_count_Q = _count_allowed_competitors(edges, filter_graph, restriction)
    ranks = _create_default_ranks(competitor_count_Q)
    reached_Q = np.zeros(len(edges), bool)
    top1 = Top1Predictions.create_empty(edges)
    for batch, result in predictor.rank_queries(edges[:, 0], edges[:, 1]):
        search_result = result.features.search_result
        has_path_C = search_result.scores.find_indices(result.scores.keys) >= 0
        scores_by_name = {RERANKER: result.scores, PATHS_ONLY: result.scores.select(has_path_C)}
        scores_by_name |= predictor.candidate_generator.get_standalone_scores(result.features)
        for name, scores in scores_by_name.items():
            allowed_scores = _select_allowed(scores, edges[batch], restriction)
            ranks[name][batch] = compute_filtered_ranks(
                allowed_scores, edges[batch], filter_graph, competitor_count_Q[batch]
            )
        target_keys = pack_keys(np.arange(len(batch)), edges[batch, 2])
        reached_Q[batch] = search_result.scores.find_indices(target_keys) >= 0
        is_unproposed_Q = result.scores.find_indices(target_keys) < 0
        if len(unproposed := np.flatnonzero(is_unproposed_Q & restriction.restricts_answers(edges[batch, 1]))):
            for queries, scores in _rank_unproposed(predictor, restriction, edges[batch], unproposed, result.scores):
                rows = batch[queries]
                ranks[RERANKER][rows] = compute_filtered_ranks(
                    scores, edges[rows], filter_graph, competitor_count_Q[rows]
                )
        top1.record_batch(batch, result, known_graph)
    return EvaluationRanks(dict(ranks), reached_Q, top1)


def _rank_unproposed(
    predictor: LinkPredictor,
    restriction: FactRestriction,
    edges: np.ndarray,
    queries: np.ndarray,
    proposed: SparseScores,
) -> Iterator[tuple[np.ndarray, SparseScores]]:
    """Yield batches of `queries`, with the scores of the allowed entities. As in `ask`, the `proposed` rank first."""
    assert restriction.allowed_N is not None
    num_candidates = CANDIDATE_GROWTH * NUM_CANDIDATES
    for batch, result in rank_with_allowed_entities(predictor, restriction.allowed_N, edges[queries], num_candidates):
        scores = _select_allowed(result.scores, edges[queries[batch]], restriction)
        is_proposed_C = proposed.find_indices(pack_keys(queries[batch][scores.query_C], scores.entity_C)) >= 0
        yield queries[batch], scores._replace(score_C=np.where(is_proposed_C, np.inf, scores.score_C))


def _select_allowed(scores: SparseScores, edges: np.ndarray, restriction: FactRestriction) -> SparseScores:
    if restriction.allowed_N is None:
        return scores
    facts_C3 = edges_to_facts(np.column_stack([edges[scores.query_C, :2], scores.entity_C]))
    return scores.select(restriction.is_allowed_fact(facts_C3))


def _count_allowed_competitors(edges: np.ndarray, filter_graph: Graph, restriction: FactRestriction) -> np.ndarray:
    """Count the entities that compete with each edge's target, under `filter_graph` and `restriction`."""
    count_Q = count_competitors(edges, filter_graph)
    if restriction.allowed_N is not None:
        rows = np.flatnonzero(restriction.restricts_answers(edges[:, 1]))
        query_index, true_target = filter_graph.get_targets(edges[rows, 0], edges[rows, 1])
        is_filtered = restriction.is_allowed_entity(true_target) & (true_target != edges[rows[query_index], 2])
        count_Q[rows] = restriction.allowed_N.sum() - 1 - np.bincount(query_index[is_filtered], minlength=len(rows))
    return count_Q


def _create_default_ranks(competitor_count_Q: np.ndarray) -> dict[str, np.ndarray]:
    """Return ranks by name, each of which starts as those of a random order."""
    copy_ranks = (1 + competitor_count_Q / 2).copy
    return defaultdict(copy_ranks, {RERANKER: copy_ranks(), PATHS_ONLY: copy_ranks()})
