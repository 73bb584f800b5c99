"""What a model sees of the batch that it runs on, and of the cache."""

import abc
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..attention.recurrent import ScanInputs
from .config import ModelConfig


class Context(abc.ABC):
    """A model gets its tokens as one flat array. Only the context knows where sequences begin and what came before.

    Users' models may rely on `positions` and `attend`; the rest serves the built-in decoder.
    """

    def __init__(self, config: ModelConfig, positions: jax.Array, cache: Any, unroll: bool) -> None:
        self.config = config
        self.positions = positions  # [tokens]
        self.cache = cache  # a tree of arrays, replaced as layers write to it
        self.token_adapters: jax.Array | None = None  # [tokens, adapter slots] bool; None: there are no adapters
        self.taps: tuple[int, ...] = ()  # layers whose inputs `repeat` keeps
        self.tapped: dict[int, jax.Array] = {}
        self._unroll = unroll
        self._turn: jax.Array | int = 0  # of the loop in `repeat`

    @abc.abstractmethod
    def attend(self, qkv: jax.Array, layer: int) -> jax.Array:
        """Causal attention as `config.layers[layer]` describes it, RoPE included.

        From [tokens, heads + 2 * kv_heads, head_dim] queries, keys and values to [tokens, heads, head_dim].
        """

    @abc.abstractmethod
    def convolve(self, inputs: jax.Array, taps: jax.Array, layer: int) -> jax.Array:
        """See `attention.recurrent.convolve`."""

    @abc.abstractmethod
    def scan(self, inputs: ScanInputs, layer: int) -> jax.Array:
        """See `attention.recurrent.scan`."""

    def repeat(self, stack: Any, first_layer: int, count: int, hidden: jax.Array) -> jax.Array:
        """Runs `count` layers of one group, from their stacked weights.

        A scan traces one of them for all, so each is told that it is `first_layer`, and the context adds the turn.
        """
        group, start = self.config.place_of(first_layer)

        def run(carry: Any, block: Callable[..., jax.Array] | None) -> tuple[Any, None]:
            hidden, self.cache, tapped, self._turn = carry
            tapped = {at: jnp.where(at == first_layer + self._turn, hidden, kept) for at, kept in tapped.items()}
            if block is None:
                block = jax.tree.map(operator.itemgetter(start + self._turn), stack)
            return (block(hidden, self, first_layer), self.cache, tapped, self._turn + 1), None

        carry: Any = hidden, self.cache, {at: hidden for at in self.taps if 0 <= at - first_layer < count}, 0
        if self._unroll or count == 1:
            for _ in range(count):
                carry, _ = run(carry, None)
        else:
            is_whole = count == len(self.config.members[group])  # a slice of the stack would be a copy
            carry, _ = lax.scan(run, (*carry[:-1], jnp.int32(0)), stack if is_whole else None, length=count)
        (hidden, self.cache, tapped, _), self._turn = carry, 0
        self.tapped |= tapped
        return hidden

    def _place_of(self, layer: int) -> tuple[int, Any]:
        """The running layer's group, and its index there, which may be traced."""
        group, index = self.config.place_of(layer)
        return group, index + self._turn
