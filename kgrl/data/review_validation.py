"""Checks that each labeled row of a review file refers to one existing head, relation and tail."""

from collections.abc import Hashable, Sequence

from kgrl.data.coercion import is_coerced_from, list_displayed_values, list_stored_values
from kgrl.data.raw_graph import ReviewRow
from kgrl.data.readers.review_table import FACT_COLUMNS, KEY_COLUMN, encode_key
from kgrl.data.vocabulary import Vocabulary
from kgrl.errors import format_suggestion


def validate_review_rows(
    rows: Sequence[ReviewRow], entities: Vocabulary, relations: Vocabulary, *, extends_model: bool
) -> None:
    """Raise a KgrlError for the first of `rows` with an id that is unknown, or may be another id after coercion.

    With `extends_model`, a name may stand for its id. Without it, the graph may have changed since the review, so an
    intact rejection may have an unknown id; `build_dataset` drops it with a warning.
    """
    cells = {cell for row in rows if not row.is_exact for cell in row.ids}
    originals = {vocabulary.kind: find_originals(cells, vocabulary) for vocabulary in (entities, relations)}
    for row in rows:
        for index, vocabulary in enumerate((entities, relations, entities)):
            cell = row.ids[index]
            if not row.is_exact and cell in originals[vocabulary.kind]:
                _validate_ambiguous_id(row, index, vocabulary, originals[vocabulary.kind][cell])
            allows_name = extends_model and not row.is_exact
            is_known = vocabulary.has_id_or_name(cell) if allows_name else cell in vocabulary
            if not is_known and (extends_model or row.is_accepted):
                raise row.source.make_error(
                    f'the {FACT_COLUMNS[index]} "{cell}" is no {vocabulary.kind} id of the graph, and a mark cannot '
                    f"create one.{format_suggestion(cell, vocabulary.ids)} Correct or remove the line, "
                    f"or give the {vocabulary.kind} in a file without marks.",
                    row.line,
                )


def find_originals(cells: set[str], vocabulary: Vocabulary) -> dict[str, list[str]]:
    """Map each of `cells` that is a coerced form of other ids in `vocabulary` to those ids."""
    cells_by_value: dict[Hashable, set[str]] = {}
    for cell in cells:
        for value in list_displayed_values(cell):
            cells_by_value.setdefault(value, set()).add(cell)
    originals: dict[str, list[str]] = {}
    for id_ in vocabulary.ids if cells else ():
        for cell in {cell for value in list_stored_values(id_) for cell in cells_by_value.get(value, ())}:
            if cell != id_ and is_coerced_from(cell, id_):
                originals.setdefault(cell, []).append(id_)
    return originals


def _validate_ambiguous_id(row: ReviewRow, index: int, vocabulary: Vocabulary, originals: list[str]) -> None:
    """Refuse `row.ids[index]`, a coerced form of `originals`, unless it is an id and the row has that id's name."""
    cell = row.ids[index]
    name = row.names[index]
    named_originals = [id_ for id_ in originals if is_coerced_from(name, vocabulary.get_display_name(id_))]
    has_matching_name = cell in vocabulary and name == vocabulary.get_display_name(cell)
    if has_matching_name and (row.is_quoted or not named_originals):
        return
    original = (named_originals or originals)[0]
    if cell not in vocabulary or (named_originals and not has_matching_name):
        cause = f'the {FACT_COLUMNS[index]} "{cell}" appears to be "{original}", changed by a spreadsheet.'
        raise row.source.make_error(f"{cause} Restore the id, and import the id columns as text.", row.line)
    cause = f'the graph has both "{cell}" and "{original}", which a spreadsheet saves as "{cell}".'
    remedy = f'If the {FACT_COLUMNS[index]} is "{cell}", write {encode_key(row.ids)} in a column {KEY_COLUMN}'
    raise row.source.make_error(f"{cause} {remedy}; otherwise correct it.", row.line)
