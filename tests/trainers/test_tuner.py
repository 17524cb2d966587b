import csv
import json
import operator
import os
import pickle
import signal
import tempfile
import time
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import optuna
import pytest
import ray
from graphs import SMOKE_SETTINGS, assert_policy_learned, make_dataset, make_resolved_recipe
from hypothesis import given
from hypothesis import strategies as st
from ray import tune

import kgrl
from kgrl import KgrlError
from kgrl.recipe import Recipe
from kgrl.trainers.cycde.schedule import build_schedule
from kgrl.trainers.pipeline import Pipeline
from kgrl.trainers.placement import NodeResources
from kgrl.trainers.resources import ResourceRequest
from kgrl.trainers.tune.plan import (
    SearchPlan,
    TrialResources,
    plan_background_cpus,
    plan_resources,
    plan_trial_budget,
    select_trial_device,
    sum_final_time_fractions,
)
from kgrl.trainers.tune.schedulers import ResumableASHA
from kgrl.trainers.tune.search_space import SearchSpace
from kgrl.trainers.tune.trial import TrialProgress, format_trial_name
from kgrl.trainers.tune.tuner import SearchRequest, open_search


class ResultRecorder(tune.Callback):
    """Records the trial number and the result of each iteration, and then calls `on_result` with them."""

    def __init__(self, on_result=lambda trial, result: None):
        self.on_result = on_result
        self.results = []
        self.max_running_count = 0

    def on_trial_result(self, iteration, trials, trial, result, **_):
        self.results.append((trial.number, dict(result)))
        self.max_running_count = max(self.max_running_count, sum(other.status == "RUNNING" for other in trials))
        self.on_result(trial, result)

    def list_epochs(self, number):
        return [result["epoch"] for trial_number, result in self.results if trial_number == number]


@pytest.fixture
def write_space_file(tmp_path):
    def write_file(text):
        (tmp_path / "space.toml").write_text(text)
        return tmp_path / "space.toml"

    return write_file


def test_default_space_has_three_paper_settings_and_starts_from_base_recipe():
    base = Recipe.load()
    assert SearchSpace.load("default", base).get_initial_point(base) == {
        name: getattr(base, name) for name in ("cycle_length", "kl_weight", "raw_entity_weight")
    }
    assert SearchSpace.load("default", base).get_rungs() == [Fraction(1, 3), Fraction(2, 3), 1]
    assert SearchSpace.load("wide", base).get_initial_point(make_resolved_recipe())["learning_rate"] == 0.005
    assert SearchSpace.load("base-models", base).get_initial_point(make_resolved_recipe())["scorer_width"] == "auto"
    outside_base = base.with_overrides({"kl_weight": 5})
    assert SearchSpace.load("default", outside_base).get_initial_point(outside_base) is None


