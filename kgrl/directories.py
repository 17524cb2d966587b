"""Selects writable directories for caches and temporary files, on hosts where the usual ones are read-only."""

import atexit
import shutil
import tempfile
from pathlib import Path

_temporary_directories: dict[str, Path] = {}


def is_writable(directory: Path) -> bool:
    """Create `directory` if necessary, and return whether a file can be created in it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True


def select_cache_directory(name: str, *candidates: Path) -> Path:
    """Return the first writable candidate, or else the temporary directory `name`, which is deleted at exit."""
    if directory := next(filter(is_writable, candidates), None):
        return directory
    if name not in _temporary_directories:
        _temporary_directories[name] = Path(tempfile.mkdtemp(prefix=f"kgrl-{name}-"))
        atexit.register(shutil.rmtree, _temporary_directories[name], ignore_errors=True)
    return _temporary_directories[name]


def is_temporary(path: Path) -> bool:
    """Return whether `path` is inside a temporary directory that `select_cache_directory` created."""
    return any(map(path.is_relative_to, _temporary_directories.values()))
