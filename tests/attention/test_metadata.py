import jax.numpy as jnp
import numpy as np
import pytest

from jax_runner.attention import AttentionConfig, PagedCache, Rope, build_metadata, paged_attention, plan_attention
from jax_runner.attention.paged.suite import CASES

SHAPE = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 64}
BATCH = {
    "query_lens": [3, 1],
    "num_computed": [0, 20],
    "prompt_lens": [3, 9],
    "page_table": [[0, 0], [1, 2]],
    "num_tokens": 4,
    "page_size": 16,
}


def test_metadata_of_a_mixed_batch():
    _, _, metadata = CASES["mixed"].sample().inputs()
    assert metadata.is_prefilling.tolist() == [False, True, True, False, True, False, False]
    assert metadata.prompt_lens.tolist() == [1, 5, 300, 0, 100, 101, 0]
    assert metadata.seq_lens.tolist() == [70, 5, 21, 0, 100, 300, 0]
    assert metadata.positions.tolist() == [69, *range(5), 20, *range(30, 100), 299] + [0] * 18


def test_several_draft_tokens_are_not_prefill():
    _, _, metadata = CASES["drafts"].sample().inputs()
    assert not metadata.is_prefilling.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_tokens": 3, "page_table": np.zeros((2, 2))}, "add up to 4"),
        ({"prompt_lens": [3]}, "one entry per request"),
        ({"query_lens": [3, -1]}, "request 1 has a negative length"),
        ({"table_rows": [0, 2]}, "request 1 has no row"),
        ({"num_computed": [0, 32]}, "request 1 is longer than the 32 tokens"),
        ({"mixed": False}, "request 0 is prefilling"),
        ({"prompt_lens": [0, 9]}, "request 0 is past its prompt"),
        ({"decode_query_len": 9}, "between 1 and 8"),
        ({"decode_query_len": 0}, "request 1 is past its prompt"),
        ({"decode_query_len": 0, "mixed": False}, "between 1 and 8, not 0"),
        ({"encoder_seq_lens": [5]}, "one entry per request"),
        ({"encoder_seq_lens": [5, 0]}, "request 1 has an encoder_seq_lens under 1"),
        ({"encoder_seq_lens": [33, 5]}, "request 0 is longer than the 32 tokens"),
    ],
)
def test_a_bad_batch_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        build_metadata(**BATCH | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_kv_heads": 3}, "must divide"),
        ({"sliding_window": 0}, "sliding_window must be at least 1"),
        ({"rope": Rope((1.0,) * 33)}, "33 frequencies"),
        ({"sliding_window": 4, "is_causal": False}, "sliding_window=4 needs is_causal=True"),
        ({"scale": 0.0}, "scale"),
        ({"score_cap": 0.0}, "score_cap must be above 0"),
        ({"score_cap": float("inf")}, "score_cap must be above 0 and finite"),
        ({"dtype": "int8"}, "dtype"),
        ({"gpu": "h200"}, "gpu"),
    ],
)
def test_a_bad_config_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        AttentionConfig(**SHAPE | change)


@pytest.mark.parametrize(
    ("shape", "dtype", "layer", "message"),
    [
        ((4, 4, 64), "bfloat16", 0, r"needs bfloat16\[n, 8, 64\]"),
        ((4, 8, 64), "float32", 0, "qkv is float32"),
        ((3, 8, 64), "bfloat16", 0, "qkv has 3 tokens"),
        ((4, 8, 64), "bfloat16", 1, "layer must be between 0 and 0"),
    ],
)
def test_a_bad_call_keeps_the_cache(shape, dtype, layer, message):
    config = AttentionConfig(**SHAPE)
    cache, plan = PagedCache.zeros(config, num_pages=3), plan_attention(config, build_metadata(**BATCH))
    with pytest.raises(ValueError, match=message):
        paged_attention(config, jnp.zeros(shape, dtype), cache, plan, layer)
    assert not cache.keys.is_deleted()


@pytest.mark.parametrize(
    ("has_sinks", "options", "message"),
    [
        (True, {}, "has_sinks=True"),
        (False, {"sinks": np.zeros(4, np.float32)}, "has_sinks=False"),
        (True, {"sinks": np.zeros(3, np.float32)}, r"sinks is float32\[3\]"),
        (True, {"sinks": np.zeros(4, np.int32)}, r"sinks is int32\[4\]"),
        (False, {"write_cache": False}, r"the config needs bfloat16\[n, 4, 64\]"),
    ],
)
def test_sinks_and_queries_must_fit_the_call(has_sinks, options, message):
    config = AttentionConfig(**SHAPE, has_sinks=has_sinks)
    plan = plan_attention(config, build_metadata(**BATCH))
    with pytest.raises(ValueError, match=message):
        paged_attention(config, jnp.zeros((4, 8, 64), "bfloat16"), PagedCache.zeros(config, 3), plan, **options)


def test_cross_attention_has_no_causal_mask_and_only_reads():
    metadata = build_metadata(**BATCH, encoder_seq_lens=[5, 30])
    with pytest.raises(ValueError, match="encoder_seq_lens needs a config with is_causal=False"):
        plan_attention(AttentionConfig(**SHAPE), metadata)
    config = AttentionConfig(**SHAPE, is_causal=False)
    cache = PagedCache.zeros(config, num_pages=3)
    with pytest.raises(ValueError, match="encoder_seq_lens needs write_cache=False"):
        paged_attention(config, jnp.zeros((4, 8, 64), "bfloat16"), cache, plan_attention(config, metadata))
    assert not cache.keys.is_deleted()


def test_rope_takes_arrays_and_refuses_half_a_longrope():
    assert {Rope(np.ones(2)), Rope([1, 1])} == {Rope((1.0, 1.0))}
    for bad in ({"long_threshold": 5}, {"long_frequencies": [1]}, {"long_frequencies": [1, 2], "long_threshold": 5}):
        with pytest.raises(ValueError, match="long"):
            Rope([1], **bad)


def test_a_plan_serves_its_own_config_only():
    config, other = AttentionConfig(**SHAPE), AttentionConfig(**SHAPE, sliding_window=2)
    qkv, plan = jnp.zeros((4, 8, 64), "bfloat16"), plan_attention(other, build_metadata(**BATCH))
    with pytest.raises(ValueError, match="same config"):
        paged_attention(config, qkv, PagedCache.zeros(config, num_pages=3), plan)
