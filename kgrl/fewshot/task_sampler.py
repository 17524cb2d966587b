"""The meta-learner's batches: the facts and negatives of one task, and the tasks of one Reptile step."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgrl.fewshot.tcvae import LATENT_DIM
from kgrl.graph.csr import Graph
from kgrl.nn.tensor_utils import TensorBatch, to_index_tensor
from kgrl.recipe import ResolvedRecipe

NUM_NEGATIVES = 192


@dataclass(frozen=True)
class TaskBatch(TensorBatch):
    """B facts of one directed relation, with K shared negative targets."""

    relation: int
    source_B: Tensor
    candidate_C: Tensor
    """The B targets, followed by the K negatives."""
    is_negative_BK: Tensor
    """False where a sampled negative is a true target of the fact's query."""
    noise_GZ: Tensor
    """The TCVAE's standard normal noise: one row for each triple that it reconstructs or generates."""


@dataclass(frozen=True)
class MetaBatch(TensorBatch):
    tasks: list[list[TaskBatch]]
    """For each task, the batch of each inner step."""


class TaskSampler(NamedTuple):
    recipe: ResolvedRecipe
    filter_graph: Graph
    entity_count: int
    """Negatives are uniform over `range(entity_count)`."""
    noise_count: int
    """The rows of `TaskBatch.noise_GZ`, if the recipe has a TCVAE."""

    def sample_batch(self, edges: np.ndarray, relation: int, rng: np.random.Generator) -> TaskBatch:
        """Sample a batch of the directed `relation` from `edges`, which are edges of `filter_graph`."""
        source_B, relation_B, target_B = edges[rng.integers(len(edges), size=self.recipe.facts_per_step)].T
        negative_count = len(source_B) if self.recipe.text_loss == "hinge" else NUM_NEGATIVES
        negative_K = rng.integers(self.entity_count, size=negative_count)
        queries = np.repeat([source_B, relation_B], negative_count, 1).T
        negative_edges = np.column_stack([queries, np.tile(negative_K, len(source_B))])
        is_negative_BK = ~self.filter_graph.has_edges(negative_edges).reshape(len(source_B), -1)
        noise_GZ = rng.standard_normal((self.noise_count if self.recipe.generator else 0, LATENT_DIM), np.float32)
        return TaskBatch(
            relation=relation,
            source_B=to_index_tensor(source_B),
            candidate_C=to_index_tensor(np.concatenate([target_B, negative_K])),
            is_negative_BK=torch.from_numpy(is_negative_BK),
            noise_GZ=torch.from_numpy(noise_GZ),
        )
