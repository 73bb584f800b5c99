"""Calls of `/v1/completions`."""

import dataclasses
from typing import Any

from ...engine.outputs.results import CompletionOutput, RequestOutput, TokenLogprobs
from ...engine.params import SamplingParams
from ...utils import checks
from .bodies import CompletionBody
from .call import read_prompts
from .generation import GenerationCall
from .logprobs import by_token_id
from .served import COMPLETIONS, ServedModel


class CompletionCall(GenerationCall):
    route = COMPLETIONS
    id_prefix = "cmpl"
    response_kind = "text_completion"
    chunk_kind = "text_completion"
    body_class = CompletionBody

    def __init__(self, served: ServedModel, body: CompletionBody, default_seed: int | None) -> None:
        super().__init__(served, body, default_seed)
        prompts = read_prompts("prompt", body.prompt, self._max_completions)
        self._echoes = body.echo
        settings = self._settings
        settings["logprobs"] = body.logprobs
        if self._echoes and body.logprobs is not None:
            settings.setdefault("prompt_logprobs", body.logprobs)
        if "max_tokens" not in settings and isinstance(fewest := settings.get("min_tokens"), int):
            settings["max_tokens"] = max(fewest, 16)
        self._only_echoes = self._echoes and checks.optional_integer("max_tokens", settings.get("max_tokens"), 0) == 0
        if self._only_echoes:
            settings.update(max_tokens=1, min_tokens=0)  # the engine always samples a token, which is dropped
        self._make_groups(body, prompts, SamplingParams(**settings), body.add_special_tokens)
        self._text_offsets: dict[int, int] = {}  # by index, for each choice that has begun
        self._echoed_texts: dict[str, str] = {}  # by request id
        if self._echoes:
            for group in self.groups:
                is_as_given = group.prompt is not None and not self._truncation
                ids = group.requests[0].prompt_ids
                self._echoed_texts[group.id] = group.prompt or "" if is_as_given else self._decode(ids)
        num_ids = self.num_prompt_tokens if self._returns_token_ids else 0
        self._check_repeated(sum(map(len, self._echoed_texts.values())) + num_ids)
        self._prompt_logprobs: dict[str, list[TokenLogprobs | None]] = {}  # only a request's first delta has them

    def _completions_of(self, output: RequestOutput) -> list[CompletionOutput]:
        return list(map(_without_tokens, output.outputs)) if self._only_echoes else output.outputs

    def _write_choice(self, index: int, output: RequestOutput, completion: CompletionOutput) -> list[dict[str, Any]]:
        if output.prompt_logprobs is not None:
            self._prompt_logprobs[output.request_id] = output.prompt_logprobs
        is_first = index not in self._text_offsets
        offset = self._text_offsets.setdefault(index, 0)
        is_echoed = is_first and self._echoes
        choice: dict[str, Any] = {
            "index": index,
            "text": self._echoed_texts[output.request_id] + completion.text if is_echoed else completion.text,
            "logprobs": None,
            "finish_reason": completion.finish_reason,
            "stop_reason": completion.stop_reason,
        }
        if completion.logprobs is not None:
            token_ids = completion.token_ids
            logprobs: list[TokenLogprobs | None] = [*completion.logprobs]
            if is_echoed:
                scored = self._prompt_logprobs[output.request_id]  # too few, if it was aborted meanwhile
                token_ids = output.prompt_token_ids[: len(scored)] + token_ids
                logprobs = scored + logprobs
            choice["logprobs"] = self._logprob_writer.for_completion(token_ids, logprobs, offset)
            self._text_offsets[index] += sum(map(len, choice["logprobs"]["tokens"]))
        if self._returns_prompt_logprobs:
            choice["prompt_logprobs"] = by_token_id(output.prompt_logprobs)
        if self._returns_token_ids:
            choice["token_ids"] = completion.token_ids
            choice["prompt_token_ids"] = output.prompt_token_ids if is_first else None
        return [choice]

    def _decode(self, token_ids: list[int]) -> str:
        vocabulary = self._served.vocabulary
        return "" if vocabulary is None else vocabulary.tokenizer.decode(token_ids, skip_special_tokens=False)


def _without_tokens(completion: CompletionOutput) -> CompletionOutput:
    if completion.finish_reason in ("error", "abort"):
        return completion
    logprobs: list[TokenLogprobs] | None = None if completion.logprobs is None else []
    return dataclasses.replace(
        completion, text="", token_ids=[], logprobs=logprobs, finish_reason="length", stop_reason=None
    )
