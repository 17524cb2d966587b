"""The list of base models, and the operations on a whole model that loop over it."""

import numpy as np

from kgrl.base_models.gnn import GNNBaseModel
from kgrl.base_models.kge import KGEBaseModel
from kgrl.base_models.policy import PolicyBaseModel
from kgrl.base_models.protocol import BaseModel, ComponentStates
from kgrl.base_models.text import TextBaseModel
from kgrl.graph.csr import Graph
from kgrl.nn.policy import ModelDimensions
from kgrl.nn.reindexing import NO_EMBEDDING
from kgrl.ranking.features import COUNT_COLUMNS, FeatureSchema
from kgrl.ranking.type_features import TYPE_COLUMNS
from kgrl.recipe import Recipe, ResolvedRecipe

BASE_MODELS: list[type[BaseModel]] = [
    PolicyBaseModel,
    GNNBaseModel,
    KGEBaseModel,
    TextBaseModel,
]
"""In the order of their feature columns. A saved model records its own columns, so a new entry does not affect it."""


def list_enabled_models(recipe: Recipe, schema: FeatureSchema) -> list[type[BaseModel]]:
    """Return the base models of a model that was trained with `recipe` and `schema`."""
    return [model for model in BASE_MODELS if model.name in schema.base_models and model.is_enabled(recipe)]


def list_present_models(components: ComponentStates) -> list[type[BaseModel]]:
    """Return the base models whose weights are in `components`."""
    return [model for model in BASE_MODELS if components.get(model.component_names[0])]


def build_feature_schema(has_types: bool = False) -> FeatureSchema:
    """Return the columns for a new model: the standard features, then those from the graph, text and entity types."""
    names = tuple(model.name for model in BASE_MODELS)
    columns = [*names, *(f"{name}_rank" for name in names)]
    columns += [column for model in BASE_MODELS if not model.uses_text for column in model.feature_columns]
    columns += COUNT_COLUMNS
    columns += [column for model in BASE_MODELS if model.uses_text for column in model.feature_columns]
    if has_types:
        columns += TYPE_COLUMNS
    if duplicates := sorted({column for column in columns if columns.count(column) > 1}):
        raise ValueError(f"BASE_MODELS defines these feature columns more than once: {', '.join(duplicates)}")
    return FeatureSchema(names, tuple(columns))


def get_report_key(name: str) -> str:
    """Return the key under "alone" in the result of `evaluate` for the base model `name`."""
    return next((model.report_key for model in BASE_MODELS if model.name == name and model.report_key), name)


def reindex_entities(components: ComponentStates, row_N: np.ndarray) -> ComponentStates:
    """Return `components` with the old row `row_N[i]` of each entity table, or `NO_EMBEDDING`, for entity `i`."""
    for model in list_present_models(components):
        components = components | model.reindex_entities(components, row_N)
    return components


def update_caches(
    recipe: ResolvedRecipe,
    dimensions: ModelDimensions,
    components: ComponentStates,
    graph: Graph,
    stale_entities: np.ndarray | None = None,
) -> ComponentStates:
    """Return `components` with each base model's derived components up to date for `graph`."""
    for model in list_present_models(components):
        components = components | model.update_cache(recipe, dimensions, components, graph, stale_entities)
    return components


def select_warm_start_components(components: ComponentStates, is_trained_N: np.ndarray) -> ComponentStates:
    """Return each base model's weights, with zeros in the rows that `add` may have fitted: those not `is_trained_N`.

    Those rows have seen facts that the new run may hold out.
    """
    row_N = np.where(is_trained_N, np.arange(len(is_trained_N)), NO_EMBEDDING)
    selected = {}
    for model in list_present_models(components):
        name = model.component_names[0]
        selected[name] = (model.reindex_entities(components, row_N) if model.entity_tables else components)[name]
    return selected
