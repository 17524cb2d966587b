"""Evaluates 1-shot and 4-shot learning of new relations. Prints the rows of docs/results.md.

python benchmarks/few_shot.py scores MODEL FACTS [SPLITS] [KEY=VALUE ...]   the model, with these overrides
python benchmarks/few_shot.py commands MODEL FACTS                          through `kgrl teach` and `kgrl ask`
python benchmarks/few_shot.py untrained MODEL FACTS                         two baselines on the model's text features
python benchmarks/few_shot.py paper DATA FACTS STEPS [VARIANT ...]          the paper's meta-learner and its ablations

FACTS holds facts of relations that MODEL lacks. In the first split, each relation's first lines are its support set.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import kgrl
from kgrl.data import Dataset, read_facts
from kgrl.data.readers.tsv import serialize_tsv
from kgrl.evaluation.calibration import evaluate_calibration
from kgrl.evaluation.inputs import encode_facts
from kgrl.evaluation.predictions import PATHS_ONLY, RERANKER, collect_ranks
from kgrl.fewshot.meta_learner import MetaLearner
from kgrl.fewshot.predictor import build_entity_similarity
from kgrl.fewshot.reptile import InnerLoop, build_meta_learner_trainer
from kgrl.graph.csr import Graph, to_forward_edges
from kgrl.model import Model
from kgrl.nn.tensor_utils import to_index_tensor
from kgrl.ranking.ranks import compute_filtered_ranks
from kgrl.ranking.sparse_scores import SparseScores
from kgrl.recipe import Recipe
from kgrl.trainers.pipeline import Pipeline

SUPPORT_SIZES = (1, 4)
TOP_K = 30
NUM_NEGATIVES = 1000
HEAD_WEIGHT, TWO_HOPS_WEIGHT = 0.5, 0.1
"""The best of six pairs on the validation relations."""
VARIANTS: dict[str, dict] = {
    "whole": {},
    "no traits": {"trait_memories": 0},
    "no TCVAE": {"generator": False},
    "published outer step": {"reptile_rate": 0.001},
}
GENERATED_COUNTS = (8, 0, 32, 128)

Facts = list[tuple[str, str, str]]


class Task(NamedTuple):
    """The support and query edges of one relation, and a graph of the facts of all new relations."""

    support_edges: np.ndarray
    query_edges: np.ndarray
    filter_graph: Graph

    def compute_reciprocal_ranks(self, score_QN: np.ndarray, entity_N: np.ndarray) -> np.ndarray:
        """Return the reciprocal filtered ranks among the sorted `entity_N`, excluding each query's source."""
        query_C, column_C = np.nonzero(entity_N != self.query_edges[:, :1])
        scores = SparseScores(query_C, entity_N[column_C], score_QN[query_C, column_C])
        return 1 / compute_filtered_ranks(scores, self.query_edges, self.filter_graph)


def split_support(facts: Facts, support_size: int, seed: int = 0) -> tuple[Facts, Facts]:
    """Return the support facts and the query facts. Seed 0 keeps the order of `facts`."""
    order = np.random.default_rng(seed).permutation(len(facts)) if seed else range(len(facts))
    facts_by_relation = defaultdict(list)
    for index in order:
        facts_by_relation[facts[index][1]].append(facts[index])
    support_facts = [fact for group in facts_by_relation.values() for fact in group[:support_size]]
    query_facts = [fact for group in facts_by_relation.values() for fact in group[support_size:]]
    return support_facts, query_facts


def iterate_tasks(dataset: Dataset, facts: Facts, support_size: int) -> Iterator[Task]:
    support, queries = (
        to_forward_edges(encode_facts(part, dataset, "")) for part in split_support(facts, support_size)
    )
    filter_graph = Graph.from_facts(encode_facts(facts, dataset, ""), len(dataset.entities))
    for relation in np.unique(queries[:, 1]):
        yield Task(support[support[:, 1] == relation], queries[queries[:, 1] == relation], filter_graph)


def format_mrrs(reciprocal_ranks: list[np.ndarray]) -> str:
    """Format the mean over facts and, in parentheses, the mean over relations."""
    macro_mrr = np.mean([task_values.mean() for task_values in reciprocal_ranks])
    return f"{np.concatenate(reciprocal_ranks).mean():.3f} ({macro_mrr:.3f})"


