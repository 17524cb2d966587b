"""A graph's facts as index arrays, numbered so that neither row order nor held-out facts affect training."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kgrl.data.fact_keys import pack_facts, subtract_keys, unite_keys, unpack_facts
from kgrl.data.fact_tables import SPLITS, TABLES, FactTables, encode_dictionary
from kgrl.data.limits import check_size
from kgrl.data.provenance import Provenance
from kgrl.data.raw_graph import FactColumns, ReviewRow
from kgrl.data.rdf_types import update_rdf_types
from kgrl.data.source import InputFile
from kgrl.data.vocabulary import BLANK_METADATA, Metadata, Vocabulary
from kgrl.errors import KgrlError

log = logging.getLogger(__name__)

NO_FACTS = np.zeros((0, 3), np.int32)
EMPTY_FACT_COLUMNS = FactColumns()


class DuplicateCounts(NamedTuple):
    """The number of rows dropped as duplicates, by cause."""

    within_splits: int = 0
    train_also_held_out: int = 0
    valid_also_in_test: int = 0


@dataclass(frozen=True, eq=False)
class Dataset:
    """A graph and its splits.

    Each table of facts is an int32 array [n, 3] of (head, relation, tail), sorted and without duplicates. The splits,
    `few_shot` and `rejected` are disjoint. Ids that occur in `train` have the lowest indices. Then come those first
    seen in `valid`, then in `test`, and last the others. Each group is sorted by id, until an update appends to it.
    """

    entities: Vocabulary
    relations: Vocabulary
    train: NDArray[np.int32]
    valid: NDArray[np.int32]
    test: NDArray[np.int32]
    few_shot: NDArray[np.int32]
    """The support sets of the relations that `teach` added. They are not edges of the graph."""
    rejected: NDArray[np.int32]
    """Known negatives: rejected by a reviewer, or marked as false in the data."""
    marked: NDArray[np.int32]
    """The facts that a reviewer labeled. Those that are not in `rejected` were accepted."""
    removed: NDArray[np.int32]
    """Former edges that the weights were trained on. They are never held out if they return."""
    provenance: Provenance
    graph_relation_count: int
    """The number of relations that `train` has or had: one keeps its index after its last fact is removed."""
    symmetric: frozenset[str] = frozenset()
    """The ids of the relations for which the user declared (a, r, b) and (b, r, a) to be the same fact."""
    sources: tuple[InputFile, ...] = ()
    """Diagnostics from loading. A saved model stores neither these nor `duplicate_counts`."""
    duplicate_counts: DuplicateCounts = field(default_factory=DuplicateCounts)
    training_dataset: Dataset | None = None
    """For a directory with an `inference` file: the graph that the base models train on. It shares the first
    `graph_relation_count` relation indices, and `train` then holds the inference facts. A saved model omits it."""

    def __repr__(self) -> str:
        return (
            f"<Dataset: {len(self.entities):,} entities, {len(self.relations):,} relations, "
            f"{len(self.train):,} train, {len(self.valid):,} valid and {len(self.test):,} test facts>"
        )

    @classmethod
    def from_tables(cls, tables: FactTables) -> Dataset:
        facts: dict[str, Any] = {table: unpack_facts(keys) for table, keys in tables.keys.items()}
        return cls(
            tables.entities,
            tables.relations,
            **facts,
            provenance=tables.provenance,
            graph_relation_count=tables.graph_relation_count,
            symmetric=tables.symmetric,
        )

    def to_tables(self) -> FactTables:
        keys = {table: pack_facts(getattr(self, table)) for table in TABLES}
        return FactTables(
            self.entities, self.relations, self.provenance, keys, self.symmetric, self.graph_relation_count
        )

    @property
    def symmetric_relations(self) -> tuple[int, ...]:
        return tuple(sorted(map(self.relations.index, self.symmetric)))

    def declare_symmetric(self, relations: Iterable[str]) -> Dataset:
        """Return a data set in which `relations`, given by id or name, are also symmetric."""
        ids = resolve_relations(self.relations, relations)
        if ids <= self.symmetric:
            return self
        declared = replace(self, symmetric=self.symmetric | ids)
        tables = declared.to_tables()
        reverses = tables.reverse_symmetric_keys(tables.keys["rejected"])
        if len(conflicts := reverses[tables.is_in_tables(reverses)]):
            raise KgrlError(
                f"--symmetric contradicts the fact {tables.describe_fact(conflicts[0])}, whose reverse is rejected. "
                "Run `kgrl add MODEL --symmetric RELATION` first, which removes such facts."
            )
        return declared

    def decode_facts(self, facts_N3: np.ndarray) -> FactColumns:
        """Convert the indices in `facts_N3` to ids."""
        columns = zip((self.entities, self.relations, self.entities), facts_N3.T.tolist(), strict=True)
        heads, relations, tails = (list(map(vocabulary.ids.__getitem__, column)) for vocabulary, column in columns)
        return FactColumns(heads, relations, tails)


def build_dataset(
    train: FactColumns,
    valid: FactColumns,
    test: FactColumns,
    entity_metadata: Metadata,
    relation_metadata: Metadata,
    rejected: FactColumns = EMPTY_FACT_COLUMNS,
    review_rows: Sequence[ReviewRow] = (),
    symmetric: Iterable[str] = (),
) -> Dataset:
    """Index the splits. A fact in several splits stays in the last, so a held-out fact is never an edge.

    A fact in `rejected` is in no split, unless the last of its `review_rows` accepts it.
    """
    facts = FactColumns.concatenate([train, valid, test])
    check_size("The graph", "facts", len(facts))
    entity_ids, endpoint_2N = encode_dictionary([*facts.heads, *facts.tails], "entity")
    relation_ids, relation_N = encode_dictionary(facts.relations, "relation")
    entities = _build_used_vocabulary("entity", entity_ids, entity_metadata)
    relations = _build_used_vocabulary("relation", relation_ids, relation_metadata)
    head_N, tail_N = np.fromiter(map(entities.index, entity_ids), np.int32)[endpoint_2N].reshape(2, -1)
    relation_N = np.fromiter(map(relations.index, relation_ids), np.int32)[relation_N]
    key_N = pack_facts(np.column_stack([head_N, relation_N, tail_N]))
    tables = FactTables(entities, relations, Provenance.from_rows(key_N, facts.provenance))
    tables.symmetric = resolve_relations(relations, symmetric)
    duplicate_counts = _assign_splits(tables, np.split(key_N, [len(train), len(train) + len(valid)]))

    vocabularies = (entities, relations, entities)
    known_rows = [row for row in review_rows if all(map(Vocabulary.__contains__, vocabularies, row.ids))]
    if stale := {row.ids for row in review_rows} - {row.ids for row in known_rows}:  # A mark never creates an id.
        log.warning(f"{len(stale):,} rejected facts have an entity or relation that is not in the graph; ignored.")
        rejected = rejected.filter_rows([fact not in stale for fact in rejected])
    tables.entities = entities.merge_ids([*rejected.heads, *rejected.tails])
    tables.relations = relations.merge_ids(rejected.relations)
    tables.apply_rejections(tables.encode_facts(rejected), known_rows)
    update_rdf_types(tables)
    tables.sort_vocabularies()
    return replace(Dataset.from_tables(tables), duplicate_counts=duplicate_counts)


def build_vocabulary(kind: str, ids: list[str], metadata: Metadata) -> Vocabulary:
    """Return the sorted vocabulary of `ids`, with their entries in `metadata`."""
    return Vocabulary(kind, []).merge_metadata({id_: metadata.get(id_, BLANK_METADATA) for id_ in ids})


def resolve_relations(vocabulary: Vocabulary, relations: Iterable[str]) -> frozenset[str]:
    """Return the ids of `relations`, which are ids or names, or raise a KgrlError for an unknown one."""
    return frozenset(vocabulary.ids[vocabulary.index(relation)] for relation in relations)


def _build_used_vocabulary(kind: str, used_ids: list[str], metadata: Metadata) -> Vocabulary:
    if metadata and used_ids and metadata.keys().isdisjoint(used_ids):
        log.warning(
            f'No id in the {kind} file occurs in a fact: it has "{min(metadata)}" where the facts have '
            f'"{min(used_ids)}". Its names, descriptions and types have no effect.'
        )
    vocabulary = build_vocabulary(kind, [*used_ids, *metadata], metadata)
    check_size("The graph", "entities" if kind == "entity" else "relations", len(vocabulary))
    return vocabulary


def _assign_splits(tables: FactTables, keys_by_split: list[np.ndarray]) -> DuplicateCounts:
    """Put each distinct fact in the last split that has it, or its symmetric reverse, and count the dropped rows."""
    train, valid, test = (unite_keys(np.sort(keys)) for keys in keys_by_split)
    held_out = tables.include_reverses(unite_keys(valid, test))
    disjoint_keys = subtract_keys(train, held_out), subtract_keys(valid, tables.include_reverses(test)), test
    tables.keys |= zip(SPLITS, disjoint_keys, strict=True)
    if tables.symmetric:
        tables.provenance = tables.provenance.filter_rows(tables.is_in_tables(tables.provenance.keys))
    if train_overlap := len(train) - len(tables.keys["train"]):
        log.warning(f"Removed from train {train_overlap:,} of its facts that are also in valid or test.")
    if valid_overlap := len(valid) - len(tables.keys["valid"]):
        log.warning(f"Removed from valid {valid_overlap:,} of its facts that are also in test.")
    if train_overlap == len(train) > 0:
        raise KgrlError("Every training fact is also in valid or test, which leaves nothing to train on.")
    within_splits = sum(map(len, keys_by_split)) - len(train) - len(valid) - len(test)
    return DuplicateCounts(within_splits, train_overlap, valid_overlap)
