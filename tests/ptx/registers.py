"""A warpgroup's registers. Each is an array of 128 threads' bits, and an instruction says which type they have."""

import functools
import string

import ml_dtypes
import numpy as np

from .errors import require

NUM_THREADS = 128
THREADS = np.arange(NUM_THREADS)
LANES = THREADS % 32
WARPS = THREADS // 32

TYPES = {
    "pred": np.dtype(bool),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
    **{f"{letter}{8 * size}": np.dtype(f"u{size}") for letter in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
}
# LLVM leaves a register unwritten where its value doesn't matter. This is NaN, and no address.
_UNWRITTEN = np.full(NUM_THREADS, 2**64 - 1, np.uint64)


@functools.cache
def constant(bits, type_name):
    dtype = TYPES[type_name]
    if type_name == "pred":
        return np.full(NUM_THREADS, bits != 0)
    return np.full(NUM_THREADS, bits % 256**dtype.itemsize, f"u{dtype.itemsize}").view(dtype)


class Registers:
    def __init__(self, register_bytes, preset):
        """`preset` has the values of special registers and symbols."""
        self._register_bytes = register_bytes
        self._values = {name: np.full(NUM_THREADS, value, np.uint64) for name, value in preset.items()}
        self.active = None  # [128] the threads that run this instruction; None: all
        self.accumulating = {}  # by register, the last group of wgmmas that wrote it

    def read(self, operand, type_name):
        group = self.accumulating.get(operand)
        require(group is None or group.is_finished, "an accumulator is used before its wgmma was awaited")
        return self.peek(operand, type_name)

    def peek(self, operand, type_name):
        """Reads like `read`, but lets a running wgmma's accumulator be passed on."""
        if isinstance(operand, int):
            return constant(operand, type_name)
        if operand[0] == "!":
            return ~self.peek(operand[1:], type_name)
        dtype = TYPES[type_name]
        bits = self._values.get(operand, _UNWRITTEN)
        if bits.itemsize != dtype.itemsize:
            bits = bits.astype(f"u{dtype.itemsize}")
        return bits.view(dtype)

    def write(self, name, values):
        if self.active is not None:
            old = self.peek(name, f"b{8 * values.itemsize}")
            values = np.where(self.active, values.view(old.dtype), old)
        self._values[name] = values.view(f"u{values.itemsize}")
        self.accumulating.pop(name, None)

    def write_extended(self, name, values):
        """Loads and conversions may have a wider register than their type, and extend the value by its sign."""
        size = self._register_bytes.get(name.rstrip(string.digits), values.itemsize)
        if size > values.itemsize:
            values = values.astype(f"{values.dtype.kind}{size}")
        self.write(name, values)

    def address(self, operand):
        """Returns [128] int64 addresses. A 32-bit address wraps around."""
        if self._values.get(operand.base, _UNWRITTEN).itemsize == 4:
            return (self.read(operand.base, "u32").astype(np.int64) + operand.offset) % 2**32
        return self.read(operand.base, "s64") + operand.offset

    def of_active(self, values):
        return values if self.active is None else values[self.active]

    def uniform(self, values):
        """Returns the integer that all active threads have."""
        values = self.of_active(values)
        require((values == values[0]).all(), "threads disagree on an operand that they must share")
        return int(values[0])
