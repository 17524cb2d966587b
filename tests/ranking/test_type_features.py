"""Entity types as evidence: their features, and a model that needs them."""

import math
import pickle

import numpy as np
import pytest
from graphs import SMOKE_SETTINGS, write_dataset_directory
from hypothesis import given
from hypothesis import strategies as st

import kgrl
from kgrl.base_models.registry import build_feature_schema
from kgrl.graph.csr import Graph, encode_relation, invert_relation, to_bidirectional_edges
from kgrl.ranking.features import CandidateBatch
from kgrl.ranking.type_features import PSEUDOCOUNT, EntityTypes, TypeStatistics

OPTION_COUNT = 4
SOURCE_COUNT = 400
TEST_COUNT = 60
IDS = list("abcdef")


def compute_features(dataset, source, relation):
    """Return the features of every entity as an answer to one query."""
    statistics = TypeStatistics.from_graph(Graph.from_facts(dataset.train), EntityTypes.from_dataset(dataset))
    entity_C = np.arange(len(dataset.entities))
    batch = CandidateBatch(np.array([source]), np.array([relation]), np.zeros_like(entity_C), entity_C)
    return statistics.compute_features(batch)


@given(
    st.lists(st.tuples(st.sampled_from(IDS), st.sampled_from("rs"), st.sampled_from(IDS)), min_size=1, max_size=15),
    st.lists(st.sets(st.sampled_from("XYZ")).map(sorted), min_size=len(IDS), max_size=len(IDS)),
    st.data(),
)
def test_type_features_match_a_plain_count(facts, type_lists, data):
    dataset = kgrl.read(facts, entities={"id": IDS, "name": IDS, "type": type_lists})
    types = [types or ("",) for types in dataset.entities.types]
    edges = to_bidirectional_edges(dataset.train).tolist()
    source = data.draw(st.integers(0, len(IDS) - 1))
    relation = data.draw(st.sampled_from(edges))[1]
    pairs = [(types[s], types[t]) for s, r, t in edges if r == relation]
    graph_types = [types[entity] for entity in {edge[0] for edge in edges}]
    size = len(pairs) + 1
    source_count = sum(source_types == types[source] for source_types, _ in pairs)
    features = compute_features(dataset, source, relation)
    for entity, answer_types in enumerate(types):
        counts = [sum(name in target_types for _, target_types in pairs) + PSEUDOCOUNT for name in answer_types]
        fractions = [max(sum(name in each for each in graph_types), 1) / len(graph_types) for name in answer_types]
        lifts = [count / (size * fraction + PSEUDOCOUNT) for count, fraction in zip(counts, fractions, strict=True)]
        prior = (sum(target_types == answer_types for _, target_types in pairs) + PSEUDOCOUNT) / size
        expected = {
            "type_share": max(counts) / size,
            "type_lift_max": max(lifts),
            "type_lift_min": min(lifts),
            "type_pair": (pairs.count((types[source], answer_types)) + prior) / (source_count + 1),
            "type_source_share": (source_count + PSEUDOCOUNT) / size,
        }
        assert {name: math.exp(values[entity]) for name, values in features.items()} == pytest.approx(expected)


def test_type_features_do_not_reveal_rdf_type_facts():
    dataset = kgrl.read([("a", "rdf:type", "Drug"), ("b", "rdf:type", "Disease"), ("a", "treats", "b")])
    type_relation, treats = (encode_relation(dataset.relations.index(id_)) for id_ in ("rdf:type", "treats"))
    for relation in (type_relation, invert_relation(type_relation)):
        assert not np.any(list(compute_features(dataset, 0, relation).values()))
    assert compute_features(dataset, 0, treats)["type_share"].argmax() == dataset.entities.index("b")


@pytest.fixture(scope="module")
def typed_dataset_directory(tmp_path_factory):
    """Each drug is `tested_on` a few entities that have no other edge, and `treats` the one that is a disease."""
    rng = np.random.default_rng(0)
    train, test, entities = [], [], [("id", "type")]
    for index in range(SOURCE_COUNT):
        drug = f"drug{index}"
        options = [f"thing{index}-{option}" for option in rng.permutation(OPTION_COUNT)]
        train += [(drug, "tested_on", option) for option in options]
        (test if index < TEST_COUNT else train).append((drug, "treats", options[0]))
        entities += [(drug, "Drug"), (options[0], "Disease"), *((option, "Gene") for option in options[1:])]
    directory = tmp_path_factory.mktemp("data") / "typed"
    valid = [fact for fact in train if fact[1] == "treats"][:150]
    train = sorted(set(train) - set(valid))
    return write_dataset_directory(directory, train=train, valid=valid, test=test, entities=entities)


@pytest.mark.slow
def test_types_rank_answers_that_the_graph_cannot_distinguish(ray_runtime, typed_dataset_directory, tmp_path):
    settings = SMOKE_SETTINGS | {"judge_facts": "auto"}
    untyped = kgrl.train(typed_dataset_directory, settings=settings, layout=kgrl.Layout(type_column="none"))
    kgrl.train(typed_dataset_directory, tmp_path / "model", settings=settings)
    typed = kgrl.load(tmp_path / "model")
    untyped_mrr, typed_mrr = (model.evaluate()["tail"]["mrr"] for model in (untyped, typed))
    print(f"tail MRR: {untyped_mrr:.3f} without types, {typed_mrr:.3f} with them")
    assert untyped_mrr < 0.7  # A random order of the options scores 0.52.
    assert typed_mrr > 0.95
    assert untyped.bundle.feature_schema == build_feature_schema()

    first, *others = typed.ask("drug0", "treats").answers[:OPTION_COUNT]
    assert first.types == ("Disease",)
    assert first.confidence > 5 * max(answer.confidence for answer in others)

    gene = next(answer.entity for answer in others if answer.entity.startswith("thing0-"))
    retyped = typed.add(entities={"id": [first.entity, gene], "type": ["Gene", "Disease"]})
    assert retyped.ask("drug0", "treats").answers[0].entity == gene

    generator = typed.predictor.candidate_generator
    query = np.array([0]), np.array([encode_relation(typed.dataset.relations.index("treats"))])
    unpickled_features = pickle.loads(pickle.dumps(generator)).generate_candidates(*query).features_CF
    assert np.array_equal(unpickled_features, generator.generate_candidates(*query).features_CF)
