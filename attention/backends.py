"""One layer's attention, through a backend chosen by name."""

import functools
import importlib
from typing import Protocol, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from .cache import PagedCache
from .metadata import AttentionMetadata
from .rope import Rope

BACKENDS = ("mosaic", "xla")  # in order of preference


class Backend(Protocol):
    """A backend is a module with these functions.

    `prefill` and `decode` replace their own requests' queries with results and leave every other row as it was,
    so one buffer passes through both and nothing has to be merged.
    """

    def unsupported(self, head_dim: int, rope: Rope, dtype: DTypeLike, device: jax.Device) -> str | None:
        """Why the backend can't run this, or None if it can."""

    def rope_and_write(
        self,
        qkv: jax.Array,
        cache: PagedCache,
        metadata: AttentionMetadata,
        layer: jax.Array,
        rope: Rope,
        interpret: bool,
    ) -> tuple[jax.Array, PagedCache]:
        """Rotates queries and keys, and stores keys and values. Returns the queries."""

    def prefill(
        self, queries: jax.Array, cache: PagedCache, metadata: AttentionMetadata, layer: jax.Array, interpret: bool
    ) -> jax.Array:
        """Attention for the requests whose `is_prefilling` is true."""

    def decode(
        self, queries: jax.Array, cache: PagedCache, metadata: AttentionMetadata, layer: jax.Array, interpret: bool
    ) -> jax.Array:
        """Attention for the real requests whose `is_prefilling` is false."""


def get_backend(name: str) -> Backend:
    if name not in BACKENDS:
        raise ValueError(f"attention_backend={name!r} is not supported; use one of 'auto', {str(BACKENDS)[1:-1]}")
    return cast(Backend, importlib.import_module(f".{name}", __package__))


def choose_backend(name: str, head_dim: int, rope: Rope, dtype: DTypeLike, device: jax.Device) -> str:
    """Resolves "auto", and refuses a named backend that can't run this."""

    def objection(backend: str) -> str | None:
        return get_backend(backend).unsupported(head_dim, rope, dtype, device)

    if name == "auto":
        return next(backend for backend in BACKENDS if not objection(backend)) if device.platform == "gpu" else "xla"
    if reason := objection(name):
        raise ValueError(f"attention_backend={name!r} {reason}; use 'auto' or 'xla'")
    return name


# Inside a larger program, this jit lets all layers share one lowering of the kernels.
@functools.partial(jax.jit, static_argnames=("rope", "backend", "interpret"), donate_argnames="cache")
def paged_attention(
    qkv: jax.Array,  # [tokens, heads + 2 * kv_heads, head_dim] not yet rotated
    cache: PagedCache,  # donated
    metadata: AttentionMetadata,
    layer: jax.Array | int,
    *,
    rope: Rope,
    backend: str = "xla",
    interpret: bool = False,  # run Pallas kernels in JAX's interpreter, on the CPU
) -> tuple[jax.Array, PagedCache]:
    """Adds a step's tokens to the cache, and returns their causal attention, [tokens, heads, head_dim].

    Rows of padding write nothing to the cache, and their results mean nothing.
    """
    kernels, layer = get_backend(backend), jnp.asarray(layer, jnp.int32)
    rows, cache = kernels.rope_and_write(qkv[: metadata.num_tokens], cache, metadata, layer, rope, interpret)
    if metadata.mixed:
        rows = kernels.prefill(rows, cache, metadata, layer, interpret)
    rows = kernels.decode(rows, cache, metadata, layer, interpret)
    return jnp.pad(rows, ((0, qkv.shape[0] - metadata.num_tokens), (0, 0), (0, 0))), cache
