"""The pipeline's cache, its division of a time limit, and the resolved recipe. None of this needs Ray."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from graphs import SMOKE_SETTINGS, make_dataset, make_resolved_recipe, make_synthetic_facts

from kgrl import KgrlError
from kgrl.budget import Budget
from kgrl.nn.policy import PathPolicy
from kgrl.nn.tensor_utils import to_arrays
from kgrl.recipe import BUDGET_KEYS, Recipe, ResolvedRecipe
from kgrl.trainers.checkpoint import CheckpointStore
from kgrl.trainers.pipeline import Pipeline, list_base_model_stages, list_stages
from kgrl.trainers.stage import DurationRange
from kgrl.trainers.stage_graph import StageGraph
from kgrl.trainers.time_allocation import TimeAllocator

RECIPE = Recipe.load().with_overrides(SMOKE_SETTINGS)


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(make_dataset(make_synthetic_facts()[0]))


def test_list_stages_declares_earlier_inputs_and_existing_settings():
    names = []
    for spec in list_stages():
        assert set(spec.inputs) <= set(names), spec.name
        assert set(spec.settings or ()) <= set(Recipe.model_fields), spec.name
        names.append(spec.name)
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(
    ("overrides", "expected_stages"),
    [
        ({"kl_weight": 1.0}, set()),
        ({"kge_batch_size": 64}, {"kge"}),
        ({"kge_learning_rate": 0.1}, {"kge"}),
        ({"kge_negatives": 16}, {"kge"}),
        ({"gnn_hidden_dim": 8}, {"gnn"}),
        ({"gnn_batch_size": 8}, {"gnn"}),
        ({"gnn_learning_rate": 0.1}, {"gnn"}),
        ({"max_hops": 3}, {"rules", "gnn"}),
    ],
    ids=str,
)
def test_run_stages_reruns_exactly_the_stages_that_a_setting_changes(pipeline, overrides, expected_stages):
    first = pipeline.run_stages(RECIPE, list_base_model_stages()).outputs
    second = pipeline.run_stages(RECIPE.with_overrides(overrides), list_base_model_stages()).outputs
    assert {name for name in first if first[name] is not second[name]} == expected_stages
    for name in expected_stages - {"rules"}:
        weights = second[name].components[name]
        assert any(not np.array_equal(array, weights[key]) for key, array in first[name].components[name].items())


def test_pickled_pipeline_caches_a_stage_under_the_step_counts_that_ran(pipeline):
    recipe = RECIPE.with_overrides({"scorer_updates": "auto"})
    result = pipeline.run_stages(recipe, ["kge"], Budget(seconds=0))
    assert result.step_counts == {"scorer_updates": (1,) * 10}
    events = []
    pickle.loads(pickle.dumps(pipeline)).run_stages(result.recipe, ["kge"], observer=events.append)
    assert events == []


def test_base_model_validation_mrr_rises_during_training(pipeline):
    history = pipeline.run_stages(RECIPE.with_overrides({"surveyor_updates": 60}), ["gnn"]).outputs["gnn"].history
    untrained_recipe = RECIPE.with_overrides({"gnn_learning_rate": 1e-9})
    untrained_history = pipeline.run_stages(untrained_recipe, ["gnn"]).outputs["gnn"].history
    assert history[-1]["valid_mrr"] > untrained_history[-1]["valid_mrr"] + 0.1


def build_stage_graph(learner_count, **settings):
    recipe = RECIPE.with_overrides(settings)
    data = SimpleNamespace(final_data=SimpleNamespace(dataset=SimpleNamespace(few_shot=[])))
    specs = [spec for spec in list_stages() if spec.is_enabled(recipe, data)]
    return StageGraph(specs, specs, recipe, learner_count)


def simulate_run(graph, max_seconds, limit_seconds, clock, min_reranker_seconds=0, kge_weight=1):
    """Return each stage's duration, if it uses its budgets up to `max_seconds` and starts as early as it can."""
    allocator = TimeAllocator(Budget(seconds=limit_seconds), graph)
    allocator.start_stage()
    allocator.required_seconds["reranker"] = DurationRange(min_reranker_seconds, max_seconds["reranker"])
    end_times = {}
    durations = {}
    for spec in graph.specs:
        predecessors = [other for other in graph.specs if spec in graph.list_successors(other)]
        start_time = clock.seconds = max((end_times[other.name] for other in predecessors), default=0)
        history = []
        for remaining_intervals in range(10, 0, -1):
            weights = [kge_weight if spec.name == "kge" else 1] * remaining_intervals
            budget = allocator.allocate_interval(spec, weights, history)
            history.append({"validation_seconds": 1 if spec.name == "policy" else 0})
            clock.seconds += min(budget.remaining_seconds, max_seconds.get(spec.name, 0) / 10)
            clock.seconds += history[-1]["validation_seconds"]
            allocator.remaining_by_stage[spec.name] = (remaining_intervals - 1) / 10
        end_times[spec.name] = clock.seconds
        durations[spec.name] = clock.seconds - start_time
    assert clock.seconds <= limit_seconds + 1e-6
    return durations


@pytest.mark.parametrize(
    ("learner_count", "kge_seconds", "reranker_seconds", "expected_seconds"),
    [
        (2, 1e4, 1e4, (830, 550, 280, 170)),
        (2, 100, 1e4, (830, 100, 730, 170)),
        (2, 100, 50, (950, 100, 850, 50)),
        (1, 1e4, 1e4, (275, 275, 280, 170)),
    ],
)
def test_time_limit_follows_the_fractions_and_gives_unused_time_to_successors(
    monkeypatch, learner_count, kge_seconds, reranker_seconds, expected_seconds
):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr("kgrl.budget.time", SimpleNamespace(monotonic=lambda: clock.seconds))
    max_seconds = {"gnn": 1e4, "kge": kge_seconds, "policy": 1e4, "reranker": reranker_seconds}
    durations = simulate_run(build_stage_graph(learner_count), max_seconds, 1000, clock)
    assert [durations[name] for name in max_seconds] == pytest.approx(expected_seconds, abs=5)


