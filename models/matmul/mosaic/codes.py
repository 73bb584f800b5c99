"""Hands each thread its own quantized weights of a left operand. `quantization/packing.py` has the order of nibbles."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from ...quantization.packing import unpack_nibbles
from ..dequantize import move_in_ptx, move_plainly

PACKED = plgpu.Layout.WGMMA_8BIT  # a thread has 4 of a run's 16 bytes, in each of two rows
_PAIRS_PER_WORD = 4
_SPREAD_BYTES = "prmt.b32 $0, $1, 0, 0x4140;"  # one to each half of the register


def move_nibbles(packed: jax.Array, layout: Any, shift: int, mask: int, flipped: int) -> jax.Array:
    """Implements `MoveBits` from [64, in / 2] uint8 to [64, in] uint16, in two instructions for each pair.

    `layout` is the result's. It is None on a CPU, which has no threads, so only the emulator runs the assembly.
    """
    if layout is None:
        return move_plainly(unpack_nibbles(packed), shift, mask, flipped)

    def pairs(words: np.ndarray) -> list[Any]:
        return [
            _run_on(word, move_in_ptx("$0", "$1", shift - 4 * pair, mask, flipped))
            for run in words.reshape(-1, 2)  # a word for each row
            for pair in range(_PAIRS_PER_WORD)
            for word in run
        ]

    return _spread(pairs, packed, PACKED, (packed.shape[0], 2 * packed.shape[1]), layout)


def move_bytes(codes: jax.Array, layout: Any, shift: int, mask: int, flipped: int) -> jax.Array:
    """Implements `MoveBits` from uint8 to uint16, both in this layout. That is None on a CPU."""
    if layout is None:
        return move_plainly(codes, shift, mask, flipped)
    assembly = _SPREAD_BYTES + move_in_ptx("$0", "$0", shift, mask, flipped)
    return _spread(lambda pairs: [_run_on(pair, assembly) for pair in pairs.flat], codes, layout, codes.shape, layout)


def _spread(
    pairs: Callable[[np.ndarray], list[Any]], codes: jax.Array, source: Any, shape: tuple[int, ...], target: Any
) -> jax.Array:
    """Returns the uint16 array whose registers `pairs` makes from those of the codes."""

    @plgpu.inline_mgpu(arg_types=(source,), return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.uint16), target))
    def spread(_: Any, codes: Any) -> Any:
        registers = np.array(pairs(codes.registers), object).reshape(target.to_mgpu().registers_shape(shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=target.to_mgpu(), _is_signed=False)

    return spread(codes)


def _run_on(codes: Any, assembly: str) -> Any:
    """Runs assembly on a register of two or four bytes, and returns one of two halves."""
    int32 = ir.IntegerType.get_signless(32)
    word = mgpu.utils.bitcast(codes, ir.IntegerType.get_signless(mgpu.utils.bitwidth(codes.type)))
    pair = llvm.inline_asm(int32, [word if word.type == int32 else arith.extui(int32, word)], assembly, "=r,r")
    return mgpu.utils.bitcast(pair, ir.VectorType.get((2,), ir.IntegerType.get_signless(16)))
