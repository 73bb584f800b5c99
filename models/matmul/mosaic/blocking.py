"""How the Mosaic kernel cuts a product into tasks and steps. None of these sizes has been timed."""

import dataclasses
import math

SLAB = 64  # rows of weights in one wgmma
BLOCKS_PER_SM = 2  # one multiplies while the other stores its results
_RING_BYTES = 96 * 1024  # two blocks' rings and output tiles fit an SM
_MAX_STAGES = 12
_ELEMENT_BYTES = 2
_MAX_DECODE_ROWS = 16


@dataclasses.dataclass(frozen=True)
class Blocking:
    """A task is one tile's rows times one or two slabs of weights. A step covers `depth` of their inputs."""

    tile_rows: int
    in_size: int
    out_size: int  # after the gate, if there is one
    is_gated: bool

    @property
    def shares_slab(self) -> bool:
        """Whether gate and up each take half of one slab. That doubles the tasks, so that one token fills the SMs."""
        return self.is_gated and self.tile_rows <= _MAX_DECODE_ROWS and self.out_size % (SLAB // 2) == 0

    @property
    def num_slabs(self) -> int:
        if self.is_gated:
            return 1 if self.shares_slab else 2
        return 1 if self.tile_rows <= _MAX_DECODE_ROWS else 2

    @property
    def width(self) -> int:
        """A task's output columns."""
        return SLAB * self.num_slabs // (2 if self.is_gated else 1)

    @property
    def tasks_per_tile(self) -> int:
        return math.ceil(self.out_size / self.width)

    @property
    def store_width(self) -> int:
        """Every store starts and ends at a multiple of this many columns."""
        return math.gcd(self.out_size, self.width, SLAB)

    @property
    def depth(self) -> int:
        """A divisor of the inputs, and a multiple of their swizzle's width, near 16 KiB of weights."""
        unit = math.gcd(self.in_size, 64)
        limit = 192 // self.num_slabs
        return max(depth for depth in range(unit, limit + 1, unit) if self.in_size % depth == 0)

    @property
    def num_steps(self) -> int:
        return self.in_size // self.depth

    @property
    def stages(self) -> int:
        stage_bytes = (self.num_slabs * SLAB + self.tile_rows) * self.depth * _ELEMENT_BYTES
        return min(_RING_BYTES // stage_bytes, _MAX_STAGES)
