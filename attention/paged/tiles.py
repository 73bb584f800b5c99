"""Tile sizes for the Pallas kernels, frozen per GPU.

The sizes follow from each GPU's shared memory and registers, and compile without spills. None has been timed:
`jax-runner check` tries others.
"""

import dataclasses
from typing import NamedTuple


@dataclasses.dataclass(frozen=True)
class Tile:
    rows: int  # the most query rows (tokens times heads) in a block
    context: int  # keys per step
    stages: int  # steps in flight
    warps: int = 4  # Triton only; a Mosaic block has a warpgroup per 64 rows


class Tiles(NamedTuple):
    prefill: Tile
    decode: Tile


# Each table's keys are the largest head sizes that its tiles are for.
_MOSAIC = {
    128: Tiles(Tile(128, 128, 2), Tile(128, 64, 2)),  # two decode blocks fit an SM, and hide each other's start
    256: Tiles(Tile(64, 64, 2), Tile(64, 64, 2)),  # a second compute warpgroup would spill
    512: Tiles(Tile(64, 32, 2), Tile(64, 32, 2)),  # two warpgroups share the rows, and shared memory is full
}
_MOSAIC_FP8 = {  # the stages hold codes, and take the shared memory that the dequantized tiles leave
    96: Tiles(Tile(128, 128, 2), Tile(128, 64, 4)),
    128: Tiles(Tile(128, 128, 1), Tile(128, 64, 2)),
    256: Tiles(Tile(64, 64, 1), Tile(64, 64, 1)),
    512: Tiles(Tile(64, 32, 2), Tile(64, 32, 2)),
}
_TRITON_LARGE = {
    128: Tiles(Tile(128, 64, 3, warps=8), Tile(128, 64, 3)),
    256: Tiles(Tile(64, 32, 3, warps=8), Tile(128, 32, 2)),
    512: Tiles(Tile(32, 32, 2, warps=8), Tile(32, 32, 2, warps=8)),
}
_TRITON_A100 = {  # its products take all operands from registers
    64: Tiles(Tile(128, 64, 3, warps=8), Tile(128, 64, 3)),
    128: Tiles(Tile(128, 32, 4, warps=8), Tile(128, 32, 4)),
    256: Tiles(Tile(64, 32, 2, warps=8), Tile(128, 32, 2)),
    512: Tiles(Tile(32, 32, 2, warps=8), Tile(32, 32, 2, warps=8)),
}
_TRITON_SMALL = {  # for 99 KiB of shared memory
    64: Tiles(Tile(128, 64, 3, warps=8), Tile(128, 64, 3)),
    128: Tiles(Tile(128, 32, 3, warps=8), Tile(128, 32, 3)),
    256: Tiles(Tile(64, 32, 2, warps=8), Tile(64, 32, 2)),
    512: Tiles(Tile(32, 16, 2, warps=8), Tile(32, 16, 2, warps=8)),
}
# Dequantizing takes registers, so some of these have fewer rows.
_TRITON_LARGE_FP8 = {
    64: Tiles(Tile(128, 64, 3, warps=8), Tile(128, 64, 3)),
    128: Tiles(Tile(128, 64, 3, warps=8), Tile(128, 32, 4)),
    256: Tiles(Tile(64, 32, 3, warps=8), Tile(64, 32, 2)),
    512: Tiles(Tile(16, 32, 2, warps=8), Tile(16, 32, 2, warps=8)),
}
_TRITON_AMPERE_FP8 = {
    64: Tiles(Tile(128, 64, 3, warps=8), Tile(128, 64, 3)),
    128: Tiles(Tile(128, 32, 4, warps=8), Tile(64, 32, 4)),
    256: Tiles(Tile(32, 32, 2, warps=8), Tile(32, 32, 2)),
    512: Tiles(Tile(16, 32, 2, warps=8), Tile(16, 32, 2, warps=8)),
}
_TILES = {  # for a cache in the config's type, and for an FP8 one
    ("mosaic", "h100"): (_MOSAIC, _MOSAIC_FP8),
    ("triton", "a100"): (_TRITON_A100, _TRITON_AMPERE_FP8),
    ("triton", "a6000"): (_TRITON_SMALL, _TRITON_AMPERE_FP8),
    ("triton", "h100"): (_TRITON_LARGE, _TRITON_LARGE_FP8),
    ("triton", "b200"): (_TRITON_LARGE, _TRITON_LARGE_FP8),
}


def default_tiles(backend: str, gpu: str, head_dim: int, has_fp8_cache: bool = False) -> Tiles:
    plain, fp8 = _TILES[backend, gpu]
    by_head_dim = fp8 if has_fp8_cache else plain
    return next(tiles for largest, tiles in by_head_dim.items() if head_dim <= largest)
