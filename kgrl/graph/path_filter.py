"""Checks the inner entities of paths against a `PathConstraint`, for the displayed paths and for the reward."""

from typing import NamedTuple

import numpy as np

from kgrl.data import Dataset
from kgrl.errors import KgrlError
from kgrl.graph.csr import STOP, Graph
from kgrl.graph.path_constraint import PathConstraint
from kgrl.kernels import freeze_arrays
from kgrl.names import Names, to_name_list

MIN_INNER_DEGREE = 2


class PathFilter(NamedTuple):
    inner_mask_N: np.ndarray
    """Which entities a path may pass through."""
    constraint: PathConstraint | None = None

    @classmethod
    def from_options(cls, dataset: Dataset, graph: Graph, via: Names = (), max_degree: int | None = None) -> PathFilter:
        """Allow the entities that have one of the types `via`, and at most `max_degree` edges in `graph`."""
        types = to_name_list(via)
        inner_mask_N = np.ones(len(dataset.entities), bool)
        if types:
            inner_mask_N &= dataset.entities.get_type_mask(types)
        if max_degree is not None:
            if not isinstance(max_degree, int | np.integer) or max_degree < MIN_INNER_DEGREE:
                raise KgrlError(
                    f"--max-degree must be an integer of at least {MIN_INNER_DEGREE}, not {max_degree!r}: "
                    "an entity inside a path is in two facts."
                )
            max_degree = int(max_degree)
            inner_mask_N[: graph.num_entities] &= np.diff(graph.offsets) <= max_degree
        freeze_arrays((inner_mask_N,))
        return cls(inner_mask_N, PathConstraint(types, max_degree) if types or max_degree else None)

    @property
    def min_hops(self) -> int:
        """A single edge has no inner entity, so it meets a degree limit, and passes through no type."""
        return 2 if self.constraint and self.constraint.via else 1

    def is_allowed(self, steps_PH2: np.ndarray) -> np.ndarray:
        """Return whether each path, which has no cycle, meets the constraint."""
        is_edge_PH = steps_PH2[:, :, 0] != STOP
        is_excluded_PH = is_edge_PH[:, 1:] & ~self.inner_mask_N[steps_PH2[:, :-1, 1]]
        return (is_edge_PH.sum(1) >= self.min_hops) & ~is_excluded_PH.any(1)
