"""Loads files, a directory, a named data set or a Python object as a Dataset."""

import logging
import os
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from kgrl.data.dataset import Dataset, build_dataset, build_vocabulary
from kgrl.data.discovery import FACT_ROLES, discover_files, infer_file_role
from kgrl.data.fact_tables import SPLITS
from kgrl.data.inductive import build_inductive_dataset
from kgrl.data.multi_file import Export, extract_graph, parse_export, resolve_layout
from kgrl.data.raw_graph import FactColumns, RawGraph, merge_metadata
from kgrl.data.readers import rdf
from kgrl.data.readers.decoding import FilePath, get_suffix, read_bytes
from kgrl.data.readers.facts import FactTable, extract_all_rows, locate_facts
from kgrl.data.readers.formats import read_tables
from kgrl.data.readers.in_memory import convert_object, extract_object_splits
from kgrl.data.readers.metadata import check_type_column_used, extract_metadata
from kgrl.data.registry.resolver import resolve_dataset_name
from kgrl.data.review_validation import validate_review_rows
from kgrl.data.source import InputFile
from kgrl.data.vocabulary import Metadata
from kgrl.errors import KgrlError
from kgrl.layout import DEFAULT_LAYOUT, Layout

log = logging.getLogger(__name__)

Data = Dataset | FilePath | Iterable[FilePath] | Iterable[tuple[str, str, str]] | Any
"""`Any` stands for a data frame, or PyTorch Geometric's `Data` or `HeteroData`."""


def read(
    data: Data,
    *,
    entities: Data = None,
    relations: Data = None,
    layout: Layout = DEFAULT_LAYOUT,
    known_ids: Container[str] = (),
) -> Dataset:
    """Read a graph from a file, several files, a directory, the name of a data set, or a Python object.

    Files hold training facts or entity metadata. A directory holds such files, or else `train` and optionally `valid`,
    `test`, `entities` and `relations`. The arguments `entities` and `relations` give names and descriptions, and
    replace the directory's. A name such as "wn18rr" is downloaded once, unless a file or directory has that name.
    With an `inference` file, the result is the graph of that file, and `train` is its `training_dataset`.
    A Dataset keeps its facts and names. `known_ids` are the entities of a model that the data will update: if they
    are spelled "type:id", so are the ids of a table with type columns.
    """
    if isinstance(data, Dataset):
        if entities is not None or relations is not None:
            raise KgrlError("This data already has its names. Pass others to `kgrl add` for a model, or to kgrl.read.")
        return data.declare_symmetric(layout.symmetric)
    exports, files = _parse_splits(data, layout)
    layout = resolve_layout(list(exports.values()), layout, known_ids)
    splits = {role: extract_graph(export, layout, detects_negatives_files=True) for role, export in exports.items()}
    for role, split in splits.items():
        for source in split.sources:
            if source.role == "facts" and len(splits) > 1:
                source.role = f"{role} facts"
    _isolate_held_out_splits(splits)
    for path in files.get("ignored", ()):
        splits["train"].sources[0].warn_dropped(f"{path.name}, in the same directory, is not read.")
    graph = RawGraph.concatenate(list(splits.values()))
    sources = list(graph.sources)
    explicit = {"entities": graph.entity_metadata, "relations": {}}
    for role, argument in (("entities", entities), ("relations", relations)):
        metadata_input = files[role][0] if argument is None and role in files else argument
        if metadata_input is not None:
            metadata, source = read_metadata(metadata_input, role, layout)
            explicit[role] = merge_metadata(explicit[role], metadata)
            sources.append(source)
    check_type_column_used(layout, sources)
    entity_metadata = graph.collect_metadata("entity", explicit["entities"], graph.facts.heads, graph.facts.tails)
    relation_metadata = graph.collect_metadata("relation", explicit["relations"], graph.facts.relations)
    # Review files on their own have no graph to be validated against.
    if graph.review_rows and (ordinary := graph.get_ordinary_facts()):
        entity_ids = sorted({*explicit["entities"], *ordinary.heads, *ordinary.tails})
        relation_ids = sorted({*explicit["relations"], *ordinary.relations})
        validate_review_rows(
            graph.review_rows,
            build_vocabulary("entity", entity_ids, entity_metadata),
            build_vocabulary("relation", relation_ids, relation_metadata),
            extends_model=False,
        )
    if "inference" in splits:
        dataset = build_inductive_dataset(splits, entity_metadata, relation_metadata, layout.symmetric)
        return replace(dataset, sources=tuple(sources))
    train, valid, test = (splits.get(name, RawGraph()).facts for name in SPLITS)
    # A stored mark would make `sync` add its fact to the graph, so those of the test split are dropped.
    review_rows = [row for role, split in splits.items() if role != "test" for row in split.review_rows]
    dataset = build_dataset(
        train, valid, test, entity_metadata, relation_metadata, graph.rejected, review_rows, layout.symmetric
    )
    return replace(dataset, sources=tuple(sources))


def read_raw_graph(data: Data, layout: Layout = DEFAULT_LAYOUT, known_ids: Container[str] = ()) -> RawGraph:
    """Read the facts and metadata of one or more files, or of a Python object, without indexing them."""
    return _read_graph(data, layout, known_ids, detects_negatives_files=True)


