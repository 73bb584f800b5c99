"""A gradient's memory, by XLA's analysis. Nothing runs."""

import jax
import numpy as np
import pytest
from flax import nnx

from jax_runner.diagnostics.inspect.absent_gpu import compile_for
from jax_runner.diagnostics.inspect.cards import CARDS, COMPILING_ONLY
from jax_runner.diagnostics.shapes import QUANTIZATIONS
from jax_runner.models import add_lora
from jax_runner.models.loading.weights import plan_model
from jax_runner.models.quantization.config import read_quantization_config
from jax_runner.models.registry import resolve_model
from jax_runner.utils.isolation import isolated
from tests.support import tiny
from tests.support.gpus import needs_plugin
from tests.support.helpers import pairwise
from tests.support.shapes import SHAPES

GIB = 1 << 30


def shapes_of(fields, dtype):
    family, config = resolve_model(fields, dtype, on_gpu=False)
    return plan_model(config, family, read_quantization_config(fields))


def gradient_bytes(model, length):
    """Its work space and its results."""
    gradient = jax.jit(jax.grad(lambda model, ids: model.token_logprobs(ids).mean()))
    sizes = gradient.lower(model, jax.ShapeDtypeStruct((1, length), np.int32)).compile().memory_analysis()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes


@pytest.mark.parametrize(("dtype", "length"), pairwise(["bfloat16", "float32"], [2048, 8192], [("bfloat16", 8192)]))
def test_smollm2(dtype, length):
    found = gradient_bytes(shapes_of(SHAPES["SmolLM2-135M"], dtype), length)
    print(dtype, length, found / GIB)
    assert found < {2048: GIB, 8192: 2 * GIB}[length]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", "qwen3.5-moe", "granite-hybrid", "gemma4"])
def test_it_is_linear_in_the_length(name):
    model = shapes_of(tiny.CONFIGS[name] | {"max_position_embeddings": 1 << 16}, "float32")
    assert gradient_bytes(model, 16384) < 4.2 * gradient_bytes(model, 4096)


def adapter_step_on_an_h100(form):
    """Yields the bytes of a step with momentum, weights included."""
    base = shapes_of(SHAPES["Llama-3.1-8B"] | {"quantization_config": QUANTIZATIONS.get(form)}, "bfloat16")
    graph, adapter, frozen = nnx.split(add_lora(base, rank=16, alpha=32), nnx.LoRAParam, ...)

    def step(adapter, momentum, frozen, ids):
        gradients = jax.grad(lambda adapter: nnx.merge(graph, adapter, frozen).token_logprobs(ids).mean())(adapter)
        momentum = jax.tree.map(lambda old, new: 0.9 * old + new, momentum, gradients)
        return jax.tree.map(lambda weight, change: weight + 1e-3 * change, adapter, momentum), momentum

    ids = jax.ShapeDtypeStruct((1, 8192), np.int32)
    sizes = compile_for("h100", jax.jit(step), adapter, adapter, frozen, ids).memory_analysis()
    yield sizes.argument_size_in_bytes, sizes.temp_size_in_bytes + sizes.output_size_in_bytes


@needs_plugin
@pytest.mark.slow
@pytest.mark.parametrize("form", ["bfloat16", "int4"])
def test_a_llama_8b_adapters_step_at_8192_tokens_fits_an_h100(form):
    [(arguments, work_space)] = isolated(f"{__name__}:adapter_step_on_an_h100", form, variables=COMPILING_ONLY)
    print(form, arguments / GIB, work_space / GIB)
    assert work_space < 10 * GIB and arguments + work_space < CARDS["h100"].memory_bytes / 2
