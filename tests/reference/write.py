"""Writes the outputs that the tests expect, with transformers in float32.

Run `python -m tests.reference.write` in an environment that has torch; see docs/development.md.
"""

import functools
import json
import tempfile
from pathlib import Path

import peft
import torch
import transformers

from tests.reference import (
    GRADIENT_PROMPTS,
    GRADIENTS,
    HIDDEN_SAMPLE,
    HIDDEN_STATES,
    LARGER,
    QUESTION,
    SMOLLM2,
    summarise,
)
from tests.support import tiny

TEXTS = [
    "The three primary colours are",
    "def fibonacci(n):",
    "東京は日本の",
    "A lighthouse keeper wrote down the weather every morning: the wind, the clouds and the height of the waves. " * 4,
]
ROUTED_EXPERTS = ("gpt-oss", "glm4-moe", "qwen3.5-moe")
CLEAR_LEAD = 2e-4  # of the best token over the second; a closer race could go either way in float32


@torch.no_grad()
def describe(model, prompt, new_tokens):
    """Uncached passes over one sequence: with a cache or a batch, transformers picks LongRoPE's factors otherwise."""

    def logprobs(ids):
        return model(torch.tensor([ids]), use_cache=False).logits[0].double().log_softmax(-1)

    scored = logprobs(prompt)
    result = {
        "prompt": prompt,
        "prompt_logprobs": [round(scored[index, token].item(), 5) for index, token in enumerate(prompt[1:])],
        "tokens": [],
        "logprobs": [],
        "second_logprobs": [],
    }
    for _ in range(new_tokens):
        (best, second), (token, _) = (part.tolist() for part in logprobs(prompt + result["tokens"])[-1].topk(2))
        assert best - second > CLEAR_LEAD, "a near tie: choose another prompt"
        result["tokens"].append(token)
        result["logprobs"].append(round(best, 5))
        result["second_logprobs"].append(round(second, 5))
    return result


def load(name):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model


def write(name, results):
    lines = "".join(json.dumps(result, separators=(",", ":")) + "\n" for result in results)
    (Path(__file__).parent / f"{name}.jsonl").write_text(lines)


def write_adapters():
    for name, (base, _) in tiny.ADAPTERS.items():
        with tempfile.TemporaryDirectory() as folder:
            model = load(tiny.write_checkpoint(Path(folder, "base"), tiny.CONFIGS[base]))
            merged = peft.PeftModel.from_pretrained(
                model, tiny.write_adapter(Path(folder, name), name)
            ).merge_and_unload()
            write(name, [describe(merged, prompt, tiny.NEW_TOKENS) for prompt in tiny.prompts()[2::2]])


@torch.no_grad()
def routing_of(model, token_ids):
    """[tokens, layers, k] as the experts' modules are given it, in ascending order. A dense layer has zeros."""
    layers = model.model.layers
    choices = torch.zeros(len(token_ids), len(layers), model.config.num_experts_per_tok, dtype=torch.long)

    def note(index, module, arguments, keywords):
        [expert_ids] = [one for one in (*arguments, *keywords.values()) if not one.is_floating_point()]
        choices[:, index] = expert_ids.sort().values

    for index, layer in enumerate(layers):
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts.register_forward_pre_hook(functools.partial(note, index), with_kwargs=True)
    model(torch.tensor([token_ids]), use_cache=False)
    return choices.tolist()


def write_routed_experts():
    """For the last prompt but one, and its output but the last token."""
    results = []
    for name in ROUTED_EXPERTS:
        with tempfile.TemporaryDirectory() as folder:
            model = load(tiny.write_checkpoint(Path(folder), tiny.CONFIGS[name]))
            case = describe(model, tiny.prompts()[-2], tiny.NEW_TOKENS)
            results.append({"model": name, "experts": routing_of(model, case["prompt"] + case["tokens"][:-1])})
    write("routed-experts", results)


def write_gradients():
    """Of the summed log-probabilities of two prompts. Each weight's is given by `summarise`."""
    results = []
    for name in GRADIENTS:
        with tempfile.TemporaryDirectory() as folder:
            model = load(tiny.write_checkpoint(Path(folder), tiny.CONFIGS[name]))
            for prompt in tiny.prompts()[GRADIENT_PROMPTS]:
                ids = torch.tensor(prompt)
                logprobs = model(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
                logprobs.gather(1, ids[1:, None]).sum().backward()
            gradients = {key: summarise(weight.grad.numpy()) for key, weight in model.named_parameters()}
            results.append({"model": name, "gradients": gradients})
    write("gradients", results)


def main():
    write_gradients()
    write_routed_experts()
    write_adapters()
    hidden_states = []
    for name, config in (tiny.CONFIGS | tiny.OUTSIDE_CONFIGS).items():
        with tempfile.TemporaryDirectory() as folder:
            model = load(tiny.write_checkpoint(Path(folder), config))
            write(name, [describe(model, prompt, tiny.NEW_TOKENS) for prompt in tiny.prompts()])
            if name in HIDDEN_STATES:
                states = model(torch.tensor(tiny.prompts()[-2:-1]), output_hidden_states=True).hidden_states
                sample = torch.cat(states)[HIDDEN_SAMPLE].double().round(decimals=5)
                hidden_states.append({"model": name, "states": sample.tolist()})
    write("hidden-states", hidden_states)

    model, tokenizer = load(SMOLLM2), transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    texts = [*TEXTS, tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)]
    write("smollm2", [{"text": text, **describe(model, tokenizer.encode(text), 24)} for text in texts])
    for name, hub_name in LARGER.items():
        model, tokenizer = load(hub_name), transformers.AutoTokenizer.from_pretrained(hub_name)
        write(name, [{"text": text, **describe(model, tokenizer.encode(text), 16)} for text in TEXTS])


if __name__ == "__main__":
    main()