def test_rungs_fall_on_cycle_ends(write_space_file):
    space = SearchSpace.load(
        write_space_file("[cycle_length]\nchoices=[2,3]\n[epochs]\nchoices=[12,24]"), Recipe.load()
    )
    assert space.get_rungs() == [Fraction(1, 2), 1]
    for cycle_length, epochs in [(2, 12), (3, 12), (3, 24)]:
        recipe = space.base.with_overrides({"cycle_length": cycle_length, "epochs": epochs})
        assert build_schedule(recipe)[epochs // 2 - 1].ends_cycle


def test_validation_count_is_independent_of_cycle_length(write_space_file):
    base = Recipe.load()
    space = SearchSpace.load("default", base)
    assert space.get_validation_epochs(base.with_overrides({"cycle_length": 2})) == {6, 7, 14, 15, 22, 23}
    assert space.get_validation_epochs(base) == {
        index for index, epoch in enumerate(build_schedule(base)) if epoch.runs_validation
    }
    assert len(space.get_validation_epochs(base)) == 6
    single_rung_space = SearchSpace.load(write_space_file("[cycle_length]\nchoices=[5,8]"), base)
    assert single_rung_space.get_validation_epochs(base) == space.get_validation_epochs(base)


@pytest.mark.parametrize(
    ("scheduler", "seconds", "trial_count", "cpu_count", "policy_seconds", "validation_fraction"),
    [
        ("asha", 1000, 2, 2, 790, 1),  # Concurrent: 850 s, less 60 s to validate.
        ("asha", 3000, 8, 2, 790, 1),  # Four, three and two sequential thirds of a trial.
        ("pbt", 4000, 8, 2, 790, 1),  # No early stops.
        ("pbt", 8000, 8, 1, 790, 1),  # Only one trial fits.
        ("asha", 100, 2, 2, 63.75, 21.25 / 60),  # A quarter of 85 s goes to validation.
        ("asha", 10, 2, 2, 2.5, 0.1),  # Trials are compared on at least 100 facts.
        ("asha", -5, 2, 2, 0, 0.1),
    ],
)
def test_trial_budget_assumes_early_stops_and_limits_validation(
    scheduler, seconds, trial_count, cpu_count, policy_seconds, validation_fraction
):
    plan = SearchPlan(SearchSpace.load("default", Recipe.load()), scheduler, trial_count, TrialResources("cpu", 2))
    budget = plan_trial_budget(plan, cpu_count, seconds, validation_seconds=60, fact_count=1000)
    assert (budget.policy_seconds, budget.validation_fraction) == pytest.approx((policy_seconds, validation_fraction))


@pytest.mark.parametrize(
    ("nodes", "device", "concurrency", "runner_count", "expected"),
    [
        ([(2, 0)], "cpu", None, None, (2, 0, 0)),
        ([(16, 1)], "cpu", None, None, (12, 0, 0)),
        ([(0, 0), (64, 0)], "cpu", None, None, (12, 1, 0)),
        ([(16, 0)], "cpu", None, 3, (4, 3, 0)),
        ([(16, 1)], "cuda", None, None, (4, 3, 0.25)),
        ([(16, 1)], "cuda", 12, None, (12, 0, 0.0833)),
        ([(2, 1), (14, 0)], "cuda", None, None, (2, 7, 0.5)),
        ([(8, 0.5)], "cuda", None, None, (2, 3, 0.25)),
        ([(2, 0)], "cpu", 8, None, (8, 0, 0)),  # An autoscaler can add the rest.
    ],
)
def test_plan_resources_divides_nodes(nodes, device, concurrency, runner_count, expected):
    resources = plan_resources([NodeResources(*node) for node in nodes], device, 12, concurrency, runner_count)
    assert resources == (device, *expected)


@pytest.mark.parametrize(
    ("cpus", "edge_count", "expected"), [(16, 500_000, "cuda"), (16, 5000, "cpu"), (4, 5000, "cuda")]
)
def test_select_trial_device_prefers_many_cpus_for_small_graph(cpus, edge_count, expected):
    assert select_trial_device([NodeResources(cpus, 1)], edge_count) == expected


@pytest.mark.parametrize(("cpu_count", "runner_count", "expected"), [(16, 11, 4), (16, 12, 0), (4, 0, 1), (3, 0, 0)])
def test_plan_background_cpus_leaves_cpus_for_one_trial(cpu_count, runner_count, expected):
    assert plan_background_cpus(cpu_count, TrialResources(runner_count=runner_count)) == expected


@given(st.integers(1, 256), st.integers(0, 8), st.integers(1, 100), st.booleans())
def test_plan_resources_default_fits_machine(cpus, gpus, trial_count, has_background_work):
    device = "cuda" if gpus else "cpu"
    resources = plan_resources([NodeResources(cpus, gpus)], device, trial_count, None, None, has_background_work)
    assert 1 <= resources.concurrency <= trial_count
    assert resources.concurrency * len(resources.bundles) <= cpus
    assert not gpus or gpus * int(1 / resources.gpus) >= resources.concurrency + has_background_work


@pytest.mark.parametrize(
    ("setting", "trains_policy", "scored_stages", "trial_stages", "varied_stages"),
    [
        ("kl_weight", True, [], [], []),
        ("max_hops", True, [], [], ["gnn"]),
        ("seed", True, [], ["kge"], ["kge", "gnn", "text", "meta_learner"]),
        ("scorer_width", False, ["kge"], ["kge"], ["kge"]),
        ("gnn_hidden_dim", False, ["gnn"], ["gnn"], ["gnn"]),
        ("reader_rate", False, ["meta_learner"], ["meta_learner"], ["meta_learner"]),
        ("adaptation_steps", False, ["meta_learner"], [], []),
    ],
)
def test_search_space_selects_stages_by_setting(
    write_space_file, setting, trains_policy, scored_stages, trial_stages, varied_stages
):
    base = Recipe.load().with_overrides({"text": True})
    space = SearchSpace.load(write_space_file(f"[{setting}]\nchoices=[8]"), base)
    assert (space.trains_policy, space.scored_stages, space.trial_stages) == (
        trains_policy,
        scored_stages,
        trial_stages,
    )
    assert set(space.varied_stages) == set(varied_stages)


@pytest.mark.parametrize(
    ("space_name", "text", "expected"),
    [("default", False, 0.17), ("default", True, 0.34), ("base-models", False, 0.45)],
)
def test_final_time_fraction_includes_all_remaining_stages(space_name, text, expected):
    data = Pipeline(make_dataset([("a", "r", "b")])).data
    settings = {"text": text, "base_model_time_fraction": 0.55, "reranker_time_fraction": 0.17}
    space = SearchSpace.load(space_name, Recipe.load().with_overrides(settings))
    assert sum_final_time_fractions(space, data, fits_base_models=False) == pytest.approx(expected / 2)
    assert sum_final_time_fractions(space, data, fits_base_models=True) == pytest.approx((expected + 0.55) / 2)


def test_clip_settings_keeps_perturbed_values_in_range():
    settings = {"cycle_length": 8, "kl_weight": 0.0005, "raw_entity_weight": 1.4}
    expected = {"cycle_length": 8, "kl_weight": 0.001, "raw_entity_weight": 1}
    assert SearchSpace.load("default", Recipe.load()).clip_settings(settings) == expected


def test_format_trial_name_is_one_short_path_component():
    assert format_trial_name(3, {"width": 8, "kl_weight": 0.012345}) == "trial-03,width=8,kl_weight=0.0123"
    name = format_trial_name(3, {"text_model": "../a b/" * 100})
    assert name.startswith("trial-03,text_model=.._a_b_")
    assert len(name) == 120


@pytest.mark.parametrize(
    "name", sorted(Recipe.model_fields.keys() - {"pbt_schedule", "target_relations", "hold_out", "path_types"})
)
def test_search_space_accepts_every_setting(write_space_file, name):
    base = Recipe.load().with_overrides({"text": True})
    value = getattr(base, name)
    space = SearchSpace.load(write_space_file(f"[{name}]\nchoices = [{json.dumps(value)}]"), base)
    assert space.get_initial_point(base) == {name: value}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[kl_wieght]\nchoices=[1]", 'Did you mean "kl_weight"'),
        ("kl_weight = 1", "needs either a list of choices, or low and high"),
        ("[raw_entity_weight]\nlow=0\nhigh=2", "less than or equal to 1"),
        ("[kl_weight]\nlow=0\nhigh=1\nlog=true", "log"),
        ("", "names no setting"),
        ('[hold_out]\nchoices=["facts"]', "hold_out cannot be searched"),
        ('[path_types]\nchoices=[["a"]]', "path_types cannot be searched"),
        ('[target_relations]\nchoices=[["a"]]', "target_relations cannot be searched"),
    ],
)
def test_search_space_rejects_invalid_file(write_space_file, text, message):
    with pytest.raises(KgrlError, match=message):
        SearchSpace.load(write_space_file(text), Recipe.load())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 0}, "--trials must be at least 1"),
        ({"concurrency": 0}, "--concurrency must be at least 1"),
        ({"scheduler": "fifo"}, 'No scheduler "fifo"'),
        ({"scheduler": "pbt", "space": "base-models"}, "the space has none of them"),
        ({"scheduler": "pbt", "settings": {"epochs": 8}}, "Raise epochs"),
        ({}, "too small to tune"),
    ],
)
def test_tune_rejects_invalid_request(tmp_path, options, message):
    with pytest.raises(KgrlError, match=message):
        kgrl.tune(make_dataset([("a", "r", "b")]), tmp_path / "s", **options)
    assert not list(tmp_path.iterdir())


