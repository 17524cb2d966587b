"""Link discovery: finds the most confident missing facts by running the queries with the highest expected yield.

It runs in rounds. Each round's queries depend only on the earlier rounds' results, and not on the pool's size.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from kgrl.data.fact_keys import pack_facts
from kgrl.errors import KgrlError
from kgrl.graph.csr import Graph, decode_relation, edges_to_facts, encode_relation, invert_relation, to_forward_edges
from kgrl.graph.targets import NO_TARGETS, TargetRelations
from kgrl.inference.filters import KnownFactFilter
from kgrl.inference.pool import CHUNK_SIZE, split_chunks
from kgrl.inference.predictor import LinkPredictor
from kgrl.inference.restriction import MAX_FORCED_ENTITIES, NO_RESTRICTION, FactRestriction
from kgrl.inference.type_filter import TypeFilter

log = logging.getLogger(__name__)

MAX_SUGGESTIONS = 100_000
DEFAULT_MAX_QUERIES = 30_000
MAX_SPREAD_POOL_SIZE = 1_000_000
"""With `max_per_entity`, the search keeps this many edges, since the best ones may all share a few entities."""
MIN_RELATION_PROBABILITY = 0.02
"""An entity that lacks a relation is queried only if that relation co-occurs with its own at this mean rate.
For example, a city is not queried for its spouse."""
MIN_SOURCE_SIMILARITY = 0.3
"""The threshold for a few-shot relation: the cosine with the source of a support fact, by relations or by text."""
INITIAL_SAMPLE_SIZE = 8
SCORED_ENTITIES_PER_QUERY = 128
"""A group computes the priority of this many entities for each query taken from it."""
MAX_HEAD_QUERY_FRACTION = 0.25
SPREAD_BLOCK_SIZE = 1024
GROUPS_PER_ROUND = 16
MIN_ROUND_SIZE = 512
ROUND_GROWTH = 1 / 3
"""A round has this fraction of the queries run so far, so that few rounds keep a large pool busy."""

PriorityFunction = Callable[[np.ndarray], np.ndarray]
"""Returns each entity's priority as the source of a group's queries, or -inf if it does not belong to the group."""


@dataclass
class QueryGroup:
    """The queries of one relation, from either the entities that have it or those that lack it."""

    relation: int
    entities: np.ndarray
    """The possible sources, in random order. Only the first `scored_count` have been given a priority."""
    compute_priority: PriorityFunction
    scored_count: int = 0
    query_count: int = 0
    sources: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    """The scored sources that are not yet queried, by descending `priority`."""
    priority: np.ndarray = field(default_factory=lambda: np.zeros(0))
    expected_yield: float = math.inf
    """A moving average of the sum of squared confidences per query, or infinity before the first sample."""

    @property
    def is_exhausted(self) -> bool:
        return self.scored_count == len(self.entities) and not len(self.sources)

    @property
    def estimated_size(self) -> int:
        """The number of queries, extrapolated from the scored entities."""
        return (self.query_count + len(self.sources)) * len(self.entities) // max(self.scored_count, 1)

    def score_entities(self, total_count: int) -> None:
        """Compute the priorities of the first `total_count` entities."""
        if not len(entities := self.entities[self.scored_count : total_count]):
            return
        self.scored_count += len(entities)
        priority = np.append(self.priority, self.compute_priority(entities))
        members = np.flatnonzero(priority > -np.inf)
        order = members[np.argsort(-priority[members], kind="stable")]
        self.sources = np.append(self.sources, entities)[order]
        self.priority = priority[order]

    def pop_queries(self, max_count: int) -> np.ndarray:
        """Return up to `max_count` rows of (source, relation)."""
        self.score_entities(SCORED_ENTITIES_PER_QUERY * (self.query_count + max_count))
        if not len(self.sources):
            self.score_entities(2 * self.scored_count)
        sources = self.sources[:max_count]
        self.sources = self.sources[max_count:]
        self.priority = self.priority[max_count:]
        self.query_count += len(sources)
        return np.column_stack([sources, np.full(len(sources), self.relation)])

    def update_yield(self, mean_yield: float) -> None:
        self.expected_yield = mean_yield if self.expected_yield == math.inf else (self.expected_yield + mean_yield) / 2


@dataclass(frozen=True)
class SuggestionRequest:
    relations: np.ndarray
    """Base relations."""
    top: int
    max_queries: int = DEFAULT_MAX_QUERIES
    max_per_entity: int | None = None
    """The most suggestions that one entity may be the head or the tail of."""
    restriction: FactRestriction = NO_RESTRICTION
    targets: TargetRelations = NO_TARGETS
    """What the ranking head was fitted for."""
    type_filter: TypeFilter | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.top <= MAX_SUGGESTIONS or self.max_queries < 1:
            raise KgrlError(f"--top must be from 1 to {MAX_SUGGESTIONS:,}, and --questions at least 1.")
        if self.max_per_entity is not None and self.max_per_entity < 1:
            raise KgrlError(f"--max-per-entity must be at least 1, not {self.max_per_entity}.")

    @property
    def rescored_count(self) -> int:
        """How many of the best edges by one end's confidence are scored from both ends."""
        return 2 * self.top + 200

    @property
    def pool_size(self) -> int:
        return MAX_SPREAD_POOL_SIZE if self.max_per_entity else 2 * self.rescored_count

    @property
    def cold_start_relations(self) -> list[int]:
        """The directed relations that are suggested only from a source without an edge of them, as `hold_out` says."""
        if self.targets.hold_out == "facts":
            return []
        relations = np.intersect1d(self.relations, self.targets.relations).astype(int)
        return encode_relation(relations, reverse=self.targets.hold_out == "tails").tolist()

    def is_allowed_edge(self, graph: Graph, edges: np.ndarray) -> np.ndarray:
        """Return whether each of `edges` meets `restriction`, `type_filter` and its relation's `targets.hold_out`."""
        facts = edges_to_facts(edges)
        is_allowed = self.restriction.is_allowed_fact(facts)
        if self.targets.hold_out != "facts":
            is_allowed &= ~np.isin(facts[:, 1], self.targets.relations) | self.targets.is_in_calibration_scope(
                graph, edges
            )
        return is_allowed & self.type_filter.is_allowed(edges) if self.type_filter else is_allowed