def read_removal(data: Data, layout: Layout = DEFAULT_LAYOUT, known_ids: Container[str] = ()) -> RawGraph:
    """Read the facts to remove. A file name, such as to_be_removed.csv, does not mark its rows as false."""
    return _read_graph(data, layout, known_ids, detects_negatives_files=False)


def read_facts(
    data: Data, layout: Layout = DEFAULT_LAYOUT, keep_duplicates: bool = False, known_ids: Container[str] = ()
) -> list[tuple[str, str, str]]:
    """Return the facts of `data` as (head, relation, tail) ids, in input order, whatever its files are named.

    Rows marked as false are omitted, unless `keep_duplicates` asks for one triple per row.
    """
    if keep_duplicates:
        export, layout = _parse_data(data, layout, known_ids)
        parts: Export = [
            RawGraph(extract_all_rows(part, layout), sources=[part.body.source])
            if isinstance(part, FactTable)
            else part
            for part in export
        ]
        return list(extract_graph(parts, layout, detects_negatives_files=False).facts)
    graph = _read_graph(data, layout, known_ids, detects_negatives_files=False)
    rejected = set(graph.rejected)
    return [fact for fact in dict.fromkeys(graph.facts) if fact not in rejected]


def read_negatives(
    data: Data, layout: Layout = DEFAULT_LAYOUT, known_ids: Container[str] = ()
) -> list[tuple[str, str, str]]:
    """Return the rows of `data` that are marked as false or, if none is, all of its rows."""
    graph = _read_graph(data, layout, known_ids, detects_negatives_files=False)
    return list(dict.fromkeys(graph.rejected or graph.facts))


def read_metadata(data: Data, role: str, layout: Layout, known_ids: Container[str] = ()) -> tuple[Metadata, InputFile]:
    """Read the names, descriptions and types in a file or a Python object. `role` is "entities" or "relations"."""
    if not isinstance(data, str | os.PathLike):
        table = convert_object(data)
    else:
        path = Path(data)
        if (suffix := get_suffix(path)) in rdf.SUFFIXES:
            source = InputFile(str(path))
            return rdf.parse_rdf_metadata(source, read_bytes(path), suffix, role), source
        table, *other_sheets = read_tables(path, DEFAULT_LAYOUT)
        if other_sheets:
            raise KgrlError(f"{path} has several sheets. Save the one with the {role} as a separate file.")
    return extract_metadata(table, role, layout, known_ids), table.source


def _isolate_held_out_splits(splits: dict[str, RawGraph]) -> None:
    """Drop from "valid" and "test" what would affect training: false rows, and the types of the graph's entities."""
    graph_facts = [splits[role].facts for role in ("train", "inference") if role in splits]
    for role in ("valid", "test"):
        if (split := splits.get(role)) is None:
            continue
        if split.rejected:
            split.sources[0].warn_dropped(f"its false rows, because {role} data must not affect training.")
        metadata = split.optional_metadata["entity"]
        if any(types for _, _, types in metadata.values()):
            graph_ids = {id_ for facts in graph_facts for id_ in (*facts.heads, *facts.tails)}
            metadata = metadata | {id_: (*metadata[id_][:2], ()) for id_ in graph_ids & metadata.keys()}
        splits[role] = replace(
            split,
            rejected=FactColumns(),
            optional_metadata=split.optional_metadata | {"entity": metadata},
            review_rows=[row for row in split.review_rows if row.is_accepted],
        )


def _to_paths(data: Data) -> list[Path] | None:
    """Return `data` as a list of paths, or None if it is an in-memory object."""
    if isinstance(data, str | os.PathLike):
        return [Path(data)]
    if not isinstance(data, list | tuple) or not all(isinstance(item, str | os.PathLike) for item in data):
        return None
    if not data:
        raise KgrlError("No data given. Pass one or more fact files, or a directory.")
    return [Path(item) for item in data]


def _read_graph(data: Data, layout: Layout, known_ids: Container[str], detects_negatives_files: bool) -> RawGraph:
    return extract_graph(*_parse_data(data, layout, known_ids), detects_negatives_files)


def _parse_data(data: Data, layout: Layout, known_ids: Container[str]) -> tuple[Export, Layout]:
    """Return the parsed parts of `data`, and `layout` as resolved for them."""
    data = list(data) if isinstance(data, Iterator) else data
    paths = _to_paths(data)
    export: Export = [locate_facts(convert_object(data), layout)] if paths is None else parse_export(paths, layout)
    return export, resolve_layout([export], layout, known_ids)


def _parse_splits(data: Data, layout: Layout) -> tuple[dict[str, Export], dict[str, list[Path]]]:
    """Return the parsed input of each split and, if `data` is a directory, its files by role."""
    data = list(data) if isinstance(data, Iterator) else data
    if (paths := _to_paths(data)) is None:
        splits = extract_object_splits(data)
        return {role: [locate_facts(convert_object(split), layout)] for role, split in splits.items()}, {}
    if directory := resolve_dataset_name(data if isinstance(data, list | tuple) else [cast(FilePath, data)]):
        paths = [directory]
    if len(paths) == 1 and paths[0].is_dir():
        files = discover_files(paths[0])
        return {role: parse_export(files[role], layout) for role in FACT_ROLES if role in files}, files
    for path in paths:
        if len(paths) > 1 and (role := infer_file_role(path)) in ("inference", "valid", "test"):
            log.warning(f"{path} is read as training facts. To use it as {role}, pass its directory instead.")
    return {"train": parse_export(paths, layout)}, {}
