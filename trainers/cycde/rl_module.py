"""The path policy as an RLlib module."""

from typing import Any

import torch
from ray.rllib.core import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule

from kgrl.nn.policy import ModelDimensions, PathPolicy
from kgrl.recipe import ResolvedRecipe
from kgrl.trainers.cycde.objective import PolicyEvaluation


class CycDERLModule(TorchRLModule):
    """Wraps a `PathPolicy`. `model_config` has its "recipe" and "dimensions"."""

    def setup(self) -> None:
        config: Any = self.model_config
        self.policy = self.create_policy(config["recipe"], config["dimensions"])

    def create_policy(self, recipe: ResolvedRecipe, dimensions: ModelDimensions) -> PathPolicy:
        """Return the untrained policy. Override this method to train a subclass of `PathPolicy`."""
        return PathPolicy.from_config(recipe, dimensions)

    @torch.no_grad()
    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        """Return the log-probability of each action of the `HopBatch` in `batch[Columns.OBS]`."""
        hop = batch[Columns.OBS]
        output = self.policy(hop, batch.get(Columns.STATE_IN))
        log_prob_A = self.policy.compute_action_log_probs(output, hop.actions)
        return {Columns.ACTION_DIST_INPUTS: log_prob_A, Columns.STATE_OUT: output}

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        """Evaluate the policy in every state of the `TrainingBatch` in `batch[Columns.OBS]`."""
        return {"evaluation": PolicyEvaluation(self.policy, batch[Columns.OBS].hops)}