def test_time_limit_reserves_the_rerankers_minimum_above_its_fraction(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr("kgrl.budget.time", SimpleNamespace(monotonic=lambda: clock.seconds))
    max_seconds = dict.fromkeys(("gnn", "kge", "policy", "reranker"), 1e4)
    durations = simulate_run(build_stage_graph(2), max_seconds, 1000, clock, min_reranker_seconds=300)
    assert durations["reranker"] == pytest.approx(300, abs=5)


@pytest.mark.parametrize(("kge_weight", "expected_kge_seconds"), [(0.3, 308), (2, 661)])
def test_interval_weights_move_time_between_stages_of_one_learner(monkeypatch, kge_weight, expected_kge_seconds):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr("kgrl.budget.time", SimpleNamespace(monotonic=lambda: clock.seconds))
    max_seconds = dict.fromkeys(("gnn", "kge", "policy", "reranker"), 1e4)
    durations = simulate_run(build_stage_graph(2), max_seconds, 1000, clock, kge_weight=kge_weight)
    expected_seconds = (830, expected_kge_seconds, 830 - expected_kge_seconds, 170)
    assert [durations[name] for name in max_seconds] == pytest.approx(expected_seconds, abs=5)


def test_stage_graph_runs_gnn_beside_kge_and_policy_and_gives_reranker_all_cpus():
    graph = build_stage_graph(2)
    ranks = {spec.name: graph.get_concurrent_rank(spec) for spec in graph.specs if graph.time_fractions[spec.name]}
    assert ranks == {"gnn": (1, 2), "kge": (0, 2), "policy": (0, 2), "reranker": (0, 1)}


@pytest.mark.parametrize("learner_count", [2, 4])
def test_stage_graph_loads_text_model_on_one_learner_beside_rule_mining(learner_count):
    indices = build_stage_graph(learner_count, text=True).learner_indices
    assert indices["relation_text"] == indices["text_features"] != indices["rules"] == indices["reranker"]


def test_stage_graph_gives_each_text_model_its_own_learner():
    indices = build_stage_graph(4, text=True).learner_indices
    assert {indices[name] for name in ("kge", "gnn", "text", "meta_learner")} == {0, 1, 2, 3}
    assert indices["few_shot"] != indices["reranker"]


def test_resumed_stages_keep_the_first_resolved_recipe(pipeline, tmp_path, monkeypatch):
    recipe = RECIPE.with_overrides({"scorer_width": "auto"})
    checkpoints = CheckpointStore(tmp_path, {})
    expected = pipeline.fork("cpu").run_stages(recipe, ["kge"], checkpoints=checkpoints).recipe
    monkeypatch.setattr("kgrl.trainers.auto_config.KGE_PARAMETER_COUNT", 1)
    assert pipeline.resolve_recipe(recipe).scorer_width != expected.scorer_width
    assert pipeline.fork("cpu").run_stages(recipe, ["kge"], checkpoints=checkpoints).recipe == expected


def test_timed_build_model_trains_pending_base_models_before_it_measures_the_reranker(pipeline):
    inputs = pipeline.build_inputs(RECIPE)
    policy_state = to_arrays(PathPolicy.from_config(inputs.recipe, inputs.dimensions).state_dict())
    history = [{"epoch": 1, "phase": "rl", "updates": 1}]
    bundle = pipeline.build_model(RECIPE.with_overrides({"seed": 5}), policy_state, history, Budget(seconds=60))
    assert bundle.components.keys() >= {"kge", "gnn", "reranker"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 1),
        ({"miss_weight": 1}, 0),
        ({"scorer_updates": [2] * 10}, 0),
        ({"miss_weight": 1, "evidence_weight": 2}, 2),
    ],
)
def test_auto_evidence_weight_is_zero_with_large_miss_reward_or_in_replay(pipeline, settings, expected):
    assert pipeline.resolve_recipe(RECIPE.with_overrides(settings)).evidence_weight == expected


@pytest.mark.parametrize(("name", "kge_batch_size"), [("default", 1024), ("paper", 512)])
def test_resolve_recipe_leaves_auto_only_in_step_counts_and_completeness(pipeline, name, kge_batch_size):
    recipe = pipeline.resolve_recipe(Recipe.load(name).with_overrides({"text_model": "none"}))
    auto_keys = {*BUDGET_KEYS, "completeness"}  # Marks refine the completeness after training.
    assert {key for key, value in recipe.model_dump().items() if value in ("auto", "by_degree")} == auto_keys
    assert recipe.kge_batch_size == kge_batch_size
    with pytest.raises(KgrlError, match="max_hops"):
        recipe.with_overrides({"max_hops": "auto"})
    assert Recipe.load(recipe).with_overrides({"max_hops": "auto"}).max_hops == "auto"


def test_resolved_recipe_gives_defaults_to_settings_that_a_saved_model_lacks():
    recipe = make_resolved_recipe("paper")
    old_settings = {key: value for key, value in recipe.model_dump().items() if not key.startswith(("kge_", "gnn_"))}
    assert ResolvedRecipe.from_settings(old_settings) == recipe == Recipe.load(recipe)
