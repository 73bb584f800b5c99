"""Writes the outputs of the tiny quantized checkpoints, which each format's own library dequantizes.

Run `python -m tests.reference.write_quantized` in an environment that has torch; see docs/development.md.
"""

import copy
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round.inference.backend import dynamic_import_inference_linear, get_layer_backend
from auto_round.inference.convert_model import get_layer_config
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter, CompressedTensorsDequantizer
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization.config import dynamic_get
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

from tests.reference.write import describe, load, write
from tests.support import tiny, tiny_quantized

PROMPTS = tiny.prompts()[1::4]
NEW_TOKENS = 12
FP8 = torch.float8_e4m3fn


def by_compressed_tensors(case, stored, folder):
    config = case.quantization
    if config["quant_method"] == "awq":
        converter = AutoAWQConverter.from_autoawq_config(config | {"modules_to_not_convert": None})
        stored = converter.process(stored)
        config = converter.update_config(None).model_dump(mode="json")
    elif config["quant_method"] == "fp8":  # the same tensors, under another config
        by_tensor = tiny_quantized.FP8_CHANNELS | {"strategy": "tensor"}
        config = tiny_quantized.compressed("float-quantized", (["Linear"], by_tensor))
        stored = {name: tensor for name, tensor in stored.items() if not name.endswith("input_scale")}
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    weights = {name: tensor for name, tensor in stored.items() if name.endswith(".weight")}
    plain = [name.removesuffix(".weight") for name, tensor in weights.items() if tensor.dtype != FP8]
    return CompressedTensorsDequantizer(folder, ignore=plain, dtype=torch.float32).process(stored)


def packed_modules(stored):
    return [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]


def by_auto_round(case, stored, folder):
    """The library chooses each module's settings and its layer, whose product with the identity is the weight."""
    config = transformers.AutoRoundConfig(**copy.deepcopy(case.quantization))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**case.model))
    schemes = get_layer_config(model, config)
    quantized = {name for name, _ in model.named_modules() if name in schemes and schemes[name].bits < 16}
    assert quantized == set(packed_modules(stored))
    for module in packed_modules(stored):
        parts = {part: stored.pop(f"{module}.{part}") for part in ("qweight", "qzeros", "scales")}
        scheme = schemes[module]
        rows, inputs = model.get_submodule(module).weight.shape
        if "awq" in config.packing_format:
            weight = dequantize_gemm(*parts.values(), scheme.bits, scheme.group_size)
        else:
            backend = get_layer_backend("cpu", "torch", config.packing_format, scheme, inputs, rows)
            layer = dynamic_import_inference_linear(backend, scheme)(
                scheme.bits, scheme.group_size, inputs, rows, False
            )
            for part, tensor in parts.items():
                setattr(layer, part, tensor)
            weight = layer(torch.eye(inputs))
        stored[f"{module}.weight"] = weight.T
    return stored


def by_gptqmodel(case, stored, folder):
    for module in packed_modules(stored):
        config = case.quantization | (dynamic_get(case.quantization.get("dynamic"), module) or {})
        bits = config["bits"]
        parts = {part: stored.pop(f"{module}.{part}") for part in ("qweight", "qzeros", "scales", "g_idx")}
        sizes = {"in_features": len(parts["g_idx"]), "out_features": parts["scales"].shape[1]}
        layer = TorchLinear(bits, config["group_size"], config["sym"], config["desc_act"], bias=False, **sizes)
        for part, tensor in parts.items():
            setattr(layer, part, tensor)
        if config.get("checkpoint_format") != "gptq_v2":
            convert_gptq_v1_to_v2_format_module(layer, bits=bits, pack_dtype=torch.int32)
        weight = layer.dequantize_weight()  # [in, out]
        stored[f"{module}.weight"] = weight if case.model["model_type"] == "gpt2" else weight.T
    return stored


def by_fp8_dequantize(case, stored, folder):
    """transformers' loader doesn't apply it to experts that are stored in one tensor."""
    for name in [name for name in stored if name.endswith("_scale_inv")]:
        weight = name.removesuffix("_scale_inv")
        parts = {"weight": stored[weight], "weight_scale_inv": stored.pop(name)}
        stored[weight] = Fp8Dequantize(None).convert(parts)["weight"]
    return stored


