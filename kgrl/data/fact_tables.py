"""The mutable form of a data set, in which reading and updating a model both apply facts, rejections and marks."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from kgrl.data.fact_keys import (
    DROPPED,
    NO_KEYS,
    intersect_keys,
    is_identity,
    is_member,
    pack_facts,
    reindex_keys,
    reverse_keys,
    subtract_keys,
    unite_keys,
    unpack_columns,
)
from kgrl.data.limits import check_size
from kgrl.data.provenance import Provenance
from kgrl.data.raw_graph import FactColumns, ReviewRow
from kgrl.data.vocabulary import Vocabulary
from kgrl.errors import KgrlError

log = logging.getLogger(__name__)

SPLITS = ("train", "valid", "test")
TRUE_TABLES = (*SPLITS, "few_shot")
TABLES = (*TRUE_TABLES, "rejected", "marked", "removed")
"""The fields of `Dataset` that hold facts."""


@dataclass(eq=False)
class FactTables:
    """The fields of a `Dataset`, with each table as sorted, packed keys. Only `sort_vocabularies` changes an index."""

    entities: Vocabulary
    relations: Vocabulary
    provenance: Provenance = field(default_factory=lambda: Provenance.from_rows(NO_KEYS, None))
    keys: dict[str, np.ndarray] = field(default_factory=lambda: dict.fromkeys(TABLES, NO_KEYS))
    symmetric: frozenset[str] = frozenset()
    graph_relation_count: int = 0
    modified_keys: list[np.ndarray] = field(default_factory=list)
    """Every key that was inserted or deleted, so that finding the changes costs what they cost."""

    def encode_facts(self, facts: FactColumns) -> np.ndarray:
        """Return the key of each of `facts`, whose cells are ids or names."""
        columns = (facts.heads, facts.relations, facts.tails)
        indices = []
        for column, vocabulary in zip(columns, (self.entities, self.relations, self.entities), strict=True):
            cells, cell_index_N = encode_dictionary(column, vocabulary.kind)
            indices.append(np.fromiter(map(vocabulary.index, cells), np.int32)[cell_index_N])
        return pack_facts(np.column_stack(indices))

    def encode_rows(self, rows: Sequence[ReviewRow]) -> np.ndarray:
        return self.encode_facts(FactColumns(*zip(*(row.ids for row in rows), strict=True)))

    def describe_fact(self, key: np.ndarray) -> str:
        head, relation, tail = unpack_columns(key)
        return f"({self.entities.ids[head]}, {self.relations.ids[relation]}, {self.entities.ids[tail]})"

    def is_in_tables(self, keys: np.ndarray, tables: Sequence[str] = TRUE_TABLES) -> np.ndarray:
        return np.logical_or.reduce([is_member(keys, self.keys[table]) for table in tables])

    def reverse_symmetric_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return `keys`, with head and tail exchanged where the relation is declared symmetric."""
        return reverse_keys(keys, np.fromiter(map(self.relations.index, self.symmetric), int))

    def include_reverses(self, keys: np.ndarray) -> np.ndarray:
        return unite_keys(keys, self.reverse_symmetric_keys(keys))

    def insert_keys(self, table: str, keys: np.ndarray) -> None:
        if len(keys := subtract_keys(unite_keys(keys), self.keys[table])):
            self.keys[table] = np.insert(self.keys[table], np.searchsorted(self.keys[table], keys), keys)
            self.modified_keys.append(keys)

    def delete_keys(self, tables: Sequence[str], keys: np.ndarray) -> None:
        for table in tables:
            if len(present := intersect_keys(keys, self.keys[table])):
                self.keys[table] = np.delete(self.keys[table], np.searchsorted(self.keys[table], present))
                self.modified_keys.append(present)

    def replace_table(self, table: str, sorted_keys: np.ndarray) -> None:
        old_keys = self.keys[table]
        self.modified_keys += [subtract_keys(old_keys, sorted_keys), subtract_keys(sorted_keys, old_keys)]
        self.keys[table] = sorted_keys

    def add_true_facts(self, keys: np.ndarray) -> None:
        """Make `keys` edges, or examples if their relation is not trained, even those that are held out or rejected."""
        self.withdraw_rejections(keys)
        self.delete_keys(("valid", "test"), keys)
        is_edge = unpack_columns(keys)[1] < self.graph_relation_count
        self.insert_keys("train", keys[is_edge])
        self.insert_keys("few_shot", keys[~is_edge])

    def remove_true_facts(self, keys: np.ndarray) -> np.ndarray:
        """Delete `keys` and their symmetric reverses, with their marks and provenance. Return those that were true."""
        keys = self.include_reverses(keys)
        keys = keys[self.is_in_tables(keys)]
        if len(keys):
            self.delete_keys((*TRUE_TABLES, "marked"), keys)
            self.provenance = self.provenance.filter_rows(~is_member(self.provenance.keys, keys))
        return keys

    def withdraw_rejections(self, keys: np.ndarray) -> None:
        self.delete_keys(("rejected", "marked"), intersect_keys(self.include_reverses(keys), self.keys["rejected"]))

    def apply_rejections(self, rejected_keys: np.ndarray, review_rows: Sequence[ReviewRow]) -> None:
        """Record the marks, and reject `rejected_keys` even if they are true, unless their latest mark accepts them."""
        row_keys = self.encode_rows(review_rows)
        canonical_keys = np.minimum(row_keys, self.reverse_symmetric_keys(row_keys)).tolist()
        latest_rows = dict(zip(canonical_keys, review_rows, strict=True))
        is_accepted = np.array([latest_rows[key].is_accepted for key in canonical_keys], bool)
        is_current = is_accepted == [row.is_accepted for row in review_rows]
        rejected_keys = subtract_keys(rejected_keys, self.include_reverses(row_keys[is_accepted]))
        if len(removed_keys := self.remove_true_facts(rejected_keys)):
            message = f"{self.describe_fact(removed_keys[0])} is rejected or false, but was a fact; removed"
            if row := latest_rows.get(min(removed_keys[0], self.reverse_symmetric_keys(removed_keys[:1])[0])):
                message = f"{row.source.name}, line {row.line}: {message}"
            log.warning(f"{message}, with {len(removed_keys) - 1:,} more." if len(removed_keys) > 1 else f"{message}.")
        self.insert_keys("rejected", rejected_keys)
        self.insert_keys("marked", row_keys[is_current])

    def find_used_indices(self, tables: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the masks of the entities and of the relations that occur in `tables`."""
        is_used_N = np.zeros(len(self.entities), bool)
        is_used_R = np.zeros(len(self.relations), bool)
        for table in tables:
            head, relation, tail = unpack_columns(self.keys[table])
            is_used_N[head] = is_used_N[tail] = is_used_R[relation] = True
        return is_used_N, is_used_R

    def sort_vocabularies(
        self, droppable_ids: tuple[Sequence[str], Sequence[str]] = ((), ())
    ) -> tuple[np.ndarray, np.ndarray]:
        """Stably sort the ids by the first split that has them. Return each entity's and each relation's new index.

        The first `graph_relation_count` relations keep their indices, even without a fact. The entities and the
        relations in `droppable_ids` are `DROPPED` if they are in no fact.
        """
        if not len(self.keys["train"]):
            raise KgrlError("Every fact is rejected, removed or marked as unsure, which leaves nothing to train on.")
        check_size("The graph", "facts", sum(len(self.keys[table]) for table in TRUE_TABLES))
        table_groups = [*([split] for split in SPLITS), ["few_shot", "rejected"]]
        is_used_GN, is_used_GR = map(np.array, zip(*map(self.find_used_indices, table_groups), strict=True))
        is_used_GR[0, : self.graph_relation_count] = True
        self.graph_relation_count = int(is_used_GR[0].sum())
        self.entities, new_entity_N = _sort_vocabulary(self.entities, is_used_GN, droppable_ids[0])
        self.relations, new_relation_R = _sort_vocabulary(self.relations, is_used_GR, droppable_ids[1])
        check_size("The graph", "entities", len(self.entities))
        check_size("The graph", "relations", len(self.relations))
        for table, keys in self.keys.items():
            if (new_keys := reindex_keys(keys, new_entity_N, new_relation_R)) is not keys:
                self.keys[table] = np.sort(new_keys[new_keys >= 0], kind="stable")
        self.provenance = self.provenance.replace_keys(reindex_keys(self.provenance.keys, new_entity_N, new_relation_R))
        self.symmetric = frozenset(filter(self.relations.__contains__, self.symmetric))
        return new_entity_N, new_relation_R


def encode_dictionary(column: Sequence[str], kind: str) -> tuple[list[str], np.ndarray]:
    """Return the distinct cells of `column`, and the index among them of each cell."""
    try:
        encoded = pa.array(column, pa.large_string()).dictionary_encode()
    except UnicodeEncodeError as error:
        raise KgrlError(f"The {kind} id {error.object!a} contains an unpaired surrogate. Remove it.") from None
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def _sort_vocabulary(
    vocabulary: Vocabulary, is_used_GN: np.ndarray, droppable_ids: Sequence[str]
) -> tuple[Vocabulary, np.ndarray]:
    """Sort `vocabulary` by the first group of tables that uses each id. An unused id belongs to the last group."""
    is_used_N = is_used_GN.any(0)
    is_kept_N = np.ones(len(vocabulary), bool)
    is_kept_N[list(map(vocabulary.index, droppable_ids))] = False
    order = np.argsort(np.where(is_used_N, is_used_GN.argmax(0), len(is_used_GN) - 1), kind="stable")
    order = order[(is_kept_N | is_used_N)[order]]
    new_index_N = np.full(len(vocabulary), DROPPED)
    new_index_N[order] = np.arange(len(order))
    return vocabulary if is_identity(new_index_N) else vocabulary.select_indices(order.tolist()), new_index_N
