"""Evaluates suggestions, explanations and new entities. Prints the rows of docs/results.md.

python benchmarks/suggestions.py suggestions MODEL     MODEL must have a test split, as those of accuracy.py do
python benchmarks/suggestions.py removal MODEL
python benchmarks/suggestions.py new-entities DATA MINUTES
"""

import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

import kgrl
from kgrl.data import read_facts
from kgrl.data.dataset import NO_FACTS, build_dataset
from kgrl.data.raw_graph import FactColumns
from kgrl.graph.csr import edges_to_facts, encode_relation, to_forward_edges
from kgrl.inference.explanation import FactRank
from kgrl.inference.path_selection import select_paths
from kgrl.model import Model
from kgrl.nn.kge import compute_all_logits

BASE_MODEL_KEYS = ("walker", "embedding", "surveyor")
"""The keys of the policy, the KGE model and the GNN in the result of `evaluate`."""
CUTOFFS = (100, 1000)
ABLATION_FACT_COUNT = 400
NEW_ENTITY_FRACTION = 0.05


def benchmark_suggestions(model_directory: str) -> None:
    """Count the test facts among the top suggestions of a model whose dataset lacks its test split."""
    bundle = kgrl.load(model_directory).bundle
    test_facts = set(bundle.dataset.decode_facts(bundle.dataset.test))
    model = Model(replace(bundle, dataset=replace(bundle.dataset, test=NO_FACTS)))
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory, "model"))
        output_file = Path(directory, "suggested.nt")
        arguments = ["suggest", str(Path(directory, "model")), "--top", str(CUTOFFS[-1]), "-o", str(output_file)]
        start_time = time.monotonic()
        subprocess.run([sys.executable, "-m", "kgrl", *arguments], check=True)
        print(f"kgrl suggest took {time.monotonic() - start_time:.0f} s")
        suggestions = {"`kgrl suggest`": read_facts(output_file)}
    suggestions |= {name: list(model.dataset.decode_facts(facts)) for name, facts in suggest_with_kge(model).items()}
    for name, facts in suggestions.items():
        hit_counts = [str(len(test_facts.intersection(facts[:cutoff]))) for cutoff in CUTOFFS]
        print(f"| {name} | {' | '.join(hit_counts)} |")


