"""The base class of reply formats. A format reads replies, and writes the grammar of the same text."""

import abc
import dataclasses
from collections.abc import Mapping

from ...engine.params import StructuredOutputsParams
from .lark import LarkWriter
from .reader import Reading, TextReader
from .reply import ReplyWriter
from .tools import ToolUse

CALL = "<tool_call>"
CALL_END = "</tool_call>"


@dataclasses.dataclass(frozen=True)
class Turn:
    """The prompt, tools and structured output of one request."""

    prompt: str
    tools: ToolUse
    answer: StructuredOutputsParams | None  # None: the content is free text

    @property
    def has_grammar(self) -> bool:
        return self.tools.is_required or self.tools.is_strict or self.answer is not None

    def may_call(self, name: str) -> bool:
        """Returns whether a call counts. Free text can evade a grammar by spelling a special tag letter by letter."""
        return name in self.tools.schemas or not self.has_grammar


@dataclasses.dataclass(frozen=True)
class ReplyFormat(abc.ABC):
    special_ids: Mapping[str, int]  # of the tokenizer's special tokens, by their text

    @property
    @abc.abstractmethod
    def knows_calls(self) -> bool:
        """Returns whether the model has a way of its own to call a tool."""

    @abc.abstractmethod
    def tags(self, turn: Turn) -> tuple[str, ...]:
        """Returns the tags that the parser must see. With no tags and no tools, the text is all content."""

    @abc.abstractmethod
    def stop_tags(self, turn: Turn) -> tuple[str, ...]:
        """Returns the tags that end a reply, which a checkpoint may not list as EOS."""

    @abc.abstractmethod
    def grammar(self, turn: Turn, lark: LarkWriter) -> str:
        """Returns a Lark expression for the whole reply."""

    @abc.abstractmethod
    def read(self, turn: Turn, reader: TextReader, reply: ReplyWriter) -> Reading[None]:
        """Parses the reader's text to its end, and writes what it finds to `reply`."""
