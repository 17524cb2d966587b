"""Review files: the label column, which accepts or rejects a fact, the key column, and cell escaping."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from urllib.parse import quote, unquote

from kgrl.data.coercion import is_coerced_from
from kgrl.data.raw_graph import FactColumns, ReviewRow
from kgrl.data.readers.headers import MAX_HEADER_SEARCH_ROWS, normalize_header
from kgrl.data.readers.table import Table
from kgrl.data.source import InputFile

LABEL_COLUMN = "kgrl_mark"
"""The column for the reviewer's label. Its presence also identifies a file that kgrl wrote."""
KEY_COLUMN = "kgrl_key"
"""The column that repeats a row's ids in a form that no spreadsheet coerces."""
NOTE_COLUMN = "kgrl_note"
"""The column for the reviewer's free text. It is read like any other extra column."""
FACT_COLUMNS = ("head", "relation", "tail")
NAME_COLUMNS = ("head_name", "relation_name", "tail_name")
EVIDENCE_COLUMNS = ("confidence", "evidence")
_KEY_FORMAT = re.compile(r"kgrl:([\w.~%-]+)/([\w.~%-]+)/([\w.~%-]+)", re.ASCII)
_IS_ACCEPTED_BY_LABEL = dict.fromkeys(["accept", "accepted", "yes", "y", "true", "1"], True)
_IS_ACCEPTED_BY_LABEL |= dict.fromkeys(["reject", "rejected", "no", "n", "false", "0"], False)
_UNSURE_LABEL = "unsure"
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")


def escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would otherwise evaluate it as a formula."""
    return f"'{cell}" if cell.startswith(_FORMULA_PREFIXES) else cell


def encode_key(ids: Iterable[str]) -> str:
    """Return the `KEY_COLUMN` cell for the head, relation and tail in `ids`, such as "kgrl:005/knows/a%20b"."""
    return "kgrl:" + "/".join(quote(id_, safe="") for id_ in ids)


def is_review_table(table: Table, has_explicit_columns: bool = False) -> bool:
    """Return whether `table` has a label or key column or, unless `has_explicit_columns`, an export's layout."""
    review_names = {normalize_header(LABEL_COLUMN), normalize_header(KEY_COLUMN)}
    export_names = [normalize_header(name) for name in FACT_COLUMNS + NAME_COLUMNS]
    evidence_names = {normalize_header(name) for name in FACT_COLUMNS + EVIDENCE_COLUMNS}
    for row in range(min(len(table), MAX_HEADER_SEARCH_ROWS)):
        cells = table.get_row(row)
        column_names = [normalize_header(cell) for cell in cells]
        has_key_cell = any(map(_KEY_FORMAT.fullmatch, cells[len(FACT_COLUMNS) :]))
        if has_key_cell or review_names.intersection(column_names):
            return True
        if has_explicit_columns:
            continue
        without_index = [name for name in column_names if name not in ("", "unnamed0")]  # A data frame's index.
        if without_index[: len(export_names)] == export_names:
            return True
        if evidence_names.issubset(column_names):
            other_columns = [column for column in table.columns if normalize_header(column[row]) not in evidence_names]
            return any(_contains_labels(column[row + 1 :]) for column in other_columns)
    return False


def find_review_column(table: Table, header: list[str], name: str) -> int | None:
    """Return the index of the cell of `header` that equals `name` after normalization, or None."""
    indices = [index for index, cell in enumerate(header) if normalize_header(cell) == normalize_header(name)]
    if len(indices) > 1:
        raise table.source.make_error(f"{len(indices)} columns are named {name}. Keep one.")
    return indices[0] if indices else None


def check_labeled(sources: Iterable[InputFile]) -> None:
    """Raise a KgrlError for a review file without labels, whose rows would otherwise all be read as true."""
    for source in sources:
        if source.is_unlabeled:
            remedy = f"Write accept or reject under {LABEL_COLUMN}, and save the file."
            raise source.make_error(f"no suggestion has a mark. {remedy}")


def read_labels(table: Table, header: list[str], column_indices: Mapping[str, int]) -> tuple[Table, list[str]]:
    """Return all rows of a review table, unescaped and with their ids restored, and each row's casefolded label.

    The label of an "unsure" row is blank, and the source counts those rows.
    """
    columns = unescape_table(table).columns
    if (note_index := find_review_column(table, header, NOTE_COLUMN)) is not None:
        # The page also escapes a leading digit, so that a spreadsheet does not coerce the note to a number or a date.
        columns[note_index] = [re.sub(r"^'(?=[-=+@'0-9])", "", note) for note in table.columns[note_index]]
    table = replace(table, columns=columns)
    label_index = find_review_column(table, header, LABEL_COLUMN)
    if label_index is None:
        remedy = f"Name the column of marks {LABEL_COLUMN}, and write accept or reject in it."
        if find_review_column(table, header, KEY_COLUMN) is None:
            remedy += " If every row is a true fact, name the columns instead: --columns head,relation,tail."
        raise table.source.make_error(f"this has the columns of a review file, but no column {LABEL_COLUMN}. {remedy}")
    cells = columns[label_index]
    labels = [cell.casefold() for cell in cells]
    table.source.unsure_row_count = labels.count(_UNSURE_LABEL)
    labels = ["" if label == _UNSURE_LABEL else label for label in labels]
    for row, label in enumerate(labels):
        if label and label not in _IS_ACCEPTED_BY_LABEL:
            raise table.make_error(
                row, f'the mark is "{cells[row]}". Write accept, reject or unsure, or leave it blank.'
            )
    key_index = find_review_column(table, header, KEY_COLUMN)
    if key_index is not None:
        table = restore_ids(table, key_index, column_indices, labels)
    return table, labels


