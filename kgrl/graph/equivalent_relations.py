"""Statistics of equivalent relations: a symmetric relation and its own inverse, or a pair of inverse relations."""

import numpy as np

from kgrl.graph.csr import Graph, lower_bound
from kgrl.graph.splits import EQUIVALENCE_THRESHOLD
from kgrl.kernels import kernel


@kernel
def compute_equivalence_rates(graph: Graph, equivalent_relation: np.ndarray) -> np.ndarray:
    """Return the fraction of each directed relation's edges, self-loops excluded, whose equivalent is in `graph`."""
    match_count = np.zeros(len(equivalent_relation))
    edge_count = np.zeros(len(equivalent_relation))
    relations = graph.relation
    for source in range(len(graph.offsets) - 1):
        low = high = graph.offsets[source]
        while low < graph.offsets[source + 1]:
            while high < graph.offsets[source + 1] and graph.target[high] == graph.target[low]:
                high += 1
            for edge in range(low, high if graph.target[low] != source else low):
                equivalent = equivalent_relation[relations[edge]]
                index = lower_bound(relations, low, high, equivalent)
                if index < high and relations[index] == equivalent:
                    match_count[relations[edge]] += 1
                edge_count[relations[edge]] += 1
            low = high
    return match_count / np.maximum(edge_count, 1)


def filter_equivalent_relations(graph: Graph, equivalent_relation: np.ndarray) -> np.ndarray:
    """Map each directed relation to its equivalent if their rate reaches `EQUIVALENCE_THRESHOLD`, else to itself."""
    is_equivalent = compute_equivalence_rates(graph, equivalent_relation) >= EQUIVALENCE_THRESHOLD
    return np.where(is_equivalent, equivalent_relation, np.arange(len(equivalent_relation)))


def replace_relations(edges: np.ndarray, replacement: np.ndarray) -> np.ndarray:
    """Return `edges` with each directed relation `r` replaced by `replacement[r]`."""
    return np.column_stack([edges[:, 0], replacement[edges[:, 1]], edges[:, 2]]).astype(np.int32)
