"""The shape of a decoder, whatever family it comes from."""

import dataclasses
from typing import Any

from ..attention import AttentionConfig, Rope
from .rope import build_rope, positive_number


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    norm_eps: float
    tied_embeddings: bool
    max_positions: int
    dtype: str
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None  # None: every layer sees the whole context

    def attention(self, page_size: int) -> AttentionConfig:
        """With no backend chosen yet."""
        return AttentionConfig(
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            dtype=self.dtype,
            page_size=page_size,
            rope=self.rope,
        )


def decoder_config(hf_config: Any, dtype: str, **differences: Any) -> ModelConfig:
    """Reads the fields that Llama-like families share from a transformers config."""

    def size(name: str) -> int:
        value = getattr(hf_config, name)
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"config.json has {name}={value!r}; it must be a positive integer")
        return value

    heads, kv_heads = size("num_attention_heads"), size("num_key_value_heads")
    if heads % kv_heads:
        raise ValueError(f"config.json has num_key_value_heads={kv_heads}; it must divide num_attention_heads={heads}")
    if hf_config.hidden_act not in ("silu", "swish"):
        raise ValueError(f"config.json has hidden_act={hf_config.hidden_act!r}; only 'silu' is supported")
    head_dim = size("hidden_size") // heads if getattr(hf_config, "head_dim", None) is None else size("head_dim")
    rope, max_positions = build_rope(hf_config.rope_parameters, head_dim, size("max_position_embeddings"))
    return ModelConfig(
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        intermediate_size=size("intermediate_size"),
        num_layers=size("num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        rope=rope,
        norm_eps=positive_number("rms_norm_eps", hf_config.rms_norm_eps),
        tied_embeddings=hf_config.tie_word_embeddings,
        max_positions=max_positions,
        dtype=dtype,
        **differences,
    )
