"""Dequantizes the codes of an FP8 cache by their bits, four at a time. Ampere has no instruction for it.

`fp8.decode` would take ten instructions for each code, and decode could not keep up with memory.
"""

import math
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from ....kernels.fragment import Fragment
from ....kernels.pallas import Ref
from ....kernels.warpgroup import Warpgroup
from ... import fp8

_RUN = 8  # neighbouring codes that a thread takes: dequantized, they fill its longest store
_WORD = 4  # codes in a register

# $2 has four codes, and $0 and $1 each get two values. A selector from 8 on fills a byte with another's top bit.
# Each code's fields move to the type's own, and a product corrects the exponent's bias, of subnormals too.
_DEQUANTIZE = """{{
.reg .b32 carries, low, high, low_nan, high_nan, factor, minus_zero;
and.b32 carries, $2, 0x7F7F7F7F;
add.u32 carries, carries, 0x01010101;
prmt.b32 low_nan, carries, 0, 0x9988;
prmt.b32 high_nan, carries, 0, 0xBBAA;
prmt.b32 low, $2, 0, 0x9180;
prmt.b32 high, $2, 0, 0xB3A2;
shl.b32 low, low, {shift};
shl.b32 high, high, {shift};
and.b32 low, low, {fields};
and.b32 high, high, {fields};
or.b32 low, low, low_nan;
or.b32 high, high, high_nan;
mov.b32 factor, {factor};
mov.b32 minus_zero, 0x80008000;
fma.rn.{type}x2 $0, low, factor, minus_zero;
fma.rn.{type}x2 $1, high, factor, minus_zero;
}}"""
ASSEMBLY = {
    "bfloat16": _DEQUANTIZE.format(type="bf16", shift=4, fields="0x87F087F0", factor="0x7B807B80"),  # 2^120
    "float16": _DEQUANTIZE.format(type="f16", shift=7, fields="0xBF80BF80", factor="0x5C005C00"),  # 2^8
}


def dequantize(warpgroup: Warpgroup, codes: Ref, tile: Ref) -> None:
    """Converts a tile of codes in shared memory to the type of another tile there. The caller syncs."""
    fragment = warpgroup.by_rows(codes.shape[0], math.gcd(codes.shape[1], 64), _RUN).resized(*codes.shape)
    loaded = fragment.load(codes)
    values = fp8.decode(loaded).astype(tile.dtype) if warpgroup.interpret else _convert(fragment, loaded, tile.dtype)
    fragment.store(tile, values)


def _convert(fragment: Fragment, codes: jax.Array, dtype: Any) -> jax.Array:
    result = plgpu.ShapeDtypeStruct(codes.shape, dtype, layout=fragment.layout)

    def convert_run(run: Any) -> Any:
        int32 = ir.IntegerType.get_signless(32)
        pair_type = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype))
        pairs = []
        for start in range(0, _RUN, _WORD):
            word = mgpu.utils.bitcast(mgpu.utils.vector_slice(run, slice(start, start + _WORD)), int32)
            both = llvm.inline_asm(llvm.StructType.get_literal([int32] * 2), [word], ASSEMBLY[dtype.name], "=r,=r,r")
            pairs += [mgpu.utils.bitcast(llvm.extractvalue(int32, both, [half]), pair_type) for half in range(2)]
        return mgpu.utils.vector_concat(pairs)

    @plgpu.inline_mgpu(arg_types=(fragment.layout,), return_type=result)
    def convert(_: Any, codes: Any) -> Any:
        registers = np.vectorize(convert_run, otypes=[object])(codes.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=codes.layout, _is_signed=None)

    return convert(codes)
