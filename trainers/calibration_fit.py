"""Fits the calibrator of the trained relations to held-out facts, and estimates the graph's completeness."""

import math
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import numpy as np

from kgrl.data.dataset import NO_FACTS
from kgrl.graph.csr import Graph, edges_to_facts, to_bidirectional_edges
from kgrl.graph.equivalent_relations import replace_relations
from kgrl.graph.query_sampling import BACKGROUND_QUERIES_PER_QUERY, invert_edges, sample_background_queries
from kgrl.inference.predictor import LinkPredictor
from kgrl.ranking.calibration import (
    CalibrationFeatures,
    Calibrator,
    compute_fit_weights,
    fit_calibrator,
    predict_confidence,
)
from kgrl.ranking.completeness import ASSUMED_COMPLETENESS, estimate_unlabeled_ratio

NO_TARGET = -1
MIN_BACKGROUND_FACTS = 250
MAX_BACKGROUND_REPEATS = 5
"""Fewer than `MIN_BACKGROUND_FACTS` facts get up to this many sets of background queries, which share one's weight."""
TARGET_QUERY_EXPONENT = 3
"""Where fewer facts are missing than were held out, the queries with a target are downweighted by this power of the
ratio: the more complete a graph is, the less a query implies that it has a missing answer."""
PAIRS_PER_FACT = 3
NUM_PAIRED_RANKS = 5
MAX_SPLIT_PAIR_WEIGHT = 10
REJECTED_WEIGHT = 3
"""A known false fact also represents those that the base models were trained on."""


class _Candidates(NamedTuple):
    """A weighted sample of the candidates of some queries."""

    edges_C3: np.ndarray
    target_C: np.ndarray
    """The held-out answer that generated the candidate's query, or `NO_TARGET`."""
    weight_C: np.ndarray
    rank_C: np.ndarray


