"""Finds what a template leaves out of a prompt, by rendering the conversation again with a mark on every text."""

import re
from collections.abc import Iterator
from typing import Any

from .chat_messages import REASONING_FIELDS, STANDARD_FIELDS, Message, function_of, with_function_fields
from .chat_template import ChatTemplate

# Letters and digits come through trimming, escaping and changes of case.
_MARK = "jxrmark{}x"
TOOLS = "tools"  # how the omission of a tool is described
_MARKS = re.compile(_MARK.format(r"(\d{1,9})"), re.IGNORECASE)


class MarkedChat:
    def __init__(self, messages: list[Message], tools: list[Any] | None) -> None:
        self._descriptions: list[str] = []  # by the number in each mark
        self.messages = [self._mark_message(message) for message in messages]
        self.tools = tools and [tool if _is_deferred(tool) else self._mark_function(tool, TOOLS) for tool in tools]

    def missing_from(self, prompt: str) -> Iterator[str]:
        found = set(map(int, _MARKS.findall(prompt)))
        return (description for number, description in enumerate(self._descriptions) if number not in found)

    def _mark_message(self, message: Message) -> Message:
        marked = dict(message)
        marked["content"] = [
            part | {"text": self._mark(part["text"], _describe("content", message))} if "text" in part else part
            for part in message["content"]
        ]
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._mark_function(call, _describe("tool_calls", message)) for call in calls]
        # A result's name only repeats that of its call.
        if "name" in message and message["role"] != "tool":
            marked["name"] = self._mark(message["name"], _describe("name", message))
        if fields := [field for field in REASONING_FIELDS if field in message]:
            marked.update(dict.fromkeys(fields, self._mark(message[fields[0]], _describe("reasoning", message))))
        return marked

    def _mark_function(self, call: Any, description: str) -> Any:
        if not isinstance(call, dict) or "name" not in function_of(call):
            return call
        return with_function_fields(call, name=self._mark(function_of(call)["name"], description))

    def _mark(self, text: Any, description: str) -> Any:
        if not isinstance(text, str) or not text.strip():
            return text
        self._descriptions.append(description)
        return text + _MARK.format(len(self._descriptions) - 1)


def lacks_tools(tools: list[Any], template: ChatTemplate, prompt: str | None) -> bool:
    """Returns whether tools are missing where marks can't tell: a tool may have no name, or a template refuse marks.

    With a `prompt`, each tool's name is looked for there.
    """
    names = [function_of(tool).get("name", "") for tool in tools if not _is_deferred(tool)]
    if "tools" not in template.words:
        return bool(names)
    return prompt is not None and any(str(name) not in prompt for name in names)


def _is_deferred(tool: dict[str, Any]) -> bool:
    """Returns whether the caller asks to keep the tool out of the prompt until a message refers to it."""
    return bool(tool.get("defer_loading") or function_of(tool).get("defer_loading"))


def unread_fields(messages: list[Message], rendered: list[Message], template: ChatTemplate) -> Iterator[str]:
    """Describes each non-standard field that the template never names. A named one may steer it unprinted."""
    readable = template.words & {field for message in rendered for field in message}
    for message in messages:
        for field, value in message.items():
            is_empty = isinstance(value, str | list | dict) and not value
            if field not in STANDARD_FIELDS and field not in readable and not is_empty:
                yield _describe(f"{field!s:.80}", message)


def _describe(field: str, message: Message) -> str:
    return f"the {field} of a message with the role {message['role']!r:.80}"
