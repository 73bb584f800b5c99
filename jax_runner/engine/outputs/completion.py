"""What a request has produced so far, and whether that is the end."""

import numpy as np

from ..params import SamplingParams
from ..records import LogprobsArrays
from ..structured_output.grammars import GrammarMatcher, TraceMatcher
from .lazy_fields import Prefix, with_lazy_fields
from .prompt_outputs import read_logprobs
from .results import CompletionOutput, TokenLogprobs
from .routed_experts import RoutedExperts
from .stops import StopConditions
from .text import CompletionText
from .vocabulary import CONTEXT_TOKENS, Vocabulary


class Completion:
    def __init__(
        self,
        prompt_ids: list[int],
        params: SamplingParams,
        max_tokens: int,
        stops: StopConditions,
        vocabulary: Vocabulary | None,  # None: no text
        grammar: GrammarMatcher | TraceMatcher | None = None,  # None: any token may come
        routed_experts: RoutedExperts | None = None,  # None: they weren't asked for
    ) -> None:
        self.grammar = grammar
        self.routed_experts = routed_experts
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self._cumulative_logprob = 0.0
        self.finish_reason: str | None = None
        self.max_tokens = max_tokens
        self._stop_reason: int | str | None = None
        self.error: str | None = None  # why it failed
        self.pooled: np.ndarray | None = None  # what a pooling request gets in place of tokens
        self._prompt_ids = prompt_ids
        self._params = params
        self._vocabulary = vocabulary
        self._stops = stops
        self._stop_ids = stops.token_ids
        self._text: CompletionText | None = None  # made when it is first needed
        self._num_detokenized = 0

    def add(self, token: int, logprobs: LogprobsArrays | None, sample_index: int) -> None:
        if self.grammar is not None and not self.grammar.accept(token):
            self.check_grammar()
            return
        if logprobs is not None and self._params.logprobs is not None:
            context = (self._prompt_ids[-CONTEXT_TOKENS:] + self.token_ids[-CONTEXT_TOKENS:])[-CONTEXT_TOKENS:]
            entries = read_logprobs(token, logprobs, sample_index, self._params.logprobs, self._vocabulary, context)
            self.logprobs.append(entries)
            self._cumulative_logprob += entries[token].logprob
        self.token_ids.append(token)
        # Text is far cheaper to make in one piece, so it waits for the end or for a caller, unless it may stop us.
        if token in self._stop_ids or len(self.token_ids) >= self.max_tokens or self._params.stop:
            self._check_stop(len(self.token_ids))

    def end_with(self, pooled: np.ndarray) -> None:
        self.pooled = pooled
        self.finish_reason = "stop"

    def fail(self, error: str) -> None:
        """Ends the completion with the tokens that it has."""
        self.error = error
        self._update_text()  # now, as nothing repairs a request that has left the engine
        if self._text is not None:
            self._text.finish(may_stop=False)
        self._stop_reason = error
        self.finish_reason = "error"
        if self.grammar is not None:
            self.grammar.release()

    def check_grammar(self) -> None:
        """Ends the completion if its grammar has failed."""
        if self.grammar is not None and self.grammar.error is not None:
            self.fail(self.grammar.error)

    def drop_unused_routing(self) -> None:
        """Forgets the choices of experts that have led to no token."""
        if self.routed_experts is not None:
            self.routed_experts.truncate(self._num_routed(len(self.token_ids)))

    def repair(self) -> None:
        """Derives everything from `token_ids` again, in case an interrupt cut `add` short."""
        del self.logprobs[len(self.token_ids) :]
        self.drop_unused_routing()
        chosen = (entry[token].logprob for entry, token in zip(self.logprobs, self.token_ids, strict=False))
        self._cumulative_logprob = sum(chosen)
        self.finish_reason = None if self.pooled is None else "stop"
        self._stop_reason = None
        self._text = None
        self._num_detokenized = 0
        if self.grammar is not None:
            self.grammar.replay(self.token_ids)
        if self._params.stop:
            for count in range(1, len(self.token_ids) + 1):
                self._check_stop(count)
        self._update_text()
        self.check_grammar()
        if self.error is not None:
            self.fail(self.error)

    def output(self, index: int = 0, skipped_tokens: int = 0, skipped_text: int = 0) -> CompletionOutput:
        self._update_text()
        text = self._text
        has_logprobs = self._params.logprobs is not None
        routing = self._routing_after(skipped_tokens)
        return CompletionOutput(
            index=index,
            text="" if text is None else text.characters[skipped_text : text.length],
            token_ids=self.token_ids[skipped_tokens:],
            cumulative_logprob=self._cumulative_logprob if has_logprobs else None,
            logprobs=self.logprobs[skipped_tokens:] if has_logprobs else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            routed_experts=None if routing is None else routing.copy(),
        )

    def lazy_output(self, index: int) -> CompletionOutput:
        """Returns what `output(index)` does, but copies neither tokens nor text until they are read."""
        self._update_text()
        output = CompletionOutput(
            index=index,
            text="",
            token_ids=[],
            cumulative_logprob=None,
            logprobs=None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            routed_experts=None if self.routed_experts is None else self._routing_after(0),
        )
        prefixes: dict[str, Prefix] = {"token_ids": (self.token_ids, len(self.token_ids))}
        if self._text is not None:
            prefixes["text"] = (self._text.characters, self._text.length)
        if self._params.logprobs is not None:
            output.cumulative_logprob = self._cumulative_logprob
            prefixes["logprobs"] = (self.logprobs, len(self.logprobs))
        return with_lazy_fields(output, prefixes)

    def _routing_after(self, skipped_tokens: int) -> np.ndarray | None:
        if self.routed_experts is None:
            return None
        return self.routed_experts.view(self._num_routed(skipped_tokens), self._num_routed(len(self.token_ids)))

    def _num_routed(self, num_tokens: int) -> int:
        """Returns the number of positions that were computed for this many tokens of output."""
        return len(self._prompt_ids) + num_tokens - 1 if num_tokens else 0

    def _update_text(self) -> None:
        if self._num_detokenized < len(self.token_ids):
            self._check_stop(len(self.token_ids))

    def _check_stop(self, num_tokens: int) -> None:
        """Brings the finish reason and the text up to this many tokens."""
        params = self._params
        token = self.token_ids[num_tokens - 1]
        is_stop_token = token in self._stop_ids
        if is_stop_token:
            self.finish_reason = "stop"
            self._stop_reason = token if token in self._stops.own_token_ids else None
        elif num_tokens >= self.max_tokens:
            self.finish_reason = "length"

        if self._vocabulary is not None:
            text = self._text or self._start_text(self._vocabulary)
            is_left_out = is_stop_token and not params.include_stop_str_in_output
            may_stop = num_tokens > params.min_tokens
            text.add(self.token_ids[self._num_detokenized : num_tokens - 1 if is_left_out else num_tokens], may_stop)
            if self.finish_reason:
                text.finish(may_stop)
            if text.stop_string is not None:
                self.finish_reason = "stop"
                self._stop_reason = text.stop_string
        self._num_detokenized = num_tokens
        if self.finish_reason and self.grammar is not None:
            self.grammar.release()

    def _start_text(self, vocabulary: Vocabulary) -> CompletionText:
        prompt_ids = self._prompt_ids
        # A prompt that ends inside a character must add nothing to a grammar's text.
        if isinstance(self.grammar, GrammarMatcher):
            prompt_ids = vocabulary.tokenizer.encode("a", add_special_tokens=False).ids
        self._text = CompletionText(vocabulary, prompt_ids, self._params, self._stops)
        return self._text
