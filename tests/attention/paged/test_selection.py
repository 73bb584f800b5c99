"""A GPU is stood in for by the CPU with a compute capability, whose kernels are interpreted."""

import dataclasses
import functools
import sys
import types

import jax
import numpy as np
import pytest

from jax_runner.attention import AttentionConfig, Rope, plan_attention, select_backend
from jax_runner.attention.kernels import operation
from jax_runner.attention.paged import fp8
from jax_runner.attention.paged.mosaic import hopper as hopper_kernels
from jax_runner.attention.paged.mosaic import portable
from jax_runner.attention.paged.selection import ATTENTION
from jax_runner.attention.paged.suite import CASES, long_rope
from jax_runner.runner import kernel_backends

SHAPE = {"num_heads": 1, "num_kv_heads": 1, "head_dim": 64}


@pytest.mark.parametrize(
    ("capability", "shape", "expected"),
    [
        ("9.0", {"head_dim": 128, "rope": Rope((1.0,) * 10)}, "hopper:h100 portable:h100 xla:h100"),
        ("9.0", {"kv_cache_dtype": "fp8"}, "hopper:h100 portable:h100 xla:h100"),
        ("9.0", {"head_dim": 32, "is_causal": False}, "hopper:h100 portable:h100 xla:h100"),
        ("9.0", {"head_dim": 80}, "portable:h100 xla:h100"),
        ("9.0", {"page_size": 24}, "portable:h100 xla:h100"),
        ("9.0", {"head_dim": 512, "rope": Rope((1.0,) * 64)}, "hopper:h100 portable:h100 xla:h100"),
        ("9.0", {"head_dim": 1024}, "xla:h100"),
        ("9.0", {"head_dim": 24}, "xla:h100"),
        ("9.0", {"dtype": "float32"}, "xla:h100"),
        ("8.0", {}, "portable:a100 xla:a100"),
        ("8.9", {}, "portable:l4 xla:l4"),
        ("10.0", {}, "portable:b200 xla:b200"),
        ("12.0", {}, "portable:rtx5090 xla:rtx5090"),
        ("12.1", {}, "portable:a6000 xla:a6000"),
        ("7.5", {}, "xla:t4"),
        (None, {}, "xla:h100"),
    ],
)
def test_candidates_follow_the_gpu_and_the_shape(capability, shape, expected):
    config = AttentionConfig(**SHAPE | shape)
    found = map(config.with_backend, ATTENTION.candidates(config, "auto", capability))
    assert " ".join(f"{config.kernels}:{config.gpu}" for config in found) == expected


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("name", "capability", "head_dim", "expected"),
    [
        ("mosaic", "9.0", 64, "hopper"),
        ("mosaic", "9.0", 80, "portable"),
        ("mosaic", "8.0", 64, "portable"),
        ("mosaic", None, 64, "portable"),
        ("portable", "9.0", 64, "portable"),
    ],
)
def test_both_sets_of_kernels_are_mosaics(name, capability, head_dim, expected):
    config = kernel_backends.untried_attention(AttentionConfig(**SHAPE | {"head_dim": head_dim}), name, capability)
    assert (config.backend, config.kernels) == ("mosaic", expected)


def test_a_named_backend_says_why_it_cannot():
    with pytest.warns(UserWarning, match=r"mosaic .* needs an Ampere GPU or newer, and this one has .* 7\.5"):
        assert ATTENTION.first_choice(AttentionConfig(**SHAPE), "mosaic", "7.5").name == "xla"


def test_triton_is_refused_with_the_name_of_its_successor(make_llm):
    with pytest.raises(ValueError, match=r"attention_backend='triton' is gone, .* use 'mosaic'"):
        select_backend(AttentionConfig(**SHAPE), "triton")
    with pytest.raises(ValueError, match=r"attention_backend='triton' is gone, .* use 'mosaic'"):
        make_llm(attention_backend="triton")


