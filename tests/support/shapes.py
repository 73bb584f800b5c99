"""The `config.json` of published models, for tests on shapes alone. It extends the list that `check` has."""

from jax_runner.diagnostics import shapes
from jax_runner.diagnostics.shapes import llama3_fields, llama_config

_QWEN3_5 = {
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_GRANITE4 = {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "vocab_size": 100352,
    "mamba_d_state": 128,
    "max_position_embeddings": 131072,
    "position_embedding_type": "nope",
    "tie_word_embeddings": True,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "layer_types": ["attention" if layer % 10 == 5 else "mamba" for layer in range(40)],
}
_ROBERTA_LARGE = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "max_position_embeddings": 514,
    "type_vocab_size": 1,
}
_GEMMA4 = {
    "architectures": ["Gemma4ForCausalLM"],
    "vocab_size": 262144,
    "head_dim": 256,
    "global_head_dim": 512,
    "final_logit_softcapping": 30.0,
}

SHAPES = shapes.SHAPES | {
    "SmolLM2-135M": llama_config(
        576, 1536, 30, 9, 3, vocab_size=49152, max_position_embeddings=8192, tie_word_embeddings=True
    ),
    "Llama-3.1-70B": llama_config(8192, 28672, 80, 64, 8, **llama3_fields(8.0)),
    "Qwen2.5-7B": llama_config(
        3584, 18944, 28, 28, 4, architectures=["Qwen2ForCausalLM"], vocab_size=152064, rope_theta=1e6
    ),
    "Qwen3-8B": llama_config(4096, 12288, 36, 32, 8, architectures=["Qwen3ForCausalLM"], max_position_embeddings=40960),
    "Mistral-7B-v0.1": llama_config(
        4096, 14336, 32, 32, 8, architectures=["MistralForCausalLM"], max_position_embeddings=32768, sliding_window=4096
    ),
    "Gemma-3-1B": llama_config(1152, 6912, 26, 4, 1, architectures=["Gemma3ForCausalLM"], vocab_size=262144)
    | {"max_position_embeddings": 32768, "sliding_window": 512},
    "GPT-2": {"architectures": ["GPT2LMHeadModel"]},
    "Mamba-2-130M": {
        "architectures": ["Mamba2ForCausalLM"],
        "hidden_size": 768,
        "num_hidden_layers": 24,
        "num_heads": 24,
        "n_groups": 1,
        "vocab_size": 50288,
        "tie_word_embeddings": True,
    },
    "Granite-4.0-H-Micro": {
        **llama_config(2048, 8192, 40, 32, 8, **_GRANITE4),
        "shared_intermediate_size": 8192,
        "num_local_experts": 0,
        "mamba_n_heads": 64,
        "attention_multiplier": 1 / 64,
        "logits_scaling": 8,
    },
    "Granite-4.0-H-Small": {
        **llama_config(4096, 768, 40, 32, 8, **_GRANITE4),
        "shared_intermediate_size": 1536,
        "num_local_experts": 72,
        "num_experts_per_tok": 10,
        "mamba_n_heads": 128,
        "attention_multiplier": 1 / 128,
        "logits_scaling": 16,
    },
    "Phi-3.5-mini": {
        **llama_config(3072, 8192, 32, 32, 32, architectures=["Phi3ForCausalLM"], vocab_size=32064),
        "max_position_embeddings": 131072,
        "original_max_position_embeddings": 4096,
        "sliding_window": 262144,
        # The factors aren't the published ones, which makes no difference to a program.
        "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [32.0] * 48},
    },
    "GLM-4.5": {
        **llama_config(5120, 12288, 92, 96, 8, architectures=["Glm4MoeForCausalLM"], vocab_size=151552),
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "attention_bias": True,
        "use_qk_norm": True,
        "first_k_dense_replace": 3,
        "n_routed_experts": 160,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536,
        "routed_scaling_factor": 2.5,
    },
    "Qwen3-Next-80B-A3B": {
        **llama_config(2048, 5120, 48, 16, 2, architectures=["Qwen3NextForCausalLM"], **_QWEN3_5),
        "vocab_size": 151936,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "Qwen3.5-9B": llama_config(4096, 12288, 32, 16, 4, architectures=["Qwen3_5ForCausalLM"], **_QWEN3_5),
    "Qwen3.5-35B-A3B": {
        **llama_config(2048, 512, 40, 16, 2, architectures=["Qwen3_5MoeForCausalLM"], **_QWEN3_5),
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "Gemma-4-E4B": {
        **llama_config(2560, 10240, 42, 8, 2, **_GEMMA4),
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "num_kv_shared_layers": 18,
        "hidden_size_per_layer_input": 256,
    },
    "Gemma-4-26B-A4B": {
        **llama_config(2816, 2112, 30, 16, 8, **_GEMMA4),
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "Whisper-large-v3": {
        "architectures": ["WhisperForConditionalGeneration"],
        "vocab_size": 51866,
        "num_mel_bins": 128,
        "d_model": 1280,
        "encoder_layers": 32,
        "encoder_attention_heads": 20,
        "encoder_ffn_dim": 5120,
        "decoder_layers": 32,
        "decoder_attention_heads": 20,
        "decoder_ffn_dim": 5120,
        "torch_dtype": "float16",
    },
    "MiniLM-L6": {
        "architectures": ["BertModel"],
        "hidden_size": 384,
        "intermediate_size": 1536,
        "num_hidden_layers": 6,
        "num_attention_heads": 12,
    },
    "RoBERTa-large": {"architectures": ["RobertaModel"], "vocab_size": 50265, **_ROBERTA_LARGE},
    "XLM-RoBERTa-large": {"architectures": ["XLMRobertaModel"], "vocab_size": 250002, **_ROBERTA_LARGE},
    # The two of gpt-oss are published with MXFP4 experts, which are left out here.
    "gpt-oss-20b": {
        **llama_config(2880, 2880, 24, 64, 8, architectures=["GptOssForCausalLM"], vocab_size=201088),
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "sliding_window": 128,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
    },
}
SHAPES["gpt-oss-120b"] = SHAPES["gpt-oss-20b"] | {"num_hidden_layers": 36, "num_local_experts": 128}
