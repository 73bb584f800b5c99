"""The functions that are compiled: the model per bucket, and sampling and scoring per row count.

The model hands its last hidden states over in one shape for all buckets, so the programs number the sum of the two
ladders rather than their product. The host picks among them; none holds a branch on data.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..engine.records import Sampler
from ..sampling.adjust import RuleTables, adjust
from ..sampling.logprobs import Scores, score, score_hidden
from ..sampling.sample import greedy, sample
from .buckets import Bucket
from .cache_groups import Cache, CachedContext, CacheGroups
from .input_batch import begin_step
from .request_state import RequestState, admit
from .rule_tables import set_rules

type Weights = list[jax.Array]  # the model's leaves: a flat list is the quickest for JAX to pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProgramSpec:
    """What the programs depend on, beside their buckets and the shapes of their arguments."""

    structure: Any  # the model's tree definition
    groups: CacheGroups
    page_size: int
    platform: str  # "gpu" or "cpu"
    decode_query_len: int
    max_logprobs: int
    processed_logprobs: bool
    # A scan compiles faster, and on a CPU runs faster too. On a GPU it would split the step's CUDA graph.
    unroll: bool
    uses_cublas: bool = True  # on a GPU; False leaves the products to XLA's autotuner

    def model(self, weights: Weights) -> Any:
        return jax.tree.unflatten(self.structure, weights)

    @property
    def compiler_options(self) -> dict[str, Any]:
        if self.platform != "gpu":
            return {"xla_cpu_prefer_vector_width": 512}
        # With the cache filling the card, XLA would recompute values in every layer to save memory that it can't save.
        options: dict[str, Any] = {"xla_disable_hlo_passes": "rematerialization"}
        if self.uses_cublas:
            # XLA's own products have a layer's offset in the stack built in, so it would compile and tune every one.
            # The second option lets cuBLAS read a layer where it lies.
            options |= {"xla_gpu_enable_triton_gemm": False, "xla_gpu_enable_dynamic_slice_fusion": True}
        return options


class LastStates(NamedTuple):
    hidden: jax.Array  # [max_num_seqs, hidden] by row, at its last token
    slots: jax.Array  # [max_num_seqs] padding's slot where a row gets no token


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
    hidden = model.forward(inputs.token_ids, context)
    spare_rows = (0, state.num_slots - bucket.num_reqs)
    last = LastStates(
        hidden=jnp.take(hidden, jnp.pad(jnp.maximum(metadata.query_starts[1:] - 1, 0), spare_rows), 0, mode="clip"),
        slots=jnp.pad(inputs.sampling_slots, spare_rows, constant_values=state.num_slots),
    )
    states = AllStates(hidden, inputs.next_token_ids, context.tapped or None) if bucket.kind == "mixed" else None
    return context.cache, state, last, states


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
    rules: RuleTables | None = None,  # by slot; None promises that no row has adjustments
) -> tuple[RequestState, jax.Array, jax.Array]:
    """Adds a token to the history of each row that gets one. Returns [rows] tokens, [rows, vocab] logits to score."""
    logits, slots = spec.model(weights).logits(last.hidden[:rows]), last.slots[:rows]
    positions, settings = jax.tree.map(
        lambda by_slot: by_slot.at[slots].get(mode="clip"), (state.num_computed, state.sampling)
    )
    processed = logits
    if rules is not None:
        rules, history = jax.tree.map(lambda by_slot: by_slot.at[slots].get(mode="clip"), (rules, state.token_ids))
        processed = adjust(logits, state.adjustments_of(slots), rules, history, positions)
    if sampler is Sampler.GREEDY:
        tokens = greedy(processed)
    else:
        tokens, processed = sample(processed, settings, positions, filtered=sampler is Sampler.FILTERED)
    state = state._replace(token_ids=state.token_ids.at[slots, positions].set(tokens, mode="drop"))
    return state, tokens, processed if spec.processed_logprobs else logits


def sample_adjusted_tokens(
    spec: ProgramSpec,
    rows: int,
    sampler: Sampler,
    weights: Weights,
    state: RequestState,
    last: LastStates,
    rules: RuleTables,
) -> tuple[RequestState, jax.Array, jax.Array]:
    return sample_tokens(spec, rows, sampler, weights, state, last, rules)


def score_tokens(spec: ProgramSpec, rows: int, logits: jax.Array, tokens: jax.Array) -> Scores:
    return score(logits, tokens, spec.max_logprobs)


def score_prompts(spec: ProgramSpec, bucket: Bucket, weights: Weights, states: AllStates) -> Scores:
    return score_hidden(states.hidden, states.next_token_ids, spec.model(weights).logits, spec.max_logprobs)


def admit_requests(spec: ProgramSpec, state: RequestState, upload: jax.Array) -> RequestState:
    return admit(state, upload)


def admit_rules(spec: ProgramSpec, tables: RuleTables, slot: jax.Array, rows: tuple[jax.Array, ...]) -> RuleTables:
    return set_rules(tables, slot, rows)


_DONATED: dict[Callable[..., Any], tuple[str, ...]] = {
    run_model: ("cache", "state"),
    run_tapped_model: ("cache", "state"),
    admit_rules: ("tables",),
    sample_adjusted_tokens: ("state",),
    sample_tokens: ("state",),
    admit_requests: ("state",),
}


# Engines of the same shape share programs, so building one again in a notebook compiles nothing.
@functools.lru_cache(maxsize=256)
def jitted(function: Callable[..., Any], spec: ProgramSpec, *static: Any) -> Any:
    """One of the functions above, with its leading arguments fixed."""
    return jax.jit(
        functools.partial(function, spec, *static),
        donate_argnames=_DONATED.get(function, ()),
        compiler_options=spec.compiler_options,
    )
