"""A base model that is one file and one entry of `BASE_MODELS` takes part in everything."""

import json
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import distmult
import numpy as np
import pytest
from distmult import DistMult, DistMultBaseModel
from graphs import SMOKE_SETTINGS, make_synthetic_facts
from ray import cloudpickle

import kgrl
from kgrl import KgrlError
from kgrl.base_models.registry import BASE_MODELS, build_feature_schema
from kgrl.graph.csr import to_bidirectional_edges
from kgrl.model import Model
from kgrl.nn.tensor_utils import to_arrays
from kgrl.recipe import Recipe
from kgrl.serialization import save_bundle
from kgrl.trainers.base_model_validation import RESERVED_COMPONENTS
from kgrl.trainers.checkpoint import CheckpointStore
from kgrl.trainers.pipeline import Pipeline
from kgrl.trainers.stage_runner import StageRunner

FORMAT_1_MODEL = Path(__file__).parents[1] / "models" / "format-1"
TRAIN, TEST = make_synthetic_facts()
SETTINGS = SMOKE_SETTINGS | {"epochs": 2, "cycle_length": 2, "epoch_updates": 1, "judge_facts": "auto"}
SETTINGS |= {"scorer_updates": 1, "surveyor_updates": 1}  # The other base models stay almost untrained.

cloudpickle.register_pickle_by_value(distmult)  # Ray's workers cannot import a module of the tests.


@contextmanager
def register_base_model(base_model=DistMultBaseModel):
    BASE_MODELS.append(base_model)
    try:
        yield
    finally:
        BASE_MODELS.remove(base_model)


