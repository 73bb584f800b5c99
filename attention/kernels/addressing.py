"""Accesses to global memory in which each thread has its own addresses and predicates. Pallas has none on Mosaic.

These run inside `plgpu.inline_mgpu`, for `Fragment` and `Warpgroup`. An index has one entry for each dimension of a
ref: an int32 scalar, or an array with an element for each one that is accessed. Offsets are computed in 64 bits.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from .mosaic import LINE_BYTES, THREADS, TILE_ROWS

CHUNK_BYTES = 16  # the most that a thread moves in one instruction

type Registers = Any  # an `mgpu.FragmentedArray`
type Value = Any  # an MLIR value


class Along(NamedTuple):
    """An axis of an array that goes on along a dimension of a ref, from the index."""

    axis: int
    dimension: int
    indices: Registers  # of each element, on that axis


class _Access(NamedTuple):
    """One instruction's part of a register's vector."""

    register: tuple[int, ...]
    length: int
    address: Value
    predicate: Value


def gather(ref: Value, index: Sequence[Registers], mask: Registers, along: Sequence[Along]) -> np.ndarray:
    """Returns the registers of an array in the mask's layout, with zeros where the mask is false."""
    element = ir.MemRefType(ref.type).element_type
    registers = np.empty(mask.registers.shape, object)
    for place, accesses in itertools.groupby(_accesses(ref, index, mask, along), lambda access: access.register):
        parts = [_load(access, element) for access in accesses]
        registers[place] = parts[0] if len(parts) == 1 else mgpu.utils.vector_concat(parts)
    return registers


def scatter(ref: Value, index: Sequence[Registers], mask: Registers, along: Sequence[Along], values: Registers) -> None:
    for place, accesses in itertools.groupby(_accesses(ref, index, mask, along), lambda access: access.register):
        for number, access in enumerate(accesses):
            span = slice(number * access.length, (number + 1) * access.length)
            _store(access, mgpu.utils.vector_slice(values.registers[place], span))


def copy_rows(
    source: Value,
    index: Sequence[Registers],  # where each row starts
    is_real: Registers,  # [rows, rounded up to the layout's]
    num_columns: Value,  # that are real, in each row
    ring: Value,  # [stages, rows, columns] or one stage as it lies in shared memory: in tiles if it is swizzled
    stage: Value,
    lanes_per_row: int,
) -> None:
    """Starts `cp.async` copies that fill one stage of a ring. What isn't real is not read, and becomes zeros."""
    element_bytes = mgpu.bytewidth(ir.MemRefType(ring.type).element_type)
    shape = ir.MemRefType(ring.type).shape
    sizes = shape[len(shape) % 2 :]
    is_swizzled = len(sizes) == 4
    num_rows, row_bytes = math.prod(sizes[::2]), math.prod(sizes[1::2]) * element_bytes
    line_bytes = lanes_per_row * CHUNK_BYTES
    rows_per_pass = THREADS // lanes_per_row

    thread = _unsigned(_here(mgpu.thread_idx())) % THREADS
    row, byte = thread // lanes_per_row, thread % lanes_per_row * CHUNK_BYTES
    offset = row * row_bytes + byte
    if is_swizzled:
        in_tile = row % TILE_ROWS * line_bytes + byte
        flipped = in_tile // LINE_BYTES % lanes_per_row * CHUNK_BYTES
        offset = row // TILE_ROWS * (TILE_ROWS * row_bytes) + (in_tile ^ flipped)
    offset += _unsigned(stage) * (num_rows * row_bytes)
    target = llvm.ptrtoint(_integer(32), mgpu.utils.memref_ptr(ring))
    target = (_unsigned(target) + offset).registers.item()

    for turn, place in enumerate(np.ndindex(is_real.registers.shape)):
        start = arith.addi(_address(source, index, place, 0), arith.extui(_integer(64), byte.registers.item()))
        for line in range(0, row_bytes, line_bytes):
            exists = (row < min(num_rows - turn * rows_per_pass, rows_per_pass)) & (byte < row_bytes - line)
            is_inside = (byte + line < _unsigned(num_columns) * element_bytes).registers.item()
            is_read = arith.andi(_element(is_real, place, 0), is_inside)
            size = arith.select(is_read, mgpu.c(CHUNK_BYTES, _integer(32)), mgpu.c(0, _integer(32)))
            within = turn * rows_per_pass * row_bytes + line * (TILE_ROWS if is_swizzled else 1)
            # The L2 cache fetches whole lines, since the next step often wants the rest.
            copy = f"@$3 cp.async.cg.shared.global.L2::128B [$0+{within}], [$1+{line}], {CHUNK_BYTES}, $2;"
            run_assembly(copy, "r,l,r,b", target, start, size, exists.registers.item())


def run_assembly(assembly: str, constraints: str, *operands: Value, results: Sequence[Any] = ()) -> list[Value]:
    """Runs PTX that has side effects, and so keeps its place among loads, stores and barriers."""
    if len(results) > 1:
        joined = llvm.inline_asm(
            llvm.StructType.get_literal(results), operands, assembly, constraints, has_side_effects=True
        )
        return [llvm.extractvalue(kind, joined, [number]) for number, kind in enumerate(results)]
    kind = results[0] if results else ir.Type.parse("!llvm.void")
    return [llvm.inline_asm(kind, operands, assembly, constraints, has_side_effects=True)]


