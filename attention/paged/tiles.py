"""Tile sizes for the Mosaic kernels.

The sizes follow from the cards' shared memory and registers, and compile without spills. None has been timed:
`jax-runner check` tries others.
"""

import dataclasses
from typing import NamedTuple


@dataclasses.dataclass(frozen=True)
class Tile:
    rows: int  # the most query rows (tokens times heads) in a block
    context: int  # keys per step
    stages: int  # steps in flight


class Tiles(NamedTuple):
    prefill: Tile
    decode: Tile


# Each table's keys are the largest head sizes that its tiles are for.
_HOPPER = {
    128: Tiles(Tile(128, 128, 2), Tile(128, 64, 2)),  # two decode blocks fit an SM, and hide each other's start
    256: Tiles(Tile(64, 64, 2), Tile(64, 64, 2)),  # a second compute warpgroup would spill
    512: Tiles(Tile(64, 32, 2), Tile(64, 32, 2)),  # two warpgroups share the rows, and shared memory is full
}
_HOPPER_FP8 = {  # the stages hold codes, and take the shared memory that the dequantized tiles leave
    96: Tiles(Tile(128, 128, 2), Tile(128, 64, 4)),
    128: Tiles(Tile(128, 128, 1), Tile(128, 64, 2)),
    256: Tiles(Tile(64, 64, 1), Tile(64, 64, 1)),
    512: Tiles(Tile(64, 32, 2), Tile(64, 32, 2)),
}
_PORTABLE = {  # for 99 KiB of shared memory, of which two blocks fit an A100's SM
    64: Tiles(Tile(128, 64, 3), Tile(128, 64, 4)),
    128: Tiles(Tile(128, 32, 3), Tile(64, 32, 4)),
    256: Tiles(Tile(64, 32, 2), Tile(64, 32, 2)),
    512: Tiles(Tile(32, 16, 2), Tile(32, 16, 2)),
}
_PORTABLE_BLACKWELL = _PORTABLE | {128: _PORTABLE[128]._replace(prefill=Tile(64, 64, 2))}  # 128 rows would spill


def default_tiles(kernels: str, capability: str, head_dim: int, has_fp8_cache: bool) -> Tiles:
    if kernels == "hopper":
        by_head_dim = _HOPPER_FP8 if has_fp8_cache else _HOPPER
    else:
        by_head_dim = _PORTABLE_BLACKWELL if float(capability) >= 10 else _PORTABLE
    return next(tiles for largest, tiles in by_head_dim.items() if head_dim <= largest)
