"""Resolves a `text_model` setting to fixed files on disk, downloads them if necessary, and loads them.

A setting is `NAME` or `NAME@REVISION` for a Hugging Face model, and `PATH` or `PATH@sha256:DIGEST` for a directory.
"""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError

from kgrl.directories import is_writable, select_cache_directory
from kgrl.errors import KgrlError

log = logging.getLogger(__name__)

HUB_TIMEOUT_SECONDS = 10.0
"""A hub whose root does not answer within this time is unreachable."""
_METADATA_TIMEOUT_SECONDS = 60.0
"""The minimum time that a reachable hub gets to look up a model. A larger HF_HUB_ETAG_TIMEOUT replaces it."""
_COMMIT_HASH = re.compile(r"[0-9a-f]{40}")
_DIGEST_PREFIX = "sha256:"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt")
_DIGEST_PATTERNS = ("*.safetensors", "pytorch_model*.bin", "config.json", "*token*", "vocab*", "merges.txt", "*.model")
_CACHE_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME")


@dataclass(frozen=True)
class Snapshot:
    """One revision of a text model on disk."""

    pinned_name: str
    """A `text_model` setting that resolves to these same files, or fails."""
    directory: Path


def resolve_text_model(text_model: str) -> Snapshot:
    """Return the snapshot that `text_model` names. A directory or a cached model opens no connection."""
    with report_load_errors(text_model):
        name, revision = _split_revision(text_model)
        if Path(name).exists() or revision.startswith(_DIGEST_PREFIX):
            return _resolve_directory(name, revision)
        revision = revision or "main"
        directory = _find_cached_directory(name, revision, Path(constants.HF_HUB_CACHE))
        if directory is None:
            cache_directory = _select_download_directory()
            directory = _find_cached_directory(name, revision, cache_directory)
            directory = directory or _download_model(name, revision, cache_directory)
        return Snapshot(f"{name}@{directory.name}", directory)


