"""Resolution of data set names to cached data directories, which are downloaded on first use."""

import hashlib
import io
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from filelock import AcquireReturnProxy, FileLock
from platformdirs import user_cache_path

from kgrl.atomic_io import wrap_write_errors, write_directory
from kgrl.data.discovery import has_train_file
from kgrl.data.readers.decoding import FilePath
from kgrl.data.registry.catalog import DatasetSpec, DownloadSpec, load_catalog
from kgrl.data.registry.conversion import convert_dataset
from kgrl.directories import select_cache_directory
from kgrl.errors import KgrlError, format_suggestion

log = logging.getLogger(__name__)

_DOWNLOAD_TIMEOUT_SECONDS = 30
_NAME_PATTERN = re.compile(r"[\w -]+")
"""Arguments that can be a data set name. An argument with a directory separator or a suffix is a path."""


def dataset_folder(name: str) -> Path:
    """Return the data directory of the data set `name`, downloading and converting it if it is not cached.

    The directory is under $KGRL_DATA if that is set, and otherwise in the user's cache. If that cache is read-only
    and lacks the data set, it is under a temporary directory that is deleted when this process exits.
    """
    catalog = load_catalog()
    if (spec := catalog.get(name.casefold())) is None:
        raise KgrlError(f'No data set "{name}".{format_suggestion(name, catalog)} The names are {", ".join(catalog)}.')
    root = Path(os.environ.get("KGRL_DATA") or user_cache_path("kgrl", appauthor=False) / "data").expanduser()
    directory = root / spec.name
    if not has_train_file(directory) and not os.environ.get("KGRL_DATA"):
        directory = select_cache_directory("data", root) / spec.name
    if not has_train_file(directory):
        if directory.parent != root:
            log.warning(
                f"{root} is read-only, so {spec.name} is downloaded to a temporary directory. "
                "Set KGRL_DATA to a writable directory to keep it."
            )
        with _lock_download(directory):
            if not has_train_file(directory):
                _download_dataset(spec, directory)
    return directory


def resolve_dataset_name(arguments: Sequence[FilePath]) -> Path | None:
    """Return the directory of the data set that `arguments` name, or None. An existing path takes precedence."""
    for argument in arguments:
        name = os.fspath(argument)
        if not _NAME_PATTERN.fullmatch(name) or os.path.lexists(name):
            continue
        catalog = load_catalog()
        if name.casefold() in catalog:
            if len(arguments) > 1:
                raise KgrlError(f'"{name}" is a data set, which cannot be combined with other data. Pass it alone.')
            return dataset_folder(name)
        suggestion = format_suggestion(name, catalog)
        if suggestion and suggestion == format_suggestion(name, [*(path.name for path in Path().glob("*")), *catalog]):
            raise KgrlError(f'No file, directory or data set "{name}".{suggestion}')
    return None


def _lock_download(directory: Path) -> AcquireReturnProxy:
    """Acquire the download lock for `directory`, blocking while another process holds it."""
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(directory.with_name(f".{directory.name}.lock")).acquire()
    except OSError as error:
        cause = f"Cannot store {directory.name} in {directory.parent}: {error.strerror or error}."
        raise KgrlError(f"{cause} Set KGRL_DATA to a writable directory.") from error


def _download_dataset(spec: DatasetSpec, directory: Path) -> None:
    with wrap_write_errors(directory):
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            cause = f"{directory} is not a data directory: it has no train.tsv."
            raise KgrlError(f"{cause} Move it away to download {spec.name}.")
    hosts = " and ".join(dict.fromkeys(urlsplit(source.url).netloc for source in spec.sources))
    log.info(f"Downloading {spec.name} from {hosts} to {directory}. The data is by {spec.credit}.")
    fallback_hint = f"Or copy the directory {spec.name} from a machine that has it to {directory}."
    contents = [_download_file(source, fallback_hint) for source in spec.sources]
    write_directory(directory, convert_dataset(spec, contents))


def _download_file(source: DownloadSpec, fallback_hint: str) -> bytes:
    """Download `source.url` into memory and verify its checksum. Error messages end with `fallback_hint`."""
    import pooch

    buffer = io.BytesIO()
    try:
        pooch.HTTPDownloader(timeout=_DOWNLOAD_TIMEOUT_SECONDS, chunk_size=1 << 16)(source.url, buffer, None)
    except OSError as error:
        if (response := getattr(error, "response", None)) is not None:
            cause = f"the server returned HTTP {response.status_code}. Try again later"
        else:
            cause = f"the connection failed ({type(error).__name__}). Check the network and any proxy, and try again"
        raise KgrlError(f"Cannot download {source.url}: {cause}. {fallback_hint}") from error
    content = buffer.getvalue()
    if source.checksum.startswith("git-blob:"):
        checksum = "git-blob:" + hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    else:
        checksum = "sha256:" + hashlib.sha256(content).hexdigest()
    if checksum != source.checksum:
        raise KgrlError(
            f"{source.url} has the checksum {checksum}, not {source.checksum}, and was discarded. "
            f"The transfer or a proxy may have changed it: try again, or on another network. {fallback_hint}"
        )
    return content
