"""GPUs before Ampere, which have no bfloat16 products."""

import re
import types

import pytest

from jax_runner.attention import AttentionConfig
from jax_runner.attention.kernels.backends import GPUS
from jax_runner.attention.paged.selection import ATTENTION
from jax_runner.config.engine import EngineConfig
from jax_runner.diagnostics.inspect.absent_gpu import compile_for
from jax_runner.diagnostics.inspect.cards import COMPILING_ONLY
from jax_runner.diagnostics.inspect.inspection import plan_for
from jax_runner.entrypoints import sources
from jax_runner.models.loading.weights import abstract_model
from jax_runner.models.registry import resolve_model
from jax_runner.runner.forward import run_model
from jax_runner.runner.step.program import jitted
from jax_runner.utils.isolation import isolated
from tests.support.gpus import needs_plugin
from tests.support.shapes import SHAPES


def gpu(capability):
    return types.SimpleNamespace(platform="gpu", compute_capability=capability)


@pytest.mark.parametrize("stored", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("model", "expected"), [("Llama-3.2-1B", "float16"), ("Gemma-3-1B", "float32")])
def test_auto_is_float16_unless_the_model_overflows_it(model, stored, expected):
    _, config = resolve_model(SHAPES[model] | {"torch_dtype": stored}, "auto", on_gpu=True, has_bfloat16=False)
    assert config.dtype == expected


def test_a_type_that_the_user_gave_is_kept():
    _, config = resolve_model(SHAPES["tiny"], "bfloat16", on_gpu=True, has_bfloat16=False)
    assert config.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("name", "capability", "expected"),
    [
        ("llama", "7.0", "float16"),
        ("llama", "7.5", "float16"),
        ("gemma3", "7.5", "float32"),
        ("llama", "8.0", "bfloat16"),
        ("llama", "10.0", "bfloat16"),
    ],
)
def test_a_model_and_its_draft_model_follow_the_card(checkpoints, name, capability, expected):
    options = EngineConfig(speculative_config={"num_speculative_tokens": 2, "model": checkpoints[name]})
    target = sources.open_model(checkpoints[name], options, gpu(capability))
    draft = sources.open_draft_model(target, options, gpu(capability))
    assert target.shapes.config.dtype == expected
    assert draft.shapes.config.dtype == expected


def test_a_t4_keeps_to_the_xla_backend():
    config = AttentionConfig(num_heads=8, num_kv_heads=2, head_dim=128, dtype="float16")
    assert [one.name for one in ATTENTION.candidates(config, "auto", GPUS["t4"].capability)] == ["xla"]


def product_types_on_a_t4(dtypes):
    """Yields, for each `dtype`, the operands' types in the layers' products with weights. Attention's are batched."""
    for dtype in dtypes:
        family, config = resolve_model(SHAPES["tiny"], dtype, on_gpu=True, has_bfloat16=False)
        plan = plan_for("t4", abstract_model(config, family), EngineConfig(max_num_seqs=8))
        bucket = plan.dispatcher.dispatch([1], has_prefill=False).bucket
        program = jitted(run_model, plan.spec, bucket)
        text = compile_for("t4", program, *plan.model_arguments(bucket)).as_text()
        types_by_name = dict(re.findall(r"(%[\w.-]+) = (\w+)\[\d+,\d+\]", text))
        operands = re.findall(r'custom-call\((%[\w.-]+), (%[\w.-]+).*custom_call_target="__cublas', text)
        yield sorted({types_by_name[name] for pair in operands for name in pair if name in types_by_name})


@needs_plugin
@pytest.mark.slow
def test_a_t4_multiplies_by_weights_in_16_bits_by_default():
    default, bfloat16 = isolated(f"{__name__}:product_types_on_a_t4", ["auto", "bfloat16"], variables=COMPILING_ONLY)
    assert default == ["f16"]
    assert bfloat16 == ["f32"]
