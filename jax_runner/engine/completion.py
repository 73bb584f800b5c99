"""What a request has produced so far, and whether that is the end."""

from tokenizers import Tokenizer

from .grammars import Constraint
from .outputs import CompletionOutput, TokenLogprobs
from .params import SamplingParams
from .readouts import read_logprobs
from .records import HostScores
from .text import TextStream

_NO_IDS: frozenset[int] = frozenset()


class Completion:
    def __init__(
        self,
        prompt_ids: list[int],
        params: SamplingParams,
        max_tokens: int,
        eos_ids: frozenset[int],
        tokenizer: Tokenizer | None,  # None: no text
        constraint: Constraint | None = None,  # None: any token may come
    ) -> None:
        self.constraint = constraint
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self._cumulative_logprob = 0.0
        self.finish_reason: str | None = None
        self.max_tokens = max_tokens
        self._stop_reason: int | str | None = None
        self._prompt_ids, self._params, self._tokenizer = prompt_ids, params, tokenizer
        self._stop_ids = _NO_IDS if params.ignore_eos else eos_ids  # shared, so that a queued request stays small
        if params.stop_token_ids:
            self._stop_ids = self._stop_ids.union(params.stop_token_ids)
        self._stream: TextStream | None = None  # made when it is first needed
        self._num_spelled = 0  # tokens that the stream has had

    def add(self, token: int, scores: HostScores | None, row: int) -> None:
        if self.constraint is not None and not self.constraint.accept(token):
            self.check_constraint()
            return
        if scores is not None and self._params.logprobs is not None:
            self.logprobs.append(read_logprobs(token, scores, row, self._params.logprobs, self._tokenizer))
            self._cumulative_logprob += self.logprobs[-1][token].logprob
        self.token_ids.append(token)
        # Text is far cheaper to make in one piece, so it waits for the end or for a caller, unless it may stop us.
        if token in self._stop_ids or len(self.token_ids) >= self.max_tokens or self._params.stop:
            self._follow(len(self.token_ids))

    def check_constraint(self) -> None:
        """Ends it if its grammar has failed."""
        if self.constraint is not None and self.constraint.error is not None:
            self.finish_reason, self._stop_reason = "error", self.constraint.error

    def repair(self) -> None:
        """Derives everything from `token_ids` again, in case an interrupt cut `add` short."""
        del self.logprobs[len(self.token_ids) :]
        chosen = (entry[token].logprob for entry, token in zip(self.logprobs, self.token_ids, strict=False))
        self._cumulative_logprob = sum(chosen)
        self._stream = self.finish_reason = self._stop_reason = None
        self._num_spelled = 0
        if self._params.stop:
            for count in range(1, len(self.token_ids) + 1):
                self._follow(count)
        elif self.token_ids:
            self._follow(len(self.token_ids))
        if self.constraint is not None:
            self.constraint.replay(self.token_ids)
            self.check_constraint()

    def output(self, index: int = 0, skipped_tokens: int = 0, skipped_text: int = 0) -> CompletionOutput:
        if self._num_spelled < len(self.token_ids):
            self._follow(len(self.token_ids))
        text = self._stream.text if self._stream else ""
        if self.finish_reason is None and self._params.stop and not self._params.include_stop_str_in_output:
            # The end may yet turn out to be the start of a stop string.
            text = text[: max(0, len(text) + 1 - max(map(len, self._params.stop)))]
        scored = self._params.logprobs is not None
        return CompletionOutput(
            index=index,
            text=text[skipped_text:],
            token_ids=self.token_ids[skipped_tokens:],
            cumulative_logprob=self._cumulative_logprob if scored else None,
            logprobs=self.logprobs[skipped_tokens:] if scored else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )

    def _follow(self, count: int) -> None:
        """Brings the text and the finish reason up to the `count`th token."""
        params, token = self._params, self.token_ids[count - 1]
        is_stop = token in self._stop_ids
        if is_stop:
            self.finish_reason, self._stop_reason = "stop", token if token in (params.stop_token_ids or ()) else None
        elif count >= self.max_tokens:
            self.finish_reason = "length"
        if self.finish_reason and self.constraint is not None:
            self.constraint.release()
        if self._tokenizer is None:
            return
        if self._stream is None:
            before = self._prompt_ids
            if (
                self.constraint is not None
            ):  # a prompt that ends inside a character must add nothing to a grammar's text
                before = self._tokenizer.encode("a", add_special_tokens=False).ids
            self._stream = TextStream(self._tokenizer, before, params.skip_special_tokens)
        stream, searched_len = self._stream, len(self._stream.text)
        stream.add(self.token_ids[self._num_spelled : count - (is_stop and not params.include_stop_str_in_output)])
        self._num_spelled = count
        if self.finish_reason:
            stream.flush()
        if params.stop and count > params.min_tokens and (match := stream.find_stop(params.stop, searched_len)):
            start, stop = match
            stream.text = stream.text[: start + len(stop) * params.include_stop_str_in_output]
            self.finish_reason, self._stop_reason = "stop", stop
