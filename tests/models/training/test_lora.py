"""Training an adapter on the engine's own weights, sampling from it, and saving it."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jax_runner import LoRARequest
from jax_runner.models import add_lora, save_adapter
from tests import reference
from tests.models.training.test_model import addresses
from tests.support import tiny, tiny_quantized
from tests.support.helpers import TOLERANCE, assert_adapters_match, assert_matches, generate, mostly_slow

PROMPT = tiny.prompts()[4]


def pairs_of(model):
    return [module for _, module in nnx.iter_graph(model) if hasattr(module, "lora_a")]


def with_tiny_adapter(model, name):
    """With the weights of one that PEFT has scored."""
    config = tiny.ADAPTERS[name][1]
    alpha = config["lora_alpha"] * (config["r"] ** 0.5 if config.get("use_rslora") else 1)
    adapted = add_lora(model, config["r"], alpha, config["target_modules"])
    tensors = tiny.adapter_tensors(name)
    for pair in pairs_of(adapted):
        for half, stack in (("A", pair.lora_a), ("B", pair.lora_b)):
            ends = [f".{module}.lora_{half}.weight" for module in pair.modules]
            stack[...] = jnp.stack([one for end in ends for key, one in tensors.items() if key.endswith(end)])
    return adapted


def test_a_new_adapter_shares_the_base_arrays_and_changes_nothing(llm):
    adapted = add_lora(llm.model, rank=4, alpha=8, targets=["q_proj", "self_attn.v_proj"])
    _, adapter, frozen = nnx.split(adapted, nnx.LoRAParam, ...)
    assert sorted(addresses(frozen)) == sorted(addresses(llm.model))
    assert [leaf.shape for leaf in jax.tree.leaves(adapter)] == [(2, 4, 64), (2, 64, 4), (2, 4, 64), (2, 32, 4)]
    assert not pairs_of(llm.model)
    assert all(pair.lora_a[...].std() > 0.05 and not pair.lora_b[...].any() for pair in pairs_of(adapted))


@pytest.mark.parametrize(
    "name", mostly_slow(["lora-qv", "lora-all", "lora-phi3", "lora-qwen3.5", "lora-gemma4", "lora-gpt2"], ["lora-qv"])
)
def test_the_model_the_engine_and_the_saved_files_are_pefts(make_llm, tmp_path, name):
    base = tiny.ADAPTERS[name][0]
    llm = make_llm(base, enable_lora=True)
    adapted = with_tiny_adapter(llm.model, name)
    case = reference.load(name)[1]
    np.testing.assert_allclose(adapted.token_logprobs([case["prompt"]])[0], case["prompt_logprobs"], atol=TOLERANCE)
    save_adapter(adapted, tmp_path)
    requests = {name: llm.load_adapter("trained", adapted)}
    assert_adapters_match(llm, requests, [name, base])
    assert_adapters_match(llm, {name: LoRARequest("saved", 1, tmp_path)}, [name])
    jax.tree.map(
        np.testing.assert_array_equal, load_file(tmp_path / "adapter_model.safetensors"), tiny.adapter_tensors(name)
    )
    fields = json.loads((tmp_path / "adapter_config.json").read_text())
    assert fields["fan_in_fan_out"] == (base == "gpt2") and fields["base_model_name_or_path"].endswith(base)


@pytest.mark.slow
def test_it_reaches_an_engine_on_a_mesh_from_a_trainers_mesh(make_llm):
    if jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    llm = make_llm(enable_lora=True, tensor_parallel_size=2, data_parallel_size=2)
    mesh = jax.make_mesh((4,), ("fsdp",))
    adapted = with_tiny_adapter(llm.model, "lora-all")
    with jax.set_mesh(mesh):
        adapted = jax.tree.map(lambda leaf: jax.device_put(leaf, jax.P(*[None] * (leaf.ndim - 1), "fsdp")), adapted)
        request = llm.load_adapter("trained", adapted)
    assert_adapters_match(llm, {"lora-all": request}, ["lora-all", "llama"])


@pytest.mark.parametrize("base", mostly_slow(["plain", "awq", "fp8-block", "mxfp4"], ["plain"]))
def test_a_training_loop_compiles_nothing_after_its_first_step(make_llm, compilations, tmp_path, base):
    llm = make_llm("llama" if base == "plain" else tiny_quantized.write_case(tmp_path, base), enable_lora=True)
    graph, adapter, frozen = nnx.split(add_lora(llm.model, rank=4, alpha=8), nnx.LoRAParam, ...)

    @jax.jit(donate_argnums=0)
    def step(adapter, frozen):
        def score(adapter):
            return nnx.merge(graph, adapter, frozen).token_logprobs([PROMPT]).mean()

        before, gradients = jax.value_and_grad(score)(adapter)
        return jax.tree.map(lambda weight, gradient: weight + 0.02 * gradient, adapter, gradients), before

    requests, by_trainer, by_engine = [], [], []
    for index in range(4):
        with jax.transfer_guard_device_to_host("disallow"):
            requests.append(llm.load_adapter("policy", nnx.merge(graph, adapter, frozen)))
        adapter, score = step(adapter, frozen)
        by_trainer.append(float(score))
        by_engine.append(llm.logprobs([PROMPT], lora_request=requests[-1])[0].mean())
        if index < 2:  # the step's own results differ from new arrays, in being tied to a device
            compilations.clear()
    assert compilations == []
    assert np.diff(by_trainer).min() > 0.01
    np.testing.assert_allclose(by_engine, by_trainer, rtol=0, atol=1e-4)
    # An earlier request keeps its weights, although the trainer has donated them, and through a sleep.
    llm.sleep()
    llm.wake_up()
    assert llm.logprobs([PROMPT], lora_request=requests[1])[0].mean() == pytest.approx(by_trainer[1], abs=1e-4)


def test_a_new_version_reads_no_cached_prefix_of_an_earlier_one(make_llm):
    llm = make_llm(enable_lora=True)
    cases = reference.load("lora-qv")[-1:]
    first = llm.load_adapter("policy", add_lora(llm.model, 4, 2, ["q_proj", "v_proj"]))
    llm.generate(cases[0]["prompt"], lora_request=first, use_tqdm=False)
    second = llm.load_adapter("policy", with_tiny_adapter(llm.model, "lora-qv"))
    assert [assert_matches(llm, cases, loras=second)[0].num_cached_tokens > 0 for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 8), "rank must be"),
        ((4, 0), "alpha must be"),
        ((4, 8, []), "targets must name a module"),
        ((4, 8, ["q_proj", "lm_head"]), "'lm_head'; this model's adapters can add to down_proj, gate_proj"),
        ((4, 8, ["0.self_attn.q_proj"]), "in all layers alike"),
        ((4, 8, 7), "targets must be"),
    ],
)
def test_bad_arguments_to_add_lora(llm, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        add_lora(llm.model, *arguments)


def test_targets_that_peft_would_also_put_on_experts_are_refused(make_llm):
    model = make_llm("qwen3-moe").model
    with pytest.raises(ValueError, match=r"can't add to experts.*\['mlp.gate_proj'\]"):
        add_lora(model, 2, 2, ["gate_proj"])
    assert len(pairs_of(add_lora(model, 2, 2, ["mlp.gate_proj"]))) > 0


def test_what_can_not_be_loaded_or_saved_says_why(make_llm, llm, tmp_path):
    engine = make_llm(enable_lora=True)
    adapted = add_lora(engine.model, 4, 2, ["q_proj", "v_proj"])
    diverged = add_lora(engine.model, 4, 2, ["q_proj", "v_proj"])
    pairs_of(diverged)[0].lora_b[0, 0, 0] = np.nan
    request = engine.load_adapter("a", adapted)
    for call, message in [
        (lambda: llm.load_adapter("a", adapted), "enable_lora=True"),
        (lambda: engine.load_adapter("a", engine.model), "has no adapter"),
        (lambda: save_adapter(engine.model, tmp_path), "has no adapter"),
        (lambda: add_lora(adapted, 4, 8), "has an adapter already"),
        (lambda: engine.load_adapter("a", add_lora(engine.model, 17, 8)), "max_lora_rank=17"),
        (lambda: engine.load_adapter("a", add_lora(make_llm("phi3").model, 4, 8)), "doesn't fit this LLM"),
        (lambda: engine.load_adapter("a", diverged), "not finite"),
        (lambda: engine.update_weights(adapted), "give its model to load_adapter"),
        (lambda: make_llm(enable_lora=True).generate("a", lora_request=request), "another LLM's"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert generate(engine, "a") == generate(llm, "a")
