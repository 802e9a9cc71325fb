"""Which running sequences give way to a waiting one, when it lacks a slot or KV. All of it is pure.

Counts of tokens alone would decide too late, since a slot is held until its request ends. So a key that
holds much more of the batch than another gives up the excess. The margins keep two keys from preempting each
other by turns.
"""

from collections.abc import Mapping
from typing import NamedTuple

from hotseat_engine.scheduler.fair_queue import Place, Share
from hotseat_engine.scheduler.sequence import Sequence

# A key's last sequences give way only to a key that has none, and only once they have made this many tokens
# since they started. That rises with their length, since their KV may have to be computed again.
_SLICE_TOKENS, _SLICE_SHARE = 64, 1 / 16

Places = Mapping[Sequence, Place[Sequence]]


class Room(NamedTuple):
    """The slots and the blocks of the whole batch."""

    slots: int
    blocks: int

    def portion(self, slots: int, blocks: int) -> float:
        """How much of the batch these take, by whichever of the two they take more of."""
        return max(slots / self.slots, blocks / self.blocks)


def by_claim(running: list[Sequence], places: Places, room: Room) -> list[Sequence]:
    """Orders the sequences so that the last is the first to preempt.

    That is a deferred line, or else one of the key that holds the most: its lowest priority, and its newest.
    """
    portions, _ = _portions(running, places, room)
    return sorted(portions, key=lambda sequence: (places[sequence].share.deferred, portions[sequence]))


def yielding_to(
    waiter: Sequence, blocks: int, running: list[Sequence], places: Places, room: Room
) -> list[Sequence]:
    """The sequences that may be preempted for a waiter that needs this many blocks, in that order."""
    own = places[waiter]
    if own.share.deferred:
        return []
    portions, held = _portions(running, places, room)
    own_slots, own_blocks = held.get(own.share, (0, 0))
    least_kept = room.portion(own_slots, own_blocks) + room.portion(own_slots + 1, own_blocks + blocks)

    def yields(sequence: Sequence) -> bool:
        other = places[sequence]
        if other.share.deferred or own.rank.line:
            return other.share.deferred
        if other.share is own.share:
            return other.rank.line
        if portions[sequence] >= least_kept:
            return True
        made = len(sequence.tokens) - sequence.started_at
        had_its_slice = made >= _SLICE_TOKENS + _SLICE_SHARE * sequence.started_at
        return not own_slots and had_its_slice and other.share.served > own.share.served

    chosen = filter(yields, reversed(portions))
    return sorted(chosen, key=lambda each: (places[each].share.deferred, portions[each]), reverse=True)


def place_among(waiter: Sequence, running: list[Sequence], places: Places) -> int:
    """Where a waiter joins the running sequences, whose prompts are computed in their order.

    It goes before lines that rank below it. If its key has no prompt under way, it also passes the prompts of
    keys that have been served as much.
    """
    own = places[waiter]
    has_prompt = any(each.uncomputed > 1 and places[each].share is own.share for each in running)
    for index, sequence in enumerate(running):
        other = places[sequence]
        if other.share is own.share:
            passes = other.rank.line > own.rank.line
        elif other.share.deferred != own.share.deferred:
            passes = other.share.deferred
        else:
            passes = not has_prompt and sequence.uncomputed > 1 and other.share.served >= own.share.served
        if passes:
            return index
    return len(running)


def _portions(
    running: list[Sequence], places: Places, room: Room
) -> tuple[dict[Sequence, float], dict[Share[Sequence], tuple[int, int]]]:
    """Returns the portion that each sequence's share holds ahead of it, and each share's slots and blocks."""
    portions: dict[Sequence, float] = {}
    held: dict[Share[Sequence], tuple[int, int]] = {}
    for sequence in sorted(running, key=lambda sequence: places[sequence].rank[:2]):
        share = places[sequence].share
        slots, blocks = held.get(share, (0, 0))
        portions[sequence], held[share] = room.portion(slots, blocks), (slots + 1, blocks + sequence.held)
    return portions, held
