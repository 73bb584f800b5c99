"""Real signals, with the exception kept alive as a notebook keeps it; and forks."""

import concurrent.futures
import io
import os
import random
import signal
import sys
import threading
import time

import jax
import jax.numpy as jnp
import pytest
from tqdm.auto import tqdm

from jax_runner.compilation.threads import compiler_threads
from jax_runner.runner.memory.device_state import DeviceState
from jax_runner.runner.model_runner import ModelRunner
from jax_runner.utils import interrupts
from tests import reference
from tests.support import tiny
from tests.support.helpers import as_prompt, assert_idle, generate, greedy, mostly_slow

CASES = reference.load("llama")[2:5]
PROMPTS = [as_prompt(case) for case in CASES]
FEW = greedy(max_tokens=4)


@pytest.fixture(autouse=True)
def usual_handlers():
    """A background job starts with SIGINT ignored. An alarm is passed on as one, wherever it falls."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGALRM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: ctrl_c())
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number, handler in before.items():
        signal.signal(number, handler)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def test_a_held_signal_comes_once_at_the_end_of_the_outermost_block():
    reached = []
    with pytest.raises(KeyboardInterrupt), interrupts.held():
        with interrupts.held():
            ctrl_c()
            ctrl_c()
        reached.append("the end")
    assert reached
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("way", ["deliver", "allowed", "held until allowed", "insisting"])
def test_long_work_can_still_be_stopped(way, monkeypatch):
    reached = []
    with pytest.raises(KeyboardInterrupt), interrupts.held():
        if way != "allowed":
            ctrl_c()
        reached.append("the start")
        if way == "deliver":
            interrupts.deliver()
        elif way == "insisting":
            monkeypatch.setattr(interrupts, "INSIST_SECONDS", 0)
            ctrl_c()
        else:
            with interrupts.allowed():
                if way == "allowed":
                    ctrl_c()
        reached.append("the end")
    assert reached == ["the start"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_programs_own_handler_gets_the_signal_and_one_that_is_ignored_stays_so():
    seen = []
    for handler in (lambda number, frame: seen.append(number), signal.SIG_IGN):
        signal.signal(signal.SIGINT, handler)
        with interrupts.held():
            ctrl_c()
        assert signal.getsignal(signal.SIGINT) is handler
    assert seen == [signal.SIGINT]


def test_warming_up_stops_after_the_program_at_hand(llm, monkeypatch):
    real = ModelRunner.dummy_run
    buckets = []

    def dummy_run(runner, bucket):
        ctrl_c()
        buckets.append(bucket)
        return real(runner, bucket)

    monkeypatch.setattr(ModelRunner, "dummy_run", dummy_run)
    with pytest.raises(KeyboardInterrupt):
        llm.warmup(use_tqdm=False)
    assert len(buckets) == 1


def test_waking_up_is_finished_first(llm, monkeypatch):
    real = DeviceState._allocate
    monkeypatch.setattr(DeviceState, "_allocate", lambda state: (ctrl_c(), real(state))[1])
    llm.sleep()
    with pytest.raises(KeyboardInterrupt):
        llm.wake_up()
    assert generate(llm, PROMPTS[:1], FEW)[0].token_ids == CASES[0]["tokens"][:4]


def uses_of(llm, make_llm):
    tensors = tiny.tensors(tiny.CONFIGS["llama"])

    def own_loop():
        for index, prompt in enumerate(PROMPTS):
            llm.llm_engine.add_request(str(index), prompt, FEW)
        while llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()

    def rebuild():
        llm.engine.core._is_consistent = False  # as after a step that failed
        generate(llm, PROMPTS[:1], FEW)

    return [
        lambda: llm.generate(PROMPTS, FEW),
        lambda: generate(llm, PROMPTS, FEW),
        lambda: list(llm.stream(PROMPTS, greedy(max_tokens=4, stop="zzz"))),
        lambda: llm.logprobs(PROMPTS),
        lambda: (llm.sleep(), llm.wake_up()),
        lambda: (llm.update_weights(tensors), llm.model),
        lambda: make_llm().close(),
        own_loop,
        rebuild,
    ]


def interrupt_after(seconds, use):
    """The exception, or None if the use ended first."""
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        use()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt as interrupt:
        return interrupt


def held_locks(llm):
    def is_held(lock):
        if not lock.acquire(False):
            return True
        lock.release()
        return False

    locks = [llm.engine.core.lock, compiler_threads._lock, *tqdm.get_lock().locks]
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        return [lock for lock in locks if other_thread.submit(is_held, lock).result()]


def settings():
    return jax.config.values, jax.sharding.get_mesh(), dict(os.environ), signal.getsignal(signal.SIGINT)


# Python drops a KeyboardInterrupt that lands in a finalizer, with a warning.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("count", mostly_slow([36, 1000], quick=[36]))
def test_interrupts_at_random_moments_leave_nothing_wrong(llm, make_llm, device, monkeypatch, count):
    uses = uses_of(llm, make_llm)
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    monkeypatch.setattr(tqdm, "monitor_interval", 0)
    for use in uses:
        use()
    durations = []
    for use in uses:
        start = time.perf_counter()
        use()
        durations.append(time.perf_counter() - start)

    rng = random.Random(0)
    kept = []
    mesh = jax.sharding.Mesh([device], ("trainer",))
    with jax.set_mesh(mesh), jax.transfer_guard_host_to_device("log"):
        before = settings()
        while len(kept) < count:
            index = len(kept) % len(uses)
            if (interrupt := interrupt_after(rng.uniform(1e-6, durations[index]), uses[index])) is None:
                continue
            kept.append(interrupt)
            assert held_locks(llm) == []
            assert settings() == before
            assert jnp.arange(3).sum() == 3
            llm.wake_up()
            llm.llm_engine.abort_request(["0", "1", "2"])
            assert_idle(llm)
            assert [output.token_ids for output in generate(llm, PROMPTS, FEW)] == [one["tokens"][:4] for one in CASES]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_why_it_has_no_engine(llm, make_llm):
    uses = [*uses_of(llm, make_llm), llm.warmup]
    release = threading.Event()
    is_locked = threading.Event()

    def hold_the_lock():
        with llm.engine.core.lock:
            is_locked.set()
            release.wait()

    threading.Thread(target=hold_the_lock).start()
    is_locked.wait()
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        status = 1
        try:
            for use in uses:
                with pytest.raises(RuntimeError, match=r"forked.*spawn"):
                    use()
            status = 0
        finally:
            os._exit(status)
    release.set()
    assert os.waitpid(child, 0)[1] == 0
    assert generate(llm, PROMPTS[:1], FEW)[0].token_ids == CASES[0]["tokens"][:4]
