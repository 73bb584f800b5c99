"""Turns tokens into text as they come, and watches for stop strings."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_BROKEN = "\ufffd"  # what the bytes of a partial character decode to
_CONTEXT_TOKENS = 8
_MAX_CHARACTER_BYTES = 4
_GROUP_TOKENS = 16


class Detokenizer:
    """The text that a request's tokens add to its prompt. It only ever grows by whole characters."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], skip_special_tokens: bool) -> None:
        self.text = ""
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._detokenizer = DecodeStream(skip_special_tokens=skip_special_tokens)
        self._given: list[int] = []  # the tokens of the last piece
        self._held: list[int] = []  # those since
        # A token's spacing depends on what precedes it, so the stream first reads the prompt's end. If that stops
        # inside a character, the stream holds some of the prompt's text back, and will give it with the next piece.
        context = self._context(prompt_ids)
        seen = self._decode(context)
        groups = [[token] for token in context] if _BROKEN in seen else [list(context)]
        self._owed_to_prompt = max(0, len(seen.rstrip(_BROKEN)) - sum(len(self._step(group)) for group in groups))

    def add(self, token_ids: list[int]) -> None:
        """The text is the same however tokens are grouped: one broken character could spoil a group's whole ones."""
        if len(token_ids) > 1 and _BROKEN in self._decode(self._given + self._held + token_ids):
            size = _GROUP_TOKENS if len(token_ids) > _GROUP_TOKENS else 1
            for start in range(0, len(token_ids), size):
                self.add(token_ids[start : start + size])
        elif token_ids:
            self._append(self._step(token_ids))

    def flush(self) -> None:
        """Adds the whole characters that are held back behind a partial one."""
        if self._held:
            self._append(self._decode(self._given + self._held).rstrip(_BROKEN)[len(self._decode(self._given)) :])

    def find_stop(self, stops: Sequence[str], searched_len: int) -> tuple[int, str] | None:
        """The start of the stop string that is complete soonest after `searched_len` characters, and that string."""
        found = [(self.text.find(stop, max(0, searched_len - len(stop) + 1)), stop) for stop in stops]
        matches = [(start + len(stop), start, stop) for start, stop in found if start >= 0]
        return min(matches)[1:] if matches else None

    def _append(self, piece: str) -> None:
        if piece:
            self.text += piece[self._owed_to_prompt :]
            self._owed_to_prompt = 0

    def _step(self, token_ids: list[int]) -> str:
        self._held += token_ids
        try:
            piece = self._detokenizer.step(self._tokenizer, token_ids)
        except Exception:  # tokenizers raises the bare class
            # With byte fallback, an invalid byte spoils the bytes before it, which were already given as text.
            piece = self._decode(self._held)
            self._detokenizer = DecodeStream(token_ids, self._skip_special_tokens)
        if piece:
            self._given = self._held
            self._held = []
        return piece or ""

    def _context(self, prompt_ids: Sequence[int]) -> Sequence[int]:
        """The prompt's last tokens, from the start of a character where one is near."""
        latest = max(0, len(prompt_ids) - _CONTEXT_TOKENS)
        for start in range(latest, max(-1, latest - _MAX_CHARACTER_BYTES), -1):
            openings = (prompt_ids[start : start + 1 + extra] for extra in range(_MAX_CHARACTER_BYTES))
            if any(not self._decode(opening).startswith(_BROKEN) for opening in openings):
                return prompt_ids[start:]
        return prompt_ids[latest:]

    def _decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=self._skip_special_tokens)
