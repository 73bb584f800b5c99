import dataclasses
import json

import pytest

from jax_runner.cli import main
from jax_runner.diagnostics.bench import measure as bench
from jax_runner.diagnostics.bench.workloads import WORKLOADS, Job

SMALL = ["--dtype", "float32", "--max-num-seqs", "4", "--token-buckets", "32", "--num-gpu-blocks-override", "64"]
SIZES = ["--num-requests", "3", "--input-len", "40", "--output-len", "5"]


@pytest.fixture
def command(checkpoints):
    return ["bench", "--model", str(checkpoints["llama"]), *SMALL]


def test_workloads_are_seeded_and_each_round_has_new_tokens():
    for workload in WORKLOADS.values():
        first, again, later, other = (workload.jobs(1000, *seeds) for seeds in ((0, 0), (0, 0), (0, 1), (1, 0)))
        assert first == again != other
        assert [(len(job.prompt), *job[1:]) for job in first] == [(len(job.prompt), *job[1:]) for job in later]
        assert first[0].prompt != later[0].prompt


def test_mixed_lengths_and_arrivals_have_their_stated_ranges():
    jobs = dataclasses.replace(WORKLOADS["arrivals"], num_requests=3000).jobs(1000, 0)
    assert {len(job.prompt) for job in jobs} <= set(range(16, 513))
    assert {job.output_len for job in jobs} == set(range(16, 129))
    assert jobs[-1].arrival_s == pytest.approx(3000 / 2, rel=0.05)


def test_the_figures_of_a_known_run(llm, monkeypatch):
    """By a clock that ticks one second a step."""
    start = llm.stats().num_steps
    monkeypatch.setattr(bench.time, "perf_counter", lambda: float(llm.engine.core._stats.num_steps - start))
    llm.engine.core._async_scheduling = False
    result = bench.measure(llm.engine, [Job([5] * 40, 3, 0.0), Job([6] * 4, 2, 1.0)], {"temperature": 0})
    # The steps hold 32, 8 + 4, 1 + 1 and 1 tokens, each in a bucket of 32.
    expected = {
        "num_steps": 4,
        "output_tokens_per_s": 5 / 4,
        "total_tokens_per_s": 49 / 4,
        "first_token_ms_median": 1500,
        "inter_token_ms_p99": 1000,
        "padding_share": 1 - 47 / 128,
        "prefill_padding_share": 1 - 44 / 64,
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected)


def test_json_has_every_workload(command, capsys):
    assert main([*command, *SIZES, "--request-rate", "1000", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["workloads"]
    cached = {name: result["num_cached_tokens"] for name, result in results.items()}
    assert cached == {"fixed": 0, "mixed": 0, "shared-prefix": 2 * 32, "arrivals": 0}
    assert {result["num_output_tokens"] for result in results.values()} == {15}


def test_the_table_has_a_dash_for_what_was_not_measured(command, capsys):
    assert main([*command, "--workload", "fixed", "--num-requests", "2", "--output-len", "1"]) == 0
    rows = dict(line.rsplit(maxsplit=1) for line in capsys.readouterr().out.splitlines()[3:])
    assert (rows["Input tokens"], rows["Between tokens, median ms"]) == ("256", "-")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--num-requests", "0"], "num_requests"),
        (["--request-rate", "1e-12"], "request_rate"),
        (["--input-len", "250"], "314 tokens, and max_model_len is 256"),
    ],
)
def test_a_workload_that_cannot_run_is_refused(command, capsys, flags, message):
    assert main([*command, "--workload", "fixed", *flags]) == 1
    assert message in capsys.readouterr().err
