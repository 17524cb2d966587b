"""Times sampling, learning, weight transfer and Ray's overhead:  python benchmarks/scaling.py DATA

Prints the figures of docs/speed.md. Run it on an idle machine.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any, NamedTuple

from kgrl.trainers.session import ray_session  # isort: skip - before Ray, so that Ray stays on loopback

import numpy as np
import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core import Columns
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.tune import register_env

from kgrl.data import read
from kgrl.envs.vector_env import KGWalkVectorEnv
from kgrl.envs.walk_env import KGWalkEnv
from kgrl.graph.actions import Actions, States
from kgrl.graph.csr import STOP
from kgrl.graph.queries import QueryBatch
from kgrl.nn.policy import PathPolicy
from kgrl.nn.policy_sampler import PolicySampler
from kgrl.recipe import Recipe
from kgrl.trainers.cycde.algorithm import CycDE
from kgrl.trainers.cycde.config import CycDEConfig
from kgrl.trainers.cycde.objective import PolicyEvaluation
from kgrl.trainers.cycde.weight_sync import NO_VERSION
from kgrl.trainers.pipeline import Pipeline
from kgrl.trainers.training_inputs import TrainingInputs

EPOCH_STEPS = 20
BATCHES_PER_VERSION = 2
SETTINGS = {
    "text_model": "none",
    "max_hops": 3,
    "scorer_width": 128,
    "scorer_updates": 100,
    "epoch_updates": EPOCH_STEPS,
    "epochs": 16,
    "cycle_length": 16,
    "first_seq2seq_share": 0.5,
}
MEASURED_EPOCHS = (6, 10)
"""One epoch in the middle of each phase, when the policy is partly trained."""
STOCK_ENV_COUNTS = (64, 256)
STOCK_MAX_ACTIONS = 256
STOCK_TIMESTEPS = 6000


class StepCosts(NamedTuple):
    sample_seconds: float
    learn_seconds: float
    send_seconds: float
    load_seconds: float
    delta_bytes: float


def time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    """Return the result of `function` and the seconds that it took."""
    start_time = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start_time


class StockPolicyModule(TorchRLModule):
    """The path policy, on the single environment's observations.

    It encodes only the last hop, so it needs no KV cache between steps. This and the limit on a hub's actions both
    favor RLlib's stock runner in the comparison.
    """

    def setup(self) -> None:
        config: Any = self.model_config
        self.sampler, self.policy = config["get_components"]()

    @torch.no_grad()
    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        observation = {name: column.numpy().astype(np.int32) for name, column in batch[Columns.OBS].items()}
        source_B, relation_B = observation["question"].T
        mask_BA = observation["action_mask"] == 1
        index_B = np.arange(len(mask_BA))
        states = States(index_B, index_B, relation_B.copy(), observation["position"][:, 0].copy())
        offsets = np.append(0, mask_BA.sum(1).cumsum())
        actions = Actions(offsets, observation["action_relation"][mask_BA], observation["action_entity"][mask_BA])
        hop = self.sampler.sample_hop(QueryBatch.without_targets(source_B, relation_B), states, actions, None)
        logit_BA = torch.full(mask_BA.shape, -1e9)
        logit_BA[torch.from_numpy(mask_BA)] = self.policy.compute_action_log_probs(self.policy(hop, None), hop.actions)
        return {Columns.ACTION_DIST_INPUTS: logit_BA}


def measure_stock_throughput(inputs: TrainingInputs, policy: PathPolicy, env_count: int) -> float:
    """Return the environment steps per second of RLlib's stock runner."""
    reward_function = inputs.build_reward_function()

    def create_env(_: Any) -> KGWalkEnv:
        vector_env = KGWalkVectorEnv(inputs.transition_model, inputs.edge_masking, reward_function, num_envs=1)
        return KGWalkEnv(vector_env, STOCK_MAX_ACTIONS)

    register_env("walk", create_env)
    sampler = PolicySampler(inputs.graph, inputs.recipe)
    # RLlib deep-copies `model_config`, but not the closure of a function in it.
    spec = RLModuleSpec(StockPolicyModule, model_config={"get_components": lambda: (sampler, policy)})
    config = PPOConfig().environment("walk", disable_env_checking=True).rl_module(rl_module_spec=spec)
    runner = SingleAgentEnvRunner(config=config.env_runners(num_envs_per_env_runner=env_count))
    runner.sample(num_timesteps=1000)  # Warmup.
    _, seconds = time_call(partial(runner.sample, num_timesteps=STOCK_TIMESTEPS))
    return STOCK_TIMESTEPS / seconds


def measure_rollout_throughput(algorithm: CycDE) -> float:
    """Return the steps per second of kgrl's runner, counting only the actions of unfinished walks."""
    runner = algorithm.runner_pool.local_runner
    batches, seconds = time_call(lambda: [runner.sample(batch_index=index) for index in range(EPOCH_STEPS)])
    return sum(batch.size + int(np.count_nonzero(batch.steps[:, :-1, 0] != STOP)) for batch in batches) / seconds


