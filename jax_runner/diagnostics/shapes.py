"""The `config.json` of some published models, which `check` and the benchmarks run on random weights."""

from typing import Any


def llama_config(hidden: int, inner: int, layers: int, heads: int, kv_heads: int, **others: Any) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "torch_dtype": "bfloat16",
        **others,
    }


def llama3_fields(stretch: float) -> dict[str, Any]:
    scaling = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    return {
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
        "rope_scaling": {"rope_type": "llama3", "factor": stretch, **scaling},
    }


SHAPES = {
    "tiny": llama_config(128, 256, 2, 2, 1, vocab_size=256, max_position_embeddings=256),
    "Llama-3.2-1B": llama_config(2048, 8192, 16, 32, 8, **llama3_fields(32.0), tie_word_embeddings=True),
    "Llama-3.1-8B": llama_config(4096, 14336, 32, 32, 8, **llama3_fields(8.0)),
    "Qwen3-30B-A3B": {
        **llama_config(2048, 6144, 48, 32, 4, architectures=["Qwen3MoeForCausalLM"], vocab_size=151936),
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}

# Each value is the `quantization_config` of a `config.json`.
QUANTIZATIONS: dict[str, dict[str, Any]] = {
    "fp8 by channel": {"quant_method": "fp8", "weight_block_size": None},
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True},
    "fp8 by block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "int4 with zeros": {"quant_method": "awq", "bits": 4, "group_size": 128},
}
