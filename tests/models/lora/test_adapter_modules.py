"""Adapters with embeddings, heads, norms and biases. The expected outputs are PEFT's, from the same files."""

import itertools

import jax
import numpy as np
import pytest

from jax_runner import LoRARequest, PoolingParams
from jax_runner.config.engine import EngineConfig
from jax_runner.runner.lora.library import AdapterLibrary
from jax_runner.runner.memory.sizing import fit_to_bytes
from jax_runner.runner.memory.work_space import total_bytes
from jax_runner.runner.model_runner import ModelRunner
from tests import reference
from tests.support import tiny, tiny_adapters, tiny_encoders
from tests.support.helpers import assert_matches, greedy, mostly_slow

LORA = {"enable_lora": True, "max_loras": 2}
LINES = {line["name"]: line for line in reference.load("peft-adapters")}
BASES = list(dict.fromkeys(base for base, _ in tiny_adapters.CASES.values()))
CLASSIFIERS = list(filter(tiny_adapters.is_classifier, BASES))
slow = pytest.mark.slow


def names_for(model):
    return [name for name, (base, _) in tiny_adapters.CASES.items() if base == model]


@pytest.fixture(scope="module")
def loras(tmp_path_factory, adapters):
    root = tmp_path_factory.mktemp("peft")
    own = {name: LoRARequest(name, 1, tiny_adapters.write_adapter(root / name, line)) for name, line in LINES.items()}
    return adapters | own


def cases_of(name):
    if name in LINES:
        return LINES[name]["cases"]
    return reference.load(name)[::3] if name in tiny.ADAPTERS else reference.load(name)[tiny_adapters.PROMPTS]


def assert_all_match(llm, loras, names, prompt_logprobs=True):
    """Runs them in one batch. A name that is no adapter's stands for the base model."""
    cases = [case for alike in zip(*map(cases_of, names), strict=True) for case in alike]
    return assert_matches(llm, cases, prompt_logprobs, [loras.get(name) for name in names] * 2)


@pytest.mark.parametrize("model", mostly_slow([one for one in BASES if one not in CLASSIFIERS], ["llama", "qwen3"]))
def test_each_gives_what_peft_does_beside_the_others_and_the_base(make_llm, loras, caplog, model):
    assert_all_match(make_llm(model, **LORA), loras, [model, *names_for(model)])
    assert caplog.messages == []


def test_own_tables_compile_nothing_and_are_in_the_prefix_key(make_llm, loras, compilations):
    llm = make_llm(**LORA)
    llm.warmup(use_tqdm=False)
    compilations.clear()
    names = ["lora-qv", "saved", "llama", "changed-copies", "tokens", "saved-head"]
    assert_all_match(llm, loras, names)
    again = assert_all_match(llm, loras, names, prompt_logprobs=False)
    assert [result.num_cached_tokens for result in again[-5:]] == [64] * 5
    assert compilations == []


def test_penalties_count_each_token_once_beside_another_head(make_llm, loras):
    llm, params = make_llm(**LORA), greedy(frequency_penalty=0.3, temperature=1, seed=1)
    requests = [loras["saved"], None, loras["saved-head"]]
    alone = [llm.generate([[1, 2]], params, use_tqdm=False, lora_request=lora)[0] for lora in requests]
    together = llm.generate([[1, 2]] * 3, params, use_tqdm=False, lora_request=requests)
    assert [one.outputs[0].token_ids for one in together] == [one.outputs[0].token_ids for one in alone]


def test_only_an_adapter_with_its_own_head_takes_memory_or_another_product(make_llm, loras, monkeypatch):
    llm, launched, real = make_llm(**LORA), [], ModelRunner._program
    monkeypatch.setattr(
        ModelRunner, "_program", lambda self, one, *static: launched.append(one.name) or real(self, one, *static)
    )

    def samplers_and_tables(*names):
        launched.clear()
        llm.generate([[1]] * len(names), greedy(max_tokens=1), use_tqdm=False, lora_request=list(map(loras.get, names)))
        parts = jax.tree.leaves([list(one.values()) for own in tables._parts.values() for one in own.values()])
        return launched.count("sample_tokens"), len(parts)

    tables = llm.engine.runner.device_state.lora_tables
    assert samplers_and_tables("outer-lora", "lora-qv", "llama") == (1, 0)  # the first has copies of both
    assert samplers_and_tables("saved", "saved") == (1, 2)
    assert samplers_and_tables("saved", "saved-head", "llama") == (3, 3)
    assert samplers_and_tables("lora-all", "lora-qv") == (1, 0)


def test_after_an_update_an_adapter_keeps_what_it_saved_and_follows_the_rest(make_llm, loras, checkpoints):
    llm, weights = make_llm(**LORA), tiny.tensors(tiny.CONFIGS["llama"])
    assert_all_match(llm, loras, ["outer-lora", "tokens"])
    tables = ("model.embed_tokens.weight", "lm_head.weight")
    llm.update_weights({name: -weights[name] for name in tables})
    assert_all_match(llm, loras, ["outer-lora", "saved"])  # PEFT would load their tables over the update
    case = cases_of("tokens")[0]
    [changed] = llm.generate([case["prompt"]], greedy(), use_tqdm=False, lora_request=loras["tokens"])
    assert changed.outputs[0].token_ids != case["tokens"]
    llm.sleep(level=2)
    assert not llm.engine.runner.device_state.lora_tables._parts
    llm.update_weights(checkpoints["llama"])
    llm.wake_up()
    assert_all_match(llm, loras, ["tokens", "saved", "llama"])


