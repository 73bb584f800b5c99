"""Sliding windows and recurrent state in the whole engine."""

import dataclasses

import pytest

from jax_runner.attention import AttentionConfig
from jax_runner.config.engine import EngineConfig
from jax_runner.models.cache_spec import PagedCacheSpec, StateSpec
from jax_runner.runner.memory import sizing
from jax_runner.runner.step.cache_groups import CacheGroups
from tests import reference
from tests.support import tiny
from tests.support.helpers import as_prompt, assert_matches, generate, greedy

SLOT_BYTES = 3 * 4 * (8 * 16 * 12 + 2 * (128 + 24))  # of granite-hybrid: layers, float32, SSM and convolution
BLOCK_BYTES = 2 * 2 * 16 * 16 * 4


@pytest.mark.parametrize(("sliding", "full", "depth", "tables"), [(22, 4, 4, 7), (52, 10, 10, 7), (13, 12, 3, 9)])
def test_groups_are_cut_into_few_tables_with_little_waste(sliding, full, depth, tables):
    layers = [AttentionConfig(num_heads=1, num_kv_heads=1, head_dim=8, sliding_window=size) for size in (4, None)]
    groups = CacheGroups(tuple(map(PagedCacheSpec, layers)), (sliding, full))
    assert (groups.depth, len(groups.windows)) == (depth, tables)


@dataclasses.dataclass(frozen=True)
class NamedParts(PagedCacheSpec):
    widths: tuple[tuple[str, int], ...]

    @property
    def parts(self):
        return tuple(StateSpec(name, (16, width), "bfloat16") for name, width in self.widths)


def pool_shapes(*groups):
    """Of a pool of 10 pages, for groups of two layers each."""
    layer = AttentionConfig(num_heads=1, num_kv_heads=1, head_dim=8)
    specs = tuple(NamedParts(layer, tuple(widths.items())) for widths in groups)
    pool = CacheGroups(specs, (2,) * len(specs)).cache_shapes(10, num_slots=1).pages
    return {name: part.shape for name, part in pool.items()}


def test_the_pool_has_the_parts_that_the_specs_name():
    assert pool_shapes({"latent": 72}) == {"latent": (20, 16, 72)}
    # The second group's two layers take the room of one of the first's, so the pool is one layer deep.
    wide, half = {"keys": 24, "values": 16}, {"keys": 12, "values": 8}
    assert pool_shapes(wide, half) == {"keys": (10, 16, 24), "values": (10, 16, 16)}
    with pytest.raises(ValueError, match="need the same parts in one ratio"):
        pool_shapes(wide, {"keys": 16, "values": 24})


