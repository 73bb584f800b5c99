"""Several devices give one device's results. On a CPU they are virtual."""

import jax
import numpy as np
import pytest
from flax import nnx

from tests import reference
from tests.engine.structured_output.test_grammars import assert_structured_beside_free
from tests.runner.test_drafts import NGRAM
from tests.support import tiny
from tests.support.helpers import TOLERANCE, as_prompt, assert_adapters_match, assert_matches, generate, greedy

CASES = reference.load("llama")
slow = pytest.mark.slow


@pytest.fixture
def spread(make_llm):
    def make(model="llama", tensor=1, data=1, context=1, **options):
        if jax.device_count() < tensor * data:
            pytest.skip(f"needs {tensor * data} devices")
        sizes = {"tensor_parallel_size": tensor, "data_parallel_size": data, "decode_context_parallel_size": context}
        return make_llm(model, **sizes, **options)

    return make


@pytest.mark.parametrize(
    ("tensor", "data", "context"),
    [(2, 2, 1), *(pytest.param(*sizes, marks=slow) for sizes in [(4, 1, 2), (2, 1, 1), (4, 1, 1), (1, 2, 1)])],
)
def test_each_mesh_with_preemption_and_uneven_load_and_no_compiling_after_warmup(
    make_llm, spread, compilations, tensor, data, context
):
    llm = spread("llama", tensor, data, context, num_gpu_blocks_override=10 // context, max_num_seqs=2)
    alone = make_llm()
    generate(alone, [case["prompt"] for case in CASES[:4]])
    llm.warmup()
    compilations.clear()
    with llm.log_steps() as steps:
        assert_matches(llm, CASES, prompt_logprobs=True)
        assert_matches(llm, CASES[::-1] + CASES[-2:] * 2)
        assert_matches(llm, CASES[-1:])
        crowd = generate(llm, [case["prompt"] for case in CASES[:4]], greedy(max_tokens=100))
    assert [output.token_ids[:20] for output in crowd] == [case["tokens"] for case in CASES[:4]]
    assert crowd == generate(alone, [case["prompt"] for case in CASES[:4]], greedy(max_tokens=100))
    generate(llm, ["a", "b", "c"], greedy(temperature=1, top_p=0.5, min_tokens=2))
    assert compilations == []
    assert llm.stats().num_preemptions > 0 and llm.stats().num_cached_tokens > 0
    assert all(step.num_actual_tokens <= step.num_attn_tokens <= step.num_input_tokens for step in steps)
    assert {step.replica for step in steps if step.num_actual_tokens} == set(range(data))
    assert any(step.num_actual_tokens == 0 for step in steps) == (data > 1)


def test_each_device_holds_only_its_shard(spread):
    runner = spread(tensor=4, context=2).engine.runner
    held = {
        path: leaf.addressable_shards[3].data.shape
        for path, leaf in zip(runner.device_state.weights._paths, runner.device_state.weights.leaves, strict=True)
    }
    assert (held["embedding.weight"], held["blocks.0.mlp.up.weight"]) == ((75, 64), (2, 48, 64))
    assert (held["blocks.0.attention.qkv.weight"], held["blocks.0.attention.out.weight"]) == ((2, 48, 64), (2, 64, 16))
    assert runner.device_state.buffers[0].pages["keys"].addressable_shards[3].data.shape == (2 * 64, 1, 16, 16)
    assert runner.limits.page_size == 32


@pytest.mark.parametrize(
    ("model", "tensor", "data", "context"),
    [
        pytest.param("phi3", 2, 1, 1, marks=slow),
        pytest.param("gpt2", 4, 1, 1, marks=slow),
        ("mamba2", 4, 1, 1),
        pytest.param("granite-hybrid", 2, 2, 1, marks=slow),
        pytest.param("phi3-partial", 2, 2, 2, marks=slow),
        pytest.param("gemma3", 2, 2, 1, marks=slow),
        pytest.param("qwen2", 4, 1, 1, marks=slow),
        pytest.param("qwen3", 4, 1, 2, marks=slow),
    ],
)
def test_other_families(spread, model, tensor, data, context):
    assert_matches(spread(model, tensor, data, context), reference.load(model), prompt_logprobs=True)


@pytest.mark.parametrize(
    ("model", "tensor", "data", "context", "by_expert"),
    [
        ("gpt-oss", 2, 1, 1, True),
        pytest.param("gpt-oss", 4, 1, 2, False, marks=slow),
        pytest.param("qwen3-moe", 4, 1, 1, False, marks=slow),
        pytest.param("glm4-moe", 2, 2, 1, True, marks=slow),
        pytest.param("granite-moe", 2, 1, 1, False, marks=slow),
        pytest.param("qwen3-next", 2, 1, 1, True, marks=slow),
        pytest.param("qwen3.5", 2, 1, 1, False, marks=slow),
        pytest.param("qwen3.5-moe", 2, 2, 1, False, marks=slow),
        pytest.param("gemma4", 4, 1, 2, False, marks=slow),
        pytest.param("gemma4-moe", 2, 1, 1, True, marks=slow),
    ],
)
def test_experts_gated_delta_nets_sinks_and_shared_keys(spread, model, tensor, data, context, by_expert):
    llm = spread(model, tensor, data, context, enable_expert_parallel=by_expert)
    assert_matches(llm, reference.load(model), prompt_logprobs=True)


@slow
def test_a_context_on_four_devices_with_windows_and_a_vocabulary_that_does_not_divide(make_llm, spread):
    """Its first prompt is shorter than the number of devices."""
    changes = {
        "num_attention_heads": 4,
        "sliding_window": 20,
        "vocab_size": 301,
        "head_dim": 16,
        "tie_word_embeddings": True,
    }
    options = {"load_format": "dummy", "hf_overrides": changes}
    params, prompts = greedy(logprobs=0, prompt_logprobs=0), [as_prompt(case) for case in CASES] + [[300, 300]]
    whole, split = make_llm("gemma3", **options), spread("gemma3", 4, 1, 4, speculative_config=NGRAM, **options)
    for expected, found in zip(generate(whole, prompts, params), generate(split, prompts, params), strict=True):
        assert found.token_ids == expected.token_ids
        assert found.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=TOLERANCE)
    jax.tree.map(np.testing.assert_array_equal, nnx.state(split.model), nnx.state(whole.model))


