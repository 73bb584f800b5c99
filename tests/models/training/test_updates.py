"""The engine owns its weights, and gives no result that mixes two versions of them."""

import jax
import numpy as np
import pytest
from flax import nnx

from jax_runner.models.checkpoint.tensor_files import TensorFiles
from jax_runner.models.loading.layout import own_copy
from tests import reference
from tests.models.saving.test_saving import CASES, NEGATED, TENSORS, assert_equal
from tests.support import tiny
from tests.support.helpers import TOLERANCE, assert_matches, greedy, mostly_slow, prompt_scores


@pytest.mark.parametrize("form", ["names", "state", "model"])
@pytest.mark.parametrize("options", mostly_slow([{}, {"quantization": "fp8"}, {"tensor_parallel_size": 2}], [{}]))
def test_numpy_arrays_are_copied_even_where_jax_could_use_their_memory(make_llm, form, options):
    llm = make_llm(**options)
    expected = llm.export_weights()
    aligned = jax.tree.map(
        lambda array: own_copy(np.asarray(array)),
        {"names": TENSORS, "state": nnx.state(llm.model), "model": llm.model}[form],
    )
    assert not any(array.ctypes.data % 64 for array in jax.tree.leaves(aligned))
    if form == "model":
        llm = make_llm(aligned, **options)
    else:
        llm.update_weights(aligned)
    for array in jax.tree.leaves(aligned):
        array[...] = 0
    assert_equal(llm.export_weights(), expected)


def test_an_update_during_a_prefill_gives_the_new_models_scores(llm):
    case = max(reference.load("llama"), key=lambda case: len(case["prompt"]))
    assert len(case["prompt"]) > 3 * 32
    llm.update_weights(NEGATED)
    llm.llm_engine.add_request("a", case["prompt"], greedy(prompt_logprobs=0, max_tokens=1))
    assert not llm.llm_engine.step() + llm.llm_engine.step() + llm.llm_engine.step()
    llm.update_weights(TENSORS)
    while not (results := llm.llm_engine.step()):
        pass
    np.testing.assert_allclose(prompt_scores(results[0]), case["prompt_logprobs"], rtol=0, atol=TOLERANCE)


@pytest.mark.slow
def test_an_update_during_a_prefill_gives_the_new_models_routing(make_llm):
    llm = make_llm("qwen3-moe")
    tensors = llm.export_weights()
    prompt = max(tiny.prompts(), key=len)
    params = greedy(routed_experts=True, max_tokens=1)
    [expected] = llm.generate([prompt], params, use_tqdm=False)
    llm.update_weights({name: -tensor for name, tensor in tensors.items()})
    llm.llm_engine.add_request("a", prompt, params)
    assert not llm.llm_engine.step() + llm.llm_engine.step() + llm.llm_engine.step()
    llm.update_weights(tensors)
    while not (results := llm.llm_engine.step()):
        pass
    np.testing.assert_array_equal(results[0].outputs[0].routed_experts, expected.outputs[0].routed_experts)


def fail_at_read(monkeypatch, number):
    read = TensorFiles.read
    count = iter(range(1, number + 1))

    def read_or_fail(tensors, name):
        if next(count, 0) == number:
            raise ValueError("the file is gone")
        return read(tensors, name)

    monkeypatch.setattr(TensorFiles, "read", read_or_fail)


@pytest.mark.parametrize("repair", ["folder", "state", "one name at a time"])
def test_after_an_update_that_fails_half_way_nothing_runs_until_the_model_is_whole(
    llm, checkpoints, tmp_path, monkeypatch, repair
):
    state = nnx.state(llm.model)
    llm.update_weights(NEGATED)
    llm.llm_engine.add_request("waiting", "text", greedy())
    fail_at_read(monkeypatch, 6)
    with pytest.raises(ValueError, match="is gone"):
        llm.update_weights(checkpoints["llama"])
    llm.update_weights({"model.norm.weight": TENSORS["model.norm.weight"]})
    calls = lambda: llm.generate("a"), llm.llm_engine.step, lambda: llm.model, lambda: llm.save_pretrained(tmp_path)
    for call in calls:
        with pytest.raises(RuntimeError, match="an update failed part of the way"):
            call()

    singles = [{name: tensor} for name, tensor in TENSORS.items()]
    for weights in {"folder": [checkpoints["llama"]], "state": [state], "one name at a time": singles}[repair]:
        llm.update_weights(weights)
    assert llm.llm_engine.has_unfinished_requests()
    llm.llm_engine.abort_request("waiting")
    assert_matches(llm, CASES)


def test_an_update_that_fails_before_its_first_write_changes_nothing(llm, checkpoints, monkeypatch):
    fail_at_read(monkeypatch, 1)
    with pytest.raises(ValueError, match="is gone"):
        llm.update_weights(checkpoints["llama"])
    assert_matches(llm, CASES)
