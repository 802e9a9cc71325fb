"""Prompt lookup: drafts the tokens that followed an earlier occurrence of a sequence's last few tokens."""

from array import array

_WIDTH = array("I").itemsize


class NgramLookup:
    """Owns a packed copy of one sequence's tokens. It only appends, since a sequence only grows."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._lengths = range(longest, shortest - 1, -1)
        # Bytes can be searched much faster than a list.
        self._packed = bytearray()

    def drafts(self, tokens: list[int], count: int) -> list[int]:
        """Returns `count` drafts, or none. It prefers the longest match, and among those the latest."""
        self._packed += array("I", tokens[len(self._packed) // _WIDTH :]).tobytes()
        for length in self._lengths:
            if end := self._earlier(length):
                # A match close to the end is a cycle, and is taken to go on.
                following = tokens[end : end + count]
                return [following[at % len(following)] for at in range(count)]
        return []

    def _earlier(self, length: int) -> int | None:
        """Returns where the previous occurrence of the last `length` tokens ends, if there is one."""
        tail, before = self._packed[-length * _WIDTH :], len(self._packed) - _WIDTH
        while (at := self._packed.rfind(tail, 0, before)) >= 0:
            if at % _WIDTH == 0:
                return at // _WIDTH + length
            before = at + len(tail) - 1
        return None
