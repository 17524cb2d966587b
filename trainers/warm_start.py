"""The weights of an existing model from which training starts."""

import hashlib
from typing import NamedTuple

import numpy as np

from kgrl.base_models.registry import select_warm_start_components
from kgrl.data.fact_keys import pack_facts
from kgrl.graph.targets import TargetRelations
from kgrl.nn.tensor_utils import ArrayDict
from kgrl.serialization import ModelBundle

OTHER_COMPONENTS = ("meta_learner", "text", "untrained", "marks")
"""The components that a warm start reads, besides those of the base models."""


class WarmStart(NamedTuple):
    states: dict[str, ArrayDict]
    """The base models' components, and those in `OTHER_COMPONENTS` that the model has."""
    is_untrained_F: np.ndarray
    """Which training facts no component was trained on."""
    is_independent_F: np.ndarray
    """Which training facts kgrl did not suggest."""
    targets: TargetRelations
    """Those that the model was trained for."""

    @classmethod
    def from_bundle(cls, bundle: ModelBundle) -> WarmStart:
        train_facts = bundle.dataset.train
        key_F = pack_facts(train_facts)
        is_untrained_F = np.isin(key_F, pack_facts(bundle.components["untrained"]["facts"]))
        is_trained_N = np.isin(np.arange(bundle.dimensions.entities), train_facts[~is_untrained_F, ::2])
        states = select_warm_start_components(bundle.components, is_trained_N)
        states |= {name: state for name, state in bundle.components.items() if name in OTHER_COMPONENTS}
        is_independent_F = ~np.isin(key_F, bundle.dataset.provenance.suggested_keys)
        return cls(states, is_untrained_F, is_independent_F, TargetRelations.from_recipe(bundle.recipe, bundle.dataset))

    @property
    def eligible_F(self) -> np.ndarray:
        """Which training facts may be held out."""
        return self.is_untrained_F & self.is_independent_F

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.states["policy"]["relations"].tobytes()).hexdigest()[:16]
