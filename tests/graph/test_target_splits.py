"""The held-out facts, the training queries and the entity masks of a run with target relations."""

import numpy as np
import pytest
from graphs import ENTITY_COUNT, RELATION_COUNT, fact_sets, make_graph
from hypothesis import given
from hypothesis import strategies as st

from kgrl.data.dataset import NO_FACTS
from kgrl.graph.actions import States, enumerate_actions, sample_neighbors
from kgrl.graph.csr import STOP, Graph, edges_to_facts, to_bidirectional_edges
from kgrl.graph.paths import sample_paths
from kgrl.graph.queries import ALL, NONE, SOURCE_MASK, TARGET_MASK, EdgeMasking
from kgrl.graph.relation_prior import RelationPrior
from kgrl.graph.rules import RuleIndex
from kgrl.graph.splits import ValidationSplits, detect_equivalent_relations, split_dataset
from kgrl.graph.subgraph import SubgraphBatch
from kgrl.graph.targets import EdgeMixture, TargetRelations
from kgrl.nn.edge_sampler import EdgeSampler

RARE = 1
FACTS = np.unique(
    np.concatenate(
        [
            np.random.default_rng(0).integers([0, 0, 0], [2000, 1, 2000], (50_000, 3)),
            np.random.default_rng(1).integers([0, RARE, 200], [200, RARE + 1, 300], (500, 3)),
        ]
    ).astype(np.int32),
    axis=0,
)
RARE_FACTS = FACTS[FACTS[:, 1] == RARE]


def to_set(rows):
    return set(map(tuple, rows.tolist()))


@pytest.mark.parametrize("valid_count", [0, 10, 60])
def test_split_dataset_holds_out_fifth_of_small_target_and_nothing_else(valid_count):
    valid = np.concatenate([RARE_FACTS[:valid_count], FACTS[FACTS[:, 1] != RARE][:300]])
    train = np.array(sorted(to_set(FACTS) - to_set(valid)), np.int32)
    targets = TargetRelations((RARE,))
    split = split_dataset(train, valid, targets=targets)
    assert set(split.held_out[:, 1]) == set(split.held_out_from_train[:, 1]) == {RARE}
    assert len(split.held_out) == (len(RARE_FACTS) - valid_count) // 5
    assert split.graph.num_edges == 2 * (len(train) - len(split.held_out_from_train))
    splits = ValidationSplits.from_facts(split.held_out, targets)
    assert len(splits.calibration) > len(splits.report) >= 25
    assert to_set(splits.report) == to_set(split.held_out) - to_set(splits.reranker) - to_set(splits.checkpoints)


@pytest.mark.parametrize(("hold_out", "column"), [("heads", 0), ("tails", 2)])
def test_split_dataset_holds_out_all_target_facts_of_some_entities(hold_out, column):
    targets = TargetRelations((RARE,), hold_out)
    split = split_dataset(FACTS, NO_FACTS, targets=targets)
    assert to_set(split.held_out) == to_set(RARE_FACTS[np.isin(RARE_FACTS[:, column], split.held_out[:, column])])
    assert 0.17 < len(split.held_out) / len(RARE_FACTS) <= 0.2
    splits = ValidationSplits.from_facts(split.held_out, targets)
    assert set(splits.report[:, column]).isdisjoint(splits.reranker[:, column])
    rows = split.edge_masking.sample_queries(split.graph, 500, np.random.default_rng(0)).rows
    is_target = edges_to_facts(rows[:, :3])[:, 1] == RARE
    entity_mask = (rows[:, 3] - ALL) // SOURCE_MASK * SOURCE_MASK
    masked_entity = np.where(entity_mask == SOURCE_MASK, rows[:, 0], rows[:, 2])
    assert (entity_mask > 0).tolist() == is_target.tolist()
    assert (masked_entity == edges_to_facts(rows[:, :3])[:, column])[is_target].all()


def test_split_dataset_scores_only_heads_without_facts_of_symmetric_target():
    facts = np.unique(np.concatenate([FACTS, RARE_FACTS[:, ::-1]]), axis=0)
    split = split_dataset(facts, NO_FACTS, targets=TargetRelations((RARE,), "heads"))
    remaining = edges_to_facts(split.graph.get_all_edges())
    assert len(split.held_out_from_train) > len(split.held_out) > 100
    assert set(split.held_out[:, 0]).isdisjoint(remaining[remaining[:, 1] == RARE, 0])


def test_mine_rules_requires_two_distinct_target_facts():
    facts = [(0, 0, 1), (0, 1, 1), *((entity, 2, entity + 1) for entity in range(2, 100, 2))]
    graph = Graph.from_facts(np.array(facts, np.int32))
    mixture = EdgeMixture.from_relations(graph, (0,), 0.75)
    masking = EdgeMasking(detect_equivalent_relations(graph), *np.zeros((2, graph.num_directed_relations)))
    rules = RuleIndex.mine_rules(graph, masking._replace(edge_mixture=mixture), 1, np.random.default_rng(0))
    assert not len(rules.key)


