"""Puts a model, a runner and the engine's loop together."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import os
import types
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax

from ..attention import AttentionConfig
from ..compilation.threads import compiler_threads
from ..config.engine import DEFAULT_UTILIZATION, EngineConfig
from ..engine.core import EngineCore
from ..engine.inputs.audio import AudioInputs
from ..engine.inputs.input_processor import InputProcessor
from ..engine.inputs.model_inputs import ModelInputs, TokenTypeInputs
from ..engine.inputs.prompt_reader import PooledText
from ..engine.llm_engine import EngineModelConfig
from ..engine.lockstep import Lockstep
from ..engine.pooling.named_prompts import NamedPrompts
from ..engine.pooling.prompt_values import HiddenShape
from ..engine.pooling.requests import PoolingProcessor, PoolingShape
from ..engine.scheduler.router import ReplicaRouter
from ..engine.scheduler.scheduler import Scheduler
from ..models import Family, Model, ModelConfig
from ..models.checkpoint.generation import sampling_defaults
from ..models.loading.updates import compile_updates
from ..models.sharding.shards import Shards
from ..runner.compiled_programs import CompiledPrograms, programs_for
from ..runner.device.startup import open_device
from ..runner.distributed import peers
from ..runner.distributed.placement import Placement, engine_jax_config, place
from ..runner.kernel_backends import tried_attention, tried_backend
from ..runner.lora.library import AdapterLibrary, while_unchanged
from ..runner.lora.trained import AdapterPacker
from ..runner.memory.device_state import DeviceState
from ..runner.memory.sizing import fit_to_memory, reserve_budget
from ..runner.memory.weight_store import WeightStore
from ..runner.memory.work_space import total_bytes
from ..runner.model_runner import ModelRunner
from ..runner.model_states import model_state_for
from ..runner.plan import RunnerPlan, unsized_plan
from ..runner.programs import all_programs, first_programs
from ..runner.spec_decode.draft_model import DRAFT_QUERY_LEN
from ..runner.step.model_outputs import routing_shape
from ..utils import checks, interrupts
from .sources import ModelSource, open_draft_model, open_model

logger = logging.getLogger("jax_runner")

_LEAST_BYTES_TO_OVERLAP = 64 << 20  # smaller weights load at once, so their programs wait until they are needed


@dataclasses.dataclass(frozen=True, kw_only=True)
class Engine:
    """The parts that a client needs. `LLM`, the command line and the diagnostics each start one."""

    input_processor: InputProcessor
    pooling_processor: PoolingProcessor
    core: EngineCore
    runner: ModelRunner
    model_config: EngineModelConfig
    family: Family | None  # None for a model that no checkpoint names
    generation_config: Mapping[str, Any]
    pack_adapter: AdapterPacker | None  # None: adapters are off

    @functools.cached_property
    def hidden_shape(self) -> HiddenShape:
        plan = self.runner.plan

        @functools.cache
        def gives_inner_layers() -> bool:
            with interrupts.held(), engine_jax_config():  # a user's model is traced to find out
                return plan.shapes.uses_layer_loop()

        return HiddenShape(len(plan.config.layers), plan.config.hidden_size, gives_inner_layers)

    @functools.cached_property
    def sampling_defaults(self) -> dict[str, Any]:
        """The checkpoint's settings for `SamplingParams`. They are read once, since that may warn."""
        config = self.model_config
        return sampling_defaults(self.generation_config, config.vocab_size, config.is_encoder_decoder)

    @property
    def summary(self) -> str:
        plan = self.runner.plan
        name = plan.config.architecture or type(plan.shapes).__name__
        device = self.runner.placement.device
        return f"{name}, {plan.config.dtype}, max_model_len={plan.limits.max_model_len}, on {device.device_kind}"

    def warmup(self, progress: bool) -> None:
        """Compiles every program that this configuration can use."""
        self.runner.placement.barrier("warmup")
        self.core.warmup(progress)
        with interrupts.held(), engine_jax_config():
            compile_updates(self.runner.device_state.weights.layout, self.family)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.core.close()


