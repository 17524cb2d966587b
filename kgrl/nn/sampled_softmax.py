"""A softmax over all entities, estimated from one importance-weighted sample per batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from kgrl.graph.csr import Graph
from kgrl.nn.tensor_utils import TensorBatch, to_index_tensor

EmbeddingLookup = Callable[[Tensor], Tensor]
MASKED_LOGIT = -1e4
"""Finite, so that the gradient is defined even if the only sample is the target."""


@dataclass(frozen=True)
class SampledSoftmax(TensorBatch):
    entity_C: Tensor
    """The distinct sampled entities, in ascending order."""
    log_weight_C: Tensor

    @classmethod
    def from_graph(
        cls, graph: Graph, num_samples: int, rng: np.random.Generator, uniform_fraction: float = 0
    ) -> SampledSoftmax:
        """Sample `uniform_fraction` of `num_samples` entities uniformly, and the rest in proportion to degree.

        The softmax is exact if `graph` has at most `num_samples` entities.
        """
        if graph.num_entities <= num_samples:
            return cls(torch.arange(graph.num_entities), torch.zeros(graph.num_entities))
        # High-degree entities hold most of a softmax's mass, so sample by degree and apply importance weights.
        num_uniform = int(uniform_fraction * num_samples)
        degree_samples = graph.target[rng.integers(graph.num_edges, size=num_samples - num_uniform)]
        samples = np.concatenate([degree_samples, rng.integers(graph.num_entities, size=num_uniform)])
        entity_C, count_C = np.unique(samples, return_counts=True)
        expected_by_degree_C = len(degree_samples) * graph.get_degrees(entity_C) / graph.num_edges
        weight_C = count_C / (expected_by_degree_C + num_uniform / graph.num_entities)
        return cls(to_index_tensor(entity_C), torch.from_numpy(np.log(weight_C, dtype=np.float32)))

    def compute_logits(self, query_BE: Tensor, sample_CE: Tensor) -> Tensor:
        """Return the importance-weighted logits of `entity_C`, whose embeddings are `sample_CE`."""
        return torch.addmm(self.log_weight_C, query_BE, sample_CE.T)

    def compute_log_prob(
        self, query_BE: Tensor, embedding: EmbeddingLookup, target_B: Tensor, target_BE: Tensor
    ) -> Tensor:
        """Return each target's log-probability in the softmax of `query · embedding` over all entities."""
        log_mass_B = _SampledLogSumExp.apply(query_BE, embedding(self.entity_C), self, target_B)
        return logsigmoid((query_BE * target_BE).sum(1) - log_mass_B)


class _SampledLogSumExp(torch.autograd.Function):
    """The logsumexp of each query's logits of its negatives. It allocates one [B, C] matrix, and autograd five."""

    @staticmethod
    def forward(ctx: Any, query_BE: Tensor, sample_CE: Tensor, softmax: SampledSoftmax, target_B: Tensor) -> Tensor:
        logit_BC = softmax.compute_logits(query_BE, sample_CE)
        # Remove accidental hits: a target that was also sampled is not its own negative.
        column_B = torch.searchsorted(softmax.entity_C, target_B).clamp_(max=len(softmax.entity_C) - 1)
        is_hit_B = softmax.entity_C.index_select(0, column_B) == target_B
        offset_B = logit_BC.new_zeros(len(target_B)).masked_fill_(is_hit_B, MASKED_LOGIT)
        logit_BC.scatter_add_(1, column_B[:, None], offset_B[:, None])
        max_B = logit_BC.amax(1)
        mass_BC = logit_BC.sub_(max_B[:, None]).exp_()
        total_B = mass_BC.sum(1)
        ctx.save_for_backward(query_BE, sample_CE, mass_BC, total_B)
        return max_B + total_B.log()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        query_BE, sample_CE, mass_BC, total_B = ctx.saved_tensors
        scale_B1 = (gradients[0] / total_B)[:, None]
        sample_grad_CE = mass_BC.T @ (query_BE * scale_B1) if ctx.needs_input_grad[1] else None
        return (mass_BC @ sample_CE).mul_(scale_B1), sample_grad_CE, None, None
