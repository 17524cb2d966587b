"""Confidences of rules with constants: `body_relation(X, c) => query_relation(X, candidate)`.

Each edge (source, body_relation, c) gives one rule body. Its groundings are the other entities X with that edge.
"""

import numpy as np

from kgrl.graph.csr import Graph, equal_range, invert_relation
from kgrl.kernels import kernel

MAX_EDGES = 64
MAX_NEIGHBORS = 64
"""The sizes of the evenly spaced samples of the source's edges, and of the groundings of each."""
PSEUDOCOUNT = 4
"""Added to the denominator of each confidence."""
CONSTANT_RULE_FEATURES = ("best", "second", "mean", "squares", "best_of_all")
_MAX, _SECOND_MAX, _MEAN, _SUM_OF_SQUARES, _MAX_STANDARD = range(len(CONSTANT_RULE_FEATURES))


@kernel(nogil=True)
def score_constant_rules(
    graph: Graph, source: np.ndarray, relation: np.ndarray, offsets: np.ndarray, candidates: np.ndarray
) -> np.ndarray:
    """Return each candidate's `CONSTANT_RULE_FEATURES`. Query `q` has `candidates[offsets[q]:offsets[q + 1]]`.

    The first four aggregate the PCA confidence, whose denominator counts the groundings with any target of `relation`.
    The last is the maximum standard confidence, which counts all groundings, so it is low if few have such a target.
    """
    features = np.zeros((len(candidates), len(CONSTANT_RULE_FEATURES)), np.float32)
    slots = np.zeros(len(graph.offsets), np.int32)  # Each entity's index in `candidates`, plus 1.
    support = np.zeros(len(candidates), np.float32)
    for q in range(len(source)):
        start, end = offsets[q], offsets[q + 1]
        slots[candidates[start:end]] = np.arange(start, end) + 1
        degree = graph.offsets[source[q] + 1] - graph.offsets[source[q]]
        edge_count = min(degree, MAX_EDGES)
        for k in range(edge_count):
            edge = graph.offsets[source[q]] + k * degree // edge_count
            groundings, pca_groundings = _count_support(
                graph, source[q], np.int64(relation[q]), edge, slots, start, support
            )
            for c in range(start, end if pca_groundings else start):
                if not support[c]:
                    continue
                confidence = support[c] / (pca_groundings + PSEUDOCOUNT)
                aggregate_confidence(features, c, confidence, edge_count, 1)
                features[c, _MAX_STANDARD] = max(features[c, _MAX_STANDARD], support[c] / (groundings + PSEUDOCOUNT))
                support[c] = 0
    return features


@kernel(inline="always")
def aggregate_confidence(features: np.ndarray, row: int, confidence: float, rule_count: int, stride: int) -> None:
    """Add one of `rule_count` sampled rules, which represents `stride` rules, to the first four columns of `row`."""
    features[row, _SECOND_MAX] = max(features[row, _SECOND_MAX], min(features[row, _MAX], confidence))
    features[row, _MAX] = max(features[row, _MAX], confidence)
    features[row, _MEAN] += confidence / rule_count
    features[row, _SUM_OF_SQUARES] += confidence * confidence * stride


@kernel(_nrt=False)  # Omits reference counting.
def _count_support(
    graph: Graph, source: int, relation: int, edge: int, slots: np.ndarray, start: int, support: np.ndarray
) -> tuple[int, int]:
    """Add the targets of the groundings of `edge` to `support`. Return the standard and PCA grounding counts."""
    offsets, relations, targets = graph.offsets, graph.sorted_relation, graph.target_by_relation
    inverse_relation = np.int64(invert_relation(graph.relation[edge]))
    low, high = equal_range(offsets, relations, np.int64(graph.target[edge]), inverse_relation)
    sample_size = min(high - low, MAX_NEIGHBORS)
    groundings = pca_groundings = 0
    for k in range(sample_size):
        neighbor = np.int64(targets[low + k * (high - low) // sample_size])
        if neighbor != source:
            targets_start, targets_end = equal_range(offsets, relations, neighbor, relation)
            groundings += 1
            if targets_end > targets_start:
                pca_groundings += 1
            for target in targets[targets_start:targets_end]:
                slot = slots[np.uint32(target)]
                if slot > start:  # A lower slot belongs to an earlier query.
                    support[np.uint32(slot - 1)] += 1
    return groundings, pca_groundings
