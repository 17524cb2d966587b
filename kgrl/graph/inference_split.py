"""The held-out facts of an inference graph, on which the ranking head is fitted."""

from kgrl.data import Dataset
from kgrl.data.inductive import find_shared_facts
from kgrl.graph.splits import DataSplit, is_valid_sufficient, split_dataset
from kgrl.graph.targets import NO_TARGETS, TargetRelations


def split_inference_graph(
    dataset: Dataset, training_dataset: Dataset, targets: TargetRelations = NO_TARGETS
) -> DataSplit:
    """Hold out `dataset.valid` and, if that is too small, some edges that `training_dataset` lacks.

    `targets.hold_out` other than "facts" always holds out edges, since it needs entities without a target fact.
    """
    eligible_F = ~find_shared_facts(dataset, training_dataset)
    if targets.hold_out == "facts" and is_valid_sufficient(dataset.train, dataset.valid, targets):
        eligible_F[:] = False
    return split_dataset(dataset.train, dataset.valid, eligible_F, dataset.graph_relation_count, targets)
