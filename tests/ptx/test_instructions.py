"""The emulator on a few lines of PTX. The tests of each kernel run real ones, and plant faults in them."""

import random

import numpy as np
import pytest

from tests.ptx.block import Schedule
from tests.ptx.errors import Hazard, Unsupported
from tests.ptx.kernel import Kernel
from tests.ptx.parsing import parse

# Each thread runs the body with its index in %r1, and stores %r2.
PTX = """
.visible .entry test(.param .u64 test_param_0)
{{
    .reg .b32 %r<9>;
    .reg .b64 %rd<9>;
    mov.u32 %r1, %tid.x;
    ld.param.b64 %rd1, [test_param_0];
    mad.wide.u32 %rd2, %r1, 4, %rd1;
    {body}
    st.global.b32 [%rd2], %r2;
    ret;
}}
"""
LAUNCH_CODE = """
define void @test_mosaic_gpu(ptr %0, ptr %1) {{
  %3 = alloca [1 x i64], align 8
  store ptr %1, ptr %3, align 8
  {extra}call void @mosaic_gpu_build_kernel_spec(ptr %0, {sizes}, i32 1, ptr %3, ptr %0)
}}
"""
THREADS = np.arange(128)


def run(body, num_blocks=1, extra_launch_code=""):
    sizes = ", ".join(f"i32 {size}" for size in (num_blocks, 1, 1, 0, 0, 0, 128, 1, 1, 0, 0))
    launch_code = LAUNCH_CODE.format(sizes=sizes, extra=extra_launch_code)
    results = np.zeros(128, np.int32)
    Kernel("test", parse(PTX.format(body=body)), launch_code, 32).run([results], Schedule.LATE, random.Random(0))
    return results


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("sub.s32 %r3, %r1, 64; rem.s32 %r2, %r3, 5;", [int(np.copysign(abs(n) % 5, n)) for n in THREADS - 64]),
        ("shr.s32 %r2, -256, %r1;", [-256 >> int(n) for n in THREADS]),
        ("shr.u32 %r2, 0x40000000, %r1;", [2**30 >> int(n) for n in THREADS]),
        ("mul.hi.s32 %r2, %r1, -2000000000;", THREADS * -2000000000 >> 32),
        ("bfe.u32 %r2, %r1, 2, 3;", THREADS // 4 % 8),
        ("bfe.s32 %r2, %r1, 2, 3;", (THREADS // 4 + 4) % 8 - 4),
        ("shfl.sync.bfly.b32 %r2, %r1, 2, 31, -1;", THREADS ^ 2),
        ("shfl.sync.idx.b32 %r2, %r1, 3, 31, -1;", THREADS // 32 * 32 + 3),
        ("cvt.rn.bf16x2.f32 %r2, 0f3F808000, 0f3F818000;", [0x3F803F82] * 128),  # ties go to even
        ("lop3.b32 %r2, %r1, 0x0F, 0x48, 0x6A;", THREADS & 0x0F ^ 0x48),
        ("sub.bf16x2 %r2, 0x430F4300, 0x43084308;", [0x40E0C100] * 128),  # 143 and 128, less 136
        ("mul.bf16x2 %r2, 0x004001C0, 0x7E807E80;", [0x3F0040C0] * 128),  # a subnormal is kept
        ("mul.rn.f16x2 %r2, 0x3C013E00, 0x3E003C03;", [0x3E023E04] * 128),  # ties go to even
        ("setp.ne.f32 %p1, 0f7FC00000, 0f00000000; selp.b32 %r2, 1, 0, %p1;", [0] * 128),
        ("setp.neu.f32 %p1, 0f7FC00000, 0f00000000; selp.b32 %r2, 1, 0, %p1;", [1] * 128),
    ],
)
def test_arithmetic(body, expected):
    np.testing.assert_array_equal(run(body), expected)


def test_threads_part_at_a_branch_and_meet_again():
    sum_to_own_index = """
        mov.b32 %r2, 0;
    LOOP:
        setp.eq.s32 %p1, %r1, 0;
        @%p1 bra END;
        add.s32 %r2, %r2, %r1;
        sub.s32 %r1, %r1, 1;
        bra.uni LOOP;
    END:
        bar.sync 0;
    """
    np.testing.assert_array_equal(run(sum_to_own_index), THREADS.cumsum())


@pytest.mark.parametrize("opcode", ["popc.b32", "add.sat.s32", "ld.global.nc.b32"])
def test_an_unknown_instruction_or_modifier_is_an_error_even_if_it_never_runs(opcode):
    with pytest.raises(Unsupported, match=opcode):
        run(f"bra END; {opcode} %r2, %r1, 1; END:")


def test_unknown_launch_code_is_an_error():
    with pytest.raises(Unsupported, match="shl i64"):
        run("", extra_launch_code="%4 = shl i64 1, 2\n")


@pytest.mark.parametrize(
    ("body", "num_blocks", "hazard"),
    [
        ("ld.global.b32 %r2, [%rd2+4];", 1, "a global access out of bounds"),
        ("ld.global.b32 %r2, [%rd1+2];", 1, "a misaligned access"),
        ("mov.b32 %r3, 1024; ld.shared.b32 %r2, [%r3];", 1, "a shared access out of bounds"),
        ("", 2, "two blocks write the same bytes"),
        ("ld.global.b32 %r2, [%rd2];", 2, "a block reads what another writes"),
    ],
)
def test_hazards_of_plain_accesses(body, num_blocks, hazard):
    with pytest.raises(Hazard, match=hazard):
        run(body, num_blocks)
