"""What an update did to a data set: the new indices that the weights follow, and the summary that the user reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kgrl.data.dataset import Dataset
from kgrl.data.fact_keys import DROPPED, NO_KEYS, is_member, reindex_keys, unite_keys, unpack_columns, unpack_facts
from kgrl.data.fact_tables import TRUE_TABLES, FactTables
from kgrl.data.rdf_types import update_rdf_types
from kgrl.tabular import Tabular

Triple = tuple[str, str, str]


@dataclass(frozen=True)
class Changes(Tabular):
    """The difference between a model and the one that it was updated from. Facts are (head, relation, tail) ids."""

    added: list[Triple]
    """Facts of the graph, and examples of taught relations. So are those in `removed`."""
    removed: list[Triple]
    rejected: list[Triple]
    """Facts that became known negatives."""
    unrejected: list[Triple]
    new_entities: list[str]
    removed_entities: list[str]
    """Those that lost their last fact, or left the vocabulary."""
    renamed_entities: list[str]
    retyped_entities: list[str]
    """Those whose types changed, apart from the new ones."""
    new_relations: list[str]
    """Those that gained their first example, and are answered as taught relations."""
    removed_relations: list[str]
    """Those that lost their last fact."""


class DatasetUpdate(NamedTuple):
    dataset: Dataset
    changes: Changes
    new_entity_N: np.ndarray
    """The index in `dataset`, or `DROPPED`, of each old entity and then each new one. Likewise `new_relation_R`."""
    new_relation_R: np.ndarray
    added_edges: np.ndarray
    """The sorted keys that joined `dataset.train`."""
    removed_edges: np.ndarray
    """The keys that left it, in the indices of the original."""

    def reindex_keys(self, old_keys: np.ndarray) -> np.ndarray:
        """Return `old_keys` in the indices of `dataset`, sorted, and without those that have a dropped id."""
        keys = reindex_keys(old_keys, self.new_entity_N, self.new_relation_R)
        return np.sort(keys[keys >= 0])


def finish_update(old: FactTables, tables: FactTables, stale_entities: Sequence[int] = ()) -> DatasetUpdate:
    """Return the data set of `tables`, an edited copy of `old`, and the difference between the two.

    An entity without a name, description or type is dropped if it lost its last fact, or is in `stale_entities` and
    in no fact. So is a relation that was not trained.
    """
    update_rdf_types(tables, old)
    keys = unite_keys(NO_KEYS, *tables.modified_keys)

    def find_difference(present: FactTables, absent: FactTables, *names: str) -> np.ndarray:
        return keys[present.is_in_tables(keys, names) & ~absent.is_in_tables(keys, names)]

    added, removed = (find_difference(*pair, "train", "few_shot") for pair in ((tables, old), (old, tables)))
    rejected, unrejected = (find_difference(*pair, "rejected") for pair in ((tables, old), (old, tables)))
    added_edges = added[is_member(added, tables.keys["train"])]
    removed_edges = removed[is_member(removed, old.keys["train"])]
    head, relation, tail = unpack_columns(np.concatenate([find_difference(old, tables, *TRUE_TABLES), unrejected]))
    candidates = tables.entities.get_metadata(np.unique([*head, *tail, *stale_entities]).astype(int))
    droppable_entities = [id_ for id_, text in candidates.items() if not any(text)]
    droppable_relations = [tables.relations.ids[index] for index in np.unique(relation)]
    entities = tables.entities
    relations = tables.relations
    lost_entities = lost_relations = NO_KEYS
    if len(removed):
        is_used_N, is_used_R = tables.find_used_indices(["train", "few_shot"])
        head, relation, tail = unpack_columns(removed)
        lost_entities = np.setdiff1d([head, tail], np.flatnonzero(is_used_N))
        lost_relations = np.setdiff1d(relation, np.flatnonzero(is_used_R))
    added_relations = unpack_columns(added)[1]
    untrained_relations = added_relations[added_relations >= old.graph_relation_count]
    new_relations = np.setdiff1d(untrained_relations, unpack_columns(old.keys["few_shot"])[1])

    def decode_keys(fact_keys: np.ndarray) -> list[Triple]:
        return [(entities.ids[h], relations.ids[r], entities.ids[t]) for h, r, t in unpack_facts(fact_keys).tolist()]

    new_entity_N, new_relation_R = tables.sort_vocabularies((droppable_entities, droppable_relations))
    old_count = len(old.entities)
    dropped_entities = np.flatnonzero(new_entity_N[:old_count] == DROPPED)
    names = zip(entities.ids, entities.names, old.entities.names, strict=False)
    types = zip(entities.ids, entities.types, old.entities.types, strict=False)
    changes = Changes(
        added=decode_keys(added),
        removed=decode_keys(removed),
        rejected=decode_keys(rejected),
        unrejected=decode_keys(unrejected),
        new_entities=[entities.ids[old_count + index] for index in np.flatnonzero(new_entity_N[old_count:] >= 0)],
        removed_entities=[entities.ids[index] for index in np.union1d(lost_entities, dropped_entities)],
        renamed_entities=[id_ for id_, name, old_name in names if name != old_name and name != id_],
        retyped_entities=[id_ for id_, new_types, old_types in types if new_types != old_types],
        new_relations=[relations.ids[index] for index in new_relations],
        removed_relations=[relations.ids[index] for index in lost_relations],
    )
    added_edges = np.sort(reindex_keys(added_edges, new_entity_N, new_relation_R))
    return DatasetUpdate(Dataset.from_tables(tables), changes, new_entity_N, new_relation_R, added_edges, removed_edges)
