"""Candidate generation for few-shot relations: the counterpart of `CandidateGenerator`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from kgrl.fewshot.adaptation import FewShotTextModel
from kgrl.fewshot.features import FewShotTask
from kgrl.fewshot.similarity import EntitySimilarity
from kgrl.fewshot.support_rules import SupportRules
from kgrl.graph.csr import Graph, to_bidirectional_edges
from kgrl.ranking.features import CandidateFeatures

TASK_CACHE_SIZE = 64
MAX_BATCH_SIZE = 64
MAX_SCORES_PER_BATCH = 2**21


def build_entity_similarity(graph: Graph, text_model: FewShotTextModel | None) -> EntitySimilarity:
    if text_model and text_model.text_features.is_pretrained:
        return EntitySimilarity(graph, text_model.text_features)
    return EntitySimilarity(graph, None)


def build_task(
    graph: Graph, support_edges: np.ndarray, max_hops: int, text_model: FewShotTextModel | None
) -> FewShotTask:
    """Build the task of `support_edges`, rows of (source, directed relation, target). The result is deterministic."""
    rules = SupportRules.from_support(graph, FewShotTask.subsample_support(support_edges), max_hops)
    return FewShotTask(support_edges, rules, text_model.build_scoring_function(support_edges) if text_model else None)


@dataclass(frozen=True, eq=False)
class FewShotPredictor:
    """Builds each relation's task on first use. A model saves only the support sets."""

    similarity: EntitySimilarity
    candidate_mask_N: np.ndarray
    """The entities that can be targets, besides those in a relation's own support set."""
    support_edges: np.ndarray
    graph: Graph
    """The graph from which rules are mined. `with_graph` does not change it."""
    max_hops: int
    text_model: FewShotTextModel | None
    _tasks: dict[int, FewShotTask] = field(default_factory=dict)

    @classmethod
    def build(
        cls,
        graph: Graph,
        support_facts: np.ndarray,
        candidate_mask_N: np.ndarray,
        max_hops: int,
        text_model: FewShotTextModel | None,
    ) -> FewShotPredictor:
        edges = np.unique(to_bidirectional_edges(support_facts), axis=0)
        graph = graph.pad_entities(len(candidate_mask_N))
        return cls(build_entity_similarity(graph, text_model), candidate_mask_N, edges, graph, max_hops, text_model)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tasks": {}}

    @cached_property
    def relations(self) -> np.ndarray:
        """The directed few-shot relations."""
        return np.unique(self.support_edges[:, 1])

    def get_task(self, relation: int) -> FewShotTask:
        if (task := self._tasks.get(relation)) is None:
            if len(self._tasks) >= TASK_CACHE_SIZE:
                self._tasks.clear()
            task = build_task(self.graph, self._get_support_edges(relation), self.max_hops, self.text_model)
            self._tasks[relation] = task
        return task

    def with_graph(self, graph: Graph) -> FewShotPredictor:
        similarity = replace(self.similarity, graph=graph.pad_entities(len(self.candidate_mask_N)))
        return replace(self, similarity=similarity)

    def with_text_model(self, text_model: FewShotTextModel | None) -> FewShotPredictor:
        """Return a predictor with `text_model`, which must have the same text features as the current one."""
        return self if text_model is self.text_model else replace(self, text_model=text_model, _tasks={})

    def get_candidate_mask(self, relation: int) -> np.ndarray:
        candidate_mask_N = self.candidate_mask_N.copy()
        candidate_mask_N[self._get_support_edges(relation)[:, ::2]] = True
        return candidate_mask_N

    def iterate_batches(self, source: np.ndarray, relation: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the indices of the queries that this predictor can answer, in batches of one relation."""
        entity_count = len(self.candidate_mask_N)
        batch_size = max(1, min(MAX_BATCH_SIZE, MAX_SCORES_PER_BATCH // entity_count))
        for few_shot_relation in np.intersect1d(self.relations, relation):
            indices = np.flatnonzero((relation == few_shot_relation) & (source < entity_count))
            yield from (indices[start : start + batch_size] for start in range(0, len(indices), batch_size))

    def generate_candidates(
        self, source: np.ndarray, relation: np.ndarray, forced_targets: np.ndarray, num_candidates: int
    ) -> CandidateFeatures:
        """Return the candidates and their features for one batch of `iterate_batches`."""
        task = self.get_task(int(relation[0]))
        candidate_mask_N = self.get_candidate_mask(int(relation[0]))
        return task.compute_features(self.similarity, candidate_mask_N, source, forced_targets, num_candidates)

    def _get_support_edges(self, relation: int) -> np.ndarray:
        return self.support_edges[self.support_edges[:, 1] == relation]
