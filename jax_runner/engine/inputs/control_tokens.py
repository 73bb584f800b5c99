"""Keeps users' text from spelling control tokens, the added tokens that give a chat its structure.

`TextMask` swaps each character that could be part of one for a stand-in, so those left in a template's output are its
own. `ControlTokens` then encodes the prompt with only those.
"""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer

from .chat_messages import REASONING_FIELDS, Message
from .chat_template import ChatTemplate
from .private_tokenizer import with_added_tokens

_BARRED = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>")  # such as <|user|>, which is never ordinary vocabulary
_TAG = re.compile(r"[^\w\s\"'].*\w.*[^\w\s\"']")  # such as <think> or [INST]
_ROLES = ("system", "developer", "user", "assistant", "tool")  # a template may put a role's tag together
_PUNCTUATION = re.compile(r"[^\w\s\"'\\]")  # without the characters that JSON or Python would escape
_FORMAT_FIELD = re.compile(r"%s|\{\w*\}")

# The application writes these fields of these roles, and may put tokens such as <think> there.
_TRUSTED_ROLES = ("system", "developer", "assistant")
_TRUSTED_FIELDS = ("content", *REASONING_FIELDS)
_KEYWORD_FIELDS = ("role", "type")  # a template may rightly make a token of their values

# Rare ideographs come through trimming, changes of case and Python's repr.
_STAND_INS = range(0x20000, 0x2A6D7)
_STAND_IN_OR_ESCAPE = re.compile(r"[\U00020000-\U0002a6d6]|u[dD]8[4-6]\w\\{1,2}u[dD]\w{3}")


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


class TextMask:
    def __init__(self, control: ControlTokens, template: ChatTemplate, given_json: str) -> None:
        """Takes all that the template is given as JSON, so that no character of it becomes a stand-in."""
        self.found_token = False  # whether a masked text held a whole control token
        self._control = control
        self._template = template
        self._given_json = given_json
        self._taken: set[str] | None = None
        self._candidates = map(chr, _STAND_INS)
        self._stand_ins: dict[str, str] = {}  # by the character that each hides

    @property
    def hides_anything(self) -> bool:
        return bool(self._stand_ins)

    def message(self, message: Message) -> Message:
        is_trusted = message["role"] in _TRUSTED_ROLES
        trusted = {field: message[field] for field in _TRUSTED_FIELDS if is_trusted and field in message}
        if len(trusted) == len(message) - 1:
            return message
        return self.data(message | dict.fromkeys(trusted)) | trusted

    def data(self, value: Any, is_keyword: bool = False) -> Any:
        """Returns a copy with every string masked, the keys too."""
        if isinstance(value, str):
            return self._text(value, is_keyword)
        if isinstance(value, dict):
            words = self._template.words
            return {
                self.data(key, key in words): self.data(item, key in _KEYWORD_FIELDS) for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.data(item) for item in value]
        return value

    def unmask(self, text: str) -> str:
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character).replace(_as_ascii_json(stand_in), _as_ascii_json(character))
        return text

    def _text(self, text: str, is_keyword: bool) -> str:
        control = self._control
        masked = text
        for delimiter in control.delimiters:
            if delimiter in masked:
                masked = masked.replace(delimiter, self._stand_in(delimiter))
        for token in control.undelimited:
            if token in masked:
                masked = masked.replace(token, self._stand_in(token[0]) + token[1:])
        if masked is not text:
            self.found_token = self.found_token or control.pattern.search(text) is not None
        elif control.continuations and not is_keyword and text.strip().lower() in control.continuations:
            first = text.lstrip()[0]
            return text.replace(first, self._stand_in(first), 1)
        return masked

    def _stand_in(self, character: str) -> str:
        if character not in self._stand_ins:
            self._stand_ins[character] = self._unused_character()
        return self._stand_ins[character]

    def _unused_character(self) -> str:
        if self._taken is None:
            texts = (self._given_json, self._template.source)
            found = (match[0] for text in texts for match in _STAND_IN_OR_ESCAPE.finditer(text))
            self._taken = {one.replace("\\", "").lower() for one in found}
        for candidate in self._candidates:
            if candidate not in self._taken and _as_ascii_json(candidate).replace("\\", "") not in self._taken:
                return candidate
        raise ValueError(f"a conversation can't hold all {len(_STAND_INS):,} ideographs of Unicode's CJK Extension B")


def _as_ascii_json(character: str) -> str:
    """Returns the character as `tojson(ensure_ascii=True)` writes it."""
    return json.dumps(character)[1:-1]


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
