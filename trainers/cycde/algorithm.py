"""CycDE as an RLlib algorithm. One training iteration is one epoch of either phase, seq2seq or RL.

Apart from the learner's overrides, this is the only module that uses RLlib's private methods.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from ray.rllib.algorithms import Algorithm
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import COMPONENT_METRICS_LOGGER, DEFAULT_MODULE_ID
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS
from ray.tune.result import DONE

from kgrl.budget import Budget, Stopwatch
from kgrl.data import Dataset, read
from kgrl.envs.evidence_reward import has_evidence_terms
from kgrl.errors import KgrlError
from kgrl.evaluation.metrics import compute_metrics
from kgrl.graph.csr import to_bidirectional_edges
from kgrl.model import Model
from kgrl.nn.policy import PathPolicy
from kgrl.nn.tensor_utils import ArrayDict, to_arrays
from kgrl.trainers.cycde.config import CycDEConfig
from kgrl.trainers.cycde.learner import CycDELearner
from kgrl.trainers.cycde.runner_pool import EnvRunnerPool
from kgrl.trainers.cycde.schedule import EpochSpec, build_schedule, get_epoch_steps
from kgrl.trainers.pipeline import Pipeline
from kgrl.trainers.training_inputs import TrainingInputs

EpochMetrics = dict[str, Any]
"""The metrics of one epoch, which docs/monitoring.md describes."""
EPOCH_METRIC_NAMES = (
    *("epoch", "phase", "seq2seq_loss", "rl_loss", "kl", "gradient_norm", "reward", "hit_rate", "entropy", "updates"),
    *("seconds", "questions_per_second", "waiting_share", "runners"),
    *("valid_mrr", "valid_hits_at_1", "validation_seconds"),
)


def get_epoch_metrics(result: dict[str, Any]) -> EpochMetrics:
    """Return the entries of a `CycDE.train` result that are kgrl's metrics, all of which are JSON values."""
    return {name: value for name, value in result.items() if name in EPOCH_METRIC_NAMES}


