"""The products for Ampere GPUs and newer ones, in Pallas's Triton dialect.

A block takes one tile, a run of its output columns and one split of the inputs. The blocks of unused tiles come last,
and exit at once. In each step, a block multiplies some inputs of its rows by the same inputs of its weights.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from ...attention.kernels.pallas import Ref
from ...attention.kernels.triton import MIN_DOT_SIZE, launch
from ..quantization.array import QuantizedArray
from ..quantization.scheme import PACKED_RUN, QuantScheme
from .backend import Projection, unsupported_quantization
from .config import Activation, MatmulBackend, MatmulShape, MatrixShape
from .dense_tiling import DenseTiles, TaskOrder, Tiles, cut_into_tiles, divide, join_tiles, matrix_of, order_dense_tasks
from .dequantize import (
    MoveBits,
    dequantize_float,
    dequantize_int4,
    dequantize_scales,
    int4_offset,
    move_in_ptx,
    move_plainly,
)
from .tiling import fitting_rows

_WORD_BITS = 16

type Carry = tuple[list[jax.Array], list[StepScales | None]]  # for each run of columns, its sums and a step's scales


def unsupported_reason(shape: MatmulShape, capability: str | None) -> str | None:
    if capability is not None and shape.dtype == "float32":
        return "takes bfloat16 and float16 on a GPU, not float32"
    for size in shape.matrices[0][:2]:
        if size % MIN_DOT_SIZE:
            return f"takes sizes that are multiples of {MIN_DOT_SIZE}, not {size}"
    return unsupported_quantization(shape)


def tile_rows(backend: MatmulBackend, num_tokens: int, rows_per_expert: float) -> int:
    return fitting_rows(num_tokens, rows_per_expert, least=min(BLOCKINGS), most=max(BLOCKINGS))


def step_depth(in_size: int, scheme: QuantScheme | None, most: int) -> int:
    """Returns a step's inputs, a power of two. FP8 steps lie within one group, and 4-bit ones may span whole groups."""
    if scheme is not None and scheme.has_zeros and scheme.group_size is not None:
        most = min(most, pl.next_power_of_2(2 * scheme.group_size))  # four groups' zeros spill on a B200
    depth = math.gcd(in_size, most)
    if scheme is None or scheme.group_size is None or (scheme.bits == 4 and depth % scheme.group_size == 0):
        return depth
    return math.gcd(depth, scheme.group_size)


def in_words(weights: QuantizedArray) -> QuantizedArray:
    """Views every array of bytes as int16, which XLA does without a copy.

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
    """A step's scales and zeros as they are stored: [groups, columns], or bytes as [groups, columns / 2] words."""

    scales: jax.Array
    zeros: jax.Array | None  # None: the scheme has none


