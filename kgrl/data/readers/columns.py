"""Detection of the head, relation and tail columns of a table."""

import re
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from kgrl.data.readers.headers import MAX_HEADER_SEARCH_ROWS, get_column_index, normalize_header, split_words
from kgrl.data.readers.negatives import find_truth_column
from kgrl.data.readers.table import Table
from kgrl.errors import KgrlError
from kgrl.layout import Layout

# Head and tail column names are matched in pairs, by tier. Next to "head" and "tail", "source" and "start" are
# properties; two pairs of one tier are ambiguous.
_PAIR_TIERS = [
    [tuple(pair.split(":")) for pair in tier.split()]
    for tier in (
        "head:tail subject:object subj:obj entity1:entity2 node1:node2 xindex:yindex",
        "source:target source:destination src:dst from:to xid:yid",
        "start:end h:t s:o",
    )
]
_RELATION_TIERS = [
    ("relation", "predicate", "relationship", "rel", "pred", "metaedge"),
    ("property", "edge"),
    ("type", "label"),
    ("r", "p"),
]
_RELATION_BY_HEAD = {"head": "relation", "subject": "predicate"}
_HEADS, _TAILS = zip(*chain(*_PAIR_TIERS), strict=True)
ROLES = {"head": (*_HEADS, "entity"), "relation": tuple(chain(*_RELATION_TIERS)), "tail": _TAILS}
_RESERVED_NAMES = {
    "head": re.compile(r"~from|_start|.*:(?i:START_ID)\b.*"),
    "relation": re.compile(r"~label|_type|:type|.*:TYPE"),
    "tail": re.compile(r"~to|_end|.*:(?i:END_ID)\b.*"),
}
"""Column names that graph databases reserve. They take precedence, because all other columns are then properties."""
_NAME_SUFFIXES = {
    "head": ("", "id", "entity", "node", "name", "index"),
    "relation": ("", "type", "name", "label", "id"),
}
_NAME_SUFFIXES["tail"] = _NAME_SUFFIXES["head"]
_HEADER_WORDS = {"id", "name", *(name for names in ROLES.values() for name in names if len(name) > 2)}
_GEPHI_EDGE_TYPES = {"directed", "undirected", "mutual"}
_COLUMNS_HINT = "Specify the head, relation and tail columns with --columns, as in --columns 1,2,3."
OPENKE_MESSAGE = (
    "is in OpenKE's layout: a count, then head, tail and relation. "
    "Remove its first line, and pass it with --delimiter space --columns 1,3,2."
)
_SAMPLE_SIZE = 2000
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]\d+)?", re.ASCII)


class ColumnMapping(NamedTuple):
    header_row: int | None
    indices: dict[str, int]
    """The column index of each role. "relation" may be absent."""


class DetectedHeader(NamedTuple):
    row: int
    candidates: dict[str, list[int]]
    """The indices of the columns that could have each role. More than one is an ambiguity."""


def find_columns(table: Table, layout: Layout) -> ColumnMapping:
    """Return the fact columns of `table`: from `layout.columns`, else from a recognized header, else by position."""
    if layout.columns:
        return _resolve_explicit_columns(table, layout.columns, layout)
    if layout.header is not False and (detected := detect_fact_header(table)):
        return _resolve_detected_header(table, detected, layout)
    roles = _get_required_roles(layout)
    has_header = table.has_header or layout.header
    if len(table.columns) != len(roles) or not (has_header or all(all(column) for column in table.columns)):
        raise _make_shape_error(table, roles)
    if table.has_header and layout.header is None:
        raise table.source.make_error(f"the column names {table.format_row(0)} are not recognized. {_COLUMNS_HINT}")
    if table.has_header is None and layout.header is None:
        _check_first_row(table)
    if len(roles) == 3:
        _check_column_order(table, first_row=1 if has_header else 0)
    return ColumnMapping(0 if has_header else None, {role: index for index, role in enumerate(roles)})