def test_resume_rejects_other_data_settings_and_scheduler(tmp_path):
    dataset = make_dataset([("a", "r", "b")])
    request = SearchRequest(SearchSpace.load("default", Recipe.load()), ResourceRequest())
    with open_search(tmp_path, dataset, request, resume=False) as checkpoints:
        checkpoints.save_state("search", {}, {})
    with pytest.raises(KgrlError, match="already holds a search"):
        kgrl.tune(dataset, tmp_path)
    with pytest.raises(KgrlError, match="the entity ids and text differ"):
        kgrl.tune(make_dataset([("a", "r", "c")]), tmp_path, resume=True)
    with pytest.raises(KgrlError, match="the entity ids and text differ"):
        kgrl.tune(replace(dataset, entities=dataset.entities.replace_types({0: ("City",)})), tmp_path, resume=True)
    with pytest.raises(KgrlError, match="layers was 1 and is now 2"):
        kgrl.tune(dataset, tmp_path, settings={"layers": 2}, resume=True)
    with pytest.raises(KgrlError, match="the range of width"):
        kgrl.tune(dataset, tmp_path, space="wide", resume=True)
    with pytest.raises(KgrlError, match="--scheduler was asha and is now pbt"):
        kgrl.tune(dataset, tmp_path, scheduler="pbt", resume=True)