def split_by_label(table: Table, header: list[str], column_indices: Mapping[str, int]) -> tuple[Table, Table]:
    """Return the accepted and the rejected rows of a review table, unescaped and with their ids restored.

    `column_indices` has the indices of head, relation and tail. Rows labeled "unsure" are in neither table. If no row
    has a label, all rows are returned as accepted, and the source is flagged for `check_labeled`.
    """
    table, labels = read_labels(table, header, column_indices)
    if unsure_count := table.source.unsure_row_count:
        table.source.dropped.append(f"rows marked unsure are ignored: {unsure_count:,}.")
    elif not any(labels):
        table.source.is_unlabeled = True
        table.source.inferred.append("these are unmarked suggestions")
        return table, table.filter_rows([])
    if unlabeled_count := labels.count("") - unsure_count:
        table.source.warn_dropped(f"rows without a mark are ignored: {unlabeled_count:,}.")
    accepted = table.filter_rows([_IS_ACCEPTED_BY_LABEL.get(label) is True for label in labels])
    rejected = table.filter_rows([_IS_ACCEPTED_BY_LABEL.get(label) is False for label in labels])
    return accepted, rejected


def build_review_rows(table: Table, header: list[str], facts: FactColumns, is_accepted: bool) -> list[ReviewRow]:
    """Return a ReviewRow for each row of `table`, whose ids are `facts`."""

    def get_column(name: str) -> list[str]:
        index = find_review_column(table, header, name)
        return [""] * len(table) if index is None else table.columns[index]

    names = zip(*map(get_column, NAME_COLUMNS), strict=True)
    rows = zip(table.lines, facts, get_column(KEY_COLUMN), names, strict=True)
    return [
        ReviewRow(table.source, line, ids, is_accepted, bool(key), names, table.has_quoted_ids)
        for line, ids, key, names in rows
    ]


def unescape_table(table: Table) -> Table:
    """Return a copy of `table` with `escape_formula` undone in each cell."""
    return replace(table, columns=[list(map(_unescape_formula, column)) for column in table.columns])


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and cell[1:].startswith(_FORMULA_PREFIXES) else cell


def _contains_labels(column: list[str]) -> bool:
    """Return whether `column` has "accept", "reject" or "unsure", or only labels and blanks that do not all accept."""
    labels = {cell.casefold() for cell in column}
    if labels & {"accept", "accepted", "reject", "rejected", _UNSURE_LABEL}:
        return True
    return any(labels) and labels <= {"", *_IS_ACCEPTED_BY_LABEL} and not all(map(_IS_ACCEPTED_BY_LABEL.get, labels))


def restore_ids(
    table: Table, key_index: int, column_indices: Mapping[str, int], labels: list[str] | None = None
) -> Table:
    """Return `table` with each coerced id replaced by the one in its row's key.

    With `labels`, each key must be valid and a labeled row must match its key. Without them, nothing is refused.
    """
    columns = [list(column) for column in table.columns]
    restored_count = 0
    for row, key in enumerate(table.columns[key_index]):
        match = _KEY_FORMAT.fullmatch(key)
        if match is None and (not key or labels is None):
            continue
        if match is None:
            raise table.make_error(
                row, f'{KEY_COLUMN} is "{key}", which kgrl did not write. Restore or clear that cell.'
            )
        for role, id_ in zip(FACT_COLUMNS, map(unquote, match.groups()), strict=True):
            if role not in column_indices:
                if labels is None:
                    continue
                raise table.source.make_error(f'this review file has no column "{role}". Restore it.')
            cell = columns[column_indices[role]][row]
            if cell == id_:
                continue
            if is_coerced_from(cell, id_):
                columns[column_indices[role]][row] = id_
                restored_count += 1
            elif labels and labels[row]:
                cause = f'the {role} is "{cell}", but {KEY_COLUMN} says that "{id_}" was suggested.'
                raise table.make_error(
                    row, f"{cause} Restore the id or, to mark another fact, clear the row's {KEY_COLUMN}."
                )
    if restored_count:
        table.source.inferred.append(
            f"ids that a spreadsheet changed are restored from {KEY_COLUMN} ({restored_count:,})"
        )
    return replace(table, columns=columns)
