"""Batches of edges with shared negatives, for the KGE models and the text scorer."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from kgrl.data.dataset import NO_FACTS
from kgrl.graph.csr import Graph
from kgrl.graph.targets import UNIFORM_EDGES, EdgeMixture
from kgrl.nn.sampled_softmax import SampledSoftmax
from kgrl.nn.tensor_utils import TensorBatch, to_index_tensor

TARGET_FRACTION = 0.03
NEIGHBORHOOD_FRACTION = 0.6
"""With target relations, the fractions of a batch for their edges, and for the other edges of their entities."""
STRATUM_FRACTION = 0.5
"""With target relations, their entities add up to this fraction to the negatives."""
REJECTED_FRACTION = 1 / 16
"""A batch has at most this many rejected edges for each true one."""
REJECTED_WEIGHT = 100


def compute_edge_loss(log_prob_B: Tensor, rejected_count: int, rejected_weight: float) -> Tensor:
    """Return the summed loss of edges, of which the last `rejected_count` are known to be false.

    A true edge has its cross-entropy. A false one of probability p has `log(1 + rejected_weight * p)`.
    """
    true_count = len(log_prob_B) - rejected_count
    return softplus(log_prob_B[true_count:] + math.log(rejected_weight)).sum() - log_prob_B[:true_count].sum()


@dataclass(frozen=True)
class EdgeBatch(TensorBatch):
    source_B: Tensor
    relation_B: Tensor
    target_B: Tensor
    softmax: SampledSoftmax
    dropout_seed: int
    rejected_count: int = 0
    """The number of edges, at the end of the batch, that are known to be false."""

    def compute_loss(self, log_prob_B: Tensor) -> Tensor:
        return compute_edge_loss(log_prob_B, self.rejected_count, REJECTED_WEIGHT)


class EdgeSampler(NamedTuple):
    graph: Graph
    batch_size: int
    num_negatives: int
    uniform_fraction: float
    """The fraction of the negatives that is sampled uniformly, and not by degree."""
    edge_indices: np.ndarray | None = None
    """The edges to sample from. If they fit in a batch, each batch has them all. None selects `edge_mixture`."""
    samples_dropout_seed: bool = False
    edge_mixture: EdgeMixture = UNIFORM_EDGES
    stratum: np.ndarray = np.zeros(0, np.int32)
    """The entities whose negatives are sampled separately, since the whole graph's sample would rarely have one."""
    rejected_edges: np.ndarray = NO_FACTS

    def with_targets(self, target_edges: EdgeMixture) -> EdgeSampler:
        """Return a sampler that favors the pools of `target_edges` and their entities.

        Embeddings memorize, so most of the batch goes to the evidence about those entities, and little to the pools.
        """
        graph = self.graph
        mixture = target_edges.scale_probabilities(TARGET_FRACTION).add_neighborhood(graph, NEIGHBORHOOD_FRACTION)
        return self._replace(edge_mixture=mixture, stratum=target_edges.list_entities(graph))

    def sample_batch(self, rng: np.random.Generator) -> EdgeBatch:
        if self.edge_indices is None:
            edges_B3 = self.edge_mixture.sample_edges(self.graph, self.batch_size, rng)
        else:
            edges_B3 = self.graph.get_edges(_subsample(self.edge_indices, self.batch_size, rng))
        rejected_K3 = _subsample(self.rejected_edges, math.ceil(REJECTED_FRACTION * self.batch_size), rng)
        source_B, relation_B, target_B = map(to_index_tensor, np.concatenate([edges_B3, rejected_K3]).T)
        dropout_seed = int(rng.integers(2**32)) if self.samples_dropout_seed else 0
        return EdgeBatch(source_B, relation_B, target_B, self._sample_softmax(rng), dropout_seed, len(rejected_K3))

    def _sample_softmax(self, rng: np.random.Generator) -> SampledSoftmax:
        softmax = SampledSoftmax.from_graph(self.graph, self.num_negatives, rng, self.uniform_fraction)
        if not len(self.stratum):
            return softmax
        sample_size = min(len(self.stratum), math.ceil(STRATUM_FRACTION * self.num_negatives))
        is_outside_C = ~np.isin(softmax.entity_C.numpy(), self.stratum)
        entity_C = np.append(
            softmax.entity_C.numpy()[is_outside_C], rng.choice(self.stratum, sample_size, replace=False)
        )
        log_weight = np.full(sample_size, math.log(len(self.stratum) / sample_size), np.float32)
        log_weight_C = np.append(softmax.log_weight_C.numpy()[is_outside_C], log_weight)
        order = np.argsort(entity_C)
        return SampledSoftmax(to_index_tensor(entity_C[order]), torch.from_numpy(log_weight_C[order]))


def _subsample(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` random `rows`, or all of them if there are no more than that."""
    return rng.choice(rows, count) if len(rows) > count else rows