def fit_calibrator_on_facts(
    predictor: LinkPredictor, facts: np.ndarray, filter_graph: Graph, seed: int, rejected_edges: np.ndarray = NO_FACTS
) -> Calibrator:
    """Fit a positive-unlabeled calibrator on the queries of `facts` and on background queries without a target.

    The other held-out facts among the candidates would be known to a user, and so filtered out. They serve as a sample
    of the missing facts, which would otherwise count as negatives: each moves the weight of the missing facts that it
    represents from the negative to the positive class (du Plessis et al. 2014). `rejected_edges` are known negatives.
    """
    graph = predictor.graph
    calibrator = deepcopy(predictor.head.calibrator)
    calibrator.completeness.fill_(ASSUMED_COMPLETENESS)
    edges = to_bidirectional_edges(facts)
    edges = edges[graph.is_in_vocabulary(edges[:, 0], edges[:, 1])]
    rng = np.random.default_rng(seed)
    repeat_count = _count_background_repeats(len(facts))
    source_Q, relation_Q = np.tile(edges[:, :2].T, repeat_count)
    background = sample_background_queries(graph, source_Q, relation_Q, rng)
    queries = np.concatenate([edges, np.column_stack([background, np.full(len(background), NO_TARGET)])])
    chunks = predictor.map_chunks("calibration", partial(_sample_candidates, filter_graph), queries)
    batches = [batch for _, chunk in chunks for batch in chunk]
    if not any(len(batch.query_C) for batch, _ in batches):
        return calibrator
    features = CalibrationFeatures.concatenate([batch for batch, _ in batches])
    edges_C3, target_C, weight_C, rank_C = map(np.concatenate, zip(*(batch for _, batch in batches), strict=True))
    is_target_C = edges_C3[:, 2] == target_C
    is_held_out_C = filter_graph.has_edges(edges_C3)

    mix_weight_C = np.where(target_C == NO_TARGET, 1 / repeat_count, 1)
    fold_C = edges_C3[:, ::2].sum(1) % 2
    confidence_C = _predict_out_of_fold(calibrator, features, weight_C * mix_weight_C, is_held_out_C, fold_C)
    held_out_fraction = 1 - predictor.targets.count_edges(graph) / predictor.targets.count_edges(filter_graph)
    ranked = _rank_independent_facts(graph, edges_C3, np.where(is_target_C, -1, confidence_C))
    ratio, is_estimated = estimate_unlabeled_ratio(is_held_out_C[ranked], held_out_fraction)

    pair_weight_C = confidence_C * mix_weight_C * (rank_C < NUM_PAIRED_RANKS)
    pairs = _sample_pairs(predictor, features, edges_C3, pair_weight_C, PAIRS_PER_FACT * len(facts), rng)
    target_query_weight = repeat_count * min(ratio, 1) ** TARGET_QUERY_EXPONENT
    weight_C = weight_C * np.where(target_C == NO_TARGET, 1, target_query_weight) / max(target_query_weight, 1)
    missing_C = weight_C * (is_held_out_C & ~is_target_C) * _weigh_split_pairs(predictor, edges_C3)
    # A ratio below 1 shifts the logits after the fit. As a weight, it would leave little but the regularization.
    positive_weight_C = weight_C * is_target_C + max(ratio, 1) * missing_C
    negative_weight_C = weight_C * ~is_held_out_C - ratio * missing_C
    # With so few facts, the full penalty would give a rule that often fails the confidence of a certain one.
    fit = partial(fit_calibrator, calibrator, pairs=pairs, penalty_scale=1 / repeat_count)
    if len(rejected_edges):
        rejected_batches = [batch for _, batch in _extract_edge_features(predictor, rejected_edges)]
        all_features = CalibrationFeatures.concatenate([features, *rejected_batches])
        weight_K = np.full(len(all_features.query_C) - len(weight_C), REJECTED_WEIGHT)
        fit(all_features, np.append(positive_weight_C, 0 * weight_K), np.append(negative_weight_C, weight_K))
        # They are no random sample, so they must not lower every confidence. Marks do that through the completeness.
        fit(features, positive_weight_C, negative_weight_C, parameters=[calibrator.residual_bias])
    else:
        fit(features, positive_weight_C, negative_weight_C)
    calibrator.query_count.fill_(len(edges) + len(background) // repeat_count)
    calibrator.logit_offset.fill_(math.log(min(ratio, 1)))
    calibrator.completeness.fill_(1 / (1 + ratio * held_out_fraction))
    calibrator.is_completeness_estimated.fill_(is_estimated)
    return calibrator


def count_calibration_queries(fact_count: int) -> int:
    """Return the number of queries that `fit_calibrator_on_facts` runs for `fact_count` facts."""
    background_count = 2 * BACKGROUND_QUERIES_PER_QUERY * _count_background_repeats(fact_count)
    return fact_count * (2 + background_count + PAIRS_PER_FACT)


def _count_background_repeats(fact_count: int) -> int:
    return min(max(MIN_BACKGROUND_FACTS // max(fact_count, 1), 1), MAX_BACKGROUND_REPEATS)


def _sample_candidates(
    filter_graph: Graph, predictor: LinkPredictor, queries: np.ndarray
) -> list[tuple[CalibrationFeatures, _Candidates]]:
    """Answer the rows (source, directed relation, target) of `queries`, and sample their novel candidates."""
    batches = []
    for indices, result in predictor.rank_queries(queries[:, 0], queries[:, 1]):
        edges_C3 = result.features.edges_C3
        rank_C = result.scores.compute_ranks()
        weight_C = compute_fit_weights(rank_C, filter_graph.has_edges(edges_C3))
        kept = np.flatnonzero(weight_C * ~predictor.graph.has_edges(edges_C3))
        columns = edges_C3, queries[indices, 2][result.scores.query_C], weight_C, rank_C
        batches.append((result.calibration_features.select(kept), _Candidates(*(column[kept] for column in columns))))
    return batches


def _predict_out_of_fold(
    untrained: Calibrator, features: CalibrationFeatures, weight_C: np.ndarray, label_C: np.ndarray, fold_C: np.ndarray
) -> np.ndarray:
    """Return the probability of each candidate's label, from a calibrator that was fitted to the other of two folds."""
    probability_C = np.zeros(len(label_C))
    for fold in (0, 1):
        rows = np.flatnonzero(fold_C != fold)
        calibrator = deepcopy(untrained)
        fit_calibrator(
            calibrator, features.select(rows), (2 * weight_C * label_C)[rows], (2 * weight_C * ~label_C)[rows]
        )
        probability_C[fold_C == fold] = predict_confidence(calibrator, features)[fold_C == fold]
    return probability_C


def _rank_independent_facts(graph: Graph, edges_C3: np.ndarray, score_C: np.ndarray) -> np.ndarray:
    """Return the indices of the distinct facts with a positive score and no edge between their ends, best first.

    A graph may store the reverse or a duplicate of every fact, however incomplete it is.
    """
    is_eligible_C = score_C > 0
    is_eligible_C[graph.find_edges_between(edges_C3[:, 0], edges_C3[:, 2])[0]] = False
    order = np.flatnonzero(is_eligible_C)[np.argsort(-score_C[is_eligible_C], kind="stable")]
    return order[np.sort(np.unique(edges_to_facts(edges_C3[order]), axis=0, return_index=True)[1])]


def _weigh_split_pairs(predictor: LinkPredictor, edges_C3: np.ndarray) -> np.ndarray:
    """Return a weight above 1 for the facts whose equivalent is an edge, as far as the held-out facts lack such."""
    masking = predictor.rule_evaluator.edge_masking
    has_equivalent_C = predictor.graph.has_edges(replace_relations(edges_C3, masking.equivalent_relation))
    weight_R = 1 / (1 - masking.equivalent_mask_rate).clip(min=1 / MAX_SPLIT_PAIR_WEIGHT)
    return np.where(has_equivalent_C, weight_R[edges_C3[:, 1]], 1)


def _sample_pairs(
    predictor: LinkPredictor,
    features: CalibrationFeatures,
    edges_C3: np.ndarray,
    weight_C: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> tuple[CalibrationFeatures, CalibrationFeatures]:
    """Sample up to `count` candidates by weight. Return their features, and those from the other end's query."""
    sample_size = min(count, int(np.count_nonzero(weight_C)))
    sampled = rng.choice(len(weight_C), sample_size, replace=False, p=weight_C / weight_C.sum())
    batches = _extract_edge_features(predictor, invert_edges(edges_C3[sampled]))
    first = CalibrationFeatures.concatenate([features.select(sampled[rows]) for rows, _ in batches])
    return first, CalibrationFeatures.concatenate([batch for _, batch in batches])


def _extract_edge_features(predictor: LinkPredictor, edges: np.ndarray) -> list[tuple[np.ndarray, CalibrationFeatures]]:
    """Return batches of indices into `edges`, with the features of those edges' targets in their queries."""
    chunks = predictor.map_chunks("calibration", _extract_features, edges)
    return [(indices[rows], batch) for indices, chunk in chunks for rows, batch in chunk]


def _extract_features(predictor: LinkPredictor, edges: np.ndarray) -> list[tuple[np.ndarray, CalibrationFeatures]]:
    scored_batches = predictor.score_edges(edges, force_targets=True)
    return [(rows, result.calibration_features.select(candidates)) for rows, result, candidates, _ in scored_batches]
