"""Mining and evaluation of path rules, and demonstrations sampled by rule confidence.

A rule's body is the sequence of relations along a path. Its head is the directed relation that the body implies.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from kgrl.graph.csr import STOP, Graph, RelationIndex, equal_range, invert_relation, lower_bound
from kgrl.graph.hashing import splitmix64
from kgrl.graph.path_filter import PathFilter
from kgrl.graph.paths import is_valid_path, sample_paths
from kgrl.graph.queries import EXTRA_MASK, RELATION, SOURCE, EdgeMasking, QueryBatch
from kgrl.graph.segment_ops import segment_smallest_k
from kgrl.kernels import kernel

NUM_MINING_QUERIES = 40_000
MAX_RULES = 100_000
NUM_RULE_SAMPLES = 300
MAX_SUPPORT = 30
"""A rule's body is sampled `NUM_RULE_SAMPLES` times, or until its support reaches this value."""
PSEUDOCOUNT = 5
"""Added to the grounding count, so that a rule with one correct grounding does not have a confidence of 1."""
UNKNOWN_CONFIDENCE = 0.01
FEW_SHOT_BASE_RATE = 0.1
"""The base rate assumed for a few-shot relation, whose support set is too small to estimate one."""


class RuleStatistics(NamedTuple):
    """For each rule, the number of distinct sampled body `groundings`, of which `support` are facts of its head."""

    support: np.ndarray
    groundings: np.ndarray

    @property
    def confidence(self) -> np.ndarray:
        return self.support / (self.groundings + PSEUDOCOUNT)


class RuleEvaluator:
    """Samples the statistics of any rule by grounding its body from sources of its head relation.

    They rank paths and are reranker features. Users see the whole-graph counts of `RuleCounter` instead.
    """

    def __init__(self, graph: Graph, edge_masking: EdgeMasking) -> None:
        self.graph = graph
        self._cache: dict[int, list[int]] = {}
        self.trained_relation_count = len(edge_masking.equivalent_relation)
        self.edge_masking = edge_masking.pad_relations(graph.num_directed_relations)

    @cached_property
    def sources(self) -> RelationIndex:
        return RelationIndex(*_index_sources(self.graph))

    @cached_property
    def _start_queries(self) -> tuple[np.ndarray, set[int]]:
        """A query for each of `sources`, and the relations whose rows `_fill_start_queries` has filled."""
        return np.zeros((len(self.sources.edges), 4), np.int32), set()

    @cached_property
    def base_rate(self) -> np.ndarray:
        """For each directed relation, the fraction of all pairs of its sources and its targets that are facts."""
        source_count = self.sources.sizes
        pair_count = source_count * source_count[invert_relation(np.arange(len(source_count)))]
        base_rate = np.bincount(self.graph.relation, minlength=len(pair_count)) / pair_count.clip(min=1)
        base_rate[self.trained_relation_count :] = FEW_SHOT_BASE_RATE
        return base_rate

    def evaluate_rules(self, head_relation: np.ndarray, steps: np.ndarray) -> RuleStatistics:
        """Return the statistics of each path's rule. They depend only on the rule, and are cached."""
        if len(self._cache) > MAX_RULES:
            self._cache = {}
        cache = self._cache
        key_P = hash_rules(head_relation, steps)
        keys = key_P.tolist()
        if uncached := {key: index for index, key in enumerate(keys) if key not in cache}:
            rules = list(uncached.values())
            heads = head_relation[rules].astype(np.int64)
            counts = _count_support(
                self.graph, self._fill_start_queries(heads), self.sources.offsets, heads, steps[rules], key_P[rules]
            )
            cache.update(zip(uncached, np.column_stack(counts).tolist(), strict=True))
        return RuleStatistics(*np.array([cache[key] for key in keys], np.int32).reshape(-1, 2).T.copy())

    def _fill_start_queries(self, relations: np.ndarray) -> np.ndarray:
        """Return the start queries, valid for `relations`. Filling all rows would delay a model's first query."""
        queries, filled_relations = self._start_queries
        for relation in set(relations.tolist()) - filled_relations:
            start, end = self.sources.offsets[relation : relation + 2].tolist()
            rng = np.random.Generator(np.random.PCG64(0).advance(start))
            queries[start:end] = self.edge_masking.make_queries(self.sources.edges[start:end], rng).rows
            filled_relations.add(relation)
        return queries


