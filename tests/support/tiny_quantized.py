"""Tiny quantized checkpoints. The reference script shares this file, so it imports no JAX.

Their packed words are random bits, so nothing here knows what a bit means: only each format's own library says that.
"""

import re
import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.support import tiny

GROUP = 32
PROJECTIONS = r"(_proj|_proj_qkvz?|_proj_z|c_attn|c_fc|_linear)\.weight$|experts\.\w+_proj$"


def _scales(rng, shape, num_inputs, largest_value):
    """They differ enough that a neighbour's would show."""
    return rng.uniform(1.5, 5, shape) / largest_value / np.sqrt(num_inputs)


def _words(rng, *shape):
    return rng.randint(2**32, size=shape, dtype=np.uint32).view(np.int32)


def _octets(rng, *shape):
    return rng.randint(256, size=shape, dtype=np.uint8)


def _exponents(rng, *shape):
    return rng.randint(122, 125, size=shape, dtype=np.uint8)


def fp8(rng, name, shape, *, grid, suffix="_scale", dtype=np.float32):
    """`grid` gives the scales' shape from the rows and the inputs."""
    values = (rng.standard_normal(shape) * 150).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    scales = _scales(rng, (*shape[:-2], *grid(*shape[-2:])), shape[-1], 350)
    return {name: values, name + suffix: np.asarray(scales, dtype)}


def static_fp8(rng, name, shape):
    return fp8(rng, name, shape, grid=lambda *_: ()) | {name.replace("weight", "input_scale"): np.ones((), np.float32)}


