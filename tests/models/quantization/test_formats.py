"""Each format gives the tokens of the model that its own library dequantizes, and stays packed."""

import jax
import numpy as np
import pytest

from jax_runner.models.checkpoint.checkpoint import Checkpoint
from jax_runner.models.layers.quantized import scheme_of
from jax_runner.models.loading.weights import plan_model
from jax_runner.models.model import declared_weights
from jax_runner.models.quantization.config import read_quantization_config
from jax_runner.models.registry import resolve_model
from tests import reference
from tests.models.loading.test_saved_folders import load, write
from tests.support import tiny, tiny_quantized
from tests.support.helpers import assert_matches, generate, mostly_slow
from tests.support.tiny_quantized import CASES

# Those that come to the same form share their programs.
QUICK = [
    "fp8-block",
    "fp8-tensor",
    "compressed-fp8-channel",
    "compressed-int4-zeros",
    "awq",
    "gptq-zeros",
    "auto-round",
    "mxfp4",
]
PARTLY_WIDENED = ["gptq-mixed-experts"]  # its experts differ within a layer


def schemes(model):
    return {path: str(scheme_of(one)) for path, (_, one) in declared_weights(model).items() if scheme_of(one)}


def shapes_of(config, folder=None):
    family, model_config = resolve_model(config, "float32", on_gpu=False)
    return plan_model(model_config, family, read_quantization_config(config), folder and Checkpoint(folder))


@pytest.mark.parametrize("name", mostly_slow(CASES, QUICK))
def test_a_format_gives_the_tokens_of_its_librarys_dequantized_model(make_llm, quantized, caplog, name):
    llm = make_llm(quantized(name))
    warnings = [record.message for record in caplog.records if record.name == "jax_runner"]
    assert ["are widened" in warning for warning in warnings] == [True] * (name in PARTLY_WIDENED)
    assert bool(schemes(llm.model)) == (name != "gptq-8-reordered-gpt2")
    assert_matches(llm, reference.load_quantized(name))


@pytest.mark.parametrize("name", [name for name in CASES if name not in PARTLY_WIDENED])
def test_the_config_alone_says_what_the_tensors_say(quantized, name):
    config = CASES[name].config
    assert shapes_of(config).config == shapes_of(config, quantized(name)).config


def test_what_a_checkpoint_leaves_unquantized_stays_so(quantized):
    found = schemes(shapes_of(CASES["fp8-block"].config, quantized("fp8-block")))
    projections = ["attention.out", "attention.qkv", "mlp.down", "mlp.up"]
    expected = [f"blocks.{stack}.{name}.weight" for stack in range(2) for name in projections]
    expected.remove("blocks.1.mlp.down.weight")
    assert found == dict.fromkeys(expected, "fp8 in groups of 32")

    name = "fp8-block-fused-experts"
    fused = shapes_of(CASES[name].config, quantized(name)).blocks[0].delta.in_proj.weight
    assert (fused.values.shape, fused.plain_rows.shape) == ((2, 320, 64), (2, 8, 64))


def test_a_layer_in_8_bits_leaves_those_that_it_is_fused_with_packed(quantized):
    first, second = shapes_of(CASES["gptq-mixed"].config, quantized("gptq-mixed")).blocks
    assert first.attention.qkv.weight.values.shape == (1, 96, 32)
    assert first.attention.qkv.weight.plain_rows.shape == (1, 32, 64)
    assert second.attention.qkv.weight.plain_rows is None
    assert scheme_of(first.mlp.down.weight) is None


def test_the_modules_that_auto_round_lists_by_name_are_not_tried_as_patterns():
    listed = {f"model.layers.0.mlp.experts.{index}.up_proj": {"bits": 8} for index in range(100)}
    config = read_quantization_config({"quantization_config": tiny_quantized.AUTO_ROUND | {"extra_config": listed}})
    assert sum(not isinstance(rule.target, str) for rule in config.rules) == 1
    modules = [f"model.layers.0.mlp.experts.{index}.up_proj" for index in (99, 100)]
    assert [config.format_for([name], config.formats).scheme is None for name in modules] == [True, False]


