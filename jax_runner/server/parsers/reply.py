"""Collects a parser's content, reasoning and tool calls into deltas."""

import dataclasses
import uuid
from typing import Any


@dataclasses.dataclass(frozen=True)
class ToolCallDelta:
    index: int
    id: str | None  # None: an earlier delta began the call
    name: str | None  # None: as for `id`
    arguments: str  # the next part of the arguments' JSON

    def as_openai(self) -> dict[str, Any]:
        """Returns the call as a stream's chunk has it. A whole message has the same without `index`."""
        if self.id is None:
            return {"index": self.index, "function": {"arguments": self.arguments}}
        function = {"name": self.name, "arguments": self.arguments}
        return {"index": self.index, "id": self.id, "type": "function", "function": function}


@dataclasses.dataclass(frozen=True)
class ReplyDelta:
    content: str
    reasoning: str
    tool_calls: list[ToolCallDelta]  # at most one for each call


class TextField:
    """A reply's content or reasoning. Trailing white space is held back, since it may only set off the next tag."""

    def __init__(self) -> None:
        self.is_empty = True
        self._new: list[str] = []
        self._spaces: list[str] = []
        self._follows_call = False

    def add(self, text: str) -> None:
        words = text.rstrip()
        if not words:
            self._spaces.append(text)
            return
        new = "".join(self._spaces) + words
        self._new.append(new.lstrip() if self._follows_call and self.is_empty else new)
        self._spaces = [text[len(words) :]]
        self._follows_call = False
        self.is_empty = False

    def trim(self) -> None:
        self._spaces = []

    def make_way_for_call(self) -> None:
        self.trim()
        self._follows_call = True

    def take(self, is_last: bool) -> str:
        if is_last and not self._follows_call:
            self._new += self._spaces
        new = "".join(self._new)
        self._new = []
        return new


class ReplyWriter:
    def __init__(self, is_parallel: bool) -> None:
        self.content = TextField()
        self.reasoning = TextField()
        self.num_calls = 0
        self.has_cut_call = False  # whether the last call's arguments are unfinished
        self._is_parallel = is_parallel
        self._new_names: dict[int, str] = {}  # by a call's index
        self._new_arguments: dict[int, list[str]] = {}

    def begin_call(self, name: str, interrupted: TextField) -> None:
        interrupted.make_way_for_call()
        self._new_names[self.num_calls] = name
        self._new_arguments[self.num_calls] = []
        self.num_calls += 1

    def add_arguments(self, text: str) -> None:
        self._new_arguments.setdefault(self.num_calls - 1, []).append(text)

    def take(self, is_last: bool) -> ReplyDelta:
        calls = []
        for index, parts in self._new_arguments.items():
            name = self._new_names.get(index)
            call_id = None if name is None else f"call_{uuid.uuid4().hex[:24]}"
            if self._is_parallel or index == 0:
                calls.append(ToolCallDelta(index, call_id, name, "".join(parts)))
        self._new_names.clear()
        self._new_arguments.clear()
        return ReplyDelta(self.content.take(is_last), self.reasoning.take(is_last), calls)
