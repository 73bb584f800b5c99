import itertools
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_runner.engine.scheduler.page_pool import PagePool
from tests.engine.fake_device import FakeEngine
from tests.support.helpers import pairwise

engines = st.builds(
    FakeEngine,
    pages=st.integers(6, 14),
    page_size=st.sampled_from([2, 4]),
    seqs=st.integers(1, 5),
    budget=st.integers(1, 20),
    threshold=st.none() | st.integers(3, 14),
    prefix_caching=st.booleans(),
    overlap=st.booleans(),
    buckets=st.sampled_from([None, [1, 2, 4, 8, 16]]),
    windows=st.lists(st.none() | st.integers(1, 9), max_size=3).map(tuple),
    prefills=st.none() | st.integers(1, 2),
    drafts=st.just(0) | st.integers(1, 4),
    adapter_slots=st.integers(1, 2),
    replicas=st.sampled_from([1, 1, 3]),
    snapshots=st.none() | st.sampled_from([0, 1, 2, 12]),
)
# Prompts from a few stems, so that prefixes are often shared.
prompts = st.builds(
    lambda stem, length, last: [stem] * length + [last], st.integers(1, 2), st.integers(0, 10), st.integers(1, 3)
)
events = st.tuples(prompts, st.integers(1, 25), st.booleans(), st.integers(0, 4), st.none() | st.integers(0, 8))


@settings(max_examples=600)
@given(engines, st.lists(events, min_size=3, max_size=10))
def test_pages_and_snapshots_are_conserved_and_results_equal_solo_runs(fake, events):
    for index, (prompt, max_tokens, ignore_eos, steps, aborted) in enumerate(events):
        fake.add(
            str(index),
            prompt,
            max_tokens,
            ignore_eos,
            n=1 + (index % 3 == 2),
            adapter=["", "", "a", "b", "wide"][max_tokens % 5],
            routed_experts=max_tokens % 4 == 0,
            priority=[0, 0, -1, 2][(len(prompt) + steps) % 4],
        )
        for _ in range(steps):
            fake.step()
        if aborted is not None:
            fake.abort(str(aborted))
    fake.drain()


def test_lower_priority_values_are_admitted_first():
    fake = FakeEngine(seqs=1)
    for name, priority in {"a": 1, "b": 0, "c": 1, "d": -3}.items():
        fake.add(name, [1, 2], 2, priority=priority)
    fake.drain()
    assert list(fake.finished) == ["d", "b", "a", "c"]


@pytest.mark.parametrize(("priority", "preempted"), [(0, "late"), (-1, "early")])
def test_the_highest_priority_value_is_preempted_first_and_then_the_newest(priority, preempted):
    fake = FakeEngine(pages=4, page_size=4, prefix_caching=False)
    fake.add("early", [1, 1, 2], 10)
    fake.step()
    fake.add("late", [2, 2, 3], 10, priority=priority)
    fake.drain()
    assert [name for name, result in fake.finished.items() if result.metrics.num_preemptions] == [preempted]


def test_decodes_share_steps_with_prefill_chunks():
    fake = FakeEngine(budget=8)
    fake.add("early", [1, 2], 10)
    fake.step()
    fake.add("late", [3] * 15, 2)
    fake.drain()
    batches = [(batch.query_lens, batch.has_prefill) for batch in fake.runner.batches[:5]]
    assert batches == [((2,), True), ((1, 7), True), ((1, 7), True), ((1, 1), True), ((1, 1), False)]


@pytest.mark.parametrize(("length", "steps"), [(34, [(1, 31), (1, 3)]), (63, [(1, 63), (1, 1)])])
def test_a_chunk_ends_on_a_buckets_edge_if_that_saves_padding(length, steps):
    fake = FakeEngine(pages=32, budget=64, buckets=[4, 32, 64])
    fake.add("early", [1, 2], 10)
    fake.step()
    fake.add("late", [3] * length, 2)
    fake.drain()
    assert [batch.query_lens for batch in fake.runner.batches[1:3]] == steps


def test_preemption_with_a_token_in_flight_counts_it_once():
    fake = FakeEngine(pages=4, prefix_caching=False)
    fake.add("old", [1] * 4, 10)
    fake.add("new", [2] * 4, 10)
    fake.drain()
    assert fake.scheduler.num_preemptions == 1
    # It came back with the five tokens that were sampled, the last of them in flight when it was preempted.
    assert [len(one.token_ids) for batch in fake.runner.batches for one in batch.admissions] == [4, 4, 9]


def test_an_id_can_be_reused_just_after_an_abort():
    fake = FakeEngine()
    fake.add("id", [1, 2, 3], 9)
    fake.step()
    with pytest.raises(ValueError, match="'id' belongs to an unfinished request"):
        fake.add("id", [4], 3)
    fake.abort("id")
    fake.add("id", [4], 3)
    fake.drain()


def test_generated_pages_are_cached_too():
    fake = FakeEngine()
    fake.add("first", [1, 2, 3], 10)
    fake.drain()
    fake.add("second", [1, 2, 3, *fake.expected["first"]], 1)
    fake.drain()
    assert fake.finished["second"].num_cached_tokens == 12


