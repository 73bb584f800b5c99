"""Gradients, packing, replayed routing, and a trainer's own mesh."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from jax_runner.models.loading.weights import abstract_model
from jax_runner.models.registry import family_of
from jax_runner.models.saving.export import Export
from jax_runner.models.training import forward
from tests import reference
from tests.models.training.test_model import padded
from tests.support import tiny
from tests.support.helpers import TOLERANCE, generate, greedy, mostly_slow, pairwise

PROMPTS = tiny.prompts()


def pack(sequences, padding=0):
    """One row. Two of its segments have the same id, and the padding has others."""
    ids = np.concatenate([*sequences, np.full(padding, -100)]).astype(int)
    segments = [np.full(len(one), index % 2) for index, one in enumerate(sequences)]
    return ids, np.concatenate([*segments, np.arange(padding)]).astype(int)


def total_gradient(model, *arguments, **options):
    return jax.jit(jax.grad(lambda model: model.token_logprobs(*arguments, **options).sum()))(model)


def assert_gradients_match(name, gradients):
    family = family_of(gradients.config)
    shapes = abstract_model(dataclasses.replace(gradients.config, origin=None), family)
    found = Export(shapes, None, family, jax.device_get(jax.tree.leaves(gradients)).__getitem__).tensors
    found = {family.bare_name(key): reference.summarise(tensor) for key, tensor in found}
    [expected] = [line["gradients"] for line in reference.load("gradients") if line["model"] == name]
    expected = {family.bare_name(key): summary for key, summary in expected.items()}
    # These are buffers in transformers.
    assert {key for key in found.keys() ^ expected.keys() if not key.endswith(("correction_bias", "_scalar"))} == set()
    longest = max(summary[0] for summary in expected.values())
    for key, summary in expected.items():
        np.testing.assert_allclose(found[key], summary, rtol=0, atol=1e-3 * summary[0] + 1e-7 * longest, err_msg=key)


@pytest.mark.parametrize("name", mostly_slow(reference.GRADIENTS, ["qwen3.5-moe"]))
def test_gradients_of_a_packed_row_are_pytorchs(make_llm, name):
    ids, segment_ids = pack(PROMPTS[reference.GRADIENT_PROMPTS], padding=3)
    gradients = total_gradient(make_llm(name).model, [ids], [len(ids) - 3], segment_ids=[segment_ids])
    assert_gradients_match(name, gradients)


@pytest.mark.parametrize(
    ("name", "axis_type"),
    pairwise(["llama", "qwen3.5-moe", "gemma4"], ["Explicit", "Auto"], quick=[("llama", "Explicit")]),
)
def test_gradients_under_a_trainers_mesh_are_pytorchs(make_llm, name, axis_type):
    if jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    mesh = jax.make_mesh((2, 2), ("fsdp", "tp"), axis_types=(getattr(AxisType, axis_type),) * 2)

    def shard(weight):
        is_matrix = weight.ndim > 1 and weight.shape[-1] % 2 == weight.shape[-2] % 2 == 0
        partition = jax.P(*[None] * (weight.ndim - 2), "tp", "fsdp") if is_matrix else jax.P()
        return jax.device_put(weight, jax.NamedSharding(mesh, partition))

    ids, lengths = padded(PROMPTS[reference.GRADIENT_PROMPTS])
    with jax.set_mesh(mesh):
        model = jax.tree.map(shard, make_llm(name).model)
        ids = jax.device_put(ids, jax.P("fsdp"))
        gradients = jax.jit(jax.grad(lambda model, ids: model.token_logprobs(ids, lengths).sum()))(model, ids)
    if axis_type == "Explicit":  # on automatic axes, XLA chooses
        for weight, gradient in zip(jax.tree.leaves(model), jax.tree.leaves(gradients), strict=True):
            assert gradient.sharding.is_equivalent_to(weight.sharding, weight.ndim)
    assert_gradients_match(name, gradients)


@pytest.mark.parametrize("name", mostly_slow(tiny.CONFIGS, ["phi3", "mamba2"]))
def test_a_packed_row_scores_as_its_parts_do_alone(make_llm, monkeypatch, name):
    """The rows are longer than the model's positions, and than a block of attention. Some parts take long factors."""
    cases = reference.load(name)
    rows = [cases[4:], cases[3::-1] + cases[-2:]]
    length = sum(len(case["prompt"]) for case in rows[0])
    lengths = [sum(len(case["prompt"]) for case in row) for row in rows]
    packed = [pack([case["prompt"] for case in row], length - real) for row, real in zip(rows, lengths, strict=True)]
    ids, segment_ids = map(np.stack, zip(*packed, strict=True))
    monkeypatch.setattr(forward, "_MAX_LOGITS", 1)  # so that there are three chunks
    found = make_llm(name).model.token_logprobs(ids, lengths, segment_ids=segment_ids)
    assert (found.dtype, found.shape) == (jnp.float32, (2, length - 1))
    for row, scores in zip(rows, np.asarray(found), strict=True):
        expected = np.concatenate([[0, *case["prompt_logprobs"]] for case in row])[1:]
        expected = np.pad(expected, (0, length - 1 - len(expected)))
        np.testing.assert_allclose(scores, expected, rtol=0, atol=TOLERANCE)
        np.testing.assert_array_equal(scores == 0, expected == 0)


