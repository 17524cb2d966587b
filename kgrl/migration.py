"""Migrates a saved model from an older format in memory, one format at a time.

To change the format, increment `serialization.FORMAT` and add a step to `MIGRATIONS`. A step spells out every name
instead of importing it, so that later renames cannot change its meaning.

A new base model or feature column needs no step, because a model records its columns in `manifest["features"]`.
Nor does a new setting: a saved recipe that lacks it gets the default recipe's value. If older models need
another value, a step sets it in `manifest["recipe"]`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kgrl.base_models.protocol import ComponentStates

Manifest = dict[str, Any]


class StoredModel(NamedTuple):
    """The decoded files of a model directory, which each step modifies in place."""

    manifest: Manifest
    components: ComponentStates
    tables: dict[str, pa.Table]
    """The Parquet files by stem, except those of facts."""
    facts: dict[str, np.ndarray]


_FORMAT_2_COMPONENT_NAMES = {
    "walker": "policy",
    "scorer": "kge",
    "surveyor": "gnn",
    "guide": "relation_prior",
    "room": "cardinality",
    "hiding": "edge_masking",
    "judge": "reranker",
    "reader": "meta_learner",
    "matcher": "text_scorer",
    "unlearned": "untrained",
    "taught_judge": "few_shot_reranker",
    "taught_plausibility": "few_shot_plausibility",
    "taught_calibration": "few_shot_calibration",
}
_FORMAT_2_MLP_KEYS = {
    "spread_F": "std_F",
    "hidden": "hidden_weight",
    "bias": "hidden_bias",
    "by_relation": "relation_bias",
    "out": "output_weight",
    "linear": "skip_weight",
}
_FORMAT_2_KEYS = {
    "gnn": {
        "at_source": "source_embedding",
        "everywhere": "query_embedding",
        "profile": "relation_count_embedding",
        "gate_asked": "gate_query",
        "gate_crossed": "gate_key",
        "asked": "readout_query",
        "nearness": "proximity_projection",
        "candidate": "candidate_projection",
        "source": "source_projection",
        "own": "self_projection",
        "heard": "message_projection",
    },
    "relation_prior": {"default": "default_weight", "appeal": "weight"},
    "cardinality": {"more_RK": "continuation_rate_RK", "other": "other_relation", "share": "cooccurrence_rate"},
    "edge_masking": {
        "mirror": "equivalent_relation",
        "mirror_rate": "equivalent_mask_rate",
        "all_links_rate": "all_edges_mask_rate",
    },
    "rules": {"right": "support", "cases": "groundings"},
    "reranker": _FORMAT_2_MLP_KEYS | {"witness": "base_model_index"},
    "plausibility": _FORMAT_2_MLP_KEYS,
    "calibration": {"questions": "query_count", "ceiling": "margin_offset"},
    "meta_learner": {
        "first": "first_conv",
        "second": "second_conv",
        "words": "token_embedding",
        "directions": "relation_projections",
        "preference_2T": "state_bias_2T",
        "mixer": "source_mlp",
    },
    "text_scorer": {"inward": "input_projection", "outward": "output_projection"},
}
"""By format 2 component, with or without the prefix `few_shot_`: the renamed segments of its dotted tensor keys."""
_FORMAT_1_BASE_MODELS = ("policy", "gnn", "kge", "text")
_FORMAT_1_COLUMNS = (
    *("policy", "gnn", "kge", "text", "policy_rank", "gnn_rank", "kge_rank", "text_rank"),
    *("policy_paths", "policy_short_paths", "policy_shortest"),
    *("rules_best", "rules_second", "rules_sum", "rules_best_short"),
    *("gnn_above_mean", "gnn_proximity"),
    *("kge_raw", "kge_reverse", "kge_cosine_source", "kge_cosine_max", "kge_cosine_mean"),
    *(
        "constant_rules_best",
        "constant_rules_second",
        "constant_rules_mean",
        "constant_rules_squares",
        "constant_rules_best_of_all",
    ),
    *("count_as_answer", "count_as_source", "count_edges", "count_known", "count_inverse", "count_source_edges"),
    *("count_relation", "cardinality_source", "cardinality_answer", "is_source", "linked"),
    *("text_cosine_source", "text_cosine_max", "text_cosine_mean", "text_names", "text_named_by"),
)


def _migrate_format_1(model: StoredModel) -> None:
    """Rename the components and their tensor keys, and record the feature columns, which were fixed in format 1."""
    for old_name in list(model.components):
        name = _FORMAT_2_COMPONENT_NAMES.get(old_name, old_name)
        new_segments = _FORMAT_2_KEYS.get(name.removeprefix("few_shot_"), {})
        arrays = model.components.pop(old_name)
        model.components[name] = {_rename_segments(key, new_segments): array for key, array in arrays.items()}
    model.manifest["features"] = {"base_models": _FORMAT_1_BASE_MODELS, "columns": _FORMAT_1_COLUMNS}


def _migrate_format_2(model: StoredModel) -> None:
    """Record the marks, and give each calibrator a residual of 0 and an unknown completeness.

    In format 2, every rejection and every fact from a file of suggestions was a reviewer's.
    """
    relation_counts = {"calibration": model.manifest["sizes"]["directed_relations"], "few_shot_calibration": 1}
    for name in relation_counts.keys() & model.components.keys():
        column_count = len(model.components[name]["weight"])
        shapes = dict.fromkeys(["completeness", "logit_offset", "listwise_gain", "residual_bias"], ()) | {
            "hidden_weight": (column_count, 16),
            "output_weight": (16,),
            "skip_weight": (column_count,),
            "relation_bias": (relation_counts[name],),
        }
        model.components[name] |= {key: np.zeros(shape, np.float32) for key, shape in shapes.items()}
        model.components[name]["is_completeness_estimated"] = np.zeros((), bool)
    origins = model.tables["origins"]
    keys = np.zeros(0, np.int64)
    if len(origins) and any(chunk.true_count for chunk in origins["suggested"].chunks):  # Filtering imports pandas.
        keys = origins.filter(origins["suggested"])["fact"].to_numpy()
    accepted = np.column_stack([keys >> 39, keys >> 24 & 0x7FFF, keys & 0xFFFFFF])
    model.facts["marked"] = np.unique(np.concatenate([accepted, model.facts["rejected"]]), axis=0).astype(np.int32)
    model.facts["removed"] = np.zeros((0, 3), np.int32)
    model.manifest["symmetric"] = []


def _migrate_format_3(model: StoredModel) -> None:
    """Add the GNN's scales, attention and count features, with weights of 0, at which they change no score."""
    if not (gnn := model.components.get("gnn")):
        return
    relation_count, hidden_dim = gnn["query_embedding"].shape
    shapes = {
        "count_projection.weight": (hidden_dim, 2),
        "degree_embedding": (hidden_dim,),
        "profile_exponent": (1,),
        "input_scale": (relation_count, hidden_dim),
        "source_scale.weight": (hidden_dim, hidden_dim),
        "readout_scale": (relation_count, 2 * hidden_dim),
    }
    for layer in range(model.manifest["recipe"]["surveyor_layers"]):
        shapes[f"layers.{layer}.query_scale"] = (relation_count, hidden_dim)
        shapes[f"layers.{layer}.attention"] = (hidden_dim,)
    gnn |= {key: np.zeros(shape, np.float32) for key, shape in shapes.items()}


MIGRATIONS: dict[int, Callable[[StoredModel], None]] = {
    1: _migrate_format_1,
    2: _migrate_format_2,
    3: _migrate_format_3,
}
"""The step from format N to format N + 1, by N. It runs after the checksums are verified."""


def migrate_model(model: StoredModel, target_format: int) -> None:
    """Apply the steps from the manifest's format to `target_format` in order."""
    while model.manifest["format"] < target_format:
        MIGRATIONS[model.manifest["format"]](model)
        model.manifest["format"] += 1


def _rename_segments(key: str, new_segments: dict[str, str]) -> str:
    return ".".join(new_segments.get(segment, segment) for segment in key.split("."))
