"""Measures what quantization costs in perplexity.

.venv/bin/python benchmarks/perplexity.py [model]

The text is this project's documentation at its first release, which is fixed and in no model's training data.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from jax_runner import LLM

RELEASE = "001adb9"
PAGES = ("README.md", "docs/architecture.md", "docs/api.md", "docs/models.md", "docs/gpu.md", "docs/training.md")
WINDOW = 2048
SETTINGS: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "FP8 weights": {"quantization": "fp8"},
    "FP8 cache": {"kv_cache_dtype": "fp8"},
    "FP8 weights and cache": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    command = ["git", "show", *(f"{RELEASE}:{page}" for page in PAGES)]
    text = subprocess.check_output(command, cwd=Path(__file__).parent, encoding="utf-8")
    perplexities = {}
    for name, options in SETTINGS.items():
        with LLM(model, dtype="bfloat16", max_model_len=WINDOW, use_tqdm_on_load=False, **options) as llm:
            ids = llm.get_tokenizer().encode(text, verbose=False)
            windows = [ids[start : start + WINDOW] for start in range(0, len(ids) - WINDOW + 1, WINDOW)]
            logprobs = np.concatenate(llm.logprobs(windows))
        perplexities[name] = np.exp(-logprobs.mean(dtype=np.float64))
        change = perplexities[name] / perplexities["bfloat16"] - 1
        print(f"{name}: {perplexities[name]:.2f} ({change:+.1%}) on {len(logprobs):,} tokens", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
