"""The configuration of CycDE: the recipe's settings, in RLlib's builder interface."""

from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, Self

from ray.rllib.algorithms import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils import force_list

from kgrl.errors import KgrlError, format_suggestion
from kgrl.recipe import Recipe
from kgrl.trainers.cycde.env_runner import CycDEEnvRunner
from kgrl.trainers.cycde.learner import CycDELearner
from kgrl.trainers.cycde.rl_module import CycDERLModule
from kgrl.trainers.training_inputs import TrainingInputs

ENV_ID = "kgrl/KGWalk-v0"
ENV_CONFIG_KEYS = ("data", "inputs", "reward_function")
ValidationEpochs = Literal["all", "schedule"] | Collection[int]
"""Every epoch, the last epoch of each phase and cycle, or the given zero-based epochs."""

_UNSUPPORTED_OPTIONS = {
    "num_learners": "the learner runs in the algorithm's process",
    "evaluation_num_env_runners": "evaluation is a beam search in the algorithm's process",
    "evaluation_parallel_to_training": "evaluation uses the learner's own policy",
    "min_time_s_per_iteration": "an iteration is one epoch",
    "min_sample_timesteps_per_iteration": "an iteration is one epoch",
    "min_train_timesteps_per_iteration": "an iteration is one epoch",
}
_EPISODE_CALLBACKS = ("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end")