class DiscoveryResult(NamedTuple):
    edges: np.ndarray
    """Sorted by descending confidence."""
    confidence: np.ndarray
    query_count: int
    eligible_query_count: int
    """The estimated number of queries in all groups. It equals `query_count` if all were run."""


class _ChunkResult(NamedTuple):
    edges: np.ndarray
    confidence: np.ndarray
    yield_Q: np.ndarray


def discover_facts(
    predictor: LinkPredictor,
    fact_filter: KnownFactFilter,
    request: SuggestionRequest,
    on_progress: Callable[[int, int], None] = lambda *_: None,
) -> DiscoveryResult:
    """Return the requested novel facts as forward edges, by their confidence from both ends.

    `on_progress` receives the number of queries run, and their expected total.
    """
    _warn_about_restricted_end(fact_filter.graph, request)
    pool = _search_queries(predictor, fact_filter, request, on_progress)
    max_per_entity = request.max_per_entity
    edges = np.zeros((0, 3), np.int32)
    confidence = np.zeros(0)
    selected = np.zeros(0, int)
    pending = np.arange(len(pool.edges))
    if max_per_entity:  # Once the usual answers reach the limit, any entity would otherwise fill the list.
        pending = pending[(pending < request.top) | _has_plausible_target(predictor, request.restriction, pool.edges)]
    while len(selected) < request.top and len(pending):
        relaxed_max = max_per_entity and 2 * max_per_entity + 2
        batch = pending[
            select_spread(pool.edges[pending], pool.confidence[pending], request.rescored_count, relaxed_max)
        ]
        edges = np.vstack([edges, to_forward_edges(edges_to_facts(pool.edges[batch]))])
        confidence = np.append(confidence, predictor.score_other_ends(pool.edges[batch], pool.confidence[batch]))
        selected = select_spread(edges, confidence, request.top, max_per_entity)
        entities, counts = np.unique(edges[selected, ::2], return_counts=True)
        is_open = ~np.isin(pool.edges[:, ::2], entities[counts >= (max_per_entity or math.inf)]).any(1)
        pending = np.setdiff1d(pending[is_open[pending]], batch, assume_unique=True)
    if len(selected) < request.top and request.cold_start_relations:
        log.warning(
            f"This model was trained with --hold-out {request.targets.hold_out}, so it suggests a target relation only "
            f"for {request.targets.hold_out} that have no fact of it. Use `ask` or `score` for the others."
        )
    return pool._replace(edges=edges[selected], confidence=confidence[selected])


