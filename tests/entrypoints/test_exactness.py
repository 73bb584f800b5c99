"""The engine gives transformers' results, however the work is scheduled."""

import itertools

import numpy as np
import pytest

from jax_runner.models.checkpoint.checkpoint import Checkpoint
from tests import reference
from tests.support import tiny
from tests.support.helpers import (
    as_prompt,
    assert_matches,
    generate,
    greedy,
    mostly_slow,
    pairwise,
    prompt_scores,
    require_backend,
    run_python,
)
from tests.support.hub import require_checkpoint

PAGED = ["llama", "phi3", "qwen2", "qwen3", "mistral", "gemma3", "gpt2"]
PAGED_WITH_EXPERTS = ["qwen3-moe", "glm4-moe", "gemma4", "gemma4-moe", "gpt-oss"]
SLOW_CHECKPOINTS = {"qwen3.5", "gemma4-unified", "granite-moe"}  # others have all their kinds of layer
SCHEDULES = {
    "one token a step, pages of 32": {"token_buckets": [1], "max_num_seqs": 1, "block_size": 32},
    "chunks of 7, pages of 64": {"token_buckets": [7], "block_size": 64},
    "everything at once, pages of 128": {"token_buckets": [512], "max_num_seqs": 10, "block_size": 128},
    "no overlap": {"async_scheduling": False},
    "no prefix cache": {"enable_prefix_caching": False},
    "eager": {"enforce_eager": True},
}


@pytest.mark.parametrize("model", mostly_slow(tiny.CONFIGS, quick=tiny.CONFIGS.keys() - SLOW_CHECKPOINTS))
def test_tiny_checkpoints(make_llm, model):
    assert_matches(make_llm(model), reference.load(model), prompt_logprobs=True)


# Every schedule, and every kind of cache. Those that are "no ..." compile nothing of their own.
QUICK_SCHEDULES = [
    ("gemma3", "one token a step, pages of 32"),
    ("granite-hybrid", "chunks of 7, pages of 64"),
    ("phi3", "everything at once, pages of 128"),
    ("llama", "eager"),
    *itertools.product(["llama", "phi3", "gemma3", "granite-hybrid"], ["no overlap", "no prefix cache"]),
]
# A schedule meets a family only through its kinds of cache and of layer. These have them all between them.
KINDS = ["llama", "phi3", "gemma3", "gpt2", "mamba2", "granite-hybrid", "qwen3.5-moe", "gemma4", "gpt-oss"]


@pytest.mark.parametrize(("model", "schedule"), pairwise(KINDS, SCHEDULES, QUICK_SCHEDULES))
def test_schedules(make_llm, model, schedule):
    llm, cases = make_llm(model, **SCHEDULES[schedule]), reference.load(model)
    if schedule == "eager":
        cases = cases[5:9:3]  # it is slow
    assert_matches(llm, cases, prompt_logprobs=True)
    assert_matches(llm, cases[::-1])


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize(
    "model",
    mostly_slow([*PAGED, "granite-hybrid", *tiny.EXPERT_CONFIGS], ["llama", "phi3", "gemma3", "granite-hybrid"]),
)
def test_preemption(make_llm, model, prefix_caching, overlap):
    blocks = {
        "mistral": 5,
        "gemma3": 6,
        "qwen2": 7,
        "gemma4": 7,
        "gemma4-moe": 7,
        "gemma4-unified": 7,
        "gpt-oss": 7,
    }.get(model, 10)  # windows need fewer
    llm = make_llm(
        model, num_gpu_blocks_override=blocks, enable_prefix_caching=prefix_caching, async_scheduling=overlap
    )
    assert_matches(llm, reference.load(model), prompt_logprobs=True)
    assert llm.stats().num_preemptions > 0


