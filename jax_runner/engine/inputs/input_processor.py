"""Checks a caller's prompts and parameters, and makes requests of them.

This is the slow part of adding a request: it tokenizes, compiles grammars and reads adapters. It touches nothing that a
step does, so callers run it without the engine's lock.
"""

import functools
import itertools
import logging
import math
import os
import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...utils import checks
from ..outputs.completion import Completion
from ..outputs.prompt_outputs import PromptLogprobs
from ..outputs.results import RequestMetrics
from ..outputs.routed_experts import RoutedExperts
from ..outputs.stops import StopConditions
from ..outputs.vocabulary import Vocabulary
from ..params import LoRARequest, SamplingParams
from ..records import (
    MAX_BAD_WORD_TOKENS,
    NO_RULES,
    AdapterWeights,
    LogitsProcessorParams,
    PoolingValues,
    RoutingShape,
    SamplingValues,
    TokenRules,
)
from ..request import Request, RequestGroup
from ..structured_output.grammars import GrammarCompiler, GrammarMatcher, TraceMatcher
from .model_inputs import ModelInputs
from .prompt_reader import PooledText, PromptReader, TokenizedPrompt
from .prompts import as_prompt_list
from .token_rules import token_rules
from .tokenization import Tokenization, read_tokenization

logger = logging.getLogger("jax_runner")

_GREEDY = SamplingValues(temperature=0.0, min_p=0.0, top_k=0, top_p=1.0, seed=0)
# The fields that stop conditions and token rules are made from.
_RULE_FIELDS = (
    "stop",
    "stop_token_ids",
    "include_stop_str_in_output",
    "ignore_eos",
    "skip_special_tokens",
    "min_tokens",
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
)


class _CheckedParams(NamedTuple):
    params: SamplingParams
    stops: StopConditions
    rules: TokenRules | None  # None if it has none
    grammar: Any  # a compiled one; None without structured_outputs


