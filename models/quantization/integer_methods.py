"""Reads the `quantization_config` of AWQ, GPTQ and AutoRound. AutoRound stores matrices as the other two do."""

import re

from .formats.base import Format
from .formats.int4 import REORDERED_GROUPS, AwqFormat, GptqFormat
from .formats.widened import WIDENED_BITS, WidenedGptqFormat
from .rules import ANY_MODULE, Fields, Rule, group_size_of, refuse, rule, skipped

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


def read_awq(fields: Fields) -> list[Rule]:
    if (bits := fields.get("bits", fields.get("w_bit", 4))) != 4:
        refuse(f"AWQ in {bits!s:.20} bits")
    for layout in (fields.get("version"), fields.get("format"), fields.get("checkpoint_format")):
        if layout and layout.lower() != "gemm":
            refuse(f"AWQ in the layout {layout:.40}")
    if fields.get("backend") == "llm-awq":
        refuse("AWQ in the layout llm-awq")
    group_size = group_size_of(fields.get("group_size", fields.get("q_group_size", 128)))
    stored = AwqFormat(group_size, has_zeros=bool(fields.get("zero_point", True)))
    return [*skipped(fields), rule(ANY_MODULE, stored)]


def read_gptq(fields: Fields) -> list[Rule]:
    rules = skipped(fields)
    for pattern, changes in (fields.get("dynamic") or {}).items():
        stored = None if pattern.startswith("-:") else _gptq_format({**fields, **changes})
        rules.append(rule(re.sub(r"^[-+]:", "", pattern), stored))
    listed = [name for names in fields.get("modules_in_block_to_quantize") or () for name in names]
    patterns = [rf".*\.{re.escape(name)}$" for name in listed] or [ANY_MODULE]
    return [*rules, *(rule(pattern, _gptq_format(fields)) for pattern in patterns)]


def _gptq_format(fields: Fields, method: str = "GPTQ") -> Format | None:
    if (bits := fields.get("bits", 4)) == _PLAIN_BITS:
        return None
    if bits not in (4, *WIDENED_BITS):
        refuse(f"{method} in {bits!s:.20} bits")
    if fields.get("adapter"):
        refuse("GPTQ with an adapter that corrects its errors (EoRA)")
    layout = (fields.get("checkpoint_format") or fields.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or fields.get("is_marlin_format"):
        refuse(f"GPTQ in the layout {'marlin' if fields.get('is_marlin_format') else layout:.40}")
    if rotation := fields.get("rotation"):
        refuse(f"GPTQ with the rotation {rotation!s:.40}")
    group_size = group_size_of(fields.get("group_size", 128))
    has_zeros = not fields.get("sym", True)
    is_reordered = bool(fields.get("desc_act")) and group_size is not None and not fields.get("static_groups")
    if bits in WIDENED_BITS:
        return WidenedGptqFormat(bits, group_size, has_zeros, is_v1=layout == "gptq", is_reordered=is_reordered)
    if is_reordered:
        refuse(f"{method} in 4 bits with {REORDERED_GROUPS}")
    return GptqFormat(group_size, has_zeros, is_v1=layout == "gptq")


def read_auto_round(fields: Fields) -> list[Rule]:
    rules = skipped(fields)
    for name, changes in (fields.get("extra_config") or {}).items():
        given = {field: value for field, value in changes.items() if value is not None}
        stored = _auto_round_format({**fields, **given})
        # A model with experts may list tens of thousands of modules, which are too many to try as patterns.
        rules.append(Rule(name, stored) if _NAME_IN_A_LAYER.fullmatch(name) else rule(f".*?(?:{name})", stored))
    default = _auto_round_format(fields)
    if blocks := fields.get("block_name_to_quantize"):
        names = blocks.split(",") if isinstance(blocks, str) else blocks
        starts = [start for name in names for start in ([name] if isinstance(name, str) else name)]
        rules += [*(rule(re.escape(start.strip()), default) for start in starts), rule(ANY_MODULE, None)]
    return [*rules, rule(ANY_MODULE, default)]


def _auto_round_format(fields: Fields) -> Format | None:
    if rotation := next(filter(fields.get, _ROTATIONS), None):
        refuse(f"AutoRound with a {rotation}")
    if (bits := fields.get("bits", 4)) >= _PLAIN_BITS:
        return None
    if (kind := fields.get("data_type") or "int") not in ("int", "int_sym", "int_asym"):
        refuse(f"AutoRound in {kind!s:.40}")
    if (activation_bits := fields.get("act_bits") or _PLAIN_BITS) < _PLAIN_BITS:
        refuse(f"AutoRound with activations in {activation_bits} bits")
    packing = fields.get("packing_format") or "auto"
    if packing in _AWQ_PACKINGS:
        if bits != 4:
            refuse(f"AutoRound in {bits} bits, packed as AWQ")
        return AwqFormat(group_size_of(fields.get("group_size", 128)), has_zeros=True)
    if packing not in _GPTQ_LAYOUTS:
        refuse(f"AutoRound with the packing_format {packing!s:.40}")
    return _gptq_format({**fields, "checkpoint_format": _GPTQ_LAYOUTS[packing]}, method="AutoRound")
