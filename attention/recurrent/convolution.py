"""The short causal convolution before a scan, over a ragged batch, with the last inputs kept per request slot."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..kernels.backends import import_kernels
from ..metadata import AttentionMetadata
from .config import RecurrentBackend, ScanShape
from .work import read_states, write_states

_L2_EPS = 1e-6


class Heads(NamedTuple):
    """A delta net's channels, in their order."""

    queries: Any  # [tokens, groups, key_dim] of length key_dim ** -0.5
    keys: Any  # [tokens, groups, key_dim] of length 1
    values: Any  # [tokens, heads, value_dim] float32


@functools.partial(jax.jit, donate_argnames="pool")
def convolve(
    inputs: jax.Array,  # [tokens, channels]
    taps: jax.Array,  # [conv_len, channels] oldest first
    pool: jax.Array,  # [layers * slots, *conv_state_shape]
    metadata: AttentionMetadata,
    first_row: jax.Array | int,  # the layer's offset on slots
    positions: jax.Array | None = None,  # [tokens] in sequences that are packed into requests; None: none are
) -> tuple[jax.Array, jax.Array]:
    """Returns [tokens, channels] a causal convolution of each channel in float32, and the new pool."""
    starts = metadata.query_starts
    query_lens = jnp.diff(starts)
    kept = len(taps) - 1
    # As a constant, `first_row` would make each layer's kernels differ, and XLA would compile them all.
    rows = lax.optimization_barrier(jnp.asarray(first_row, jnp.int32)) + metadata.table_rows
    history = read_states(pool, rows, metadata.seq_lens > query_lens).reshape(-1, inputs.shape[1])
    known = jnp.concatenate([history, inputs])

    def before(reqs: jax.Array, ends: jax.Array, distance: int) -> jax.Array:
        """Returns the input that lies this far before each request's `ends`th token of the step."""
        index = ends - distance
        return known.at[index + jnp.where(index < 0, (reqs + 1) * kept, len(history) + starts[reqs])].get(mode="clip")

    reqs = jnp.arange(metadata.num_reqs)
    # Dense layers may have more rows than attention covers.
    token_reqs = jnp.pad(metadata.token_reqs, (0, len(inputs) - metadata.num_tokens))
    within = jnp.arange(len(inputs)) - starts[token_reqs]
    terms = [before(token_reqs, within, kept - age) * tap[None] for age, tap in enumerate(taps.astype(jnp.float32))]
    if positions is not None:
        terms = [jnp.where(positions[:, None] >= kept - age, term, 0) for age, term in enumerate(terms)]
    newest = jnp.stack([before(reqs, query_lens, kept - age) for age in range(kept)], axis=1).astype(pool.dtype)
    return write_states(pool, rows, query_lens > 0, newest, functools.reduce(jnp.add, terms))


@functools.partial(jax.jit, static_argnames=("shape", "backend", "activation"), donate_argnames="pool")
def convolve_heads(
    shape: ScanShape,
    backend: RecurrentBackend,
    activation: Callable[[jax.Array], jax.Array],
    inputs: jax.Array,  # [tokens, channels or more]; a kernel reads the first columns in place
    taps: jax.Array,
    pool: jax.Array,
    metadata: AttentionMetadata,
    first_row: jax.Array | int,
    positions: jax.Array | None = None,
) -> tuple[Heads, jax.Array]:
    """Convolves as `convolve` does, applies the activation, and normalises the queries and keys of a delta net.

    Mosaic has one kernel for all this, which works on pieces of a prompt. A step without prompts would waste it.
    """
    has_kernel = backend.name == "mosaic" and activation is jax.nn.silu and positions is None
    if has_kernel and metadata.mixed:
        kernels = import_kernels(__package__, backend.kernels)
        flat, pool = kernels.convolve_heads(shape, backend, inputs, taps, pool, metadata, jnp.int32(first_row))
        return _by_head(shape, *flat), pool
    channels, pool = convolve(inputs[:, : taps.shape[1]], taps, pool, metadata, first_row, positions)
    key_size = shape.num_groups * shape.key_dim
    queries, keys, values = _by_head(shape, *jnp.split(activation(channels), [key_size, 2 * key_size], axis=-1))
    return Heads(with_length(queries, shape.key_dim**-0.5), with_length(keys, 1.0), values), pool


def with_length(vectors: jax.Array, length: float) -> jax.Array:
    """Scales the vectors along the last axis to this length."""
    factors = lax.rsqrt((vectors * vectors).sum(axis=-1) + _L2_EPS) * length
    return vectors * lax.broadcast_in_dim(factors, vectors.shape, range(factors.ndim))


def _by_head(shape: ScanShape, queries: jax.Array, keys: jax.Array, values: jax.Array) -> Heads:
    by_group = len(values), shape.num_groups, shape.key_dim
    return Heads(queries.reshape(by_group), keys.reshape(by_group), values.reshape(len(values), -1, shape.value_dim))
