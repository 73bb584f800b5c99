"""The fused multiply-add of pairs of 16-bit floats, which is Ampere's only product of bfloat16."""

import numpy as np

from ..registers import TYPES
from .table import instruction


@instruction(r"fma\.rn\.(?P<type>bf16|f16)x2")
def fused_multiply_add_pairs(warpgroup, target, *sources, type):
    """Subnormals are kept."""
    registers = warpgroup.registers
    left, right, addend = (registers.read(source, "b32").view(TYPES[type]).astype(np.float64) for source in sources)
    registers.write(target, (left * right + addend).astype(TYPES[type]).view(np.uint32))