@interrupts.held()
def start_engine(model: str | os.PathLike[str] | Model, **arguments: Any) -> Engine:
    """Builds an engine from `LLM`'s arguments."""
    options = EngineConfig.from_arguments(arguments)
    checks.instance("model", model, str | os.PathLike | Model, "a Hub name, a folder or a jax_runner.models.Model")
    device = _start_device(options)
    placement = place(device, options)
    source = open_model(model, options, device)
    if options.enable_return_routed_experts and routing_shape(source.shapes.config) is None:
        raise ValueError("enable_return_routed_experts=True needs a model with experts, and this one has none")
    draft = open_draft_model(source, options, device)
    interrupts.deliver()
    if placement.has_peers:
        _check_peers([source] if draft is None else [source, draft], options)
    runner = _start_runner(source, draft, options, placement)
    input_processor = _start_input_processor(source, runner, options)
    return Engine(
        input_processor=input_processor,
        pooling_processor=PoolingProcessor(input_processor, _pooling_shape(runner.plan.config)),
        core=_start_core(runner, options),
        runner=runner,
        model_config=_describe_model(model, runner.plan, options),
        family=source.family,
        generation_config=source.generation_config,
        pack_adapter=AdapterPacker(runner.plan.lora_layout, placement) if options.enable_lora else None,
    )


def _describe_model(model: Any, plan: RunnerPlan, options: EngineConfig) -> EngineModelConfig:
    config = plan.config
    tasks = ["generate"] if config.generates else []
    tasks += plan.model_state.tasks
    if (pooling := _pooling_shape(config)) is not None:
        tasks.append(pooling.task)
    return EngineModelConfig(
        model=config.architecture or type(model).__name__ if isinstance(model, Model) else os.fspath(model),
        dtype=config.dtype,
        max_model_len=plan.limits.max_model_len,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_logprobs=plan.limits.max_logprobs,
        supported_tasks=tuple(tasks),
        seed=options.seed or 0,
        revision=options.revision,
        hf_config=None if config.origin is None else types.SimpleNamespace(**config.origin.text_config),
    )


def _pooling_shape(config: ModelConfig) -> PoolingShape | None:
    if (pooler := config.pooler) is None:
        return None
    task = "embed" if pooler.num_labels is None else "classify"
    prompts = NamedPrompts(
        texts=dict(pooler.prompts),
        default_name=pooler.default_prompt_name,
        are_pooled=pooler.include_prompt,
        needs_chat_template=pooler.needs_chat_template,
    )
    return PoolingShape(
        task=task,
        size=pooler.output_size(config.hidden_size),
        use_activation=pooler.use_activation,
        prompts=prompts,
        padding_id=pooler.padding_id,
        truncate_dim=pooler.truncate_dim,
        similarity=pooler.similarity,
        normalizes_tokens=pooler.normalizes_tokens,
        first_module=pooler.layers[0].folder if pooler.layers else None,
    )


def _start_device(options: EngineConfig) -> jax.Device:
    fraction = options.gpu_memory_utilization or DEFAULT_UTILIZATION
    if options.has_cache_size:  # what the engine needs is known only once JAX runs, so the fraction is just a limit
        return open_device(max(fraction, DEFAULT_UTILIZATION), preallocate=False)
    return open_device(fraction)


def _check_peers(sources: Sequence[ModelSource], options: EngineConfig) -> None:
    models = [(source.shapes.config, source.fingerprint(), sorted(source.eos_ids)) for source in sources]
    digest = hashlib.sha256(repr((models, options.shared_by_hosts())).encode()).hexdigest()
    if len(set(peers.exchange(digest))) > 1:
        raise ValueError("the processes were given different models or arguments; every one must build the same LLM")


