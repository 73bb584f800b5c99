"""What a model sees of the batch that it runs on, and of the cache."""

import abc
import copy
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..attention import AttentionMetadata
from .cache_spec import SharedCacheSpec

if TYPE_CHECKING:
    from .config import ModelConfig


class RecurrentBatch(NamedTuple):
    """Where a recurrent layer finds its requests' state."""

    metadata: AttentionMetadata
    first_row: jax.Array | int  # a request's row of the pool is this plus its entry in `metadata.table_rows`
    max_prefills: int  # the most requests that may be prefilling
    # [tokens] where a request is a row of packed sequences, each token's position in its own. None: none is packed.
    positions: jax.Array | None = None

    def restart(self, log_decay: jax.Array) -> jax.Array:
        """[tokens, heads], with the state forgotten wherever a packed sequence starts."""
        return log_decay if self.positions is None else jnp.where(self.positions[:, None] == 0, -jnp.inf, log_decay)


# From a pool of state, [rows, *the spec's shape], to a layer's outputs and the new pool.
type StateUpdate = Callable[[jax.Array, RecurrentBatch], tuple[jax.Array, jax.Array]]


class WholeStack:
    """Marks a module that is called with all its layers' weights, and reads those at `Context.stack_index`.

    A kernel can read them where they lie, but a slice that is handed to one is a copy.
    """


class _Carry(NamedTuple):
    hidden: jax.Array
    cache: Any
    tapped: dict[int, jax.Array]
    layer_offset: Any  # from the run's first layer; traced in a scan


