"""What Llama-3.1-8B's samplers cost, compiled for an H100."""

import pytest

from tests.support.compiling import for_absent_gpu, llama_samplers
from tests.support.gpus import needs_plugin

pytestmark = [needs_plugin, pytest.mark.oldest]

MIB = 1 << 20
NAMES = ["greedy", "random", "filtered", "adjusted_filtered"]


def compile_within_memory(wanted):
    reports = for_absent_gpu(llama_samplers, wanted)
    assert [(report["name"], report["rows"]) for report in reports] == wanted
    for report in reports:
        assert not report["sorts_vocabulary"], report
        assert report["temp_bytes"] < 16 * MIB + 2.5 * MIB * report["rows"], report
    return reports


@pytest.mark.parametrize(
    "wanted",
    [
        pytest.param([("greedy", 8), ("token_logprobs", 8), ("adjusted_filtered", 256)], id="some"),
        *(
            pytest.param([(name, rows) for name in (*NAMES, "token_logprobs")], id=str(rows), marks=pytest.mark.slow)
            for rows in (8, 64, 128, 256)
        ),
        pytest.param([("prompt_logprobs", rows) for rows in (512, 2048, 8192)], id="prompts", marks=pytest.mark.slow),
    ],
)
def test_at_most_forty_launches_in_one_graph(wanted):
    for report in compile_within_memory(wanted):
        assert report["executed_launches"] <= 40, report
        assert report["launches_outside_command_buffers"] == 0, report
        if report["name"] == "prompt_logprobs":
            assert report["temp_bytes"] < 1.1 * 8192 / 3 * 128256 * 4  # only one of three parts' logits are alive
