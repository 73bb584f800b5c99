"""Converts to and from the codes of an FP8 cache by their bits, for any device.

A code is a float8_e4m3fn: a sign, four bits of exponent with a bias of 7, and three of mantissa. It has no infinity.
Pools hold the codes as uint8: XLA's CPU backend would convert a whole float8 pool to write one token, and Ampere has no
such type. A step reads its own keys and values from the cache too, so chunking changes no result.
"""

import jax
import jax.numpy as jnp
from jax import lax

from .config import AttentionConfig

LARGEST = 448.0
_SMALLEST_NORMAL = 2.0**-6
_SIGN = 0x80
_NAN = 0x7F  # with either sign
_DROPPED_BITS = 20  # of a float32's mantissa


def to_cache(config: AttentionConfig, values: jax.Array) -> jax.Array:
    """Rounds values once, to the type that the pool holds."""
    return encode(values) if config.has_fp8_cache else values.astype(config.dtype)


def from_cache(config: AttentionConfig, stored: jax.Array) -> jax.Array:
    """Returns the pool's values in float32."""
    return decode(stored) if config.has_fp8_cache else stored.astype(jnp.float32)


def encode(values: jax.Array) -> jax.Array:
    """Returns the values' codes. It rounds to nearest even and saturates, and NaN stays NaN."""
    values = values.astype(jnp.float32)
    magnitude = jnp.minimum(jnp.abs(values), LARGEST)
    bits = _bits(magnitude)
    just_under_half = (1 << (_DROPPED_BITS - 1)) - 1
    last_kept_bit = (bits >> _DROPPED_BITS) & 1
    normal = ((bits + just_under_half + last_kept_bit) >> _DROPPED_BITS) - ((127 - 7) << 3)
    # Beside 2^14, a float32's last bit is a subnormal code's, so the sum does the rounding.
    subnormal = _bits(magnitude + 2.0**14) & 0xF
    code = jnp.where(magnitude < _SMALLEST_NORMAL, subnormal, normal)
    code = jnp.where(jnp.isnan(values), _NAN, code)
    return (code | ((_bits(values) >> 24) & _SIGN)).astype(jnp.uint8)


def decode(codes: jax.Array) -> jax.Array:
    """Returns the codes' values in float32. They go through float16, whose subnormals no device flushes to zero."""
    codes = codes.astype(jnp.uint16)
    magnitude = codes & _NAN
    bits = ((codes & _SIGN) << 8) | (magnitude << 7)
    values = lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32) * 2.0 ** (15 - 7)
    return jnp.where(magnitude == _NAN, jnp.nan, values)


def _bits(values: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(values, jnp.int32)
