import asyncio
import concurrent.futures
import json
import math
import signal

import jax.numpy as jnp
import numpy as np
import pytest

from jax_runner import SamplingParams
from jax_runner.engine.outputs.completion import Completion
from jax_runner.runner.launched_step import LaunchedStep
from jax_runner.runner.memory.device_state import DeviceState
from jax_runner.runner.model_runner import ModelRunner
from tests import reference
from tests.support import tiny
from tests.support.helpers import as_prompt, assert_idle, assert_matches, generate, greedy

CASES = reference.load("llama")
HELLO = [{"role": "user", "content": "Hi"}]


def test_the_forms_of_a_prompt(llm):
    ids = llm.get_tokenizer().encode("Hi")
    prompts = ["Hi", {"prompt": "Hi"}, {"prompt_token_ids": ids}, {"prompt_token_ids": np.array(ids)}]
    prompts += [ids, np.array(ids, np.uint16), jnp.array(ids), list(jnp.array(ids))]
    results = llm.generate(prompts, greedy())
    assert [result.prompt for result in results] == ["Hi", "Hi"] + [None] * 6
    assert len({result.request_id for result in results}) == 8
    for result in results:
        assert (result.prompt_token_ids, result.finished, result.prompt_logprobs) == (ids, True, None)
        assert result.outputs == results[0].outputs
    assert llm.generate([]) == []
    assert generate(llm, ids) == generate(llm, jnp.array(ids)) == results[0].outputs
    assert generate(llm, jnp.array([ids, ids])) == results[0].outputs * 2


@pytest.mark.oldest
def test_text_and_stop_strings(llm):
    [free] = generate(llm, as_prompt(CASES[1]))
    assert free.text == llm.get_tokenizer().decode(CASES[1]["tokens"], skip_special_tokens=True).rstrip("\ufffd")
    stop = free.text[-3:]
    [stopped] = generate(llm, as_prompt(CASES[1]), greedy(stop=stop, logprobs=0))
    assert (stopped.text, stopped.stop_reason) == (free.text[: free.text.index(stop)], stop)
    assert len(stopped.logprobs) == len(stopped.token_ids)
    [silent] = generate(llm, as_prompt(CASES[1]), greedy(detokenize=False))
    assert (silent.text, silent.token_ids) == ("", free.token_ids)


@pytest.mark.parametrize("source", ["config", "generation_config", "tokenizer"])
def test_eos_counts_from_any_source(make_llm, tmp_path, source):
    case = CASES[1]
    end = next(index for index, token in enumerate(case["tokens"]) if index > 1 and token < 256)
    eos = case["tokens"][end]
    folder = tiny.write_checkpoint(tmp_path, tiny.CONFIGS["llama"])
    changes = {"eos_token_id": [299, eos]}
    if source == "tokenizer":
        source, changes = "tokenizer_config", {"eos_token": tiny.byte_tokenizer().id_to_token(eos)}
    file = folder / f"{source}.json"
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))
    stopped, ignoring = generate(make_llm(folder), [as_prompt(case)] * 2, [greedy(ignore_eos=False), greedy()])
    assert (stopped.token_ids, stopped.finish_reason, stopped.stop_reason) == (case["tokens"][: end + 1], "stop", None)
    assert ignoring.token_ids == case["tokens"]


def test_the_generation_config_supplies_defaults(make_llm, tmp_path):
    folder = tiny.write_checkpoint(tmp_path, tiny.CONFIGS["llama"])
    (folder / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 3, "top_p": null}')
    llm = make_llm(folder)
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=3)
    assert llm.generate(as_prompt(CASES[1]))[0].outputs[0].token_ids == CASES[1]["tokens"][:3]
    (folder / "generation_config.json").write_text('{"repetition_penalty": -1.1}')
    with pytest.raises(ValueError, match=r"generation_config\.json.*repetition_penalty.*-1\.1"):
        make_llm(folder).generate("a")


@pytest.mark.oldest
def test_chat_writes_one_bos(llm):
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    for result in llm.chat(HELLO, greedy()) + llm.chat([HELLO, in_parts], greedy()):
        assert result.prompt == "<s>user: Hi\nassistant:"
        assert result.prompt_token_ids == llm.get_tokenizer().encode("user: Hi\nassistant:")
        assert result.prompt_token_ids.count(tiny.BOS) == 1


