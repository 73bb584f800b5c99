"""Measures whether a decode step's cost follows the chosen experts, and not their number, on random weights.

    .venv/bin/python benchmarks/experts.py [--save FOLDER]

The saved model, with 64 experts, is one for `beside_peers.py --model FOLDER`.
"""

import argparse
import functools
import json
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from engine_costs import MODEL, in_turns
from safetensors.numpy import save_file

from jax_runner import LLM, SamplingParams
from jax_runner.cli.output import table
from jax_runner.models.checkpoint.checkpoint import Checkpoint
from jax_runner.models.loading.slices import WeightMap
from jax_runner.models.loading.weights import abstract_model
from jax_runner.models.registry import resolve_model

CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 49152,
    "hidden_size": 576,
    "num_hidden_layers": 12,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 2048,
    "moe_intermediate_size": 384,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
    "tie_word_embeddings": True,
}
NUM_TOKENS = 64


def write_model(folder: Path, num_experts: int) -> Path:
    raw_config = CONFIG | {"num_experts": num_experts}
    family, config = resolve_model(raw_config, "auto", on_gpu=False)
    rng = np.random.default_rng(0)
    tensors = {}
    for part in WeightMap(abstract_model(config, family), family).slices:
        noise = rng.standard_normal(part.shape, np.float32) * part.shape[-1] ** -0.5
        tensors[f"model.{part.name}"] = (1 + noise if "norm" in part.name else noise).astype(jnp.bfloat16)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(raw_config))
    Checkpoint(MODEL).tokenizer().save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--save", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    # Sampling, so that the tokens and with them the experts change from step to step.
    params = SamplingParams(seed=0, max_tokens=NUM_TOKENS, ignore_eos=True)
    calls = {}
    with tempfile.TemporaryDirectory() as scratch:
        for count, folder in ((8, Path(scratch, "few")), (64, options.save or Path(scratch, "many"))):
            llm = LLM(write_model(folder, count), max_num_seqs=1, max_model_len=256, use_tqdm_on_load=False)
            calls[f"{count} experts"] = functools.partial(llm.generate, [[1]], params, use_tqdm=False)
    seconds = in_turns(calls, 7)
    fewest = seconds["8 experts"]
    rows = [[name, f"{1e3 * time / NUM_TOKENS:.2f}", f"{time / fewest:.2f}"] for name, time in seconds.items()]
    print(table([["batch 1", "ms a token", "against 8"], *rows]))


if __name__ == "__main__":
    main()
