"""The shared part of completions and chat: sampling fields on the way in, and choices and usage on the way out."""

import abc
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from ...engine.outputs.results import CompletionOutput, RequestOutput
from ...engine.params import RequestOutputKind, SamplingParams
from ...utils import checks
from .bodies import GenerationBody, SamplingFields
from .call import MAX_REPEATED, ApiCall
from .logprobs import LogprobWriter, limit_logprobs
from .served import ServedModel
from .wire import ApiError


class GenerationCall(ApiCall):
    """A call that generates text. If `is_streamed`, it makes `chunks` of each delta in place of a `response`."""

    response_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, served: ServedModel, body: GenerationBody, default_seed: int | None) -> None:
        super().__init__(served, body, default_seed)
        self._max_completions = min(served.options.max_completions, served.options.max_num_queued_reqs)
        self.is_streamed = body.stream
        self._stream_options = body.stream_options
        self._returns_token_ids = body.return_token_ids
        self._truncation = body.given("truncate_prompt_tokens", "truncation_side")
        self._settings = _read_settings(body, served.sampling_defaults)
        self._returns_prompt_logprobs = "prompt_logprobs" in self._settings
        if self._returns_prompt_logprobs and self.is_streamed:
            raise ValueError("prompt_logprobs can't be streamed; use echo with logprobs, or leave stream out")
        self._num_completion_tokens = 0
        self._num_cached_tokens = 0
        self._has_streamed = False

    @property
    def has_logprobs(self) -> bool:
        return self._params.logprobs is not None or self._params.prompt_logprobs is not None

    def response(self, outputs: Iterable[RequestOutput]) -> dict[str, Any]:
        ordered = sorted(outputs, key=lambda output: self._first_choices[output.request_id])
        choices = [choice for output in ordered for choice in self._choices(output)]
        body = {**self._head, "object": self.response_kind, "choices": choices, "usage": self._usage()}
        return body | self._about_the_prompt(ordered[0])

    def chunks(self, delta: RequestOutput) -> list[dict[str, Any]]:
        chunks = [{**self._head, "object": self.chunk_kind, "choices": [choice]} for choice in self._choices(delta)]
        if chunks and not self._has_streamed:
            chunks[0] |= self._about_the_prompt(delta)
            self._has_streamed = True
        if self._stream_options.include_usage:
            for chunk in chunks:
                chunk["usage"] = self._usage() if self._stream_options.continuous_usage_stats else None
        return chunks

    def last_chunks(self) -> list[dict[str, Any]]:
        if not self._stream_options.include_usage:
            return []
        return [{**self._head, "object": self.chunk_kind, "choices": [], "usage": self._usage()}]

    @abc.abstractmethod
    def _write_choice(self, index: int, output: RequestOutput, completion: CompletionOutput) -> list[dict[str, Any]]:
        """Returns one choice for a response, or any number of choices for a stream, with one for each chunk."""

    def _completions_of(self, output: RequestOutput) -> list[CompletionOutput]:
        """Returns an output's completions as the client is to see them."""
        return output.outputs

    def _about_the_prompt(self, output: RequestOutput) -> dict[str, Any]:
        """Returns the fields that go beside the choices of a response, or of a stream's first chunk."""
        return {}

    def _make_groups(
        self,
        body: GenerationBody,
        prompts: Sequence[dict[str, Any]],
        params: SamplingParams,
        add_special_tokens: bool = True,
    ) -> None:
        self._params = params
        if len(prompts) * params.n > (most := self._max_completions):
            asked = f"n={params.n}" if len(prompts) == 1 else f"{len(prompts):,} prompts times n={params.n}"
            raise ApiError(400, f"{asked} is more than the {most} completions that a request may have", param="n")
        self.groups = self._served.input_processor.process(
            [prompt | body.given("cache_salt") for prompt in prompts],
            self._seeded(params, len(prompts)),
            self._adapter,
            priority=self._priority,
            tokenization_kwargs=self._truncation | {"add_special_tokens": add_special_tokens},
        )
        self._first_choices = {group.id: index * params.n for index, group in enumerate(self.groups)}
        limit_logprobs(self.groups, params)
        vocabulary = self._served.vocabulary
        self._logprob_writer = LogprobWriter(vocabulary, params.logprobs or 0, body.return_tokens_as_token_ids)

    def _check_repeated(self, size: int) -> None:
        """Limits what the choices repeat of their prompts. `size` counts characters and ids once for each prompt."""
        checks.integer("the echoed characters and returned prompt ids times n", size * self._params.n, 0, MAX_REPEATED)

    def _seeded(self, params: SamplingParams, num_prompts: int) -> SamplingParams | list[SamplingParams]:
        if params.seed is not None or self._default_seed is None:
            return params
        seeds = ((self._default_seed + index * params.n) % 2**64 for index in range(num_prompts))
        return [dataclasses.replace(params, seed=seed) for seed in seeds]

    def _choices(self, output: RequestOutput) -> list[dict[str, Any]]:
        choices = []
        for completion in self._completions_of(output):
            if completion.finish_reason == "error":
                raise self._failure(str(completion.stop_reason))
            choices += self._write_choice(self._first_choices[output.request_id] + completion.index, output, completion)
            self._num_completion_tokens += len(completion.token_ids)
        if output.finished:
            self._num_cached_tokens += output.num_cached_tokens
        return choices

    def _failure(self, reason: str) -> ApiError:
        if self._params.structured_outputs is None or "not finite" in reason:
            return ApiError(500, reason)
        return ApiError(400, f"the grammar can't be followed: {reason}")

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.num_prompt_tokens,
            "completion_tokens": self._num_completion_tokens,
            "total_tokens": self.num_prompt_tokens + self._num_completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
        }


def _read_settings(body: GenerationBody, defaults: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `SamplingParams` that completions and chat read alike."""
    own = body.given(*SamplingFields.model_fields)
    if isinstance(body.logit_bias, dict):  # a request's biases don't lift the checkpoint's bans
        own["logit_bias"] = defaults.get("logit_bias", {}) | body.logit_bias
    if body.stop == "":
        own["stop"] = []
    formats = body.given("response_format", "structured_outputs").values()
    structures = [structure for one in formats if (structure := one.structure())]
    if len(structures) > 1:
        raise ValueError("response_format and structured_outputs contradict each other; give one")
    own["structured_outputs"] = structures[0] if structures else None
    own["output_kind"] = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
    settings = defaults | own
    if body.best_of not in (1, settings.get("n")):
        raise ValueError(f"best_of={checks.brief(body.best_of)} is not supported; leave it out, or make it equal n")
    return settings
