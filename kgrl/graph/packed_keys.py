"""Pairs of indices as single int64 keys, which can be sorted and searched."""

import numpy as np


def pack_keys(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Pack pairs, such as (query index, entity), into keys with the same sort order."""
    return first.astype(np.int64) << 32 | second


def unpack_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return keys >> 32, keys & 0xFFFFFFFF


def find_keys(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the index in `sorted_keys` of each of `keys`, or -1 where it is absent."""
    indices = np.searchsorted(sorted_keys, keys)
    return np.where(np.append(sorted_keys, -1)[indices] == keys, indices, -1)
