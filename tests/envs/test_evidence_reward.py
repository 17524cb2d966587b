"""The evidence reward: the values of its terms, and what a policy learns from them."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from graphs import LEARNING_SETTINGS, fact_sets, make_graph, make_resolved_recipe
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import kgrl
import kgrl.envs
from kgrl.envs.evidence_reward import MIN_PRECISION_TERM, WEAK_PATH_TERM, EvidenceReward, Hits
from kgrl.errors import KgrlError
from kgrl.graph.csr import STOP, encode_relation
from kgrl.graph.paths import sample_paths
from kgrl.graph.queries import NONE, RELATION, SOURCE, EdgeMasking
from kgrl.graph.rules import PSEUDOCOUNT, RuleEvaluator, RuleIndex
from kgrl.nn.policy import PathPolicy
from kgrl.ranking.beam_search import BeamSearch
from kgrl.recipe import Recipe
from kgrl.trainers import CycDEConfig
from kgrl.trainers.pipeline import Pipeline

DISEASE_COUNT = 12
DRUG_COUNT = 180
NO_TERMS = dict.fromkeys(["good_path_weight", "precision_weight", "specificity_weight", "novelty_weight"], 0)


def read_typed_facts(facts):
    """Return a dataset in which each entity's type is its id without the number."""
    ids = sorted({entity for fact in facts for entity in fact[::2]})
    return kgrl.read(facts, entities={"id": ids, "type": [id_.rstrip("0123456789-") for id_ in ids]})


def make_drug_dataset():
    """Return a graph in which a drug's gene and its class both imply what it treats. The classes are hubs.

    Each drug also `mentions` every disease and as many papers, which is a rule below the base rate.
    """
    facts = []
    for drug in range(DRUG_COUNT):
        disease = drug % DISEASE_COUNT
        facts += [
            (f"drug{drug}", "treats", f"disease{disease}"),
            (f"drug{drug}", "binds", f"gene{drug}"),
            (f"gene{drug}", "causes", f"disease{disease}"),
            (f"drug{drug}", "belongs_to", f"class{disease}"),
            *((f"code{drug}-{index}", "codes", f"class{disease}") for index in range(4)),
        ]
    facts += [(f"class{disease}", "indicated_for", f"disease{disease}") for disease in range(DISEASE_COUNT)]
    facts += [("drug0", "binds", "gene0-1"), ("gene0-1", "causes", "disease0")]
    mentioned = [f"{kind}{index}" for kind in ("disease", "paper") for index in range(DISEASE_COUNT)]
    facts += [(f"drug{drug}", "mentions", entity) for drug in range(DRUG_COUNT) for entity in mentioned]
    dataset = read_typed_facts(facts)
    test_fact = dataset.entities.index("drug1"), dataset.relations.index("treats"), dataset.entities.index("disease0")
    return replace(dataset, test=np.array([test_fact], np.int32))


DATASET = make_drug_dataset()
GENE_PATH = [("binds", "gene0"), ("causes", "disease0")]
CLASS_PATH = [("belongs_to", "class0"), ("indicated_for", "disease0")]
MENTION_PATH = [("mentions", "disease0"), (None, "disease0")]


def encode_step(relation, entity):
    return encode_relation(DATASET.relations.index(relation)) if relation else STOP, DATASET.entities.index(entity)


def run_walks(paths, evidence):
    """Follow each of `paths` from drug0 on all training facts, and return their rewards and the graph."""
    options = {"data": DATASET, "max_hops": 2, "miss_weight": 0, "split": "test", "evidence": evidence}
    envs = gymnasium.make_vec("kgrl/KGWalk-v0", num_envs=len(paths), walks_per_question=len(paths), **options)
    query = DATASET.entities.index("drug0"), *encode_step("treats", "disease0")
    observation, _ = envs.reset(seed=0, options={"questions": [query]})
    for steps in zip(*paths, strict=True):
        actions = observation["actions"]
        pairs = list(zip(actions["relation"].tolist(), actions["entity"].tolist(), strict=True))
        starts = actions["offsets"][observation["state"]]
        indices = [pairs.index(encode_step(*step), start) - start for step, start in zip(steps, starts, strict=True)]
        observation, rewards, _, _, info = envs.step(np.array(indices))
    assert info["hit"].all()
    return rewards, envs.transition_model.graph


def test_environment_pays_1_for_every_hit_without_evidence():
    assert run_walks([GENE_PATH, CLASS_PATH, MENTION_PATH], None)[0].tolist() == [1, 1, 1]


def test_good_path_term_penalizes_rule_below_base_rate():
    rewards, _ = run_walks([GENE_PATH, MENTION_PATH], NO_TERMS | {"good_path_weight": 1})
    assert rewards == approx([1, WEAK_PATH_TERM])


def test_precision_term_is_whole_graph_precision_without_query_fact():
    (reward,), graph = run_walks([GENE_PATH], NO_TERMS | {"precision_weight": 1})

    def list_targets(entities, relation):
        return graph.get_targets(entities, np.full_like(entities, encode_step(relation, "drug0")[0]))

    entities = np.arange(graph.num_entities)
    drugs, genes = list_targets(entities, "binds")
    gene_indices, diseases = list_targets(genes, "causes")
    pairs = set(zip(drugs[gene_indices], diseases, strict=True))
    support = len(pairs & set(zip(*list_targets(entities, "treats"), strict=True)))
    precision = (support - 1) / (len(pairs) + PSEUDOCOUNT)
    assert reward == approx(MIN_PRECISION_TERM + (1 - MIN_PRECISION_TERM) * precision)