def train_epoch_without_ray(algorithm: CycDE) -> None:
    """Run the batches, losses and optimizer steps of `algorithm.train` in a plain loop."""
    learner = algorithm.learner
    epoch = algorithm.schedule[algorithm.epoch_index]
    learner.begin_epoch(epoch)
    replay_buffer = learner.get_replay_buffer(epoch)
    for _ in range(EPOCH_STEPS):
        ready_batch = algorithm.env_runner.produce_batch(epoch.phase, learner.step_count, replay_buffer)
        batch = ready_batch.tensors.to(learner.device)
        learner.step_count += 1
        learner.optimizers["shared"].zero_grad()
        evaluation = PolicyEvaluation(learner.policy, batch.hops)
        learner.compute_loss_for_module(batch={Columns.OBS: batch}, fwd_out={"evaluation": evaluation}).backward()
        learner.apply_gradients(learner.postprocess_gradients({}))


def measure_ray_overhead(algorithm: CycDE) -> float:
    """Return the median relative overhead over pairs of epochs that start from one state, in alternating order."""
    state = algorithm.state_dict()
    variants: dict[str, Callable] = {"ray": algorithm.train, "plain": partial(train_epoch_without_ray, algorithm)}
    ratios = []
    for pair_index in range(9):
        seconds = {}
        for name in ("ray", "plain") if pair_index % 2 else ("plain", "ray"):
            algorithm.load_state_dict(state)
            _, seconds[name] = time_call(variants[name])
        ratios.append(seconds["ray"] / seconds["plain"])
    algorithm.load_state_dict(state)
    return median(ratios) - 1


def measure_step_costs(algorithm: CycDE) -> str:
    """Return the median milliseconds of each part of a step, with the runner on one thread."""
    learner = algorithm.learner
    runner = algorithm.runner_pool.local_runner
    epoch = algorithm.schedule[algorithm.epoch_index]
    thread_count = torch.get_num_threads()
    remote_policy = PathPolicy.from_config(algorithm.inputs.recipe, algorithm.inputs.dimensions)
    table_bytes = learner.weight_versions.get_delta(NO_VERSION).entity_embeddings.nbytes
    learner.begin_epoch(epoch)
    replay = learner.get_replay_buffer(epoch)

    def measure_version() -> StepCosts:
        """Time the batches between two weight transfers, and the transfer."""
        version = learner.weight_versions.version
        indices = range(learner.step_count, learner.step_count + BATCHES_PER_VERSION)
        torch.set_num_threads(1)
        batches, sample_seconds = time_call(lambda: [runner.produce_batch(epoch.phase, i, replay) for i in indices])
        torch.set_num_threads(thread_count)
        _, learn_seconds = time_call(lambda: list(map(learner.update_policy, batches)))
        delta_reference, send_seconds = time_call(lambda: ray.put(learner.weight_versions.get_delta(version)))
        _, load_seconds = time_call(lambda: ray.get(delta_reference).apply_to(remote_policy))
        delta_bytes = ray.get(delta_reference).entity_embeddings.nbytes
        batch_count = len(batches)
        return StepCosts(
            sample_seconds / batch_count, learn_seconds / batch_count, send_seconds, load_seconds, delta_bytes
        )

    costs = StepCosts(*np.median([measure_version() for _ in range(EPOCH_STEPS)], axis=0))
    summary = f"sample {costs.sample_seconds * 1e3:.1f} ms, learn {costs.learn_seconds * 1e3:.1f} ms"
    if epoch.phase == "rl":
        summary += (
            f"; per version: send {costs.send_seconds * 1e3:.1f} ms, load {costs.load_seconds * 1e3:.1f} ms, "
            f"{costs.delta_bytes / table_bytes:.0%} of {table_bytes / 1e6:.1f} MB"
        )
    return summary


def main(data: str) -> None:
    inputs = Pipeline(read(data)).build_inputs(Recipe.load().with_overrides(SETTINGS))
    with ray_session():
        algorithm = CycDE(CycDEConfig.from_inputs(inputs, device="cuda" if torch.cuda.is_available() else "cpu"))
        for epoch_index in MEASURED_EPOCHS:
            while algorithm.epoch_index < epoch_index:
                algorithm.train()
            phase = algorithm.schedule[epoch_index].phase
            print(f"{phase}: Ray adds {measure_ray_overhead(algorithm):+.1%}; {measure_step_costs(algorithm)}")
        torch.set_num_threads(1)
        policy = algorithm.learner.policy.cpu()
        throughput = measure_rollout_throughput(algorithm)
        stock_throughput = max(measure_stock_throughput(inputs, policy, env_count) for env_count in STOCK_ENV_COUNTS)
        print(
            f"rollout steps per second on one thread: {throughput:,.0f}, "
            f"stock runner {stock_throughput:,.0f}: {throughput / stock_throughput:.1f}x"
        )


if __name__ == "__main__":
    main(sys.argv[1])
