"""Imports PyTorch Geometric on every supported version of PyTorch, and only when its GAT is needed."""

import sys
import threading
from contextlib import ExitStack
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from kgrl.nn.tensor_utils import fork_rng

_LAZY_CREATION_LOCK = threading.Lock()
_DEFERRED_MODULES = ("torch._dynamo", "torch_geometric.datasets")
"""PyTorch Geometric imports these without using them. With transformers and pandas, they take 90% of its import."""


def import_torch_geometric() -> ModuleType:
    """Import and return `torch_geometric`. Each of `_DEFERRED_MODULES` is imported when it is first used.

    Version 2.8.1 passes two dataclasses to `torch.jit.script` on import, and PyTorch 2.16 has removed that function.
    An identity function replaces it for the duration of the import.
    """
    if "torch_geometric" in sys.modules:
        return import_module("torch_geometric")
    with ExitStack() as stack:
        if not hasattr(torch.jit, "script"):
            vars(torch.jit)["script"] = lambda definition: definition
            stack.callback(delattr, torch.jit, "script")
        for name in _DEFERRED_MODULES:
            placeholder = _ModulePlaceholder(name)
            sys.modules.setdefault(name, placeholder)
            stack.callback(placeholder.unregister)
        package = import_module("torch_geometric")
    vars(package).setdefault("datasets", _ModulePlaceholder("torch_geometric.datasets"))
    return package


class _ModulePlaceholder(ModuleType):
    """Satisfies an `import` statement, and imports the real module when one of its attributes is read."""

    def __getattr__(self, attribute: str) -> Any:
        if attribute == "__file__":  # `inspect` and torch read this from every entry of `sys.modules`.
            raise AttributeError(attribute)
        self.unregister()
        return getattr(import_module(self.__name__), attribute)

    def unregister(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


def create_gat_conv(embedding_dim: int) -> nn.Module:
    """Create a one-head `GATConv`, and delete the source files that it generates in the temporary directory."""
    layer_class = import_torch_geometric().nn.GATConv
    layer = layer_class(embedding_dim, embedding_dim, add_self_loops=False)
    for method in ("propagate", "edge_updater"):
        generated_module = sys.modules.get(f"{layer_class.__module__}_{layer_class.__name__}_{method}")
        if generated_module and generated_module.__file__:
            Path(generated_module.__file__).unlink(missing_ok=True)
    return layer


class LazyGATConv(nn.Module):
    """Holds the parameters of `create_gat_conv`'s layer, and creates that layer at the first call.

    A query that reads precomputed encodings thus does not import PyTorch Geometric.
    """

    def __init__(self, embedding_dim: int) -> None:
        super().__init__()
        self.lin = nn.Linear(embedding_dim, embedding_dim, bias=False)
        self.att_src = nn.Parameter(torch.zeros(1, 1, embedding_dim))
        self.att_dst = nn.Parameter(torch.zeros(1, 1, embedding_dim))
        self.bias = nn.Parameter(torch.zeros(embedding_dim))

    def forward(self, node_features: tuple[Tensor, Tensor], edge_2M: Tensor) -> Tensor:
        return self._layer(node_features, edge_2M)

    @cached_property
    def _layer(self) -> nn.Module:
        """A `GATConv` that shares this module's parameters. It is not a submodule, so `state_dict` omits it."""
        with _LAZY_CREATION_LOCK, fork_rng(0):  # Beam search runs on several threads, and the import patches torch.
            layer = create_gat_conv(len(self.bias))
        layer.load_state_dict(self.state_dict(keep_vars=True), assign=True)
        return layer