class RuleIndex(NamedTuple):
    """The statistics of the mined rules."""

    key: np.ndarray
    """The sorted results of `hash_rules`."""
    support: np.ndarray
    groundings: np.ndarray

    @classmethod
    def mine_rules(cls, graph: Graph, edge_masking: EdgeMasking, max_hops: int, rng: np.random.Generator) -> RuleIndex:
        """Collect and evaluate the rules that cover at least two sampled facts."""
        sample_size = min(graph.num_edges, NUM_MINING_QUERIES)
        if edge_masking.edge_mixture.pools:  # The mixture samples with replacement.
            edges = np.unique(edge_masking.edge_mixture.sample_edges(graph, sample_size, rng), axis=0)
        else:
            edges = graph.get_edges(rng.choice(graph.num_edges, sample_size, replace=False))
        queries = edge_masking.make_queries(edges, rng)
        query_index, steps = sample_paths(graph, queries.rows, max_hops, queries.seed)
        head_relation = queries.rows[query_index, RELATION]
        path_keys = hash_rules(head_relation, steps)
        _, distinct_paths = np.unique(path_keys ^ query_index, return_index=True)  # One for each rule and fact.
        keys, first_index, fact_count = np.unique(path_keys[distinct_paths], return_index=True, return_counts=True)
        rule_count = min(MAX_RULES, np.count_nonzero(fact_count > 1))
        selected = np.sort(np.argsort(-fact_count, kind="stable")[:rule_count])
        examples = distinct_paths[first_index[selected]]
        statistics = RuleEvaluator(graph, edge_masking).evaluate_rules(head_relation[examples], steps[examples])
        return cls(keys[selected], *statistics)

    def get_statistics(self, head_relation: np.ndarray, steps: np.ndarray) -> RuleStatistics:
        """Look up the statistics of each path's rule. They are 0 for a rule that was not mined."""
        if not len(self.key):
            return RuleStatistics(*np.zeros((2, len(steps)), np.int32))
        keys = hash_rules(head_relation, steps)
        index = np.searchsorted(self.key, keys).clip(max=len(self.key) - 1)
        is_mined = self.key[index] == keys
        return RuleStatistics(np.where(is_mined, self.support[index], 0), np.where(is_mined, self.groundings[index], 0))

    def sample_demonstrations(
        self, graph: Graph, queries: QueryBatch, max_hops: int, count: int, path_filter: PathFilter | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample up to `count` paths per query, weighted by squared rule confidence. Return (query index, steps).

        A query gets paths that `path_filter` refuses only if no other is found.
        """
        query_index, steps = sample_paths(graph, queries.rows, max_hops, queries.seed)
        if path_filter:
            is_allowed = path_filter.is_allowed(steps)
            is_kept = is_allowed | ~np.isin(query_index, query_index[is_allowed])
            query_index, steps = query_index[is_kept], steps[is_kept]
        confidence = self.get_statistics(queries.rows[query_index, RELATION], steps).confidence + UNKNOWN_CONFIDENCE
        gumbel_noise = np.random.default_rng(queries.seed).gumbel(size=len(query_index))
        selected = segment_smallest_k(-2 * np.log(confidence) - gumbel_noise, query_index, count)
        return query_index[selected], steps[selected]


@kernel
def hash_rules(head_relation: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Hash the relations of each path in `steps` together with its `head_relation`, which may be any integer."""
    keys = head_relation.astype(np.int64)
    for i in range(len(steps)):
        for hop in range(steps.shape[1]):
            keys[i] = splitmix64(keys[i], steps[i, hop, 0])
    return keys


@kernel
def _index_sources(graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    """Return the fields of `RelationIndex.from_graph(graph, unique_sources=True)` by a counting sort."""
    relations = graph.sorted_relation
    cursor_R = np.zeros(len(graph.has_self_loop) + 1, np.int64)
    for source in range(len(graph.offsets) - 1):
        for edge in range(graph.offsets[source], graph.offsets[source + 1]):
            cursor_R[relations[edge] + 1] += edge == graph.offsets[source] or relations[edge] != relations[edge - 1]
    offsets = np.cumsum(cursor_R)
    cursor_R[:] = offsets
    edges = np.empty((offsets[-1], 3), np.int32)
    for source in range(len(graph.offsets) - 1):
        for edge in range(graph.offsets[source], graph.offsets[source + 1]):
            if edge == graph.offsets[source] or relations[edge] != relations[edge - 1]:
                row = edges[cursor_R[relations[edge]]]
                row[0], row[1], row[2] = source, relations[edge], graph.target_by_relation[edge]
                cursor_R[relations[edge]] += 1
    return edges, offsets


@kernel(nogil=True)
def _count_support(
    graph: Graph, queries: np.ndarray, offsets: np.ndarray, heads: np.ndarray, steps: np.ndarray, keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each rule's (support, groundings), starting from `queries[offsets[r]:offsets[r + 1]]` for head `r`.

    A (source, target) pair counts once however often it is sampled, and a path that uses the predicted fact does not.
    """
    edge_offsets, targets = graph.offsets, graph.target_by_relation
    support = np.zeros(len(steps), np.int32)
    groundings = np.zeros(len(steps), np.int32)
    cached_key = np.zeros(1 << 14, np.int64)  # A direct-mapped cache of the groundings counted so far.
    cached_rule = np.full(1 << 14, -1)
    for i, head in enumerate(heads):
        path = steps[i].copy()
        length = np.count_nonzero(path[:, 0] != STOP)
        random_state = keys[i]
        for _ in range(NUM_RULE_SAMPLES if offsets[head + 1] > offsets[head] else 0):
            random_state = splitmix64(random_state, 0)
            row = offsets[head] + random_state % (offsets[head + 1] - offsets[head])
            source = np.int64(queries[row, SOURCE])
            target = _ground_rule(edge_offsets, graph.sorted_relation, targets, source, path, length, random_state)
            query = (source, np.int64(head), target, np.int64(queries[row, EXTRA_MASK]))
            grounding_key = splitmix64(splitmix64(keys[i], source), target)
            slot = grounding_key % len(cached_key)
            is_duplicate = cached_key[slot] == grounding_key and cached_rule[slot] == i
            if target < 0 or is_duplicate or not is_valid_path(query, path, length):
                continue
            cached_key[slot] = grounding_key
            cached_rule[slot] = i
            low, high = equal_range(edge_offsets, graph.sorted_relation, source, query[RELATION])
            edge = lower_bound(targets, low, high, target)
            if edge < high and targets[edge] == target:
                support[i] += 1
            groundings[i] += 1
            if support[i] == MAX_SUPPORT:
                break
    return support, groundings


@kernel(_nrt=False)
def _ground_rule(
    offsets: np.ndarray, relations: np.ndarray, targets: np.ndarray, node: int, path: np.ndarray, length: int, seed: int
) -> int:
    """Fill the entities of `path` by a random walk from `node` along its relations. Return the last, or -1 if none."""
    for hop in range(length):
        low, high = equal_range(offsets, relations, node, np.int64(path[hop, 0]))
        if low == high:
            return -1
        node = np.int64(targets[low + splitmix64(seed, hop + 1) % (high - low)])  # type: ignore[assignment]
        path[hop, 1] = node
    return node
