"""The functions that are compiled: the model per bucket, and sampling and scoring per row count.

The model hands its last hidden states over in one shape for all buckets, so the programs number the sum of the two
ladders rather than their product. The host picks among them; none holds a branch on data.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..engine.records import Sampler
from ..sampling.adjust import RuleTables, adjust
from ..sampling.logprobs import Scores, gpu_rows_at_once, score, score_hidden, score_hidden_on_gpu
from ..sampling.sample import greedy, sample
from .adapter_stacks import attach_adapters
from .buckets import Bucket
from .cache_groups import Cache, CachedContext
from .drafter import sampled_positions, verify
from .input_batch import InputBatch, begin_step
from .request_state import RequestState, admit
from .rule_tables import set_rules
from .spec import ProgramSpec, Weights


class LastStates(NamedTuple):
    hidden: jax.Array  # [max_num_seqs * decode_query_len, hidden] by row: at its last token, and then at its drafts
    slots: jax.Array  # [max_num_seqs] padding's slot where a row gets no token
    counts: jax.Array | None  # [max_num_seqs] how many of a row's states are real; None without drafts


class AllStates(NamedTuple):
    hidden: jax.Array  # [num_input_tokens, hidden]
    next_token_ids: jax.Array  # [num_input_tokens]
    tapped: dict[int, jax.Array] | None = None  # [num_input_tokens, hidden] by layer, its input; None: no taps


def run_model(
    spec: ProgramSpec,
    bucket: Bucket,
    weights: Weights,
    cache: Cache,
    state: RequestState,
    upload: jax.Array,
    taps: tuple[int, ...] = (),
) -> tuple[Cache, RequestState, LastStates, AllStates | None]:
    """The last result is None in a decode bucket, which has no prompt to score."""
    model = spec.model(weights)
    inputs, state = begin_step(state, upload, bucket, spec.page_size, spec.decode_query_len)
    metadata = inputs.metadata
    context = CachedContext(model.config, spec.groups, cache, metadata, inputs.positions, state.num_slots, spec.unroll)
    context.taps = taps
    if cache.adapters is not None and state.adapter_slots is not None:
        attach_adapters(model, cache.adapters)
        chosen = state.adapter_slots.at[inputs.token_slots].get(mode="clip")
        context.token_adapters = jax.nn.one_hot(chosen, spec.num_adapter_slots, dtype=bool)
    hidden = model.forward(inputs.token_ids, context)
    last = _last_states(hidden, inputs, spec.decode_query_len, state.num_slots)
    states = AllStates(hidden, inputs.next_token_ids, context.tapped or None) if bucket.kind == "mixed" else None
    return context.cache, state, last, states


def _last_states(hidden: jax.Array, inputs: InputBatch, span: int, num_slots: int) -> LastStates:
    metadata, spare_rows = inputs.metadata, (0, num_slots - inputs.metadata.num_reqs)
    slots = jnp.pad(inputs.sampling_slots, spare_rows, constant_values=num_slots)
    counts = jnp.pad(jnp.where(metadata.is_prefilling, 1, jnp.diff(metadata.query_starts)), spare_rows)
    tokens = (jnp.pad(metadata.query_starts[1:], spare_rows) - counts)[:, None] + jnp.arange(span)[None]
    return LastStates(jnp.take(hidden, tokens.ravel(), 0, mode="clip"), slots, counts if span > 1 else None)


def run_tapped_model(
    spec: ProgramSpec,
    bucket: Bucket,
    taps: tuple[int, ...],
    weights: Weights,
    cache: Cache,
    state: RequestState,
    upload: jax.Array,
) -> tuple[Cache, RequestState, LastStates, AllStates | None]:
    """A program of its own for each choice of layers, so that no other step pays for keeping their states."""
    return run_model(spec, bucket, weights, cache, state, upload, taps)


def sample_tokens(
    spec: ProgramSpec,
    rows: int,
    sampler: Sampler,
    weights: Weights,
    state: RequestState,
    last: LastStates,
    adjusting: tuple[RuleTables, jax.Array] | None = None,  # None promises that no row has adjustments or a grammar
) -> tuple[RequestState, jax.Array, jax.Array]:
    """Adds to the history of each row that gets tokens. Returns [rows * decode_query_len] tokens, and their logits."""
    span = spec.decode_query_len
    logits = spec.model(weights).logits(last.hidden[: rows * span])
    slots = jnp.repeat(last.slots[:rows], span).astype(jnp.uint32)  # signed indices would take a launch to wrap
    positions, settings = jax.tree.map(
        lambda by_slot: by_slot.at[slots].get(mode="clip"), (state.num_computed, state.sampling)
    )
    if last.counts is not None:
        positions = sampled_positions(state, last.slots[:rows], last.counts[:rows], span).ravel()
    processed = logits
    if adjusting is not None:
        rules, masks = adjusting
        rules, history = jax.tree.map(lambda by_slot: by_slot.at[slots].get(mode="clip"), (rules, state.token_ids))
        processed = adjust(logits, state.adjustments_of(slots), rules, masks, history, positions)
    if sampler is Sampler.GREEDY:
        tokens = greedy(processed)
    else:
        tokens, processed = sample(processed, settings, positions, filtered=sampler is Sampler.FILTERED)
    if last.counts is None:
        state = state._replace(token_ids=state.token_ids.at[slots, positions].set(tokens, mode="drop"))
    else:
        state, tokens = verify(state, last.slots[:rows], last.counts[:rows], tokens.reshape(rows, span))
    return state, tokens.ravel(), processed if spec.processed_logprobs else logits


def sample_adjusted_tokens(
    spec: ProgramSpec,
    rows: int,
    sampler: Sampler,
    weights: Weights,
    state: RequestState,
    last: LastStates,
    rules: RuleTables,  # by slot
    masks: jax.Array,  # [rows * decode_query_len, words]
) -> tuple[RequestState, jax.Array, jax.Array]:
    return sample_tokens(spec, rows, sampler, weights, state, last, (rules, masks))


def score_tokens(spec: ProgramSpec, rows: int, logits: jax.Array, tokens: jax.Array) -> Scores:
    return score(logits, tokens, spec.max_logprobs)


def score_prompts(spec: ProgramSpec, bucket: Bucket, weights: Weights, states: AllStates) -> Scores:
    model = spec.model(weights)
    arguments = states.hidden, states.next_token_ids, model.logits, spec.max_logprobs
    if spec.platform != "gpu":
        return score_hidden(*arguments)
    return score_hidden_on_gpu(*arguments, gpu_rows_at_once(model.config.vocab_size, weights))


def admit_requests(spec: ProgramSpec, state: RequestState, upload: jax.Array) -> RequestState:
    return admit(state, upload, spec.page_size)


def admit_rules(spec: ProgramSpec, tables: RuleTables, slot: jax.Array, rows: tuple[jax.Array, ...]) -> RuleTables:
    return set_rules(tables, slot, rows)
