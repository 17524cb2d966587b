"""A miniature training run and one call of each model method. numba compiles a kernel when it is first called."""

import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from kgrl.data import read
from kgrl.graph.hub_sampling import compute_sampling_correction
from kgrl.model import Model
from kgrl.nn.tensor_utils import to_arrays
from kgrl.recipe import Recipe
from kgrl.report.data_report import build_data_report
from kgrl.trainers.cycde import objective
from kgrl.trainers.cycde.config import CycDEConfig
from kgrl.trainers.cycde.env_runner import CycDEEnvRunner
from kgrl.trainers.cycde.schedule import Phase
from kgrl.trainers.pipeline import Pipeline

PERSON_COUNT = 200
CITY_COUNT = 20
COUNTRY_COUNT = 5
SETTINGS = {
    "text_model": "none",
    "scorer_width": 8,
    "scorer_updates": 10,
    "surveyor_updates": 10,
    "questions_per_update": 16,
    "lessons": 4,
}


def run_warmup() -> None:
    """Call every kernel with the argument types that training and inference use. This does not start Ray."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("kgrl", "ray", "ray.rllib")):  # Their messages concern no user data.
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(2)  # The action softmax has a serial and a parallel kernel, and this compiles both.
        _call_model_methods(_train_model())


def _generate_facts() -> list[tuple[str, str, str]]:
    rng = np.random.default_rng(0)
    facts = [(f"city{city}", "located_in", f"country{city % COUNTRY_COUNT}") for city in range(CITY_COUNT)]
    for person in range(PERSON_COUNT):
        city = rng.integers(CITY_COUNT)
        friend = rng.integers(PERSON_COUNT)
        facts.append((f"person{person}", "lives_in", f"city{city}"))
        facts.append((f"person{person}", "citizen_of", f"country{city % COUNTRY_COUNT}"))
        facts.append((f"person{person}", "knows", f"person{friend}"))
        facts.append((f"person{friend}", "knows", f"person{person}"))
    return [*facts, ("isolated0", "knows", "isolated1"), ("isolated1", "knows", "isolated0")]


def _train_model() -> Model:
    dataset = read(_generate_facts())
    recipe = Recipe.load().with_overrides(SETTINGS)
    pipeline = Pipeline(dataset)
    build_data_report(dataset, pipeline.data.split)
    inputs = pipeline.build_inputs(recipe)
    runner = CycDEEnvRunner(config=CycDEConfig.from_inputs(inputs))
    runner.set_inputs(inputs)
    policy = runner.module.policy
    for phase in get_args(Phase):
        batch: Any = runner.produce_batch(phase, 0).tensors
        objective.compute_loss(objective.PolicyEvaluation(policy, batch.hops), batch, inputs.recipe).backward()
    policy_state = to_arrays(policy.state_dict())
    history = [{"epoch": 1, "phase": "seq2seq", "updates": 1}]
    with tempfile.TemporaryDirectory(prefix="kgrl-") as directory:
        Model(pipeline.build_model(recipe, policy_state, history)).save(Path(directory, "model"))
        return Model.load(Path(directory, "model"))


def _call_model_methods(model: Model) -> None:
    new_fact = ("person0", "knows", "person1")
    model = model.add([("person0", "knows", "new_entity")]).teach([("person0", "born_in", "country0")])
    for relation in ("citizen_of", "born_in"):
        model.ask("person1", relation, known=True)
        model.ask("country0", relation, heads=True, avoid="knows")
        model.why("person1", relation, "country1")
    model.why(*new_fact)
    model.why("isolated0", "citizen_of", "country1")  # No walk reaches it, so this searches the graph.
    model.suggest(top=5, questions=64)
    model.confidence([new_fact])
    model.evaluate([new_fact])
    compute_sampling_correction(model.graph, np.zeros(1, np.int32))  # Beam search calls it only at a hub.
