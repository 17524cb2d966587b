"""Batches of finished trajectories, and their replay as a prefix tree of states."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kgrl.envs.transition import FINISHED, Frontier, TransitionModel
from kgrl.graph.actions import find_action_indices
from kgrl.graph.queries import QueryBatch


class TrajectoryBatch(NamedTuple):
    """Rollouts or demonstrations, one in each row. Action sets are not stored: `seed` and the graph determine them."""

    query_index: np.ndarray
    query: np.ndarray
    """The query's row of `QueryBatch.rows`."""
    seed: np.ndarray
    """`QueryBatch.seed`, repeated in every row."""
    steps: np.ndarray
    """The (directed relation, entity) of each hop."""
    reward: np.ndarray
    hit: np.ndarray
    """Whether the trajectory ends at the query's target."""
    log_prob: np.ndarray
    """The log-probability of each step under the behavior policy, the one that sampled it."""

    @classmethod
    def from_queries(
        cls, queries: QueryBatch, query_index_W: np.ndarray, steps_WH2: np.ndarray, **columns: np.ndarray
    ) -> TrajectoryBatch:
        """Build a batch. `columns` has `reward`, `hit` and `log_prob`, which default to those of demonstrations."""
        count = len(query_index_W)
        defaults = {
            "reward": np.ones(count, np.float32),
            "hit": np.ones(count, bool),
            "log_prob": np.zeros(steps_WH2.shape[:2], np.float32),
        }
        seed_W = np.full(count, queries.seed)
        return cls(query_index_W, queries.rows[query_index_W], seed_W, steps_WH2, **(defaults | columns))

    @classmethod
    def concatenate(cls, batches: Sequence[TrajectoryBatch]) -> TrajectoryBatch:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    @property
    def size(self) -> int:
        return len(self.query_index)

    def select(self, rows: np.ndarray | slice) -> TrajectoryBatch:
        return TrajectoryBatch(*(column[rows] for column in self))

    def sample_replay(self, count: int, seed: int) -> TrajectoryBatch:
        """Sample `count` trajectories, each as a separate query. A successful one is legal under any `seed`."""
        indices = np.random.default_rng(seed).integers(self.size, size=count)
        return self.select(indices)._replace(query_index=np.arange(count), seed=np.full(count, seed))


class ReplayStep(NamedTuple):
    """One hop of the K unfinished trajectories: their batch rows, and their state and action indices in `frontier`."""

    frontier: Frontier
    trajectory_K: np.ndarray
    state_K: np.ndarray
    action_K: np.ndarray


def replay_trajectories(transition_model: TransitionModel, trajectories: TrajectoryBatch) -> list[ReplayStep]:
    """Rebuild the states and action sets of each hop. Trajectories with a common prefix share its states."""
    _, first_row_Q, state_K = np.unique(trajectories.query_index, return_index=True, return_inverse=True)
    frontier = transition_model.reset(QueryBatch(trajectories.query[first_row_Q], int(trajectories.seed[0])))
    trajectory_K = np.arange(trajectories.size)
    replay_steps = []
    while len(trajectory_K):
        relation_K, entity_K = np.ascontiguousarray(trajectories.steps[trajectory_K, frontier.hop].T)
        action_K = find_action_indices(frontier.actions, state_K, relation_K, entity_K)
        replay_steps.append(ReplayStep(frontier, trajectory_K, state_K, action_K))
        frontier, state_K = transition_model.step(frontier, action_K)
        is_unfinished_K = state_K != FINISHED
        trajectory_K = trajectory_K[is_unfinished_K]
        state_K = state_K[is_unfinished_K]
    return replay_steps
