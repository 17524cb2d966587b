"""Tests of supervised stages whose batches come from Ray workers."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from devices import needs_cuda

from kgrl.base_models.gnn import GNNBaseModel
from kgrl.base_models.kge import KGEBaseModel
from kgrl.budget import Budget
from kgrl.data import read
from kgrl.recipe import Recipe
from kgrl.trainers.pipeline import Pipeline
from kgrl.trainers.supervised_stages import build_base_model_stage
from kgrl.trainers.worker_pool import open_worker_pool

SETTINGS = {"text_model": "none", "scorer_width": 8, "scorer_updates": 70, "surveyor_updates": 30}


@pytest.fixture(scope="module")
def context(synthetic_dataset_directory):
    recipe = Recipe.load().with_overrides(SETTINGS)
    return Pipeline(read(synthetic_dataset_directory)).run_stages(recipe, ["rules"])


def run_intervals(model, context, interval_count, state=None):
    with closing(build_base_model_stage(model, context)) as stage:
        if state:
            stage.load_state_dict(state)
        for _ in range(interval_count):
            stage.run_interval(Budget())
        return stage


@pytest.mark.slow
def test_stage_with_workers_equals_stage_without_also_after_resuming(context):
    with open_worker_pool(worker_count=1) as workers:
        assert workers.wait_until_ready() == 1
        remote_context = replace(context, workers=workers)
        for model in (GNNBaseModel, KGEBaseModel):
            first_stage = run_intervals(model, remote_context, 2)
            resumed_stage = run_intervals(model, remote_context, 3, first_stage.state_dict())
            np.testing.assert_equal(resumed_stage.state_dict(), run_intervals(model, context, 5).state_dict())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_stage_records_throughput_and_waiting_share(context, device):
    (metrics,) = run_intervals(GNNBaseModel, replace(context, device=device), 1).history
    assert metrics["questions_per_second"] * metrics["seconds"] == pytest.approx(3 * 32)
    assert 0 < metrics["waiting_share"] < 1
