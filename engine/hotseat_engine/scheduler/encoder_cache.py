"""The index of the image features in host memory, and of the tiles that the vision tower has yet to run."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from hotseat_engine.ipc.messages import Tile
from hotseat_engine.scheduler.batch import TileSpan, TowerLayer
from hotseat_engine.scheduler.sequence import Sequence


class TowerTerms(NamedTuple):
    """What the scheduler knows of a model's vision tower."""

    layers: int
    # True if a tile's tokens attend to each other in both directions, so that no chunk may end within one.
    whole_tiles: bool
    # Features that no sequence needs are kept up to this many tokens, in case their image comes again.
    spare_tokens: int


NO_TOWER = TowerTerms(layers=0, whole_tiles=False, spare_tokens=0)


class TileJob(NamedTuple):
    """The next layer of the tower, and the sequence that waits for it."""

    sequence: Sequence
    tile: Tile
    layer: TowerLayer


@dataclass(slots=True)
class _Entry:
    tokens: int
    # How many of the tower's layers it has been through.
    layers: int = 0
    users: int = 0


class EncoderCache:
    """Knows how far the tower has come with each tile, and which sequences need its features.

    A sequence pins a tile from when a chunk first needs it until its KV is computed, through any preemption.
    So the tower is never more than one step ahead of the prompts, and a pause loses none of its work.
    It holds no tensors: those are in `worker/execution/features.py`, which is told of `take_dropped`.
    """

    def __init__(self, terms: TowerTerms) -> None:
        self._terms = terms
        self._entries: dict[bytes, _Entry] = {}
        self._spare: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._dropped: list[bytes] = []
        # The tiles for which a chunk was left out of the last step, in the order of their sequences.
        self._wanted: list[tuple[Sequence, TileSpan]] = []

    def require(self, sequence: Sequence, spans: Iterable[TileSpan]) -> bool:
        """Pins these tiles of a sequence. Returns whether all have features, and notes those that do not."""
        ready = True
        for span in spans:
            entry = self._entries.setdefault(span.key, _Entry(span.stop - span.start))
            if span not in sequence.pinned:
                sequence.pinned.append(span)
                entry.users += 1
                self._spare.pop(span.key, None)
            if entry.layers < self._terms.layers:
                self._wanted.append((sequence, span))
                ready = False
        return ready

    def release(self, sequence: Sequence) -> None:
        """Unpins the tiles that the sequence has passed, or all if it has ended."""
        for span in [span for span in sequence.pinned if sequence.finished or span.stop <= sequence.computed]:
            sequence.pinned.remove(span)
            entry = self._entries[span.key]
            entry.users -= 1
            if entry.users:
                continue
            if entry.layers == self._terms.layers and entry.tokens <= self._terms.spare_tokens:
                self._spare[span.key] = entry.tokens
            else:
                self._drop(span.key)
        while sum(self._spare.values()) > self._terms.spare_tokens:
            self._drop(self._spare.popitem(last=False)[0])

    def next_job(self) -> TileJob | None:
        for sequence, span in self._wanted:
            if not sequence.finished and (done := self._entries[span.key].layers) < self._terms.layers:
                tile = sequence.request.tiles[sequence.spans.index(span)]
                return TileJob(sequence, tile, TowerLayer(span.key, done, None if done else tile.pixels))
        return None

    def record(self, layer: TowerLayer) -> bool:
        """Returns whether the tile now has its features."""
        self._entries[layer.key].layers = layer.number + 1
        return layer.number + 1 == self._terms.layers

    def rewind(self, failed: TowerLayer) -> None:
        """Starts a tile over, since a layer that has failed may have overwritten its input."""
        self._entries[failed.key].layers = 0

    def clear_jobs(self) -> None:
        """Leaves the tower without work until the next step has been scheduled."""
        self._wanted.clear()

    def take_dropped(self) -> list[bytes]:
        """Hands over the keys whose tensors the caller is to free before the tower next runs."""
        dropped, self._dropped = self._dropped, []
        return dropped

    def _drop(self, key: bytes) -> None:
        if self._entries.pop(key).layers:
            self._dropped.append(key)
