"""Streams a context from FP8 pages: TMA fills a ring of codes, and the fetching warpgroup dequantizes them for wgmma.

Barriers, the same for keys and for values. Step s of each task has its codes in stage s % code stages.
- `landed[code stage]` gets one arrival per copy. Only the fetching warpgroup waits there, once per step.
- It then dequantizes the codes, zeroes the rows of values that are outside the context, and commits. That one fence
  orders its writes before the wgmmas that read them, and its reads of the codes before the copy that refills their
  stage. It starts that copy itself, if the task has such a step. So a task starts on an idle ring of codes.
- A producer dequantizes in `fetch`. `free` is as in ring.py, and the producer waits there before it writes a tile.
  After the commit it makes the one arrival on `ready`.
- Without a producer, the compute warpgroup dequantizes in `wait`, into its only tile. Each warp has awaited the wgmmas
  that read that tile by then, and Mosaic syncs the warps before a store, so there is neither `ready` nor `free`.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....kernels.mosaic import LINE_BYTES, MAX_COLUMNS, THREADS, row_layout, swizzle_width, swizzled
from ....kernels.pallas import Ref
from ...config import AttentionConfig
from ...tiles import Tile
from .ring import Ring, RingBuffers, zero_outside

_RUN = 8  # neighbouring codes that a thread takes: dequantized, they fill its longest store


class CodeBuffers(NamedTuple):
    tiles: Ref  # [code stages, parts * context tile, head_dim / parts] uint8
    landed: Ref  # [code stages]


def fp8_ring_scratch(
    config: AttentionConfig, tile: Tile, consumers: int, has_producer: bool, column_parts: int
) -> tuple[tuple[RingBuffers, ...], tuple[CodeBuffers, ...]]:
    """Declares dequantized tiles and codes, each for keys and for values. `tile.stages` counts the stages of codes."""
    # A second tile lets a producer dequantize during the wgmmas. Wide heads have no room for it.
    stages = 2 if has_producer and config.head_dim <= MAX_COLUMNS else 1

    def buffers(parts: int, holds_values: bool) -> tuple[RingBuffers, CodeBuffers]:
        shape = parts * tile.context, config.head_dim // parts
        tile_swizzle, code_swizzle = _swizzle_widths(shape[1], tile.context, holds_values)
        ring = RingBuffers(
            tiles=swizzled((stages, *shape), config.dtype, tile_swizzle),
            ready=plgpu.Barrier(num_barriers=stages) if has_producer else None,
            free=plgpu.Barrier(num_arrivals=consumers, num_barriers=stages) if has_producer else None,
            edge=None,
        )
        copies = parts * max(1, tile.context // config.page_size)
        codes = CodeBuffers(
            tiles=swizzled((tile.stages, *shape), jnp.uint8, code_swizzle),
            landed=plgpu.Barrier(num_arrivals=copies, num_barriers=tile.stages),
        )
        return ring, codes

    key_ring, key_codes = buffers(1, holds_values=False)
    value_ring, value_codes = buffers(column_parts, holds_values=True)
    return (key_ring, value_ring), (key_codes, value_codes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fp8Ring(Ring):
    codes: CodeBuffers
    holds_values: bool
    codes_at_once: int  # for each thread; its registers set the limit

    @property
    def code_stages(self) -> int:
        return self.codes.tiles.shape[0]

    def request(self, step: jax.Array) -> None:
        """Starts the copies of a step's codes."""
        stage = self._code_stage(step)
        self.look_up(step)(self.codes.tiles.at[stage], self.codes.landed.at[stage])

    def fetch(self, step: jax.Array) -> None:
        assert self.buffers.free is not None
        plgpu.barrier_wait(self.buffers.free.at[self._stage(step)])
        self._dequantize(step)
        plgpu.barrier_arrive(self.buffers.ready.at[self._stage(step)])
        self._refill(step)

    def wait(self, step: jax.Array) -> Ref:
        if self.buffers.free is not None:
            return super().wait(step)
        self._dequantize(step)
        self._refill(step)
        return self.tile(step)

    def release(self, step: jax.Array) -> None:
        if self.buffers.free is not None:
            super().release(step)

    def _dequantize(self, step: jax.Array) -> None:
        codes = self.codes.tiles.at[self._code_stage(step)]
        tile = self.buffers.tiles.at[self._stage(step)]
        num_rows, num_columns = tile.shape
        _, width = _swizzle_widths(num_columns, self.tile_len, self.holds_values)
        height = min(num_rows, self.codes_at_once * THREADS // width)
        plgpu.barrier_wait(self.codes.landed.at[self._code_stage(step)])

        @pl.loop(0, num_rows // height * (num_columns // width))
        def dequantize_piece(index: jax.Array) -> None:
            row = lax.div(index, jnp.int32(num_columns // width)) * height
            column = lax.rem(index, jnp.int32(num_columns // width)) * width
            piece = pl.ds(row, height), pl.ds(column, width)
            # A warp takes whole rows of the swizzle, so that no banks conflict.
            loaded = plgpu.load(codes.at[piece], layout=row_layout(width // _RUN, _RUN))
            in_fp8 = lax.bitcast_convert_type(loaded, jnp.float8_e4m3fn)
            # Hopper converts FP8 only to float16.
            values = in_fp8.astype(jnp.float16 if tile.dtype == jnp.float16 else jnp.float32)
            tile[piece] = values.astype(tile.dtype)

        if self.holds_values:
            pl.when(self.is_edge(step))(lambda: zero_outside(tile, self.tile_len, *self.context_rows(step)))
        plgpu.commit_smem()

    def _refill(self, step: jax.Array) -> None:
        later = step + self.code_stages
        pl.when(later < self.num_steps)(lambda: self.request(later))

    def _stage(self, step: jax.Array) -> jax.Array:
        stage = super()._stage(step)
        # A lone stage's barriers have constant addresses, which would be kept from the kernel's start, and spill.
        return lax.optimization_barrier(stage) if self.stages == 1 and self.buffers.free is not None else stage

    def _code_stage(self, step: jax.Array) -> jax.Array:
        return lax.rem(step, jnp.int32(self.code_stages))


def request_first_steps(keys: Fp8Ring, values: Fp8Ring) -> None:
    @pl.loop(0, jnp.minimum(keys.num_steps, keys.code_stages))
    def request(step: jax.Array) -> None:
        keys.request(step)
        values.request(step)


def _swizzle_widths(num_columns: int, tile_len: int, holds_values: bool) -> tuple[int, int]:
    """Returns the swizzles of a dequantized tile and of its codes. Codes take whole lines, for fewer TMA requests."""
    width = swizzle_width(num_columns, tile_len) if holds_values else swizzle_width(num_columns)
    takes_lines = 2 * width == LINE_BYTES and num_columns % LINE_BYTES == 0
    return width, LINE_BYTES if takes_lines else width
