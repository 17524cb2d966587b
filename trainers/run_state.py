"""The files of a training run: `MODEL.run` while it is unfinished, and `MODEL` once it is finished."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from kgrl import serialization
from kgrl.atomic_io import read_directory
from kgrl.data import Dataset
from kgrl.errors import KgrlError
from kgrl.model import Model
from kgrl.recipe import CPU_DEFAULTS, Recipe
from kgrl.trainers import checkpoint
from kgrl.trainers.metrics import EVENTS_FILE
from kgrl.trainers.stage import DivergenceError
from kgrl.trainers.warm_start import WarmStart

log = logging.getLogger(__name__)

_IDENTITY_FILE = "run.json"


class RunState:
    checkpoints: checkpoint.CheckpointStore
    """Exists within `acquire_directory`."""

    def __init__(
        self,
        output_directory: Path,
        dataset: Dataset,
        recipe: Recipe,
        minutes: float | None,
        overwrite: bool,
        warm_start: WarmStart | None = None,
    ) -> None:
        self.output_directory = output_directory
        self.dataset = dataset
        self.recipe = recipe
        self.minutes = minutes
        self.overwrite = overwrite
        self.warm_start = warm_start
        self.run_directory = serialization.get_run_directory(output_directory)
        self.elapsed_seconds = 0.0
        """The time that the run had used before it was resumed."""
        self.finished_model: Model | None = None
        """The model, if the resumed run had already saved it."""

    @contextmanager
    def acquire_directory(self, resume: bool, keep_on_failure: bool) -> Iterator[None]:
        """Lock the run directory, check that the run may start, or with `resume` that it may continue."""
        if not resume:
            serialization.check_output_directory(self.output_directory, self.overwrite)
        directory = self.run_directory
        settings = self.recipe.model_dump() | {"--minutes": self.minutes}
        digests = {"the starting weights": self.warm_start.digest if self.warm_start else ""}
        with checkpoint.lock_checkpoints(directory, self.dataset, settings, digests) as self.checkpoints:
            if not resume:  # Another run may have saved its model and released the lock since the first check.
                serialization.check_output_directory(self.output_directory, self.overwrite)
            if resume:
                self._prepare_resume()
            elif self.checkpoints.list_files() and not self.overwrite:
                raise KgrlError(
                    f"{directory} holds an unfinished run. Continue it with --resume, or start again with --overwrite."
                )
            else:
                self._delete_run_files()
            try:
                yield
            except BaseException as error:
                if not keep_on_failure or not self.checkpoints.list_files():
                    self._delete_run_files()
                elif isinstance(error, DivergenceError):
                    error.add_note(f"The last good state is kept in {directory}; --overwrite discards it.")
                else:
                    error.add_note(f"The run is kept in {directory}. Repeat the command with --resume to continue.")
                raise
            self._delete_run_files()

    def save_model(self, bundle: serialization.ModelBundle) -> Model:
        events = (self.run_directory / EVENTS_FILE).read_bytes()
        run_files = {_IDENTITY_FILE: json.dumps(self.checkpoints.identity).encode(), EVENTS_FILE: events}
        model = Model(replace(bundle, training_files=bundle.training_files | run_files))
        model.save(self.output_directory, self.overwrite)
        return model

    def _read_finished_model(self) -> serialization.ModelBundle | None:
        """Return the model in `output_directory` if it records the identity of the run that saved it, or else None."""
        if not read_directory(self.output_directory, lambda path: (path / "training" / _IDENTITY_FILE).is_file()):
            return None
        bundle = serialization.load_bundle(self.output_directory)
        return bundle if _IDENTITY_FILE in bundle.training_files else None

    def _prepare_resume(self) -> None:
        saved_metadata = self.checkpoints.read_metadata()
        bundle = None if self.overwrite else self._read_finished_model()
        if bundle is not None:
            identity = json.loads(bundle.training_files[_IDENTITY_FILE])
            settings = self.recipe.model_dump() | identity["settings"]  # An older model lacks the newer settings.
            for name, value in CPU_DEFAULTS.items():  # In an older model these were constants instead of "auto".
                if (settings[name], getattr(self.recipe, name)) == (value, "auto"):
                    settings[name] = "auto"
            checkpoint.check_resume_compatibility(
                identity | {"settings": settings}, self.checkpoints.identity, self.output_directory
            )
            if any(metadata["identity"] != identity for metadata in saved_metadata):
                raise KgrlError(f"{self.run_directory} holds another unfinished run. Repeat its command with --resume.")
            log.info(f"{self.output_directory} is already finished.")
            self.finished_model = Model(bundle)
            return
        serialization.check_output_directory(self.output_directory, self.overwrite)
        if not saved_metadata:
            log.info("There is no checkpoint to resume from, so training starts at the beginning.")
            return
        self.checkpoints.check_resumable()
        self.elapsed_seconds = max(metadata["elapsed"] for metadata in saved_metadata)
        epochs = [
            metrics["epoch"] for metadata in saved_metadata for metrics in metadata["history"] if "epoch" in metrics
        ]
        log.info(f"Resuming after epoch {max(epochs)} of {self.recipe.epochs}." if epochs else "Resuming.")

    def _delete_run_files(self) -> None:
        self.checkpoints.delete_files()
        (self.run_directory / EVENTS_FILE).unlink(missing_ok=True)