READERS = {
    "auto-round": by_auto_round,
    "compressed-tensors": by_compressed_tensors,
    "gptqmodel": by_gptqmodel,
    "transformers' Fp8Dequantize": by_fp8_dequantize,
}


def dequantized(name, folder):
    case = tiny_quantized.CASES[name]
    tiny_quantized.write_case(folder, name)
    if case.reader == "transformers":  # without a GPU, it dequantizes as it loads
        return load(folder).float()
    # The libraries would round their results to the scales' type.
    stored = load_file(folder / "model.safetensors")
    stored = {key: one.float() if one.dtype in (torch.float16, torch.bfloat16) else one for key, one in stored.items()}
    plain = {key: one.contiguous().clone() for key, one in READERS[case.reader](case, stored, folder).items()}
    tiny.write_checkpoint(folder, case.model)
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    return load(folder)


def through_fp8(values, scale):
    return (values / scale).clamp(-448, 448).to(FP8).float() * scale


@torch.no_grad()
def quantized_by_channel(model):
    for name, weight in model.named_parameters():
        if name.endswith(("_proj.weight", "experts.gate_up_proj", "experts.down_proj")):
            weight.copy_(through_fp8(weight, weight.abs().amax(-1, keepdim=True) / 448))
    return model


def with_fp8_cache(model, name, is_calibrated):
    """The first prompt for which no key or value lies so near a rounding boundary that float32 could decide it."""
    config = tiny.CONFIGS[name]
    scales = tiny_quantized.cache_scales(name)
    num_writers = len(scales) // 2
    is_clear = True

    def rounded(values, layer, kind):
        nonlocal is_clear
        if layer >= num_writers:
            types = config["layer_types"]
            layer = max(other for other in range(num_writers) if types[other] == types[layer])
        scale = torch.tensor(scales[f"model.layers.{layer}.self_attn.{kind}_scale"]) if is_calibrated else 1
        noise = 4e-6 * values.square().mean().sqrt()
        is_clear &= bool((through_fp8(values + noise, scale) - through_fp8(values - noise, scale)).max() < 1e3 * noise)
        return through_fp8(values, scale)

    def attend(module, queries, keys, values, *arguments, **options):
        keys, values = rounded(keys, module.layer_idx, "k"), rounded(values, module.layer_idx, "v")
        return sdpa_attention_forward(module, queries, keys, values, *arguments, **options)

    transformers.AttentionInterface.register("fp8", attend)
    transformers.AttentionMaskInterface.register("fp8", eager_mask)
    model.set_attn_implementation("fp8")
    for seed in itertools.count():
        is_clear = True
        case = describe(model, np.random.RandomState(seed).randint(256, size=14).tolist(), new_tokens=6)
        if is_clear:
            return case


def main():
    results = []
    with tempfile.TemporaryDirectory() as root:
        models = {name: dequantized(name, Path(root, name)) for name in tiny_quantized.CASES}
        for name in ("llama", "qwen3-moe"):
            plain = load(tiny.write_checkpoint(Path(root, name), tiny.CONFIGS[name]))
            models[f"{name}-to-fp8"] = quantized_by_channel(plain)
        for name, adapter in tiny_quantized.ADAPTED.items():
            folder = tiny.write_adapter(Path(root, adapter), adapter)
            models[f"{name}+{adapter}"] = peft.PeftModel.from_pretrained(copy.deepcopy(models[name]), folder).eval()
        for name, model in models.items():
            results += [{"model": name, **describe(model, prompt, NEW_TOKENS)} for prompt in PROMPTS]
        for name, is_calibrated in [("llama", False), *((name, True) for name in tiny_quantized.CALIBRATED)]:
            model = load(tiny.write_checkpoint(Path(root, name), tiny.CONFIGS[name]))
            label = f"{name}-{'calibrated' if is_calibrated else 'fp8'}-cache"
            results.append({"model": label, **with_fp8_cache(model, name, is_calibrated)})
    write("quantized", results)


if __name__ == "__main__":
    main()