@pytest.mark.parametrize(("score", "expected_decision"), [(0.4, "STOP"), (0.6, "CONTINUE")])
def test_resumable_asha_compares_with_restored_trials(score, expected_decision):
    scheduler = ResumableASHA(rung_count=3)
    scheduler.set_search_properties("score", "max")
    scheduler.on_trial_add(None, SimpleNamespace(trial_id="01", progress=TrialProgress(scores=[0.5])))
    trial = SimpleNamespace(trial_id="02", progress=TrialProgress())
    scheduler.on_trial_add(None, trial)
    assert scheduler.on_trial_result(None, trial, {"rung": 1, "score": score}) == expected_decision


@pytest.mark.parametrize(
    ("file_name", "message"),
    [
        ("opinions.safetensors", "an earlier version of kgrl wrote opinions.safetensors"),
        ("checkpoint-search.safetensors", "is damaged"),
        ("notes.txt", "is not empty and holds no search"),
    ],
)
def test_tune_rejects_directory_that_it_cannot_resume(tmp_path, file_name, message):
    (tmp_path / file_name).write_text("content")
    with pytest.raises(KgrlError, match=message):
        kgrl.tune(make_dataset([("a", "r", "b")]), tmp_path, resume=True)
    assert [path.name for path in tmp_path.iterdir()] == [file_name]


@pytest.mark.slow
@pytest.mark.ci
def test_tune_finds_relevant_setting_and_resumes_running_trial(
    ray_runtime, synthetic_dataset_directory, write_space_file, tmp_path
):
    """The synthetic rule has two hops, so a trial with `max_hops=1` cannot learn it."""
    output_directory = tmp_path / "search"
    settings = SMOKE_SETTINGS | {"max_hops": 1, "epoch_updates": 8, "learning_rate": 0.01, "entity_learning_rate": 0.01}
    space = write_space_file("[max_hops]\nchoices=[1,2]\n[kl_weight]\nlow=0.01\nhigh=1\nlog=true")
    ended_trials = []
    arguments = {"space": space, "trials": 8, "settings": settings, "device": "cpu", "on_trial": ended_trials.append}
    interrupted_numbers = []

    def interrupt_after_first_rung(trial, result):
        if len(ended_trials) >= 2 and result.get("epoch") == 5:
            interrupted_numbers.append(trial.number)
            signal.raise_signal(signal.SIGINT)

    sigint_handler = signal.getsignal(signal.SIGINT)
    callbacks = [ResultRecorder(interrupt_after_first_rung)]
    with pytest.raises(KeyboardInterrupt):
        kgrl.tune(synthetic_dataset_directory, output_directory, **arguments, callbacks=callbacks)
    recorder = ResultRecorder()
    tuned = kgrl.tune(synthetic_dataset_directory, output_directory, **arguments, resume=True, callbacks=[recorder])

    assert signal.getsignal(signal.SIGINT) == sigint_handler
    assert recorder.list_epochs(interrupted_numbers[0]) == [5, 6, 7, 8]
    get_number = operator.attrgetter("number")
    assert sorted(tuned.trials, key=get_number) == sorted(ended_trials, key=get_number)
    assert sorted(map(get_number, ended_trials)) == list(range(1, 9))
    assert {trial.status for trial in ended_trials} == {"finished", "stopped early"}
    best = kgrl.load(output_directory / "best")
    assert best.recipe.max_hops == 2
    assert best.recipe.kl_weight == tuned.trials[0].settings["kl_weight"]
    assert_policy_learned(best, min_mrr=0.9)
    assert best.evaluate()["tail"]["mrr"] > 0.9
    assert Recipe.load(output_directory / "best" / "recipe.toml") == best.recipe
    with (output_directory / "trials.csv").open() as file:
        assert [int(row["trial"]) for row in csv.DictReader(file)] == list(map(get_number, tuned.trials))
    assert {path.name for path in output_directory.glob("*.png")} == {"max_hops.png", "kl_weight.png"}

    results = {int(result.metrics["trial_id"]): result for result in tuned.result_grid}
    assert tuned.result_grid.get_best_result().metrics["score"] == max(trial.scores[-1] for trial in ended_trials)
    for trial in ended_trials:
        result = results[trial.number]
        assert result.config == trial.settings
        assert result.metrics_dataframe["score"].dropna().tolist() == trial.scores
        assert Path(result.path).name == format_trial_name(trial.number, trial.settings)
        assert any(b"ray/tune/score" in file.read_bytes() for file in Path(result.path).glob("events.out.tfevents.*"))
    assert len(tune.ExperimentAnalysis(output_directory / "tune").trials) == 8


