"""Episodic training of the few-shot ranking head: each episode masks a relation and predicts it from a support set."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kgrl.base_models.candidates import NUM_CANDIDATES
from kgrl.budget import UNLIMITED, Budget
from kgrl.fewshot.adaptation import FewShotTextModel
from kgrl.fewshot.features import FEW_SHOT_BASE_MODELS, FEW_SHOT_SCHEMA
from kgrl.fewshot.predictor import build_entity_similarity, build_task
from kgrl.graph.csr import Graph, RelationIndex, decode_relation, encode_relation, invert_relation
from kgrl.graph.query_sampling import sample_similar_entities
from kgrl.ranking.beam_search import NO_FORCED_TARGETS
from kgrl.ranking.calibration import CalibrationFeatures, compute_fit_weights, fit_calibrator
from kgrl.ranking.features import CandidateFeatures
from kgrl.ranking.head import RankingHead
from kgrl.ranking.mlp import RankingExamples
from kgrl.ranking.ranks import compute_filtered_ranks
from kgrl.ranking.sparse_scores import SparseScores
from kgrl.recipe import ResolvedRecipe

SUPPORT_SIZES = (1, 1, 1, 2, 4, 4, 8, 16)
QUERIES_PER_EPISODE = 12
NUM_SUPPORT_QUERIES, NUM_SIMILAR_QUERIES = 4, 8
"""An episode's background queries: from the sources of its support set, and from entities like its queries' sources."""
MIN_FACTS = 3
MIN_RELATIONS = 12
"""With fewer relations, the reranker would overfit to them."""
NUM_GROUPS = 12
MAX_EPISODES_PER_GROUP = 16
MAX_EVALUATED_RELATIONS = 64
HEAD_QUERY_PROBABILITY = 0.3
META_VALIDATION_WEIGHT = 3
NUM_EPISODES, NUM_EPISODES_WITH_TEXT, MIN_EPISODES = 240, 1200, 24
REFERENCE_ENTITY_COUNT = 30_000
"""An episode scores every entity, so larger graphs get proportionally fewer episodes."""


class Episode(NamedTuple):
    features: CandidateFeatures
    target_Q: np.ndarray
    """-1 for a background query, which has no known target."""
    weight_Q: np.ndarray
    """Sums to 1 over each of the three kinds of query. Those of one kind are correlated, and so count as one."""


class EpisodicTrainingResult(NamedTuple):
    head: RankingHead
    episode_count: int


class EpisodicTrainer(NamedTuple):
    recipe: ResolvedRecipe
    graph: Graph
    equivalent_relation_D: np.ndarray
    candidate_mask_N: np.ndarray
    text_model: FewShotTextModel | None = None
    is_meta_validation_D: np.ndarray | None = None
    """The only directed relations that `text_model` scores, because it would look too accurate on the others."""
    device: str = "cpu"
    """The device on which the head is fitted. The fitted head is on the CPU."""

    def train_head(self, budget: Budget = UNLIMITED) -> EpisodicTrainingResult:
        """Sample episodes and fit a ranking head. The deadline of `budget` applies if `recipe.lessons` is "auto"."""
        untrained_head = RankingHead.from_components(FEW_SHOT_SCHEMA, 1, {})
        if not self.recipe.judge:
            base_model = "text" if self.text_model else "support"
            untrained_head.reranker.base_model_index.fill_(FEW_SHOT_BASE_MODELS.index(base_model))
            return EpisodicTrainingResult(untrained_head, 0)
        if len(self._select_relations()) < MIN_RELATIONS:
            return EpisodicTrainingResult(untrained_head, 0)
        full_count = NUM_EPISODES_WITH_TEXT if self.text_model else NUM_EPISODES
        fraction = min(1, REFERENCE_ENTITY_COUNT / len(self.candidate_mask_N))
        default_count = max(math.ceil(full_count * fraction), MIN_EPISODES)
        episodes_per_group = min(math.ceil(default_count / NUM_GROUPS), MAX_EPISODES_PER_GROUP)
        budget = budget.with_steps(default_count) if self.recipe.lessons == "auto" else Budget(self.recipe.lessons)
        episode_stream = self._sample_episodes(episodes_per_group)
        episodes = [next(episode_stream) for _ in budget.iterate_steps()]
        return EpisodicTrainingResult(self.fit_head(episodes), len(episodes))

    def fit_head(self, episodes: list[Episode]) -> RankingHead:
        """Fit the reranker, with cross-validation folds by relation, and then the calibrator."""
        batches = [
            RankingExamples.from_features(episode.features, episode.target_Q, self.graph) for episode in episodes
        ]
        examples = RankingExamples.concatenate(batches, FEW_SHOT_SCHEMA)
        examples = examples._replace(fold_key_Q=decode_relation(examples.relation_Q)[0])
        head = RankingHead.from_examples(examples, FEW_SHOT_SCHEMA, 1, self.recipe.seed, device=self.device)
        if episodes:
            self._fit_calibrator(head, episodes)
        return head

    def _fit_calibrator(self, head: RankingHead, episodes: list[Episode]) -> None:
        """Fit `head.calibrator`. Every fact of an episode's relation is a positive, since a user's graph lacks them."""
        batches, labels, weights = [], [], []
        for features, _, weight_Q in episodes:
            scores, calibration_features = head.score_candidates(features)
            is_true_C = self.graph.has_edges(features.edges_C3)
            weight_C = compute_fit_weights(scores.compute_ranks(), is_true_C) * weight_Q[features.query_C]
            kept = np.flatnonzero(weight_C)
            batches.append(calibration_features.select(kept))
            labels.append(is_true_C[kept])
            weights.append(weight_C[kept])
        is_true_C, weight_C = np.concatenate(labels), np.concatenate(weights)
        all_features = CalibrationFeatures.concatenate(batches)
        fit_calibrator(head.calibrator, all_features, weight_C * is_true_C, weight_C * ~is_true_C)

    def _select_relations(self) -> np.ndarray:
        fact_count_R = np.bincount(self.graph.relation, minlength=self.graph.num_directed_relations)[1::2]
        return np.flatnonzero(fact_count_R >= MIN_FACTS)

    def _sample_episodes(self, episodes_per_group: int) -> Iterator[Episode]:
        """Yield episodes indefinitely. Relations are masked in groups, because removing edges is the slow part."""
        rng = np.random.default_rng([self.recipe.seed, 2])
        edge_index = RelationIndex.from_graph(self.graph)
        source_index = RelationIndex.from_graph(self.graph, unique_sources=True)
        relations = self._select_relations()
        is_meta_validation_D = self.is_meta_validation_D
        if is_meta_validation_D is None:
            is_meta_validation_D = np.zeros(self.graph.num_directed_relations, bool)
        weight_D = np.log(edge_index.sizes.clip(2, 100)) ** 2 * np.where(
            is_meta_validation_D, META_VALIDATION_WEIGHT, 1
        )
        while True:
            for group in np.array_split(rng.permutation(relations), NUM_GROUPS):
                directed_group = encode_relation(group)
                masked_relations = np.union1d(group, decode_relation(self.equivalent_relation_D[directed_group])[0])
                graph = self.graph.remove_relations_and_entities(masked_relations.tolist(), [])
                similarity = build_entity_similarity(graph.pad_entities(len(self.candidate_mask_N)), self.text_model)
                probabilities = weight_D[directed_group] / weight_D[directed_group].sum()
                for base_relation in rng.choice(group, episodes_per_group, p=probabilities).tolist():
                    relation = encode_relation(base_relation)
                    if rng.random() <= HEAD_QUERY_PROBABILITY:
                        relation = invert_relation(relation)
                    support_size = int(rng.choice(SUPPORT_SIZES))
                    support_edges, query_edges = _sample_support_and_queries(edge_index, relation, support_size, rng)
                    similar_sources = sample_similar_entities(
                        self.graph, source_index, query_edges[:NUM_SIMILAR_QUERIES, 0], rng
                    )
                    text_model = self.text_model if is_meta_validation_D[relation] else None
                    task = build_task(similarity.graph, support_edges, self.recipe.max_hops, text_model)
                    source_groups = query_edges[:, 0], support_edges[:NUM_SUPPORT_QUERIES, 0], similar_sources
                    source_Q = np.concatenate(source_groups)
                    weight_Q = np.concatenate([np.full(len(sources), 1 / len(sources)) for sources in source_groups])
                    target_Q = np.pad(query_edges[:, 2], (0, len(source_Q) - len(query_edges)), constant_values=-1)
                    features = task.compute_features(
                        similarity, self.candidate_mask_N, source_Q, NO_FORCED_TARGETS, NUM_CANDIDATES
                    )
                    yield Episode(features, target_Q, weight_Q)


def evaluate_meta_learner(text_model: FewShotTextModel, graph: Graph, is_meta_validation_D: np.ndarray) -> float:
    """Return the adapted meta-learner's MRR on the meta-validation relations, over 1-shot and 4-shot tasks."""
    edge_index = RelationIndex.from_graph(graph)
    rng = np.random.default_rng(0)
    ranks = []
    for relation in np.flatnonzero(is_meta_validation_D & (edge_index.sizes > 1))[:MAX_EVALUATED_RELATIONS]:
        for support_size in (1, 4):
            support_edges, query_edges = _sample_support_and_queries(edge_index, relation, support_size, rng)
            logit_QN = text_model.build_scoring_function(support_edges)(query_edges[:, 0])[:, : graph.num_entities]
            query_C, entity_C = np.indices(logit_QN.shape).reshape(2, -1)
            ranks.append(compute_filtered_ranks(SparseScores(query_C, entity_C, logit_QN.ravel()), query_edges, graph))
    return float(np.mean(1 / np.concatenate(ranks)))


def _sample_support_and_queries(
    edge_index: RelationIndex, relation: int, support_size: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return up to `support_size` support edges of `relation`, and disjoint query edges."""
    edge_count = edge_index.sizes[relation]
    sample_size = min(edge_count, support_size + QUERIES_PER_EPISODE)
    rows = edge_index.offsets[relation] + rng.choice(edge_count, sample_size, replace=False)
    return np.split(edge_index.edges[rows], [min(support_size, edge_count // 2)])