def load_scales(run: Run, step: jax.Array, depth: int) -> StepScales | None:
    """Loads a step's scales, or returns None for 16-bit weights.

    Triton prefetches no loads this small, so the kernel asks a step early.
    """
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
    """Multiplies [tile rows, depth] by the step's weights, in float32."""
    weights, matrix, columns = run
    depth = rows.shape[1]
    if loaded is None:
        return _dot(rows, weights[matrix, columns, pl.ds(step * depth, depth)])
    scheme = weights.scheme
    words_per_step = depth * scheme.bits // _WORD_BITS
    words = weights.values[matrix, columns, pl.ds(step * words_per_step, words_per_step)]
    if scheme.kind == "fp8":
        halves = [dequantize_float(_codes(words, bit, interpret), "fp8", rows.dtype, interpret) for bit in (0, 8)]
        values = jnp.stack(halves, axis=-1).reshape(-1, depth)
        if len(rows) < depth:  # the scales go on whichever is smaller: the product or the weights
            return _dot(rows, values) * loaded.scales
        return _dot(rows, (values.astype(jnp.float32) * loaded.scales.T).astype(rows.dtype))

    scales = _to_bytes(loaded.scales).astype(jnp.uint8) if scheme.kind == "fp4" else loaded.scales
    scales = dequantize_scales(scales, rows.dtype).T[:, :, None]
    zeros = None if loaded.zeros is None else _to_bytes(loaded.zeros).T[:, :, None]
    exact = jnp.float16 if rows.dtype == jnp.float32 else rows.dtype  # the interpreter also takes float32

    def dequantize(first_bit: int) -> jax.Array:
        """Dequantizes one nibble of each word, to [columns, groups, words]."""
        codes = _codes(words.reshape(len(words), scheme.num_groups(depth), -1), first_bit, interpret)
        if scheme.kind == "fp4":
            return dequantize_float(codes, "fp4", rows.dtype, interpret) * scales
        return (dequantize_int4(codes, exact) - int4_offset(zeros, exact)).astype(rows.dtype) * scales

    pairs = [jnp.stack([dequantize(bit), dequantize(bit + 8)], axis=-1) for bit in (0, 4)]
    by_word = jnp.stack(pairs, axis=-1).reshape(len(words), -1, PACKED_RUN // 4, 4)
    return _dot(rows, by_word.transpose(0, 1, 3, 2).reshape(-1, depth))


def _to_bytes(words: jax.Array) -> jax.Array:
    """Unpacks words to [groups, columns] int8."""
    return jnp.stack([words, words >> 8], axis=-1).astype(jnp.int8).reshape(len(words), -1)


def _codes(words: jax.Array, first_bit: int, interpret: bool) -> MoveBits:
    """Returns `MoveBits` for the codes that start at this bit of each word. Triton alone would move one at a time."""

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
    """Multiplies [rows, depth] by [columns, depth]."""
    return lax.dot_general(left, right, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


class TritonBlocking(NamedTuple):
    weight_rows: int  # of a block; a gated product divides them between gate and up
    depth: int  # inputs per step, at most
    warps: int
    stages: int
    blocks_per_sm: int  # that a dense layer tries to give work


# By tile rows. They fit 99 KiB of shared memory and compile without spills. None has been timed.
BLOCKINGS = {
    16: TritonBlocking(64, 128, warps=4, stages=4, blocks_per_sm=4),
    32: TritonBlocking(64, 128, warps=4, stages=4, blocks_per_sm=3),
    64: TritonBlocking(128, 64, warps=4, stages=4, blocks_per_sm=2),
    128: TritonBlocking(128, 64, warps=8, stages=3, blocks_per_sm=1),
}


def _choose_blocking(backend: MatmulBackend, tiles: Tiles, height: int, scheme: QuantScheme | None) -> TritonBlocking:
    blocking = BLOCKINGS[height]
    if scheme is None:
        return blocking
    if height == 64 and scheme.kind == "fp8":
        return blocking._replace(warps=8)  # four would spill on a B200
    if height == 16 and scheme.has_zeros and backend.gpu == "b200" and not isinstance(tiles, DenseTiles):
        return blocking._replace(warps=8)  # experts would spill with four on JAX 0.11.2
    return blocking


def multiply_dense(backend: MatmulBackend, inputs: jax.Array, weights: QuantizedArray, layer: jax.Array) -> jax.Array:
    rows = cut_into_tiles(inputs, fitting_rows(len(inputs), len(inputs), least=min(BLOCKINGS), most=max(BLOCKINGS)))
    return join_tiles(multiply(backend, rows, DenseTiles(layer[None]), Projection(weights, bias=None), None), inputs)


def multiply(
    backend: MatmulBackend, rows: jax.Array, tiles: Tiles, projection: Projection, activation: Activation | None
) -> jax.Array:
    """Returns [splits * tiles, tile rows, out]. Only a dense layer may have several splits, which are in float32."""
    _, height, in_size = rows.shape
    blocking = _choose_blocking(backend, tiles, height, projection.scheme)
    num_parts = 1 if activation is None else 2
    out_size = projection.weights.shape[1] // num_parts
    width = min(blocking.weight_rows // num_parts, 1 << (out_size.bit_length() - 1))
    depth = step_depth(in_size, projection.scheme, blocking.depth)
    if isinstance(tiles, DenseTiles):
        name = "dense_matmul_kernel"
        matrix = MatrixShape(out_size, in_size, projection.scheme)
        order = order_dense_tasks(rows, matrix, width, depth, blocking.blocks_per_sm * backend.num_sms)
    else:
        name = "grouped_matmul_kernel" if activation is None else "gated_matmul_kernel"
        order = TaskOrder(len(tiles.experts), pl.cdiv(out_size, width))
    num_steps = in_size // depth // order.num_splits
    if isinstance(projection.weights, QuantizedArray):
        projection = projection._replace(weights=in_words(projection.weights))

    def kernel(_: None, inputs: tuple[Ref, Tiles, Projection], outputs: Ref) -> None:
        rows, tiles, projection = inputs
        tile, column_run, split = order.locate(pl.program_id(0))
        own_start = column_run * width
        # A tile's last block moves back to fit, and stores only the columns that are its own.
        start = pl.multiple_of(jnp.minimum(own_start, out_size - width), MIN_DOT_SIZE)
        is_own = start + jnp.arange(width, dtype=jnp.int32) >= own_start
        parts = [pl.ds(part * out_size + start, width) for part in range(num_parts)]

        @pl.when(pl.program_id(0) < order.count_tasks(tiles))
        def multiply_tile() -> None:
            expert = matrix_of(tiles, tile)
            own_rows = tile if rows.shape[0] > 1 else 0
            runs = [Run(projection.weights, expert, part) for part in parts]
            first_step = split * num_steps

            def add_step(step_in_split: jax.Array, carry: Carry) -> Carry:
                step = first_step + step_in_split
                left = rows[own_rows, :, pl.ds(step * depth, depth)]
                next_step = first_step + jnp.minimum(step_in_split + 1, num_steps - 1)
                next_scales = [load_scales(run, next_step, depth) for run in runs]
                sums = [
                    total + multiply_step(left, run, step, scales, backend.interpret)
                    for run, total, scales in zip(runs, *carry, strict=True)
                ]
                return sums, next_scales

            zeros = [jnp.zeros((height, width), jnp.float32)] * num_parts
            first_scales = [load_scales(run, first_step, depth) for run in runs]
            sums, _ = lax.fori_loop(0, num_steps, add_step, (zeros, first_scales))
            if projection.bias is not None:
                biases = [projection.bias[expert, part].astype(jnp.float32) for part in parts]
                sums = [total + bias[None] for total, bias in zip(sums, biases, strict=True)]
            results = sums[0] if activation is None else activation(*sums)
            target = outputs.at[split * order.num_tiles + tile, :, parts[0]]
            plt.store(target, results.astype(outputs.dtype), mask=is_own[None])

    kernel.__name__ = name
    out_shape = order.num_splits * order.num_tiles, height, out_size
    _, outputs = launch(
        kernel,
        grid=(order.num_tiles * order.tasks_per_tile,),
        updated=None,
        inputs=(rows, tiles, projection),
        output_shapes=jax.ShapeDtypeStruct(out_shape, rows.dtype if order.num_splits == 1 else jnp.float32),
        interpret=backend.interpret,
        warps=blocking.warps,
        stages=blocking.stages,
    )
    return outputs
