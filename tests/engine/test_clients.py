"""What callers of the one loop cost each other, on the runner in plain Python."""

import concurrent.futures
import copy
import dataclasses
import pickle
import threading
import tracemalloc

import pytest

from jax_runner import CompletionOutput, SamplingParams
from jax_runner.engine.client import EngineClient
from jax_runner.engine.params import RequestOutputKind
from tests.engine.fake_device import FakeEngine


def test_steps_go_on_while_another_thread_prepares_a_request(monkeypatch):
    fake = FakeEngine()
    fake.add("running", [1], 5)
    reader = fake.engine._input_processor.reader
    tokenize = reader.read
    is_preparing, may_finish = threading.Event(), threading.Event()

    def slow_tokenize(*arguments, **options):
        is_preparing.set()
        assert may_finish.wait(60)
        return tokenize(*arguments, **options)

    monkeypatch.setattr(reader, "read", slow_tokenize)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        adding = pool.submit(fake.add, "slow", [2], 5)
        assert is_preparing.wait(60)
        is_free = fake.core.lock.acquire(blocking=False)
        if is_free:
            fake.core.lock.release()
            fake.drain()
        may_finish.set()
        adding.result()
    assert is_free and fake.finished.keys() == {"running"}
    fake.drain()


@pytest.mark.parametrize("kind", [RequestOutputKind.CUMULATIVE, RequestOutputKind.DELTA])
def test_a_steps_outputs_copy_neither_the_prompt_nor_earlier_tokens(kind):
    fake = FakeEngine(pages=64)
    client = EngineClient(fake.core, kind)
    [group] = fake.engine._input_processor.process([1], SamplingParams(max_tokens=None, ignore_eos=True))
    client.add([group])
    [request] = group.requests
    length = 100_000  # more than the fake runner could compute in time
    request.prompt_ids += [1] * length
    request.completion.token_ids += [2] * length
    request.completion.max_tokens = 2 * length

    def add_token():
        request.completion.add(3, None, 0)
        request.notify()
        return client.take_outputs()

    add_token()
    tracemalloc.start()
    [output] = add_token()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < length / 10
    assert len(output.prompt_token_ids) == 1 + length
    assert output.outputs[0].token_ids == ([3] if kind is RequestOutputKind.DELTA else [2] * length + [3, 3])


@pytest.mark.parametrize(
    "read",
    [
        lambda output: output.token_ids,
        lambda output: vars(output)["token_ids"],
        lambda output: dataclasses.asdict(output)["token_ids"],
        lambda output: dataclasses.replace(output, index=1).token_ids,
        lambda output: copy.copy(output).token_ids,
        lambda output: copy.deepcopy(output).token_ids,
        lambda output: pickle.loads(pickle.dumps(output)).token_ids,
    ],
)
def test_an_output_that_a_caller_keeps_stays_as_it_was(read):
    fake = FakeEngine()
    fake.add("one", [1, 2], 6)
    kept = [result.outputs[0] for _ in range(8) for result in fake.engine.step()]
    assert {type(output) for output in kept} == {CompletionOutput}
    assert list(map(read, kept)) == [fake.expected["one"][:count] for count in range(1, 7)]


def test_changing_an_output_changes_nothing_in_the_engine():
    fake = FakeEngine(pages=4)  # so that the prompts are read again after a preemption
    fake.add("one", [1, 2, 3], 9)
    fake.add("two", [4, 5, 6], 9)
    for _ in range(3):
        for result in fake.engine.step():
            result.prompt_token_ids.clear()
            result.outputs[0].token_ids.append(7)
            assert result.outputs[0].token_ids[-1] == 7
    fake.drain()
    assert fake.scheduler.num_preemptions > 0
