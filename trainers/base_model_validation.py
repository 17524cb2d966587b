"""Rejects a base model whose names would overwrite another stage, component or result."""

from collections.abc import Iterable

from kgrl.base_models import registry
from kgrl.base_models.policy import ENCODINGS_COMPONENT
from kgrl.inference.predictor import FEW_SHOT_PREFIX
from kgrl.ranking.head import HEAD_COMPONENTS

RESERVED_COMPONENTS = (
    *("relation_text", "text", "meta_learner", "rules", "cardinality", "edge_masking", "untrained", "marks"),
    ENCODINGS_COMPONENT,
    *HEAD_COMPONENTS,
    *(FEW_SHOT_PREFIX + name for name in HEAD_COMPONENTS),
)
"""The components that are in no base model's `component_names`."""
RESERVED_RANKING_NAMES = ("support", "examples")
"""The name and the report key of the support-set score, which `evaluate` lists with the base models."""


def validate_base_models(stage_names: Iterable[str]) -> None:
    """Raise a ValueError if a name in `BASE_MODELS` is reserved or used twice. `stage_names` lists every stage."""
    ranking_names = list(RESERVED_RANKING_NAMES)
    component_names = list(RESERVED_COMPONENTS)
    for model in registry.BASE_MODELS:
        ranking_names += {model.name, model.report_key or model.name}
        component_names += model.component_names
    _check_unique(ranking_names, "`name` or `report_key`")
    _check_unique(list(stage_names), "stage `name`")
    _check_unique(component_names, "`component_names` entry")
    registry.build_feature_schema()  # Raises for a duplicate feature column.


def _check_unique(names: list[str], attribute: str) -> None:
    if duplicates := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(
            f"A base model in BASE_MODELS has a {attribute} that is reserved or already used: {', '.join(duplicates)}. "
            'Rename it; "Adding a base model" in docs/architecture.md lists the reserved names.'
        )
