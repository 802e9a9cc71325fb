"""Drafts from a sequence's own past: what followed its last few tokens when they were there before."""

from array import array

_WIDTH = array("I").itemsize


class NgramLookup:
    """For one sequence, which only ever grows."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._lengths = range(longest, shortest - 1, -1)
        # Searched as bytes, at the speed of memory.
        self._packed = bytearray()

    def drafts(self, tokens: list[int], count: int) -> list[int]:
        """The longest match counts, and of those the latest."""
        self._packed += array("I", tokens[len(self._packed) // _WIDTH :]).tobytes()
        for length in self._lengths:
            if end := self._earlier(length):
                # A match close to the end is a cycle, and is taken to go on.
                following = tokens[end : end + count]
                return [following[at % len(following)] for at in range(count)]
        return []

    def _earlier(self, length: int) -> int | None:
        """Where the last `length` tokens ended the time before."""
        tail, before = self._packed[-length * _WIDTH :], len(self._packed) - _WIDTH
        while (at := self._packed.rfind(tail, 0, before)) >= 0:
            if at % _WIDTH == 0:
                return at // _WIDTH + length
            before = at + len(tail) - 1
        return None
