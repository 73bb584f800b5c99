"""Which adapter each of the device's slots holds."""

from collections import Counter, OrderedDict

from .records import NO_ADAPTER, AdapterWeights


class AdapterSlots:
    def __init__(self, num_slots: int) -> None:
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # by key, least recently used first
        self._users: Counter[bytes] = Counter()
        self._num_slots = num_slots

    def has_room(self, adapter: AdapterWeights | None) -> bool:
        return adapter is None or adapter.key in self._slots or len(self._users) < self._num_slots

    def take(self, adapter: AdapterWeights | None) -> tuple[int, AdapterWeights | None]:
        """Its slot, and the adapter again if that doesn't hold it yet."""
        if adapter is None:
            return NO_ADAPTER, None
        if is_new := adapter.key not in self._slots:
            slot = len(self._slots)
            if slot == self._num_slots:
                slot = self._slots.pop(next(key for key in self._slots if key not in self._users))
            self._slots[adapter.key] = slot
        self._users[adapter.key] += 1
        return self._slots[adapter.key], adapter if is_new else None

    def release(self, adapter: AdapterWeights | None) -> None:
        if adapter is not None:
            self._users -= Counter([adapter.key])
            self._slots.move_to_end(adapter.key)
