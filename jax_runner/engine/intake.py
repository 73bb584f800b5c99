"""Checks a caller's prompt and parameters, and makes a request of them."""

import functools
import numbers
import os
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .. import checks
from .completion import Completion
from .grammars import Constraint, Grammars
from .params import LoRARequest, SamplingParams
from .readouts import PromptLogprobs, Readout
from .records import AdapterWeights, Adjustments, Sampling, TokenRules
from .request import Request, RequestGroup
from .token_rules import token_rules

type Prompt = str | Mapping[str, Any] | Sequence[int] | ArrayLike

_FORMS = 'a string, a list or array of ids, {"prompt": text} or {"prompt_token_ids": ids}'
_GREEDY = Sampling(temperature=0.0, min_p=0.0, top_k=0, top_p=1.0, seed=0)


class _Settings(NamedTuple):
    params: SamplingParams
    rules: TokenRules | None
    grammar: Any  # None without structured_outputs


class Intake:
    def __init__(
        self,
        *,
        tokenizer: Any,  # from transformers; None: ids only
        vocab_size: int,
        eos_ids: frozenset[int],
        max_model_len: int,
        max_logprobs: int,
        seed: int,
        length_note: str = "",  # why max_model_len is what it is
        read_adapter: Callable[[LoRARequest], AdapterWeights] | None = None,  # None: adapters are off
    ) -> None:
        self._grammars, self._read_adapter = Grammars(tokenizer, vocab_size, eos_ids), read_adapter
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids
        self._max_model_len, self._max_logprobs, self._length_note = max_model_len, max_logprobs, length_note
        self._seeds = random.Random(seed)

    def make_groups(
        self,
        ids: Sequence[str],
        prompts: Sequence[Any],
        params: Sequence[Any],
        names: Sequence[str] | None = None,
        loras: Any = None,
    ) -> list[RequestGroup]:
        """Makes all or none, so a refused call doesn't even use up seeds. Errors call a prompt by its name or index."""
        settings = {key: self._read_params(one) for key, one in {id(one): one for one in params}.items()}
        adapters = self._read_loras(loras, len(prompts))
        checked = [
            (
                *self._read_prompt(names[index] if names else f"prompt {index}", prompt, room=1),
                settings[id(one)],
                adapters[index],
            )
            for index, (prompt, one) in enumerate(zip(prompts, params, strict=True))
        ]
        return [self._make(request_id, *parts) for request_id, parts in zip(ids, checked, strict=True)]

    def make_readers(self, prompts: Sequence[Any], make_readout: Callable[[int], Readout], loras: Any) -> list[Request]:
        """Requests that only read their prompts, which may therefore fill the context."""
        params, requests = SamplingParams(temperature=0, max_tokens=1), []
        for index, (prompt, adapter) in enumerate(zip(prompts, self._read_loras(loras, len(prompts)), strict=True)):
            _, ids = self._read_prompt(f"prompt {index}", prompt, room=0)
            completion = Completion(ids, params, 1, self._eos_ids, None)
            requests.append(
                Request("", ids, params, _GREEDY, completion, adapter=adapter, readout=make_readout(len(ids)))
            )
        return requests

    def _make(
        self,
        request_id: str,
        text: str | None,
        prompt_ids: list[int],
        settings: _Settings,
        adapter: AdapterWeights | None,
    ) -> RequestGroup:
        (params, rules, grammar), room = settings, self._max_model_len - len(prompt_ids)
        decoder = self._tokenizer.backend_tokenizer if self._tokenizer is not None and params.detokenize else None
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        top_k = params.top_k if 0 < params.top_k < self._vocab_size else 0
        penalties, adjustments = (params.presence_penalty, params.frequency_penalty, params.repetition_penalty), None
        if rules is not None or penalties != (0, 0, 1):
            adjustments = Adjustments(*penalties, len(prompt_ids), min(params.min_tokens, room), rules is not None)
        family_key, requests = os.urandom(16) if params.n > 1 else b"", []
        for index in range(params.n):
            sampling = _GREEDY
            if not params.is_greedy:
                sampling = Sampling(params.temperature, params.min_p, top_k, params.top_p, (seed + index) % 2**64)
            max_tokens, constraint = (
                min(params.max_tokens or room, room),
                None if grammar is None else Constraint(grammar),
            )
            completion = Completion(prompt_ids, params, max_tokens, self._eos_ids, decoder, constraint)
            requests.append(
                Request(
                    request_id,
                    prompt_ids,
                    params,
                    sampling,
                    completion,
                    adjustments,
                    rules,
                    adapter,
                    family_key=family_key,
                )
            )
        if params.prompt_logprobs is not None:
            requests[0].readout = PromptLogprobs(prompt_ids, params.prompt_logprobs, decoder)
        return RequestGroup(text, requests)

    def _read_prompt(self, name: str, prompt: Any, room: int) -> tuple[str | None, list[int]]:
        if _is_ids(prompt):
            prompt = {"prompt_token_ids": prompt}
        checks.instance(name, prompt, str | Mapping, _FORMS)
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not fields or fields.keys() - {"prompt", "prompt_token_ids"}:
            raise ValueError(f"{name} has the keys {list(fields)}; it must be {_FORMS}")
        text = fields.get("prompt")
        if text is not None or "prompt_token_ids" not in fields:
            checks.instance(f"the text of {name}", text, str, "a string")
        if "prompt_token_ids" in fields:
            ids = _read_ids(name, fields["prompt_token_ids"])
        else:
            ids = self.encode(name, fields["prompt"], add_special_tokens=True)

        if not ids:
            raise ValueError(f"{name} is empty; it needs at least one token")
        if len(ids) + room > self._max_model_len:
            verb = "leave room for an answer" if room else "fit"
            raise ValueError(
                f"{name} has {len(ids)} tokens, and at most {self._max_model_len - room} {verb} "
                f"within max_model_len={self._max_model_len}{self._length_note}"
            )
        self._check_vocabulary(name, ids)
        return text, ids

    def encode(self, name: str, text: str, add_special_tokens: bool) -> list[int]:
        if self._tokenizer is None:
            raise ValueError(f'{name} is text, and there is no tokenizer; give {{"prompt_token_ids": ids}}')
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} is not valid Unicode: {error}") from error
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False) if text else []

    def _read_params(self, params: SamplingParams) -> _Settings:
        checks.instance("sampling_params", params, SamplingParams, "a SamplingParams")
        params = params.clone()
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name) or 0) > self._max_logprobs:
                raise ValueError(f"{name} must be at most max_logprobs={self._max_logprobs}, not {count}")
        for name, instead in (("stop", "stop_token_ids"), ("bad_words", "logit_bias")):
            if getattr(params, name) and self._tokenizer is None:
                raise ValueError(f"{name}={getattr(params, name)!r} needs a tokenizer; use {instead}")
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            self._check_vocabulary(name, list(getattr(params, name) or ()))
        encode = functools.partial(self.encode, "one of bad_words", add_special_tokens=False)
        grammar = None if params.structured_outputs is None else self._grammars.compile(params.structured_outputs)
        return _Settings(params, token_rules(params, self._eos_ids, self._vocab_size, encode), grammar)

    def _read_loras(self, loras: Any, count: int) -> list[AdapterWeights | None]:
        loras = loras if isinstance(loras, list | tuple) else [loras] * count
        if len(loras) != count:
            raise ValueError(f"lora_request has {len(loras)} entries for {count} prompts; give one each")
        adapters: dict[LoRARequest | None, AdapterWeights | None] = {None: None}
        for lora in loras:
            checks.instance("lora_request", lora, LoRARequest | None, "a LoRARequest, or a list of them")
            if lora not in adapters:
                if self._read_adapter is None:
                    raise ValueError("lora_request needs an LLM that was built with enable_lora=True")
                adapters[lora] = self._read_adapter(lora)
        return [adapters[lora] for lora in loras]

    def _check_vocabulary(self, name: str, ids: Sequence[int]) -> None:
        if ids and (min(ids) < 0 or max(ids) >= self._vocab_size):
            outside = next(token for token in ids if not 0 <= token < self._vocab_size)
            raise ValueError(f"{name} has the id {outside}; the vocabulary's ids are 0 to {self._vocab_size - 1}")


def as_prompt_list(prompts: Any) -> Sequence[Any]:
    """From one prompt, a list of them, or a matrix with one in each row."""
    if hasattr(prompts, "__array__"):
        prompts = np.asarray(prompts).tolist()
    return prompts if isinstance(prompts, list | tuple) and not (prompts and _is_number(prompts[0])) else [prompts]


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) or (getattr(value, "shape", None) == () and not isinstance(value, str))


def _is_ids(prompt: Any) -> bool:
    if isinstance(prompt, list | tuple | range):
        return not prompt or _is_number(prompt[0])
    return getattr(prompt, "ndim", 0) > 0


def _read_ids(name: str, ids: Any) -> list[int]:
    if hasattr(ids, "__array__"):
        ids = np.asarray(ids).tolist()
    checks.instance(f"prompt_token_ids of {name}", ids, list | tuple | range, "a list of integers")
    return [token if type(token) is int else checks.integer(f"each id of {name}", token) for token in ids]
