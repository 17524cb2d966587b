"""The text scorer as a base model."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from kgrl.base_models.dense import DenseBaseModel, compute_cosine_features
from kgrl.base_models.protocol import BaseModelTrainer, DefaultSteps, InferenceContext, TrainingContext
from kgrl.graph.csr import Graph
from kgrl.nn.tensor_utils import to_index_tensor
from kgrl.nn.text_features import FULL_TEXT_SPAN, TextFeatures
from kgrl.nn.text_scorer import BATCH_SIZE, TextScorer, build_text_scorer_trainer
from kgrl.ranking.features import CandidateBatch, FeatureColumns
from kgrl.recipe import Recipe, ResolvedRecipe


@dataclass(frozen=True)
class TextBaseModel(DenseBaseModel):
    name = "text"
    display_name = "text scorer"
    component_names = ("text_scorer",)
    feature_columns = ("text_cosine_source", "text_cosine_max", "text_cosine_mean", "text_names", "text_named_by")
    proposal_order = 0
    uses_text = True
    settings = ("text_model", "text_encoder", "text_width", "seed")
    steps_setting = "matcher_updates"
    default_steps = DefaultSteps(epochs=5, min_steps=200, max_steps=4_000, time_limit_multiplier=2)

    network: TextScorer
    text_features: TextFeatures
    candidate_mask_N: np.ndarray

    @classmethod
    def is_enabled(cls, recipe: Recipe) -> bool:
        return super().is_enabled(recipe) and recipe.text and recipe.text_encoder == "pretrained"

    @classmethod
    def get_batch_size(cls, recipe: ResolvedRecipe) -> int:
        return BATCH_SIZE

    @classmethod
    def build_trainer(cls, context: TrainingContext) -> BaseModelTrainer:
        assert context.text_features
        loop = build_text_scorer_trainer(
            context.text_features, context.graph, context.recipe.seed, context.device, context.edge_masking.edge_mixture
        )
        assert isinstance(loop.model, TextScorer)
        is_in_graph_N = np.arange(len(context.text_features.entity_inputs)) < context.graph.num_entities
        return BaseModelTrainer(cls(loop.model, context.text_features, is_in_graph_N), loop, context)

    @classmethod
    def load(cls, context: InferenceContext) -> Self:
        assert context.text_features
        weights = context.components["text_scorer"]
        network = TextScorer.from_features(
            context.text_features, context.dimensions.directed_relations, weights=weights
        )
        return cls(network.to(context.device), context.text_features, context.candidate_mask_N)

    def score_all_entities(self, source_Q: np.ndarray, relation_Q: np.ndarray) -> torch.Tensor:
        text_NT = self.network.text_NT
        logit_QN = self.network(*to_index_tensor(np.stack([source_Q, relation_Q]), text_NT)) @ text_NT.T
        return logit_QN.index_fill_(1, to_index_tensor(np.flatnonzero(~self.candidate_mask_N), text_NT), -torch.inf)

    def compute_features(self, graph: Graph, batch: CandidateBatch, logit_C: np.ndarray) -> FeatureColumns:
        """Return cosine features of the texts, and whether the source's text mentions the candidate and vice versa."""
        source_C = batch.source_Q[batch.query_C]
        full_text_NT = self.text_features.get_inputs(self.network.text_NT.device).entities[:, FULL_TEXT_SPAN]
        columns = compute_cosine_features("text", graph, full_text_NT, batch)
        if len(source_C):
            columns["text_names"] = self.text_features.mention_matrix[source_C, batch.entity_C]
            columns["text_named_by"] = self.text_features.mentioned_by_matrix[source_C, batch.entity_C]
        return columns
