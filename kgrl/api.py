"""The public functions. Each imports lazily, so that invalid input is reported before torch and Ray load."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgrl.atomic_io import write_file
from kgrl.budget import Budget
from kgrl.data import Data, read
from kgrl.data.discovery import is_model_directory
from kgrl.data.readers.decoding import FilePath
from kgrl.data.readers.review_table import check_labeled
from kgrl.data.readers.tsv import serialize_tsv
from kgrl.devices import LOCAL_ADDRESSES, check_device_and_address, check_gpu_index
from kgrl.errors import KgrlError
from kgrl.layout import DEFAULT_LAYOUT, Layout
from kgrl.names import to_name_list
from kgrl.tabular import returns_result_dict

if TYPE_CHECKING:
    from kgrl.inference.pool import InferenceResources, Workers
    from kgrl.model import Model
    from kgrl.recipe import Recipe
    from kgrl.report.data_report import DataReport
    from kgrl.serialization import ModelBundle
    from kgrl.trainers.progress import Progress
    from kgrl.trainers.tune.results import Tuned
    from kgrl.trainers.tune.trial import Trial


@returns_result_dict
def check(
    data: Data,
    out: FilePath | None = None,
    *,
    entities: Data = None,
    relations: Data = None,
    layout: Layout = DEFAULT_LAYOUT,
    overwrite: bool = False,
) -> DataReport:
    """Return a report of what was read, inferred and dropped, with statistics of the graph.

    With `out`, write the training facts there as TSV. Replacing a file needs `overwrite`; an input is never replaced.
    """
    bundle = _load_bundle_if_model(data)
    dataset = read(bundle.dataset if bundle else data, entities=entities, relations=relations, layout=layout)

    from kgrl.graph.inference_split import split_inference_graph
    from kgrl.graph.splits import split_dataset
    from kgrl.report.data_report import build_data_report

    if out is not None:
        is_input = any(Path(source.file).resolve() == Path(out).resolve() for source in dataset.sources)
        if is_input or (bundle and Path(out).exists() and Path(out).name in dataset.provenance.files):
            raise KgrlError(f"{out} is one of the files that were read. Write the facts to another.")
        for directory in Path(out).resolve().parents[:2]:  # A model has one level of subdirectories.
            if is_model_directory(directory):
                raise KgrlError(f"{out} is inside the model {directory}. Write the facts outside it.")
        write_file(Path(out), serialize_tsv(list(dataset.decode_facts(dataset.train))), overwrite)
    if dataset.training_dataset:
        return build_data_report(dataset, split_inference_graph(dataset, dataset.training_dataset))
    return build_data_report(
        dataset, split_dataset(dataset.train, dataset.valid, num_relations=dataset.graph_relation_count)
    )


def train(
    data: Data,
    out: FilePath | None = None,
    *,
    minutes: float | None = None,
    target: str | Iterable[str] = (),
    hold_out: str | None = None,
    recipe: str | Path | Recipe | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int | None = None,
    entities: Data = None,
    relations: Data = None,
    text: bool = False,
    layout: Layout = DEFAULT_LAYOUT,
    runners: int | None = None,
    device: str = "auto",
    address: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    on_progress: Callable[[Progress], None] = lambda _: None,
) -> Model:
    """Train a model on a graph and return it. With `out`, also save it there, with checkpoints during training.

    `settings` override the recipe. `minutes` limits the whole call; without it the step counts depend on the
    graph's size, and the same seed gives the same model. `on_progress` is called after each checkpoint.
    `target` names the relations to train for, and `hold_out` is "facts", "heads" or "tails".
    If `data` is a model or its directory, training is a warm start from its weights, facts and recipe.
    """
    budget = _start_budget(minutes)
    bundle = _load_bundle_if_model(data)
    recipe = _resolve_recipe(recipe, settings, seed, text, target, hold_out, minutes, bundle)
    if resume and out is None:
        raise KgrlError("Only a run with an output directory can be resumed. Name that directory.")
    dataset = read(bundle.dataset if bundle else data, entities=entities, relations=relations, layout=layout)
    check_labeled(dataset.sources)
    reading_seconds = budget.elapsed_seconds

    from kgrl.graph.targets import resolve_targets

    recipe = resolve_targets(recipe, dataset)

    from kgrl.trainers.launch import train_model
    from kgrl.trainers.resources import ResourceRequest

    model = train_model(
        dataset,
        recipe,
        bundle,
        Path(out) if out else None,
        ResourceRequest(runners, device, address),
        budget,
        minutes=minutes,
        resume=resume,
        overwrite=overwrite,
        reading_seconds=reading_seconds,
        on_progress=on_progress,
    )
    model.resources = _get_inference_resources("auto", None)
    return model


def tune(
    data: Data,
    out: FilePath,
    *,
    space: str | Path = "default",
    trials: int = 12,
    minutes: float | None = None,
    target: str | Iterable[str] = (),
    hold_out: str | None = None,
    recipe: str | Path | Recipe | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int | None = None,
    entities: Data = None,
    relations: Data = None,
    text: bool = False,
    layout: Layout = DEFAULT_LAYOUT,
    scheduler: str = "asha",
    concurrency: int | None = None,
    runners: int | None = None,
    device: str = "auto",
    address: str | None = None,
    resume: bool = False,
    on_trial: Callable[[Trial], None] = lambda _: None,
    callbacks: Sequence[Any] = (),
) -> Tuned:
    """Search the settings in `space`, and write the best model, its recipe, a table of trials and plots to `out`.

    `scheduler` is "asha" or "pbt". `concurrency` trials run at once, each with `runners` remote runners.
    `callbacks` are `ray.tune.Callback` objects, and `on_trial` is called with each trial when it ends.
    """
    budget = _start_budget(minutes)
    recipe = _resolve_recipe(recipe, settings, seed, text, target, hold_out, minutes)
    dataset = read(data, entities=entities, relations=relations, layout=layout)
    check_labeled(dataset.sources)
    reading_seconds = budget.elapsed_seconds

    from kgrl.graph.targets import resolve_targets

    recipe = resolve_targets(recipe, dataset)

    from kgrl.trainers.inductive import adapt_recipe
    from kgrl.trainers.resources import ResourceRequest
    from kgrl.trainers.tune.search_space import SearchSpace
    from kgrl.trainers.tune.tuner import SearchRequest, run_search

    search_space = SearchSpace.load(space, adapt_recipe(recipe, dataset))
    resources = ResourceRequest(runners, device, address)
    request = SearchRequest(search_space, resources, trials, scheduler, concurrency, on_trial, callbacks)
    tuned = run_search(Path(out), dataset, request, budget, resume, reading_seconds)
    tuned.model.resources = _get_inference_resources("auto", None)
    return tuned


def load(path: FilePath, *, device: str = "auto", address: str | None = None) -> Model:
    """Load a saved model. This unpickles nothing, does not start Ray and needs no network.

    Its networks answer on `device`. Bulk work runs on the Ray cluster at `address` or, if it is large, on all cores.
    """
    resources = _get_inference_resources(device, address)

    from kgrl.model import Model

    return Model.load(Path(path), resources)


@cache
def _get_inference_resources(device: str, address: str | None) -> InferenceResources:
    """Return the resources that all models with these arguments share, since its workers reserve every CPU."""
    check_device_and_address(device, address)

    from kgrl.inference.pool import InferenceResources

    device = "cpu" if device == "auto" else device  # A query is mostly graph work, which a GPU does not speed up.
    local_device = device if address in LOCAL_ADDRESSES else "cpu"
    if local_device != "cpu":
        check_gpu_index(local_device)

    def open_workers() -> AbstractContextManager[Workers]:
        from kgrl.trainers.worker_pool import open_worker_pool

        return open_worker_pool(address, device=device)

    if ":" in device:  # Ray would assign the workers to every GPU.
        return InferenceResources(device)
    return InferenceResources(local_device, device, open_workers, is_eager=bool(address))


def _start_budget(minutes: float | None) -> Budget:
    if minutes is not None and not 0 < minutes < math.inf:
        raise KgrlError(f"--minutes must be a positive number, not {minutes}.")
    return Budget(seconds=None if minutes is None else 60 * minutes)


def _load_bundle_if_model(data: Any) -> ModelBundle | None:
    """Return the bundle of `data` if it is a model or the path of one, else None."""
    path = data[0] if isinstance(data, list | tuple) and len(data) == 1 else data
    if isinstance(path, str | os.PathLike) and is_model_directory(Path(path)):
        from kgrl import serialization

        return serialization.load_bundle(Path(path))
    return data.bundle if hasattr(type(data), "ask") else None  # `isinstance(data, Model)` would import torch.


def _resolve_recipe(
    source: str | Path | Recipe | None,
    settings: Mapping[str, Any] | None,
    seed: int | None,
    text: bool,
    target: str | Iterable[str],
    hold_out: str | None,
    minutes: float | None,
    bundle: ModelBundle | None = None,
) -> Recipe:
    """Return the recipe from `source`, or from `bundle` for a warm start, with the overrides applied."""
    from kgrl.recipe import BUDGET_KEYS, Recipe

    overrides = dict(settings or {})
    if seed is not None:
        overrides["seed"] = seed
    if text:
        overrides["text"] = True
    if target_relations := to_name_list(target):
        overrides["target_relations"] = target_relations
    if hold_out is not None:
        overrides["hold_out"] = hold_out
    if bundle and source:
        raise KgrlError("A warm start from a model keeps its recipe. Change single settings with --set.")
    if bundle:
        recipe = bundle.recipe.for_warm_start(overrides)
    else:
        recipe = Recipe.load(source or "default").with_overrides(overrides)
    if minutes is not None and recipe.epoch_updates != "auto":
        fixed_keys = [key for key in BUDGET_KEYS if getattr(recipe, key) not in ("auto", 0)]
        raise KgrlError(
            f"The recipe fixes {', '.join(fixed_keys)}, so --minutes cannot size the run. "
            f"Leave out --minutes, or add {' '.join(f'--set {key}=auto' for key in fixed_keys)}."
        )
    return recipe
