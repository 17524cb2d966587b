"""Pins `text_model` to one revision for a whole run or search."""

from kgrl.base_models.protocol import ComponentStates
from kgrl.nn.text_model import Snapshot, resolve_text_model
from kgrl.recipe import Recipe


class TextRevisions:
    """Resolves each `text_model` once."""

    def __init__(self) -> None:
        self._snapshots: dict[str, Snapshot] = {}
        """By `text_model`, both as given and as pinned."""

    def pin_revision(self, recipe: Recipe, initial_states: ComponentStates) -> Recipe:
        """Return `recipe` with the revision in `text_model`. A warm start that encodes no text needs no text model."""
        encodes_entities = recipe.text and recipe.text_encoder == "pretrained" and "text" not in initial_states
        if recipe.text_model.lower() == "none" or ("policy" in initial_states and not encodes_entities):
            return recipe
        if recipe.text_model not in self._snapshots:
            snapshot = resolve_text_model(recipe.text_model)
            self._snapshots[recipe.text_model] = self._snapshots[snapshot.pinned_name] = snapshot
        return recipe.with_overrides({"text_model": self._snapshots[recipe.text_model].pinned_name})

    def restore_revision(self, text_model: str, pinned_name: str) -> None:
        """Make `text_model` resolve to `pinned_name`, the revision with which a resumed run began."""
        if pinned_name != text_model:
            snapshot = self._snapshots.get(pinned_name) or resolve_text_model(pinned_name)
            self._snapshots[text_model] = self._snapshots[pinned_name] = snapshot

    def get_source(self, text_model: str) -> str:
        """Return the directory of `text_model` if it is pinned."""
        snapshot = self._snapshots.get(text_model)
        return str(snapshot.directory) if snapshot else text_model
