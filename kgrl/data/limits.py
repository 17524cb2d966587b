"""The maximum input size."""

from kgrl.errors import KgrlError

LIMITS = {
    "bytes": 2_000_000_000,
    "lines": 20_000_000,
    "columns": 20_000,
    "keys": 2_000,
    "facts": 20_000_000,
    "entities": 10_000_000,
    "relations": 20_000,
}
"""The maximum count for each unit. The first four apply to one file, after decompression; "keys" are JSON's."""
_HINTS = {
    "columns": "Give one fact per line.",
    "keys": "Give one object per fact, with the same keys in each.",
    "relations": "Is the right column read as the relation? See --columns.",
}


def check_size(subject: str, unit: str, count: int) -> None:
    """Raise a KgrlError about `subject` if `count` exceeds `LIMITS[unit]`."""
    if count > LIMITS[unit]:
        hint = _HINTS.get(unit, "Use a subset.")
        raise KgrlError(f"{subject} has more than {LIMITS[unit]:,} {unit}, which is kgrl's limit. {hint}")
