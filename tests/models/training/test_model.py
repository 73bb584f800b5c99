"""The model in the caller's hands: logits, gradients, new weights, sleep, and what is read out of prompts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_runner import LLM
from tests import reference
from tests.support import tiny
from tests.support.helpers import TOLERANCE, assert_idle, assert_matches, generate, greedy, mostly_slow

CASES = reference.load("llama")
SMALL = {"max_num_seqs": 4, "token_buckets": [32], "num_gpu_blocks_override": 64}
NORM = "model.layers.1.input_layernorm.weight"


def padded(sequences):
    longest = max(map(len, sequences))
    return np.array([ids + [-100] * (longest - len(ids)) for ids in sequences]), [len(ids) for ids in sequences]


def scores(model, ids, lengths):
    """[batch, length - 1], with 0 on padding."""
    logprobs = jax.nn.log_softmax(model(ids, lengths)[:, :-1])
    found = jnp.take_along_axis(logprobs, jnp.maximum(ids[:, 1:, None], 0), axis=-1)[..., 0]
    return jnp.where(ids[:, 1:] >= 0, found, 0)


def addresses(tree):
    return [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize(
    "model",
    mostly_slow(
        ["llama", "phi3", "qwen2", "gemma3", "gpt2", "mamba2", "granite-hybrid", "qwen3.5-moe", "gemma4", "gpt-oss"],
        quick=["phi3", "gpt2"],
    ),
)
def test_the_model_the_engine_and_transformers_agree(make_llm, model):
    llm, cases = make_llm(model), reference.load(model)
    prompts = [case["prompt"] for case in cases]
    outputs = generate(llm, prompts, greedy(temperature=1, seed=0, logprobs=0, max_tokens=8))
    rollouts = [prompt + output.token_ids for prompt, output in zip(prompts, outputs, strict=True)]
    by_model = np.asarray(scores(llm.model, *padded(prompts + rollouts)))
    for case, ours, row in zip(cases, llm.logprobs(prompts), by_model, strict=False):
        assert (ours.dtype, ours.shape) == (np.float32, (len(case["prompt"]) - 1,))
        np.testing.assert_allclose(ours, case["prompt_logprobs"], rtol=0, atol=TOLERANCE)
        np.testing.assert_allclose(ours, row[: len(ours)], rtol=0, atol=1e-4)
    for prompt, output, row in zip(prompts, outputs, by_model[len(prompts) :], strict=True):
        sampled = [entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
        gaps = np.abs(sampled - row[len(prompt) - 1 :][:8])
        # Those sampled before a crossing had the short factors, and the whole sequence has the long ones.
        crosses = model == "phi3" and len(prompt) <= tiny.THRESHOLD < len(prompt) + 8
        before = tiny.THRESHOLD + 1 - len(prompt) if crosses else 0
        assert gaps[before:].max(initial=0) < 1e-4 and (not crosses or gaps[:before].max() > 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gemma3", "granite-hybrid", "qwen3.5", "gemma4"])
def test_gradients_match_finite_differences(make_llm, model):
    ids, lengths = padded([CASES[8]["prompt"], CASES[1]["prompt"]])
    graph, state = nnx.split(make_llm(model).model)
    loss = jax.jit(jax.value_and_grad(lambda state: scores(nnx.merge(graph, state), ids, lengths).mean()))
    _, gradients = loss(state)
    norms = np.array([np.linalg.norm(leaf) for leaf in jax.tree.leaves(gradients)])
    assert (norms > 0).all()
    # Each weight moves equally far, so that none hides behind a larger gradient.
    distance = 2.5e-4 if model == "gemma4" else 1e-3  # its loss curves more, and the error goes with the square of this
    step = jax.tree.map(lambda leaf: distance * np.asarray(leaf) / np.linalg.norm(leaf), gradients)
    ahead, behind = (loss(jax.tree.map(move, state, step))[0] for move in (np.add, np.subtract))
    assert (ahead - behind) / (2 * distance) == pytest.approx(norms.sum(), rel=5e-3)


@pytest.mark.parametrize(
    ("ids", "lengths", "message"),
    [
        ([1, 2], None, r"\[batch, length\]"),
        ([[1, 2], [3]], None, "pad them on the right"),
        ([[1.5]], None, "must be integers"),
        ([[1, 300]], None, "has the id 300"),
        ([[1, 2]], [3], "between 0 and 2"),
        ([[1, 2]], [1, 1], "one entry for each"),
        ([[1] * 257], None, "256 positions"),
    ],
)
def test_bad_input_to_the_model(llm, ids, lengths, message):
    with pytest.raises((ValueError, TypeError), match=message):
        llm.model(ids, lengths)


@pytest.mark.parametrize("model", mostly_slow(reference.HIDDEN_STATES, quick=["llama"]))
def test_hidden_states_are_transformers(make_llm, model):
    llm, expected = make_llm(model, num_gpu_blocks_override=10), np.array(reference.load_hidden_states(model))
    prompts = [case["prompt"] for case in reference.load(model)]
    generate(llm, prompts[-2], greedy(max_tokens=1))  # a cached prefix must not cut them short
    every = llm.hidden_states(prompts, range(len(expected)))
    assert [states.shape for states in every] == [(len(expected), len(prompt), 64) for prompt in prompts]
    np.testing.assert_allclose(every[-2][reference.HIDDEN_SAMPLE], expected, rtol=0, atol=TOLERANCE)
    np.testing.assert_allclose(llm.hidden_states(prompts[-2])[0], every[-2][-1:], rtol=0, atol=1e-4)
    for layers in ([len(expected)], [-len(expected) - 1], [], 0):
        with pytest.raises((ValueError, TypeError), match="layers"):
            llm.hidden_states("a", layers)
    assert_idle(llm)


def test_a_prompt_that_is_only_read_may_fill_the_context(make_llm):
    llm = make_llm(max_model_len=16)
    np.testing.assert_allclose(llm.logprobs(CASES[2]["prompt"])[0], CASES[2]["prompt_logprobs"], atol=TOLERANCE)
    with pytest.raises(ValueError, match="has 17 tokens, and at most 16 fit"):
        llm.logprobs([1] * 17)


@pytest.mark.oldest
def test_an_engine_from_a_model_in_memory(llm, checkpoints):
    other = LLM(llm.model, tokenizer=checkpoints["llama"], **SMALL)
    assert addresses(other.model) == addresses(llm.model)
    assert generate(other, "text") == generate(llm, "text")
    other.update_weights({NORM: np.zeros(64)})
    assert generate(other, "text") != generate(llm, "text")
    assert_matches(llm, CASES[:3])
    halved = LLM(llm.model, tokenizer=llm.get_tokenizer(), dtype="bfloat16", **SMALL)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(halved.model)} == {"bfloat16"}
    with pytest.raises(ValueError, match="apply to checkpoints"):
        LLM(llm.model, load_format="dummy")
    with pytest.raises(TypeError, match=r"jax_runner\.models\.Model"):
        LLM(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize("form", ["state", "pure", "module", "checkpoint", "in parts"])
@pytest.mark.parametrize("model", mostly_slow(["llama", "gpt2", "granite-hybrid"], quick=["llama", "gpt2"]))
def test_new_weights_in_any_form_leave_no_stale_prefix(make_llm, model, form):
    llm, trained, cases = make_llm(model, load_format="dummy"), make_llm(model).model, reference.load(model)[-2:]
    generate(llm, [case["prompt"] for case in cases], greedy(max_tokens=1))
    tensors, held = tiny.tensors(tiny.CONFIGS[model]), jax.tree.map(np.array, llm.model)
    before = llm.model
    forms = {"state": nnx.state(trained), "pure": nnx.to_pure_dict(nnx.state(trained)), "module": trained}
    parts = [{name.removeprefix("model."): jnp.asarray(tensor)} for name, tensor in tensors.items()]
    for update in parts if form == "in parts" else [forms.get(form, tensors)]:
        llm.update_weights(update)
    assert assert_matches(llm, cases)[0].num_cached_tokens == 0
    jax.tree.map(np.testing.assert_array_equal, before, held)  # the caller's arrays are never written to
    if form in forms:
        assert addresses(llm.model) == addresses(trained)


def test_updates_compile_nothing_and_stay_on_the_device(make_llm, compilations, monkeypatch):
    llm = make_llm("llama-llama3-tied", dtype="bfloat16", max_num_seqs=1)
    llm.warmup()
    tensors = tiny.tensors(tiny.CONFIGS["llama-llama3-tied"])
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    by_name = [{name: jnp.asarray(one, dtype) for name, one in tensors.items()} for dtype in ("float32", "bfloat16")]
    updates = [jax.tree.map(lambda leaf: leaf.astype("float32"), nnx.state(llm.model)), *by_name]
    expected, array_type = generate(llm, "text"), type(jnp.zeros(1))
    compilations.clear()
    for update in updates:
        with monkeypatch.context() as patch:
            patch.setattr(array_type, "_value", property(lambda array: pytest.fail("it went through the host")))
            llm.update_weights(update)
        assert generate(llm, "text") == expected
    assert compilations == []


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"model.layers.2.input_layernorm.weight": np.ones(64)}, "layers.2.*this model has not"),
        ({"model.norm.weight": np.ones(65)}, r"has shape \(65,\), and the model needs \(64,\)"),
        ({"model.norm.weight": np.ones(64, int)}, "floating-point"),
        ({"model.norm.weight": None}, "must be a JAX or NumPy array"),
        ({NORM.removeprefix("model."): np.ones(64)}, "twice"),
    ],
)
def test_a_bad_update_changes_nothing(llm, bad, message):
    assert_matches(llm, CASES[4:5])
    with pytest.raises((ValueError, TypeError), match=message):
        llm.update_weights({NORM: np.zeros(64), **bad})
    assert assert_matches(llm, CASES[4:5])[0].num_cached_tokens == 32


def test_donated_weights_are_reported_and_an_update_repairs_them(llm):
    old = nnx.state(llm.model)
    new = jax.jit(lambda state: jax.tree.map(lambda leaf: leaf + 0, state), donate_argnums=0)(old)
    for call in (lambda: llm.generate("a"), lambda: llm.logprobs("a"), llm.llm_engine.step):
        with pytest.raises(RuntimeError, match=r"were donated.*update_weights"):
            call()
    for update, message in ((old, "was donated"), ({NORM: np.ones(64)}, "all of it or none")):
        with pytest.raises(ValueError, match=message):
            llm.update_weights(update)
    llm.update_weights(new)
    assert_matches(llm, CASES)
    for leaf in jax.tree.leaves(new):
        leaf.delete()
    llm.update_weights(tiny.tensors(tiny.CONFIGS["llama"]))
    assert_matches(llm, CASES)


@pytest.mark.oldest
def test_training_the_model_in_place_reaches_the_engine_only_by_an_update(llm):
    llm.model.norm.weight[...] *= -1
    assert_matches(llm, CASES[:2])
    llm.update_weights(nnx.state(llm.model))
    assert generate(llm, CASES[1]["prompt"])[0].token_ids != CASES[1]["tokens"]


@pytest.mark.parametrize("model", ["llama", "granite-hybrid"])
def test_sleep_frees_the_cache_and_loses_no_request(make_llm, model):
    llm, cases = make_llm(model), reference.load(model)
    llm.llm_engine.add_request("running", cases[4]["prompt"], greedy())
    for _ in range(5):
        llm.llm_engine.step()
    cache_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(llm.engine.runner.device_state.buffers))
    awake = sum(array.nbytes for array in jax.live_arrays())
    llm.sleep()
    llm.sleep()
    assert sum(array.nbytes for array in jax.live_arrays()) <= awake - cache_bytes
    with pytest.raises(RuntimeError, match=r"asleep; call wake_up\(\)"):
        llm.generate("a")
    llm.update_weights(llm.model)
    llm.wake_up()
    llm.wake_up()
    assert_matches(llm, cases)
    assert llm.llm_engine.step()[0].outputs[0].token_ids == cases[4]["tokens"]


def test_a_model_with_dropout_runs_once_that_is_off(llm):
    class Dropping(type(llm.model)):
        def logits(self, hidden):
            return super().logits(self.dropout(hidden))

    model = Dropping(llm.model.config)
    nnx.update(model, nnx.state(llm.model))
    model.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"model\.eval\(\)"):
        LLM(model, **SMALL)
    model.eval()
    engine = LLM(model, **SMALL)
    engine.update_weights(nnx.state(model))
    assert_matches(engine, CASES[:2])


def test_an_update_passes_over_a_checkpoints_stray_buffers(llm):
    strays = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8), "h.0.attn.bias": np.ones(1, bool)}
    llm.update_weights(tiny.tensors(tiny.CONFIGS["llama"]) | strays)
    assert_matches(llm, CASES[:2])


@pytest.mark.oldest
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_update_takes_arrays_in_any_layout(make_llm, dtype):
    def column_major(tensor):
        with jax.enable_x64(dtype == "float64"):
            return jax.dlpack.from_dlpack(np.asfortranarray(tensor.astype(dtype)))

    llm = make_llm(load_format="dummy")
    with jax.enable_x64(dtype == "float64"):
        llm.update_weights(jax.tree.map(column_major, tiny.tensors(tiny.CONFIGS["llama"])))
    assert_matches(llm, reference.load("llama")[:2])
