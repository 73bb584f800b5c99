"""Sizing the pool. A GPU's allocator is stood in for by a count of JAX's live arrays."""

import gc
import types

import jax
import pytest

from jax_runner.runner.device import allocator
from jax_runner.runner.device.allocator import GpuMemory, gpu_memory
from jax_runner.runner.device.driver import CardMemory
from jax_runner.runner.memory import sizing
from tests import reference
from tests.support.helpers import as_prompt, assert_matches, generate, greedy

CASES = reference.load("llama")
PAGE_BYTES = 2 * 2 * 2 * 16 * 16 * 4  # layers, keys and values, heads, tokens, head size, float32
CARD = 8 << 20


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.fixture
def used():
    """Bytes on the device since the test began. The collector is off, so that a reference cycle shows as a leak."""
    gc.collect()
    gc.disable()
    before = live_bytes()
    yield lambda: live_bytes() - before
    gc.enable()


@pytest.fixture
def small_gpu(monkeypatch, used, device):
    if device.platform == "gpu":
        pytest.skip("a real GPU's work space doesn't fit the stand-in")

    def memory_of(device):
        free = int(0.9 * CARD) - used()
        return GpuMemory(CARD, free, largest_block=free)

    monkeypatch.setattr(allocator, "gpu_memory", memory_of)


@pytest.mark.parametrize(
    ("stats", "unclaimed", "free", "contiguous"),
    [
        ({"bytes_limit": 60, "pool_bytes": 60, "bytes_in_use": 10}, 19, 50, 50),  # a fixed pool
        ({"bytes_limit": 60, "pool_bytes": 60, "bytes_in_use": 10, "largest_free_block_bytes": 30}, 19, 50, 30),
        ({"bytes_limit": 80, "pool_bytes": 60, "bytes_in_use": 10}, 19, 69, 50),  # one that may grow
        ({"bytes_limit": 60, "pool_bytes": 16, "bytes_in_use": 10}, 4, 10, 6),  # beside another process
        ({"bytes_limit": 60, "bytes_in_use": 10}, 19, 50, 50),  # cuda_async
        (None, 33, 33, 33),
    ],
)
def test_the_driver_says_how_large_the_card_is(monkeypatch, stats, unclaimed, free, contiguous):
    monkeypatch.setattr("jax_runner.runner.device.driver.memory", lambda ordinal: CardMemory(80, unclaimed))
    found = gpu_memory(types.SimpleNamespace(platform="gpu", local_hardware_id=0, memory_stats=lambda: stats))
    assert (found.card, found.free, found.contiguous) == (80, free, contiguous)


def test_the_pool_takes_its_bytes(make_llm):
    assert make_llm(kv_cache_memory_bytes=40 * PAGE_BYTES + 5).stats().num_blocks == 40


def test_a_default_length_is_lowered_with_one_line(make_llm, caplog):
    llm = make_llm(num_gpu_blocks_override=2)
    assert caplog.messages == ["max_model_len is lowered from 256 to 32, which the KV cache can hold"]
    with pytest.raises(ValueError, match=r"prompt 0 has 33 tokens.*max_model_len=32.*KV cache"):
        generate(llm, as_prompt(CASES[4]))
    [output] = generate(llm, as_prompt(CASES[2]), greedy(max_tokens=1000))
    assert (output.token_ids, output.finish_reason) == (CASES[2]["tokens"][:16], "length")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 100, "num_gpu_blocks_override": 6}, "max_model_len=100 can never fit.*6 blocks.*96 tokens"),
        ({"kv_cache_memory_bytes": 100}, "kv_cache_memory_bytes=100 gives 0 blocks"),
        ({"num_gpu_blocks_override": 10**9}, "num_gpu_blocks_override=1000000000, the engine needs 7,629"),
        ({"gpu_memory_utilization": 1e-9}, "gpu_memory_utilization=1e-09, the engine needs"),
        ({"max_model_len": 257}, "max_model_len=257 is above this model's 256"),
    ],
)
def test_a_given_value_fits_or_is_refused(make_llm, options, message):
    with pytest.raises(ValueError, match=message):
        make_llm(**options)


def test_a_long_context_model_starts_with_a_modest_pool_on_a_cpu(make_llm, device, monkeypatch):
    if device.platform != "cpu":
        pytest.skip("is about the CPU's default")
    monkeypatch.setattr(sizing, "_CPU_POOL_BYTES", 100 * PAGE_BYTES)
    options = {"hf_overrides": {"max_position_embeddings": 131072}, "num_gpu_blocks_override": None}
    assert make_llm(**options).stats().num_blocks == 100
    assert make_llm(**options, max_model_len=3200).stats().num_blocks == 200


def test_the_engine_stays_within_its_share_of_a_gpu(make_llm, small_gpu, used):
    llm = make_llm(gpu_memory_utilization=0.5)
    assert 0.3 * CARD < used() < 0.5 * CARD
    assert_matches(llm, CASES)
    with pytest.raises(ValueError, match=r"gpu_memory_utilization=1 asks for.*XLA_CLIENT_MEM_FRACTION"):
        make_llm(gpu_memory_utilization=1)


def test_building_an_engine_again_takes_the_old_ones_memory_and_loses_nothing(make_llm, small_gpu, used):
    old = make_llm(num_gpu_blocks_override=None)
    old.llm_engine.add_request("running", as_prompt(CASES[3]), greedy())
    for _ in range(5):
        old.llm_engine.step()
    new = make_llm(num_gpu_blocks_override=None)
    assert new.stats().num_blocks > 0.9 * old.stats().num_blocks
    assert used() < 0.9 * CARD
    assert_matches(new, CASES)

    while old.llm_engine.has_unfinished_requests():
        results = old.llm_engine.step()
    assert results[0].outputs[0].token_ids == CASES[3]["tokens"]
    assert used() < 0.9 * CARD
    assert_matches(new, CASES)


def test_two_engines_that_evict_each_other_at_every_step_both_finish(make_llm, small_gpu, caplog):
    engines = [make_llm(num_gpu_blocks_override=None).llm_engine for _ in range(2)]
    case = CASES[-1]
    assert len(case["prompt"]) > 32  # so one step doesn't even reach a token
    finished = []
    for engine in engines:
        engine.add_request("only", as_prompt(case), greedy(max_tokens=4))
    for engine in engines * 4:
        finished += [result.outputs[0].token_ids for result in engine.step() if result.finished]
    assert finished == [case["tokens"][:4]] * 2
    assert caplog.text.count("another LLM needed this one's memory") == 2


def test_an_engine_that_moved_its_weights_out_comes_back(llm):
    llm.engine.runner.device_state.offload(weights_too=True)
    assert_matches(llm, CASES)


def test_twenty_engines_leave_nothing_behind(make_llm, used):
    kept = []
    for index in range(20):
        llm = make_llm()  # as a cell that is run again does
        llm.update_weights(llm.model)
        next(llm.stream("text", greedy(min_tokens=1)))
        if index % 2:
            llm.close()
            kept.append(llm)
    assert used() < 1000


@pytest.mark.parametrize("how", ["close", "drop"])
def test_device_memory_is_freed(make_llm, used, how):
    llm = make_llm()
    generate(llm, "text", greedy(logprobs=1, stop_token_ids=range(300)))  # ends with a step in flight
    assert used() > 64 * PAGE_BYTES
    if how == "close":
        llm.close()
    else:
        del llm
    assert used() < 1000  # the programs' constants
