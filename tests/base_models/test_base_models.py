"""The packaged base models: their validation scores, their settings and the policy's stored encodings."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from graphs import SMOKE_SETTINGS, make_resolved_recipe, make_synthetic_facts, reset_policy

import kgrl
from kgrl.base_models.gnn import GNNBaseModel
from kgrl.base_models.kge import KGEBaseModel
from kgrl.base_models.policy import ENCODINGS_COMPONENT
from kgrl.base_models.protocol import TrainingContext
from kgrl.base_models.text import TextBaseModel
from kgrl.evaluation.inputs import encode_facts
from kgrl.graph.csr import Graph
from kgrl.ranking.beam_search import encode_all_entities
from kgrl.recipe import Recipe

MODELS_DIRECTORY = Path(__file__).parents[1] / "models"
TEXT_MODEL = MODELS_DIRECTORY / "variants" / "format-1-pretrained-text"


@pytest.fixture(scope="module")
def model():
    return kgrl.load(MODELS_DIRECTORY / "format-1")


@pytest.fixture(scope="module")
def context():
    model = kgrl.load(TEXT_MODEL)
    dataset = model.dataset
    test_facts = encode_facts(make_synthetic_facts()[1], dataset, "")
    return TrainingContext(
        make_resolved_recipe(**SMOKE_SETTINGS, kge_batch_size=128),
        model.graph,
        model.predictor.rule_evaluator.edge_masking,
        model.predictor.candidate_generator.rules,
        dataset.valid,
        test_facts,
        Graph.from_facts(np.concatenate([dataset.train, test_facts])),
        model.predictor.candidate_generator.text_features,
    )


def assert_encodings_are_current(model):
    search = model.predictor.candidate_generator.search
    expected_NE = encode_all_entities(search.policy, search.graph, model.recipe)
    torch.testing.assert_close(search.encoded_NE, expected_NE)


@pytest.mark.parametrize("base_model", [KGEBaseModel, GNNBaseModel])
def test_validation_mrr_rises_with_training(context, base_model):
    trainer = base_model.build_trainer(context)
    untrained_mrr = trainer.compute_validation_mrr()
    trainer.loop.run_steps(100)
    assert trainer.compute_validation_mrr() > untrained_mrr + 0.2


@pytest.mark.parametrize(
    ("base_model", "scorer"),
    [(KGEBaseModel, "complex"), (KGEBaseModel, "conve"), (GNNBaseModel, "complex"), (TextBaseModel, "complex")],
)
def test_validation_does_not_change_training(context, base_model, scorer):
    context = replace(context, recipe=context.recipe.with_overrides({"scorer": scorer}))
    trainer = base_model.build_trainer(context)
    control = base_model.build_trainer(context)
    for _ in range(2):
        control.loop.run_interval(range(2))
        trainer.loop.run_interval(range(2))
        rng_state = torch.get_rng_state()
        assert 0 < trainer.compute_validation_mrr() <= 1
        assert torch.equal(torch.get_rng_state(), rng_state)
    np.testing.assert_equal(trainer.loop.state_dict(), control.loop.state_dict())
    assert tuple(trainer.fixed_components) == base_model.component_names[1:]


def test_validation_mrr_is_none_without_facts(context):
    trainer = KGEBaseModel.build_trainer(replace(context, monitoring_facts=context.monitoring_facts[:0]))
    assert trainer.compute_validation_mrr() is None


@pytest.mark.parametrize(
    ("settings", "trained", "enabled"),
    [
        ({}, ["gnn", "kge"], ["gnn", "kge"]),
        ({"text": True, "surveyor_updates": 0}, ["kge", "text"], ["kge", "text"]),
        ({"text": True, "judge": False}, ["kge"], []),
        ({"judge": False, "miss_weight": 0}, [], []),
    ],
)
def test_base_models_are_trained_and_enabled_by_recipe(settings, trained, enabled):
    recipe = Recipe.load().with_overrides(settings)
    base_models = [model for model in (GNNBaseModel, KGEBaseModel, TextBaseModel) if model.is_trained(recipe)]
    assert [base_model.name for base_model in base_models] == trained
    assert [base_model.name for base_model in base_models if base_model.is_enabled(recipe)] == enabled
    assert all(set(base_model.settings) <= Recipe.model_fields.keys() for base_model in base_models)


def test_policy_encodings_follow_graph_and_weights(model, tmp_path):
    with_new_edge = model.add([("person0", "knows", "person7")])
    with_new_edge.save(tmp_path / "model")
    old_encoded_NE = model.bundle.components[ENCODINGS_COMPONENT]["encoded_NE"]
    for changed in (
        kgrl.load(tmp_path / "model"),
        model.add([("a newcomer", "knows", "person7")]),
        reset_policy(model),
    ):
        assert not np.array_equal(changed.bundle.components[ENCODINGS_COMPONENT]["encoded_NE"], old_encoded_NE)
        assert_encodings_are_current(changed)


def test_policy_encodings_cover_entities_with_only_text(tiny_bert, tmp_path, monkeypatch):
    (tmp_path / "tiny-bert").symlink_to(tiny_bert)  # The model's relative `text_model`.
    monkeypatch.chdir(tmp_path)
    model = kgrl.load(TEXT_MODEL).add(entities={"id": ["new"], "name": ["town"]})
    assert model.predictor.graph.num_entities > model.graph.num_entities
    assert_encodings_are_current(model)


def test_ask_after_add_does_not_import_torch_geometric(model, tmp_path):
    model.add([("a newcomer", "lives_in", "city3")]).save(tmp_path / "model")
    script = "import sys, kgrl; kgrl.load(sys.argv[1]).ask('person0', 'citizen_of')"
    script += "; print('torch_geometric' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "model"], text=True).strip() == "False"