class CycDEConfig(AlgorithmConfig):
    """Each recipe setting given to `training` is an attribute, so Tune varies and reports it under its own name.

    `env_config` has "data", which is anything that `kgrl.read` accepts, or else "inputs", which are prepared
    `TrainingInputs` with their own recipe. An optional "reward_function" replaces the default reward.
    """

    def __init__(self, algo_class: type | None = None) -> None:
        # The algorithm's module imports this one, so the default class is looked up in the package's lazy exports.
        super().__init__(algo_class or import_module("kgrl.trainers").CycDE)
        self.base_recipe = Recipe.load()
        self.device: str | None = None
        self.validation_epochs: ValidationEpochs = "all"
        self.environment(ENV_ID)
        self.env_runners(
            env_runner_cls=CycDEEnvRunner,
            num_cpus_per_env_runner=0,  # An idle algorithm must not block Tune. A trial reserves one for each runner.
            broadcast_env_runner_states=False,
            merge_env_runner_states=False,
        )
        self.fault_tolerance(restart_failed_env_runners=False)  # `EnvRunnerPool` replaces them.
        self.debugging(log_sys_usage=False, log_level="ERROR")

    @classmethod
    def from_inputs(
        cls,
        inputs: TrainingInputs,
        num_runners: int = 0,
        device: str = "cpu",
        validation_epochs: ValidationEpochs = "schedule",
    ) -> Self:
        """Return the configuration with which kgrl's pipeline and tuner train on `inputs`."""
        config = cls().environment(env_config={"inputs": inputs})
        config.env_runners(num_env_runners=num_runners, num_cpus_per_env_runner=1)
        return config.resources(device=device).evaluation(validation_epochs=validation_epochs)

    def environment(self, *args: Any, **kwargs: Any) -> Self:
        """Also make a path in "data" absolute, because a Tune trial has another working directory."""
        super().environment(*args, **kwargs)
        data = self.env_config.get("data")
        if isinstance(data, str | Path) and Path(data).exists():
            self.env_config["data"] = str(Path(data).absolute())
        return self

    def training(
        self, *, recipe: str | Path | Recipe | None = None, learner_class: type | None = None, **settings: Any
    ) -> Self:
        """Select the base `recipe` and override its `settings`, whose values may be Tune search spaces.

        RLlib's own training options, such as `lr` and `gamma`, would have no effect and are refused.
        """
        for name in settings.keys() - Recipe.model_fields.keys():
            suggestion = format_suggestion(name, list(Recipe.model_fields))
            raise KgrlError(f'No setting "{name}".{suggestion} CycDEConfig.training() takes the keys of a recipe.')
        if recipe is not None:
            self.base_recipe = Recipe.load(recipe)
        if learner_class is not None:
            super().training(learner_class=learner_class)
        for name, value in settings.items():
            setattr(self, name, value)
        return self

    def resources(self, *, device: str | None = None, **kwargs: Any) -> Self:
        """Also set the learner's torch `device`. The default is "cuda" with `num_gpus_per_learner`, and else "cpu"."""
        if device is not None:
            self.device = device
        return super().resources(**kwargs)

    def evaluation(self, *, validation_epochs: ValidationEpochs | None = None, **kwargs: Any) -> Self:
        """Also set `validation_epochs`, after which the result has "valid_mrr" and the best policy is selected."""
        if validation_epochs is not None:
            self.validation_epochs = validation_epochs
        return super().evaluation(**kwargs)

    def update_from_dict(self, config_dict: dict[str, Any]) -> Self:
        """Skip the old API stack's options, which `to_dict` includes and RLlib would pass to `training`."""
        skipped_keys = ("model", "optimizer", "replay_buffer_config")
        return super().update_from_dict({key: value for key, value in config_dict.items() if key not in skipped_keys})

    def validate(self) -> None:
        """Refuse what CycDE cannot use. RLlib's own checks only log advice about options that it does not read."""
        if self.env != ENV_ID:
            raise KgrlError(f'CycDE trains on the environment "{ENV_ID}", not on {self.env!r}.')
        for key in self.env_config.keys() - ENV_CONFIG_KEYS:
            raise KgrlError(f'env_config has "{key}". It takes {ENV_CONFIG_KEYS}; give settings to training().')
        if self.get_recipe().pbt_schedule:
            raise KgrlError("CycDE does not replay pbt_schedule; `kgrl train` does. Pass training(pbt_schedule=()).")
        reward_function = self.env_config.get("reward_function")
        if reward_function is not None and not callable(reward_function):
            raise KgrlError('env_config["reward_function"] must be a function from FinishedWalks to their rewards.')
        if isinstance(self.validation_epochs, str) and self.validation_epochs not in ("all", "schedule"):
            raise KgrlError(f'validation_epochs is "{self.validation_epochs}". Give "all", "schedule" or indices.')
        for name, reason in _UNSUPPORTED_OPTIONS.items():
            if self[name]:
                raise KgrlError(f"CycDE does not support {name}={self[name]}: {reason}.")
        if not self.create_local_env_runner:
            raise KgrlError("CycDE requires create_local_env_runner: that runner samples a failed runner's batches.")
        for name in filter(self.has_callback, _EPISODE_CALLBACKS):
            raise KgrlError(f"CycDE samples batches, not episodes, so {name} is never called. Use on_sample_end.")

    def validate_data(self) -> None:
        """Check that `env_config` has data or inputs. The algorithm's own copy, which RLlib validates, has neither."""
        if self.env_config.get("data") is not None:
            return
        if "inputs" not in self.env_config:
            raise KgrlError(f'CycDE has no data. Call environment("{ENV_ID}", env_config={{"data": DATA}}).')
        if self._get_settings() or self.base_recipe != Recipe.load():
            raise KgrlError('env_config["inputs"] has its own recipe, which training() cannot change.')

    def get_recipe(self) -> Recipe:
        """Return the base recipe with the settings given to `training`."""
        return self.base_recipe.with_overrides(self._get_settings())

    def get_device(self) -> str:
        return self.device or ("cuda" if self.num_gpus_per_learner else "cpu")

    def has_callback(self, name: str) -> bool:
        """Return whether a function or a callback class was given for the RLlib callback `name`."""
        default_method = getattr(RLlibCallback, name)
        methods = [getattr(cls, name, default_method) for cls in force_list(self.callbacks_class)]
        return bool(self[f"callbacks_{name}"]) or any(method is not default_method for method in methods)

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(CycDERLModule)

    def get_default_learner_class(self) -> type[CycDELearner]:
        return CycDELearner

    def _get_settings(self) -> dict[str, Any]:
        """Return the settings that override the base recipe. `seed` is also RLlib's option, and None until set."""
        return {name: value for name, value in vars(self).items() if name in Recipe.model_fields and value is not None}
