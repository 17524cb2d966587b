"""The held-out split, and the edge masking rates that make training queries resemble held-out ones."""

from typing import NamedTuple

import numpy as np

from kgrl.data.dataset import NO_FACTS
from kgrl.graph.csr import (
    Graph,
    decode_relation,
    encode_relation,
    invert_relation,
    to_bidirectional_edges,
    to_forward_edges,
)
from kgrl.graph.packed_keys import pack_keys
from kgrl.graph.queries import SOURCE_MASK, TARGET_MASK, EdgeMasking
from kgrl.graph.segment_ops import find_segment_starts
from kgrl.graph.targets import NO_TARGETS, TARGET_QUERY_FRACTION, EdgeMixture, TargetRelations

HELD_OUT_FRACTION = 0.1
MAX_HELD_OUT_FACTS = 4000
"""Each relation's quota is `HELD_OUT_FRACTION` of its facts, reduced if the total would exceed this count."""
TARGET_HELD_OUT_FRACTION = 0.2
TARGET_HELD_OUT_FACTS = 1000
"""A target relation's quota is `TARGET_HELD_OUT_FRACTION` of its facts, until the total reaches this count."""
SHARED_REPORT_FRACTION = 0.3
"""With fewer held-out target facts than that, `report` has this fraction, and the other splits all have the rest."""
MIN_HELD_OUT_TARGET_FACTS = 30
"""Fewer held-out target facts give the ranking head too few examples, so other relations' facts supplement them."""
VALIDATION_SPLIT_SIZES = {
    "checkpoints": (0.1, 500),
    "report": (0.12, 1000),
    "calibration": (0.15, 1000),
    "trials": (0.25, 1000),
    "reranker": (1.0, 12_000),
}
"""Each split's (fraction of the held-out facts, maximum count). The last one takes the remainder."""
EQUIVALENCE_THRESHOLD = 0.8
"""Two relations are equivalent if, for this fraction of the facts of each, the other has the reversed fact."""
SPLIT_PAIR_FRACTIONS = (0.2, 0.6)
"""The bounds on the fraction of the sampled pairs of equivalent facts of which only one fact is held out."""
PRIOR_STRENGTH = 5
"""The pseudocount, in facts, with which each relation's mask rate is shrunk towards that of the whole graph."""


class DataSplit(NamedTuple):
    graph: Graph
    """The training graph."""
    edge_masking: EdgeMasking
    held_out: np.ndarray
    """The target facts of `valid` and `held_out_from_train`, shuffled, with those of each entity pair adjacent."""
    held_out_from_train: np.ndarray
    supplement: np.ndarray = NO_FACTS
    """Shuffled held-out facts of other relations, if `held_out` has fewer than `MIN_HELD_OUT_TARGET_FACTS`."""


class ValidationSplits(NamedTuple):
    """The held-out facts for each use. They are disjoint unless target facts are few, and `report` always is."""

    checkpoints: np.ndarray
    report: np.ndarray
    calibration: np.ndarray
    trials: np.ndarray
    reranker: np.ndarray
    supplement: np.ndarray = NO_FACTS
    """`DataSplit.supplement`: further facts for the reranker and the plausibility model."""

    @classmethod
    def from_facts(cls, facts: np.ndarray, targets: TargetRelations = NO_TARGETS) -> ValidationSplits:
        """Partition the shuffled `facts`, keeping those of each entity pair, or held-out entity, in one split."""
        group_starts = np.append(find_segment_starts(_get_group_ids(facts, targets)), len(facts))

        def split_facts(sizes: list[int]) -> list[np.ndarray]:
            return np.split(facts, group_starts[np.searchsorted(group_starts, np.cumsum(sizes).clip(max=len(facts)))])

        if targets.relations and len(facts) < TARGET_HELD_OUT_FACTS:
            report, shared = split_facts([int(SHARED_REPORT_FRACTION * len(facts))])
            return cls(shared, report, shared, shared, shared)
        sizes = [min(int(fraction * len(facts)), max_count) for fraction, max_count in VALIDATION_SPLIT_SIZES.values()]
        return cls(*split_facts(sizes)[:-1])


