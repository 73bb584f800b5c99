"""An engine's weights, which it may share with its caller."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..models.updates import Update, convert, weight_paths
from ..models.weights import place


class WeightStore:
    def __init__(self, model: Any, device: jax.Device, is_shared: bool) -> None:
        self.leaves: list[Any]  # NumPy arrays while moved out
        self.leaves, self._structure = jax.tree.flatten(model)
        self._shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in self.leaves]
        self._paths, self._device = weight_paths(model), device
        # The caller may hold these too. So they are never written in place, and may be donated away at any time.
        self._shared = set(range(len(self.leaves))) if is_shared else set()
        self._model = model if is_shared else None

    @property
    def bytes_away(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves if isinstance(leaf, np.ndarray))

    def model(self) -> Any:
        """The same object until the next update, so that what a caller trains in place is still there."""
        if self._model is None:
            self.check()
            self.move_in()
            self._shared = set(range(len(self.leaves)))
            self._model = jax.tree.unflatten(self._structure, self.leaves)
        return self._model

    def check(self) -> None:
        if lost := [self._paths[leaf] for leaf in self._shared if self.leaves[leaf].is_deleted()]:
            raise RuntimeError(
                f"{len(lost)} of this LLM's weights, such as {min(lost)}, were donated to a jitted function or "
                "deleted; give it their successors with update_weights"
            )

    def check_update(self, updates: Sequence[Update]) -> None:
        covered: dict[int, int] = {}
        for update in updates:
            covered[update.leaf] = covered.get(update.leaf, 0) + update.tensor.size
        for leaf, count in covered.items():
            if self._is_lost(leaf) and count < self._shapes[leaf].size:
                raise ValueError(f"{self._paths[leaf]} was donated away, so an update must give all of it or none")

    def update(self, updates: Sequence[Update]) -> None:
        self.move_in()
        self._model = None
        for leaf, tensor, piece in updates:
            shape = self._shapes[leaf]
            if piece is None:
                self.leaves[leaf] = convert(tensor, shape.dtype, self._device)
                self._shared.add(leaf)
                continue
            if self._is_lost(leaf):
                self.leaves[leaf] = jnp.zeros(shape.shape, shape.dtype, device=self._device)
            elif leaf in self._shared:
                self.leaves[leaf] = jax.device_put(self.leaves[leaf], self._device, may_alias=False)
            self._shared.add(leaf)  # if the write is cut short, `check` finds the donated weight
            written = place(self.leaves[leaf], tensor, piece, self._device)
            self.leaves[leaf] = written
            self._shared.discard(leaf)

    def move_out(self) -> None:
        """Moving a shared weight would free nothing."""
        self.leaves = [leaf if at in self._shared else np.array(leaf) for at, leaf in enumerate(self.leaves)]

    def move_in(self) -> None:
        self.leaves = [
            jax.device_put(leaf, self._device) if isinstance(leaf, np.ndarray) else leaf for leaf in self.leaves
        ]

    def close(self) -> None:
        self.leaves, self._shared, self._model = [], set(), None

    def _is_lost(self, leaf: int) -> bool:
        return leaf in self._shared and self.leaves[leaf].is_deleted()
