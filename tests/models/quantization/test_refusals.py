"""What isn't built is refused by name, and a damaged checkpoint says what is wrong with it."""

import ml_dtypes
import numpy as np
import pytest

from jax_runner.models.quantization.config import read_quantization_config
from tests.support import tiny_quantized
from tests.support.tiny_quantized import AUTO_ROUND, AWQ, CASES, FP8_BLOCKS, FP8_CHANNELS, GPTQ, INT4_GROUPS, compressed

UP = "model.layers.1.mlp.up_proj"
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
ROTATED = {"config_groups": {"u": {"apply": [{"location": "weight_output"}, {"location": "output"}]}}}


def packed(weights, layout="pack-quantized", **fields):
    return compressed(layout, (["Linear"], weights), **fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "for bitsandbytes"),
        ({"load_in_8bit": True}, "for bitsandbytes"),
        ({"quant_method": "gguf"}, "for 'gguf', which is not supported"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, r"'modelopt' \(NVFP4\)"),
        ({"group_size": 64, "bits": 4}, "a method that it doesn't name"),
        (packed(NVFP4, "nvfp4-pack-quantized"), "for NVFP4"),
        (packed(INT4_GROUPS | {"num_bits": 8}), "in int8 by group"),
        (packed(FP8_CHANNELS | {"type": "int"}, "int-quantized"), "in int8 by channel"),
        (packed(FP8_CHANNELS | {"strategy": "group", "group_size": 32}, "mxfp8-quantized"), "mxfp8"),
        (packed(INT4_GROUPS | {"actorder": "group"}), "reordered groups"),
        (packed(INT4_GROUPS, "marlin-24"), "marlin-24"),
        (packed(FP8_CHANNELS, "dense"), "saved uncompressed"),
        (packed(INT4_GROUPS, sparsity_config={"format": "sparse-24-bitmask"}), "sparse"),
        (packed(INT4_GROUPS, transform_config=ROTATED), "transforms of activations"),
        (packed(INT4_GROUPS, kv_cache_scheme={"type": "int", "num_bits": 8}), "a cache of int8"),
        (GPTQ | {"bits": 3}, "GPTQ in 3 bits"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 8}}, "EoRA"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 3}}}, "AutoRound in 3 bits"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "AutoRound in mx_fp"),
        (AUTO_ROUND | {"act_bits": 8}, "activations in 8 bits"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "packing_format auto_round:mlx"),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_awq", "bits": 8}, "8 bits, packed as AWQ"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "AutoRound with a rotation_config"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 3}}}, "GPTQ in 3 bits"),
        (GPTQ | {"desc_act": True}, "reordered groups"),
        (GPTQ | {"checkpoint_format": "marlin"}, "layout marlin"),
        (AWQ | {"version": "GEMV"}, "layout GEMV"),
        (AWQ | {"bits": 3}, "AWQ in 3 bits"),
        (FP8_BLOCKS | {"fmt": "e5m2"}, "format e5m2"),
        (FP8_BLOCKS | {"expert_dtype": "fp4"}, "experts in fp4"),
        (FP8_BLOCKS | {"weight_block_size": [128]}, "must hold two sizes"),
        (FP8_BLOCKS | {"weight_block_size": []}, "must hold two sizes"),
        (FP8_BLOCKS | {"weight_block_size": [128, 0]}, "weight_block_size=0"),
        (AWQ | {"group_size": "128"}, "group_size='128'"),
        (AWQ | {"modules_to_not_convert": 3}, "not well formed"),
        (packed(INT4_GROUPS, ignore=["re:("]), "not well formed"),
        ("awq", "not well formed"),
    ],
)
def test_a_config_is_refused_by_name(fields, message):
    with pytest.raises(ValueError, match=message):
        read_quantization_config({"quantization_config": fields})


