"""Scores and selects the actions of one hop of beam search, reading them from the graph in place.

A query has tens of thousands of actions, so they are not enumerated as `TransitionModel` does; the tests compare the
two. State `s` has the slots `offsets[s]:offsets[s + 1]`: one for each edge of its entity, then one for the stop action.
"""

import numpy as np

from kgrl.graph.actions import States
from kgrl.graph.csr import STOP, Graph, equal_range
from kgrl.graph.queries import RELATION, SOURCE
from kgrl.kernels import kernel
from kgrl.nn.action_softmax import _approximate_exp

TILE_SIZE = 128
"""The number of neighbors whose embeddings stay in the L1 cache while all the states at an entity are scored."""
MIN_STATES_TO_TRANSPOSE = 4
BIN_COUNT = 4096
BINS_PER_NAT = 64
_FASTMATH_FLAGS = {"reassoc", "contract"}


@kernel(nogil=True, fastmath=_FASTMATH_FLAGS)
def score_action_entities(
    graph: Graph,
    entity_S: np.ndarray,
    order_S: np.ndarray,
    offsets: np.ndarray,
    query_SE: np.ndarray,
    weight_NE: np.ndarray,
) -> np.ndarray:
    """Return each slot's product of its state's query and its entity's embedding. `order_S` sorts `entity_S`.

    Most slots belong to the many states at a few hubs, for which this is a matrix product.
    """
    logit_A = np.empty(offsets[-1], np.float32)
    tile_ET = np.empty((weight_NE.shape[1], TILE_SIZE), np.float32)
    end = 0
    while end < len(order_S):
        start = end
        entity = entity_S[order_S[start]]
        while end < len(order_S) and entity_S[order_S[end]] == entity:
            state = order_S[end]
            _multiply_rows(logit_A[offsets[state + 1] - 1 :], query_SE[state], weight_NE, entity_S[state : state + 1])
            end += 1
        neighbors = graph.target[graph.offsets[entity] : graph.offsets[entity + 1]]
        is_transposed = end - start >= MIN_STATES_TO_TRANSPOSE and len(tile_ET) % 8 == 0
        for first in range(0, len(neighbors), TILE_SIZE):
            tile = neighbors[first : first + TILE_SIZE]
            for t in range(len(tile) if is_transposed else 0):
                row = np.uint32(tile[t])
                for e in range(len(tile_ET)):
                    tile_ET[e, t] = weight_NE[row, e]
            for state in order_S[start:end]:
                logit_T = logit_A[offsets[state] + first :][: len(tile)]
                if is_transposed:
                    _multiply_columns(logit_T, query_SE[state], tile_ET)
                else:
                    _multiply_rows(logit_T, query_SE[state], weight_NE, tile)
    return logit_A


@kernel(fastmath=_FASTMATH_FLAGS, _nrt=False)
def _multiply_rows(out_T: np.ndarray, query_E: np.ndarray, weight_NE: np.ndarray, row_T: np.ndarray) -> None:
    for t in range(len(row_T)):
        row = np.uint32(row_T[t])
        total = np.float32(0)
        for e in range(len(query_E)):
            total += query_E[e] * weight_NE[row, e]
        out_T[t] = total


@kernel(fastmath=_FASTMATH_FLAGS, _nrt=False)
def _multiply_columns(out_T: np.ndarray, query_E: np.ndarray, tile_ET: np.ndarray) -> None:
    """The loop over 8 rows is unrolled, so that the loop over `out_T` is vectorized."""
    for t in range(len(out_T)):
        out_T[t] = 0
    for first in range(0, len(query_E), 8):
        q = query_E[first:]
        q0, q1, q2, q3, q4, q5, q6, q7 = q[0], q[1], q[2], q[3], q[4], q[5], q[6], q[7]
        rows = tile_ET[first:]
        for t in range(len(out_T)):
            total = out_T[t] + q0 * rows[0, t] + q1 * rows[1, t] + q2 * rows[2, t] + q3 * rows[3, t]
            out_T[t] = total + q4 * rows[4, t] + q5 * rows[5, t] + q6 * rows[6, t] + q7 * rows[7, t]


@kernel(nogil=True, fastmath=_FASTMATH_FLAGS)
def convert_to_walk_log_probs(
    logit_A: np.ndarray,
    graph: Graph,
    queries: np.ndarray,
    states: States,
    offsets: np.ndarray,
    relation_score_SR: np.ndarray,
    log_prob_S: np.ndarray,
    is_last_hop: bool,
) -> None:
    """Replace the result of `score_action_entities` with the log-probability of each slot's whole walk.

    An action that ends at a known target of its query gets -inf, unless its state has no other.
    """
    mask_N = np.zeros(len(graph.offsets) - 1, np.float32)
    known_targets = graph.target_by_relation[:0]
    for s, query in enumerate(states.question):
        if s == 0 or query != states.question[s - 1]:
            mask_N[known_targets] = 0
            source, relation = np.int64(queries[query, SOURCE]), np.int64(queries[query, RELATION])
            low, high = equal_range(graph.offsets, graph.sorted_relation, source, relation)
            known_targets = graph.target_by_relation[low:high]
            mask_N[known_targets] = -np.inf
        entity = states.entity[s]
        edges = slice(graph.offsets[entity], graph.offsets[entity + 1])
        logits = logit_A[offsets[s] : offsets[s + 1]]
        relations, targets, relation_score_R = graph.relation[edges], graph.target[edges], relation_score_SR[s]
        max_logit = np.float32(-np.inf)
        for a in range(len(targets)):
            logit = logits[a] + relation_score_R[np.uint32(relations[a])]
            if is_last_hop:
                logit += mask_N[np.uint32(targets[a])]
            logits[a] = logit
            max_logit = max(max_logit, logit)
        logits[-1] += relation_score_R[STOP]
        if max_logit > -np.inf:
            logits[-1] += mask_N[entity]
        max_logit = max(max_logit, logits[-1])
        total = np.float32(0)
        for a in range(len(logits)):
            total += _approximate_exp(logits[a] - max_logit)
        shift = log_prob_S[s] - (max_logit + np.log(total))
        for a in range(len(logits)):
            logits[a] += shift


