"""Selects the paths displayed for an answer, preferring high-scoring and distinct rules."""

from typing import NamedTuple

import numpy as np

from kgrl.graph.csr import NO_LIMIT, STOP, decode_relation, expand_ranges
from kgrl.graph.path_quality import count_hops, score_paths
from kgrl.graph.path_search import find_paths
from kgrl.graph.rule_counts import BULK_EFFORT
from kgrl.graph.rules import hash_rules
from kgrl.graph.segment_ops import segment_rank, segment_smallest_k
from kgrl.inference.path_scoring import MAX_CHECKED_RULES, NUM_CHECKED_ANSWERS
from kgrl.inference.predictor import LinkPredictor, RankingResult
from kgrl.kernels import kernel

MAX_DISPLAYED_PATHS = 3
MAX_INSPECTED_WALKS = 20
"""An answer's displayed paths are selected from this many of its walks, those of the best rules."""
SHORT_PATH_LENGTH = 2
NUM_SEARCHED_RULES = 24
NUM_FIRST_ANSWER_RULES = 300
"""The search for a good path to a first answer, if no walk has one, ends at this many rules."""
MAX_CONSTRAINED_RULES = 10_000
"""Under a constraint, the search for an answer that has no supporting path yet ends at this many rules."""
CHECKED_BLOCK_SIZE = 64


class SelectedPaths(NamedTuple):
    """Paths for the rows of an edge array. Each is rows of (directed relation, entity), padded with stop actions."""

    edge_index_P: np.ndarray
    steps_PH2: np.ndarray
    is_walked_P: np.ndarray
    """Whether the policy's beam search found the path."""

    @classmethod
    def concatenate(cls, *parts: SelectedPaths) -> SelectedPaths:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select(self, indices: np.ndarray) -> SelectedPaths:
        return SelectedPaths(*(column[indices] for column in self))

    def to_edges(self, edges: np.ndarray) -> np.ndarray:
        """Return every step of the paths for `edges`, as a row of (source, directed relation, target)."""
        source_PH = np.column_stack([edges[self.edge_index_P, 0], self.steps_PH2[:, :-1, 1]])
        return np.dstack([source_PH, self.steps_PH2])[self.steps_PH2[:, :, 0] != STOP].astype(np.int32)


class PathSelection(NamedTuple):
    supporting: SelectedPaths
    """The paths whose rule holds for some fact of the graph."""
    unsupported: SelectedPaths
    """The other paths that were considered."""


def select_paths(predictor: LinkPredictor, result: RankingResult, candidates: np.ndarray) -> PathSelection:
    """Select the paths of `candidates` for every output, from their walks and from a search of the graph.

    The beam keeps few walks that stop early or meet a constraint, so the search is not only for those without walks.
    """
    edges = result.features.edges_C3[candidates]
    walks = _collect_walks(predictor, result, candidates)
    has_constraint = predictor.path_filter.constraint is not None
    rank_E = result.scores.compute_ranks()[candidates]
    max_evaluated_E = np.where((rank_E < NUM_CHECKED_ANSWERS) | has_constraint, MAX_CHECKED_RULES, MAX_DISPLAYED_PATHS)

    def select_best_paths(paths: SelectedPaths) -> PathSelection:
        best = _diversify_paths(paths, _score_rules(predictor, edges, paths, max_evaluated_E))
        is_supporting_P = _check_rules(predictor, edges, best)
        return PathSelection(best.select(is_supporting_P), best.select(~is_supporting_P))

    searched = np.arange(len(edges))
    max_hops = predictor.max_hops
    if not has_constraint:
        is_short_W = count_hops(walks.steps_PH2) <= SHORT_PATH_LENGTH
        searched = np.setdiff1d(walks.edge_index_P[walks.is_walked_P], walks.edge_index_P[is_short_W])
        max_hops = min(max_hops, SHORT_PATH_LENGTH)
    found = _search_paths(predictor, edges, searched, max_hops, NUM_SEARCHED_RULES)
    paths = SelectedPaths.concatenate(walks, found)
    selection = select_best_paths(_add_good_paths(predictor, edges, paths, rank_E == 0))

    missing = np.setdiff1d(np.arange(len(edges)), selection.supporting.edge_index_P)
    rule_count = MAX_CONSTRAINED_RULES if has_constraint else NUM_SEARCHED_RULES
    found = _search_paths(predictor, edges, missing, predictor.max_hops, rule_count)
    if has_constraint:
        found = _keep_first_holding_rules(predictor, edges, found)
    if not len(found.edge_index_P):
        return selection
    return PathSelection(*map(SelectedPaths.concatenate, selection, select_best_paths(found)))