def test_without_a_tokenizer(make_llm, checkpoints):
    llm = make_llm(skip_tokenizer_init=True)
    assert assert_matches(llm, CASES[:2])[0].outputs[0].text == ""
    for call in (lambda: llm.generate("a"), lambda: llm.chat(HELLO), llm.get_tokenizer):
        with pytest.raises(ValueError, match="tokenizer"):
            call()
    with pytest.raises(ValueError, match="needs a tokenizer"):
        generate(llm, as_prompt(CASES[0]), greedy(stop="a"))
    assert make_llm(tokenizer=checkpoints["phi3"]).get_tokenizer().name_or_path == str(checkpoints["phi3"])


def test_reset_prefix_cache(llm):
    def hits():
        return assert_matches(llm, [CASES[4]])[0].num_cached_tokens

    assert (hits(), hits(), llm.reset_prefix_cache(), hits()) == (0, 32, True, 0)
    llm.llm_engine.add_request("running", "a", greedy())
    llm.llm_engine.step()
    assert not llm.reset_prefix_cache()


def test_a_callers_own_loop_gets_growing_outputs_and_survives_a_generate(llm):
    engine, lengths = llm.llm_engine, []
    engine.add_request("0", as_prompt(CASES[1]), greedy())
    engine.add_request("aborted", as_prompt(CASES[2]), greedy())
    for _ in range(4):
        lengths += [len(result.outputs[0].token_ids) for result in engine.step() if result.request_id == "0"]
    assert lengths == [1, 2, 3]
    engine.abort_request(["aborted", "unknown"])
    assert_matches(llm, [CASES[3]])
    assert engine.has_unfinished_requests()
    [result] = engine.step()
    assert (result.request_id, result.finished, result.outputs[0].token_ids) == ("0", True, CASES[1]["tokens"])
    assert not engine.has_unfinished_requests()


def test_inside_an_event_loop_and_from_threads(llm):
    async def cell():
        assert_matches(llm, CASES[:2])

    asyncio.run(cell())
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        outputs = pool.map(lambda case: generate(llm, as_prompt(case))[0].token_ids, CASES)
        assert list(outputs) == [case["tokens"] for case in CASES]


def test_progress_bars(make_llm, capsys):
    llm = make_llm(use_tqdm_on_load=True)
    llm.warmup()
    llm.generate(["a", "b"], greedy())
    printed = capsys.readouterr()
    assert printed.out == ""
    assert all(f"{stage}: 100%" in printed.err for stage in ("Loading", "Compiling", "Generating"))
    generate(make_llm(), "a")
    assert capsys.readouterr().err == ""


def test_a_closed_engine_says_so(llm):
    with llm:
        pass
    llm.close()
    for call in (lambda: llm.generate("a"), llm.warmup, llm.llm_engine.step):
        with pytest.raises(RuntimeError, match="closed"):
            call()


