"""CycDE's path policy as a base model. Every model has it, because its walks are the answers' explanations."""

import zlib
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from kgrl.base_models.protocol import BaseModel, ComponentStates, InferenceContext, Proposal, ProposalRequest
from kgrl.graph.csr import STOP, Graph
from kgrl.graph.paths import is_simple_path
from kgrl.graph.rules import RuleIndex, RuleStatistics, hash_rules
from kgrl.nn.policy import ModelDimensions, PathPolicy
from kgrl.nn.reindexing import ENTITY_EMBEDDING_KEY, NO_EMBEDDING
from kgrl.nn.tensor_utils import ArrayDict
from kgrl.ranking.beam_search import BeamSearch, BeamSearchResult, encode_all_entities
from kgrl.ranking.features import CandidateBatch, FeatureColumns, PathRuleStatistics, gather_or_default
from kgrl.recipe import Recipe, ResolvedRecipe

ENCODINGS_COMPONENT = "policy_encodings"
"""Caches the GAT's output for every entity, so that a query needs neither the GAT nor PyTorch Geometric."""


@dataclass(frozen=True, kw_only=True)
class PathProposal(Proposal):
    search_result: BeamSearchResult
    path_statistics: PathRuleStatistics


@dataclass(frozen=True)
class PolicyBaseModel(BaseModel):
    name = "policy"
    display_name = "policy"
    report_key = "walker"
    component_names = ("policy",)
    feature_columns = (
        *("policy_paths", "policy_short_paths", "policy_shortest"),
        *("rules_best", "rules_second", "rules_sum", "rules_best_short"),
    )
    proposal_order = 2

    search: BeamSearch
    rules: RuleIndex

    @classmethod
    def is_enabled(cls, recipe: Recipe) -> bool:
        return True

    @classmethod
    def load(cls, context: InferenceContext) -> Self:
        recipe = context.recipe
        policy = PathPolicy.from_config(recipe, context.dimensions, context.components["policy"])
        encoded_NE = None
        if recipe.encoder:
            encoded_NE = torch.tensor(context.components[ENCODINGS_COMPONENT]["encoded_NE"], device=context.device)
        return cls(BeamSearch(policy.to(context.device), context.graph, recipe, encoded_NE), context.rules)

    def with_graph(self, graph: Graph) -> Self:
        return replace(self, search=self.search.with_graph(graph))

    def propose_candidates(self, request: ProposalRequest) -> PathProposal:
        """Run beam search, with the earlier base models' candidates as forced targets."""
        result = self.search.search_paths(request.source_Q, request.relation_Q, request.candidate_keys)
        path_statistics, columns = _compute_path_features(self.rules, result, request.source_Q, request.relation_Q)

        def compute_features(batch: CandidateBatch) -> FeatureColumns:
            indices = result.scores.find_indices(batch.keys)
            return {name: gather_or_default(values, indices, 0) for name, values in columns.items()}

        return PathProposal(result.scores, compute_features, search_result=result, path_statistics=path_statistics)

    @classmethod
    def reindex_entities(cls, components: ComponentStates, row_N: np.ndarray) -> ComponentStates:
        """Reindex the embeddings and encodings. `NO_EMBEDDING` selects their last row, the unknown entity's."""
        rows = np.append(row_N, NO_EMBEDDING)
        tables = {"policy": ENTITY_EMBEDDING_KEY, ENCODINGS_COMPONENT: "encoded_NE"}
        return {
            name: components[name] | {key: components[name][key][rows]}
            for name, key in tables.items()
            if name in components
        }

    @classmethod
    def update_cache(
        cls,
        recipe: ResolvedRecipe,
        dimensions: ModelDimensions,
        components: ComponentStates,
        graph: Graph,
        stale_entities: np.ndarray | None = None,
    ) -> ComponentStates:
        if not recipe.encoder:
            return {}
        checksum = _compute_input_checksum(recipe, components["policy"], graph)
        if (cache := components.get(ENCODINGS_COMPONENT)) and cache["input_checksum"].item() == checksum:
            return {}
        policy = PathPolicy.from_config(recipe, dimensions, components["policy"])
        if cache and stale_entities is not None:
            encoded_NE = cache["encoded_NE"].copy()
            encoded_NE[stale_entities] = encode_all_entities(policy, graph, recipe, stale_entities).numpy()
        else:
            encoded_NE = encode_all_entities(policy, graph, recipe).numpy()
        return {ENCODINGS_COMPONENT: {"encoded_NE": encoded_NE, "input_checksum": np.array([checksum], np.int64)}}


def _compute_path_features(
    rules: RuleIndex, result: BeamSearchResult, source: np.ndarray, relation: np.ndarray
) -> tuple[PathRuleStatistics, FeatureColumns]:
    """Return each walk's rule statistics, and their aggregates over the walks of each candidate in `result`."""
    steps_WH2 = result.steps_WH2
    start_C = result.offsets[:-1]
    candidate_W = result.candidate_W
    query_W = result.scores.query_C[candidate_W]
    length_W = (steps_WH2[:, :, 0] != STOP).sum(1)
    is_simple_W = is_simple_path(source[query_W].astype(np.int64), steps_WH2)
    statistics_W = rules.get_statistics(relation[query_W], steps_WH2)
    statistics_W = RuleStatistics(*(np.where(is_simple_W, column, 0) for column in statistics_W))
    confidence_W = statistics_W.confidence
    best_C = np.maximum.reduceat(confidence_W, start_C)
    nonzero = np.flatnonzero(confidence_W)
    walk_U = nonzero[np.unique(hash_rules(candidate_W[nonzero], steps_WH2[nonzero]), return_index=True)[1]]
    candidate_U = candidate_W[walk_U]  # U indexes the unique (candidate, rule) pairs.
    confidence_U = confidence_W[walk_U]
    second_C = np.zeros(len(start_C))
    np.maximum.at(second_C, candidate_U, np.where(confidence_U < best_C[candidate_U], confidence_U, 0))
    columns = {
        "policy_paths": np.log1p(np.diff(result.offsets)),
        "policy_short_paths": np.log1p(np.bincount(candidate_W, length_W <= 2, len(start_C))),
        "policy_shortest": 1 / np.minimum.reduceat(length_W, start_C).clip(min=2),
        "rules_best": np.sqrt(best_C),
        "rules_second": np.sqrt(second_C),
        "rules_sum": np.log1p(np.bincount(candidate_U, confidence_U, len(start_C))),
        "rules_best_short": np.sqrt(np.maximum.reduceat(np.where(length_W <= 2, confidence_W, 0), start_C)),
    }
    return PathRuleStatistics(statistics_W, is_simple_W), columns


def _compute_input_checksum(recipe: ResolvedRecipe, weights: ArrayDict, graph: Graph) -> int:
    """Return a checksum of everything that the entity encodings depend on."""
    checksum = zlib.crc32(f"{recipe.gat_neighbours} {recipe.raw_entity_weight}".encode())
    for array in (graph.offsets, graph.target, graph.relation, *(weights[key] for key in sorted(weights))):
        checksum = zlib.crc32(array.ravel().data, checksum)
    return checksum
