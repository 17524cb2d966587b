"""A trial of a search, and its checkpoint in Tune's experiment directory, from which `--resume` rebuilds it.

`Tuner.restore` is not used. It unpickles the directory, keeps the first `num_samples`, reads a file that Tune writes
periodically and not atomically, and restores only checkpoints that the workers wrote to shared storage.
"""

import re
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from ray import tune
from ray.exceptions import RayTaskError
from ray.tune.experiment import Trial as TuneTrial

from kgrl.atomic_io import remove_partial_files, wrap_write_errors
from kgrl.errors import KgrlError
from kgrl.trainers.checkpoint import read_checkpoint, write_checkpoint
from kgrl.trainers.stage import History, StageState

EXPERIMENT_NAME = "tune"
CHECKPOINT_NAME = "checkpoint.safetensors"
MAX_NAME_LENGTH = 120
MAX_RESTARTS = 2
"""A trial whose process or node is lost restarts from its checkpoint this many times."""
TrialStatus = Literal["finished", "stopped early", "failed"]


@dataclass(frozen=True)
class Trial:
    """A trial that has ended."""

    number: int
    settings: dict[str, Any]
    scores: list[float]
    """The validation MRR at each rung that the trial reached."""
    status: TrialStatus
    error: str = ""


@dataclass
class TrialProgress:
    """The JSON part of a trial's checkpoint. The other part is the policy's state."""

    iteration: int = 0
    scores: list[float] = field(default_factory=list)
    base_model_scores: dict[str, float] = field(default_factory=dict)
    history: History = field(default_factory=list)
    pbt_schedule: list[dict[str, Any]] = field(default_factory=list)
    """The recipe's setting of that name: what this trial's ancestors ran."""
    last_segment: dict[str, Any] | None = None
    """At a rung, the entry that a clone of this trial appends to its `pbt_schedule`. Otherwise None."""


class SearchTrial(TuneTrial):
    """The driver writes the checkpoint and sends it to the worker, so that a cluster needs no shared storage."""

    # Tune declares these as optional, or as None.
    storage: Any
    run_metadata: Any
    relative_logdir: Any
    custom_trial_name: Any

    def __init__(self, number: int, name: str, settings: dict[str, Any], **options: Any) -> None:
        options |= {"trial_id": f"{number:02}", "evaluated_params": settings, "max_failures": MAX_RESTARTS}
        super().__init__(config=settings, **options)
        self.number = number
        self.custom_trial_name = name
        self.relative_logdir = name
        self.storage.trial_dir_name = name
        self.checkpoint_path = Path(self.storage.trial_fs_path, CHECKPOINT_NAME)
        self.progress = TrialProgress()
        self.outcome: TrialStatus | None = None
        self.failure = ""
        self.is_process_lost = False

    def __getstate__(self) -> dict[str, Any]:
        """Leave out `progress`, so that Tune's experiment state can be read without kgrl."""
        return {name: value for name, value in super().__getstate__().items() if name != "progress"}

    @classmethod
    def from_checkpoint(cls, path: Path, **options: Any) -> SearchTrial:
        _, metadata = read_checkpoint(path)
        trial = cls(metadata["number"], path.parent.name, metadata["settings"], **options)
        trial.progress = TrialProgress(**metadata["progress"])
        trial.outcome = metadata["outcome"]
        trial.failure = metadata["failure"]
        trial.update_last_result(metadata["result"])
        remove_partial_files(path.parent)
        if trial.outcome == "failed":
            trial.set_status(cls.ERROR)
            trial.run_metadata.error_filename = "error.txt"
        elif trial.outcome:
            trial.set_status(cls.TERMINATED)
        else:  # Tune's loggers append to the files in its staging directory, which it then copies back.
            staging_path = trial.storage.trial_driver_staging_path
            shutil.copytree(path.parent, staging_path, ignore=shutil.ignore_patterns(path.name), dirs_exist_ok=True)
        return trial

    def save_checkpoint(self, policy_state: StageState, result: dict[str, Any] | None = None) -> None:
        """Write `progress`, `outcome`, `policy_state` and Tune's `result`, by default the last one, atomically."""
        metadata = {
            "number": self.number,
            "settings": self.config,
            "progress": asdict(self.progress),
            "outcome": self.outcome,
            "failure": self.failure,
            "result": (result or self.run_metadata.last_result) | {"config": self.config},
        }
        with wrap_write_errors(self.checkpoint_path):
            self.checkpoint_path.parent.mkdir(exist_ok=True)
        write_checkpoint(self.checkpoint_path, policy_state, metadata)

    def load_policy_state(self) -> StageState:
        return read_checkpoint(self.checkpoint_path)[0]

    def handle_error(self, exc: Any = None) -> None:
        super().handle_error(exc)
        self.is_process_lost = not isinstance(exc, RayTaskError | tune.TuneError)
        cause = getattr(exc, "cause", exc)
        self.failure = str(cause) if isinstance(cause, KgrlError) else repr(cause)
        if self.is_process_lost:
            self.failure = "Its process was lost."

    def should_recover(self) -> bool:
        """Restart only after a lost process. An exception, such as divergence, would recur."""
        return self.is_process_lost and super().should_recover()

    def to_record(self) -> Trial:
        assert self.outcome
        error = self.failure if self.outcome == "failed" else ""
        return Trial(self.number, dict(self.config), self.progress.scores, self.outcome, error)


def list_trial_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoint of each trial of the search in `directory`."""
    return sorted(directory.glob(f"{EXPERIMENT_NAME}/trial-*/{CHECKPOINT_NAME}"))


def format_trial_name(number: int, settings: dict[str, Any]) -> str:
    """Return a name such as "trial-03,cycle_length=4,kl_weight=0.0123", which is also a valid directory name."""
    pairs = [f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}" for key, value in settings.items()]
    name = ",".join([f"trial-{number:02}", *pairs])
    return re.sub(r"[^A-Za-z0-9.,=+-]", "_", name)[:MAX_NAME_LENGTH]