def _add_good_paths(
    predictor: LinkPredictor, edges: np.ndarray, paths: SelectedPaths, is_required_E: np.ndarray
) -> SelectedPaths:
    """Return `paths`, and the good paths of mined rules that a search finds for each required edge that has none."""

    def select_good_paths(paths: SelectedPaths) -> SelectedPaths:
        relation_P = edges[paths.edge_index_P, 1]
        statistics = predictor.candidate_generator.rules.get_statistics(relation_P, paths.steps_PH2)
        base_rate_P = predictor.rule_evaluator.base_rate[relation_P]
        return paths.select(score_paths(statistics, base_rate_P, paths.steps_PH2) > 1)

    required = np.flatnonzero(is_required_E & (edges[:, 1] < predictor.graph.num_directed_relations))
    searched = np.setdiff1d(required, select_good_paths(paths.select(is_required_E[paths.edge_index_P])).edge_index_P)
    if not len(searched):
        return paths
    found = _search_paths(predictor, edges, searched, predictor.max_hops, NUM_FIRST_ANSWER_RULES)
    return SelectedPaths.concatenate(paths, select_good_paths(found))


def _keep_first_holding_rules(predictor: LinkPredictor, edges: np.ndarray, paths: SelectedPaths) -> SelectedPaths:
    """Check each edge's `paths` in blocks, and return those that hold in the first block that has any."""
    block_P = segment_rank(np.zeros(len(paths.edge_index_P), np.float32), paths.edge_index_P) // CHECKED_BLOCK_SIZE
    is_kept_P = np.zeros(len(block_P), bool)
    for block in range(block_P.max(initial=-1) + 1):
        checked = np.flatnonzero((block_P == block) & ~np.isin(paths.edge_index_P, paths.edge_index_P[is_kept_P]))
        if not len(checked):
            break
        is_kept_P[checked] = _check_rules(predictor, edges, paths.select(checked))
    return paths.select(is_kept_P)


def _check_rules(predictor: LinkPredictor, edges: np.ndarray, paths: SelectedPaths) -> np.ndarray:
    """Return whether the rule of each path holds for any fact. The effort is fixed, so all outputs decide alike."""
    relation_P = edges[paths.edge_index_P, 1]
    support_P, _, is_estimate_P = predictor.rule_counter.count_rules(relation_P, paths.steps_PH2, BULK_EFFORT)
    undecided = np.flatnonzero(is_estimate_P & (support_P == 0))
    support_P[undecided] = predictor.get_rule_statistics(relation_P[undecided], paths.steps_PH2[undecided]).support
    return support_P > 0


def _collect_walks(predictor: LinkPredictor, result: RankingResult, candidates: np.ndarray) -> SelectedPaths:
    """Return the allowed walks to `candidates`, without their cycles.

    They come from the beam search, or from the rules of a few-shot relation.
    """
    search_result = result.features.search_result
    edges = result.features.edges_C3[candidates]
    indices = search_result.scores.find_indices(result.scores.keys[candidates])
    offset_indices = np.where(indices[:, None] >= 0, np.column_stack([indices, indices + 1]), 0)
    edge_index_W, walk_W = expand_ranges(search_result.offsets[offset_indices], NO_LIMIT)
    steps_WH2 = _remove_cycles(edges[edge_index_W, 0].astype(np.int64), search_result.steps_WH2[walk_W])
    is_walked_W = edges[edge_index_W, 1] < predictor.graph.num_directed_relations
    return SelectedPaths(edge_index_W, steps_WH2, is_walked_W).select(predictor.path_filter.is_allowed(steps_WH2))


def _search_paths(
    predictor: LinkPredictor, edges: np.ndarray, edge_indices: np.ndarray, max_hops: int, max_rule_count: int
) -> SelectedPaths:
    """Return allowed paths of up to `max_hops` for `edges[edge_indices]`. They do not depend on the batch."""
    graph = predictor.graph
    path_filter = predictor.path_filter
    edge_indices = edge_indices[edges[edge_indices, ::2].max(1) < graph.num_entities]
    found = [
        find_paths(graph, source, target, path_filter.inner_mask_N, path_filter.min_hops, max_hops, max_rule_count)
        for source, target in edges[edge_indices, ::2].tolist()
    ]
    edge_index_P = np.repeat(edge_indices, np.fromiter(map(len, found), int))
    steps_PH2 = np.full((len(edge_index_P), predictor.max_hops, 2), STOP, np.int32)
    if found:
        steps_PH2[:, :, 1] = edges[edge_index_P, 2:]
        steps_PH2[:, :max_hops] = np.concatenate(found)
    return SelectedPaths(edge_index_P, steps_PH2, np.zeros(len(edge_index_P), bool))


