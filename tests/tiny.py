"""Tiny checkpoints, built from a seed. The reference script shares this file, so it imports no JAX."""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCAB_SIZE = 300
BOS, EOS = 256, 257
THRESHOLD = 40  # LongRoPE's; not on a page's edge
NEW_TOKENS = 20

_BASE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
    "torch_dtype": "float32",
}
_LLAMA = {**_BASE, "architectures": ["LlamaForCausalLM"], "model_type": "llama"}
_PHI3 = {**_BASE, "architectures": ["Phi3ForCausalLM"], "model_type": "phi3", "sliding_window": 1024}


def _longrope(pairs):
    short, long = (np.linspace(1, last, pairs).round(3).tolist() for last in (1.5, 9))
    return {
        "original_max_position_embeddings": THRESHOLD,
        "rope_scaling": {"type": "longrope", "short_factor": short, "long_factor": long},
    }


_STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
CONFIGS = {
    "llama": _LLAMA,
    "llama-linear-biases": {
        **_LLAMA,
        "rope_scaling": {"type": "linear", "factor": 3.0},
        "attention_bias": True,
        "mlp_bias": True,
    },
    "llama-llama3-tied": {
        **_LLAMA,
        "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCH},
        "tie_word_embeddings": True,
    },
    "llama-yarn": {**_LLAMA, "rope_scaling": {"rope_type": "yarn", **_STRETCH}, "head_dim": 24},
    "llama-yarn-tuned": {
        **_LLAMA,
        "rope_scaling": {
            "rope_type": "yarn",
            "beta_fast": 6,
            "beta_slow": 2,
            "truncate": False,
            "mscale": 2.0,
            "mscale_all_dim": 0.5,
            **_STRETCH,
        },
    },
    "phi3": {**_PHI3, **_longrope(8), "num_key_value_heads": 4},
    # Heads of 64, so the Mosaic kernels take it.
    "phi3-partial": {
        **_PHI3,
        **_longrope(24),
        "hidden_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.75,
    },
}


def prompts():
    """Around the edges of pages and of the threshold. All those over 32 tokens start alike."""
    rng = np.random.RandomState(2)
    shared = rng.randint(256, size=32).tolist()
    lengths = [1, 7, 16, THRESHOLD - NEW_TOKENS + 1, 33, THRESHOLD - 1, THRESHOLD, THRESHOLD + 1, 70, 131]
    return [(shared * (length > 32) + rng.randint(256, size=length).tolist())[:length] for length in lengths]


def tensors(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    query, kv = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    if config["model_type"] == "phi3":
        projections = {"self_attn.qkv_proj": (query + 2 * kv, hidden), "mlp.gate_up_proj": (2 * inner, hidden)}
    else:
        projections = {f"self_attn.{name}_proj": (rows, hidden) for name, rows in (("q", query), ("k", kv), ("v", kv))}
        projections |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden)}
    projections |= {"self_attn.o_proj": (hidden, query), "mlp.down_proj": (hidden, inner)}

    shapes = {"model.embed_tokens.weight": (VOCAB_SIZE, hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (VOCAB_SIZE, hidden)
    for layer in range(config["num_hidden_layers"]):
        for name in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"model.layers.{layer}.{name}.weight"] = (hidden,)
        for name, shape in projections.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if config.get("attention_bias"):
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]

    def draw(name, shape):
        # RandomState's stream is frozen, unlike Generator's. Weights this large make attention sharp, so that a
        # wrong position or page changes the output.
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        return ("norm" in name) + noise * 1.5 / np.sqrt(shape[-1])

    return {name: draw(name, shape).astype(np.float32) for name, shape in shapes.items()}


def byte_tokenizer():
    """One token per byte, then BOS and EOS. The model's higher ids are unknown to it, as with padded vocabularies."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def write_checkpoint(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors(config), folder / "model.safetensors", {"format": "pt"})
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": template + "{% if add_generation_prompt %}assistant:{% endif %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return folder
