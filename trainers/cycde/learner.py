"""The RLlib learner, which takes one optimizer step for each ready batch, without synchronizing with its device."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID, Columns
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from torch import Tensor

from kgrl.graph.csr import Graph
from kgrl.nn.policy import PathPolicy
from kgrl.nn.sparse_embedding import RowAdagrad
from kgrl.nn.tensor_utils import ArrayDict, to_arrays, to_tensors
from kgrl.nn.training_loop import MAX_GRADIENT_NORM, WARMUP_STEPS, get_optimizer_states, load_optimizer_states
from kgrl.recipe import ResolvedRecipe
from kgrl.trainers.cycde import objective
from kgrl.trainers.cycde.kl_reference import KLReference
from kgrl.trainers.cycde.schedule import EpochSpec
from kgrl.trainers.cycde.training_batch import ReadyBatch
from kgrl.trainers.cycde.trajectories import TrajectoryBatch
from kgrl.trainers.cycde.weight_sync import WeightVersionTracker, get_dense_parameters
from kgrl.trainers.stage import DivergenceError


class CycDELearner(TorchLearner):
    config: Any
    module: Any
    _device: Any

    def build(self) -> None:
        self.recipe: ResolvedRecipe = self.config.model_config["recipe"]
        super().build()
        self.kl_reference = KLReference()
        self.weight_versions = WeightVersionTracker(self.policy)
        self.step_count = 0

    @property
    def policy(self) -> PathPolicy:
        return self.module[DEFAULT_MODULE_ID].policy

    def scale_entity_learning_rates(self, graph: Graph) -> None:
        """Slow down low-degree entities, whose embeddings would memorize their few facts and defeat edge masking."""
        degree_N = np.diff(graph.offsets).clip(min=1)
        lr_scale_N = 1 / (1 + (self.recipe.rare_entity_edges / degree_N) ** 2)
        self.entity_optimizer.lr_scale[:-1] = torch.from_numpy(lr_scale_N)

    def get_replay_buffer(self, epoch_spec: EpochSpec) -> TrajectoryBatch | None:
        """Return the trajectories that the KL penalty samples from, or None if it does not apply to `epoch_spec`."""
        is_kl_epoch = epoch_spec.phase == "seq2seq" or epoch_spec.index_in_phase < self.recipe.kl_rl_epochs
        return self.kl_reference.replay_buffer if is_kl_epoch and self.recipe.kl_weight else None

    def begin_epoch(self, epoch_spec: EpochSpec) -> None:
        self.epoch_spec = epoch_spec
        self.reference_policy = self.kl_reference.policy if self.get_replay_buffer(epoch_spec) else None
        self.metric_sums: dict[str, Any] = defaultdict(float)
        self.metric_counts: Counter[str] = Counter()

    def update_policy(self, batch: ReadyBatch) -> None:
        """Take one optimizer step. A batch without tensors only counts as a step."""
        self.step_count += 1
        if self.epoch_spec.ends_phase:
            self.kl_reference.recent_batches.append(batch.hits)
        if batch.tensors:
            self._record_metrics(**batch.metrics)
            # The public `update` adds minibatching and step counters, which cost 3% and are unused.
            self._update({DEFAULT_MODULE_ID: {Columns.OBS: batch.tensors.to(self._device)}})

    def end_epoch(self) -> dict[str, float]:
        """Return the means of the epoch's metrics, and update the KL reference if the phase ends."""
        metrics = {name: float(total) / self.metric_counts[name] for name, total in self.metric_sums.items()}
        weights = torch.nn.utils.parameters_to_vector(self.policy.parameters())
        if not (np.isfinite(list(metrics.values())).all() and weights.isfinite().all()):
            raise DivergenceError
        if self.epoch_spec.ends_phase:
            self.kl_reference.update_reference(self.policy)
        return metrics

    def _record_metrics(self, **values: Tensor | float) -> None:
        """Add `values` to the epoch's sums. Those of tensors stay on the device until `end_epoch`."""
        self.metric_counts.update(values.keys())
        for name, value in values.items():
            self.metric_sums[name] += value

    def compute_loss_for_module(self, *, batch: dict[str, Any], fwd_out: dict[str, Any], **_: Any) -> Tensor:
        """Return the loss of the phase, plus γ times the KL penalty where that applies (CycDE Eq. 25-26)."""
        training_batch = batch[Columns.OBS]
        loss = objective.compute_loss(fwd_out["evaluation"], training_batch, self.recipe)
        self._record_metrics(**{f"{training_batch.phase}_loss": loss.detach()})
        if self.reference_policy:
            kl_penalty = objective.compute_kl_penalty(self.policy, self.reference_policy, training_batch.replay)
            self._record_metrics(kl=kl_penalty.detach())
            loss = loss + self.recipe.kl_weight * kl_penalty
        return loss

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        self.dense_parameters = get_dense_parameters(self.policy)
        self.entity_optimizer = RowAdagrad(self.policy.entities, self.recipe.entity_learning_rate)
        self.optimizers: dict[str, torch.optim.Optimizer] = {
            "shared": torch.optim.AdamW(self.dense_parameters, betas=(0.9, 0.98), fused=True),
            "entities": self.entity_optimizer,
        }
        for name, optimizer in self.optimizers.items():
            parameters = optimizer.param_groups[0]["params"]
            self.register_optimizer(module_id=module_id, optimizer_name=name, optimizer=optimizer, params=parameters)

    def postprocess_gradients(self, gradients_dict: Any) -> Any:
        gradient_norm = torch.nn.utils.clip_grad_norm_(self.dense_parameters, MAX_GRADIENT_NORM)
        self._record_metrics(gradient_norm=gradient_norm)
        return gradients_dict

    def apply_gradients(self, gradients_dict: Any) -> None:
        """Step the optimizers. RLlib's version first copies every gradient back, including the entity embedding's."""
        lr_factor = self.epoch_spec.lr_factor * min(1, self.step_count / WARMUP_STEPS)
        self.weight_versions.record_update()
        base_lrs = self.recipe.learning_rate, self.recipe.entity_learning_rate
        for optimizer, base_lr in zip(self.optimizers.values(), base_lrs, strict=True):
            optimizer.param_groups[0]["lr"] = base_lr * lr_factor
            optimizer.step()

    def _make_module(self) -> Any:
        self._device = torch.device(self.config.get_device())
        module: Any = super()._make_module()
        module[DEFAULT_MODULE_ID].to(self._device)
        return module

    def state_dict(self) -> dict[str, ArrayDict]:
        """Return the state that the next epoch depends on. RNG state is not needed: `step_count` seeds each batch."""
        state = {"policy": to_arrays(self.policy.state_dict()), "learner": {"step_count": np.array(self.step_count)}}
        state |= get_optimizer_states(self.optimizers)
        if self.kl_reference.policy and self.kl_reference.replay_buffer:
            state["reference_policy"] = to_arrays(self.kl_reference.policy.state_dict())
            state["replay"] = self.kl_reference.replay_buffer._asdict()
        return state

    def load_state_dict(self, state: dict[str, ArrayDict]) -> None:
        self.kl_reference = KLReference()
        if "reference_policy" in state:
            self.policy.load_state_dict(to_tensors(state["reference_policy"]))
            self.kl_reference.set_reference(self.policy, TrajectoryBatch(**state["replay"]))
        self.policy.load_state_dict(to_tensors(state["policy"]))
        self.weight_versions.record_reload()
        self.step_count = int(state["learner"]["step_count"].item())
        load_optimizer_states(self.optimizers, state)
