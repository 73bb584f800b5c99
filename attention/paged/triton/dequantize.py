"""Dequantizes the codes of an FP8 cache by their bits, four at a time. Ampere has no instruction for it.

From `fp8.decode`, Triton would make ten instructions for each code, and decode could not keep up with memory.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import triton as plt

from .. import fp8
from ..config import AttentionConfig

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


def dequantize(config: AttentionConfig, codes: jax.Array) -> jax.Array:
    """Converts a tile of codes to the config's type."""
    if config.interpret or config.dtype not in ASSEMBLY:
        return fp8.decode(codes).astype(config.dtype)
    # Triton would move the conversion next to the product, where each warp repeats it. It leaves in place what depends
    # on more than loads and constants, so the assembly gets an operand that it never reads.
    anchor = lax.broadcasted_iota(jnp.int32, codes.shape, 0).astype(jnp.uint8)
    shape = jax.ShapeDtypeStruct(codes.shape, jnp.dtype(config.dtype))
    [values] = plt.elementwise_inline_asm(
        ASSEMBLY[config.dtype], args=[codes, anchor], constraints="=r,=r,r,r", pack=4, result_shape_dtypes=[shape]
    )
    return values
