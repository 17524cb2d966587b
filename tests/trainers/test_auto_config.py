"""Tests of the "auto" settings that follow the hardware."""

import numpy as np
import pytest

from kgrl.base_models.gnn import GNNBaseModel
from kgrl.graph.csr import Graph
from kgrl.graph.targets import EdgeMixture
from kgrl.recipe import CPU_DEFAULTS, Recipe
from kgrl.trainers.auto_config import Hardware, resolve_auto_options

GPU = Hardware("cuda", 16)
FACTS = np.array([(i, r, (i + r + 1) % 3000) for i in range(3000) for r in range(20)], np.int32)
GRAPH = Graph.from_facts(FACTS)


def resolve_recipe(hardware, recipe="default", graph=GRAPH, **settings):
    return resolve_auto_options(Recipe.load(recipe).with_overrides(settings), graph, FACTS[:0], hardware)


def test_auto_options_grow_with_gpu_and_with_its_samplers():
    cpu, small_gpu, gpu = map(resolve_recipe, [Hardware(), Hardware("cuda", 2), GPU])
    assert cpu.model_dump().items() >= CPU_DEFAULTS.items()
    assert cpu.vicinity_size == small_gpu.vicinity_size < gpu.vicinity_size
    for name in (
        "gnn_batch_size",
        "surveyor_layers",
        "scorer_width",
        "kge_batch_size",
        "kge_negatives",
        "questions_per_update",
    ):
        assert getattr(gpu, name) > getattr(cpu, name)
    cpu_steps, gpu_steps = (
        GNNBaseModel.default_steps.get_step_count(GRAPH, 32, False, name) for name in ("cpu", "cuda")
    )
    assert gpu_steps > cpu_steps


def test_auto_options_keep_given_values_and_sizes_of_small_graph():
    assert resolve_recipe(GPU, gnn_batch_size=7).gnn_batch_size == 7
    small_graph = Graph.from_facts(FACTS[:1000])
    assert resolve_recipe(GPU, graph=small_graph) == resolve_recipe(Hardware(), graph=small_graph)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_stored_recipe_resolves_alike_on_any_hardware(name, request):
    path = request.config.rootpath / "tests" / "models" / name / "recipe.toml"
    assert resolve_recipe(GPU, path) == resolve_recipe(Hardware(), path)


def test_time_limit_extends_gnn_to_at_most_twenty_epochs_of_target_edges():
    target_edges = EdgeMixture((np.arange(900),), (0.75,))  # An epoch is 1,200 samples.
    get_step_count = GNNBaseModel.default_steps.get_step_count
    assert get_step_count(GRAPH, 32, True, "cpu", target_edges) == 20 * 1200 // 32
    assert get_step_count(GRAPH, 32, False, "cpu", target_edges) == GNNBaseModel.default_steps.min_steps
