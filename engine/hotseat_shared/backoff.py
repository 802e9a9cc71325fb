"""The one rule for how long to wait before trying again."""

from dataclasses import dataclass

# More doublings than this would pass any limit, and at last overflow a float.
_MOST_DOUBLINGS = 64


@dataclass(frozen=True)
class Backoff:
    """An exponential back-off, in seconds. It has no state: its user counts the failures."""

    first: float
    longest: float

    def delay(self, failures: int) -> float:
        """The wait after this many failures in a row. It is 0 if there have been none."""
        return min(self.first * 2.0 ** min(failures - 1, _MOST_DOUBLINGS), self.longest) if failures else 0.0
