"""Reads the `quantization_config` of config.json: which formats a checkpoint has, and which modules have each."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from ...utils.checks import with_integers
from .formats.base import Format
from .formats.fp8 import Fp8Format
from .formats.integers import (
    DEQUANTIZED_BITS,
    REORDERED_GROUPS,
    AwqFormat,
    DequantizedGptqFormat,
    GptqFormat,
    PackedInt4Format,
)
from .formats.mxfp4 import Mxfp4Format, PackedMxfp4Format

type Fields = Mapping[str, Any]

_ANY_MODULE = ""
_SUPPORTED = "FP8, compressed-tensors in FP8 or 4 bits, AWQ in 4 bits, GPTQ and AutoRound in 2, 4 or 8 bits, and MXFP4"
_MAX_GROUP_SIZE = 1 << 20

_DEFAULT_BLOCK = (128, 128)

_PLAIN_BITS = 16
# By AutoRound's `packing_format`, the layout of GPTQ that it means.
_GPTQ_LAYOUTS = {
    "auto": "gptq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
}
_AWQ_PACKINGS = ("auto_round:auto_awq", "auto_round:awq")
_ROTATIONS = ("rotation_config", "spinquant_config", "hadamard_config")
_NAME_IN_A_LAYER = re.compile(r"[\w.]+\.\d+\.[\w.]+")


class Rule(NamedTuple):
    target: re.Pattern[str] | str  # a pattern for the start of a module's name; or its name, or that of one around it
    format: Format | None  # None: such a module isn't quantized


@dataclasses.dataclass(frozen=True)
class QuantizationConfig:
    method: str
    rules: tuple[Rule, ...]  # one that names a module decides, or else the first whose pattern matches
    has_cache_scheme: bool = False  # it was calibrated for an FP8 cache

    @functools.cached_property
    def formats(self) -> list[Format]:
        return list(dict.fromkeys(one.format for one in self.rules if one.format is not None))

    def format_for(self, module_names: Sequence[str], among: Sequence[Format | None]) -> Format | None:
        """Returns the format, of those `among`, for a module that may go by any of these names."""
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
    """Returns a checkpoint's quantization, or None if it has none. It raises for one that is not supported."""
    fields = with_integers(raw_config.get("quantization_config") or raw_config.get("compression_config"))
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


def _rule(pattern: str, stored: Format | None) -> Rule:
    return Rule(re.compile(pattern), stored)


def _skipped(fields: Fields) -> list[Rule]:
    """Returns rules for the plain modules. Writers name one by its start, its end or its middle, some with a star."""
    names = fields.get("modules_to_not_convert") or fields.get("ignored_layers") or ()
    patterns = (re.escape(name).replace(r"\.\*", ".*").replace(r"\*", ".*") for name in names)
    return [_rule(rf"(.*\.)?{pattern}(\.|$)", None) for pattern in patterns]


def _checked_size(name: str, value: Any) -> int:
    if type(value) is not int or not 1 <= value <= _MAX_GROUP_SIZE:
        raise ValueError(f"config.json's quantization_config has {name}={value!r:.80}; it must be a positive integer")
    return value


def _group_size_of(value: Any) -> int | None:
    return None if value in (-1, None) else _checked_size("group_size", value)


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
    return _checked_size(name, sizes[0]), _checked_size(name, sizes[1])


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
    group_size = _group_size_of(weights.get("group_size"))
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


def _read_awq(fields: Fields) -> list[Rule]:
    if (bits := fields.get("bits", fields.get("w_bit", 4))) != 4:
        _refuse(f"AWQ in {bits!s:.20} bits")
    for layout in (fields.get("version"), fields.get("format"), fields.get("checkpoint_format")):
        if layout and layout.lower() != "gemm":
            _refuse(f"AWQ in the layout {layout:.40}")
    if fields.get("backend") == "llm-awq":
        _refuse("AWQ in the layout llm-awq")
    group_size = _group_size_of(fields.get("group_size", fields.get("q_group_size", 128)))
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


