"""The meta-learner, which scores a fact from the descriptions of its source, relation and target."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from kgrl.fewshot.encoders import LONG_TEXT_LENGTH, SOURCE, TARGET, CNNTextEncoder, PretrainedTextEncoder
from kgrl.fewshot.task_sampler import TaskBatch
from kgrl.fewshot.tcvae import TCVAE
from kgrl.graph.csr import decode_relation
from kgrl.nn.tensor_utils import ArrayDict, fork_rng, load_weights
from kgrl.nn.text_features import TextFeatures, TextInputs
from kgrl.recipe import ResolvedRecipe

LOGIT_SCALE = 12.0
"""Converts dot products of roughly unit-length vectors into logits."""
ENCODING_BATCH_SIZE = 2048


class _EncodedRelation(NamedTuple):
    embedding_E: Tensor
    traits_2E: Tensor | None


class MetaLearner(nn.Module):
    def __init__(self, recipe: ResolvedRecipe, sequence_length: int, vocabulary_size: int | None) -> None:
        """Each text is `sequence_length` token ids, or that many span states if `vocabulary_size` is None."""
        super().__init__()
        embedding_dim = recipe.text_width
        self.encoder: PretrainedTextEncoder | CNNTextEncoder
        if vocabulary_size is None:
            self.encoder = PretrainedTextEncoder(embedding_dim, recipe.trait_memories, sequence_length)
        else:
            self.encoder = CNNTextEncoder(embedding_dim, recipe.trait_memories, vocabulary_size, sequence_length)
        self.generator = TCVAE(embedding_dim) if recipe.generator else None
        self.use_hinge_loss = recipe.text_loss == "hinge"
        self.margin = 2.0 if sequence_length > LONG_TEXT_LENGTH else 1.0

    @classmethod
    def build(
        cls, recipe: ResolvedRecipe, text_features: TextFeatures, weights: ArrayDict | None = None
    ) -> MetaLearner:
        """Return a meta-learner with `weights`, or else one initialized from `recipe.seed`."""
        vocabulary_size = None if text_features.is_pretrained else len(text_features.codebook)
        with fork_rng(recipe.seed):
            return load_weights(cls(recipe, text_features.entities.shape[1], vocabulary_size), weights)

    def score_pairs(self, query_BE: Tensor, target_KE: Tensor) -> Tensor:
        """Return [B, K] scores: the negative L1 distance with the hinge loss, and otherwise the scaled dot product."""
        if self.use_hinge_loss:
            return -torch.cdist(query_BE, target_KE, p=1)
        return LOGIT_SCALE * query_BE @ target_KE.T

    def compute_loss(self, texts: TextInputs, batch: TaskBatch, is_meta_training: bool) -> Tensor:
        """Return the completion loss on `batch`, plus the TCVAE's loss if `is_meta_training`.

        Otherwise the TCVAE adds one triple to the batch for each row of `batch.noise_GZ`.
        """
        batch_size = len(batch.source_B)
        relation = self._encode_relation(texts, batch.relation)
        source_BE = self._encode_entities(texts, batch.source_B, SOURCE, relation)
        candidate_CE = self._encode_entities(texts, batch.candidate_C, TARGET, relation)
        relation_BE = relation.embedding_E.expand_as(source_BE)
        triple_B3E = torch.stack([source_BE, relation_BE, candidate_CE[:batch_size]], dim=1)
        is_negative_BK = batch.is_negative_BK
        generator_loss = candidate_CE.new_zeros(())
        if self.generator and is_meta_training:
            generator_loss = self.generator.compute_loss(triple_B3E, batch.noise_GZ)
        elif self.generator and (generated_count := len(batch.noise_GZ)):
            triple_B3E = torch.cat([triple_B3E, self.generator(relation.embedding_E, batch.noise_GZ)])
            is_negative_BK = torch.cat([is_negative_BK, is_negative_BK.all(0).expand(generated_count, -1)])
        return self._compute_completion_loss(triple_B3E, candidate_CE[batch_size:], is_negative_BK) + generator_loss

    def encode_targets(self, texts: TextInputs, relation: int) -> Tensor:
        """Return every entity's embedding as a target of the directed `relation`."""
        encoded_relation = self._encode_relation(texts, relation)
        chunks = texts.entities.split(ENCODING_BATCH_SIZE)
        return torch.cat([self.encoder.encode_entities(chunk, TARGET, *encoded_relation) for chunk in chunks])

    def encode_queries(self, texts: TextInputs, source_Q: Tensor, relation: int) -> Tensor:
        """Return each source's embedding plus that of the directed `relation`."""
        encoded_relation = self._encode_relation(texts, relation)
        return self._encode_entities(texts, source_Q, SOURCE, encoded_relation) + encoded_relation.embedding_E

    def _compute_completion_loss(self, triple_B3E: Tensor, negative_KE: Tensor, is_negative_BK: Tensor) -> Tensor:
        query_BE = triple_B3E[:, 0] + triple_B3E[:, 1]
        positive_B1 = self.score_pairs(query_BE, triple_B3E[:, 2]).diagonal()[:, None]
        negative_BK = self.score_pairs(query_BE, negative_KE)
        if self.use_hinge_loss:  # Each fact is paired with one negative.
            index_B1 = torch.arange(len(positive_B1), device=positive_B1.device)[:, None] % len(negative_KE)
            hinge_B1 = (self.margin + negative_BK.gather(1, index_B1) - positive_B1).relu()
            return (hinge_B1 * is_negative_BK.gather(1, index_B1)).mean()
        logit_BC = torch.cat([positive_B1, negative_BK.masked_fill(~is_negative_BK, -torch.inf)], dim=1)
        return -logit_BC.log_softmax(1)[:, 0].mean()

    def _encode_relation(self, texts: TextInputs, relation: int) -> _EncodedRelation:
        base_relation, reverse = decode_relation(relation)
        return _EncodedRelation(*self.encoder.encode_relation(texts.relations[base_relation], reverse))

    def _encode_entities(self, texts: TextInputs, entity_B: Tensor, role: int, relation: _EncodedRelation) -> Tensor:
        return self.encoder.encode_entities(texts.entities.index_select(0, entity_B), role, *relation)