@pytest.mark.parametrize(
    ("model", "sliding", "full"), [pytest.param("mistral", 1, 0, marks=pytest.mark.slow), ("gemma3", 2, 1)]
)
def test_a_request_of_ten_windows_holds_one_window_and_one_chunk(make_llm, model, sliding, full):
    llm, [case] = make_llm(model), reference.load(model)[-1:]
    llm.llm_engine.add_request("long", as_prompt(case), greedy(max_tokens=10 * tiny.WINDOW - len(case["prompt"])))
    pool = llm.engine.core._router.schedulers[0].kv_cache.pool
    while llm.llm_engine.has_unfinished_requests():
        results = llm.llm_engine.step()
        whole = -(-max(llm.stats().num_actual_tokens, len(case["prompt"])) // 16)
        assert llm.engine.runner.limits.num_pages - pool.num_free <= sliding * 4 + full * whole  # 20 + 32 tokens
    assert results[0].outputs[0].token_ids[:20] == case["tokens"]


def test_a_pool_of_one_window_serves_any_length(make_llm, caplog):
    assert_matches(make_llm("mistral", num_gpu_blocks_override=3, max_model_len=256), reference.load("mistral")[-3:])
    make_llm("gemma3", num_gpu_blocks_override=4)
    assert caplog.messages == ["max_model_len is lowered from 256 to 96, which the KV cache can hold"]


def test_prefix_caching_is_off_with_one_line_if_no_snapshot_has_room(make_llm, caplog):
    size = sizing.state_bytes_of(make_llm("mamba2").engine.runner.plan)
    llm, cases = make_llm("mamba2", kv_cache_memory_bytes=size), reference.load("mamba2")[-2:]
    assert [result.num_cached_tokens for _ in range(2) for result in assert_matches(llm, cases)] == [0] * 4
    make_llm("mamba2", kv_cache_memory_bytes=size, enable_prefix_caching=False)
    [line] = caplog.messages
    assert "prefix caching is off" in line


def test_more_short_prompts_than_a_step_can_start(make_llm):
    llm, [case] = make_llm("mamba2", max_num_seqs=32), reference.load("mamba2")[:1]
    outputs = generate(llm, [as_prompt(case)] * 32, greedy(max_tokens=3))
    assert [output.token_ids for output in outputs] == [case["tokens"][:3]] * 32


def test_snapshots_take_only_what_is_spare(make_llm):
    def sizes(spare_bytes, **options):
        limits = make_llm(
            "granite-hybrid", kv_cache_memory_bytes=4 * SLOT_BYTES + spare_bytes, **options
        ).engine.runner.limits
        assert limits.num_blocks == (spare_bytes - limits.num_snapshots * SLOT_BYTES) // BLOCK_BYTES
        return limits.num_snapshots, limits.max_model_len

    assert sizes(12 * SLOT_BYTES) == (3, 256)
    assert sizes(1000 * SLOT_BYTES) == (16, 256)
    long = {"hf_overrides": {"max_position_embeddings": 4096}}
    assert sizes(256 * BLOCK_BYTES + SLOT_BYTES, **long) == (1, 4096)
    assert sizes(255 * BLOCK_BYTES, **long) == (0, 4080)


@pytest.mark.parametrize(("spare_slots", "num_snapshots"), [(0, 0), (8, 2)])
def test_given_blocks_fit_before_any_snapshot(make_llm, spare_slots, num_snapshots):
    plan = make_llm("granite-hybrid").engine.runner.plan
    sketch = dataclasses.replace(plan, limits=dataclasses.replace(plan.limits, num_snapshots=0))
    available = sizing.fixed_bytes_of(sketch) + 64 * BLOCK_BYTES + spare_slots * SLOT_BYTES
    limits = sizing.fit_to_bytes(sketch, EngineConfig(num_gpu_blocks_override=64), available).limits
    assert (limits.num_blocks, limits.num_snapshots) == (64, num_snapshots)


def test_state_and_pages_share_the_memory_budget(make_llm, monkeypatch, device):
    def sizes(**options):
        limits = make_llm("granite-hybrid", **options).engine.runner.limits
        return limits.max_num_seqs, limits.num_blocks

    assert sizes(kv_cache_memory_bytes=4 * SLOT_BYTES + 20 * BLOCK_BYTES + 5) == (4, 20)
    assert sizes(kv_cache_memory_bytes=6 * SLOT_BYTES, max_num_seqs=None) == (3, 3 * SLOT_BYTES // BLOCK_BYTES)
    with pytest.raises(
        ValueError, match=f"less than the {4 * SLOT_BYTES:,} bytes of recurrent state for max_num_seqs=4"
    ):
        sizes(kv_cache_memory_bytes=3 * SLOT_BYTES)
    if device.platform == "cpu":
        monkeypatch.setattr(sizing, "_CPU_POOL_BYTES", 10 * SLOT_BYTES)
        # Of the five slots that half of it holds, one gives way to snapshots, which a CPU keeps beside it.
        assert sizes(max_num_seqs=None, num_gpu_blocks_override=None) == (4, 6 * SLOT_BYTES // BLOCK_BYTES)
