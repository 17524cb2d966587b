"""The directory in which a private Ray keeps its sockets and logs."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kgrl.directories import is_writable
from kgrl.errors import KgrlError

MAX_ROOT_BYTES = 32
"""A socket path has at most 103 bytes on macOS and 107 on Linux, and Ray appends up to 71 to its root directory."""
FALLBACK_PARENTS = ("/tmp", "/var/tmp", "/dev/shm")


@contextmanager
def use_ray_directory() -> Iterator[Path]:
    """Yield Ray's root directory, and afterwards delete the sessions that this process created in it.

    The root is Ray's usual `ray` in the temporary directory, where Ray's own tools and Prometheus look for it.
    Under an explicit `$RAY_TMPDIR` the sessions are kept, with their logs.
    """
    root = select_root()
    pattern = f"session_*_{os.getpid()}"
    existing_sessions = set(root.glob(pattern))
    try:
        yield root
    finally:
        if "RAY_TMPDIR" not in os.environ:
            for session in set(root.glob(pattern)) - existing_sessions:
                shutil.rmtree(session, ignore_errors=True)
            _delete_if_unused(root)


def select_root() -> Path:
    configured_parent = os.environ.get("RAY_TMPDIR")
    parents = [configured_parent] if configured_parent else [tempfile.gettempdir(), *FALLBACK_PARENTS]
    for parent in parents:
        root = Path(parent, "ray").absolute()
        if len(os.fsencode(root)) <= MAX_ROOT_BYTES and is_writable(root):
            return root
    raise KgrlError(
        f"Ray cannot create its sockets in {', '.join(parents)}. Set RAY_TMPDIR to a writable directory "
        f"whose path has at most {MAX_ROOT_BYTES - len('/ray')} characters."
    )


def _delete_if_unused(root: Path) -> None:
    """Delete Ray's links to deleted sessions, and `root` itself unless another Ray has files in it."""
    with suppress(OSError):
        for entry in root.iterdir():
            if entry.is_symlink() and not entry.exists():
                entry.unlink()
        root.rmdir()
