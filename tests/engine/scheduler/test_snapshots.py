"""Prefix caching for recurrent state, on the runner in plain Python."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_runner import SamplingParams
from jax_runner.engine.scheduler.snapshot_manager import SnapshotManager
from tests.engine.fake_device import VOCAB_SIZE, FakeEngine
from tests.engine.scheduler.test_scheduler import interrupt_at_line

INTERVAL = 16
MARGIN = INTERVAL // 4
TABLES = pytest.mark.parametrize("windows", [(), (None,)], ids=["no pages", "hybrid"])


def engine(**options):
    return FakeEngine(**{"pages": 512, "seqs": 8, "budget": 64, "snapshots": 32, "interval": INTERVAL} | options)


def text(seed, length):
    return random.Random(seed).choices(range(1, VOCAB_SIZE), k=length)


def cached(fake, prompt, max_tokens=1, **options):
    name = f"probe {len(fake.expected)}"
    fake.add(name, prompt, max_tokens, **options)
    fake.drain()
    return fake.finished[name].num_cached_tokens


def prefill_tokens(fake):
    return sum(sum(batch.query_lens[batch.num_decode_rows :]) for batch in fake.runner.batches)


engines = st.builds(
    engine,
    page_size=st.sampled_from([2, 4, 8]),
    budget=st.integers(3, 70),
    windows=st.sampled_from([(), (None,), (5, None)]),
    overlap=st.booleans(),
    replicas=st.sampled_from([1, 1, 2]),
)


@settings(max_examples=60)
@given(engines, st.integers(1, 70), st.integers(1, 50), st.booleans(), st.integers(0, INTERVAL))
def test_a_second_turn_computes_its_new_tokens_and_one_interval(fake, prompt_len, max_tokens, ignore_eos, rewritten):
    prompt = text(prompt_len, prompt_len)
    fake.add("first", prompt, max_tokens, ignore_eos)
    fake.drain()
    output = fake.expected["first"]
    kept = prompt + output[: max(0, len(output) - rewritten)]
    if fake.limits.num_replicas == 1 or prompt_len > fake.limits.page_size:  # the router goes by prompts' pages
        assert len(kept) - cached(fake, kept + text("question", 9)) <= INTERVAL


@settings(max_examples=40)
@given(engines, st.integers(9, 70), st.integers(0, MARGIN))
def test_a_template_may_drop_the_output_and_the_end_of_the_prompt(fake, prompt_len, rewritten):
    prompt = text(0, prompt_len)
    cached(fake, prompt, max_tokens=70)
    kept = prompt[: prompt_len - rewritten]
    assert len(kept) - cached(fake, kept + [0] * 9) <= INTERVAL


@TABLES
@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("snapshots", [3, 32])
def test_siblings_wait_for_their_prompts_snapshot_and_keep_it(windows, prefix_caching, snapshots):
    fake = engine(windows=windows, prefix_caching=prefix_caching, snapshots=snapshots)
    for seed in range(3):
        fake.add(str(seed), text(seed, 90), 40, n=12)
    fake.drain()
    assert prefill_tokens(fake) == 3 * (90 + 11 * 6)
    assert prefix_caching or cached(fake, text(2, 90)) == 0


@TABLES
def test_prompts_that_arrive_together_compute_each_shared_part_once(windows):
    fake = engine(windows=windows)
    for index in range(8):
        fake.add(str(index), text("system", 80) + text(f"document {index // 4}", 64) + text(index, 30), 2)
    fake.drain()
    assert prefill_tokens(fake) == 80 + 2 * 64 + 8 * 30


@TABLES
def test_a_prefix_that_comes_a_second_time_gets_a_snapshot(windows):
    fake = engine(windows=windows, budget=256)
    assert [cached(fake, text("system", 50) + text(index, 30)) for index in range(3)] == [0, 0, 48]


def test_a_long_prompt_takes_only_blank_places_for_its_chunks():
    fake = engine(snapshots=4, budget=18)
    for seed in range(2):
        cached(fake, text(seed, 17))
    cached(fake, text("long", 280))
    assert [cached(fake, text(seed, 17)) for seed in range(2)] == [12, 12]
    assert cached(fake, text("long", 280)) == 276

    roomy = engine(budget=18)
    cached(roomy, text("long", 280))
    assert cached(roomy, [*text("long", 100), 0]) == 96


def test_outputs_do_not_evict_the_snapshots_of_running_prompts():
    fake = engine(seqs=12, snapshots=16, budget=600)
    prompts = [text(seed, 100) for seed in range(12)]
    for index, prompt in enumerate(prompts):
        fake.add(str(index), prompt, 50)
    fake.drain()
    assert [cached(fake, [*prompt, 1]) for prompt in prompts] == [96] * 12


def test_a_long_output_evicts_its_own_snapshots_first():
    fake = engine(snapshots=3)
    cached(fake, text(0, 17))
    cached(fake, [1], max_tokens=200)
    assert cached(fake, text(0, 17)) == 12


@pytest.mark.parametrize(("prompt_len", "extra_steps"), [(INTERVAL, 0), (30, 1)])
def test_many_prompts_stop_for_their_snapshots_in_the_same_step(prompt_len, extra_steps):
    def num_steps(snapshots):
        fake = engine(snapshots=snapshots, seqs=32, budget=240)
        for seed in range(32):
            fake.add(str(seed), text(seed, prompt_len), 4)
        fake.drain()
        return len(fake.runner.batches)

    assert num_steps(64) <= num_steps(0) + extra_steps


def test_a_hybrid_hit_needs_the_pages_too():
    fake = engine(pages=12)
    cached(fake, text(0, 40))
    assert cached(fake, text(0, 40)) == 36
    cached(fake, text(1, 44))
    assert [cached(fake, text(0, 40)) for _ in range(2)] == [0, 36]


def test_a_preempted_request_goes_on_from_its_snapshot():
    fake = engine(pages=24)
    fake.add("old", [1], 40)
    fake.add("new", text(0, 22), 60)
    fake.drain()
    assert fake.scheduler.num_preemptions == 1
    assert [one.num_computed for batch in fake.runner.batches for one in batch.admissions] == [0, 0, 48]


def test_adapters_and_long_rope_are_in_the_key():
    fake = engine(windows=(), threshold=50)
    assert [cached(fake, text(0, 40), adapter=adapter) for adapter in ("", "a", "a", "")] == [0, 0, 36, 36]
    assert cached(fake, text(0, 51)) == 0


@pytest.mark.parametrize("overlap", [True, False])
def test_the_snapshots_of_a_request_that_is_not_finite_leave_the_cache(overlap):
    fake = engine(windows=(), overlap=overlap)
    fake.runner.replicas[0].is_spoilt = lambda tokens: len(tokens) == 52
    fake.engine.add_request("bad", {"prompt_token_ids": text(0, 40)}, SamplingParams(max_tokens=30, ignore_eos=True))
    while fake.engine.has_unfinished_requests():
        results = fake.engine.step()
    [output] = results[0].outputs
    assert output.finish_reason == "error"
    fake.runner.replicas[0].is_spoilt = lambda tokens: False
    assert cached(fake, text(0, 40) + output.token_ids) == 0


@pytest.mark.parametrize("forget", ["reset_prefix_cache", "sleep", "invalidate_cache"])
def test_snapshots_are_forgotten_with_the_pages(forget):
    fake = engine(windows=())
    cached(fake, text(0, 40))
    getattr(fake.core, forget)(*[lambda: None] * (forget == "invalidate_cache"))
    fake.core.is_asleep = False
    assert cached(fake, text(0, 40)) == 0


def test_a_wrong_state_would_be_seen(monkeypatch):
    fake = engine(windows=())
    cached(fake, text(0, 40))
    monkeypatch.setattr(SnapshotManager, "take_copies", lambda manager: ([], []))
    with pytest.raises(AssertionError):
        cached(fake, text(0, 40))


@pytest.mark.slow
def test_an_interrupt_at_any_line_leaves_no_wrong_snapshot_or_routing():
    for line in range(0, 100_000, 5):
        fake = engine(pages=10, page_size=2, budget=6, snapshots=3, interval=4)
        fake.add("siblings", text(0, 7), 8, n=2)
        fake.add("routed", text(0, 9), 8, routed_experts=True)
        was_interrupted = interrupt_at_line(line, lambda fake=fake: [fake.core.step() for _ in range(20)])
        fake.drain()
        if not was_interrupted:
            break
    assert line > 1000
