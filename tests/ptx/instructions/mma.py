"""Ampere's matrix product, which each warp computes alone: [16, 16] by [16, 8], added to float32 registers."""

import numpy as np

from ..registers import LANES, TYPES, WARPS
from .table import instruction

# Four lanes form a group. These are the ISA's tables of each thread's [elements, 128] rows and columns.
_GROUP = LANES // 4
_PAIR = 2 * (LANES % 4)
_ELEMENT = np.arange(8)[:, None]
_LEFT = WARPS, _GROUP + 8 * (_ELEMENT // 2 % 2), _PAIR + _ELEMENT % 2 + 8 * (_ELEMENT // 4)
_RIGHT = WARPS, _PAIR + _ELEMENT[:4] % 2 + 8 * (_ELEMENT[:4] // 2), _GROUP
_SUMS = WARPS, _GROUP + 8 * (_ELEMENT[:4] // 2), _PAIR + _ELEMENT[:4] % 2


@instruction(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(?P<type>bf16|f16)\.(?P=type)\.f32")
def multiply(warpgroup, targets, left, right, addends, *, type):
    registers = warpgroup.registers
    warpgroup.require_all_threads()

    def matrices(names, places, num_columns):
        pairs = np.stack([registers.read(name, "b32") for name in names], axis=1)
        by_warp = np.empty((4, 16, num_columns), np.float32)
        by_warp[places] = pairs.view(TYPES[type]).T
        return by_warp

    products = matrices(left, _LEFT, 16) @ matrices(right, _RIGHT, 8)
    sums = products[_SUMS] + [registers.read(name, "f32") for name in addends]
    for name, values in zip(targets, sums, strict=True):
        registers.write(name, values)
