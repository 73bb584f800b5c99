"""How a batch is cut into lists of work, and how those are dealt out among persistent blocks."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_runner.attention import AttentionConfig, build_metadata, plan_attention
from jax_runner.attention.paged.grids import DecodeGrid, PrefillGrid
from jax_runner.attention.paged.samples import PADDING, SampleRequest, decoding
from jax_runner.attention.paged.suite import trial_samples, with_few_sms
from jax_runner.attention.paged.work import WHOLE, max_partials, plan_kernel_work

BLOCK_LEN = 128
TILE = 64
H100_SMS = 132
LLAMA_8B = {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128, "backend": "hopper"}
plan = jax.jit(plan_kernel_work, static_argnums=(0, 2, 3))


def work_of(rows, num_tokens, num_partitions=33, **shape):
    config, (computed, query_lens, prompt_lens) = AttentionConfig(**LLAMA_8B | shape), np.array(rows).T
    metadata = build_metadata(
        query_lens=query_lens,
        num_computed=computed,
        prompt_lens=prompt_lens,
        page_table=np.zeros((len(rows), 2048), np.int32),
        num_tokens=num_tokens,
        page_size=16,
        decode_query_len=8,
    )
    return metadata, jax.tree.map(np.asarray, plan(config, metadata, BLOCK_LEN, num_partitions))


def tasks_of(grid, work):
    """Returns [3, tasks] each task's block, entry and group of heads."""
    blocks = np.arange(grid.num_blocks, dtype=np.int32)
    firsts, ends = np.broadcast_arrays(*grid.turns(work, blocks))
    turns = np.concatenate([np.arange(first, end, dtype=np.int32) for first, end in zip(firsts, ends, strict=True)])
    blocks = np.repeat(blocks, ends - firsts)
    return np.array([blocks, *grid.take(blocks, turns)])


def assert_each_once(tasks, num_entries, num_head_groups):
    assert sorted(map(tuple, tasks[1:].T)) == list(np.ndindex(num_entries, num_head_groups))


