"""Updates a data set: adds or removes facts, examples and marks, or follows a new export."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from kgrl.data.changes import DatasetUpdate, finish_update
from kgrl.data.dataset import Dataset, resolve_relations
from kgrl.data.fact_keys import intersect_keys, is_member, reindex_keys, subtract_keys, unite_keys, unpack_columns
from kgrl.data.fact_tables import TRUE_TABLES, FactTables
from kgrl.data.provenance import Provenance
from kgrl.data.raw_graph import FactColumns, RawGraph, merge_metadata
from kgrl.data.readers.review_table import check_labeled
from kgrl.data.review_validation import validate_review_rows
from kgrl.data.vocabulary import BLANK_METADATA, Metadata, Vocabulary
from kgrl.errors import KgrlError, format_suggestion

log = logging.getLogger(__name__)


def extend_dataset(
    dataset: Dataset, addition: RawGraph, few_shot_metadata: Metadata | None = None, symmetric: Iterable[str] = ()
) -> DatasetUpdate:
    """Add the facts of `addition` as edges, even those held out or rejected, and then apply its rejections.

    A fact of a few-shot relation joins its support set instead. If `few_shot_metadata`, the relations' names and
    descriptions, is not None, all added facts must be of few-shot relations, which may be new.
    """
    check_labeled(addition.sources)
    old, tables = _copy_tables(dataset)
    trained_relations = set(dataset.relations.ids[: dataset.graph_relation_count])
    new_metadata = {id_: text for id_, text in (few_shot_metadata or {}).items() if id_ not in trained_relations}
    entities = dataset.entities.merge_metadata(addition.entity_metadata)
    relations = dataset.relations.merge_metadata(new_metadata)
    if addition.review_rows:
        ordinary = _resolve_ids(addition.get_ordinary_facts(), entities, relations)
        known_entities = entities.merge_ids([*ordinary.heads, *ordinary.tails])
        known_relations = relations.merge_ids(ordinary.relations)
        validate_review_rows(addition.review_rows, known_entities, known_relations, extends_model=True)
    added = _resolve_ids(addition.facts, entities, relations)
    rejected = _resolve_ids(addition.rejected, entities, relations)
    taught_relations = set(dataset.decode_facts(dataset.few_shot).relations)
    _check_relations(set(added.relations), trained_relations, taught_relations, few_shot_metadata is not None)
    entities = _fill_metadata(entities, addition, [*added.heads, *added.tails])
    relations = _fill_metadata(relations, addition, list(set(added.relations) - trained_relations))
    tables.entities = entities.merge_ids([*rejected.heads, *rejected.tails])
    tables.relations = relations.merge_ids(rejected.relations)
    tables.symmetric |= resolve_relations(relations, symmetric)
    added_keys = tables.encode_facts(added)
    tables.add_true_facts(added_keys)
    tables.provenance = tables.provenance.merge_rows(Provenance.from_rows(added_keys, added.provenance))
    # The earlier rejections are included, since a new declaration extends them to their reverses.
    tables.apply_rejections(unite_keys(tables.keys["rejected"], tables.encode_facts(rejected)), addition.review_rows)
    return finish_update(old, tables)


def reduce_dataset(dataset: Dataset, removal: RawGraph, symmetric: Iterable[str] = ()) -> DatasetUpdate:
    """Undo `extend_dataset`: delete the facts of `removal`, and withdraw its rejections and declarations."""
    check_labeled(removal.sources)
    validate_review_rows(removal.review_rows, dataset.entities, dataset.relations, extends_model=True)
    old, tables = _copy_tables(dataset)
    if undeclared := resolve_relations(dataset.relations, symmetric) - dataset.symmetric:
        raise KgrlError(f'The relation "{min(undeclared)}" is not declared symmetric. Leave out --symmetric.')
    accepted = {row.ids for row in removal.review_rows if row.is_accepted}
    rejections = [row for row in removal.review_rows if row.ids not in accepted]
    if row := next(compress(rejections, tables.is_in_tables(tables.encode_rows(rejections))), None):
        remedy = "To apply the marks, which removes the rejected facts, give the file to `kgrl add`."
        raise row.source.make_error(f"`remove` withdraws marks, but this one was not applied. {remedy}", row.line)
    ordinary = removal.get_ordinary_facts()
    if ordinary:
        _check_false_rows_applied(tables, removal)
    facts = FactColumns.concatenate([removal.facts, removal.rejected])
    true_keys, is_true = _find_facts(tables, facts, TRUE_TABLES)
    _, is_rejected = _find_facts(tables, facts, ["rejected"])
    if missing := list(facts.filter_rows(~is_true & ~is_rejected)):
        example = f"({', '.join(missing[0])})"
        if len(missing) == len(facts):
            raise KgrlError(f"The model has none of these facts, such as {example}. Check the ids and the columns.")
        log.warning(f"The model does not have {len(missing):,} of the facts, such as {example}; ignored.")
    tables.remove_true_facts(true_keys)
    withdrawn = FactColumns.concatenate([ordinary, removal.rejected])
    tables.withdraw_rejections(_find_facts(tables, withdrawn, ["rejected"])[0])
    tables.symmetric -= resolve_relations(dataset.relations, symmetric)
    return finish_update(old, tables)


def synchronize_dataset(dataset: Dataset, export: Dataset) -> DatasetUpdate:
    """Replace the facts and known negatives of `dataset` with those of `export`, and apply its marks on top of them.

    A taught relation keeps its examples if `export` has no training fact of it. Names are kept unless replaced.
    """
    check_labeled(export.sources)
    old, tables = _copy_tables(dataset)
    entity_metadata = export.entities.get_metadata(range(len(export.entities)))
    tables.entities = dataset.entities.merge_metadata(entity_metadata)
    tables.relations = dataset.relations.merge_metadata(export.relations.get_metadata(range(len(export.relations))))
    tables.symmetric |= export.symmetric
    entity_N = np.fromiter(map(tables.entities.index, export.entities.ids), np.int64)
    relation_R = np.fromiter(map(tables.relations.index, export.relations.ids), np.int64)
    exported = {
        name: np.sort(reindex_keys(keys, entity_N, relation_R)) for name, keys in export.to_tables().keys.items()
    }
    if not is_member(exported["train"], old.keys["train"]).any():
        example = ", ".join(next(iter(export.decode_facts(export.train[:1]))))
        raise KgrlError(
            f"The data shares no fact with the model's graph: it has facts such as ({example}). Check the ids and the "
            "column order, or train a new model on it."
        )
    _follow_splits(tables, exported)
    earlier_marks = subtract_keys(old.keys["marked"], tables.include_reverses(exported["marked"]))
    accepted = subtract_keys(earlier_marks, old.keys["rejected"])
    tables.remove_true_facts(exported["rejected"])
    tables.replace_table("marked", exported["marked"])
    tables.replace_table("rejected", exported["rejected"])
    tables.add_true_facts(accepted[~tables.is_in_tables(accepted)])
    tables.withdraw_rejections(accepted)
    rejected = intersect_keys(earlier_marks, old.keys["rejected"])
    if len(overruled := tables.remove_true_facts(rejected)):
        example = tables.describe_fact(overruled[0])
        log.warning(f"A reviewer rejected {len(overruled):,} of the data's facts, such as {example}; left out.")
    tables.insert_keys("rejected", rejected)
    tables.insert_keys("marked", earlier_marks)

    origins = export.provenance.replace_keys(reindex_keys(export.provenance.keys, entity_N, relation_R))
    old_keys = old.provenance.keys
    is_kept = ~is_member(old_keys, origins.keys) & is_member(old_keys, tables.keys["few_shot"])
    is_kept |= old.provenance.is_suggested & is_member(old_keys, tables.keys["marked"])
    origins = old.provenance.filter_rows(is_kept).merge_rows(origins)
    tables.provenance = origins.filter_rows(tables.is_in_tables(origins.keys))

    is_stale_N = ~tables.find_used_indices(["train", "few_shot"])[0]
    is_stale_N[entity_N] = False
    stale_entities = np.flatnonzero(is_stale_N).tolist()
    # An export without names or descriptions says nothing about those that came from another file.
    if any(name or description for name, description, _ in entity_metadata.values()):
        tables.entities = tables.entities.clear_metadata(stale_entities)
    return finish_update(old, tables, stale_entities)


def _check_false_rows_applied(tables: FactTables, removal: RawGraph) -> None:
    """Raise a KgrlError unless `tables` rejects every false row of `removal`, as it does after `add` of that data."""
    reviewed = {row.ids for row in removal.review_rows}
    _, is_rejected = _find_facts(tables, removal.rejected, ["rejected"])
    if fact := next((fact for fact in removal.rejected.filter_rows(~is_rejected) if fact not in reviewed), None):
        raise KgrlError(
            f"The data has both true rows and false or deleted rows, such as ({', '.join(fact)}), and `remove` would "
            "delete both. To apply it, give it to `kgrl add`. To remove every row, add --truth-column none."
        )


def _follow_splits(tables: FactTables, exported: dict[str, np.ndarray]) -> None:
    """Give `tables` the `exported` splits. No fact moves away from training, since the weights would leak it."""
    held_out = unite_keys(exported["valid"], exported["test"])
    learned = held_out[tables.is_in_tables(held_out, ["train", "few_shot", "removed"])]
    validated = intersect_keys(exported["test"], tables.keys["valid"])
    if leaked_count := len(learned) + len(validated):
        log.warning(f"{leaked_count:,} of the data's held-out facts keep their split, since the model has used them.")
    facts = unite_keys(exported["train"], exported["few_shot"], learned)
    is_edge = unpack_columns(facts)[1] < tables.graph_relation_count
    examples = tables.keys["few_shot"]
    exported_relations = unpack_columns(unite_keys(exported["train"], exported["few_shot"]))[1]
    kept_examples = examples[~np.isin(unpack_columns(examples)[1], exported_relations)]
    tables.replace_table("train", facts[is_edge])
    tables.replace_table("few_shot", unite_keys(facts[~is_edge], kept_examples))
    tables.replace_table("valid", subtract_keys(unite_keys(exported["valid"], validated), learned))
    tables.replace_table("test", subtract_keys(exported["test"], unite_keys(learned, validated)))


def _copy_tables(dataset: Dataset) -> tuple[FactTables, FactTables]:
    """Return the tables of `dataset`, and a copy to edit."""
    tables = dataset.to_tables()
    return tables, replace(tables, keys=dict(tables.keys), modified_keys=[])


def _find_facts(tables: FactTables, facts: FactColumns, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys and the mask of the `facts` that are in the tables `names`, if only as symmetric reverses."""
    vocabularies = (tables.entities, tables.relations, tables.entities)
    is_found = np.array([all(map(Vocabulary.has_id_or_name, vocabularies, fact)) for fact in facts], bool)
    keys = tables.encode_facts(facts.filter_rows(is_found))
    is_present = tables.is_in_tables(keys, names) | tables.is_in_tables(tables.reverse_symmetric_keys(keys), names)
    is_found[np.flatnonzero(is_found)] = is_present
    return keys[is_present], is_found


