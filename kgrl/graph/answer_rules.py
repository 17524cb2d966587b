"""Rules with constants, seen from the candidate: `body_relation(X, c) => query_relation(source, X)`.

Each edge (candidate, body_relation, c) gives one rule body. Its groundings are the other entities X with that edge, and
its support is those of them that are known answers of the query. `constant_rules` has the rules of the source's edges.
"""

import numpy as np

from kgrl.graph.constant_rules import PSEUDOCOUNT, aggregate_confidence
from kgrl.graph.csr import Graph, equal_range, invert_relation
from kgrl.graph.hashing import splitmix64
from kgrl.kernels import kernel

MAX_ANSWERS = 96
MAX_ANSWER_EDGES = 256
MAX_CANDIDATE_EDGES = 96
"""The sizes of the evenly spaced samples of the known answers, of the edges of each, and of a candidate's edges."""
ANSWER_RULE_FEATURES = ("best", "second", "mean", "squares", "coverage", "shared")
_COVERAGE, _SHARED = map(ANSWER_RULE_FEATURES.index, ("coverage", "shared"))
_TABLE_SIZE = 2**15
"""The hash table has more slots than `MAX_ANSWERS * MAX_ANSWER_EDGES`, so it is never full."""


@kernel(nogil=True)
def score_answer_rules(
    graph: Graph, source: np.ndarray, relation: np.ndarray, offsets: np.ndarray, candidates: np.ndarray
) -> np.ndarray:
    """Return each candidate's `ANSWER_RULE_FEATURES`. Query `q` has `candidates[offsets[q]:offsets[q + 1]]`.

    The first four aggregate the confidences. "coverage" is the mean fraction of the known answers that have one of the
    candidate's edges, and "shared" the fraction of its edges that any of them has. A known answer counts itself.
    """
    features = np.zeros((len(candidates), len(ANSWER_RULE_FEATURES)), np.float32)
    bodies = np.zeros(_TABLE_SIZE, np.int64)
    support = np.zeros(_TABLE_SIZE, np.float32)
    used_slots = np.empty(MAX_ANSWERS * MAX_ANSWER_EDGES, np.int64)
    for q in range(len(source)):
        low, high = equal_range(graph.offsets, graph.sorted_relation, source[q], relation[q])
        if low < high:
            used_count = _count_support(graph, low, high, bodies, support, used_slots)
            for c in range(offsets[q], offsets[q + 1]):
                _score_candidate(graph, candidates[c], high - low, bodies, support, features, c)
            bodies[used_slots[:used_count]] = 0
    return features


@kernel(inline="always")
def _find_slot(graph: Graph, edge: int, bodies: np.ndarray) -> tuple[int, int]:
    """Return the positive key of the body of `edge`, and its slot in `bodies`, or else the free slot for it."""
    body = (np.int64(graph.target[edge]) << 32) | np.int64(graph.relation[edge])
    slot_mask = len(bodies) - 1
    slot = splitmix64(body, 0) & slot_mask  # type: ignore[arg-type]
    while bodies[slot] != 0 and bodies[slot] != body:
        slot = (slot + 1) & slot_mask
    return body, slot  # type: ignore[return-value]


@kernel(_nrt=False)  # Omits reference counting.
def _count_support(
    graph: Graph, low: int, high: int, bodies: np.ndarray, support: np.ndarray, used_slots: np.ndarray
) -> int:
    """Estimate how many of the answers `graph.target_by_relation[low:high]` have each body. Return the slots used."""
    used_count = 0
    sample_size = min(high - low, MAX_ANSWERS)
    weight = (high - low) / sample_size
    for k in range(sample_size):
        answer = graph.target_by_relation[low + k * (high - low) // sample_size]
        start, end = graph.offsets[answer], graph.offsets[answer + 1]
        stride = 1 + (end - start - 1) // MAX_ANSWER_EDGES
        for edge in range(start, end, stride):  # A hub is undercounted. Weighting its sample would create outliers.
            body, slot = _find_slot(graph, edge, bodies)
            if bodies[slot] == 0:
                bodies[slot] = body
                support[slot] = 0
                used_slots[used_count] = slot
                used_count += 1
            support[slot] += weight
    return used_count


@kernel(_nrt=False)
def _score_candidate(
    graph: Graph,
    candidate: int,
    answer_count: int,
    bodies: np.ndarray,
    support: np.ndarray,
    features: np.ndarray,
    row: int,
) -> None:
    start, end = graph.offsets[candidate], graph.offsets[candidate + 1]
    stride = 1 + max(end - start - 1, 0) // MAX_CANDIDATE_EDGES
    edge_count = (end - start + stride - 1) // stride
    pseudocount = PSEUDOCOUNT * max(answer_count / MAX_ANSWERS, 1)  # A sampled answer stands for several.
    for edge in range(start, end, stride):
        _, slot = _find_slot(graph, edge, bodies)
        if bodies[slot] == 0:
            continue
        inverse_relation = np.int64(invert_relation(graph.relation[edge]))
        low, high = equal_range(graph.offsets, graph.sorted_relation, np.int64(graph.target[edge]), inverse_relation)  # type: ignore[arg-type]
        groundings = high - low - 1
        confidence = min(support[slot], groundings) / (groundings + pseudocount)
        aggregate_confidence(features, row, confidence, edge_count, stride)
        features[row, _COVERAGE] += support[slot] / answer_count / edge_count
        features[row, _SHARED] += 1 / edge_count
