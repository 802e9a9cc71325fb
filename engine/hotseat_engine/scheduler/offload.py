"""The index of the KV blocks that wait in host memory. They have the keys that they had on the device."""

from collections import OrderedDict


class HostPool:
    """Owns the host's slots, of one block each. When they are full, it evicts the least recently used block.

    It only keeps the index. `block_pool.py` lists the copies, and the runner owns the memory.
    """

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self._untouched = 0  # slots from here on have never been handed out
        self._empty: list[int] = []
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()  # oldest first

    def __contains__(self, key: bytes) -> bool:
        return key in self._slot_of

    def refresh(self, key: bytes) -> None:
        if key in self._slot_of:
            self._slot_of.move_to_end(key)

    def keep(self, key: bytes) -> int | None:
        """Returns the slot to copy a block to, or None if it is here already or every slot is lent."""
        if key in self._slot_of:
            self.refresh(key)
            return None
        if self._empty:
            slot = self._empty.pop()
        elif self._untouched < self.slots:
            slot = self._untouched
            self._untouched += 1
        elif self._slot_of:
            _, slot = self._slot_of.popitem(last=False)
        else:
            return None
        self._slot_of[key] = slot
        return slot

    def lend(self, key: bytes) -> int:
        """Returns the block's slot, and keeps it from being overwritten until `give_back`."""
        return self._slot_of.pop(key)

    def give_back(self, key: bytes, slot: int) -> None:
        self._slot_of[key] = slot

    def discard(self, key: bytes) -> None:
        if key in self._slot_of:
            self._empty.append(self._slot_of.pop(key))
