"""A complete base model in one file: DistMult (Yang et al. 2015). The tests append it to `BASE_MODELS`."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from kgrl.base_models.dense import DenseBaseModel
from kgrl.base_models.protocol import BaseModelTrainer, DefaultSteps
from kgrl.nn.edge_sampler import EdgeSampler
from kgrl.nn.tensor_utils import fork_rng, load_weights, to_index_tensor
from kgrl.nn.training_loop import TrainingLoop, seed_by_step

EMBEDDING_DIM = 16
BATCH_SIZE = 256


class DistMult(nn.Module):
    def __init__(self, num_entities, num_relations, seed=0):
        super().__init__()
        with fork_rng(seed):
            self.entities = nn.Embedding.from_pretrained(0.1 * torch.randn(num_entities, EMBEDDING_DIM), freeze=False)
            self.relations = nn.Embedding(num_relations, EMBEDDING_DIM)

    def forward(self, source_B, relation_B):
        return self.entities(source_B) * self.relations(relation_B)

    def compute_loss(self, batch):
        query_BE = self(batch.source_B, batch.relation_B)
        target_BE = self.entities(batch.target_B)
        return -batch.softmax.compute_log_prob(query_BE, self.entities, batch.target_B, target_BE).mean()


@dataclass(frozen=True)
class DistMultBaseModel(DenseBaseModel):
    name = "distmult"
    display_name = "DistMult model"
    component_names = ("distmult",)
    entity_tables = ("entities.weight",)
    feature_columns = ("distmult_norm",)
    default_steps = DefaultSteps(epochs=5, min_steps=100, max_steps=1_000, time_limit_multiplier=2)

    network: DistMult

    @classmethod
    def get_batch_size(cls, recipe):
        return BATCH_SIZE

    @classmethod
    def build_trainer(cls, context):
        graph = context.graph
        network = DistMult(graph.num_entities, graph.num_directed_relations, context.recipe.seed).to(context.device)
        optimizers = {"all": torch.optim.AdamW(network.parameters(), lr=0.1, weight_decay=0.1)}
        sampler = EdgeSampler(graph, BATCH_SIZE, num_negatives=512, uniform_fraction=0.5)
        loop = TrainingLoop(
            network, optimizers, seed_by_step(sampler.sample_batch, context.recipe.seed), network.compute_loss
        )
        return BaseModelTrainer(cls(network), loop, context)

    @classmethod
    def load(cls, context):
        network = DistMult(context.dimensions.entities, context.dimensions.directed_relations)
        return cls(load_weights(network, context.components["distmult"]).to(context.device))

    def score_all_entities(self, source_Q, relation_Q):
        embedding_NE = self.network.entities.weight
        query_QE = self.network(to_index_tensor(source_Q, embedding_NE), to_index_tensor(relation_Q, embedding_NE))
        return query_QE @ embedding_NE.T

    def compute_features(self, graph, batch, logit_C):
        return {"distmult_norm": np.linalg.norm(self.network.entities.weight.numpy(force=True)[batch.entity_C], axis=1)}
