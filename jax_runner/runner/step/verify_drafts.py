"""The part of a sampler that verifies drafts, whichever proposer made them.

Each position is sampled as it would be without drafts, with the noise that its seed and position give, and a draft is
rejected unless it is the token that came out. So not only the distribution is the target's: the tokens themselves are
those of a run without drafts, wherever a preemption or a step's edge falls.
"""

import jax
import jax.numpy as jnp

from ...engine.records import ABSENT, REJECTED
from .request_state import RequestState, gather_slots


def sampled_positions(state: RequestState, slots: jax.Array, counts: jax.Array, query_len: int) -> jax.Array:
    """[rows, query_len] where the token that is sampled after each of a row's last `counts` would stand."""
    first = gather_slots(state.num_computed, slots) - counts + 1
    return first[:, None] + jnp.arange(query_len, dtype=jnp.int32)[None]


def verify_drafts(
    state: RequestState,
    slots: jax.Array,  # [rows]
    counts: jax.Array,  # [rows] how many of a row's samples are real; all but the last have a draft to compare with
    sampled: jax.Array,  # [rows, query_len]
) -> tuple[RequestState, jax.Array]:
    """Keeps the accepted drafts and the token after them. Also returns `sampled`, with the others marked."""
    query_len = sampled.shape[1]
    index = jnp.arange(query_len)[None]
    positions = sampled_positions(state, slots, counts, query_len)
    drafts = state.token_ids.at[slots[:, None], positions].get(mode="clip")
    is_accepted = (sampled == drafts) & (index + 1 < counts[:, None])
    num_accepted = jnp.argmin(is_accepted, axis=1).astype(jnp.int32)
    num_kept = jnp.minimum(num_accepted + 1, counts)

    is_kept = index < num_kept[:, None]
    kept_slots = jnp.where(is_kept, slots[:, None], state.num_slots)
    state = state._replace(
        token_ids=state.token_ids.at[kept_slots, positions].set(sampled, mode="drop"),
        num_computed=state.num_computed.at[slots].add(num_kept - counts, mode="drop"),
    )
    return state, jnp.where(index < counts[:, None], jnp.where(is_kept, sampled, REJECTED), ABSENT)
