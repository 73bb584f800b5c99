"""`quantization="fp8"`, and new weights for a quantized model."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx

from jax_runner.models.loading.updates import compile_updates
from jax_runner.models.quantization.array import dequantize
from jax_runner.models.quantization.quantize import quantize_fp8
from jax_runner.models.quantization.scheme import QuantScheme
from tests import reference
from tests.support import tiny
from tests.support.helpers import TOLERANCE, assert_matches, mostly_slow
from tests.support.tiny_quantized import CASES

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize("model", mostly_slow(["llama", "qwen3-moe"], ["llama"]))
def test_a_checkpoint_or_a_model_in_memory_is_quantized_as_torch_would(make_llm, model):
    cases = reference.load_quantized(f"{model}-to-fp8")
    assert_matches(make_llm(model, quantization="fp8"), cases, prompt_logprobs=True)
    assert_matches(make_llm(make_llm(model).model, quantization="fp8"), cases)


@pytest.mark.parametrize("model", mostly_slow(["llama", "qwen3-moe"], ["llama"]))
@pytest.mark.parametrize("form", ["checkpoint names", "plain state", "quantized state"])
def test_an_update_takes_wider_weights_and_compiles_nothing_after_warmup(make_llm, compilations, model, form):
    llm = make_llm(model, quantization="fp8", load_format="dummy")
    weights = tiny.tensors(tiny.CONFIGS[model])
    if form != "checkpoint names":
        weights = nnx.state(make_llm(model, quantization="fp8" if form == "quantized state" else None).model)
    if model == "llama":  # the part of `warmup` that is about updates
        compile_updates(llm.engine.runner.device_state.weights.layout, llm.engine.family)
    compilations.clear()
    llm.update_weights(weights)
    assert compilations == [] or model != "llama"
    assert_matches(llm, reference.load_quantized(f"{model}-to-fp8"))


@pytest.mark.slow
def test_an_update_quantizes_in_the_checkpoints_groups_and_leaves_plain_rows_plain(make_llm, quantized):
    name = "fp8-block-fused-experts"
    llm = make_llm(quantized(name))
    tensors = tiny.tensors(CASES[name].model)
    llm.update_weights(tensors)
    by_name = llm.model.blocks[0].delta.in_proj.weight
    qkv, z, b, a = (tensors[f"model.layers.1.linear_attn.in_proj_{part}.weight"] for part in ("qkv", "z", "b", "a"))
    np.testing.assert_array_equal(by_name.plain_rows[1], np.concatenate([b, a]))
    np.testing.assert_allclose(dequantize(by_name.array)[1], np.concatenate([qkv, z]), rtol=1 / 16, atol=1e-5)

    other = make_llm(quantized(name))
    plain = make_llm(quantized(name), hf_overrides={"quantization_config": None}, load_format="dummy")
    plain.update_weights(tensors)
    other.update_weights(plain.model)
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(other.model), jax.tree.leaves(llm.model))


@pytest.mark.parametrize(
    ("name", "weights", "error", "message"),
    [
        (
            "awq",
            {UP: np.ones((128, 64), np.float32)},
            ValueError,
            "keeps in int4, and an update can only quantize to FP8",
        ),
        ("awq", {"blocks.0.mlp.up.weight.values": np.ones((2, 256, 32))}, TypeError, "must have uint8"),
        ("fp8-tensor", {UP: np.ones((128, 64), ml_dtypes.float8_e4m3fn)}, TypeError, "lacks its scales"),
        ("fp8-tensor", {UP: np.ones((64, 128), np.float32)}, ValueError, r"the model needs \(128, 64\)"),
    ],
)
def test_a_bad_update_changes_nothing(make_llm, quantized, name, weights, error, message):
    llm = make_llm(quantized(name))
    with pytest.raises(error, match=message):
        llm.update_weights({"model.norm.weight": np.zeros(64, np.float32)} | weights)
    assert_matches(llm, reference.load_quantized(name)[:1])


def test_a_4_bit_model_takes_its_own_state_and_starts_another_engine(make_llm, quantized):
    model = make_llm(quantized("awq")).model
    llm = make_llm(quantized("gptq-zeros"))
    llm.update_weights(nnx.state(model))
    assert_matches(llm, reference.load_quantized("awq")[:1])
    assert_matches(make_llm(model), reference.load_quantized("awq")[:1])


@pytest.mark.parametrize("name", mostly_slow(["auto-round", "gptq-mixed", "gptq-8-reordered-gpt2"], []))
def test_a_model_of_mixed_widths_is_updated_from_its_folder_and_saved(make_llm, quantized, tmp_path, name):
    cases = reference.load_quantized(name)[:1]
    llm = make_llm(quantized(name), load_format="dummy")
    llm.update_weights(quantized(name))
    assert_matches(llm, cases)
    make_llm(quantized(name)).save_pretrained(tmp_path)
    assert_matches(make_llm(tmp_path), cases)


@pytest.mark.slow
def test_a_folder_of_other_widths_is_refused(make_llm, quantized):
    with pytest.raises(ValueError, match=r"the folder's layers\.\d.* and this model keeps it in int4"):
        make_llm(quantized("gptq")).update_weights(quantized("gptq-mixed"))


@pytest.mark.parametrize("name", mostly_slow(["awq", "mxfp4", "fp8-block-qwen3-next"], ["awq"]))
def test_the_model_runs_uncached_and_its_gradient_passes_through_quantized_weights(make_llm, quantized, name):
    case = reference.load_quantized(name)[0]
    ids = jnp.array([case["prompt"]])

    def score(model):
        logprobs = jax.nn.log_softmax(model(ids)[0, :-1])
        return jnp.take_along_axis(logprobs, ids[0, 1:, None], axis=1).sum()

    total, gradient = nnx.jit(nnx.value_and_grad(score))(make_llm(quantized(name)).model)
    assert abs(total - sum(case["prompt_logprobs"])) < TOLERANCE
    assert all(leaf.dtype == jnp.float32 and np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    assert np.abs(gradient["blocks"][0]["mixer_norm"]["weight"][...]).min() > 0


@pytest.mark.parametrize("group_size", [None, 32])
def test_quantizing_takes_zeros_extremes_and_a_short_last_group(group_size):
    weight = np.random.default_rng(0).normal(size=(4, 40)) * np.array([[0], [1e-30], [1], [1e37]])
    found = dequantize(quantize_fp8(jnp.asarray(weight, jnp.float32), QuantScheme("fp8", group_size)))
    assert (np.abs(found - weight) <= np.abs(weight) / 16 + np.abs(weight).max(axis=1, keepdims=True) / 1e5).all()