def test_specificity_term_penalizes_inner_hub_and_no_end():
    rewards, graph = run_walks([GENE_PATH, CLASS_PATH, MENTION_PATH], NO_TERMS | {"specificity_weight": 2})
    ratio = graph.num_edges / graph.num_entities / graph.get_degrees(np.array(DATASET.entities.index("class0")))
    assert ratio < 0.5
    assert rewards == approx([1, ratio**2, 1])


def test_novelty_term_divides_reward_among_distinct_paths_of_one_rule():
    other_gene_path = [("binds", "gene0-1"), ("causes", "disease0")]
    rewards, _ = run_walks([GENE_PATH, GENE_PATH, other_gene_path, CLASS_PATH], NO_TERMS | {"novelty_weight": 1})
    assert rewards == approx([0.5, 0.5, 0.5, 1])


@pytest.mark.parametrize(
    ("constraint", "expected"), [({"path_types": ["gene"]}, [1, 0.01, 0.01]), ({"path_max_degree": 5}, [1, 0.01, 1])]
)
def test_constraint_term_applies_without_evidence_weight(constraint, expected):
    rewards, _ = run_walks([GENE_PATH, CLASS_PATH, MENTION_PATH], {"evidence_weight": 0} | constraint)
    assert rewards == approx(expected)


def test_unknown_setting_or_type_is_refused_before_training():
    with pytest.raises(KgrlError, match='evidence has "max_hops"'):
        run_walks([GENE_PATH], {"max_hops": 1})
    with pytest.raises(KgrlError, match='Did you mean "gene"'):
        Pipeline(DATASET, recipe=Recipe.load().with_overrides({"path_types": "gnee"}))
    with pytest.raises(KgrlError, match="evidence must be a dict"):
        run_walks([GENE_PATH], True)
    with pytest.raises(KgrlError, match="replaces the evidence reward"):
        gymnasium.make("kgrl/KGWalk-v0", data=DATASET, evidence={}, reward_function=lambda walks: walks.hit)


@given(fact_sets, st.integers(0, 1000))
def test_reward_is_in_unit_interval_and_independent_of_other_queries(facts, seed):
    graph = make_graph(facts)
    rng = np.random.default_rng(seed)
    relation_count = graph.num_directed_relations
    edge_masking = EdgeMasking(np.full(relation_count, NONE), *np.zeros((2, relation_count)))
    rules = RuleIndex.mine_rules(graph, edge_masking, 3, rng)
    reward = EvidenceReward(make_resolved_recipe(evidence_weight=1), RuleEvaluator(graph, edge_masking), rules, None)
    queries = edge_masking.sample_queries(graph, 4, rng)
    query_index, steps = sample_paths(graph, queries.rows, 3, queries.seed)
    hits = Hits(query_index, queries.rows[query_index, SOURCE], queries.rows[query_index, RELATION], steps)
    rewards = reward.compute_reward(hits)
    assert ((rewards > 0) & (rewards <= 1)).all()
    is_first = query_index == 0
    assert reward.compute_reward(Hits(*(column[is_first] for column in hits))) == approx(rewards[is_first])


def make_symmetric_dataset(hub_type):
    """Return a graph with one rule through genes and an equal one through classes. Those of `hub_type` are hubs."""
    facts = [(f"drug{drug}", "treats", f"disease{drug % DISEASE_COUNT}") for drug in range(DRUG_COUNT)]
    for kind in ("gene", "class"):
        facts += [(f"drug{drug}", f"has_{kind}", f"{kind}{drug % DISEASE_COUNT}") for drug in range(DRUG_COUNT)]
        facts += [(f"{kind}{index}", f"{kind}_of", f"disease{index}") for index in range(DISEASE_COUNT)]
    facts += [(f"code{index}", "codes", f"{hub_type}{index % DISEASE_COUNT}") for index in range(4 * DRUG_COUNT)]
    return read_typed_facts(facts)


def list_learned_inner_types(dataset, **settings):
    """Train a policy, and return the type of the inner entity of its best walk for each held-out fact."""
    settings = LEARNING_SETTINGS | {"target_relations": ["treats"], "scorer_updates": 0, "epoch_updates": 12} | settings
    config = CycDEConfig().environment("kgrl/KGWalk-v0", env_config={"data": dataset}).training(**settings)
    algorithm = config.build_algo()
    while not algorithm.train()["done"]:
        pass
    inputs = algorithm.inputs
    policy = PathPolicy.from_config(inputs.recipe, inputs.dimensions, algorithm.best_policy_state)
    algorithm.stop()
    drugs, relations, diseases = inputs.validation_splits.reranker.T
    result = BeamSearch(policy, inputs.graph, inputs.recipe).search_paths(drugs, encode_relation(relations))
    first = np.flatnonzero(result.scores.compute_ranks() == 0)
    assert np.mean(result.scores.entity_C[first] == diseases) > 0.9
    return [dataset.entities.types[entity][0] for entity in result.steps_WH2[result.offsets[first], 0, 1]]


@pytest.mark.parametrize(("hub_type", "expected"), [("class", "gene"), ("gene", "class")])
def test_rl_learns_rule_that_avoids_hubs(ray_runtime, hub_type, expected):
    """With the mean loss, seq2seq keeps both rules, so RL decides."""
    settings = {"seq2seq_loss": "mean", "evidence_weight": 1, "specificity_weight": 2}
    types = list_learned_inner_types(make_symmetric_dataset(hub_type), **settings)
    assert types.count(expected) > 0.9 * len(types)


@pytest.mark.parametrize("expected", ["gene", "class"])
def test_policy_learns_rule_that_meets_path_constraint(ray_runtime, expected):
    types = list_learned_inner_types(make_symmetric_dataset("class"), path_types=[expected])
    assert types.count(expected) > 0.9 * len(types)
