"""Index arithmetic for runs of different lengths that lie end to end."""

import jax
import jax.numpy as jnp


def segment_ids(starts: jax.Array, index: jax.Array) -> jax.Array:
    """Returns for each index the `i` with `starts[i] <= index < starts[i + 1]`, or the last `i` if there is none."""
    # The default method is a loop, which would be several launches on a GPU.
    return jnp.searchsorted(starts[1:-1], index, side="right", method="compare_all").astype(jnp.int32)


def expand_counts(counts: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """Lays `counts[req]` items of each request end to end, and returns [length] their requests and indices there.

    Past the last item, an index is at least its request's count.
    """
    starts = jnp.cumulative_sum(counts, include_initial=True, dtype=jnp.int32)
    items = jnp.arange(length, dtype=jnp.int32)
    reqs = segment_ids(starts, items)
    return reqs, items - starts[reqs]
