"""Grammars whose masks are slow, beside other callers' requests."""

import asyncio
import contextlib
import itertools
import string
import sys
import threading
import time

import pytest

from jax_runner import AsyncLLM
from tests.engine.structured_output.test_grammars import CASES, CHECKS, structured
from tests.models.lora.test_adapters import LORA
from tests.runner.test_drafts import NGRAM
from tests.support.helpers import as_prompt, assert_idle, generate, greedy, mostly_slow

PACKAGE = "jax_runner.engine"
PATIENCE_SECONDS = 240
# With a terminal for each character, a vocabulary of bytes costs about what a real one does for /[a-z ]/.
AMBIGUOUS = {"grammar": "start: e\ne: e e" + "".join(f' | "{one}"' for one in string.ascii_letters + string.digits)}
HELD = {"regex": "[a-f]{12}"}
CHEAP = structured({"regex": "[0-9]{12}"})
REQUEST_IDS = map(str, itertools.count())


def run(llm, scenario):
    """Runs `scenario(engine)` on an `AsyncLLM`, which must leave every page free."""
    engine = AsyncLLM(llm)
    try:
        result = asyncio.run(asyncio.wait_for(scenario(engine), PATIENCE_SECONDS))
    finally:
        engine.shutdown()
    assert_idle(llm)
    assert llm.engine.core.load()[1:] == (0, 0)
    return result


async def finish(engine, params, prompt="a", **options):
    return [output async for output in engine.generate(prompt, params, next(REQUEST_IDS), **options)][-1].outputs


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.fixture
def llm(make_llm, request):
    return make_llm(**getattr(request, "param", {}))


@pytest.fixture
def held(monkeypatch, llm):
    """Holds up each of HELD's masks from the fourth on, until `may_go` is set."""
    from jax_runner.engine.structured_output.deferred import DeferredMatcher

    start = llm.engine.input_processor._grammars.compile(structured(HELD).structured_outputs)
    catch_up = DeferredMatcher._catch_up

    class Hold:
        has_begun = threading.Event()
        may_go = threading.Event()

    def catch_up_slowly(matcher, parser):
        if matcher.start is start and len(matcher._token_ids) >= 3:
            Hold.has_begun.set()
            Hold.may_go.wait(PATIENCE_SECONDS)
        catch_up(matcher, parser)

    monkeypatch.setattr(DeferredMatcher, "_catch_up", catch_up_slowly)
    yield Hold
    Hold.may_go.set()


@pytest.fixture
def every_mask_is_slow(monkeypatch):
    monkeypatch.setattr(f"{PACKAGE}.scheduler.mask_scheduler.CHEAP_SECONDS", -1)
    monkeypatch.setattr(f"{PACKAGE}.scheduler.mask_scheduler.MaskScheduler._budget", lambda scheduler: -1)


def test_others_take_steps_without_an_ambiguous_grammar(llm):
    async def scenario(engine):
        lengths = [0]

        async def follow():
            async for output in engine.generate("a", structured(AMBIGUOUS, max_tokens=250, min_tokens=249), "slow"):
                lengths.append(len(output.outputs[0].token_ids))

        following = asyncio.create_task(follow())
        await until(lambda: lengths[-1] >= 80)
        before = lengths[-1]
        await finish(engine, greedy(max_tokens=60))
        following.cancel()
        return lengths[-1] - before

    assert run(llm, scenario) < 40  # it would have 60 if it were in every step


@pytest.mark.parametrize("ending", ["goes on", "is aborted", "is computed again"])
def test_masks_that_never_come_hold_neither_steps_nor_slots(llm, held, ending):
    slow = structured(HELD, n=6, logprobs=0)  # there are four slots
    expected = llm.generate(["a"] * 3, [slow, CHEAP, greedy()], use_tqdm=False)

    async def scenario(engine):
        waiting = asyncio.create_task(finish(engine, slow))
        await until(held.has_begun.is_set)
        others = await asyncio.gather(finish(engine, CHEAP), finish(engine, greedy()))
        assert others == [result.outputs for result in expected[1:]] and not waiting.done()
        if ending == "is aborted":
            waiting.cancel()
            await until(lambda: llm.engine.core.load()[1:] == (0, 0))
            return
        if ending == "is computed again":
            llm.llm_engine.reset_prefix_cache(reset_running_requests=True)
            assert await finish(engine, CHEAP) == expected[1].outputs
        held.may_go.set()
        for output, alone in zip(await waiting, expected[0].outputs, strict=True):
            assert output.token_ids == alone.token_ids
            assert output.cumulative_logprob == pytest.approx(alone.cumulative_logprob, abs=1e-3)

    run(llm, scenario)


def test_requests_that_sit_out_make_room_for_others(llm, held, every_mask_is_slow):
    slow = structured(HELD, n=4)
    [expected] = llm.generate("a", slow, use_tqdm=False)

    async def scenario(engine):
        waiting = asyncio.create_task(finish(engine, slow))
        await until(held.has_begun.is_set)
        with llm.engine.core.logging_steps() as steps:
            await finish(engine, greedy(n=2, temperature=1, max_tokens=20))
        assert sum(step.num_decode_rows == 2 for step in steps) >= 10  # they got two of the four slots
        held.may_go.set()
        return await waiting

    assert run(llm, scenario) == expected.outputs


