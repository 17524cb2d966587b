"""Training for target relations, and with known false facts."""

import logging
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from graphs import LEARNING_SETTINGS, SMOKE_SETTINGS, format_overrides, make_dataset, make_synthetic_facts

import kgrl
from kgrl.data.dataset import NO_FACTS
from kgrl.errors import KgrlError
from kgrl.graph.csr import to_forward_edges
from kgrl.graph.targets import TargetRelations, resolve_targets
from kgrl.model import Model
from kgrl.nn.policy import PathPolicy
from kgrl.nn.tensor_utils import to_arrays
from kgrl.ranking.mlp import MIN_EXAMPLES, QUERIES_PER_NEGATIVE, RankingExamples
from kgrl.recipe import Recipe
from kgrl.trainers.checkpoint import check_resume_compatibility, hash_dataset
from kgrl.trainers.pipeline import Pipeline
from kgrl.trainers.reranker_stage import select_reranker_facts
from kgrl.trainers.training_data import TrainingData
from kgrl.trainers.warm_start import WarmStart

BASE_RECIPE = Recipe.load().with_overrides(LEARNING_SETTINGS)
HISTORY = [{"epoch": 1, "phase": "seq2seq", "updates": 1}]


def build_model(dataset, recipe, warm_start=None):
    """Run every stage but the policy's, which needs Ray."""
    pipeline = Pipeline(dataset, warm_start=warm_start, recipe=recipe)
    inputs = pipeline.build_inputs(recipe)
    policy_state = to_arrays(PathPolicy.from_config(inputs.recipe, inputs.dimensions).state_dict())
    return Model(pipeline.build_model(recipe, policy_state, HISTORY))


@pytest.fixture(scope="module")
def targeted_model():
    train, test = make_synthetic_facts()
    return build_model(make_dataset(train, test=test), BASE_RECIPE.with_overrides({"target_relations": ["citizen_of"]}))


def test_resolve_targets_accepts_names_and_refuses_untrainable_relations():
    dataset = kgrl.read([("a", "r", "b"), ("b", "s", "c")], relations=[("r", "treats"), ("unused", "unused")])
    recipe = resolve_targets(BASE_RECIPE.with_overrides({"target_relations": ["s", "treats", "r"]}), dataset)
    assert recipe.target_relations == ("r", "s")
    for name, message in [("traets", "Did you mean"), ("unused", "no training facts")]:
        with pytest.raises(KgrlError, match=message):
            resolve_targets(BASE_RECIPE.with_overrides({"target_relations": [name]}), dataset)


def test_pipeline_refuses_recipe_with_other_targets(targeted_model):
    with pytest.raises(KgrlError, match="cannot vary"):
        Pipeline(targeted_model.dataset).resolve_recipe(targeted_model.recipe)


def test_targeted_model_reports_on_target_and_is_calibrated_for_it_only(targeted_model):
    report = targeted_model.bundle.held_out
    assert [group["facts"] for group in report["by_relation"]] == [report["facts"]]
    assert "citizen_of" in report["by_relation"][0].values()
    assert report["tail"]["mrr"] > 0.9
    assert "calibration" not in report  # The calibrator has seen these facts as candidates.
    assert targeted_model.ask("person0", "citizen_of").calibrated
    other_answers = targeted_model.ask("person0", "visited")
    assert other_answers.answers
    assert not other_answers.calibrated


@pytest.mark.parametrize(
    ("relations", "keeps_weights"),
    [(["citizen_of"], True), (["visited"], False), (["citizen_of", "lies_in"], False), ([], False)],
)
def test_warm_start_discards_weights_that_learned_new_targets(targeted_model, caplog, relations, keeps_weights):
    dataset = targeted_model.dataset
    targets = TargetRelations(tuple(map(dataset.relations.index, relations)))
    with caplog.at_level(logging.WARNING, "kgrl"):
        data = TrainingData.from_dataset(dataset, WarmStart.from_bundle(targeted_model.bundle), targets)
    assert len(data.split.held_out) >= 50
    assert ("kge" in data.initial_states) == keeps_weights
    assert ("new weights" in caplog.text) != keeps_weights


def test_warm_start_recipe_without_targets_resets_hold_out():
    recipe = BASE_RECIPE.with_overrides({"target_relations": ["r"], "hold_out": "heads"})
    assert recipe.for_warm_start({}).hold_out == "heads"
    assert recipe.for_warm_start({"target_relations": []}).hold_out == "facts"


@pytest.mark.parametrize("hold_out", ["facts", "heads"])
def test_pipeline_supplements_reranker_facts_of_small_target(caplog, hold_out):
    dataset = make_dataset(make_synthetic_facts()[0])
    recipe = Recipe.load().with_overrides({"target_relations": ["lies_in"], "hold_out": hold_out})
    with caplog.at_level(logging.INFO, "kgrl"):
        data = Pipeline(dataset, recipe=recipe).data
    splits = data.validation_splits
    facts = select_reranker_facts(splits, recipe)
    assert len(splits.reranker) < MIN_EXAMPLES / 2 < 100 < len(facts)
    assert not data.graph.has_edges(to_forward_edges(facts)).any()
    assert set(dataset.decode_facts(np.concatenate([splits.report, splits.calibration])).relations) == {"lies_in"}
    assert "facts of other relations" in caplog.text


