"""LoRA. The expected outputs are those of the checkpoint after PEFT has merged the adapter."""

import jax
import numpy as np
import pytest

from jax_runner import LoRARequest
from jax_runner.runner.forward import run_model
from jax_runner.runner.step.program import jitted
from tests import reference
from tests.support import tiny
from tests.support.helpers import TOLERANCE, assert_adapters_match, assert_matches, greedy

LORA = {"enable_lora": True, "max_loras": 2}
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def test_three_adapters_and_none_share_two_slots_and_compile_nothing(make_llm, adapters, compilations):
    llm = make_llm(**LORA)
    assert_adapters_match(llm, adapters, ["lora-qv", "llama"])
    compilations.clear()
    results = assert_adapters_match(llm, adapters, ["lora-qv", "llama", "lora-all", "lora-patterns"])
    assert compilations == []
    assert len({tuple(result.outputs[0].token_ids) for result in results}) == len(results)
    llm.sleep()
    llm.wake_up()
    assert_adapters_match(llm, adapters, ["lora-patterns", "lora-all"])


@pytest.mark.parametrize("model", ["phi3", "gpt2"])
def test_fused_and_transposed_projections(make_llm, adapters, model):
    assert_adapters_match(make_llm(model, enable_lora=True), adapters, [f"lora-{model}", model])


def test_the_weights_and_not_the_name_are_the_prefix_key(make_llm, adapters, tmp_path):
    llm, own = make_llm(**LORA), LoRARequest("lora-qv", 1, tiny.write_adapter(tmp_path, "lora-qv"))

    def hit(name, lora):
        cases = [case for case in reference.load(name) if len(case["prompt"]) == 70]
        return assert_matches(llm, cases, loras=lora)[0].num_cached_tokens

    assert [hit("llama", None), hit("lora-qv", adapters["lora-qv"]), hit("lora-qv", own)] == [0, 0, 64]
    tiny.write_adapter(tmp_path, "lora-all")
    assert hit("lora-all", own) == 0


def test_every_way_in_takes_an_adapter(make_llm, adapters):
    llm, lora, case = make_llm(**LORA), adapters["lora-all"], reference.load("lora-all")[0]
    [scores] = llm.logprobs(case["prompt"], lora_request=lora)
    np.testing.assert_allclose(scores, case["prompt_logprobs"], rtol=0, atol=TOLERANCE)
    deltas = llm.stream(case["prompt"], greedy(), lora_request=lora)
    assert [token for delta in deltas for token in delta.outputs[0].token_ids] == case["tokens"]
    llm.llm_engine.add_request("own", case["prompt"], greedy(max_tokens=1), lora_request=lora)
    assert (llm.llm_engine.step() + llm.llm_engine.step())[0].outputs[0].token_ids == case["tokens"][:1]
    assert llm.model([case["prompt"]])[0, -1].argmax() == reference.load("llama")[2]["tokens"][0]


def test_an_adapter_beside_the_weights_is_refused_unless_requests_can_name_it(make_llm, llm, tmp_path):
    folder = tiny.write_adapter(tiny.write_checkpoint(tmp_path, tiny.CONFIGS["llama"]), "lora-qv")
    for load in (make_llm, llm.update_weights):
        with pytest.raises(ValueError, match=r"adapter beside its weights.*enable_lora=True.*LoRARequest"):
            load(folder)
    assert_adapters_match(make_llm(folder, **LORA), {"lora-qv": LoRARequest("own", 1, folder)}, ["lora-qv", "llama"])


def test_no_token_gets_its_own_copy_of_an_adapter(make_llm):
    def work_space(**options):
        plan = make_llm(token_buckets=[512], **options).engine.runner.plan
        bucket = plan.dispatcher.buckets[-1]
        lowered = jitted(run_model, plan.spec, bucket).lower(*plan.model_arguments(bucket))
        return lowered.compile().memory_analysis().temp_size_in_bytes, plan

    (plain, _), (adapted, plan) = work_space(), work_space(**LORA)
    halves = jax.tree.leaves(plan.lora_layout.shapes(1))
    smallest_matrix = min(4 * leaf.size // len(leaf) for leaf in halves if leaf.ndim == 3)
    assert adapted - plain < 512 * smallest_matrix / 2


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora=True; DoRA"),
        ({"r": 17}, {}, "rank 17, above max_lora_rank=16"),
        ({"r": 5}, {}, r"has shape \(4, 64\).*implies \(5, 64\)"),
        ({"r": "4"}, {}, "must be a rank"),
        (
            {"bias": "all"},
            {f"{Q}.base_layer.bias": np.zeros(64)},
            "q_proj.base_layer.bias; an adapter can replace only",
        ),
        ({"peft_type": "IA3"}, {}, "only LORA"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "changes the base weights"),
        ({"rank_pattern": {"(": 1}}, {}, "unusable rank_pattern"),
        ({}, {"base_model.model.v_head.lora_A.weight": np.zeros((4, 64))}, "v_head.lora_A.weight; only LoRA weights"),
        ({}, {f"{Q}.lora_B.weight": np.full((64, 4), np.nan)}, "q_proj is not finite"),
        ({}, {Q.replace("q_proj", "k_proj.lora_A.weight"): np.zeros((4, 64))}, "no tensor.*k_proj.lora_B"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(make_llm, tmp_path, changes, tensors, message):
    llm = make_llm(**LORA)
    tiny.write_adapter(tmp_path, "lora-qv", tiny.adapter_tensors("lora-qv") | tensors, **changes)
    with pytest.raises(ValueError, match=f"the adapter 'bad'.*{message}"):
        llm.generate(["a", "b"], lora_request=[None, LoRARequest("bad", 1, tmp_path)])
    assert llm.stats().num_steps == 0


def test_bad_requests_and_options(make_llm, adapters, checkpoints):
    with pytest.raises(ValueError, match="enable_lora=True"):
        make_llm().generate("a", lora_request=adapters["lora-qv"])
    with pytest.raises(ValueError, match=r"max_loras=2.*need enable_lora=True"):
        make_llm(max_loras=2)
    with pytest.raises(ValueError, match="this model has none"):
        make_llm("mamba2", enable_lora=True)
    faults = {
        "no adapter_config.json": LoRARequest("base", 1, checkpoints["llama"]),
        "is not a folder": LoRARequest("missing", 1, "/no/such/adapter"),
        "only LoRA weights of this model's": adapters["lora-gpt2"],
        "2 entries for 1 prompts": [None, None],
        "must be a LoRARequest": "a path",
    }
    for message, lora in faults.items():
        with pytest.raises((ValueError, TypeError), match=message):
            make_llm(**LORA).generate("a", lora_request=lora)
