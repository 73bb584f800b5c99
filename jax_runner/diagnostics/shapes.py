"""The `config.json` of some published models, for work on random weights or on shapes alone."""

from typing import Any


def _llama(hidden: int, inner: int, layers: int, heads: int, kv_heads: int, **others: Any) -> dict[str, Any]:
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


def _llama3(stretch: float) -> dict[str, Any]:
    scaling = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    return {
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
        "rope_scaling": {"rope_type": "llama3", "factor": stretch, **scaling},
    }


SHAPES = {
    "tiny": _llama(128, 256, 2, 2, 1, vocab_size=256, max_position_embeddings=256),
    "SmolLM2-135M": _llama(
        576, 1536, 30, 9, 3, vocab_size=49152, max_position_embeddings=8192, tie_word_embeddings=True
    ),
    "Llama-3.2-1B": _llama(2048, 8192, 16, 32, 8, **_llama3(32.0), tie_word_embeddings=True),
    "Llama-3.1-8B": _llama(4096, 14336, 32, 32, 8, **_llama3(8.0)),
}
