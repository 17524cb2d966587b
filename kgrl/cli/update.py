"""The `add`, `remove`, `sync` and `teach` commands, which update a model without retraining it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import kgrl
from kgrl.cli.options import OutputPath, ReadOptionsParameter
from kgrl.cli.output import print_line
from kgrl.errors import format_suggestion
from kgrl.layout import DEFAULT_LAYOUT
from kgrl.report.formatting import format_completeness, format_count, format_few_shot_summary

if TYPE_CHECKING:
    from kgrl.data import Dataset
    from kgrl.data.changes import Changes, Triple
    from kgrl.model import Model

log = logging.getLogger(__name__)

MAX_DISPLAYED_IDS = 3
MAX_DISPLAYED_FACTS = 20
TYPO_SIMILARITY_THRESHOLD = 80
"""The similarity to an existing name, in percent, from which a new id is reported as a possible typo."""


def add(
    model: Path,
    /,
    *facts: Path,
    out: OutputPath,
    entities: Path | None = None,
    layout: ReadOptionsParameter = DEFAULT_LAYOUT,
    overwrite: bool = False,
) -> None:
    """Add facts, entities or a review's marks to a model, without training it again.

    Args:
        model: A model directory written by `kgrl train`.
        facts: Files of facts and entities, or the marks that a review page downloaded.
        out: Where to save the updated model.
        entities: A file of id, name, description and type for entities.
        overwrite: Replace an existing model, even MODEL itself.
    """
    old_dataset, updated_model, changes = _update_model(
        model, out, overwrite, lambda source: source.add(facts or None, entities=entities, layout=layout)
    )
    added = format_count(len(changes.added), "fact")
    rejected = format_count(len(updated_model.dataset.rejected), "fact is", "facts are")
    print_line(
        f"Added {added} and {_describe_new_entities(old_dataset, changes)}; {rejected} now rejected. Saved to {out}."
    )
    _print_facts("Removed", "-", changes.removed, old_dataset)
    _print_other_changes(old_dataset, updated_model.dataset, changes)


def remove(
    model: Path,
    /,
    *facts: Path,
    out: OutputPath,
    layout: ReadOptionsParameter = DEFAULT_LAYOUT,
    overwrite: bool = False,
) -> None:
    """Remove facts, a taught relation's examples or a review's marks from a model, without training it again.

    Args:
        model: A model directory written by `kgrl train`.
        facts: Files of facts, examples or marks. Every listed fact is removed.
        out: Where to save the updated model.
        overwrite: Replace an existing model, even MODEL itself.
    """
    old_dataset, updated_model, changes = _update_model(
        model, out, overwrite, lambda source: source.remove(facts or None, layout=layout)
    )
    _print_facts("Removed", "-", changes.removed, old_dataset, prints_zero=True)
    _print_other_changes(old_dataset, updated_model.dataset, changes)
    print_line(f"Saved to {out}.")


def sync(
    model: Path,
    /,
    *data: Path,
    out: OutputPath,
    entities: Path | None = None,
    relations: Path | None = None,
    layout: ReadOptionsParameter = DEFAULT_LAYOUT,
    overwrite: bool = False,
) -> None:
    """Make a model follow a new export of its graph, keeping the review's marks, without training it again.

    Args:
        model: A model directory written by `kgrl train`.
        data: The whole graph, as for train: one or more files, or a directory.
        out: Where to save the updated model.
        entities: A file of id, name, description and type for entities.
        relations: A file of id, name and description for relations.
        overwrite: Replace an existing model, even MODEL itself.
    """
    old_dataset, updated_model, changes = _update_model(
        model, out, overwrite, lambda source: source.sync(data, entities=entities, relations=relations, layout=layout)
    )
    _print_facts("Added", "+", changes.added, updated_model.dataset, prints_zero=True)
    _print_facts("Removed", "-", changes.removed, old_dataset, prints_zero=True)
    if changes.new_entities:
        print_line(f"Added {_describe_new_entities(old_dataset, changes)}.")
    if changes.new_relations:
        relations_text = _describe_ids(changes.new_relations, "new relation")
        print_line(f"Taught {relations_text}. Paths use such a relation only after training from scratch.")
    if changes.rejected:
        print_line(f"Rejected {format_count(len(changes.rejected), 'more fact')}.")
    _print_other_changes(old_dataset, updated_model.dataset, changes)
    print_line(f"The model has {format_count(len(updated_model.dataset.marked), 'mark')} from reviews. Saved to {out}.")


def teach(
    model: Path,
    /,
    *examples: Path,
    out: OutputPath,
    relations: Path | None = None,
    layout: ReadOptionsParameter = DEFAULT_LAYOUT,
    overwrite: bool = False,
) -> None:
    """Teach a model new relations, from one or more facts of each.

    Args:
        model: A model directory written by `kgrl train`.
        examples: Files of facts of the new relations.
        out: Where to save the updated model.
        relations: A file of id, name and description for the new relations.
        overwrite: As for add.
    """
    old_dataset, updated_model, changes = _update_model(
        model, out, overwrite, lambda source: source.teach(examples, relations=relations, layout=layout)
    )
    old_names = [*old_dataset.relations.ids, *old_dataset.relations.names]
    for relation in changes.new_relations:
        if relation not in old_dataset.relations and (
            hint := format_suggestion(relation, old_names, TYPO_SIMILARITY_THRESHOLD)
        ):
            log.warning(f'"{relation}" is a new relation.{hint}')
    changed_relations = {relation for _, relation, _ in changes.added}
    for summary in updated_model.taught():
        if summary.relation in changed_relations:
            print_line(format_few_shot_summary(summary))
    new_entities = _describe_new_entities(old_dataset, changes)
    print_line(f"Taught {format_count(len(changed_relations), 'relation')}, with {new_entities}. Saved to {out}.")
    _print_facts("Removed", "-", changes.removed, old_dataset)


def _update_model(
    path: Path, out: Path, overwrite: bool, update: Callable[[Model], Model]
) -> tuple[Dataset, Model, Changes]:
    """Apply `update` to the model at `path` and save it to `out`. Return the old dataset, the model and its changes."""
    from kgrl.atomic_io import lock_run_directory
    from kgrl.serialization import check_output_directory, get_run_directory

    check_output_directory(out, overwrite)
    with lock_run_directory(get_run_directory(out)):  # Concurrent updates of one model would lose each other's facts.
        source_model = kgrl.load(path)
        updated_model = update(source_model)
        updated_model.save(out, overwrite)
    if updated_model.completeness != source_model.completeness:
        log.info(f"{format_completeness(updated_model.completeness)} It was {source_model.completeness.value:.0%}.")
    assert updated_model.changes
    return source_model.dataset, updated_model, updated_model.changes


def _print_facts(verb: str, sign: str, facts: list[Triple], dataset: Dataset, prints_zero: bool = False) -> None:
    if facts or prints_zero:
        print_line(f"{verb} {format_count(len(facts), 'fact')}{':' if facts else '.'}")
    get_name = dataset.entities.get_display_name
    for head, relation, tail in facts[:MAX_DISPLAYED_FACTS]:
        print_line(f"  {sign} {get_name(head)} -{dataset.relations.get_display_name(relation)}-> {get_name(tail)}")
    if len(facts) > MAX_DISPLAYED_FACTS:
        print_line(f"  and {len(facts) - MAX_DISPLAYED_FACTS:,} more")


def _print_other_changes(old: Dataset, new: Dataset, changes: Changes) -> None:
    if changes.removed_entities:
        print_line(f"No fact is left of {_describe_ids(changes.removed_entities, 'entity', 'entities')}.")
    if changes.removed_relations:
        print_line(f"No fact is left of {_describe_ids(changes.removed_relations, 'relation')}.")
    if changes.renamed_entities:
        print_line(f"{format_count(len(changes.renamed_entities), 'entity has', 'entities have')} a new name.")
    if changes.retyped_entities:
        print_line(f"{format_count(len(changes.retyped_entities), 'entity has', 'entities have')} new types.")
    if changes.unrejected:
        print_line(f"{format_count(len(changes.unrejected), 'fact is', 'facts are')} no longer rejected.")
    for split, old_facts, new_facts in (("valid", old.valid, new.valid), ("test", old.test, new.test)):
        if len(old_facts) != len(new_facts):
            print_line(f"The {split} split has {format_count(len(new_facts), 'fact')}; it had {len(old_facts):,}.")
    if old.symmetric != new.symmetric:
        print_line(f"Declared symmetric: {', '.join(sorted(new.symmetric)) or 'no relation'}.")


def _describe_new_entities(old_dataset: Dataset, changes: Changes) -> str:
    """Count and list the new entities, and warn of possible typos: a mistyped id creates an entity."""
    for id_ in changes.new_entities[:MAX_DISPLAYED_IDS]:
        if hint := format_suggestion(id_, old_dataset.entities.names, TYPO_SIMILARITY_THRESHOLD):
            log.warning(f'"{id_}" is a new entity.{hint}')
    return _describe_ids(changes.new_entities, "new entity", "new entities")


def _describe_ids(ids: list[str], noun: str, plural: str = "") -> str:
    displayed_ids = [*ids[:MAX_DISPLAYED_IDS], "..."] if len(ids) > MAX_DISPLAYED_IDS else ids
    return format_count(len(ids), noun, plural) + (f" ({', '.join(displayed_ids)})" if ids else "")