def detect_fact_header(table: Table) -> DetectedHeader | None:
    """Return the first row that names a head and a tail column, skipping title and comment rows."""
    for row in range(min(len(table), MAX_HEADER_SEARCH_ROWS)):
        names = [normalize_header(cell) for cell in table.get_row(row)]
        type_cells = table.columns[names.index("type")][row : row + 50] if "type" in names else []
        if _GEPHI_EDGE_TYPES.intersection(map(str.casefold, type_cells)):
            # Gephi's "Type" says only whether an edge is directed. Its "Kind" is what others call the type.
            names = [{"type": "", "kind": "type"}.get(name, name) for name in names]
        candidates = _match_roles(table.get_row(row), names)
        # Single letters are also the ids of toy graphs, so they match only as a complete set.
        letters = "".join(
            names[indices[0]] for indices in candidates.values() if indices and len(names[indices[0]]) == 1
        )
        if candidates["head"] and candidates["tail"] and letters in ("", "hrt", "spo"):
            return DetectedHeader(row, candidates)
        if sum(map(bool, names)) >= min(3, len(names)) and not table.columns[0][row].startswith("# "):
            break
    return None


def _resolve_detected_header(table: Table, detected: DetectedHeader, layout: Layout) -> ColumnMapping:
    """Return the one column of each role. An empty column or a copy of another is no alternative."""
    row = detected.row
    header = table.get_row(row)
    truth_index = find_truth_column(table, header, layout)
    indices = {}
    for role, all_candidates in detected.candidates.items():
        candidates = [index for index in all_candidates if index != truth_index]
        if len(candidates) > 1:
            candidates = [index for index in candidates if any(table.columns[index][row + 1 :])] or candidates
        for index in candidates[1:]:
            if table.columns[index][row + 1 :] == table.columns[candidates[0]][row + 1 :]:
                continue
            if _RESERVED_NAMES[role].fullmatch(header[index]):
                cause = f"the {role} is a composite id in several {header[index]} columns."
                raise table.make_error(row, f"{cause} Join them into one column.")
            cause = f'either "{header[candidates[0]]}" or "{header[index]}" could be the {role}.'
            raise table.make_error(row, f"{cause} {_COLUMNS_HINT}")
        if candidates:
            indices[role] = candidates[0]
        elif role != "relation" or (len(header) > 2 and not layout.relation):
            cause = f"the header {table.format_row(row)} has no recognized {role} column."
            raise table.make_error(row, f"{cause} {_COLUMNS_HINT} If there is no relation, add --relation NAME.")
    return ColumnMapping(row, indices)


def _match_roles(header: list[str], names: list[str]) -> dict[str, list[int]]:
    """Return the candidate column indices of each role, given `header` and its normalized `names`."""

    def find_all(role: str, stems: Iterable[str]) -> list[int]:
        return [index for stem in dict.fromkeys(stems) for index in _find_stem(names, role, stem)]

    def has_pair(head_stem: str, tail_stem: str) -> bool:
        return bool(_find_stem(names, "head", head_stem) and _find_stem(names, "tail", tail_stem))

    pairs = next(filter(None, ([pair for pair in tier if has_pair(*pair)] for tier in _PAIR_TIERS)), [])
    head_stems = [head for head, _ in pairs] or [stem for stem in ROLES["head"] if _find_stem(names, "head", stem)][:1]
    tail_stems = [tail for _, tail in pairs] or [stem for stem in _TAILS if _find_stem(names, "tail", stem)][:1]
    relation_tiers = [
        *([_RELATION_BY_HEAD[stem]] for stem in head_stems if stem in _RELATION_BY_HEAD),
        *_RELATION_TIERS,
    ]
    candidates = {
        "head": find_all("head", head_stems),
        "relation": next(filter(None, (find_all("relation", tier) for tier in relation_tiers)), []),
        "tail": find_all("tail", tail_stems),
    }
    if head_stems == ["source"] and candidates["tail"]:
        # "source" may be where a row comes from. A head precedes its tail, so the position decides.
        tail_index = candidates["tail"][0]
        alternatives = [index for index in find_all("head", ("head", "subject", "entity")) if index < tail_index]
        if candidates["head"][0] < tail_index:
            alternatives = candidates["head"] + alternatives
        elif not alternatives:
            other_indices = [index for index in range(tail_index) if names[index] not in ("", "id", "weight")]
            alternatives = candidates["head"] + [
                index for index in other_indices if index not in candidates["relation"]
            ]
        candidates["head"] = alternatives
    for role, pattern in _RESERVED_NAMES.items():
        candidates[role] = [index for index, cell in enumerate(header) if pattern.fullmatch(cell)] or candidates[role]
    return candidates


