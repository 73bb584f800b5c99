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
        return adapter is None or adapter.key in self._indices or self._free_index(adapter) is not None

    def acquire(self, adapter: AdapterWeights | None) -> LoRAPlace:
        if adapter is None:
            return LoRAPlace(NO_LORA, None)
        if is_new := adapter.key not in self._indices:
            index = self._free_index(adapter)
            assert index is not None, "has_room comes first"
            self._indices = OrderedDict((key, other) for key, other in self._indices.items() if other != index)
            self._indices[adapter.key] = index
        self._ref_counts[adapter.key] += 1
        return LoRAPlace(self._indices[adapter.key], adapter if is_new else None)

    def release(self, adapter: AdapterWeights | None) -> None:
        if adapter is not None:
            self._ref_counts -= Counter([adapter.key])
            self._indices.move_to_end(adapter.key)

    def _free_index(self, adapter: AdapterWeights) -> int | None:
        """Returns an empty index that can hold an adapter, or else that of the least recently used idle adapter."""
        places = range(adapter.num_places or self._max_loras)
        # The last are filled first, since some adapters fit only the first.
        if empty := set(places).difference(self._indices.values()):
            return max(empty)
        idle = (index for key, index in self._indices.items() if key not in self._ref_counts)
        return next((index for index in idle if index in places), None)
