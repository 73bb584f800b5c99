"""The outputs of a request with several completions, on the runner in plain Python."""

import copy

import numpy as np
import pytest

from jax_runner import SamplingParams
from jax_runner.engine.client import stream
from jax_runner.engine.params import RequestOutputKind
from jax_runner.engine.records import LogprobsArrays
from tests.engine.fake_device import FakeEngine, FakeReplica
from tests.engine.test_limits import count_lines

STREAMED_KINDS = [RequestOutputKind.CUMULATIVE, RequestOutputKind.DELTA]


def start(fake, kind, prompt, **params):
    groups = fake.engine._input_processor.process(prompt, SamplingParams(ignore_eos=True, **params))
    return groups[0], stream(fake.core, groups, kind)


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_the_cost_is_linear_in_n(kind):
    def cost(n):
        _, results = start(FakeEngine(), kind, [1], n=n, max_tokens=2)
        return count_lines(lambda: list(results))

    assert cost(400) < 10.5 * cost(40)


def test_each_step_has_every_completion_and_kept_ones_stay_as_they_were():
    fake = FakeEngine()
    group, results = start(fake, RequestOutputKind.CUMULATIVE, [1], n=10, max_tokens=3)
    kept = []
    expected = []
    for result in results:
        kept.append(result)
        completions = [request.completion for request in group.requests]
        expected.append([(index, copy.copy(one.token_ids), one.finish_reason) for index, one in enumerate(completions)])
    assert [[(one.index, one.token_ids, one.finish_reason) for one in result.outputs] for result in kept] == expected
    assert [result.finished for result in kept] == [False] * (len(kept) - 1) + [True]


@pytest.fixture
def scoring_replicas(monkeypatch):
    """Two replicas, whose steps of 32 tokens score prompts."""
    execute = FakeReplica.execute
    scores = LogprobsArrays(np.zeros(32), np.ones(32), np.zeros((32, 0)), np.zeros((32, 0)))
    monkeypatch.setattr(FakeReplica, "execute", lambda *given: execute(*given)._replace(prompt_logprobs=scores))
    return FakeEngine(pages=64, budget=32, replicas=2)


@pytest.mark.parametrize("kind", STREAMED_KINDS)
def test_a_sibling_that_is_ahead_waits_for_the_prompts_logprobs(scoring_replicas, kind):
    for _ in range(2):  # the second time, the siblings find the prompt in the cache
        _, results = start(scoring_replicas, kind, [1, 2] * 50, n=4, max_tokens=3, prompt_logprobs=0)
        results = list(results)
        lengths = [len(result.prompt_logprobs or ()) for result in results]
        assert lengths == [100] + [0 if kind is RequestOutputKind.DELTA else 100] * (len(results) - 1)
        counted = results if kind is RequestOutputKind.DELTA else results[-1:]
        assert sum(len(output.token_ids) for result in counted for output in result.outputs) == 4 * 3


@pytest.mark.parametrize("kind", STREAMED_KINDS)
def test_siblings_do_not_wait_for_a_prompt_whose_scoring_failed(scoring_replicas, kind):
    group, _ = start(scoring_replicas, kind, [1, 2], n=2, prompt_logprobs=0)
    take = group.delta if kind is RequestOutputKind.DELTA else group.output
    first, second = group.requests
    second.notify()
    second.completion.add(3, None, 0)
    assert take().outputs == []
    first.completion.fail("broken")
    first.notify()
    assert [(output.token_ids, output.finish_reason) for output in take().outputs] == [([], "error"), ([3], None)]
