"""Generators that compile for an absent GPU. `for_absent_gpu` runs each in a process of its own."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_runner.config.engine import EngineConfig
from jax_runner.diagnostics.inspect.absent_gpu import compile_for
from jax_runner.diagnostics.inspect.cards import COMPILING_ONLY
from jax_runner.diagnostics.inspect.compiler_report import GridReader
from jax_runner.diagnostics.inspect.inspection import plan_for
from jax_runner.diagnostics.inspect.sampler_report import SamplerProgram, report_on_samplers, sampler_programs
from jax_runner.engine.records import SamplerKind
from jax_runner.models.loading.weights import abstract_model
from jax_runner.models.registry import resolve_model
from jax_runner.runner.distributed.partitions import BY_REPLICA
from jax_runner.runner.forward import run_model
from jax_runner.runner.step.cache_groups import CacheGroups
from jax_runner.runner.step.program import jitted, program
from jax_runner.runner.step.sampler import prompt_logprobs, sample_tokens, token_logprobs
from jax_runner.utils.isolation import isolated
from tests.support.shapes import SHAPES


def for_absent_gpu(generator, *arguments):
    return list(isolated(f"{__name__}:{generator.__name__}", *arguments, variables=COMPILING_ONLY))


def sampling_programs():
    """Yields the HLO of those that follow a model program."""
    family, config = resolve_model(SHAPES["tiny"], "auto", on_gpu=True)
    plan = plan_for("h100", abstract_model(config, family), EngineConfig())
    bucket = plan.dispatcher.dispatch([512], has_prefill=True).bucket
    weights, cache, state, upload, lora = plan.model_arguments(bucket)
    traced = dataclasses.replace(plan.spec, groups=CacheGroups.of(config, 16, lambda layer: layer))
    *_, last, states = jax.eval_shape(run_model.bind(traced, bucket), weights, cache, state, upload, lora)
    sampler = compile_for("h100", jitted(sample_tokens, plan.spec, 32, SamplerKind.FILTERED), weights, state, last)
    _, tokens, logits = sampler.out_info
    yield sampler.as_text()
    yield compile_for("h100", jitted(token_logprobs, plan.spec, 32), logits, tokens).as_text()
    yield compile_for("h100", jitted(prompt_logprobs, plan.spec, 512), weights, states).as_text()


def h100_plan(raw_config, **options):
    family, config = resolve_model(raw_config, "auto", on_gpu=True)
    return plan_for("h100", abstract_model(config, family), EngineConfig(**options), family)


def llama_samplers(wanted):
    """`wanted` are pairs of name and rows."""
    plan = h100_plan(SHAPES["Llama-3.1-8B"])
    by_name = {(program.name, program.rows): program for program in sampler_programs(plan)}
    yield from report_on_samplers("h100", plan, [by_name[name, rows] for name, rows in wanted])


def loops_and_sorts():
    """Reports on loops of 5 and 10 trips, on one of 3 around one of 5, and on a sort."""

    def loop(trips, logits):
        return lax.fori_loop(0, trips, lambda _, values: jnp.sin(values), logits)

    functions = [
        lambda spec, *, logits: loop(5, logits),
        lambda spec, *, logits: loop(10, logits),
        lambda spec, *, logits: lax.fori_loop(0, 3, lambda _, values: loop(5, jnp.cos(values)), logits),
        lambda spec, *, logits: jnp.sort(logits),
    ]
    logits = jax.ShapeDtypeStruct((4, SHAPES["tiny"]["vocab_size"]), "float32")
    declare = program(arrays={"logits": BY_REPLICA}, returns=BY_REPLICA)
    plan = h100_plan(SHAPES["tiny"])
    chosen = [SamplerProgram("planted", 4, (jitted(declare(function), plan.spec), logits)) for function in functions]
    yield from report_on_samplers("h100", plan, chosen)


def known_grids():
    """A kernel that is called on two grids, and one inside an inner jit."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def copy(source, target):
        target[...] = source[...]

    values = jax.ShapeDtypeStruct((128,), "float32")
    kernel = functools.partial(plgpu.kernel, copy, out_type=values, grid_names=("x", "y"))
    small, large = (kernel(grid=grid, kernel_name="twice_kernel") for grid in ((4, 1), (3, 5)))
    inner = jax.jit(kernel(grid=(7, 2), kernel_name="inner_kernel"))
    reader = GridReader(jax.jit(lambda values: inner(small(large(values)))))
    compile_for("h100", reader, values)
    yield reader.blocks