def _fill_metadata(vocabulary: Vocabulary, addition: RawGraph, ids: list[str]) -> Vocabulary:
    """Add `ids` to `vocabulary`. The optional names in `addition` apply only where it has none; types are added."""
    optional = addition.collect_metadata(vocabulary.kind, {}, ids)
    existing = vocabulary.get_metadata(vocabulary.index(id_) for id_ in optional if id_ in vocabulary)
    return vocabulary.merge_metadata(merge_metadata(dict.fromkeys(ids, BLANK_METADATA), optional, existing))


def _check_relations(added: set[str], trained: set[str], few_shot: set[str], is_few_shot: bool) -> None:
    """Raise a KgrlError if `added` has a trained relation when `is_few_shot`, or an unknown relation when not."""
    if is_few_shot and (overlap := added & trained):
        raise KgrlError(f'The model was trained on the relation "{min(overlap)}". Give its facts to `kgrl add`.')
    if not is_few_shot and (unknown := added - trained - few_shot):
        relation = min(unknown)
        hint = format_suggestion(relation, sorted(trained | few_shot))
        raise KgrlError(f'The model has not learned the relation "{relation}".{hint} Give a new one to `kgrl teach`.')


def _resolve_ids(facts: FactColumns, entities: Vocabulary, relations: Vocabulary) -> FactColumns:
    """Return `facts` with each cell that is a name, and not an id, replaced by that name's id."""
    return replace(
        facts,
        heads=list(map(entities.resolve_id, facts.heads)),
        relations=list(map(relations.resolve_id, facts.relations)),
        tails=list(map(entities.resolve_id, facts.tails)),
    )
