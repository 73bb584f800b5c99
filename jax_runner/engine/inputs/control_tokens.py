"""The added tokens that give a chat its structure, and an encoder that writes them only where it is told to."""

import functools
import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Sequence

from tokenizers import AddedToken, Encoding, Tokenizer

from .chat_template import ChatTemplate
from .private_tokenizer import with_added_tokens

_BARRED = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>")  # such as <|user|>, which is never ordinary vocabulary
_TAG = re.compile(r"[^\w\s\"'].*\w.*[^\w\s\"']")  # such as <think> or [INST]
_ROLES = ("system", "developer", "user", "assistant", "tool")  # a template may put a role's tag together
_PUNCTUATION = re.compile(r"[^\w\s\"'\\]")  # without the characters that JSON or Python would escape
_FORMAT_FIELD = re.compile(r"%s|\{\w*\}")


class ControlTokens:
    """A tokenizer's special tokens, and the other added tokens that a template uses as tags."""

    def __init__(self, backend: Tokenizer, template: ChatTemplate) -> None:
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        # A template may write only the opening tag of a pair, or only the closing one.
        literals = "\0".join(template.literals).replace("/", "")
        self._texts = {
            token: entry.content for token, entry in self._added.items() if self._is_control(entry, literals)
        }
        self._ids = {text: token for token, text in self._texts.items()}
        secret = secrets.token_hex(12)
        self._aliases = {token: f"<{secret}x{token}>" for token in self._texts}
        self.pattern = re.compile(_any_of(sorted(self._ids)) or "(?!)")
        # No token can be spelled without the first and the last of its punctuation.
        punctuation = {text: _PUNCTUATION.findall(text) for text in self._ids}
        self.delimiters = frozenset(found[end] for found in punctuation.values() if found for end in (0, -1))
        self.undelimited = [text for text, found in punctuation.items() if not found]
        self.continuations = _continuations(self._ids, template.literals)

    def among(self, token_ids: Iterable[int]) -> list[int]:
        return list(filter(self._texts.__contains__, token_ids))

    def spelled_in(self, text: str) -> list[int]:
        return [self._ids[found] for found in self.pattern.findall(text)]

    def encode_trusted(self, text: str) -> list[int]:
        """Encodes a prompt with every control token that it holds. A template writes its own BOS, so none is added."""
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return encoding.ids

    def encode(self, masked: str, unmask: Callable[[str], str]) -> list[int]:
        """Encodes `unmask(masked)` with only the control tokens that `masked` spells. All the rest is plain text.

        Each of those is replaced by a secret alias, which is all that the second tokenizer knows. The text is thus
        encoded in one piece, and prefix spaces and stripped spaces come out as they always do.
        """
        pieces = []
        position = 0
        [encoding] = self._backend.encode_batch([masked], add_special_tokens=False)
        for index, token in enumerate(encoding.ids):
            if token not in self._texts:
                continue
            start, stop = encoding.token_to_chars(index) or (0, 0)
            # A lookalike that the normalizer made into the token is not found here, so it stays text.
            if (found := masked.find(self._texts[token], max(start, position), stop)) >= 0:
                pieces += [masked[position:found], self._aliases[token]]
                position = found + len(self._texts[token])
        del encoding  # it takes about a hundred bytes for each character
        return self._encode_with_aliases(unmask("".join([*pieces, masked[position:]])))

    def _encode_with_aliases(self, text: str) -> list[int]:
        tokenizer, added_ids = self._alias_tokenizer
        [encoding] = tokenizer.encode_batch([text], add_special_tokens=False)
        pieces = encoding.tokens
        token_ids = []
        for index, token in enumerate(encoding.ids):
            if token in added_ids:
                token_ids.append(added_ids[token])
            elif token in self._texts and self._texts[token] in self._source(text, encoding, index):
                # The base vocabulary has the token too. An unknown character's <unk> doesn't come here.
                token_ids += [one.id for letter in pieces[index] for one in tokenizer.model.tokenize(letter)]
            else:
                token_ids.append(token)
        return token_ids

    def _source(self, text: str, encoding: Encoding, index: int) -> str:
        """Returns the normalized text that one token of the encoding stands for."""
        start, stop = encoding.token_to_chars(index) or (0, 0)
        normalizer = self._backend.normalizer
        return text[start:stop] if normalizer is None else normalizer.normalize_str(text[start:stop])

    def _is_control(self, entry: AddedToken, literals: str) -> bool:
        text = entry.content
        if text.isspace() or (len(text) == 1 and self._backend.model.token_to_id(text) is not None):
            return False  # it has no other spelling
        if entry.special or _BARRED.fullmatch(text):
            return True
        is_tag = _TAG.fullmatch(text.strip()) is not None
        return is_tag and (text.replace("/", "") in literals or re.sub(r"\W", "", text).lower() in _ROLES)

    @functools.cached_property
    def _alias_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """The tokenizer that has aliases in place of the control tokens, and the true id of each added token of it."""
        entries = {
            token: AddedToken(
                self._aliases.get(token, entry.content),
                single_word=entry.single_word,
                lstrip=entry.lstrip,
                rstrip=entry.rstrip,
                normalized=entry.normalized,
            )
            for token, entry in self._added.items()
        }
        tokenizer = with_added_tokens(self._backend, list(entries.values()))
        true_ids = {entry.content: token for token, entry in entries.items()}
        return tokenizer, {own: true_ids[entry.content] for own, entry in tokenizer.get_added_tokens_decoder().items()}


def _continuations(texts: Iterable[str], literals: Sequence[str]) -> frozenset[str]:
    """Returns the texts that would go on with a token that a template leaves open, as in `'<|' + name + '|>'`."""
    endings = tuple({piece for literal in literals for piece in _FORMAT_FIELD.split(literal)})
    starts = {text[:length] for text in texts for length in range(1, len(text))}
    longest = max(map(len, starts), default=0)
    open_starts = starts & {ending[-length:] for ending in endings for length in range(1, longest + 1)}
    return frozenset(
        text[start:stop].lower()
        for text in texts
        for start in range(1, len(text))
        if text[:start] in open_starts
        for stop in range(start + 1, len(text) + 1)
    )


def _any_of(texts: Sequence[str]) -> str:
    """Returns a pattern for the longest of these sorted texts. As a tree, it is as fast for a thousand as for one."""
    if len(texts) < 2:
        return "".join(map(re.escape, texts))
    groups = itertools.groupby(filter(None, texts), key=lambda text: text[0])
    branches = [re.escape(first) + _any_of([text[1:] for text in group]) for first, group in groups]
    if "" in texts:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
