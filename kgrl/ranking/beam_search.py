"""Beam search with the path policy, and the scores of the entities that it reaches."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from kgrl.graph.actions import Actions, States
from kgrl.graph.csr import STOP, Graph
from kgrl.graph.hub_sampling import HUB_DEGREE_THRESHOLD, compute_sampling_correction
from kgrl.graph.packed_keys import pack_keys, unpack_keys
from kgrl.graph.queries import RELATION, SOURCE, QueryBatch
from kgrl.graph.segment_ops import find_segment_starts, sort_segments
from kgrl.nn.policy import PathPolicy, PolicyOutput
from kgrl.nn.policy_sampler import HopBatch, PolicySampler
from kgrl.ranking import beam_actions
from kgrl.ranking.sparse_scores import SparseScores
from kgrl.recipe import ResolvedRecipe

TERMINAL_BEAM_FACTOR = 16
"""Terminal actions need no further forward pass, so the last hop keeps this many times `beam_width` of them."""
WALKS_PER_FORCED_TARGET = 8
"""The last hop adds walks from outside the beam until up to this many end at each forced target."""
MAX_STATES_PER_BATCH = 4096
MAX_BATCH_SIZE = 64
MAX_SCORES_PER_BATCH = 2**24
ACTION_CHUNK_SIZE = 2**22
ENCODING_BATCH_SIZE = 4096
NO_FORCED_TARGETS = np.zeros(0, np.int64)
_NO_ACTIONS = Actions(np.zeros(1, np.int64), *np.zeros((2, 0), np.int32))


@torch.no_grad()
def encode_all_entities(
    policy: PathPolicy, graph: Graph, recipe: ResolvedRecipe, entities: np.ndarray | None = None
) -> torch.Tensor:
    """Return the encoding of each entity of `graph`, and in a last row that of the unknown entity without edges.

    With `entities`, return only their rows.
    The encodings are valid for all queries without targets, because those mask no edge.
    """
    entity_N = (np.arange(graph.num_entities + 1) if entities is None else entities).astype(np.int32)
    sampler = PolicySampler(graph.pad_entities(graph.num_entities + 1), recipe)
    query = QueryBatch.without_targets(*np.zeros((2, 1), np.int32))
    encodings = []
    for entity_B in np.array_split(entity_N, 1 + len(entity_N) // ENCODING_BATCH_SIZE):
        neighborhoods = sampler.sample_neighborhoods(query, np.zeros(len(entity_B), int), entity_B)
        encodings.append(policy.encode_entities(neighborhoods.to(policy.relations.device)))
    return torch.cat(encodings)


class BeamSearchResult(NamedTuple):
    """Finished walks, grouped by (query, final entity) into candidates, with each candidate's best walk first."""

    scores: SparseScores
    """The total log-probability of each candidate's walks, or the maximum, according to `recipe.ranking`."""
    offsets: np.ndarray
    """Candidate `c` has the walks `offsets[c]:offsets[c + 1]`."""
    steps_WH2: np.ndarray
    unforced_log_prob_W: np.ndarray
    """Each walk's log-probability, or -inf if it was kept only because it ends at a forced target."""

    @property
    def candidate_W(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))


class _Beam(NamedTuple):
    """The unfinished walks after `hop` steps, sorted by query."""

    hop: int
    states: States
    steps_SH2: np.ndarray
    log_prob_S: np.ndarray
    previous_input: HopBatch | None = None
    previous_output: PolicyOutput | None = None


class _Walks(NamedTuple):
    query_W: np.ndarray
    steps_WH2: np.ndarray
    log_prob_W: np.ndarray
    is_forced_W: np.ndarray


