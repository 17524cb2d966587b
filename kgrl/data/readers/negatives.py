"""Recognition of the rows and files that are marked as false. They are known negatives, not facts."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from kgrl.data.readers.headers import get_column_index, normalize_header, split_words
from kgrl.data.readers.table import Table
from kgrl.data.source import InputFile
from kgrl.errors import KgrlError
from kgrl.layout import Layout

NO_TRUTH_COLUMN = "none"
"""The value of `Layout.truth_column` with which every row and file is true."""
_ALL_TRUE_HINT = f"add --truth-column {NO_TRUTH_COLUMN} to read every row as true."


class _TruthEncoding(NamedTuple):
    """The normalized names of a kind of column, and the casefolded cells that make its row true or false."""

    names: set[str]
    true_cells: set[str]
    false_cells: set[str]


_YES = {"1", "true", "t", "yes", "y"}
_NO = {"0", "false", "f", "no", "n"}
_REJECTIONS = {"reject", "rejected"}
_LABEL = _TruthEncoding(
    {"label", "truth", "truthvalue", "groundtruth", "true", "correct", "positive", "exists", "holds"},
    {*_YES, "positive", "pos", "accept", "accepted", "correct"},
    {*_NO, *_REJECTIONS, "-1", "negative", "neg", "incorrect"},
)
_NEGATION = _TruthEncoding(
    {"negated", "negation", "negative", "neg", "not", "false", "deleted", "removed", "retracted"},
    {*_NO, ""},
    {*_YES, "not", "negated"},
)
_ACTION = _TruthEncoding(
    {"action", "op", "operation", "change", "changetype"},
    {"", "create", "created", "c", "insert", "inserted", "i", "add", "added", "a", "update", "updated", "u", "+"},
    {"delete", "deleted", "del", "d", "remove", "removed", "-"},
)
_QUALIFIER = _TruthEncoding({"qualifier"}, {""}, {"not"})  # As in the GO and HPO annotation files.
_ENCODINGS = (_LABEL, _NEGATION, _ACTION, _QUALIFIER)
_AMBIGUOUS_NAMES = re.compile(r"column\d+|y|class|target|gold|valid|active|status|verdict|decision|answer|polarity")
"""Names under which a 0 may or may not mean false. "column4" is a column without a header."""
_BOOLEAN_NAME = re.compile(r"(is|has) .*|.*ed")
"""Under such a name, with spaces between its words, 0 and 1 are booleans rather than numbers."""
_EDGE_PROPERTY_WORDS = {"directed", "undirected", "bidirectional", "symmetric", "weighted", "inferred", "unbiased"}
"""A boolean column with one of these words in its name describes a true fact."""
_NEGATIVE_WORDS = re.compile(r"neg|negatives?|negated|false|deleted|deletes|removed")
_NEUTRAL_WORDS = re.compile(r"(edge|fact|triple|relationship|rel|link|sample|example)s?|train|hard|known|part")


class FalseRows(NamedTuple):
    mask: list[bool]
    is_change_log: bool
    """Whether an action column deletes a row, so that a fact's last row decides whether it is true."""


def find_false_rows(table: Table, header: list[str], extra_indices: list[int], layout: Layout) -> FalseRows | None:
    """Return the rows that a column among `extra_indices` marks as false, or None if there are none.

    `layout.truth_column` replaces the label columns. Negation, action and qualifier columns still apply.
    """
    if layout.truth_column == NO_TRUTH_COLUMN:
        return None
    explicit_index = find_truth_column(table, header, layout)
    if explicit_index is not None:
        others = [index for index in extra_indices if _find_named_encoding(header[index]) not in (None, _LABEL)]
        extra_indices = sorted({explicit_index, *others})
    masks = {
        index: mask
        for index in extra_indices
        if (mask := _read_truth_column(table, header[index], index, is_explicit=index == explicit_index))
    }
    if not masks:
        if explicit_index is None and _NEGATION not in (_find_named_encoding(header[i]) for i in extra_indices):
            for index in extra_indices:
                _check_boolean_column(table, header[index], index)
        return None
    is_change_log = any(_find_named_encoding(header[index]) is _ACTION for index in masks)
    return FalseRows(list(map(any, zip(*masks.values(), strict=True))), is_change_log)


def find_truth_column(table: Table, header: list[str], layout: Layout) -> int | None:
    """Return the index of `layout.truth_column`, or None if `table` lacks it, as a split without negatives may."""
    if layout.truth_column and layout.truth_column != NO_TRUTH_COLUMN:
        with suppress(KgrlError):
            return get_column_index(table, header, layout.truth_column, "--truth-column")
    return None


def check_relation_column(table: Table, column_name: str, index: int) -> None:
    """Raise if the column detected as the relation is a "label" that holds only truth values."""
    if normalize_header(column_name) == "label":
        cells = set(map(_normalize_cell, set(table.columns[index])))
        if cells <= _LABEL.true_cells | _LABEL.false_cells and cells & _LABEL.false_cells:
            cause = f'"{column_name}" may hold relations, or say whether a row is true.'
            hint = f"Name the relation column with --columns, or add --truth-column {column_name} --relation NAME."
            raise table.source.make_error(f"{cause} {hint}")


