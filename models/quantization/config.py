"""Reads the `quantization_config` of config.json: which formats a checkpoint has, and which modules have each."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from ...utils.checks import with_integers
from .formats.base import Format
from .formats.fp8 import Fp8Format
from .formats.int4 import REORDERED_GROUPS, PackedInt4Format
from .formats.mxfp4 import Mxfp4Format, PackedMxfp4Format
from .integer_methods import read_auto_round, read_awq, read_gptq
from .rules import ANY_MODULE, Fields, Rule, checked_size, group_size_of, refuse, rule, skipped

_DEFAULT_BLOCK = (128, 128)


@dataclasses.dataclass(frozen=True)
class QuantizationConfig:
    method: str
    rules: tuple[Rule, ...]  # one that names a module decides, or else the first whose pattern matches
    has_cache_scheme: bool = False  # it was calibrated for an FP8 cache

    @functools.cached_property
    def formats(self) -> list[Format]:
        return list(dict.fromkeys(one.format for one in self.rules if one.format is not None))

    def format_for(self, module_names: Sequence[str], among: Sequence[Format | None]) -> Format | None:
        """For a module that may go by any of these names."""
        for module in module_names:
            for name in (module.rsplit(".", depth)[0] for depth in range(module.count("."))):
                if name in self._by_name and self._by_name[name] in among:
                    return self._by_name[name]
        allowed = ((pattern, stored) for pattern, stored in self._by_pattern if stored in among)
        return next((stored for pattern, stored in allowed if any(map(pattern.match, module_names))), None)

    @functools.cached_property
    def _by_name(self) -> dict[str, Format | None]:
        return {target: stored for target, stored in self.rules if isinstance(target, str)}

    @functools.cached_property
    def _by_pattern(self) -> list[tuple[re.Pattern[str], Format | None]]:
        return [(target, stored) for target, stored in self.rules if not isinstance(target, str)]


def read_quantization_config(raw_config: Fields) -> QuantizationConfig | None:
    """None for a checkpoint that has none."""
    fields = with_integers(raw_config.get("quantization_config") or raw_config.get("compression_config"))
    if not fields:
        return None
    try:
        method = str(fields.get("quant_method") or "").lower()
        if method not in _READERS:
            refuse(_foreign_name(fields, method))
        rules = tuple(_READERS[method](fields))
        cache = fields.get("kv_cache_scheme")
        if cache and (cache.get("type"), cache.get("num_bits", 8)) != ("float", 8):
            refuse(f"a cache of {cache.get('type')}{cache.get('num_bits')}")
        return QuantizationConfig(method, rules, has_cache_scheme=bool(cache))
    except (AttributeError, TypeError, re.error) as error:
        raise ValueError(f"config.json has a quantization_config that is not well formed ({error})") from error


def _foreign_name(fields: Fields, method: str) -> str:
    if "load_in_4bit" in fields or "load_in_8bit" in fields:
        return "bitsandbytes"
    algorithm = fields.get("quant_algo") or fields.get("quantization", {}).get("quant_algo")  # ModelOpt's
    name = repr(method)[:80] if method else "a method that it doesn't name"
    return f"{name} ({algorithm!s:.40})" if algorithm else name


def _block(name: str, value: Any) -> tuple[int, int]:
    sizes = [int(size) for size in value.split("x") if size.isdecimal()] if isinstance(value, str) else value
    if len(sizes) != 2:
        raise ValueError(f"config.json's quantization_config has {name}={value!r:.80}; it must hold two sizes")
    return checked_size(name, sizes[0]), checked_size(name, sizes[1])


def _read_fp8(fields: Fields) -> list[Rule]:
    if (kind := fields.get("fmt", "e4m3")) != "e4m3":
        refuse(f"FP8 in the format {kind!s:.40}")
    if (kind := fields.get("expert_dtype", "fp8")) != "fp8":
        refuse(f"FP8 with experts in {kind!s:.40}")
    sizes = fields.get("weight_block_size")
    block = None if sizes is None else _block("weight_block_size", sizes)
    formats = [Fp8Format(block, "_scale"), Fp8Format(block, "_scale_inv")]
    if "weight_block_size" not in fields:  # vLLM then expects no blocks, and transformers its own default
        formats[1] = Fp8Format(_DEFAULT_BLOCK, "_scale_inv")
    return [*skipped(fields), *(rule(ANY_MODULE, one) for one in formats)]


def _read_mxfp4(fields: Fields) -> list[Rule]:
    return [*skipped(fields), rule(ANY_MODULE, Mxfp4Format())]


def _read_compressed_tensors(fields: Fields) -> list[Rule]:
    if (fields.get("sparsity_config") or {}).get("format", "dense") != "dense":
        refuse("compressed-tensors with packed sparse weights")
    for transform in (fields.get("transform_config") or {}).get("config_groups", {}).values():
        if any(not use.get("location", "").startswith("weight_") for use in transform.get("apply", ())):
            refuse("compressed-tensors with transforms of activations")
    targets = []
    for group in (fields.get("config_groups") or {}).values():
        if group.get("weights"):
            stored = _compressed_format(group["weights"], group.get("format") or fields.get("format"))
            targets += [(target, stored) for target in group.get("targets", ())]
    # As in compressed-tensors, a name comes before a pattern, and that before a class.
    targets.sort(key=lambda pair: (_is_class(pair[0]), pair[0].startswith("re:"), pair[0]))
    ignored = [(target, None) for target in fields.get("ignore") or ()]
    return [rule(_target_pattern(target), stored) for target, stored in (*ignored, *targets)]


def _is_class(target: str) -> bool:
    return target.isidentifier() and target[0].isupper()


def _target_pattern(target: str) -> str:
    if target == "Linear":
        return ANY_MODULE
    return target.removeprefix("re:") if target.startswith("re:") else f"{re.escape(target)}$"


def _compressed_format(weights: Fields, layout: str | None) -> Format:
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    strategy = weights.get("strategy") or "tensor"
    group_size = group_size_of(weights.get("group_size"))
    is_symmetric = bool(weights.get("symmetric", True))
    if kind == "float4" and strategy == "tensor_group":
        refuse("NVFP4")
    if layout == "dense":
        refuse("compressed-tensors that was saved uncompressed")
    if weights.get("actorder") in (True, "group", "dynamic"):
        refuse(f"compressed-tensors with {REORDERED_GROUPS}")
    if kind == "float8" and is_symmetric and layout != "mxfp8-quantized":
        if strategy == "block":
            return Fp8Format(_block("block_structure", weights.get("block_structure")))
        return Fp8Format(None if group_size is None else (1, group_size))
    if kind == "float4" and group_size == 32:
        return PackedMxfp4Format()
    if kind == "int4" and strategy in ("group", "channel") and layout not in ("int-quantized", "marlin-24"):
        return PackedInt4Format(group_size, has_zeros=not is_symmetric)
    refuse(f"compressed-tensors in {kind:.20} by {strategy:.20} ({layout!s:.40})")


_READERS: dict[str, Callable[[Fields], list[Rule]]] = {
    "fp8": _read_fp8,
    "fbgemm_fp8": _read_fp8,
    "compressed-tensors": _read_compressed_tensors,
    "awq": read_awq,
    "gptq": read_gptq,
    "auto-round": read_auto_round,
    "mxfp4": _read_mxfp4,
}