@pytest.mark.parametrize("llm", [LORA], indirect=True)
def test_requests_that_sit_out_make_room_for_another_adapter(llm, adapters, held, every_mask_is_slow, monkeypatch):
    monkeypatch.setattr(f"{PACKAGE}.scheduler.mask_scheduler.HEAVY_SECONDS", -1)
    slow = structured(HELD)
    loras = [adapters[name] for name in ("lora-qv", "lora-patterns", "lora-all")]  # two fit at a time
    expected = llm.generate(["a"] * 3, [slow, slow, greedy()], lora_request=loras, use_tqdm=False)

    async def scenario(engine):
        waiting = asyncio.gather(*(finish(engine, slow, lora_request=lora) for lora in loras[:2]))
        await until(lambda: llm.engine.core.load().num_running == 2)
        other = await finish(engine, greedy(), lora_request=loras[2])
        assert not waiting.done()
        held.may_go.set()
        return [*await waiting, other]

    assert run(llm, scenario) == [result.outputs for result in expected]


ENGINES = {
    "plain": {},
    "drafts": {"speculative_config": NGRAM},
    "few pages": {"num_gpu_blocks_override": 10},
    "no overlap": {"async_scheduling": False},
    "recurrent": {"model": "qwen3.5"},
    "replicas": {"data_parallel_size": 2},
}


@pytest.mark.parametrize("name", mostly_slow(ENGINES, quick=["plain", "drafts"]))
def test_results_are_the_same_wherever_masks_are_computed(make_llm, monkeypatch, request, name):
    from jax_runner.engine.structured_output.deferred import DeferredMatcher

    llm = make_llm(**ENGINES[name])
    prompts = [as_prompt(case) for case in CASES[2:8]]
    params = [structured(structure, presence_penalty=0.5) for structure, _ in CHECKS]
    expected = [[output] for output in generate(llm, prompts, params)]

    async def scenario(engine):
        return await asyncio.gather(*map(finish, itertools.repeat(engine), params, prompts))

    assert run(llm, scenario) == expected

    catch_up = DeferredMatcher._catch_up

    def catch_up_late_at_times(matcher, parser):
        time.sleep(0.02 * (len(matcher._token_ids) % 5 == 0))
        catch_up(matcher, parser)

    with monkeypatch.context() as patch:
        patch.setattr(f"{PACKAGE}.structured_output.mask_workers.LATE_SECONDS", 0.002)
        patch.setattr(DeferredMatcher, "_catch_up", catch_up_late_at_times)
        assert run(llm, scenario) == expected

    request.getfixturevalue("every_mask_is_slow")
    assert run(llm, scenario) == expected


def test_generate_takes_the_same_steps_whatever_masks_cost(llm, every_mask_is_slow):
    with llm.engine.core.logging_steps() as steps:
        generate(llm, ["a", "b"], [CHEAP, greedy(max_tokens=13)])
    assert [step.num_decode_rows for step in steps[1:13]] == [2] * 12


def test_a_mask_past_the_limit_ends_only_its_request(llm, monkeypatch):
    monkeypatch.setattr(f"{PACKAGE}.structured_output.deferred.MAX_MASK_SECONDS", -1)
    [failed], [free] = run(llm, lambda engine: _both(engine, CHEAP, greedy()))
    assert failed.finish_reason == "error" and "over the limit" in failed.stop_reason
    assert [free] == generate(llm, "a")


async def _both(engine, first, second):
    return await asyncio.gather(finish(engine, first), finish(engine, second))


def test_grammars_take_turns_in_a_lane():
    from jax_runner.engine.structured_output.mask_workers import _Lane

    may_go = threading.Event()
    order = []

    class Matcher:
        def __init__(self, start):
            self.start = start

        def prepare(self):
            may_go.wait(PATIENCE_SECONDS)
            order.append(self.start)

    lane = _Lane(1, "test")
    jobs = [lane.submit(Matcher(start)) for start in ["many"] * 50 + ["one"]]
    may_go.set()
    for job in jobs:
        job.result(PATIENCE_SECONDS)
    assert order.index("one") <= 2


@contextlib.contextmanager
def without_forced_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(PATIENCE_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.oldest
@pytest.mark.parametrize("call", ["mask", "token"])
def test_llguidance_lets_other_threads_run(llm, call):
    from jax_runner.engine.structured_output.deferred import DeferredMatcher

    matcher = llm.engine.input_processor._grammars.compile(structured(AMBIGUOUS).structured_outputs).deep_copy()
    [token] = llm.get_tokenizer().encode("a", add_special_tokens=False)
    DeferredMatcher._consume_without_gil(matcher, token)
    may_run = threading.Event()
    seen = []
    other = threading.Thread(target=lambda: seen.append(may_run.wait()))
    with without_forced_switches():
        other.start()
        may_run.set()
        while not seen and not matcher.is_error():
            if call == "mask":
                matcher.compute_bitmask()
                matcher.consume_token(token)
            else:
                DeferredMatcher._consume_without_gil(matcher, token)
        assert seen and not matcher.is_error()
