"""Writes peft-adapters.jsonl: what PEFT saves for each of tiny_adapters.py's cases, and computes after loading it.

Run `python -m tests.reference.write_adapters` in the references' environment; see docs/development.md.
"""

import json
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from safetensors.numpy import load_file

from tests.reference.write import describe, load, write
from tests.support import tiny, tiny_adapters, tiny_encoders


def load_base(folder, base):
    if not tiny_adapters.is_classifier(base):
        return load(tiny.write_checkpoint(folder, tiny.CONFIGS[base]))
    tiny_encoders.write_checkpoint(folder, base)
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)


def what_peft_saves(root, name):
    """It is saved before and after a change to all that PEFT trains, which shows the tensors that are copies."""
    base, arguments = tiny_adapters.CASES[name]
    config = peft.LoraConfig(r=4, lora_alpha=3, **{key: value for key, value in arguments.items() if key != "copies"})
    model = peft.get_peft_model(load_base(root / "base", base), config)
    saves = []
    for folder in (root / "before", root / "after"):
        model.save_pretrained(folder, save_embedding_layers="copies" in arguments or "auto")
        saves.append(load_file(folder / "adapter_model.safetensors"))
        for parameter in model.parameters():
            parameter.data += parameter.requires_grad
    fields = json.loads((root / "after/adapter_config.json").read_text())
    return {
        "name": name,
        "config": fields | {"base_model_name_or_path": None, "target_modules": sorted(fields["target_modules"])},
        "shapes": {stored: tensor.shape for stored, tensor in saves[0].items()},
        "copies": [stored for stored, tensor in saves[0].items() if (tensor == saves[1][stored]).all()],
    }


@torch.no_grad()
def describe_adapter(root, name):
    base, _ = tiny_adapters.CASES[name]
    line = what_peft_saves(root, name)
    folder = tiny_adapters.write_adapter(root / "adapter", line)
    model = peft.PeftModel.from_pretrained(load_base(root / "base", base), folder)
    if not tiny_adapters.is_classifier(base):
        prompts = tiny.prompts()[tiny_adapters.PROMPTS]
        return line | {"cases": [describe(model, prompt, tiny.NEW_TOKENS) for prompt in prompts]}
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "base")
    logits = [model(input_ids=torch.tensor([tokenizer.encode(text)])).logits[0] for text in tiny_encoders.TEXTS]
    return line | {"logits": torch.stack(logits).double().round(decimals=6).tolist()}


def main():
    lines = []
    for name in tiny_adapters.CASES:
        with tempfile.TemporaryDirectory() as folder:
            lines.append(describe_adapter(Path(folder), name))
    write("peft-adapters", lines)


if __name__ == "__main__":
    main()
