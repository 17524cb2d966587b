"""The path policy's sampler, which turns the states of one hop into index tensors for the policy's networks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgrl.graph.actions import Actions, States, sample_neighbors
from kgrl.graph.csr import Graph
from kgrl.graph.hashing import hash_to_uniform, splitmix64
from kgrl.graph.queries import NONE, SOURCE, TARGET, QueryBatch
from kgrl.kernels import kernel
from kgrl.nn.tensor_utils import TensorBatch, to_index_tensor
from kgrl.recipe import ResolvedRecipe


@dataclass(frozen=True)
class ActionBatch(TensorBatch):
    """Ragged action sets: those of state `s` are at `offsets[s]:offsets[s + 1]` in the int32 tensors below."""

    offsets: Tensor
    relation_A: Tensor
    row_A: Tensor
    """The embedding row of the action's entity."""

    @classmethod
    def from_actions(cls, actions: Actions) -> ActionBatch:
        """Return a batch that shares its memory with `actions`."""
        return cls(*map(torch.from_numpy, actions))


@dataclass(frozen=True)
class RuleBatch(TensorBatch):
    """Relation sequences of equal length, with the relations deduplicated so that each text is projected once."""

    relation_UH: Tensor
    unique_relation_K: Tensor
    unique_index_UH: Tensor
    """The index of each element of `relation_UH` in `unique_relation_K`."""

    @classmethod
    def from_sequences(cls, relation_UH: np.ndarray) -> RuleBatch:
        if relation_UH.shape[1] == 1:  # Distinct sequences of length 1 have distinct relations.
            unique_relation_K = relation_UH[:, 0]
            unique_index_UH = np.arange(len(relation_UH))[:, None]
        else:
            unique_relation_K, unique_index_UH = np.unique(relation_UH, return_inverse=True)
        return cls(*map(to_index_tensor, (relation_UH, unique_relation_K, unique_index_UH)))


@dataclass(frozen=True)
class NeighborhoodBatch(TensorBatch):
    """The GAT's input: the embedding rows of B entities and of their N sampled neighbors."""

    row_B: Tensor
    neighbor_row_N: Tensor
    edge_2M: Tensor
    """(sender, receiver) pairs, self-loops included. A sender indexes `row_B` followed by `neighbor_row_N`."""


@dataclass(frozen=True)
class HopBatch(TensorBatch):
    """The policy's input for the S states of one hop."""

    parent_S: Tensor
    """Each state's index in the previous hop."""
    rules: RuleBatch
    """The distinct relation sequences of the states."""
    rule_index_S: Tensor
    rule_prefix_U: Tensor
    """Each sequence's index, without its last relation, in the previous hop's `rules`."""
    neighborhoods: NeighborhoodBatch | None
    """None if the policy has no encoder, or if the encodings of all entities are precomputed."""
    entity_index_S: Tensor
    """Each state's index in `neighborhoods.row_B`, or else its row in the table of embeddings or encodings."""
    actions: ActionBatch


class PolicySampler(NamedTuple):
    """Does the graph work for training, rollouts and beam search. It is deterministic given `QueryBatch.seed`."""

    graph: Graph
    recipe: ResolvedRecipe
    has_precomputed_encodings: bool = False
    """Whether the policy is given the encodings of all entities, and so needs no neighborhoods."""

    def sample_hop(
        self, queries: QueryBatch, states: States, actions: Actions, previous_hop: HopBatch | None
    ) -> HopBatch:
        """Return a batch on the CPU. `previous_hop` is this method's result for the states of `states.parent`."""
        relation_UH, rule_index_S, rule_prefix_U = self._deduplicate_rules(states, previous_hop)
        if self.recipe.encoder and not self.has_precomputed_encodings:
            unique_states, entity_index_S = self._deduplicate_entities(queries, states)
            query_B = states.question[unique_states]
            neighborhoods = self.sample_neighborhoods(queries, query_B, states.entity[unique_states])
        else:
            entity_index_S = self._get_embedding_rows(queries, states.entity)
            neighborhoods = None
        row_A = self._get_embedding_rows(queries, actions.entity)
        return HopBatch(
            parent_S=to_index_tensor(states.parent),
            rules=RuleBatch.from_sequences(relation_UH),
            rule_index_S=to_index_tensor(rule_index_S),
            rule_prefix_U=to_index_tensor(rule_prefix_U),
            neighborhoods=neighborhoods,
            entity_index_S=to_index_tensor(entity_index_S),
            actions=ActionBatch.from_actions(Actions(actions.offsets, actions.relation, row_A)),
        )

    def sample_neighborhoods(self, queries: QueryBatch, query_B: np.ndarray, entity_B: np.ndarray) -> NeighborhoodBatch:
        """Sample neighbors of each of `entity_B`, over the edges that its query in `query_B` does not mask."""
        entity_index_N, neighbor_N = sample_neighbors(
            self.graph, queries.rows, query_B, entity_B, self.recipe.gat_neighbours, queries.seed
        )
        receiver_M = np.concatenate([np.arange(len(entity_B)), entity_index_N])
        return NeighborhoodBatch(
            row_B=to_index_tensor(self._get_embedding_rows(queries, entity_B)),
            neighbor_row_N=to_index_tensor(self._get_embedding_rows(queries, neighbor_N)),
            edge_2M=to_index_tensor(np.stack([np.arange(len(receiver_M)), receiver_M])),
        )

    def _deduplicate_rules(
        self, states: States, previous_hop: HopBatch | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the distinct relation sequences, each state's index in them, and the index of each one's prefix."""
        relation_count = self.graph.num_directed_relations
        prefix_S = previous_hop.rule_index_S.numpy()[states.parent] if previous_hop else 0
        key_U, rule_index_S = np.unique(prefix_S * relation_count + states.relation, return_inverse=True)
        prefix_U, relation_U = np.divmod(key_U, relation_count)
        if previous_hop is None:
            return relation_U[:, None], rule_index_S, prefix_U
        return np.column_stack([previous_hop.rules.relation_UH.numpy()[prefix_U], relation_U]), rule_index_S, prefix_U

    def _deduplicate_entities(self, queries: QueryBatch, states: States) -> tuple[np.ndarray, np.ndarray]:
        """Return one state index for each distinct neighborhood, and each state's index among those.

        The endpoints of a masked fact have a neighborhood for each query. Any other entity has a single one.
        """
        rows = queries.rows[states.question]
        is_endpoint_S = (states.entity == rows[:, SOURCE]) | (states.entity == rows[:, TARGET])
        is_masked_S = (rows[:, TARGET] != NONE) & is_endpoint_S
        key_S = np.where(is_masked_S, states.question + 1, 0) * self.graph.num_entities + states.entity
        _, unique_states, inverse_S = np.unique(key_S, return_index=True, return_inverse=True)
        return unique_states, inverse_S

    def _get_embedding_rows(self, queries: QueryBatch, entity_B: np.ndarray) -> np.ndarray:
        """Return each entity's embedding row. In a training batch, entity dropout maps some to the unknown row."""
        dropout_rate = self.recipe.missing_vector_rate
        if not dropout_rate or queries.rows[0, TARGET] == NONE:
            return entity_B
        return _apply_entity_dropout(entity_B, self.graph.num_entities, dropout_rate, queries.seed)


@kernel
def _apply_entity_dropout(entity_B: np.ndarray, unknown_index: int, rate: float, seed: int) -> np.ndarray:
    row_B = np.empty_like(entity_B)
    for i in range(len(entity_B)):
        row_B[i] = unknown_index if hash_to_uniform(splitmix64(seed + 1, entity_B[i])) < rate else entity_B[i]
    return row_B
