import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jax_runner import SamplingParams
from tests import reference
from tests.support import tiny

ROOT = Path(__file__).parents[2]
TOLERANCE = 2e-3


def greedy(**settings):
    return SamplingParams(**{"temperature": 0, "max_tokens": tiny.NEW_TOKENS, "ignore_eos": True, **settings})


def as_prompt(case):
    return {"prompt_token_ids": case["prompt"]}


def generate(llm, prompts, params=None):
    """The completions alone."""
    return [result.outputs[0] for result in llm.generate(prompts, params or greedy(), use_tqdm=False)]


def assert_matches(llm, cases, prompt_logprobs=False, loras=None):
    """Generates for all the reference cases at once, compares, and returns the results."""
    params = greedy(max_tokens=len(cases[0]["tokens"]), logprobs=2, prompt_logprobs=0 if prompt_logprobs else None)
    results = llm.generate([as_prompt(case) for case in cases], params, use_tqdm=False, lora_request=loras)
    for case, result in zip(cases, results, strict=True):
        [output] = result.outputs
        assert output.token_ids == case["tokens"]
        by_rank = [{entry.rank: entry.logprob for entry in step.values()} for step in output.logprobs]
        np.testing.assert_allclose([step[1] for step in by_rank], case["logprobs"], rtol=0, atol=TOLERANCE)
        np.testing.assert_allclose([step[2] for step in by_rank], case["second_logprobs"], rtol=0, atol=TOLERANCE)
        if prompt_logprobs:
            np.testing.assert_allclose(prompt_scores(result), case["prompt_logprobs"], rtol=0, atol=TOLERANCE)
    assert_idle(llm)
    return results


def prompt_scores(result):
    assert result.prompt_logprobs[0] is None
    pairs = zip(result.prompt_logprobs[1:], result.prompt_token_ids[1:], strict=True)
    return [entry[token].logprob for entry, token in pairs]


def assert_idle(llm):
    stats = llm.stats()
    assert stats.num_free_blocks == stats.num_blocks


def run_python(*arguments, cwd=ROOT, check=True, timeout=None, **variables):
    """Runs a fresh interpreter. A variable that is None is unset."""
    merged = {**os.environ, "PYTHONPATH": ROOT, **variables}
    environment = {name: str(value) for name, value in merged.items() if value is not None}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, check=False, timeout=timeout
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def require_backend(name, device):
    from jax_runner.attention import AttentionConfig
    from jax_runner.attention.kernels.backends import compute_capability
    from jax_runner.attention.paged.selection import ATTENTION

    config = AttentionConfig(num_heads=1, num_kv_heads=1, head_dim=64)
    if reason := ATTENTION.unsupported_reason(config, name, compute_capability(device)):
        pytest.skip(f"{name} {reason}")


def assert_adapters_match(llm, adapters, names):
    """Runs the same prompts under each in one batch. A name that is no adapter's stands for the base model."""
    by_name = [reference.load(name) if name in adapters else reference.load(name)[2::2] for name in names]
    cases = [case for alike in zip(*by_name, strict=True) for case in alike]
    loras = [adapters.get(name) for name in names] * len(by_name[0])
    assert_matches(llm, cases, prompt_logprobs=True, loras=loras)
    return assert_matches(llm, cases, loras=loras)


def mostly_slow(values, quick):
    """Parameters, of which `make test` runs only those in `quick`."""
    values = list(values)
    assert all(value in values for value in quick)
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]


def pairwise(firsts, seconds, quick):
    """All pairs, for two parameters. `make test` runs only those in `quick`."""
    pairs = list(itertools.product(firsts, seconds))
    assert all(pair in pairs for pair in quick)
    return [pytest.param(*pair, marks=[] if pair in quick else pytest.mark.slow) for pair in pairs]
