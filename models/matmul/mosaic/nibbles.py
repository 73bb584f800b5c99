"""Hands each thread its own 4-bit weights of a wgmma's left operand. `quantization/packing.py` has their order."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from ....attention.kernels.mosaic import MATRIX
from ...quantization.packing import unpack_nibbles
from ..dequantize import move_in_ptx, move_plainly

PACKED = plgpu.Layout.WGMMA_8BIT  # a thread has 4 of a run's 16 bytes, in each of two rows
_PAIRS_PER_WORD = 4


def move_nibbles(packed: jax.Array, interpret: bool, shift: int, mask: int, flipped: int) -> jax.Array:
    """Implements `MoveBits` from [64, in / 2] uint8 to [64, in] uint16, in two instructions for each pair."""
    if interpret:  # it has no threads, so only the emulator runs what follows
        return move_plainly(unpack_nibbles(packed), shift, mask, flipped)
    shape = packed.shape[0], 2 * packed.shape[1]
    result = plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.uint16), layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=(PACKED,), return_type=result)
    def spread(_: Any, packed: Any) -> Any:
        pairs = [
            _run_on(word, move_in_ptx("$0", "$1", shift - 4 * pair, mask, flipped))
            for run in packed.registers.reshape(-1, 2)  # a word for each row
            for pair in range(_PAIRS_PER_WORD)
            for word in run
        ]
        registers = np.array(pairs, object).reshape(mgpu.WGMMA_LAYOUT.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=False)

    return spread(packed)


def _run_on(word: Any, assembly: str) -> Any:
    """Runs assembly on a register of four bytes, and returns one of two halves."""
    int32 = ir.IntegerType.get_signless(32)
    pair = llvm.inline_asm(int32, [mgpu.utils.bitcast(word, int32)], assembly, "=r,r")
    return mgpu.utils.bitcast(pair, ir.VectorType.get((2,), ir.IntegerType.get_signless(16)))