@pytest.mark.parametrize(
    ("prompt", "params", "error", "message"),
    [
        ("", {}, ValueError, "prompt 1 is empty"),
        ({"prompt_token_ids": []}, {}, ValueError, "prompt 1 is empty"),
        ({"prompt_token_ids": [1] * 256}, {}, ValueError, "prompt 1 has 256 tokens, and at most 255"),
        ({"prompt_token_ids": [1, 300]}, {}, ValueError, "prompt 1 has the id 300.*0 to 299"),
        ({"prompt_token_ids": [-1]}, {}, ValueError, "prompt 1 has the id -1"),
        ({"prompt_token_ids": [1.0]}, {}, TypeError, "prompt 1 must be an integer, not 1.0"),
        ({"prompt_token_ids": "12"}, {}, TypeError, "prompt 1 must be a list"),
        ({"text": "a"}, {}, ValueError, "prompt 1 has the keys"),
        ({"prompt": None}, {}, TypeError, "prompt 1 must be a string"),
        (["a"], {}, TypeError, "prompt 1 must be a string"),
        (np.zeros(2), {}, TypeError, "prompt 1 must be an integer"),
        (np.zeros((2, 2), int), {}, TypeError, "prompt 1 must be an integer"),
        ("a", {"logit_bias": {300: 1}}, ValueError, "logit_bias has the id 300"),
        ("a", {"allowed_token_ids": [300]}, ValueError, "allowed_token_ids has the id 300"),
        ("a", {"allowed_token_ids": [tiny.EOS], "min_tokens": 1}, ValueError, "leave no token"),
        ("a", {"bad_words": ["x" * 600]}, ValueError, "bad_words has 1201 tokens.*1024"),
        ("a", {"n": 2}, ValueError, "n=2 would give the same"),
        ("\ud800", {}, ValueError, "prompt 1 is not valid Unicode"),
        ("a", {"logprobs": 21}, ValueError, "logprobs must be at most max_logprobs=20, not 21"),
        ("a", {"stop_token_ids": [300]}, ValueError, "stop_token_ids has the id 300"),
        ("a", {"temperature": math.nan}, ValueError, "temperature"),  # set after construction
    ],
)
def test_a_bad_request_queues_nothing(llm, prompt, params, error, message):
    bad = greedy()
    for name, value in params.items():
        setattr(bad, name, value)
    with pytest.raises(error, match=message):
        llm.generate(["fine", prompt], [greedy(), bad])
    llm.llm_engine.step()
    assert llm.stats().num_steps == 0


@pytest.mark.parametrize(
    ("messages", "error"),
    [("Hi", TypeError), ([], ValueError), (["Hi"], TypeError), ([{"content": "Hi"}], ValueError)],
)
def test_a_bad_conversation(llm, messages, error):
    with pytest.raises(error, match="message"):
        llm.chat(messages)


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (TypeError, "chat_template", 5),
        (TypeError, "add_generation_prompt", "no"),
        (TypeError, "tools", "hammer"),
        (TypeError, "chat_template_kwargs", ["a"]),
        (ValueError, "chat_template_kwargs", {"tokenize": True}),
    ],
)
def test_bad_arguments_of_chat(llm, error, name, value):
    with pytest.raises(error, match=name):
        llm.chat([{"role": "user", "content": "Hi"}], **{name: value})


@pytest.mark.parametrize("ids", [5, [5]])
def test_request_ids_are_strings(llm, ids):
    with pytest.raises(TypeError, match="request_ids"):
        llm.llm_engine.abort_request(ids)


def test_bad_arguments_of_generate(llm):
    with pytest.raises(ValueError, match="1 entries for 2 prompts"):
        llm.generate(["a", "b"], [greedy()])
    with pytest.raises(TypeError, match="sampling_params"):
        llm.generate("a", {"temperature": 0})
    with pytest.raises(TypeError, match="lora_request"):
        llm.generate("a", lora_request="adapter")


BAD_PARAMS = {
    ValueError: {
        "temperature": [-1, math.nan, math.inf],
        "top_p": [0, 1.1, math.nan],
        "min_p": [-0.1, math.nan],
        "top_k": [-2],
        "max_tokens": [0],
        "seed": [2**64],
        "logprobs": [-1],
        "stop": ["", ["a", ""]],
        "n": [0],
        "min_tokens": [-1, 17],
        "presence_penalty": [2.5, math.nan],
        "frequency_penalty": [-2.5],
        "repetition_penalty": [0, math.inf],
        "logit_bias": [{1: math.nan}, {-1: 1.0}],
        "allowed_token_ids": [[], [-1]],
        "bad_words": [[""]],
        "structured_outputs": [{}, {"choice": []}],
    },
    TypeError: {
        "temperature": ["1", None],
        "top_k": [1.5, True],
        "stop": [[1], 1],
        "ignore_eos": ["no"],
        "beams": [2],
        "bad_words": ["word"],
        "logit_bias": [[1], {"a": 1}],
    },
}
BAD_OPTIONS = {
    ValueError: {
        "dtype": ["int8"],
        "block_size": [8],
        "max_num_seqs": [0],
        "gpu_memory_utilization": [0, math.nan],
        "token_buckets": [[], [0]],
        "attention_backend": ["flash", "triton"],
        "load_format": ["pt"],
        "revision": ["main"],
        "tensor_parallel_size": [0, 99],
        "pipeline_parallel_size": [2],
        "speculative_config": [{}],
        "max_loras": [0, 2],
        "logprobs_mode": ["raw_logits"],
        "tokenizer_mode": ["mistral"],
        "scheduling_policy": ["lifo"],
        "tokenizer_revision": ["main"],
    },
    TypeError: {"max_model_len": ["long"], "hf_overrides": ["{}"], "enforce_eager": ["no"], "worker_cls": ["mine"]},
}


