"""Conversions among types, and among address spaces."""

import ml_dtypes
import numpy as np

from ..memory import SHARED_WINDOW
from ..registers import TYPES
from .table import instruction


@instruction(r"cvt\.(?P<to>[su](?:8|16|32|64))\.(?P<type>[su](?:8|16|32|64))")
@instruction(r"cvt\.(?P<to>f32)\.(?P<type>bf16|f16)")
@instruction(r"cvt\.rn\.(?P<to>bf16|f16|f32)\.(?P<type>f32|[su]32)")
def convert(warpgroup, target, source, *, to, type):
    registers = warpgroup.registers
    registers.write_extended(target, registers.read(source, type).astype(TYPES[to]))


@instruction(r"cvt\.rn\.(?P<to>bf16|f16)x2\.f32")
def convert_pair(warpgroup, target, high, low, *, to):
    registers = warpgroup.registers
    halves = [registers.read(source, "f32").astype(TYPES[to]) for source in (low, high)]
    registers.write(target, np.stack(halves, axis=1).view(np.uint32)[:, 0])


@instruction(r"cvt\.rn\.satfinite\.e4m3x2\.f32")
def narrow_to_fp8(warpgroup, target, high, low):
    registers = warpgroup.registers
    halves = [registers.read(source, "f32").clip(-448, 448).astype(ml_dtypes.float8_e4m3fn) for source in (low, high)]
    registers.write(target, np.stack(halves, axis=1).view(np.uint16)[:, 0])


@instruction(r"cvt\.rn\.f16x2\.e4m3x2")
def widen_fp8(warpgroup, target, source):
    registers = warpgroup.registers
    pairs = np.ascontiguousarray(registers.read(source, "b16")).view(ml_dtypes.float8_e4m3fn)
    registers.write(target, pairs.astype(np.float16).view(np.uint32))


@instruction(r"cvt\.sat\.f32\.f32")
def saturate(warpgroup, target, source):
    registers = warpgroup.registers
    registers.write(target, np.nan_to_num(registers.read(source, "f32")).clip(0, 1))


@instruction(r"cvta(?P<leaves_generic>\.to)?\.(?P<space>global|param|shared)\.u64")
def convert_address(warpgroup, target, source, *, leaves_generic, space):
    registers = warpgroup.registers
    window = SHARED_WINDOW if space == "shared" else 0
    registers.write(target, registers.read(source, "s64") + (-window if leaves_generic else window))
