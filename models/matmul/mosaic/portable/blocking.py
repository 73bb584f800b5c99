"""How the portable kernel cuts a product into tasks and steps. None of these sizes has been timed."""

import dataclasses
import math

from ....quantization.scheme import QuantScheme

SLAB = 64  # rows of weights in one product: 16 for each warp
_MAX_LOW_ROWS = 32  # a product of lower tiles waits for memory, and one of higher tiles for the tensor cores
_LINE_BITS = 1024  # what a step reads of each row of weights, in a low tile
_MAX_SPANS = 4  # the scales of more would be swizzled in shared memory, where they are read by the row
# Of a block's rings. With low tiles, two blocks fit the smallest SM; with high ones, an A100's.
_LOW_RING_BYTES = 46 * 1024
_HIGH_RING_BYTES = 76 * 1024
_MIN_STAGES = 3
_MAX_STAGES = 6


@dataclasses.dataclass(frozen=True)
class PortableBlocking:
    """The sizes of a task, which is one tile times one or two slabs of weights, and of its steps of `depth` inputs."""

    tile_rows: int
    out_size: int  # after the gate, if there is one
    is_gated: bool
    scheme: QuantScheme | None  # None: 16-bit weights

    @property
    def is_low(self) -> bool:
        return self.tile_rows <= _MAX_LOW_ROWS

    @property
    def blocks_per_sm(self) -> int:
        return 3 if self.is_low else 2

    @property
    def num_slabs(self) -> int:
        return 1 if self.is_low and not self.is_gated else 2

    @property
    def width(self) -> int:
        """The number of a task's output columns."""
        return SLAB if self.is_gated else SLAB * self.num_slabs

    @property
    def bits(self) -> int:
        return self.scheme.bits if self.scheme else 16

    @property
    def scales_results(self) -> bool:
        """Whether the scales wait for the end. FP8 weights by channel are exact in 16 bits without them."""
        return self.bits == 8 and self._group_size is None

    @property
    def scales_products(self) -> bool:
        """Whether each step's product is scaled. In a low tile, that is smaller than its FP8 weights."""
        return self.bits == 8 and self.is_low and not self.scales_results

    @property
    def depth(self) -> int:
        """The inputs of one step. Zeros fill the last."""
        if not self.is_low:
            return 64 if self.scheme and self.tile_rows <= SLAB else 32  # more would spill beside 128 rows' sums
        depth = min(_LINE_BITS // self.bits, 256 if self.tile_rows <= 16 else 128)
        span = math.gcd(depth, self._group_size or depth)
        return span if self.scales_products else min(depth, _MAX_SPANS * span)

    @property
    def span(self) -> int:
        """The inputs of a step that share a scale. It lies within one group."""
        return math.gcd(self.depth, self._group_size or self.depth)

    @property
    def stages(self) -> int:
        stage_bytes = self.depth * (self.num_slabs * SLAB * self.bits // 8 + 2 * self.tile_rows)
        ring_bytes = _LOW_RING_BYTES if self.is_low else _HIGH_RING_BYTES
        return min(max(ring_bytes // stage_bytes, _MIN_STAGES), _MAX_STAGES)

    @property
    def _group_size(self) -> int | None:
        return self.scheme.group_size if self.scheme else None