def test_a_call_takes_segments_too_and_either_mode_of_differentiation(llm):
    cases = reference.load("llama")[1:3]
    ids, segment_ids = pack([case["prompt"] for case in cases])

    def last_score(model):
        return jax.nn.log_softmax(model([ids], segment_ids=[segment_ids])[0, -2])[ids[-1]]

    score, slope = jax.jvp(last_score, [llm.model], [llm.model])
    assert score == pytest.approx(cases[1]["prompt_logprobs"][-1], abs=TOLERANCE) and np.isfinite(slope)


@pytest.mark.parametrize("name", mostly_slow(["qwen3-moe", "glm4-moe", "gemma4-moe"], ["qwen3-moe"]))
def test_a_trainer_replays_the_samplers_experts(make_llm, name):
    llm = make_llm(name)
    [output] = generate(llm, [PROMPTS[2]], greedy(max_tokens=8, routed_experts=True, logprobs=0))
    ids = np.array([PROMPTS[2] + output.token_ids])
    sampled = [entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
    routed = output.routed_experts[None].astype(np.int32)

    def score(model, routed):
        scores = model.token_logprobs(ids, routed_experts=routed)[0]
        return scores.sum(), scores

    score = jax.jit(jax.grad(score, has_aux=True))
    for same in (routed, routed[..., ::-1], np.full_like(routed, -1)):
        np.testing.assert_allclose(score(llm.model, same)[1][-8:], sampled, rtol=0, atol=1e-4)
    # Only the experts that are named get a gradient, and the router still gets one.
    gradients, scores = score(llm.model, np.broadcast_to(np.int32([0, 1, 6]), routed.shape))
    assert np.abs(scores[-8:] - np.array(sampled)).max() > 1e-2
    moe = gradients.blocks[-1].moe
    assert np.flatnonzero(np.abs(moe.experts.down_proj[-1]).sum(axis=(1, 2))).tolist() == [0, 1, 6]
    assert any(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(moe.router))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "qwen3.5-moe", "granite-hybrid"])
def test_float32_master_weights_of_a_16_bit_model(make_llm, name):
    graph, weights = nnx.split(make_llm(name, dtype="bfloat16").model)
    master = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), weights)
    gradients = total_gradient(nnx.merge(graph, master), [PROMPTS[4]])
    assert all(leaf.dtype == jnp.float32 and np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"segment_ids": [[0, 0]]}, r"segment_ids must have the shape of ids, \(1, 300\)"),
        ("llama", {"segment_ids": [[0.5] * 300]}, "segment_ids must be integers"),
        ("llama", {"segment_ids": [[0] * 43 + [1] * 257]}, "row 0 has a segment of 257 tokens"),
        ("llama", {"segment_ids": [range(300)], "routed_experts": [[[[0]]]]}, "needs a model with experts"),
        ("qwen3-moe", {"segment_ids": [range(300)], "routed_experts": np.zeros((300, 3, 3), int)}, r"\(1, 300, 3, 3\)"),
        ("qwen3-moe", {"segment_ids": [range(300)], "routed_experts": np.full((1, 299, 3, 3), 8)}, "the expert 8"),
    ],
)
def test_bad_input(make_llm, name, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_llm(name).model.token_logprobs([[1] * 300], **options)
