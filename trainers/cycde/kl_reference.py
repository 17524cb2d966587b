"""The reference of the KL penalty: the policy at the last phase switch, and that phase's successful trajectories."""

import copy
from collections import deque

from kgrl.nn.policy import PathPolicy
from kgrl.trainers.cycde.trajectories import TrajectoryBatch

MAX_REPLAY_BATCHES = 16


class KLReference:
    def __init__(self) -> None:
        self.policy: PathPolicy | None = None
        self.replay_buffer: TrajectoryBatch | None = None
        self.recent_batches: deque[TrajectoryBatch] = deque(maxlen=MAX_REPLAY_BATCHES)
        """The successful trajectories of the latest batches in the last epoch of a phase."""

    def update_reference(self, policy: PathPolicy) -> None:
        """Freeze a copy of `policy` at a phase switch. A phase without a successful trajectory leaves no reference."""
        trajectories = TrajectoryBatch.concatenate(self.recent_batches)
        self.recent_batches.clear()
        self.set_reference(policy, trajectories if trajectories.size else None)

    def set_reference(self, policy: PathPolicy, replay_buffer: TrajectoryBatch | None) -> None:
        self.policy = copy.deepcopy(policy).requires_grad_(False) if replay_buffer else None
        self.replay_buffer = replay_buffer
