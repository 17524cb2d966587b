"""Conversion of published data sets to the files of a data directory. The supported layouts are:

tar             train.txt, valid.txt and test.txt in an archive, each in the `facts` layout
facts           head TAB relation TAB tail
listed-ids      one id per line, indexed from 0
numbered-facts  the indices of the head, the relation and the tail
openke-ids      a count, then id TAB index
openke-facts    a count, then the indices of the head, the tail and the relation
names           id TAB name
glosses         id TAB name, description
json            {id: {"label": name, "description": description}}
"""

import io
import json
import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kgrl.data.readers.tsv import serialize_tsv
from kgrl.data.registry.catalog import DatasetSpec, DownloadSpec
from kgrl.errors import KgrlError

Fact = tuple[str, str, str]
_TextsById = dict[str, tuple[str, str]]
"""The name and description of each id."""


def convert_dataset(spec: DatasetSpec, contents: Sequence[bytes]) -> dict[str, bytes]:
    """Return the files of a data directory, by relative path, given the content of each of `spec.sources`."""
    builder = _DatasetBuilder()
    for source, content in zip(spec.sources, contents, strict=True):
        try:
            builder.add_source(source, content)
        except (ValueError, LookupError, tarfile.TarError) as error:
            raise KgrlError(
                f'{source.url} has the expected checksum, but not the layout "{source.layout}" ({error}). '
                "Please report this. Meanwhile, save the facts as tab-separated text and pass their directory."
            ) from error
    files = {f"{role}.tsv": serialize_tsv(facts) for role, facts in builder.facts.items()}
    for role, columns in {"entities": (0, 2), "relations": (1,)}.items():
        # Sources also list ids of other data sets, which would become candidate answers.
        used_ids = sorted({fact[column] for facts in builder.facts.values() for fact in facts for column in columns})
        metadata = builder.metadata.get(role) or _derive_names(used_ids, spec.names_from_ids.get(role, {}))
        rows = [(id_, *(" ".join(text.split()) for text in metadata[id_])) for id_ in used_ids if id_ in metadata]
        if rows:
            files[f"{role}.tsv"] = serialize_tsv([("id", "name", "description"), *rows])
    return files


@dataclass
class _DatasetBuilder:
    """Accumulates the parsed sources of a data set, keyed by role."""

    facts: dict[str, list[Fact]] = field(default_factory=dict)
    ids: dict[str, dict[int, str]] = field(default_factory=dict)
    metadata: dict[str, _TextsById] = field(default_factory=dict)

    def add_source(self, source: DownloadSpec, content: bytes) -> None:
        role = source.role
        match source.layout:
            case "tar":
                self.facts |= {split: _parse_facts(member) for split, member in _read_archive_splits(content)}
            case "facts":
                self.facts[role] = _parse_facts(content)
            case "listed-ids":
                self.ids[role] = dict(enumerate(_decode_lines(content)))
            case "numbered-facts":
                self.facts[role] = [self._decode_fact(h, r, t) for h, r, t in _parse_rows(content, None)]
            case "openke-ids":
                self.ids[role] = {int(index): id_ for id_, index in _parse_rows(content)[1:]}
            case "openke-facts":
                self.facts[role] = [self._decode_fact(h, r, t) for h, t, r in _parse_rows(content, None)[1:]]
            case "names":
                self.metadata[role] = {id_: (name, "") for id_, name in _parse_rows(content)}
            case "glosses":
                self.metadata[role] = {id_: text.partition(", ")[::2] for id_, text in _parse_rows(content)}
            case "json":
                self.metadata[role] = {
                    id_: (record.get("label") or "", record.get("description") or "")
                    for id_, record in json.loads(content).items()
                }
            case _:
                raise ValueError("unknown layout")

    def _decode_fact(self, head: str, relation: str, tail: str) -> Fact:
        entities = self.ids["entities"]
        return entities[int(head)], self.ids["relations"][int(relation)], entities[int(tail)]


def _read_archive_splits(content: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield each split's name and content. Members are read in memory, so no archive path or link reaches the disk."""
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        for split in ("train", "valid", "test"):
            member = archive.getmember(f"{split}.txt")
            if not member.isfile() or (file := archive.extractfile(member)) is None:
                raise ValueError(f"{member.name} is not a regular file")
            yield split, file.read()


def _decode_lines(content: bytes) -> list[str]:
    return content.decode("utf-8-sig").replace("\r\n", "\n").split("\n")


def _parse_rows(content: bytes, separator: str | None = "\t") -> list[list[str]]:
    return [line.split(separator) for line in _decode_lines(content) if line.strip()]


def _parse_facts(content: bytes) -> list[Fact]:
    return [(head, relation, tail) for head, relation, tail in _parse_rows(content)]


def _derive_names(ids: list[str], replacements: Mapping[str, str]) -> _TextsById:
    if not replacements:
        return {}
    names = ids
    for pattern, replacement in replacements.items():
        names = [re.sub(pattern, replacement, name) for name in names]
    return {id_: (name, "") for id_, name in zip(ids, names, strict=True)}
