"""Quantized weights and the FP8 cache beside meshes, adapters, drafts and the Pallas backends."""

import jax
import numpy as np
import pytest

from jax_runner.config.engine import EngineConfig
from jax_runner.diagnostics.inspect.inspection import plan_for
from jax_runner.models.loading.weights import abstract_model
from jax_runner.models.registry import resolve_model
from jax_runner.runner.memory.sizing import fit_to_bytes
from jax_runner.runner.memory.work_space import total_bytes
from tests import reference
from tests.support import tiny, tiny_quantized
from tests.support.helpers import assert_matches, generate, greedy, mostly_slow, pairwise
from tests.support.shapes import SHAPES
from tests.support.tiny_quantized import ADAPTED, CASES

slow = pytest.mark.slow


@pytest.fixture
def make(make_llm, quantized):
    """Also takes the name of a tiny model with "-to-fp8"."""

    def make(name, **options):
        if jax.device_count() < options.get("tensor_parallel_size", 1):
            pytest.skip("needs more devices")
        if name in CASES:
            return make_llm(quantized(name), **options)
        return make_llm(name.removesuffix("-to-fp8"), quantization="fp8", **options)

    return make


@pytest.mark.parametrize(
    ("name", "size", "by_expert"),
    [
        pytest.param("llama-to-fp8", 4, False, marks=slow),
        pytest.param("fp8-block", 2, False, marks=slow),
        pytest.param("fp8-block-qwen3-next", 2, True, marks=slow),
        pytest.param("fp8-block-fused-experts", 2, False, marks=slow),
        pytest.param("compressed-mixed", 2, False, marks=slow),
        pytest.param("awq-experts", 2, True, marks=slow),
        pytest.param("gptq-v2-gpt2", 2, False, marks=slow),
        pytest.param("mxfp4", 4, False, marks=slow),
        pytest.param("mxfp4", 2, True, marks=slow),
    ],
)
def test_tensor_parallelism(make, name, size, by_expert):
    llm = make(name, tensor_parallel_size=size, enable_expert_parallel=by_expert)
    assert_matches(llm, reference.load_quantized(name))
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(llm.model), jax.tree.leaves(make(name).model))


@pytest.mark.parametrize(("name", "size"), pairwise(ADAPTED, (1, 2), quick=[("awq", 2)]))
def test_an_adapter_beside_the_quantized_base(make, adapters, name, size):
    llm = make(name, enable_lora=True, tensor_parallel_size=size)
    adapted = reference.load_quantized(f"{name}+{ADAPTED[name]}")
    plain = reference.load_quantized(name)
    assert_matches(llm, adapted + plain, loras=[adapters[ADAPTED[name]]] * len(adapted) + [None] * len(plain))


@slow
def test_an_update_on_a_mesh(make, make_llm):
    cases = reference.load_quantized("llama-to-fp8")
    for weights in (tiny.tensors(tiny.CONFIGS["llama"]), make_llm(tensor_parallel_size=2).model):
        llm = make("llama-to-fp8", tensor_parallel_size=2, load_format="dummy")
        llm.update_weights(weights)
        assert_matches(llm, cases)


def test_a_model_drafts_for_itself_in_fp8(make_llm, checkpoints):
    llm = make_llm(
        speculative_config={"model": checkpoints["llama"], "quantization": "fp8", "num_speculative_tokens": 3}
    )
    assert_matches(llm, reference.load("llama")[:4])
    assert 0.3 < llm.stats().num_accepted_tokens / llm.stats().num_draft_tokens < 1


@slow
@pytest.mark.parametrize(("name", "draft"), [("awq", "awq"), ("llama-to-fp8", "gptq"), ("mxfp4", "mxfp4")])
def test_a_quantized_target_with_a_quantized_draft(make, quantized, name, draft):
    llm = make(name, speculative_config={"model": quantized(draft), "num_speculative_tokens": 3})
    assert_matches(llm, reference.load_quantized(name))
    assert (llm.stats().num_accepted_tokens > llm.stats().num_draft_tokens / 2) == (name == draft)


@slow
@pytest.mark.parametrize("name", ["fp8-block", "awq", "mxfp4"])
def test_the_interpreted_mosaic_kernels_in_an_engine(make, name):
    llm = make(name, attention_backend="mosaic")
    assert {backend.name for _, backend in llm.engine.runner.plan.spec.backends} == {"mosaic"}
    assert_matches(llm, reference.load_quantized(name)[:2])


