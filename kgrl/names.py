"""Names as users give and see them. It imports no numerical library, since `kgrl --help` loads it."""

from collections.abc import Iterable, Sequence

Names = str | Iterable[str]
"""One or several ids or names."""
_MAX_DISPLAYED_TYPES = 3


def to_name_list(names: Names) -> list[str]:
    """Return `names` as a list. A string is one name."""
    return [names] if isinstance(names, str) else list(names)


def format_typed_name(name: str, types: Sequence[str]) -> str:
    """Return `name` followed by its first `types` in square brackets, as in "Paris [City]"."""
    if not types:
        return name
    ellipsis = ", ..." if len(types) > _MAX_DISPLAYED_TYPES else ""
    return f"{name} [{', '.join(types[:_MAX_DISPLAYED_TYPES])}{ellipsis}]"
