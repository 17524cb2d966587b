"""Small graphs with known ground truth, and settings that train on them in seconds."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from kgrl.data.dataset import build_dataset
from kgrl.data.raw_graph import FactColumns
from kgrl.graph.csr import Graph, to_bidirectional_edges
from kgrl.graph.queries import ALL, NONE, QueryBatch
from kgrl.model import Model
from kgrl.nn.policy import PathPolicy
from kgrl.nn.tensor_utils import to_arrays
from kgrl.recipe import Recipe

EXTERNAL_DATA_DIRECTORY = Path(__file__).parents[2] / "shared"

SMOKE_SETTINGS = {
    "text_model": "none",
    "width": 16,
    "layers": 1,
    "max_hops": 2,
    "beam_width": 16,
    "scorer_width": 16,
    "scorer_updates": 20,
    "surveyor_updates": 10,
    "vicinity_size": 16,
    "judge_facts": 14,
    "questions_per_update": 64,
    "walks_per_question": 8,
    "epochs": 8,
    "cycle_length": 4,
    "epoch_updates": 3,
}
LEARNING_SETTINGS = SMOKE_SETTINGS | {
    "epoch_updates": 20,
    "learning_rate": 0.01,
    "surveyor_updates": 100,
    "judge_facts": "auto",
}
CONVERGENCE_SETTINGS = LEARNING_SETTINGS | {"entity_learning_rate": 0.01}
"""Settings with which the policy's MRR does not depend on the seed, in either recipe.

At the default `entity_learning_rate` of 0.1, `paper` scores from 0.90 to 1.
"""


def make_resolved_recipe(source="default", **settings):
    """Return the recipe `source` with `settings`, and with fixed sizes in place of those that depend on a graph."""
    sizes = {"max_hops": 3, "beam_width": 64, "scorer_width": 16, "vicinity_size": 32, "surveyor_layers": 4}
    return Recipe.load(source).with_overrides(settings).resolve(sizes | {"raw_entity_weight": 0.5})


def evaluate_policy_mrr(model):
    return model.evaluate()["alone"]["walker"]["tail"]["mrr"]


def reset_policy(model):
    """Return a copy of `model` whose policy has its initial weights. The other base models stay trained."""
    bundle = model.bundle
    initial_weights = to_arrays(PathPolicy.from_config(bundle.recipe, bundle.dimensions).state_dict())
    initial_weights["text_RT"] = bundle.components["policy"]["text_RT"]  # These embeddings are an input, not learned.
    return Model(replace(bundle, components=bundle.components | {"policy": initial_weights}))


def assert_policy_learned(model, min_mrr=0.95):
    """Assert that the policy's own tail MRR exceeds `min_mrr`, and that an untrained policy's is below half of it.

    The ensemble's MRR cannot show this, because the other base models find the synthetic rule without the policy.
    """
    trained_mrr = evaluate_policy_mrr(model)
    untrained_mrr = evaluate_policy_mrr(reset_policy(model))
    assert trained_mrr > min_mrr, f"the policy's MRR is {trained_mrr:.3f}, expected above {min_mrr}"
    assert untrained_mrr < min_mrr / 2, f"an untrained policy's MRR is {untrained_mrr:.3f}"


def format_overrides(settings):
    """Return `settings` as `--set` command-line arguments."""
    return [argument for key, value in settings.items() for argument in ("--set", f"{key}={value}")]


def make_dataset(train, valid=(), test=()):
    splits = (FactColumns(*map(list, zip(*facts, strict=True))) for facts in (train, valid, test))
    return build_dataset(*splits, {}, {})


def make_synthetic_facts():
    """Return (train, test) facts with the rule `lives_in, lies_in => citizen_of`. `knows` and `visited` are noise."""
    rng = np.random.default_rng(0)
    train = [(f"city{i}", "lies_in", f"country{i % 20}") for i in range(60)]
    test = []
    for i in range(300):
        person = f"person{i}"
        city = rng.integers(60)
        train += [
            (person, "lives_in", f"city{city}"),
            (person, "visited", f"country{rng.integers(20)}"),
            (person, "knows", f"person{(i + rng.integers(1, 300)) % 300}"),
        ]
        (test if i < 50 else train).append((person, "citizen_of", f"country{city % 20}"))
    return train, test


def write_dataset_directory(directory, **splits):
    directory.mkdir(parents=True)
    for name, facts in splits.items():
        (directory / f"{name}.tsv").write_text("".join("\t".join(fact) + "\n" for fact in facts))
    return directory


ENTITY_COUNT = 7
RELATION_COUNT = 3
fact_sets = st.sets(
    st.tuples(st.integers(0, ENTITY_COUNT - 1), st.integers(0, RELATION_COUNT - 1), st.integers(0, ENTITY_COUNT - 1)),
    min_size=1,
    max_size=40,
).map(lambda facts: np.array(sorted(facts), np.int32))


def make_graph(facts):
    return Graph.from_facts(np.array(facts, np.int32).reshape(-1, 3), ENTITY_COUNT, RELATION_COUNT)


@st.composite
def masked_queries(draw):
    """Generate a graph, a batch of one training query on it, and the facts that this query does not mask."""
    facts = draw(fact_sets)
    source, relation, target = draw(st.sampled_from(to_bidirectional_edges(facts).tolist()))
    extra_mask = draw(st.sampled_from([NONE, ALL, *range(1, 2 * RELATION_COUNT + 1)]))

    def is_fact_masked(fact):
        edges = to_bidirectional_edges(fact[None]).tolist()
        return any(
            (s, t) == (source, target) and (extra_mask == ALL or r in (relation, extra_mask)) for s, r, t in edges
        )

    queries = QueryBatch(np.array([[source, relation, target, extra_mask]], np.int32), draw(st.integers(1, 1000)))
    unmasked_facts = np.array([fact for fact in facts if not is_fact_masked(fact)], np.int32).reshape(-1, 3)
    return make_graph(facts), queries, unmasked_facts


def build_text_features(pipeline, recipe):
    return pipeline.run_stages(recipe.with_overrides({"text": True}), ["text_features"]).text_features
