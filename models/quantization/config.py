"""Reads the `quantization_config` of config.json: which formats a checkpoint has, and which modules have each."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from .formats.base import Format
from .formats.fp8 import Fp8Format
from .formats.int4 import REORDERED_GROUPS, AwqFormat, GptqFormat, PackedInt4Format
from .formats.mxfp4 import Mxfp4Format, PackedMxfp4Format

type Fields = Mapping[str, Any]

_SUPPORTED = "FP8, compressed-tensors in FP8 or 4 bits, AWQ, GPTQ in 4 bits and MXFP4"
_DEFAULT_BLOCK = (128, 128)
_MAX_GROUP_SIZE = 1 << 20
_ANY_MODULE = ""


class Rule(NamedTuple):
    pattern: re.Pattern[str]  # for the start of a module's name
    format: Format | None  # None: such a module isn't quantized


@dataclasses.dataclass(frozen=True)
class QuantizationConfig:
    method: str
    rules: tuple[Rule, ...]  # the first that matches decides
    has_cache_scheme: bool = False  # it was calibrated for an FP8 cache

    @property
    def formats(self) -> list[Format]:
        return list(dict.fromkeys(rule.format for rule in self.rules if rule.format is not None))

    def format_for(self, module_names: Sequence[str], among: Sequence[Format | None]) -> Format | None:
        """For a module that may go by any of these names."""
        rules = (rule for rule in self.rules if rule.format in among)
        return next((rule.format for rule in rules if any(map(rule.pattern.match, module_names))), None)


def read_quantization_config(raw_config: Fields) -> QuantizationConfig | None:
    """None for a checkpoint that has none."""
    fields = raw_config.get("quantization_config") or raw_config.get("compression_config")
    if not fields:
        return None
    try:
        method = str(fields.get("quant_method") or "").lower()
        if method not in _READERS:
            _refuse(_foreign_name(fields, method))
        rules = tuple(_READERS[method](fields))
        cache = fields.get("kv_cache_scheme")
        if cache and (cache.get("type"), cache.get("num_bits", 8)) != ("float", 8):
            _refuse(f"a cache of {cache.get('type')}{cache.get('num_bits')}")
        return QuantizationConfig(method, rules, has_cache_scheme=bool(cache))
    except (AttributeError, TypeError, re.error) as error:
        raise ValueError(f"config.json has a quantization_config that is not well formed ({error})") from error


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"config.json has a quantization_config for {what}, which is not supported; these are: {_SUPPORTED}. If its "
        'weights are no longer quantized, pass hf_overrides={"quantization_config": None}'
    )


def _foreign_name(fields: Fields, method: str) -> str:
    if "load_in_4bit" in fields or "load_in_8bit" in fields:
        return "bitsandbytes"
    algorithm = fields.get("quant_algo") or fields.get("quantization", {}).get("quant_algo")  # ModelOpt's
    name = repr(method)[:80] if method else "a method that it doesn't name"
    return f"{name} ({algorithm!s:.40})" if algorithm else name


def _rule(pattern: str, stored: Format | None) -> Rule:
    return Rule(re.compile(pattern), stored)


def _skipped(fields: Fields) -> list[Rule]:
    """Writers name a module by its start, its end or a part between, some with a star for any text."""
    names = fields.get("modules_to_not_convert") or fields.get("ignored_layers") or ()
    patterns = (re.escape(name).replace(r"\.\*", ".*").replace(r"\*", ".*") for name in names)
    return [_rule(rf"(.*\.)?{pattern}(\.|$)", None) for pattern in patterns]


def _size(name: str, value: Any) -> int:
    if type(value) is not int or not 1 <= value <= _MAX_GROUP_SIZE:
        raise ValueError(f"config.json's quantization_config has {name}={value!r:.80}; it must be a positive integer")
    return value


def _group_size(value: Any) -> int | None:
    return None if value in (-1, None) else _size("group_size", value)


def _block(name: str, value: Any) -> tuple[int, int]:
    sizes = [int(size) for size in value.split("x") if size.isdecimal()] if isinstance(value, str) else value
    if len(sizes) != 2:
        raise ValueError(f"config.json's quantization_config has {name}={value!r:.80}; it must hold two sizes")
    return _size(name, sizes[0]), _size(name, sizes[1])


def _read_fp8(fields: Fields) -> list[Rule]:
    if (kind := fields.get("fmt", "e4m3")) != "e4m3":
        _refuse(f"FP8 in the format {kind!s:.40}")
    if (kind := fields.get("expert_dtype", "fp8")) != "fp8":
        _refuse(f"FP8 with experts in {kind!s:.40}")
    sizes = fields.get("weight_block_size")
    block = None if sizes is None else _block("weight_block_size", sizes)
    formats = [Fp8Format(block, "_scale"), Fp8Format(block, "_scale_inv")]
    if "weight_block_size" not in fields:  # vLLM then expects no blocks, and transformers its own default
        formats[1] = Fp8Format(_DEFAULT_BLOCK, "_scale_inv")
    return [*_skipped(fields), *(_rule(_ANY_MODULE, one) for one in formats)]


def _read_mxfp4(fields: Fields) -> list[Rule]:
    return [*_skipped(fields), _rule(_ANY_MODULE, Mxfp4Format())]


def _read_awq(fields: Fields) -> list[Rule]:
    if (bits := fields.get("bits", fields.get("w_bit", 4))) != 4:
        _refuse(f"AWQ in {bits!s:.20} bits")
    for layout in (fields.get("version"), fields.get("format"), fields.get("checkpoint_format")):
        if layout and layout.lower() != "gemm":
            _refuse(f"AWQ in the layout {layout:.40}")
    if fields.get("backend") == "llm-awq":
        _refuse("AWQ in the layout llm-awq")
    group_size = _group_size(fields.get("group_size", fields.get("q_group_size", 128)))
    stored = AwqFormat(group_size, has_zeros=bool(fields.get("zero_point", True)))
    return [*_skipped(fields), _rule(_ANY_MODULE, stored)]


def _read_gptq(fields: Fields) -> list[Rule]:
    rules = _skipped(fields)
    for pattern, changes in (fields.get("dynamic") or {}).items():
        stored = None if pattern.startswith("-:") else _gptq_format({**fields, **changes})
        rules.append(_rule(re.sub(r"^[-+]:", "", pattern), stored))
    listed = [name for names in fields.get("modules_in_block_to_quantize") or () for name in names]
    patterns = [rf".*\.{re.escape(name)}$" for name in listed] or [_ANY_MODULE]
    return [*rules, *(_rule(pattern, _gptq_format(fields)) for pattern in patterns)]


def _gptq_format(fields: Fields) -> Format:
    if (bits := fields.get("bits", 4)) != 4:
        _refuse(f"GPTQ in {bits!s:.20} bits")
    layout = (fields.get("checkpoint_format") or fields.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or fields.get("is_marlin_format"):
        _refuse(f"GPTQ in the layout {'marlin' if fields.get('is_marlin_format') else layout:.40}")
    if rotation := fields.get("rotation"):
        _refuse(f"GPTQ with the rotation {rotation!s:.40}")
    group_size = _group_size(fields.get("group_size", 128))
    if fields.get("desc_act") and group_size is not None and not fields.get("static_groups"):
        _refuse(f"GPTQ with {REORDERED_GROUPS}")
    return GptqFormat(group_size, has_zeros=not fields.get("sym", True), is_v1=layout == "gptq")


def _read_compressed_tensors(fields: Fields) -> list[Rule]:
    if (fields.get("sparsity_config") or {}).get("format", "dense") != "dense":
        _refuse("compressed-tensors with packed sparse weights")
    for transform in (fields.get("transform_config") or {}).get("config_groups", {}).values():
        if any(not use.get("location", "").startswith("weight_") for use in transform.get("apply", ())):
            _refuse("compressed-tensors with transforms of activations")
    targets = []
    for group in (fields.get("config_groups") or {}).values():
        if group.get("weights"):
            stored = _compressed_format(group["weights"], group.get("format") or fields.get("format"))
            targets += [(target, stored) for target in group.get("targets", ())]
    # As in compressed-tensors, a name comes before a pattern, and that before a class.
    targets.sort(key=lambda pair: (_is_class(pair[0]), pair[0].startswith("re:"), pair[0]))
    ignored = [(target, None) for target in fields.get("ignore") or ()]
    return [_rule(_target_pattern(target), stored) for target, stored in (*ignored, *targets)]


def _is_class(target: str) -> bool:
    return target.isidentifier() and target[0].isupper()


def _target_pattern(target: str) -> str:
    if target == "Linear":
        return _ANY_MODULE
    return target.removeprefix("re:") if target.startswith("re:") else f"{re.escape(target)}$"


def _compressed_format(weights: Fields, layout: str | None) -> Format:
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    strategy = weights.get("strategy") or "tensor"
    group_size = _group_size(weights.get("group_size"))
    is_symmetric = bool(weights.get("symmetric", True))
    if kind == "float4" and strategy == "tensor_group":
        _refuse("NVFP4")
    if layout == "dense":
        _refuse("compressed-tensors that was saved uncompressed")
    if weights.get("actorder") in (True, "group", "dynamic"):
        _refuse(f"compressed-tensors with {REORDERED_GROUPS}")
    if kind == "float8" and is_symmetric and layout != "mxfp8-quantized":
        if strategy == "block":
            return Fp8Format(_block("block_structure", weights.get("block_structure")))
        return Fp8Format(None if group_size is None else (1, group_size))
    if kind == "float4" and group_size == 32:
        return PackedMxfp4Format()
    if kind == "int4" and strategy in ("group", "channel") and layout not in ("int-quantized", "marlin-24"):
        return PackedInt4Format(group_size, has_zeros=not is_symmetric)
    _refuse(f"compressed-tensors in {kind:.20} by {strategy:.20} ({layout!s:.40})")


_READERS: dict[str, Callable[[Fields], list[Rule]]] = {
    "fp8": _read_fp8,
    "fbgemm_fp8": _read_fp8,
    "compressed-tensors": _read_compressed_tensors,
    "awq": _read_awq,
    "gptq": _read_gptq,
    "mxfp4": _read_mxfp4,
}