def test_eviction_takes_blank_pages_then_the_least_recently_used_tails():
    pool, keys = PagePool(5), {name: [(0, name), (0, name * 2)] for name in (b"a", b"b")}
    for name in keys:
        pages = [pool.allocate(), pool.allocate()]
        for page, key in zip(pages, keys[name], strict=True):
            pool.cache(page, key)
        pool.free(pages)
    pages = [pool.find_cached(key) for key in keys[b"a"]]
    assert pool.touch(pages, num_spare=3)
    pool.free(pages)

    def cached_after_taking_one():
        pool.allocate()
        return [sum(pool.find_cached(key) is not None for key in keys[name]) for name in keys]

    assert [cached_after_taking_one() for _ in range(5)] == [[2, 2], [2, 1], [2, 0], [1, 0], [0, 0]]
    assert not pool.touch([], num_spare=1)


@pytest.mark.parametrize(("prompt_len", "new_tokens"), [(100, 2), (2, 100), (50, 50)])
def test_a_request_of_ten_windows_holds_one_window_and_one_chunk(prompt_len, new_tokens):
    fake = FakeEngine(pages=64, budget=8, windows=(10, None))
    fake.add("long", [1] * prompt_len, new_tokens)
    while fake.engine.has_unfinished_requests():
        fake.step()
        for running in fake.scheduler.running.values():
            seen = range(running.num_computed - fake.runner.batches[-1].query_lens[0] - 9, running.num_computed)
            sliding = running.blocks.tables[0][running.blocks.first_held[0] :]
            # A decode gives a page back only when it takes the next.
            assert len(sliding) <= max(len({position // 4 for position in seen}), 4)
    fake.drain()


def test_a_prefix_hit_needs_only_the_last_window_of_a_sliding_table():
    fake = FakeEngine(pages=4, budget=4, windows=(5,))
    for name, prompt in {"first": [1] * 41, "same": [1] * 41, "start": [1] * 9}.items():
        fake.add(name, prompt, 1)
        fake.drain()
    assert [result.num_cached_tokens for result in fake.finished.values()] == [0, 40, 0]


def test_the_least_recently_used_adapter_gives_up_its_slot():
    fake, loads = FakeEngine(adapter_slots=2), []
    for index, adapter in enumerate("abacab"):
        fake.add(str(index), [1] * 6, 2, adapter=adapter)
        fake.drain()
        loads.append(fake.runner.replicas[0].num_loads)
    assert loads == [1, 2, 2, 3, 3, 4]
    assert [result.num_cached_tokens for result in fake.finished.values()] == [0, 0, 4, 0, 4, 4]


def test_an_adapter_that_fits_only_the_first_slot_finds_it_free_or_takes_it_over():
    fake, loaded = FakeEngine(adapter_slots=2), []
    for index, adapter in enumerate(["a", "wide", "b", "c", "wide"]):
        fake.add(str(index), [1] * 6, 2, adapter=adapter)
        fake.drain()
        loaded.append(dict(fake.runner.replicas[0].adapters))
    assert [one.get(0) for one in loaded] == [None, b"wide", b"wide", b"c", b"wide"]
    assert [one[1] for one in loaded] == [b"a", b"a", b"b", b"b", b"b"]


def test_a_request_that_waits_for_an_adapters_slot_is_overtaken_but_not_for_ever():
    fake = FakeEngine(pages=64, adapter_slots=1)
    for index in range(600):
        fake.add(str(index), [1], 2 + index % 3, adapter="b" if index == 1 else "a")
    fake.drain()
    assert 250 < list(fake.finished).index("1") < 265 and fake.runner.replicas[0].num_loads == 3


def test_requests_go_to_replicas_by_load_and_prefix():
    fake = FakeEngine(pages=64, replicas=2)
    prompts = {"long": [1] * 40, "short": [2] * 8, "another": [3] * 8, "like long": [1] * 36 + [4], "third": [5] * 8}
    for name, prompt in prompts.items():
        fake.add(name, prompt, 2)
    assert [[one.id for one in scheduler.waiting] for scheduler in fake.schedulers] == [
        ["long", "like long"],
        ["short", "another", "third"],
    ]
    fake.drain()
    assert fake.finished["like long"].num_cached_tokens == 36


def test_a_common_prefix_does_not_pile_everything_on_one_replica():
    fake = FakeEngine(pages=64, replicas=2)
    for index in range(20):
        fake.add(str(index), [1] * 16 + [index % 12], 20)
    assert [len(scheduler.waiting) for scheduler in fake.schedulers] == [10, 10]


def interrupt_at_line(count, function):
    """Raises KeyboardInterrupt before the `count`th line that `function` runs in the engine. True if it got there."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_globals["__name__"].startswith("jax_runner.engine"):
            return None
        if event == "line" and next(lines) == count:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize(("drafts", "stride"), pairwise([0, 1], [1, 7], quick=[(0, 7), (1, 7)]))
def test_an_interrupt_at_any_line_loses_nothing(drafts, stride):
    for line in itertools.count(step=stride):
        fake = FakeEngine(pages=5, page_size=2, budget=4, threshold=5, drafts=drafts)
        for name, prompt in (("a", [1, 1, 2]), ("b", [1, 1, 3, 3]), ("c", [2])):
            fake.add(name, prompt, 4)
        was_interrupted = interrupt_at_line(line, lambda fake=fake: [fake.core.step() for _ in range(12)])
        fake.drain()
        if not was_interrupted:
            break
    assert line > 1000
    assert fake.scheduler.num_preemptions > 0
