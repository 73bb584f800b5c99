"""Finds where a compiled program copies its weights, cache or state, by following them through its HLO.

A copy is a launch that writes out stored values, perhaps sliced, transposed, converted or scaled, and computes nothing
from the batch. These are not copies: an update in place, a slice that a product reads where it lies, and a look-up of
a table's rows. What a Pallas kernel or a library does inside its own launch can't be seen.
"""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from .thunks import read_computations

_INSTRUCTION = re.compile(r"^ +(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)", re.MULTILINE)
_ARRAY = re.compile(r"[a-z]+(\d*)\w*\[([\d,]*)\]")
_ALIAS = re.compile(r"\{(\d*)\}: \((\d+), \{\}\)")

# The result is the operand itself.
_VIEWS = {"bitcast", "opt-barrier", "copy-done", "async-done", "fusion-done"}
# The result is the first operand's buffer. Where that is still needed, XLA has put a copy before the instruction.
_UPDATES = {"scatter", "dynamic-update-slice"}
# The result holds values of the first operand, whatever the others are.
_MOVES = {"copy", "copy-start", "slice", "dynamic-slice", "gather", "transpose", "reshape", "reverse", "pad"}
# The result holds values of any operand.
_JOINS = {"concatenate", "select"}
# The result is still a weight if no operand depends on the batch, as when one is dequantized.
_ARITHMETIC = {
    *("convert", "bitcast-convert", "add", "subtract", "multiply", "divide", "negate"),
    *("and", "or", "xor", "shift-left", "shift-right-logical", "shift-right-arithmetic"),
}


class ArrayCopy(NamedTuple):
    instruction: str  # its name in the HLO
    num_bytes: int  # that it writes


class _Array(NamedTuple):
    """What is known of one of the program's arrays."""

    num_stored: int = 0  # how many of its elements come from a weight, a cache or a state
    depends_on_batch: bool = False
    copied_bytes: int = 0  # what writing it to memory would copy; 0 if it lies there already


type _Value = Any  # an `_Array`, or for a tuple a list of values

_COMPUTED = _Array(depends_on_batch=True)


class _Instruction(NamedTuple):
    is_root: bool
    name: str
    shape: str
    opcode: str
    operands: str
    attributes: str

    def callees(self, attributes: str) -> list[str]:
        """Returns the computations that these attributes name. Several attributes are joined by "|"."""
        return _names(" ".join(re.findall(rf", (?:{attributes})=(\{{.*?\}}|%[\w.\-]+)", self.attributes)))

    @property
    def size(self) -> tuple[int, int]:
        """The number of the result's elements, and the bits of one."""
        bits, dimensions = next(iter(_ARRAY.findall(self.shape)), ("", "0"))
        return math.prod(_integers(dimensions)), int(bits or 8)  # only `pred` has no width in its name


def find_copies(hlo: str, uploads: Collection[int] = ()) -> list[ArrayCopy]:
    """Returns the copies in a compiled program's text, largest first. One in a loop is listed once.

    Every parameter is taken for a weight, a cache or a state, except those whose numbers are in `uploads`.
    """
    tracker = _Tracker(hlo)
    parameters = {
        int(one.operands): _COMPUTED if int(one.operands) in uploads else _Array(num_stored=one.size[0])
        for one in tracker.instructions("ENTRY")
        if one.opcode == "parameter"
    }
    tracker.follow("ENTRY", [parameters[number] for number in sorted(parameters)], is_fused=False)
    return sorted(tracker.copies, key=lambda copy: -copy.num_bytes)


