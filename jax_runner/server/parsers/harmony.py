"""gpt-oss's replies: a run of messages, each with a header that names its channel, and perhaps a recipient.

<|channel|>analysis<|message|>...<|end|>
<|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{...}<|call|>
"""

import re

from .lark import LarkWriter, either, quoted
from .reader import Reading, Sink, TextReader
from .reply import ReplyWriter, TextField
from .syntax import ReplyFormat, Turn

_START = "<|start|>"
CHANNEL = "<|channel|>"
_CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
_END = "<|end|>"
_STOPS = ("<|call|>", "<|return|>")
_ENDS = (_END, *_STOPS)
_FUNCTIONS = "functions."
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"(?<!\w)to=([^\s<]+)")
_MARKUP = re.compile(
    r"<\|start\|>(?:assistant)?|<\|channel\|>(?:analysis|commentary|final)?|<\|constrain\|>\w*| (?:json|code)\Z"
)


class HarmonyFormat(ReplyFormat):
    @property
    def knows_calls(self) -> bool:
        return True

    def tags(self, turn: Turn) -> tuple[str, ...]:
        return (_START, CHANNEL, _CONSTRAIN, MESSAGE, _END)

    def stop_tags(self, turn: Turn) -> tuple[str, ...]:
        return _STOPS

    def grammar(self, turn: Turn, lark: LarkWriter) -> str:
        def header(text: str) -> str:
            return f"{lark.tag(CHANNEL)} {text} {lark.tag(MESSAGE)}"

        json_mark = f'" " {lark.tag(_CONSTRAIN)} "json"'
        answer = lark.answer(turn.answer) if turn.answer else lark.text()
        options = []
        for name, schema in turn.tools.schemas.items():
            address = quoted(f"commentary to={_FUNCTIONS}{name}")
            options.append(f"{header(f'{address} {json_mark}')} {lark.json(schema)}")
        if not turn.tools.is_required:
            final = header(f'"final" ({json_mark})?')
            options.append(f"{final} {answer}")
        last_message = either(options)
        to_next_message = f'{lark.text_through(_END)} {lark.tag(_START)} "assistant"'

        open_header = _open_header(turn.prompt)
        if open_header is None:
            return f"({header(quoted('analysis'))} {to_next_message})? {last_message}"
        if _channel(open_header) == "analysis" or turn.tools.is_required:
            return f"{to_next_message} {last_message}"
        return answer

    def read(self, turn: Turn, reader: TextReader, reply: ReplyWriter) -> Reading[None]:
        header = _open_header(turn.prompt)
        if header is None and not (yield from _is_at_header(reader)):
            header = ""
        while True:
            if header is not None:
                yield from reader.until((*_ENDS, _START), _begin_message(turn, header, reply))
            if not (yield from reader.peek()):
                return
            header = yield from _read_header(reader, reply)


def _is_at_header(reader: TextReader) -> Reading[bool]:
    for start in ("<|", " to=", "to="):
        if (yield from reader.is_at(start)):
            return True
    return False


def _read_header(reader: TextReader, reply: ReplyWriter) -> Reading[str | None]:
    """Reads a header, and returns it, or None if no message follows. Text that has no place in it is content."""
    parts: list[str] = []
    has_message = (yield from reader.through((MESSAGE, *_ENDS), parts.append)) == MESSAGE
    header = "".join(parts)
    stray = _MARKUP.sub("", _RECIPIENT.sub("", header, count=1) if has_message else header).strip()
    if stray:
        _new_paragraph(reply.content)(stray)
    return header if has_message else None


def _begin_message(turn: Turn, header: str, reply: ReplyWriter) -> Sink:
    recipient = match[1] if (match := _RECIPIENT.search(header)) else "assistant"
    if recipient == "assistant":
        return _new_paragraph(reply.reasoning if _channel(header) == "analysis" else reply.content)
    name = recipient.removeprefix(_FUNCTIONS)
    is_function = name != recipient or name in turn.tools.schemas
    if is_function and name and turn.tools.schemas and turn.may_call(name):
        reply.begin_call(name, reply.content)
        return reply.add_arguments
    # Nothing will run this, so it stays text. The model's built-in tools are a part of its reasoning.
    sink = _new_paragraph(reply.content if is_function else reply.reasoning)
    sink(f"to={recipient} ")
    return sink


def _new_paragraph(field: TextField) -> Sink:
    if not field.is_empty:
        field.add("\n")
    return field.add


def _channel(header: str) -> str | None:
    names = _CHANNEL_NAME.findall(header)
    return names[-1] if names else None


def _open_header(prompt: str) -> str | None:
    """Returns the header of a message that the prompt leaves open for the model to continue, or None."""
    header, marker, body = prompt.rpartition(_START)[2].partition(MESSAGE)
    return header if marker and not any(end in body for end in _ENDS) else None
