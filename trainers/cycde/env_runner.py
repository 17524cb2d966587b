"""The RLlib env runner, which turns demonstrations (seq2seq) and rollouts (RL) into the learner's tensors."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.utils import force_list

from kgrl.envs.vector_env import KGWalkVectorEnv
from kgrl.graph.hub_sampling import is_in_hub_sample
from kgrl.graph.queries import QueryBatch
from kgrl.nn.tensor_utils import load_weights
from kgrl.trainers.cycde.rl_module import CycDERLModule
from kgrl.trainers.cycde.rollouts import sample_rollouts
from kgrl.trainers.cycde.schedule import Phase
from kgrl.trainers.cycde.training_batch import ReadyBatch, build_training_batch
from kgrl.trainers.cycde.trajectories import TrajectoryBatch
from kgrl.trainers.cycde.weight_sync import WeightDelta
from kgrl.trainers.training_inputs import TrainingInputs


class CycDEEnvRunner(EnvRunner):
    """Samples batches. A batch depends only on its index and the weights, so any runner can sample any batch."""

    config: Any

    def __repr__(self) -> str:
        return f"kgrl runner {self.worker_index}: demonstrations and rollouts"

    def set_inputs(self, inputs: TrainingInputs, module: CycDERLModule | None = None) -> None:
        """Build the environment from `inputs`. A runner in the learner's process shares the learner's `module`."""
        recipe = inputs.recipe
        self.inputs = inputs
        self.module = module or self._build_module()
        load_weights(self.module.policy, inputs.policy_state).text_RT.copy_(torch.tensor(inputs.relation_text_RT))
        reward_function = self.config.env_config.get("reward_function")
        if reward_function is None:
            reward_function = inputs.build_reward_function()
        num_envs = recipe.questions_per_update * recipe.walks_per_question
        self.env: Any = KGWalkVectorEnv(
            inputs.transition_model, inputs.edge_masking, reward_function, num_envs, recipe.walks_per_question
        )
        self.callbacks = [cls() for cls in force_list(self.config.callbacks_class)]
        self._run_callbacks("on_environment_created", env=self.env, env_context=self.config.env_config)

    def produce_batch(
        self,
        phase: Phase,
        batch_index: int,
        replay_buffer: TrajectoryBatch | None = None,
        weight_delta: WeightDelta | None = None,
    ) -> ReadyBatch:
        """Apply `weight_delta`, sample a batch, and build its tensors. The KL penalty's come from `replay_buffer`."""
        if weight_delta:
            weight_delta.apply_to(self.module.policy)
        trajectories = self.sample(phase=phase, batch_index=batch_index)
        if not trajectories.size:
            return ReadyBatch(None, trajectories, {})
        recipe = self.inputs.recipe
        replay = replay_buffer.sample_replay(recipe.kl_walks, int(trajectories.seed[0])) if replay_buffer else None
        tensors = build_training_batch(
            trajectories, phase, self.inputs.transition_model, recipe, self.env.reward_function, replay
        )
        metrics = {}
        if phase == "rl":
            metrics["reward"] = float(trajectories.reward.mean())
            metrics["hit_rate"] = float(trajectories.hit.mean())
            metrics["entropy"] = float(-trajectories.log_prob.sum(1).mean())
        hits = trajectories.select(trajectories.hit)
        return ReadyBatch(tensors.pack() if self.worker_index else tensors, hits, metrics)

    def compute_ranks(self, edges: np.ndarray, weight_delta: WeightDelta | None = None) -> np.ndarray:
        """Apply `weight_delta`, and return the policy's filtered rank of each edge's target."""
        if weight_delta:
            weight_delta.apply_to(self.module.policy)
        return self.inputs.compute_ranks(self.module.policy, edges.copy())  # Ray's arrays are read-only.

    def sample(self, *, phase: Phase = "rl", batch_index: int = 0, **_: Any) -> TrajectoryBatch:
        """Sample the trajectories of `phase` that are seeded by `batch_index`."""
        recipe = self.inputs.recipe
        rng = np.random.default_rng([recipe.seed, batch_index])
        queries = self.inputs.edge_masking.sample_queries(self.inputs.graph, recipe.questions_per_update, rng)
        if phase == "rl":
            trajectories = sample_rollouts(self.module, self.env, recipe, queries, rng)
        else:
            trajectories = self._sample_demonstrations(queries)
        self._run_callbacks("on_sample_end", samples=trajectories)
        return trajectories

    def _build_module(self) -> Any:
        module_spec = self.config.get_rl_module_spec(spaces=self.get_spaces())
        module_spec.model_config |= self.inputs.model_config
        return module_spec.build().eval()  # RLlib would otherwise switch the mode twice in each forward pass.

    def _run_callbacks(self, name: str, **arguments: Any) -> None:
        arguments |= {"env_runner": self, "metrics_logger": self.metrics}
        make_callback(name, self.callbacks, getattr(self.config, f"callbacks_{name}"), kwargs=arguments)

    def _sample_demonstrations(self, queries: QueryBatch) -> TrajectoryBatch:
        """Sample paths to the targets of `queries`, and drop those that use an edge outside a hub's action sample."""
        transition_model = self.inputs.transition_model
        graph = transition_model.graph
        query_index_W, steps_WH2 = self.inputs.rules.sample_demonstrations(
            graph, queries, transition_model.max_hops, self.inputs.recipe.demonstrations, self.inputs.path_filter
        )
        keep_W = is_in_hub_sample(graph, queries.rows, query_index_W, steps_WH2, transition_model.hub_threshold)
        return TrajectoryBatch.from_queries(queries, query_index_W, steps_WH2).select(keep_W)

    def get_metrics(self) -> dict:
        return self.metrics.reduce()

    def get_spaces(self) -> dict[str, tuple[spaces.Space, spaces.Space]]:
        """Return placeholders. RLlib uses the spaces only to size default modules and connectors, which are unused."""
        return {DEFAULT_MODULE_ID: (spaces.Discrete(1), spaces.Discrete(1))}

    def assert_healthy(self) -> None:
        """Do nothing: there is no state to check before `set_inputs`."""

    def set_state(self, state: dict[str, Any]) -> None:
        """Ignore RLlib's broadcast, which drops an update while another is in flight. Requests carry the weights."""
