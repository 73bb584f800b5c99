"""Hopper's asynchronous matrix products: [64, k] by [k, n], added to float32 registers. k is 32 bytes of values."""

import functools

import numpy as np

from ..errors import Unsupported
from ..memory import byte_addresses, swizzle
from ..registers import LANES, TYPES, WARPS
from .table import at_once, instruction

_ROWS = 64
_DEPTH_BYTES = 32
_SWIZZLE_BYTES = {1: 128, 2: 64, 3: 32}  # by a descriptor's top two bits

# A thread has two neighbouring elements in each 8 x 8 tile of its warp's 16 rows.
_OWN_ROWS = 16 * WARPS + LANES // 4
_OWN_COLUMNS = 2 * (LANES % 4)


@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n(?P<width>\d+)k16\.f32\.(?P<type>bf16|f16)\.(?P=type)")
@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n(?P<width>\d+)k32\.f32\.(?P<type>e4m3)\.e4m3")
def multiply(warpgroup, accumulator, left, right, accumulates, left_sign, right_sign, *transposes, width, type):
    registers = warpgroup.registers
    warpgroup.require_all_threads()
    if type == "e4m3":
        if transposes or isinstance(left, tuple):
            raise Unsupported("FP8 operands that are transposed or in registers")
        transposes = (False,)
    if isinstance(left, tuple):
        left_matrix = _from_registers(registers, left, type)
    else:
        left_matrix = _from_shared(warpgroup, left, _ROWS, transposes[0], type)
    right_matrix = _from_shared(warpgroup, right, int(width), transposes[-1], type)
    product = left_sign * right_sign * left_matrix.astype(np.float32) @ right_matrix.astype(np.float32).T

    sums = product[_fragment(int(width))]
    if registers.uniform(registers.read(accumulates, "pred")):
        sums += [registers.peek(name, "f32") for name in accumulator]
    for name, values in zip(accumulator, sums, strict=True):
        registers.write(name, values)
        registers.accumulating[name] = warpgroup.wgmmas.open_group


@instruction(r"wgmma\.fence\.sync\.aligned")
def fence(warpgroup):
    warpgroup.require_all_threads()


@instruction(r"wgmma\.commit_group\.sync\.aligned")
def commit(warpgroup):
    warpgroup.wgmmas.commit()
    return at_once


@instruction(r"wgmma\.wait_group\.sync\.aligned")
def wait(warpgroup, num_left_running):
    warpgroup.wgmmas.wait(num_left_running)


@functools.cache
def _fragment(width):
    """Returns [elements, 128] each thread's rows and columns of a [64, width] matrix, in register order."""
    element = np.arange(width // 2)[:, None]
    rows = _OWN_ROWS + 8 * (element // 2 % 2)
    columns = _OWN_COLUMNS + element % 2 + 8 * (element // 4)
    return rows, columns


def _from_registers(registers, names, type):
    pairs = np.stack([registers.read(name, "b32") for name in names], axis=1)
    depth = _DEPTH_BYTES // TYPES[type].itemsize
    matrix = np.empty((_ROWS, depth), TYPES[type])
    matrix[_fragment(depth)] = pairs.view(TYPES[type]).T
    return matrix


def _from_shared(warpgroup, descriptor, num_rows, is_transposed, type):
    """Reads a [num_rows, k] operand from shared memory."""
    registers = warpgroup.registers
    descriptor = registers.uniform(registers.read(descriptor, "u64"))
    addresses = _operand_addresses(descriptor, num_rows, is_transposed, TYPES[type].itemsize)
    return warpgroup.wgmmas.start_read(addresses).view(TYPES[type])[..., 0]


@functools.lru_cache(maxsize=1024)
def _operand_addresses(descriptor, num_rows, is_transposed, element_bytes):
    """Returns [num_rows, k, element_bytes] addresses. The matrix has atoms of eight lines, each a swizzle wide."""
    start, leading_offset, stride_offset = (16 * ((descriptor >> bit) & 0x3FFF) for bit in (0, 16, 32))
    base_offset = (descriptor >> 49) & 7
    if descriptor >> 62 not in _SWIZZLE_BYTES or base_offset:
        raise Unsupported(f"the matrix descriptor {descriptor:#x}")
    line_bytes = _SWIZZLE_BYTES[descriptor >> 62]
    row, depth = np.ogrid[:num_rows, : _DEPTH_BYTES // element_bytes]
    line, along_line = (depth, row) if is_transposed else (row, depth)
    atom_along, byte_in_line = np.divmod(along_line * element_bytes, line_bytes)
    atom_across, line_in_atom = np.divmod(line, 8)
    atom_start = start + atom_along * leading_offset + atom_across * stride_offset
    return byte_addresses(swizzle(atom_start + line_in_atom * line_bytes + byte_in_line, line_bytes), element_bytes)
