"""Checks a caller's prompt and parameters, and makes a request of them."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import checks
from .completion import Completion
from .params import SamplingParams
from .records import Sampling
from .request import Request

type Prompt = str | Mapping[str, Any]

_FORMS = 'a string, {"prompt": text} or {"prompt_token_ids": ids}'
_GREEDY_UNDER = 1e-5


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
    ) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids
        self._max_model_len, self._max_logprobs, self._length_note = max_model_len, max_logprobs, length_note
        self._seeds = random.Random(seed)

    def make_requests(self, ids: Sequence[str], prompts: Sequence[Prompt], params: Sequence[Any]) -> list[Request]:
        """Makes all or none, so a refused call doesn't even use up seeds."""
        clones = {key: self._read_params(one) for key, one in {id(one): one for one in params}.items()}
        checked = [
            (*self._read_prompt(f"prompt {index}", prompt), clones[id(one)])
            for index, (prompt, one) in enumerate(zip(prompts, params, strict=True))
        ]
        return [self._make(request_id, *parts) for request_id, parts in zip(ids, checked, strict=True)]

    def _make(self, request_id: str, text: str | None, prompt_ids: list[int], params: SamplingParams) -> Request:
        room = self._max_model_len - len(prompt_ids)
        decoder = self._tokenizer.backend_tokenizer if self._tokenizer is not None and params.detokenize else None
        completion = Completion(prompt_ids, params, min(params.max_tokens or room, room), self._eos_ids, decoder)
        sampling = Sampling(
            temperature=0.0 if params.temperature < _GREEDY_UNDER else params.temperature,
            min_p=params.min_p,
            top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
            top_p=params.top_p,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64,
        )
        return Request(request_id, text, prompt_ids, params, sampling, completion)

    def _read_prompt(self, name: str, prompt: Prompt) -> tuple[str | None, list[int]]:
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
        if len(ids) >= self._max_model_len:
            raise ValueError(
                f"{name} has {len(ids)} tokens, and at most {self._max_model_len - 1} leave room for an answer "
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

    def _read_params(self, params: SamplingParams) -> SamplingParams:
        checks.instance("sampling_params", params, SamplingParams, "a SamplingParams")
        params = params.clone()
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name) or 0) > self._max_logprobs:
                raise ValueError(f"{name} must be at most max_logprobs={self._max_logprobs}, not {count}")
        if params.stop and self._tokenizer is None:
            raise ValueError(f"stop={params.stop!r} needs a tokenizer; use stop_token_ids")
        self._check_vocabulary("stop_token_ids", params.stop_token_ids or ())
        return params

    def _check_vocabulary(self, name: str, ids: Sequence[int]) -> None:
        if ids and (min(ids) < 0 or max(ids) >= self._vocab_size):
            outside = next(token for token in ids if not 0 <= token < self._vocab_size)
            raise ValueError(f"{name} has the id {outside}; the vocabulary's ids are 0 to {self._vocab_size - 1}")


def _read_ids(name: str, ids: Any) -> list[int]:
    if hasattr(ids, "__array__"):
        ids = np.asarray(ids).tolist()
    checks.instance(f"prompt_token_ids of {name}", ids, list | tuple | range, "a list of integers")
    return [token if type(token) is int else checks.integer(f"each id of {name}", token) for token in ids]