class Context(abc.ABC):
    """A model gets its tokens as one flat array. Only the context knows where sequences begin and what came before.

    Users' models may rely on `positions` and `attend`; the rest serves the built-in decoder.
    """

    def __init__(
        self,
        config: "ModelConfig",
        positions: jax.Array,  # [tokens]
        cache: Any,  # a tree of arrays, replaced as layers write to it
        unroll: bool,
        taps: tuple[int, ...] = (),  # layers whose inputs are kept in `tapped`
        lora_mask: jax.Array | None = None,  # [tokens, max_loras] bool; None: there are no adapters
    ) -> None:
        self.config = config
        self.positions = positions
        self.cache = cache
        self.taps = taps
        self.tapped: dict[int, jax.Array] = {}
        self.lora_mask = lora_mask
        self.is_real: jax.Array | None = None  # [tokens] false on padding; None: it isn't known
        self.backends: Mapping[Hashable, Any] = {}  # by kernel shape; a layer with none runs as for training
        self.token_type_ids: jax.Array | None = None  # [tokens] 1 in a pair's second text; None: all are 0
        self.per_layer_inputs: jax.Array | None = None  # [layers, tokens, size]; None: the model has none
        self.routed_experts: dict[int, jax.Array] = {}  # [tokens, top_k] by layer that has experts
        self.replayed_experts: jax.Array | None = None  # [layers, tokens, top_k]; None: the routers choose
        # Of the running layer. In a scan they are traced.
        self.depth: jax.Array | int = 0
        self.stack_index: jax.Array | int = 0
        self._routing: jax.Array | None = None
        self._unroll = unroll
        self._layer_offset: jax.Array | int = 0

    @abc.abstractmethod
    def attend(self, qkv: jax.Array, layer: int) -> jax.Array:
        """Causal attention as `config.layers[layer]` describes it, RoPE included.

        From [tokens, heads + 2 * kv_heads, head_dim] queries, keys and values to [tokens, heads, head_dim]. A layer
        that reads another's cache gives only its queries.
        """

    def attend_with_sinks(self, qkv: jax.Array, layer: int, sinks: jax.Array) -> jax.Array:
        """`attend`, with [heads] logits that join each softmax and have no values."""
        raise NotImplementedError(f"Layer {layer} has sinks, so {type(self).__name__} must define `attend_with_sinks`.")

    def cross_attend(self, queries: jax.Array, layer: int) -> jax.Array:
        """The attention of [tokens, heads, head_dim] queries to the encoder's output."""
        raise NotImplementedError(
            f"Layer {layer} reads an encoder, so {type(self).__name__} must define `cross_attend`."
        )

    @property
    def replayed_routing(self) -> jax.Array | None:
        """[tokens, top_k] the running layer's experts, with negative ids for a token whose router chooses."""
        return None if self.replayed_experts is None else self.replayed_experts[self.depth]

    def note_routing(self, expert_ids: jax.Array) -> None:
        self._routing = expert_ids

    def with_state(self, layer: int, name: str, update: StateUpdate) -> jax.Array:
        """Runs `update` on one of the states in a recurrent layer's cache spec, and returns its outputs.

        It is not abstract, since users' contexts for models without such layers define only `attend`.
        """
        raise NotImplementedError(f"Layer {layer} is recurrent, so {type(self).__name__} must define `with_state`.")

    def repeat(self, stack: Any, first_layer: int, count: int, hidden: jax.Array) -> jax.Array:
        """Runs `count` layers in a row, from their stacked weights.

        A scan traces one layer for all. So each is told that it is `first_layer`, and gets a context of its own that
        knows how far past that one it is.
        """
        stack_index, first_index = self.config.stacks.place_of(first_layer)

        def run_layer(carry: _Carry, module: Any) -> tuple[_Carry, jax.Array | None]:
            offset = carry.layer_offset
            if module is None:
                module = _layer_of(stack, first_index + offset, self._unroll)
            tapped = {
                tap: jnp.where(tap == first_layer + offset, carry.hidden, kept) for tap, kept in carry.tapped.items()
            }
            context = self._for_layer(carry.cache, offset)
            context.depth = first_layer + offset
            context.stack_index = first_index + offset
            outputs = module(carry.hidden, context, first_layer)
            return _Carry(outputs, context.cache, tapped, offset + 1), context._routing

        tapped = {tap: hidden for tap in self.taps if first_layer <= tap < first_layer + count}
        carry = _Carry(hidden, self.cache, tapped, layer_offset=0)
        if self._unroll or count == 1:
            routings = []
            for _ in range(count):
                carry, routing = run_layer(carry, None)
                routings.append(routing)
        else:
            is_whole_stack = count == len(self.config.stacks.members[stack_index])  # a slice would be a copy
            is_scanned = is_whole_stack and not any(map(_takes_whole_stack, jax.tree.leaves(stack, _takes_whole_stack)))
            carry = carry._replace(layer_offset=jnp.int32(0))
            carry, stacked = lax.scan(run_layer, carry, stack if is_scanned else None, length=count)
            routings = [] if stacked is None else list(stacked)
        self.routed_experts |= {layer: one for layer, one in enumerate(routings, first_layer) if one is not None}
        self.cache = carry.cache
        self.tapped = self.tapped | carry.tapped
        return carry.hidden

    def _for_layer(self, cache: Any, layer_offset: jax.Array | int) -> "Context":
        context = copy.copy(self)
        context.cache = cache
        context._layer_offset = layer_offset
        return context

    def _cache_place_of(self, layer: int) -> tuple[int, Any]:
        """The running layer's cache group, and its index there, which may be traced."""
        if (source := self._kv_source_of(layer)) is not None:
            return self.config.cache_groups.place_of(source)
        group, index = self.config.cache_groups.place_of(layer)
        return group, index + self._layer_offset

    def _kv_source_of(self, layer: int) -> int | None:
        """The layer whose cache this one reads. None if it has its own."""
        group, _ = self.config.cache_groups.place_of(layer)
        spec = self.config.cache_groups.kinds[group]
        return spec.source if isinstance(spec, SharedCacheSpec) else None


def _takes_whole_stack(node: Any) -> bool:
    return isinstance(node, WholeStack)


def _layer_of(stack: Any, index: jax.Array | int, is_unrolled: bool) -> Any:
    # XLA would build a constant into each kernel that reads a vector, and so compile every layer's apart.
    opaque_index = lax.optimization_barrier(jnp.int32(index)) if is_unrolled else index

    def take(node: Any) -> Any:
        if _takes_whole_stack(node):
            return node
        is_matrix = node.ndim == 3  # cuBLAS reads one in place only at an offset that the host knows
        if is_matrix or not is_unrolled:
            return node[index]
        return lax.dynamic_index_in_dim(node, opaque_index, keepdims=False, allow_negative_indices=False)

    return jax.tree.map(take, stack, is_leaf=_takes_whole_stack)