def packed_int4(rng, name, shape, *, group=GROUP, has_zeros=False):
    rows, inputs = shape
    groups = inputs // (group or inputs)
    tensors = {
        f"{name}_packed": _words(rng, rows, inputs // 8),
        f"{name}_scale": _scales(rng, (rows, groups), inputs, 13).astype(ml_dtypes.bfloat16),
        f"{name}_shape": np.array(shape),
    }
    return tensors | ({f"{name}_zero_point": _words(rng, -(-rows // 8), groups)} if has_zeros else {})


def packed_mxfp4(rng, name, shape):
    rows, inputs = shape
    return {f"{name}_packed": _octets(rng, rows, inputs // 2), f"{name}_scale": _exponents(rng, rows, inputs // 32)}


def mxfp4(rng, name, shape):
    experts, inputs, rows = shape
    groups = experts, rows, inputs // 32
    return {f"{name}_blocks": _octets(rng, *groups, 16), f"{name}_scales": _exponents(rng, *groups)}


def awq(rng, name, shape):
    rows, inputs = shape
    tensors = {
        "qweight": _words(rng, inputs, rows // 8),
        "qzeros": _words(rng, inputs // GROUP, rows // 8),
        "scales": _scales(rng, (inputs // GROUP, rows), inputs, 15).astype(np.float16),
    }
    return {name.removesuffix("weight") + part: tensor for part, tensor in tensors.items()}


def gptq(rng, name, shape, *, group=GROUP, zeros=None, is_transposed=False, bits=4, order="sorted"):
    """`zeros` is the word that all of them have; None: they are random. `order` is that of g_idx; None: it has none."""
    rows, inputs = shape[::-1] if is_transposed else shape
    groups = inputs // (group or inputs)
    qzeros = _words(rng, groups, rows * bits // 32)
    tensors = {
        "qweight": _words(rng, inputs * bits // 32, rows),
        "qzeros": qzeros if zeros is None else np.full(qzeros.shape, zeros, np.uint32).view(np.int32),
        "scales": _scales(rng, (groups, rows), inputs, 2**bits - 1).astype(np.float16),
    }
    if order is not None:
        inputs_in_order = np.arange(inputs) if order == "sorted" else rng.permutation(inputs)
        tensors["g_idx"] = (inputs_in_order // (group or inputs)).astype(np.int32)
    return {name.removesuffix("weight") + part: tensor for part, tensor in tensors.items()}


def _blocks(height, width):
    return lambda rows, inputs: (-(-rows // height), -(-inputs // width))


def compressed(layout, *groups, ignore=("lm_head",), **fields):
    """Each group is its targets and its weights' arguments."""
    config_groups = {
        f"group_{index}": {"targets": targets, "weights": weights} for index, (targets, weights) in enumerate(groups)
    }
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": config_groups,
        "ignore": list(ignore),
        "quantization_status": "compressed",
        **fields,
    }


class Case(NamedTuple):
    model: dict
    quantization: dict
    writers: dict[str, Callable | None]  # by the pattern of a tensor's name; the first counts, and None leaves it
    reader: str  # the library that says what it means

    @property
    def config(self):
        return self.model | {"quantization_config": self.quantization}


FP8_CHANNELS = {"type": "float", "num_bits": 8, "strategy": "channel"}
INT4_GROUPS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}
FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, GROUP]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": True}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": GROUP, "sym": True, "data_type": "int"}

LLAMA = tiny.CONFIGS["llama"] | {"intermediate_size": 128}
_EXPERT_SIZES = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
_QWEN3_MOE = tiny.CONFIGS["qwen3-moe"] | {"moe_intermediate_size": 64, "intermediate_size": 128, "head_dim": 16}
_by_block = partial(fp8, grid=_blocks(16, GROUP), suffix="_scale_inv")
_by_channel = partial(fp8, grid=lambda rows, inputs: (rows, 1), dtype=ml_dtypes.bfloat16)

CASES = {
    # One layer differs from the other.
    "fp8-block": Case(
        LLAMA,
        FP8_BLOCKS | {"modules_to_not_convert": ["lm_head", "model.layers.1.mlp.down_proj"]},
        {r"layers\.1\.mlp\.down_proj": None, PROJECTIONS: _by_block},
        "transformers",
    ),
    # As published: a tensor for each expert, and a fused weight of which some rows are plain.
    "fp8-block-qwen3-next": Case(
        tiny.CONFIGS["qwen3-next"] | _EXPERT_SIZES,
        FP8_BLOCKS | {"modules_to_not_convert": ["lm_head", "in_proj_ba", "mlp.gate", "shared_expert_gate"]},
        {PROJECTIONS: _by_block},
        "transformers",
    ),
    "fp8-block-fused-experts": Case(
        tiny.CONFIGS["qwen3.5-moe"] | _EXPERT_SIZES,
        FP8_BLOCKS
        | {"modules_to_not_convert": ["lm_head", "in_proj_a", "in_proj_b", "mlp.gate", "shared_expert_gate"]},
        {PROJECTIONS: _by_block},
        "transformers' Fp8Dequantize",
    ),
    "fp8-tensor": Case(
        LLAMA,
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
        {PROJECTIONS: static_fp8},
        "compressed-tensors",
    ),
    "compressed-fp8-channel": Case(
        LLAMA,
        compressed("float-quantized", (["Linear"], FP8_CHANNELS)),
        {PROJECTIONS: _by_channel},
        "compressed-tensors",
    ),
    # Its last blocks are short both ways.
    "compressed-fp8-block": Case(
        tiny.CONFIGS["phi3"],
        compressed("float-quantized", (["Linear"], FP8_CHANNELS | {"strategy": "block", "block_structure": [40, 64]})),
        {PROJECTIONS: partial(fp8, grid=_blocks(40, 64))},
        "compressed-tensors",
    ),
    "compressed-int4": Case(
        LLAMA, compressed("pack-quantized", (["Linear"], INT4_GROUPS)), {PROJECTIONS: packed_int4}, "compressed-tensors"
    ),
    "compressed-int4-zeros": Case(
        LLAMA,
        compressed("pack-quantized", (["Linear"], INT4_GROUPS | {"symmetric": False})),
        {PROJECTIONS: partial(packed_int4, has_zeros=True)},
        "compressed-tensors",
    ),
    # Its head and its router are quantized too, and are widened here.
    "compressed-mixed": Case(
        _QWEN3_MOE,
        compressed(
            "mixed-precision",
            (["re:.*self_attn.*_proj$", "lm_head"], FP8_CHANNELS),
            (["re:.*(gate|up)_proj$", "re:.*mlp.gate$"], INT4_GROUPS),
            (["re:.*down_proj$"], INT4_GROUPS | {"strategy": "channel", "group_size": None}),
            ignore=(),
        ),
        {
            r"self_attn.*_proj|lm_head": _by_channel,
            r"(gate|up)_proj|mlp\.gate\.": packed_int4,
            "down_proj": partial(packed_int4, group=None),
        },
        "compressed-tensors",
    ),
    "compressed-mxfp4": Case(
        LLAMA,
        compressed("mxfp4-pack-quantized", (["Linear"], INT4_GROUPS | {"type": "float", "scale_dtype": "torch.uint8"})),
        {PROJECTIONS: packed_mxfp4},
        "compressed-tensors",
    ),
    "awq": Case(LLAMA, AWQ, {PROJECTIONS: awq}, "compressed-tensors"),
    "awq-experts": Case(
        _QWEN3_MOE, AWQ | {"modules_to_not_convert": ["mlp.gate"]}, {PROJECTIONS: awq}, "compressed-tensors"
    ),
    "gptq": Case(LLAMA, GPTQ, {PROJECTIONS: partial(gptq, zeros=0x77777777)}, "gptqmodel"),
    "gptq-zeros": Case(LLAMA, GPTQ | {"sym": False}, {PROJECTIONS: gptq}, "gptqmodel"),
    "gptq-v2-gpt2": Case(
        tiny.CONFIGS["gpt2"],
        GPTQ | {"sym": False, "checkpoint_format": "gptq_v2", "group_size": -1, "desc_act": True},
        {PROJECTIONS: partial(gptq, group=None, is_transposed=True)},
        "gptqmodel",
    ),
    # Its first layer has an 8-bit part in a fused weight, and both have a whole weight in 8 bits.
    "gptq-mixed": Case(
        LLAMA,
        GPTQ | {"dynamic": {r"+:.*\.0\..*k_proj": {"bits": 8}, ".*down_proj": {"bits": 8, "group_size": 64}}},
        {
            r"\.0\..*k_proj": partial(gptq, bits=8, zeros=0x7F7F7F7F),
            "down_proj": partial(gptq, bits=8, group=64, zeros=0x7F7F7F7F),
            PROJECTIONS: partial(gptq, zeros=0x77777777),
        },
        "gptqmodel",
    ),
    "gptq-8-reordered-gpt2": Case(
        tiny.CONFIGS["gpt2"],
        GPTQ | {"bits": 8, "sym": False, "desc_act": True},
        {PROJECTIONS: partial(gptq, bits=8, order="shuffled", is_transposed=True)},
        "gptqmodel",
    ),
    # A module's own entry comes before a pattern.
    "auto-round": Case(
        LLAMA,
        AUTO_ROUND
        | {"packing_format": "auto_round:auto_gptq", "block_name_to_quantize": "model.layers"}
        | {
            "extra_config": {
                ".*up_proj.*": {"bits": 8},
                "model.layers.1.mlp.up_proj": {"bits": 2},
                "model.layers.1.self_attn.v_proj": {"bits": 16, "data_type": "float"},
                "model.layers.0.mlp.down_proj": {"group_size": 64},
            }
        },
        {
            r"0\.mlp\.up_proj": partial(gptq, bits=8, zeros=0x7F7F7F7F, order=None),
            r"1\.mlp\.up_proj": partial(gptq, bits=2, zeros=0x55555555, order=None),
            r"1\.self_attn\.v_proj": None,
            r"0\.mlp\.down_proj": partial(gptq, group=64, zeros=0x77777777, order=None),
            PROJECTIONS: partial(gptq, zeros=0x77777777, order=None),
        },
        "auto-round",
    ),
    "auto-round-zeros": Case(
        LLAMA,
        AUTO_ROUND | {"packing_format": "auto_round", "sym": False, "extra_config": {"o_proj": {"bits": 8}}},
        {"o_proj": partial(gptq, bits=8, order=None), PROJECTIONS: partial(gptq, order=None)},
        "auto-round",
    ),
    "auto-round-awq": Case(
        LLAMA, AUTO_ROUND | {"packing_format": "auto_round:auto_awq", "sym": False}, {PROJECTIONS: awq}, "auto-round"
    ),
    # One expert has 8 bits beside 4-bit ones, as the routers do.
    "gptq-mixed-experts": Case(
        _QWEN3_MOE,
        GPTQ | {"dynamic": {r".*\.experts\.1\.": {"bits": 8}, r".*\.gate$": {"bits": 8}}},
        {
            r"\.experts\.1\.|\.gate\.": partial(gptq, bits=8, zeros=0x7F7F7F7F),
            PROJECTIONS: partial(gptq, zeros=0x77777777),
        },
        "gptqmodel",
    ),
    "mxfp4": Case(
        tiny.CONFIGS["gpt-oss"] | {"intermediate_size": 128},
        {
            "quant_method": "mxfp4",
            "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
        },
        {r"experts\.\w+_proj$": mxfp4},
        "transformers",
    ),
}
# The adapter of tiny.py that is tried on each. The first is the tiny Llama, quantized as it loads.
ADAPTED = {"llama-to-fp8": "lora-all", "awq": "lora-qv", "fp8-block-fused-experts": "lora-qwen3.5"}


def tensors(case):
    stored = {}
    for name, plain in tiny.tensors(case.model).items():
        writer = next((writer for pattern, writer in case.writers.items() if re.search(pattern, name)), None)
        rng = np.random.RandomState(zlib.crc32(name.encode()))
        stored |= {name: plain} if writer is None else writer(rng, name, plain.shape)
    return stored


def write_checkpoint(folder, config, stored):
    tiny.write_checkpoint(folder, config)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_case(folder, name):
    return write_checkpoint(folder, CASES[name].config, tensors(CASES[name]))


# Models whose cache was calibrated. Gemma 4's last layers read the keys of others, and so need those layers' scales.
CALIBRATED = ("llama", "gemma4")


def cache_scales(name):
    """Those of layer 1 are by head. The keys of layer 0 saturate."""
    config = tiny.CONFIGS[name]
    scales = {}
    for layer in range(config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)):
        by_head = np.array([[[1]], [[7]]]) if layer == 1 else np.ones(1)
        scales[f"model.layers.{layer}.self_attn.k_scale"] = by_head * (0.0023 if layer == 0 else 0.019 * layer)
        scales[f"model.layers.{layer}.self_attn.v_scale"] = by_head * (0.031 + 0.013 * layer)
    return {name: scale.astype(np.float32) for name, scale in scales.items()}


def write_calibrated(folder, name):
    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor"}
    config = tiny.CONFIGS[name] | {"quantization_config": compressed("dense", kv_cache_scheme=scheme)}
    return write_checkpoint(folder, config, tiny.tensors(config) | cache_scales(name))