def tiles_by_block(grid, work):
    blocks, splits, _ = tasks_of(grid, work)
    return np.bincount(blocks, -(-work.ends[splits] // TILE) - work.starts[splits] // TILE, grid.num_blocks)


@pytest.mark.parametrize("kv_heads", [1, 8, 32])
@pytest.mark.parametrize("contexts", [[32768], [4096] * 34, [30000] + [1024] * 33], ids=["one", "34 x 4k", "skewed"])
def test_decodes_tiles_are_shared_out_equally(kv_heads, contexts):
    grid = DecodeGrid.fit(2 * H100_SMS, kv_heads)
    rows = [*map(decoding, contexts), *[PADDING] * (34 - len(contexts))]
    _, work = work_of(rows, 34, grid.num_partitions, num_kv_heads=kv_heads)
    tiles = tiles_by_block(grid, work.decode)
    assert 0.96 * 2 * H100_SMS <= grid.num_blocks <= 2 * H100_SMS
    assert tiles.sum() == kv_heads * sum(-(-context // TILE) for context in contexts)
    assert tiles.max() < tiles.mean() + 2.1


def test_short_contexts_are_not_split():
    _, work = work_of([decoding(context) for context in range(95, 129)], 34)
    assert not work.merges.counts.any()


def test_a_prompt_in_a_padded_bucket_has_only_its_own_tasks():
    rows = [*map(decoding, range(100, 300)), SampleRequest(0, 512, 512), *[PADDING] * 55]
    _, work = work_of(rows, 8192)
    grid = PrefillGrid.fit(H100_SMS, 32, work.prefill)
    tasks = tasks_of(grid, work.prefill)
    assert grid.num_blocks == H100_SMS
    assert_each_once(tasks, 512 // BLOCK_LEN, 32)
    assert np.bincount(tasks[0]).max() == 1
    used = slice(work.decode.first_splits[-1])
    assert (work.decode.ends - work.decode.starts)[used].sum() == sum(range(100, 300))


def test_a_long_prompts_causal_tiles_are_dealt_out_evenly():
    _, work = work_of([SampleRequest(0, 8192, 8192)], 8192)
    blocks, entries, _ = tasks_of(PrefillGrid.fit(H100_SMS, 32, work.prefill), work.prefill)
    tiles = np.bincount(blocks, work.prefill.blocks.offsets[entries] // BLOCK_LEN + 1)
    assert tiles.max() < 1.01 * tiles.mean()


def test_a_request_whose_encoder_left_no_keys_has_no_task():
    """Lengths on the device aren't checked, and a kernel would wait for ever for a task's first tile."""
    metadata, _ = work_of([decoding(9), SampleRequest(0, 4, 4)] * 2, 16)
    metadata = dataclasses.replace(metadata, encoder_seq_lens=np.array([0, 0, 70, 70], np.int32))
    work = plan(AttentionConfig(**LLAMA_8B, is_causal=False), metadata, BLOCK_LEN, 3)
    assert work.decode.reqs[: work.decode.first_splits[-1]].tolist() == [2]
    assert work.prefill.blocks.reqs[: work.prefill.num_used[0]].tolist() == [3]


@pytest.mark.parametrize("kv_heads", [1, 8, 32])
def test_the_trial_has_a_split_and_gives_blocks_several_tasks(kv_heads):
    config = with_few_sms(AttentionConfig(**LLAMA_8B | {"num_kv_heads": kv_heads}, num_sms=H100_SMS))
    *_, metadata = trial_samples(config, decode_query_len=1)[-1].inputs()
    work = plan_attention(config, metadata).work
    assert work.prefill.num_used[0] * config.num_heads > config.num_sms
    assert np.diff(work.decode.first_splits).max() > 1
    assert work.merges.counts.any()


rows = st.one_of(
    st.just(PADDING),
    st.builds(decoding, st.integers(9, 300) | st.integers(9, 32768), st.integers(1, 8)),
    st.builds(SampleRequest, st.integers(0, 2000), st.integers(1, 300), st.just(3000)),
)


@settings(max_examples=60)
@given(
    rows=st.lists(rows, min_size=12, max_size=12),
    window=st.sampled_from([None, 700]),
    num_partitions=st.sampled_from([1, 3, 33]),
)
def test_every_token_and_position_is_covered_once(rows, window, num_partitions):
    metadata, work = work_of(rows, 3600, num_partitions, sliding_window=window)
    blocks = jax.tree.map(lambda field: field[: work.prefill.num_used[0]], work.prefill.blocks)
    splits = jax.tree.map(lambda field: field[: work.decode.first_splits[-1]], work.decode)
    merges = work.merges
    partials = []
    for req, row in enumerate(rows):
        own_blocks = zip(blocks.offsets[blocks.reqs == req], blocks.counts[blocks.reqs == req], strict=True)
        tokens = sorted(token for first, count in own_blocks for token in range(first, first + count))
        assert tokens == [*range(row.query_len if row.is_prefilling else 0)]
        ours = splits.reqs == req
        merge = (merges.reqs == req) & (merges.counts > 0)
        if row.is_prefilling:
            assert not ours.any() and not merge.any()
            continue
        first = max(0, row.computed + 1 - window) if window else 0
        assert [*splits.starts[ours], row.computed + row.query_len] == [first, *splits.ends[ours]]
        assert not (splits.starts[ours][1:] % TILE).any()
        if ours.sum() == 1:
            assert splits.partials[ours] == [WHOLE] and not merge.any()
        else:
            [start], [count] = merges.first_partials[merge], merges.counts[merge]
            assert splits.partials[ours].tolist() == [*range(start, start + count)]
            assert count <= num_partitions
            partials += range(start, start + count)
    assert (blocks.counts > 0).all() and (splits.starts < splits.ends).all()
    assert len(set(partials)) == len(partials)
    assert all(partial < max_partials(metadata, num_partitions) for partial in partials)


@pytest.mark.parametrize(("max_blocks", "num_head_groups"), [(1, 3), (4, 6), (7, 2), (264, 8), (132, 142)])
def test_every_entry_is_taken_once_for_each_group_of_heads(max_blocks, num_head_groups):
    decode_grid = DecodeGrid.fit(max_blocks, num_head_groups)
    rows = [
        decoding(3000),
        SampleRequest(0, 700, 700),
        PADDING,
        decoding(9),
        SampleRequest(50, 129, 179),
        decoding(700),
    ]
    _, work = work_of(rows, 1024, decode_grid.num_partitions)
    prefill_grid = PrefillGrid.fit(max_blocks, num_head_groups, work.prefill)
    assert max(decode_grid.num_blocks, prefill_grid.num_blocks) <= max_blocks
    assert_each_once(tasks_of(prefill_grid, work.prefill), 6 + 2, num_head_groups)
    assert_each_once(tasks_of(decode_grid, work.decode), work.decode.first_splits[-1], num_head_groups)