def benchmark_model(model_directory: str, facts_file: str, split_count: str = "1", *overrides: str) -> None:
    """Print each metric for the first support split, and its mean over `split_count` splits."""
    bundle = kgrl.load(model_directory).bundle
    facts = read_facts(facts_file)
    settings = {key: json.loads(value) for key, value in (override.split("=") for override in overrides)}
    model = Model(replace(bundle, recipe=bundle.recipe.with_overrides(settings)))
    for support_size in SUPPORT_SIZES:
        results = [
            compute_query_metrics(model, *split_support(facts, support_size, seed), include_calibration=seed == 0)
            for seed in range(int(split_count))
        ]
        for name in results[0]:
            values = [result[name] for result in results if name in result]
            print(f"| {support_size} | {name} | {values[0]:.3f} | {np.mean(values):.3f} |", flush=True)


def compute_query_metrics(model: Model, support: Facts, queries: Facts, include_calibration: bool) -> dict[str, float]:
    """Adapt `model` to `support`, and return its tail MRRs on `queries`."""
    adapted_model = model.teach(support)
    dataset = adapted_model.dataset
    predictor = adapted_model.predictor
    known_graph = adapted_model.fact_filter.graph
    facts = encode_facts(queries, dataset, "")
    filter_graph = Graph.from_facts(np.concatenate([dataset.train, dataset.few_shot, facts]), len(dataset.entities))
    ranks, _, top1 = collect_ranks(predictor, to_forward_edges(facts), filter_graph, known_graph)
    reciprocal_rank_F = 1 / ranks.pop(RERANKER)
    has_unseen_entity_F = facts[:, ::2].max(1) >= adapted_model.graph.num_entities
    relation_mrrs = [reciprocal_rank_F[facts[:, 1] == relation].mean() for relation in np.unique(facts[:, 1])]
    metrics = {
        "over facts": reciprocal_rank_F.mean(),
        "over relations": np.mean(relation_mrrs),
        "with an unseen entity": reciprocal_rank_F[has_unseen_entity_F].mean(),
    }
    metrics |= {f"{name} alone": np.mean(1 / rank_F) for name, rank_F in ranks.items() if name != PATHS_ONLY}
    if include_calibration and (calibration := evaluate_calibration(predictor, top1, filter_graph, known_graph)):
        metrics["calibration error"] = calibration["error"]
    return metrics


def benchmark_cli(model_directory: str, facts_file: str) -> None:
    """Print the MRR through the command line. An answer outside the top `TOP_K` counts as 0."""
    facts = read_facts(facts_file)
    true_facts = set(facts)
    kgrl_command = [sys.executable, "-m", "kgrl"]
    for support_size in SUPPORT_SIZES:
        support_facts, query_facts = split_support(facts, support_size)
        queries = list(dict.fromkeys(fact[:2] for fact in query_facts))
        with tempfile.TemporaryDirectory() as directory:
            support_file = Path(directory, "support.tsv")
            query_file = Path(directory, "queries.tsv")
            adapted_directory = Path(directory, "adapted")
            support_file.write_bytes(serialize_tsv(support_facts))
            query_file.write_bytes(serialize_tsv(queries))
            start_time = time.monotonic()
            subprocess.check_output([*kgrl_command, "teach", model_directory, support_file, "-o", adapted_directory])
            teach_seconds = time.monotonic() - start_time
            output = subprocess.check_output(
                [*kgrl_command, "ask", adapted_directory, "--queries", query_file, "--top", str(TOP_K), "--json"]
            )
        reciprocal_ranks = {}
        for query, line in zip(queries, output.splitlines(), strict=True):
            rank = 1
            for answer in json.loads(line)["answers"]:
                fact = (*query, answer["entity"])
                reciprocal_ranks[fact] = 1 / rank
                if fact not in true_facts:
                    rank += 1
        mrr = np.mean([reciprocal_ranks.get(fact, 0) for fact in query_facts])
        print(f"| {support_size} | {mrr:.3f} | {teach_seconds:.0f} s to teach |", flush=True)


