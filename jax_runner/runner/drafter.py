"""The programs that propose drafts, and the part of a sampler that verifies them.

Drafts are written into a request's history, after its last token, so the model and the penalties read them as they
would any other. sampling/drafts.py explains how they are verified.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from ..attention import AttentionMetadata, build_metadata
from ..engine.records import ABSENT, REJECTED, ScheduledBatch
from ..sampling.drafts import count_kept, look_up
from ..sampling.sample import sample
from .buckets import Bucket
from .cache_groups import Cache, CachedContext
from .input_batch import begin_step, unpack_step
from .request_state import RequestState
from .spec import ProgramSpec, Weights


def decode_rows(batch: ScheduledBatch) -> ScheduledBatch:
    if not batch.has_prefill:
        return batch
    slots, query_lens = batch.slots[: batch.num_decode_rows], batch.query_lens[: batch.num_decode_rows]
    new_pages = [page for page in batch.new_pages if page.slot in slots]
    return batch._replace(slots=slots, query_lens=query_lens, new_pages=new_pages)


def propose(
    spec: ProgramSpec, bucket: Bucket, draft_weights: Weights, cache: Cache, state: RequestState, upload: jax.Array
) -> tuple[Cache, RequestState, jax.Array]:
    """Runs before the model, on a step's decoding rows. The last result is the [reqs, k] drafts, for grammars."""
    (slots, query_lens, state), most = unpack_step(state, upload, bucket), spec.decode_query_len - 1
    assert state.max_computed is not None and state.num_drafts is not None
    lengths = state.num_computed.at[slots].get(mode="clip") + 1
    counts = jnp.where(query_lens > 0, jnp.clip(state.max_computed.at[slots].get(mode="clip") - lengths, 0, most), 0)
    turns = jnp.arange(most, dtype=jnp.int32)[None]
    if spec.draft_model is None:
        drafts, is_found = look_up(state.token_ids.at[slots].get(mode="clip"), lengths, spec.ngram_sizes, most)
        counts = jnp.where(is_found, counts, 0)
        rows = jnp.where(turns < counts[:, None], slots[:, None], state.num_slots)
        history = state.token_ids.at[rows, lengths[:, None] + turns].set(drafts, mode="drop")
    else:
        cache, history = _generate(spec, draft_weights, cache, state, slots, lengths, counts)
        drafts = history.at[slots[:, None], lengths[:, None] + turns].get(mode="clip")
    state = state._replace(token_ids=history, num_drafts=state.num_drafts.at[slots].set(counts, mode="drop"))
    return cache, state, jnp.where(turns < counts[:, None], drafts, ABSENT)


def follow_prefill(
    spec: ProgramSpec, bucket: Bucket, draft_weights: Weights, cache: Cache, state: RequestState, upload: jax.Array
) -> tuple[Cache, RequestState]:
    """Runs before the model, on a whole mixed step, to fill the draft model's cache."""
    inputs, advanced = begin_step(state, upload, bucket, spec.page_size, spec.decode_query_len)
    cache, _ = _forward(spec, draft_weights, cache, inputs.token_ids, inputs.metadata, state.num_slots)
    return cache, state._replace(page_table=advanced.page_table)


def sampled_positions(state: RequestState, slots: jax.Array, counts: jax.Array, span: int) -> jax.Array:
    """[rows, span] where the token that is sampled after each of a row's last `counts` would stand."""
    first = state.num_computed.at[slots].get(mode="clip") - counts + 1
    return first[:, None] + jnp.arange(span, dtype=jnp.int32)[None]


def verify(
    state: RequestState, slots: jax.Array, counts: jax.Array, sampled: jax.Array
) -> tuple[RequestState, jax.Array]:
    """Keeps the accepted drafts and the token after them. `sampled` is [rows, span], as is the outcome."""
    turns, positions = jnp.arange(sampled.shape[1])[None], sampled_positions(state, slots, counts, sampled.shape[1])
    kept = count_kept(sampled, state.token_ids.at[slots[:, None], positions].get(mode="clip"), counts)
    is_kept = turns < kept[:, None]
    rows = jnp.where(is_kept, slots[:, None], state.num_slots)
    state = state._replace(
        token_ids=state.token_ids.at[rows, positions].set(sampled, mode="drop"),
        num_computed=state.num_computed.at[slots].add(kept - counts, mode="drop"),
    )
    return state, jnp.where(turns < counts[:, None], jnp.where(is_kept, sampled, REJECTED), ABSENT)


def _generate(
    spec: ProgramSpec,
    weights: Weights,
    cache: Cache,
    state: RequestState,
    slots: jax.Array,
    lengths: jax.Array,
    counts: jax.Array,
) -> tuple[Cache, jax.Array]:
    """The history with the draft model's tokens. It draws with the target's noise, so alike models choose alike."""
    assert spec.draft_model is not None
    model = jax.tree.unflatten(spec.draft_model.structure, weights)
    settings, prompt_lens = jax.tree.map(
        lambda by_slot: by_slot.at[slots].get(mode="clip"), (state.sampling, state.prefill_lens)
    )

    def draft(turn: jax.Array, carry: tuple[Cache, jax.Array]) -> tuple[Cache, jax.Array]:
        cache, history = carry
        # The first turn takes two tokens: if all of the last step's drafts stood, it has not seen the last of them.
        query_lens = jnp.where(turn < counts, 1 + (turn == 0), 0)
        metadata = build_metadata(
            query_lens=query_lens,
            num_computed=lengths + turn - query_lens,
            prompt_lens=prompt_lens,
            page_table=state.page_table,
            table_rows=slots,
            num_tokens=2 * len(slots),
            page_size=spec.page_size,
            decode_query_len=2,
            mixed=False,
        )
        metadata = dataclasses.replace(metadata, is_prefilling=jnp.zeros(len(slots), bool))
        token_ids = history.at[slots[metadata.token_reqs], metadata.positions].get(mode="clip")
        cache, hidden = _forward(spec, weights, cache, token_ids, metadata, state.num_slots)
        last = hidden[jnp.maximum(metadata.query_starts[1:] - 1, 0)]
        if spec.platform == "gpu" and len(last) == 1:  # or JAX 0.11 would copy the whole head to float32
            last = jnp.pad(last, ((0, 1), (0, 0)))
        logits = model.logits(last)[: len(slots)]
        tokens = jnp.minimum(sample(logits, settings, lengths + turn, filtered=False)[0], logits.shape[1] - 1)
        rows = jnp.where(turn < counts, slots, state.num_slots)
        return cache, history.at[rows, lengths + turn].set(tokens, mode="drop")

    turns = jnp.arange(spec.decode_query_len - 1, dtype=jnp.int32)
    return lax.scan(
        lambda carry, turn: (draft(turn, carry), None), (cache, state.token_ids), turns, unroll=spec.unroll
    )[0]


def _forward(
    spec: ProgramSpec, weights: Weights, cache: Cache, token_ids: jax.Array, metadata: AttentionMetadata, num_slots: int
) -> tuple[Cache, jax.Array]:
    assert spec.draft_model is not None
    model, own = jax.tree.unflatten(spec.draft_model.structure, weights), Cache(cache.draft_pages, {})
    context = CachedContext(
        model.config, spec.draft_model.groups, own, metadata, metadata.positions, num_slots, spec.unroll
    )
    hidden = model.forward(token_ids, context)
    return cache._replace(draft_pages=context.cache.pages), hidden
