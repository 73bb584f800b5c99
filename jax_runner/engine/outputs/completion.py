"""What a request has produced so far, and whether that is the end."""

from tokenizers import Tokenizer

from ..params import SamplingParams
from ..records import LogprobsArrays
from ..structured_output.grammars import GrammarMatcher
from .detokenizer import Detokenizer
from .prompt_outputs import read_logprobs
from .results import CompletionOutput, TokenLogprobs
from .snapshots import set_snapshots

_NO_IDS: frozenset[int] = frozenset()


class Completion:
    def __init__(
        self,
        prompt_ids: list[int],
        params: SamplingParams,
        max_tokens: int,
        eos_ids: frozenset[int],
        tokenizer: Tokenizer | None,  # None: no text
        grammar: GrammarMatcher | None = None,  # None: any token may come
    ) -> None:
        self.grammar = grammar
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self._cumulative_logprob = 0.0
        self.finish_reason: str | None = None
        self.max_tokens = max_tokens
        self._stop_reason: int | str | None = None
        self.error: str | None = None  # why it failed
        self._prompt_ids = prompt_ids
        self._params = params
        self._tokenizer = tokenizer
        self._stop_ids = _NO_IDS if params.ignore_eos else eos_ids  # shared, so that a queued request stays small
        if params.stop_token_ids:
            self._stop_ids = self._stop_ids.union(params.stop_token_ids)
        self._detokenizer: Detokenizer | None = None  # made when it is first needed
        self._num_detokenized = 0

    def add(self, token: int, logprobs: LogprobsArrays | None, sample_index: int) -> None:
        if self.grammar is not None and not self.grammar.accept(token):
            self.check_grammar()
            return
        if logprobs is not None and self._params.logprobs is not None:
            entries = read_logprobs(token, logprobs, sample_index, self._params.logprobs, self._tokenizer)
            self.logprobs.append(entries)
            self._cumulative_logprob += entries[token].logprob
        self.token_ids.append(token)
        # Text is far cheaper to make in one piece, so it waits for the end or for a caller, unless it may stop us.
        if token in self._stop_ids or len(self.token_ids) >= self.max_tokens or self._params.stop:
            self._check_stop(len(self.token_ids))

    def fail(self, error: str) -> None:
        """Ends it with the tokens that it has."""
        self.error = error
        self._stop_reason = error
        self.finish_reason = "error"

    def check_grammar(self) -> None:
        """Ends it if its grammar has failed."""
        if self.grammar is not None and self.grammar.error is not None:
            self.fail(self.grammar.error)

    def repair(self) -> None:
        """Derives everything from `token_ids` again, in case an interrupt cut `add` short."""
        del self.logprobs[len(self.token_ids) :]
        chosen = (entry[token].logprob for entry, token in zip(self.logprobs, self.token_ids, strict=False))
        self._cumulative_logprob = sum(chosen)
        self.finish_reason = None
        self._stop_reason = None
        self._detokenizer = None
        self._num_detokenized = 0
        if self._params.stop:
            for count in range(1, len(self.token_ids) + 1):
                self._check_stop(count)
        elif self.token_ids:
            self._check_stop(len(self.token_ids))
        if self.grammar is not None:
            self.grammar.replay(self.token_ids)
            self.check_grammar()
        if self.error is not None:
            self.fail(self.error)

    def output(self, index: int = 0, skipped_tokens: int = 0, skipped_text: int = 0) -> CompletionOutput:
        if self._num_detokenized < len(self.token_ids):
            self._check_stop(len(self.token_ids))
        params = self._params
        text = self._detokenizer.text if self._detokenizer else ""
        if self.finish_reason is None and params.stop and not params.include_stop_str_in_output:
            # The end may yet turn out to be the start of a stop string.
            text = text[: max(0, len(text) + 1 - max(map(len, params.stop)))]
        has_logprobs = params.logprobs is not None
        return CompletionOutput(
            index=index,
            text=text[skipped_text:],
            token_ids=self.token_ids[skipped_tokens:],
            cumulative_logprob=self._cumulative_logprob if has_logprobs else None,
            logprobs=self.logprobs[skipped_tokens:] if has_logprobs else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )

    def snapshot(self, index: int) -> CompletionOutput:
        """It equals `output(index)`, and copies no tokens until they are read."""
        output = self.output(index, skipped_tokens=len(self.token_ids))
        if output.logprobs is None:
            set_snapshots(output, token_ids=self.token_ids)
        else:
            set_snapshots(output, token_ids=self.token_ids, logprobs=self.logprobs)
        return output

    def _check_stop(self, num_tokens: int) -> None:
        """Brings the finish reason and the text up to this many tokens."""
        params = self._params
        token = self.token_ids[num_tokens - 1]
        is_stop_token = token in self._stop_ids
        if is_stop_token:
            self.finish_reason = "stop"
            self._stop_reason = token if token in (params.stop_token_ids or ()) else None
        elif num_tokens >= self.max_tokens:
            self.finish_reason = "length"
        if self.finish_reason and self.grammar is not None:
            self.grammar.release()
        if self._tokenizer is None:
            return

        if self._detokenizer is None:
            self._detokenizer = self._new_detokenizer(self._tokenizer)
        detokenizer = self._detokenizer
        searched_len = len(detokenizer.text)
        is_left_out = is_stop_token and not params.include_stop_str_in_output
        detokenizer.add(self.token_ids[self._num_detokenized : num_tokens - 1 if is_left_out else num_tokens])
        self._num_detokenized = num_tokens
        if self.finish_reason:
            detokenizer.flush()

        may_stop = num_tokens > params.min_tokens
        if params.stop and may_stop and (match := detokenizer.find_stop(params.stop, searched_len)):
            start, stop = match
            end = start + len(stop) if params.include_stop_str_in_output else start
            detokenizer.text = detokenizer.text[:end]
            self.finish_reason = "stop"
            self._stop_reason = stop

    def _new_detokenizer(self, tokenizer: Tokenizer) -> Detokenizer:
        prompt_ids = self._prompt_ids
        if self.grammar is not None:  # a prompt that ends inside a character must add nothing to a grammar's text
            prompt_ids = tokenizer.encode("a", add_special_tokens=False).ids
        return Detokenizer(tokenizer, prompt_ids, self._params.skip_special_tokens)
