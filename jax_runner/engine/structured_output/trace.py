"""Trace replay: a request whose tokens are given. To the engine it is a grammar that allows one token at each step."""

from collections.abc import Sequence


class TraceMatcher:
    """It has the methods of a `GrammarMatcher`."""

    error = None

    def __init__(self, token_ids: Sequence[int], vocab_size: int) -> None:
        self._token_ids = token_ids
        self._mask_bytes = 4 * -(-vocab_size // 32)  # whole words
        self._position = 0

    def accept(self, token: int) -> bool:
        self._position += 1
        return True

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """For the next token, and for the one after each draft, as far as the drafts follow the trace."""
        upcoming = self._token_ids[self._position : self._position + 1 + len(drafts)]
        masks = [self._allow_only(upcoming[0])]
        for draft, expected, following in zip(drafts, upcoming, upcoming[1:], strict=False):
            if draft != expected:
                break
            masks.append(self._allow_only(following))
        return masks

    def replay(self, token_ids: list[int]) -> None:
        self._position = len(token_ids)

    def release(self) -> None:
        """It holds nothing of its own."""

    def _allow_only(self, token: int) -> bytes:
        return (1 << token).to_bytes(self._mask_bytes, "little")
