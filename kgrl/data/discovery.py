"""Assigns each file of a data directory a role: a split, or entity or relation metadata."""

import difflib
import os
import re
from pathlib import Path

from kgrl.atomic_io import read_directory
from kgrl.data.fact_tables import SPLITS
from kgrl.data.readers import formats, rdf
from kgrl.data.readers.columns import OPENKE_MESSAGE
from kgrl.data.readers.decoding import COMPRESSION_SUFFIXES, get_suffix
from kgrl.data.readers.negatives import has_negatives_name
from kgrl.errors import KgrlError

FACT_ROLES = ("train", "inference", "valid", "test")
_ROLES = (*FACT_ROLES, "entities", "relations")
_SUFFIXES = (*formats.SUFFIXES, *rdf.SUFFIXES)
_ROLE_FILE_PATTERN = re.compile(
    "({})({})?({})?".format(*("|".join(map(re.escape, names)) for names in (_ROLES, _SUFFIXES, COMPRESSION_SUFFIXES)))
)
PART_FILE_PATTERN = re.compile(r"part-(\w-)?\d+")
"""The start of the name of a partition that Spark, Hadoop or Arrow wrote."""
_NON_DATA_NAME_PATTERN = re.compile(r"[._~]|(readme|license|licence|notice|changelog|citation|requirements)\b")
_EXPORT_FILE_PATTERN = re.compile(r"(?<![a-z])(edges?|relationships?|rels|facts|triples|nodes?|vertices)(?![a-z])")
# "inference" is matched last, because inference_test.txt holds the test split.
_ROLE_BY_TOKEN = {role: role for role in _ROLES if role != "inference"} | {
    "training": "train",
    "validation": "valid",
    "val": "valid",
    "dev": "valid",
    "testing": "test",
    "entity": "entities",
    "relation": "relations",
}
_NON_DATA_SUFFIXES = {".py", ".ipynb", ".sh", ".md", ".log", ".toml", ".yaml", ".yml", ".png", ".pdf"}
_POLICY_FILE_NAMES = ("policy.safetensors", "walker.safetensors")  # The second is model format 1's.


def discover_files(directory: Path) -> dict[str, list[Path]]:
    """Return the files of `directory` by role: `train`, and any others of `_ROLES`.

    The role "ignored" lists the other data files. One that may be part of the graph raises a KgrlError instead.
    """
    try:
        entries = sorted(path for path in directory.iterdir() if not _is_non_data(path))
    except OSError as error:
        raise KgrlError(f"Cannot read {directory}: {error.strerror}.") from None
    if is_model_directory(directory):
        raise KgrlError(f"{directory} is a model, but data is required. Pass the files that it was trained on.")
    files: dict[str, list[Path]] = {}
    for path in entries:
        if not path.is_dir() and (match := _ROLE_FILE_PATTERN.fullmatch(path.name.lower())):
            if match[1] in files:
                raise KgrlError(f"{directory} has both {files[match[1]][0].name} and {path.name}. Keep one of them.")
            files[match[1]] = [path]
    other_entries = [path for path in entries if [path] not in files.values()]
    has_train = "train" in files
    files.setdefault("train", []).extend(path for path in other_entries if _is_training_file(path, has_train))
    unread = [path for path in other_entries if path not in files["train"]]
    for path in unread:
        _check_unread_entry(path, files, has_train)
    if not files["train"]:
        raise KgrlError(f"{directory} has no file named like train.tsv or edges.csv. Pass the fact files to read.")
    ignored = [path for path in unread if path.is_file() and (infer_file_role(path) or get_suffix(path) in _SUFFIXES)]
    return files | {"ignored": ignored}


def _is_non_data(path: Path) -> bool:
    return bool(_NON_DATA_NAME_PATTERN.match(path.name.lower())) or path.suffix.lower() in _NON_DATA_SUFFIXES


def _is_training_file(path: Path, has_train: bool) -> bool:
    """Return whether `path` holds training negatives or, in a directory without `train`, is part of an export."""
    name = path.name.lower()
    role = infer_file_role(path)
    if path.is_dir() or role in ("inference", "valid", "test"):
        return False
    if get_suffix(path) not in _SUFFIXES:
        return not has_train and bool(PART_FILE_PATTERN.fullmatch(name.split(".")[0]))
    is_export_file = role != "train" and (_EXPORT_FILE_PATTERN.search(name) or PART_FILE_PATTERN.match(name))
    return has_negatives_name(path.name) or (not has_train and bool(is_export_file))


def _check_unread_entry(path: Path, files: dict[str, list[Path]], has_train: bool) -> None:
    """Raise if skipping the file or subdirectory `path` may lose a split or a part of the graph."""
    name = path.name.lower()
    role = infer_file_role(path)
    suffix = get_suffix(path)
    has_export_name = _EXPORT_FILE_PATTERN.search(name)
    hint = "Pass the files to read instead of the directory, or move it out."
    if path.is_dir():
        if not has_train and (has_export_name or "=" in name or role in SPLITS) and not is_model_directory(path):
            raise KgrlError(f"{path} may hold part of the graph, but subdirectories are not read. {hint}")
    elif re.match(r"(train|valid|test)2id\b", name):
        if not has_train:
            raise KgrlError(f"{path} {OPENKE_MESSAGE}")
    elif role in SPLITS and not has_negatives_name(path.name):
        if role == "train" and has_train and suffix in _SUFFIXES:
            raise KgrlError(f"{path} may hold more training facts. Append it to {files[role][0].name}, or move it out.")
        if not files.get(role) or (role == "train" and not has_train):
            hint = f"To use it, name it {role}{suffix if suffix in _SUFFIXES else '.tsv'}"
            raise KgrlError(f"{path} looks like the {role} split. {hint}; if not, move it out of the directory.")
    elif not has_train and not role and files["train"] and (has_export_name or suffix in _SUFFIXES):
        raise KgrlError(f"{path} may hold part of the graph, but is not named like edges.csv or nodes.csv. {hint}")


def is_model_directory(directory: Path) -> bool:
    """Return whether `directory` is a saved model, whose train.parquet holds indices and must not be read as data."""

    def has_model_files(path: Path) -> bool:
        has_policy = any(os.path.isfile(path / name) for name in _POLICY_FILE_NAMES)  # noqa: PTH113
        return has_policy and os.path.isfile(path / "model.json")  # noqa: PTH113

    return read_directory(directory, has_model_files)


def has_train_file(directory: Path) -> bool:
    matches = [_ROLE_FILE_PATTERN.fullmatch(path.name.lower()) for path in directory.glob("*") if not path.is_dir()]
    return any(match and match[1] == "train" for match in matches)


def infer_file_role(path: Path) -> str | None:
    """Return the role that the name of `path` suggests, such as "valid" for dev.txt, valid.csv or vaild.tsv."""
    tokens = re.findall(r"[a-z]+", path.name.lower())
    for token in tokens:
        if token in _ROLE_BY_TOKEN:
            return _ROLE_BY_TOKEN[token]
    matches = difflib.get_close_matches(tokens[0], _ROLES, n=1, cutoff=0.8) if tokens else []
    return matches[0] if matches else None