def test_select_rejected_facts_does_not_depend_on_indices():
    train, test = make_synthetic_facts()
    rows = [(*fact, "1") for fact in train] + [(*fact, "0") for fact in test]

    def select_held_out(rows):
        dataset = kgrl.read(dict(zip(("head", "relation", "tail", "label"), zip(*rows, strict=True), strict=True)))
        return set(dataset.decode_facts(TrainingData.from_dataset(dataset).select_rejected_facts(held_out=True)))

    expected = select_held_out(rows)
    assert 0 < len(expected) < len(test)
    assert select_held_out([*rows, ("a", "knows", "person0", "1")]) == expected


def test_resume_identity_covers_rejected_facts(tmp_path):
    dataset = make_rejection_dataset()[0]
    identities = [
        {"data": hash_dataset(replace(dataset, rejected=dataset.rejected[:count])), "settings": {}}
        for count in range(3)
    ]
    for saved, current in permutations(identities, 2):
        with pytest.raises(KgrlError, match="the false facts differ"):
            check_resume_compatibility(saved, current, tmp_path)


@pytest.mark.slow
def test_train_command_holds_out_heads_of_target(ray_runtime, run_cli, synthetic_dataset_directory, tmp_path):
    options = ["--target", "citizen_of", "--hold-out", "heads", *format_overrides(SMOKE_SETTINGS)]
    output = run_cli("train", synthetic_dataset_directory, "-o", tmp_path / "model", *options)
    model = kgrl.load(tmp_path / "model")
    assert "citizen_of" in output
    assert (model.recipe.target_relations, model.recipe.hold_out) == (("citizen_of",), "heads")
    assert model.ask("person0", "citizen_of").calibrated
    assert not model.ask("person299", "citizen_of").calibrated  # It has a known answer.


def test_add_negatives_appends_rows_to_queries_of_same_relation():
    relation_Q = np.arange(20) % 2
    examples = RankingExamples(np.zeros((40, 1), np.float32), 2 * np.arange(21), relation_Q, relation_Q, relation_Q)
    extended = examples.add_negatives(np.array([[1], [2], [3]], np.float32), np.array([0, 1, 7]), seed=0)
    assert np.bincount(extended.features_CF[:, 0].astype(int)).tolist() == [40, *[QUERIES_PER_NEGATIVE] * 2]
    for relation, rows in zip(relation_Q, np.split(extended.features_CF[:, 0], extended.offsets[1:-1]), strict=True):
        assert rows[:2].tolist() == [0, 0]
        assert (rows[2:] == relation + 1).all()


def make_rejection_dataset():
    """Return a dataset and two lists of unlabeled facts, which the rules of `owns` and of `rents` predict.

    Each rule is right for 30% of its groundings. The other groundings of `rents` are rejected or in the second list.
    """
    rng = np.random.default_rng(0)
    train = [(f"shop{shop}", "sells", f"item{shop}") for shop in range(40)]
    unlabeled = {"owns": [], "rents": []}
    for person in map("person{}".format, range(400)):
        for relation, shop in zip(unlabeled, rng.choice(40, 2, replace=False), strict=True):
            train.append((person, relation, f"shop{shop}"))
            (train if rng.random() < 0.3 else unlabeled[relation]).append((person, "uses", f"item{shop}"))
    dataset = make_dataset(train)
    vocabularies = dataset.entities, dataset.relations, dataset.entities
    owned, rented = (
        np.array(
            [[vocabulary.index(id_) for vocabulary, id_ in zip(vocabularies, fact, strict=True)] for fact in facts]
        )
        for facts in unlabeled.values()
    )
    return replace(dataset, rejected=np.unique(rented[80:].astype(np.int32), axis=0)), owned[:80], rented[:80]


def score_facts(model, facts):
    """Return the mean log-probability of `facts` by base model and for the reranker, and their mean log-confidence."""
    scores = {"kge": [], "gnn": [], "reranker": [], "calibrator": []}
    columns = model.predictor.candidate_generator.schema.columns
    for _, result, candidates, _ in model.predictor.score_edges(to_forward_edges(facts), force_targets=True):
        for name in ("kge", "gnn"):
            scores[name] += result.features.features_CF[candidates, columns.index(name)].tolist()
        scores["reranker"] += result.scores.score_C[candidates].tolist()
        scores["calibrator"] += np.log(result.confidence_C[candidates]).tolist()
    return {name: np.mean(values) for name, values in scores.items()}


@pytest.mark.slow
def test_rejected_facts_lower_own_and_similar_scores_in_training_and_warm_start():
    dataset, owned, rented = make_rejection_dataset()
    recipe = BASE_RECIPE.with_overrides({"target_relations": ["uses"], "scorer_updates": 100, "surveyor_updates": 200})
    control = build_model(replace(dataset, rejected=NO_FACTS), recipe)
    warm_start = WarmStart.from_bundle(replace(control.bundle, dataset=dataset))
    control_rejected, control_owned, control_rented = (
        score_facts(control, f) for f in (dataset.rejected, owned, rented)
    )
    for model in (build_model(dataset, recipe), build_model(dataset, recipe, warm_start)):
        rejected_scores, owned_scores, rented_scores = (
            score_facts(model, f) for f in (dataset.rejected, owned, rented)
        )
        for name, score in rejected_scores.items():
            assert score < control_rejected[name] - 0.3, name
        margins = {"gnn": 0.5, "reranker": 0.5, "calibrator": 0.25}  # KGE does not generalize across entities.
        for name, margin in margins.items():
            control_gap = control_owned[name] - control_rented[name]
            assert owned_scores[name] - rented_scores[name] > control_gap + margin, name
