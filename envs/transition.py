"""The transition function that both environments, the learner and beam search share."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kgrl.graph.actions import MOVE, Actions, States, enumerate_actions
from kgrl.graph.csr import NO_LIMIT, Graph
from kgrl.graph.queries import RELATION, SOURCE, QueryBatch

FINISHED = -1


class Frontier(NamedTuple):
    """The states of a batch of walks after `hop` steps, with their action sets."""

    queries: QueryBatch
    hop: int
    states: States
    actions: Actions
    outcome: np.ndarray
    """For each action: `MOVE`, `MISS`, `HIT` or `NEGATIVE`."""


@dataclass(frozen=True)
class TransitionModel:
    """The deterministic dynamics of walks on `graph`."""

    graph: Graph
    max_hops: int
    negative_actions: int = 0
    hub_threshold: int = NO_LIMIT
    """The edges of an entity with a greater degree are subsampled for each query."""

    def reset(self, queries: QueryBatch) -> Frontier:
        """Return the frontier at hop 0, with one state at each query's source."""
        query_index = np.arange(len(queries.rows))
        states = States(query_index, query_index, queries.rows[:, RELATION].copy(), queries.rows[:, SOURCE].copy())
        return self._build_frontier(queries, 0, states)

    def step(self, frontier: Frontier, action_W: np.ndarray) -> tuple[Frontier, np.ndarray]:
        """Apply the actions at indices `action_W`. Return the next frontier and each walk's state index in it.

        The index is `FINISHED` after a stop action, a negative action or the last hop.
        """
        is_move_W = frontier.outcome[action_W] == MOVE
        state_W = np.full(len(action_W), FINISHED)
        moves, state_W[is_move_W] = np.unique(action_W[is_move_W], return_inverse=True)
        actions = frontier.actions
        parent = actions.get_state_indices(moves)
        states = States(frontier.states.question[parent], parent, actions.relation[moves], actions.entity[moves])
        return self._build_frontier(frontier.queries, frontier.hop + 1, states), state_W

    def select_states(self, frontier: Frontier, state_indices: np.ndarray) -> Frontier:
        """Return `frontier` with only the states at `state_indices`. Their action sets are unchanged."""
        states = States(*(column[state_indices] for column in frontier.states))
        return self._build_frontier(frontier.queries, frontier.hop, states)

    def _build_frontier(self, queries: QueryBatch, hop: int, states: States) -> Frontier:
        is_last_hop = hop + 1 >= self.max_hops
        *action_columns, outcome = enumerate_actions(
            self.graph, queries.rows, states, is_last_hop, self.negative_actions, queries.seed, self.hub_threshold
        )
        return Frontier(queries, hop, states, Actions(*action_columns), outcome)
