"""The link predictor: candidate generation, reranking and calibration for batches of queries."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from threading import Lock
from typing import NamedTuple

import numpy as np
import scipy  # It imports its submodules on first use, and a query needs none.

from kgrl.base_models.candidates import NUM_CANDIDATES, CandidateGenerator
from kgrl.base_models.protocol import ComponentStates
from kgrl.data import Dataset
from kgrl.fewshot.adaptation import FewShotTextModel
from kgrl.fewshot.features import FEW_SHOT_SCHEMA
from kgrl.fewshot.predictor import FewShotPredictor
from kgrl.graph.csr import STOP, Graph, edges_to_facts, to_forward_edges
from kgrl.graph.packed_keys import pack_keys
from kgrl.graph.path_filter import PathFilter
from kgrl.graph.queries import EdgeMasking
from kgrl.graph.query_sampling import invert_edges
from kgrl.graph.rule_counts import RuleCounter
from kgrl.graph.rules import RuleEvaluator, RuleStatistics
from kgrl.graph.targets import NO_TARGETS, TargetRelations
from kgrl.inference import legacy_ranking
from kgrl.inference.path_scoring import PathScores
from kgrl.inference.pool import PredictorPool, split_chunks
from kgrl.inference.results import Completeness
from kgrl.nn.policy import ModelDimensions
from kgrl.nn.tensor_utils import ArrayDict
from kgrl.nn.text_features import TextFeatures
from kgrl.ranking.beam_search import NO_FORCED_TARGETS
from kgrl.ranking.calibration import CalibrationFeatures, Calibrator, predict_confidence
from kgrl.ranking.completeness import ASSUMED_COMPLETENESS, MARK_COMPLETENESS, compute_logit_shift, refine_completeness
from kgrl.ranking.features import CandidateFeatures, FeatureSchema
from kgrl.ranking.head import RankingHead
from kgrl.ranking.sparse_scores import SparseScores
from kgrl.ranking.type_features import EntityTypes
from kgrl.recipe import ResolvedRecipe

FEW_SHOT_PREFIX = "few_shot_"
"""Prefixes the component names of the ranking head for few-shot relations."""
_FEW_SHOT_LOCK = Lock()
"""Held for each few-shot batch, because adapting the meta-learner uses torch's global random generator."""


@dataclass(frozen=True)
class RankingResult:
    """The ranked candidates of one batch of queries."""

    features: CandidateFeatures
    scores: SparseScores
    """The log-softmax of the reranker's scores within each query."""
    calibration_features: CalibrationFeatures
    confidence_C: np.ndarray
    """From this end's query alone. `LinkPredictor.predict_confidence` averages it with the other end's."""
    rule_evaluator: RuleEvaluator

    @cached_property
    def path_scores(self) -> PathScores:
        return PathScores.from_features(self.features, self.scores, self.rule_evaluator)


class ScoredEdges(NamedTuple):
    """Some rows of an edge array, and the candidate index of each in `result`."""

    rows: np.ndarray
    result: RankingResult
    candidates: np.ndarray
    is_forced: bool
    """Whether their targets were forced into the candidates because no base model proposed them."""


class FewShotRanker(NamedTuple):
    predictor: FewShotPredictor
    head: RankingHead


def get_candidate_mask(dataset: Dataset, has_text: bool) -> np.ndarray:
    """Return which entities can be answers: those of the graph and, if `has_text`, those with a name or description."""
    entities = dataset.entities
    candidate_mask_N = np.arange(len(entities)) <= dataset.train[:, ::2].max()
    if has_text:
        candidate_mask_N |= np.fromiter(map(str.__ne__, entities.ids, entities.names), bool)
        candidate_mask_N |= np.fromiter(map(bool, entities.descriptions), bool)
    return candidate_mask_N


