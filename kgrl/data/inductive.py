"""Indexes a directory with an `inference` file as two graphs, which share their relation indices only."""

import logging
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace

import numpy as np

from kgrl.data.dataset import EMPTY_FACT_COLUMNS, Dataset, build_dataset
from kgrl.data.fact_keys import DROPPED, is_member, pack_facts, reindex_keys, unpack_columns
from kgrl.data.raw_graph import FactColumns, RawGraph
from kgrl.data.vocabulary import BLANK_METADATA, Metadata, Vocabulary
from kgrl.errors import KgrlError

log = logging.getLogger(__name__)

TRAINING_GRAPH_FILE = "training_graph.json"
"""The training file in which a model of an inference graph stores the result of `summarize_training_graph`."""


def build_inductive_dataset(
    splits: Mapping[str, RawGraph],
    entity_metadata: Metadata,
    relation_metadata: Metadata,
    symmetric: Iterable[str] = (),
) -> Dataset:
    """Return the data set of the splits "inference", "valid" and "test", with "train" as its `training_dataset`.

    `training_dataset` depends on the other splits only in that it omits the facts of "valid" and "test".
    A known negative of "train", which has the directory's files of negatives, applies to each graph that has its ids.
    """
    train, inference, valid, test = (splits.get(role, RawGraph()) for role in ("train", "inference", "valid", "test"))
    answered = RawGraph.concatenate([inference, valid, replace(test, review_rows=[])])
    training_entities = _get_entity_ids(train.facts)
    answered_entities = _get_entity_ids(answered.facts)
    training_only_entities = training_entities - answered_entities
    dataset = build_dataset(
        inference.facts,
        valid.facts,
        test.facts,
        {id_: text for id_, text in entity_metadata.items() if id_ not in training_only_entities},
        dict.fromkeys(train.facts.relations, BLANK_METADATA) | relation_metadata,
        FactColumns.concatenate([answered.rejected, _select_facts_among(train.rejected, answered_entities)]),
        answered.review_rows,
        symmetric,
    )
    training_facts = _remove_held_out_facts(train.facts, dataset)
    training_entities = _get_entity_ids(training_facts)
    training_relations = set(training_facts.relations)
    if training_relations.isdisjoint(inference.facts.relations):
        raise inference.sources[0].make_error(
            f'it has no relation of the training facts, such as "{min(training_relations)}". '
            "Use the same relation ids in both files."
        )
    training_dataset = build_dataset(
        training_facts,
        EMPTY_FACT_COLUMNS,
        EMPTY_FACT_COLUMNS,
        {id_: text for id_, text in entity_metadata.items() if id_ in training_entities},
        {id_: text for id_, text in relation_metadata.items() if id_ in training_relations},
        _select_facts_among(train.rejected, training_entities),
        train.review_rows,
        dataset.symmetric & training_relations,
    )
    return _align_relations(dataset, training_dataset)


def find_shared_facts(dataset: Dataset, training_dataset: Dataset) -> np.ndarray:
    """Return which edges of the inference graph `dataset` are also edges of `training_dataset`."""
    entities = training_dataset.entities
    new_entity_N = np.array([entities.index(id_) if id_ in entities else DROPPED for id_ in dataset.entities.ids])
    keys = reindex_keys(pack_facts(dataset.train), new_entity_N, np.arange(dataset.graph_relation_count))
    return is_member(keys, pack_facts(training_dataset.train))


def summarize_training_graph(dataset: Dataset, training_dataset: Dataset) -> dict[str, int]:
    """Return the size of `training_dataset`, and how much of it the inference graph `dataset` shares."""
    training_ids, inference_ids = (
        set(data.entities.ids[: data.train[:, ::2].max() + 1]) for data in (training_dataset, dataset)
    )
    return {
        "facts": len(training_dataset.train),
        "entities": len(training_ids),
        "relations": training_dataset.graph_relation_count,
        "shared_facts": int(find_shared_facts(dataset, training_dataset).sum()),
        "shared_entities": len(training_ids & inference_ids),
    }


def _get_entity_ids(facts: FactColumns) -> set[str]:
    return {*facts.heads, *facts.tails}


def _select_facts_among(facts: FactColumns, entity_ids: Set[str]) -> FactColumns:
    return facts.filter_rows([head in entity_ids and tail in entity_ids for head, _, tail in facts])


def _remove_held_out_facts(facts: FactColumns, dataset: Dataset) -> FactColumns:
    """Return `facts` without the validation and test facts of `dataset`, and without their symmetric reverses."""
    held_out = set(dataset.decode_facts(np.concatenate([dataset.valid, dataset.test])))
    held_out |= {(tail, relation, head) for head, relation, tail in held_out if relation in dataset.symmetric}
    remaining = facts.filter_rows([fact not in held_out for fact in facts])
    if not remaining:
        raise KgrlError("Every training fact is false or also in valid or test, which leaves nothing to train on.")
    if removed_count := len(facts) - len(remaining):
        log.warning(f"Removed from train {removed_count:,} of its facts that are also in valid or test.")
    return remaining


def _align_relations(dataset: Dataset, training_dataset: Dataset) -> Dataset:
    """Give `dataset` the relation indices of `training_dataset`. Its other relations become few-shot relations."""
    relation_count = training_dataset.graph_relation_count
    old_relations = dataset.relations
    tables = dataset.to_tables()
    tables.relations = Vocabulary("relation", training_dataset.relations.ids[:relation_count]).merge_metadata(
        old_relations.get_metadata(range(len(old_relations)))
    )
    new_indices = np.arange(len(dataset.entities)), np.fromiter(map(tables.relations.index, old_relations.ids), int)
    tables.keys = {name: np.sort(reindex_keys(keys, *new_indices)) for name, keys in tables.keys.items()}
    tables.provenance = tables.provenance.replace_keys(reindex_keys(tables.provenance.keys, *new_indices))
    tables.graph_relation_count = relation_count
    keys = tables.keys["train"]
    relation_F = unpack_columns(keys)[1]
    is_trained_F = relation_F < relation_count
    tables.keys |= {"train": keys[is_trained_F], "few_shot": keys[~is_trained_F]}
    if len(new_relations := np.unique(relation_F[~is_trained_F])):
        log.warning(
            f'Relations of inference that train lacks, such as "{tables.relations.ids[new_relations[0]]}" '
            f"({len(new_relations):,} in all), are answered from their facts as taught relations."
        )
    tables.sort_vocabularies()
    aligned = Dataset.from_tables(tables)
    return replace(aligned, duplicate_counts=dataset.duplicate_counts, training_dataset=training_dataset)
