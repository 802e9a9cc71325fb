"""The index of the slots that hold LoRA adapters on the device."""

from collections import Counter, OrderedDict

from hotseat_engine.scheduler.batch import AdapterLoad


class AdapterSlots:
    """Owns slots 1 to `count`. Slot 0 stands for the base model, whose adapter is the empty string.

    A running sequence pins its adapter's slot. Any other slot may go to another adapter, and the least
    recently used goes first. It copies nothing itself: it lists the copies in `take_loads`.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._slot_of: OrderedDict[str, int] = OrderedDict()  # least recently used first
        self._users: Counter[str] = Counter()
        self._loads: list[AdapterLoad] = []

    @property
    def has_loads(self) -> bool:
        return bool(self._loads)

    def has_room_for(self, adapter: str) -> bool:
        return not adapter or adapter in self._users or len(self._users) < self._count

    def acquire(self, adapter: str) -> int:
        """Pins and returns the slot of an adapter that there is room for."""
        if not adapter:
            return 0
        if adapter not in self._slot_of:
            slot = len(self._slot_of) + 1
            if slot > self._count:
                slot = self._slot_of.pop(next(held for held in self._slot_of if held not in self._users))
            self._slot_of[adapter] = slot
            self._loads.append(AdapterLoad(adapter, slot))
        self._users[adapter] += 1
        return self._slot_of[adapter]

    def release(self, adapter: str) -> None:
        if adapter:
            self._users -= Counter([adapter])
            self._slot_of.move_to_end(adapter)

    def take_loads(self) -> list[AdapterLoad]:
        """Hands over the copies that are due. The caller makes them in order, before the next step."""
        loads, self._loads = self._loads, []
        return loads

    def clear(self) -> None:
        """Forgets what the slots hold, since their memory has been unmapped. No sequence may be running."""
        assert not self._users
        self._slot_of.clear()
        self._loads.clear()
