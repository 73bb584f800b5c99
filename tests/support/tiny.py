"""Tiny checkpoints, built from a seed. The reference script shares this file, so it imports no JAX."""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support import tiny_experts

VOCAB_SIZE = 300
BOS, EOS = 256, 257
THRESHOLD = 40  # LongRoPE's; not on a page's edge
WINDOW = 21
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


def _family(name, model_type, **fields):
    return {**_BASE, "architectures": [f"{name}ForCausalLM"], "model_type": model_type, **fields}


_MULTIPLIERS = {
    "embedding_multiplier": 3,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 0.7,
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
    "qwen2": _family("Qwen2", "qwen2", use_sliding_window=True, sliding_window=WINDOW, max_window_layers=1),
    "qwen3": _family("Qwen3", "qwen3", head_dim=24, tie_word_embeddings=True),
    "mistral": _family("Mistral", "mistral", sliding_window=WINDOW),
    # Its sliding layers fill two page tables, and stand on both sides of a full one.
    "gemma3": _family(
        "Gemma3",
        "gemma3_text",
        num_hidden_layers=6,
        layer_types=["sliding_attention"] * 3 + ["full_attention", "sliding_attention", "full_attention"],
        sliding_window=WINDOW,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        query_pre_attn_scalar=24,
        rope_local_base_freq=50.0,
        rope_scaling={"rope_type": "linear", "factor": 2.0},
        final_logit_softcapping=6.0,
    ),
    "gpt2": {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_embd": 64,
        "n_head": 4,
        "n_layer": 2,
        "n_positions": 256,
        "vocab_size": VOCAB_SIZE,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    },
    "mamba2": {
        "architectures": ["Mamba2ForCausalLM"],
        "model_type": "mamba2",
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_heads": 8,
        "head_dim": 16,
        "state_size": 12,
        "n_groups": 2,
        "vocab_size": VOCAB_SIZE,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "time_step_limit": [0.02, 0.8],
    },
    "granite-hybrid": _family(
        "GraniteMoeHybrid",
        "granitemoehybrid",
        num_hidden_layers=4,
        layer_types=["mamba", "mamba", "attention", "mamba"],
        position_embedding_type="nope",
        num_local_experts=0,
        shared_intermediate_size=80,
        mamba_n_heads=8,
        mamba_d_state=12,
        mamba_d_conv=3,
        mamba_proj_bias=True,
        **_MULTIPLIERS,
    ),
}
EXPERT_CONFIGS = tiny_experts.configs(_family, CONFIGS["granite-hybrid"], WINDOW)
CONFIGS |= EXPERT_CONFIGS
_EXPERT_TYPES = {config["model_type"] for config in EXPERT_CONFIGS.values()} - {"granitemoehybrid"}
# docs/models.md adds these from outside the package.
OUTSIDE_CONFIGS = {"granite": _family("Granite", "granite", **_MULTIPLIERS), "olmo": _family("Olmo", "olmo")}


def prompts():
    """Around the edges of pages and of the threshold. All those over 32 tokens start alike."""
    rng = np.random.RandomState(2)
    shared = rng.randint(256, size=32).tolist()
    lengths = [1, 7, 16, THRESHOLD - NEW_TOKENS + 1, 33, THRESHOLD - 1, THRESHOLD, THRESHOLD + 1, 70, 131]
    return [(shared * (length > 32) + rng.randint(256, size=length).tolist())[:length] for length in lengths]


def _attention_layer(config):
    """The shapes of its modules' weights."""
    hidden, kind = config["hidden_size"], config["model_type"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    query, kv = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    rows = {"qkv": query + 2 * kv} if kind == "phi3" else {"q": query, "k": kv, "v": kv}
    shapes = {f"self_attn.{name}_proj": (rows[name], hidden) for name in rows} | {"self_attn.o_proj": (hidden, query)}
    return shapes | {f"self_attn.{name}_norm": (head_dim,) for name in "qk" if kind in ("qwen3", "gemma3_text")}


def _mlp(config):
    hidden, inner = config["hidden_size"], config.get("shared_intermediate_size", config["intermediate_size"])
    if config["model_type"] == "granitemoehybrid":
        return {"shared_mlp.input_linear": (2 * inner, hidden), "shared_mlp.output_linear": (hidden, inner)}
    rows = {"gate_up": 2 * inner} if config["model_type"] == "phi3" else {"gate": inner, "up": inner}
    return {f"mlp.{name}_proj": (rows[name], hidden) for name in rows} | {"mlp.down_proj": (hidden, inner)}


def _mamba_tensors(name, groups, taps, bias):
    channels = 128 + 2 * groups * 12
    modules = {
        "in_proj": (128 + channels + 8, 64),
        "conv1d": (channels, 1, taps),
        "norm": (128,),
        "out_proj": (64, 128),
    }
    biased = ["conv1d", *["in_proj", "out_proj"] * bias]
    shapes = {f"{name}.{part}": (8,) for part in ("A_log", "D", "dt_bias")}
    shapes |= {f"{name}.{module}.weight": shape for module, shape in modules.items()}
    return shapes | {f"{name}.{module}.bias": modules[module][:1] for module in biased}


def _gpt2_shapes():
    layer = {"attn.c_attn": (64, 192), "attn.c_proj": (64, 64), "mlp.c_fc": (64, 256), "mlp.c_proj": (256, 64)}
    layer |= {"ln_1": (64,), "ln_2": (64,)}
    modules = {f"h.{index}.{name}": shape for index in range(2) for name, shape in layer.items()} | {"ln_f": (64,)}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[-1:] for name, shape in modules.items()}
    shapes |= {"wte.weight": (VOCAB_SIZE, 64), "wpe.weight": (256, 64)}
    return {f"transformer.{name}": shape for name, shape in shapes.items()}