def select_spread(edges: np.ndarray, score: np.ndarray, top: int, max_per_entity: int | None) -> np.ndarray:
    """Return the indices of the `top` edges by `score`, skipping one whose end is in `max_per_entity` better ones."""
    order = np.argsort(-score, kind="stable")
    if max_per_entity is None:
        return order[:top]
    count_N = np.zeros(edges[:, ::2].max(initial=0) + 1, int)
    selected = []
    for start in range(0, len(order), SPREAD_BLOCK_SIZE):
        block = order[start : start + SPREAD_BLOCK_SIZE]
        for index in block[count_N[edges[block, ::2]].max(1) < max_per_entity]:
            ends = edges[index, ::2]
            if count_N[ends].max() < max_per_entity:
                count_N[ends] += 1
                selected.append(index)
        if len(selected) >= top:
            break
    return np.array(selected[:top], int)


def _has_plausible_target(predictor: LinkPredictor, restriction: FactRestriction, edges: np.ndarray) -> np.ndarray:
    """Return whether each edge's target has the inverse relation, or would be queried for it, or is restricted."""
    graph = predictor.rule_evaluator.graph
    is_plausible = np.ones(len(edges), bool)
    for relation in np.unique(edges[:, 1]).tolist():
        if predictor.is_few_shot(relation) or restriction.restricts_answers(relation):
            continue
        rows = np.flatnonzero(edges[:, 1] == relation)
        entity_M, indices = np.unique(edges[rows, 2], return_inverse=True)
        inverse_M = np.full(len(entity_M), invert_relation(relation))
        count_M = graph.count_targets(entity_M, inverse_M)
        cardinality = predictor.candidate_generator.cardinality
        probability_M = cardinality.predict_probability(predictor.graph, entity_M, inverse_M, count_M)
        is_plausible[rows] = ((count_M > 0) | (probability_M >= MIN_RELATION_PROBABILITY))[indices]
    return is_plausible


def _warn_about_restricted_end(graph: Graph, request: SuggestionRequest) -> None:
    """Warn if the allowed entities occur only at the other end of the requested relations' facts."""
    restriction = request.restriction
    if restriction.allowed_N is None:
        return
    is_allowed_source = np.repeat(restriction.is_allowed_entity(np.arange(graph.num_entities)), np.diff(graph.offsets))
    incoming = encode_relation(request.relations, reverse=restriction.heads)
    at_other_end, at_restricted_end = (
        np.isin(relations, graph.relation[is_allowed_source]).any()
        for relations in (incoming, invert_relation(incoming))
    )
    if at_other_end and not at_restricted_end:
        log.warning(f"No candidate is the {restriction.end} of a fact of these relations. {restriction.other_end_hint}")