def each(table):
    return [(error, name, value) for error, names in table.items() for name in names for value in names[name]]


@pytest.mark.parametrize(("error", "name", "value"), each(BAD_PARAMS))
def test_bad_sampling_params_are_named(error, name, value):
    with pytest.raises(error, match=name):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(("error", "name", "value"), each(BAD_OPTIONS))
def test_bad_and_unbuilt_options_are_named(make_llm, error, name, value):
    with pytest.raises(error, match=name):
        make_llm(**{name: value})


def test_an_unbuilt_option_may_ask_for_nothing(make_llm):
    assert_matches(make_llm(tensor_parallel_size=1, trust_remote_code=True, speculative_config=None), CASES[:1])


def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, previous)


def fail():
    raise MemoryError


@pytest.mark.parametrize(("disrupt", "error"), [(ctrl_c, KeyboardInterrupt), (fail, MemoryError)])
@pytest.mark.parametrize(
    ("owner", "method"),
    [(ModelRunner, "_admit"), (DeviceState, "take_buffers"), (LaunchedStep, "result"), (Completion, "add")],
)
def test_after_a_failure_the_call_is_gone_and_the_next_is_right(llm, monkeypatch, owner, method, disrupt, error):
    real, calls = getattr(owner, method), []

    def disrupted(*arguments):
        result = real(*arguments)
        calls.append(method)
        if len(calls) == 3:
            disrupt()
        return result

    monkeypatch.setattr(owner, method, disrupted)
    with pytest.raises(error):
        assert_matches(llm, CASES[::-1])
    assert_idle(llm)
    steps = llm.stats().num_steps
    llm.llm_engine.step()
    assert llm.stats().num_steps == steps
    assert_matches(llm, CASES)


def test_a_failed_launch_spares_the_requests_of_other_callers(llm, monkeypatch):
    [expected] = generate(llm, as_prompt(CASES[1]), greedy(logprobs=0))
    llm.llm_engine.add_request("other", as_prompt(CASES[1]), greedy(logprobs=0))
    for _ in range(5):
        llm.llm_engine.step()
    with monkeypatch.context() as patch:
        patch.setattr("jax_runner.runner.model_runner.ModelRunner._sample", lambda *arguments: fail())
        with pytest.raises(MemoryError):
            generate(llm, "a", greedy(temperature=1))
    while llm.llm_engine.has_unfinished_requests():
        results = llm.llm_engine.step()
    [output] = results[0].outputs
    assert (output.token_ids, output.text) == (CASES[1]["tokens"], expected.text)
    assert output.cumulative_logprob == pytest.approx(sum(CASES[1]["logprobs"]), abs=2e-3)


def test_an_error_on_the_device_does_not_outlive_its_call(llm, monkeypatch):
    """It surfaces when results are read, and by then has spoilt every buffer that the failed step handed on."""

    def spoil(step):
        llm.engine.runner.device_state.buffers[0].pages["keys"].delete()
        fail()

    with monkeypatch.context() as patch:
        patch.setattr(LaunchedStep, "result", spoil)
        with pytest.raises(MemoryError):
            generate(llm, "a")
    assert_matches(llm, CASES)


def test_closing_during_a_call_gives_no_partial_result(llm, monkeypatch):
    step = llm.engine.core.step
    monkeypatch.setattr(llm.engine.core, "step", lambda: (step(), llm.close())[0])
    with pytest.raises(RuntimeError, match="closed while it was generating"):
        generate(llm, "a")
