"""The recurrent kernels compile for GPUs that aren't here, and Mosaic's H100 code passes in the PTX emulator."""

import functools
import math

import jax
import numpy as np
import pytest

from jax_runner.attention.kernels.trial import HUGE_POOL
from jax_runner.attention.recurrent import work
from jax_runner.attention.recurrent.config import RecurrentBackend
from jax_runner.attention.recurrent.recurrence import run_scan
from jax_runner.attention.recurrent.reference import token_by_token
from jax_runner.attention.recurrent.samples import (
    FLOAT32_TOLERANCE,
    NO_REQUEST,
    ScanRequest,
    ScanSample,
    draw_tokens,
    scan_disagreement,
    scan_metadata,
)
from jax_runner.attention.recurrent.suite import PUBLISHED_SHAPES
from jax_runner.diagnostics.inspect.cards import COMPILING_ONLY
from jax_runner.diagnostics.inspect.compiler_report import report_on
from jax_runner.utils.isolation import isolated
from tests.ptx import emulator, faults
from tests.ptx.block import Schedule
from tests.ptx.errors import Hazard
from tests.ptx.kernel import EMULATING, REGISTERS_PER_SM
from tests.support.compiling import needs_plugin

pytestmark = needs_plugin
DELTA, MAMBA = PUBLISHED_SHAPES.values()
SERVED = {
    "Qwen3-Next": DELTA,
    "Granite": MAMBA,
    "48 value heads": DELTA._replace(num_heads=48),
    "64 value heads on 8 GPUs": DELTA._replace(num_heads=8, num_groups=2),
    "8 groups": MAMBA._replace(num_heads=128, num_groups=8),
    "delta in float32": DELTA._replace(dtype="float32"),
    "Mamba-2 in float32": MAMBA._replace(dtype="float32"),
}
TOKENS = 8192
REQS = 256
LAYERS = 2


def served_scans(gpu, name, models):
    """Two layers of the largest bucket, in a pool whose second layer starts past element 2^31."""
    for model in models:
        shape = SERVED[model]
        slots = HUGE_POOL // math.prod(shape.state_shape) + 1

        def run_layers(values, tokens, pool, metadata, shape=shape, slots=slots):
            for layer in range(LAYERS):
                tokens = tokens._replace(values=values)
                backend = RecurrentBackend(name, gpu)
                values, pool = run_scan(shape, backend, tokens, pool, metadata, layer * slots, 16)
            return values, pool

        one_token = draw_tokens(shape, 1, np.random.default_rng(0))
        tokens = jax.tree.map(lambda field: jax.ShapeDtypeStruct((TOKENS, *field.shape[1:]), field.dtype), one_token)
        pool = jax.ShapeDtypeStruct((LAYERS * slots, *shape.state_shape), "float32")
        metadata = jax.eval_shape(lambda: scan_metadata([NO_REQUEST] * REQS, REQS, TOKENS, mixed=True))
        program = jax.jit(run_layers, donate_argnames=("values", "pool"))
        report = report_on(gpu, program, tokens.values, tokens._replace(values=None), pool, metadata)
        yield {"name": model, "pool_bytes": 4 * pool.size, "values_bytes": 4 * tokens.values.size, **report.as_json()}


def emulated_decodes(mixer, with_faults):
    """Yields what is wrong under each schedule, and then with each planted fault."""
    work._MAX_BLOCKS = 4  # so that each block takes several requests
    shape = PUBLISHED_SHAPES[mixer]._replace(num_heads=2, num_groups=1)
    rows = [NO_REQUEST, (4, 1, 9, 3), (0, 1, 1, 1), NO_REQUEST, (2, 1, 0, 0)]
    sample = ScanSample.draw(shape, [ScanRequest(*row) for row in rows], len(rows), mixed=False)

    def fault_of(machine):
        try:
            found = machine.run(sample.run, RecurrentBackend(name="mosaic", gpu="h100"))
        except Hazard as hazard:
            return str(hazard)
        return scan_disagreement(found, token_by_token(sample), FLOAT32_TOLERANCE)

    for schedule in Schedule:
        machine = emulator.Emulator(schedule)
        yield schedule, [fault_of(machine)]
    [(kernel, launch)] = machine.launches
    yield "blocks per SM", REGISTERS_PER_SM // (kernel.num_registers * launch.num_threads)
    plants = {
        "load wait": functools.partial(faults.drop_waits, barrier="loaded"),
        "proxy fence": functools.partial(faults.drop, opcode="fence.proxy.async"),
        "store wait": functools.partial(faults.drop, opcode="cp.async.bulk.wait_group"),
    }
    for name, plant in plants.items() if with_faults else ():
        machines = [emulator.Emulator(Schedule.LATE, replacements={kernel.name: one}) for one in plant(kernel)]
        yield name, [fault_of(machine) for machine in machines]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "name"),
    [
        pytest.param("h100", "mosaic", marks=pytest.mark.oldest),
        pytest.param("a100", "triton", marks=pytest.mark.oldest),
        ("h100", "triton"),
        ("a6000", "triton"),
        ("b200", "triton"),
    ],
)
def test_at_a_servers_sizes_nothing_spills_and_the_pool_stays_in_place(gpu, name):
    reports = list(isolated(f"{__name__}:served_scans", gpu, name, list(SERVED), variables=COMPILING_ONLY))
    assert [report["name"] for report in reports] == list(SERVED)
    assert [(report["name"], one) for report in reports for one in report["kernels"] if one["spill_bytes"]] == []
    for report in reports:
        assert "scan_decode_kernel" in {kernel["name"] for kernel in report["kernels"]}
        assert report["blocks"].keys() == {"scan_decode_kernel", "scan_prepare_kernel", "scan_prefill_kernel"}
        assert report["command_buffers"] == 1
        assert report["launches_outside_command_buffers"] == report["loops_and_branches"] == 0
        assert report["aliased_bytes"] == report["pool_bytes"] + report["values_bytes"]
        assert report["temp_bytes"] < 0.6 * LAYERS * report["values_bytes"]


@pytest.mark.slow
def test_xla_on_a_gpu_keeps_the_pool_in_place():
    models = ["Qwen3-Next", "Granite"]
    reports = list(isolated(f"{__name__}:served_scans", "t4", "xla", models, variables=COMPILING_ONLY))
    assert [report["temp_bytes"] < report["pool_bytes"] / 8 for report in reports] == [True, True]


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("mixer", "with_faults"),
    [("gated delta", False), *(pytest.param(mixer, True, marks=pytest.mark.slow) for mixer in PUBLISHED_SHAPES)],
)
def test_mosaics_decode_is_sound_in_the_emulator(mixer, with_faults):
    found = dict(isolated(f"{__name__}:emulated_decodes", mixer, with_faults, variables=EMULATING))
    assert [found.pop(schedule) for schedule in Schedule] == [[None]] * len(Schedule)
    assert found.pop("blocks per SM") >= 3
    assert len(found) == (3 if with_faults else 0)
    assert all(messages and all(messages) for messages in found.values()), found
