"""Incremental updates: adds and removes a model's facts, entities and relations without retraining it."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kgrl.base_models.protocol import ComponentStates
from kgrl.base_models.registry import list_present_models, reindex_entities, update_caches
from kgrl.data import Data, read
from kgrl.data.changes import Changes, DatasetUpdate
from kgrl.data.fact_keys import is_member, pack_facts, reindex_keys, subtract_keys, unite_keys, unpack_facts
from kgrl.data.loader import read_metadata, read_raw_graph, read_removal
from kgrl.data.merge import extend_dataset, reduce_dataset, synchronize_dataset
from kgrl.data.raw_graph import RawGraph, merge_metadata
from kgrl.data.readers.metadata import check_type_column_used
from kgrl.errors import KgrlError
from kgrl.fewshot.episodic_training import EpisodicTrainer
from kgrl.graph.csr import Graph, to_bidirectional_edges, to_forward_edges
from kgrl.inference.predictor import FEW_SHOT_PREFIX, LinkPredictor, get_candidate_mask
from kgrl.layout import Layout
from kgrl.nn.reindexing import NO_EMBEDDING
from kgrl.nn.tensor_utils import ArrayDict
from kgrl.nn.text_features import TextFeatures
from kgrl.serialization import ModelBundle

log = logging.getLogger(__name__)

WEIGHTS_NOTICE = "The weights keep what they learned until training goes on: run `kgrl train` on the updated model."


class ModelUpdate(NamedTuple):
    bundle: ModelBundle
    graph: Graph
    changes: Changes


class ModelUpdater(NamedTuple):
    """Implements the methods of `Model` that return an updated model. The original is not modified."""

    bundle: ModelBundle
    graph: Graph
    predictor: LinkPredictor

    def add(self, facts: Data, entities: Data, layout: Layout) -> ModelUpdate:
        if facts is None and entities is None and not layout.symmetric:
            raise KgrlError("Nothing to add. Give facts, a file of marks, --entities or --symmetric.")
        addition = RawGraph() if facts is None else read_raw_graph(facts, layout, self.bundle.dataset.entities)
        if entities is not None:
            metadata, _ = read_metadata(entities, "entities", layout, self.bundle.dataset.entities)
            addition = replace(addition, entity_metadata=merge_metadata(addition.entity_metadata, metadata))
        else:
            check_type_column_used(layout, addition.sources)
        return self._apply_update(extend_dataset(self.bundle.dataset, addition, symmetric=layout.symmetric))

    def teach(self, examples: Data, relations: Data, layout: Layout) -> ModelUpdate:
        metadata = {} if relations is None else read_metadata(relations, "relations", layout)[0]
        addition = read_raw_graph(examples, layout, self.bundle.dataset.entities)
        return self._apply_update(extend_dataset(self.bundle.dataset, addition, metadata, layout.symmetric))

    def remove(self, facts: Data, layout: Layout) -> ModelUpdate:
        if facts is None and not layout.symmetric:
            raise KgrlError("Nothing to remove. Give facts, a taught relation's examples, marks or --symmetric.")
        removal = RawGraph() if facts is None else read_removal(facts, layout, self.bundle.dataset.entities)
        return self._apply_update(reduce_dataset(self.bundle.dataset, removal, layout.symmetric))

    def sync(self, data: Data, entities: Data, relations: Data, layout: Layout) -> ModelUpdate:
        export = read(
            data, entities=entities, relations=relations, layout=layout, known_ids=self.bundle.dataset.entities
        )
        return self._apply_update(synchronize_dataset(self.bundle.dataset, export), logs_notice=True)

    def _apply_update(self, update: DatasetUpdate, logs_notice: bool = False) -> ModelUpdate:
        """Make the graph, the entity tables, the caches and the bookkeeping follow `update.dataset`."""
        bundle = self.bundle
        recipe = bundle.recipe
        dataset = update.dataset
        if len(update.removed_edges):
            graph = Graph.from_facts(dataset.train, num_relations=dataset.graph_relation_count)
        else:  # Every entity of the old graph has kept its index.
            graph = self.graph.add_facts(unpack_facts(update.added_edges))
        untrained_facts, removed_facts = self._track_trained_facts(update, graph)
        dataset = replace(dataset, removed=removed_facts)
        row_N, fitted_entities, stale_entities = self._assign_rows(update, graph, untrained_facts, removed_facts)
        components = reindex_entities(bundle.components, row_N)
        components["untrained"] = components["untrained"] | {"facts": untrained_facts}
        for base_model in list_present_models(components):
            components |= base_model.fit_new_entities(recipe, components, graph, fitted_entities)
        dimensions = bundle.dimensions._replace(entities=graph.num_entities)
        components = update_caches(recipe, dimensions, components, graph, stale_entities)
        components["marks"] = self._score_marks(update)
        if not len(components["marks"]["facts"]):
            del components["marks"]
        old_vocabularies = bundle.dataset.entities, bundle.dataset.relations
        if "text" in components and (dataset.entities, dataset.relations) != old_vocabularies:
            text_features = TextFeatures(**components["text"])
            components["text"] = text_features.extend_features(recipe, bundle.dataset, dataset).arrays
        bundle = replace(bundle, dataset=dataset, dimensions=dimensions, components=components)
        bundle = replace(bundle, components=components | _fit_few_shot_head_if_missing(bundle, graph))
        if logs_notice or update.changes.removed:
            log.warning(WEIGHTS_NOTICE)
        return ModelUpdate(bundle, graph, update.changes)

    def _track_trained_facts(self, update: DatasetUpdate, graph: Graph) -> tuple[np.ndarray, np.ndarray]:
        """Return the edges of `graph` that the weights were not trained on, and the former edges that they were.

        A former edge is forgotten once one of its entities has left `graph`, since that entity's embeddings are gone.
        """
        old_untrained = np.sort(pack_facts(self.bundle.components["untrained"]["facts"]))
        newly_removed = update.reindex_keys(subtract_keys(update.removed_edges, old_untrained))
        removed = unite_keys(pack_facts(update.dataset.removed), newly_removed)
        still_untrained = update.reindex_keys(subtract_keys(old_untrained, update.removed_edges))
        untrained = unite_keys(still_untrained, subtract_keys(update.added_edges, removed))
        removed_facts = unpack_facts(subtract_keys(removed, update.added_edges))
        return unpack_facts(untrained), removed_facts[(removed_facts[:, ::2] < graph.num_entities).all(1)]

    def _assign_rows(
        self, update: DatasetUpdate, graph: Graph, untrained_facts: np.ndarray, removed_facts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each entity's row in the old tables, the entities to fit afresh, and those whose caches are stale.

        An entity that was trained on no fact is fitted again whenever its edges change, so it forgets a removed one.
        """
        new_index_M = update.new_entity_N[: self.graph.num_entities]
        old_rows = np.flatnonzero((new_index_M >= 0) & (new_index_M < graph.num_entities))
        row_N = np.full(graph.num_entities, NO_EMBEDDING)
        row_N[new_index_M[old_rows]] = old_rows
        removed_endpoints = new_index_M[unpack_facts(update.removed_edges)[:, ::2]]
        endpoints = np.union1d(unpack_facts(update.added_edges)[:, ::2], removed_endpoints)
        endpoints = endpoints[(endpoints >= 0) & (endpoints < graph.num_entities)]
        source, _, target = to_bidirectional_edges(untrained_facts).T
        is_untrained = np.bincount(source, minlength=graph.num_entities)[endpoints] == graph.get_degrees(endpoints)
        fitted_entities = np.setdiff1d(endpoints[is_untrained], removed_facts[:, ::2])
        row_N[fitted_entities] = NO_EMBEDDING
        moved_entities = np.flatnonzero(row_N != np.arange(graph.num_entities))
        return row_N, fitted_entities, unite_keys(endpoints, moved_entities, target[np.isin(source, fitted_entities)])

    def _score_marks(self, update: DatasetUpdate) -> ArrayDict:
        """Return each mark with the score that its fact had before it was first marked, or NaN if it was an edge."""
        dataset = update.dataset
        keys = pack_facts(dataset.marked)
        score_M = np.full(len(keys), np.nan, np.float32)
        new_indices = update.new_entity_N, update.new_relation_R
        if old_marks := self.bundle.components.get("marks"):
            old_keys = reindex_keys(pack_facts(old_marks["facts"]), *new_indices)
            is_kept = is_member(old_keys, keys)
            score_M[np.searchsorted(keys, old_keys[is_kept])] = old_marks["score"][is_kept]
        new_keys = subtract_keys(keys, update.reindex_keys(pack_facts(self.bundle.dataset.marked)))
        old_facts = unpack_facts(reindex_keys(new_keys, *map(_invert_mapping, new_indices)))
        edges = to_forward_edges(old_facts)
        is_scorable = self.graph.is_in_vocabulary(edges[:, ::2].max(1), edges[:, 1]) & ~self.graph.has_edges(edges)
        if is_scorable.any():
            score_M[np.searchsorted(keys, new_keys[is_scorable])] = self.predictor.score_marks(old_facts[is_scorable])
        is_accepted_M = ~is_member(keys, pack_facts(dataset.rejected))
        return {"facts": dataset.marked, "is_accepted": is_accepted_M, "score": score_M}


def _invert_mapping(new_index_N: np.ndarray) -> np.ndarray:
    """Return the old index of each new one."""
    return np.argsort(new_index_N, kind="stable")[np.count_nonzero(new_index_N < 0) :]


def _fit_few_shot_head_if_missing(bundle: ModelBundle, graph: Graph) -> ComponentStates:
    """Fit the few-shot ranking head at a model's first few-shot relation. Training with text has fitted it already."""
    if not len(bundle.dataset.few_shot) or f"{FEW_SHOT_PREFIX}reranker" in bundle.components:
        return {}
    equivalent_relation_D = bundle.components["edge_masking"]["equivalent_relation"]
    candidate_mask_N = get_candidate_mask(bundle.dataset, has_text=False)
    trainer = EpisodicTrainer(bundle.recipe, graph, equivalent_relation_D, candidate_mask_N)
    return trainer.train_head().head.to_components(FEW_SHOT_PREFIX)