def resolve_completeness(calibrator: Calibrator, recipe: ResolvedRecipe, marks: ArrayDict | None) -> Completeness:
    """Return the user's setting, or else the estimate from training, refined by the usable `marks`."""
    if recipe.completeness != "auto":
        return Completeness(recipe.completeness, "user")
    value = _get_fitted_completeness(calibrator)
    if marks and (is_usable_M := ~np.isnan(marks["score"])).any():
        refined = refine_completeness(value, marks["score"][is_usable_M], marks["is_accepted"][is_usable_M])
        return Completeness(refined, "marks")
    return Completeness(value, "graph" if calibrator.is_completeness_estimated else "assumed")


def _get_fitted_completeness(calibrator: Calibrator) -> float:
    return float(calibrator.completeness) or ASSUMED_COMPLETENESS


class LinkPredictor(NamedTuple):
    candidate_generator: CandidateGenerator
    head: RankingHead
    rule_counter: RuleCounter
    """Always has the full graph, plus the support sets of the few-shot relations."""
    candidate_mask_N: np.ndarray
    text_model: FewShotTextModel | None
    few_shot: FewShotRanker | None
    completeness: Completeness
    promoting_relation_R: np.ndarray | None
    """Set only for the older models that `legacy_ranking` describes."""
    path_filter: PathFilter
    targets: TargetRelations = NO_TARGETS
    """What `head` was fitted for."""
    is_full_graph: bool = True
    """False in a copy made by `with_graph`."""
    pool: PredictorPool = PredictorPool()

    @classmethod
    def from_components(
        cls,
        recipe: ResolvedRecipe,
        dimensions: ModelDimensions,
        components: ComponentStates,
        graph: Graph,
        dataset: Dataset,
        schema: FeatureSchema | None = None,
        device: str = "cpu",
    ) -> LinkPredictor:
        """Load a predictor. `schema` gives the feature columns of a saved model, and defaults to those of a new one."""
        mask_N = get_candidate_mask(dataset, "meta_learner" in components)
        text_features = text_model = few_shot = None
        if "meta_learner" in components:
            text_features = TextFeatures(**components["text"])
            text_model = FewShotTextModel(
                recipe, text_features, components["meta_learner"], dimensions.entities, device
            )
        entity_types = EntityTypes.from_dataset(dataset)
        generator = CandidateGenerator.from_components(
            recipe, dimensions, components, graph, text_features, mask_N, schema, device, entity_types
        )
        graph = generator.graph  # Padded with the entities that have only text.
        if len(dataset.few_shot):
            few_shot_predictor = FewShotPredictor.build(graph, dataset.few_shot, mask_N, recipe.max_hops, text_model)
            few_shot_head = RankingHead.from_components(FEW_SHOT_SCHEMA, 1, components, FEW_SHOT_PREFIX)
            few_shot = FewShotRanker(few_shot_predictor, few_shot_head.to(device))
        edge_masking = EdgeMasking.from_component(components["edge_masking"])
        rule_evaluator = RuleEvaluator(graph.add_facts(dataset.few_shot), edge_masking)
        head = RankingHead.from_components(generator.schema, dimensions.directed_relations, components)
        promoting_R = None
        if "calibration" in components and not head.calibrator.completeness and not len(dataset.valid):
            promoting_R = legacy_ranking.find_promoting_relations(
                graph, rule_evaluator.edge_masking.equivalent_relation
            )
        completeness = resolve_completeness(head.calibrator, recipe, components.get("marks"))
        rule_counter = RuleCounter(rule_evaluator)
        path_filter = PathFilter.from_options(dataset, graph)
        head = head.to(device)
        predictor = cls(
            generator, head, rule_counter, mask_N, text_model, few_shot, completeness, promoting_R, path_filter
        )
        return predictor._replace(targets=TargetRelations.from_recipe(recipe, dataset))

    @property
    def rule_evaluator(self) -> RuleEvaluator:
        return self.rule_counter.evaluator

    @property
    def graph(self) -> Graph:
        return self.candidate_generator.graph

    @property
    def max_hops(self) -> int:
        return self.candidate_generator.search.recipe.max_hops

    def is_few_shot(self, relation: int) -> bool:
        return self.few_shot is not None and relation in self.few_shot.predictor.relations

    def get_valid_entity_mask(self, relation: int) -> np.ndarray:
        """Return which entities can be the source or an answer of a query with the directed `relation`."""
        if self.few_shot and self.is_few_shot(relation):
            return self.few_shot.predictor.get_candidate_mask(relation)
        return self.candidate_mask_N[: self.graph.num_entities]

    def has_only_text(self, *entities: int) -> bool:
        """Return whether the model uses text and any of `entities` occurs in no fact of the graph."""
        return self.text_model is not None and max(entities, default=0) >= self.text_model.inner_loop.entity_count

    def is_calibrated(self, relation: int, *entities: int) -> bool:
        """Return whether the calibrator of `relation` was fitted on enough facts like that of `entities`."""
        if self.few_shot and self.is_few_shot(relation):
            calibrator = self.few_shot.head.calibrator
            is_fitted = calibrator.is_fitted and bool(calibrator.skip_weight.any())  # Not those of formats 1 and 2.
        else:
            is_promoted = self.promoting_relation_R is not None and self.promoting_relation_R[relation] != STOP
            is_fitted = self.head.calibrator.is_fitted and not is_promoted
            is_fitted &= self.targets.covers_query(self.graph, relation, *entities)
        return is_fitted and self.is_full_graph and not self.has_only_text(*entities)

    def with_graph(self, graph: Graph) -> LinkPredictor:
        """Return a predictor that searches the subgraph `graph`. Rule statistics and embeddings are unchanged."""
        generator = self.candidate_generator.with_graph(graph)
        few_shot = self.few_shot and self.few_shot._replace(predictor=self.few_shot.predictor.with_graph(graph))
        return self._replace(candidate_generator=generator, few_shot=few_shot, is_full_graph=False)

    def with_path_constraint(self, dataset: Dataset, via: str | Iterable[str], max_degree: int | None) -> LinkPredictor:
        """Return a predictor that ranks alike, and whose paths meet the `PathConstraint` of these arguments."""
        return self._replace(path_filter=PathFilter.from_options(dataset, self.rule_evaluator.graph, via, max_degree))

    def to(self, device: str) -> LinkPredictor:
        """Return a predictor whose base models, meta-learner and rerankers are on `device`."""
        text_model = self.text_model and self.text_model.to(device)
        few_shot = self.few_shot and FewShotRanker(
            self.few_shot.predictor.with_text_model(text_model), self.few_shot.head.to(device)
        )
        generator = self.candidate_generator.to(device)
        return self._replace(
            candidate_generator=generator, head=self.head.to(device), text_model=text_model, few_shot=few_shot
        )

    def map_chunks[R](
        self, name: str, function: Callable[[LinkPredictor, np.ndarray], R], rows: np.ndarray
    ) -> Iterator[tuple[np.ndarray, R]]:
        """Yield the indices of each chunk of `rows`, and `function(predictor, rows[indices])`, computed on `pool`."""
        chunks = split_chunks(len(rows))
        results = self.pool.map(name, self, function, (rows[indices] for indices in chunks), len(chunks))
        return zip(chunks, results, strict=True)

    def get_rule_statistics(self, head_relation: np.ndarray, steps: np.ndarray) -> RuleStatistics:
        """Return the statistics of each path's rule, evaluating the rules that were not mined."""
        statistics = self.candidate_generator.rules.get_statistics(head_relation, steps)
        unmined = np.flatnonzero(statistics.groundings == 0)
        evaluated = self.rule_evaluator.evaluate_rules(head_relation[unmined], steps[unmined])
        for column, evaluated_column in zip(statistics, evaluated, strict=True):
            column[unmined] = evaluated_column
        return statistics

    def rank_queries(
        self,
        source: np.ndarray,
        relation: np.ndarray,
        forced_targets: np.ndarray | None = None,
        num_candidates: int = NUM_CANDIDATES,
    ) -> Iterator[tuple[np.ndarray, RankingResult]]:
        """Yield the query indices and the result of each batch, skipping out-of-vocabulary queries.

        `forced_targets` gives one entity per query, or a row of entities, that must be among its candidates.
        """

        def rank_batch(
            generator: CandidateGenerator | FewShotPredictor, head: RankingHead, batch: np.ndarray
        ) -> tuple[np.ndarray, RankingResult]:
            forced_keys = promoted_keys = NO_FORCED_TARGETS
            if forced_targets is not None:
                forced_keys = pack_keys(np.arange(len(batch)), forced_targets[batch].T).T.ravel()
            if (promoting_R := self.promoting_relation_R) is not None:
                promoted_keys = legacy_ranking.find_promoted_keys(
                    self.graph, promoting_R, source[batch], relation[batch]
                )
            keys = np.append(forced_keys, promoted_keys)
            features = generator.generate_candidates(source[batch], relation[batch], keys, num_candidates)
            return batch, self._rerank_candidates(head, features, promoted_keys)

        for batch in self.candidate_generator.search.split_batches(source, relation):
            yield rank_batch(self.candidate_generator, self.head, batch)
        if self.few_shot:
            for batch in self.few_shot.predictor.iterate_batches(source, relation):
                with _FEW_SHOT_LOCK:
                    ranked_batch = rank_batch(self.few_shot.predictor, self.few_shot.head, batch)
                yield ranked_batch

    def score_edges(self, edges: np.ndarray, force_targets: bool = False) -> Iterator[ScoredEdges]:
        """Score the in-vocabulary rows (source, directed relation, target) of `edges`.

        A target that a base model proposes gets exactly the result of its query, and a second pass forces the others.
        The first pass runs each distinct query once, and `force_targets` skips it.
        """
        is_graph_relation = edges[:, 1] < self.graph.num_directed_relations
        entity_count = np.where(is_graph_relation, self.graph.num_entities, len(self.candidate_mask_N))
        pending = np.flatnonzero(edges[:, 2] < entity_count)
        for is_forced in [True] if force_targets else [False, True]:
            source, relation, target = edges[pending].T
            unscored = [pending[:0]]
            keys = np.arange(len(pending)) if is_forced else pack_keys(source, relation)
            _, first, query = np.unique(keys, return_index=True, return_inverse=True)
            for batch, result in self.rank_queries(source[first], relation[first], target if is_forced else None):
                rows = np.flatnonzero(np.isin(query, batch))
                candidates = result.scores.find_indices(pack_keys(np.searchsorted(batch, query[rows]), target[rows]))
                is_scored = candidates >= 0
                unscored.append(pending[rows[~is_scored]])
                yield ScoredEdges(pending[rows[is_scored]], result, candidates[is_scored], is_forced)
            pending = np.concatenate(unscored)

    def predict_confidence(self, edges: np.ndarray, is_known: np.ndarray) -> np.ndarray:
        """Return each edge's confidence: 1 where `is_known`, and NaN where it cannot be queried."""
        confidence = np.where(is_known, 1, np.nan)
        is_queried = ~is_known
        for relation in np.unique(edges[:, 1]).tolist():
            rows = edges[:, 1] == relation
            is_valid_N = np.append(self.get_valid_entity_mask(relation), False)
            is_queried[rows] &= is_valid_N.take(edges[rows, ::2], mode="clip").all(1)
        queried = np.flatnonzero(is_queried)
        for rows, values in self.map_chunks("confidence", LinkPredictor.compute_fact_confidence, edges[queried]):
            confidence[queried[rows]] = values
        return confidence

    def compute_fact_confidence(self, edges: np.ndarray, query_confidence: np.ndarray | None = None) -> np.ndarray:
        """Return the mean of the confidences that the tail query and the head query give each of `edges`.

        A fact of a few-shot relation has that of its tail query, because its two ends are separate tasks.
        `query_confidence` is what each edge's own query gave it in `score_edges`. That query is then not run again.
        """
        forward_edges = to_forward_edges(edges_to_facts(edges))
        trained = np.flatnonzero(edges[:, 1] < self.graph.num_directed_relations)
        queried_edges = np.concatenate([forward_edges, invert_edges(forward_edges[trained])])
        confidence = np.full(len(queried_edges), np.nan)
        if query_confidence is not None:
            edge_indices = np.append(np.arange(len(edges)), trained)
            is_given = queried_edges[:, 1] == edges[edge_indices, 1]
            confidence[is_given] = query_confidence[edge_indices[is_given]]
        is_tail_query = np.arange(len(queried_edges)) < len(edges)
        # Rounding depends on the batch. With a batch for each end, one fact gets the confidence of `why` exactly.
        for end_mask in (is_tail_query, ~is_tail_query):
            pending = np.flatnonzero(end_mask & np.isnan(confidence))
            for rows, result, candidates, _ in self.score_edges(queried_edges[pending]):
                confidence[pending[rows]] = result.confidence_C[candidates]
        confidence[trained] = (confidence[trained] + confidence[len(edges) :]) / 2
        return confidence[: len(edges)]

    def score_other_ends(
        self, edges: np.ndarray, query_confidence: np.ndarray, on_progress: Callable[[int], None] = lambda _: None
    ) -> np.ndarray:
        """Run `compute_fact_confidence` on `pool`. `on_progress` receives the size of each finished chunk."""

        def score_chunk(predictor: LinkPredictor, rows: np.ndarray) -> np.ndarray:
            return predictor.compute_fact_confidence(rows[:, :3].astype(np.int32), rows[:, 3])

        order = np.lexsort((edges[:, 2], edges[:, 1]))  # A chunk runs each distinct query of the other end once.
        rows = np.column_stack([edges, query_confidence])[order]
        confidence = np.zeros(len(edges))
        for indices, values in self.map_chunks("confidence", score_chunk, rows):
            confidence[order[indices]] = values
            on_progress(len(indices))
        return confidence

    def score_marks(self, facts: np.ndarray) -> np.ndarray:
        """Return the logit of each of `facts` at `MARK_COMPLETENESS`, or NaN if it is no evidence about that."""
        fitted = self._replace(completeness=Completeness(_get_fitted_completeness(self.head.calibrator), "graph"))
        edges = to_forward_edges(facts)
        is_trained = edges[:, 1] < self.graph.num_directed_relations
        confidence = np.full(len(edges), np.nan)
        confidence[is_trained] = fitted.predict_confidence(edges[is_trained], np.zeros(is_trained.sum(), bool))
        logit_shift = compute_logit_shift(fitted.completeness.value, MARK_COMPLETENESS)
        return (scipy.special.logit(confidence.clip(min=1e-9)) + logit_shift).astype(np.float32)

    def _rerank_candidates(
        self, head: RankingHead, features: CandidateFeatures, promoted_keys: np.ndarray
    ) -> RankingResult:
        scores, calibration_features = head.score_candidates(features)
        logit_shift = 0.0  # Nearly all facts of a few-shot relation are missing, however complete the graph is.
        if head is self.head:
            logit_shift = compute_logit_shift(_get_fitted_completeness(head.calibrator), self.completeness.value)
        confidence_C = predict_confidence(head.calibrator, calibration_features, logit_shift)
        if len(promoted_keys):
            scores = legacy_ranking.promote_candidates(scores, promoted_keys)
        log_probs = scores._replace(score_C=scores.log_softmax())
        return RankingResult(features, log_probs, calibration_features, confidence_C, self.rule_evaluator)