def test_split_dataset_holds_out_no_entity_with_ineligible_fact():
    eligible = np.arange(len(FACTS)) % 5 > 0
    held_out = split_dataset(FACTS, NO_FACTS, eligible, targets=TargetRelations((RARE,), "heads")).held_out
    assert len(held_out)
    assert set(held_out[:, 0]).isdisjoint(FACTS[~eligible & (FACTS[:, 1] == RARE), 0])


def test_edge_mixture_gives_targets_their_probability():
    graph = Graph.from_facts(FACTS)
    edges = EdgeMixture.from_relations(graph, (RARE,), 0.75).sample_edges(graph, 4000, np.random.default_rng(0))
    assert graph.has_edges(edges).all()
    assert np.bincount(edges[:, 1])[3:] / len(edges) == pytest.approx([0.376, 0.376], abs=0.03)


def test_edge_sampler_weights_stratified_negatives_without_bias():
    graph = Graph.from_facts(FACTS)
    sampler = EdgeSampler(graph, 8, 64, 0.5).with_targets(EdgeMixture.from_relations(graph, (RARE,), 0.75))
    rng = np.random.default_rng(0)
    weight_N = np.zeros(graph.num_entities)
    for _ in range(200):
        softmax = sampler.sample_batch(rng).softmax
        assert (np.diff(softmax.entity_C) > 0).all()
        weight_N[softmax.entity_C.numpy()] += softmax.log_weight_C.exp().numpy() / 200
    assert weight_N[sampler.stratum].mean() == pytest.approx(1)
    assert np.delete(weight_N, sampler.stratum).mean() == pytest.approx(1, abs=0.03)


@given(fact_sets, st.data(), st.sampled_from([SOURCE_MASK, TARGET_MASK]))
def test_entity_mask_equals_removal_of_entity_facts(facts, data, entity_mask):
    edges = to_bidirectional_edges(facts)
    source, relation, target = data.draw(st.sampled_from(edges.tolist()))
    extra_mask = data.draw(st.sampled_from([NONE, ALL, *range(1, 2 * RELATION_COUNT + 1)]))
    is_at_entity = edges[:, 0] == source if entity_mask == SOURCE_MASK else edges[:, 2] == target
    is_masked = is_at_entity & np.isin(edges[:, 1], [relation, extra_mask])
    is_masked |= (extra_mask == ALL) & (edges[:, 0] == source) & (edges[:, 2] == target)
    graph = make_graph(facts)
    reduced_graph = make_graph(facts[~is_masked.reshape(2, -1).any(0)])
    rows = np.array([[source, relation, target, extra_mask + entity_mask]], np.int32)
    entity_N = np.arange(ENTITY_COUNT, dtype=np.int32)
    zero_N = np.zeros(ENTITY_COUNT, np.int64)

    offsets, *actions, _ = enumerate_actions(graph, rows, States(zero_N, zero_N, entity_N, entity_N), False, 0, 1, 1000)
    action_edges = np.column_stack([np.repeat(entity_N, np.diff(offsets)), *actions])
    assert to_set(action_edges[action_edges[:, 1] != STOP]) == to_set(reduced_graph.get_all_edges())

    for path in sample_paths(graph, rows, 3, 1)[1]:
        path_edges = np.column_stack([np.append(source, path[:-1, 1]), path])
        assert reduced_graph.has_edges(path_edges[path[:, 0] != STOP]).all()

    relation_count = graph.num_directed_relations
    no_weights = np.zeros(relation_count + 1, np.int64), np.zeros(0, np.int32), np.zeros(0, np.float32)
    prior = RelationPrior(np.ones(relation_count, np.float32), *no_weights)

    def describe_inputs(graph, rows):
        batch = SubgraphBatch.build(graph, prior, rows, ENTITY_COUNT, zero_N, entity_N)
        receiver_M, relation_M, sender_M = batch.edges_M3.T
        counts = batch.relation_counts_P3
        return (
            sample_neighbors(graph, rows, zero_N[:2], rows[0, [0, 2]], 2, 1)[1].tolist(),
            dict(zip(batch.entity_N.tolist(), batch.weight_N.tolist(), strict=True)),
            to_set(np.column_stack([batch.entity_N[receiver_M], relation_M, batch.entity_N[sender_M]])),
            [counts[counts[:, 0] == profile, 1:].tolist() for profile in batch.profile_N],
        )

    unmasked_rows = np.array([[source, relation, target, NONE]], np.int32)
    assert describe_inputs(graph, rows) == describe_inputs(reduced_graph, unmasked_rows)
