"""Extraction of facts from a table, with their extra columns, name columns and type columns."""

from dataclasses import dataclass, replace
from itertools import compress

from kgrl.data.limits import check_size
from kgrl.data.provenance import build_provenance_table
from kgrl.data.raw_graph import FactColumns, RawGraph, merge_metadata
from kgrl.data.readers.columns import ROLES, detect_fact_header, find_columns
from kgrl.data.readers.headers import (
    drop_comments,
    get_column_stem,
    get_data_rows,
    normalize_header,
    prefix_id_space,
    strip_type_suffix,
)
from kgrl.data.readers.negatives import check_relation_column, find_false_rows
from kgrl.data.readers.review_table import (
    KEY_COLUMN,
    LABEL_COLUMN,
    build_review_rows,
    is_review_table,
    read_labels,
    split_by_label,
)
from kgrl.data.readers.table import Table
from kgrl.data.readers.typed_ids import NO_TYPE_COLUMN, find_type_column, parse_types, prefix_types
from kgrl.data.vocabulary import Metadata, unite_types
from kgrl.errors import KgrlError
from kgrl.layout import Layout


@dataclass(frozen=True)
class FactTable:
    """The data rows of a table of facts, with the column index of each role."""

    body: Table
    header: list[str]
    indices: dict[str, int]
    type_indices: dict[str, int]
    """The index of the entity type column of "head" and "tail", if they have one."""
    default_relation: str
    is_review: bool


def locate_facts(table: Table, layout: Layout) -> FactTable:
    """Find the header and the fact columns of `table`, and raise a KgrlError if they are ambiguous."""
    source = table.source
    table = drop_comments(_split_at_spaces(table))
    if not table:
        raise KgrlError(f"{source.name} is empty. Give one fact per line: head, relation and tail.")
    check_size(source.name, "facts", len(table) - 1)
    is_review = is_review_table(table, bool(layout.columns))
    if is_review:  # kgrl wrote this file, so the layout options, which describe the other files, do not apply.
        layout = Layout()
        if detect_fact_header(table) is None:
            cause = f"this review file needs a header with head, relation, tail and {LABEL_COLUMN}."
            raise source.make_error(f"{cause} Restore it.")
    if not layout.columns:
        table = replace(table, columns=[column for column in table.columns if any(column)])
    header_row, indices = find_columns(table, layout)
    header = [f"column {index + 1}" for index in range(len(table.columns))]
    display_names = header
    if header_row is not None:
        header = table.get_row(header_row)
        display_names = [f'"{cell}"' if cell else f"column {index + 1}" for index, cell in enumerate(header)]
        table = get_data_rows(table, header_row)
    if not table:
        raise KgrlError(f"{source.name} has a header but no facts. Add one fact per line below it.")
    source.inferred.append(", ".join(f"{role} is {display_names[index]}" for role, index in indices.items()))
    default_relation = layout.relation or source.stem
    if "relation" not in indices and not layout.relation:
        source.warn_inferred(f'no relation column, so every fact gets "{default_relation}". Override with --relation.')
    if "relation" in indices and not layout.columns:
        check_relation_column(table, header[indices["relation"]], indices["relation"])
    type_indices = {
        role: index
        for role in ("head", "tail")
        if (index := find_type_column(header, get_column_stem(header[indices[role]]))) is not None
        and index not in indices.values()
    }
    source.role = "facts"
    source.row_count = len(table)
    return FactTable(table, header, indices, type_indices, default_relation, is_review)


def extract_facts(fact_table: FactTable, layout: Layout) -> RawGraph:
    """Return the facts of `fact_table` with their provenance and names, and its false rows as rejected facts."""
    if fact_table.is_review:
        return _extract_reviewed_facts(fact_table)
    table = fact_table.body
    ids = _extract_ids(fact_table, table, bool(layout.typed_ids))
    metadata: dict[str, Metadata] = {"entity": {}, "relation": {}}
    for role, index in _find_name_columns(fact_table).items():
        pairs = zip(ids[role], table.columns[index], strict=True)
        metadata["relation" if role == "relation" else "entity"] |= {id_: (name, "", ()) for id_, name in pairs if name}
    if fact_table.type_indices and layout.type_column != NO_TYPE_COLUMN:
        metadata["entity"] = merge_metadata(metadata["entity"], _extract_types(fact_table, ids))
    graph = RawGraph(_attach_provenance(fact_table, table, ids), optional_metadata=metadata, sources=[table.source])
    other_indices = [index for index in range(len(table.columns)) if index not in fact_table.indices.values()]
    false_rows = find_false_rows(table, fact_table.header, other_indices, layout)
    if false_rows is None:
        return graph
    is_false = false_rows.mask
    if false_rows.is_change_log:
        is_finally_false = dict(zip(graph.facts, is_false, strict=True))
        is_kept = [is_finally_false[fact] == false for fact, false in zip(graph.facts, is_false, strict=True)]
        graph = replace(graph, facts=graph.facts.filter_rows(is_kept))
        is_false = list(compress(is_false, is_kept))
    return graph.reject_rows(is_false)


