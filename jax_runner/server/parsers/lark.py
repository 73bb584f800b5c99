"""Writes grammars in llguidance's Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ...engine.params import StructuredOutputsParams, json_spacing

MAX_SCHEMA_CHARACTERS = 1 << 23  # several times what the engine compiles, since equal rules are written only once
_ANY_TEXT = "/(?s:.*)/"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class LarkWriter:
    """Builds a grammar. Each method returns an expression, and records the rules that the expression refers to."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        self._names: dict[tuple[str, str], str] = {}  # by a rule's options and body
        self._num_schema_characters = 0

    def count_schema(self, num_characters: int) -> None:
        """Counts a part of a schema against the limit before it is written. A `$ref` brings a copy of the whole."""
        self._num_schema_characters += num_characters
        if self._num_schema_characters > MAX_SCHEMA_CHARACTERS:
            raise ValueError(
                f"the parameters in tools have more than {MAX_SCHEMA_CHARACTERS:,} characters, which is the limit; "
                "in this model's format, each that has a $ref counts as its tool's whole schema"
            )

    def grammar(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (options, body), name in self._names.items())
        return "\n".join((f"start: {start}", *rules))

    def rule(self, body: str, options: str = "", stem: str = "rule") -> str:
        return self._names.setdefault((options, body), f"{stem}_{len(self._names)}")

    def tag(self, tag: str) -> str:
        """Returns an expression for a tag. A special token matches no text, so it is named by its id."""
        return f"<[{self._special_ids[tag]}]>" if tag in self._special_ids else quoted(tag)

    def opening_tag(self, tag: str) -> str:
        """Returns a tag that wins over free text with the same start. The lexer would otherwise take the longer."""
        return self.tag(tag) if tag in self._special_ids else self.rule(quoted(tag), "[lazy]")

    def text(self) -> str:
        return _ANY_TEXT

    def text_through(self, tag: str) -> str:
        """Returns an expression for any text up to and including the tag's first appearance."""
        if tag in self._special_ids:
            return f"{_ANY_TEXT} {self.tag(tag)}"
        return self.rule(f"{_ANY_TEXT} {quoted(tag)}", "[lazy]")

    def json(self, schema: Any, whitespace_pattern: str | None = None) -> str:
        if isinstance(schema, Mapping) and isinstance(options := schema.get("x-guidance", {}), Mapping):
            schema = {**schema, "x-guidance": {**json_spacing(whitespace_pattern), **options}}
        return self.rule(f"%json {json.dumps(schema, allow_nan=False)}")

    def answer(self, wanted: StructuredOutputsParams) -> str:
        """Returns an expression for a structured output, so that it can be one part of a reply."""
        import llguidance
        from llguidance.gbnf_to_lark import any_to_lark

        if wanted.kind == "json_object":
            return self.json({"type": "object"}, wanted.whitespace_pattern)
        if wanted.json is not None:
            try:
                schema = json.loads(wanted.json) if isinstance(wanted.json, str) else wanted.json
                return self.json(schema, wanted.whitespace_pattern)
            except ValueError as error:
                raise ValueError(f"structured_outputs.json is not valid: {error}") from error
        if wanted.choice is not None:
            return self.rule(" | ".join(map(quoted, wanted.choice)), stem="CHOICE")  # a rule takes only 2,000
        if wanted.regex is not None:
            return self.rule(f"/{llguidance.regex_to_lark(wanted.regex, '')}/" if wanted.regex else '""')
        try:
            return self.rule(f"%lark {{\n{any_to_lark(wanted.grammar or '')}\n}}")
        except Exception as error:  # the converter from GBNF has no error class of its own
            raise ValueError(f"structured_outputs.grammar is not valid: {error!s:.400}") from error
