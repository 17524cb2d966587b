import json
import os
import signal
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import ray
import safetensors.numpy
from graphs import (
    CONVERGENCE_SETTINGS,
    LEARNING_SETTINGS,
    SMOKE_SETTINGS,
    assert_policy_learned,
    evaluate_policy_mrr,
    make_dataset,
    make_synthetic_facts,
)
from processes import wait_until

import kgrl
from kgrl import KgrlError
from kgrl.budget import Budget
from kgrl.recipe import Recipe
from kgrl.trainers.checkpoint import read_checkpoint
from kgrl.trainers.compilation import compile_kernels
from kgrl.trainers.pipeline import Pipeline
from kgrl.trainers.policy_stage import PolicyStage

AUTO_SETTINGS = ("epoch_updates", "scorer_updates", "surveyor_updates", "judge_facts", "max_hops", "vicinity_size")

pytestmark = pytest.mark.usefixtures("ray_runtime")


def has_equal_weights(first, second):
    return all(
        np.array_equal(array, second.bundle.components[name][key])
        for name, component in first.bundle.components.items()
        for key, array in component.items()
    )


def read_history(model):
    return json.loads(model.bundle.training_files["history.json"])


def train_model(data, output_directory=None, settings=(), **arguments):
    return kgrl.train(
        data, output_directory, settings=SMOKE_SETTINGS | dict(settings), **({"device": "cpu"} | arguments)
    )


def interrupt_after_epoch(epoch):
    def interrupt_run(progress):
        if progress.epoch == epoch:
            raise KeyboardInterrupt

    return interrupt_run


@pytest.fixture(scope="module")
def baseline_model(ray_runtime, synthetic_dataset_directory):
    return train_model(synthetic_dataset_directory)


def train_policy(pipeline, settings=()):
    """Return the policy's weights. The later stages, which this skips, take most of a training run."""
    recipe = Recipe.load().with_overrides(SMOKE_SETTINGS | dict(settings))
    return pipeline.run_stages(recipe, ["policy"]).outputs["policy"].components["policy"]


@pytest.fixture(scope="module")
def pipeline(synthetic_dataset_directory):
    return Pipeline(kgrl.read(synthetic_dataset_directory))


@pytest.fixture(scope="module")
def baseline_policy(ray_runtime, pipeline):
    weights = train_policy(pipeline)
    np.testing.assert_equal(train_policy(pipeline), weights)  # Otherwise any setting would seem to change them.
    return weights


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_policy_learns_synthetic_rule_with_each_recipe(synthetic_dataset_directory, tiny_bert, recipe):
    model = train_model(
        synthetic_dataset_directory,
        settings=CONVERGENCE_SETTINGS | {"text_model": str(tiny_bert)},
        recipe=recipe,
    )
    assert_policy_learned(model)
    assert model.evaluate()["tail"]["mrr"] > 0.95


@pytest.mark.parametrize("seq2seq_fraction", [0, 1])
def test_policy_learns_synthetic_rule_with_single_phase(synthetic_dataset_directory, seq2seq_fraction):
    model = train_model(
        synthetic_dataset_directory,
        settings=LEARNING_SETTINGS | {"first_seq2seq_share": seq2seq_fraction, "last_seq2seq_share": seq2seq_fraction},
    )
    assert {metrics["phase"] for metrics in read_history(model)} == {"seq2seq" if seq2seq_fraction else "rl"}
    assert evaluate_policy_mrr(model) > 0.95


def test_train_on_random_graph_scores_at_random_baseline():
    rng = np.random.default_rng(0)
    facts = sorted({(f"e{h}", f"r{r % 3}", f"e{t}") for h, r, t in rng.integers(300, size=(2400, 3)) if h != t})
    facts = [tuple(fact) for fact in rng.permutation(facts).tolist()]
    model = train_model(make_dataset(facts[400:], test=facts[:400]), settings=LEARNING_SETTINGS)
    scores = model.evaluate()
    random_mrr = np.mean(1 / np.arange(1, 301))
    assert max(result["both"]["mrr"] for result in [scores, *scores["alone"].values()]) < 1.6 * random_mrr
    assert max(model.confidence(facts[:400])) < 0.1
    assert read_history(model)[-1]["hit_rate"] < 0.05  # A label leak would let the policy reach the training targets.


@pytest.mark.parametrize(
    "overrides",
    [
        {"cycle_length": 2},
        {"kl_weight": 1.0},
        {"raw_entity_weight": 0.1},
        {"negative_actions": 3},
        {"seed": 1},
        {"encoder": False},
        {"miss_weight": 1.0},
        {"scorer": "conve"},
    ],
    ids=str,
)
def test_setting_changes_policy_weights(pipeline, baseline_policy, overrides):
    weights = train_policy(pipeline, overrides)
    assert not all(np.array_equal(array, baseline_policy[key]) for key, array in weights.items())