@pytest.mark.parametrize("model", mostly_slow(CLASSIFIERS, quick=["qwen3-classifier"]))
def test_classifiers(make_llm, encoders, loras, model):
    llm = make_llm(encoders[model], token_buckets=[64], **LORA)
    names, texts = [*names_for(model), model], tiny_encoders.TEXTS
    prompts, requests = zip(*itertools.product(texts, map(loras.get, names)), strict=True)
    params = PoolingParams(use_activation=False)
    results = llm.classify(list(prompts), pooling_params=params, use_tqdm=False, lora_request=list(requests))
    expected = [(LINES.get(name) or reference.load_encoder_case(name))["logits"] for name in names]
    found = np.reshape([result.outputs.probs for result in results], (len(texts), len(names), -1))
    np.testing.assert_allclose(found.swapaxes(0, 1), expected, rtol=0, atol=1e-4)


def test_a_classifiers_adapter_from_transformers_has_no_head_of_its_own(make_llm, encoders, tmp_path):
    """`add_adapter` writes the task into the config, but doesn't train the classifier as PEFT's own model does."""
    line = LINES["score-lora"]
    config = line["config"] | {"task_type": "SEQ_CLS"}
    lora = LoRARequest("added", 1, tiny_adapters.write_adapter(tmp_path, line | {"config": config}))
    llm = make_llm(encoders["qwen3-classifier"], token_buckets=[64], **LORA)
    params = PoolingParams(use_activation=False)
    results = llm.classify(tiny_encoders.TEXTS, pooling_params=params, use_tqdm=False, lora_request=lora)
    np.testing.assert_allclose([result.outputs.probs for result in results], line["logits"], rtol=0, atol=1e-4)


@slow
@pytest.mark.parametrize(
    ("model", "tensor", "data", "draft"),
    [("llama", 2, 2, "llama"), ("qwen3", 4, 1, None), ("gpt2", 2, 1, None), ("gemma4", 2, 1, None)],
)
def test_meshes_and_drafts(make_llm, checkpoints, loras, model, tensor, data, draft):
    if jax.device_count() < tensor * data:
        pytest.skip(f"needs {tensor * data} devices")
    drafts = draft and {"model": checkpoints[draft], "num_speculative_tokens": 2}
    llm = make_llm(model, tensor_parallel_size=tensor, data_parallel_size=data, speculative_config=drafts, **LORA)
    assert_all_match(llm, loras, [model, *names_for(model)])


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"max_loras": 1, "enforce_eager": True},
        {"max_loras": 6, "max_num_seqs": 8, "num_gpu_blocks_override": 14},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}},
    ],
)
def test_other_schedules(make_llm, loras, options):
    assert_all_match(make_llm(**LORA | options), loras, ["llama", "lora-all", *names_for("llama")])


@pytest.mark.parametrize(
    ("spare_tables", "options", "num_owners", "each"),
    [
        (1000, {}, 4, 2),
        (45, {}, 2, 2),  # a tenth
        (9, {}, 1, 2),  # a quarter for the first adapter
        (5, {}, 1, 1),
        (3, {}, 1, 0),
        (5, {"num_gpu_blocks_override": 16}, 2, 2),  # all that a given cache leaves
    ],
)
def test_a_gpu_sets_a_share_of_its_spare_memory_aside_for_tables(make_llm, spare_tables, options, num_owners, each):
    arguments = {"enable_lora": True, "max_loras": 8}
    sketch = make_llm(load_format="dummy", hf_overrides={"vocab_size": 4000}, **arguments).engine.runner.plan
    table_bytes = 4000 * 64 * 4
    available = total_bytes((sketch.weights, sketch.lora, sketch.state)) + spare_tables * table_bytes
    plan = fit_to_bytes(sketch, EngineConfig(**arguments, **options), available)
    assert (plan.lora_layout.num_table_owners, plan.lora_layout.max_large_tables) == (num_owners, each)
    used = total_bytes((plan.weights, plan.lora, plan.state, plan.cache))
    assert used + num_owners * each * table_bytes <= available


def test_an_adapter_is_refused_only_if_its_own_tables_have_no_room(make_llm, loras, checkpoints):
    def library(model, num_tables):
        engine = make_llm(model, **LORA).engine
        layout = engine.runner.plan.lora_layout.with_room_for(num_tables)
        return AdapterLibrary(layout, engine.family, 2, lambda: [checkpoints[model] / "model.safetensors"])

    read = library("llama", 1)
    with pytest.raises(ValueError, match=r"too little memory to spare.*kv_cache_memory_bytes"):
        read(loras["saved"])
    assert [read(loras[name]).num_places for name in ("saved-head", "outer-lora")] == [1, None]
    assert library("qwen3", 1)(loras["tied-saved-kept-tied"]).num_places == 1  # its two are one
