"""The split of a dataset into the training graph and the held-out facts, which all stages share."""

import logging
import zlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kgrl.base_models.protocol import ComponentStates
from kgrl.data import Dataset
from kgrl.data.inductive import find_shared_facts
from kgrl.fewshot.reptile import select_meta_validation_relations
from kgrl.graph.csr import Graph, encode_relation
from kgrl.graph.inference_split import split_inference_graph
from kgrl.graph.queries import EdgeMasking
from kgrl.graph.splits import DataSplit, ValidationSplits, split_dataset
from kgrl.graph.targets import NO_TARGETS, TargetRelations
from kgrl.trainers.warm_start import WarmStart

log = logging.getLogger(__name__)

MIN_WARM_START_FRACTION = 0.5
"""A warm start with other targets keeps the weights if, for each relation, it can hold out this fraction of what a
new run would."""
REJECTED_FOLD_COUNT = 3
"""One known false fact in this many is held out from the base models."""


class TrainingData(NamedTuple):
    """Depends on no setting but those of `targets`, and on no test fact."""

    dataset: Dataset
    split: DataSplit
    filter_graph: Graph
    """The training and held-out facts, for filtered ranks."""
    validation_splits: ValidationSplits
    meta_validation_D: np.ndarray
    """Which directed relations the meta-learner is not trained on."""
    initial_states: ComponentStates
    """The components of a warm start. Otherwise empty."""
    targets: TargetRelations
    untrained_facts: np.ndarray
    """The facts of `dataset.train` that no base model trains on."""
    inference: TrainingData | None = None
    """The data of the ranking heads and of the saved model, if those have another graph than the base models."""

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, warm_start: WarmStart | None = None, targets: TargetRelations = NO_TARGETS
    ) -> TrainingData:
        if dataset.training_dataset:
            data = cls.from_dataset(dataset.training_dataset, targets=targets)
            return data._replace(inference=data._split_inference_graph(replace(dataset, training_dataset=None)))

        def split_facts(eligible_F: np.ndarray | None) -> DataSplit:
            return split_dataset(dataset.train, dataset.valid, eligible_F, dataset.graph_relation_count, targets)

        initial_states = warm_start.states if warm_start else {}
        split = split_facts(warm_start.eligible_F if warm_start else None)
        if warm_start and warm_start.targets != targets:
            new_split = split_facts(warm_start.is_independent_F)
            count_R, new_count_R = (
                np.bincount(facts[:, 1], minlength=len(dataset.relations))
                for facts in (split.held_out, new_split.held_out)
            )
            if (deficit_R := MIN_WARM_START_FRACTION * new_count_R - count_R).max() > 0:
                relation = int(deficit_R.argmax())
                log.warning(
                    f'Only {count_R[relation]} facts of "{dataset.relations.ids[relation]}" that the model has not '
                    f"learned can be held out, instead of {new_count_R[relation]}, so training starts from new weights."
                )
                split = new_split
                initial_states = {name: initial_states[name] for name in ("text", "marks") if name in initial_states}
        meta_validation_D = select_meta_validation_relations(split.graph, split.edge_masking.equivalent_relation)
        if "meta_learner" in initial_states:
            meta_validation_D &= initial_states["untrained"]["relations"]
        return cls._from_split(dataset, split, meta_validation_D, initial_states, targets)

    @classmethod
    def _from_split(
        cls,
        dataset: Dataset,
        split: DataSplit,
        meta_validation_D: np.ndarray,
        initial_states: ComponentStates,
        targets: TargetRelations,
    ) -> TrainingData:
        return cls(
            dataset,
            split,
            Graph.from_facts(np.concatenate([dataset.train, dataset.valid]), 0, dataset.graph_relation_count),
            ValidationSplits.from_facts(split.held_out, targets)._replace(supplement=split.supplement),
            meta_validation_D,
            initial_states,
            targets,
            untrained_facts=split.held_out_from_train,
        )

    def _split_inference_graph(self, dataset: Dataset) -> TrainingData:
        """Return the data of the inference graph `dataset`, for base models that train on `self.dataset`."""
        split = split_inference_graph(dataset, self.dataset, self.targets)
        data = self._from_split(dataset, split, self.meta_validation_D, {}, self.targets)
        return data._replace(untrained_facts=dataset.train[~find_shared_facts(dataset, self.dataset)])

    @property
    def final_data(self) -> TrainingData:
        """The data of the graph that the model answers on."""
        return self.inference or self

    def select_rejected_facts(self, held_out: bool) -> np.ndarray:
        """Return the known false facts for the base models or, if `held_out`, the others, for the ranking head.

        The head would overrate a base model that has memorized them. The choice depends on the entity ids alone, so
        it is the same in a warm start after an update has changed their indices.
        """
        facts = self.dataset.rejected
        head_F, relation_F, tail_F = facts.T
        graph = self.graph
        is_usable_F = graph.is_in_vocabulary(np.maximum(head_F, tail_F), encode_relation(relation_F))
        ids = self.dataset.entities.ids
        hash_F2 = np.array([zlib.crc32(ids[entity].encode()) for entity in facts[:, ::2].flat], np.int64).reshape(-1, 2)
        is_held_out_F = hash_F2.sum(1) % REJECTED_FOLD_COUNT == 0
        selected = facts[is_usable_F & (is_held_out_F == held_out)]
        return self.targets.select_facts(selected) if held_out else selected

    @property
    def graph(self) -> Graph:
        return self.split.graph

    @property
    def edge_masking(self) -> EdgeMasking:
        return self.split.edge_masking
