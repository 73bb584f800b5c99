"""Adapters that reach beyond the blocks' projections. The reference script shares this file, so it imports no JAX.

PEFT chose each one's config and its tensors' names and shapes, which peft-adapters.jsonl holds. Values are seeded.
"""

import json
import re
import zlib

import numpy as np
from safetensors.numpy import save_file

from tests.support import tiny, tiny_encoders

_BOTH = ["embed_tokens", "lm_head"]
_NORMS = ["norm", "input_layernorm", "post_attention_layernorm"]
_TYING = {"ensure_weight_tying": True}
_CLASSIFIER = {"task_type": "SEQ_CLS"}
_PROMPT_IDS = sorted({*tiny.prompts()[2][:5], *tiny.prompts()[8][-5:], 299})
_WRAPPERS = re.compile(r"(^base_model\.model|token_adapter|base_layer|original_module|modules_to_save|default)\.")
PROMPTS = slice(2, None, 6)

# By name: the base model, and the arguments of PEFT's LoraConfig. `copies` asks for save_embedding_layers=True, and
# says whether the trainer's embedding and head were the "same" as the base model's or "changed".
CASES = {
    "saved": ("llama", {"target_modules": ["q_proj"], "modules_to_save": [*_BOTH, *_NORMS]}),
    "saved-head": ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"], "copies": "same"}),
    "outer-lora": ("llama", {"target_modules": ["q_proj", *_BOTH], "rank_pattern": {"lm_head": 7}}),
    "changed-copies": ("llama", {"target_modules": _BOTH, "use_rslora": True, "copies": "changed"}),
    "tokens": ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": _PROMPT_IDS}),
    "tied-lora": ("qwen3", {"target_modules": ["q_proj", *_BOTH]}),
    "tied-lora-on-head": ("qwen3", {"target_modules": ["lm_head"], "copies": "changed"}),
    "tied-lora-kept-tied": ("qwen3", {"target_modules": ["embed_tokens"], **_TYING}),
    "tied-saved-embedding": ("qwen3", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "k_norm"]}),
    "tied-saved-head": ("qwen3", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"], "copies": "changed"}),
    "tied-saved-kept-tied": ("qwen3", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"], **_TYING}),
    "tied-tokens": ("qwen3", {"target_modules": ["q_proj"], "trainable_token_indices": _PROMPT_IDS}),
    "tied-tokens-and-copies": (
        "qwen3",
        {"target_modules": ["q_proj"], "trainable_token_indices": _PROMPT_IDS, "copies": "changed"},
    ),
    "tied-tokens-apart": (
        "qwen3",
        {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": _PROMPT_IDS, "lm_head": [9, 200]}},
    ),
    "tied-tokens-and-head-lora": (
        "qwen3",
        {"target_modules": ["lm_head"], "trainable_token_indices": _PROMPT_IDS, "copies": "changed"},
    ),
    "biases": ("llama-linear-biases", {"target_modules": ["k_proj", "down_proj"], "bias": "lora_only"}),
    "gpt2-lora": ("gpt2", {"target_modules": ["wte", "wpe", "lm_head"], "modules_to_save": ["ln_f"], "bias": "all"}),
    "gpt2-saved": ("gpt2", {"target_modules": ["c_fc"], "modules_to_save": ["wpe", "lm_head", "ln_1"], **_TYING}),
    "gemma3-lora": ("gemma3", {"target_modules": _BOTH, "modules_to_save": ["post_feedforward_layernorm"]}),
    "gemma3-saved": ("gemma3", {"target_modules": ["q_proj"], "modules_to_save": [*_BOTH, "q_norm"]}),
    "gemma4": (
        "gemma4",
        {"target_modules": ["embed_tokens", "embed_tokens_per_layer", "per_layer_model_projection"]}
        | {"modules_to_save": ["per_layer_projection_norm", "post_per_layer_input_norm"]},
    ),
    "qwen3.5": ("qwen3.5-moe", {"target_modules": ["lm_head"], "modules_to_save": _NORMS}),
    "score": ("qwen3-classifier", {"target_modules": ["q_proj"], **_CLASSIFIER}),
    "score-lora": ("qwen3-classifier", {"target_modules": ["embed_tokens", "score"]}),
    "bert": ("bert-reranker", {"target_modules": ["value", "dense", "token_type_embeddings"], **_CLASSIFIER}),
    "roberta": (
        "xlm-roberta-classifier",
        {"target_modules": ["query"], "modules_to_save": ["embeddings"], "bias": "all", **_CLASSIFIER},
    ),
}


def is_classifier(base):
    return base in tiny_encoders.CONFIGS


def tensors(name, shapes, copies):
    """Of the tensors with these `shapes`, `copies` are those that PEFT didn't train."""
    base, arguments = CASES[name]
    weights = tiny_encoders.tensors(base) if is_classifier(base) else tiny.tensors(tiny.CONFIGS[base])
    embedding = weights.get("model.embed_tokens.weight", weights.get("transformer.wte.weight"))

    def draw(stored, shape):
        noise = np.random.RandomState(zlib.crc32((name + stored).encode())).standard_normal(shape) / np.sqrt(shape[-1])
        if ".lora_" in stored or stored.endswith("_delta"):
            return noise * (4 if stored.endswith(("embedding_A", "_delta")) else 1)
        plain = _WRAPPERS.sub("", stored)
        is_unchanged = stored in copies and arguments.get("copies") != "changed"
        return weights.get(plain, embedding) + (0 if is_unchanged else noise)

    found = {stored: draw(stored, shape).astype(np.float32) for stored, shape in shapes.items()}
    if name == "tied-lora-kept-tied":  # the head's two are views of the embedding's
        for half, other in ("AB", "BA"):
            own = found[f"base_model.model.model.embed_tokens.lora_embedding_{other}"]
            found[f"base_model.model.lm_head.lora_{half}.weight"] = own.T.copy()
    return found


def write_adapter(folder, line):
    """`line` is the adapter's in peft-adapters.jsonl."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(line["config"]))
    own = tensors(line["name"], line["shapes"], line["copies"])
    save_file(own, folder / "adapter_model.safetensors", {"format": "pt"})
    return folder
