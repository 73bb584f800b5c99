"""The shapes and programs of an engine, settled before anything is allocated."""

import dataclasses
from typing import Any, NamedTuple

import jax

from ..engine.records import Limits
from ..models.config import ModelConfig
from ..models.fields import MAX_POSITIONS
from ..sampling.adjust import RuleTables
from .buckets import Bucket, Dispatcher
from .cache_groups import MAX_RECURRENT_PREFILLS, Cache, CacheGroups
from .input_batch import pack_step
from .options import RunnerOptions
from .programs import ProgramSpec
from .request_state import RequestState
from .rule_tables import blank_rules


class _Defaults(NamedTuple):
    max_num_seqs: int
    max_num_batched_tokens: int
    smallest_bucket: int
    step_overhead: int  # about how many tokens can be computed in the time that the weights take to read


_GPU = _Defaults(256, 8192, 8, 256)  # XLA would pad a smaller bucket's products, at two more launches each
_CPU = _Defaults(128, 512, 1, 32)
_INTERPRETED = _Defaults(4, 64, 1, 32)
_UNLIMITED_MODELS_LEN = 1 << 15


@dataclasses.dataclass(frozen=True)
class Plan:
    shapes: Any  # the model, with shapes in place of weights
    limits: Limits
    dispatcher: Dispatcher
    spec: ProgramSpec
    working_bytes: int = 0  # what the programs need beside their arguments; counted on a GPU only
    is_loaded: bool = False  # the weights were on the device before the engine was
    is_shortened: bool = False  # max_model_len was lowered to what the pool holds

    @property
    def config(self) -> ModelConfig:
        return self.shapes.config

    def new_cache(self, device: jax.Device | None = None) -> Cache:
        return self.spec.groups.new_cache(self.limits.num_pages, self.limits.max_num_seqs, device)

    def new_rules(self, device: jax.Device | None = None) -> RuleTables:
        return blank_rules(self.limits.max_num_seqs, self.config.vocab_size, device)

    def model_arguments(self, bucket: Bucket) -> tuple[Any, ...]:
        """The shapes of the weights, cache, state and upload that `run_model` takes."""
        cache, state = jax.eval_shape(lambda: (self.new_cache(), RequestState.zeros(self.limits)))
        upload = jax.eval_shape(lambda: pack_step(None, bucket, self.limits))
        return jax.tree.leaves(self.shapes), cache, state, upload


def draft_plan(shapes: Any, options: RunnerOptions, groups: CacheGroups, platform: str, most_seqs: int = 0) -> Plan:
    """Everything that doesn't depend on the device's memory. The pool has one block.

    `most_seqs`, unless it is 0, lowers the default of `max_num_seqs`.
    """
    config = shapes.config
    max_model_len = options.max_model_len or config.max_positions or _UNLIMITED_MODELS_LEN
    if max_model_len > (most := config.max_positions or MAX_POSITIONS):
        raise ValueError(f"max_model_len={max_model_len} is above this model's {most} positions")
    spec = ProgramSpec(
        structure=jax.tree.structure(shapes),
        groups=groups,
        page_size=options.block_size,
        platform=platform,
        decode_query_len=1,
        max_logprobs=min(options.max_logprobs, config.vocab_size),
        processed_logprobs=options.logprobs_mode == "processed_logprobs",
        unroll=options.enforce_eager or platform == "gpu",
    )
    defaults = _INTERPRETED if groups.is_interpreted else _CPU if platform == "cpu" else _GPU
    default_tokens = max(defaults.max_num_batched_tokens, options.max_num_seqs or 0)
    max_tokens = options.max_num_batched_tokens or max(options.token_buckets or [default_tokens])
    limits = Limits(
        max_model_len=max_model_len,
        max_num_seqs=options.max_num_seqs or min(defaults.max_num_seqs, max_tokens, most_seqs or max_tokens),
        max_num_batched_tokens=max_tokens,
        page_size=options.block_size,
        num_blocks=1 if groups.windows else 0,
        max_logprobs=options.max_logprobs,
        windows=groups.windows,
        is_recurrent=groups.is_recurrent,
        max_num_prefills=MAX_RECURRENT_PREFILLS if groups.is_recurrent else None,
    )
    dispatcher = Dispatcher(
        max_num_seqs=limits.max_num_seqs,
        max_num_batched_tokens=max_tokens,
        token_buckets=options.token_buckets,
        decode_query_len=spec.decode_query_len,
        eager=options.enforce_eager,
        smallest_default=defaults.smallest_bucket,
        step_overhead=defaults.step_overhead,
    )
    return Plan(shapes, limits, dispatcher, spec)
