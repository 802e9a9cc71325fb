"""Cuts a replica's stream, in whatever pieces it arrives, into runs of events, each with its mark."""

import msgspec

from hotseat_engine.contract import MARK, Mark

_MARKED = b"\n\n" + MARK
_marks = msgspec.json.Decoder(Mark)


class Runs:
    def __init__(self) -> None:
        self._rest = bytearray()
        self._searched = 0

    def completed_by(self, data: bytes) -> list[tuple[bytearray, Mark]]:
        rest, runs, start = self._rest, [], 0
        rest += data
        while (at := rest.find(_MARKED, self._searched)) >= 0 and (end := rest.find(b"\n\n", at + 2)) >= 0:
            runs.append((rest[start : at + 2], _marks.decode(rest[at + len(_MARKED) : end])))
            start = self._searched = end + 2
        # One event may be megabytes, which are not searched again.
        self._searched = (at if at >= 0 else max(len(rest) - len(_MARKED), start)) - start
        del rest[:start]
        return runs