@pytest.fixture(scope="module")
def model_directory(ray_runtime, synthetic_dataset_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("distmult") / "model"
    with register_base_model():
        kgrl.train(synthetic_dataset_directory, directory, settings=SETTINGS, device="cpu")
    return directory


@pytest.fixture
def model(model_directory):
    with register_base_model():
        yield kgrl.load(model_directory)


def get_embeddings(model):
    return model.bundle.components["distmult"]["entities.weight"]


def reset_distmult(model):
    dimensions = model.bundle.dimensions
    weights = to_arrays(DistMult(dimensions.entities, dimensions.directed_relations).state_dict())
    return Model(replace(model.bundle, components=model.bundle.components | {"distmult": weights}))


def test_new_base_model_learns_and_evaluate_reports_it(model, model_directory, run_cli):
    assert model.evaluate()["alone"]["distmult"]["tail"]["mrr"] > 0.3
    assert reset_distmult(model).evaluate()["alone"]["distmult"]["tail"]["mrr"] < 0.1
    assert "distmult alone" in run_cli("evaluate", model_directory)


def test_new_base_model_has_training_curve(model_directory):
    history = json.loads((model_directory / "training" / "stages.json").read_bytes())["distmult"]
    assert history[-1]["loss"] < history[0]["loss"]
    assert history[-1]["valid_mrr"] > 2 * history[0]["valid_mrr"]


def test_new_base_model_proposes_candidates_and_features(model):
    generator = model.predictor.candidate_generator
    source_Q, relation_Q, _ = to_bidirectional_edges(model.dataset.test[:4]).T
    features = generator.generate_candidates(source_Q, relation_Q, num_candidates=2)
    rank_C = features.features_CF[:, generator.schema.columns.index("distmult_rank")]
    assert np.bincount(features.query_C[rank_C < np.log1p(1.5)]).tolist() == [2] * len(source_Q)
    norm_C = features.features_CF[:, generator.schema.columns.index("distmult_norm")]
    np.testing.assert_allclose(norm_C, np.linalg.norm(get_embeddings(model)[features.entity_C], axis=1))


def test_reranker_depends_on_new_base_model(model):
    def compute_scores(model):
        edges = to_bidirectional_edges(model.dataset.test[:4])
        [(_, result)] = model.predictor.rank_queries(edges[:, 0], edges[:, 1], edges[:, 2], num_candidates=1000)
        return result.scores

    scores = compute_scores(model)
    control_scores = compute_scores(reset_distmult(model))
    assert np.array_equal(scores.keys, control_scores.keys)  # Every entity is a candidate, so only features differ.
    assert abs(scores.score_C - control_scores.score_C).max() > 0.1


def test_add_reindexes_new_base_model(model, tmp_path):
    model.add([("a newcomer", "lives_in", "city3")]).save(tmp_path / "extended")  # The new id sorts first.
    extended = kgrl.load(tmp_path / "extended")
    entities = extended.dataset.entities
    new_indices = [entities.index(id_) for id_ in model.dataset.entities.ids]
    assert np.array_equal(get_embeddings(extended)[new_indices], get_embeddings(model))
    assert not get_embeddings(extended)[entities.index("a newcomer")].any()
    assert extended.ask("a newcomer", "citizen_of").answers


def test_resume_continues_new_base_model_from_checkpoint(model, tmp_path, monkeypatch):
    compute_loss = DistMult.compute_loss
    step_count = 0

    def interrupt_step_55(network, batch):
        nonlocal step_count
        step_count += 1
        if step_count == 55:
            raise KeyboardInterrupt
        return compute_loss(network, batch)

    monkeypatch.setattr(DistMult, "compute_loss", interrupt_step_55)
    recipe = Recipe.load().with_overrides(SETTINGS)
    run_stage = partial(Pipeline(model.dataset).run_stages, recipe, ["distmult"])
    with pytest.raises(KeyboardInterrupt):
        run_stage(checkpoints=CheckpointStore(tmp_path, {}))
    resumed = run_stage(checkpoints=CheckpointStore(tmp_path, {})).collect_components()
    assert step_count == 55 + 50  # Five of the ten intervals of 10 steps were saved.
    assert np.allclose(resumed["distmult"]["entities.weight"], get_embeddings(model), atol=1e-4)  # On other threads.


def test_load_requires_components_of_new_base_model(model, tmp_path):
    components = model.bundle.components | {"distmult": {}}
    save_bundle(tmp_path / "model", replace(model.bundle, components=components), False)
    with pytest.raises(KgrlError, match=r"is damaged.*requires: distmult\)"):
        kgrl.load(tmp_path / "model")


def test_load_names_base_model_that_is_not_registered(model_directory):
    with pytest.raises(KgrlError, match="no base model of this kgrl provides: distmult, distmult_rank, distmult_norm"):
        kgrl.load(model_directory)


def test_models_saved_without_new_base_model_answer_identically(tmp_path):
    def compute_outputs(model):
        answers = [model.ask(person, "citizen_of").to_dict() for person, _, _ in TEST[:3]]
        return answers, model.evaluate(TEST[10:20])["alone"]

    old_model = kgrl.load(FORMAT_1_MODEL)
    old_model.save(tmp_path / "format-2")
    expected = compute_outputs(old_model)
    with register_base_model():
        kgrl.load(FORMAT_1_MODEL).save(tmp_path / "saved-again")
        for directory in (FORMAT_1_MODEL, tmp_path / "format-2", tmp_path / "saved-again"):
            assert compute_outputs(kgrl.load(directory)) == expected
        assert kgrl.load(FORMAT_1_MODEL).add([("newcomer", "lives_in", "city3")]).ask("newcomer", "citizen_of").answers


def test_saved_model_ignores_feature_column_added_later(model, model_directory, monkeypatch):
    expected = model.ask("person0", "citizen_of").to_dict()
    compute_features = DistMultBaseModel.compute_features

    def compute_more_features(self, graph, batch, logit_C):
        return compute_features(self, graph, batch, logit_C) | {"distmult_raw": logit_C}

    monkeypatch.setattr(DistMultBaseModel, "feature_columns", ("distmult_raw", "distmult_norm"))
    monkeypatch.setattr(DistMultBaseModel, "compute_features", compute_more_features)
    assert kgrl.load(model_directory).ask("person0", "citizen_of").to_dict() == expected


def test_build_feature_schema_refuses_duplicate_column(monkeypatch):
    monkeypatch.setattr(DistMultBaseModel, "feature_columns", ("kge_raw",))
    with register_base_model(), pytest.raises(ValueError, match="more than once: kge_raw"):
        build_feature_schema()


@pytest.mark.parametrize(
    ("attribute", "value", "expected"),
    [
        ("name", "gnn", "`name` or `report_key` .*: gnn"),
        ("name", "walker", "`name` or `report_key` .*: walker"),
        ("report_key", "examples", "`name` or `report_key` .*: examples"),
        ("name", "statistics", "stage `name` .*: statistics"),
        ("component_names", ("relation_prior",), "`component_names` .*: relation_prior"),
        ("component_names", ("distmult", "few_shot_reranker"), "`component_names` .*: few_shot_reranker"),
        ("feature_columns", ("kge_raw",), "more than once: kge_raw"),
    ],
)
def test_pipeline_rejects_name_collision_before_any_stage(monkeypatch, attribute, value, expected):
    saved_model = kgrl.load(FORMAT_1_MODEL)
    monkeypatch.setattr(DistMultBaseModel, attribute, value)
    monkeypatch.setattr(StageRunner, "run_stages", lambda *_: pytest.fail("A stage ran before the validation."))
    with register_base_model(), pytest.raises(ValueError, match=expected):
        Pipeline(saved_model.dataset).run_stages(saved_model.recipe)


def test_reserved_components_cover_saved_model(model):
    declared = {name for base_model in BASE_MODELS for name in base_model.component_names}
    assert model.bundle.components.keys() - declared <= set(RESERVED_COMPONENTS)
