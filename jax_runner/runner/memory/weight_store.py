"""An engine's weights, which it may share with its caller."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ...models.loading.layout import WeightLayout, WeightSlice
from ...models.loading.origin import Origin, remember_origin
from ...models.loading.updates import Update
from ...models.model import named_weights


class Coverage:
    """Tracks which slices of a weight are written. Two in a layer are equal or disjoint, unless one is all of it."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._by_layer: dict[int, set[tuple[tuple[int, ...], tuple[int, ...]]]] = {}
        self._sizes: Counter[int] = Counter()  # by layer

    def add(self, weight_slice: WeightSlice) -> bool:
        """Records a written slice, and returns whether the weight is now whole."""
        layer = weight_slice.start[0]
        written = self._by_layer.setdefault(layer, set())
        if (weight_slice.start, weight_slice.shape) not in written:
            written.add((weight_slice.start, weight_slice.shape))
            self._sizes[layer] += math.prod(weight_slice.shape)
            if len(weight_slice.shape) < len(self._shape):
                self._sizes[layer] = min(self._sizes[layer], math.prod(self._shape[1:]))
        return self._sizes.total() >= math.prod(self._shape)


class _Unwritten(NamedTuple):
    """What an update has yet to write of a weight."""

    slices: set[WeightSlice | None]  # None stands for the whole weight
    rewritten: Coverage  # by later updates, which may slice the weight differently


