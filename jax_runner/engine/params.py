"""How one request samples and when it stops, or how it is pooled."""

import dataclasses
import enum
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..config.vllm_options import SAMPLING_OPTIONS, STRUCTURE_OPTIONS, InertOption, without_inert
from ..utils import checks

_MAX_PENALTY = 2
_REPETITION_RANGE = (1e-6, 1e6)  # so that logits stay finite
_MAX_BIAS = 100
_GREEDY_UNDER = 1e-5
_MAX_N = 16384
_MAX_ENTRIES = 1 << 20  # in each list; four times the largest vocabulary
_MAX_TEMPERATURE = 1e30  # finite in float32
_STRUCTURE_KINDS = ("json", "regex", "choice", "grammar", "json_object")
# These fields could ban a trace's token, or end the output before the trace does.
_NOT_WITH_A_TRACE = (
    "stop",
    "stop_token_ids",
    "min_tokens",
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
    "structured_outputs",
)


def _also_accepts[Class: type](table: Mapping[str, InertOption]) -> Callable[[Class], Class]:
    """Lets a dataclass take those of vLLM's options that can't change a result. It doesn't keep them."""

    def decorate(cls: Any) -> Any:
        initialize = cls.__init__

        @functools.wraps(initialize)
        def initialize_without_inert(self: Any, /, **arguments: Any) -> None:
            initialize(self, **without_inert(arguments, table))

        cls.__init__ = initialize_without_inert
        return cls

    return decorate


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0  # everything so far, after each token
    DELTA = 1  # what each step adds
    FINAL_ONLY = 2  # everything, at the end