# The cache


@pytest.fixture
def calibrated(tmp_path):
    return lambda name="llama": tiny_quantized.write_calibrated(tmp_path / name, name)


def test_an_fp8_cache_rounds_keys_and_values_and_holds_more_tokens(make_llm):
    llm = make_llm(kv_cache_dtype="fp8")
    assert_matches(llm, reference.load_quantized("llama-fp8-cache"))
    sized = {"dtype": "bfloat16", "kv_cache_memory_bytes": 1 << 20}
    assert make_llm(kv_cache_dtype="fp8", **sized).stats().num_blocks == 2 * make_llm(**sized).stats().num_blocks


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        pytest.param("gemma4", {}, marks=slow),
        pytest.param("llama", {"attention_backend": "mosaic"}, marks=slow),
        pytest.param("llama", {"tensor_parallel_size": 4, "decode_context_parallel_size": 2}, marks=slow),
    ],
)
def test_a_calibrated_checkpoint_gets_an_fp8_cache_with_its_scales(make_llm, calibrated, caplog, name, options):
    llm = make_llm(calibrated(name), **options)
    assert caplog.messages == []
    assert_matches(llm, reference.load_quantized(f"{name}-calibrated-cache"))


def test_the_models_own_type_turns_a_calibrated_cache_off(make_llm, calibrated, caplog):
    assert_matches(make_llm(calibrated(), kv_cache_dtype="float32"), reference.load("llama")[:2])
    assert caplog.messages == []


@slow
def test_a_draft_model_shares_the_caches_type(make_llm, calibrated):
    llm = make_llm(calibrated(), speculative_config={"model": calibrated(), "num_speculative_tokens": 2})
    assert llm.engine.runner.plan.cache.draft_pages["keys"].dtype.itemsize == 1
    assert_matches(llm, reference.load_quantized("llama-calibrated-cache"))
    assert llm.stats().num_accepted_tokens > 0


@pytest.mark.parametrize("gib", [5, 9])
def test_an_fp8_cache_of_any_size_is_granted(gib):
    options = EngineConfig(kv_cache_dtype="fp8", kv_cache_memory_bytes=gib << 30)
    family, config = resolve_model(SHAPES["Llama-3.2-1B"], "bfloat16", on_gpu=True)
    sketch = plan_for("a100", abstract_model(config, family), options, family)
    assert total_bytes(fit_to_bytes(sketch, options, available=80 << 30).cache) == gib << 30


def with_scales(folder, scales):
    config = tiny.CONFIGS["llama"] | {"quantization_config": {"quant_method": "fp8"}}
    named = {f"model.layers.1.self_attn.{name}": np.array(scale, np.float32) for name, scale in scales.items()}
    return tiny_quantized.write_checkpoint(folder, config, tiny.tensors(config) | named)


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"k_proj.k_scale": 2, "v_proj.v_scale": 3, "q_scale": 5, "prob_scale": 7}, (2, 3)),
        ({"kv_scale": 2}, (2, 2)),
        ({"attn.v_scale": [3]}, (1, 3)),
    ],
)
def test_other_names_of_the_scales(make_llm, tmp_path, caplog, scales, expected):
    found = make_llm(with_scales(tmp_path, scales), kv_cache_dtype="fp8").model.blocks[0].attention.cache_scales
    assert [one[...].tolist() for one in (found.k_scale, found.v_scale)] == [[[1, 1], [one, one]] for one in expected]
    assert caplog.messages == []


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf])
def test_an_impossible_scale_is_refused(make_llm, tmp_path, scale):
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.k_scale is .* must be above 0"):
        make_llm(with_scales(tmp_path, {"k_scale": scale}), kv_cache_dtype="fp8")


@pytest.mark.parametrize("dtype", mostly_slow(["float32", "float16"], ["float32"]))
def test_values_far_out_of_range_saturate(make_llm, tmp_path, dtype):
    llm = make_llm(with_scales(tmp_path, {"k_scale": 1e-7, "v_scale": 1e-7}), kv_cache_dtype="fp8", dtype=dtype)
    [output] = generate(llm, [[1, 2, 3, 4]], greedy(logprobs=0))
    assert output.finish_reason == "length" and np.isfinite(output.cumulative_logprob)
