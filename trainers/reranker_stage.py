"""The last stages: the few-shot ranking head, and the ranking head of the trained relations."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np

from kgrl.base_models.candidates import CandidateGenerator
from kgrl.base_models.protocol import ComponentStates
from kgrl.base_models.registry import reindex_entities
from kgrl.budget import UNLIMITED, Budget, Stopwatch
from kgrl.data.dataset import NO_FACTS
from kgrl.evaluation.evaluator import EvaluationResult, evaluate_facts
from kgrl.fewshot.episodic_training import EpisodicTrainer
from kgrl.graph.csr import Graph, to_bidirectional_edges
from kgrl.graph.splits import ValidationSplits
from kgrl.inference.pool import CHUNK_SIZE, PredictorPool
from kgrl.inference.predictor import FEW_SHOT_PREFIX, LinkPredictor
from kgrl.nn.reindexing import NO_EMBEDDING
from kgrl.ranking.head import RankingHead
from kgrl.ranking.mlp import RankingExamples
from kgrl.recipe import Recipe
from kgrl.trainers.calibration_fit import count_calibration_queries, fit_calibrator_on_facts
from kgrl.trainers.fit_cost import measure_fit_seconds
from kgrl.trainers.stage import DurationRange, History, SingleIntervalStage, StageContext, StageOutput

FACTS_PER_CHUNK = CHUNK_SIZE // 2
MIN_FACTS = 128
"""The reranker is fitted on this many facts even after the deadline."""
EVALUATION_FRACTION = 1 / 4
"""Calibration and the report each use up to this fraction of the reranker's fact count, or `MIN_EVALUATION_FACTS`."""
MIN_EVALUATION_FACTS = 150
SCALER_FACT_COUNT = 600
"""With `judge` off no residual is fitted, and the facts only standardize the features for the calibrator."""
FEATURE_TIME_FRACTION = 0.35
"""The fraction of the stage's other time for its training examples. Calibration and the report ask 1.4 times as many
queries, and longer fits take the rest."""
EPISODE_TIME_FRACTION = 0.8
"""The fraction of the few-shot stage's time for sampling episodes. The rest is for fitting the head."""
EDGE_DROPOUT_INTERVAL = 5
"""With text, one chunk in this many is repeated without the edges of up to `EDGE_DROPOUT_FRACTION` of the entities."""
EDGE_DROPOUT_FRACTION = 0.05


class FewShotStage(SingleIntervalStage):
    """Fits the ranking head of few-shot relations on episodes."""

    def compute_components(self, budget: Budget) -> tuple[ComponentStates, History]:
        recipe = self.context.recipe
        data = self.context.data
        predictor = _build_predictor(self.context)
        meta_validation_D = data.meta_validation_D if recipe.text else np.zeros_like(data.meta_validation_D)
        equivalent_relation_D = data.edge_masking.equivalent_relation
        trainer = EpisodicTrainer(
            recipe,
            data.graph,
            equivalent_relation_D,
            predictor.candidate_mask_N,
            predictor.text_model,
            meta_validation_D,
            self.context.device,
        )
        head, episode_count = trainer.train_head(budget.take_fraction(EPISODE_TIME_FRACTION))
        history = _build_history(head, head.reranker.out_of_fold_mrr, episodes=episode_count)
        return head.to_components(FEW_SHOT_PREFIX), history

    def get_output(self) -> StageOutput:
        episode_count = self.history[-1]["episodes"]
        settings = {"lessons": episode_count} if episode_count else {}  # A warm start would keep a recorded 0.
        return StageOutput(self.components, settings, self.history)


