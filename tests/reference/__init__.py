"""What transformers generates in float32, one JSON line per prompt, as written by write.py."""

import json
import wave
from pathlib import Path

import numpy as np

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = {"gpt2-124m": "openai-community/gpt2", "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct"}
# Of the last prompt but one, and of all layers: a few positions and dimensions.
HIDDEN_STATES = ("llama", "phi3", "gemma3", "gpt2", "mamba2", "granite-hybrid", "qwen3.5-moe", "gemma4")
HIDDEN_SAMPLE = slice(None), slice(None, None, 23), slice(None, None, 21)
GRADIENTS = ("llama", "gpt2", "qwen3-moe", "glm4-moe", "gpt-oss", "gemma4", "granite-hybrid", "qwen3.5-moe")
GRADIENT_PROMPTS = slice(-4, -1, 2)
WHISPER = "openai/whisper-tiny"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ROBERTA = "FacebookAI/roberta-base"  # it has none of sentence-transformers' files
LABSE = "sentence-transformers/LaBSE"  # it has a Dense module
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TRANSCRIBE = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
SEARCH = "How do lighthouses warn ships?"
PASSAGES = [
    "A lighthouse shows a bright lamp, so that ships keep away from the rocks.",
    "Bread rises because yeast makes gas.",
    "東京は日本の首都です。",
    "",
    "A keeper wrote down the weather every morning: the wind, the clouds and the height of the waves. " * 9,
]
EMBEDDING_SAMPLE = slice(None, None, 8)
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


def load_encoder_case(name):
    """What write_encoders.py found for one model."""
    return next(line for line in load("encoders") if line["model"] == name)


def speech_clips():
    """Two sentences that eSpeak NG spoke, and then both in one clip of 30 seconds. All are at 16 kHz."""
    clips = []
    for name in ("weather", "window"):
        with wave.open(str(Path(__file__).parent / f"speech/{name}.wav")) as file:
            clips.append(np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768)
    return [*clips, np.concatenate([clips[1], np.zeros(480_000 - sum(map(len, clips)), np.float32), clips[0]])]
