"""Validates `--device` and `--address`. Importing this imports neither torch nor Ray."""

import re
from importlib import import_module

from kgrl.errors import KgrlError

LOCAL_ADDRESSES = (None, "", "local")
"""The addresses for which a private Ray starts on this machine."""


def check_device_and_address(device: str, address: str | None) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise KgrlError(f'No device "{device}". Use auto, cpu, cuda or cuda:N.')
    if "://" in (address or ""):
        raise KgrlError("--address takes auto or HOST:PORT, on a node of the cluster. From elsewhere, submit a job.")
    if address not in LOCAL_ADDRESSES and ":" in device:
        raise KgrlError("On a cluster Ray picks the GPU. Use --device cuda.")


def check_gpu_index(device: str) -> int:
    """Return the index of `device`, which is "cuda" or "cuda:N". Raise `KgrlError` if this machine lacks that GPU."""
    index = int(device.partition(":")[2] or 0)
    if index >= (gpu_count := import_module("torch").cuda.device_count()):
        raise KgrlError(f"--device {device} needs a GPU that is not here: PyTorch finds {gpu_count}. Use cpu.")
    return index
