"""kgrl finds the facts missing from a knowledge graph, and shows the paths that support each one."""

from importlib import import_module
from typing import TYPE_CHECKING

from kgrl.cpu import set_thread_defaults
from kgrl.errors import KgrlError
from kgrl.layout import Layout

__all__ = ["Dataset", "KgrlError", "Layout", "check", "load", "read", "train", "tune"]

set_thread_defaults()

if TYPE_CHECKING:
    from kgrl.api import check, load, train, tune
    from kgrl.data import Dataset, read
else:

    def __getattr__(name: str) -> object:
        """Import the API on first use, so that `kgrl --help` does not wait for NumPy and Arrow."""
        if name not in __all__:
            raise AttributeError(f"module 'kgrl' has no attribute '{name}'")
        return getattr(import_module("kgrl.data" if name in ("Dataset", "read") else "kgrl.api"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
