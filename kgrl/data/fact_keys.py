"""Facts packed into int64 keys, and set operations that never sort the larger operand."""

import numpy as np

DROPPED = -1
"""In a mapping from old to new indices, an entity or a relation that has no new index."""
NO_KEYS = np.zeros(0, np.int64)


def pack_facts(facts_N3: np.ndarray) -> np.ndarray:
    """Return an int64 key for each fact that sorts by head, relation and tail. `LIMITS` ensures that the fields fit."""
    return _pack_columns(*facts_N3.T)


def unpack_facts(keys: np.ndarray) -> np.ndarray:
    return np.stack(unpack_columns(keys), axis=1, dtype=np.int32)


def unpack_columns(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return keys >> 39, keys >> 24 & 0x7FFF, keys & 0xFFFFFF


def reindex_keys(keys: np.ndarray, new_entity_N: np.ndarray, new_relation_R: np.ndarray) -> np.ndarray:
    """Map the indices in each of `keys`. The result is negative for a fact with a `DROPPED` entity or relation."""
    if is_identity(new_entity_N) and is_identity(new_relation_R):
        return keys
    head, relation, tail = unpack_columns(keys)
    return _pack_columns(new_entity_N[head], new_relation_R[relation], new_entity_N[tail])


def is_identity(new_index_N: np.ndarray) -> bool:
    return np.array_equal(new_index_N, np.arange(len(new_index_N)))


def reverse_keys(keys: np.ndarray, relations: np.ndarray) -> np.ndarray:
    """Return `keys` with head and tail exchanged in the facts of `relations`."""
    head, relation, tail = unpack_columns(keys)
    return np.where(np.isin(relation, relations), _pack_columns(tail, relation, head), keys)


def is_member(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    """Return which of `keys` are in `sorted_keys`, by binary search."""
    if not len(sorted_keys):
        return np.zeros(len(keys), bool)
    return sorted_keys.take(np.searchsorted(sorted_keys, keys), mode="clip") == keys


def subtract_keys(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    return keys[~is_member(keys, sorted_keys)]


def intersect_keys(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    return keys[is_member(keys, sorted_keys)]


def unite_keys(*key_arrays: np.ndarray) -> np.ndarray:
    """Return the sorted, distinct keys. A stable sort merges sorted arrays in linear time, unlike `np.union1d`."""
    keys = np.sort(np.concatenate(key_arrays), kind="stable")
    return keys[np.diff(keys, prepend=-1) != 0]


def _pack_columns(head: np.ndarray, relation: np.ndarray, tail: np.ndarray) -> np.ndarray:
    keys = head.astype(np.int64) << 39
    keys |= relation.astype(np.int64) << 24
    keys |= tail
    return keys
