"""GPUs before Ampere, which have no bfloat16 products."""

import types

import pytest

from jax_runner import sources
from jax_runner.attention import AttentionConfig
from jax_runner.attention.selection import candidates
from jax_runner.attention.tiles import GPUS
from jax_runner.diagnostics.shapes import SHAPES
from jax_runner.models.registry import resolve_model
from jax_runner.runner.options import Speculation


def gpu(capability):
    return types.SimpleNamespace(platform="gpu", compute_capability=capability)


def open_checkpoint(folder, device):
    loading = {"dummy_seed": None, "device": device, "progress": False}
    return sources.from_checkpoint(
        folder, revision=None, overrides={}, dtype="auto", tokenizer=None, skip_tokenizer=True, **loading
    )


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
    target = open_checkpoint(checkpoints[name], gpu(capability))
    speculation = Speculation(2, model=checkpoints[name])
    draft = sources.for_drafts(speculation, target, dummy_seed=None, device=gpu(capability), progress=False)
    assert target.shapes.config.dtype == expected
    assert draft.shapes.config.dtype == expected


def test_a_t4_keeps_to_the_xla_backend():
    config = AttentionConfig(num_heads=8, num_kv_heads=2, head_dim=128, dtype="float16")
    assert [one.backend for one in candidates(config, GPUS["t4"].capability)] == ["xla"]
