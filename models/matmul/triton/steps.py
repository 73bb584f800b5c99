"""One step of the Triton kernel: some inputs of a tile's rows times the same of a run of weights."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from ....attention.paged.tasks import Ref
from ...quantization.array import QuantizedArray
from ...quantization.scheme import PACKED_RUN, QuantScheme
from ..dense_tiling import divide
from ..widening import MoveBits, int4_offset, move_in_ptx, move_plainly, widen_float, widen_int4, widen_scales

_WORD_BITS = 16


def step_depth(in_size: int, scheme: QuantScheme | None, most: int) -> int:
    """A power of two. A step of FP8 lies within one group, and one of 4 bits may also have several whole ones."""
    if scheme is not None and scheme.has_zeros and scheme.group_size is not None:
        most = min(most, pl.next_power_of_2(2 * scheme.group_size))  # four groups' zeros spill on a B200
    depth = math.gcd(in_size, most)
    if scheme is None or scheme.group_size is None or (scheme.bits == 4 and depth % scheme.group_size == 0):
        return depth
    return math.gcd(depth, scheme.group_size)


def in_words(weights: QuantizedArray) -> QuantizedArray:
    """With every array of bytes as int16, which XLA does without a copy.

    Pallas addresses an array of up to 4 GiB by signed 32-bit offsets. Past 2 GiB, those of bytes would overflow.
    """

    def view(stack: jax.Array) -> jax.Array:
        if stack.dtype.itemsize > 1:
            return stack
        return lax.bitcast_convert_type(stack.reshape(*stack.shape[:-1], -1, 2), jnp.int16)

    return jax.tree.map(view, weights)


class Run(NamedTuple):
    """Some output columns of one matrix of a stack."""

    weights: Ref  # the stack; a quantized one is `in_words`
    matrix: jax.Array
    columns: pl.Slice


class StepScales(NamedTuple):
    """As they are stored: [groups, columns], or bytes as [groups, columns / 2] words."""

    scales: jax.Array
    zeros: jax.Array | None  # None: the scheme has none


def load_scales(run: Run, step: jax.Array, depth: int) -> StepScales | None:
    """None for 16-bit weights. Triton fetches no loads this small in advance, so the kernel asks a step early."""
    weights, matrix, columns = run
    if not isinstance(weights, QuantizedArray):
        return None
    group_size = weights.scheme.group_size
    num_groups = weights.scheme.num_groups(depth)
    first_group = 0 if group_size is None else divide(step, max(1, group_size // depth))[0] * num_groups
    words = pl.ds(pl.multiple_of(divide(jnp.asarray(columns.start), 2)[0], 8), columns.size // 2)

    def load(stack: Ref) -> jax.Array:
        return stack[matrix, pl.ds(first_group, num_groups), words if stack.dtype == jnp.int16 else columns]

    return jax.tree.map(load, StepScales(weights.scales, weights.zeros))


def multiply_step(rows: jax.Array, run: Run, step: jax.Array, loaded: StepScales | None, interpret: bool) -> jax.Array:
    """[tile rows, depth] times the step's weights, in float32."""
    weights, matrix, columns = run
    depth = rows.shape[1]
    if loaded is None:
        return _dot(rows, weights[matrix, columns, pl.ds(step * depth, depth)])
    scheme = weights.scheme
    words_per_step = depth * scheme.bits // _WORD_BITS
    words = weights.values[matrix, columns, pl.ds(step * words_per_step, words_per_step)]
    if scheme.kind == "fp8":
        halves = [widen_float(_codes(words, bit, interpret), "fp8", rows.dtype, interpret) for bit in (0, 8)]
        values = jnp.stack(halves, axis=-1).reshape(-1, depth)
        if len(rows) < depth:  # the scales go on whichever is smaller: the product or the weights
            return _dot(rows, values) * loaded.scales
        return _dot(rows, (values.astype(jnp.float32) * loaded.scales.T).astype(rows.dtype))

    scales = _to_bytes(loaded.scales).astype(jnp.uint8) if scheme.kind == "fp4" else loaded.scales
    scales = widen_scales(scales, rows.dtype).T[:, :, None]
    zeros = None if loaded.zeros is None else _to_bytes(loaded.zeros).T[:, :, None]
    exact = jnp.float16 if rows.dtype == jnp.float32 else rows.dtype  # the interpreter also takes float32

    def widen(first_bit: int) -> jax.Array:
        """[columns, groups, words] one nibble of each word."""
        codes = _codes(words.reshape(len(words), scheme.num_groups(depth), -1), first_bit, interpret)
        if scheme.kind == "fp4":
            return widen_float(codes, "fp4", rows.dtype, interpret) * scales
        return (widen_int4(codes, exact) - int4_offset(zeros, exact)).astype(rows.dtype) * scales

    pairs = [jnp.stack([widen(bit), widen(bit + 8)], axis=-1) for bit in (0, 4)]
    by_word = jnp.stack(pairs, axis=-1).reshape(len(words), -1, PACKED_RUN // 4, 4)
    return _dot(rows, by_word.transpose(0, 1, 3, 2).reshape(-1, depth))


def _to_bytes(words: jax.Array) -> jax.Array:
    """[groups, columns] int8"""
    return jnp.stack([words, words >> 8], axis=-1).astype(jnp.int8).reshape(len(words), -1)


def _codes(words: jax.Array, first_bit: int, interpret: bool) -> MoveBits:
    """Those that start at this bit of each word. Left alone, Triton would move one at a time."""

    def move_bits(shift: int, mask: int, flipped: int) -> jax.Array:
        if interpret:
            return move_plainly(words >> first_bit, shift, mask, flipped)
        assembly = move_in_ptx("$0", "$1", shift - first_bit, mask, flipped)
        result = jax.ShapeDtypeStruct(words.shape, words.dtype)
        [moved] = plt.elementwise_inline_asm(
            assembly, args=[words], constraints="=r,r", pack=2, result_shape_dtypes=[result]
        )
        return moved

    return move_bits


def _dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """[rows, depth] times [columns, depth]."""
    return lax.dot_general(left, right, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)
