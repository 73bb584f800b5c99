"""A matcher whose work can be done in another thread, for requests that share the engine with other callers."""

import dataclasses
import functools
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from .grammars import GrammarMatcher, error_reason

MAX_MASK_SECONDS = 2  # of processor time
_QUICK_SECONDS = 0.002  # a token costs the parser no more than its mask did, so after such a mask it may hold the GIL
_COST_WEIGHT = 1 / 8  # of the latest token in the average
_REST_SECONDS_PER_BYTE = 1e-6  # about five times what tokenizing takes

_resting = threading.Lock()
_of_thread = threading.local()


@dataclasses.dataclass(slots=True)
class _ParserState:
    """What a thread works on. A request that ends lets go of it, and never waits for that thread."""

    matcher: Any = None  # llguidance's; None until it is needed
    num_tokens: int = 0  # the number that it has consumed
    mask: bytes | None = None  # for the token after those
    was_quick: bool = False  # whether its latest mask was quick


class DeferredMatcher(GrammarMatcher):
    """A matcher that only notes accepted tokens. The parser catches up in `masks`, one thread at a time."""

    def __init__(self, start: Any) -> None:
        super().__init__(start)
        self.last_cost = 0.0  # seconds of processor time for the latest token
        self.cost = 0.0  # `last_cost`, averaged over the last few tokens
        self.job: Future[Any] | None = None  # the work of the thread that has it, which may be done
        self._token_ids: list[int] = []
        self._parser = _ParserState()

    @property
    def is_busy(self) -> bool:
        return self.job is not None and not self.job.done()

    @property
    def is_ready(self) -> bool:
        """Returns whether the next mask, or the error that comes in its place, is there to take."""
        return not self.is_busy and (self._has_mask(self._parser) or self.error is not None)

    def accept(self, token: int) -> bool:
        self._token_ids.append(token)
        return True

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """Returns the next token's mask, and those after the drafts for as long as they are allowed and cheap.

        An empty mask follows if drafts are left, which makes the sampler reject them.
        """
        parser = self._parser
        after_drafts = []
        if self.error is None and not self._has_mask(parser):
            began = time.thread_time()
            self._catch_up(parser)
            self.last_cost = time.thread_time() - began
            self._check(parser)
            if drafts and parser.was_quick:
                after_drafts = _masks_after_drafts(parser.matcher, drafts, deadline=began + _QUICK_SECONDS)
                self.last_cost = time.thread_time() - began
            self.cost += _COST_WEIGHT * (self.last_cost - self.cost)
        if self.error is not None or parser.mask is None:
            return []
        masks = [parser.mask, *after_drafts]
        return masks if len(masks) > len(drafts) else [*masks, bytes(len(parser.mask))]

    def prepare(self) -> None:
        """Computes the next mask ahead of its step."""
        parser = self._parser
        if not self.masks([]) or parser.was_quick:
            return
        # For every mask, llguidance tokenizes all the text that is forced, and holds the GIL for that.
        # A rest in proportion leaves the GIL to the engine for most of the time.
        if num_forced := len(parser.matcher.compute_ff_bytes()):
            with _resting:
                time.sleep(num_forced * _REST_SECONDS_PER_BYTE)

    def replay(self, token_ids: list[int]) -> None:
        self._token_ids = list(token_ids)  # the parser is never ahead of these

    def release(self) -> None:
        self._parser = _ParserState()

    def _has_mask(self, parser: _ParserState) -> bool:
        return parser.mask is not None and parser.num_tokens == len(self._token_ids)

    def _catch_up(self, parser: _ParserState) -> None:
        if parser.matcher is None:
            parser.matcher = self.start.deep_copy()
        parser.mask = None
        for token in self._token_ids[parser.num_tokens :]:
            if parser.was_quick:
                parser.matcher.consume_token(token)
            else:
                self._consume_without_gil(parser.matcher, token)
            parser.num_tokens += 1
        parser.mask = parser.matcher.compute_bitmask()

    def _check(self, parser: _ParserState) -> None:
        # The first mask was cached by the compiler, so its time says nothing.
        parser.was_quick = self.last_cost < _QUICK_SECONDS and parser.num_tokens > 0
        if parser.matcher.is_error():
            self.error = error_reason(parser.matcher.get_error())
        elif self.last_cost > MAX_MASK_SECONDS:
            self.error = f"finding the tokens that it allows took over the limit of {MAX_MASK_SECONDS:g} s"

    @staticmethod
    def _consume_without_gil(matcher: Any, token: int) -> None:
        """Consumes a token. llguidance releases the GIL only for several matchers, so an idle one goes along."""
        import llguidance

        if not hasattr(_of_thread, "executor"):
            _of_thread.executor = llguidance.LLExecutor(num_threads=1)
        _of_thread.executor.consume_token_par([(matcher, token), (_idle_matcher().deep_copy(), 0)])


@functools.cache
def _idle_matcher() -> Any:
    """Returns a matcher that is in error, and so does nothing with a token."""
    import llguidance

    return llguidance.LLMatcher(llguidance.LLTokenizer("byte"), "start: undefined", log_level=0)


def _masks_after_drafts(matcher: Any, drafts: Sequence[int], deadline: float) -> list[bytes]:
    masks = []
    ahead = matcher.deep_copy()  # a draft must not be able to break the real one
    for draft in drafts:
        if time.thread_time() > deadline or not ahead.try_consume_tokens([draft]):
            break
        mask = ahead.compute_bitmask()
        if ahead.is_error():
            break
        masks.append(mask)
    return masks
