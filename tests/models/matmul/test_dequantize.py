"""The assembly that dequantizes weights, which a CPU can't run, gives every code's value in the emulator."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_runner.models.matmul.dequantize import dequantize_float, dequantize_int4, move_in_ptx
from tests.ptx.test_instructions import run

TYPES = {"fp8": jnp.float8_e4m3fn, "int4": jnp.int4, "fp4": jnp.float4_e2m1fn}
# Thread t has these two words. Between them, each byte takes every value.
WORDS = (np.arange(256) * 0x0101 ^ 0x5A00).astype(np.uint16)
LOAD_WORDS = """
    mul.lo.s32 %r3, %r1, 0x0202; add.s32 %r4, %r3, 0x0101;
    and.b32 %r3, %r3, 0xFFFF; shl.b32 %r4, %r4, 16; or.b32 %r3, %r3, %r4; xor.b32 %r3, %r3, 0x5A005A00;
"""


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", TYPES)
def test_every_code_at_every_place_in_a_word(kind, dtype):
    bits = 8 if kind == "fp8" else 4
    for first_bit in range(0, 16, bits):

        def move_bits(shift, mask, flipped, first_bit=first_bit):
            return run(LOAD_WORDS + move_in_ptx("%r2", "%r3", shift - first_bit, mask, flipped)).view(np.uint16)

        if kind == "int4":
            found = np.asarray(dequantize_int4(move_bits, None, dtype), np.float64)
        else:
            with pytest.MonkeyPatch.context() as patch:  # NumPy multiplies, since XLA would flush subnormals
                patch.setattr("jax.lax.bitcast_convert_type", lambda words, dtype: words.view(dtype))
                patch.setattr("jax.numpy.asarray", np.asarray)
                found = dequantize_float(move_bits, kind, dtype, interpret=False).astype(np.float64)
        codes = ((WORDS >> first_bit) % 2**bits).astype(np.uint8)
        expected = codes.view(TYPES[kind]).astype(np.float64)
        assert len(set(codes)) == 2**bits
        np.testing.assert_array_equal(found[~np.isnan(expected)], expected[~np.isnan(expected)])
