"""A limit on work, in steps and in time. No other code reads the clock to decide how much work to do."""

import math
import time
from collections.abc import Iterator


class Stopwatch:
    def __init__(self) -> None:
        self._start_time = time.monotonic()

    @property
    def elapsed_seconds(self) -> float:
        """The time since this object was constructed."""
        return time.monotonic() - self._start_time


class Budget(Stopwatch):
    """At most `steps` steps, within `seconds` of its construction. A limit that is None does not apply.

    A budget is immutable. It is pickled as its remaining seconds, because monotonic clocks differ between hosts, so
    the time between pickling and unpickling is not counted.
    """

    def __init__(self, steps: int | None = None, seconds: float | None = None) -> None:
        super().__init__()
        self.steps = steps
        self._deadline = math.inf if seconds is None else self._start_time + seconds

    def __reduce__(self) -> tuple[type[Budget], tuple[int | None, float]]:
        return Budget, (self.steps, self._get_seconds_to_deadline())

    def __repr__(self) -> str:
        return f"Budget(steps={self.steps}, seconds={self._get_seconds_to_deadline():.1f})"

    @property
    def has_deadline(self) -> bool:
        return self._deadline != math.inf

    @property
    def is_expired(self) -> bool:
        return self._get_seconds_to_deadline() <= 0

    @property
    def remaining_seconds(self) -> float:
        """The time until the deadline: 0 after it, and infinite without one."""
        return max(self._get_seconds_to_deadline(), 0)

    @property
    def overrun_seconds(self) -> float:
        """The time since the deadline: 0 before it, and without one."""
        return max(-self._get_seconds_to_deadline(), 0)

    def with_steps(self, steps: int | None) -> Budget:
        """Return a budget of `steps` steps, with the same deadline."""
        return Budget(steps, self._get_seconds_to_deadline())

    def take_fraction(self, fraction: float) -> Budget:
        """Return a budget of `fraction` of the remaining seconds, and of the steps, rounded up."""
        steps = None if self.steps is None else math.ceil(fraction * self.steps)
        return Budget(steps, fraction * self.remaining_seconds if self.has_deadline else None)

    def reserve_seconds(self, seconds: float) -> Budget:
        """Return a budget whose deadline is `seconds` earlier."""
        return self.extend_deadline(-seconds)

    def extend_deadline(self, seconds: float) -> Budget:
        """Return a budget whose deadline is `seconds` later."""
        return Budget(self.steps, self._get_seconds_to_deadline() + seconds)

    def iterate_steps(self) -> Iterator[int]:
        """Yield step indices up to `steps`, or until one more step of the mean duration would pass the deadline.

        The first step runs even after the deadline, so that there is a result and a measured cost.
        """
        start_time = time.monotonic()
        step_count = 0
        while self.steps is None or step_count < self.steps:
            yield step_count
            step_count += 1
            now = time.monotonic()
            if now + (now - start_time) / step_count > self._deadline:
                return

    def _get_seconds_to_deadline(self) -> float:
        return self._deadline - time.monotonic()


UNLIMITED = Budget()
