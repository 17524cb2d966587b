"""The knowledge graph embedding (KGE) model as a base model."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from kgrl.base_models.dense import DenseBaseModel, compute_cosine_features
from kgrl.base_models.protocol import BaseModelTrainer, ComponentStates, DefaultSteps, InferenceContext, TrainingContext
from kgrl.graph.csr import Graph, invert_relation
from kgrl.nn.kge import KGEModel, build_kge_trainer, compute_all_logits, fit_new_entities, load_kge
from kgrl.nn.reindexing import ENTITY_EMBEDDING_KEY
from kgrl.nn.tensor_utils import to_index_tensor
from kgrl.ranking.features import CandidateBatch, FeatureColumns
from kgrl.recipe import Recipe, ResolvedRecipe

REWARD_ONLY_STEPS = DefaultSteps(epochs=5, min_steps=100, max_steps=3_000, time_limit_multiplier=1)
"""The default without a reranker, where the KGE model only shapes the policy's reward."""


@dataclass(frozen=True)
class KGEBaseModel(DenseBaseModel):
    name = "kge"
    display_name = "KGE model"
    report_key = "embedding"
    component_names = ("kge",)
    entity_tables = (ENTITY_EMBEDDING_KEY,)
    feature_columns = ("kge_raw", "kge_reverse", "kge_cosine_source", "kge_cosine_max", "kge_cosine_mean")
    settings = (
        *("scorer", "scorer_width", "kge_batch_size", "kge_learning_rate", "kge_negatives"),
        *("kge_penalty_weight", "kge_relation_weight", "judge", "seed"),
    )
    steps_setting = "scorer_updates"
    default_steps = DefaultSteps(epochs=25, min_steps=300, max_steps=15_000, time_limit_multiplier=6)

    network: KGEModel

    @classmethod
    def is_trained(cls, recipe: Recipe) -> bool:
        return recipe.scorer_updates != 0 and bool(recipe.judge or recipe.miss_weight)

    @classmethod
    def get_batch_size(cls, recipe: ResolvedRecipe) -> int:
        return recipe.kge_batch_size

    @classmethod
    def get_default_steps(cls, recipe: ResolvedRecipe) -> DefaultSteps:
        return cls.default_steps if recipe.judge else REWARD_ONLY_STEPS

    @classmethod
    def build_trainer(cls, context: TrainingContext) -> BaseModelTrainer:
        target_edges = context.edge_masking.edge_mixture
        loop = build_kge_trainer(context.recipe, context.graph, context.device, target_edges, context.rejected_edges)
        assert isinstance(loop.model, KGEModel)
        return BaseModelTrainer(cls(loop.model), loop, context)

    @classmethod
    def load(cls, context: InferenceContext) -> Self:
        network = load_kge(context.recipe.scorer, context.recipe.scorer_width, context.components["kge"])
        return cls(network.to(context.device))

    @classmethod
    def fit_new_entities(
        cls, recipe: ResolvedRecipe, components: ComponentStates, graph: Graph, new_entities: np.ndarray
    ) -> ComponentStates:
        return {"kge": fit_new_entities(recipe, components["kge"], graph, new_entities)}

    def score_all_entities(self, source_Q: np.ndarray, relation_Q: np.ndarray) -> torch.Tensor:
        return compute_all_logits(self.network, source_Q, relation_Q)

    def compute_features(self, graph: Graph, batch: CandidateBatch, logit_C: np.ndarray) -> FeatureColumns:
        """Return each candidate's logit, the logit of its inverse edge, and cosine features of the embeddings."""
        inverse_C = invert_relation(batch.relation_Q[batch.query_C])
        embedding_NE = self.network.entities.weight
        inverse_edges_3C = np.stack([batch.entity_C, inverse_C, batch.source_Q[batch.query_C]])
        entity_C, relation_C, source_C = to_index_tensor(inverse_edges_3C, embedding_NE)
        reverse_C = self.network(entity_C, relation_C).mul_(self.network.entities(source_C)).sum(1)
        columns = {"kge_raw": logit_C, "kge_reverse": reverse_C.numpy(force=True)}
        return columns | compute_cosine_features("kge", graph, embedding_NE, batch)
