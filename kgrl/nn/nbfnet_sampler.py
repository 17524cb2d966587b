"""The GNN's inputs as tensors, and the sampler of its training batches."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kgrl.data.dataset import NO_FACTS
from kgrl.graph.csr import Graph, RelationIndex, invert_relation, to_bidirectional_edges
from kgrl.graph.packed_keys import find_keys, pack_keys
from kgrl.graph.queries import RELATION, SOURCE, TARGET, EdgeMasking
from kgrl.graph.relation_prior import RelationPrior
from kgrl.graph.subgraph import SubgraphBatch
from kgrl.kernels import freeze_arrays
from kgrl.nn.negative_sampler import NegativeSampler
from kgrl.nn.tensor_utils import TensorBatch, to_index_tensor
from kgrl.recipe import ResolvedRecipe

MAX_OVERSAMPLING = 8
"""Validation frequency adds at most this multiple of a relation's edge count to its sampling weight."""
MIN_INCLUSION_PROBABILITY = 0.005
"""Bounds a sampled negative's importance weight, and so the variance of the loss."""
NEW_TARGET_FRACTION = 0.04
"""The fraction of queries that mask all edges of their relation into their target. Otherwise, if all targets are
frequent, the GNN would give a low score to any entity that is not yet a target, however strong its paths."""
REJECTED_OVERSAMPLING = 4
MAX_REJECTED_RATIO = 0.5
"""A rejected edge is sampled `REJECTED_OVERSAMPLING` times as often as a true edge of its relation, unless the relation
would then have more than this many rejected queries for each true one."""


@dataclass(frozen=True)
class GNNInput(TensorBatch):
    """The subgraphs of Q queries, as one graph of N nodes and M edges."""

    relation_Q: Tensor
    source_node_Q: Tensor
    query_N: Tensor
    proximity_N2: Tensor
    """Two transforms of the weight that propagated from the query's source."""
    log_count_N2: Tensor
    """The log of 1 plus the node's count of edges with the query's relation: as their target, and as their source."""
    edges_M3: Tensor
    """Rows of (receiving node, directed relation, sending node)."""
    profile_N: Tensor
    profile_count: int
    count_edges_P3: Tensor
    """Rows of (profile, directed relation, 0), for each relation that the profile has."""
    log_count_P: Tensor

    @classmethod
    def from_subgraphs(cls, relation_Q: np.ndarray, subgraphs: SubgraphBatch) -> GNNInput:
        query_N = subgraphs.query_index_N
        weight_N = subgraphs.weight_N
        count_edges_P3 = subgraphs.relation_counts_P3.copy()
        count_edges_P3[:, 2] = 0
        relation_N = relation_Q[query_N]
        count_N2 = _count_edges(subgraphs, np.column_stack([invert_relation(relation_N), relation_N]))
        return cls(
            relation_Q=to_index_tensor(relation_Q),
            source_node_Q=torch.from_numpy(subgraphs.offsets[:-1]),
            query_N=torch.from_numpy(query_N),
            proximity_N2=torch.from_numpy(np.stack([np.log(weight_N + 1e-5) / 4 + 1, weight_N**0.5], 1)),
            log_count_N2=torch.from_numpy(np.log1p(count_N2, dtype=np.float32)),
            edges_M3=torch.from_numpy(subgraphs.edges_M3),
            profile_N=to_index_tensor(subgraphs.profile_N),
            profile_count=int(subgraphs.profile_N.max(initial=-1)) + 1,
            count_edges_P3=torch.from_numpy(count_edges_P3),
            log_count_P=torch.from_numpy(np.log1p(subgraphs.relation_counts_P3[:, 2], dtype=np.float32)),
        )


def _count_edges(subgraphs: SubgraphBatch, relation_NK: np.ndarray) -> np.ndarray:
    """Return how many unmasked edges of the whole graph each node has with each of its `relation_NK`."""
    profile_P, relation_P, count_P = subgraphs.relation_counts_P3.T
    index_NK = find_keys(pack_keys(profile_P, relation_P), pack_keys(subgraphs.profile_N[:, None], relation_NK))
    return np.append(count_P, 0)[index_NK]


@dataclass(frozen=True)
class GNNBatch(TensorBatch):
    inputs: GNNInput
    target_node_Q: Tensor
    log_weight_N: Tensor
    """Added to each logit: a sampled negative's importance weight, or a mask for the query's other true targets."""
    rejected_count: int = 0
    """The number of queries, at the end of the batch, whose target is known to be false."""


