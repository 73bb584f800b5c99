"""Engines of published sizes start on a model of XLA's allocator, and hold what they were given."""

import itertools
import os

import jax
import pytest

from jax_runner.runner.memory.sizing import USABLE_FRACTION, fixed_bytes_of
from jax_runner.runner.memory.work_space import total_bytes
from tests.runner import bfc
from tests.runner.modelled_gpu import CAN_GROW, GIB, MIB, VARIABLES, ModelledGpu
from tests.support.helpers import mostly_slow

pytestmark = pytest.mark.oldest

LLAMA, SMALL, HYBRID = "Llama-3.1-8B", "Llama-3.2-1B", "Granite-4.0-H-Micro"
ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
ROUNDING = 1e-6  # of a share, to whole chunks


@pytest.fixture
def make_gpu(monkeypatch, tmp_path):
    def make(card="h100", variables=None, started=False):
        gpu = ModelledGpu(card, monkeypatch, tmp_path)
        for name, value in (variables or {}).items():
            monkeypatch.setenv(name, value)
        return gpu.start_jax() if started else gpu

    return make


def used_share(gpu, llm):
    plan = llm.engine.runner.plan
    return (fixed_bytes_of(plan) + total_bytes(plan.cache.pages)) / gpu.card.total


def assert_runs(gpu, llm):
    gpu.step(llm)
    llm.sleep()
    gpu.step(llm)


def test_a_small_stray_array_leaves_the_pool_and_so_the_programs_as_they_are(make_gpu):
    gpu = make_gpu(started=True)
    with gpu.engine(LLAMA) as first:
        num_blocks = first.stats().num_blocks
    stray = gpu.array(4 * MIB)  # two blocks
    assert gpu.engine(LLAMA).stats().num_blocks == num_blocks
    del stray


def test_the_model_has_the_fault_that_the_engine_must_avoid():
    """Regions double and never join, so two arrays that fit the limit together find no place."""
    allocator = bfc.Allocator(bfc.Card(80 * GIB, 80 * GIB), limit=60 * GIB)
    allocator.allocate(9 * GIB)
    allocator.allocate(20 * GIB)
    assert allocator.pool_bytes == (16 + 32) * GIB
    with pytest.raises(bfc.OutOfMemory):
        allocator.allocate(20 * GIB)


def test_the_model_splits_and_joins_chunks():
    allocator = bfc.Allocator(bfc.Card(80 * GIB, 80 * GIB), limit=60 * GIB, initial=60 * GIB)
    first, second, third = (allocator.allocate(20 * GIB) for _ in range(3))
    allocator.free(first)
    allocator.free(third)
    assert allocator.stats()["largest_free_block_bytes"] == 20 * GIB
    allocator.free(second)
    assert allocator.stats()["largest_free_block_bytes"] == 60 * GIB


# With the smallest share that has room for the model.
SETUPS = [
    ("h100", LLAMA, 0.3),
    ("h100", "Qwen2.5-7B", 0.3),
    ("h100", HYBRID, 0.2),
    ("b200", LLAMA, 0.2),
    ("a6000", LLAMA, 0.5),
    ("a6000", SMALL, 0.1),
    ("t4", SMALL, 0.3),
    ("t4", "SmolLM2-135M", 0.1),
]
SHARES = [
    (card, model, share)
    for (card, model, smallest), share in itertools.product(
        SETUPS, (0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.75, 0.8, 0.9, 0.95)
    )
    if share >= smallest
]
QUICK_SHARES = [
    *[("h100", LLAMA, share) for share in (0.5, 0.7, 0.75, 0.9)],
    ("a6000", LLAMA, 0.5),
    ("h100", HYBRID, 0.3),
    ("t4", SMALL, 0.8),
]


@pytest.mark.parametrize("variables", [{}, ON_DEMAND], ids=["plain", "on demand"])
@pytest.mark.parametrize("case", mostly_slow(SHARES, QUICK_SHARES), ids=str)
def test_every_share_starts_and_holds_no_more(make_gpu, caplog, case, variables):
    card, model, share = case
    gpu = make_gpu(card, variables)
    llm = gpu.engine(model, gpu_memory_utilization=share)
    assert_runs(gpu, llm)
    assert gpu.held <= share + ROUNDING
    assert used_share(gpu, llm) > USABLE_FRACTION**2 * share  # a start on half the cache would be no cure
    assert "in one block" not in caplog.text


@pytest.mark.parametrize("variables", [{}, ON_DEMAND], ids=["plain", "on demand"])
def test_a_share_of_the_whole_card_starts(make_gpu, variables):
    gpu = make_gpu(variables=variables)
    llm = gpu.engine(LLAMA, gpu_memory_utilization=1)
    assert_runs(gpu, llm)
    assert used_share(gpu, llm) > 0.85


@pytest.mark.parametrize(
    ("model", "options", "variables"),
    [
        (LLAMA, {"kv_cache_memory_bytes": GIB}, {}),
        (LLAMA, {"kv_cache_memory_bytes": 50 * GIB}, {}),
        (SMALL, {"num_gpu_blocks_override": 512}, {}),
        (SMALL, {"num_gpu_blocks_override": 512}, ON_DEMAND),
        (HYBRID, {"kv_cache_memory_bytes": GIB}, {}),
    ],
)
def test_a_given_cache_holds_about_what_it_needs(make_gpu, model, options, variables):
    gpu = make_gpu(variables=variables)
    llm = gpu.engine(model, **options)
    assert_runs(gpu, llm)
    assert gpu.held < 2.05 * used_share(gpu, llm)  # regions are powers of two, and the trial has a few small ones


