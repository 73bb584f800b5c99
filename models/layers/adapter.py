"""Adapters as parts of a model's modules: the vectors that loaded ones replace, and a LoRA that is being trained."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

KEEP_BASE = math.inf  # stands where an adapter has no value of its own; those that it has are finite


class AdapterVectors(NamedTuple):
    """A norm's weight or a bias, for all the adapters that are loaded, and each token's choice among them."""

    values: jax.Array  # [max_loras * size]
    lora_indices: jax.Array  # [tokens] negative for a token of the base model


def by_token(base: jax.Array, own: AdapterVectors | None, shape: tuple[int, ...]) -> jax.Array:
    """Broadcasts a [size] parameter to [tokens, ..., size]. A token whose adapter has other values gets those."""
    base = jnp.broadcast_to(base, shape)
    if own is None:
        return base
    by_adapter = own.values.reshape(-1, shape[-1])
    rows = by_adapter.at[own.lora_indices].get(mode="fill", fill_value=KEEP_BASE, wrap_negative_indices=False)
    rows = jnp.expand_dims(rows, range(1, len(shape) - 1))
    return jnp.where(rows == KEEP_BASE, base, rows)


class LoRAPair(nnx.Module):
    """The two LoRA matrices of one of the checkpoint's modules, in every layer of a stack."""

    def __init__(self, lora_a: jax.Array, lora_b: jax.Array, first_row: int, modules: tuple[str, ...]) -> None:
        self.lora_a = nnx.LoRAParam(lora_a)  # [layers, rank, in]
        self.lora_b = nnx.LoRAParam(lora_b)  # [layers, rows, rank]
        self.first_row = first_row  # in the fused weight
        self.modules = modules  # the checkpoint's name for the module in each layer, without a prefix


class TrainableAdapter(nnx.Module):
    """What `add_lora` adds to one projection. A fused projection has a pair for each of its adapted parts."""

    def __init__(self, pairs: Mapping[str, LoRAPair], out_size: int, rank: int, alpha: float) -> None:
        self.pairs = nnx.Dict(pairs)
        self.out_size = out_size
        self.rank = rank
        self.alpha = alpha

    def fused(
        self, dtype: Any, first_rows: tuple[int, ...] | None = None, width: int = 0
    ) -> tuple[jax.Array, jax.Array]:
        """Joins the pairs into [..., columns, in] and a scaled [..., out, columns], rounded as the engine's are.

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
