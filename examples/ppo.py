"""Train RLlib's stock PPO on the single-walk environment, and evaluate it:  python examples/ppo.py [DATA]"""

import sys
from functools import partial
from typing import Any

from kgrl.trainers.session import ray_session  # isort: skip - before Ray, so that Ray stays on loopback

import gymnasium
import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.tune import register_env

from kgrl.data import DEMO
from kgrl.evaluation.agent import evaluate_agent

ENV_ID = "kgrl.envs:kgrl/KGWalk-v0"  # The prefix makes Gymnasium import kgrl.envs, which registers the environment.
MAX_HOPS = 3


class TabularPolicy(TorchRLModule, ValueFunctionAPI):
    """For each query relation and hop: a logit for each directed relation, and a value estimate."""

    def setup(self) -> None:
        observation_space: Any = self.observation_space
        relation_count = int(observation_space["action_relation"].high.max()) + 1
        self.table = torch.nn.Parameter(torch.zeros(relation_count, MAX_HOPS + 1, relation_count + 1))

    def _get_rows(self, batch: dict[str, Any]) -> torch.Tensor:
        observation = batch[Columns.OBS]
        return self.table[observation["question"][:, 1].long(), observation["position"][:, 1].long()]

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        logits = self._get_rows(batch).gather(1, batch[Columns.OBS]["action_relation"].long())
        return {Columns.ACTION_DIST_INPUTS: logits.masked_fill(batch[Columns.OBS]["action_mask"] == 0, -1e9)}

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> torch.Tensor:
        return self._get_rows(batch)[:, -1]


def sample_action(policy: TabularPolicy, observation: dict[str, np.ndarray]) -> int:
    batch = {Columns.OBS: {name: torch.from_numpy(value[None]) for name, value in observation.items()}}
    logits = policy.forward_exploration(batch)[Columns.ACTION_DIST_INPUTS]
    return int(torch.multinomial(logits.softmax(1), 1))


if __name__ == "__main__":
    data = sys.argv[1] if len(sys.argv) > 1 else DEMO
    with ray_session(include_dashboard=False):
        register_env("walk", lambda _: gymnasium.make(ENV_ID, data=data, max_hops=MAX_HOPS, miss_weight=0.01))
        ppo = (
            PPOConfig()
            .environment("walk")
            .env_runners(num_env_runners=0)
            .rl_module(rl_module_spec=RLModuleSpec(TabularPolicy))
            .training(lr=0.05, train_batch_size_per_learner=2000, minibatch_size=500, num_epochs=4)
            .reporting(metrics_num_episodes_for_smoothing=500)
            .debugging(seed=0)
            .build_algo()
        )
        for iteration in range(1, 11):
            print(f"iteration {iteration}: mean reward {ppo.train()['env_runners']['episode_return_mean']:.3f}")
        policy: Any = ppo.get_module()
        valid_env = gymnasium.make(ENV_ID, data=data, max_hops=MAX_HOPS, split="valid", miss_weight=0)
        metrics = evaluate_agent(valid_env, partial(sample_action, policy), num_rollouts=4)
        print(f"filtered validation MRR {metrics['both']['mrr']:.3f}")