@pytest.mark.slow
def test_the_mosaic_kernels_interpreted_under_the_mesh(spread):
    llm = spread("phi3-partial", 2, 1, 2, attention_backend="mosaic")
    cases = [
        case | {name: case[name][:3] for name in ("tokens", "logprobs", "second_logprobs")}
        for case in reference.load("phi3-partial")
    ]
    assert_matches(llm, [cases[0], cases[5]], prompt_logprobs=True)


@pytest.mark.parametrize(
    ("tensor", "data", "context", "draft"), [(2, 2, 1, "llama"), pytest.param(4, 1, 2, "phi3-partial", marks=slow)]
)
def test_drafts_adapters_and_grammars(spread, checkpoints, adapters, tensor, data, context, draft):
    """The second draft model has too few heads to be split."""
    drafts = {"model": checkpoints[draft], "num_speculative_tokens": 2}
    llm = spread("llama", tensor, data, context, speculative_config=drafts, enable_lora=True, max_loras=2)
    assert_adapters_match(llm, adapters, ["lora-qv", "llama", "lora-all", "lora-patterns"])
    assert_structured_beside_free(llm)
    assert draft != "llama" or llm.stats().num_accepted_tokens > 100


@pytest.mark.parametrize(
    ("model", "form"),
    [("llama", "state"), pytest.param("granite-hybrid", "state", marks=slow), ("llama", "checkpoint")],
)
def test_weights_that_are_sharded_another_way(make_llm, spread, model, form):
    llm, cases = spread(model, 2, 2, load_format="dummy"), reference.load(model)[3:6]
    mesh = jax.sharding.Mesh(jax.devices()[3::-1], ("fsdp",))

    def shard(leaf):
        return jax.device_put(
            leaf, jax.NamedSharding(mesh, jax.P(*[None] * (leaf.ndim - 1), "fsdp" if leaf.shape[-1] % 4 == 0 else None))
        )

    weights = jax.tree.map(
        shard, nnx.state(make_llm(model).model) if form == "state" else tiny.tensors(tiny.CONFIGS[model])
    )
    with jax.set_mesh(mesh):  # as a trainer has it
        llm.update_weights(weights)
        llm.sleep()
        llm.wake_up()
        assert_matches(llm, cases)
    assert llm.model([cases[0]["prompt"]])[0, -1].argmax() == cases[0]["tokens"][0]
    assert_matches(spread(llm.model, 2, 2), cases)


def test_hidden_states_come_from_the_right_replica(spread):
    states = spread(tensor=2, data=2).hidden_states([case["prompt"] for case in CASES], range(3))
    np.testing.assert_allclose(
        states[-2][reference.HIDDEN_SAMPLE], reference.load_hidden_states("llama"), rtol=0, atol=TOLERANCE
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor": 3}, "tensor_parallel_size=3 doesn't divide.*these do: 1, 2, 4$"),
        ({"tensor": 2, "context": 2}, "same KV heads, which is 1"),
        ({"tensor": 2, "context": 4}, "must divide tensor_parallel_size=2"),
        ({"model": "mistral", "tensor": 4, "context": 2}, "must divide the sliding window, 21"),
        ({"data": 2, "enforce_eager": True}, "one device only"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(spread, options, message):
    with pytest.raises(ValueError, match=message):
        spread(**options)


def test_too_few_devices(make_llm):
    with pytest.raises(ValueError, match=r"take 64 devices, and JAX has \d+; lower them"):
        make_llm(data_parallel_size=64)