def _accesses(ref: Value, index: Sequence[Registers], mask: Registers, along: Sequence[Along]) -> Iterator[_Access]:
    """Yields the accesses in the order of the registers.

    Along an axis, an element's distance from its thread's first is a constant, which takes no registers.
    """
    ref_type = ir.MemRefType(ref.type)
    element_bytes = mgpu.bytewidth(ref_type.element_type)
    strides, _ = ref_type.get_strides_and_offset()
    layout = mask.layout
    vector_axis = layout.vector_dim % len(mask.shape)
    length = 1
    if any((axis, dimension) == (vector_axis, ref_type.rank - 1) for axis, dimension, _ in along):
        length = math.gcd(layout.vector_length, ref_type.shape[-1], CHUNK_BYTES // element_bytes)
    firsts = [_here(_element(indices, (0,) * mask.registers.ndim, 0)) for _, _, indices in along]
    for place in np.ndindex(mask.registers.shape):
        corner = layout.tiling.untile_indices(place)
        for start in range(0, layout.vector_length, length):
            address = _address(ref, index, place, start)
            distance = 0
            for (axis, dimension, _), first in zip(along, firsts, strict=True):
                stride = strides[dimension] * element_bytes
                address = _advance(address, first, stride)
                distance += (corner[axis] + (start if axis == vector_axis else 0)) * stride
            address = arith.addi(address, mgpu.c(distance, _integer(64)))
            yield _Access(place, length, address, _element(mask, place, start))


def _address(ref: Value, index: Sequence[Registers], place: tuple[int, ...], lane: int) -> Value:
    ref_type = ir.MemRefType(ref.type)
    strides, _ = ref_type.get_strides_and_offset()
    address = llvm.ptrtoint(_integer(64), mgpu.utils.memref_ptr(ref))
    # Scalars come first, so that their sum is computed once.
    for entry, stride in sorted(zip(index, strides, strict=True), key=lambda pair: bool(pair[0].shape)):
        address = _advance(address, _element(entry, place, lane), stride * mgpu.bytewidth(ref_type.element_type))
    return address


def _advance(address: Value, count: Value, stride_bytes: int) -> Value:
    return arith.addi(address, arith.muli(arith.extsi(_integer(64), count), mgpu.c(stride_bytes, _integer(64))))


def _here(value: Value) -> Value:
    """Keeps what is computed from a thread's place in the loop that uses it. In front, it would take registers."""
    [same] = run_assembly("mov.b32 $0, $1;", "=r,r", value, results=[value.type])
    return same


def _element(array: Registers, place: tuple[int, ...], lane: int) -> Value:
    if not array.shape:
        return array.registers.item()
    return vector.extract(array.registers[place], dynamic_position=[], static_position=[lane])


def _load(access: _Access, element: Any) -> Value:
    suffix, word, count = _words(access, element)
    names = [f"${number}" for number in range(count)]
    zeros = "".join(f"mov.b{word.width} {name}, 0; " for name in names)
    load = f"@${count + 1} ld.global{suffix} {{{', '.join(names)}}}, [${count}];"
    constraints = f"={_constraint(word)}," * count + "l,b"
    words = run_assembly(zeros + load, constraints, access.address, access.predicate, results=[word] * count)
    if access.length * mgpu.bytewidth(element) == 1:
        words = [arith.trunci(_integer(8), words[0])]
    packed = vector.from_elements(ir.VectorType.get((count,), words[0].type), words)
    return mgpu.utils.bitcast(packed, ir.VectorType.get((access.length,), element))


def _store(access: _Access, values: Value) -> None:
    element = ir.VectorType(values.type).element_type
    suffix, word, count = _words(access, element)
    is_byte = access.length * mgpu.bytewidth(element) == 1
    packed = mgpu.utils.bitcast(values, ir.VectorType.get((count,), _integer(8) if is_byte else word))
    words = [vector.extract(packed, dynamic_position=[], static_position=[number]) for number in range(count)]
    if is_byte:
        words = [arith.extui(word, words[0])]
    names = ", ".join(f"${2 + number}" for number in range(count))
    constraints = "l,b" + f",{_constraint(word)}" * count
    run_assembly(f"@$1 st.global{suffix} [$0], {{{names}}};", constraints, access.address, access.predicate, *words)


def _words(access: _Access, element: Any) -> tuple[str, Any, int]:
    """Returns the end of an access's opcode, the type of its registers, and their number. None is under 16 bits."""
    size = access.length * mgpu.bytewidth(element)
    if size > 4:
        return f".v{size // 4}.b32", _integer(32), size // 4
    return f".b{8 * size}", _integer(max(16, 8 * size)), 1


def _constraint(word: Any) -> str:
    return "r" if word.width == 32 else "h"


def _integer(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def _unsigned(scalar: Value) -> Registers:
    return mgpu.FragmentedArray.splat(scalar, (), is_signed=False)
