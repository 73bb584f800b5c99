"""Replies that are plain text, but for reasoning between <think> tags at the start, and for calls."""

import dataclasses
import enum

from .json_calls import json_call_grammar, read_json_call
from .lark import LarkWriter, either
from .reader import END, Reading, TextReader
from .reply import ReplyWriter, TextField
from .syntax import CALL, CALL_END, ReplyFormat, Turn
from .xml_calls import FUNCTION, read_xml_call, xml_call_grammar

THINK = "<think>"
THINK_END = "</think>"
_PYTHON_TAG = "<|python_tag|>"  # Llama may put it before a call. As a special token, it is usually left out of text.
_END_OF_MESSAGE = "<|eom_id|>"
_ASSISTANT = "<|im_start|>assistant"


class CallStyle(enum.Enum):
    HERMES = enum.auto()  # JSON between tags
    XML = enum.auto()  # XML between the same tags
    BARE = enum.auto()  # Llama's: the reply is JSON


@dataclasses.dataclass(frozen=True)
class TaggedFormat(ReplyFormat):
    style: CallStyle | None  # None: the model has none, and a grammar that requires a call makes it bare
    thinks: bool

    @property
    def knows_calls(self) -> bool:
        return self.style is not None

    @property
    def _has_call_tags(self) -> bool:
        return self.style in (CallStyle.HERMES, CallStyle.XML)

    def tags(self, turn: Turn) -> tuple[str, ...]:
        think_tags = (THINK, THINK_END) if self.thinks else ()
        return (*think_tags, CALL, CALL_END) if self._has_call_tags and turn.tools.schemas else think_tags

    def stop_tags(self, turn: Turn) -> tuple[str, ...]:
        return (_END_OF_MESSAGE,) if self.style is CallStyle.BARE and turn.tools.schemas else ()

    def grammar(self, turn: Turn, lark: LarkWriter) -> str:
        body = self._body_grammar(turn, lark)
        if not self.thinks or turn.prompt.rstrip().endswith(THINK_END):
            return body
        reasoning = rf'{lark.text_through(THINK_END)} "\n\n"'
        if _is_thinking(turn.prompt):
            return f"{reasoning} {body}"
        return f"({lark.opening_tag(THINK)} {reasoning})? {body}"

    def _body_grammar(self, turn: Turn, lark: LarkWriter) -> str:
        options = []
        if turn.tools.schemas:
            options.append(self._calls_grammar(turn, lark))
        if not turn.tools.is_required:
            options.append(lark.answer(turn.answer) if turn.answer else self._free_text_grammar(lark))
        return either(options)

    def _free_text_grammar(self, lark: LarkWriter) -> str:
        """Returns an expression for text that starts no call. With tags, a call's lazy rule takes over at its tag."""
        return lark.text() if self._has_call_tags else r"/\s*[^\s{](?s:.*)/"

    def _calls_grammar(self, turn: Turn, lark: LarkWriter) -> str:
        tools = turn.tools
        if not self._has_call_tags:
            call = lark.rule(json_call_grammar(tools.schemas, "parameters", lark))
            opening = f"{lark.tag(_PYTHON_TAG)}? " if _PYTHON_TAG in self.special_ids else ""
            return opening + call + (f' ("; " {call})*' if tools.is_parallel else "")
        if self.style is CallStyle.XML:
            inside = xml_call_grammar(tools.schemas, lark)
        else:
            inside = json_call_grammar(tools.schemas, "arguments", lark)
        rest = lark.rule(rf'"\n" {inside} "\n" {lark.tag(CALL_END)}')
        first = lark.text_through(CALL) if _may_talk(turn) else lark.opening_tag(CALL)
        return f"{first} {rest}" + (rf' ("\n" {lark.tag(CALL)} {rest})*' if tools.is_parallel else "")

    def read(self, turn: Turn, reader: TextReader, reply: ReplyWriter) -> Reading[None]:
        if self.thinks:
            yield from self._read_reasoning(turn, reader, reply)
        if turn.tools.schemas and not self._has_call_tags:
            yield from _read_bare_calls(turn, reader, reply)
        elif turn.tools.schemas and (_may_talk(turn) or (yield from reader.is_at(CALL))):
            yield from self._read_text_and_calls(turn, reader, reply, reply.content)
        yield from reader.until((), reply.content.add)

    def _read_reasoning(self, turn: Turn, reader: TextReader, reply: ReplyWriter) -> Reading[None]:
        spaces = yield from reader.spaces()
        if (yield from reader.take(THINK)):
            yield from reader.spaces()
        elif not _is_thinking(turn.prompt):
            reply.content.add(spaces)
            return
        # Qwen3.5 sometimes calls a tool without closing its reasoning. A grammar wouldn't have checked such a call.
        if turn.tools.schemas and self._has_call_tags and not turn.has_grammar:
            yield from self._read_reasoning_with_calls(turn, reader, reply)
        yield from reader.until((THINK_END,), reply.reasoning.add)
        if (yield from reader.take(THINK_END)):
            reply.reasoning.trim()
            yield from reader.take("\n")
            yield from reader.take("\n")

    def _read_reasoning_with_calls(self, turn: Turn, reader: TextReader, reply: ReplyWriter) -> Reading[None]:
        """Reads up to </think>. A call there is only a draft if the model goes on to answer, so it waits until then."""
        starts = self._call_starts(turn)
        while (yield from reader.until((*starts, THINK_END), reply.reasoning.add)) in starts:
            if (yield from reader.is_at_words((CALL, "{"), (CALL, FUNCTION), (FUNCTION,))):
                break
            reply.reasoning.add((yield from reader.character()))
        parts: list[str] = []
        is_closed = yield from reader.until((THINK_END,), parts.append)
        held = "".join(parts)
        if not held:
            return
        if is_closed:
            is_all = (yield from reader.is_at_words((THINK_END, END))) and not reader.is_cut
            is_meant = is_all and self._is_only_calls(turn, held, is_cut=False)
        else:
            is_meant = not reader.is_cut or self._is_only_calls(turn, held, is_cut=True)
        if is_meant:
            self._parse_reasoning(turn, held, reader.is_cut, reply)
        else:
            reply.reasoning.add(held)

    def _is_only_calls(self, turn: Turn, text: str, is_cut: bool) -> bool:
        trial = ReplyWriter(is_parallel=True)
        self._parse_reasoning(turn, text, is_cut, trial)
        return trial.reasoning.is_empty and not trial.has_cut_call

    def _parse_reasoning(self, turn: Turn, text: str, is_cut: bool, reply: ReplyWriter) -> None:
        reader = TextReader()
        reader.add(text, True, is_cut)
        next(self._read_text_and_calls(turn, reader, reply, reply.reasoning), None)

    def _call_starts(self, turn: Turn) -> tuple[str, ...]:
        """Returns the markers that can start a call. Qwen3-Coder sometimes leaves out the opening tag."""
        return (CALL, FUNCTION) if self.style is CallStyle.XML and not turn.has_grammar else (CALL,)

    def _read_text_and_calls(
        self, turn: Turn, reader: TextReader, reply: ReplyWriter, field: TextField
    ) -> Reading[None]:
        while (yield from reader.until(self._call_starts(turn), field.add)):
            opening = CALL + (yield from reader.spaces()) if (yield from reader.take(CALL)) else ""
            if (yield from reader.is_at("{")):
                is_call = yield from read_json_call(turn, reader, reply, field, opening, is_tagged=True)
            elif self.style is CallStyle.XML and (yield from reader.is_at(FUNCTION)):
                is_call = yield from read_xml_call(turn, reader, reply, field, opening)
            else:
                field.add(opening)
                is_call = False
            if is_call:
                yield from reader.take_words(CALL_END)


def _read_bare_calls(turn: Turn, reader: TextReader, reply: ReplyWriter) -> Reading[None]:
    """Reads calls only at the start of a reply, so that JSON in the middle of an answer stays there."""
    opening = yield from reader.spaces()
    if (yield from reader.take(_PYTHON_TAG)):
        opening += _PYTHON_TAG + (yield from reader.spaces())
    while (yield from reader.is_at("{")):
        if not (yield from read_json_call(turn, reader, reply, reply.content, opening, is_tagged=False)):
            return
        opening = yield from reader.spaces()
        if (yield from reader.take(";")) or (yield from reader.take(",")):
            opening = yield from reader.spaces()
    reply.content.add(opening)


def _may_talk(turn: Turn) -> bool:
    """Returns whether free text may come before a call."""
    return turn.answer is None and not turn.tools.is_required


def _is_thinking(prompt: str) -> bool:
    """Returns whether the template, or a message that is being continued, has opened the reasoning."""
    if prompt.rstrip().endswith(THINK):
        return True
    _, header, message = prompt.rpartition(_ASSISTANT)
    return bool(header) and "<|im_end|>" not in message and message.rfind(THINK) > message.rfind(THINK_END)