class RerankerStage(SingleIntervalStage):
    """Fits the reranker, fits the calibrator and evaluates the model, on the `ValidationSplits`.

    The evaluation has ranks and no calibration error, because the calibrator sees its facts as candidates.
    """

    evaluation: EvaluationResult | None = None

    def compute_components(self, budget: Budget) -> tuple[ComponentStates, History]:
        recipe = self.context.recipe
        data = self.context.data
        predictor = _build_predictor(self.context)
        facts = select_reranker_facts(data.validation_splits, recipe, self.context.after_search)
        feature_budget = UNLIMITED
        if recipe.judge_facts == "auto" and budget.has_deadline:
            fit_seconds = _measure_fit_seconds(predictor, data.validation_splits)
            feature_budget = budget.reserve_seconds(fit_seconds).take_fraction(FEATURE_TIME_FRACTION)
        examples, fact_count = collect_examples(predictor, facts, data.filter_graph, feature_budget)
        calibration_facts, report_facts = _select_evaluation_facts(data.validation_splits, fact_count)
        rejected_facts = np.random.default_rng(recipe.seed).permutation(data.select_rejected_facts(held_out=True))
        rejected_edges = to_bidirectional_edges(rejected_facts[: len(calibration_facts)])
        examples = _add_rejected_edges(examples, predictor, rejected_edges, recipe.seed)
        schema = predictor.candidate_generator.schema
        relation_count = data.graph.num_directed_relations
        head = RankingHead.from_examples(
            examples, schema, relation_count, recipe.seed, recipe.judge, self.context.device
        )
        predictor = predictor._replace(head=head)
        calibrator = fit_calibrator_on_facts(
            predictor, calibration_facts, data.filter_graph, recipe.seed, rejected_edges
        )
        predictor = predictor._replace(head=head._replace(calibrator=calibrator))
        valid_mrr = None
        if len(report_facts):
            relation_ids = data.dataset.relations.ids
            self.evaluation = evaluate_facts(predictor, report_facts, data.filter_graph, None, "held-out", relation_ids)
            valid_mrr = self.evaluation["both"]["mrr"]
        return predictor.head.to_components(), _build_history(head, valid_mrr, facts=fact_count)

    def get_output(self) -> StageOutput:
        settings = {"judge_facts": self.history[-1]["facts"]}
        return StageOutput(self.components, settings, self.history, held_out=self.evaluation)


def get_few_shot_ratio(recipe: Recipe) -> float:
    """Return the ratio of the few-shot stage's time to the reranker stage's. Without `judge` it fits nothing."""
    return recipe.few_shot_time_fraction / (1 - recipe.few_shot_time_fraction) if recipe.judge else 0


def measure_few_shot_seconds(context: StageContext) -> DurationRange:
    """Return the time to reserve for `FewShotStage`, in proportion to that for `RerankerStage`."""
    return DurationRange(0, get_few_shot_ratio(context.recipe) * measure_reranker_seconds(context).max_seconds)


def measure_reranker_seconds(context: StageContext) -> DurationRange:
    """Return the time to reserve for `RerankerStage`, extrapolated from one chunk of its facts."""
    if "reranker" not in context.measured_seconds:
        facts = select_reranker_facts(context.data.validation_splits, context.recipe, context.after_search)
        predictor = _build_predictor(context)
        collect_examples(predictor, facts[:1], context.data.filter_graph)  # Fills the base models' caches.
        stopwatch = Stopwatch()
        collect_examples(predictor, facts[:FACTS_PER_CHUNK], context.data.filter_graph)
        query_seconds = stopwatch.elapsed_seconds / CHUNK_SIZE / max(context.workers.worker_count, 1)
        calibration_facts, report_facts = _select_evaluation_facts(context.data.validation_splits, 0)
        evaluation_query_count = count_calibration_queries(len(calibration_facts)) + 2 * len(report_facts)
        evaluation_query_count += 4 * min(
            len(context.data.select_rejected_facts(held_out=True)), len(calibration_facts)
        )
        fit_seconds = _measure_fit_seconds(predictor, context.data.validation_splits)
        min_seconds = fit_seconds + query_seconds * evaluation_query_count / (1 - FEATURE_TIME_FRACTION)
        max_seconds = fit_seconds + query_seconds * 2 * len(facts) / FEATURE_TIME_FRACTION
        context.measured_seconds["reranker"] = DurationRange(min_seconds, max(min_seconds, max_seconds))
    return context.measured_seconds["reranker"]


def _measure_fit_seconds(predictor: LinkPredictor, splits: ValidationSplits) -> float:
    calibration_facts, _ = _select_evaluation_facts(splits, 0)
    return measure_fit_seconds(predictor.candidate_generator.schema, count_calibration_queries(len(calibration_facts)))


