"""The vector environment: a batch of walks with ragged action sets."""

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from kgrl.envs.cohort import Cohort, concatenate_states, merge_finished_walks
from kgrl.envs.given_queries import validate_queries
from kgrl.envs.reward import FinishedWalks, RewardFunction, compute_rewards
from kgrl.envs.shared_data import SharedData, Split
from kgrl.envs.transition import FINISHED, TransitionModel
from kgrl.graph.queries import EXTRA_MASK, NONE, EdgeMasking, QueryBatch

Observation = dict[str, Any]
RESET_OPTIONS = ("questions", "reset_mask")


class KGWalkVectorEnv(VectorEnv[Observation, np.ndarray, np.ndarray]):
    """Synchronous walks from the source of a query towards its target, which no observation contains.

    ## Observation
    Walks with a common prefix share a state, and a state has an action for each of its edges.
    - `state`: each walk's row in `states`, or -1 once it is finished.
    - `states`: the columns `question` (the query index), `parent` (the row in the observation before the last
      `step`; the query index at the start), `relation` (of the last edge; the query relation at the start) and
      `entity`.
    - `actions`: those of state `s` are rows `offsets[s]:offsets[s + 1]` of the columns `relation` and `entity`.

    ## Action
    An index into the state's action set. The stop action finishes a walk, as does a negative action or an
    out-of-range index. A finished walk's action is ignored.

    ## Reward
    On the last step, `reward_function`'s result. By default: 1 at the target, 0 after a negative or out-of-range
    action, and elsewhere the shaped reward, if there is a KGE model.

    ## Episode
    `max_hops` steps for every walk; the next `step` resets that walk and ignores its action. Each
    `walks_per_question` consecutive walks share a query. In the split "train", a query is an edge of the graph, which
    is masked. In "valid" and "test", it is a held-out fact in either direction.

    ## Reset options
    - `questions`: queries to use instead of sampled ones, as rows of (source, directed relation) with an optional
      target, or as a `QueryBatch`.
    - `reset_mask`: booleans that select the walks to reset, either all or none of each query's. The other walks
      continue their episodes, and ignore their rows of `questions`.

    ## Info
    On a step that terminates walks, `hit` is whether each ended at its target, and `steps` holds each one's
    (directed relation, entity) at each hop. The masks `_hit` and `_steps` select those walks; other rows are 0.
    """

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012 - as Gymnasium declares it

    def __init__(
        self,
        transition_model: TransitionModel,
        edge_masking: EdgeMasking,
        reward_function: RewardFunction,
        num_envs: int,
        walks_per_question: int = 1,
        data: SharedData | None = None,
        split: Split = "train",
    ) -> None:
        if num_envs < 1 or walks_per_question < 1:
            raise ValueError(f"num_envs ({num_envs}) and walks_per_question ({walks_per_question}) must be positive.")
        if num_envs % walks_per_question:
            raise ValueError(f"walks_per_question ({walks_per_question}) must divide num_envs ({num_envs}).")
        self.transition_model = transition_model
        self.edge_masking = edge_masking
        self.reward_function = reward_function
        self.data = data
        self.split = split
        self.held_out_edges = data.get_held_out_edges(split) if data and split != "train" else None
        self.num_envs = num_envs
        self.num_queries = num_envs // walks_per_question
        self.query_index_W = np.arange(num_envs) // walks_per_question
        max_degree = int(np.diff(transition_model.graph.offsets).max())
        self.single_action_space = spaces.Discrete(max_degree + 1 + transition_model.negative_actions)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.single_observation_space = self._build_observation_space(1)
        self.observation_space = self._build_observation_space(num_envs)
        self.cohorts: list[Cohort] = []
        """A partition of the walks. Without a partial `reset_mask`, there is one cohort."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        options = options or {}
        if unknown_options := [name for name in options if name not in RESET_OPTIONS]:
            raise ValueError(f"Unknown reset option {unknown_options[0]!r}. The options are {RESET_OPTIONS}.")
        mask_W = self._validate_reset_mask(options["reset_mask"]) if "reset_mask" in options else None
        super().reset(seed=seed)
        self._reset_walks(mask_W, options.get("questions"))
        return self._get_observation(), {}

    def step(self, actions: np.ndarray) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if not self.cohorts:
            raise ResetNeeded("Call reset before step.")
        reward_W = np.zeros(self.num_envs, np.float32)
        terminated_W = np.zeros(self.num_envs, bool)
        truncated_W = np.zeros(self.num_envs, bool)
        info: dict[str, Any] = {}
        autoreset_masks = [cohort.mask_W for cohort in self.cohorts if cohort.is_terminated]
        if len(autoreset_masks) == len(self.cohorts):
            return self.reset()[0], reward_W, terminated_W, truncated_W, info
        action_W = np.asarray(actions)
        if action_W.shape != (self.num_envs,) or action_W.dtype.kind not in "iu":
            raise ValueError(
                f"actions must be integers in shape ({self.num_envs},), not {action_W.dtype} in shape {action_W.shape}."
            )
        self._apply_actions(action_W.astype(np.int64, copy=False))
        if autoreset_masks:
            self._reset_walks(np.any(autoreset_masks, axis=0))
        if terminated_cohorts := [cohort for cohort in self.cohorts if cohort.is_terminated]:
            terminated_W, walks = merge_finished_walks(terminated_cohorts)
            reward_W = _scatter_rows(compute_rewards(self.reward_function, walks), terminated_W)
            info = {
                "hit": _scatter_rows(walks.hit, terminated_W),
                "_hit": terminated_W.copy(),
                "steps": _scatter_rows(walks.steps, terminated_W),
                "_steps": terminated_W.copy(),
            }
        return self._get_observation(), reward_W, terminated_W, truncated_W, info

    def get_finished_walks(self) -> FinishedWalks:
        """Return the walks that the last `step` terminated and that have not been reset, in index order."""
        terminated_cohorts = [cohort for cohort in self.cohorts if cohort.is_terminated]
        if not terminated_cohorts:
            raise RuntimeError("The episode has not terminated.")
        _, walks = merge_finished_walks(terminated_cohorts)
        return walks

    def _validate_reset_mask(self, reset_mask: Any) -> np.ndarray | None:
        """Return `reset_mask` as an array after validation, or None if it selects every walk."""
        mask_W = np.asarray(reset_mask)
        if mask_W.shape != (self.num_envs,) or mask_W.dtype != bool:
            raise ValueError(
                f'options["reset_mask"] must be booleans in shape ({self.num_envs},), '
                f"not {mask_W.dtype} in shape {mask_W.shape}."
            )
        if mask_W.all():
            return None
        if not self.cohorts:
            raise ResetNeeded('Reset every walk before passing a partial options["reset_mask"].')
        mask_QW = mask_W.reshape(self.num_queries, -1)
        split_queries = np.flatnonzero(mask_QW.any(1) & ~mask_QW.all(1))
        if len(split_queries):
            query = split_queries[0]
            raise ValueError(
                f'options["reset_mask"] selects {mask_QW[query].sum()} of the {mask_QW.shape[1]} walks of query '
                f"{query}. Select all or none of them, or make the environment with walks_per_question=1."
            )
        return mask_W

    def _reset_walks(self, mask_W: np.ndarray | None, given_queries: Any = None) -> None:
        """Move the walks that `mask_W` selects, or all walks if it is None, to a new cohort at hop 0."""
        if mask_W is not None and not mask_W.any():
            return
        new_cohort = Cohort.from_queries(self.transition_model, self._select_queries(given_queries), self.query_index_W)
        if mask_W is None:
            self.cohorts = [new_cohort]
            return
        new_cohort.remove_walks(~mask_W)
        for cohort in self.cohorts:
            if (cohort.mask_W & mask_W).any():
                cohort.remove_walks(mask_W)
        self.cohorts = [cohort for cohort in self.cohorts if cohort.mask_W.any()] + [new_cohort]

    def _select_queries(self, given_queries: Any) -> QueryBatch:
        """Return `given_queries` after validation, or if they are None, a sample of the split's queries."""
        graph = self.transition_model.graph
        if given_queries is None:
            if self.held_out_edges is None:
                return self.edge_masking.sample_queries(graph, self.num_queries, self.np_random)
            given_queries = self.np_random.choice(self.held_out_edges, self.num_queries)
        queries = validate_queries(given_queries, graph, self.num_queries, self.np_random)
        if self.held_out_edges is not None and (queries.rows[:, EXTRA_MASK] != NONE).any():
            raise ValueError(
                f'In the split "{self.split}", the extra mask of options["questions"] must be {NONE}: '
                "the absence of the masked edges would reveal the target."
            )
        return queries

    def _apply_actions(self, local_action_W: np.ndarray) -> None:
        state_offset = 0
        for cohort in self.cohorts:
            state_count = len(cohort.frontier.states.entity)
            if not cohort.is_terminated:
                cohort.apply_actions(local_action_W, state_offset)
            state_offset += state_count

    def _get_observation(self) -> Observation:
        state_W, states, actions = concatenate_states(self.cohorts)
        return {"state": state_W, "states": states._asdict(), "actions": actions._asdict()}

    def _build_observation_space(self, num_walks: int) -> spaces.Dict:
        def build_columns(**sizes: int) -> spaces.Dict:
            return spaces.Dict({key: spaces.Sequence(spaces.Discrete(n), stack=True) for key, n in sizes.items()})

        graph = self.transition_model.graph
        step_sizes = {"relation": graph.num_directed_relations, "entity": graph.num_entities}
        return spaces.Dict(
            state=spaces.Box(FINISHED, num_walks - 1, (num_walks,), np.int64),
            states=build_columns(question=num_walks, parent=num_walks, **step_sizes),
            actions=build_columns(offsets=2**62, **step_sizes),
        )


def _scatter_rows(rows: np.ndarray, mask_W: np.ndarray) -> np.ndarray:
    """Return an array with `rows` at the indices that `mask_W` selects, and 0 elsewhere."""
    if len(rows) == len(mask_W):
        return rows
    output = np.zeros((len(mask_W), *rows.shape[1:]), rows.dtype)
    output[mask_W] = rows
    return output
