import concurrent.futures
import random

import pytest

from jax_runner.engine.outputs.completion import Completion
from tests import reference
from tests.engine.scheduler.test_scheduler import interrupt_at_line
from tests.support.helpers import assert_idle, assert_matches, generate, greedy, mostly_slow

CASES = reference.load("llama")


def test_deltas_add_up_to_the_results(llm):
    prompts = ["東京", "b", CASES[8]["prompt"]]
    params = greedy(temperature=1, seed=1, n=2, logprobs=1, prompt_logprobs=0, stop=["e", "zz"])
    deltas = list(llm.stream(prompts, params))
    for request_id, result in zip("012", llm.generate(prompts, params), strict=True):
        own = [delta for delta in deltas if delta.request_id == request_id]
        assert [delta.finished for delta in own] == [False] * (len(own) - 1) + [True]
        assert [len(delta.prompt_logprobs or ()) for delta in own] == [len(result.prompt_token_ids)] + [0] * (
            len(own) - 1
        )
        for output in result.outputs:
            parts = [part for delta in own for part in delta.outputs if part.index == output.index]
            assert "".join(part.text for part in parts) == output.text
            assert [(part.token_ids, len(part.logprobs)) for part in parts] == [([t], 1) for t in output.token_ids]
            assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [output.finish_reason]
            assert parts[-1].cumulative_logprob == pytest.approx(output.cumulative_logprob, abs=1e-3)


@pytest.mark.parametrize("how", ["close", "drop"])
@pytest.mark.parametrize("taken", [0, 3])
def test_closing_a_stream_aborts_its_requests(llm, how, taken):
    stream = llm.stream(["a"] * 6, greedy())
    for _ in range(taken):
        next(stream)
    if how == "close":
        stream.close()
    else:
        del stream
    assert_idle(llm)
    steps = llm.stats().num_steps
    llm.llm_engine.step()
    assert llm.stats().num_steps == steps


def test_a_stream_that_is_collected_in_the_middle_of_a_step(llm, monkeypatch):
    stream, add = llm.stream(["a"] * 2, greedy(max_tokens=200)), Completion.add
    next(stream)
    monkeypatch.setattr(Completion, "add", lambda *arguments: (add(*arguments), stream.close()))
    assert_matches(llm, CASES)


def test_bad_input_is_refused_by_the_call_itself(llm):
    with pytest.raises(ValueError, match="prompt 1 is empty"):
        llm.stream(["a", ""])


def test_a_paused_stream_misses_nothing(llm):
    stream = llm.stream(CASES[1]["prompt"], greedy())
    first = next(stream)
    generate(llm, "other", greedy(max_tokens=40))
    assert [token for delta in (first, *stream) for token in delta.outputs[0].token_ids] == CASES[1]["tokens"]


def test_every_kind_of_call_from_several_threads(llm):
    def work(index):
        case = CASES[index % len(CASES)]
        if index % 7 == 0:
            llm.update_weights(llm.model)
        if index % 3 == 0:
            return list(llm.logprobs([case["prompt"]])[0]) == pytest.approx(case["prompt_logprobs"], abs=2e-3)
        results = (llm.stream if index % 3 == 1 else llm.generate)(case["prompt"], greedy())
        return [token for result in results for token in result.outputs[0].token_ids] == case["tokens"]

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(60)))
    assert_idle(llm)


@pytest.mark.parametrize("num_requests", mostly_slow([1000, 5000], quick=[1000]))
def test_a_soak_with_aborts_interrupts_and_a_tight_pool(make_llm, num_requests):
    llm, cases, rng = make_llm("phi3", num_gpu_blocks_override=10), reference.load("phi3"), random.Random(0)
    engine, expected, finished, interrupts = llm.llm_engine, {}, 0, 0
    for index in range(num_requests):
        case, count = rng.choice(cases[:-1]), rng.choice([1, 2, 3, 5, 20])
        engine.add_request(str(index), case["prompt"], greedy(max_tokens=count))
        expected[str(index)] = case["tokens"][:count]
        if rng.random() < 0.1:
            engine.abort_request(aborted := rng.choice(list(expected)))
            del expected[aborted]
        if rng.random() < 0.02:
            interrupts += interrupt_at_line(rng.randrange(1500), lambda: generate(llm, "cell", greedy(max_tokens=9)))
        while len(expected) > (6 if index < num_requests - 1 else 0):
            for result in engine.step():
                if result.finished:
                    assert result.outputs[0].token_ids == expected.pop(result.request_id)
                    finished += 1
    assert finished > 0.8 * num_requests and interrupts > num_requests / 100
    assert llm.stats().num_preemptions > num_requests / 100
    assert not engine.has_unfinished_requests()
    assert_idle(llm)


@pytest.mark.slow
def test_two_replicas_stream_all_of_a_cached_prompts_logprobs(make_llm, device):
    if len(device.client.devices()) < 2:
        pytest.skip("needs 2 devices")
    llm = make_llm(data_parallel_size=2)
    params = greedy(temperature=1, n=4, max_tokens=3, prompt_logprobs=0)
    for _ in range(2):
        deltas = list(llm.stream(list(range(100)), params))
        assert [len(delta.prompt_logprobs) for delta in deltas if delta.prompt_logprobs] == [100]
