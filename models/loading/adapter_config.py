"""PEFT's adapter_config.json: what it asks for, and which modules it means."""

import logging
import math
import re
from collections.abc import Mapping
from typing import Any, Self

from ..family import Family
from .checkpoint import Checkpoint

logger = logging.getLogger("jax_runner")

ADAPTER_CONFIG = "adapter_config.json"
MERGE_ADVICE = "To run it, save the result of PEFT's merge_and_unload(), and load that as the model"
_NOT_MERGEABLE = "It can't be merged into the model either, so run it with PEFT"

# By field: the feature, and what to do.
_UNSUPPORTED = {
    "use_dora": ("DoRA", MERGE_ADVICE),
    "modules_to_save": ("training whole modules", MERGE_ADVICE),
    "trainable_token_indices": ("training embeddings", MERGE_ADVICE),
    "lora_bias": ("training biases", MERGE_ADVICE),
    "layer_replication": ("repeating layers", "Run it with PEFT"),
    "target_parameters": ("adapting bare parameters", MERGE_ADVICE),
    "alora_invocation_tokens": ("Activated LoRA", _NOT_MERGEABLE),
    "use_qalora": ("QALoRA", _NOT_MERGEABLE),
    "use_bdlora": ("block-diagonal LoRA", MERGE_ADVICE),
    "arrow_config": ("Arrow routing", _NOT_MERGEABLE),
    "kasa_config": ("KaSA", MERGE_ADVICE),
}
_FOLLOWED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
# They matter only to training, or to features that are refused by another field or by their tensors.
_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "megatron_config", "megatron_core", "runtime_config", "merge_weights"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"),
    *("monteclora_config", "qalora_group_size", "ensure_weight_tying"),
}
# These take part of the base weights into the adapter, which is then right only beside what they left.
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_KEEPING_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_PROMPT_METHODS = ("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "ADAPTION_PROMPT", "CPT")
_DEFAULT_RANK_AND_ALPHA = 8


class AdapterConfig:
    """Modules go by their names in the model that was trained, such as model.layers.0.mlp.up_proj."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = fields
        self.bias = fields.get("bias") or "none"
        self.has_targets = bool(fields.get("target_modules"))
        base = fields.get("base_model_name_or_path")
        self.base_note = f" (it names {base!r:.200})" if base else ""

    @classmethod
    def read(cls, source: Checkpoint, family: Family) -> Self:
        if not (source.folder / ADAPTER_CONFIG).is_file():
            inner = sorted(path.parent.name for path in source.folder.glob(f"*/{ADAPTER_CONFIG}"))
            advice = f"one of the folders in it, {inner!r:.200}" if inner else "what PEFT's save_pretrained wrote"
            raise ValueError(f"it has no {ADAPTER_CONFIG}, so it is not a PEFT adapter; give {advice}")
        fields = source.read_json(ADAPTER_CONFIG)
        if isinstance(saved := fields.get("modules_to_save"), list):
            fields["modules_to_save"] = [name for name in saved if not re.search(family.unused_tensors, f"{name}.")]
        _check_supported(fields)
        return cls(fields)

    def rank(self, module: str) -> int:
        rank = self._setting("r", "rank_pattern", module)
        if type(rank) is not int or rank < 1:
            raise ValueError(f"{ADAPTER_CONFIG} has r={rank!r:.80} for {module}; it must be a rank")
        return rank

    def scale(self, module: str) -> float:
        alpha = self._setting("lora_alpha", "alpha_pattern", module)
        if type(alpha) not in (int, float):
            raise ValueError(f"{ADAPTER_CONFIG} has lora_alpha={alpha!r:.80} for {module}; it must be a number")
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self._fields.get("use_rslora") else rank)

    def targets(self, module: str) -> bool:
        try:
            targets = self._fields["target_modules"]
            if _matches(self._fields.get("exclude_modules") or [], module):
                return False
            if isinstance(targets, str):
                return targets.lower() == "all-linear" or _matches(targets, module)
            # A module that is named in full counts in any layer.
            return module in targets or (_matches(targets, module) and self._is_in_chosen_layer(module))
        except (TypeError, re.error) as error:
            raise ValueError(
                f"{ADAPTER_CONFIG} has an unusable target_modules, exclude_modules or layers_to_transform: {error}"
            ) from error

    def _is_in_chosen_layer(self, module: str) -> bool:
        chosen = self._fields.get("layers_to_transform")
        if chosen is None or chosen == []:
            return True
        # A text model has one list of layers, so layers_pattern can name no other.
        layer = re.search(r"\.(\d+)\.", module)
        return layer is not None and int(layer[1]) in ([chosen] if isinstance(chosen, int) else chosen)

    def _setting(self, name: str, patterns: str, module: str) -> Any:
        try:
            pairs = (self._fields.get(patterns) or {}).items()
            found = [value for pattern, value in pairs if re.fullmatch(rf"(.*\.)?({pattern})", module)]
        except (AttributeError, re.error) as error:
            raise ValueError(f"{ADAPTER_CONFIG} has an unusable {patterns}: {error}") from error
        return found[0] if found else self._fields.get(name, _DEFAULT_RANK_AND_ALPHA)


def _matches(selection: str | list[str], module: str) -> bool:
    """A string is a pattern for the whole name, and a list holds endings of it."""
    if isinstance(selection, str):
        return re.fullmatch(selection, module) is not None
    return any(f".{module}".endswith(f".{ending}") for ending in selection)


def _check_supported(fields: Mapping[str, Any]) -> None:
    if (kind := fields.get("peft_type") or "LORA") != "LORA":
        advice = _NOT_MERGEABLE if kind in _PROMPT_METHODS else MERGE_ADVICE
        raise ValueError(f"{ADAPTER_CONFIG} has peft_type={kind!r:.80}; only LORA is supported. {advice}")
    for name, (feature, advice) in _UNSUPPORTED.items():
        if fields.get(name):
            raise ValueError(f"{ADAPTER_CONFIG} has {name}={fields[name]!r:.80}; {feature} is not supported. {advice}")
    start = str(fields.get("init_lora_weights"))
    if start.lower().startswith(_CHANGING_THE_BASE):
        raise ValueError(
            f"{ADAPTER_CONFIG} has init_lora_weights={start!r:.80}, which changes the base weights. {MERGE_ADVICE}; or "
            "make a plain adapter with save_pretrained(path_initial_model_for_weight_conversion=...), where PEFT can"
        )

    # A later PEFT writes all its new fields, and those that are switched off are empty.
    known = _FOLLOWED | _WITHOUT_EFFECT | _UNSUPPORTED.keys()
    unknown = {name: value for name, value in fields.items() if value and name not in known}
    if start.lower() not in _KEEPING_THE_BASE:
        unknown["init_lora_weights"] = start
    if unknown:
        logger.warning(
            "%s has the unknown settings %.300r, and is read as plain LoRA. If they change what the adapter computes, "
            "load the result of PEFT's merge_and_unload() instead",
            ADAPTER_CONFIG,
            unknown,
        )