def test_symmetric_awq_may_store_its_zeros_but_no_others(tmp_path):
    """AutoRound's export to AWQ stores them."""
    config = tiny_quantized.LLAMA | {"quantization_config": tiny_quantized.AWQ | {"zero_point": False}}
    tensors = tiny_quantized.tensors(CASES["awq"])
    with pytest.raises(ValueError, match=r"symmetric, and .*qzeros says otherwise"):
        load(write(tmp_path, tensors, config))
    middle = np.uint32(0x88888888).view(np.int32)
    tensors |= {name: np.full_like(one, middle) for name, one in tensors.items() if name.endswith("qzeros")}
    assert "blocks.0.mlp.up.weight.zeros" not in load(write(tmp_path, tensors, config))


def test_the_tensors_decide_where_the_config_lists_too_little_or_too_much(quantized):
    case = CASES["fp8-block"]
    expected = shapes_of(case.config, quantized("fp8-block")).config
    for skipped in ([], ["self_attn"]):
        config = case.model | {"quantization_config": case.quantization | {"modules_to_not_convert": skipped}}
        assert shapes_of(config, quantized("fp8-block")).config == expected


def test_a_checkpoint_that_was_dequantized_and_kept_its_config_loads_plain(make_llm, tmp_path):
    folder = tiny.write_checkpoint(tmp_path, tiny.CONFIGS["llama"] | {"quantization_config": tiny_quantized.AWQ})
    assert_matches(make_llm(folder), reference.load("llama")[:2])


def test_a_fused_weight_with_two_schemes_is_widened_with_a_warning(caplog):
    groups = (["re:.*q_proj"], tiny_quantized.FP8_CHANNELS), (["Linear"], tiny_quantized.INT4_GROUPS)
    config = tiny_quantized.LLAMA | {"quantization_config": tiny_quantized.compressed("mixed-precision", *groups)}
    found = schemes(shapes_of(config))
    assert "blocks.0.attention.qkv.weight" not in found and "blocks.0.mlp.up.weight" in found
    assert "layers.0.self_attn.q_proj.weight and 5 more are widened" in caplog.text


@pytest.mark.parametrize(("name", "bits"), [("fp8-tensor", 8), ("awq", 4), ("gptq-zeros", 4)])
def test_weights_stay_packed_on_the_device(make_llm, quantized, name, bits):
    up = make_llm(quantized(name)).model.blocks[0].mlp.up.weight
    assert up.shape == (2, 256, 64)
    assert up.values[...].on_device_size_in_bytes() == 2 * 256 * 64 * bits // 8


def test_symmetric_gptq_whose_writer_did_not_subtract_from_its_zeros(make_llm, quantized, tmp_path):
    """As Qwen's, which also list their exceptions in `dynamic`."""
    case = CASES["gptq"]
    tensors = tiny_quantized.tensors(case)
    tensors |= {name: one + 0x11111111 for name, one in tensors.items() if name.endswith("qzeros")}
    config = case.model | {"quantization_config": case.quantization | {"dynamic": {"lm_head": {}, "-:.*mtp.*": {}}}}
    found = make_llm(tiny_quantized.write_checkpoint(tmp_path, config, tensors)).model
    jax.tree.map(np.testing.assert_array_equal, found, make_llm(quantized("gptq")).model)


def test_the_zero_biases_that_autogptq_adds_are_skipped_and_others_are_refused(tmp_path):
    case = CASES["gptq-zeros"]
    biases = {
        "model.layers.0.mlp.up_proj.bias": np.zeros(128, np.float16),
        "model.layers.1.mlp.up_proj.bias": np.ones(128),
    }
    with pytest.raises(ValueError, match=r"holds model\.layers\.1\.mlp\.up_proj\.bias, which"):
        load(write(tmp_path, tiny_quantized.tensors(case) | biases, case.config))


@pytest.mark.parametrize("name", mostly_slow(["awq", "fp8-tensor", "mxfp4", "fp8-block-qwen3-next"], ["awq"]))
def test_random_weights_take_the_configs_form(make_llm, quantized, name):
    llm = make_llm(quantized(name), load_format="dummy")
    assert llm.model.config == shapes_of(CASES[name].config, quantized(name)).config
    [output] = generate(llm, [[1, 2, 3]])
    assert output.finish_reason == "length" and len(set(output.token_ids)) > 1


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("awq", "float16"), ("fp8-block", "bfloat16"), ("mxfp4", "bfloat16")])
def test_16_bit_activations_stay_near_the_float32_model(make_llm, quantized, name, dtype):
    case = reference.load_quantized(name)[1]
    [scores] = make_llm(quantized(name), dtype=dtype).logprobs([case["prompt"]])
    assert np.abs(np.asarray(scores) - case["prompt_logprobs"]).mean() < 0.1
