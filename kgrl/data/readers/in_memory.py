"""Conversion of in-memory objects to tables: tuples, data frames and PyTorch Geometric data."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from kgrl.data.readers.formats import convert_arrow
from kgrl.data.readers.json_reader import convert_records
from kgrl.data.readers.table import Table
from kgrl.data.source import InputFile
from kgrl.errors import KgrlError


def convert_object(data: Any) -> Table:
    """Convert `data` to a table. Duck typing avoids importing a library only to recognize its objects."""
    if hasattr(data, "edge_stores"):
        return _convert_geometric(data)
    if hasattr(data, "iloc"):
        return _convert_pandas(data)
    if hasattr(data, "__arrow_c_stream__"):
        return convert_arrow(InputFile("data frame", "Arrow"), pa.table(data))
    if isinstance(data, dict):
        for name, column in data.items():
            if isinstance(column, str | bytes | dict) or not isinstance(column, Iterable):
                raise KgrlError(f'The column "{name}" is of type {type(column).__name__}. Give a list for each column.')
        columns = [(name, column.tolist() if hasattr(column, "tolist") else column) for name, column in data.items()]
        return Table.from_columns(InputFile("columns", "Python"), columns)
    if not isinstance(data, Iterable):
        raise KgrlError("Data must be one or more files, a directory, tuples, a data frame or PyTorch Geometric data.")
    rows = data.tolist() if hasattr(data, "tolist") else data
    return convert_records(InputFile("tuples", "Python"), dict(enumerate(rows, 1)))


def extract_object_splits(data: Any) -> dict[str, Any]:
    """Return the splits that a PyTorch Geometric `Data` has as edge lists or masks. Other `data` is all "train"."""
    if not hasattr(data, "edge_stores") or hasattr(data, "edge_types") or "edge_type" not in data:
        return {"train": data}
    splits = {}
    for split, mask_key in {"train": "train_mask", "valid": "val_mask", "test": "test_mask"}.items():
        if f"{split}_edge_index" in data and f"{split}_edge_type" in data:
            splits[split] = type(data)(edge_index=data[f"{split}_edge_index"], edge_type=data[f"{split}_edge_type"])
        elif mask_key in data and len(data[mask_key]) == data.num_edges:
            mask = data[mask_key]
            splits[split] = type(data)(edge_index=data.edge_index[:, mask], edge_type=data.edge_type[mask])
    return splits if "train" in splits else {"train": data}


def _convert_pandas(frame: Any) -> Table:
    source = InputFile("data frame", "pandas")
    frame = frame.astype(object).where(frame.notna(), None)
    if frame.columns.tolist() == list(range(frame.shape[1])):
        return Table.from_rows(source, range(1, len(frame) + 1), frame.to_numpy().tolist())
    return Table.from_columns(source, [(name, column.tolist()) for name, column in frame.items()])


def _convert_geometric(data: Any) -> Table:
    """Convert the edges of `data`. An id is a node index, prefixed for `HeteroData` by the node type: "author:7"."""
    columns: dict[object, list] = {"head": [], "relation": [], "tail": [], "head_type": [], "tail_type": []}
    for edge_type, store in data.edge_items() if hasattr(data, "edge_types") else [(None, data)]:
        if "edge_index" not in store:
            raise KgrlError("This PyTorch Geometric data has no edge_index.")
        heads, tails = store.edge_index.tolist()
        relation = "edge"
        if edge_type:
            head_type, relation, tail_type = edge_type
            heads = [f"{head_type}:{node}" for node in heads]
            tails = [f"{tail_type}:{node}" for node in tails]
            columns["head_type"] += [head_type] * len(heads)
            columns["tail_type"] += [tail_type] * len(tails)
        columns["head"] += heads
        columns["relation"] += store.edge_type.tolist() if "edge_type" in store else [relation] * len(heads)
        columns["tail"] += tails
    used_columns = [(name, column) for name, column in columns.items() if column]
    return Table.from_columns(InputFile("graph", "PyTorch Geometric"), used_columns)