def _mamba2_shapes():
    shapes = {"lm_head.weight": (VOCAB_SIZE, 64), "backbone.embeddings.weight": (VOCAB_SIZE, 64)}
    for layer in ("backbone.layers.0", "backbone.layers.1"):
        shapes |= {f"{layer}.norm.weight": (64,)} | _mamba_tensors(f"{layer}.mixer", groups=2, taps=4, bias=False)
    return shapes | {"backbone.norm_f.weight": (64,)}


def _shapes(config):
    kind = config["model_type"]
    if kind in ("gpt2", "mamba2"):
        return _gpt2_shapes() if kind == "gpt2" else _mamba2_shapes()
    hidden, norms = config["hidden_size"], ["input", "post_attention"] * (kind != "olmo")
    norms += ["pre_feedforward", "post_feedforward"] * (kind == "gemma3_text")
    shapes = {"model.embed_tokens.weight": (VOCAB_SIZE, hidden)} | ({"model.norm.weight": (hidden,)} if norms else {})
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (VOCAB_SIZE, hidden)
    if kind in _EXPERT_TYPES or config.get("num_local_experts"):
        mamba = _mamba_tensors("mamba", groups=1, taps=3, bias=True)
        for layer in range(config["num_hidden_layers"]):
            own = tiny_experts.layer_shapes(config, layer, mamba)
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
        return shapes | tiny_experts.other_shapes(config)
    for layer in range(config["num_hidden_layers"]):
        modules = _mlp(config) | {f"{name}_layernorm": (hidden,) for name in norms}
        if kind == "granitemoehybrid" and config["layer_types"][layer] == "mamba":
            shapes |= _mamba_tensors(f"model.layers.{layer}.mamba", groups=1, taps=3, bias=True)
        else:
            modules |= _attention_layer(config)
        for name, shape in modules.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if len(shape) == 2 and (
                config.get("attention_bias") or (kind == "qwen2" and name.endswith(("q_proj", "k_proj", "v_proj")))
            ):
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    return shapes


def tensors(config):
    def draw(name, shape):
        # RandomState's stream is frozen, unlike Generator's. Weights this large make attention sharp, so that a
        # wrong position or page changes the output.
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        if name.endswith("A_log"):  # some heads forget at once, and some remember the whole of the longest prompt
            return np.linspace(-5, 1, shape[0]) + noise / 10
        if (special := tiny_experts.draw(config, name, noise)) is not None:
            return special
        adds_one = config["model_type"].startswith(("gemma3", "qwen3_5", "qwen3_next")) and "linear_attn" not in name
        is_scale = ("norm" in name or ".ln_" in name) and name.endswith("weight") and not adds_one
        return is_scale + noise * 1.5 / np.sqrt(shape[-1])

    return {name: draw(name, shape).astype(np.float32) for name, shape in _shapes(config).items()}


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


_ALL_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# By name: the base model, and PEFT's config.
ADAPTERS = {
    "lora-qv": ("llama", {"r": 4, "lora_alpha": 2, "target_modules": ["q_proj", "v_proj"]}),
    "lora-all": ("llama", {"r": 16, "lora_alpha": 2, "use_rslora": True, "target_modules": _ALL_PROJECTIONS}),
    "lora-patterns": (
        "llama",
        {"r": 3, "lora_alpha": 1, "target_modules": ["k_proj", "o_proj", "up_proj"]}
        | {"rank_pattern": {"up_proj": 7}, "alpha_pattern": {"layers.1.self_attn.o_proj": 3}},
    ),
    "lora-phi3": ("phi3", {"r": 5, "lora_alpha": 2, "target_modules": ["qkv_proj", "gate_up_proj", "down_proj"]}),
    "lora-qwen3.5": (
        "qwen3.5-moe",
        {"r": 4, "lora_alpha": 2, "target_modules": ["q_proj", "v_proj", "in_proj_qkv", "in_proj_b", "out_proj"]},
    ),
    "lora-gemma4": ("gemma4", {"r": 4, "lora_alpha": 2, "target_modules": [*_ALL_PROJECTIONS, "per_layer_projection"]}),
    "lora-gpt2": ("gpt2", {"r": 2, "lora_alpha": 1, "fan_in_fan_out": True, "target_modules": ["c_attn", "c_proj"]}),
}


def adapter_tensors(name):
    (model, config), found = ADAPTERS[name], {}
    for weight, shape in _shapes(CONFIGS[model]).items():
        module, kind = weight.split(".")[-2:]
        if module in config["target_modules"] and kind == "weight":
            rank = config.get("rank_pattern", {}).get(module, config["r"])
            rows, columns = shape[::-1] if model == "gpt2" else shape
            for half, size in (("A", (rank, columns)), ("B", (rows, rank))):
                stored = f"base_model.model.{weight.removesuffix('weight')}lora_{half}.weight"
                noise = np.random.RandomState(zlib.crc32((name + stored).encode())).standard_normal(size)
                found[stored] = (noise / np.sqrt(size[1])).astype(np.float32)
    return found


def write_adapter(folder, name, tensors=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", **ADAPTERS[name][1], **changes}))
    save_file(tensors or adapter_tensors(name), folder / "adapter_model.safetensors", {"format": "pt"})
    return folder
