"""Beam search, as vLLM does it: each step asks the engine for one token after every beam.

The prefix cache holds the beams' full pages, so a step computes at most a page of tokens for each.
"""

import dataclasses
import heapq
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tqdm.auto import trange

from ..engine import client
from ..engine.inputs.input_processor import InputProcessor, one_each
from ..engine.inputs.prompts import TokensPrompt
from ..engine.outputs.results import TokenLogprobs
from ..engine.params import LoRARequest, SamplingParams
from ..engine.request import Request, requests_of
from ..utils import checks
from .assembly import Engine

_MAX_LENGTH_PENALTY = 32  # so that a length to its power is a finite float


@dataclasses.dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # it matters only with logprobs_mode="processed_logprobs"
    length_penalty: float = 1.0  # a beam's score is its log-probability over its output's length to this power
    include_stop_str_in_output: bool = False  # there are no stop strings, so it has no effect
    skip_special_tokens: bool = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        self.beam_width = checks.integer("beam_width", self.beam_width, 1)
        self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
        self.temperature = checks.number("temperature", self.temperature, 0, math.inf)
        limit = _MAX_LENGTH_PENALTY
        self.length_penalty = checks.number("length_penalty", self.length_penalty, -limit, limit)
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            checks.flag(name, getattr(self, name))


@dataclasses.dataclass
class BeamSearchSequence:
    tokens: list[int]  # the prompt, then the output
    logprobs: list[TokenLogprobs]  # the candidates for each token of the output
    lora_request: LoRARequest | None = None
    cum_logprob: float = 0.0
    text: str | None = None  # of `tokens`; None without a tokenizer
    finish_reason: str | None = None  # "stop" or "length"; None during the search
    stop_reason: int | None = None  # the end-of-sequence token that ended it; None for any other end


@dataclasses.dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # best first


class _Extension(NamedTuple):
    cum_logprob: float
    parent: BeamSearchSequence
    logprobs: TokenLogprobs
    token: int


class _Search:
    """The beams of one prompt."""

    def __init__(
        self, request: Request, lora: LoRARequest | None, params: BeamSearchParams, processor: InputProcessor
    ) -> None:
        self.request = request
        self.beams = [BeamSearchSequence(list(request.prompt_ids), [], lora)]
        self._ended: list[BeamSearchSequence] = []
        self._params = params
        self._eos_ids = frozenset() if params.ignore_eos else processor.eos_ids
        self._tokenizer = processor.tokenizer
        self._max_len = min(len(request.prompt_ids) + params.max_tokens, processor.max_model_len)

    def advance(self, candidates: Sequence[TokenLogprobs]) -> None:
        """Takes the likeliest next tokens of each beam."""
        extensions = [
            _Extension(beam.cum_logprob + entry.logprob, beam, logprobs, token)
            for beam, logprobs in zip(self.beams, candidates, strict=True)
            for token, entry in logprobs.items()
        ]
        ending = [one for one in extensions if one.token in self._eos_ids]
        going_on = [one for one in extensions if one.token not in self._eos_ids]
        # All beams have one length, so the length penalty can't change their order.
        best = heapq.nlargest(self._params.beam_width, going_on, key=lambda one: one.cum_logprob)
        self.beams = []
        for cum_logprob, parent, logprobs, token in ending + best:
            beam = BeamSearchSequence(
                [*parent.tokens, token], [*parent.logprobs, logprobs], parent.lora_request, cum_logprob
            )
            if token in self._eos_ids:
                beam.finish_reason = "stop"
                beam.stop_reason = token
            elif len(beam.tokens) == self._max_len:
                beam.finish_reason = "length"
            (self._ended if beam.finish_reason else self.beams).append(beam)
        self._ended = heapq.nlargest(self._params.beam_width, self._ended, key=self._score)

    def output(self) -> BeamSearchOutput:
        if self._tokenizer is not None:
            for beam in self._ended:
                beam.text = self._tokenizer.decode(beam.tokens, skip_special_tokens=self._params.skip_special_tokens)
        return BeamSearchOutput(self._ended)

    def _score(self, beam: BeamSearchSequence) -> float:
        return beam.cum_logprob / len(beam.logprobs) ** self._params.length_penalty


def beam_search(
    engine: Engine,
    prompts: Any,
    params: BeamSearchParams,
    loras: Any,
    priority: Any,
    concurrency_limit: int | None,  # prompts at once; None: all
    use_tqdm: bool,
) -> list[BeamSearchOutput]:
    processor = engine.input_processor
    checks.instance("params", params, BeamSearchParams, "a BeamSearchParams")
    params = dataclasses.replace(params)  # checks fields that were set since
    concurrency_limit = checks.optional_integer("concurrency_limit", concurrency_limit, 1)
    num_candidates = 2 * params.beam_width  # so that enough go on, even if some end
    if num_candidates > processor.max_logprobs:
        raise ValueError(
            f"beam_width={params.beam_width} needs an LLM with max_logprobs={num_candidates}, "
            f"and this one has {processor.max_logprobs}"
        )
    one_token = SamplingParams(
        temperature=params.temperature, seed=0, max_tokens=1, logprobs=num_candidates, detokenize=False
    )
    requests = requests_of(processor.process(prompts, one_token, loras, priority=priority))
    loras = one_each("lora_request", loras, len(requests))
    searches = [_Search(request, lora, params, processor) for request, lora in zip(requests, loras, strict=True)]
    batch_size = concurrency_limit or max(len(searches), 1)
    for start in range(0, len(searches), batch_size):
        batch = searches[start : start + batch_size]
        for _ in trange(params.max_tokens, desc="Beam search", unit=" steps", disable=not use_tqdm):
            if not any(search.beams for search in batch):
                break
            _step(engine, batch, one_token)
    return [search.output() for search in searches]


def _prompt_of(beam: BeamSearchSequence, request: Request) -> TokensPrompt:
    prompt = TokensPrompt(prompt_token_ids=beam.tokens)
    if request.encoder_input is not None:
        prompt["multi_modal_data"] = {request.encoder_input.modality: request.encoder_input}
    if request.cache_salt is not None:
        prompt["cache_salt"] = request.cache_salt
    return prompt


def _step(engine: Engine, searches: Sequence[_Search], params: SamplingParams) -> None:
    beams = [(search.request, beam) for search in searches for beam in search.beams]
    groups = engine.input_processor.process(
        [_prompt_of(beam, request) for request, beam in beams],
        params,
        [beam.lora_request for _, beam in beams],
        priority=[request.priority for request, _ in beams],
    )
    candidates = []
    for result in client.generate(engine.core, groups, None):
        [output] = result.outputs
        if not output.logprobs:
            raise RuntimeError(f"beam search failed: {output.stop_reason}")
        # The log-probabilities also hold the sampled token, however unlikely it is.
        likeliest = heapq.nlargest(params.logprobs or 0, output.logprobs[0].items(), key=lambda item: item[1].logprob)
        candidates.append(dict(likeliest))
    remaining = iter(candidates)
    for search in searches:
        search.advance([next(remaining) for _ in search.beams])
