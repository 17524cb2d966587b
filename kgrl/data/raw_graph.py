"""Facts and metadata as they are read from the input, with string ids and before indexing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from typing import Any

import pyarrow as pa

from kgrl.data.source import InputFile
from kgrl.data.vocabulary import Metadata, unite_types


@dataclass(frozen=True)
class FactColumns:
    """Facts as three columns of ids."""

    heads: Sequence[str] = ()
    relations: Sequence[str] = ()
    tails: Sequence[str] = ()
    provenance: pa.Table | None = None
    """A row for each fact: its file, its line and its extra columns."""

    def __len__(self) -> int:
        return len(self.heads)

    def __iter__(self) -> Iterator[tuple[str, str, str]]:
        return zip(self.heads, self.relations, self.tails, strict=True)

    def filter_rows(self, mask: Any) -> FactColumns:
        heads, relations, tails = (list(compress(column, mask)) for column in (self.heads, self.relations, self.tails))
        provenance = None if self.provenance is None else self.provenance.filter(pa.array(mask, pa.bool_()))
        return FactColumns(heads, relations, tails, provenance)

    @classmethod
    def concatenate(cls, chunks: Sequence[FactColumns]) -> FactColumns:
        chunks = [chunk for chunk in chunks if chunk]
        if len(chunks) < 2:
            return chunks[0] if chunks else cls()
        tables = [chunk.provenance or pa.table({"line": pa.nulls(len(chunk), pa.int32())}) for chunk in chunks]
        return cls(
            list(chain.from_iterable(chunk.heads for chunk in chunks)),
            list(chain.from_iterable(chunk.relations for chunk in chunks)),
            list(chain.from_iterable(chunk.tails for chunk in chunks)),
            pa.concat_tables(tables, promote_options="default"),
        )


@dataclass(frozen=True)
class ReviewRow:
    """An accepted or rejected suggestion, with what its file says about whether its ids are intact."""

    source: InputFile
    line: int
    ids: tuple[str, ...]
    """Head, relation and tail. `names` has the same order."""
    is_accepted: bool
    is_exact: bool
    """Whether `ids` come from a key or an IRI, which no spreadsheet coerces."""
    names: tuple[str, ...] = ("", "", "")
    is_quoted: bool = False
    """Whether the file still has the quotes around its ids that a spreadsheet drops when it saves numbers."""


@dataclass(frozen=True)
class RawGraph:
    facts: FactColumns = FactColumns()
    rejected: FactColumns = FactColumns()
    """Known negatives: facts that a reviewer rejected, or that their file marks as false."""
    entity_metadata: Metadata = field(default_factory=dict)
    optional_metadata: dict[str, Metadata] = field(default_factory=lambda: {"entity": {}, "relation": {}})
    """Entity and relation metadata that is used only for the ids that occur in a fact."""
    fallback_names: dict[str, str] = field(default_factory=dict)
    """Names for the ids that occur in a fact and have no name in any file."""
    sources: list[InputFile] = field(default_factory=list)
    review_rows: list[ReviewRow] = field(default_factory=list)
    """The rows of `facts` and `rejected` that came from review files."""

    @classmethod
    def concatenate(cls, graphs: Sequence[RawGraph]) -> RawGraph:
        kinds = ("entity", "relation")
        return cls(
            FactColumns.concatenate([graph.facts for graph in graphs]),
            FactColumns.concatenate([graph.rejected for graph in graphs]),
            merge_metadata(*(graph.entity_metadata for graph in graphs)),
            {kind: merge_metadata(*(graph.optional_metadata[kind] for graph in graphs)) for kind in kinds},
            {id_: name for graph in graphs for id_, name in graph.fallback_names.items()},
            [source for graph in graphs for source in graph.sources],
            [row for graph in graphs for row in graph.review_rows],
        )

    def reject_rows(self, is_false: Sequence[bool]) -> RawGraph:
        """Return this graph of one file, with the facts for which `is_false` is set moved to `rejected`."""
        self.sources[0].false_row_count = sum(is_false)
        rejected = replace(self.facts, provenance=None).filter_rows(is_false)
        return replace(self, facts=self.facts.filter_rows([not false for false in is_false]), rejected=rejected)

    def get_ordinary_facts(self) -> FactColumns:
        """Return the facts that did not come from a review file. Only these may create entities and relations."""
        if self.facts.provenance is None:
            return self.facts
        return self.facts.filter_rows([not suggested for suggested in self.facts.provenance["suggested"].to_pylist()])

    def collect_metadata(self, kind: str, explicit_metadata: Metadata, *id_columns: Sequence[str]) -> Metadata:
        """Return `explicit_metadata`, merged over the optional metadata and fallback names of `id_columns`."""
        optional = self.optional_metadata[kind]
        used_ids = set(chain(*id_columns)) if optional or self.fallback_names else set()
        used_fallbacks: Metadata = {id_: (name, "", ()) for id_, name in self.fallback_names.items() if id_ in used_ids}
        used_optional = {id_: text for id_, text in optional.items() if id_ in used_ids}
        return merge_metadata(used_fallbacks, used_optional, explicit_metadata)


def merge_metadata(*updates: Metadata) -> Metadata:
    """Merge `updates` in order. A later name or description replaces an earlier one, unless it is blank.

    Types accumulate.
    """
    result: Metadata = {}
    for update in updates:
        overlap = {}
        for id_ in result.keys() & update:
            old_name, old_description, old_types = result[id_]
            name, description, types = update[id_]
            types = unite_types(old_types, types) if types and old_types else types or old_types
            overlap[id_] = (name or old_name, description or old_description, types)
        result |= update | overlap
    return result