def load_text_model(source: str | Path, **hub_options: Any) -> tuple[Any, Any]:
    """Return the tokenizer and the model in `source`. Raises ValueError where transformers would use defaults.

    Given a hub name, the hub's client connects even with `local_files_only`. Given a directory, it does not.
    """
    import transformers  # A second of CPU time, which a process that encodes no text does not need.

    with ExitStack() as stack:
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()
        if transformers.logging.is_progress_bar_enabled():
            stack.callback(transformers.logging.enable_progress_bar)
            transformers.logging.disable_progress_bar()
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source, **hub_options)
        model, report = transformers.AutoModel.from_pretrained(
            source, dtype=torch.float32, output_loading_info=True, **hub_options
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer files.")
    if missing := [name for name in report["missing_keys"] if not name.startswith("pooler.")]:
        raise ValueError(f"it lacks weights, such as {min(missing)}.")
    return tokenizer, model


@contextmanager
def report_load_errors(text_model: str) -> Iterator[None]:
    """Convert any exception to a KgrlError that names `text_model`."""
    try:
        yield
    except Exception as error:  # The hub, the tokenizer and each architecture raise their own types.
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise KgrlError(
            f'Cannot load text_model "{text_model}": {cause}\n'
            "For training, set text_model to a Hugging Face model or a directory, or use no text: --set text_model=none"
        ) from error


def _split_revision(text_model: str) -> tuple[str, str]:
    """Return the name and the revision, which is empty if there is none. An existing path may contain "@"."""
    if "@" not in text_model or Path(text_model).exists():
        return text_model, ""
    name, _, revision = text_model.rpartition("@")
    return name, revision


def _resolve_directory(name: str, expected_digest: str) -> Snapshot:
    directory = Path(name).absolute()
    if not directory.is_dir():
        raise ValueError(f"there is no directory {directory}.")
    digest = _compute_digest(directory)
    if expected_digest and digest != expected_digest:
        raise ValueError(
            f"the files in {directory} have changed: their digest is {digest}. "
            f"Restore them, or train a new model with --set text_model={name}."
        )
    return Snapshot(f"{name}@{digest}", directory)


def _compute_digest(directory: Path) -> str:
    """Return a digest of the names and contents of the weight, configuration and tokenizer files in `directory`."""
    digest = hashlib.sha256()
    for path in sorted({path for pattern in _DIGEST_PATTERNS for path in directory.glob(pattern)}):
        if path.is_file() and not path.name.startswith("."):
            with path.open("rb") as file:
                digest.update(os.fsencode(path.name) + hashlib.file_digest(file, "sha256").digest())
    return _DIGEST_PREFIX + digest.hexdigest()[:16]


def _find_cached_directory(name: str, revision: str, cache_directory: Path) -> Path | None:
    """Return the snapshot directory of `revision`, which is named by its commit hash, if it holds a complete model."""
    try:
        config_file = huggingface_hub.try_to_load_from_cache(name, "config.json", cache_directory, revision)
    except OSError:  # An unreadable cache.
        return None
    if not isinstance(config_file, str):
        return None
    directory = Path(config_file).parent
    has_tokenizer = any((directory / file_name).is_file() for file_name in _TOKENIZER_FILES)
    return directory if has_tokenizer and _has_weights(directory) else None


def _has_weights(directory: Path) -> bool:
    """Return whether `directory` has a weight file, or an index file and every shard that it lists."""
    for file_name in _WEIGHT_FILES:
        index_file = directory / f"{file_name}.index.json"
        shards = json.loads(index_file.read_bytes())["weight_map"].values() if index_file.is_file() else [file_name]
        if all((directory / shard).is_file() for shard in shards):
            return True
    return False


def _select_download_directory() -> Path:
    """Return the hub's cache, or a temporary directory if that cache is the default one and is read-only."""
    cache_directory = Path(constants.HF_HUB_CACHE)
    if not any(os.environ.get(variable) for variable in _CACHE_VARIABLES):
        return select_cache_directory("text-models", cache_directory)
    if not is_writable(cache_directory):
        raise ValueError(f"it is not cached, and {cache_directory} is read-only. Set HF_HUB_CACHE to a writable path.")
    return cache_directory


def _download_model(name: str, revision: str, cache_directory: Path) -> Path:
    """Download `revision` into `cache_directory`, and return its snapshot directory."""
    with _configure_download():
        request_revision, commit_hash = _resolve_hub_revision(name, revision)
        if cache_directory != Path(constants.HF_HUB_CACHE):
            log.warning(
                f"{constants.HF_HUB_CACHE} is read-only, so {name} is downloaded to a temporary directory. "
                "Set HF_HUB_CACHE to a writable directory to keep it."
            )
        load_text_model(name, revision=request_revision, cache_dir=cache_directory)
    directory = _find_cached_directory(name, commit_hash, cache_directory)
    if directory is None:
        raise ValueError(f"the download of commit {commit_hash} to {cache_directory} is incomplete. Try again.")
    return directory


@contextmanager
def _configure_download() -> Iterator[None]:
    """Set the process-wide options of the hub's client, and restore them afterwards."""
    with ExitStack() as stack:
        # For weights in the older format, transformers would ask another site to convert them.
        if "DISABLE_SAFETENSORS_CONVERSION" not in os.environ:
            os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
            stack.callback(os.environ.pop, "DISABLE_SAFETENSORS_CONVERSION", None)
        # The Xet protocol writes to a cache of its own, whatever `cache_dir` is. Plain HTTP does not.
        if not constants.HF_HUB_DISABLE_XET and not is_writable(Path(constants.HF_XET_CACHE)):
            constants.HF_HUB_DISABLE_XET = True
            stack.callback(setattr, constants, "HF_HUB_DISABLE_XET", False)
        # The client tolerates a missing token file, but not a HOME that cannot be searched for one.
        if not os.access(constants.HF_TOKEN_PATH, os.R_OK):
            stack.callback(setattr, constants, "HF_TOKEN_PATH", constants.HF_TOKEN_PATH)
            constants.HF_TOKEN_PATH = os.devnull
        yield


def _resolve_hub_revision(name: str, revision: str) -> tuple[str, str]:
    """Return the revision to request from the hub, and its commit hash. Unlike the hub's client, this never retries."""

    def fetch_commit_hash(revision: str) -> str:
        url = huggingface_hub.hf_hub_url(name, "config.json", revision=revision)
        timeout = max(_METADATA_TIMEOUT_SECONDS, constants.HF_HUB_ETAG_TIMEOUT)
        if commit_hash := huggingface_hub.get_hf_file_metadata(url, timeout=timeout).commit_hash:
            return commit_hash
        raise ValueError(f"{constants.ENDPOINT} did not answer as a model hub does. Check any proxy and HF_ENDPOINT.")

    _check_hub_is_reachable()
    try:
        # A mirror may serve only branches, so a commit is requested as `main` while `main` points to it.
        if _COMMIT_HASH.fullmatch(revision) and fetch_commit_hash("main") == revision:
            return "main", revision
        return revision, fetch_commit_hash(revision)
    except HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            advice = "Check the name and the revision, and HF_TOKEN if the model is private or gated"
        else:
            advice = "Try again later"
        raise ValueError(f"{constants.ENDPOINT} answered {status} for revision {revision}. {advice}.") from error


def _check_hub_is_reachable() -> None:
    """Request the hub's root, which a caching mirror answers at once, although it is slow on a model's first use."""
    try:
        with ThreadPool(1) as pool:  # A name lookup has no timeout, and this pool's thread does not delay an exit.
            options = {"timeout": 2 * HUB_TIMEOUT_SECONDS}
            pool.apply_async(huggingface_hub.get_session().head, [constants.ENDPOINT], options).get(HUB_TIMEOUT_SECONDS)
    except Exception as error:  # Which HTTP library raises these depends on the version of huggingface_hub.
        cause = str(error).partition("\n")[0] or f"no answer in {HUB_TIMEOUT_SECONDS:g} s"
        raise ConnectionError(
            f"it is not cached, and {constants.ENDPOINT} is unreachable ({cause}). Check the network, any proxy and "
            f"HF_ENDPOINT, or copy the model from another machine's cache to {constants.HF_HUB_CACHE}."
        ) from error
