"""The provenance of each fact: its file, its line and its extra columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from kgrl.data.fact_keys import is_member, pack_facts
from kgrl.data.source import InputFile

MAX_DISPLAYED_ORIGINS = 5
_EXTRA_PREFIX = "+"


@dataclass(frozen=True)
class Origin:
    """One occurrence of a fact in the input."""

    file: str
    line: int
    """The line number, or the row number in a format that has no lines."""
    extra: dict[str, str]


def to_numpy(column: pa.ChunkedArray) -> np.ndarray:
    """Return a numeric `column` without nulls. Arrow's own conversions import pandas, which takes half a second."""
    return np.concatenate(
        [np.zeros(0, str(column.type)), *(np.from_dlpack(chunk) for chunk in column.chunks if len(chunk))]
    )


def build_provenance_table(
    source: InputFile, lines: Sequence[int], extra: Mapping[str, Sequence[str]], suggested: bool
) -> pa.Table:
    """Return a row for each of `lines`. It omits the file's directory, because models and review pages are shared."""
    columns = {
        "file": pa.DictionaryArray.from_arrays(np.zeros(len(lines), np.int32), [source.short_name]),
        "line": pa.array(lines, pa.int32()),
        "suggested": np.full(len(lines), suggested),
    }
    extra_columns = {_EXTRA_PREFIX + name: pa.array(cells, pa.large_string()) for name, cells in extra.items()}
    return pa.table(columns | extra_columns)


@dataclass(frozen=True, eq=False)
class Provenance:
    table: pa.Table
    """One row for each occurrence of a fact, sorted by the column `fact`, which holds the keys of `pack_facts`."""

    @classmethod
    def from_rows(cls, keys: np.ndarray, rows: pa.Table | None) -> Provenance:
        """Index `rows`, which has one row for each of the packed `keys`. Rows with a null line are dropped."""
        if rows is None:
            return cls(pa.table({"fact": pa.array([], pa.int64())}))
        table = rows.append_column("fact", pa.array(keys))
        return cls(table.filter(table["line"].is_valid()).sort_by("fact").combine_chunks())

    def replace_keys(self, keys: np.ndarray) -> Provenance:
        """Return the same rows under new `keys`, without those whose key is negative."""
        if keys is self.keys:
            return self
        order = np.argsort(keys, kind="stable")
        table = self.table.set_column(self.table.schema.get_field_index("fact"), "fact", pa.array(keys))
        return Provenance(table.take(order[np.count_nonzero(keys < 0) :]))

    def filter_rows(self, mask: np.ndarray) -> Provenance:
        return self if mask.all() else Provenance(self.table.filter(mask))

    def merge_rows(self, addition: Provenance) -> Provenance:
        """Add the rows of `addition`. Each replaces a row with its fact, file and line: a file may be added twice."""
        if not len(self.keys) or not len(addition.keys):
            return self if len(self.keys) else addition
        table = pa.concat_tables([self.table, addition.table], promote_options="default").combine_chunks()
        keys = table["fact"].to_numpy()
        order = np.argsort(keys, kind="stable")
        repeated = np.flatnonzero(np.diff(keys[order]) == 0)
        repeated = repeated[is_member(keys[order[repeated]], addition.keys)]
        positions = np.union1d(repeated, repeated + 1)[::-1]
        rows = table.take(order[positions])
        locations = np.column_stack([rows["fact"], rows["file"].combine_chunks().indices, rows["line"]])
        _, latest = np.unique(locations, axis=0, return_index=True)
        return Provenance(table.take(np.delete(order, np.delete(positions, latest))))

    @cached_property
    def keys(self) -> np.ndarray:
        return to_numpy(self.table["fact"])

    @cached_property
    def _locations(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        """The file names, and each row's file index and line."""
        files = self.table["file"].combine_chunks()
        return files.dictionary.to_pylist(), np.from_dlpack(files.indices), to_numpy(self.table["line"])

    @property
    def is_suggested(self) -> np.ndarray:
        """For each row, whether it is from a file of kgrl's suggestions."""
        return self.table["suggested"].to_numpy() if len(self.keys) else np.zeros(0, bool)

    @property
    def suggested_keys(self) -> np.ndarray:
        return self.keys[self.is_suggested]

    @property
    def files(self) -> list[str]:
        return self.table["file"].cast(pa.string()).unique().to_pylist() if len(self.keys) else []

    def find_origins(self, facts_N3: np.ndarray) -> list[list[Origin]]:
        """Return up to `MAX_DISPLAYED_ORIGINS` origins for each of `facts_N3`."""
        key_N = pack_facts(facts_N3)
        first_row_N = np.searchsorted(self.keys, key_N, "left")
        count_N = np.minimum(np.searchsorted(self.keys, key_N, "right") - first_row_N, MAX_DISPLAYED_ORIGINS)
        if not count_N.any():
            return [[] for _ in count_N]
        end_N = np.cumsum(count_N)
        start_N = end_N - count_N
        rows = np.arange(end_N[-1]) + np.repeat(first_row_N - start_N, count_N)
        files, file_indices, lines = self._locations
        origins = [
            Origin(files[index], line, {})
            for index, line in zip(file_indices[rows].tolist(), lines[rows].tolist(), strict=True)
        ]
        for name in self.table.column_names:
            if name.startswith(_EXTRA_PREFIX):
                for origin, cell in zip(origins, self.table[name].take(rows).to_pylist(), strict=True):
                    if cell:
                        origin.extra[name.removeprefix(_EXTRA_PREFIX)] = cell
        return [origins[start:end] for start, end in zip(start_N.tolist(), end_N.tolist(), strict=True)]
