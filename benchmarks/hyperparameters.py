"""Shows what the cycle length, γ and λ each do to the policy, by varying one at a time around the defaults.

python benchmarks/hyperparameters.py DATA OUTPUT_DIRECTORY [--updates 480] [--seeds 0 1 2]

Every policy has the same number of updates, so the machine need not be idle. Its last weights are scored on the
held-out facts that `kgrl tune` compares trials on. Repeat the command to continue an interrupted benchmark.
"""

import json

from evidence import format_range, parse_arguments

import kgrl
from kgrl.atomic_io import write_file
from kgrl.recipe import Recipe
from kgrl.report.markdown import render_markdown_table
from kgrl.trainers import CycDEConfig
from kgrl.trainers.pipeline import Pipeline
from kgrl.trainers.session import ray_session

VALUES_BY_SETTING = {"cycle_length": (2, 24), "kl_weight": (0, 1), "raw_entity_weight": (0, 1)}
KGE_STEP_COUNT = 300
"""The KGE model only shapes the reward here."""


def evaluate_recipe(pipeline: Pipeline, recipe: Recipe) -> float:
    """Train a policy with `recipe`, and return its MRR from both ends."""
    inputs = pipeline.build_inputs(recipe)
    algorithm = CycDEConfig.from_inputs(inputs, validation_epochs=set()).build_algo()
    for _ in range(recipe.epochs):
        algorithm.train()
    metrics = inputs.evaluate_policy(algorithm.learner.policy, inputs.validation_splits.trials)
    algorithm.stop()
    return metrics["mrr"]


def main() -> None:
    arguments = parse_arguments(__doc__, "data")
    pipeline = Pipeline(kgrl.read(arguments.data))
    default_recipe = Recipe.load()
    step_counts = {"epoch_updates": arguments.updates // default_recipe.epochs, "scorer_updates": KGE_STEP_COUNT}
    variants = {"defaults": {}}
    variants |= {f"{name}={value}": {name: value} for name, values in VALUES_BY_SETTING.items() for value in values}
    rows = []
    with ray_session(include_dashboard=False):
        for label, settings in variants.items():
            mrrs = []
            for seed in arguments.seeds:
                path = arguments.output_directory / f"{arguments.data.name}-{label}-{arguments.updates}-{seed}.json"
                if not path.exists():
                    recipe = default_recipe.with_overrides(step_counts | settings | {"seed": seed})
                    write_file(path, json.dumps(evaluate_recipe(pipeline, recipe)).encode())
                mrrs.append(json.loads(path.read_text()))
            rows.append([label, format_range(mrrs)])
    print(render_markdown_table(["Settings", arguments.data.name], rows))


if __name__ == "__main__":
    main()
