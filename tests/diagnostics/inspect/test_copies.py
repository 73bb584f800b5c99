"""`largest_copy_bytes` sees the copies that are planted for it, and finds none in a step compiled for an H100."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_runner.diagnostics.inspect.cards import COMPILING_ONLY
from jax_runner.diagnostics.inspect.compiler_report import report_on
from jax_runner.diagnostics.shapes import QUANTIZATIONS
from jax_runner.models.families import BUILT_IN
from jax_runner.models.layers import linear
from jax_runner.models.layers.linear import add_bias, matmul
from jax_runner.runner.forward import run_model
from jax_runner.runner.step.program import jitted, lay_out
from jax_runner.utils.isolation import isolated
from tests.support.compiling import h100_plan
from tests.support.gpus import needs_plugin
from tests.support.shapes import SHAPES

MIB = 1 << 20
LAYER_BYTES = 1024 * 1024 * 2  # of one layer of the planted programs' stack


def product(inputs, weight):
    return matmul(inputs, weight, inputs.dtype)


def written(array):
    """Makes XLA write the array to memory, and not fuse it into what reads it."""
    return lax.optimization_barrier(array)


def kept_and_updated(stack, inputs, ids):
    return stack, written(stack.at[0, ids].set(inputs)).sum(axis=0)


def in_a_loop(stack, inputs, ids):
    return lax.scan(lambda hidden, weight: (product(hidden, written(weight * 2)), None), inputs, stack)[0]


def in_a_branch(stack, inputs, ids):
    return lax.cond(ids[0] > 0, lambda: product(inputs, written(stack[1])), lambda: inputs)


# Each takes a donated [4, 1024, 1024] stack, [1024, 1024] inputs and [1024] ids. It is paired with the bytes it copies.
PLANTED = {
    "a slice": (lambda stack, inputs, ids: product(inputs, written(stack[1])), LAYER_BYTES),
    "a slice at an index": (lambda stack, inputs, ids: product(inputs, written(stack[ids[0]])), LAYER_BYTES),
    "a transpose": (lambda stack, inputs, ids: stack[1].T, LAYER_BYTES),
    "a conversion": (lambda stack, inputs, ids: stack[1].astype(jnp.float32), 2 * LAYER_BYTES),
    "a scaled stack": (lambda stack, inputs, ids: stack * (ids[0] == 0), 4 * LAYER_BYTES),
    "gathered matrices": (lambda stack, inputs, ids: stack[ids[:3]], 3 * LAYER_BYTES),
    "a masked pool": (lambda stack, inputs, ids: jnp.where(ids[:4, None, None] > 0, stack, 0), 4 * LAYER_BYTES),
    "an update out of place": (kept_and_updated, 4 * LAYER_BYTES),
    "in a loop": (in_a_loop, LAYER_BYTES),
    "in a branch": (in_a_branch, LAYER_BYTES),
    "a product in place": (lambda stack, inputs, ids: product(inputs, stack[1]), 0),
    "an update in place": (lambda stack, inputs, ids: stack.at[0, ids].set(inputs), 0),
    "rows looked up": (lambda stack, inputs, ids: stack[0, ids], 0),
    "a transposed upload": (lambda stack, inputs, ids: inputs.T, 0),
}


def largest_copies():
    """Yields a name and `largest_copy_bytes` for each planted program, and for the engine's own products."""
    options = h100_plan(SHAPES["tiny"]).spec.compiler_options
    shape = jax.ShapeDtypeStruct
    arguments = shape((4, 1024, 1024), "bfloat16"), shape((1024, 1024), "bfloat16"), shape((1024,), "int32")
    for name, (function, _) in PLANTED.items():
        program = jax.jit(function, donate_argnums=0, compiler_options=options)
        yield name, report_on("h100", program, *arguments, uploads=(1, 2)).largest_copy_bytes

    head = shape((32, 768), "bfloat16"), shape((50257, 768), "bfloat16")
    for name, function in (("a plain head", lambda inputs, weight: inputs @ weight.T), ("our head", matmul)):
        yield (
            name,
            report_on("h100", jax.jit(function, compiler_options=options), *head, uploads=[0]).largest_copy_bytes,
        )

    # The XLA backend compiles soonest, and a short context keeps its tiles of keys small.
    gpt2 = SHAPES["GPT-2"] | {"n_layer": 2}
    plan = h100_plan(gpt2, attention_backend="xla", max_num_seqs=8, max_model_len=16)
    bucket = plan.dispatcher.dispatch([1] * 8, has_prefill=False).bucket
    arguments = lay_out(run_model, plan.spec, *plan.model_arguments(bucket))
    yield "our biases", report_on("h100", jitted(run_model, plan.spec, bucket), *arguments).largest_copy_bytes
    linear.add_bias = lambda outputs, bias, own: outputs + bias[None]
    program = jax.jit(run_model.bind(plan.spec, bucket), compiler_options=options)
    yield "plain biases", report_on("h100", program, *arguments).largest_copy_bytes


