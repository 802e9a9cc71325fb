"""The one rule for how long to wait before trying again."""

from dataclasses import dataclass

# A delay has reached its limit long before this many failures, and more would overflow a float.
_MOST_FAILURES = 100


@dataclass(frozen=True)
class Backoff:
    """An exponential back-off, in seconds. It has no state: its user counts the failures."""

    first: float
    longest: float
    factor: float = 2.0

    def delay(self, failures: int) -> float:
        """The wait after this many failures in a row. It is 0 if there have been none."""
        if not failures:
            return 0.0
        return min(self.first * self.factor ** (min(failures, _MOST_FAILURES) - 1), self.longest)