class WeightStore:
    def __init__(self, leaves: list[jax.Array], layout: WeightLayout, is_shared: bool) -> None:
        self.leaves: list[Any] = leaves  # NumPy arrays while offloaded, and None once dropped
        self.layout = layout
        self.origin: Origin | None = layout.shapes.config.origin  # updates may bring tensors that only a save needs
        self._shapes = layout.leaves
        self._paths = list(named_weights(layout.shapes))
        self._shardings = [leaf.sharding for leaf in leaves]
        # The caller may hold these leaves too. So they are never written in place, and may be donated away at any time.
        self._shared = set(range(len(self.leaves))) if is_shared else set()
        self._model: Any = None
        self._awaited: dict[int, Coverage] = {}  # by leaf that was dropped and is not yet whole again
        self._unwritten: dict[int, _Unwritten] = {}  # by leaf; it is empty unless an update runs or has failed

    @property
    def offloaded_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves if isinstance(leaf, np.ndarray))

    @property
    def has_model(self) -> bool:
        return self._model is not None

    def model(self) -> Any:
        """Returns the model. It is the same object until the next update, so training in place isn't lost."""
        if self._model is None:
            self.check()
            self.reload()
            self._shared = set(range(len(self.leaves)))
            plain = list(map(self.plain, range(len(self.leaves))))
            model = jax.tree.unflatten(jax.tree.structure(self.layout.shapes), plain)
            if self.origin is not None:
                remember_origin(model, self.origin)
            self._model = model
        return self._model

    def plain(self, leaf: int) -> jax.Array:
        """Returns a weight in the model's own layout. The weights must be checked and on the device."""
        return self.layout.plain(leaf, self.leaves[leaf])

    def check(self) -> None:
        if self._awaited:
            raise RuntimeError(
                f"sleep(level=2) dropped the weights, and {len(self._awaited)} of them, such as "
                f"{self._paths[min(self._awaited)]}, are not wholly back; give them to update_weights"
            )
        if self._unwritten:
            raise RuntimeError(
                f"an update failed part of the way, before it wrote {self._paths[min(self._unwritten)]}; give it to "
                "update_weights again, or give all the weights"
            )
        if lost := [self._paths[leaf] for leaf in self._shared if self.leaves[leaf].is_deleted()]:
            raise RuntimeError(
                f"{len(lost)} of this LLM's weights, such as {min(lost)}, were donated to a jitted function or "
                "deleted; give it their successors with update_weights"
            )

    def check_update(self, updates: Sequence[Update]) -> None:
        covered: dict[int, int] = {}
        for update in updates:
            for leaf, weight_slice in update.targets(self.layout):
                covered[leaf] = covered.get(leaf, 0) + math.prod((weight_slice or self._shapes[leaf]).shape)
        for leaf, count in covered.items():
            if self._is_lost(leaf) and count < self._shapes[leaf].size:
                raise ValueError(f"{self._paths[leaf]} was donated away, so an update must give all of it or none")

    def update(self, updates: Sequence[Update], origin: Origin | None) -> None:
        """Writes the updates. After a failure part of the way, `check` raises until the rest has been written."""
        self.reload()
        targets = [target for update in updates for target in update.targets(self.layout)]
        for index, write in enumerate(one for update in updates for one in update.by_leaf(self.layout)):
            if index == 0:
                self._expect(targets)
            self._write(*write)
        for leaf, weight_slice in targets:
            unwritten = self._unwritten.get(leaf)
            if weight_slice is not None and unwritten is not None and unwritten.rewritten.add(weight_slice):
                del self._unwritten[leaf]
        self._model = None
        self.origin = origin

    def drop(self) -> None:
        """Frees all weights but the cache's scales, which an update by name can't bring back."""
        self._model = None
        for leaf, path in enumerate(self._paths):
            if ".cache_scales." not in path:
                self.leaves[leaf] = None
                self._shared.discard(leaf)
                self._unwritten.pop(leaf, None)
                self._awaited[leaf] = Coverage(self._shapes[leaf].shape)

    def offload(self) -> None:
        """Moves the weights to the host, but for those shared with the caller, whose memory wouldn't be freed."""
        self.leaves = [
            leaf if leaf is None or at in self._shared else np.array(leaf) for at, leaf in enumerate(self.leaves)
        ]

    def reload(self) -> None:
        self.leaves = [
            jax.device_put(leaf, sharding) if isinstance(leaf, np.ndarray) else leaf
            for leaf, sharding in zip(self.leaves, self._shardings, strict=False)
        ]

    def close(self) -> None:
        self.leaves = []
        self._shared = set()
        self._awaited = {}
        self._unwritten = {}
        self._model = None

    def _expect(self, targets: Sequence[tuple[int, WeightSlice | None]]) -> None:
        """Marks what an update is about to write, so that `check` raises if the update is cut short."""
        self._model = None
        for leaf, weight_slice in targets:
            unwritten = self._unwritten.setdefault(leaf, _Unwritten(set(), Coverage(self._shapes[leaf].shape)))
            unwritten.slices.add(weight_slice)

    def _write(self, leaf: int, tensor: Any, weight_slice: WeightSlice | None) -> None:
        if weight_slice is None:
            self.leaves[leaf] = self.layout.stored(leaf, tensor)
            self._shared.add(leaf)
            self._awaited.pop(leaf, None)
            self._unwritten.pop(leaf, None)
            return
        if self.leaves[leaf] is None or self._is_lost(leaf):
            self.leaves[leaf] = self.layout.zeros(leaf)
        elif leaf in self._shared:
            self.leaves[leaf] = jax.device_put(self.leaves[leaf], self._shardings[leaf], may_alias=False)
        self._shared.add(leaf)  # if the write is cut short, `check` finds the donated weight
        self.leaves[leaf] = self.layout.place(self.leaves[leaf], tensor, weight_slice)
        self.leaves[leaf].block_until_ready()  # keeps tensors from piling up in the device's queue
        self._shared.discard(leaf)
        if leaf in self._awaited and self._awaited[leaf].add(weight_slice):
            del self._awaited[leaf]
        if leaf in self._unwritten:
            self._unwritten[leaf].slices.discard(weight_slice)
            if not self._unwritten[leaf].slices:
                del self._unwritten[leaf]

    def _is_lost(self, leaf: int) -> bool:
        return leaf in self._shared and self.leaves[leaf].is_deleted()
