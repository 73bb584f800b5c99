"""What transformers generates in float32, one JSON line per prompt, as written by write.py."""

import json
from pathlib import Path

import numpy as np

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = {"gpt2-124m": "openai-community/gpt2", "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct"}
# Of the last prompt but one, and of all layers: a few positions and dimensions.
HIDDEN_STATES = ("llama", "phi3", "gemma3", "gpt2", "mamba2", "granite-hybrid", "qwen3.5-moe", "gemma4")
HIDDEN_SAMPLE = slice(None), slice(None, None, 23), slice(None, None, 21)
GRADIENTS = ("llama", "gpt2", "qwen3-moe", "glm4-moe", "gpt-oss", "gemma4", "granite-hybrid", "qwen3.5-moe")
GRADIENT_PROMPTS = slice(-4, -1, 2)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def load(name):
    return [json.loads(line) for line in (Path(__file__).parent / f"{name}.jsonl").read_text().splitlines()]


def summarise(gradient):
    """Its length, and its products with three seeded arrays of noise. An error in any place moves those."""
    noise = np.random.RandomState(0).standard_normal((3, gradient.size))
    values = np.asarray(gradient, np.float64).ravel()
    return [float(f"{value:.7g}") for value in (np.linalg.norm(values), *noise @ values)]


def load_hidden_states(name):
    return next(line["states"] for line in load("hidden-states") if line["model"] == name)


def load_quantized(name):
    cases = [line for line in load("quantized") if line["model"] == name]
    assert cases, name
    return cases