@dataclasses.dataclass(frozen=True)
class LoRARequest:
    """Names an adapter. The engine knows it by its weights, so the name and the id are only for the caller."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]  # a folder or a Hub name

    def __post_init__(self) -> None:
        checks.instance("lora_name", self.lora_name, str, "a string")
        checks.integer("lora_int_id", self.lora_int_id, 1)
        checks.instance("lora_path", self.lora_path, str | os.PathLike, "a folder or a Hub name")


def json_spacing(whitespace_pattern: str | None) -> dict[str, Any]:
    """Returns llguidance's options for the white space in JSON. With no pattern, it is as `json.dumps` writes it."""
    if whitespace_pattern is not None:
        return {"whitespace_pattern": whitespace_pattern}
    # Chat templates write JSON this way too. A model that is free to add white space may never stop.
    return {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@_also_accepts(STRUCTURE_OPTIONS)
@dataclasses.dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that an output must have. Exactly one of the first five fields is given."""

    json: str | dict[str, Any] | None = None  # a JSON Schema
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in Lark or GBNF
    json_object: bool | None = None  # any JSON object
    whitespace_pattern: str | None = None  # a regex for the space between JSON's tokens; None: as `json.dumps` has it

    def __post_init__(self) -> None:
        checks.instance("structured_outputs.json_object", self.json_object, bool | None, "True or False")
        object.__setattr__(self, "json_object", self.json_object or None)
        if len(given := [name for name in _STRUCTURE_KINDS if getattr(self, name) is not None]) != 1:
            raise ValueError(f"structured_outputs takes one of {', '.join(_STRUCTURE_KINDS)}, and has {given}")
        if self.whitespace_pattern is not None and self.kind not in ("json", "json_object"):
            raise ValueError(f"structured_outputs.whitespace_pattern applies to JSON, not to a {self.kind}")
        checks.instance("structured_outputs.json", self.json, str | dict | None, "a schema, as a dictionary or text")
        for name in ("regex", "grammar", "whitespace_pattern"):
            checks.instance(f"structured_outputs.{name}", getattr(self, name), str | None, "a string")
        if self.choice is not None:
            object.__setattr__(self, "choice", _strings("structured_outputs.choice", self.choice))
            if not self.choice:
                raise ValueError("structured_outputs.choice must hold at least one string")

    @property
    def kind(self) -> str:
        return next(name for name in _STRUCTURE_KINDS if getattr(self, name) is not None)


@_also_accepts(SAMPLING_OPTIONS)
@dataclasses.dataclass(kw_only=True, slots=True)
class SamplingParams:
    """How to sample, with vLLM's names and defaults. The order is bias, penalties, temperature, min-p, top-k, top-p."""

    n: int = 1  # completions of the prompt
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0, -1 and anything above the vocabulary's size are off
    min_p: float = 0.0
    seed: int | None = None  # None: the next seed from the engine's own
    max_tokens: int | None = 16  # None: until the context is full
    stop: str | Sequence[str] | None = None  # None: no stop strings
    stop_token_ids: Sequence[int] | None = None  # None: no stop tokens but EOS
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    logprobs: int | None = None  # how many of the likeliest tokens to report too; None: no log-probabilities
    prompt_logprobs: int | None = None  # like `logprobs`, for the prompt's tokens
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # False drops those that a decoder puts between added tokens
    min_tokens: int = 0
    presence_penalty: float = 0.0  # of tokens in the output
    frequency_penalty: float = 0.0  # of tokens in the output, by their count
    repetition_penalty: float = 1.0  # of tokens in the prompt or the output
    logit_bias: Mapping[int, float] | None = None  # minus infinity bans a token; None: none
    allowed_token_ids: Sequence[int] | None = None  # None: all
    bad_words: Sequence[str] | None = None  # None: none
    structured_outputs: StructuredOutputsParams | None = None  # None: free text
    routed_experts: bool = False  # whether to report the experts that each token was sent to
    truncate_prompt_tokens: int | None = None  # keeps a prompt's last tokens; -1: as many as fit; None: all
    trace_decode_token_ids: Sequence[int] | None = None  # the output, in place of samples; None: it is sampled
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE  # for `llm_engine` and `AsyncLLM`

    def __post_init__(self) -> None:
        self.temperature = checks.number("temperature", self.temperature, 0, _MAX_TEMPERATURE)
        self.top_p = checks.number("top_p", self.top_p, 0, 1, above_low=True)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.seed = checks.optional_integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.seed == -1:  # as in vLLM
            self.seed = None
        self.max_tokens = checks.optional_integer("max_tokens", self.max_tokens, 1)
        self.logprobs = checks.optional_integer("logprobs", self.logprobs, 0)
        self.prompt_logprobs = checks.optional_integer("prompt_logprobs", self.prompt_logprobs, 0)
        for name in ("include_stop_str_in_output", "ignore_eos", "detokenize", "skip_special_tokens", "routed_experts"):
            checks.flag(name, getattr(self, name))
        checks.flag("spaces_between_special_tokens", self.spaces_between_special_tokens)
        self.truncate_prompt_tokens = checks.truncation_length("truncate_prompt_tokens", self.truncate_prompt_tokens)
        checks.instance("output_kind", self.output_kind, RequestOutputKind, "a RequestOutputKind")

        self.n = checks.integer("n", self.n, 1, _MAX_N)
        if self.n > 1 and self.is_greedy:
            raise ValueError(f"n={self.n} would give the same completion each time; use a temperature above 0")
        self._check_stops()
        self._check_logits_processors()
        self._check_structure()
        self._check_trace()

    @property
    def __struct_fields__(self) -> tuple[str, ...]:
        """The fields' names, by which outlines copies vLLM's class, a msgspec struct."""
        return tuple(field.name for field in dataclasses.fields(self))

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_UNDER

    def clone(self) -> "SamplingParams":
        """Returns a copy that is checked again, since fields may have been set after construction."""
        return dataclasses.replace(self)

    def __repr__(self) -> str:
        plain = SamplingParams()
        names = [field.name for field in dataclasses.fields(self)]
        changed = (f"{name}={getattr(self, name)!r}" for name in names if getattr(self, name) != getattr(plain, name))
        return f"SamplingParams({', '.join(changed)})"

    def _check_stops(self) -> None:
        self.stop = _strings("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        if self.stop and not self.detokenize:
            raise ValueError(f"stop={checks.brief(self.stop)} needs detokenize=True")
        self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens={checks.brief(self.min_tokens)} must be at most max_tokens={self.max_tokens}")

    def _check_structure(self) -> None:
        structure: Any = self.structured_outputs
        if isinstance(structure, Mapping):  # as JSON has it
            structure = StructuredOutputsParams(**structure)
            self.structured_outputs = structure
        checks.instance("structured_outputs", structure, StructuredOutputsParams | None, "a StructuredOutputsParams")
        if structure is not None and self.ignore_eos:
            raise ValueError("ignore_eos=True contradicts structured_outputs, whose grammar ends the output")

    def _check_trace(self) -> None:
        if self.trace_decode_token_ids is None:
            return
        self.trace_decode_token_ids = _token_ids("trace_decode_token_ids", self.trace_decode_token_ids)
        if not self.trace_decode_token_ids:
            raise ValueError("trace_decode_token_ids must hold at least one id")
        for name in _NOT_WITH_A_TRACE:
            if value := getattr(self, name):
                raise ValueError(f"{name}={checks.brief(value)} contradicts trace_decode_token_ids, the whole output")

    def _check_logits_processors(self) -> None:
        for name in ("presence_penalty", "frequency_penalty"):
            setattr(self, name, checks.number(name, getattr(self, name), -_MAX_PENALTY, _MAX_PENALTY))
        self.repetition_penalty = checks.number("repetition_penalty", self.repetition_penalty, *_REPETITION_RANGE)
        if self.logit_bias is not None:
            checks.instance("logit_bias", self.logit_bias, Mapping, "a dictionary from token ids to numbers")
            _check_num_entries("logit_bias", len(self.logit_bias))
            self.logit_bias = dict(map(_read_bias, self.logit_bias.items()))
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise ValueError("allowed_token_ids must hold at least one id; None allows all")
        self.bad_words = _strings("bad_words", self.bad_words)


@dataclasses.dataclass(kw_only=True, slots=True)
class PoolingParams:
    use_activation: bool | None = None  # normalising, a softmax or a sigmoid; None: as the checkpoint says
    dimensions: int | None = None  # an embedding is cut to its first, before it is normalised; None: all
    task: str | None = None  # "embed" or "classify"; None: the model's own
    prompt_name: str | None = None  # the checkpoint's prompt to put before a text; "": none; None: its default

    def __post_init__(self) -> None:
        checks.instance("prompt_name", self.prompt_name, str | None, "a string")
        checks.instance("use_activation", self.use_activation, bool | None, "True or False")
        self.dimensions = checks.optional_integer("dimensions", self.dimensions, 1)
        checks.one_of("task", self.task, ("embed", "classify", None))

    def clone(self) -> "PoolingParams":
        """Returns a copy that is checked again, since fields may have been set after construction."""
        return dataclasses.replace(self)


def _read_bias(item: tuple[Any, Any]) -> tuple[int, float]:
    token, bias = item
    if isinstance(token, str) and token.isdecimal():  # as JSON has it
        token = int(token)
    token = checks.integer("each key of logit_bias", token, 0)
    bias = checks.number(f"logit_bias[{token}]", bias, -math.inf, math.inf)
    if bias != -math.inf:  # which is a ban
        bias = min(max(bias, -_MAX_BIAS), _MAX_BIAS)
    return token, bias


def _token_ids(name: str, values: Any) -> list[int]:
    return [checks.integer(f"each of {name}", token, 0) for token in _as_list(name, values)]


def _strings(name: str, values: Any) -> list[str]:
    strings = _as_list(name, values)
    for string in strings:
        checks.instance(f"each of {name}", string, str, "a string")
    if "" in strings:
        raise ValueError(f"{name} must not hold an empty string")
    return strings


def _check_num_entries(name: str, count: int) -> None:
    if count > _MAX_ENTRIES:
        raise ValueError(f"{name} has {count:,} entries; the limit is {_MAX_ENTRIES:,}")


def _as_list(name: str, values: Any) -> list[Any]:
    if values is None:
        return []
    if hasattr(values, "__array__"):
        _check_num_entries(name, math.prod(getattr(values, "shape", ())))
        values = values.tolist()
    checks.instance(name, values, list | tuple | set | frozenset | range, "a list")
    _check_num_entries(name, checks.length(values))
    # A set's order differs between processes.
    return sorted(values, key=repr) if isinstance(values, set | frozenset) else list(values)
