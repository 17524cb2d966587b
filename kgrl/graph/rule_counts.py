"""Counts a rule's support and body groundings over the whole graph, exactly or from a sample.

A grounding is a distinct (source, target) pair that a simple path along the rule's body connects.
"""

import math
from typing import NamedTuple

import numpy as np

from kgrl.graph.csr import STOP, Graph, equal_range, invert_relation, lower_bound
from kgrl.graph.hashing import splitmix64
from kgrl.graph.rules import RuleEvaluator, hash_rules
from kgrl.kernels import kernel

BULK_EFFORT, FULL_EFFORT, SMALL_GRAPH_EFFORT = 1, 8, 40
"""Multiples of the work limits and `NUM_SAMPLES`: for many queries, for other uses, and on a small graph."""
MAX_WORK = 15_000
"""The edges that the enumeration of one rule may visit. A binary search counts as `SEARCH_WORK` of them."""
SEARCH_WORK = 8
LAST_HOP_EDGES_PER_WORK = 4
ESTIMATE_WORK = 2_000
"""An enumeration that is projected to need twice `MAX_WORK` may stop after this much, if its sample is sufficient."""
MIN_GROUNDINGS = 30
NUM_SAMPLES = 32
MIN_SOURCES = 16
MIN_SUPPORT = 30
"""An enumeration that covered fewer sources, or found less support, is not extrapolated if sampled pairs do better."""
MIN_SAMPLE_HITS = 4
MAX_SAMPLE_HITS = 100
"""Sampling ends at this many connected pairs, where its relative standard error is at most a tenth."""
MAX_SMALL_GRAPH_EDGES = 20_000
MAX_CACHED_RULES = 1_000_000
RANGE_CACHE_SIZE = 2**12
_GOLDEN_FRACTION = (5**0.5 - 1) / 2


class RuleCounts(NamedTuple):
    support: np.ndarray
    groundings: np.ndarray
    is_estimate: np.ndarray


class RuleCounter:
    """Counts rules in the graph of `evaluator`, and caches the results. A rule and its reverse have the same counts."""

    def __init__(self, evaluator: RuleEvaluator) -> None:
        self.evaluator = evaluator
        self._caches: dict[int, dict[int, list[int]]] = {}

    def count_rules(self, head_relation: np.ndarray, steps: np.ndarray, effort: int) -> RuleCounts:
        """Return the counts of each path's rule. They are exact unless that takes more work than `effort` allows."""
        graph = self.evaluator.graph
        sources = self.evaluator.sources
        if graph.num_edges <= MAX_SMALL_GRAPH_EDGES:
            effort = SMALL_GRAPH_EFFORT
        if len(self._caches.setdefault(effort, {})) > MAX_CACHED_RULES:
            self._caches[effort] = {}
        cache = self._caches[effort]
        head_P, body_PH = _orient_rules(head_relation.astype(np.int64), steps[:, :, 0], sources.sizes)
        keys = hash_rules(head_P, np.dstack([body_PH, body_PH])).tolist()
        order = np.lexsort(body_PH.T[::-1]).tolist()  # Rules with a common prefix read the same edges.
        if uncached := {keys[index]: index for index in order if keys[index] not in cache}:
            rules = list(uncached.values())
            counts = _count_rules(graph, sources.edges, sources.offsets, head_P[rules], body_PH[rules], effort)
            cache.update(zip(uncached, counts.tolist(), strict=True))
        support, groundings, is_estimate = np.array([cache[key] for key in keys], np.int64).reshape(-1, 3).T
        return RuleCounts(support, groundings, is_estimate > 0)