def suggest_with_kge(model: Model) -> dict[str, np.ndarray]:
    """Return the KGE model's top novel facts among all entity pairs, for three normalizations of its scores."""
    kge = model.predictor.candidate_generator.kge
    if kge is None:
        raise SystemExit("The model has no KGE model.")
    entity_N = np.arange(model.graph.num_entities)
    scored_facts = defaultdict(list)
    for relation in range(model.graph.num_directed_relations // 2):
        forward_N = np.full_like(entity_N, encode_relation(relation))
        backward_N = np.full_like(entity_N, encode_relation(relation, reverse=True))
        tail_NN = compute_all_logits(kge, entity_N, forward_N)
        head_NN = compute_all_logits(kge, entity_N, backward_N)
        variants = {
            "KGE, by raw score": tail_NN + head_NN.T,
            "KGE, by probability among tails": tail_NN.log_softmax(1),
            "KGE, by probability from both ends": tail_NN.log_softmax(1) + head_NN.log_softmax(1).T,
        }
        for name, score_NN in variants.items():
            for graph in (model.graph, model.fact_filter.held_out_graph):
                score_NN[graph.get_targets(entity_N, forward_N)] = -np.inf
            top = score_NN.fill_diagonal_(-np.inf).flatten().topk(CUTOFFS[-1])
            head_K, tail_K = np.divmod(top.indices.numpy(), len(entity_N))
            relation_K = np.full_like(head_K, relation)
            scored_facts[name].append(np.column_stack([top.values.numpy(), head_K, relation_K, tail_K]))
    tables = {name: np.concatenate(chunks) for name, chunks in scored_facts.items()}
    return {name: table[np.argsort(-table[:, 0])[: CUTOFFS[-1]], 1:].astype(int) for name, table in tables.items()}


def rank_without_edges(model: Model, fact_count: int) -> tuple[np.ndarray, list[int]]:
    """Rank test facts with paths on the full graph, without the paths' edges, and without nearby edges.

    Returns a row of those three ranks for each fact, and the number of its removed edges.
    """
    graph = model.graph
    predictor = model.predictor
    fact_filter = replace(model.fact_filter, held_out_facts=np.concatenate([model.dataset.valid, model.dataset.test]))
    edges = to_forward_edges(model.dataset.test)
    rng = np.random.default_rng(0)
    ranks = []
    removed_counts = []
    for edge in rng.permutation(edges[(edges[:, ::2] < graph.num_entities).all(1)])[:fact_count]:
        fact_rank = FactRank.from_edge(predictor, fact_filter, edge)
        paths = select_paths(predictor, fact_rank.result, np.array([fact_rank.candidate])).supporting
        path_edges = paths.to_edges(edge[None])
        if not len(path_edges):
            continue
        removed_count = len(np.unique(edges_to_facts(path_edges), axis=0))
        path_pairs = {frozenset(pair) for pair in path_edges[:, ::2].tolist()}
        edge_ranges = [np.arange(*graph.offsets[entity : entity + 2]) for entity in np.unique(path_edges[:, ::2])]
        nearby_edges = graph.get_edges(np.concatenate(edge_ranges))
        nearby_edges = nearby_edges[[frozenset(pair) not in path_pairs for pair in nearby_edges[:, ::2].tolist()]]
        # Gumbel top-k, weighted by inverse degree. Otherwise nearly all control edges would be those of a hub.
        priority = rng.gumbel(size=len(nearby_edges)) - np.log(graph.get_degrees(nearby_edges[:, 0]))
        control_edges = nearby_edges[np.argsort(-priority)[:removed_count]]
        ablated_rank = FactRank.from_ablation(predictor, fact_filter, edge, path_edges).rank
        control_rank = FactRank.from_ablation(predictor, fact_filter, edge, control_edges).rank
        ranks.append([fact_rank.rank, ablated_rank, control_rank])
        removed_counts.append(removed_count)
    return np.array(ranks), removed_counts


def benchmark_edge_ablation(model_directory: str) -> None:
    rank_F3, removed_counts = rank_without_edges(kgrl.load(model_directory), ABLATION_FACT_COUNT)
    cells = [f"{mrr:.3f}" for mrr in (1 / rank_F3).mean(0)]
    cells += [f"{fraction:.0%}" for fraction in (rank_F3[:, 1:] > rank_F3[:, :1]).mean(0)]
    print(f"| {Path(model_directory).name} | {len(rank_F3)} | {np.mean(removed_counts):.1f} | {' | '.join(cells)} |")


def benchmark_new_entities(data: str, minutes: str) -> None:
    """Train without some entities, add their training facts, and evaluate the test facts that contain them."""
    dataset = kgrl.read(data)
    is_new_N = np.random.default_rng(0).random(len(dataset.entities)) < NEW_ENTITY_FRACTION

    def partition_facts(facts: np.ndarray) -> tuple[FactColumns, FactColumns]:
        has_new_entity = is_new_N[facts[:, ::2]].any(1)
        return dataset.decode_facts(facts[~has_new_entity]), dataset.decode_facts(facts[has_new_entity])

    old_train, new_train = partition_facts(dataset.train)
    old_valid, _ = partition_facts(dataset.valid)
    old_test, new_test = partition_facts(dataset.test)
    model = kgrl.train(build_dataset(old_train, old_valid, old_test, {}, {}), minutes=float(minutes))
    start_time = time.monotonic()
    extended_model = model.add(list(new_train))
    entity_count = extended_model.graph.num_entities - model.graph.num_entities
    print(f"Added {len(new_train):,} facts and {entity_count:,} entities in {time.monotonic() - start_time:.1f} s")
    results = {
        "About old entities, before": model.evaluate(),
        "About old entities, after": extended_model.evaluate(),
        "About new entities": extended_model.evaluate(list(new_test)),
    }
    for name, result in results.items():
        columns = [result["tail"], result["both"], *(result["alone"][key]["both"] for key in BASE_MODEL_KEYS)]
        print(f"| {name} | {result['facts']:,} |", *(f"{metrics['mrr']:.3f} |" for metrics in columns))


BENCHMARKS: dict[str, Callable[..., None]] = {
    "suggestions": benchmark_suggestions,
    "removal": benchmark_edge_ablation,
    "new-entities": benchmark_new_entities,
}

if __name__ == "__main__":
    BENCHMARKS[sys.argv[1]](*sys.argv[2:])