class BeamSearch(NamedTuple):
    policy: PathPolicy
    graph: Graph
    recipe: ResolvedRecipe
    encoded_NE: torch.Tensor | None = None
    """The result of `encode_all_entities`. If None, each hop runs the GAT, which imports PyTorch Geometric."""

    def with_graph(self, graph: Graph) -> BeamSearch:
        return BeamSearch(self.policy, graph, self.recipe)

    @property
    def beam_width(self) -> int:
        return self.recipe.beam_width

    def split_batches(self, source: np.ndarray, relation: np.ndarray) -> list[np.ndarray]:
        """Split the indices of the in-vocabulary queries into batches that fit in memory."""
        max_sizes = (
            MAX_BATCH_SIZE,
            MAX_STATES_PER_BATCH // self.beam_width,
            MAX_SCORES_PER_BATCH // self.graph.num_entities,
        )
        indices = np.flatnonzero(self.graph.is_in_vocabulary(source, relation))
        batch_count = max(1, math.ceil(len(indices) / max(1, min(max_sizes))))
        batch_size = max(1, math.ceil(len(indices) / batch_count))
        min_cost = ACTION_CHUNK_SIZE // batch_size + 1
        cost = self.graph.get_degrees(source[indices]).clip(min=min_cost)  # A query from a hub counts as several.
        return _split_by_chunk(indices, (cost.cumsum() - cost) // (min_cost * batch_size))

    @torch.inference_mode()
    def search_paths(
        self, source: np.ndarray, relation: np.ndarray, forced_targets: np.ndarray = NO_FORCED_TARGETS
    ) -> BeamSearchResult:
        """Search from each (source, directed relation) of a batch. `forced_targets` holds ascending packed keys."""
        queries = QueryBatch.without_targets(source, relation)
        query_Q = np.arange(len(source))
        states = States(query_Q, query_Q, queries.rows[:, RELATION].copy(), queries.rows[:, SOURCE].copy())
        steps_QH2 = np.full((len(source), self.recipe.max_hops, 2), STOP, np.int32)
        beam = _Beam(0, states, steps_QH2, np.zeros(len(source), np.float32))
        weight_NE = self.policy.entities.weight.numpy(force=True)  # From a GPU, this copies the whole table.
        chunks = self._expand_beam(queries, beam, forced_targets, weight_NE)
        query_W, steps_WH2, log_prob_W, is_forced_W = map(np.concatenate, zip(*chunks, strict=True))
        entity_W = steps_WH2[:, -1, 1]
        order = sort_segments(-log_prob_W, query_W * self.graph.num_entities + entity_W)
        # A walk that ends at its source is an abstention, unless the relation has self-loops.
        order = order[((entity_W != source[query_W]) | self.graph.has_self_loop[relation][query_W])[order]]
        key_W = pack_keys(query_W, entity_W)[order]
        start_C = find_segment_starts(key_W)
        scores = SparseScores(*unpack_keys(key_W[start_C]), self._aggregate_paths(log_prob_W[order], start_C))
        unforced_log_prob_W = np.where(is_forced_W, -np.inf, log_prob_W)[order]
        return BeamSearchResult(scores, np.append(start_C, len(key_W)), steps_WH2.take(order, 0), unforced_log_prob_W)

    def get_unforced_scores(self, result: BeamSearchResult) -> SparseScores:
        """Return the scores that `search_paths` would have given without forced targets."""
        scores = result.scores._replace(score_C=self._aggregate_paths(result.unforced_log_prob_W, result.offsets[:-1]))
        return scores.select(scores.score_C > -np.inf)

    def _aggregate_paths(self, log_prob_W: np.ndarray, start_C: np.ndarray) -> np.ndarray:
        return (np.logaddexp if self.recipe.ranking == "sum" else np.maximum).reduceat(log_prob_W, start_C)

    def _expand_beam(
        self, queries: QueryBatch, beam: _Beam, forced_targets: np.ndarray, weight_NE: np.ndarray
    ) -> Iterator[_Walks]:
        """Yield the walks that end at this hop and at later hops."""
        graph = self.graph
        states = beam.states
        is_last_hop = beam.hop + 1 >= self.recipe.max_hops
        offsets = np.append(0, np.cumsum(graph.get_degrees(states.entity) + 1))
        query_range = np.arange(len(queries.rows) + 1)
        query_offsets = offsets[np.searchsorted(states.question, query_range)]
        log_prob_A, policy_input, policy_output = self._score_actions(queries, beam, offsets, is_last_hop, weight_NE)

        def take_slots(slots: np.ndarray, is_forced: bool = False) -> tuple[np.ndarray, _Walks]:
            """Return the states and the walks of `slots`, and exclude them from later selections."""
            parents, steps = beam_actions.extend_walks(graph, states.entity, offsets, beam.steps_SH2, beam.hop, slots)
            walks = _Walks(states.question[parents], steps, log_prob_A[slots], np.full(len(slots), is_forced))
            log_prob_A[slots] = -np.inf
            return parents, walks

        if is_last_hop:
            _, walks = take_slots(
                beam_actions.select_top_slots(log_prob_A, query_offsets, TERMINAL_BEAM_FACTOR * self.beam_width)
            )
            yield walks
            if len(forced_targets):
                keys = np.sort(pack_keys(walks.query_W, walks.steps_WH2[:, -1, 1]))
                count_F = np.searchsorted(keys, forced_targets, "right") - np.searchsorted(keys, forced_targets)
                quota_F = (WALKS_PER_FORCED_TARGET - count_F).clip(min=0)
                query_F, entity_F = unpack_keys(forced_targets)
                forced = np.searchsorted(query_F, query_range), entity_F, quota_F
                yield take_slots(beam_actions.select_forced_slots(graph, states, offsets, log_prob_A, *forced), True)[1]
            return
        stop_slots = offsets[1:] - 1
        yield take_slots(stop_slots[log_prob_A[stop_slots] > -np.inf])[1]
        parent_K, moves = take_slots(beam_actions.select_top_slots(log_prob_A, query_offsets, self.beam_width))
        relation_K, entity_K = moves.steps_WH2[:, beam.hop].T
        chunk_Q = np.bincount(moves.query_W, graph.get_degrees(entity_K)).cumsum() // ACTION_CHUNK_SIZE
        for rows in _split_by_chunk(np.arange(len(parent_K)), chunk_Q[moves.query_W]):
            next_states = States(moves.query_W[rows], parent_K[rows], relation_K[rows], entity_K[rows])
            next_beam = _Beam(
                beam.hop + 1, next_states, moves.steps_WH2[rows], moves.log_prob_W[rows], policy_input, policy_output
            )
            yield from self._expand_beam(queries, next_beam, forced_targets, weight_NE)

    def _score_actions(
        self, queries: QueryBatch, beam: _Beam, offsets: np.ndarray, is_last_hop: bool, weight_NE: np.ndarray
    ) -> tuple[np.ndarray, HopBatch, PolicyOutput]:
        """Return the log-probability of the walk of each slot in `offsets`, and the policy's input and output."""
        graph = self.graph
        states = beam.states
        sampler = PolicySampler(graph, self.recipe, has_precomputed_encodings=self.encoded_NE is not None)
        hop = sampler.sample_hop(queries, states, _NO_ACTIONS, beam.previous_input)
        device = self.policy.relations.device
        device_hop = hop if device.type == "cpu" else hop.to(device)  # A single query is bound by per-call overhead.
        output = self.policy(device_hop, beam.previous_output, self.encoded_NE)
        relation_score_SR = output.relation_score_SR.numpy(force=True)
        if len(hub_states := np.flatnonzero(graph.get_degrees(states.entity) > HUB_DEGREE_THRESHOLD)):
            hubs, hub_index = np.unique(states.entity[hub_states], return_inverse=True)
            relation_score_SR[hub_states] -= compute_sampling_correction(graph, hubs)[hub_index]
        query_SE = output.entity_query_SE.contiguous().numpy(force=True)
        order_S = np.argsort(states.entity)
        logit_A = beam_actions.score_action_entities(graph, states.entity, order_S, offsets, query_SE, weight_NE)
        beam_actions.convert_to_walk_log_probs(
            logit_A, graph, queries.rows, states, offsets, relation_score_SR, beam.log_prob_S, is_last_hop
        )
        return logit_A, hop, output


def _split_by_chunk(values: np.ndarray, chunk_index: np.ndarray) -> list[np.ndarray]:
    return [values[start:end] for start, end in pairwise([*find_segment_starts(chunk_index).tolist(), len(values)])]