def _search_queries(
    predictor: LinkPredictor,
    fact_filter: KnownFactFilter,
    request: SuggestionRequest,
    on_progress: Callable[[int, int], None],
) -> DiscoveryResult:
    """Return the best novel edges by either end's confidence, running queries from the highest-yield groups first."""
    groups = build_query_groups(predictor, fact_filter, request)
    find_novel_edges = partial(_find_novel_edges, fact_filter, request)
    edges = np.zeros((0, 3), np.int32)
    confidence = np.zeros(0)
    query_count = 0
    while samples := _sample_round(groups, query_count, request.max_queries - query_count):
        queries = np.concatenate([sample for _, sample in samples])
        total_count = min(request.max_queries, sum(group.estimated_size for group in groups))
        chunks = [queries[indices] for indices in split_chunks(len(queries))]
        chunk_count = math.ceil((total_count - query_count) / CHUNK_SIZE)
        results = []
        for result in predictor.pool.map("suggest", predictor, find_novel_edges, chunks, chunk_count):
            results.append(result)
            query_count += len(result.yield_Q)
            on_progress(query_count, total_count)
        round_edges, round_confidence, yield_Q = map(np.concatenate, zip(*results, strict=True))
        edges, confidence = _select_top(
            np.vstack([edges, round_edges]), np.append(confidence, round_confidence), request.pool_size
        )
        sample_yields = np.split(yield_Q, np.cumsum([len(sample) for _, sample in samples[:-1]], dtype=int))
        for (group, _), yields in zip(samples, sample_yields, strict=True):
            group.update_yield(float(yields.mean()))
    _, first_indices = np.unique(pack_facts(edges_to_facts(edges)), return_index=True)  # Both ends may find an edge.
    distinct = np.sort(first_indices)
    eligible_query_count = sum(group.estimated_size for group in groups)
    return DiscoveryResult(edges[distinct], confidence[distinct], query_count, eligible_query_count)


def build_query_groups(
    predictor: LinkPredictor, fact_filter: KnownFactFilter, request: SuggestionRequest
) -> list[QueryGroup]:
    """Return two groups for each direction of each requested relation, sorted by descending size.

    Head queries are omitted where they would take much of the budget from tail queries, unless an end is restricted.
    """
    rng = np.random.default_rng(0)
    index = predictor.rule_evaluator.sources
    entity_N = rng.permutation(len(predictor.candidate_mask_N)).astype(np.int32)
    restriction = request.restriction
    allowed_entities = entity_N[restriction.is_allowed_entity(entity_N)]
    is_short_list = len(allowed_entities) * len(request.relations) <= MAX_FORCED_ENTITIES
    groups = []
    for relation in _list_directed_relations(predictor, request):
        sources = rng.permutation(index.edges[index.offsets[relation] : index.offsets[relation + 1], 0])
        other_sources = entity_N
        if is_restricted := restriction.restricts_answers(invert_relation(relation)):
            sources = sources[restriction.is_allowed_entity(sources)]
            other_sources = allowed_entities
        for entities, has_relation in ((sources, True), (other_sources, False)):
            if has_relation and relation in request.cold_start_relations:
                continue
            keep_implausible = has_relation or (is_restricted and is_short_list)
            compute_priority = partial(
                _compute_priority, predictor, fact_filter, relation, has_relation, keep_implausible
            )
            group = QueryGroup(relation, entities, compute_priority)
            is_few_shot = predictor.is_few_shot(relation)  # Its similarities are computed for all entities at once.
            group.score_entities(len(entities) if is_few_shot else SCORED_ENTITIES_PER_QUERY * INITIAL_SAMPLE_SIZE)
            groups.append(group)
    tail_groups = [group for group in groups if not decode_relation(group.relation)[1]]
    tail_query_count = sum(group.estimated_size for group in tail_groups)
    head_query_count = sum(group.estimated_size for group in groups) - tail_query_count
    head_budget = max(request.max_queries - tail_query_count, MAX_HEAD_QUERY_FRACTION * request.max_queries)
    if head_query_count > head_budget and restriction.allowed_N is None:
        groups = tail_groups
    return sorted(groups, key=lambda group: -group.estimated_size)


