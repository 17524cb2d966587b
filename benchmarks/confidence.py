"""Evaluates confidences. Prints the rows of docs/results.md.

python benchmarks/confidence.py worlds [COMPLETE_GRAPH ...]   trains on each world with 0%, 5% and 20% of it missing
python benchmarks/confidence.py agreement MODEL               MODEL must have a test split
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from worlds import drop_facts, generate_company_world, generate_geography_world

import kgrl
from kgrl.data import read_facts
from kgrl.trainers.session import ray_session

MISSING_FRACTIONS = (0, 0.05, 0.2)
WORLD_SETTINGS = {"text_model": "none", "scorer_updates": 300, "surveyor_updates": 200, "epochs": 8, "epoch_updates": 8}
SUGGESTION_COUNT = 100
AGREEMENT_FACT_COUNT = 150
AGREEMENT_RANKS = 5
MIN_COMPARED_CONFIDENCE = 0.2


def benchmark_worlds(*complete_graphs: str) -> None:
    """Print the estimated completeness, and the mean confidence and true precision of the top suggestions."""
    rng = np.random.default_rng(7)
    worlds = {"company": generate_company_world(130, rng), "geography": generate_geography_world(96, rng)}
    worlds |= {Path(path).stem: list(read_facts(path)) for path in complete_graphs}
    with ray_session(include_dashboard=False):
        for name, facts in worlds.items():
            true_facts = set(facts)
            for missing_fraction in MISSING_FRACTIONS:
                model = kgrl.train(drop_facts(facts, missing_fraction, rng), settings=WORLD_SETTINGS)
                suggestions = model.suggest(top=SUGGESTION_COUNT)
                confidence = np.mean([fact.confidence for fact in suggestions])
                precision = np.mean([(fact.head, fact.relation, fact.tail) in true_facts for fact in suggestions])
                cells = (
                    f"{missing_fraction:.0%} | {1 - model.completeness.value:.1%} | {confidence:.2f} | {precision:.2f}"
                )
                print(f"| {name} | {cells} |", flush=True)


def benchmark_agreement(model_directory: str) -> None:
    """Print the mean gap between `ask` and `confidence`, for the first answers to the queries of some test facts."""
    model = kgrl.load(model_directory)
    test_facts = model.dataset.decode_facts(np.random.default_rng(0).permutation(model.dataset.test))
    cells = []
    for heads in (False, True):
        queries = [(tail if heads else head, relation) for head, relation, tail in test_facts][:AGREEMENT_FACT_COUNT]
        facts = []
        ask_confidences = []
        for result in model.ask_many(queries, heads=heads, top=AGREEMENT_RANKS):
            for answer in result.answers:
                fact = result.entity, result.relation, answer.entity
                facts.append(fact[::-1] if heads else fact)
                ask_confidences.append(answer.confidence)
        confidence_2F = np.array([ask_confidences, model.confidence(facts)])
        compared_2F = confidence_2F[:, confidence_2F.max(0) >= MIN_COMPARED_CONFIDENCE]
        cells.append(f"{abs(compared_2F[0] - compared_2F[1]).mean():.3f}")
    print(f"| {Path(model_directory).name} | {' | '.join(cells)} |")


BENCHMARKS: dict[str, Callable[..., None]] = {"worlds": benchmark_worlds, "agreement": benchmark_agreement}

if __name__ == "__main__":
    BENCHMARKS[sys.argv[1]](*sys.argv[2:])
