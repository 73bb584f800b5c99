"""What a notebook shows: reprs, HTML, the step log and profiles."""

import gzip
import html

import pytest

from jax_runner import SamplingParams
from tests import reference
from tests.support.helpers import generate, greedy

HOSTILE = '<img src=x onerror="alert(1)"> & '


def test_reprs_are_short_and_html_is_escaped(llm):
    [result] = llm.generate(HOSTILE * 5, greedy(n=9, temperature=1, max_tokens=50, logprobs=5, prompt_logprobs=5))
    result.outputs[0].text = HOSTILE
    for shown in (llm, llm.stats(), result, result.outputs[0]):
        assert len(repr(shown)) < 600 and repr(shown).startswith(type(shown).__name__)
    assert "7 more" in repr(result) and "50 tokens" in repr(result)
    for view, count in ((result._repr_html_(), 6), (result.outputs[0]._repr_html_(), 1)):
        assert "<img" not in view and view.count(html.escape(HOSTILE)) == count
    assert ">num_free_blocks</th>" in llm.stats()._repr_html_()
    assert repr(SamplingParams(top_k=3, stop="a")) == "SamplingParams(top_k=3, stop=['a'])"


def test_the_step_log_adds_up_to_the_stats(make_llm):
    llm = make_llm(num_gpu_blocks_override=10)
    with llm.log_steps() as steps:
        generate(llm, [case["prompt"] for case in reference.load("llama")], greedy(max_tokens=40))
    stats = llm.stats()
    generate(llm, "not logged")
    assert len(steps) == stats.num_steps and stats.num_preemptions > 0
    for name in ("num_actual_tokens", "num_input_tokens", "num_preemptions"):
        assert sum(getattr(step, name) for step in steps) == getattr(stats, name)
    assert [(step.kind, step.num_prefill_rows, step.num_decode_rows) for step in steps[:3]] == [
        ("mixed", 4, 0),
        ("mixed", 1, 3),
        ("decode", 0, 4),
    ]
    assert (steps[-1].num_actual_tokens, steps[-1].num_attn_tokens, steps[-1].num_input_tokens) == (1, 4, 32)


def test_a_profile_names_the_hosts_phases(llm, make_llm, tmp_path):
    generate(llm, "compiles")
    with pytest.raises(RuntimeError, match="start_profile"):
        llm.stop_profile()
    llm.start_profile(tmp_path)
    generate(llm, "a", greedy(max_tokens=3))
    [trace] = make_llm().stop_profile().rglob("perfetto_trace.json.gz")
    for phase in ("schedule", "launch", "wait", "read"):
        assert f"jax_runner.{phase}".encode() in gzip.decompress(trace.read_bytes())
