"""A user's constraint on paths. Results hold it, so this module imports no kernel."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PathConstraint:
    """What every entity inside a path satisfies. It does not apply to the two ends."""

    via: list[str]
    """If not empty, a path has at least one inner entity, and each has one of these types."""
    max_degree: int | None
    """The maximum number of facts that an inner entity is in."""
