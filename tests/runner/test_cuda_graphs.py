"""What the compiler puts in the CUDA graphs of a step on two absent H100s."""

import re
import tempfile
from pathlib import Path

import pytest

from jax_runner.cli import main
from jax_runner.config import EngineConfig
from jax_runner.diagnostics.absent_gpu import compile_for
from jax_runner.diagnostics.cards import COMPILING_ONLY
from jax_runner.diagnostics.inspection import plan_for
from jax_runner.diagnostics.shapes import SHAPES
from jax_runner.isolation import isolated
from jax_runner.models.loading.weights import abstract_model
from jax_runner.models.registry import resolve_model
from jax_runner.runner.step.forward import run_model
from jax_runner.runner.step.program import jitted, lay_out
from tests.compiling import needs_plugin

NUM_ALL_REDUCES = 1 + 2 * SHAPES["tiny"]["num_hidden_layers"]  # the embedding's, and two a layer


def decode_steps():
    """Yields the compiler's dumps, without `capture_collectives` and with it."""
    family, config = resolve_model(SHAPES["tiny"], "auto", on_gpu=True)
    for captures in (False, True):
        options = EngineConfig(tensor_parallel_size=2, max_num_seqs=8, capture_collectives=captures)
        plan = plan_for("h100", abstract_model(config, family), options)
        bucket = plan.dispatcher.dispatch([1], has_prefill=False).bucket
        arguments = lay_out(run_model, plan.spec, *plan.model_arguments(bucket))
        with tempfile.TemporaryDirectory() as folder:
            program = jitted(run_model, plan.spec, bucket)
            compile_for("h100", program, *arguments, xla_dump_to=folder, xla_dump_full_hlo_config=True)
            [thunks] = Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
            [settings] = Path(folder).glob("*.config.pbtxt")
            yield {"thunks": thunks.read_text(), "settings": settings.read_text()}


@pytest.fixture(scope="module")
def steps():
    return list(isolated(f"{__name__}:decode_steps", variables=COMPILING_ONLY))


def all_reduces(step):
    """For each, the kind of the outermost thunk that holds it."""
    holders = []
    for indent, kind in re.findall(r"^( *)\d+: (k\w+)", step["thunks"], re.MULTILINE):
        if not indent:
            outermost = kind
        if kind.startswith("kAllReduce") and not kind.endswith("Done"):
            holders.append(outermost)
    return holders


def captured_kinds(step):
    return set(re.findall(r"xla_gpu_enable_command_buffer: (\w+)", step["settings"]))


@needs_plugin
@pytest.mark.oldest
def test_collectives_are_in_the_graph_only_on_request(steps):
    default, capturing = steps
    assert len(all_reduces(default)) == NUM_ALL_REDUCES
    assert "kCommandBuffer" not in all_reduces(default)
    assert all_reduces(capturing) == ["kCommandBuffer"] * NUM_ALL_REDUCES


@needs_plugin
@pytest.mark.oldest
def test_capturing_collectives_takes_nothing_out_of_the_graph(steps):
    default, capturing = steps
    assert re.findall(r"^\d+: (k\w+)", capturing["thunks"], re.MULTILINE) == ["kCommandBuffer"]
    assert captured_kinds(capturing) == captured_kinds(default) | {"COLLECTIVES"}


@needs_plugin
@pytest.mark.oldest
def test_graphs_stay_on_under_a_profiler(steps):
    for step in steps:
        assert "xla_enable_command_buffers_during_profiling: true" in step["settings"]


def test_the_option_reaches_the_programs(make_llm):
    assert not make_llm()._runner.plan.spec.captures_collectives
    assert make_llm(capture_collectives=True)._runner.plan.spec.captures_collectives
    with pytest.raises(TypeError, match="capture_collectives"):
        make_llm(capture_collectives="yes")


def test_the_flag_reaches_the_engine(monkeypatch, capsys):
    def refuse(**options):
        raise ValueError(f"captures: {options['capture_collectives']}")

    monkeypatch.setattr("jax_runner.assembly.EngineConfig.from_arguments", lambda options: refuse(**options))
    main(["generate", "--model", ".", "--capture-collectives", "text"])
    assert "captures: True" in capsys.readouterr().err
