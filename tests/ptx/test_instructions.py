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


def run(body, num_blocks=1, extra_launch_code="", shared_bytes=0, start=0):
    sizes = ", ".join(f"i32 {size}" for size in (num_blocks, 1, 1, 0, 0, 0, 128, 1, 1, shared_bytes, 0))
    launch_code = LAUNCH_CODE.format(sizes=sizes, extra=extra_launch_code)
    results = np.full(128, start, np.int32)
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
        ("max.NaN.f32 %r2, 0f3F800000, 0f40000000, 0f40400000;", [0x40400000] * 128),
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


# %r3 is the address of a thread's 16 bytes of shared memory, and %r4 that of a thread in the next warp.
OWN_AND_OTHER = "mad.lo.u32 %r3, %r1, 16, 1024; xor.b32 %r5, %r1, 32; mad.lo.u32 %r4, %r5, 16, 1024;"
COPY = "and.b64 %rd3, %rd2, -16; cp.async.cg.shared.global [%r3], [%rd3], 16, {size}; cp.async.commit_group;"


@pytest.mark.parametrize(("size", "expected"), [(16, 3 * ((THREADS ^ 32) // 4 * 4 + 1)), (4, 0), (0, 0)])
def test_a_copy_brings_16_bytes_or_zeros(size, expected):
    body = f"{OWN_AND_OTHER} {COPY.format(size=size)} cp.async.wait_group 0; bar.sync 0; ld.shared.b32 %r2, [%r4+4];"
    np.testing.assert_array_equal(run(body, shared_bytes=2048, start=3 * THREADS), expected)


@pytest.mark.parametrize(
    ("body", "hazard"),
    [
        (f"{COPY} ld.shared.b32 %r2, [%r3];", "a read of shared memory that a copy is still filling"),
        (f"{COPY} cp.async.wait_group 1; ld.shared.b32 %r2, [%r3];", "a copy is still filling"),
        (f"{COPY} cp.async.wait_group 0; ld.shared.b32 %r2, [%r4];", "a warp reads what another wrote"),
        (f"{COPY} bar.sync 0; cp.async.wait_group 0; ld.shared.b32 %r2, [%r4];", "a warp reads what another wrote"),
        (f"ld.shared.b32 %r2, [%r4]; {COPY}", "a warp overwrites what another used"),
        ("st.shared.b32 [%r3], %r1; st.shared.b32 [%r4], %r1;", "a warp overwrites what another used"),
        ("st.shared.b32 [%r3], %r1; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%r2}}, [%r4];", "what another wrote"),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%r2}}, [%r3+8];", "a misaligned access"),
        ("cp.async.cg.shared.global [%r3], [%rd2], 16, 16;", "a misaligned access"),
        (COPY, "an exit while a copy is still filling"),
    ],
)
def test_hazards_of_copies_and_among_warps(body, hazard):
    with pytest.raises(Hazard, match=hazard):
        run(OWN_AND_OTHER + body.format(size=16), shared_bytes=2048)


@pytest.mark.parametrize("element", range(4))
@pytest.mark.parametrize("transposes", [False, True])
def test_a_product_of_matrices_from_shared_memory(element, transposes):
    """Shared memory holds one [16, 16] matrix, whose first 8 rows or columns are the right operand too."""
    matrix = np.random.default_rng(0).integers(-9, 9, (16, 16)).astype(np.float16)
    modifier, right_rows = (".trans", "%r5") if transposes else ("", "%r6")
    # Lane l names row l % 16 from column l // 16 * 8. Or, for a right operand's rows, row l % 8 from column l // 8 * 8.
    body = f"""
        mad.lo.u32 %r3, %r1, 4, 1024; ld.global.b32 %r2, [%rd2]; st.shared.b32 [%r3], %r2; bar.sync 0;
        and.b32 %r3, %r1, 15; and.b32 %r4, %r1, 16; mad.lo.u32 %r5, %r3, 32, %r4;
        and.b32 %r3, %r1, 7; bfe.u32 %r4, %r1, 3, 1; shl.b32 %r4, %r4, 4; mad.lo.u32 %r6, %r3, 32, %r4;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{%a0, %a1, %a2, %a3}}, [%r5+1024];
        ldmatrix.sync.aligned.m8n8.x2{modifier}.shared.b16 {{%b0, %b1}}, [{right_rows}+1024];
        mov.b32 %one, 0f3F800000;
        mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
            {{%d0, %d1, %d2, %d3}}, {{%a0, %a1, %a2, %a3}}, {{%b0, %b1}}, {{%one, %one, %one, %one}};
        mov.b32 %r2, %d{element};
    """
    found = run(body, shared_bytes=512, start=matrix.view(np.int32).ravel()).view(np.float32)
    expected = matrix @ (matrix[:, :8] if transposes else matrix[:8].T) + 1
    lanes = THREADS % 32
    np.testing.assert_array_equal(found, expected[lanes // 4 + 8 * (element // 2), 2 * (lanes % 4) + element % 2])
