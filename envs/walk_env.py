"""The single environment: one walk with a fixed number of action slots, for libraries that need fixed shapes."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from kgrl.envs.transition import FINISHED
from kgrl.envs.vector_env import KGWalkVectorEnv
from kgrl.graph.csr import STOP

Observation = dict[str, np.ndarray]


class KGWalkEnv(gymnasium.Env[Observation, int]):
    """A walk from the source of a query towards its target, which no observation contains.

    ## Observation
    - `question`: the query's source entity and directed relation.
    - `position`: the current entity and the hop count.
    - `action_relation`, `action_entity`: the edge in each of the `width` slots. Relation 0 is the stop action.
    - `action_mask`: 1 for the slots in use.

    ## Action
    A slot index. If a state has more than `width` actions, each visit resamples them, always keeping the stop
    action. An empty slot or a negative action ends the episode.

    ## Reward
    When the episode ends, `reward_function`'s result. By default: 1 at the target, 0 after an empty slot or a
    negative action, and elsewhere the shaped reward, if there is a KGE model.

    ## Episode
    Ends on the stop action, or after `max_hops` hops. In the split "train", the query is an edge of the graph, which
    is masked. In "valid" and "test", it is a held-out fact in either direction.
    `reset(options={"questions": (source, directed relation, target)})` sets the query. The target is optional.

    ## Info
    When the episode ends, `hit` is whether it ended at the target.
    """

    def __init__(self, vector_env: KGWalkVectorEnv, width: int) -> None:
        """Expose the one walk of `vector_env` through `width` action slots."""
        if width < 2:
            raise ValueError(f"width must be at least 2, not {width}.")
        self.vector_env = vector_env
        self.max_actions = width
        self.needs_reset = True
        transition_model = vector_env.transition_model
        max_entity = transition_model.graph.num_entities - 1
        max_relation = transition_model.graph.num_directed_relations - 1
        self.action_space = spaces.Discrete(width)
        self.observation_space = spaces.Dict(
            question=spaces.Box(0, np.array([max_entity, max_relation]), dtype=np.int64),
            position=spaces.Box(0, np.array([max_entity, transition_model.max_hops]), dtype=np.int64),
            action_relation=spaces.Box(0, max_relation, (width,), np.int64),
            action_entity=spaces.Box(0, max_entity, (width,), np.int64),
            action_mask=spaces.Box(0, 1, (width,), np.int8),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.vector_env.np_random = self.np_random
        observation, _ = self.vector_env.reset(options=options)
        self.query = np.array([observation["states"]["entity"][0], observation["states"]["relation"][0]], np.int64)
        self.hop_count = 0
        self.needs_reset = False
        return self._build_observation(observation["actions"]), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if self.needs_reset:
            raise ResetNeeded("Call reset before the first step, and after each episode.")
        if not 0 <= action < self.max_actions:
            raise ValueError(f"action must be a slot index from 0 to {self.max_actions - 1}, not {action}.")
        vector_action = np.array([self.slot_actions[action] if action < len(self.slot_actions) else -1])
        observation, reward, is_last_step, _, vector_info = self.vector_env.step(vector_action)
        self.hop_count += 1
        terminated = bool(observation["state"][0] == FINISHED)
        self.needs_reset = terminated
        while terminated and not is_last_step[0]:  # The vector environment returns rewards only at `max_hops`.
            observation, reward, is_last_step, _, vector_info = self.vector_env.step(vector_action)
        info = {"hit": bool(vector_info["hit"][0])} if terminated else {}
        return self._build_observation(observation["actions"]), float(reward[0]), terminated, False, info

    def _build_observation(self, actions: dict[str, np.ndarray]) -> Observation:
        """Assign `actions` to slots, stop action first. They are shuffled, as their order reveals the negatives."""
        order = self.np_random.permutation(len(actions["relation"]))
        self.slot_actions = order[np.argsort(actions["relation"][order] != STOP, kind="stable")][: self.max_actions]
        action_count = len(self.slot_actions)
        relation = np.zeros(self.max_actions, np.int64)
        entity = np.zeros(self.max_actions, np.int64)
        relation[:action_count] = actions["relation"][self.slot_actions]
        entity[:action_count] = actions["entity"][self.slot_actions]
        return {
            "question": self.query.copy(),
            "position": np.array([self.vector_env.cohorts[0].entity_W[0], self.hop_count], np.int64),
            "action_relation": relation,
            "action_entity": entity,
            "action_mask": (np.arange(self.max_actions) < action_count).astype(np.int8),
        }