def test_a_config_that_is_forced_onto_a_backend_that_cannot_run_it_is_refused():
    case = CASES["shared pages"]
    *_, metadata = case.sample().inputs()
    with pytest.raises(ValueError, match="the mosaic backend needs a Hopper GPU"):
        plan_attention(case.config_for("hopper", "8.0"), metadata)
    assert dataclasses.replace(case.config_for("portable", "8.0"), backend="xla").kernels == "xla"
    with pytest.raises(ValueError, match="kernels must be one of hopper, portable, xla, not 'flash'"):
        case.config_for("flash", "8.0")


@pytest.fixture
def hopper(monkeypatch, device):
    """Hopper's kernels really fail to compile here, and the portable ones run."""
    if device.platform != "cpu":
        pytest.skip("stands in for a GPU")
    with_backend = AttentionConfig.with_backend

    def interpreting_portable(config, backend):
        return dataclasses.replace(with_backend(config, backend), num_sms=2, interpret=backend.kernels == "portable")

    monkeypatch.setattr(operation, "compute_capability", lambda device: "9.0")
    monkeypatch.setattr(AttentionConfig, "with_backend", interpreting_portable)


def test_auto_passes_over_a_backend_that_does_not_compile(hopper):
    config = AttentionConfig(**SHAPE, rope=long_rope(32))
    with pytest.warns(
        UserWarning, match="the mosaic attention backend, with its hopper kernels, failed on cpu"
    ) as warnings:
        assert select_backend(config).kernels == "portable"
    assert len(warnings) == 1
    with pytest.raises(ValueError, match="attention_backend='mosaic' failed on cpu"):
        select_backend(config, "mosaic")


@pytest.mark.parametrize(("kernel", "scale"), [pytest.param("prefill", 0.11, marks=pytest.mark.slow), ("decode", 0.12)])
def test_auto_passes_over_a_backend_that_is_wrong(hopper, monkeypatch, kernel, scale):
    right, config = getattr(portable, kernel), AttentionConfig(**SHAPE, scale=scale)
    monkeypatch.setattr(portable, kernel, lambda config, *rest: right(dataclasses.replace(config, scale=0.2), *rest))
    monkeypatch.setattr(hopper_kernels, "unsupported_reason", lambda config: "is left out")
    with pytest.warns(UserWarning, match=r"with its portable kernels, disagrees with XLA on cpu: output\["):
        assert select_backend(config).backend == "xla"
    with pytest.raises(ValueError, match="attention_backend='portable' disagrees"):
        select_backend(config, "portable")


@pytest.mark.slow
def test_the_trial_runs_the_decode_kernel_of_drafts(hopper, monkeypatch):
    right = portable.decode

    def wrong_with_drafts(config, rows, cache, plan, *rest):
        scale = 0.2 if plan.metadata.decode_query_len > 1 else config.scale
        return right(dataclasses.replace(config, scale=scale), rows, cache, plan, *rest)

    monkeypatch.setattr(portable, "decode", wrong_with_drafts)
    config = AttentionConfig(**SHAPE, scale=0.13)
    assert select_backend(config, "portable", decode_query_lens=[1]).kernels == "portable"
    with pytest.raises(ValueError, match="attention_backend='portable' disagrees"):
        select_backend(config, "portable")
    with pytest.raises(ValueError, match=r"decode_query_lens must hold 1 to 8, not \[9\]"):
        select_backend(config, decode_query_lens=[9])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "fault", "fields"),
    [
        ("decode", lambda right, *arguments: right(*arguments[:-1], None), {"has_sinks": True}),
        ("prefill", lambda right, *arguments: right(*arguments[:-1], None), {"has_sinks": True, "scale": 0.1}),
        ("rotate_queries", lambda right, config, queries, plan: queries, {"rope": long_rope(16)}),
    ],
)
def test_the_trial_finds_dropped_sinks_and_unrotated_queries(hopper, monkeypatch, kernel, fault, fields):
    monkeypatch.setattr(portable, kernel, functools.partial(fault, getattr(portable, kernel)))
    with pytest.raises(ValueError, match="attention_backend='portable' disagrees"):
        select_backend(AttentionConfig(**SHAPE, **fields), "portable", decode_query_lens=[1])


