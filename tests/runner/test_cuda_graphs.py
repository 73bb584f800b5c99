"""What the compiler puts in the CUDA graphs of a step on two absent GPUs, with NVLink and without."""

import functools
import re
import tempfile
from pathlib import Path

import jax
import pytest

from jax_runner.cli import main
from jax_runner.config.engine import EngineConfig
from jax_runner.diagnostics.inspect.absent_gpu import compile_for
from jax_runner.diagnostics.inspect.cards import COMPILING_ONLY
from jax_runner.diagnostics.inspect.compiler_report import count_collectives
from jax_runner.diagnostics.inspect.inspection import plan_for
from jax_runner.diagnostics.inspect.thunks import is_in_command_buffer, read_thunks
from jax_runner.models.loading.weights import abstract_model
from jax_runner.models.registry import resolve_model
from jax_runner.runner.forward import run_model
from jax_runner.runner.step.program import jitted, lay_out
from jax_runner.utils.isolation import isolated
from tests.support.gpus import needs_plugin
from tests.support.shapes import SHAPES

NUM_ALL_REDUCES = 1 + 2 * SHAPES["tiny"]["num_hidden_layers"]  # the embedding's, and two a layer


def decode_steps(gpu):
    """Yields the compiler's dumps, without `capture_collectives` and with it."""
    family, config = resolve_model(SHAPES["tiny"], "auto", on_gpu=True)
    for captures in (False, True):
        options = EngineConfig(tensor_parallel_size=2, max_num_seqs=8, capture_collectives=captures)
        plan = plan_for(gpu, abstract_model(config, family), options)
        bucket = plan.dispatcher.dispatch([1], has_prefill=False).bucket
        arguments = lay_out(run_model, plan.spec, *plan.model_arguments(bucket))
        with tempfile.TemporaryDirectory() as folder:
            program = jitted(run_model, plan.spec, bucket)
            compiled = compile_for(gpu, program, *arguments, xla_dump_to=folder, xla_dump_full_hlo_config=True)
            [thunks] = Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
            [settings] = Path(folder).glob("*.config.pbtxt")
            yield {"thunks": thunks.read_text(), "settings": settings.read_text(), "hlo": compiled.as_text()}


@functools.cache
def steps_on(gpu):
    return list(isolated(f"{__name__}:decode_steps", gpu, variables=COMPILING_ONLY))


def all_reduces(step):
    """Returns, for each, the kind of its thunk and whether a graph holds it."""
    thunks = read_thunks(step["thunks"])
    launches = [thunk for thunk in thunks if thunk.kind in ("kAllReduce", "kCollectiveKernel")]
    return [(thunk.kind, is_in_command_buffer(thunk, thunks)) for thunk in launches]


def captured_kinds(step):
    return set(re.findall(r"xla_gpu_enable_command_buffer: (\w+)", step["settings"]))


@needs_plugin
@pytest.mark.oldest
def test_without_nvlink_collectives_are_in_the_graph_only_on_request():
    default, capturing = steps_on("a6000")
    assert all_reduces(default) == [("kAllReduce", False)] * NUM_ALL_REDUCES
    assert all_reduces(capturing) == [("kAllReduce", True)] * NUM_ALL_REDUCES


@needs_plugin
@pytest.mark.oldest
def test_over_nvlink_small_all_reduces_are_kernels_that_newer_jax_keeps_in_the_graph():
    default, _ = steps_on("h100")
    assert all_reduces(default) == [("kCollectiveKernel", jax.__version_info__ >= (0, 12, 1))] * NUM_ALL_REDUCES


@needs_plugin
@pytest.mark.oldest
@pytest.mark.parametrize("gpu", ["a6000", "h100"])
def test_both_kinds_of_all_reduce_are_counted(gpu):
    for step in steps_on(gpu):
        assert count_collectives(read_thunks(step["thunks"]), step["hlo"]) == {"all-reduce": NUM_ALL_REDUCES}


@needs_plugin
@pytest.mark.oldest
@pytest.mark.parametrize("gpu", ["a6000", "h100"])
def test_capturing_collectives_makes_the_step_one_graph(gpu):
    default, capturing = steps_on(gpu)
    assert re.findall(r"^\d+: (k\w+)", capturing["thunks"], re.MULTILINE) == ["kCommandBuffer"]
    assert captured_kinds(capturing) == captured_kinds(default) | {"COLLECTIVES"}


@needs_plugin
@pytest.mark.oldest
def test_graphs_stay_on_under_a_profiler():
    for step in steps_on("h100"):
        assert "xla_enable_command_buffers_during_profiling: true" in step["settings"]


def test_the_option_reaches_the_programs(make_llm):
    assert not make_llm().engine.runner.plan.spec.captures_collectives
    assert make_llm(capture_collectives=True).engine.runner.plan.spec.captures_collectives
    with pytest.raises(TypeError, match="capture_collectives"):
        make_llm(capture_collectives="yes")


def test_the_flag_reaches_the_engine(monkeypatch, capsys):
    def refuse(**options):
        raise ValueError(f"captures: {options['capture_collectives']}")

    monkeypatch.setattr(
        "jax_runner.entrypoints.assembly.EngineConfig.from_arguments", lambda options: refuse(**options)
    )
    main(["generate", "--model", ".", "--capture-collectives", "text"])
    assert "captures: True" in capsys.readouterr().err
