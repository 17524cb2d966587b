"""Sparse weight synchronization: a runner receives only the entity embeddings that changed since its version."""

from typing import NamedTuple

import numpy as np
import torch

from kgrl.nn.policy import PathPolicy

NO_VERSION = -1
"""The version of a runner that has not received any weights."""


class WeightDelta(NamedTuple):
    dense_parameters: np.ndarray
    """The result of `get_dense_parameters`, as one vector."""
    entity_indices: np.ndarray
    entity_embeddings: np.ndarray

    def apply_to(self, policy: PathPolicy) -> None:
        parameters = get_dense_parameters(policy)
        values = torch.tensor(self.dense_parameters).split([parameter.numel() for parameter in parameters])
        for parameter, value in zip(parameters, values, strict=True):
            parameter.detach().copy_(value.view_as(parameter))
        policy.entities.weight.detach().numpy()[self.entity_indices] = self.entity_embeddings


def get_dense_parameters(policy: PathPolicy) -> list[torch.nn.Parameter]:
    """Return every parameter except the entity embedding."""
    return [parameter for parameter in policy.parameters() if parameter is not policy.entities.weight]


class WeightVersionTracker:
    """Tracks, on the learner, the version in which each entity's embedding last changed."""

    def __init__(self, policy: PathPolicy) -> None:
        self.policy = policy
        self.version = 0
        self.entity_version_N = torch.zeros_like(policy.entities.is_row_active, dtype=torch.int32)

    def record_update(self) -> None:
        """Start a new version. Call this before the optimizer step, while `is_row_active` marks the rows to change."""
        self.version += 1
        self.entity_version_N.masked_fill_(self.policy.entities.is_row_active, self.version)

    def record_reload(self) -> None:
        """Start a new version in which every weight has changed."""
        self.version += 1
        self.entity_version_N.fill_(self.version)

    @torch.no_grad()
    def get_delta(self, since_version: int) -> WeightDelta:
        entity_indices = (self.entity_version_N > since_version).nonzero()[:, 0]
        entity_embeddings = self.policy.entities.weight.index_select(0, entity_indices)
        dense_parameters = torch.nn.utils.parameters_to_vector(get_dense_parameters(self.policy))
        return WeightDelta(*(tensor.cpu().numpy() for tensor in (dense_parameters, entity_indices, entity_embeddings)))
