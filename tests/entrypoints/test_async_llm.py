"""`AsyncLLM`, against the `LLM` that it wraps."""

import asyncio
import gc
import threading
import weakref

import numpy as np
import pytest

from jax_runner import AsyncEngineArgs, AsyncLLM, RequestOutputKind, SamplingParams
from jax_runner.runner.distributed.placement import Placement
from tests.support.helpers import assert_idle, generate, greedy

DELTA = RequestOutputKind.DELTA
PROMPTS = [f"prompt {'and more ' * index}" for index in range(6)]  # two more than run at once
LONG = greedy(max_tokens=200)


@pytest.fixture
def engine(llm):
    with AsyncLLM(llm) as engine:
        yield engine
    assert_idle(llm)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 120))


async def last(outputs):
    return [output async for output in outputs][-1]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


async def start_one_step_in(engine, params, request_id="0", prompt=PROMPTS[0]):
    """Returns the request's outputs after the first, with the engine paused: a tiny model outruns any reader."""
    await engine.pause_generation(mode="keep")
    outputs = engine.generate(prompt, params, request_id)
    first = asyncio.ensure_future(anext(outputs))
    await until(engine.get_num_unfinished_requests)
    while not first.done():
        with engine.engine.core.lock:  # so that the thread can step only twice before it finds the pause
            engine.background.resume()
            engine.background.call(engine.background._step)
            paused = engine.background.pause("keep")
        await asyncio.wrap_future(paused)
        await asyncio.sleep(0.01)
    assert not first.result().finished
    return outputs


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_each_kind_of_output_adds_up_to_the_llms(llm, engine, kind):
    settings = {"n": 2, "seed": 5, "max_tokens": 12, "logprobs": 1, "prompt_logprobs": 0}

    async def collect(index):
        outputs = engine.generate(PROMPTS[index], SamplingParams(**settings, output_kind=kind), f"id {index}")
        return [output async for output in outputs]

    async def main():
        return await asyncio.gather(*map(collect, range(len(PROMPTS))))

    expected = llm.generate(PROMPTS, SamplingParams(**settings), use_tqdm=False)
    for index, (outputs, whole) in enumerate(zip(run(main()), expected, strict=True)):
        assert {output.request_id for output in outputs} == {f"id {index}"}
        assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
        assert len(outputs[0].prompt_logprobs) == len(whole.prompt_token_ids)
        assert len(outputs) == 1 or kind is not RequestOutputKind.FINAL_ONLY
        counted = outputs if kind is DELTA else outputs[-1:]
        for completion in whole.outputs:
            parts = [part for output in counted for part in output.outputs if part.index == completion.index]
            assert [token for part in parts for token in part.token_ids] == completion.token_ids
            assert "".join(part.text for part in parts) == completion.text
            assert sum(len(part.logprobs) for part in parts) == len(completion.token_ids)
            assert parts[-1].finish_reason == completion.finish_reason


def test_a_reader_that_stops_holds_up_nobody_and_loses_nothing(llm, engine):
    async def main():
        outputs = engine.generate(PROMPTS[0], greedy(max_tokens=100, output_kind=DELTA), "slow")
        first = await anext(outputs)
        await until(lambda: not engine.get_num_unfinished_requests())
        await last(engine.generate(PROMPTS[1], greedy(), "other"))
        return [first] + [output async for output in outputs]

    outputs = run(main())
    [expected] = generate(llm, PROMPTS[0], greedy(max_tokens=100))
    assert len(outputs) <= 2
    assert [token for output in outputs for token in output.outputs[0].token_ids] == expected.token_ids


def test_abort_gives_a_last_output_and_closing_gives_none(llm, engine):
    async def main():
        outputs = await start_one_step_in(engine, LONG)
        with pytest.raises(ValueError, match="request_id='0' belongs to an unfinished"):
            await anext(engine.generate("again", LONG, "0"))
        await engine.abort(["0", "unknown"])
        aborted = await last(outputs)
        await (await start_one_step_in(engine, LONG)).aclose()
        await until(lambda: not engine.get_num_unfinished_requests())
        return aborted

    [completion] = run(main()).outputs
    assert completion.finish_reason == "abort"
    assert 0 < len(completion.token_ids) < 200
    assert completion.token_ids == generate(llm, PROMPTS[0], LONG)[0].token_ids[: len(completion.token_ids)]


def test_a_kept_request_stands_still_and_goes_on_under_new_weights(llm, engine):
    name = "model.norm.weight"
    before = generate(llm, PROMPTS[0], greedy(max_tokens=40))[0].token_ids

    async def main():
        outputs = await start_one_step_in(engine, greedy(max_tokens=40))
        assert await engine.is_paused()
        assert_idle(llm)
        generate(llm, PROMPTS[1], greedy(max_tokens=50))  # the trainer's own steps must not move it
        assert engine.get_num_unfinished_requests() == 1
        await engine.sleep()
        await engine.update_weights({name: -llm.export_weights()[name]})
        await engine.resume_generation()
        await asyncio.sleep(0.1)
        llm.wake_up()
        return await last(outputs)

    result = run(main())
    tokens = result.outputs[0].token_ids
    num_old = int(np.argmax(np.not_equal(tokens, before)))
    assert 0 < num_old < 40
    [rest] = generate(llm, [result.prompt_token_ids + tokens[:num_old]], greedy(max_tokens=40 - num_old))
    assert tokens[num_old:] == rest.token_ids


