"""How the Hopper kernel cuts a product into tasks and steps. None of these sizes has been timed."""

import dataclasses
import math

from ....quantization.scheme import PACKED_RUN, QuantScheme

SLAB = 64  # rows of weights in one wgmma
BLOCKS_PER_SM = 2  # one multiplies while the other stores its results
FP8_BLOCK = 128  # at most this many inputs share a scale of FP8 activations, and a sum in the tensor cores
_RING_BYTES = 96 * 1024  # two blocks' rings and output tiles fit an SM
_QUANTIZED_DECODE_BLOCKS = 4  # their steps have more arithmetic, whose latency other blocks must hide
_SM_BYTES = 228 * 1024  # of shared memory
_SPARE_BYTES = 5 * 1024  # of each block: the driver's, Mosaic's own, barriers and padding
_MAX_STAGES = 12
_MIN_STAGES = 3
_ELEMENT_BYTES = 2
_MAX_DECODE_ROWS = 16
_MAX_ROWS_QUANTIZED = 32


@dataclasses.dataclass(frozen=True)
class Blocking:
    """The sizes of a task, which is one tile times one or two slabs of weights, and of its steps of `depth` inputs."""

    tile_rows: int
    in_size: int
    out_size: int  # after the gate, if there is one
    is_gated: bool
    scheme: QuantScheme | None = None  # None: 16-bit weights

    @property
    def is_fp8(self) -> bool:
        return self.scheme is not None and self.scheme.kind == "fp8"

    @property
    def quantizes_rows(self) -> bool:
        """Whether each step rounds its own rows to FP8. For a low tile, that costs less than a launch."""
        return self.is_fp8 and self.tile_rows <= _MAX_ROWS_QUANTIZED

    @property
    def blocks_per_sm(self) -> int:
        return _QUANTIZED_DECODE_BLOCKS if self.scheme and self.tile_rows <= _MAX_DECODE_ROWS else BLOCKS_PER_SM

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
        """The number of a task's output columns."""
        return SLAB * self.num_slabs // (2 if self.is_gated else 1)

    @property
    def store_width(self) -> int:
        """The number of columns at whose multiples every store starts and ends."""
        return math.gcd(self.out_size, self.width, SLAB)

    @property
    def depth(self) -> int:
        """The inputs of one step: a divisor of all inputs, and a multiple of their swizzle's width."""
        if self.scheme is None:  # near 16 KiB of weights
            return max(self._depths(math.gcd(self.in_size, 64), 192))
        group_size = self.scheme.group_size
        if self.is_fp8:
            return math.gcd(self.in_size, group_size or FP8_BLOCK, FP8_BLOCK)
        # Dequantized, a step's weights take up to 64 registers. It has whole groups, or lies within one.
        return max(
            depth
            for depth in self._depths(PACKED_RUN, 256)
            if group_size is None or depth % group_size == 0 or group_size % depth == 0
            if self._count_stages(depth) >= _MIN_STAGES
        )

    @property
    def groups_per_step(self) -> int:
        return self.scheme.num_groups(self.depth) if self.scheme else 1

    @property
    def stages(self) -> int:
        return self._count_stages(self.depth)

    def _depths(self, unit: int, most_of_one_slab: int) -> list[int]:
        return [
            depth for depth in range(unit, most_of_one_slab // self.num_slabs + 1, unit) if self.in_size % depth == 0
        ]

    def _count_stages(self, depth: int) -> int:
        if self.scheme is None:
            return min(_RING_BYTES // ((self.num_slabs * SLAB + self.tile_rows) * depth * _ELEMENT_BYTES), _MAX_STAGES)
        # The bytes of one row of weights, and of one row of a tile. A group's scale and zero take at most 4 bytes.
        weight_bytes = depth * self.scheme.bits // 8 + 4 * self.scheme.num_groups(depth)
        row_bytes = depth + 4 if self.is_fp8 and not self.quantizes_rows else depth * _ELEMENT_BYTES
        stage_bytes = self.num_slabs * SLAB * weight_bytes + self.tile_rows * row_bytes

        staged = self.tile_rows * SLAB * _ELEMENT_BYTES
        exchange = 2 * SLAB * self.tile_rows * 4 if self.shares_slab else 0
        quantized_rows = self.tile_rows * depth if self.quantizes_rows else 0
        ring_bytes = _SM_BYTES // self.blocks_per_sm - _SPARE_BYTES - staged - exchange - quantized_rows
        return min(ring_bytes // stage_bytes, _MAX_STAGES)
