"""The model's program, of which each bucket has one.

It hands its last hidden states over in one shape for all buckets, so that samplers are compiled by row count alone.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ...models.layers.pooler import pool_states
from ..distributed.partitions import BY_DEVICE, BY_REPLICA
from .adapters import LoRAStacks, LoRATables, attach_adapters, like_tables, mask_of
from .bidirectional_context import BidirectionalContext
from .buckets import Bucket
from .cache_groups import Cache
from .cached_context import CachedContext
from .input_batch import InputBatch, prepare_inputs
from .program import like_weights, program
from .request_state import RequestState, gather_slots
from .routed_experts import stack_routed_experts
from .spec import ProgramSpec, Weights


class LastHiddenStates(NamedTuple):
    """A bidirectional model's are those that its pooler takes."""

    hidden: jax.Array  # [max_num_seqs * decode_query_len, hidden] by row: at its last token, and then at its drafts
    slots: jax.Array  # [max_num_seqs] padding's slot where a row gets no token
    num_samples: jax.Array | None  # [max_num_seqs] how many of a row's states are real; None without drafts
    lora_indices: jax.Array | None = None  # [max_num_seqs] by row; None without adapters


class AllHiddenStates(NamedTuple):
    hidden: jax.Array  # [num_scored_tokens, hidden]
    next_token_ids: jax.Array  # [num_scored_tokens]
    tapped: dict[int, jax.Array] | None = None  # [num_input_tokens, hidden] by layer, its input; None: no taps
    lora_indices: jax.Array | None = None  # [num_scored_tokens] None without adapters


def _model_options(spec: ProgramSpec, bucket: Bucket, *taps: Any) -> dict[str, Any]:
    return spec.for_bucket(bucket).compiler_options


@program(
    arrays={"weights": like_weights, "cache": BY_DEVICE, "state": BY_REPLICA, "upload": BY_REPLICA, "lora": BY_DEVICE},
    lora_arrays={"tables": like_tables},
    donate=["cache", "state"],
    returns=(BY_DEVICE, BY_REPLICA, BY_REPLICA, BY_REPLICA, BY_REPLICA),
    compiler_options=_model_options,
)
def run_model(
    spec: ProgramSpec,
    bucket: Bucket,
    taps: tuple[int, ...] = (),  # each choice of layers is a program, so that no other step pays to keep their inputs
    *,
    weights: Weights,
    cache: Cache,
    state: RequestState,
    upload: jax.Array,
    lora: LoRAStacks,  # empty without adapters
    tables: LoRATables | None = None,
) -> tuple[Cache, RequestState, jax.Array | None, LastHiddenStates, AllHiddenStates | None]:
    """The third result is the routed experts, or None in a model without any.

    The last is None in a decode bucket, which has no prompt to score.
    """
    spec = spec.for_bucket(bucket)
    model = spec.model(weights)
    inputs, state = prepare_inputs(state, upload, bucket, spec.page_size, spec.decode_query_len)
    lora_indices = gather_slots(state.lora_indices, inputs.token_slots)
    lora_mask = mask_of(spec, lora_indices)
    if lora_indices is not None and tables is not None:
        attach_adapters(model, lora, tables, lora_indices)
    if model.config.is_bidirectional:
        return cache, state, None, *_run_bidirectional(spec, model, inputs, state, taps, lora_mask)
    context = CachedContext(
        model.config,
        spec.groups,
        cache,
        inputs.metadata,
        positions=inputs.positions,
        num_slots=state.num_slots,
        unroll=spec.unroll,
        backends=dict(spec.backends),
        taps=taps,
        lora_mask=lora_mask,
        cross_metadata=inputs.cross_metadata,
    )
    hidden = model.forward(inputs.token_ids, context)
    last = _last_hidden_states(hidden, inputs, spec.decode_query_len, state)
    states = None
    if bucket.kind == "mixed":
        spare_rows = (0, bucket.num_scored_tokens - bucket.num_input_tokens)
        next_token_ids = jnp.pad(inputs.next_token_ids, spare_rows)
        states = AllHiddenStates(
            jnp.pad(hidden, [spare_rows, (0, 0)]),
            next_token_ids,
            context.tapped or None,
            None if lora_indices is None else jnp.pad(lora_indices, spare_rows),
        )
    routed_experts = stack_routed_experts(model.config, context.routed_experts, bucket.num_input_tokens)
    return context.cache, state, routed_experts, last, states


def _run_bidirectional(
    spec: ProgramSpec,
    model: Any,
    inputs: InputBatch,
    state: RequestState,
    taps: tuple[int, ...],
    lora_mask: jax.Array | None,
) -> tuple[LastHiddenStates, AllHiddenStates]:
    metadata = inputs.metadata
    context = BidirectionalContext(
        model.config,
        spec.groups,
        metadata.seq_lens,
        num_tokens=inputs.num_input_tokens,
        max_seq_len=state.token_ids.shape[1],
        unroll=spec.unroll,
        backends=dict(spec.backends),
        taps=taps,
        lora_mask=lora_mask,
    )
    assert state.first_text_lens is not None and state.num_unpooled is not None
    is_second = inputs.positions >= gather_slots(state.first_text_lens, inputs.token_slots)
    context.token_type_ids = is_second.astype(jnp.int32)
    hidden = model.forward(inputs.token_ids, context)
    padding = (0, state.num_slots - metadata.num_reqs)
    is_pooled = inputs.positions >= gather_slots(state.num_unpooled, inputs.token_slots)
    pooled = jnp.pad(pool_states(model.config.pooler.methods, hidden, metadata, is_pooled), [padding, (0, 0)])
    slots = jnp.pad(inputs.sampling_slots, padding, constant_values=state.num_slots)
    last = LastHiddenStates(pooled, slots, None, gather_slots(state.lora_indices, slots))
    return last, AllHiddenStates(hidden, inputs.next_token_ids, context.tapped or None)


def _last_hidden_states(hidden: jax.Array, inputs: InputBatch, query_len: int, state: RequestState) -> LastHiddenStates:
    metadata = inputs.metadata
    num_slots = state.num_slots
    padding = (0, num_slots - metadata.num_reqs)
    slots = jnp.pad(inputs.sampling_slots, padding, constant_values=num_slots)
    num_samples = jnp.pad(jnp.where(metadata.is_prefilling, 1, jnp.diff(metadata.query_starts)), padding)
    first_tokens = jnp.pad(metadata.query_starts[1:], padding) - num_samples
    tokens = first_tokens[:, None] + jnp.arange(query_len)[None]
    return LastHiddenStates(
        jnp.take(hidden, tokens.ravel(), 0, mode="clip"),
        slots,
        num_samples if query_len > 1 else None,
        gather_slots(state.lora_indices, slots),
    )