class UnpicklingDetector:
    def __init__(self, marker_directory):
        self.marker_directory = marker_directory

    def __reduce__(self):
        return os.mkdir, (str(self.marker_directory),)


@pytest.mark.slow
def test_larger_trial_count_extends_moved_search_without_unpickling(
    ray_runtime, synthetic_dataset_directory, write_space_file, tmp_path, monkeypatch
):
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    monkeypatch.chdir(tmp_path)
    initial_ray_results = set(Path.home().glob("ray_results/*"))
    arguments = {"space": write_space_file("[kl_weight]\nlow=0.001\nhigh=1"), "settings": SMOKE_SETTINGS}
    with pytest.raises(ZeroDivisionError):
        kgrl.tune(synthetic_dataset_directory, "first", trials=1, on_trial=lambda _: 1 / 0, **arguments)
    output_directory = Path("first").rename("search [1] #50%")
    for path in [*output_directory.rglob("*.pkl"), *output_directory.rglob("experiment_state-*.json")]:
        path.write_bytes(pickle.dumps(UnpicklingDetector(tmp_path / "unpickled")))
    recorder = ResultRecorder()
    tuned = kgrl.tune(
        synthetic_dataset_directory, output_directory, trials=2, resume=True, callbacks=[recorder], **arguments
    )
    assert [trial.status for trial in tuned.trials if trial.number == 1] == ["finished"]
    assert {number for number, _ in recorder.results} == {2}
    assert len({trial.settings["kl_weight"] for trial in tuned.trials}) == len(tuned.result_grid) == 2
    assert {path.name for path in tmp_path.iterdir()} == {"tmp", "space.toml", output_directory.name}
    assert not [path for path in temporary_directory.iterdir() if not path.name.startswith("torchinductor")]
    assert set(Path.home().glob("ray_results/*")) == initial_ray_results


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space_text", "message"),
    [("[learning_rate]\nchoices=[1e12]", "diverged"), ("[width]\nchoices=[4]\n[heads]\nchoices=[16]", "heads")],
)
def test_tune_reports_cause_when_all_trials_fail(
    ray_runtime, synthetic_dataset_directory, write_space_file, tmp_path, space_text, message
):
    arguments = {"space": write_space_file(space_text), "trials": 1, "settings": SMOKE_SETTINGS | {"heads": 2}}
    with pytest.raises(KgrlError, match=rf"No trial finished\..*{message}"):
        kgrl.tune(synthetic_dataset_directory, tmp_path / "s", **arguments)