def _add_rejected_edges(
    examples: RankingExamples, predictor: LinkPredictor, edges: np.ndarray, seed: int
) -> RankingExamples:
    """Return `examples` with the features of the known false `edges` as further wrong candidates."""
    if not len(edges):
        return examples

    def extract_features(predictor: LinkPredictor, chunk: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        batches = predictor.score_edges(chunk, force_targets=True)
        return [(result.features.features_CF[candidates], chunk[rows, 1]) for rows, result, candidates, _ in batches]

    batches = [batch for _, chunk in predictor.map_chunks("rejected facts", extract_features, edges) for batch in chunk]
    features_KF, relation_K = map(np.concatenate, zip(*batches, strict=True))
    return examples.add_negatives(features_KF, relation_K, seed)


def _build_predictor(context: StageContext) -> LinkPredictor:
    """Return a predictor on the training graph, without few-shot relations."""
    dataset = replace(context.data.dataset, few_shot=NO_FACTS)
    device = "cpu" if context.workers.worker_count else context.device  # The workers have no GPU.
    predictor = LinkPredictor.from_components(
        context.recipe, context.dimensions, context.collect_components(), context.data.graph, dataset, device=device
    )
    return predictor._replace(pool=PredictorPool(context.workers))


def _build_history(head: RankingHead, valid_mrr: float | None, **counts: int) -> History:
    """Return a record for each interval of the reranker's fit or, if it has none, of the plausibility model's."""
    losses = head.reranker.interval_losses or head.plausibility.interval_losses
    history: History = [{"interval": index, "loss": loss} for index, loss in enumerate(losses, 1)] or [{"interval": 1}]
    history[-1] |= counts
    if valid_mrr is not None:
        history[-1]["valid_mrr"] = valid_mrr
    return history


def collect_examples(
    predictor: LinkPredictor, facts: np.ndarray, filter_graph: Graph, budget: Budget = UNLIMITED
) -> tuple[RankingExamples, int]:
    """Return the examples of as many of `facts` as `budget` allows, and the number of those facts."""

    def collect_chunk(predictor: LinkPredictor, start: int) -> RankingExamples:
        generator = predictor.candidate_generator
        chunk = facts[start : start + FACTS_PER_CHUNK]
        examples = list(_iterate_examples(generator, chunk, filter_graph))
        if generator.text_features and start // FACTS_PER_CHUNK % EDGE_DROPOUT_INTERVAL == 0:
            examples += _iterate_edge_dropout_examples(generator, chunk, filter_graph)
        return RankingExamples.concatenate(examples, generator.schema)

    starts = range(0, len(facts), FACTS_PER_CHUNK)
    chunks = []
    with closing(predictor.pool.map("reranker features", predictor, collect_chunk, starts, len(starts))) as results:
        for examples in results:
            chunks.append(examples)
            if budget.is_expired and len(chunks) * FACTS_PER_CHUNK >= MIN_FACTS:
                break
    fact_count = min(len(facts), len(chunks) * FACTS_PER_CHUNK)
    return RankingExamples.concatenate(chunks, predictor.candidate_generator.schema), fact_count


def _iterate_examples(
    generator: CandidateGenerator, facts: np.ndarray, filter_graph: Graph
) -> Iterator[RankingExamples]:
    """Yield the features of the tail and head queries of `facts`, for those whose target is among the candidates."""
    source_Q, relation_Q, target_Q = to_bidirectional_edges(facts).T
    for indices in generator.search.split_batches(source_Q, relation_Q):
        features = generator.generate_candidates(source_Q[indices], relation_Q[indices])
        yield RankingExamples.from_features(features, target_Q[indices], filter_graph)


def _iterate_edge_dropout_examples(
    generator: CandidateGenerator, facts: np.ndarray, filter_graph: Graph
) -> Iterator[RankingExamples]:
    """Yield examples of `facts` in which the lower-degree entity of each fact has text, but no edge or embedding."""
    context = generator.context
    entity_N = np.arange(context.dimensions.entities)
    head_F, _, tail_F = facts.T
    dropped_F = np.where(filter_graph.get_degrees(head_F) <= filter_graph.get_degrees(tail_F), head_F, tail_F)
    chunk_count = min(len(facts), 1 + int(len(facts) / EDGE_DROPOUT_FRACTION / filter_graph.num_entities))
    for indices in np.array_split(np.arange(len(facts)), chunk_count):
        row_N = np.where(np.isin(entity_N, dropped_F[indices]), NO_EMBEDDING, entity_N)
        masked_generator = CandidateGenerator.from_components(
            context.recipe,
            context.dimensions,
            reindex_entities(context.components, row_N),
            context.graph.remove_relations_and_entities([], dropped_F[indices].tolist()),
            context.text_features,
            context.candidate_mask_N,
            device=context.device,
            entity_types=generator.entity_types,
        )
        yield from _iterate_examples(masked_generator, facts[indices], filter_graph)


def select_reranker_facts(splits: ValidationSplits, recipe: Recipe, after_search: bool = False) -> np.ndarray:
    """Return the reranker's training facts. They include `splits.trials`, unless a search used those."""
    is_disjoint = not np.array_equal(splits.reranker, splits.trials)
    facts = np.concatenate([splits.reranker, splits.trials]) if is_disjoint and not after_search else splits.reranker
    facts = np.concatenate([facts, splits.supplement])
    if recipe.judge_facts != "auto":
        return facts[: recipe.judge_facts]
    return facts if recipe.judge else facts[:SCALER_FACT_COUNT]


def _select_evaluation_facts(splits: ValidationSplits, reranker_fact_count: int) -> tuple[np.ndarray, np.ndarray]:
    max_count = max(MIN_EVALUATION_FACTS, int(EVALUATION_FRACTION * reranker_fact_count))
    return splits.calibration[:max_count], splits.report[:max_count]
