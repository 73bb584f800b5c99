"""Checks that transformers and PEFT load what is saved after training, and score as the trained models did.

Run `python -m tests.reference.check_saved .venv/bin/python [model ...]` in an environment that has torch.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

from tests.reference.write import describe, load
from tests.support import tiny

TOLERANCE = 1e-4


def distance(model, prompt, expected):
    found = describe(model, prompt, new_tokens=0)["prompt_logprobs"]
    return max(abs(ours - theirs) for ours, theirs in zip(expected, found, strict=True))


def check(folder):
    scores = json.loads((folder / "scores.json").read_text())
    assert transformers.AutoTokenizer.from_pretrained(folder / "model").chat_template
    model = load(folder / "model")
    assert model.generation_config.eos_token_id == tiny.EOS
    distances = {"model": distance(model, scores["prompt"], scores["model"])}
    if "adapter" in scores:
        adapted = peft.PeftModel.from_pretrained(model, folder / "adapter").eval()
        distances["adapter"] = distance(adapted, scores["prompt"], scores["adapter"])
    print(folder.name, {name: f"{value:.1e}" for name, value in distances.items()}, flush=True)
    return max(distances.values()) < TOLERANCE


def main(python, *names):
    names = names or tuple(tiny.CONFIGS)
    with tempfile.TemporaryDirectory() as root, torch.no_grad():
        subprocess.run([python, "-m", "tests.reference.train_and_save", root, *names], check=True)
        failed = [name for name in names if not check(Path(root, name))]
    sys.exit(f"these differ by {TOLERANCE} or more: {failed}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
