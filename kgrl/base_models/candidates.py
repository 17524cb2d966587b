"""Candidate generation: takes the union of each base model's top candidates, and computes their features."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from kgrl.base_models.kge import KGEBaseModel
from kgrl.base_models.policy import PathProposal, PolicyBaseModel
from kgrl.base_models.protocol import BaseModel, ComponentStates, InferenceContext, ProposalRequest
from kgrl.base_models.registry import build_feature_schema, list_enabled_models, reindex_entities, update_caches
from kgrl.graph.cardinality import CardinalityStatistics
from kgrl.graph.csr import Graph
from kgrl.graph.frequent_answers import FrequentAnswers
from kgrl.graph.packed_keys import pack_keys, unpack_keys
from kgrl.graph.rules import RuleIndex
from kgrl.graph.segment_ops import find_segment_starts
from kgrl.nn.kge import KGEModel
from kgrl.nn.policy import ModelDimensions
from kgrl.nn.reindexing import NO_EMBEDDING
from kgrl.nn.text_features import TextFeatures
from kgrl.ranking.beam_search import NO_FORCED_TARGETS, BeamSearch
from kgrl.ranking.features import (
    BASE_SCORES_TOP_K,
    MISSING_RANK,
    CandidateBatch,
    CandidateFeatures,
    FeatureSchema,
    compute_count_features,
    gather_or_default,
    soft_clip,
)
from kgrl.ranking.sparse_scores import SparseScores
from kgrl.ranking.type_features import TYPE_COLUMNS, EntityTypes, TypeStatistics
from kgrl.recipe import ResolvedRecipe

NUM_CANDIDATES = 48
"""The candidates that each base model proposes per query."""


@dataclass(frozen=True)
class CandidateGenerator:
    """The base models, and the graph statistics that the features need."""

    schema: FeatureSchema
    context: InferenceContext
    """What `models` are loaded from."""
    graph: Graph
    """`context.graph` or a subgraph of it."""
    models: dict[str, BaseModel]
    """By name, in `proposal_order`."""
    type_statistics: TypeStatistics | None
    """Those of `context.graph`, if `schema` has the type columns."""

    @classmethod
    def from_components(
        cls,
        recipe: ResolvedRecipe,
        dimensions: ModelDimensions,
        components: ComponentStates,
        graph: Graph,
        text_features: TextFeatures | None,
        candidate_mask_N: np.ndarray,
        schema: FeatureSchema | None = None,
        device: str = "cpu",
        entity_types: EntityTypes | None = None,
    ) -> CandidateGenerator:
        """Load the base models of `schema`, which defaults to that of a new model."""
        schema = schema or build_feature_schema(entity_types is not None and entity_types.has_types)
        components = update_caches(recipe, dimensions, components, graph)
        if any(model.uses_text for model in list_enabled_models(recipe, schema)):
            entity_N = np.arange(len(candidate_mask_N))
            components = reindex_entities(components, np.where(entity_N < dimensions.entities, entity_N, NO_EMBEDDING))
            graph = graph.pad_entities(len(entity_N))
            dimensions = dimensions._replace(entities=len(entity_N))
        else:
            text_features = None
        rules = RuleIndex(**components["rules"])
        context = InferenceContext(
            recipe, dimensions, components, graph, rules, text_features, candidate_mask_N, device
        )
        type_statistics = None
        if entity_types is not None and TYPE_COLUMNS[0] in schema.columns:
            type_statistics = TypeStatistics.from_graph(graph, entity_types)
        return cls.from_context(schema, context, graph, type_statistics)

    @classmethod
    def from_context(
        cls, schema: FeatureSchema, context: InferenceContext, graph: Graph, type_statistics: TypeStatistics | None
    ) -> CandidateGenerator:
        model_types = sorted(list_enabled_models(context.recipe, schema), key=lambda model: model.proposal_order)
        models = {model.name: model.load(context) for model in model_types}
        generator = cls(schema, context, context.graph, models, type_statistics)
        return generator if graph is context.graph else generator.with_graph(graph)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the weights as arrays, and no network: PyTorch Geometric's cannot be unpickled."""
        return CandidateGenerator.from_context, (self.schema, self.context, self.graph, self.type_statistics)

    @property
    def rules(self) -> RuleIndex:
        return self.context.rules

    @property
    def cardinality(self) -> CardinalityStatistics:
        return CardinalityStatistics(**self.context.components["cardinality"])

    @property
    def text_features(self) -> TextFeatures | None:
        """Set if a base model uses text. Then `graph` is padded to include the entities that have no edges."""
        return self.context.text_features

    @property
    def entity_types(self) -> EntityTypes | None:
        return self.type_statistics.entity_types if self.type_statistics else None

    @property
    def search(self) -> BeamSearch:
        policy = self.models[PolicyBaseModel.name]
        assert isinstance(policy, PolicyBaseModel)
        return policy.search

    @property
    def kge(self) -> KGEModel | None:
        model = self.models.get(KGEBaseModel.name)
        return model.network if isinstance(model, KGEBaseModel) else None

    def to(self, device: str) -> CandidateGenerator:
        """Return a generator whose networks are on `device`."""
        if device == self.context.device:
            return self
        return self.from_context(self.schema, self.context._replace(device=device), self.graph, self.type_statistics)

    def with_graph(self, graph: Graph) -> CandidateGenerator:
        """Return a generator for the subgraph `graph`. Its statistics and embeddings are unchanged."""
        graph = graph.pad_entities(self.graph.num_entities)
        return replace(self, graph=graph, models={name: model.with_graph(graph) for name, model in self.models.items()})

    @torch.inference_mode()
    def generate_candidates(
        self,
        source: np.ndarray,
        relation: np.ndarray,
        forced_targets: np.ndarray = NO_FORCED_TARGETS,
        num_candidates: int = NUM_CANDIDATES,
    ) -> CandidateFeatures:
        """Return a batch's candidates and their features. The packed keys `forced_targets` are always included."""
        keys = np.unique(forced_targets)
        if self.context.recipe.frequent_candidates:
            keys = np.union1d(keys, pack_keys(*self._frequent_answers.get_answers(relation)))
        top_k = max(BASE_SCORES_TOP_K, num_candidates)
        proposal_count = num_candidates if len(self.models) > 1 else top_k
        proposals = {}
        ranks = {}
        for name, model in self.models.items():
            request = ProposalRequest(self.graph, source, relation, keys, top_k, self.text_features is not None)
            proposals[name] = proposal = model.propose_candidates(request)
            ranks[name] = proposal.scores.compute_ranks()
            keys = np.sort(np.append(keys, proposal.scores.keys[ranks[name] < proposal_count]))
            keys = keys[find_segment_starts(keys)]  # `np.union1d` hashes, which is slower.

        batch = CandidateBatch(source, relation, *unpack_keys(keys))
        columns = compute_count_features(self.graph, self.relation_sizes, self.cardinality, batch)
        if self.type_statistics:
            columns |= self.type_statistics.compute_features(batch)
        for name, proposal in proposals.items():
            indices = proposal.scores.find_indices(keys)
            columns[name] = soft_clip(gather_or_default(proposal.scores.score_C, indices, -MISSING_RANK))
            columns[f"{name}_rank"] = np.log1p(gather_or_default(ranks[name], indices, MISSING_RANK))
            columns |= proposal.compute_features(batch)
        for name in self._unused_columns:
            columns.pop(name, None)
        features_CF = self.schema.stack_features(columns, len(keys))
        base_scores = {name: proposal.scores for name, proposal in proposals.items()}
        paths = proposals[PolicyBaseModel.name]
        assert isinstance(paths, PathProposal)
        return CandidateFeatures(*batch, features_CF, base_scores, paths.search_result, paths.path_statistics)

    def get_standalone_scores(self, features: CandidateFeatures) -> dict[str, SparseScores]:
        """Return each base model's scores in `features`. The policy's exclude the walks to forced targets."""
        if PolicyBaseModel.name not in features.base_scores:
            return features.base_scores
        other_scores = {name: scores for name, scores in features.base_scores.items() if name != PolicyBaseModel.name}
        return {PolicyBaseModel.name: self.search.get_unforced_scores(features.search_result)} | other_scores

    @cached_property
    def _unused_columns(self) -> set[str]:
        """The feature columns that were introduced after the model was trained."""
        return set(build_feature_schema().columns) - set(self.schema.columns)

    @cached_property
    def _frequent_answers(self) -> FrequentAnswers:
        return FrequentAnswers.from_graph(self.graph, self.context.recipe.frequent_candidates)

    @cached_property
    def relation_sizes(self) -> np.ndarray:
        return np.bincount(self.graph.relation, minlength=self.graph.num_directed_relations)