def _find_stem(names: list[str], role: str, stem: str) -> list[int]:
    """Return the indices of the highest-priority name among `names` that is `stem` with a suffix for `role`."""
    suffixes = _NAME_SUFFIXES[role] if len(stem) > 1 and stem != "entity" else ("",)
    for candidate in (stem + suffix for suffix in suffixes):
        if candidate in names and candidate != "edgeid":  # Next to "label", an "edge_id" column holds row numbers.
            return [index for index, name in enumerate(names) if name == candidate]
    return []


def _get_required_roles(layout: Layout) -> list[str]:
    return [role for role in ROLES if role != "relation" or not layout.relation]


def _resolve_explicit_columns(table: Table, columns_option: str, layout: Layout) -> ColumnMapping:
    """Return the mapping for `columns_option`, a comma-separated list of column names or 1-based numbers."""
    columns = [column.strip() for column in columns_option.split(",")]
    roles = _get_required_roles(layout)
    if len(columns) != len(roles) or len(set(columns)) < len(columns):
        raise KgrlError(f"--columns takes a different column for each of {', '.join(roles)}, separated by commas.")
    requested_names = {normalize_header(column) for column in columns if not column.isdecimal()}
    detected = detect_fact_header(table)
    search_rows = range(min(len(table), MAX_HEADER_SEARCH_ROWS))
    matching_rows = (row for row in search_rows if requested_names <= {*map(normalize_header, table.get_row(row))})
    header_row: int | None = next(matching_rows, 0)
    if not requested_names and not table.has_header and not layout.header:
        header_row = detected.row if detected and layout.header is None else None
    header = [] if header_row is None else table.get_row(header_row)
    indices = [get_column_index(table, header, column, "--columns") for column in columns]
    if header_row is None and layout.header is None:
        _check_first_row(Table(table.source, table.lines, [table.columns[index] for index in indices]))
    return ColumnMapping(header_row, dict(zip(roles, indices, strict=True)))


def _check_first_row(table: Table) -> None:
    """Raise if the first row is probably a header with unrecognized column names, and warn if it may be one."""
    first_row = table.get_row(0)
    if any(column.count(cell) > 1 for cell, column in zip(first_row, table.columns, strict=True)):
        return
    names = [name for name in map(normalize_header, first_row) if len(name) > 1]
    role_names = [
        name for name in names if any(_find_stem([name], role, stem) for role in ROLES for stem in ROLES[role])
    ]
    # Query results have names such as "a.name", "type(r)" and "drug_id".
    last_words = [split_words(cell)[-1] for cell in first_row if re.fullmatch(r"[\w. ]*[A-Za-z]", cell)]
    has_header_words = sum(word in _HEADER_WORDS for word in last_words) > 1
    names_relation = bool({"relation", "predicate", "relationship", "typer"}.intersection(names))
    relations = table.columns[1][1:] if len(first_row) == 3 else []
    # If relations recur, a first row that shares neither its relation nor an entity with another is unlikely a fact.
    has_recurring_relations = len(relations) >= 3 * (len(set(relations)) + 1)
    is_outlier = has_recurring_relations and {*first_row}.isdisjoint(table.columns[0][1:] + table.columns[-1][1:])
    hint = "Add --header if it is one, or --no-header if it is a fact."
    if len(role_names) > 1 or has_header_words or names_relation or is_outlier:
        raise table.make_error(0, f"{table.format_row(0)} looks like a header, but is not recognized. {hint}")
    if role_names:
        table.source.warn_inferred(f"{table.format_row(0)} is read as a fact, not a header. {hint}", table.lines[0])


