"""Cohorts: the walks of a vector environment that were reset together, and so are at the same hop."""

from dataclasses import dataclass

import numpy as np

from kgrl.envs.reward import FinishedWalks
from kgrl.envs.transition import FINISHED, Frontier, TransitionModel
from kgrl.graph.actions import MOVE, NEGATIVE, Actions, States
from kgrl.graph.csr import STOP
from kgrl.graph.queries import SOURCE, QueryBatch


@dataclass
class Cohort:
    """The walks that `mask_W` selects. The `_W` arrays and `frontier.queries` span the whole environment."""

    transition_model: TransitionModel
    frontier: Frontier
    mask_W: np.ndarray
    query_index_W: np.ndarray
    state_W: np.ndarray
    """The walk's index in `frontier.states`, or `FINISHED` if it has finished or is outside `mask_W`."""
    entity_W: np.ndarray
    outcome_W: np.ndarray
    steps_WH2: np.ndarray

    @classmethod
    def from_queries(cls, transition_model: TransitionModel, queries: QueryBatch, query_index_W: np.ndarray) -> Cohort:
        """Return a cohort of all walks at hop 0, each at the source of its row of `queries`."""
        walk_count = len(query_index_W)
        return cls(
            transition_model,
            transition_model.reset(queries),
            mask_W=np.ones(walk_count, bool),
            query_index_W=query_index_W,
            state_W=query_index_W.copy(),
            entity_W=queries.rows[query_index_W, SOURCE],
            outcome_W=np.full(walk_count, MOVE),
            steps_WH2=np.full((walk_count, transition_model.max_hops, 2), STOP, np.int32),
        )

    @property
    def is_terminated(self) -> bool:
        return self.frontier.hop == self.transition_model.max_hops

    def remove_walks(self, removed_W: np.ndarray) -> None:
        """Remove the walks that the mask `removed_W` selects, and the states that no remaining walk is in."""
        self.mask_W = self.mask_W & ~removed_W
        is_active_W = self.mask_W & (self.state_W != FINISHED)
        state_W = np.full_like(self.state_W, FINISHED)
        kept_states, state_W[is_active_W] = np.unique(self.state_W[is_active_W], return_inverse=True)
        self.state_W = state_W
        self.frontier = self.transition_model.select_states(self.frontier, kept_states)

    def apply_actions(self, local_action_W: np.ndarray, state_offset: int) -> None:
        """Advance by one hop. `state_offset`, the cohort's first state in the last observation, shifts `parent`."""
        frontier = self.frontier
        offsets = frontier.actions.offsets
        walks = np.flatnonzero(self.state_W != FINISHED)
        state, local_action = self.state_W[walks], local_action_W[walks]
        is_valid = (local_action >= 0) & (local_action < offsets[state + 1] - offsets[state])
        self.state_W = np.full(len(self.state_W), FINISHED)
        self.outcome_W[walks[~is_valid]] = NEGATIVE
        walks = walks[is_valid]
        action = (offsets[state] + local_action)[is_valid]
        self.outcome_W[walks] = frontier.outcome[action]
        self.entity_W[walks] = frontier.actions.entity[action]
        self.steps_WH2[walks, frontier.hop, 0] = frontier.actions.relation[action]
        self.steps_WH2[:, frontier.hop, 1] = self.entity_W
        self.frontier, self.state_W[walks] = self.transition_model.step(frontier, action)
        if state_offset:
            self.frontier.states.parent[:] += state_offset


def concatenate_states(cohorts: list[Cohort]) -> tuple[np.ndarray, States, Actions]:
    """Return each walk's state index, and the concatenated states and actions of `cohorts`."""
    if len(cohorts) == 1:
        return cohorts[0].state_W, cohorts[0].frontier.states, cohorts[0].frontier.actions
    state_W = np.full_like(cohorts[0].state_W, FINISHED)
    state_offset = 0
    for cohort in cohorts:
        is_active_W = cohort.state_W != FINISHED
        state_W[is_active_W] = cohort.state_W[is_active_W] + state_offset
        state_offset += len(cohort.frontier.states.entity)
    states = States(*map(np.concatenate, zip(*(cohort.frontier.states for cohort in cohorts), strict=True)))
    offsets, relations, entities = zip(*(cohort.frontier.actions for cohort in cohorts), strict=True)
    action_count_S = np.concatenate([np.diff(cohort_offsets) for cohort_offsets in offsets])
    actions = Actions(np.append(0, action_count_S.cumsum()), np.concatenate(relations), np.concatenate(entities))
    return state_W, states, actions


def merge_finished_walks(cohorts: list[Cohort]) -> tuple[np.ndarray, FinishedWalks]:
    """Return the mask of the walks of the terminated `cohorts`, and those walks in index order."""
    first = cohorts[0]
    queries = first.frontier.queries
    mask_W = first.mask_W.copy()
    if mask_W.all():
        return mask_W, FinishedWalks(queries, first.query_index_W, first.steps_WH2, first.outcome_W)
    rows = queries.rows.copy()
    steps_WH2 = first.steps_WH2.copy()
    outcome_W = first.outcome_W.copy()
    for cohort in cohorts[1:]:
        mask_W |= cohort.mask_W
        query_index = cohort.query_index_W[cohort.mask_W]
        rows[query_index] = cohort.frontier.queries.rows[query_index]
        steps_WH2[cohort.mask_W] = cohort.steps_WH2[cohort.mask_W]
        outcome_W[cohort.mask_W] = cohort.outcome_W[cohort.mask_W]
    queries = queries._replace(rows=rows)
    return mask_W, FinishedWalks(queries, first.query_index_W[mask_W], steps_WH2[mask_W], outcome_W[mask_W])
