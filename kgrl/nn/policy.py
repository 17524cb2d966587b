"""CycDE's path policy, which encodes a partial walk and predicts its next relation and entity."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from kgrl.nn.action_softmax import compute_action_log_probs
from kgrl.nn.encoder import EntityEncoder, FusionGate, RelationEncoder
from kgrl.nn.policy_sampler import ActionBatch, HopBatch, NeighborhoodBatch
from kgrl.nn.sparse_embedding import SparseEmbedding
from kgrl.nn.tensor_utils import ArrayDict, fork_rng, load_weights
from kgrl.nn.transformer import KVCache, Transformer
from kgrl.recipe import ResolvedRecipe


class ModelDimensions(NamedTuple):
    entities: int
    directed_relations: int
    text_width: int
    """0 without a text model."""


class PolicyOutput(NamedTuple):
    """The policy's predictions for the states of one hop, and the recurrent state that the next hop needs."""

    relation_score_SR: Tensor
    entity_query_SE: Tensor
    rule_vector_UE: Tensor
    caches: list[KVCache]


class PathPolicy(nn.Module):
    text_RT: Tensor

    def __init__(self, recipe: ResolvedRecipe, dimensions: ModelDimensions, skip_init: bool = False) -> None:
        """With `skip_init`, the entity embeddings and the GAT are uninitialized, and the caller must load weights."""
        super().__init__()
        embedding_dim = recipe.width
        self.dimensions = dimensions
        self.use_encoder = recipe.encoder
        self.entities = SparseEmbedding(0 if skip_init else dimensions.entities + 1, embedding_dim, std=0.02)
        """The last row is the unknown-entity embedding."""
        if skip_init:
            self.entities.reallocate(dimensions.entities + 1)
        self.relations = nn.Parameter(torch.randn(dimensions.directed_relations, embedding_dim) * embedding_dim**-0.5)
        self.register_buffer("text_RT", torch.zeros(dimensions.directed_relations, dimensions.text_width))
        self.relation_encoder = RelationEncoder(embedding_dim, dimensions.text_width or embedding_dim)
        self.entity_encoder = EntityEncoder(embedding_dim, recipe.raw_entity_weight, lazy_gat=skip_init)
        self.gate = FusionGate(embedding_dim)
        self.transformer = Transformer(2 * embedding_dim, recipe.layers, recipe.heads, recipe.max_hops)

    @classmethod
    def from_config(cls, recipe: ResolvedRecipe, dimensions: ModelDimensions, weights: ArrayDict | None = None) -> Self:
        """Return a policy with `weights`, or a new one from `recipe.seed`. The global RNG is unchanged."""
        with fork_rng(recipe.seed):
            return load_weights(cls(recipe, dimensions, skip_init=bool(weights)), weights)

    def forward(
        self, hop: HopBatch, previous_output: PolicyOutput | None, encoded_NE: Tensor | None = None
    ) -> PolicyOutput:
        """Process one hop. `previous_output` is the output for the states that `hop.parent_S` indexes.

        `encoded_NE`, the encodings of all entities, is required if there is an encoder and `hop` has no neighborhoods.
        """
        rule_vector_UE = self._encode_rules(hop, previous_output)
        rule_SE = rule_vector_UE.index_select(0, hop.rule_index_S)
        if self.use_encoder:
            encoded_BE = self.encode_entities(hop.neighborhoods) if hop.neighborhoods else encoded_NE
            assert encoded_BE is not None, "encoded_NE is required for a hop without neighborhoods"
            token_SD = self.gate(rule_SE, encoded_BE.index_select(0, hop.entity_index_S))
        else:
            token_SD = torch.cat([rule_SE, self.entities(hop.entity_index_S)], 1)
        previous_caches = previous_output.caches if previous_output else None
        prediction_SD, caches = self.transformer(token_SD, hop.parent_S, previous_caches)
        relation_SE, entity_SE = prediction_SD.chunk(2, dim=1)  # Eq. 13-14
        return PolicyOutput(relation_SE @ self.relations.T, entity_SE, rule_vector_UE, caches)

    def compute_action_log_probs(self, output: PolicyOutput, actions: ActionBatch) -> Tensor:
        """Return the log-probability of each of `actions` (Eq. 20)."""
        return compute_action_log_probs(output.relation_score_SR, output.entity_query_SE, self.entities, actions)

    def encode_entities(self, neighborhoods: NeighborhoodBatch) -> Tensor:
        raw_BE = self.entities(neighborhoods.row_B)
        neighbor_NE = self.entities(neighborhoods.neighbor_row_N)
        return self.entity_encoder(raw_BE, neighbor_NE, neighborhoods.edge_2M)

    def _encode_rules(self, hop: HopBatch, previous_output: PolicyOutput | None) -> Tensor:
        if not self.use_encoder:
            return self.relations.index_select(0, hop.rules.relation_UH[:, -1])
        text_RT = self.text_RT if self.dimensions.text_width else self.relations
        hidden_UE = previous_output.rule_vector_UE.index_select(0, hop.rule_prefix_U) if previous_output else None
        return self.relation_encoder(self.relations, text_RT, hop.rules, hidden_UE)
