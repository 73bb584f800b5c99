"""The kernels for Hopper GPUs, which are the portable ones with other products."""

import functools
from collections.abc import Sequence

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ...kernels.fragment import Fragment
from ...kernels.pallas import Ref
from ...kernels.warpgroup import Product, Warpgroup
from . import chunked
from .portable import convolve_heads, decode, unsupported_reason

__all__ = ["convolve_heads", "decode", "prefill", "unsupported_reason"]


class HopperWarpgroup(Warpgroup):
    """A warpgroup whose products are wgmmas of 64 rows. Their left operands have the layout of their sums."""

    def left(self, num_rows: int, depth: int) -> Fragment:
        return self.sums(num_rows, depth)

    def as_left(self, sums: jax.Array, dtype: DTypeLike) -> jax.Array:
        return sums.astype(dtype)

    def multiply_all(self, *products: Product) -> Sequence[jax.Array]:
        def issue(accumulators: Sequence[Ref]) -> None:
            for accumulator, product in zip(accumulators, products, strict=True):
                plgpu.wgmma(accumulator, product.left, product.operand)

        return pl.run_state(issue)([plgpu.ACC.init(product.sums) for product in products])

    def sync_operands(self) -> None:
        plgpu.commit_smem()  # a proxy fence, and then the barrier


prefill = functools.partial(chunked.prefill, HopperWarpgroup)