class _Tracker:
    """Follows stored values through a program's computations, and notes the launches that copy them."""

    def __init__(self, hlo: str) -> None:
        self.copies: list[ArrayCopy] = []
        self._computations = read_computations(hlo)

    def instructions(self, computation: str) -> list[_Instruction]:
        return [
            _Instruction(bool(root), *rest) for root, *rest in _INSTRUCTION.findall(self._computations[computation])
        ]

    def follow(self, computation: str, parameters: Sequence[_Value], is_fused: bool) -> _Value:
        """Returns the computation's result. Inside a fusion, nothing else is written to memory."""
        values: dict[str, _Value] = {}
        for instruction in self.instructions(computation):
            if instruction.opcode == "parameter":
                value = parameters[int(instruction.operands)]
            else:
                value = self._result(instruction, [values[name] for name in _names(instruction.operands)], is_fused)
            values[instruction.name] = value if is_fused else self._write(instruction, value)
            if instruction.is_root:
                result = values[instruction.name]
        return result

    def _write(self, instruction: _Instruction, value: _Value) -> _Value:
        if isinstance(value, list):
            return [self._write(instruction, part) for part in value]
        if value.copied_bytes:
            self.copies.append(ArrayCopy(instruction.name, value.copied_bytes))
        return value._replace(copied_bytes=0)

    def _result(self, instruction: _Instruction, operands: list[_Value], is_fused: bool) -> _Value:
        match instruction.opcode:
            case "tuple":
                return operands
            case "get-tuple-element":
                index = _integers(instruction.attributes)[0]
                return operands[0][index] if isinstance(operands[0], list) else _COMPUTED
            case "fusion" | "fusion-start":
                return self.follow(instruction.callees("calls")[0], operands, is_fused=True)
            case "call" | "async-start" | "while":
                return self.follow(instruction.callees("to_apply|calls|body")[0], operands, is_fused)
            case "conditional":
                branches = instruction.callees("branch_computations|true_computation|false_computation")
                pairs = zip(branches, operands[1:], strict=True)
                return [self.follow(branch, [operand], is_fused) for branch, operand in pairs][-1]
            case "custom-call":
                return _kernel_result(instruction, operands)
        return _operation_result(instruction, operands)


def _kernel_result(instruction: _Instruction, operands: list[_Value]) -> _Value:
    """Returns a kernel's results. One that is aliased to an operand is that operand, updated in place."""
    results = [_COMPUTED] * max(1, len(_ARRAY.findall(instruction.shape)))
    for result, operand in _ALIAS.findall(instruction.attributes):
        results[int(result or 0)] = operands[int(operand)]._replace(copied_bytes=0)
    return results if instruction.shape.startswith("(") else results[0]


def _operation_result(instruction: _Instruction, operands: list[_Value]) -> _Value:
    opcode = instruction.opcode
    if opcode in _VIEWS or (opcode in _UPDATES and operands[0].num_stored):
        return operands[0]
    num_elements, bits = instruction.size
    if opcode in ("constant", "iota") or num_elements == 1:  # an index or a factor, which is the same for every token
        return _Array()
    if any(isinstance(operand, list) for operand in operands):
        return _COMPUTED
    if opcode == "broadcast":
        return operands[0]._replace(num_stored=0, copied_bytes=0)
    if opcode in _MOVES and not _looks_up_rows(instruction):
        operands = operands[:1]
    elif opcode not in _JOINS and (opcode not in _ARITHMETIC or any(one.depends_on_batch for one in operands)):
        return _COMPUTED
    if num_stored := min(num_elements, sum(operand.num_stored for operand in operands)):
        return _Array(num_stored, copied_bytes=num_stored * bits // 8)
    return _Array(depends_on_batch=any(operand.depends_on_batch for operand in operands))


def _looks_up_rows(instruction: _Instruction) -> bool:
    """Returns whether an instruction gathers vectors, as an embedding does, and not whole matrices or pages."""
    sizes = re.search(r"slice_sizes=\{(.*?)\}", instruction.attributes) if instruction.opcode == "gather" else None
    return sizes is not None and sum(size > 1 for size in _integers(sizes[1])) <= 1


def _names(text: str) -> list[str]:
    return re.findall(r"%([\w.\-]+)", text)


def _integers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]