def _list_directed_relations(predictor: LinkPredictor, request: SuggestionRequest) -> list[int]:
    forward = encode_relation(request.relations).tolist()
    return forward + [
        invert_relation(relation)
        for relation in forward
        if not predictor.is_few_shot(relation) or request.restriction.allowed_N is not None
    ]


def _compute_priority(
    predictor: LinkPredictor,
    fact_filter: KnownFactFilter,
    relation: int,
    has_relation: bool,
    keep_implausible: bool,
    entity_N: np.ndarray,
) -> np.ndarray:
    is_valid = predictor.get_valid_entity_mask(relation)
    count_N = fact_filter.graph.count_targets(entity_N, np.full(len(entity_N), relation))
    is_member_N = (entity_N < len(is_valid)) & is_valid.take(entity_N, mode="clip") & ((count_N > 0) == has_relation)
    members = np.flatnonzero(is_member_N & ~np.isin(entity_N, fact_filter.excluded_entities))
    entity_M = entity_N[members]
    if predictor.few_shot and predictor.is_few_shot(relation):
        few_shot = predictor.few_shot.predictor
        priority_M = few_shot.get_task(relation).compute_source_similarity(few_shot.similarity)[entity_M]
        is_plausible_M = priority_M >= MIN_SOURCE_SIMILARITY
    else:
        cardinality = predictor.candidate_generator.cardinality
        relation_M = np.full(len(members), relation)
        probability_M = cardinality.predict_probability(predictor.graph, entity_M, relation_M, count_N[members])
        priority_M = probability_M * np.log1p(predictor.graph.get_degrees(entity_M))
        is_plausible_M = probability_M >= MIN_RELATION_PROBABILITY
    priority_N = np.full(len(entity_N), -np.inf)
    priority_N[members] = np.where(is_plausible_M | keep_implausible, priority_M, -np.inf)
    return priority_N


def _sample_round(groups: list[QueryGroup], query_count: int, max_count: int) -> list[tuple[QueryGroup, np.ndarray]]:
    """Return up to `max_count` queries by group: from every group in the first round, and later from the best."""
    round_size = max(MIN_ROUND_SIZE, int(ROUND_GROWTH * query_count))
    sample_size = round_size // GROUPS_PER_ROUND
    if not query_count:
        round_size = INITIAL_SAMPLE_SIZE * sum(len(group.sources) > 0 for group in groups) or MIN_ROUND_SIZE
        sample_size = INITIAL_SAMPLE_SIZE
    remaining_count = min(round_size, max_count)
    samples = []
    ranked_groups = sorted(groups, key=lambda group: (not len(group.sources), -group.expected_yield))
    while remaining_count and (ranked_groups := [group for group in ranked_groups if not group.is_exhausted]):
        for group in ranked_groups:
            if remaining_count and len(queries := group.pop_queries(min(sample_size, remaining_count))):
                samples.append((group, queries))
                remaining_count -= len(queries)
    return samples


def _find_novel_edges(
    fact_filter: KnownFactFilter, request: SuggestionRequest, predictor: LinkPredictor, queries: np.ndarray
) -> _ChunkResult:
    edges = []
    confidence = []
    yield_Q = np.zeros(len(queries))
    for batch, result in predictor.rank_queries(*queries.T):
        edges_C3 = result.features.edges_C3
        is_novel_C = fact_filter.is_novel(edges_C3) & request.is_allowed_edge(fact_filter.graph, edges_C3)
        edges.append(edges_C3[is_novel_C])
        confidence.append(result.confidence_C[is_novel_C])
        yield_Q[batch] = np.bincount(result.scores.query_C[is_novel_C], confidence[-1] ** 2, len(batch))
    return _ChunkResult(*_select_top(np.concatenate(edges), np.concatenate(confidence), request.pool_size), yield_Q)


def _select_top(edges: np.ndarray, confidence: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    indices = np.argsort(-confidence, kind="stable")[:top]
    return edges[indices], confidence[indices]
