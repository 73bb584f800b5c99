"""How 4-bit values lie in bytes. Only this module and the kernels know. It takes NumPy and JAX arrays alike.

A run of 32 inputs takes eight little-endian 16-bit words. Word i holds inputs i, 8 + i, 16 + i and 24 + i, from its
lowest bits up. Two neighbouring words are then what one thread gives a tensor core, and a shift finds each pair.
A row's last run may be any shorter multiple of 4, and likewise has one input of each of its quarters in every word.
"""

from collections.abc import Callable
from typing import Any

from .scheme import PACKED_RUN


def pack_nibbles(nibbles: Any) -> Any:
    """Packs [..., in] uint8 below 16 into [..., in / 2] uint8."""
    if nibbles.shape[-1] % 4:
        raise ValueError(f"4-bit weights need a multiple of 4 inputs, not {nibbles.shape[-1]}")
    return _by_runs(_pack_runs, nibbles, PACKED_RUN)


def unpack_nibbles(packed: Any) -> Any:
    """Unpacks [..., in / 2] uint8 into [..., in] uint8 below 16."""
    return _by_runs(_unpack_runs, packed, PACKED_RUN // 2)


def split_like_nibbles(inputs: Any) -> list[Any]:
    """Splits [rows, in] in whole runs into two of [rows, in / 2], which the low and the high nibbles multiply."""
    by_byte = inputs.reshape(len(inputs), -1, 2, 2, PACKED_RUN // 4).transpose(3, 0, 1, 4, 2)
    return list(by_byte.reshape(2, len(inputs), -1))


def _pack_runs(runs: Any) -> Any:
    quarters = runs.reshape(*runs.shape[:-1], 4, -1)
    first_bytes = quarters[..., 0, :] | (quarters[..., 1, :] << 4)
    second_bytes = quarters[..., 2, :] | (quarters[..., 3, :] << 4)
    return runs.__array_namespace__().stack([first_bytes, second_bytes], axis=-1)


def _unpack_runs(runs: Any) -> Any:
    numpy = runs.__array_namespace__()
    words = runs.reshape(*runs.shape[:-1], -1, 2).astype("uint16")
    words = words[..., 0] | (words[..., 1] << 8)
    shifts = numpy.arange(0, 16, 4, dtype="uint16").reshape(*[1] * (runs.ndim - 1), 4, 1)
    return ((words[..., None, :] >> shifts) & 15).astype("uint8")


def _by_runs(convert: Callable[[Any], Any], rows: Any, run: int) -> Any:
    """Applies `convert`, which takes [..., runs, length], to the whole runs and then to the short one."""
    *stack, size = rows.shape
    end = size - size % run
    parts = [part for part in (rows[..., :end], rows[..., end:]) if part.shape[-1]]
    converted = [convert(part.reshape(*stack, -1, min(run, part.shape[-1]))).reshape(*stack, -1) for part in parts]
    return converted[0] if len(converted) == 1 else rows.__array_namespace__().concatenate(converted, axis=-1)
