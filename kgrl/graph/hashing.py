"""Stateless random numbers, so that the learner can reproduce an env runner's samples from their seed."""

import numpy as np

from kgrl.kernels import kernel


@kernel
def splitmix64(state: int, value: int) -> int:
    """Hash two integers to a non-negative one with the SplitMix64 finalizer. Chain calls for a random stream."""
    x = np.uint64(state) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(value) + np.uint64(0x632BE59BD9B4E019)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((x ^ (x >> np.uint64(31))) >> np.uint64(1))  # type: ignore[return-value]


@kernel
def hash_to_uniform(hash_value: int) -> float:
    """Map a result of `splitmix64` to the open interval (0, 1)."""
    return ((hash_value >> 11) + 0.5) / 2.0**52
