"""Training on Ray: the pipeline, CycDE on RLlib, and searches with Tune. No other package imports Ray."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kgrl.trainers.cycde.algorithm import CycDE, CycDEConfig

__all__ = ["CycDE", "CycDEConfig"]

# Ray reads these at import time. Without them it reports usage, and starts itself on first use with
# its own defaults, which contact outside addresses. Only `session.ray_session` may start it.
os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_USAGE_STATS_REPORT_URL", "disabled")
# Under `uv run`, Ray would otherwise upload the current directory and build an environment for each worker.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")


def __getattr__(name: str) -> Any:
    """Import the names in `__all__` on first use, because importing RLlib and torch takes seconds."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("kgrl.trainers.cycde.algorithm"), name)
