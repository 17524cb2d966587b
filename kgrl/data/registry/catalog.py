"""The catalog of named data sets: their attribution, download URLs and file layouts."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

CATALOG_PATH: Path = Path(__file__).with_suffix(".toml")


@dataclass(frozen=True)
class DownloadSpec:
    """One file to download."""

    role: str
    """The output file in the data directory, without ".tsv". An archive's role is "splits"."""
    layout: str
    """The file format: one of the layouts that `kgrl.data.registry.conversion` lists."""
    url: str
    checksum: str
    """The prefix "sha256:" or "git-blob:", followed by the hex digest."""


@dataclass(frozen=True)
class DatasetSpec:
    """One named data set."""

    name: str
    credit: str
    sources: Sequence[DownloadSpec]
    """A file that maps indices to ids must precede the fact files that use those indices."""
    names_from_ids: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For "entities" or "relations" without text: the regex substitutions, in order, that convert an id to a name."""


def load_catalog() -> dict[str, DatasetSpec]:
    """Return every data set, keyed by its lowercase name."""
    tables = tomllib.loads(CATALOG_PATH.read_text(encoding="utf-8"))
    return {
        name: DatasetSpec(name, **table | {"sources": [DownloadSpec(**source) for source in table["sources"]]})
        for name, table in tables.items()
    }
