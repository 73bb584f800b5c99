"""Reads the PTX of one kernel.

An operand is a name (a register or a symbol), an integer (a float is its bits), a tuple of those, or an `Address`.
"""

import dataclasses
import itertools
import linecache
import re
from pathlib import Path
from typing import NamedTuple

_STATEMENT = re.compile(
    r"""\s*(?:
        (?P<open>\{)
      | (?P<close>\})
      | \.loc \s+ (?P<file>\d+) \s+ (?P<line>\d+) [^\n]*
      | (?P<label>[$\w]+):
      | (?P<directive>\.[^;]+);
      | (?:@(?P<guard>\S+)\s+)? (?P<opcode>[^\s;]+) \s* (?P<operands>[^;]*);
    )""",
    re.VERBOSE,
)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_ADDRESS = re.compile(r"\[\s*([^\s,+\]]+)\s*(?:\+\s*(-?\d+))?\s*(?:,\s*(\{.*\}))?\s*\]")


class Address(NamedTuple):
    base: str
    offset: int
    coordinates: tuple  # of a TMA box, innermost first; empty for a plain address


class Source(NamedTuple):
    """The line of Python that an instruction came from."""

    path: str
    line: int

    @property
    def text(self):
        return linecache.getline(self.path, self.line).strip()

    def __str__(self):
        return f"{Path(self.path).name}:{self.line}"


@dataclasses.dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: tuple  # a branch has the index of its target
    guard: str | None  # a predicate, with "!" in front if it is negated; None: every thread runs it
    source: Source


@dataclasses.dataclass(frozen=True)
class Program:
    instructions: tuple[Instruction, ...]
    parameters: tuple[str, ...]
    shared_symbols: tuple[str, ...]  # each stands for the start of dynamic shared memory
    register_bytes: dict[str, int]  # by a name without its number


def parse(ptx):
    ptx = re.sub(r"//[^\n]*", "", ptx)
    paths = dict(re.findall(r'\.file\s+(\d+) "(.*)"', ptx))
    signature, _, body = ptx[ptx.index(".entry") :].partition("{")
    declarations = re.findall(r"\.reg \.b(\d+)\s+(%[a-z]+)<", body)
    return Program(
        instructions=_parse_body(body, paths),
        parameters=tuple(re.findall(r"\w+_param_\d+", signature)),
        shared_symbols=tuple(re.findall(r"\.shared \.align \d+ \.b8 (\w+)", ptx)),
        register_bytes={prefix: int(bits) // 8 for bits, prefix in declarations},
    )


def _parse_body(body, paths):
    """Inline assembly repeats its labels, each time within braces of its own."""
    scope_ids = itertools.count()
    scopes = [next(scope_ids)]
    labels = {}
    found = []  # each instruction, with the scopes that it is in
    source = Source("", 0)
    position = 0
    while scopes:
        statement = _STATEMENT.match(body, position)
        position = statement.end()
        if statement["open"]:
            scopes.append(next(scope_ids))
        elif statement["close"]:
            scopes.pop()
        elif statement["line"]:
            source = Source(paths[statement["file"]], int(statement["line"]))
        elif statement["label"]:
            labels[scopes[-1], statement["label"]] = len(found)
        elif statement["opcode"]:
            operands = tuple(map(_parse_operand, _OPERAND.findall(statement["operands"])))
            found.append((Instruction(statement["opcode"], operands, statement["guard"], source), tuple(scopes)))
    return tuple(_resolve_target(instruction, scopes, labels) for instruction, scopes in found)


def _resolve_target(instruction, scopes, labels):
    if instruction.opcode not in ("bra", "bra.uni"):
        return instruction
    [label] = instruction.operands
    target = next(labels[scope, label] for scope in reversed(scopes) if (scope, label) in labels)
    return dataclasses.replace(instruction, operands=(target,))


def _parse_operand(text):
    if text.startswith("["):
        base, offset, coordinates = _ADDRESS.fullmatch(text).groups()
        return Address(base, int(offset or 0), _parse_operand(coordinates) if coordinates else ())
    if text.startswith("{") or "|" in text:
        return tuple(map(_parse_operand, re.findall(r"[^{},|\s]+", text)))
    if text.startswith(("0f", "0x")):
        return int(text[2:].removesuffix("U"), 16)
    if re.fullmatch(r"-?\d+U?", text):
        return int(text.removesuffix("U"))
    return text
