"""A LoRA adapter that is being trained, as a part of the projection that it adds to."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx


class LoRAPair(nnx.Module):
    """That of one of the checkpoint's modules, in every layer of a stack."""

    def __init__(self, lora_a: jax.Array, lora_b: jax.Array, first_row: int, modules: tuple[str, ...]) -> None:
        self.lora_a = nnx.LoRAParam(lora_a)  # [layers, rank, in]
        self.lora_b = nnx.LoRAParam(lora_b)  # [layers, rows, rank]
        self.first_row = first_row  # in the fused weight
        self.modules = modules  # their bare names, by layer


class TrainableAdapter(nnx.Module):
    def __init__(self, pairs: Mapping[str, LoRAPair], out_size: int, rank: int, alpha: float) -> None:
        self.pairs = nnx.Dict(pairs)
        self.out_size = out_size
        self.rank = rank
        self.alpha = alpha

    def fused(
        self, dtype: Any, first_rows: tuple[int, ...] | None = None, width: int = 0
    ) -> tuple[jax.Array, jax.Array]:
        """[..., columns, in] and, scaled, [..., out, columns]. They are rounded as the engine's are.

        By default the pairs lie side by side. With `first_rows`, the module at each has `width` columns.
        """
        pairs = {pair.first_row: pair for pair in self.pairs.values()}
        first_rows = first_rows or tuple(sorted(pairs))
        width = width or self.rank
        shrinks = []
        expands = []
        for first_row, pair in pairs.items():
            first_column = first_rows.index(first_row) * width
            columns = first_column, len(first_rows) * width - first_column - self.rank
            rows = first_row, self.out_size - first_row - pair.lora_b.shape[-2]
            stack = [(0, 0)] * (pair.lora_a.ndim - 2)
            shrinks.append(jnp.pad(pair.lora_a[...], [*stack, columns, (0, 0)]))
            expands.append(jnp.pad(pair.lora_b[...] * (self.alpha / self.rank), [*stack, rows, columns]))
        return sum(shrinks[1:], shrinks[0]).astype(dtype), sum(expands[1:], expands[0]).astype(dtype)