@kernel(nogil=True)
def select_top_slots(log_prob_A: np.ndarray, query_offsets: np.ndarray, k: int) -> np.ndarray:
    """Return the ascending indices of the top `k` finite slots of each query's range in `query_offsets`.

    The selection uses a histogram of the log-probabilities. Within the cutoff bin, the lowest indices are kept.
    """
    selected = np.empty(min(len(log_prob_A), (len(query_offsets) - 1) * k), np.int64)
    contenders = np.empty((query_offsets[1:] - query_offsets[:-1]).max(), np.int64)
    histogram = np.empty(BIN_COUNT + 1, np.int32)
    count = 0
    for q in range(len(query_offsets) - 1):
        log_prob = log_prob_A[query_offsets[q] : query_offsets[q + 1]]
        histogram[:] = 0
        cutoff_bin = BIN_COUNT
        threshold = np.float32(-np.inf)
        contender_count = kept_count = 0  # `kept_count` counts the contenders up to `cutoff_bin`.
        for a in range(len(log_prob)):
            if log_prob[a] > threshold:
                contenders[contender_count] = a
                contender_count += 1
                histogram[_get_bin(log_prob[a])] += 1
                kept_count += 1
                if kept_count >= k:
                    while kept_count - histogram[cutoff_bin] >= k:
                        kept_count -= histogram[cutoff_bin]
                        cutoff_bin -= 1
                    threshold = np.float32(-cutoff_bin / BINS_PER_NAT if cutoff_bin else np.inf)
        remaining_count = k - (kept_count - histogram[cutoff_bin])
        for a in contenders[:contender_count]:
            bin_index = _get_bin(log_prob[a])
            if bin_index < cutoff_bin or (bin_index == cutoff_bin and remaining_count > 0):
                remaining_count -= bin_index == cutoff_bin
                selected[count] = query_offsets[q] + a
                count += 1
    return selected[:count]


@kernel
def _get_bin(log_prob: float) -> int:
    return int(min(max(-log_prob, 0) * BINS_PER_NAT, BIN_COUNT))


@kernel(nogil=True)
def select_forced_slots(
    graph: Graph,
    states: States,
    offsets: np.ndarray,
    log_prob_A: np.ndarray,
    forced_offsets: np.ndarray,
    forced_entity: np.ndarray,
    quota_F: np.ndarray,
) -> np.ndarray:
    """Return the first finite slots that end at each forced target, up to its `quota_F`.

    Query `q` has the targets `forced_entity[forced_offsets[q]:forced_offsets[q + 1]]`.
    """
    selected = np.empty(quota_F.sum(), np.int64)
    count = 0
    quota_N = np.zeros(len(graph.offsets) - 1, np.int8)
    forced = slice(0, 0)
    for s, query in enumerate(states.question):
        if s == 0 or query != states.question[s - 1]:
            quota_N[forced_entity[forced]] = 0
            forced = slice(forced_offsets[query], forced_offsets[query + 1])
            quota_N[forced_entity[forced]] = quota_F[forced]
        entity = states.entity[s]
        targets = graph.target[graph.offsets[entity] : graph.offsets[entity + 1]]
        log_prob = log_prob_A[offsets[s] : offsets[s + 1]]
        for a in range(len(targets)):
            if quota_N[np.uint32(targets[a])] and log_prob[a] > -np.inf:
                quota_N[targets[a]] -= 1
                selected[count] = offsets[s] + a
                count += 1
        if quota_N[entity] and log_prob[-1] > -np.inf:
            quota_N[entity] -= 1
            selected[count] = offsets[s + 1] - 1
            count += 1
    return selected[:count]


@kernel(nogil=True)
def extend_walks(
    graph: Graph, entity_S: np.ndarray, offsets: np.ndarray, steps_SH2: np.ndarray, hop: int, slot_W: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the state of each of the ascending `slot_W`, and that state's steps followed by the slot's action."""
    state_W = np.empty(len(slot_W), np.int64)
    steps_WH2 = np.empty((len(slot_W), steps_SH2.shape[1], 2), np.int32)
    state = 0
    for w, slot in enumerate(slot_W):
        while offsets[state + 1] <= slot:
            state += 1
        state_W[w] = state
        entity = entity_S[state]
        relation = STOP
        if slot + 1 < offsets[state + 1]:
            edge = graph.offsets[entity] + slot - offsets[state]
            relation, entity = graph.relation[edge], graph.target[edge]
        for step in range(steps_SH2.shape[1]):
            steps_WH2[w, step, 0] = relation if step == hop else steps_SH2[state, step, 0]
            steps_WH2[w, step, 1] = entity if step >= hop else steps_SH2[state, step, 1]
    return state_W, steps_WH2
