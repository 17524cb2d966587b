"""Training on the graph of `train`, and answering on that of `inference`."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from graphs import (
    LEARNING_SETTINGS,
    SMOKE_SETTINGS,
    evaluate_policy_mrr,
    make_synthetic_facts,
    reset_policy,
    write_dataset_directory,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import kgrl
import kgrl.envs
from kgrl.errors import KgrlError
from kgrl.graph.csr import Graph
from kgrl.graph.frequent_answers import FrequentAnswers
from kgrl.graph.inference_split import split_inference_graph
from kgrl.graph.targets import TargetRelations, resolve_targets
from kgrl.model import Model
from kgrl.recipe import Recipe
from kgrl.trainers.checkpoint import check_resume_compatibility, hash_dataset
from kgrl.trainers.pipeline import Pipeline

NO_KGE = {"scorer_updates": "auto"}
QUICK_SETTINGS = SMOKE_SETTINGS | NO_KGE | {"epochs": 2, "cycle_length": 2}
TRAIN, _ = make_synthetic_facts()


def make_inference_splits(seed=1, person_count=120):
    """Return the splits of another graph with the rule of `TRAIN`, and with none of its entities."""
    rng = np.random.default_rng(seed)
    splits = {"inference": [(f"town{i}", "lies_in", f"state{i % 25}") for i in range(50)], "valid": [], "test": []}
    for i in range(person_count):
        town = rng.integers(50)
        splits["inference"] += [
            (f"resident{i}", "lives_in", f"town{town}"),
            *((f"resident{i}", "visited", f"state{state}") for state in rng.choice(25, 4, replace=False)),
            (f"resident{i}", "knows", f"resident{(i + rng.integers(1, person_count)) % person_count}"),
        ]
        split = "test" if i < 30 else "valid" if i < 60 else "inference"
        splits[split].append((f"resident{i}", "citizen_of", f"state{town % 25}"))
    return splits


SPLITS = make_inference_splits()


def read_splits(directory, **splits):
    return kgrl.read(write_dataset_directory(directory, **{"train": TRAIN} | splits))


def decode_facts(dataset, facts):
    return set(dataset.decode_facts(facts))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_dataset_directory(tmp_path_factory.mktemp("inductive") / "data", train=TRAIN, **SPLITS)


@pytest.fixture(scope="module")
def model_directory(ray_runtime, directory):
    kgrl.train(directory, directory.parent / "model", settings=LEARNING_SETTINGS | NO_KGE, device="cpu")
    return directory.parent / "model"


FACTS = st.tuples(st.sampled_from("abcdef"), st.sampled_from(["p1", "p2", "p3", "p4"]), st.sampled_from("abcdef"))


@settings(max_examples=25)
@given(st.sets(FACTS, max_size=8), st.sets(FACTS, max_size=8), st.sets(FACTS, min_size=1, max_size=4))
def test_read_keeps_every_fact_in_its_graph(train, inference, test):
    train = train | {("x", "p3", "y")}
    inference = inference | {("v", "p3", "w")}
    with tempfile.TemporaryDirectory() as root:
        dataset = read_splits(Path(root, "data"), train=sorted(train), inference=sorted(inference), test=sorted(test))
    training = dataset.training_dataset
    relations = sorted({fact[1] for fact in train - test})
    assert decode_facts(training, training.train) == train - test
    assert training.relations.ids == relations == dataset.relations.ids[: dataset.graph_relation_count]
    assert decode_facts(dataset, dataset.train) == {fact for fact in inference - test if fact[1] in relations}
    assert decode_facts(dataset, dataset.few_shot) == {fact for fact in inference - test if fact[1] not in relations}
    assert decode_facts(dataset, dataset.test) == test


def test_read_rejects_inference_without_trained_relation(tmp_path):
    with pytest.raises(KgrlError, match=r"inference\.tsv: it has no relation of the training facts"):
        read_splits(tmp_path / "data", inference=[("a", "other", "b")])


def test_read_divides_names_and_negatives_between_graphs(tmp_path):
    negatives = [("person1", "knows", "city1"), ("resident1", "knows", "town1")]
    entities = [("id", "name"), ("person1", "Ann"), ("resident1", "Bo")]
    dataset = read_splits(tmp_path / "data", **SPLITS, negatives=negatives, entities=entities)
    for graph, name, negative in zip((dataset.training_dataset, dataset), ("Ann", "Bo"), negatives, strict=True):
        assert {"Ann", "Bo"} & set(graph.entities.names) == {name}
        assert decode_facts(graph, graph.rejected) == {negative}


def test_split_holds_out_only_valid_if_large(tmp_path):
    valid = SPLITS["valid"] + SPLITS["test"]
    dataset = read_splits(tmp_path / "data", inference=SPLITS["inference"], valid=valid)
    split = split_inference_graph(dataset, dataset.training_dataset)
    assert decode_facts(dataset, split.held_out) == set(valid)


@pytest.mark.parametrize("target_relations", [(), ("visited",)])
def test_split_supplements_small_valid(tmp_path, target_relations):
    valid = [fact for fact in SPLITS["inference"] if fact[1] == "visited"][:5]
    dataset = read_splits(tmp_path / "data", inference=SPLITS["inference"], valid=valid)
    targets = TargetRelations(tuple(map(dataset.relations.index, target_relations)))
    held_out = decode_facts(dataset, split_inference_graph(dataset, dataset.training_dataset, targets).held_out)
    assert held_out > set(valid)
    assert len(held_out) > 70


def test_resolve_targets_names_inference_graph_without_target(tmp_path):
    dataset = read_splits(tmp_path / "data", inference=[fact for fact in SPLITS["inference"] if fact[1] != "knows"])
    with pytest.raises(KgrlError, match='"knows" has no facts in the inference graph'):
        resolve_targets(Recipe.load().with_overrides({"target_relations": ["knows"]}), dataset)


def test_split_without_valid_holds_out_no_training_fact(tmp_path):
    dataset = read_splits(tmp_path / "data", inference=TRAIN + SPLITS["inference"])
    held_out = decode_facts(dataset, split_inference_graph(dataset, dataset.training_dataset).held_out)
    assert len(held_out) > 100
    assert held_out <= set(SPLITS["inference"])


def test_check_reports_both_graphs(directory, run_cli):
    report = kgrl.check(directory)
    expected = {"facts": len(TRAIN), "entities": 380, "relations": 5, "shared_facts": 0, "shared_entities": 0}
    assert report["training_graph"] == expected
    assert report["facts"]["train"] == len(SPLITS["inference"])
    dataset = kgrl.read(directory)
    split = split_inference_graph(dataset, dataset.training_dataset)
    assert report["reach"]["held-out"]["facts"] == len(split.held_out)
    assert not any(file["dropped"] for file in report["files"])
    assert "inference facts" in run_cli("check", directory)


@given(st.sets(st.tuples(st.integers(0, 6), st.integers(0, 2), st.integers(0, 6)), min_size=1), st.integers(1, 4))
def test_frequent_answers_match_reference(facts, max_count):
    graph = Graph.from_facts(np.array(sorted(facts), np.int32))
    relations = np.arange(graph.num_directed_relations)
    indices, entities = FrequentAnswers.from_graph(graph, max_count).get_answers(relations)
    for relation in relations:
        targets = graph.target[graph.relation == relation].tolist()
        expected = sorted(set(targets), key=lambda entity: (-targets.count(entity), entity))[:max_count]
        assert entities[indices == relation].tolist() == expected


def test_resume_identity_covers_both_graphs(tmp_path):
    def get_identity(name, **splits):
        return {"data": hash_dataset(read_splits(tmp_path / name, **SPLITS | splits)), "settings": {}}

    saved = get_identity("saved")
    check_resume_compatibility(saved, get_identity("same"), tmp_path)
    for role, facts in {"train": TRAIN[:-1], "inference": SPLITS["inference"][:-1]}.items():
        with pytest.raises(KgrlError, match=f"the {role} facts"):
            check_resume_compatibility(saved, get_identity(role, **{role: facts}), tmp_path)


def test_environment_trains_on_train_and_tests_on_inference(directory):
    for split, facts in {"train": TRAIN, "test": SPLITS["inference"]}.items():
        env = gymnasium.make_vec("kgrl/KGWalk-v0", data=directory, split=split, scorer_updates=0)
        assert env.unwrapped.transition_model.graph.num_entities == len({fact[i] for fact in facts for i in (0, 2)})


def test_train_refuses_kge_steps(directory):
    with pytest.raises(KgrlError, match="--set scorer_updates=0"):
        kgrl.train(directory, settings={"scorer_updates": 20})


def test_base_model_weights_do_not_depend_on_inference(ray_runtime, tmp_path):
    def train_base_models(name, **splits):
        pipeline = Pipeline(read_splits(tmp_path / name, **splits))
        recipe = Recipe.load().with_overrides(QUICK_SETTINGS | {"vicinity_size": "auto", "beam_width": "auto"})
        return pipeline.run_stages(recipe, ["policy", "gnn"]).collect_components()

    expected = train_base_models("first", **SPLITS)
    other_facts = make_inference_splits(seed=2, person_count=200)["inference"]
    other_facts = [fact for fact in other_facts if fact[1] != "knows"] + [("person1", "admires", "resident1")]
    assert expected.keys() == {"policy", "gnn", "relation_prior", "rules"}
    np.testing.assert_equal(train_base_models("second", inference=other_facts), expected)
    with pytest.raises(AssertionError):
        np.testing.assert_equal(train_base_models("control", train=TRAIN[:-1], **SPLITS), expected)


def test_model_applies_learned_rule_to_new_entities(model_directory):
    model = kgrl.load(model_directory)
    assert decode_facts(model.dataset, model.dataset.train) == set(SPLITS["inference"])
    embeddings = model.bundle.components["policy"]["entities.weight"]
    assert (embeddings == embeddings[-1]).all()
    result = model.evaluate()
    assert result["tail"]["mrr"] > 0.95
    assert result["alone"]["surveyor"]["tail"]["mrr"] > 0.9
    assert "embedding" not in result["alone"]
    assert result["alone"]["walker"]["tail"]["mrr"] > 0.95

    def evaluate_untrained_policy(seed):
        bundle = replace(model.bundle, recipe=model.recipe.with_overrides({"seed": seed}))
        return evaluate_policy_mrr(reset_policy(Model(bundle)))

    # A single initialization can prefer the rule's two relations by chance.
    assert np.mean([evaluate_untrained_policy(seed) for seed in range(5)]) < 0.475


def test_commands_answer_on_inference_graph(model_directory, run_cli):
    head, relation, tail = SPLITS["test"][0]
    assert json.loads(run_cli("ask", model_directory, head, relation, "--json"))["answers"][0]["entity"] == tail
    assert "lies_in" in run_cli("why", model_directory, head, relation, tail)
    assert "resident" in run_cli("suggest", model_directory, "--relation", relation)
    with pytest.raises(KgrlError, match='No entity "person1"'):
        kgrl.load(model_directory).ask("person1", relation)


def test_add_gives_new_entity_a_confident_answer_with_a_path(model_directory):
    model = kgrl.load(model_directory).add([("newcomer", "lives_in", "town3")])
    answer = max(model.ask("newcomer", "citizen_of", top=25).answers, key=lambda answer: answer.confidence)
    assert answer.entity == "state3"
    assert answer.confidence > 0.5
    assert [step.relation for step in answer.paths[0].steps] == ["lives_in", "lies_in"]


def test_add_extends_inference_graph(model_directory):
    model = kgrl.load(model_directory).add([("newcomer", "lives_in", "town3")])
    assert model.ask("newcomer", "citizen_of").answers[0].entity == "state3"


def test_resume_returns_finished_model(directory, model_directory):
    model = kgrl.train(directory, model_directory, settings=LEARNING_SETTINGS | NO_KGE, device="cpu", resume=True)
    assert model.bundle.training_files == kgrl.load(model_directory).bundle.training_files


@pytest.mark.slow
def test_warm_start_trains_on_inference_graph(model_directory):
    model = kgrl.train(model_directory, settings=SMOKE_SETTINGS | {"scorer_updates": 0}, device="cpu")
    assert len(np.unique(model.bundle.components["policy"]["entities.weight"], axis=0)) > 100
    assert model.evaluate()["tail"]["mrr"] > 0.9


@pytest.mark.slow
def test_pipeline_transfers_text_and_teaches_new_relation(ray_runtime, tiny_bert, tmp_path):
    examples = [(head, "native_of", tail) for head, relation, tail in SPLITS["inference"] if relation == "citizen_of"]
    inference = [fact for fact in SPLITS["inference"] if fact[1] != "knows"] + examples[1:9]
    dataset = read_splits(tmp_path / "data", inference=inference, entities=[("id", "name"), ("loner", "lives in town")])
    text_settings = {"text": True, "text_model": str(tiny_bert), "text_width": 10, "lessons": 2}
    recipe = Recipe.load().with_overrides(QUICK_SETTINGS | text_settings | {"reader_updates": 1, "matcher_updates": 1})
    Model(Pipeline(dataset).run_stages(recipe).build_bundle()).save(tmp_path / "model")
    model = kgrl.load(tmp_path / "model")
    assert len(model.bundle.components["text"]["entities"]) == len(dataset.entities)
    assert model.ask("loner", "lives_in").answers
    head, relation, tail = examples[0]
    assert tail in [answer.entity for answer in model.ask(head, relation, top=3).answers]


@pytest.mark.slow
def test_tune_returns_model_of_inference_graph(ray_runtime, directory, tmp_path):
    search_settings = SMOKE_SETTINGS | NO_KGE
    model = kgrl.tune(directory, tmp_path / "search", trials=1, settings=search_settings, device="cpu").model
    assert decode_facts(model.dataset, model.dataset.train) == set(SPLITS["inference"])
    assert model.recipe.scorer_updates == 0


@pytest.mark.slow
def test_timed_run_returns_model_of_inference_graph(ray_runtime, directory):
    model = kgrl.train(directory, minutes=0.1, settings={"text_model": "none", "epochs": 2}, device="cpu")
    assert decode_facts(model.dataset, model.dataset.train) == set(SPLITS["inference"])
    assert model.bundle.held_out["facts"] > 0
