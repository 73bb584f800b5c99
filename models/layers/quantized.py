"""A quantized weight, which takes the place of a module's parameter."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from ..quantization.array import QuantizedArray
from ..quantization.scheme import PACKED_RUN, QuantScheme
from .axes import Axis, AxisPart, ModuleWithAxes, WholeStack, axis, axis_size, named_modules


@dataclasses.dataclass(frozen=True)
class QuantizedSpec:
    path: str  # of the weight within its layer, such as "mlp.up.weight"
    scheme: QuantScheme
    plain_parts: tuple[int, ...] = ()  # the parts of a fused weight that stay in the model's type


class QuantizedVariable(nnx.Variable):
    """A variable that isn't an `nnx.Param`, so that gradients and optimizers skip it."""


class RowRun(NamedTuple):
    """Neighbouring rows that are all quantized, or all plain."""

    is_plain: bool
    start: int  # in the whole weight
    own_start: int  # among the rows of its kind
    size: int


class QuantizedWeight(ModuleWithAxes, WholeStack):
    """Stands for a parameter of this `shape` and `dtype`, and holds the arrays of a `QuantizedArray`."""

    def __init__(self, spec: QuantizedSpec, axes: tuple[Axis, ...], stack: tuple[int, ...], dtype: Any) -> None:
        *outer, rows, inputs = axes
        self.spec = spec
        self.axes = axes
        self.shape = (*stack, *map(axis_size, axes))
        self.dtype = jnp.dtype(dtype)
        plain_rows = tuple(part for index, part in enumerate(rows) if index in spec.plain_parts)
        quantized_rows = tuple(part for index, part in enumerate(rows) if index not in spec.plain_parts)
        packed, groups = _packed_axes(spec.scheme, inputs)
        types = QuantizedArray.abstract(spec.scheme, self.shape, dtype)

        def declare(name: str, *own_axes: Axis) -> Any:
            return self.declare(name, (*outer, *own_axes), getattr(types, name).dtype, stack, kind=QuantizedVariable)

        self.values = declare("values", quantized_rows, packed)
        self.scales = declare("scales", groups, quantized_rows)
        self.zeros = declare("zeros", groups, quantized_rows) if spec.scheme.has_zeros else None
        self.plain_rows = self.declare("plain_rows", (*outer, plain_rows, inputs), dtype, stack) if plain_rows else None

    @property
    def array(self) -> QuantizedArray:
        """The quantized rows, of all layers."""
        zeros = None if self.zeros is None else self.zeros[...]
        return QuantizedArray(self.values[...], self.scales[...], zeros, self.spec.scheme)

    @property
    def runs(self) -> list[RowRun]:
        runs: list[RowRun] = []
        for is_plain, parts in itertools.groupby(enumerate(self.axes[-2]), lambda one: one[0] in self.spec.plain_parts):
            start = sum(run.size for run in runs)
            own_start = sum(run.size for run in runs if run.is_plain == is_plain)
            runs.append(RowRun(is_plain, start, own_start, size=sum(part.size for _, part in parts)))
        return runs

    def join(self, quantized_outputs: jax.Array, plain_outputs: jax.Array) -> jax.Array:
        """Joins the [tokens, rows] outputs of the two kinds of rows, in the weight's order."""
        by_kind = {False: quantized_outputs, True: plain_outputs}
        parts = [by_kind[run.is_plain][:, run.own_start : run.own_start + run.size] for run in self.runs]
        return jnp.concatenate(parts, axis=1)


def _packed_axes(scheme: QuantScheme, inputs: Axis) -> tuple[Axis, Axis]:
    """Returns the input axes of the values and of the scales, in units that cut no group or run of packed values."""
    [part] = inputs
    unit_size = math.lcm(part.unit_size, scheme.group_size or 1, PACKED_RUN if scheme.bits == 4 else 1)
    if part.size % unit_size:
        unit_size = part.size
    units = part.size // unit_size
    packed = (AxisPart(part.name, units, unit_size * scheme.bits // 8),)
    if scheme.group_size is None:  # every device has a row's one scale
        return packed, axis("groups", 1)
    return packed, (AxisPart(part.name, units, scheme.num_groups(unit_size)),)


def quantize_parameters(layer: nnx.Module, specs: tuple[QuantizedSpec, ...]) -> None:
    """Gives a newly built layer empty quantized weights in place of these parameters."""
    modules = dict(named_modules(layer))
    for spec in specs:
        module_path, _, name = spec.path.rpartition(".")
        module = modules[module_path]
        axes = dict(module.weight_axes)[name]
        parameter = getattr(module, name)
        setattr(module, name, QuantizedWeight(spec, axes, parameter.shape[: -len(axes)], parameter.dtype))


def scheme_of(weight: Any) -> QuantScheme | None:
    """Returns a weight's quantization scheme, or None for a plain parameter."""
    return weight.spec.scheme if isinstance(weight, QuantizedWeight) else None
