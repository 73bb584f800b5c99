"""Which adapters are on the device, and at which of its `max_loras` indices."""

from collections import Counter, OrderedDict
from typing import NamedTuple

from ..records import NO_LORA, AdapterWeights


class LoRAPlace(NamedTuple):
    lora_index: int
    adapter_to_load: AdapterWeights | None  # None if it is there already


class LoRAManager:
    def __init__(self, max_loras: int) -> None:
        self._max_loras = max_loras
        self._indices: OrderedDict[bytes, int] = OrderedDict()  # by key, least recently used first
        self._ref_counts: Counter[bytes] = Counter()

    def has_room(self, adapter: AdapterWeights | None) -> bool:
        return adapter is None or adapter.key in self._indices or len(self._ref_counts) < self._max_loras

    def acquire(self, adapter: AdapterWeights | None) -> LoRAPlace:
        if adapter is None:
            return LoRAPlace(NO_LORA, None)
        if is_new := adapter.key not in self._indices:
            index = len(self._indices)
            if index == self._max_loras:
                index = self._indices.pop(next(key for key in self._indices if key not in self._ref_counts))
            self._indices[adapter.key] = index
        self._ref_counts[adapter.key] += 1
        return LoRAPlace(self._indices[adapter.key], adapter if is_new else None)

    def release(self, adapter: AdapterWeights | None) -> None:
        if adapter is not None:
            self._ref_counts -= Counter([adapter.key])
            self._indices.move_to_end(adapter.key)
