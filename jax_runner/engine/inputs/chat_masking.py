"""Hides the control tokens in users' text from a template, so that those left in its output are known to be its own.

Each character that could be part of a control token is swapped for a stand-in, and swapped back after rendering.
"""

import json
import re
from typing import Any

from .chat_messages import REASONING_FIELDS, Message
from .chat_template import ChatTemplate
from .control_tokens import ControlTokens

# The application writes these fields of these roles, and may put tokens such as <think> there.
_TRUSTED_ROLES = ("system", "developer", "assistant")
_TRUSTED_FIELDS = ("content", *REASONING_FIELDS)
_KEYWORD_FIELDS = ("role", "type")  # a template may rightly make a token of their values

# Rare ideographs come through trimming, changes of case and Python's repr.
_STAND_INS = range(0x20000, 0x2A6D7)
_STAND_IN_OR_ESCAPE = re.compile(r"[\U00020000-\U0002a6d6]|u[dD]8[4-6]\w\\{1,2}u[dD]\w{3}")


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
