"""Turns a tensor into what is written to the model's arrays, where it or the weight that it fills is quantized."""

from collections.abc import Iterator
from typing import Any

import jax

from ...compilation.stored_jit import stored_jit
from ..layers.quantized import QuantizedWeight, RowRun
from ..model import named_weights
from ..quantization.array import QuantizedArray, dequantize
from ..quantization.quantize import quantize_fp8
from .layout import Tensor, arrange
from .slices import WeightSlice

_arrange = stored_jit(static=["transposed", "interleaved"])(arrange)
_dequantize = stored_jit()(dequantize)


def writes_for(
    weight: Any, weight_slice: WeightSlice, tensor: Tensor | QuantizedArray, device: jax.Device
) -> Iterator[tuple[WeightSlice, Tensor]]:
    """Yields what to write for one tensor, with a slice of each array that it fills. A quantized weight has several."""
    is_quantized = isinstance(weight, QuantizedWeight)
    if isinstance(tensor, QuantizedArray):
        source: Any = tensor
    elif is_quantized:
        source = tensor if isinstance(tensor, jax.Array) else jax.device_put(tensor, device)
        if weight_slice.transposed or weight_slice.interleaved:
            source = _arrange(source, weight_slice.transposed, weight_slice.interleaved)
    else:
        yield weight_slice, tensor
        return
    weight_slice = weight_slice.in_model_order()
    if not is_quantized:
        yield weight_slice, _dequantize(source)
        return
    for run in runs_in(weight, weight_slice):
        rows = _rows_of(source, run.start - weight_slice.start[-2], run.size)
        if run.is_plain:
            arrays = [_dequantize(rows) if isinstance(rows, QuantizedArray) else rows]
        else:
            quantized = rows if isinstance(rows, QuantizedArray) else quantize_fp8(rows, weight.spec.scheme)
            arrays = jax.tree.leaves(quantized)
        yield from zip(_slices_of_run(weight, weight_slice, run), arrays, strict=True)


def written_slices(weight: Any, weight_slice: WeightSlice) -> list[WeightSlice]:
    """Returns the slices that `writes_for` would yield for a plain tensor."""
    if not isinstance(weight, QuantizedWeight):
        return [weight_slice]
    weight_slice = weight_slice.in_model_order()
    return [one for run in runs_in(weight, weight_slice) for one in _slices_of_run(weight, weight_slice, run)]


def runs_in(weight: QuantizedWeight, weight_slice: WeightSlice) -> Iterator[RowRun]:
    """Yields the weight's runs of quantized rows and of plain ones, cut to the slice's rows."""
    for run in weight.runs:
        start = max(run.start, weight_slice.start[-2])
        end = min(run.start + run.size, weight_slice.start[-2] + weight_slice.shape[-2])
        if start < end:
            yield RowRun(run.is_plain, start, run.own_start + start - run.start, end - start)


def _rows_of(source: Any, start: int, size: int) -> Any:
    if size == source.shape[-2]:
        return source
    assert not isinstance(source, QuantizedArray), "a stored matrix has one scheme"
    return _slice_rows(source, start, size)


@stored_jit(static=["start", "size"])
def _slice_rows(source: jax.Array, start: int, size: int) -> jax.Array:
    return source[..., start : start + size, :]


def _slices_of_run(weight: QuantizedWeight, weight_slice: WeightSlice, run: RowRun) -> Iterator[WeightSlice]:
    """Yields the slice that a run of rows has in each array, in the order of a `QuantizedArray`'s leaves."""
    arrays = named_weights(weight)
    for name in ("plain_rows",) if run.is_plain else ("values", "scales", "zeros"):
        if name not in arrays:
            continue
        shape = run.size, arrays[name].shape[-1]
        start = run.own_start, 0
        if name in ("scales", "zeros"):
            shape = arrays[name].shape[-2], run.size
            start = 0, run.own_start
        yield weight_slice._replace(
            shape=(*weight_slice.shape[:-2], *shape),
            path=f"{weight_slice.path}.{name}",
            leaf=weight_slice.leaf + list(arrays).index(name),
            start=(*weight_slice.start[:-2], *start),
        )
