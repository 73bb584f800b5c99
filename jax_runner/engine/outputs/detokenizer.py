"""Turns tokens into text as they come."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from .vocabulary import BROKEN, CONTEXT_TOKENS, Vocabulary

_MAX_CHARACTER_BYTES = 4
_GROUP_TOKENS = 16
_MAX_HELD_TOKENS = 16


class Detokenizer:
    """Gives the text that a request's tokens add to its prompt, in pieces of whole characters."""

    def __init__(self, vocabulary: Vocabulary, prompt_ids: Sequence[int], skip_special_tokens: bool) -> None:
        self._tokenizer = vocabulary.tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._textless_ids = vocabulary.textless_ids(skip_special_tokens)
        self._stream = DecodeStream(skip_special_tokens=skip_special_tokens)
        self._given: list[int] = []  # the tokens of the last piece
        self._held: list[int] = []  # the tokens since then
        self._set_aside: list[str] = []  # text that is held too, and whose tokens have been dropped
        # A token's spacing depends on what precedes it, so the stream first reads the prompt's end. If that stops
        # inside a character, the stream holds some of the prompt's text back, and will give it with the next piece.
        context = self._context(prompt_ids)
        seen = self._decode(context)
        groups = [[token] for token in context] if BROKEN in seen else [list(context)]
        num_given = sum(len(self._step(group)) for group in groups)
        self._num_repeated = max(0, len(seen.rstrip(BROKEN)) - num_given)  # at the start of the stream's next piece

    def add(self, token_ids: list[int]) -> str:
        """Returns the tokens' new text, which is the same however they are grouped into calls."""
        if not self._textless_ids.isdisjoint(token_ids):  # the stream would hold them, and decode them at every step
            token_ids = [token for token in token_ids if token not in self._textless_ids]
        if not token_ids:
            return ""
        if len(token_ids) > 1 and BROKEN in self._decode(self._given + self._held + token_ids):
            size = _GROUP_TOKENS if len(token_ids) > _GROUP_TOKENS else 1
            return "".join(self.add(token_ids[start : start + size]) for start in range(0, len(token_ids), size))
        if piece := self._step(token_ids):
            return self._release(piece) if self._num_repeated or self._set_aside else piece
        if len(self._held) > _MAX_HELD_TOKENS:
            self._shorten_held()
        return ""

    def flush(self) -> str:
        """Returns the whole characters that are held back behind a partial one. Nothing may be added afterwards."""
        return self._release(self._held_text()).rstrip(BROKEN) if self._held else ""

    def _release(self, piece: str) -> str:
        text = "".join(self._set_aside) + piece[self._num_repeated :]
        self._set_aside = []
        self._num_repeated = 0
        return text

    def _step(self, token_ids: list[int]) -> str:
        self._held += token_ids
        try:
            piece = self._stream.step(self._tokenizer, token_ids)
        except Exception:  # tokenizers raises the bare class
            piece = self._held_text()
            self._stream = DecodeStream(token_ids, self._skip_special_tokens)
        if piece:
            self._given = self._held
            self._held = []
        return piece or ""

    def _held_text(self) -> str:
        given = self._decode(self._given)
        text = self._decode(self._given + self._held)
        # With byte fallback, an invalid byte spoils the bytes before it, which were already given as text.
        return text[len(given) :] if text.startswith(given) else self._decode(self._held)

    def _shorten_held(self) -> None:
        """Drops held tokens. The stream decodes them all at every step, so invalid bytes would cost their square."""
        text = self._held_text()
        # The last tokens may start a character. With byte fallback, the first ones spoil the rest of the run.
        kept = self._held[:_MAX_CHARACTER_BYTES] + self._held[-_MAX_CHARACTER_BYTES:]
        kept_text = self._decode(kept)
        if text.endswith(BROKEN) and kept_text.endswith(BROKEN):
            self._set_aside.append(text[self._num_repeated : -1])  # only the last character can still change
            self._num_repeated = len(kept_text) - 1
            self._given = []
            self._held = kept
            self._stream = DecodeStream(kept, self._skip_special_tokens)

    def _context(self, prompt_ids: Sequence[int]) -> Sequence[int]:
        """Returns the prompt's last tokens, from the start of a character where one is near."""
        latest = max(0, len(prompt_ids) - CONTEXT_TOKENS)
        for start in range(latest, max(-1, latest - _MAX_CHARACTER_BYTES), -1):
            openings = (prompt_ids[start : start + 1 + extra] for extra in range(_MAX_CHARACTER_BYTES))
            if any(not self._decode(opening).startswith(BROKEN) for opening in openings):
                return prompt_ids[start:]
        return prompt_ids[latest:]

    def _decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=self._skip_special_tokens)
