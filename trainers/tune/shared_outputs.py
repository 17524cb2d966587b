"""The stage outputs that trials share if they agree on the stage's settings."""

from collections.abc import Iterable, Mapping

import ray

from kgrl.recipe import ResolvedRecipe
from kgrl.trainers.checkpoint import CheckpointStore
from kgrl.trainers.pipeline import BASE_MODEL_GROUP, list_stages
from kgrl.trainers.stage import StageOutput
from kgrl.trainers.transfer import Payload


class SharedOutputs:
    """Keeps outputs in Ray's object store, and the base models that trials fit also in `checkpoints`."""

    def __init__(self, checkpoints: CheckpointStore) -> None:
        self.checkpoints = checkpoints
        self._references: dict[str, ray.ObjectRef] = {}

    def add_outputs(self, recipe: ResolvedRecipe, outputs: Mapping[str, StageOutput], save: bool = False) -> None:
        """Share those `outputs` of `recipe` that are new. With `save`, also write the base models among them."""
        for spec in list_stages():
            if spec.name not in outputs or (key := spec.compute_cache_key(recipe)) in self._references:
                continue
            output = outputs[spec.name]
            self._references[key] = ray.put(Payload(output))
            if save and spec.group == BASE_MODEL_GROUP:
                fields = {"settings": output.settings, "history": output.history, "is_saved": output.is_saved}
                self.checkpoints.save_state(key, output.components, {"output": fields})

    def find_outputs(self, recipe: ResolvedRecipe) -> dict[str, ray.ObjectRef]:
        """Return a reference to each output that `recipe` can use, by the name of its stage."""
        references = {}
        for spec in list_stages():
            key = spec.compute_cache_key(recipe)
            if key not in self._references and (checkpoint := self.checkpoints.load_state(key)):
                components, metadata = checkpoint
                self._references[key] = ray.put(Payload(StageOutput(components, **metadata["output"])))
            if key in self._references:
                references[spec.name] = self._references[key]
        return references


def fetch_outputs(references: Mapping[str, ray.ObjectRef], names: Iterable[str] = ()) -> dict[str, StageOutput]:
    """Return the outputs in `references`: those of the stages `names`, or by default all."""
    return {name: ray.get(references[name]) for name in names or references if name in references}