def test_relation_text_changes_relation_embeddings(synthetic_dataset_directory, pipeline, tiny_bert, tmp_path):
    (tmp_path / "relations.tsv").write_text("id\tname\tdescription\nlives_in\tlives in\ttown\n")
    settings = {"text_model": str(tiny_bert)}
    described_pipeline = Pipeline(kgrl.read(synthetic_dataset_directory, relations=tmp_path / "relations.tsv"))
    embeddings = train_policy(pipeline, settings)["relations"]
    assert not np.array_equal(embeddings, train_policy(described_pipeline, settings)["relations"])


def test_train_is_invariant_to_row_order_and_test_facts(baseline_model):
    facts, _ = make_synthetic_facts()
    assert has_equal_weights(
        train_model(make_dataset(facts[::-1], test=[("a stranger", "a new relation", "city0")])), baseline_model
    )


def test_paper_recipe_sets_raw_entity_weight_from_graph_density():
    facts, _ = make_synthetic_facts()
    recipe = Recipe.load("paper").with_overrides(SMOKE_SETTINGS)
    dense_facts = facts + [(head, f"also_{relation}", tail) for head, relation, tail in facts]
    assert Pipeline(make_dataset(dense_facts)).resolve_recipe(recipe).raw_entity_weight == 0
    assert Pipeline(make_dataset(facts[:400])).resolve_recipe(recipe).raw_entity_weight == 0.5


@pytest.mark.slow
def test_timed_run_saves_recipe_that_reproduces_model(synthetic_dataset_directory, tmp_path):
    timed_model = train_model(
        synthetic_dataset_directory, tmp_path / "m", dict.fromkeys(AUTO_SETTINGS, "auto"), minutes=0.75
    )
    assert len(set(timed_model.recipe.epoch_updates)) > 1
    assert (
        "auto"
        not in timed_model.recipe.model_dump(
            exclude={"reader_updates", "matcher_updates", "lessons", "completeness"}
        ).values()
    )
    assert has_equal_weights(
        kgrl.train(synthetic_dataset_directory, recipe=tmp_path / "m" / "recipe.toml", device="cpu"), timed_model
    )


@pytest.mark.slow
def test_timed_run_uses_most_of_its_time_limit(synthetic_dataset_directory):
    compile_kernels()
    start_time = time.monotonic()
    train_model(synthetic_dataset_directory, settings=dict.fromkeys(AUTO_SETTINGS, "auto"), minutes=0.75)
    assert 0.75 * 45 < time.monotonic() - start_time < 45


@pytest.mark.slow
@pytest.mark.parametrize(("evidence_weight", "phases"), [(0, ["seq2seq", "rl"]), (1, ["rl"])])
def test_train_keeps_best_checkpoint(synthetic_dataset_directory, evidence_weight, phases):
    settings = {"learning_rate": 0.3, "epoch_updates": 10, "evidence_weight": evidence_weight}
    for seed in range(8):  # At this learning rate the scores fluctuate, differently on each machine.
        model = train_model(synthetic_dataset_directory, settings=settings | {"seed": seed})
        validations = [metrics for metrics in read_history(model) if "valid_mrr" in metrics]
        scores = [metrics["valid_mrr"] for metrics in validations if metrics["phase"] in phases]
        best_phase = max(validations, key=lambda metrics: metrics["valid_mrr"])["phase"]
        if max(scores) != scores[-1] and best_phase == "seq2seq":
            break
    inputs = Pipeline(model.dataset).build_inputs(model.recipe)
    assert max(scores) != scores[-1]
    assert best_phase == "seq2seq"
    policy = model.predictor.candidate_generator.search.policy
    assert inputs.evaluate_policy(policy, inputs.validation_splits.checkpoints)["mrr"] == max(scores)