class InputProcessor:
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
        routing_shape: RoutingShape | None = None,  # None: the model has no experts
        always_reports_routing: bool = False,  # False: each request asks for `routed_experts`
        follows_priority: bool = False,  # False: all requests have the same priority
        generates: bool = True,  # False: the model only pools
        pooled_text: PooledText | None = None,  # None: the model doesn't pool
        model_inputs: ModelInputs | None = None,  # None: a decoder's
    ) -> None:
        self.tokenizer = tokenizer
        self.reader = PromptReader(
            tokenizer=tokenizer,
            vocab_size=vocab_size,
            max_model_len=max_model_len,
            length_note=length_note,
            only_pools=not generates,
            pooled_text=pooled_text or PooledText(),
            model_inputs=model_inputs or ModelInputs(),
        )
        self.encode = self.reader.encode
        self.generates = generates
        self._vocabulary = None if tokenizer is None else Vocabulary(tokenizer.backend_tokenizer, vocab_size)
        self._vocab_size = vocab_size
        self.eos_ids = eos_ids
        self.max_model_len = max_model_len
        self.max_logprobs = max_logprobs
        self._read_adapter = read_adapter
        self._routing_shape = routing_shape
        self._always_reports_routing = always_reports_routing
        self._follows_priority = follows_priority
        self._has_warned_of_priority = False
        self._grammars = GrammarCompiler(tokenizer, vocab_size, eos_ids)
        self._last_checked: _CheckedParams | None = None
        self._seeds = random.Random(seed)
        self._request_ids = map(str, itertools.count())

    def process(
        self,
        prompts: Any,  # one, or a list
        params: Any,  # one for all, or a list
        loras: Any = None,  # one for all, or a list
        *,
        names: Sequence[str] | None = None,  # what errors call the prompts; None: their indices
        priority: Any = None,  # one for all, or a list
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestGroup]:
        """Makes a group for each prompt, or none at all, so a refused call uses up no seeds."""
        arrival_time = time.time()
        prompts = as_prompt_list(prompts)
        params = one_each("sampling_params", params, len(prompts))
        request_ids = [next(self._request_ids) for _ in prompts]
        distinct_params = {id(one): one for one in params}
        checked = {key: self._check_params(one) for key, one in distinct_params.items()}
        adapters = self._read_adapters(loras, len(prompts))
        names = names or [f"prompt {index}" for index in range(len(prompts))]
        priorities = self._read_priorities(priority, len(prompts))
        tokenization = read_tokenization(tokenization_kwargs)
        each_checked = [checked[id(one)] for one in params]
        tokenized = [
            self.reader.read(name, prompt, _with_truncation(tokenization, one.params), min_output_tokens=1)
            for name, prompt, one in zip(names, prompts, each_checked, strict=True)
        ]
        metrics = [RequestMetrics(arrival_time) for _ in prompts]
        return list(map(self._make_group, request_ids, tokenized, each_checked, adapters, priorities, metrics))

    def process_one(
        self,
        request_id: str,
        prompt: Any,
        params: Any,
        lora: Any,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        arrival_time: float | None = None,  # by `time.time`; None: now
    ) -> RequestGroup:
        """Makes the group of one prompt, under an id that the caller chooses."""
        arrival_time = time.time() if arrival_time is None else checks.number("arrival_time", arrival_time, 0, math.inf)
        checked = self._check_params(params)
        [adapter] = self._read_adapters([lora], 1)
        [priority] = self._read_priorities([priority], 1)
        tokenization = _with_truncation(read_tokenization(tokenization_kwargs), checked.params)
        tokenized = self.reader.read("prompt 0", prompt, tokenization, min_output_tokens=1)
        return self._make_group(request_id, tokenized, checked, adapter, priority, RequestMetrics(arrival_time))

    def make_prefill_only(
        self,
        prompts: Sequence[TokenizedPrompt],
        poolings: Sequence[PoolingValues | None],
        loras: Any,
        priority: Any = None,
    ) -> list[RequestGroup]:
        """Makes requests that end with their prompts: with a pooled result, or else with one token."""
        adapters = self._read_adapters(loras, len(prompts))
        priorities = self._read_priorities(priority, len(prompts))
        params = SamplingParams(temperature=0, max_tokens=1)
        stops = StopConditions(params, self.eos_ids, vocabulary=None)
        groups = []
        for prompt, pooling, adapter, own_priority in zip(prompts, poolings, adapters, priorities, strict=True):
            request = Request(
                id=next(self._request_ids),
                prompt_ids=prompt.token_ids,
                params=params,
                sampling=_GREEDY,
                completion=Completion(prompt.token_ids, params, max_tokens=1, stops=stops, vocabulary=None),
                adapter=adapter,
                pooling=pooling,
                encoder_input=prompt.encoder_input,
                first_text_len=prompt.first_text_len,
                cache_salt=prompt.cache_salt,
                priority=own_priority,
            )
            groups.append(RequestGroup(prompt.text, [request]))
        return groups

    def require_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise ValueError("this LLM was built without a tokenizer")
        return self.tokenizer

    def check_generates(self) -> None:
        if not self.generates:
            raise ValueError(
                "this model only pools, and has no output head for tokens or their log-probabilities; "
                "use embed, classify or score"
            )

    def _make_group(
        self,
        request_id: str,
        prompt: TokenizedPrompt,
        checked: _CheckedParams,
        adapter: AdapterWeights | None,
        priority: int,
        metrics: RequestMetrics,
    ) -> RequestGroup:
        """Makes a prompt's `n` requests, whose seeds are consecutive."""
        params = checked.params
        prompt_ids = prompt.token_ids
        max_output_tokens = self.max_model_len - len(prompt_ids)
        max_tokens = min(params.max_tokens or max_output_tokens, max_output_tokens)
        vocabulary = self._vocabulary if params.detokenize else None
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        processors = _logits_processors(checked, len(prompt_ids), max_output_tokens)
        sibling_key = os.urandom(16) if params.n > 1 else b""
        routing_shape = self._routing_shape if params.routed_experts else None
        requests = []
        for index in range(params.n):
            grammar = self._start_matcher(checked)
            experts = None if routing_shape is None else RoutedExperts(routing_shape)
            request = Request(
                id=request_id,
                prompt_ids=prompt_ids,
                params=params,
                sampling=self._sampling(params, seed + index),
                completion=Completion(prompt_ids, params, max_tokens, checked.stops, vocabulary, grammar, experts),
                processors=processors,
                adapter=adapter,
                encoder_input=prompt.encoder_input,
                sibling_key=sibling_key,
                cache_salt=prompt.cache_salt,
                priority=priority,
                metrics=metrics,
            )
            requests.append(request)
        if params.prompt_logprobs is not None:
            requests[0].prompt_output = PromptLogprobs(prompt_ids, params.prompt_logprobs, vocabulary)
        return RequestGroup(prompt.text, requests)

    def _start_matcher(self, checked: _CheckedParams) -> GrammarMatcher | TraceMatcher | None:
        if trace := checked.params.trace_decode_token_ids:
            return TraceMatcher(trace, self._vocab_size)
        return None if checked.grammar is None else GrammarMatcher(checked.grammar)

    def _sampling(self, params: SamplingParams, seed: int) -> SamplingValues:
        if params.is_greedy:
            return _GREEDY
        top_k = params.top_k if 0 < params.top_k < self._vocab_size else 0
        return SamplingValues(params.temperature, params.min_p, top_k, params.top_p, seed % 2**64)

    def _read_priorities(self, priority: Any, count: int) -> list[int]:
        given = one_each("priority", 0 if priority is None else priority, count)
        priorities = [checks.integer("priority", one) for one in given]
        if self._follows_priority:
            return priorities
        if any(priorities) and not self._has_warned_of_priority:  # as in vLLM, and it can't change a result
            logger.warning('priority has no effect unless the engine has scheduling_policy="priority"')
            self._has_warned_of_priority = True
        return [0] * count

    def _check_params(self, params: SamplingParams) -> _CheckedParams:
        """Checks a copy of the parameters against the model, and makes its stops, token rules and grammar."""
        self.check_generates()
        checks.instance("sampling_params", params, SamplingParams, "a SamplingParams")
        params = params.clone()
        params.routed_experts |= self._always_reports_routing
        if trace := params.trace_decode_token_ids:
            self.reader.check_vocabulary("trace_decode_token_ids", trace)
            params.max_tokens = len(trace)
            params.ignore_eos = True
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name) or 0) > self.max_logprobs:
                raise ValueError(f"{name} must be at most max_logprobs={self.max_logprobs}, not {checks.brief(count)}")
        if params.routed_experts and self._routing_shape is None:
            raise ValueError("routed_experts=True needs a model with experts, and this one has none")
        last = self._last_checked
        if last is not None and all(getattr(params, name) == getattr(last.params, name) for name in _RULE_FIELDS):
            # Requests that come one by one, or that differ only in their seeds, then share one copy of long lists.
            for name in _RULE_FIELDS:
                setattr(params, name, getattr(last.params, name))
            stops = last.stops
            rules = last.rules
        else:
            rules = self._token_rules(params)
            stops = StopConditions(params, self.eos_ids, self._vocabulary)
        grammar = None if params.structured_outputs is None else self._grammars.compile(params.structured_outputs)
        checked = _CheckedParams(params, stops, rules, grammar)
        self._last_checked = checked
        return checked

    def _token_rules(self, params: SamplingParams) -> TokenRules | None:
        for name, instead in (("stop", "stop_token_ids"), ("bad_words", "logit_bias")):
            if getattr(params, name) and self.tokenizer is None:
                raise ValueError(f"{name}={checks.brief(getattr(params, name))} needs a tokenizer; use {instead}")
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            self.reader.check_vocabulary(name, list(getattr(params, name) or ()))
        encode = functools.partial(
            self.reader.encode_within,
            "one of bad_words",
            add_special_tokens=False,
            max_tokens=max(self.max_model_len, MAX_BAD_WORD_TOKENS),
        )
        return token_rules(params, self.eos_ids, self._vocab_size, encode)

    def _read_adapters(self, loras: Any, count: int) -> list[AdapterWeights | None]:
        loras = one_each("lora_request", loras, count)
        adapters: dict[LoRARequest | None, AdapterWeights | None] = {None: None}
        for lora in loras:
            checks.instance("lora_request", lora, LoRARequest | None, "a LoRARequest, or a list of them")
            if lora not in adapters:
                if self._read_adapter is None:
                    raise ValueError("lora_request needs an LLM that was built with enable_lora=True")
                adapters[lora] = self._read_adapter(lora)
        return [adapters[lora] for lora in loras]


def one_each(name: str, values: Any, num_prompts: int) -> Sequence[Any]:
    """Returns a value for each prompt, from a list of them or from one value for all."""
    if not isinstance(values, list | tuple):
        return [values] * num_prompts
    if len(values) != num_prompts:
        raise ValueError(f"{name} has {len(values)} entries for {num_prompts} prompts; give one each")
    return values


def _with_truncation(tokenization: Tokenization, params: SamplingParams) -> Tokenization:
    """Applies a request's own `truncate_prompt_tokens`, which overrides the call's."""
    own = params.truncate_prompt_tokens
    return tokenization if own is None else tokenization._replace(max_tokens=own)


def _logits_processors(
    checked: _CheckedParams, prompt_len: int, max_output_tokens: int
) -> LogitsProcessorParams | None:
    params = checked.params
    has_penalties = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    if checked.rules is None and not has_penalties:
        return None
    return LogitsProcessorParams(
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        repetition_penalty=params.repetition_penalty,
        prompt_len=prompt_len,
        min_tokens=min(params.min_tokens, max_output_tokens),
        rules=checked.rules or NO_RULES,
    )
