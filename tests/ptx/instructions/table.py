"""Finds the function of an opcode.

A pattern must match the whole opcode, so that no modifier is ignored. The function takes the warpgroup, the operands,
and the pattern's named groups. If it returns a condition, the warpgroup pauses until that holds.
"""

import functools
import re

from ..errors import Unsupported

INTEGER = r"(?P<type>[su](?:16|32|64))"
BITS = r"(?P<type>b(?:16|32|64))"
ANY_TYPE = r"(?P<type>[bsu](?:8|16|32|64)|f32|pred)"

_table = []


def instruction(pattern):
    def register(function):
        _table.append((re.compile(pattern), function))
        return function

    return register


@functools.cache
def decode(opcode):
    for pattern, function in _table:
        if match := pattern.fullmatch(opcode):
            return functools.partial(function, **match.groupdict())
    raise Unsupported(f"the instruction {opcode}")


def at_once():
    """A condition for an instruction that waits for nothing, but after which another warpgroup may take over."""
    return True