def benchmark_baselines(model_directory: str, facts_file: str) -> None:
    """Print the MRR of text similarity to the support set's tails, alone and with two features of the query's head."""
    model = kgrl.load(model_directory)
    facts = read_facts(facts_file)
    similarity = build_entity_similarity(model.predictor.graph, model.predictor.text_model)
    if similarity.text_features is None:
        raise SystemExit(f"{model_directory} was not trained with --text.")
    entity_N = np.arange(len(model.dataset.entities))
    vector_NE = similarity.text_features.get_entity_vectors()
    for support_size in SUPPORT_SIZES:
        tail_only = []
        with_head = []
        for task in iterate_tasks(model.dataset, facts, support_size):
            head_Q = task.query_edges[:, 0]
            tail_score_QN = np.tile(vector_NE @ vector_NE[task.support_edges[:, 2]].mean(0), (len(head_Q), 1))
            head_score_QN = HEAD_WEIGHT * vector_NE[head_Q] @ vector_NE.T
            head_score_QN += TWO_HOPS_WEIGHT * similarity.compute_pair_features(head_Q)["two_hops"]
            tail_only.append(task.compute_reciprocal_ranks(tail_score_QN, entity_N))
            with_head.append(task.compute_reciprocal_ranks(tail_score_QN + head_score_QN, entity_N))
        print(f"| {support_size} | {format_mrrs(tail_only)} | {format_mrrs(with_head)} |", flush=True)


def benchmark_meta_learner(data: str, facts_file: str, step_count: str, *variants: str) -> None:
    """Meta-train the meta-learner alone, as `train --recipe paper --text` does, and print each variant's MRR.

    A `step_count` of 0 is the control: adaptation from random weights.
    """
    dataset = kgrl.read(data)
    facts = read_facts(facts_file)
    pipeline = Pipeline(dataset)
    graph = pipeline.data.graph
    for variant in variants or VARIANTS:
        recipe = pipeline.resolve_recipe(Recipe.load("paper").with_overrides({"text": True} | VARIANTS[variant]))
        text_features = pipeline.run_stages(recipe, ["text_features"]).text_features
        inner_loop = InnerLoop(recipe, text_features, graph.num_entities)
        trainer = build_meta_learner_trainer(inner_loop, graph, pipeline.data.meta_validation_D)
        trainer.run_steps(int(step_count))
        meta_learner = trainer.model
        assert isinstance(meta_learner, MetaLearner)
        for generated_count in GENERATED_COUNTS if variant == "whole" else [recipe.generated_triples]:
            adaptation = inner_loop._replace(recipe=recipe.with_overrides({"generated_triples": generated_count}))
            is_reference = variant == "whole" and generated_count == GENERATED_COUNTS[0]
            for support_size in SUPPORT_SIZES if is_reference else SUPPORT_SIZES[:1]:
                tasks = iterate_tasks(dataset, facts, support_size)
                mrrs = evaluate_adaptation(adaptation, meta_learner, tasks, include_all_entities=is_reference)
                print(f"| {variant} | {generated_count} | {support_size} | {mrrs} |", flush=True)


@torch.no_grad()
def evaluate_adaptation(
    inner_loop: InnerLoop, meta_learner: MetaLearner, tasks: Iterator[Task], include_all_entities: bool
) -> str:
    """Format the MRR among each task's tails and `NUM_NEGATIVES` sampled entities, and optionally among all."""
    texts = inner_loop.text_features.get_inputs(torch.device("cpu"))
    entity_count = len(texts.entities)
    negatives = np.random.default_rng(0).choice(entity_count, NUM_NEGATIVES, replace=False)
    reciprocal_ranks = defaultdict(list)
    for task in tasks:
        adapted_model = inner_loop.adapt_model(meta_learner, task.support_edges)
        relation = int(task.support_edges[0, 1])
        query_QE = adapted_model.encode_queries(texts, to_index_tensor(task.query_edges[:, 0]), relation)
        candidate_sets = {"sampled": np.union1d(negatives, task.query_edges[:, 2])}
        if include_all_entities:
            candidate_sets["all"] = np.arange(entity_count)
        for name, entity_N in candidate_sets.items():
            target_NE = adapted_model.encode_targets(texts._replace(entities=texts.entities[entity_N]), relation)
            score_QN = adapted_model.score_pairs(query_QE, target_NE).numpy()
            reciprocal_ranks[name].append(task.compute_reciprocal_ranks(score_QN, entity_N))
    return "; among all: ".join(map(format_mrrs, reciprocal_ranks.values()))


BENCHMARKS: dict[str, Callable[..., None]] = {
    "scores": benchmark_model,
    "commands": benchmark_cli,
    "untrained": benchmark_baselines,
    "paper": benchmark_meta_learner,
}

if __name__ == "__main__":
    BENCHMARKS[sys.argv[1]](*sys.argv[2:])