class GNNSampler:
    """Samples queries with their facts masked, and importance-samples the entities outside each subgraph.

    Query relations are sampled from a mixture of their frequencies in `graph` and in `valid_facts`, unless
    `edge_masking` has target relations. Each batch also has queries for some of `rejected_edges`.
    """

    def __init__(
        self,
        recipe: ResolvedRecipe,
        graph: Graph,
        edge_masking: EdgeMasking,
        relation_prior: RelationPrior,
        valid_facts: np.ndarray,
        rejected_edges: np.ndarray = NO_FACTS,
    ) -> None:
        self.batch_size = recipe.gnn_batch_size
        self.max_nodes = recipe.vicinity_size
        self.graph = graph
        self.edge_masking = edge_masking
        self.relation_prior = relation_prior
        self.relation_index = freeze_arrays(RelationIndex.from_graph(graph))
        self.negative_sampler = NegativeSampler(graph, self.relation_index)
        edge_count_R = self.relation_index.sizes
        valid_relations = to_bidirectional_edges(valid_facts)[:, RELATION]
        valid_count_R = np.bincount(valid_relations, minlength=len(edge_count_R))[: len(edge_count_R)]
        scaled_count_R = valid_count_R * graph.num_edges / max(2 * len(valid_facts), 1)
        weight_R = edge_count_R + np.minimum(scaled_count_R, MAX_OVERSAMPLING * edge_count_R)
        self.relation_probability_R = weight_R / weight_R.sum()
        self.rejected_edges = rejected_edges[np.argsort(rejected_edges[:, RELATION], kind="stable")]
        self.rejected_count_R = np.bincount(rejected_edges[:, RELATION], minlength=len(edge_count_R))
        rejected_ratio_R = REJECTED_OVERSAMPLING * self.rejected_count_R / edge_count_R.clip(min=1)
        self.rejected_probability_R = rejected_ratio_R.clip(max=MAX_REJECTED_RATIO)

    def sample_batch(self, rng: np.random.Generator) -> GNNBatch:
        graph = self.graph
        edges_Q3 = self._sample_edges(rng)
        rejected_K3 = self._sample_rejected_edges(edges_Q3[:, RELATION], rng)
        rows = self.edge_masking.make_queries(np.concatenate([edges_Q3, rejected_K3]), rng, NEW_TARGET_FRACTION).rows
        candidate_QG = np.column_stack([rows[:, TARGET], self.negative_sampler.sample_entities(rows[:, RELATION], rng)])
        query_G = np.repeat(np.arange(len(rows)), candidate_QG.shape[1])
        subgraphs = SubgraphBatch.build(graph, self.relation_prior, rows, self.max_nodes, query_G, candidate_QG.ravel())
        entity_N = subgraphs.entity_N
        source_N, relation_N, target_N = rows[subgraphs.query_index_N][:, [SOURCE, RELATION, TARGET]].T
        is_target_N = entity_N == target_N

        log_weight_N = np.zeros(len(entity_N), np.float32)
        negative_K = np.flatnonzero((subgraphs.weight_N == 0) & ~is_target_N)
        probability_K = self.negative_sampler.compute_inclusion_probability(
            entity_N[negative_K], relation_N[negative_K]
        )
        log_weight_N[negative_K] = -np.log(probability_K.clip(min=MIN_INCLUSION_PROBABILITY))
        log_weight_N[graph.has_edges(np.column_stack([source_N, relation_N, entity_N])) & ~is_target_N] = -1e4
        inputs = GNNInput.from_subgraphs(rows[:, RELATION], subgraphs)
        target_node_Q = to_index_tensor(np.flatnonzero(is_target_N))
        return GNNBatch(inputs, target_node_Q, torch.from_numpy(log_weight_N), len(rejected_K3))

    def _sample_edges(self, rng: np.random.Generator) -> np.ndarray:
        if self.edge_masking.edge_mixture.pools:
            return self.edge_masking.edge_mixture.sample_edges(self.graph, self.batch_size, rng)
        relation_Q = rng.choice(len(self.relation_probability_R), self.batch_size, p=self.relation_probability_R)
        return self.relation_index.sample_edges(relation_Q, rng)

    def _sample_rejected_edges(self, relation_Q: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a rejected edge of the same relation for some of the true queries, whose relations are given."""
        if not self.rejected_count_R.any():
            return self.rejected_edges
        relation_K = relation_Q[rng.random(len(relation_Q)) < self.rejected_probability_R[relation_Q]]
        start_K = np.searchsorted(self.rejected_edges[:, RELATION], relation_K)
        return self.rejected_edges[start_K + rng.integers(self.rejected_count_R[relation_K])]