@pytest.mark.parametrize("name", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_the_users_own_fraction_holds(make_gpu, name):
    gpu = make_gpu(variables={name: "0.6"})
    assert_runs(gpu, gpu.engine(LLAMA))
    assert gpu.held == pytest.approx(0.6)
    with pytest.raises(ValueError, match=r"gpu_memory_utilization=0.8 asks for 63.29 GiB.*XLA_CLIENT_MEM_FRACTION"):
        gpu.engine(LLAMA, gpu_memory_utilization=0.8)


@pytest.mark.parametrize("options", [{"gpu_memory_utilization": 0.2}, {"num_gpu_blocks_override": 512}])
def test_no_setting_is_left_behind(make_gpu, options):
    make_gpu().engine(SMALL, **options)
    assert not os.environ.keys() & set(VARIABLES)
    assert jax.config.jax_pjrt_client_create_options is None


@pytest.mark.parametrize("variables", [{}, ON_DEMAND], ids=["plain", "on demand"])
@pytest.mark.parametrize("share", [None, 0.5, 0.75])
def test_an_engine_starts_in_a_jax_that_runs(make_gpu, variables, share):
    gpu = make_gpu(variables=variables, started=True)
    theirs = gpu.array(MIB)
    llm = gpu.engine(LLAMA, gpu_memory_utilization=share)
    assert_runs(gpu, llm)
    assert USABLE_FRACTION**2 * (share or 0.75) < used_share(gpu, llm) <= (share or 0.75)
    del theirs


def test_an_engine_takes_the_largest_block_that_a_trainer_has_left(make_gpu, caplog):
    gpu = make_gpu(variables=ON_DEMAND, started=True)
    theirs = [gpu.array(size * GIB) for size in (1.1, 2.2, 4.5, 9)]  # each wastes nearly half a region
    llm = gpu.engine(SMALL, gpu_memory_utilization=0.5)
    assert_runs(gpu, llm)
    assert "gpu_memory_utilization=0.5 asks for 39.55 GiB, and JAX has only 29.33 GiB in one block" in caplog.text
    del theirs


@pytest.mark.parametrize("variables", [{}, ON_DEMAND], ids=["plain", "on demand"])
def test_the_default_shrinks_beside_another_process(make_gpu, variables):
    gpu = make_gpu(variables=variables)
    gpu.card.free -= 36 * GIB
    llm = gpu.engine(LLAMA)
    assert_runs(gpu, llm)
    assert used_share(gpu, llm) > 0.45


def test_a_share_that_another_process_holds_is_refused(make_gpu):
    gpu = make_gpu()
    gpu.card.free = 30 * GIB
    with pytest.raises(ValueError, match=r"asks for 39.55 GiB, and other processes have left 30.00 GiB"):
        gpu.engine(LLAMA, gpu_memory_utilization=0.5)


@pytest.mark.parametrize("variables", [{}, ON_DEMAND], ids=["plain", "on demand"])
def test_two_large_engines_take_turns(make_gpu, variables):
    gpu = make_gpu(variables=variables)
    engines = [gpu.engine(LLAMA), gpu.engine(SMALL)]
    for llm in engines * 2:
        gpu.step(llm)
        assert used_share(gpu, llm) > 0.8
    assert gpu.held <= 0.9 + ROUNDING


def test_two_engines_that_fit_together_stay(make_gpu):
    gpu = make_gpu(variables={"XLA_CLIENT_MEM_FRACTION": "0.8"})
    engines = [gpu.engine(SMALL, gpu_memory_utilization=0.4) for _ in range(2)]
    for llm in engines:
        assert_runs(gpu, llm)
        assert all(one.engine.runner.device_state.is_intact for one in engines)


def test_an_engine_evicts_another_that_cuts_the_free_memory_in_two(make_gpu):
    gpu = make_gpu()
    large = gpu.engine(SMALL)
    large.sleep()
    spacer = gpu.array(20 * GIB)
    in_the_middle = gpu.engine("SmolLM2-135M", num_gpu_blocks_override=64)
    del spacer
    gpu.step(large)
    assert not in_the_middle.engine.runner.device_state.is_intact


@pytest.mark.skipif(not CAN_GROW, reason="needs the reservation that grows, of JAX 0.12.1")
def test_a_small_share_leaves_the_rest_to_its_own_process_too(make_gpu):
    gpu = make_gpu()
    first = gpu.engine(SMALL, gpu_memory_utilization=0.2)
    optimizer_state = gpu.array(12 * GIB)
    second = gpu.engine(LLAMA, gpu_memory_utilization=0.35)
    for llm in (first, second):
        assert llm.engine.runner.device_state.is_intact
        assert_runs(gpu, llm)
    del optimizer_state


def test_a_trainer_has_the_caches_memory_during_sleep(make_gpu):
    gpu = make_gpu()
    llm = gpu.engine(LLAMA, gpu_memory_utilization=0.7)
    llm.sleep()
    gpu.array(35 * GIB)
    gpu.step(llm)
    assert gpu.held <= 0.7 + ROUNDING


def test_waking_up_says_when_a_trainers_array_is_in_the_way(make_gpu):
    gpu = make_gpu()
    llm = gpu.engine(LLAMA)
    llm.sleep()
    activations = gpu.array(10 * GIB)
    kept = gpu.array(GIB)
    del activations
    with pytest.raises(RuntimeError, match=r"no room for this LLM's cache.* of them in one block"):
        llm.wake_up()
    del kept
    gpu.step(llm)