@engine_jax_config()
def _start_runner(
    source: ModelSource, draft: ModelSource | None, options: EngineConfig, placement: Placement
) -> ModelRunner:
    def load(source: ModelSource, shards: Shards) -> WeightStore:
        layout = placement.layout(shards)
        return WeightStore(source.load(layout), layout, is_shared=source.is_in_memory)

    def choose_backend(layer: AttentionConfig) -> AttentionConfig:
        query_lens = {1 + options.speculation.num_drafts}
        if draft is not None:
            query_lens.add(DRAFT_QUERY_LEN)
        query_lens = model_state_for(source.shapes.config).trial_query_lens(layer, query_lens)
        return tried_attention(layer, options.attention_backend, placement.device, query_lens)

    reserve_budget(options, placement)
    unsized = unsized_plan(
        source.shapes,
        options,
        choose_backend,
        placement.device.platform,
        choose_kernels=lambda shape: tried_backend(shape, options.attention_backend, placement.device),
        family=source.family,
        draft_shapes=None if draft is None else draft.shapes,
        mesh=placement.mesh,
    )
    unsized = dataclasses.replace(unsized, is_loaded=source.is_loaded(placement.layout(unsized.shards)))
    # Another engine's autotuners would make the GPU's free memory, and so the pool's size, a matter of timing.
    with compiler_threads.paused() if placement.device.platform == "gpu" else contextlib.nullcontext():
        plan = fit_to_memory(unsized, options, placement)
    programs = programs_for(plan, placement)
    try:
        _compile_ahead(programs, plan)
        draft_weights = None if draft is None or plan.draft_shards is None else load(draft, plan.draft_shards)
        device_state = DeviceState(plan, load(source, plan.shards), draft_weights, placement)
    except BaseException:
        programs.stop()
        raise
    return ModelRunner(plan, device_state, placement, programs)


def _compile_ahead(programs: CompiledPrograms, plan: RunnerPlan) -> None:
    """Starts to compile while the weights load. A CPU needs its cores for steps, so it compiles only a few."""
    if total_bytes(plan.weights) < _LEAST_BYTES_TO_OVERLAP:
        return
    if plan.spec.platform == "cpu":
        programs.hurry(first_programs(plan))
    else:
        programs.start(all_programs(plan))


def _start_core(runner: ModelRunner, options: EngineConfig) -> EngineCore:
    limits = runner.limits
    if options.enable_prefix_caching and limits.is_recurrent and not limits.num_snapshots:
        logger.warning(
            "prefix caching is off, because no memory is spare for snapshots of the recurrent state; "
            "give the cache more, or lower max_num_seqs or max_model_len"
        )
    long_threshold = runner.plan.config.long_threshold
    schedulers = [
        Scheduler(limits, options.enable_prefix_caching, long_threshold, runner.dispatcher.token_budget)
        for _ in range(limits.num_replicas)
    ]
    return EngineCore(
        runner,
        ReplicaRouter(schedulers, limits),
        options.async_scheduling,
        trace_annotation=jax.profiler.TraceAnnotation,
        lockstep=Lockstep(peers.exchange) if runner.placement.has_peers else None,
    )


def _start_input_processor(source: ModelSource, runner: ModelRunner, options: EngineConfig) -> InputProcessor:
    plan = runner.plan
    library = None
    if options.enable_lora and source.family is not None:
        store = runner.device_state.weights
        base_files = while_unchanged(source.weight_files or list, lambda: store.leaves, plan.lora_layout)
        library = AdapterLibrary(plan.lora_layout, source.family, options.max_loras, base_files)
    config = plan.config
    pooled_text = None
    if (pooler := config.pooler) is not None:
        pooled_text = PooledText(options.max_model_len or pooler.max_seq_len, pooler.lowercases)
    return InputProcessor(
        tokenizer=source.tokenizer,
        vocab_size=plan.config.vocab_size,
        eos_ids=source.eos_ids,
        max_model_len=plan.limits.max_model_len,
        max_logprobs=plan.limits.max_logprobs,
        seed=options.seed or 0,
        length_note=", which is all that the KV cache can hold" if plan.is_shortened else "",
        read_adapter=library,
        routing_shape=routing_shape(plan.config),
        always_reports_routing=options.enable_return_routed_experts,
        follows_priority=options.scheduling_policy == "priority",
        generates=config.generates,
        pooled_text=pooled_text,
        model_inputs=_model_inputs(plan),
    )


def _model_inputs(plan: RunnerPlan) -> ModelInputs:
    if (audio_input := plan.model_state.audio_input()) is not None:
        return AudioInputs(*audio_input)
    return TokenTypeInputs() if plan.config.num_token_types > 1 else ModelInputs()
