"""The forms that a prompt may have."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from ...utils import checks
from .model_inputs import MODALITIES

type Prompt = str | Mapping[str, Any] | Sequence[int] | ArrayLike

_FORMS = 'a string, a list or array of ids, {"prompt": text} or {"prompt_token_ids": ids}'
_OPTIONAL_KEYS = {"cache_salt", "multi_modal_data", "token_type_ids"}


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any]]  # {"audio": (samples, sample_rate)}


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only handed back with the result
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any]]
    token_type_ids: NotRequired[list[int]]


class ParsedPrompt(NamedTuple):
    text: str | None  # None for a prompt given as ids alone
    token_ids: list[int] | None  # None for one that is still to be tokenized
    cache_salt: str | None
    token_type_ids: list[int] | None  # None: all are 0
    media: dict[str, Any]  # by modality, as it was given


def parse_prompt(name: str, prompt: Any, check_length: Callable[[int], None]) -> ParsedPrompt:
    """Checks a prompt's form. `check_length` gets the number of its ids before they are copied."""
    if _is_ids(prompt):
        prompt = {"prompt_token_ids": prompt}
    checks.instance(name, prompt, str | Mapping, _FORMS)
    fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if "encoder_prompt" in fields:
        return _parse_encoder_and_decoder(name, fields, check_length)
    if fields.keys() - _OPTIONAL_KEYS not in ({"prompt"}, {"prompt_token_ids"}, {"prompt", "prompt_token_ids"}):
        raise ValueError(f"{name} has the keys {checks.brief(list(fields))}; it must be {_FORMS}")
    text = fields.get("prompt")
    has_ids = "prompt_token_ids" in fields
    if text is not None or not has_ids:
        checks.instance(f"the text of {name}", text, str, "a string")
    cache_salt = fields.get("cache_salt")
    checks.instance(f"cache_salt of {name}", cache_salt, str | None, "a string")
    token_ids = _read_ids(name, fields["prompt_token_ids"], check_length) if has_ids else None
    token_types = fields.get("token_type_ids")
    if token_types is not None:
        token_types = _read_ids(name, token_types, check_length, "token_type_ids")
        if token_ids is None or len(token_types) != len(token_ids):
            raise ValueError(f"{name} has {len(token_types)} token_type_ids, and needs as many prompt_token_ids")
    return ParsedPrompt(text, token_ids, cache_salt, token_types, _read_media(name, fields.get("multi_modal_data")))


def _parse_encoder_and_decoder(
    name: str, fields: Mapping[str, Any], check_length: Callable[[int], None]
) -> ParsedPrompt:
    """Reads vLLM's form with `encoder_prompt` and `decoder_prompt`."""
    for key in fields:
        checks.one_of(f"each key of {name}", key, ("encoder_prompt", "decoder_prompt"))
    encoder = parse_prompt(f"encoder_prompt of {name}", fields["encoder_prompt"], check_length)
    decoder_prompt = fields.get("decoder_prompt")
    decoder = parse_prompt(name, "" if decoder_prompt is None else decoder_prompt, check_length)
    if encoder.text or encoder.token_ids or not encoder.media or decoder.media:
        raise ValueError(f"{name} must have its audio in encoder_prompt, and all its text in decoder_prompt")
    return decoder._replace(media=encoder.media, cache_salt=decoder.cache_salt or encoder.cache_salt)


def _read_media(name: str, multi_modal_data: Any) -> dict[str, Any]:
    checks.instance(f"multi_modal_data of {name}", multi_modal_data, Mapping | None, "a dictionary")
    if others := [kind for kind in multi_modal_data or () if kind not in MODALITIES]:
        known = " or ".join(map(repr, MODALITIES))
        raise ValueError(
            f"{name} has multi_modal_data of the kind {checks.brief(others[0])}; only {known} is supported"
        )
    return {kind: data for kind, data in (multi_modal_data or {}).items() if data is not None}


def as_prompt_list(prompts: Any) -> Sequence[Any]:
    """Returns a list for one prompt, a list of prompts, or a matrix with a prompt in each row."""
    if hasattr(prompts, "__array__"):
        array = np.asarray(prompts)
        if array.ndim > 1:
            return list(array)
        if array.ndim == 1 and array.size and _is_number(array[0]):
            return [array]
        prompts = array.tolist()
    return prompts if isinstance(prompts, list | tuple) and not (prompts and _is_number(prompts[0])) else [prompts]


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) or (getattr(value, "shape", None) == () and not isinstance(value, str))


def _is_ids(prompt: Any) -> bool:
    if isinstance(prompt, list | tuple | range):
        return not prompt or _is_number(prompt[0])
    return getattr(prompt, "ndim", 0) > 0


def _read_ids(name: str, ids: Any, check_length: Callable[[int], None], key: str = "prompt_token_ids") -> list[int]:
    if hasattr(ids, "__array__"):
        check_length(math.prod(np.shape(ids)))
        ids = np.asarray(ids).tolist()
    checks.instance(f"{key} of {name}", ids, list | tuple | range, "a list of integers")
    check_length(checks.length(ids))
    return [token if type(token) is int else checks.integer(f"each id of {name}", token) for token in ids]