@pytest.mark.parametrize(
    ("fields", "scheme"),
    [
        (GPTQ | {"bits": 4.0, "group_size": 32.0}, "int4 in groups of 32"),
        ({"quant_method": "auto-round"}, "int4 in groups of 128"),
        (GPTQ | {"desc_act": True, "static_groups": True}, "int4 in groups of 32"),
        (packed(INT4_GROUPS | {"actorder": "weight"}, sparsity_config={}, transform_config={}), "int4 in groups of 32"),
        (
            {"quant_method": "AWQ", "w_bit": 4, "q_group_size": 64, "version": "GEMM"},
            "int4 in groups of 64, with zeros",
        ),
        (packed(FP8_CHANNELS | {"strategy": "block", "block_structure": "128x64"}, None), "fp8 in groups of 64"),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "fp8 by channel"),
        (FP8_BLOCKS | {"weight_block_size": None}, "fp8 by channel"),
    ],
)
def test_other_spellings(fields, scheme):
    assert str(read_quantization_config({"quantization_config": fields}).formats[0].scheme) == scheme


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq", {f"{UP}.g_idx": np.arange(64, dtype=np.int32) % 2}, "g_idx shows reordered groups"),
        ("compressed-int4", {f"{UP}.weight_g_idx": np.arange(64, dtype=np.int32) % 2}, "reordered groups"),
        ("gptq", {f"{UP}.qzeros": np.zeros((2, 16), np.int32)}, "symmetric, and .*qzeros says otherwise"),
        ("auto-round", {f"{UP}.qzeros": np.full((2, 8), 3, np.int32)}, "symmetric, and .*qzeros says otherwise"),
        ("auto-round", {f"{UP}.g_idx": np.arange(64, dtype=np.int32) % 2}, "g_idx shows reordered groups"),
        ("gptq-8-reordered-gpt2", {"transformer.h.0.mlp.c_fc.g_idx": np.full(64, 2)}, "a group that has no scales"),
        ("awq", {f"{UP}.qzeros": None}, f"no tensor {UP}.qzeros"),
        ("awq", {f"{UP}.scales": np.ones((1, 128), np.float16)}, r"shape \(1, 128\), and config.json implies \(2, 128"),
        ("awq", {f"{UP}.qweight": np.ones((64, 32), np.int16)}, "type I16, and must have I32"),
        ("fp8-tensor", {f"{UP}.weight_scale": None}, "type F8_E4M3.*quantization_config doesn't describe"),
        ("fp8-tensor", {f"{UP}.weight": np.ones((128, 64), ml_dtypes.float8_e5m2)}, "type F8_E5M2"),
        ("fp8-tensor", {f"{UP}.weight": np.ones((128, 64), np.int8)}, "type I8"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(make_llm, tmp_path, name, changes, message):
    tensors = {key: one for key, one in (tiny_quantized.tensors(CASES[name]) | changes).items() if one is not None}
    with pytest.raises(ValueError, match=message):
        make_llm(tiny_quantized.write_checkpoint(tmp_path, CASES[name].config, tensors))


@pytest.mark.parametrize("name", ["gptq", "fp8-block", "mxfp4"])
def test_quantized_tensors_without_a_config(make_llm, quantized, name):
    with pytest.raises(ValueError, match=r"quantized in a way that .* doesn't describe"):
        make_llm(quantized(name), hf_overrides={"quantization_config": None})


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("llama", {"quantization": "bitsandbytes"}, "quantization must be one of .*not 'bitsandbytes'"),
        ("llama", {"quantization": "awq"}, "only 'fp8' quantizes a model as it loads"),
        ("awq", {"quantization": "fp8"}, "differs from the checkpoint's 'awq'"),
        ("llama", {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype must be one of .*not 'fp8_e5m2'"),
        ("llama", {"kv_cache_dtype": "float16"}, "or the model's 'float32'"),
        ("awq", {"tensor_parallel_size": 4}, "without cutting a group of its quantized weights; these do: 1, 2$"),
    ],
)
def test_an_option_is_refused(make_llm, quantized, model, options, message):
    with pytest.raises(ValueError, match=message):
        make_llm(quantized(model) if model in CASES else model, **options)


@pytest.mark.parametrize(("name", "method"), [("awq", "awq_marlin"), ("compressed-fp8-channel", "fp8")])
def test_the_option_may_repeat_the_checkpoints_method(make_llm, quantized, name, method):
    assert make_llm(quantized(name), quantization=method).model.config == make_llm(quantized(name)).model.config
