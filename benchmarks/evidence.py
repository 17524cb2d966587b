"""Compares the paths of policies that train with and without RL and its evidence reward.

python benchmarks/evidence.py MODEL OUTPUT_DIRECTORY [--updates 480] [--seeds 0 1 2]

Each policy replaces that of MODEL, whose other base models and reranker stay fixed. MODEL must have a test split.
Repeat the command to continue an interrupted benchmark.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from suggestions import rank_without_edges

import kgrl
from kgrl.atomic_io import write_file
from kgrl.base_models.policy import ENCODINGS_COMPONENT
from kgrl.envs.evidence_reward import build_path_filter
from kgrl.graph.rules import RuleIndex
from kgrl.model import Model
from kgrl.nn.tensor_utils import to_arrays
from kgrl.report.markdown import render_markdown_table
from kgrl.trainers import CycDEConfig
from kgrl.trainers.session import ray_session
from kgrl.trainers.training_data import TrainingData
from kgrl.trainers.training_inputs import TrainingInputs

EPOCH_COUNT = 12
SETTINGS_BY_VARIANT = {
    "Untrained": None,
    "Seq2seq alone": {"first_seq2seq_share": 1, "last_seq2seq_share": 1},
    "Cycles, with the evidence reward": {"evidence_weight": 1},
    "Cycles, with 1 for every hit": {"evidence_weight": 0},
}
FACT_COUNT = 1000
REMOVAL_FACT_COUNT = 200


def replace_policy(model: Model, settings: dict | None, update_count: int, seed: int) -> Model:
    """Return `model` with the last weights of a new policy, which is untrained if `settings` is None."""
    bundle = model.bundle
    components = bundle.components
    schedule = {"epochs": EPOCH_COUNT, "cycle_length": 4, "epoch_updates": update_count // EPOCH_COUNT, "seed": seed}
    data = TrainingData.from_dataset(model.dataset, targets=model.predictor.targets)
    inputs = TrainingInputs(
        bundle.recipe.with_overrides(schedule | (settings or {})),
        data.graph,
        data.edge_masking,
        RuleIndex(**components["rules"]),
        components["policy"]["text_RT"],
        components.get("kge", {}),
        data.validation_splits,
        data.filter_graph,
        path_filter=build_path_filter(bundle.recipe, data.dataset, data.graph),
    )
    algorithm = CycDEConfig.from_inputs(inputs, validation_epochs=set()).build_algo()
    for _ in range(0 if settings is None else EPOCH_COUNT):
        algorithm.train()
    components = {name: state for name, state in components.items() if name != ENCODINGS_COMPONENT}
    components["policy"] = to_arrays(algorithm.learner.policy.state_dict())
    algorithm.stop()
    return Model(replace(bundle, components=components))


def measure_evidence(model: Model) -> dict[str, float]:
    facts = list(model.dataset.decode_facts(np.random.default_rng(0).permutation(model.dataset.test)[:FACT_COUNT]))
    result = model.evaluate(facts)
    metrics = {"Both MRR": result["both"]["mrr"], "Policy alone": result["alone"]["walker"]["both"]["mrr"]}
    for end, column in (("tail", 0), ("head", 2)):
        results = model.ask_many([(fact[column], fact[1]) for fact in facts], heads=end == "head", top=1)
        paths = [answers.answers[0].paths for answers in results if answers.answers]
        metrics[f"Good walk, {end}s"] = result["first_with_path"][end]
        metrics[f"Good path shown, {end}s"] = float(np.mean([any(path.good for path in each) for each in paths]))
    full_mrr, ablated_mrr, _ = (1 / rank_without_edges(model, REMOVAL_FACT_COUNT)[0]).mean(0)
    return metrics | {"MRR lost without the shown edges": full_mrr - ablated_mrr}


def format_range(values: list[float]) -> str:
    """Return the mean of `values`, followed by their range if there are several."""
    mean, low, high = (f"{function(values):.3f}".removeprefix("0") for function in (np.mean, min, max))
    return f"{mean} ({low}-{high})" if len(values) > 1 else mean


def parse_arguments(description: str | None, input_name: str) -> argparse.Namespace:
    """Parse the command line of a policy benchmark, whose first argument is `input_name`, and create its directory."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(input_name, type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--updates", type=int, default=480, help="the optimizer steps of each policy")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    return arguments


def main() -> None:
    arguments = parse_arguments(__doc__, "model")
    model = kgrl.load(arguments.model)
    rows = []
    with ray_session(include_dashboard=False):
        for index, (variant, settings) in enumerate(SETTINGS_BY_VARIANT.items()):
            runs = []
            for seed in arguments.seeds[: 1 if settings is None else None]:
                path = arguments.output_directory / f"{arguments.model.name}-{index}-{arguments.updates}-{seed}.json"
                if not path.exists():
                    metrics = measure_evidence(replace_policy(model, settings, arguments.updates, seed))
                    write_file(path, json.dumps(metrics).encode(), True)
                runs.append(json.loads(path.read_text()))
            rows.append([variant, *(format_range([run[name] for run in runs]) for name in runs[0])])
    print(render_markdown_table(["Policy", *runs[0]], rows))


if __name__ == "__main__":
    main()