def _gptq_format(fields: Fields, method: str = "GPTQ") -> Format | None:
    if (bits := fields.get("bits", 4)) == _PLAIN_BITS:
        return None
    if bits not in (4, *DEQUANTIZED_BITS):
        _refuse(f"{method} in {bits!s:.20} bits")
    if fields.get("adapter"):
        _refuse("GPTQ with an adapter that corrects its errors (EoRA)")
    layout = (fields.get("checkpoint_format") or fields.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or fields.get("is_marlin_format"):
        _refuse(f"GPTQ in the layout {'marlin' if fields.get('is_marlin_format') else layout:.40}")
    if rotation := fields.get("rotation"):
        _refuse(f"GPTQ with the rotation {rotation!s:.40}")
    group_size = _group_size_of(fields.get("group_size", 128))
    has_zeros = not fields.get("sym", True)
    is_reordered = bool(fields.get("desc_act")) and group_size is not None and not fields.get("static_groups")
    if bits in DEQUANTIZED_BITS:
        return DequantizedGptqFormat(group_size, has_zeros, bits, is_v1=layout == "gptq", is_reordered=is_reordered)
    if is_reordered:
        _refuse(f"{method} in 4 bits with {REORDERED_GROUPS}")
    return GptqFormat(group_size, has_zeros, is_v1=layout == "gptq")


def _read_auto_round(fields: Fields) -> list[Rule]:
    rules = _skipped(fields)
    for name, changes in (fields.get("extra_config") or {}).items():
        given = {field: value for field, value in changes.items() if value is not None}
        stored = _auto_round_format({**fields, **given})
        # A model with experts may list tens of thousands of modules, which are too many to try as patterns.
        rules.append(Rule(name, stored) if _NAME_IN_A_LAYER.fullmatch(name) else _rule(f".*?(?:{name})", stored))
    default = _auto_round_format(fields)
    if blocks := fields.get("block_name_to_quantize"):
        names = blocks.split(",") if isinstance(blocks, str) else blocks
        starts = [start for name in names for start in ([name] if isinstance(name, str) else name)]
        rules += [*(_rule(re.escape(start.strip()), default) for start in starts), _rule(_ANY_MODULE, None)]
    return [*rules, _rule(_ANY_MODULE, default)]


def _auto_round_format(fields: Fields) -> Format | None:
    if rotation := next(filter(fields.get, _ROTATIONS), None):
        _refuse(f"AutoRound with a {rotation}")
    if (bits := fields.get("bits", 4)) >= _PLAIN_BITS:
        return None
    if (kind := fields.get("data_type") or "int") not in ("int", "int_sym", "int_asym"):
        _refuse(f"AutoRound in {kind!s:.40}")
    if (activation_bits := fields.get("act_bits") or _PLAIN_BITS) < _PLAIN_BITS:
        _refuse(f"AutoRound with activations in {activation_bits} bits")
    packing = fields.get("packing_format") or "auto"
    if packing in _AWQ_PACKINGS:
        if bits != 4:
            _refuse(f"AutoRound in {bits} bits, packed as AWQ")
        return AwqFormat(_group_size_of(fields.get("group_size", 128)), has_zeros=True)
    if packing not in _GPTQ_LAYOUTS:
        _refuse(f"AutoRound with the packing_format {packing!s:.40}")
    return _gptq_format({**fields, "checkpoint_format": _GPTQ_LAYOUTS[packing]}, method="AutoRound")


_READERS: dict[str, Callable[[Fields], list[Rule]]] = {
    "fp8": _read_fp8,
    "fbgemm_fp8": _read_fp8,
    "compressed-tensors": _read_compressed_tensors,
    "awq": _read_awq,
    "gptq": _read_gptq,
    "auto-round": _read_auto_round,
    "mxfp4": _read_mxfp4,
}
