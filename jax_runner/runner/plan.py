"""The shapes and programs of an engine, settled before anything is allocated."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, PartitionSpec

from ..attention import AttentionConfig
from ..engine.records import IDLE, Limits
from ..models import Family, ModelConfig
from ..models.adapters import adapted_pieces
from ..models.fields import MAX_POSITIONS
from ..models.layers import LowRank
from ..models.layout import Piece
from ..models.mesh_layout import partition
from ..models.shards import Shards, shard
from ..sampling.adjust import RuleTables
from .adapter_stacks import blank_stacks, slot_shapes
from .buckets import Bucket, Dispatcher
from .cache_groups import MAX_RECURRENT_PREFILLS, Cache, CacheGroups
from .input_batch import pack_step
from .options import RunnerOptions
from .request_state import RequestState
from .rule_tables import blank_rules
from .spec import DraftModelSpec, ProgramSpec

type BackendChoice = Callable[[AttentionConfig], AttentionConfig]


class _Defaults(NamedTuple):
    max_num_seqs: int
    max_num_batched_tokens: int
    smallest_bucket: int
    step_overhead: int  # about how many tokens can be computed in the time that the weights take to read


_GPU = _Defaults(256, 8192, 8, 256)  # XLA would pad a smaller bucket's products, at two more launches each
_CPU = _Defaults(128, 512, 1, 32)
_INTERPRETED = _Defaults(4, 64, 1, 32)
_UNLIMITED_MODELS_LEN = 1 << 15


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """All shapes and sizes are those of one device."""

    shards: Shards
    draft_shards: Shards | None  # None without a draft model
    adapted_pieces: list[Piece]  # the checkpoint's weights that an adapter may add to
    adapter_shapes: dict[str, LowRank]  # of one slot
    spec: ProgramSpec
    limits: Limits
    dispatcher: Dispatcher
    working_bytes: int = 0  # what the programs need beside their arguments; counted on a GPU only
    is_loaded: bool = False  # the weights were on the device before the engine was
    is_shortened: bool = False  # max_model_len was lowered to what the pool holds

    @property
    def shapes(self) -> Any:
        """The whole model, with shapes in place of weights."""
        return self.shards.whole

    @property
    def config(self) -> ModelConfig:
        return self.shapes.config

    @property
    def weights(self) -> list[Any]:
        return jax.tree.leaves(self.shards.local)

    @property
    def draft_weights(self) -> list[Any]:
        return [] if self.draft_shards is None else jax.tree.leaves(self.draft_shards.local)

    @property
    def cache(self) -> Cache:
        def new_cache() -> Cache:
            sizes, drafter = (self.limits.num_pages, self.limits.max_num_seqs), self.spec.draft_model
            return self.spec.groups.new_cache(*sizes)._replace(
                draft_pages=None if drafter is None else drafter.groups.new_cache(*sizes).pages,
                adapters=blank_stacks(self.adapter_shapes, self.limits.num_adapter_slots) or None,
            )

        return jax.eval_shape(new_cache)

    @property
    def state(self) -> RequestState:
        return jax.eval_shape(lambda: RequestState.zeros(self.limits))

    @property
    def rules(self) -> RuleTables:
        return jax.eval_shape(lambda: blank_rules(self.limits.max_num_seqs, self.config.vocab_size))

    def model_arguments(self, bucket: Bucket) -> tuple[Any, ...]:
        """The weights, cache, state and upload that `run_model` takes."""
        return self.weights, self.cache, self.state, jax.eval_shape(lambda: pack_step(IDLE, bucket, self.limits))


def sketch_plan(
    shapes: Any,
    options: RunnerOptions,
    choose_backend: BackendChoice,
    platform: str,
    *,
    family: Family | None = None,
    draft_shapes: Any = None,
    mesh: Mesh | None = None,
) -> Plan:
    """Everything that doesn't depend on the device's memory. The pool has one block."""
    config, speculation = shapes.config, options.speculation
    shards, groups = _split(shapes, options, choose_backend)
    if speculation.num_drafts and groups.is_recurrent:
        raise ValueError("speculative_config doesn't work with recurrent layers, whose state can't take a draft back")
    draft_shards, draft_model = None, None
    if draft_shapes is not None:
        draft_shards, draft_model = _plan_draft_model(draft_shapes, groups.windows, options, choose_backend)
    if mesh is not None and any(one.interpret and one.backend == "mosaic" for one in groups.attending.values()):
        raise ValueError("attention_backend='mosaic' can't be interpreted on several devices; use 'triton' or 'xla'")
    spec = ProgramSpec(
        structure=jax.tree.structure(shards.local),
        partitions=_partitions(shards),
        groups=groups,
        mesh=mesh,
        page_size=options.block_size * groups.context_size,
        platform=platform,
        decode_query_len=1 + speculation.num_drafts,
        ngram_sizes=speculation.ngram_sizes,
        draft_model=draft_model,
        num_adapter_slots=options.max_loras * options.enable_lora,
        max_logprobs=min(options.max_logprobs, config.vocab_size),
        processed_logprobs=options.logprobs_mode == "processed_logprobs",
        unroll=options.enforce_eager or platform == "gpu",
        captures_collectives=options.capture_collectives,
    )
    pieces = adapted_pieces(shapes, family) if options.enable_lora else []
    limits, dispatcher = choose_limits(config, spec, options)
    return Plan(
        shards=shards,
        draft_shards=draft_shards,
        adapted_pieces=pieces,
        adapter_shapes=slot_shapes(shards, pieces, options.max_lora_rank),
        spec=spec,
        limits=limits,
        dispatcher=dispatcher,
    )


def choose_limits(
    config: ModelConfig, spec: ProgramSpec, options: RunnerOptions, most_seqs: int = 0
) -> tuple[Limits, Dispatcher]:
    """`most_seqs`, unless it is 0, lowers the default of `max_num_seqs`."""
    max_model_len = options.max_model_len or config.max_positions or _UNLIMITED_MODELS_LEN
    if max_model_len > (most := config.max_positions or MAX_POSITIONS):
        raise ValueError(f"max_model_len={max_model_len} is above this model's {most} positions")
    groups, span = spec.groups, spec.decode_query_len
    defaults = _INTERPRETED if groups.is_interpreted else _CPU if spec.platform == "cpu" else _GPU
    default_tokens = max(defaults.max_num_batched_tokens, (options.max_num_seqs or 0) * span)
    max_tokens = options.max_num_batched_tokens or max(options.token_buckets or [default_tokens])
    limits = Limits(
        max_model_len=max_model_len,
        max_num_seqs=options.max_num_seqs or min(defaults.max_num_seqs, max_tokens // span, most_seqs or max_tokens),
        max_num_batched_tokens=max_tokens,
        page_size=spec.page_size,
        num_blocks=1 if groups.windows else 0,
        max_logprobs=options.max_logprobs,
        windows=groups.windows,
        is_recurrent=groups.is_recurrent,
        max_num_prefills=MAX_RECURRENT_PREFILLS if groups.is_recurrent else None,
        num_drafts=span - 1,
        num_adapter_slots=spec.num_adapter_slots,
        num_replicas=options.data_parallel_size,
    )
    dispatcher = Dispatcher(
        max_num_seqs=limits.max_num_seqs,
        max_num_batched_tokens=max_tokens,
        token_buckets=options.token_buckets,
        decode_query_len=span,
        eager=options.enforce_eager,
        smallest_default=defaults.smallest_bucket,
        step_overhead=defaults.step_overhead,
    )
    return limits, dispatcher


def _split(shapes: Any, options: RunnerOptions, choose_backend: BackendChoice) -> tuple[Shards, CacheGroups]:
    count, context_size = options.tensor_parallel_size, options.decode_context_parallel_size
    shards = shard(shapes, count)
    kv_heads = [layer.num_kv_heads for layer in shapes.config.groups if isinstance(layer, AttentionConfig)]
    if (copies := max(1, count // min(kv_heads, default=count))) % context_size:
        raise ValueError(
            f"decode_context_parallel_size={context_size} must divide the number of devices that hold the same KV "
            f"heads, which is {copies} with tensor_parallel_size={count}"
        )
    return shards, CacheGroups.of(shards.local.config, options.block_size, choose_backend, context_size)


def _plan_draft_model(
    shapes: Any, windows: tuple[int | None, ...], options: RunnerOptions, choose_backend: BackendChoice
) -> tuple[Shards, DraftModelSpec]:
    """It has a pool of its own, under the page ids of the target's table that keeps the most."""
    table, step = (
        windows.index(None if None in windows else max(filter(None, windows))),
        options.decode_context_parallel_size,
    )
    shards = groups = None
    with contextlib.suppress(ValueError):
        shards, groups = _split(shapes, options, choose_backend)
    if shards is None or groups is None:  # it can't be split like the target, so every device has all of it
        shards, groups = shard(shapes, 1), CacheGroups.of(shapes.config, options.block_size * step, choose_backend)
    if groups.is_recurrent:
        raise ValueError("a draft model can't have recurrent layers, whose state can't take a draft back")
    if (kept := windows[table]) is not None:  # it starts a token further back, and must not read pages that are gone
        most = max(1, (kept - step) // groups.context_size)
        configs = [
            dataclasses.replace(one, sliding_window=min(one.sliding_window or most, most))
            for one in groups.attending.values()
        ]
        groups = dataclasses.replace(groups, configs=tuple(configs))
    groups = dataclasses.replace(groups, borrowed_table=table)
    return shards, DraftModelSpec(
        structure=jax.tree.structure(shards.local), partitions=_partitions(shards), groups=groups
    )


def _partitions(shards: Shards) -> tuple[PartitionSpec, ...]:
    return tuple(map(partition, (leaf.ndim for leaf in jax.tree.leaves(shards.local)), shards.splits))