@pytest.mark.parametrize("model", [*PAGED, *PAGED_WITH_EXPERTS])
def test_prefix_hits_leave_at_least_one_token_to_compute(make_llm, model):
    llm, cases = make_llm(model), reference.load(model)
    assert_matches(llm, cases)
    before = llm.stats().num_cached_tokens
    hits = [result.num_cached_tokens for result in assert_matches(llm, cases)]
    assert hits == [(len(case["prompt"]) - 1) // 16 * 16 for case in cases]
    assert llm.stats().num_cached_tokens - before == sum(hits)
    assert_matches(llm, cases, prompt_logprobs=True)


def test_long_and_short_prompts_share_no_pages(make_llm):
    llm, by_length = make_llm("phi3"), {len(case["prompt"]): case for case in reference.load("phi3")}
    short = {**by_length[33], **{key: by_length[33][key][:4] for key in ("tokens", "logprobs", "second_logprobs")}}
    hits = [assert_matches(llm, [case])[0].num_cached_tokens for case in (short, by_length[70], by_length[131], short)]
    assert hits == [0, 0, 32, 32]


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize(("new_tokens", "computed"), [(2, 40), (3, 40 + 41), (4, 40 + 41 + 1)])
def test_a_crossing_sequence_is_recomputed_once_and_only_if_it_goes_on(make_llm, overlap, new_tokens, computed):
    llm = make_llm("phi3", async_scheduling=overlap)
    [case] = [case for case in reference.load("phi3") if len(case["prompt"]) == tiny.THRESHOLD - 1]
    [output] = generate(llm, as_prompt(case), greedy(max_tokens=new_tokens))
    assert output.token_ids == case["tokens"][:new_tokens]
    assert llm.stats().num_actual_tokens == computed


# The bounds are a few roundings of logits of size 4; a wrong RoPE factor or page moves them by about 1.
BOUNDS = {"bfloat16": 0.25, "float16": 0.03}


@pytest.mark.parametrize(
    ("backend", "dtype"),
    pairwise(["xla", "hopper", "portable"], BOUNDS, [("xla", "float16"), ("portable", "bfloat16")]),
)
def test_half_precision(make_llm, device, backend, dtype):
    bound = BOUNDS[dtype]
    require_backend(backend, device)
    llm = make_llm("phi3-partial", dtype=dtype, attention_backend=backend)
    cases = [case for case in reference.load("phi3-partial") if len(case["prompt"]) in (7, 39, 41)]
    results = llm.generate([as_prompt(case) for case in cases], greedy(max_tokens=4, logprobs=0, prompt_logprobs=0))
    for case, result in zip(cases, results, strict=True):
        np.testing.assert_allclose(prompt_scores(result), case["prompt_logprobs"], rtol=0, atol=bound)
        assert_agrees_until_a_near_tie(result.outputs[0], case, bound)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen3.5-moe", "gemma4-moe", "gpt-oss"])
def test_experts_in_bfloat16(make_llm, model):
    case = reference.load(model)[4]
    [output] = generate(make_llm(model, dtype="bfloat16"), [as_prompt(case)], greedy(max_tokens=6, logprobs=0))
    assert_agrees_until_a_near_tie(output, case, BOUNDS["bfloat16"])


def assert_agrees_until_a_near_tie(output, case, bound):
    for index, (token, entry) in enumerate(zip(output.token_ids, output.logprobs, strict=True)):
        assert entry[token].logprob == pytest.approx(case["logprobs"][index], abs=bound)
        if token != case["tokens"][index]:
            assert case["logprobs"][index] - case["second_logprobs"][index] < bound
            break


def test_smollm2_in_float32(make_llm, smollm2):
    llm, cases = make_llm(smollm2, token_buckets=[4, 64]), reference.load("smollm2")
    assert_matches(llm, cases, prompt_logprobs=True)
    params = greedy(max_tokens=24, ignore_eos=False)
    results = llm.generate([case["text"] for case in cases[:-1]], params) + llm.chat(reference.QUESTION, params)
    for case, result in zip(cases, results, strict=True):
        [output] = result.outputs
        assert (result.prompt, result.prompt_token_ids) == (case["text"], case["prompt"])
        assert output.token_ids == case["tokens"][: len(output.token_ids)]
        assert output.text == llm.get_tokenizer().decode(output.token_ids, skip_special_tokens=True).rstrip("\ufffd")
    assert "Paris" in results[-1].outputs[0].text


@pytest.mark.slow
@pytest.mark.parametrize("name", reference.LARGER)
def test_larger_checkpoints_in_float32(make_llm, name):
    cases = reference.load(name)
    for schedule in ({"token_buckets": [4, 64]}, {"token_buckets": [1], "max_num_seqs": 1}):
        llm = make_llm(require_checkpoint(reference.LARGER[name]), **schedule)
        assert_matches(llm, cases, prompt_logprobs=True)
    assert [llm.get_tokenizer().encode(case["text"]) for case in cases] == [case["prompt"] for case in cases]


@pytest.mark.slow
def test_the_command_line_on_the_mosaic_kernels_agrees_with_xla(smollm2, device):
    require_backend("mosaic", device)
    case = reference.load("smollm2")[1]  # its first two tokens lead by more than bfloat16 can move them
    command = ["-m", "jax_runner", "generate", "--model", smollm2, "--max-tokens", "2", case["text"]]
    # As a user runs it: with however many threads the machine has.
    mosaic, xla = (run_python(*command, "--attention-backend", name, PJRT_NPROC=None) for name in ("mosaic", "xla"))
    expected = Checkpoint(smollm2).tokenizer().decode(case["tokens"][:2])
    assert mosaic.stdout == xla.stdout == expected + "\n"


@pytest.mark.gpu
def test_a_pool_sized_from_the_gpus_memory(checkpoints):
    from jax_runner import LLM

    with LLM(checkpoints["llama"], dtype="float32", gpu_memory_utilization=0.1) as llm:
        assert llm.stats().num_blocks > 10_000
        assert_matches(llm, reference.load("llama"), prompt_logprobs=True)
