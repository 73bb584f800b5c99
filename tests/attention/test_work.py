"""How a batch is cut into the kernels' blocks."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_runner.attention import AttentionConfig, build_metadata
from jax_runner.attention.samples import PADDING, Row, decoding
from jax_runner.attention.work import WHOLE, max_partials, max_splits, plan_kernel_work

BLOCK_LEN, TILE = 128, 64
LLAMA_8B = {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128, "backend": "mosaic"}
plan = jax.jit(plan_kernel_work, static_argnums=(0, 2))


def work_of(rows, num_tokens, **shape):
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
    return config, metadata, jax.tree.map(np.asarray, plan(config, metadata, BLOCK_LEN))


def test_one_long_request_fills_an_h100_evenly():
    for kv_heads in (1, 8, 32):
        _, _, work = work_of([decoding(32768)], 1, num_kv_heads=kv_heads)
        lengths = np.trim_zeros(work.decode.ends - work.decode.starts)
        assert len(lengths) * kv_heads >= 132
        assert lengths.max() - lengths.min() <= TILE


def test_a_chunk_beside_200_decodes_costs_its_real_tokens_and_contexts():
    contexts = np.random.default_rng(0).integers(2, 4000, 200)
    rows = [Row(1000, 2000, 5000), *map(decoding, contexts), *[PADDING] * 55]
    _, _, work = work_of(rows, 8192)
    chunk = work.prefill.counts[work.prefill.reqs == 0]
    assert sorted(chunk) == [2000 % BLOCK_LEN] + [BLOCK_LEN] * (2000 // BLOCK_LEN)
    assert (work.decode.ends - work.decode.starts)[work.decode.reqs > 0].sum() == contexts.sum()
    assert not work.merges.counts.any()  # the batch already fills the GPU


rows = st.one_of(
    st.just(PADDING),
    st.builds(decoding, st.integers(9, 300) | st.integers(9, 32768), st.integers(1, 8)),
    st.builds(Row, st.integers(0, 2000), st.integers(1, 300), st.just(3000)),
)


@settings(max_examples=60)
@given(st.lists(rows, min_size=12, max_size=12), st.sampled_from([None, 700]), st.sampled_from([3, 132]))
def test_every_token_and_position_is_covered_once(rows, window, num_sms):
    config, metadata, work = work_of(rows, 3600, sliding_window=window, num_sms=num_sms)
    (blocks, splits, merges, _), partials = work, []
    for req, row in enumerate(rows):
        if row.query_len and row.is_prefilling:
            ours = zip(blocks.offsets[blocks.reqs == req], blocks.counts[blocks.reqs == req], strict=True)
            assert sorted(token for first, count in ours for token in range(first, first + count)) == [
                *range(row.query_len)
            ]
        elif row.query_len:
            ours = (splits.reqs == req) & (splits.starts < splits.ends)
            first = max(0, row.computed + 1 - window) if window else 0
            assert [*splits.starts[ours], row.computed + row.query_len] == [first, *splits.ends[ours]]
            assert not (splits.starts[ours][1:] % TILE).any()
            merge = (merges.reqs == req) & (merges.counts > 0)
            if ours.sum() == 1:
                assert splits.partials[ours] == [WHOLE] and not merge.any()
            else:
                [start], [count] = merges.first_partials[merge], merges.counts[merge]
                assert splits.partials[ours].tolist() == [*range(start, start + count)]
                assert count <= max_splits(config)
                partials += range(start, start + count)
    assert len(set(partials)) == len(partials)
    assert all(partial < max_partials(config, metadata) for partial in partials)
