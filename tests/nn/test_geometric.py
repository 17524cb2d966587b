"""The import of PyTorch Geometric, in a new process."""

import subprocess
import sys

import pytest


@pytest.mark.slow
def test_gat_defers_unused_imports_and_leaves_them_usable():
    code = """
import sys, torch
from kgrl.nn.geometric import LazyGATConv
features = torch.randn(3, 4)
layer = LazyGATConv(4)
rng_state = torch.get_rng_state()
assert layer((features, features), torch.tensor([[0], [1]]))[1].allclose(layer.lin(features[0]))
assert torch.get_rng_state().equal(rng_state)
assert not {"torch._dynamo", "torch_geometric.datasets", "transformers", "sympy"} & sys.modules.keys()
import torch_geometric
assert torch_geometric.is_torch_instance(layer, LazyGATConv)
assert torch_geometric.datasets.KarateClub()[0].num_nodes == 34
from torch_geometric.datasets import KarateClub
assert torch_geometric.datasets is sys.modules["torch_geometric.datasets"]"""
    subprocess.run([sys.executable, "-c", code], check=True)
