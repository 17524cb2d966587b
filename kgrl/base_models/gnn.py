"""The subgraph GNN as a base model. It scores each query's subgraph, and the other base models' candidates."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kgrl.base_models.protocol import (
    BaseModelTrainer,
    DefaultSteps,
    InferenceContext,
    Proposal,
    ProposalRequest,
    TrainableBaseModel,
    TrainingContext,
)
from kgrl.graph.packed_keys import unpack_keys
from kgrl.graph.queries import QueryBatch
from kgrl.graph.relation_prior import RelationPrior
from kgrl.graph.subgraph import SubgraphBatch
from kgrl.nn.nbfnet import SubgraphNBFNet, build_gnn_trainer
from kgrl.nn.nbfnet_sampler import GNNInput
from kgrl.nn.tensor_utils import fork_rng, load_weights
from kgrl.ranking.features import CandidateBatch, FeatureColumns, gather_or_default
from kgrl.ranking.sparse_scores import SparseScores
from kgrl.recipe import ResolvedRecipe


@dataclass(frozen=True)
class GNNBaseModel(TrainableBaseModel):
    name = "gnn"
    display_name = "GNN"
    report_key = "surveyor"
    component_names = ("gnn", "relation_prior")
    feature_columns = ("gnn_above_mean", "gnn_proximity")
    proposal_order = 3
    settings = (
        *("max_hops", "vicinity_size", "surveyor_layers"),
        *("gnn_hidden_dim", "gnn_batch_size", "gnn_learning_rate", "seed"),
    )
    steps_setting = "surveyor_updates"
    default_steps = DefaultSteps(
        epochs=1.5, min_steps=300, max_steps=8_000, time_limit_multiplier=8, gpu_multiplier=3, counts_target_edges=True
    )

    network: SubgraphNBFNet
    relation_prior: RelationPrior
    max_nodes: int
    device: str = "cpu"

    @classmethod
    def get_batch_size(cls, recipe: ResolvedRecipe) -> int:
        return recipe.gnn_batch_size

    @classmethod
    def build_trainer(cls, context: TrainingContext) -> BaseModelTrainer:
        recipe = context.recipe
        graph = context.graph
        rng = np.random.default_rng([recipe.seed, 1])
        prior = RelationPrior.from_demonstrations(graph, context.edge_masking, context.rules, recipe.max_hops, rng)
        loop = build_gnn_trainer(
            recipe, graph, context.edge_masking, prior, context.valid_facts, context.device, context.rejected_edges
        )
        assert isinstance(loop.model, SubgraphNBFNet)
        model = cls(loop.model, prior, recipe.vicinity_size, context.device)
        return BaseModelTrainer(model, loop, context, {"relation_prior": prior._asdict()})

    @classmethod
    def load(cls, context: InferenceContext) -> Self:
        recipe = context.recipe
        with fork_rng(0):
            network = SubgraphNBFNet(
                context.dimensions.directed_relations, recipe.surveyor_layers, recipe.gnn_hidden_dim
            )
        load_weights(network, context.components["gnn"]).to(context.device)
        prior = RelationPrior(**context.components["relation_prior"])
        return cls(network, prior, recipe.vicinity_size, context.device)

    def propose_candidates(self, request: ProposalRequest) -> Proposal:
        """Return log-probabilities in a softmax over the subgraph's nodes that are not known answers."""
        graph = request.graph
        rows = QueryBatch.without_targets(request.source_Q, request.relation_Q).rows
        extra_candidates = unpack_keys(request.candidate_keys)
        subgraphs = SubgraphBatch.build(graph, self.relation_prior, rows, self.max_nodes, *extra_candidates)
        query_N = subgraphs.query_index_N
        entity_N = subgraphs.entity_N
        source_N = request.source_Q[query_N]
        relation_N = request.relation_Q[query_N]
        is_known_N = graph.has_edges(np.column_stack([source_N, relation_N, entity_N]))
        is_novel_N = ~is_known_N & ((entity_N != source_N) | graph.has_self_loop[relation_N])
        inputs = GNNInput.from_subgraphs(request.relation_Q, subgraphs)
        logit_N = self.network(inputs if self.device == "cpu" else inputs.to(self.device)).cpu().numpy()
        logits = SparseScores.from_unsorted(query_N[is_novel_N], entity_N[is_novel_N], logit_N[is_novel_N])

        def compute_features(batch: CandidateBatch) -> FeatureColumns:
            keys = batch.keys
            mean_Q = np.bincount(logits.query_C, logits.score_C) / np.bincount(logits.query_C).clip(min=1)
            centered_logits = logits.score_C - mean_Q[logits.query_C]
            proximity = SparseScores.from_unsorted(query_N, entity_N, subgraphs.weight_N)
            return {
                "gnn_above_mean": gather_or_default(centered_logits, logits.find_indices(keys), 0),
                "gnn_proximity": np.log(gather_or_default(proximity.score_C, proximity.find_indices(keys), 0) + 1e-5),
            }

        return Proposal(logits._replace(score_C=logits.log_softmax()), compute_features)
