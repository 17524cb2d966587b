"""Atomic writes: a crash, a full disk or a concurrent writer leaves the old state or the new one, never a mix.

Writers of a directory hold a lock. Readers hold none and write nothing: they repeat a read that overlapped a rename.
"""

import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from kgrl.errors import KgrlError

LOCK_NAME = ".kgrl-lock"
PARTIAL_NAME = ".kgrl-partial"
_REPLACED_SUFFIX = ".kgrl-replaced"
_MAX_ATTEMPTS = 100
_LOOKUP_ATTEMPTS = 4


class _DirectoryVersion(NamedTuple):
    """The identity of a directory. It differs after the directory has been renamed or replaced."""

    directory: Path
    inode: int
    ctime_ns: int


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to a `KgrlError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise KgrlError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_file(path: Path, content: bytes, overwrite: bool = True) -> None:
    """Write `content` to `path` atomically. With `overwrite=False`, raise `KgrlError` if `path` exists."""
    partial = path.parent / f"{PARTIAL_NAME}-{secrets.token_hex(8)}"
    with wrap_write_errors(path):
        try:
            _write_and_fsync(partial, content)
            if overwrite:
                partial.replace(path)
            else:
                _publish_exclusively(partial, path)
        except FileExistsError:
            raise KgrlError(f"{path} exists. Choose another name, or replace it with --overwrite.") from None
        finally:
            partial.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files that killed `write_file` calls left in `directory`. Requires its run lock."""
    for partial in directory.glob(f"{PARTIAL_NAME}-*"):
        partial.unlink(missing_ok=True)


def write_directory(path: Path, files: Mapping[str, bytes], check_target: Callable[[], None] = lambda: None) -> None:
    """Replace the directory at `path` with one that holds `files`, after any other writer of `path` has finished.

    `check_target` is called under the lock, just before the replacement, and raises to prevent it.
    """
    path = path.resolve()
    with lock_directory(path):
        partial = append_suffix(path, PARTIAL_NAME)
        try:
            for name, content in files.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                _write_and_fsync(partial / name, content)
            check_target()
            if path.exists():
                path.rename(append_suffix(path, _REPLACED_SUFFIX))
            partial.rename(path)
        finally:
            _recover_directory(path)


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Wait for the writer lock of the directory `path`, and recover from any `write_directory` that was killed.

    The lock is not reentrant. It may be acquired inside `lock_run_directory`, but not the reverse.
    """
    resolved_path = path.resolve()
    with wrap_write_errors(path), _hold_lock_file(append_suffix(resolved_path, LOCK_NAME), blocking=True):
        _recover_directory(resolved_path)
        yield


def read_directory[T](path: Path, read: Callable[[Path], T]) -> T:
    """Return `read(directory)` for one complete version of the directory that `write_directory` keeps at `path`.

    `directory` is `path`, or the old version under its temporary name if a writer is between its two renames or was
    killed there. If a writer renames it during `read`, the result or exception is discarded and `read` is repeated.
    """
    for _ in range(_MAX_ATTEMPTS):
        version = _find_version(path)
        try:
            result = read(version.directory if version else path)
        except Exception:
            if _find_version(path) == version:
                raise
        else:
            if _find_version(path) == version:
                return result
    raise KgrlError(f"{path} changed during each of {_MAX_ATTEMPTS} attempts to read it. Stop the program writing it.")


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, or raise `KgrlError` if another run holds it. Remove it on exit if it is empty."""
    with ExitStack() as stack:
        with wrap_write_errors(directory):
            try:
                stack.enter_context(_hold_lock_file(directory / LOCK_NAME, blocking=False))
            except Timeout:
                raise KgrlError(f"Another run is using {directory}. Wait for it, or choose another output.") from None
        try:
            yield
        finally:
            stack.close()
            with suppress(OSError):  # It holds files, possibly the next run's lock, or the next run has removed it.
                directory.rmdir()


def append_suffix(path: Path, suffix: str) -> Path:
    return path.parent / (path.name + suffix)


@contextmanager
def _hold_lock_file(lock_path: Path, blocking: bool) -> Iterator[None]:
    """Hold an exclusive lock on `lock_path`, which exists only meanwhile. The kernel releases a killed holder's lock.

    The file is unlinked before the lock is released. A contender that had already opened it cannot become a second
    holder, because filelock rejects a lock on an unlinked inode.
    """
    lock = FileLock(lock_path)
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        try:
            lock_path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=blocking)
            break
        except OSError as error:
            # Either error occurs if the previous holder removes the parent directory at the same time.
            if not isinstance(error, FileNotFoundError | FileExistsError) or attempt == _MAX_ATTEMPTS:
                raise
    try:
        yield
    finally:
        with suppress(OSError):
            lock_path.unlink()
        lock.release()


def _recover_directory(path: Path) -> None:
    """Restore the old version if `path` is missing, and delete the temporary directories. Requires the writer lock."""
    partial = append_suffix(path, PARTIAL_NAME)
    replaced = append_suffix(path, _REPLACED_SUFFIX)
    if replaced.is_dir() and not path.exists():
        replaced.rename(path)
    shutil.rmtree(partial, ignore_errors=True)
    if replaced.is_dir():
        # Readers take `replaced` to be complete, so it is renamed before its files are deleted.
        replaced.rename(partial)
        shutil.rmtree(partial, ignore_errors=True)


def _find_version(path: Path) -> _DirectoryVersion | None:
    """Return the version of the directory at `path`, or else of its replaced predecessor, or else None."""
    for _ in range(_LOOKUP_ATTEMPTS):  # A writer can finish between the two lookups, so that both of them miss.
        with suppress(OSError, ValueError):
            return _get_version(path)
        with suppress(OSError, ValueError):
            return _get_version(append_suffix(Path(os.path.realpath(path)), _REPLACED_SUFFIX))
    return None


def _get_version(directory: Path) -> _DirectoryVersion | None:
    """Return the version of `directory`, or None if it is a file. Raises `OSError` if it is missing."""
    status = directory.stat()
    if not stat.S_ISDIR(status.st_mode):
        return None
    return _DirectoryVersion(directory, status.st_ino, status.st_ctime_ns)


def _publish_exclusively(partial: Path, path: Path) -> None:
    """Give the file `partial` the name `path`, or raise `FileExistsError` if `path` exists."""
    try:
        path.hardlink_to(partial)
    except FileExistsError:
        raise
    except OSError:  # The file system has no hard links, so an empty file reserves the name.
        path.touch(exist_ok=False)
        try:
            partial.replace(path)
        except OSError:
            path.unlink()
            raise


def _write_and_fsync(path: Path, content: bytes) -> None:
    with path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
