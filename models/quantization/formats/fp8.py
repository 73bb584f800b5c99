"""E4M3 weights, with a scale for each block, each channel or the whole tensor."""

import dataclasses

import jax
import jax.numpy as jnp

from ..array import QuantizedArray
from ..scheme import QuantScheme
from .base import FLOAT_TYPES, Format, Part, Shape, StoredTensors, module_of

# Activations are scaled as they come, so the scales that were calibrated for them are of no use.
_ACTIVATION_SCALES = (
    *("input_scale", "input_scale_ub", "input_zero_point", "activation_scale"),
    *("output_scale", "output_zero_point"),
)


@dataclasses.dataclass(frozen=True)
class Fp8Format(Format):
    block: tuple[int, int] | None  # the rows and inputs that share a scale; None: a row does, or the whole tensor
    scale_suffix: str = "_scale"  # "_scale_inv" multiplies too, despite its name

    @property
    def scheme(self) -> QuantScheme:
        return QuantScheme("fp8", None if self.block is None else self.block[1])

    def parts(self, weight: str, shape: Shape) -> list[Part]:
        *outer, rows, inputs = shape
        grids: list[Shape] = [(rows, 1), (rows,), (1, 1), (1,), ()]
        if self.block is not None:
            grids = [(-(-rows // self.block[0]), -(-inputs // self.block[1]))]
        scale = Part(weight + self.scale_suffix, (*FLOAT_TYPES, "F8_E8M0"), [(*outer, *grid) for grid in grids])
        return [scale, Part(weight, ["F8_E4M3"], [shape])]

    def convert(self, shape: Shape, *parts: jax.Array) -> QuantizedArray:
        scales, values = parts
        *outer, rows, inputs = shape
        grid = scales.astype(jnp.float32).reshape(*outer, -1, self.scheme.num_groups(inputs))
        block_rows = rows // grid.shape[-2] if self.block is None else self.block[0]
        # With scales by row, fused weights and shards may be cut between any two rows.
        by_row = jnp.take(grid, jnp.arange(rows) // block_rows, axis=-2)
        return QuantizedArray(values, by_row.swapaxes(-1, -2), None, self.scheme)

    def check_extras(self, tensors: StoredTensors, weight: str, shape: Shape) -> list[str]:
        return calibration_names(weight)


def calibration_names(weight: str) -> list[str]:
    """Returns the names of what calibration may leave beside a weight. Symmetric weights may keep a zero point of 0."""
    return [f"{weight}_zero_point", *(module_of(weight) + mark + name for name in _ACTIVATION_SCALES for mark in "._")]