@pytest.mark.slow
def test_pbt_survives_failures_and_records_replayable_schedule(
    ray_runtime, synthetic_dataset_directory, write_space_file, tmp_path, monkeypatch
):
    """Trial 1 cannot learn, trial 2 diverges, and trial 3 loses its process once. Trial 1 must clone trial 3."""
    space = write_space_file(
        "[learning_rate]\nchoices=[1e-9, 1e12, 0.01]\n[cycle_length]\nchoices=[2,4]\n"
        "[kl_weight]\nlow=0.001\nhigh=1\nlog=true\n[raw_entity_weight]\nlow=0\nhigh=1"
    )
    learning_rates = iter([1e-9, 1e12, 0.01])
    ask = optuna.Study.ask

    def ask_next_learning_rate(study, distributions):
        if not study.get_trials(states=[optuna.trial.TrialState.WAITING]):
            study.enqueue_trial({"learning_rate": next(learning_rates), "kl_weight": 0.03})
        return ask(study, distributions)

    monkeypatch.setattr(optuna.Study, "ask", ask_next_learning_rate)
    killed_numbers = []

    def inject_faults(trial, result):
        if trial.number == 3 and result["epoch"] == 6:
            if not killed_numbers:
                killed_numbers.append(trial.number)
                ray.kill(trial.temporary_state.ray_actor)
        elif trial.number == 3 and result["epoch"] == 8:
            trial.progress.scores[-1] = 0  # So that the clone wins.

    settings = SMOKE_SETTINGS | {"epoch_updates": 8, "entity_learning_rate": 1e-9}
    recorder = ResultRecorder(inject_faults)
    arguments = {"space": space, "trials": 3, "scheduler": "pbt", "concurrency": 1, "settings": settings}
    tuned = kgrl.tune(synthetic_dataset_directory, tmp_path / "s", callbacks=[recorder], **arguments)

    clone, source, failed = tuned.trials
    assert (clone.number, source.number, failed.number) == (1, 3, 2)
    assert (clone.status, source.status, failed.status) == ("finished", "finished", "failed")
    assert "diverged" in failed.error
    assert tuned.result_grid.num_errors == 1
    assert recorder.max_running_count == 1
    assert [recorder.list_epochs(3).count(epoch) for epoch in (4, 5, 8)] == [1, 2, 1]  # It restarted at the rung.
    assert clone.scores[0] == source.scores[0]
    assert clone.settings["learning_rate"] == 0.01
    assert clone.settings["kl_weight"] != source.settings["kl_weight"]
    recipe = Recipe.load(tmp_path / "s" / "best" / "recipe.toml")
    assert recipe.for_epoch(3).model_dump(include=set(source.settings)) == source.settings
    assert recipe.for_epoch(4).model_dump(include=set(clone.settings)) == clone.settings
    replayed = kgrl.train(synthetic_dataset_directory, recipe=recipe, device="cpu")
    for name, weight in tuned.model.bundle.components["policy"].items():
        np.testing.assert_allclose(replayed.bundle.components["policy"][name], weight, atol=1e-3, err_msg=name)


@pytest.mark.slow
def test_tune_scores_and_shares_base_models(ray_runtime, synthetic_dataset_directory, write_space_file, tmp_path):
    space = write_space_file("[kge_learning_rate]\nchoices=[1e-9, 0.3]\n[gnn_learning_rate]\nchoices=[1e-9, 0.01]")
    settings = SMOKE_SETTINGS | {"scorer_updates": 100, "surveyor_updates": 100, "gnn_learning_rate": 1e-9}
    recorder = ResultRecorder()
    arguments = {"space": space, "trials": 8, "concurrency": 1, "settings": settings, "callbacks": [recorder]}
    tuned = kgrl.tune(synthetic_dataset_directory, tmp_path / "s", **arguments)
    assert not any(result["epoch"] for _, result in recorder.results)
    for name, learning_rate in [("kge", 0.3), ("gnn", 0.01)]:
        scores = {result.config[f"{name}_learning_rate"]: result.metrics[f"{name}_mrr"] for result in tuned.result_grid}
        assert scores[learning_rate] > 1.5 * scores[1e-9]
        assert getattr(tuned.model.recipe, f"{name}_learning_rate") == learning_rate
        assert len(list((tmp_path / "s").glob(f"checkpoint-{name}-*"))) == 2
    fitted_stages = [result["fitted"] for _, result in recorder.results if "fitted" in result]
    assert sorted(fitted_stages) == ["gnn", "gnn", "kge", "kge"]


@pytest.mark.slow
def test_timed_search_sizes_trials_to_fit(ray_runtime, synthetic_dataset_directory, write_space_file, tmp_path):
    space = write_space_file("[seed]\nchoices=[1,2]\n[scorer_width]\nlow=8\nhigh=32")
    start_time = time.monotonic()
    settings = SMOKE_SETTINGS | {"epoch_updates": "auto", "scorer_updates": "auto"}
    tuned = kgrl.tune(synthetic_dataset_directory, tmp_path / "s", space=space, trials=2, minutes=2, settings=settings)
    assert time.monotonic() - start_time < 120
    assert len(tuned.trials) == 2
    assert tuned.model.recipe.scorer_width == tuned.trials[0].settings["scorer_width"]
    assert "auto" not in (tuned.model.recipe.epoch_updates, tuned.model.recipe.scorer_updates)


@pytest.mark.slow
def test_tune_saves_model_when_time_runs_out(ray_runtime, synthetic_dataset_directory, tmp_path, caplog):
    settings = SMOKE_SETTINGS | {"epoch_updates": "auto"}
    tuned = kgrl.tune(synthetic_dataset_directory, tmp_path / "s", trials=20, minutes=0.01, settings=settings)
    assert 1 <= len(tuned.trials) < 20
    assert "over --minutes" in caplog.text
    assert "fewer --trials" in caplog.text
    assert kgrl.load(tmp_path / "s" / "best").recipe == tuned.model.recipe