def test_an_encoders_trial_finds_a_causal_mask_and_runs_no_decode(hopper, monkeypatch):
    right = portable.prefill
    monkeypatch.delattr(portable, "decode")
    monkeypatch.setattr(
        portable, "prefill", lambda config, *rest: right(dataclasses.replace(config, is_causal=True), *rest)
    )
    with pytest.raises(ValueError, match="attention_backend='portable' disagrees"):
        select_backend(AttentionConfig(**SHAPE, is_causal=False), "portable", decode_query_lens=[0])
    with pytest.raises(ValueError, match=r"decode_query_lens must hold 1 to 8, not \[0\]"):
        select_backend(AttentionConfig(**SHAPE), decode_query_lens=[0])


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "scale"), [("prefill", 0.11), ("decode", 0.12)])
def test_the_trial_runs_cross_attention(hopper, monkeypatch, kernel, scale):
    right = getattr(portable, kernel)

    def wrong_in_cross_attention(config, rows, cache, plan, *rest):
        if plan.metadata.encoder_seq_lens is not None:
            config = dataclasses.replace(config, scale=0.2)
        return right(config, rows, cache, plan, *rest)

    monkeypatch.setattr(portable, kernel, wrong_in_cross_attention)
    config = AttentionConfig(**SHAPE, is_causal=False, scale=scale)
    assert select_backend(config, "portable", decode_query_lens=[0]).kernels == "portable"
    with pytest.raises(ValueError, match=r"attention_backend='portable' disagrees .*, in cross-attention"):
        select_backend(config, "portable", decode_query_lens=[1])


@pytest.mark.slow
def test_sound_kernels_pass_the_trial_of_cross_attention(hopper):
    assert select_backend(AttentionConfig(**SHAPE, is_causal=False), "portable").kernels == "portable"


@pytest.mark.slow
def test_wide_heads_with_a_scale_of_one_pass_the_trial(hopper):
    config = dataclasses.replace(CASES["head size 512"].config, has_sinks=True, score_cap=50.0)
    assert select_backend(config, "portable", decode_query_lens=[1]).kernels == "portable"


@pytest.mark.slow
def test_the_trial_uses_an_fp8_cache(hopper, monkeypatch):
    config = AttentionConfig(**SHAPE, rope=long_rope(32), kv_cache_dtype="fp8")
    assert select_backend(config, "portable", decode_query_lens=[1]).kernels == "portable"
    monkeypatch.setattr(
        portable.dequantize, "fp8", types.SimpleNamespace(decode=lambda codes: fp8.decode(codes & 0xFE))
    )
    with pytest.raises(ValueError, match="attention_backend='portable' disagrees"):
        select_backend(dataclasses.replace(config, scale=0.15), "portable", decode_query_lens=[1])


def test_the_trial_finds_a_replay_that_keeps_its_first_runs_inputs(hopper, monkeypatch):
    right = portable.prefill
    runs = []

    def first_queries(queries):
        runs.append(np.array(queries))
        return runs[0]

    def stale(config, rows, *rest):
        return right(config, rows._replace(data=jax.pure_callback(first_queries, rows.data, rows.data)), *rest)

    monkeypatch.setattr(portable, "prefill", stale)
    with pytest.raises(ValueError, match=r"disagrees with XLA on cpu, when its program runs again \(run 2\)"):
        select_backend(AttentionConfig(**SHAPE, scale=0.14), "portable", decode_query_lens=[1])
    assert len(runs) == 4


@pytest.mark.parametrize(
    ("speculative_config", "expected"), [(None, {1}), ({"method": "ngram", "num_speculative_tokens": 3}, {4})]
)
def test_an_engine_tries_the_decode_kernel_that_it_will_use(make_llm, monkeypatch, speculative_config, expected):
    tried = set()

    def note(config, name, device, decode_query_lens, run_trial):
        tried.update(decode_query_lens)
        return select_backend(config, name, device, decode_query_lens=decode_query_lens)

    monkeypatch.setattr(kernel_backends, "select_backend", note)
    make_llm(speculative_config=speculative_config).close()
    assert tried == expected


def test_kernels_that_cannot_be_imported_cost_no_others(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax_runner.attention.paged.mosaic.portable", None)
    assert [one.kernels for one in ATTENTION.candidates(AttentionConfig(**SHAPE), "auto", "9.0")] == ["hopper", "xla"]
