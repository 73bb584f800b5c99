"""What a checkpoint says about generating: its EOS tokens and its sampling defaults."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from ...utils.checks import with_integers

logger = logging.getLogger("jax_runner")

_DEFAULT_MAX_TOKENS = 16
_SAMPLING_FIELDS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    "skip_special_tokens": "skip_special_tokens",
}
_TRANSCRIPTION_FIELDS = ("begin_suppress_tokens", "max_length")
# The other fields that change tokens in transformers, with the value at which each does nothing.
_UNBUILT_FIELDS = {
    "begin_suppress_tokens": None,
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
_FOR_SAMPLING = ("epsilon_cutoff", "eta_cutoff", "top_h", "typical_p")  # greedy decoding never reads them
_LIMITS = ("max_length", "max_time")  # they change no token, and `max_tokens` takes their place


def eos_ids(config: Mapping[str, Any], generation_config: Mapping[str, Any], tokenizer: Any) -> frozenset[int]:
    """Returns the EOS ids of all three sources. They often disagree, and a model that misses one runs on."""
    found: set[int] = set()
    for ids in (
        config.get("eos_token_id"),
        generation_config.get("eos_token_id"),
        getattr(tokenizer, "eos_token_id", None),
    ):
        listed = with_integers([] if ids is None else ids if isinstance(ids, list) else [ids])
        if not all(isinstance(token, int) for token in listed):
            raise ValueError(f"the checkpoint has eos_token_id={ids!r}; it must be an integer or a list of them")
        found.update(listed)
    return frozenset(found)


def generation_fields(generation_config: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what to save as generation_config.json. If the checkpoint had none, the fields come from config.json."""
    if generation_config and not generation_config.keys() & {"architectures", "model_type"}:
        return dict(generation_config)
    token_ids = "bos_token_id", "eos_token_id", "pad_token_id"
    others = "do_sample", "sequence_bias", "bad_words_ids", "suppress_tokens"
    names = (*token_ids, *_SAMPLING_FIELDS, *others, *_UNBUILT_FIELDS, *_LIMITS)
    return {name: config[name] for name in names if config.get(name) is not None}


def sampling_defaults(
    generation_config: Mapping[str, Any], vocab_size: int, transcribes: bool = False
) -> dict[str, Any]:
    """Returns arguments for `SamplingParams`. It raises for a field that changes tokens and can't be followed."""
    given = {name: with_integers(value) for name, value in generation_config.items() if value is not None}
    defaults = {ours: given[theirs] for theirs, ours in _SAMPLING_FIELDS.items() if theirs in given}
    if transcribes:
        defaults = _transcription_defaults(given) | defaults
        given = {name: value for name, value in given.items() if name not in _TRANSCRIPTION_FIELDS}
        # transformers forces this token. A model that names the language itself and is denied it makes up a text.
        task_id = given.get("task_to_id", {}).get("transcribe")
        given["suppress_tokens"] = [token for token in given.get("suppress_tokens", ()) if token != task_id]
    if given.get("do_sample") is False:
        defaults["temperature"] = 0.0
    if "max_tokens" not in defaults and defaults.get("min_tokens", 0) > _DEFAULT_MAX_TOKENS:
        defaults["max_tokens"] = defaults["min_tokens"]

    is_greedy = given.get("do_sample") is False
    unbuilt = [
        f"{name}={given[name]!r:.40}"
        for name, neutral in _UNBUILT_FIELDS.items()
        if given.get(name, neutral) not in (neutral, []) and not (is_greedy and name in _FOR_SAMPLING)
    ]
    bias: dict[int, float] = {}
    for name, biases in _sequence_biases(given).items():
        bias |= {ids[0]: amount for ids, amount in biases if len(ids) == 1 and 0 <= ids[0] < vocab_size}
        if any(len(ids) > 1 for ids, _ in biases):
            unbuilt.append(f"sequences of several tokens in {name}")
    if bias:
        defaults["logit_bias"] = bias
    if unbuilt:
        raise ValueError(
            f"it has {', '.join(unbuilt)}, which is not supported (`serve --generation-config vllm` ignores the file)"
        )
    if "max_new_tokens" not in given and (limits := [name for name in _LIMITS if name in given]):
        logger.warning("max_tokens limits a reply, in place of generation_config.json's %s", " and ".join(limits))
    return defaults


def _transcription_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns greedy decoding with no limit. Of the tokens that may not come first, only EOS can be kept out."""
    has_text = any(token in given.get("begin_suppress_tokens", ()) for token in _end_tokens(given))
    return {"temperature": 0.0, "max_tokens": None, "min_tokens": int(has_text)}


def _end_tokens(given: Mapping[str, Any]) -> list[int]:
    ends = given.get("eos_token_id", [])
    return ends if isinstance(ends, list) else [ends]


def _sequence_biases(given: Mapping[str, Any]) -> dict[str, list[tuple[list[int], float]]]:
    """Returns the token sequences and biases of each field. Bans come last, so that they win."""
    never_banned = [[token] for token in _end_tokens(given)]  # as in transformers
    return {
        "sequence_bias": [(ids, amount) for ids, amount in given.get("sequence_bias", ())],
        "bad_words_ids": [(ids, -math.inf) for ids in given.get("bad_words_ids", ()) if ids not in never_banned],
        "suppress_tokens": [([token], -math.inf) for token in given.get("suppress_tokens", ())],
    }
