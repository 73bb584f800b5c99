"""PEFT's adapter_config.json: what it asks for, and which modules it means."""

import math
import re
from collections.abc import Mapping
from typing import Any, Self

from ..checkpoint.checkpoint import ADAPTER_CONFIG, Checkpoint

MERGE_ADVICE = "To run it, save the result of PEFT's merge_and_unload(), and load that as the model"
_NOT_MERGEABLE = "It can't be merged into the model either, so run it with PEFT"

# By field: the feature, and what to do.
_UNSUPPORTED = {
    "use_dora": ("DoRA", MERGE_ADVICE),
    "lora_bias": ("a bias on LoRA's B", MERGE_ADVICE),
    "layer_replication": ("repeating layers", "Run it with PEFT"),
    "target_parameters": ("adapting bare parameters", MERGE_ADVICE),
    "alora_invocation_tokens": ("Activated LoRA", _NOT_MERGEABLE),
    "use_qalora": ("QALoRA", _NOT_MERGEABLE),
    "use_bdlora": ("block-diagonal LoRA", MERGE_ADVICE),
    "arrow_config": ("Arrow routing", _NOT_MERGEABLE),
    "kasa_config": ("KaSA", MERGE_ADVICE),
}
_SUB_CONFIGS = ("use_bdlora", "arrow_config", "kasa_config")  # an empty one stands for its defaults
_FOLLOWED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "task_type"),
}
# These fields matter only to training, or to features that are refused by another field or by their tensors.
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "megatron_config", "megatron_core", "runtime_config", "merge_weights"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"),
    *("monteclora_config", "qalora_group_size"),
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),  # ms-swift's: the type and the learning rates to train with
}
# These ways to start take part of the base weights into the adapter, which is then right only beside what they left.
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_KEEPING_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_PROMPT_METHODS = ("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "ADAPTION_PROMPT", "CPT")
_DEFAULT_RANK_AND_ALPHA = 8
_DEFAULT_TARGETS = ["q_proj", "v_proj", "c_attn", "query", "value"]  # PEFT's, for the families that it has any for
_CLASSIFIERS = ("classifier", "score")
_TIED_MODULES = ("embed_tokens", "lm_head")  # `ensure_weight_tying` knows them by these names alone


class AdapterConfig:
    """An adapter's settings. A module goes by its name in the trainer's model, such as model.layers.0.mlp.up_proj."""

    def __init__(self, fields: Mapping[str, Any], is_tied: bool) -> None:
        self._fields = fields
        self._saved = list(fields.get("modules_to_save") or ())
        self.is_tied = is_tied  # the model's head is its embedding
        self.starts_at_random = fields.get("init_lora_weights") is False  # other starts change nothing in the model
        self.has_targets = bool(fields.get("target_modules"))
        base = fields.get("base_model_name_or_path")
        self.base_note = f" (it names {base!r:.200})" if base else ""
        ties = is_tied and bool(fields.get("ensure_weight_tying"))
        # Either flag makes the other of the embedding and the head follow the one that the config names.
        self.ties_saved_modules = ties and _names_a_tied_module(self._saved)
        self.ties_lora = ties and not self.ties_saved_modules and _names_a_tied_module(fields.get("target_modules"))

    @classmethod
    def read(cls, source: Checkpoint, is_tied: bool) -> Self:
        if not source.has(ADAPTER_CONFIG):
            inner = sorted(path.parent.name for path in source.folder.glob(f"*/{ADAPTER_CONFIG}"))
            advice = f"one of the folders in it, {inner!r:.200}" if inner else "what PEFT's save_pretrained wrote"
            raise ValueError(f"it has no {ADAPTER_CONFIG}, so it is not a PEFT adapter; give {advice}")
        fields = source.read_json(ADAPTER_CONFIG)
        _check_supported(fields)
        _check_names(fields)
        return cls(fields, is_tied)

    def note_stored_classifier(self) -> None:
        """Counts the classifier as saved for SEQ_CLS, where PEFT saves it unasked. `add_adapter` saves none."""
        if self._fields.get("task_type") == "SEQ_CLS":
            self._saved += _CLASSIFIERS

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

    def saves(self, module: str) -> bool:
        """Returns whether `modules_to_save` has this module, or one that holds it."""
        return any(f".{name}." in f".{module}." for name in self._saved)

    def trained_tokens(self, module: str, is_embedding: bool) -> list[int]:
        """Returns the rows of this module that `trainable_token_indices` names. A plain list is for the embedding."""
        by_module = self._fields.get("trainable_token_indices") or []
        if isinstance(by_module, dict):
            ids: Any = next((own for name, own in by_module.items() if _matches([name], module)), [])
        else:
            ids = by_module if is_embedding else []
        are_ids = isinstance(ids, list) and all(type(one) is int and one >= 0 for one in ids)
        if not are_ids or len(set(ids)) < len(ids):
            raise ValueError(f"{ADAPTER_CONFIG} has trainable_token_indices={ids!r:.80}; they must be distinct ids")
        return list(ids)

    def check_default_targets(self, modules: list[str]) -> None:
        """Raises unless PEFT would apply the LoRA weights of these modules under a config with no `target_modules`."""
        if others := [module for module in modules if not _matches(_DEFAULT_TARGETS, module)]:
            raise ValueError(
                f"{ADAPTER_CONFIG} has no target_modules, so PEFT would skip the weights of {others[0]}; list the "
                "adapter's modules there"
            )

    def targets(self, module: str, is_inner_linear: bool) -> bool:
        """Returns whether PEFT gives a module LoRA. "all-linear" means the inner linears: no embedding or head."""
        try:
            targets = self._fields["target_modules"]
            if self.saves(module) or _matches(self._fields.get("exclude_modules") or [], module):
                return False
            if isinstance(targets, str):
                return is_inner_linear if targets.lower() == "all-linear" else _matches(targets, module)
            # A module that is named in full counts in any layer.
            return module in targets or (_matches(targets, module) and self._is_in_chosen_layer(module))
        except (TypeError, re.error) as error:
            raise ValueError(
                f"{ADAPTER_CONFIG} has an unusable exclude_modules, layers_to_transform or layers_pattern: {error}"
            ) from error

    def _is_in_chosen_layer(self, module: str) -> bool:
        chosen = self._fields.get("layers_to_transform")
        if chosen is None or chosen == []:
            return True
        lists = self._fields.get("layers_pattern") or [r"[^.]*"]
        patterns = (rf"(?:^|\.){name}\.(?P<index>\d+)\." for name in ([lists] if isinstance(lists, str) else lists))
        layer = next(filter(None, (re.search(pattern, module) for pattern in patterns)), None)
        return layer is not None and int(layer["index"]) in ([chosen] if isinstance(chosen, int) else chosen)

    def _setting(self, name: str, patterns: str, module: str) -> Any:
        try:
            pairs = (self._fields.get(patterns) or {}).items()
            found = [value for pattern, value in pairs if re.fullmatch(rf"(.*\.)?({pattern})", module)]
        except (AttributeError, re.error) as error:
            raise ValueError(f"{ADAPTER_CONFIG} has an unusable {patterns}: {error}") from error
        return found[0] if found else self._fields.get(name, _DEFAULT_RANK_AND_ALPHA)


def _matches(selection: str | list[str], module: str) -> bool:
    """Returns whether a module is selected, by a pattern for its whole name or by a list of endings."""
    if isinstance(selection, str):
        return re.fullmatch(selection, module) is not None
    return any(f".{module}".endswith(f".{ending}") for ending in selection)


def _names_a_tied_module(selection: str | list[str] | None) -> bool:
    if isinstance(selection, str):
        return any(_matches(selection, name) for name in _TIED_MODULES)
    return any(name.rpartition(".")[2] in _TIED_MODULES for name in selection or ())


def _check_names(fields: Mapping[str, Any]) -> None:
    for name, takes_pattern in (("target_modules", True), ("modules_to_save", False)):
        selection = fields.get(name) or []
        if takes_pattern and isinstance(selection, str):
            try:
                re.compile(selection)
            except re.error as error:
                raise ValueError(f"{ADAPTER_CONFIG} has an unusable {name}: {error}") from error
        elif not isinstance(selection, list) or not all(isinstance(one, str) for one in selection):
            raise ValueError(f"{ADAPTER_CONFIG} has an unusable {name}: {selection!r:.80} is no list of modules")


def _check_supported(fields: Mapping[str, Any]) -> None:
    if (kind := fields.get("peft_type") or "LORA") != "LORA":
        advice = _NOT_MERGEABLE if kind in _PROMPT_METHODS else MERGE_ADVICE
        raise ValueError(f"{ADAPTER_CONFIG} has peft_type={kind!r:.80}; only LORA is supported. {advice}")
    for name, (feature, advice) in _UNSUPPORTED.items():
        if fields.get(name) or (name in _SUB_CONFIGS and fields.get(name) == {}):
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
        raise ValueError(
            f"{ADAPTER_CONFIG} has the unknown settings {unknown!r:.300}, which may change what the adapter computes. "
            f"If they mattered only to training, remove them from that file. {MERGE_ADVICE}"
        )
