"""Measurements on the components of a trained model."""

from pathlib import Path

import numpy as np
import torch

import kgrl
from kgrl.base_models.gnn import GNNBaseModel
from kgrl.base_models.kge import KGEBaseModel
from kgrl.evaluation.breakdowns import cluster_facts, compute_coverage, group_by_cluster
from kgrl.evaluation.protocol import build_filter_graph
from kgrl.evaluation.ranks import compute_policy_ranks
from kgrl.graph.csr import to_bidirectional_edges, to_forward_edges
from kgrl.inference.predictor import LinkPredictor
from kgrl.model import Model
from kgrl.nn.policy import PathPolicy
from kgrl.nn.tensor_utils import to_arrays
from kgrl.ranking.mlp import predict_scores
from kgrl.ranking.ranks import compute_filtered_ranks, compute_random_ranks
from kgrl.ranking.reranker import fit_reranker
from kgrl.ranking.sparse_scores import SparseScores
from kgrl.trainers.pipeline import Pipeline
from kgrl.trainers.policy_stage import build_policy_output
from kgrl.trainers.reranker_stage import collect_examples, select_reranker_facts
from kgrl.trainers.stage import StageOutput

ABLATED_COLUMN_PREFIXES = {"linked": ("linked",), "linked and gnn": ("linked", "gnn")}
UNTRAINED_POLICY_FACT_COUNT = 2000


def evaluate_feature_ablations(model_directory: Path) -> dict[str, float]:
    """Return the test tail MRR of rerankers that are retrained with some feature columns set to 0."""
    model = kgrl.load(model_directory)
    bundle = model.bundle
    schema = bundle.feature_schema
    data = Pipeline(model.dataset).data
    predictor = LinkPredictor.from_components(
        bundle.recipe, bundle.dimensions, bundle.components, data.graph, model.dataset, schema
    )
    facts = select_reranker_facts(data.validation_splits, bundle.recipe)
    examples, _ = collect_examples(predictor, facts, data.filter_graph)
    keep_masks = {}
    rerankers = {}
    for name, prefixes in ABLATED_COLUMN_PREFIXES.items():
        keep_masks[name] = np.array([not column.startswith(prefixes) for column in schema.columns])
        ablated_examples = examples._replace(features_CF=examples.features_CF * keep_masks[name])
        rerankers[name] = fit_reranker(ablated_examples, schema, model.graph.num_directed_relations, seed=0)

    edges = to_forward_edges(model.dataset.test)
    filter_graph = build_filter_graph(model.dataset, model.dataset.test)
    ranks = {name: compute_random_ranks(edges, filter_graph) for name in rerankers}
    for batch, result in model.predictor.rank_queries(edges[:, 0], edges[:, 1]):
        features = result.features
        relation_C = features.relation_Q[features.query_C]
        for name, reranker in rerankers.items():
            score_C = predict_scores(reranker, features.features_CF * keep_masks[name], relation_C)
            scores = SparseScores(features.query_C, features.entity_C, score_C)
            ranks[name][batch] = compute_filtered_ranks(scores, edges[batch], filter_graph)
    return {name: float(np.mean(1 / rank_Q)) for name, rank_Q in ranks.items()}


def evaluate_untrained_policy(model_directory: Path) -> dict[str, dict]:
    """Evaluate the model, and a copy with a random policy and a newly fitted reranker, on the same test facts."""
    model = kgrl.load(model_directory)
    bundle = model.bundle
    outputs = {
        base_model.name: StageOutput({name: bundle.components[name] for name in base_model.component_names})
        for base_model in (KGEBaseModel, GNNBaseModel)
    }
    policy = PathPolicy.from_config(bundle.recipe, bundle.dimensions)
    policy.text_RT[:] = torch.from_numpy(bundle.components["policy"]["text_RT"])
    history = [{"epoch": 1, "phase": "seq2seq", "updates": 1}]
    outputs["policy"] = build_policy_output(bundle.recipe, to_arrays(policy.state_dict()), history)
    untrained_model = Model(Pipeline(model.dataset).run_stages(bundle.recipe, outputs=outputs).build_bundle())
    test_facts = np.random.default_rng(0).permutation(model.dataset.test)[:UNTRAINED_POLICY_FACT_COUNT]
    facts = list(model.dataset.decode_facts(test_facts))
    return {"trained": model.evaluate(facts), "untrained": untrained_model.evaluate(facts)}


def evaluate_cluster_coverage(clustering_directory: Path, model_directories: dict[str, Path]) -> dict[str, dict]:
    """Return the fraction of the clusters of the model in `clustering_directory` that each model's policy covers."""
    model = kgrl.load(clustering_directory)
    facts = model.dataset.test
    filter_graph = build_filter_graph(model.dataset, facts)
    kge = model.predictor.candidate_generator.kge
    if kge is None:
        raise SystemExit(f"{clustering_directory} has no KGE model to cluster with.")
    cluster_F = cluster_facts(facts, kge, model.graph)
    results = {}
    for name, directory in model_directories.items():
        beam_search = kgrl.load(directory).predictor.candidate_generator.search
        ranks = compute_policy_ranks(beam_search, to_bidirectional_edges(facts), filter_graph)
        groups = group_by_cluster(facts, ranks, cluster_F, model.dataset.relations.ids)
        results[name] = {"clusters": sum("mostly" in group for group in groups), "covered": compute_coverage(groups)}
    return results