def _orient_rules(head_P: np.ndarray, body_PH: np.ndarray, source_count_R: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reverse the rules whose head has fewer sources than targets. More sources make a sample of them less skewed."""
    inverse_P = invert_relation(head_P)
    is_reversed_P = source_count_R[inverse_P] + inverse_P % 2 / 2 > source_count_R[head_P] + head_P % 2 / 2
    hop_PH = (body_PH != STOP).sum(1, keepdims=True) - 1 - np.arange(body_PH.shape[1])
    reversed_PH = np.where(hop_PH >= 0, invert_relation(np.take_along_axis(body_PH, hop_PH, 1)), STOP)
    body_PH = np.where(is_reversed_P[:, None], reversed_PH, body_PH).astype(np.int32)
    return np.where(is_reversed_P, inverse_P, head_P), body_PH


@kernel(nogil=True)
def _count_rules(
    graph: Graph, source_edges: np.ndarray, offsets: np.ndarray, heads: np.ndarray, bodies: np.ndarray, effort: int
) -> np.ndarray:
    """Return rows of (support, groundings, is estimate). `source_edges` and `offsets` index each relation's sources."""
    counts = np.zeros((len(heads), 3), np.int64)
    visit_HN = np.zeros((bodies.shape[1], len(graph.offsets) - 1), np.int64)
    stack_4H = np.zeros((4, bodies.shape[1] + 1), np.int64)
    range_cache = np.zeros((RANGE_CACHE_SIZE, 3), np.int64)
    stamp = 0
    for i, head in enumerate(heads):
        body = bodies[i, : np.count_nonzero(bodies[i] != STOP)]
        sources = source_edges[offsets[body[0]] : offsets[body[0] + 1], 0]
        totals = np.zeros(4, np.int64)  # The support, the groundings, the work, and the inexact steps.
        source_count = 0
        stride = _find_stride(len(sources))
        while source_count < len(sources):
            stamp += len(visit_HN) + 1
            source = np.int64(sources[(source_count + 1) * stride % len(sources)])
            if not _enumerate_groundings(
                graph, source, head, body, visit_HN, stamp, stack_4H, range_cache, totals, effort
            ):
                break
            source_count += 1
            is_sample_sufficient = source_count >= MIN_SOURCES and totals[1] >= MIN_GROUNDINGS
            is_support_noisy = 0 < totals[0] < MIN_SUPPORT
            is_too_large = totals[2] * len(sources) > 2 * MAX_WORK * effort * source_count
            if totals[2] >= ESTIMATE_WORK * effort and is_too_large and is_sample_sufficient and not is_support_noisy:
                break
        scale = len(sources) / max(source_count, 1)
        support, groundings = totals[0] * scale, totals[1] * scale
        if source_count < len(sources):
            last = invert_relation(body[-1])
            targets = source_edges[offsets[last] : offsets[last + 1], 0]
            if source_count < MIN_SOURCES:
                groundings = _sample_groundings(graph, sources, targets, body, stack_4H, effort) or groundings
            if source_count < MIN_SOURCES or totals[0] < MIN_SUPPORT:
                head_sources = source_edges[offsets[head] : offsets[head + 1], 0]
                support = _sample_support(graph, head_sources, head, body, stack_4H, effort) or support
        counts[i, 0] = round(support)
        counts[i, 1] = round(max(support, groundings))
        counts[i, 2] = source_count < len(sources) or totals[3] > 0
    return counts


@kernel(_nrt=False)
def _enumerate_groundings(
    graph: Graph,
    source: int,
    head: int,
    body: np.ndarray,
    visit_HN: np.ndarray,
    stamp: int,
    stack_4H: np.ndarray,
    range_cache: np.ndarray,
    totals: np.ndarray,
    effort: int,
) -> bool:
    """Add the groundings from `source` to `totals` by depth-first search. Return False if the work limit ended it.

    `visit_HN - stamp` counts the expansions of each entity at each hop. They are limited to one more than the hops
    that remain, which loses no simple path at the first two hops, and may lose some after those.
    """
    offsets, relations, targets = graph.offsets, graph.sorted_relation, graph.target_by_relation
    path, cursor, end = stack_4H[0], stack_4H[1], stack_4H[2]
    last_hop = len(body) - 1
    mark_N = visit_HN[last_hop]
    mark_N[source] = stamp
    path[0] = source
    cursor[0], end[0] = equal_range(offsets, relations, source, np.int64(body[0]))
    work = SEARCH_WORK
    grounding_count = hop = 0
    while hop >= 0 and totals[2] + work <= MAX_WORK * effort:
        if hop == last_hop:
            # The loop over the last hop's edges has no branch. The entities of `path` are unmarked again after it.
            for index in range(1, hop + 1):
                stack_4H[3, index] = mark_N[path[index]]
            for edge in range(np.uint64(cursor[hop]), np.uint64(end[hop])):
                grounding_count += mark_N[np.uint32(targets[edge])] != stamp
                mark_N[np.uint32(targets[edge])] = stamp
            is_exhausted = hop > 0
            for index in range(1, hop + 1):
                if mark_N[path[index]] != stack_4H[3, index]:
                    mark_N[path[index]] = stack_4H[3, index]
                    grounding_count -= 1
                    is_exhausted &= index == hop
            if is_exhausted:  # Another prefix would reach nothing new from this entity.
                visit_HN[hop - 1, path[hop]] = stamp + len(body)
            work += (end[hop] - cursor[hop]) // LAST_HOP_EDGES_PER_WORK
            hop -= 1
        elif cursor[hop] == end[hop]:
            hop -= 1
        else:
            entity = np.int64(targets[cursor[hop]])
            cursor[hop] += 1
            work += 1
            visit_count = max(visit_HN[hop, entity] - stamp, 0)
            if visit_count >= len(body) - hop:
                totals[3] += hop > 1 and visit_count < len(body)
            elif not _contains(path, 0, hop + 1, entity):
                visit_HN[hop, entity] = stamp + visit_count + 1
                hop += 1
                path[hop] = entity
                key = entity * len(graph.has_self_loop) + body[hop]  # Many sources reach the same entities.
                slot = (entity + 1021 * body[hop]) % RANGE_CACHE_SIZE
                if range_cache[slot, 0] != key:
                    range_cache[slot, 0] = key
                    range_cache[slot, 1], range_cache[slot, 2] = equal_range(
                        offsets, relations, entity, np.int64(body[hop])
                    )
                cursor[hop], end[hop] = range_cache[slot, 1], range_cache[slot, 2]
                work += SEARCH_WORK
    if grounding_count:
        fact_start, fact_end = equal_range(offsets, relations, source, head)
        for edge in range(fact_start, fact_end):
            totals[0] += mark_N[targets[edge]] == stamp and targets[edge] != source
        work += SEARCH_WORK + (fact_end - fact_start) // LAST_HOP_EDGES_PER_WORK
    totals[1] += grounding_count
    totals[2] += work
    return hop < 0


@kernel(_nrt=False)
def _sample_groundings(
    graph: Graph, sources: np.ndarray, targets: np.ndarray, body: np.ndarray, stack_4H: np.ndarray, effort: int
) -> float:
    """Estimate the groundings from random pairs of `sources` and `targets`. Return 0 if too few are connected."""
    hit_count = sample_count = 0
    while len(targets) and sample_count < NUM_SAMPLES * effort and hit_count < MAX_SAMPLE_HITS:
        source = np.int64(sources[splitmix64(sample_count, 1) % len(sources)])
        target = np.int64(targets[splitmix64(sample_count, 2) % len(targets)])
        hit_count += _is_connected(graph, source, target, body, stack_4H)
        sample_count += 1
    return hit_count / sample_count * len(sources) * len(targets) if hit_count >= MIN_SAMPLE_HITS else 0.0


@kernel(_nrt=False)
def _sample_support(
    graph: Graph, sources: np.ndarray, head: int, body: np.ndarray, stack_4H: np.ndarray, effort: int
) -> float:
    """Estimate the support from one random fact of each of a sample of `sources`, which have the relation `head`."""
    sample_count = min(NUM_SAMPLES * effort, 4 * len(sources))
    fact_count = 0
    stride = _find_stride(len(sources))
    for sample in range(sample_count):
        source = np.int64(sources[sample * stride % len(sources)])
        start, end = equal_range(graph.offsets, graph.sorted_relation, source, head)
        target = np.int64(graph.target_by_relation[start + splitmix64(sample, 3) % (end - start)])
        if _is_connected(graph, source, target, body, stack_4H):
            fact_count += end - start
    return fact_count * len(sources) / max(sample_count, 1)


@kernel(_nrt=False)
def _is_connected(graph: Graph, source: int, target: int, body: np.ndarray, stack_4H: np.ndarray) -> bool:
    """Return whether `MAX_WORK` finds a simple path along `body`. Each step extends the end that has fewer edges."""
    offsets, relations, targets = graph.offsets, graph.sorted_relation, graph.target_by_relation
    path, cursor, end, is_left = stack_4H[0], stack_4H[1], stack_4H[2], stack_4H[3]
    left, right = 0, len(body)  # The entities up to `left` and from `right` on are fixed.
    path[left], path[right] = source, target
    depth = 0
    for _ in range(MAX_WORK // SEARCH_WORK if source != target else 0):
        start, stop = equal_range(offsets, relations, path[left], np.int64(body[left]))
        if right - left == 1:
            edge = lower_bound(targets, start, stop, path[right])
            if edge < stop and targets[edge] == path[right]:
                return True
            cursor[depth], end[depth] = 0, 0
        else:
            inverse = equal_range(offsets, relations, path[right], np.int64(invert_relation(body[right - 1])))
            is_left[depth] = stop - start <= inverse[1] - inverse[0]
            cursor[depth], end[depth] = (start, stop) if is_left[depth] else inverse
        while True:
            if cursor[depth] < end[depth]:
                entity = np.int64(targets[cursor[depth]])
                cursor[depth] += 1
                if not (_contains(path, 0, left + 1, entity) or _contains(path, right, len(body) + 1, entity)):
                    break
            elif depth == 0:
                return False
            else:
                depth -= 1
                left -= is_left[depth]
                right += 1 - is_left[depth]
        left += is_left[depth]
        right -= 1 - is_left[depth]
        path[left if is_left[depth] else right] = entity
        depth += 1
    return False


@kernel(_nrt=False)
def _find_stride(count: int) -> int:
    """Return a stride whose multiples modulo `count` visit every index once, with each prefix evenly spread."""
    stride = int(count * _GOLDEN_FRACTION)
    while math.gcd(stride, count) > 1:
        stride += 1
    return stride


@kernel(_nrt=False)
def _contains(values: np.ndarray, start: int, end: int, value: int) -> bool:
    is_found = False
    for index in range(start, end):
        is_found |= values[index] == value
    return is_found
