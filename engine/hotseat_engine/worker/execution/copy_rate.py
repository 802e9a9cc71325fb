"""How fast a model's weights reach its device, learnt from the copies that its load and wakes make."""

# A smaller copy is mostly the fixed cost of any copy, which says nothing of a large one.
_LEAST_MEASURED = 16 * 2**20


class CopyRate:
    """A moving average, weighted by size. Its past counts half as much after each half of the weights."""

    def __init__(self, weights: int) -> None:
        self._weights = weights
        self._bytes = self._seconds = 0.0

    @property
    def value(self) -> float:
        """The rate in bytes a second, or 0 before the first copy."""
        return self._bytes / self._seconds if self._seconds else 0.0

    def note(self, size: int, seconds: float) -> None:
        if size >= min(_LEAST_MEASURED, self._weights / 4):
            kept = 0.25 ** (size / self._weights)
            self._bytes = kept * self._bytes + size
            self._seconds = kept * self._seconds + seconds
