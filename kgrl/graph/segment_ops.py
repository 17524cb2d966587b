"""Stable ranking within segments. A segment is the set of rows with the same `segment_index`."""

import numpy as np

MIN_PACKED_ROWS = 1024


def segment_rank(values: np.ndarray, segment_index: np.ndarray) -> np.ndarray:
    """Return each row's rank within its segment, from 0 for the smallest value."""
    order, sorted_ranks = _rank_sorted_rows(values, segment_index)
    ranks = np.empty_like(sorted_ranks)
    ranks[order] = sorted_ranks
    return ranks


def segment_smallest_k(values: np.ndarray, segment_index: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of the `k` smallest values of each segment, sorted by segment and then value."""
    order, sorted_ranks = _rank_sorted_rows(values, segment_index)
    return order[sorted_ranks < k]


def find_segment_starts(segment_index: np.ndarray) -> np.ndarray:
    """Return the index at which each run of equal values in `segment_index` starts."""
    is_start = np.ones(len(segment_index), bool)
    is_start[1:] = segment_index[1:] != segment_index[:-1]
    return is_start.nonzero()[0]


def sort_segments(values: np.ndarray, segment_index: np.ndarray) -> np.ndarray:
    """Return `np.lexsort((values, segment_index))`, several times faster if `values` fit in float32."""
    row_bits = len(values).bit_length()
    fits_float32 = np.can_cast(values.dtype, np.float32)
    if len(values) < MIN_PACKED_ROWS or not fits_float32 or int(segment_index.max()) >> (63 - row_bits):
        return np.lexsort((values, segment_index))
    bits = np.where(np.isnan(values), np.nan, values + np.float32(0)).view(np.int32)  # Removes the sign of NaN and 0.
    ordered_bits = bits ^ (bits >> 31 & 0x7FFFFFFF)
    rows = np.arange(len(values))
    row_mask = (1 << row_bits) - 1
    by_value = np.sort(ordered_bits.astype(np.int64) << row_bits | rows) & row_mask
    return by_value[np.sort(segment_index[by_value].astype(np.int64) << row_bits | rows) & row_mask]


def _rank_sorted_rows(values: np.ndarray, segment_index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = sort_segments(values, segment_index)
    starts = find_segment_starts(segment_index[order])
    return order, np.arange(len(order)) - np.repeat(starts, np.diff(starts, append=len(order)))