@pytest.mark.parametrize("epoch", [1, 2, 3, 5, 8])
def test_resume_matches_uninterrupted_run(synthetic_dataset_directory, baseline_model, tmp_path, epoch):
    with pytest.raises(KeyboardInterrupt):
        train_model(synthetic_dataset_directory, tmp_path / "m", on_progress=interrupt_after_epoch(epoch))
    progress_events = []
    resumed_model = train_model(
        synthetic_dataset_directory, tmp_path / "m", resume=True, on_progress=progress_events.append
    )
    assert progress_events[0].epoch == epoch
    assert has_equal_weights(resumed_model, baseline_model)
    assert [metrics.get("rl_loss") for metrics in read_history(resumed_model)] == [
        metrics.get("rl_loss") for metrics in read_history(baseline_model)
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["m"]
    assert has_equal_weights(train_model(synthetic_dataset_directory, tmp_path / "m", resume=True), baseline_model)


@pytest.mark.parametrize("kge_name", ["complex", "conve"])
def test_resume_keeps_completed_base_model_intervals(synthetic_dataset_directory, tmp_path, kge_name):
    checkpoint_file = tmp_path / "m.run" / "checkpoint-kge.safetensors"

    def read_kge_history():
        return read_checkpoint(checkpoint_file)[1]["history"] if checkpoint_file.exists() else []

    def interrupt_run(_):
        if len(read_kge_history()) == 4:
            raise KeyboardInterrupt

    settings = {"scorer": kge_name, "epochs": 1}
    with pytest.raises(KeyboardInterrupt):
        train_model(synthetic_dataset_directory, tmp_path / "m", settings, on_progress=interrupt_run)
    saved_history = read_kge_history()
    resumed_model = train_model(synthetic_dataset_directory, tmp_path / "m", settings, resume=True)
    assert json.loads(resumed_model.bundle.training_files["stages.json"])["kge"][:4] == saved_history
    assert has_equal_weights(resumed_model, train_model(synthetic_dataset_directory, settings=settings))


def test_train_reuses_warm_learners_and_releases_their_cpus(synthetic_dataset_directory, baseline_model):
    def list_live_actors():
        return {actor_id for actor_id, actor in ray._private.state.actors().items() if actor["State"] == "ALIVE"}

    actors_before = list_live_actors()
    samples = []
    train_model(
        synthetic_dataset_directory,
        on_progress=lambda _: samples.append((list_live_actors(), ray.available_resources().get("CPU", 0))),
    )
    assert len(actors_before) >= 2
    assert samples[-1] == (actors_before, 0)
    wait_until(lambda: ray.available_resources().get("CPU") == 2, 10)


@pytest.mark.slow
def test_train_repeats_interval_of_killed_learner(synthetic_dataset_directory, baseline_model, caplog):
    killed_ids = []

    def kill_learners(progress):
        if progress.epoch == 3 and not killed_ids:
            actors = ray._private.state.actors().values()
            killed_ids.extend(a["Pid"] for a in actors if a["State"] == "ALIVE" and a["ActorClassName"] == "Learner")
            for process_id in killed_ids:
                os.kill(process_id, signal.SIGKILL)

    assert has_equal_weights(train_model(synthetic_dataset_directory, on_progress=kill_learners), baseline_model)
    assert "Each stage continues from its last interval" in caplog.text


def test_policy_stage_applies_each_segment_of_pbt_schedule(pipeline):
    settings = SMOKE_SETTINGS | {"epochs": 4, "cycle_length": 2, "kl_weight": 0.0}
    inputs = pipeline.build_inputs(Recipe.load().with_overrides(settings))

    def train_epochs(**overrides):
        with closing(PolicyStage(inputs._replace(recipe=inputs.recipe.with_overrides(overrides)))) as stage:
            for _ in range(4):
                stage.run_interval(Budget())
                yield stage.state_dict()["policy"]["relations"]

    segment = {"last_epoch": 2, "cycle_length": 2, "kl_weight": 0.0, "raw_entity_weight": 0.7}
    scheduled_weights = list(train_epochs(pbt_schedule=[segment], kl_weight=5.0))
    assert list(map(np.array_equal, scheduled_weights, train_epochs())) == [True, True, False, False]


def test_train_rejects_more_runners_than_cpus_of_private_ray(synthetic_dataset_directory):
    with pytest.raises(KgrlError, match="needs 3 CPU and 0 GPU, and this machine has 2 CPU"):
        train_model(synthetic_dataset_directory, runners=3)


@pytest.mark.parametrize("file_name", ["checkpoint.safetensors", "opinions.safetensors", "checkpoint-gnn.safetensors"])
def test_resume_rejects_checkpoint_of_earlier_version(synthetic_dataset_directory, tmp_path, file_name):
    legacy_file = tmp_path / "m.run" / file_name
    legacy_file.parent.mkdir()
    safetensors.numpy.save_file({"walker/relations": np.zeros(1)}, legacy_file, {"metadata": "{}"})
    with pytest.raises(KgrlError, match=f"an earlier version of kgrl wrote {file_name}"):
        train_model(synthetic_dataset_directory, tmp_path / "m", resume=True)
    assert legacy_file.exists()


def test_unfinished_run_rejects_changed_inputs_and_is_preserved(synthetic_dataset_directory, tmp_path):
    output_directory = tmp_path / "m"
    with pytest.raises(KeyboardInterrupt):
        train_model(synthetic_dataset_directory, output_directory, on_progress=interrupt_after_epoch(2))
    with pytest.raises(KgrlError, match=r"kl_weight was 0\.05 and is now 0\.5; seed was 0 and is now 3"):
        train_model(synthetic_dataset_directory, output_directory, {"kl_weight": 0.5}, seed=3, resume=True)
    facts, test_facts = make_synthetic_facts()
    with pytest.raises(KgrlError, match="the train facts differ"):
        train_model(make_dataset(facts[:-1], test=test_facts), output_directory, resume=True)
    with pytest.raises(KgrlError, match="holds an unfinished run"):
        train_model(synthetic_dataset_directory, output_directory)
    with pytest.raises(KgrlError, match="has not finished"):
        kgrl.load(output_directory)
    assert (tmp_path / "m.run" / "checkpoint-policy.safetensors").exists()
    assert train_model(synthetic_dataset_directory, output_directory, seed=3, overwrite=True).recipe.seed == 3


def test_train_rejects_concurrent_run_with_same_output(synthetic_dataset_directory, tmp_path):
    def start_second_run(_):
        with pytest.raises(KgrlError, match="Another run is using"):
            train_model(synthetic_dataset_directory, tmp_path / "m", resume=True)

    train_model(synthetic_dataset_directory, tmp_path / "m", {"epochs": 1}, on_progress=start_second_run)


def test_train_replaces_only_a_model_and_only_with_overwrite(synthetic_dataset_directory, tmp_path):
    output_directory = tmp_path / "m"
    train_model(synthetic_dataset_directory, output_directory, {"epochs": 1})
    with pytest.raises(KgrlError, match="already holds a model"):
        train_model(synthetic_dataset_directory, output_directory)
    with pytest.raises(KgrlError, match="epochs was 1 and is now 8"):
        train_model(synthetic_dataset_directory, output_directory, resume=True)
    model = train_model(synthetic_dataset_directory, output_directory, {"epochs": 2}, overwrite=True)
    assert model.recipe == kgrl.load(output_directory).recipe
    (output_directory / "notes.txt").write_text("mine")
    with pytest.raises(KgrlError, match=r"also holds notes\.txt"):
        train_model(synthetic_dataset_directory, output_directory, overwrite=True)
    with pytest.raises(KgrlError, match="is not a kgrl model"):
        train_model(synthetic_dataset_directory, synthetic_dataset_directory, overwrite=True)
    assert kgrl.load(output_directory).recipe.epochs == 2


@pytest.mark.parametrize("failing_file", ["checkpoint", "events"])
def test_full_disk_stops_run_and_keeps_last_checkpoint(
    synthetic_dataset_directory, baseline_model, tmp_path, failing_file
):
    events_file = tmp_path / "m.run" / "events.out.tfevents.kgrl"

    def fill_disk(progress):
        if progress.epoch != 3:
            return
        if failing_file == "checkpoint":  # Its temporary file has a random name, so it cannot be a symlink.
            monkeypatch.setattr(
                "kgrl.atomic_io._write_and_fsync", lambda _, content: Path("/dev/full").write_bytes(content)
            )
        else:
            events_file.unlink(missing_ok=True)
            events_file.symlink_to("/dev/full")

    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        pytest.raises(KgrlError, match=r"No space left on device[\s\S]*--resume"),
    ):
        train_model(synthetic_dataset_directory, tmp_path / "m", on_progress=fill_disk)
    if failing_file == "events":
        events_file.unlink(missing_ok=True)
    assert has_equal_weights(train_model(synthetic_dataset_directory, tmp_path / "m", resume=True), baseline_model)


def test_divergence_stops_run_and_keeps_last_finite_state(synthetic_dataset_directory, tmp_path):
    with pytest.raises(KgrlError, match=r"diverged[\s\S]*learning_rate[\s\S]*last good state"):
        train_model(synthetic_dataset_directory, tmp_path / "m", {"learning_rate": 1e12, "epoch_updates": 1})
    state, _ = read_checkpoint(tmp_path / "m.run" / "checkpoint-policy.safetensors")
    assert all(np.isfinite(array).all() for array in state["policy"].values())
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kl_wieght": 1}, 'No setting "kl_wieght". Did you mean "kl_weight"'),
        ({"raw_entity_weight": 2}, "raw_entity_weight = 2: it should be less than or equal to 1"),
        ({"heads": 5}, "heads .5. must divide"),
        ({"base_model_time_fraction": 0.9}, "must sum to less than 1"),
        ({"learning_rate": float("nan")}, "learning_rate = nan"),
    ],
)
def test_invalid_setting_error_names_the_setting(settings, message):
    with pytest.raises(KgrlError, match=message):
        Recipe.load().with_overrides(settings)