def is_negatives_file(source: InputFile) -> bool:
    """Return whether the file's name says that all of its rows are false, as negative_edges.csv does.

    A name with other words, such as negative_regulation.csv, may describe true facts, and raises a KgrlError.
    """
    if not has_negatives_name(source.stem):
        return False
    if not all(_NEGATIVE_WORDS.fullmatch(word) or _NEUTRAL_WORDS.fullmatch(word) for word in split_words(source.stem)):
        hint = f"If they are, name it like negatives.csv; if not, add --truth-column {NO_TRUTH_COLUMN}."
        raise source.make_error(f"its name suggests that its rows are false. {hint}")
    return True


def has_negatives_name(file_name: str) -> bool:
    return any(map(_NEGATIVE_WORDS.fullmatch, split_words(file_name)))


@lru_cache
def _normalize_cell(cell: str) -> str:
    """Casefold `cell`, and spell a number in its shortest form: "1" for "+1", "1,0" and "1.0e+00"."""
    try:
        return f"{float(cell.replace(',', '.')):g}"
    except ValueError:
        return cell.casefold()


def _find_named_encoding(column_name: str) -> _TruthEncoding | None:
    name = normalize_header(column_name).removeprefix("is")
    return next((encoding for encoding in _ENCODINGS if name in encoding.names), None)


def _infer_compound_encoding(column_name: str) -> _TruthEncoding | None:
    """Return the encoding that a word of `column_name` suggests, as in "edge_label" and "is_negative_sample"."""
    words = split_words(column_name)
    negation_count = sum(word in _NEGATION.names for word in words)
    if not _LABEL.names.isdisjoint(words) or (negation_count and "pos" in words):  # As in "true_false" and "pos_neg".
        return _LABEL
    if negation_count:
        return _NEGATION if negation_count % 2 else _LABEL
    return None


def _check_boolean_column(table: Table, column_name: str, index: int) -> None:
    """Raise if the column has both true and false cells, and its name does not say what they mean."""
    words = split_words(column_name)
    is_known_name = _find_named_encoding(column_name) or _infer_compound_encoding(column_name)
    if is_known_name or not _EDGE_PROPERTY_WORDS.isdisjoint(words):
        return
    boolean_cells = {"", *_YES, *_NO}
    if not _BOOLEAN_NAME.fullmatch(" ".join(words)):
        boolean_cells -= {"0", "1"}
    column = table.columns[index]
    if all(_normalize_cell(cell) in boolean_cells for cell in column):
        cells = list(map(_normalize_cell, column))
        if not _YES.isdisjoint(cells) and not _NO.isdisjoint(cells):
            raise _make_ambiguity_error(table, column_name, index, [cell in _NO for cell in cells].index(True))


def _make_ambiguity_error(table: Table, column_name: str, index: int, row: int) -> KgrlError:
    cause = f'"{column_name}" is "{table.columns[index][row]}", which may mark the row as false.'
    return table.make_error(row, f"{cause} If it does, add --truth-column {index + 1}; if not, {_ALL_TRUE_HINT}")


def _read_truth_column(table: Table, column_name: str, index: int, is_explicit: bool) -> list[bool] | None:
    """Return whether the column marks each row as false, or None if it marks none or is an ordinary column."""
    name = normalize_header(column_name).removeprefix("is")
    named_encoding = _find_named_encoding(column_name)
    compound_encoding = _infer_compound_encoding(column_name)
    encoding = named_encoding or compound_encoding or _LABEL
    column = table.columns[index]
    known_cells = encoding.true_cells | encoding.false_cells
    if not (is_explicit or named_encoding) and not all(
        not cell or _normalize_cell(cell) in known_cells for cell in column
    ):
        return None
    cells = list(map(_normalize_cell, column))
    if encoding is _QUALIFIER:
        cells = ["not" if "not" in cell.split("|") else "" for cell in cells]
    is_false = [cell in encoding.false_cells for cell in cells]
    unknown_rows = [row for row, cell in enumerate(cells) if cell not in known_cells]
    if not (is_explicit or named_encoding):
        if any(is_false) and (
            compound_encoding or _AMBIGUOUS_NAMES.fullmatch(name) or not _REJECTIONS.isdisjoint(cells)
        ):
            raise _make_ambiguity_error(table, column_name, index, is_false.index(True))
        return None
    # A "label" with mostly other values is free text or a class number.
    is_ordinary = encoding is _LABEL and 2 * sum(bool(cells[row]) for row in unknown_rows) > sum(map(bool, cells))
    if unknown_rows and (is_explicit or encoding is _NEGATION or (any(is_false) and not is_ordinary)):
        cause = f'"{column_name}" is "{column[unknown_rows[0]]}", which is neither true nor false.'
        raise table.make_error(unknown_rows[0], f"{cause} Correct it, or {_ALL_TRUE_HINT}")
    if is_ordinary or not any(is_false):
        return None
    table.source.inferred.append(f'rows with "{column[is_false.index(True)]}" in "{column_name}" are false')
    return is_false
