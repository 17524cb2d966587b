"""The mapping between the user's ids and names and kgrl's indices."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from operator import itemgetter

import numpy as np

from kgrl.errors import KgrlError, find_most_similar, format_suggestion
from kgrl.names import format_typed_name, to_name_list

Types = tuple[str, ...]
"""The sorted names of an entity's types."""
Metadata = dict[str, tuple[str, str, Types]]
"""The name, description and types of each id. Each may be blank."""
BLANK_METADATA: tuple[str, str, Types] = ("", "", ())
_MAX_DISPLAYED_IDS = 8
_MAX_LISTED_TYPES = 20


def normalize_type(name: str) -> str:
    """Return `name` in Unicode NFC, with single spaces between its words."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def unite_types(*type_sets: Iterable[str]) -> Types:
    return tuple(sorted(set(chain(*type_sets))))


class Vocabulary:
    """The entities or the relations of a graph, in index order.

    `kind` is "entity" or "relation". A missing name falls back to the id, and a missing description is "".
    `types` has a tuple for each entry, which is empty for a relation and for an entity without a type.
    """

    def __init__(
        self,
        kind: str,
        ids: Iterable[str],
        names: Iterable[str] | None = None,
        descriptions: Iterable[str] | None = None,
        types: Iterable[Types] | None = None,
    ) -> None:
        self.kind = kind
        self.ids = list(ids)
        names = self.ids if names is None else names
        self.names = [name or id_ for id_, name in zip(self.ids, names, strict=True)]
        self.descriptions = [""] * len(self.ids) if descriptions is None else list(descriptions)
        self.types: list[Types] = [()] * len(self.ids) if types is None else list(types)

    def __len__(self) -> int:
        return len(self.ids)

    def __contains__(self, id_: object) -> bool:
        """Return whether `id_` is an id. Names do not match."""
        return id_ in self._index_by_id

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Vocabulary):
            return NotImplemented
        return self.kind == other.kind and self._get_columns() == other._get_columns()

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self):,} {self.kind} ids>"

    def merge_metadata(self, metadata: Metadata) -> Vocabulary:
        """Append the new ids of `metadata` in sorted order, and apply each of its fields that is not blank.

        Line breaks and tabs in names become spaces, or they would corrupt the output.
        """
        merged = None
        for id_, (name, description, types) in sorted(metadata.items(), key=itemgetter(0)):
            name = name.replace("\n", " ").replace("\t", " ")
            index = self._index_by_id.get(id_)
            if (
                index is not None
                and name in ("", self.names[index])
                and description in ("", self.descriptions[index])
                and types in ((), self.types[index])
            ):
                continue
            if merged is None:
                merged = self._copy_vocabulary()
            if index is None:
                merged._index_by_id[id_] = len(merged)
                merged.ids.append(id_)
                merged.names.append(name or id_)
                merged.descriptions.append(description)
                merged.types.append(types)
            else:
                merged.names[index] = name or self.names[index]
                merged.descriptions[index] = description or self.descriptions[index]
                merged.types[index] = types or self.types[index]
        return self if merged is None else merged

    def merge_ids(self, ids: Iterable[str]) -> Vocabulary:
        return self.merge_metadata(dict.fromkeys(ids, BLANK_METADATA))

    def get_metadata(self, indices: Iterable[int]) -> Metadata:
        """Return the metadata of each of `indices`, by id. A missing name is ""."""
        rows = ((self.ids[index], self.names[index], self.descriptions[index], self.types[index]) for index in indices)
        return {id_: ("" if name == id_ else name, description, types) for id_, name, description, types in rows}

    def clear_metadata(self, indices: Iterable[int]) -> Vocabulary:
        cleared = self._copy_vocabulary()
        for index in indices:
            cleared.names[index] = self.ids[index]
            cleared.descriptions[index] = ""
            cleared.types[index] = ()
        return cleared

    def replace_types(self, types_by_index: dict[int, Types]) -> Vocabulary:
        replaced = self._copy_vocabulary()
        for index, types in types_by_index.items():
            replaced.types[index] = types
        return replaced

    def select_indices(self, indices: Sequence[int]) -> Vocabulary:
        return Vocabulary(self.kind, *(map(column.__getitem__, indices) for column in self._get_columns()))

    @cached_property
    def type_counts(self) -> dict[str, int]:
        """The number of entities of each type, in descending order."""
        return dict(sorted(Counter(chain.from_iterable(self.types)).items(), key=lambda item: (-item[1], item[0])))

    def get_type_mask(self, names: Iterable[str]) -> np.ndarray:
        """Return whether each entity has any of the types `names`, or raise a KgrlError for an unknown type."""
        requested_types = set(map(normalize_type, to_name_list(names)))
        if unknown_types := requested_types - self.type_counts.keys():
            raise self._make_type_error(min(unknown_types))
        return ~np.fromiter(map(requested_types.isdisjoint, self.types), bool, len(self))

    def has_id_or_name(self, text: str) -> bool:
        return text in self._index_by_id or text in self._indices_by_name

    def resolve_id(self, text: str) -> str:
        """Return the id for a name or display name. Any other `text` is returned unchanged, as a possibly new id."""
        return self.ids[self.index(text)] if self.has_id_or_name(text) else text

    def get_display_name(self, id_: str) -> str:
        """Return the name of `id_`, followed by the id if the name is not unique."""
        return self.display_names[self._index_by_id[id_]]

    @cached_property
    def display_names(self) -> list[str]:
        if len(set(self.names)) == len(self):
            return self.names
        duplicate_names = {name for name, count in Counter(self.names).items() if count > 1}
        pairs = zip(self.ids, self.names, strict=True)
        return [f"{name} ({id_})" if name in duplicate_names else name for id_, name in pairs]

    def index(self, text: str) -> int:
        """Return the index of the id `text` or, if there is no such id, of the unique name `text`."""
        if text in self._index_by_id:
            return self._index_by_id[text]
        if not isinstance(text, str):
            raise KgrlError(f'Ids are strings: pass "{text}", not {text!r}.')
        matches = self._indices_by_name.get(text, [])
        if len(matches) == 1:
            return matches[0]
        if not matches:
            raise KgrlError(f'No {self.kind} "{text}".{self._format_suggestion(text)}')
        choices = []
        for index in matches[:_MAX_DISPLAYED_IDS]:
            description = " ".join(self.descriptions[index][:80].split())
            choices.append(f"\n  {format_typed_name(self.ids[index], self.types[index])}  {description}".rstrip())
        if len(matches) > _MAX_DISPLAYED_IDS:
            choices.append(f"\n  and {len(matches) - _MAX_DISPLAYED_IDS:,} more")
        raise KgrlError(f'More than one {self.kind} is named "{text}". Use one of these ids:{"".join(choices)}')

    def _format_suggestion(self, text: str) -> str:
        """Return " Did you mean" with the id or name most similar to `text` and its types, or ""."""
        match = find_most_similar(text, chain(self.ids, self._indices_by_name))
        if (
            match is None and self.kind == "relation"
        ):  # One word of a name, as "treats" is of "Compound treats Disease".
            word = text.strip().casefold()
            match = min(
                (name for name in self._indices_by_name if word in name.casefold().split()), key=len, default=None
            )
        if match is None:
            return ""
        indices = [self._index_by_id[match]] if match in self else self._indices_by_name[match]
        quoted_match = f'"{match}"'
        return f" Did you mean {format_typed_name(quoted_match, unite_types(*(self.types[i] for i in indices)))}?"

    def _make_type_error(self, name: str) -> KgrlError:
        if not self.type_counts:
            return KgrlError(
                f'No entity type "{name}": the entities have no types. Give a table with the columns id and type to '
                "`kgrl train` or `kgrl add` with --entities. --type-column names another column."
            )
        listed_types = ", ".join(list(self.type_counts)[:_MAX_LISTED_TYPES])
        if len(self.type_counts) > _MAX_LISTED_TYPES:
            listed_types += f" and {len(self.type_counts) - _MAX_LISTED_TYPES:,} more"
        suggestion = format_suggestion(name, self.type_counts)
        return KgrlError(f'No entity type "{name}".{suggestion} The types are: {listed_types}.')

    def _get_columns(self) -> tuple[list, list, list, list]:
        return self.ids, self.names, self.descriptions, self.types

    def _copy_vocabulary(self) -> Vocabulary:
        """Return a copy to modify. Copying the index is several times faster than building it."""
        copy = Vocabulary(self.kind, [])
        copy.ids, copy.names, copy.descriptions, copy.types = map(list, self._get_columns())
        copy._index_by_id = self._index_by_id.copy()
        return copy

    @cached_property
    def _index_by_id(self) -> dict[str, int]:
        return dict(zip(self.ids, range(len(self)), strict=True))

    @cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        """The indices for each name and display name. An entry whose display name equals its id is omitted."""
        indices_by_name: dict[str, list[int]] = {}
        for index, (name, display_name) in enumerate(zip(self.names, self.display_names, strict=True)):
            if display_name != self.ids[index]:
                for text in {name, display_name}:
                    indices_by_name.setdefault(text, []).append(index)
        return indices_by_name
