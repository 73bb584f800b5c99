"""`/v1/completions` and the small routes of a real server, through OpenAI's client, against `LLM`."""

import json
import re

import pytest

from jax_runner import SamplingParams
from tests import reference
from tests.support.helpers import TOLERANCE

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client says so of this route

PROMPTS = ["The tide", "Café ☕ and"]


def complete(server, prompt=PROMPTS, model="tiny", stream=False, **fields):
    return server.client.completions.create(model=model, prompt=prompt, stream=stream, extra_body=fields)


def approximately(values):
    return pytest.approx(values, abs=TOLERANCE)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"n": 3, "seed": 1, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "max_tokens": 24},
        {"seed": 2, "presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.3, "logit_bias": {"70": 4}},
        {"seed": 3, "allowed_token_ids": [64, 65], "stop": ["abb"], "min_tokens": 4, "max_tokens": 60},
    ],
)
def test_a_stream_adds_up_to_the_response_and_both_to_the_llms(server, twin, settings):
    results = twin.generate(PROMPTS, SamplingParams(**settings, logprobs=2), use_tqdm=False)
    expected = [output for result in results for output in result.outputs]
    fields = settings | {"logprobs": 2, "return_token_ids": True}
    whole = complete(server, **fields)
    *chunks, last = complete(server, stream=True, stream_options={"include_usage": True}, **fields)

    for index, (choice, output) in enumerate(zip(whole.choices, expected, strict=True)):
        parts = [one for chunk in chunks for one in chunk.choices if one.index == index]
        logprobs = [entries[token].logprob for entries, token in zip(output.logprobs, output.token_ids, strict=True)]
        assert "".join(part.text for part in parts) == choice.text == output.text
        assert [token for part in parts for token in part.token_ids] == choice.token_ids == output.token_ids
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [output.finish_reason]
        assert (choice.index, choice.finish_reason) == (index, output.finish_reason)
        assert choice.logprobs.token_logprobs == approximately(logprobs)
        assert [one for part in parts for one in part.logprobs.token_logprobs] == approximately(logprobs)
        assert [one for part in parts for one in part.logprobs.text_offset] == choice.logprobs.text_offset
    for usage in (whole.usage, last.usage):
        assert usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in results)
        assert usage.completion_tokens == sum(len(output.token_ids) for output in expected)
    assert last.choices == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_prompt_as_transformers_does(server, stream, max_tokens):
    case = reference.load("llama")[2]
    answer = complete(server, case["prompt"], stream=stream, echo=True, logprobs=1, max_tokens=max_tokens, top_k=1)
    [choice] = [one for chunk in (answer if stream else [answer]) for one in chunk.choices]
    first, *scores = choice.logprobs.token_logprobs
    assert first is None
    assert scores == approximately(case["prompt_logprobs"] + case["logprobs"][:max_tokens])


def test_echo_starts_the_text_with_the_prompt(server):
    plain, echoed = (complete(server, temperature=0, echo=echo).choices for echo in (False, True))
    assert [one.text for one in echoed] == [prompt + one.text for prompt, one in zip(PROMPTS, plain, strict=True)]


def test_whole_numbers_may_be_written_as_floats(server):
    counts = {"max_tokens": 3, "n": 2, "best_of": 2, "seed": 1, "top_k": 9, "min_tokens": 1, "priority": 0}
    as_floats = {name: float(count) for name, count in counts.items()}
    expected = complete(server, [[5, 6]], allowed_token_ids=[64, 65], **counts).choices
    assert complete(server, [[5.0, 6]], allowed_token_ids=[64.0, 65.0], **as_floats).choices == expected


def test_an_adapter_is_a_model(server):
    assert [(one.id, one.parent) for one in server.client.models.list()] == [("tiny", None), ("tuned", "tiny")]
    assert server.client.models.retrieve("tuned").max_model_len == 256
    case = reference.load("lora-qv")[0]
    fields = {"temperature": 0, "ignore_eos": True, "max_tokens": len(case["tokens"]), "return_token_ids": True}
    tuned, base = (complete(server, case["prompt"], name, **fields) for name in ("tuned", "tiny"))
    assert tuned.model == "tuned"
    assert tuned.choices[0].token_ids == case["tokens"] != base.choices[0].token_ids


def test_the_output_follows_a_format(server):
    schema = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}
    described = {"type": "json_schema", "json_schema": {"name": "pair", "schema": schema}}
    assert json.loads(complete(server, "a", response_format=described).choices[0].text) in (
        [1, 1],
        [1, 2],
        [2, 1],
        [2, 2],
    )
    assert complete(server, "a", response_format={"type": "json_object"}).choices[0].text.startswith("{")
    assert re.fullmatch("[0-9]{3}", complete(server, "a", structured_outputs={"regex": "[0-9]{3}"}).choices[0].text)
    spaced = {"json": schema, "whitespace_pattern": "_"}
    assert "_" in complete(server, "a", structured_outputs=spaced, seed=0).choices[0].text


def test_tokenize_and_detokenize(server, twin):
    tokenizer = twin.get_tokenizer()
    status, found = server.call("/tokenize", {"prompt": PROMPTS[1]})
    assert (status, found["tokens"], found["max_model_len"]) == (200, tokenizer.encode(PROMPTS[1]), 256)
    assert server.call("/detokenize", {"tokens": found["tokens"][1:]}) == (200, {"prompt": PROMPTS[1]})
    messages = [{"role": "user", "content": "Hi"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert server.call("/tokenize", {"messages": messages})[1]["tokens"] == expected


def test_metrics_count_a_request(server):
    names = (
        "prompt_tokens_total",
        "generation_tokens_total",
        "request_success_total",
        "e2e_request_latency_seconds_count",
    )
    before = [server.metric(f"vllm:{name}") for name in names]
    complete(server, [5, 6, 7], n=2, max_tokens=4, ignore_eos=True)
    assert [server.metric(f"vllm:{name}") - old for name, old in zip(names, before, strict=True)] == [3, 8, 2, 1]
