"""The baselines of the back-test. Each scores the entity pairs of one relation from the graph alone."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy  # It imports `sparse` on first use.

from kgrl.graph.csr import NO_LIMIT, STOP, Graph, RelationIndex, expand_ranges, invert_relation
from kgrl.graph.rules import PSEUDOCOUNT

MAX_MINING_FACTS = 1000
MAX_MINING_EDGES = 2_000_000
"""Mining stops after the facts whose heads have this many edges in all."""


class ScoredPairs(NamedTuple):
    source: np.ndarray
    target: np.ndarray
    score: np.ndarray
    """Comparable between relations."""


class Baselines:
    def __init__(self, graph: Graph, cold_start_relations: Collection[int] = ()) -> None:
        self.cold_start_relations = cold_start_relations
        self.graph = graph
        self.index = RelationIndex.from_graph(graph)

    def score_by_popularity(
        self, relation: int, is_allowed_source: Callable[[np.ndarray], np.ndarray], pair_count: int
    ) -> ScoredPairs:
        """Score pairs by the product of their two degrees in the directed `relation`, over its number of facts.

        The result includes the `pair_count` best pairs whose source passes `is_allowed_source`.
        """
        edges = self._get_edges(relation)
        source, source_degree = self._rank_sources(relation)
        is_allowed = is_allowed_source(source)
        source, source_degree = source[is_allowed], source_degree[is_allowed]
        target, target_degree = self._rank_sources(invert_relation(relation))
        # The pair of the i-th source and the j-th target is outranked by i * j - 1 others.
        target_counts = (pair_count // np.arange(1, len(source) + 1)).clip(max=len(target))
        row, column = expand_ranges(np.column_stack([np.zeros_like(target_counts), target_counts]), NO_LIMIT)
        return ScoredPairs(source[row], target[column], source_degree[row] * target_degree[column] / max(len(edges), 1))

    def score_by_rules(self, relation: int, max_paths: int) -> ScoredPairs:
        """Score pairs by the noisy-or of the confidences of the rules of one or two steps that connect them.

        A rule's confidence is counted on the whole graph. The most precise rules are applied, up to `max_paths` paths
        in all. The score is -log(1 - noisy-or).
        """
        facts_NN = self._get_adjacency(relation)
        evidence_NN = scipy.sparse.csr_array(facts_NN.shape)
        for first, second in self._mine_bodies(relation, max_paths):
            body_NN = self._get_adjacency(first)
            if second != STOP:
                body_NN = body_NN @ self._get_adjacency(second)
            loop_count = 0 if self.graph.has_self_loop[relation] else np.count_nonzero(body_NN.diagonal())
            confidence = body_NN.multiply(facts_NN).nnz / (body_NN.nnz - loop_count + PSEUDOCOUNT)
            evidence_NN += body_NN * -np.log1p(-confidence)
        pairs = evidence_NN.tocoo()
        return ScoredPairs(pairs.row, pairs.col, pairs.data)

    def _rank_sources(self, relation: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sources of the directed `relation` and their degrees in it, largest first.

        For one of `cold_start_relations`, return the entities that lack it. Each of their edges counts as the fraction
        of the sources of that edge's relation that also have `relation`, so that other kinds of entities count as 0.
        """
        degree_N = np.bincount(self._get_edges(relation)[:, 0], minlength=self.graph.num_entities)
        if relation in self.cold_start_relations:
            is_source_NR = self._degree_NR.sign()
            fraction_R = (is_source_NR.T @ (degree_N > 0)) / is_source_NR.sum(0).clip(min=1)
            degree_N = np.where(degree_N > 0, 0, self._degree_NR @ fraction_R)
        entity = np.argsort(-degree_N, kind="stable")[: np.count_nonzero(degree_N)]
        return entity, degree_N[entity]

    def _mine_bodies(self, relation: int, max_paths: int) -> list[list[int]]:
        """Return the bodies that connect a sample of the facts of `relation`. One of one step ends with `STOP`."""
        graph = self.graph
        edges = self._get_edges(relation)
        sample = np.random.default_rng(0).permutation(edges)[:MAX_MINING_FACTS]
        degrees = graph.get_degrees(sample[:, 0])
        source, _, target = sample[degrees.cumsum() - degrees < MAX_MINING_EDGES].T
        fact_index, edge_index = expand_ranges(graph.offsets[np.column_stack([source, source + 1])], NO_LIMIT)
        path_index, second = graph.find_edges_between(graph.target[edge_index], target[fact_index])
        two_steps = np.column_stack([graph.relation[edge_index[path_index]], second])
        bodies, support = np.unique(two_steps, axis=0, return_counts=True)
        path_counts = self._path_count_RR[invert_relation(bodies[:, 0]), bodies[:, 1]] if len(bodies) else support
        order = np.argsort(-support / path_counts, kind="stable")
        order = order[path_counts[order] <= max_paths]
        one_step = np.setdiff1d(graph.find_edges_between(source, target)[1], relation).tolist()
        return [[first, STOP] for first in one_step] + bodies[order[path_counts[order].cumsum() <= max_paths]].tolist()

    @cached_property
    def _path_count_RR(self) -> scipy.sparse.csr_array:
        """For two directed relations, the number of pairs of their edges that have the same source."""
        return (self._degree_NR.T @ self._degree_NR).tocsr()

    @cached_property
    def _degree_NR(self) -> scipy.sparse.csr_array:
        source, relation, _ = self.index.edges.T
        shape = (self.graph.num_entities, self.graph.num_directed_relations)
        return scipy.sparse.csr_array((np.ones(len(source)), (source, relation)), shape)

    def _get_edges(self, relation: int) -> np.ndarray:
        return self.index.edges[self.index.offsets[relation] : self.index.offsets[relation + 1]]

    def _get_adjacency(self, relation: int) -> scipy.sparse.csr_array:
        source, _, target = self._get_edges(relation).T
        return scipy.sparse.csr_array((np.ones(len(source), bool), (source, target)), (self.graph.num_entities,) * 2)
