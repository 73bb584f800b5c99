"""What a backend is given: a step's tokens, and dense lists of the work on them.

The lists depend on the metadata alone, so XLA computes them once for all layers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..metadata import AttentionMetadata
from ..ragged import expand_counts

# A few waves on any GPU. With blocks for every run of a bucket, those of its padding would take time to start and end.
_MAX_BLOCKS = 4096


class ScanTokens(NamedTuple):
    """In float32. The fields are arrays outside a kernel, and refs inside. In each head, a token does this:

    state = exp(log_decay) * state
    update = values if beta is None else beta * (values - state @ keys)
    state = state + outer(update, keys)
    output = state @ queries
    """

    queries: Any  # [tokens, groups, key_dim]
    keys: Any  # [tokens, groups, key_dim]
    values: Any  # [tokens, heads, value_dim]
    log_decay: Any  # [tokens, heads]
    beta: Any | None  # [tokens, heads]; None: there is no delta rule


class Runs(NamedTuple):
    """Runs of one request's tokens each. The real ones come first, and the others have no tokens."""

    total: Any  # [1] real runs
    first_token: Any  # [runs]
    num_tokens: Any  # [runs]
    slot: Any  # [runs]
    has_state: Any  # [runs] 1 if the run goes on from the state in its slot, and 0 if it starts from zeros


def list_decodes(metadata: AttentionMetadata) -> Runs:
    """One token for each real request that is not prefilling."""
    is_decoding = (metadata.seq_lens > 0) & ~metadata.is_prefilling
    return _list_runs(metadata, is_decoding.astype(jnp.int32), 1, metadata.num_reqs)


def list_prefills(metadata: AttentionMetadata, max_prefills: int) -> Runs:
    """All the tokens of each prefilling request."""
    counts = metadata.is_prefilling.astype(jnp.int32)
    return _list_runs(metadata, counts, metadata.num_tokens, _most_prefills(metadata, max_prefills))


def list_chunks(metadata: AttentionMetadata, max_prefills: int, chunk_len: int) -> Runs:
    """The prefilling requests' tokens in order, cut at every `chunk_len` from each request's first."""
    counts = jnp.where(metadata.is_prefilling, -(-jnp.diff(metadata.query_starts) // chunk_len), 0)
    prefills = _most_prefills(metadata, max_prefills)
    return _list_runs(metadata, counts, chunk_len, prefills + (metadata.num_tokens - prefills) // chunk_len)


def blocks_per_part(runs: Runs, num_parts: int) -> int:
    """A kernel cuts each run's work into parts. This many blocks take turns at the runs of one part."""
    return min(len(runs.slot), -(-_MAX_BLOCKS // num_parts))


def for_each_run(refs: Runs, first: jax.Array, stride: int, perform: Callable[[Runs], None]) -> None:
    """Inside a kernel, calls `perform` with the scalars of every `stride`th real run."""
    total = refs.total[0]

    def take_turn(turn: jax.Array, _: None) -> None:
        perform(Runs(total, *(field[first + turn * stride] for field in refs[1:])))

    lax.fori_loop(0, lax.div(total - first + (stride - 1), stride), take_turn, None)


def _most_prefills(metadata: AttentionMetadata, max_prefills: int) -> int:
    return max(1, min(max_prefills, metadata.num_reqs, metadata.num_tokens))


def _list_runs(metadata: AttentionMetadata, counts: jax.Array, run_len: int, max_runs: int) -> Runs:
    """`counts` are each request's runs."""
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