class CycDE(Algorithm):
    """Trains the path policy in alternating seq2seq and RL phases. The learner runs in this object's process."""

    # RLlib declares these as optional. This algorithm always has them.
    config: Any
    metrics: Any
    learner_group: Any
    env_runner_group: Any
    _logdir: Any

    def __init__(self, config: CycDEConfig | dict[str, Any], **kwargs: Any) -> None:
        """Prepare the inputs unless `config` has them. Tune and checkpoints give `config` as a dictionary."""
        config = self._copy_config(config)
        config.validate()
        config.validate_data()
        if not ray.is_initialized():
            raise KgrlError("Ray is not running. Build CycDE inside `with kgrl.trainers.session.ray_session():`.")
        env_config = config.env_config
        data = env_config.get("data")
        self.dataset: Dataset | None = None if data is None else read(data)
        self.pipeline: Pipeline | None = None
        if self.dataset is not None and "inputs" not in env_config:
            self.pipeline = Pipeline(self.dataset, config.get_device(), recipe=config.get_recipe())
            env_config["inputs"] = self.pipeline.build_inputs(config.get_recipe())
        # RLlib copies the configuration to every runner and into every result, so it must not hold the graph.
        self.inputs: TrainingInputs = env_config.pop("inputs")
        if not isinstance(data, str):
            env_config.pop("data", None)
        config.rl_module(model_config=config.model_config | self.inputs.model_config)
        self.schedule = build_schedule(self.inputs.recipe)
        self.epoch_index = 0
        self.history: list[EpochMetrics] = []
        """The metrics of each epoch, with the seconds that all epochs up to it took as "elapsed"."""
        self.best_mrr = -math.inf
        self.best_policy_state: ArrayDict = {}
        self._next_budget: Budget | None = None
        self._runner_count = config.num_env_runners
        config.num_env_runners = 0  # RLlib's setup would wait for them. `_set_up_metrics` starts them.
        super().__init__(config, **kwargs)

    def __repr__(self) -> str:
        return "kgrl learner: seq2seq and RL updates"

    @classmethod
    def get_default_config(cls) -> CycDEConfig:
        return CycDEConfig(cls)

    @classmethod
    def default_resource_request(cls, config: Any) -> Any:
        """Return the resources of a Tune trial: by default, one CPU for the learner and one for each runner."""
        config = cls._copy_config(config)
        config.num_cpus_per_env_runner = config.num_cpus_per_env_runner or 1
        return super().default_resource_request(config)

    def set_budget(self, budget: Budget) -> None:
        """Limit the next epoch by `budget` instead of the recipe's `epoch_updates`."""
        if budget.steps == 0 or (budget.steps is None and not budget.has_deadline):
            raise KgrlError(f"The budget of an epoch must have a deadline or at least one step, but is {budget}.")
        self._next_budget = budget

    def step(self) -> dict[str, Any]:
        """Train one epoch, and return RLlib's result with the epoch's metrics. "done" marks the last epoch."""
        if self.epoch_index >= len(self.schedule):
            raise KgrlError(f"All {len(self.schedule)} epochs are trained. Set more with training(epochs=...).")
        result = super().step()
        return result | get_epoch_metrics(self.history[-1]) | {DONE: self.epoch_index == len(self.schedule)}

    def training_step(self) -> None:
        stopwatch = Stopwatch()
        epoch = self.schedule[self.epoch_index]
        budget = self._next_budget or Budget(
            get_epoch_steps(
                self.epoch_index, self.inputs.recipe, self.inputs.graph, self.inputs.edge_masking.edge_mixture
            )
        )
        self._next_budget = None
        metrics = {"epoch": self.epoch_index + 1, "phase": epoch.phase} | self._run_steps(epoch, budget)
        if self._is_validation_epoch():
            metrics |= self._select_best_policy()
        if self.config.has_callback("on_sample_end"):
            self.metrics.aggregate(self.runner_pool.collect_metrics(), key=ENV_RUNNER_RESULTS)
        previous_seconds = self.history[-1]["elapsed"] if self.history else 0
        self.history.append(metrics | {"elapsed": previous_seconds + stopwatch.elapsed_seconds})
        self.epoch_index += 1

    def evaluate(self, parallel_train_future: Any = None) -> dict[str, Any]:
        """Return the current policy's validation metrics, or the result of `custom_evaluation_function`."""
        self._run_callbacks("on_evaluate_start")
        if self.config.custom_evaluation_function:
            metrics, _, _ = self.config.custom_evaluation_function(self, self.eval_env_runner_group)
        else:
            metrics = self._compute_validation_metrics()
        self._run_callbacks("on_evaluate_end", evaluation_metrics=metrics)
        return metrics

    def build_model(self) -> Model:
        """Train the other base models and the reranker, and return a kgrl model with the best policy so far."""
        if self.dataset is None:
            raise KgrlError('build_model() requires env_config["data"], but only "inputs" was given.')
        if not self.history:
            raise KgrlError("The policy is untrained. Call train() before build_model().")
        policy = self.learner.policy
        if type(policy) is not PathPolicy:
            raise KgrlError(
                f"A kgrl model cannot hold a {type(policy).__name__}: it stores only weights, for the PathPolicy that "
                "its recipe describes. build_model() accepts a custom reward function, learner or module, if "
                "create_policy returns that PathPolicy. Keep this policy with get_module() or save_to_path()."
            )
        policy_state = self.best_policy_state or to_arrays(policy.state_dict())
        self.pipeline = self.pipeline or Pipeline(self.dataset, self.config.get_device(), recipe=self.inputs.recipe)
        return Model(self.pipeline.build_model(self.inputs.recipe, policy_state, list(self.history)))

    def _run_steps(self, epoch: EpochSpec, budget: Budget) -> EpochMetrics:
        """Train one epoch. With fixed steps on a CPU, the result depends on the runner count but not on timing."""
        learner, pool = self.learner, self.runner_pool
        is_reproducible = learner.device.type == "cpu" and not budget.has_deadline
        if is_reproducible:
            pool.cancel_requests()
            pool.get_ready_runners(wait=epoch.phase == "rl")
        stopwatch = Stopwatch()
        first_step = learner.step_count
        end_step = first_step + budget.steps if budget.steps and (is_reproducible or epoch.ends_phase) else math.inf
        learner.begin_epoch(epoch)
        pool.select_batches(epoch.phase, learner.get_replay_buffer(epoch), first_step, end_step)
        wait_seconds = 0.0
        for _ in budget.iterate_steps():
            wait_stopwatch = Stopwatch()
            batch = pool.get_batch()
            wait_seconds += wait_stopwatch.elapsed_seconds
            learner.update_policy(batch)
            pool.submit_requests()
        metrics: EpochMetrics = learner.end_epoch()
        if self.epoch_index + 1 == len(self.schedule):
            pool.cancel_requests()
        elif not is_reproducible:  # The runners work ahead during validation and checkpointing.
            next_epoch = self.schedule[self.epoch_index + 1]
            pool.select_batches(next_epoch.phase, learner.get_replay_buffer(next_epoch), learner.step_count)
        seconds = stopwatch.elapsed_seconds
        step_count = learner.step_count - first_step
        return metrics | {
            "updates": step_count,
            "seconds": seconds,
            "questions_per_second": step_count * self.inputs.recipe.questions_per_update / seconds,
            "waiting_share": wait_seconds / seconds,
            "runners": len(pool.get_ready_runners()),
        }

    def _is_validation_epoch(self) -> bool:
        validation_epochs = self.config.validation_epochs
        if validation_epochs == "schedule":
            return self.schedule[self.epoch_index].runs_validation
        return validation_epochs == "all" or self.epoch_index in validation_epochs

    def _compute_validation_metrics(self) -> EpochMetrics:
        """Rank the validation facts on the remote runners, if they outnumber the threads of a CPU learner."""
        edges = to_bidirectional_edges(self.inputs.validation_splits.checkpoints)
        if not len(edges):
            return {}
        thread_count = torch.get_num_threads() if self.learner.device.type == "cpu" else 1
        pool = self.runner_pool
        ranker = pool if len(pool.get_ready_runners()) > thread_count else pool.local_runner
        scores = compute_metrics(ranker.compute_ranks(edges))
        return {"valid_mrr": scores["mrr"], "valid_hits_at_1": scores["hits@1"]}

    def _select_best_policy(self) -> EpochMetrics:
        """Validate the policy, and store its weights if its MRR is the best so far or no validation facts exist."""
        stopwatch = Stopwatch()
        metrics = self._compute_validation_metrics()
        mrr = metrics.get("valid_mrr", 0.0)
        if mrr >= self.best_mrr and self._is_selectable_epoch():
            self.best_mrr = mrr
            self.best_policy_state = to_arrays(self.learner.policy.state_dict())
        return metrics | {"validation_seconds": stopwatch.elapsed_seconds}

    @property
    def prioritizes_evidence(self) -> bool:
        """Whether RL teaches the evidence reward, which MRR does not show.

        Without `judge`, the policy's MRR is the model's, so it alone decides.
        """
        recipe = self.inputs.recipe
        return recipe.judge and has_evidence_terms(recipe) and self.config.env_config.get("reward_function") is None

    def _is_selectable_epoch(self) -> bool:
        """Return False for a seq2seq epoch before an RL epoch, if `prioritizes_evidence`."""
        phases = [epoch.phase for epoch in self.schedule[self.epoch_index :]]
        return not (self.prioritizes_evidence and phases[0] == "seq2seq" and "rl" in phases)

    def _run_callbacks(self, name: str, **arguments: Any) -> None:
        arguments |= {"algorithm": self, "metrics_logger": self.metrics}
        make_callback(name, self.callbacks, self.config[f"callbacks_{name}"], kwargs=arguments)

    # State. kgrl's own files hold `state_dict`. RLlib's checkpoints pickle it with the configuration and the inputs.

    def state_dict(self) -> dict[str, ArrayDict]:
        """Return all that the next epoch depends on, as arrays. The group "best" has the best policy's weights."""
        progress = {"epoch": np.array(self.epoch_index), "best_mrr": np.array(self.best_mrr)}
        return self.learner.state_dict() | {"progress": progress, "best": self.best_policy_state}

    def load_state_dict(self, state: dict[str, ArrayDict]) -> None:
        self.runner_pool.cancel_requests()
        self.learner.load_state_dict(state)
        self.epoch_index = state["progress"]["epoch"].item()
        self._iteration = self.epoch_index
        self.history = [metrics for metrics in self.history if metrics["epoch"] <= self.epoch_index]
        self.best_mrr = state["progress"]["best_mrr"].item()
        self.best_policy_state = state.get("best", {})

    def get_state(self, *_: Any, **__: Any) -> dict[str, Any]:
        """Return the whole state. It has no components to select from."""
        logger_state = self.metrics.get_state()
        return {"arrays": self.state_dict(), "history": list(self.history), COMPONENT_METRICS_LOGGER: logger_state}

    def set_state(self, state: dict[str, Any]) -> None:
        self.history = state["history"]
        self.load_state_dict(state["arrays"])
        self.metrics.set_state(state[COMPONENT_METRICS_LOGGER])

    def set_weights(self, weights: dict[str, Any]) -> None:
        self.runner_pool.cancel_requests()
        self.learner_group.set_weights(weights)
        self.learner.weight_versions.record_reload()

    def get_checkpointable_components(self) -> list:
        return []

    def get_ctor_args_and_kwargs(self) -> tuple[tuple, dict[str, Any]]:
        """Include the dataset and the inputs, so that restoring reads no data file and trains no KGE model."""
        env_config = self.config.env_config | {"data": self.dataset, "inputs": self.inputs}
        return (self.config.get_state() | {"env_config": env_config},), {}

    def save_to_path(self, path: Any = None, **kwargs: Any) -> str:
        return super().save_to_path(_make_absolute(path, kwargs.get("filesystem")), **kwargs)

    def restore_from_path(self, path: Any, **kwargs: Any) -> None:
        super().restore_from_path(_make_absolute(path, kwargs.get("filesystem")), **kwargs)

    @classmethod
    def from_checkpoint(cls, path: Any, filesystem: Any = None, **kwargs: Any) -> Any:
        return super().from_checkpoint(_make_absolute(path, filesystem), filesystem, **kwargs)

    # Construction and the runners' life cycle.

    @classmethod
    def _copy_config(cls, config: CycDEConfig | dict[str, Any]) -> CycDEConfig:
        """Return `config` as an unfrozen object with its own `env_config`, without copying the data."""
        # `get_state` returns attributes, whereas `to_dict` renames some of them.
        if isinstance(config, dict) and "framework_str" not in config:
            return cls.get_default_config().update_from_dict(config)
        state: Any = config if isinstance(config, dict) else vars(config) | {"class": type(config), "_is_frozen": False}
        return CycDEConfig.from_state(state | {"algo_class": cls, "env_config": dict(state["env_config"])})

    def _set_up_metrics(self) -> None:
        """Also start the runners, and set the inputs. This is the last call of `setup` before `on_algorithm_init`."""
        super()._set_up_metrics()
        vars(self.config)["num_env_runners"] = self._runner_count  # The configuration is frozen by now.
        self.env_runner_group.add_workers(self._runner_count)
        self.learner: CycDELearner = next(iter(self.learner_group.foreach_learner(lambda learner: learner))).get()
        local_runner = self.env_runner_group.local_env_runner
        local_runner.set_inputs(self.inputs, self.learner.module[DEFAULT_MODULE_ID])
        self.learner.scale_entity_learning_rates(self.inputs.graph)
        actors = self.env_runner_group._worker_manager.actors()
        self.runner_pool = EnvRunnerPool(local_runner, actors, self._restart_runner, self.learner.weight_versions)

    def _restart_runner(self, worker_index: int) -> Any:
        """Start a runner with the failed one's `worker_index`, which also selects its placement group bundle."""
        actor = self.env_runner_group._make_worker(
            env_creator=self.env_creator,
            validate_env=None,
            worker_index=worker_index,
            num_workers=self.config.num_env_runners,
            recreated_worker=True,
            config=self.config,
        )
        self.env_runner_group._worker_manager.actors()[worker_index] = actor
        return actor

    def restore_env_runners(self, env_runner_group: Any) -> list[int]:
        """Report the runners that `EnvRunnerPool` has replaced, without RLlib's blocking health probe."""
        return self.runner_pool.pop_restored_indices() if env_runner_group is self.env_runner_group else []

    def cleanup(self) -> None:
        """Kill the runners. RLlib would ask each to stop, and block on one that has failed or has not started."""
        self.runner_pool.stop()

    def _setup_logdir(self) -> None:
        """Use a Tune trial's directory. Outside Tune, RLlib would leave an empty one in ~/ray_results for every run."""
        self._logdir = ""
        if self._storage:
            super()._setup_logdir()


def _make_absolute(path: Any, filesystem: Any) -> Any:
    """Make `path` absolute if it is a local path, because RLlib fails on a relative one."""
    if filesystem is None and isinstance(path, str | Path) and "://" not in str(path):
        return str(Path(path).absolute())
    return path
