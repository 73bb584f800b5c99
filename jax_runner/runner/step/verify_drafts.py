"""The part of a sampler that verifies drafts, whichever proposer made them.

Each position is sampled as it would be without drafts, with the noise that its seed and position give, and a draft is
rejected unless it is the token that came out. So not only the distribution is the target's: the tokens themselves are
those of a run without drafts, wherever a preemption or a step's edge falls.
"""

import jax
import jax.numpy as jnp

from ...engine.records import ABSENT, REJECTED
from .request_state import RequestState, gather_slots


def sampled_positions(state: RequestState, slots: jax.Array, num_samples: jax.Array, query_len: int) -> jax.Array:
    """[rows, query_len] the position of each sample's token."""
    first = gather_slots(state.num_computed, slots) - num_samples + 1
    return first[:, None] + jnp.arange(query_len, dtype=jnp.int32)[None]


def verify_drafts(
    state: RequestState,
    slots: jax.Array,  # [rows]
    num_samples: jax.Array,  # [rows] the real ones; all but the last have a draft to compare with
    sampled: jax.Array,  # [rows, query_len]
    has_mask: jax.Array | None = None,  # [rows, query_len] False for a sample whose grammar's mask wasn't computed
) -> tuple[RequestState, jax.Array]:
    """Keeps the accepted drafts and the token after them. Also returns `sampled`, with the others marked."""
    query_len = sampled.shape[1]
    index = jnp.arange(query_len)[None]
    positions = sampled_positions(state, slots, num_samples, query_len)
    drafts = state.token_ids.at[slots[:, None], positions].get(mode="clip")
    is_accepted = (sampled == drafts) & (index + 1 < num_samples[:, None])
    if has_mask is not None:
        is_accepted &= jnp.roll(has_mask, -1, axis=1)
    num_accepted = jnp.argmin(is_accepted, axis=1).astype(jnp.int32)
    num_kept = jnp.minimum(num_accepted + 1, num_samples)

    is_kept = index < num_kept[:, None]
    kept_slots = jnp.where(is_kept, slots[:, None], state.num_slots)
    state = state._replace(
        token_ids=state.token_ids.at[kept_slots, positions].set(sampled, mode="drop"),
        num_computed=state.num_computed.at[slots].add(num_kept - num_samples, mode="drop"),
    )
    return state, jnp.where(index < num_samples[:, None], jnp.where(is_kept, sampled, REJECTED), ABSENT)