@pytest.fixture(scope="module")
def copied():
    return dict(isolated(f"{__name__}:largest_copies", variables=COMPILING_ONLY))


@needs_plugin
@pytest.mark.oldest
def test_copies_are_told_from_work_in_place(copied):
    assert {name: copied[name] for name in PLANTED} == {name: size for name, (_, size) in PLANTED.items()}


@needs_plugin
@pytest.mark.oldest
def test_a_bias_makes_no_step_copy_its_weights(copied):
    assert copied["plain biases"] == 3072 * 768 * 2
    assert copied["our biases"] < MIB


@needs_plugin
@pytest.mark.oldest
def test_a_head_of_odd_size_is_not_copied_to_be_padded(copied):
    assert copied["a plain head"] == 50257 * 768 * 2
    assert copied["our head"] < MIB


@pytest.mark.oldest
def test_the_products_of_a_gpu_have_the_right_values_and_gradients(monkeypatch):
    """The branches for a GPU run here, under the transformations that a trainer uses."""
    monkeypatch.setattr(lax, "platform_dependent", lambda *operands, cpu, default: default(*operands))
    monkeypatch.setattr(linear, "_gpu_barrier", linear._gpu_barrier.__wrapped__)  # so that no other test gets its trace
    rng = np.random.default_rng(0)
    shapes = (2, 3, 512), (1027, 512), (1027,)
    inputs, weight, bias = (rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes)  # every sum is exact

    def project(inputs, weight, bias):
        return add_bias(matmul(inputs.astype(jnp.bfloat16), weight.astype(jnp.bfloat16)), bias)

    def loss(weight, bias):
        outputs = jax.vmap(jax.checkpoint(project), (0, None, None))(inputs, weight, bias)
        return outputs.sum(), outputs

    traced = jax.jit(jax.grad(loss, (0, 1), has_aux=True)).trace(weight, bias)
    assert "optimization_barrier" in str(traced.jaxpr) and "concatenate" in str(traced.jaxpr)
    (of_weight, of_bias), outputs = traced.lower().compile()(weight, bias)
    np.testing.assert_array_equal(outputs, inputs @ weight.T + bias)
    np.testing.assert_array_equal(of_weight, np.broadcast_to(inputs.sum(axis=(0, 1)), weight.shape))
    np.testing.assert_array_equal(of_bias, np.full(1027, 6))


def layers(*kinds, repeats=2):
    """Returns the fields for a few layers. A stack has at least two, since reading a stack of one needs no slice."""
    return {"num_hidden_layers": repeats * len(kinds), "layer_types": repeats * list(kinds)}


