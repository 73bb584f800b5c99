"""The short causal convolution before a scan, over a ragged batch, with the last inputs kept per request slot."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from ..metadata import AttentionMetadata
from .work import read_states, write_states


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
