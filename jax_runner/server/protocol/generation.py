"""What completions and chat share: sampling fields on the way in, and choices and usage on the way out."""

import abc
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from ...engine.outputs.results import CompletionOutput, RequestOutput
from ...engine.params import RequestOutputKind, SamplingParams
from ...utils import checks
from .bodies import BodyFields
from .call import MAX_REPEATED, ApiCall
from .errors import ApiError
from .logprob_limits import limit_logprobs
from .logprobs import LogprobWriter
from .served import ServedModel

# They go to `SamplingParams` as they are.
_SAMPLING_FIELDS = (
    "n",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "max_tokens",
    "min_tokens",
    "stop",
    "stop_token_ids",
    "include_stop_str_in_output",
    "ignore_eos",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
    "prompt_logprobs",
    "skip_special_tokens",
    "spaces_between_special_tokens",
)
_WITHOUT_EFFECT = (
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "session_id",
    "store",
    "stream_interval",
    "verbosity",
)
# Those that aren't built, with the value at which each asks for nothing.
_UNBUILT = {
    "function_call": "none",
    "functions": [],
    "length_penalty": 1,
    "modalities": ["text"],
    "suffix": "",
    "use_beam_search": False,
}


class GenerationCall(ApiCall):
    """If it `is_streamed`, it makes `chunks` of each delta in place of a `response`."""

    response_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    _logprob_writer: LogprobWriter

    def __init__(self, served: ServedModel, body: Any, default_seed: int | None = None) -> None:
        super().__init__(served, body, default_seed)
        fields = self._fields
        self._max_completions = min(served.options.max_completions, served.options.max_num_queued_reqs)
        self.is_streamed: bool = fields.take("stream", bool, False)
        self._read_stream_options(fields.take("stream_options", dict))
        self._returns_token_ids = fields.take("return_token_ids", bool, False)
        self._returns_tokens_as_ids = fields.take("return_tokens_as_token_ids", bool, False)
        self._cache_salt = fields.take_given("cache_salt")
        self._truncation = fields.take_given("truncate_prompt_tokens", "truncation_side")
        self._settings = self._read_settings()  # arguments of `SamplingParams`
        self._returns_prompt_logprobs = "prompt_logprobs" in self._settings
        if self._returns_prompt_logprobs and self.is_streamed:
            raise ValueError("prompt_logprobs can't be streamed; use echo with logprobs, or leave stream out")
        fields.take_given(*_WITHOUT_EFFECT)
        self.num_prompt_tokens = 0
        self.num_completion_tokens = 0
        self._num_cached_tokens = 0
        self._has_begun = False  # its stream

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
        if chunks and not self._has_begun:
            chunks[0] |= self._about_the_prompt(delta)
            self._has_begun = True
        if self._includes_usage:
            for chunk in chunks:
                chunk["usage"] = self._usage() if self._has_continuous_usage else None
        return chunks

    def last_chunks(self) -> list[dict[str, Any]]:
        if not self._includes_usage:
            return []
        return [{**self._head, "object": self.chunk_kind, "choices": [], "usage": self._usage()}]

    @abc.abstractmethod
    def _write_choice(self, index: int, output: RequestOutput, completion: CompletionOutput) -> list[dict[str, Any]]:
        """One choice of a response, or any number of a stream's chunks."""

    def _completions_of(self, output: RequestOutput) -> list[CompletionOutput]:
        """As the client is to see them."""
        return output.outputs

    def _about_the_prompt(self, output: RequestOutput) -> dict[str, Any]:
        """Fields beside the choices of a response, or of a stream's first chunk."""
        return {}

    def _read_params(self) -> SamplingParams:
        """It ends the reading of the body."""
        if (best_of := self._fields.take("best_of", default=1)) not in (1, self._settings.get("n")):
            raise ValueError(f"best_of={checks.brief(best_of)} is not supported; leave it out, or make it equal n")
        self._fields.refuse_the_rest(_UNBUILT)
        kind = RequestOutputKind.DELTA if self.is_streamed else RequestOutputKind.FINAL_ONLY
        return SamplingParams(**self._settings, output_kind=kind)

    def _make_groups(
        self, prompts: Sequence[dict[str, Any]], params: SamplingParams, add_special_tokens: bool = True
    ) -> None:
        self._params = params
        if len(prompts) * params.n > (most := self._max_completions):
            asked = f"n={params.n}" if len(prompts) == 1 else f"{len(prompts):,} prompts times n={params.n}"
            raise ApiError(400, f"{asked} is more than the {most} completions that a request may have", param="n")
        self.groups = self._served.input_processor.process(
            [prompt | self._cache_salt for prompt in prompts],
            self._seeded(params, len(prompts)),
            self._adapter,
            priority=self._priority,
            tokenization_kwargs=self._truncation | {"add_special_tokens": add_special_tokens},
        )
        self._first_choices = {group.id: index * params.n for index, group in enumerate(self.groups)}
        self.num_prompt_tokens = sum(len(group.requests[0].prompt_ids) for group in self.groups)
        limit_logprobs(self.groups, params)
        vocabulary = self._served.vocabulary
        self._logprob_writer = LogprobWriter(vocabulary, params.logprobs or 0, self._returns_tokens_as_ids)

    def _check_repeated(self, size: int) -> None:
        """`size` is what the choices give back of their prompts, counted once for each prompt."""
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
            self.num_completion_tokens += len(completion.token_ids)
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
            "completion_tokens": self.num_completion_tokens,
            "total_tokens": self.num_prompt_tokens + self.num_completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
        }

    def _read_stream_options(self, given: dict[str, Any] | None) -> None:
        options = BodyFields(given or {}, "stream_options")
        self._includes_usage = options.take("include_usage", bool, False)
        self._has_continuous_usage = options.take("continuous_usage_stats", bool, False)
        options.take("include_obfuscation", bool)
        options.refuse_the_rest()

    def _read_settings(self) -> dict[str, Any]:
        defaults = self._served.sampling_defaults
        own = self._fields.take_given(*_SAMPLING_FIELDS)
        if isinstance(own.get("logit_bias"), dict):  # a request's biases don't lift the checkpoint's bans
            own["logit_bias"] = defaults.get("logit_bias", {}) | own["logit_bias"]
        if own.get("stop") == "":
            own["stop"] = []
        structures = {
            "response_format": _read_response_format(self._fields.take("response_format", dict)),
            "structured_outputs": _read_structured_outputs(self._fields.take("structured_outputs", dict)),
        }
        if all(structures.values()):
            raise ValueError("response_format and structured_outputs contradict each other; give one")
        return defaults | own | {"structured_outputs": next(filter(None, structures.values()), None)}


def _read_response_format(given: dict[str, Any] | None) -> dict[str, Any] | None:
    if given is None:
        return None
    fields = BodyFields(given, "response_format")
    kind = fields.require("type", str)
    checks.one_of("response_format.type", kind, ("text", "json_object", "json_schema"))
    structure: dict[str, Any] | None = {"json_object": True} if kind == "json_object" else None
    if kind == "json_schema":
        described = BodyFields(fields.require("json_schema", dict), "response_format.json_schema")
        structure = {"json": described.require("schema", dict)}
        described.take_given("name", "description", "strict")  # it is always strict
        described.refuse_the_rest()
    fields.refuse_the_rest()
    return structure


def _read_structured_outputs(given: dict[str, Any] | None) -> dict[str, Any]:
    fields = BodyFields(given or {}, "structured_outputs")
    structure = fields.take_given("json", "json_object", "regex", "choice", "grammar", "whitespace_pattern")
    fields.refuse_the_rest({"disable_any_whitespace": True, "disable_additional_properties": False})
    return structure