TWO = {"num_hidden_layers": 2}
WINDOWS = layers("sliding_attention", "full_attention")
DELTA = layers("linear_attention", "full_attention")
MAMBA = layers("mamba", "attention")
ENCODERS = "MiniLM-L6", "RoBERTa-large", "XLM-RoBERTa-large"  # which have no decode step
# At their published widths. Gemma 4's unified models are its dense ones, with no per-layer inputs.
FEW_LAYERS = {
    "Llama-3.1-8B": TWO,
    "Phi-3.5-mini": TWO,
    "Qwen2.5-7B": TWO,
    "Qwen3-8B": TWO,
    "Mistral-7B-v0.1": TWO,
    "Gemma-3-1B": WINDOWS,
    "GPT-2": {"n_layer": 2},
    "Mamba-2-130M": TWO,
    "Granite-4.0-H-Micro": MAMBA,
    "Granite-4.0-H-Small": MAMBA,
    "Qwen3-30B-A3B": TWO,
    "Qwen3-Next-80B-A3B": DELTA,
    "Qwen3.5-9B": DELTA,
    "Qwen3.5-35B-A3B": DELTA,
    "GLM-4.5": {"num_hidden_layers": 4, "first_k_dense_replace": 2},
    "Gemma-4-E4B": layers("sliding_attention", "full_attention", repeats=3) | {"num_kv_shared_layers": 2},
    "Gemma-4-26B-A4B": WINDOWS,
    "gpt-oss-120b": WINDOWS,
    "Whisper-large-v3": {"encoder_layers": 2, "decoder_layers": 2},
    **dict.fromkeys(ENCODERS, TWO),
}
UNIFIED = {"architectures": ["Gemma4UnifiedForCausalLM"], "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
LORA = ["--enable-lora"]
NGRAM = ["--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 3})]
TWO_GPUS = ["--tensor-parallel-size", "2"]


def quantized(form):
    skipped = {"modules_to_not_convert": ["in_proj_a", "in_proj_b"]}
    return {"quantization_config": {"quant_method": form} if form == "mxfp4" else QUANTIZATIONS[form] | skipped}


VARIANTS = {
    "unified": ("Gemma-4-E4B", UNIFIED, []),
    "every bias": ("Llama-3.1-8B", {"attention_bias": True, "mlp_bias": True}, []),
    "adapters": ("Llama-3.1-8B", {}, [*LORA, "--max-loras", "4", "--max-lora-rank", "64"]),
    "adapters and biases": ("GPT-2", {}, LORA),
    "adapters on two GPUs": ("Qwen2.5-7B", {}, LORA + TWO_GPUS),
    "drafts": ("Qwen2.5-7B", {}, NGRAM),
    "int4 and an FP8 cache": ("Qwen2.5-7B", quantized("int4 with zeros"), ["--kv-cache-dtype", "fp8"]),
    "FP8 with plain rows": ("Qwen3.5-35B-A3B", quantized("fp8 by block"), []),
    "MXFP4": ("gpt-oss-120b", quantized("mxfp4"), []),
    "sliced experts": ("gpt-oss-120b", quantized("mxfp4"), TWO_GPUS),
    "whole experts": ("gpt-oss-120b", {}, [*TWO_GPUS, "--enable-expert-parallel"]),
    "odd sizes on two GPUs": ("Mamba-2-130M", {}, TWO_GPUS),
    "delta nets on two GPUs": ("Qwen3-Next-80B-A3B", {}, TWO_GPUS),
}
# test_inspect.py looks for copies in these models whole, or a variant above has the same layers.
COVERED = "Granite-4.0-H-Micro", "Qwen3.5-35B-A3B", "Gemma-4-26B-A4B", "Llama-3.1-8B", "Qwen2.5-7B", "Mamba-2-130M"
CASES = {model: (model, {}, []) for model in FEW_LAYERS if model not in COVERED} | VARIANTS


def test_the_cases_cover_every_family():
    architectures = {(SHAPES[model] | fields)["architectures"][0] for model, fields, _ in CASES.values()}
    assert architectures == {family.architecture for family in BUILT_IN}


@needs_plugin
@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(name, marks=[pytest.mark.oldest] * (model in ("GPT-2", "Qwen2.5-7B", "gpt-oss-120b", "GLM-4.5")))
        for name, (model, _, _) in CASES.items()
    ],
)
def test_no_step_copies_a_weight_a_cache_or_a_state(inspect, case):
    model, fields, flags = CASES[case]
    buckets = "mixed:512" if model in ENCODERS else "decode:32,mixed:512"
    sizes = "--buckets", buckets, "--token-buckets", "32,512", "--max-num-seqs", "32"
    report = json.loads(inspect(model, "--gpu", "h100", "--json", *sizes, *flags, fields=FEW_LAYERS[model] | fields))
    assert report["fits"]  # or the pool would have one page, and a copy of it would be small
    for bucket in report["buckets"]:
        assert bucket["largest_copy_bytes"] <= MIB
        assert bucket["proposer"] is None or bucket["proposer"]["largest_copy_bytes"] <= MIB


@needs_plugin
@pytest.mark.slow
@pytest.mark.oldest
def test_a_draft_model_copies_neither_its_layers_nor_its_head(inspect, tmp_path):
    drafts = json.dumps({"model": str(tmp_path), "num_speculative_tokens": 3})  # the model drafts for itself
    flags = "--gpu", "h100", "--json", "--token-buckets", "8,32", "--buckets", "decode:8,decode:32"
    report = json.loads(inspect("GPT-2", *flags, "--speculative-config", drafts, fields=FEW_LAYERS["GPT-2"]))
    assert [bucket["proposer"]["largest_copy_bytes"] <= MIB for bucket in report["buckets"]] == [True, True]
