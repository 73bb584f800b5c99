"""What a backend works on: a step's tokens, dense lists of the work on them, and the pool of states.

The lists depend on the metadata alone, so XLA computes them once for all layers. A request's slot in the pool is its
entry in the metadata's `table_rows`. Nothing ever clears a slot: a request with no computed tokens ignores its content.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..metadata import AttentionMetadata
from ..ragged import expand_counts
from .config import RecurrentBackend, ScanShape

# This is a few waves on any GPU. With blocks for every run of a bucket, the padding's would take time to start and end.
_MAX_BLOCKS = 4096


class ScanTokens(NamedTuple):
    """A step's inputs: arrays outside a kernel, and refs inside. In each head, a token does this:

    state = exp(log_decay) * state
    update = values if beta is None else beta * (values - state @ keys)
    state = state + outer(update, keys)
    output = state @ queries
    """

    # All are float32, but Mosaic's kernels also take these two in bfloat16.
    queries: Any  # [tokens, groups, key_dim]
    keys: Any  # [tokens, groups, key_dim]
    values: Any  # [tokens, heads, value_dim]
    log_decay: Any  # [tokens, heads]
    beta: Any | None  # [tokens, heads]; None: there is no delta rule


class LayerScan(NamedTuple):
    """The arguments that decode and prefill share, for one layer in one step."""

    shape: ScanShape
    backend: RecurrentBackend
    tokens: ScanTokens
    pool: jax.Array  # [layers * slots, *shape.state_shape] float32
    first_row: jax.Array  # the layer's offset on slots


class Runs(NamedTuple):
    """Runs of one request's tokens each. The real ones come first, and the others have no tokens."""

    total: Any  # [1] real runs
    first_token: Any  # [runs]
    num_tokens: Any  # [runs]
    slot: Any  # [runs]
    has_state: Any  # [runs] 1 if the run goes on from the state in its slot, and 0 if it starts from zeros


def list_decodes(metadata: AttentionMetadata) -> Runs:
    """Lists a run of one token for each real request that is not prefilling."""
    is_decoding = (metadata.seq_lens > 0) & ~metadata.is_prefilling
    return _list_runs(metadata, is_decoding.astype(jnp.int32), 1, metadata.num_reqs)


def list_prefills(metadata: AttentionMetadata, max_prefills: int) -> Runs:
    """Lists a run for each prefilling request, with all its tokens."""
    counts = metadata.is_prefilling.astype(jnp.int32)
    return _list_runs(metadata, counts, metadata.num_tokens, _most_prefills(metadata, max_prefills))


def list_chunks(metadata: AttentionMetadata, max_prefills: int, chunk_len: int) -> Runs:
    """Lists the prefilling requests' tokens in order, cut at every `chunk_len` from each request's first."""
    counts = jnp.where(metadata.is_prefilling, -(-jnp.diff(metadata.query_starts) // chunk_len), 0)
    prefills = _most_prefills(metadata, max_prefills)
    return _list_runs(metadata, counts, chunk_len, prefills + (metadata.num_tokens - prefills) // chunk_len)


def blocks_per_part(runs: Runs, num_parts: int) -> int:
    """Returns how many blocks take turns at the runs, for each of the parts into which a kernel cuts a run's work."""
    return min(len(runs.slot), -(-_MAX_BLOCKS // num_parts))


def run_at(refs: Runs, index: jax.Array) -> Runs:
    """Reads the scalars of one run, inside a kernel."""
    return Runs(refs.total[0], *(field[index] for field in refs[1:]))


def for_each_run(refs: Runs, first: jax.Array, stride: int, perform: Callable[[Runs], None]) -> None:
    """Calls `perform` with the scalars of every `stride`th real run, inside a kernel."""
    total = refs.total[0]

    def take_turn(turn: jax.Array, _: None) -> None:
        perform(run_at(refs, first + turn * stride))

    lax.fori_loop(0, lax.div(total - first + (stride - 1), stride), take_turn, None)


def _most_prefills(metadata: AttentionMetadata, max_prefills: int) -> int:
    return max(1, min(max_prefills, metadata.num_reqs, metadata.num_tokens))


def _list_runs(metadata: AttentionMetadata, counts: jax.Array, run_len: int, max_runs: int) -> Runs:
    """Lists `counts[req]` runs of up to `run_len` tokens for each request."""
    query_lens = jnp.diff(metadata.query_starts)
    reqs, index = expand_counts(counts, max_runs)
    is_real = index < counts[reqs]
    done = jnp.where(is_real, index, 0) * run_len  # of the request's tokens in this step
    num_computed = (metadata.seq_lens - query_lens)[reqs] + done
    return Runs(
        total=jnp.minimum(counts.sum(keepdims=True), max_runs),
        first_token=metadata.query_starts[reqs] + done,
        num_tokens=jnp.where(is_real, jnp.minimum(query_lens[reqs] - done, run_len), 0),
        slot=metadata.table_rows[reqs],
        has_state=(is_real & (num_computed > 0)).astype(jnp.int32),
    )


def read_states(pool: jax.Array, rows: jax.Array, has_state: jax.Array) -> jax.Array:
    """Returns the states in these rows of the pool, and zeros where `has_state` is false."""
    return pool.at[jnp.where(has_state, rows, len(pool))].get(mode="fill", fill_value=0)


def write_states(
    pool: jax.Array, rows: jax.Array, is_kept: jax.Array, states: jax.Array, outputs: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Writes states to the pool after `outputs` have been computed from the old ones. Returns outputs and pool."""
    # Were the outputs free to read the old pool after the write, XLA would copy it.
    pool, states, outputs = lax.optimization_barrier((pool, states, outputs))
    return outputs, pool.at[jnp.where(is_kept, rows, len(pool))].set(states, mode="drop")
