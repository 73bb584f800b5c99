"""One step of the recurrence. Each decoding request's state is read once and written once, in place.

A block has its part of a state in registers, and needs no shared memory for it. So many blocks fit an SM, and their
loads cover each other's latency.
"""

import jax
import jax.numpy as jnp
from jax.experimental.pallas import triton as plt

from ...paged.tasks import Ref
from ..config import RecurrentBackend, ScanShape
from ..work import Runs, ScanTokens
from .launch import StatePart, launch_over_runs, split_states

_ROWS = 32  # 16 KiB of a state with keys of 128
_WARPS = 4


def decode(
    shape: ScanShape,
    backend: RecurrentBackend,
    tokens: ScanTokens,
    pool: jax.Array,
    first_row: jax.Array,
    decodes: Runs,
) -> tuple[jax.Array, jax.Array]:
    num_rows, num_parts = split_states(shape, _ROWS)

    def scan_decode_kernel(
        index: jax.Array, run: Runs, inputs: tuple[ScanTokens, Ref], outputs: tuple[Ref, Ref]
    ) -> None:
        refs, first_row_ref = inputs
        buffer_ref, pool_ref = outputs
        part = StatePart.of(shape, num_rows, index)
        token = run.first_token
        pool_row = first_row_ref[0] + run.slot
        # All loads come first, so that their latencies overlap.
        state = part.load(pool_ref, pool_row, run.has_state)
        log_decay = refs.log_decay[token, part.head]
        beta = None if refs.beta is None else refs.beta[token, part.head]
        keys = plt.load(refs.keys.at[token, part.group, part.columns], mask=part.is_column, other=0.0)[None]
        queries = plt.load(refs.queries.at[token, part.group, part.columns], mask=part.is_column, other=0.0)[None]
        values_ref = buffer_ref.at[token, part.head, part.rows]
        update = plt.load(values_ref, mask=part.is_row, other=0.0)
        state *= jnp.exp(log_decay)
        if beta is not None:
            update = beta * (update - (state * keys).sum(axis=1))
        state += update[:, None] * keys
        part.store(pool_ref, pool_row, state)
        plt.store(values_ref, (state * queries).sum(axis=1), mask=part.is_row)

    inputs = tokens._replace(values=None), first_row[None]
    return launch_over_runs(
        scan_decode_kernel, backend, decodes, num_parts, inputs, (tokens.values, pool), warps=_WARPS
    )