def split_dataset(
    train: np.ndarray,
    valid: np.ndarray,
    eligible: np.ndarray | None = None,
    num_relations: int = 0,
    targets: TargetRelations = NO_TARGETS,
) -> DataSplit:
    """Hold out `valid`, and facts of `train` where that is too few. The mask `eligible` restricts the latter.

    With `targets`, `held_out` has only their facts. The split depends only on these arguments, so that runs with
    different seeds or settings are comparable.
    """
    rng = np.random.default_rng(0)
    graph = Graph.from_facts(train, 0, num_relations)
    equivalent = detect_equivalent_relations(graph)
    if eligible is None:
        eligible = np.ones(len(train), bool)
    fact_count = np.bincount(train[:, 1], minlength=len(equivalent) // 2)
    if targets.hold_out == "facts":
        held_out_mask = _sample_facts(train, _compute_deficit(fact_count, valid, targets), equivalent, eligible, rng)
    else:
        quota = _compute_quota(fact_count, targets).sum()
        held_out_mask = _sample_entities(train, quota, equivalent, eligible, targets, rng)
    if held_out_mask.any():
        graph = Graph.from_facts(train[~held_out_mask], graph.num_entities, len(fact_count))
    all_held_out = np.concatenate([valid, train[held_out_mask]])
    held_out = all_held_out[targets.is_in_calibration_scope(graph, to_forward_edges(all_held_out))]
    supplement = NO_FACTS
    if targets.relations and len(held_out) < MIN_HELD_OUT_TARGET_FACTS:
        is_other = eligible & ~np.isin(train[:, 1], targets.relations)
        held_out_mask |= _sample_facts(
            train, _compute_deficit(fact_count, valid, NO_TARGETS), equivalent, is_other, rng
        )
        graph = Graph.from_facts(train[~held_out_mask], graph.num_entities, len(fact_count))
        all_held_out = np.concatenate([valid, train[held_out_mask]])
        supplement = _select_supplement(all_held_out, targets, rng)
    masking_facts = all_held_out if targets.hold_out == "facts" else np.concatenate([held_out, supplement])
    edge_masking = _estimate_masking(masking_facts, graph, equivalent)._replace(
        entity_mask=_build_entity_mask(graph, targets),
        edge_mixture=EdgeMixture.from_relations(graph, targets.relations, TARGET_QUERY_FRACTION),
    )
    order = np.argsort(rng.permutation(len(held_out))[_get_group_ids(held_out, targets)], kind="stable")
    return DataSplit(graph, edge_masking, held_out[order], train[held_out_mask], supplement)


def is_valid_sufficient(train: np.ndarray, valid: np.ndarray, targets: TargetRelations) -> bool:
    """Return whether `valid` has half of the quota of each target relation or, without targets, of the total quota."""
    quota = _compute_quota(np.bincount(train[:, 1], minlength=max(targets.relations, default=0) + 1), targets)
    surplus = 2 * np.bincount(valid[:, 1], minlength=len(quota))[: len(quota)] - quota
    min_surplus = surplus.min() if targets.relations else surplus.sum()
    return bool(min_surplus >= 0) and len(targets.select_facts(valid)) >= MIN_HELD_OUT_TARGET_FACTS


def detect_equivalent_relations(graph: Graph) -> np.ndarray:
    """Return each directed relation's equivalent: its own inverse, unless another reaches `EQUIVALENCE_THRESHOLD`."""
    num_relations = graph.num_directed_relations
    edges = graph.get_all_edges()
    edge_index, parallel_relation = graph.find_edges_between(edges[:, 0], edges[:, 2])
    relation = edges[edge_index, 1].astype(np.int64)
    is_opposite = relation % 2 != parallel_relation % 2
    keys, counts = np.unique(relation[is_opposite] * num_relations + parallel_relation[is_opposite], return_counts=True)
    first, second = np.divmod(keys, num_relations)
    edge_count = np.bincount(graph.relation, minlength=num_relations)
    overlap = counts / np.maximum(edge_count[first], edge_count[second])
    equivalent = invert_relation(np.arange(num_relations))
    matched: set[int] = set()
    for i in np.argsort(-overlap, kind="stable")[: np.count_nonzero(overlap >= EQUIVALENCE_THRESHOLD)]:
        a, b = first[i], second[i]
        if not matched & {a, b}:
            equivalent[[a, b, invert_relation(a), invert_relation(b)]] = b, a, invert_relation(b), invert_relation(a)
            matched |= {a, b, invert_relation(a), invert_relation(b)}
    return equivalent


def _select_supplement(held_out: np.ndarray, targets: TargetRelations, rng: np.random.Generator) -> np.ndarray:
    """Return a shuffled sample of the `held_out` facts whose entity pair has no held-out target fact."""
    pair_ids = _get_pair_ids(held_out)
    is_target_pair = np.isin(pair_ids, pair_ids[np.isin(held_out[:, 1], targets.relations)])
    return rng.permutation(held_out[~is_target_pair])[:MAX_HELD_OUT_FACTS]


def _compute_deficit(fact_count: np.ndarray, valid: np.ndarray, targets: TargetRelations) -> np.ndarray:
    """Return the number of training facts to hold out for each relation, in addition to those of `valid`."""
    quota = _compute_quota(fact_count, targets)
    valid_count = np.bincount(valid[:, 1], minlength=len(quota))[: len(quota)]
    return np.where((1 if targets.relations else 2) * valid_count < quota, quota - valid_count, 0)


def _compute_quota(fact_count: np.ndarray, targets: TargetRelations) -> np.ndarray:
    """Return the number of facts to hold out for each relation, given its `fact_count`."""

    def divide_total(fraction: float, max_total: int) -> np.ndarray:
        # Remainders carry over. Otherwise, in a large graph of small relations, every quota would round down to 0.
        max_quota = np.diff(weight.cumsum() * max_total // weight.sum(), prepend=0)
        return np.minimum(fraction * fact_count, max_quota).astype(int)

    if not targets.relations:
        weight = fact_count
        return divide_total(HELD_OUT_FRACTION, MAX_HELD_OUT_FACTS)
    weight = np.isin(np.arange(len(fact_count)), targets.relations)
    return np.maximum(
        divide_total(HELD_OUT_FRACTION, MAX_HELD_OUT_FACTS),
        divide_total(TARGET_HELD_OUT_FRACTION, TARGET_HELD_OUT_FACTS),
    )


def _sample_entities(
    facts: np.ndarray,
    quota: int,
    equivalent: np.ndarray,
    eligible: np.ndarray,
    targets: TargetRelations,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return a mask of all target facts of some entities, up to `quota` in total, and of their equivalent facts."""
    target_relations = encode_relation(np.array(targets.relations), reverse=targets.hold_out == "tails")
    edges = to_bidirectional_edges(facts)
    indices = np.flatnonzero(np.isin(edges[:, 1], target_relations))
    fact_index = indices % len(facts)
    entity = np.unique(edges[indices, 0], return_inverse=True)[1]
    fact_count = np.bincount(entity)
    order = rng.permutation(len(fact_count))
    order = order[((np.bincount(entity, eligible[fact_index]) == fact_count) & (fact_count <= quota))[order]]
    sampled = fact_index[np.isin(entity, order[fact_count[order].cumsum() <= quota])]
    group = _get_equivalence_groups(facts, equivalent)
    return np.isin(group, group[sampled]) & eligible


def _build_entity_mask(graph: Graph, targets: TargetRelations) -> np.ndarray | None:
    """Return `EdgeMasking.entity_mask`, with which a training query's entity lacks what a held-out one does."""
    if targets.hold_out == "facts":
        return None
    relation, is_reverse = decode_relation(np.arange(graph.num_directed_relations))
    entity_mask = np.where(is_reverse == (targets.hold_out == "tails"), SOURCE_MASK, TARGET_MASK)
    return entity_mask * np.isin(relation, targets.relations)


def _sample_facts(
    facts: np.ndarray, deficit: np.ndarray, equivalent: np.ndarray, eligible: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return a mask of the `facts` to hold out: about as many of each relation as its `deficit`.

    A fact would leak its equivalent, so most such pairs are held out whole. The others are split, more of them where
    the graph has many unpaired facts. From those the models learn how much a stored equivalent fact proves.
    """
    group = _get_equivalence_groups(facts, equivalent)
    # Either fact of an equivalent pair can be sampled, so each counts twice against the quota.
    weight = np.bincount(group)[group]
    priority = rng.random(len(facts))
    order = np.lexsort((priority, facts[:, 1]))
    order = order[eligible[order]]
    relation = facts[order, 1]
    cumulative_weight = np.cumsum(weight[order])
    relation_offset = (cumulative_weight - weight[order])[np.searchsorted(relation, relation)]
    is_sampled = np.isin(group, group[order[cumulative_weight - relation_offset <= deficit[relation]]])

    unpaired_count = np.bincount(facts[:, 1], weight == 1)
    split_fraction = (unpaired_count / deficit.clip(min=1)[: len(unpaired_count)]).clip(*SPLIT_PAIR_FRACTIONS)
    is_second = priority > np.bincount(group, priority)[group] / weight
    is_kept = is_second & (rng.random(len(facts)) < split_fraction[facts[:, 1]])
    return is_sampled & eligible & ~is_kept


def _get_group_ids(facts: np.ndarray, targets: TargetRelations) -> np.ndarray:
    """Return an ID for each fact, which those that must be in the same validation split share."""
    if targets.hold_out == "facts":
        return _get_pair_ids(facts)
    return np.unique(facts[:, 0 if targets.hold_out == "heads" else 2], return_inverse=True)[1]


def _get_pair_ids(facts: np.ndarray) -> np.ndarray:
    """Return an ID for the unordered entity pair of each fact."""
    return np.unique(pack_keys(*np.sort(facts[:, ::2], axis=1).T), return_inverse=True)[1]


def _get_equivalence_groups(facts: np.ndarray, equivalent: np.ndarray) -> np.ndarray:
    """Return an ID for each fact, which only its equivalent fact shares."""
    head, relation, tail = facts.astype(np.int64).T
    ascending_relation = np.where(head <= tail, encode_relation(relation), encode_relation(relation, reverse=True))
    canonical_relation = np.minimum(ascending_relation, equivalent[ascending_relation])
    return np.unique(_get_pair_ids(facts) * len(equivalent) + canonical_relation, return_inverse=True)[1]


def _estimate_masking(held_out: np.ndarray, graph: Graph, equivalent: np.ndarray) -> EdgeMasking:
    """Return rates that mask equivalent edges, and other direct edges, as often as the `held_out` facts lack them.

    Otherwise the policy learns shortcuts that exist for training facts but not for missing ones.
    """
    train_edges = graph.get_all_edges()
    held_out_edges = to_bidirectional_edges(held_out)
    held_out_edges = held_out_edges[held_out_edges[:, 1] < graph.num_directed_relations]
    train_size = np.maximum(np.bincount(train_edges[:, 1], minlength=len(equivalent)), 1)
    held_out_size = np.bincount(held_out_edges[:, 1], minlength=len(equivalent))
    train_counts = _count_direct_edges(train_edges, graph, equivalent)
    held_out_counts = _count_direct_edges(held_out_edges, graph, equivalent)
    rates = []
    for train_count, observed in zip(train_counts, held_out_counts, strict=True):
        expected = train_count / train_size * held_out_size
        overall_ratio = min(1, observed.sum() / expected.sum()) if expected.any() else 1
        rates.append(np.clip(1 - (observed + PRIOR_STRENGTH * overall_ratio) / (expected + PRIOR_STRENGTH), 0, 1))
    return EdgeMasking(equivalent, *rates)


def _count_direct_edges(edges: np.ndarray, graph: Graph, equivalent: np.ndarray) -> list[np.ndarray]:
    """Count by relation the `edges` that have their equivalent in `graph`, and those with another parallel edge."""
    index, parallel_relation = graph.find_edges_between(edges[:, 0], edges[:, 2])
    is_equivalent = parallel_relation == equivalent[edges[index, 1]]
    masks = is_equivalent, ~is_equivalent & (parallel_relation != edges[index, 1])
    return [np.bincount(edges[np.unique(index[mask]), 1], minlength=len(equivalent)) for mask in masks]