@pytest.mark.parametrize(("mode", "finish_reason"), [("abort", "abort"), ("wait", "length")])
def test_a_pause_ends_running_requests_and_holds_new_ones(engine, mode, finish_reason):
    async def main():
        outputs = await start_one_step_in(engine, LONG)
        with engine.engine.core.lock:
            engine.background.resume()
            engine.background.call(engine.background._step)
            engine.background.pause(mode)
        await engine.pause_generation(mode=mode)
        assert engine.get_num_unfinished_requests() == 0
        assert (await last(outputs)).outputs[0].finish_reason == finish_reason
        new = asyncio.ensure_future(last(engine.generate("new", greedy(max_tokens=1), "new")))
        await until(engine.get_num_unfinished_requests)
        await asyncio.sleep(0.05)
        assert not new.done()
        await engine.resume_generation()
        assert (await new).finished

    run(main())


@pytest.mark.parametrize("place", ["launch", "read"])
def test_a_failed_step_fails_only_its_requests(llm, engine, monkeypatch, place):
    expected = generate(llm, [[5 + index] for index in range(6)])
    owner, name = (
        (llm.engine.runner, "execute") if place == "launch" else (llm.engine.core._output_processor, "process")
    )

    def fail_once(*arguments):
        monkeypatch.undo()
        raise MemoryError("planted")

    async def main():
        await engine.pause_generation()
        tasks = []
        for index in range(6):
            tasks.append(asyncio.ensure_future(last(engine.generate([5 + index], greedy(), str(index)))))
            await until(lambda: engine.get_num_unfinished_requests() == len(tasks))
        monkeypatch.setattr(owner, name, fail_once)
        await engine.resume_generation()
        return await asyncio.gather(*tasks, return_exceptions=True)

    results = run(main())
    assert [str(error) for error in results[:4]] == ["a step failed: MemoryError: planted"] * 4
    assert [result.outputs[0] for result in results[4:]] == expected[4:]


def test_a_failed_step_whose_callers_have_left_fails_nobody(llm, engine, monkeypatch):
    def leave_and_fail(*arguments):
        monkeypatch.undo()
        engine.background._drop([engine._generations["leaves"].engine_id])
        raise MemoryError("planted")

    async def main():
        await engine.pause_generation()
        leaving = asyncio.ensure_future(last(engine.generate([5] * 64, greedy(), "leaves")))  # it fills the first step
        await until(engine.get_num_unfinished_requests)
        queued = asyncio.ensure_future(last(engine.generate([6], greedy(), "queued")))
        await until(lambda: engine.get_num_unfinished_requests() == 2)
        monkeypatch.setattr(llm.engine.runner, "execute", leave_and_fail)
        await engine.resume_generation()
        assert (await queued).outputs[0].finish_reason == "length"
        leaving.cancel()

    run(main())


def test_prompts_and_the_callers_own_batches_share_no_truncation(llm, engine):
    callers = llm.get_tokenizer().backend_tokenizer
    expected = callers.encode(PROMPTS[1]).ids
    callers.enable_truncation(2)
    try:
        result = run(last(engine.generate(PROMPTS[1], greedy(max_tokens=1), "0")))
        assert (result.prompt_token_ids, len(callers.encode(PROMPTS[1]).ids)) == (expected, 2)
    finally:
        callers.no_truncation()


def test_slow_grammars_hold_up_no_other_request(llm, engine, monkeypatch):
    may_go_on = threading.Event()

    def compile_slowly(params):
        may_go_on.wait(60)
        raise ValueError("planted")

    monkeypatch.setattr(engine.engine.input_processor._grammars, "compile", compile_slowly)

    async def main():
        params = SamplingParams(structured_outputs={"regex": "a"})
        slow = [asyncio.ensure_future(last(engine.generate("a", params, str(index)))) for index in range(20)]
        await asyncio.sleep(0)
        assert (await last(engine.generate("b", greedy(), "plain"))).finished
        assert not any(task.done() for task in slow)
        may_go_on.set()
        assert {str(error) for error in await asyncio.gather(*slow, return_exceptions=True)} == {"planted"}

    run(main())


@pytest.mark.parametrize("ending", ["shutdown", "close"])
def test_unfinished_requests_raise_when_the_engine_ends(llm, ending):
    async def main():
        engine = AsyncLLM(llm)
        outputs = await start_one_step_in(engine, LONG)
        if ending == "close":
            llm.close()
            await engine.resume_generation()
        else:
            engine.shutdown()
        for doomed in (last(outputs), last(engine.generate("a", LONG, "later")), engine.check_health()):
            with pytest.raises(RuntimeError, match=r"shut down|closed"):
                await doomed
        engine.shutdown()

    run(main())
    if ending == "shutdown":
        assert generate(llm, "a")[0].finish_reason == "length"


def test_it_builds_its_own_engine_serves_one_event_loop_after_another_and_goes_with_its_last_reference(checkpoints):
    options = {"dtype": "float32", "max_num_seqs": 4, "token_buckets": [32], "num_gpu_blocks_override": 64}
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(checkpoints["llama"], **options))
    first, second = (run(last(engine.generate("a", greedy(), "0"))) for _ in range(2))
    assert first.outputs == second.outputs
    thread = engine.background._thread
    core = weakref.ref(engine.engine.core)
    del engine
    gc.collect()
    thread.join(60)
    gc.collect()
    assert core() is None


def test_an_engine_on_several_hosts_is_refused(llm, monkeypatch):
    monkeypatch.setattr(Placement, "has_peers", property(lambda placement: True))
    with pytest.raises(ValueError, match="run on one host"):
        AsyncLLM(llm)
