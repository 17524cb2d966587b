"""The base class that gives a result `to_pandas`, and its forms for results that are dicts, lists or iterators."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import wraps
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame


class Tabular:
    def to_pandas(self) -> DataFrame:
        """Return this result as a data frame. Only this call imports pandas."""
        from kgrl.report import tables

        return tables.build_frame(self)


class ResultList[T](list[T], Tabular):
    """A list of dataclasses. `record_type` gives the columns of an empty one."""

    def __init__(self, records: Iterable[T] = (), record_type: type[T] | None = None) -> None:
        super().__init__(records)
        self.record_type = record_type

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write CSV, Parquet or JSON Lines, according to the suffix of `path`: .csv, .parquet or .jsonl."""
        from kgrl.report import table_files

        table_files.write_table(self, Path(path), overwrite)

    def _repr_html_(self) -> str | None:
        return self.to_pandas()._repr_html_()


class ResultIterator[T](Iterator[T], Tabular):
    """A lazy sequence of results. `to_pandas` consumes those that remain."""

    def __init__(self, results: Generator[T]) -> None:
        self._results = results

    def __next__(self) -> T:
        return next(self._results)

    def close(self) -> None:
        """Stop early, and release the workers."""
        self._results.close()


class ResultDict(dict[str, Any]):
    def to_pandas(self, key: str | None = None) -> DataFrame:
        """Return the summary as a data frame, or else the table under `key`."""
        from kgrl.report import tables

        return tables.build_dict_frame(self, key)


def returns_result_iterator[**P, T](function: Callable[P, Generator[T]]) -> Callable[P, ResultIterator[T]]:
    return wraps(function)(lambda *args, **kwargs: ResultIterator(function(*args, **kwargs)))


def returns_result_dict[**P](function: Callable[P, Any]) -> Callable[P, Any]:
    """Make `function` return a `ResultDict`. Its static type is `Any`, since a TypedDict cannot have methods."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> ResultDict:
        return ResultDict(function(*args, **kwargs))

    return wrapper