def extract_all_rows(fact_table: FactTable, layout: Layout) -> FactColumns:
    """Return one fact for each data row of `fact_table`, whatever its truth value or label."""
    if fact_table.is_review:
        rows, _ = read_labels(fact_table.body, fact_table.header, fact_table.indices)
        return FactColumns(*_extract_ids(fact_table, rows).values())
    return FactColumns(*_extract_ids(fact_table, fact_table.body, bool(layout.typed_ids)).values())


def _extract_reviewed_facts(fact_table: FactTable) -> RawGraph:
    """Return the accepted and rejected facts of a review table. Its name columns are for display only."""
    header = fact_table.header
    source = fact_table.body.source
    accepted_rows, rejected_rows = split_by_label(fact_table.body, header, fact_table.indices)
    source.row_count = len(accepted_rows) + len(rejected_rows)
    accepted = _attach_provenance(fact_table, accepted_rows, _extract_ids(fact_table, accepted_rows))
    rejected = FactColumns(*_extract_ids(fact_table, rejected_rows).values())
    review_rows = build_review_rows(accepted_rows, header, accepted, is_accepted=True)
    review_rows += build_review_rows(rejected_rows, header, rejected, is_accepted=False)
    review_rows.sort(key=lambda row: row.line)
    return RawGraph(accepted, rejected, sources=[source], review_rows=[] if source.is_unlabeled else review_rows)


def _extract_ids(fact_table: FactTable, rows: Table, has_typed_ids: bool = False) -> dict[str, list[str]]:
    """Return the ids of `rows` for each role."""
    ids = {}
    for role, index in fact_table.indices.items():
        rows.require_ids(rows.columns[index], role)
        ids[role] = prefix_id_space(fact_table.header[index], rows.columns[index])
        if has_typed_ids and role in fact_table.type_indices:
            type_index = fact_table.type_indices[role]
            ids[role] = prefix_types(rows, ids[role], type_index)
            rows.source.inferred.append(
                f'the {role} is spelled type:id, with the type in "{fact_table.header[type_index]}"'
            )
    return {role: ids.get(role) or [fact_table.default_relation] * len(rows) for role in ROLES}


def _extract_types(fact_table: FactTable, ids: dict[str, list[str]]) -> Metadata:
    """Return the types that the type columns of the head and the tail give to their `ids`."""
    table = fact_table.body
    pairs: set[tuple[str, str]] = set()
    for role, index in fact_table.type_indices.items():
        pairs.update(zip(ids[role], table.columns[index], strict=True))
        table.source.inferred.append(f'the type of the {role} is "{fact_table.header[index]}"')
    metadata: Metadata = {}
    for (id_, _), types in zip(pairs, parse_types([cell for _, cell in pairs]), strict=True):
        metadata[id_] = ("", "", unite_types(metadata[id_][2], types) if id_ in metadata else types)
    return metadata


def _attach_provenance(fact_table: FactTable, rows: Table, ids: dict[str, list[str]]) -> FactColumns:
    """Return `ids` as facts, each with its line and the cells of the columns that have no other use."""
    used_indices = {*fact_table.indices.values(), *_find_name_columns(fact_table).values()}
    used_indices.update(fact_table.type_indices.values())
    review_names = (normalize_header(LABEL_COLUMN), normalize_header(KEY_COLUMN))
    extra_columns = {
        strip_type_suffix(name): rows.columns[index]
        for index, name in enumerate(fact_table.header)
        if name and index not in used_indices and normalize_header(name) not in review_names
    }
    provenance = build_provenance_table(rows.source, rows.lines, extra_columns, fact_table.is_review)
    return FactColumns(ids["head"], ids["relation"], ids["tail"], provenance)


def _find_name_columns(fact_table: FactTable) -> dict[str, int]:
    """Return the index of each role's name column, such as "head_name" for the id column "head" or "head_id"."""
    names = [normalize_header(cell) for cell in fact_table.header]
    stems = {role: get_column_stem(fact_table.header[index]) for role, index in fact_table.indices.items()}
    return {role: names.index(f"{stem}name") for role, stem in stems.items() if stem != "id" and f"{stem}name" in names}


def _split_at_spaces(table: Table) -> Table:
    """Split a one-column table whose rows all have three space-separated ids, as in some benchmarks."""
    if len(table.columns) != 1 or any(len(cell.split()) != 3 for cell in table.columns[0]):
        return table
    table.source.format = "space-separated text"
    return Table.from_rows(table.source, table.lines, map(str.split, table.columns[0]))