def _check_column_order(table: Table, first_row: int) -> None:
    """Raise if the three columns appear to be head, tail and weight, or head, tail and relation."""
    sample = [column[first_row :: len(table) // _SAMPLE_SIZE + 1] for column in table.columns]
    heads, relations, tails = map(set, sample)
    has_numeric_tails = all(_NUMBER.fullmatch(cell.replace(",", ".")) for cell in tails)
    fractions = {cell for cell in tails if re.search(r"[.,]\d*[1-9]|[eE]-", cell)} if has_numeric_tails else set()
    if fractions and len(relations) > 1 and heads.isdisjoint(fractions):
        cause = f'the third column should be the tail, but looks like weights, such as "{min(fractions)}".'
        hint = "If it is, add --columns 1,2 --relation NAME; if not, add --columns 1,2,3."
        raise table.source.make_error(f"{cause} {hint}")
    if table.has_header is not None:  # Tuples are documented as (head, relation, tail).
        return
    entity_count = min(len(heads), len(tails))
    is_mostly_unique = 2 * len(relations) > len(sample[1])
    overlaps_entities = 4 * len(relations & (heads | tails)) > len(relations)
    has_too_many_relations = (
        (overlaps_entities and 2 * len(relations) > max(entity_count, 2))
        or (is_mostly_unique and len(relations) > 3 * entity_count)
        or (has_numeric_tails and len(relations) > (3 if is_mostly_unique else 3 * len(tails)))
    )
    if not has_too_many_relations:
        return
    # A sample is too small to show that thousands of relations are still far fewer than the entities.
    head_count, relation_count, tail_count = (len(set(column)) for column in table.columns)
    if 2 * relation_count > min(head_count, tail_count):
        cause = "the second column should be the relation, but looks like entities."
        hint = (
            "Add --columns 1,3,2 for head, tail and relation; --columns 1,2 --relation NAME for head, tail and weight;"
        )
        raise table.source.make_error(f"{cause} {hint} or --columns 1,2,3 if the order is right.")


def _make_shape_error(table: Table, roles: list[str]) -> KgrlError:
    """Return the error for a table whose rows do not have exactly one cell for each of `roles`."""
    if [cell for cell in table.get_row(0) if cell] == [str(len(table) - 1)]:
        return KgrlError(f"{table.source.name} {OPENKE_MESSAGE}")
    if len(table.columns) == 1:
        cause = f"{table.format_row(0)} has no tab, comma or semicolon delimiter."
        return table.make_error(0, f"{cause} Specify one with --delimiter.")
    cell_counts = [sum(map(bool, row)) for row in zip(*table.columns, strict=True)]
    row = next((row for row, count in enumerate(cell_counts) if count != len(roles)), None)
    if row is None:
        blank_mask = [not cell for cell in table.get_row(0)]
        row = next(row for row in range(len(table)) if [not cell for cell in table.get_row(row)] != blank_mask)
        cause = f"the cells of {table.format_row(row)} are not aligned with those of line {table.lines[0]}."
        return table.make_error(row, f"{cause} Use one delimiter between cells, and none before the first.")
    count = cell_counts[row]
    cause = f"{count} {'cell' if count == 1 else 'cells'} in {table.format_row(row)}, but a fact has {len(roles)}"
    if count > len(roles):
        if len(set(cell_counts)) > 1 or table.source.file.lower().endswith(".sif"):
            return table.make_error(row, f"{cause}. If it has several tails, give each its own line.")
        return table.make_error(row, f"{cause}. {_COLUMNS_HINT}")
    if set(cell_counts) == {2}:
        hint = "If these are heads and tails, specify their relation with --relation NAME."
        return table.make_error(row, f"{cause}. {hint}")
    return table.make_error(row, f"{cause}: {', '.join(roles[:-1])} and tail. Complete or remove the line.")
