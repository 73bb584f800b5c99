"""Helpers for kernels in Pallas's Triton dialect, which runs on Ampere GPUs and newer ones.

JAX has deprecated that dialect. Only the `triton` backends and this module import it, so its removal would cost only
those backends, and the recurrent scan's `mosaic` backend, which borrows their prefill.
"""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

MIN_DOT_SIZE = 16  # of each dimension of a product

# JAX warns when a program is lowered, long after this module's code has returned, and users can't act on that.
warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated", DeprecationWarning)


def launch(
    kernel: Callable[[Any, Any, Any], None],
    grid: tuple[int, ...],
    updated: Any,  # arrays that are updated in place
    inputs: Any,
    output_shapes: Any = None,
    *,
    interpret: bool,
    warps: int = 4,
    stages: int = 1,
) -> tuple[Any, Any]:
    """Calls `kernel(updated, inputs, outputs)` with the three trees as refs. Returns `updated` and the outputs."""

    def body(_aliased: Any, input_refs: Any, updated_refs: Any, output_refs: Any) -> None:
        kernel(updated_refs, input_refs, output_refs)

    return pl.pallas_call(
        body,
        out_shape=(jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), updated), output_shapes),
        grid=grid,
        input_output_aliases={index: index for index in range(len(jax.tree.leaves(updated)))},
        compiler_params=plt.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=interpret,
        name=kernel.__name__,
    )(updated, inputs)


def lanes(count: int, least: int = 1) -> jax.Array:
    """Returns indices that cover `count`. Triton's sizes are powers of two, so the surplus has to be masked."""
    return jnp.arange(max(least, pl.next_power_of_2(count)), dtype=jnp.int32)
