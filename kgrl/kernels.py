"""The decorator for numba kernels, and their on-disk cache.

numba invalidates a cached kernel only when that kernel's own file changes, although the machine code also contains
its callees and the constants that it reads. The cache directory is therefore named after a hash of every module
that defines a kernel. A kernel may read constants from those modules only.
"""

import hashlib
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, overload

import numba
from llvmlite import binding as llvm
from numba.core import config, event
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from platformdirs import user_cache_path

from kgrl.directories import is_temporary, select_cache_directory

log = logging.getLogger(__name__)

PACKAGE_DIRECTORY = Path(__file__).absolute().parent
KERNEL_PACKAGES = ("graph", "inference", "nn", "ranking")
"""The subpackages that may define kernels."""
_INSTALLED_CACHE_ROOT = PACKAGE_DIRECTORY / "__pycache__"
_CACHE_PREFIX = "kgrl-kernels-"


@overload
def kernel[F: Callable[..., Any]](function: F, /) -> F: ...
@overload
def kernel[F: Callable[..., Any]](**options: Any) -> Callable[[F], F]: ...
def kernel(function: Any = None, /, **options: Any) -> Any:
    """Apply `numba.njit(**options)`, with the machine code cached in `get_cache_directory()`."""
    if function is None:
        return partial(kernel, **options)
    settings = vars(config)
    user_directory = settings["CACHE_DIR"]
    settings["CACHE_DIR"] = str(get_cache_directory())  # numba reads it once for each function, during decoration.
    try:
        dispatcher = numba.njit(**options)(function)
        dispatcher._cache = _KernelCache(function)
        return dispatcher
    finally:
        settings["CACHE_DIR"] = user_directory


class _KernelCache(FunctionCache):
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Load machine code without first importing numba's whole compiler, which takes most of a second."""
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def freeze_arrays[T: tuple](arrays: T) -> T:
    """Make each of `arrays` read-only, and return them.

    An array in Ray's object store is read-only, and numba compiles a kernel again for read-only arguments.
    Freezing the originals lets the driver and the workers use the same machine code.
    """
    for array in arrays:
        array.setflags(write=False)
    return arrays


def list_kernel_sources() -> list[Path]:
    """Return the source file of every module that defines a kernel."""
    files = sorted(file for package in KERNEL_PACKAGES for file in (PACKAGE_DIRECTORY / package).glob("*.py"))
    return [file for file in files if b"\n@kernel" in file.read_bytes()]


@cache
def get_cache_directory() -> Path:
    """Return the writable cache directory for this version of the kernels.

    Its parent is the first writable one of `$NUMBA_CACHE_DIR`, the installed package and the user's cache, or else
    a temporary directory.
    """
    configured_roots = [Path(root).absolute()] if (root := os.environ.get("NUMBA_CACHE_DIR")) else []
    user_root = user_cache_path("kgrl", appauthor=False) / "kernels"
    cache_root = select_cache_directory("kernels", *configured_roots, _INSTALLED_CACHE_ROOT, user_root)
    directory = cache_root / f"{_CACHE_PREFIX}{_compute_cache_key()}"
    installed_directory = _INSTALLED_CACHE_ROOT / directory.name
    if not directory.exists() and installed_directory.is_dir():
        _copy_cache(installed_directory, directory)  # numba refuses to load from a read-only directory.
    return directory


def is_cache_complete() -> bool:
    """Return whether `mark_cache_complete` has been called for these kernels and this CPU model."""
    return _get_marker_file().exists()


def mark_cache_complete() -> None:
    """Record that every kernel is compiled, and delete this installation's caches of other kernel versions."""
    _get_marker_file().touch()
    for directory in _INSTALLED_CACHE_ROOT.glob(f"{_CACHE_PREFIX}*"):
        if directory.name != get_cache_directory().name:
            shutil.rmtree(directory, ignore_errors=True)


def _compute_cache_key() -> str:
    """Hash all that a cached kernel depends on. numba's own file names depend on the installation's path."""
    digest = hashlib.sha256(f"{PACKAGE_DIRECTORY} {sys.implementation.cache_tag} {numba.__version__}".encode())
    for file in list_kernel_sources():
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _get_marker_file() -> Path:
    """Machine code is specific to a CPU, and hosts with different CPUs may share one cache directory."""
    cpu_description = llvm.get_host_cpu_name() + llvm.get_host_cpu_features().flatten()
    return get_cache_directory() / f"complete-{hashlib.sha256(cpu_description.encode()).hexdigest()[:16]}"


def _copy_cache(source_directory: Path, target_directory: Path) -> None:
    """Copy a cache atomically, and without its permissions, so that the copy of a read-only one is writable."""
    with tempfile.TemporaryDirectory(dir=target_directory.parent) as temporary_directory:
        staging_directory = Path(temporary_directory, "cache")
        for file in filter(Path.is_file, source_directory.rglob("*")):
            destination = staging_directory / file.relative_to(source_directory)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, destination)
        with suppress(OSError):  # Another process has created `target_directory` meanwhile.
            staging_directory.rename(target_directory)


@cache
def announce_compilation() -> None:
    """Log, once for each process, that kernels are being compiled."""
    frequency = "once"
    if is_temporary(get_cache_directory()):
        frequency = "for each command until NUMBA_CACHE_DIR names a writable directory"
    log.info(f"Compiling CPU kernels, {frequency}. It takes up to a minute, and does not count against --minutes.")


class _CompilationListener(event.Listener):
    """Announces the compilation of a kernel that was not in the cache."""

    def on_start(self, compilation: event.Event) -> None:
        if str(compilation.data["dispatcher"].py_func.__module__).startswith("kgrl."):
            announce_compilation()

    def on_end(self, compilation: event.Event) -> None:
        """Required by numba's interface."""


event.register("numba:compile", _CompilationListener())