def _score_rules(
    predictor: LinkPredictor, edges: np.ndarray, paths: SelectedPaths, max_evaluated_E: np.ndarray
) -> np.ndarray:
    """Return each path's score.

    An unmined rule has 0, unless it is among the `max_evaluated_E` shortest of an edge that has no good path.
    """
    edge_index_P, steps_PH2, _ = paths
    relation_P = edges[edge_index_P, 1]
    base_rate_P = predictor.rule_evaluator.base_rate[relation_P]
    statistics = predictor.candidate_generator.rules.get_statistics(relation_P, steps_PH2)
    score_P = score_paths(statistics, base_rate_P, steps_PH2)
    has_good_path_E = np.bincount(edge_index_P[score_P > 1], minlength=len(edges)) > 0
    unmined = np.flatnonzero((statistics.groundings == 0) & ~has_good_path_E[edge_index_P])
    if len(unmined):
        key_U = hash_rules(edge_index_P[unmined], steps_PH2[unmined])
        distinct = np.flatnonzero(_is_first_occurrence(key_U))
        edge_index_D = edge_index_P[unmined[distinct]]
        rank_D = segment_rank(count_hops(steps_PH2[unmined[distinct]]), edge_index_D)
        evaluated = distinct[rank_D < max_evaluated_E[edge_index_D]]
        rows = unmined[np.isin(key_U, key_U[evaluated])]
        statistics = predictor.rule_evaluator.evaluate_rules(relation_P[rows], steps_PH2[rows])
        score_P[rows] = score_paths(statistics, base_rate_P[rows], steps_PH2[rows])
    return score_P


def _diversify_paths(walks: SelectedPaths, score_W: np.ndarray) -> SelectedPaths:
    """Select one path per rule before any other, always including the best of the shortest above the base rate."""
    order = np.lexsort((-score_W, walks.edge_index_P))
    edge_index_W, steps_WH2, is_walked_W = walks.select(order)
    score_W = score_W[order]
    length_W = count_hops(steps_WH2)
    shortest = segment_smallest_k(np.where(score_W > 1, length_W, NO_LIMIT), edge_index_W, 1)
    # A repeated score usually means a repeated rule.
    is_repeat_W = (np.diff(edge_index_W, prepend=-1) == 0) & (np.diff(score_W, prepend=0) == 0)
    inspected = np.concatenate([shortest, segment_smallest_k(is_repeat_W, edge_index_W, MAX_INSPECTED_WALKS)])
    edge_index_P = edge_index_W[inspected]
    steps_PH2 = steps_WH2[inspected]
    undirected_PH2 = steps_PH2.copy()  # A fact and its symmetric counterpart are the same evidence.
    undirected_PH2[:, :, 0] = decode_relation(steps_PH2[:, :, 0])[0]
    rule_hash_P = hash_rules(edge_index_P, undirected_PH2)
    path_hash_P = hash_rules(rule_hash_P, undirected_PH2[:, :, ::-1].copy())
    distinct = np.flatnonzero(_is_first_occurrence(path_hash_P))
    is_repeated_rule = ~_is_first_occurrence(rule_hash_P[distinct])
    displayed = distinct[segment_smallest_k(is_repeated_rule, edge_index_P[distinct], MAX_DISPLAYED_PATHS)]
    return SelectedPaths(edge_index_P, steps_PH2, is_walked_W[inspected]).select(displayed)


def _is_first_occurrence(keys: np.ndarray) -> np.ndarray:
    return np.bincount(np.unique(keys, return_index=True)[1], minlength=len(keys)) > 0


@kernel
def _remove_cycles(source_W: np.ndarray, steps_WH2: np.ndarray) -> np.ndarray:
    """Return each walk without its cycles, which add no evidence. The remaining steps are still stored facts."""
    paths_WH2 = np.empty_like(steps_WH2)
    for w, path in enumerate(paths_WH2):
        length = 0
        for relation, entity in steps_WH2[w]:
            if relation != STOP:
                path[length, 0] = relation
                path[length, 1] = entity
                length = 0  # Truncate the path at its first visit to `entity`.
                while entity != (path[length - 1, 1] if length else source_W[w]):
                    length += 1
        path[length:, 0] = STOP
        path[length:, 1] = steps_WH2[w, -1, 1]
    return paths_WH2
