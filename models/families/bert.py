"""BERT, RoBERTa and XLM-RoBERTa: bidirectional encoders with norms after their sums, which only pool."""

import dataclasses
from typing import Any

from ..config import ModelConfig
from ..family import Family, Source, Sources
from ..layers.pooler import PoolerSpec
from . import fields

# Buffers, the heads of pre-training, and BERT's own pooler, which only its classifier uses.
_UNUSED_TENSORS = r"\.(position_ids|token_type_ids)$|(^|\.)(cls|pooler)\."


def configure(hf_config: Any, dtype: str) -> ModelConfig:
    fields.refuse(hf_config, "is_decoder", "this family as a decoder")
    fields.refuse(hf_config, "add_cross_attention", "cross-attention")
    if (kind := getattr(hf_config, "position_embedding_type", "absolute")) != "absolute":
        raise ValueError(f"config.json has position_embedding_type={kind!r}; only 'absolute' is supported")
    layer = fields.multi_head_attention(hf_config, "num_attention_heads", "hidden_size", dtype)
    layer = dataclasses.replace(layer, is_causal=False)
    return ModelConfig(
        vocab_size=fields.size(hf_config, "vocab_size"),
        hidden_size=fields.size(hf_config, "hidden_size"),
        max_positions=fields.size(hf_config, "max_position_embeddings"),
        dtype=dtype,
        layers=(layer,) * fields.num_layers(hf_config),
        pooler=PoolerSpec(methods=("mean",)),
        generates=False,
        intermediate_size=fields.size(hf_config, "intermediate_size"),
        activation=fields.activation(hf_config, "hidden_act"),
        norm_eps=fields.number(hf_config, "layer_norm_eps"),
        num_token_types=fields.size(hf_config, "type_vocab_size"),
        post_norm=True,
        **fields.ORIGINAL_TRANSFORMER,
    )


def configure_roberta(hf_config: Any, dtype: str) -> ModelConfig:
    num_rows = fields.size(hf_config, "max_position_embeddings")
    padding_id = hf_config.pad_token_id
    if type(padding_id) is not int or not 0 <= padding_id < num_rows - 1:
        raise ValueError(f"config.json has pad_token_id={padding_id!r}; it must be an integer from 0 to {num_rows - 2}")
    config = configure(hf_config, dtype)
    return dataclasses.replace(config, max_positions=num_rows - padding_id - 1, position_padding_id=padding_id)


def sources(config: ModelConfig) -> Sources:
    layer = "encoder.layer.{layer}"
    return {
        "embedding": [Source("embeddings.word_embeddings")],
        "positions": [Source("embeddings.position_embeddings")],
        "token_types": [Source("embeddings.token_type_embeddings")],
        "norm": [Source("embeddings.LayerNorm")],
        "blocks.attention.qkv": [Source(f"{layer}.attention.self.{part}") for part in ("query", "key", "value")],
        "blocks.attention.out": [Source(f"{layer}.attention.output.dense")],
        "blocks.mixer_norm": [Source(f"{layer}.attention.output.LayerNorm")],
        "blocks.mlp.up": [Source(f"{layer}.intermediate.dense")],
        "blocks.mlp.down": [Source(f"{layer}.output.dense")],
        "blocks.mlp_norm": [Source(f"{layer}.output.LayerNorm")],
        "score_dense": [Source("pooler.dense")],
        "score": [Source("classifier")],
    }


def roberta_sources(config: ModelConfig) -> Sources:
    return {**sources(config), "score_dense": [Source("classifier.dense")], "score": [Source("classifier.out_proj")]}


BERT = Family(
    architecture="BertModel",
    model_type="bert",
    configure=configure,
    sources=sources,
    prefixes=("bert.",),
    older_names=(("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias")),
    unused_tensors=_UNUSED_TENSORS,
)
ROBERTA = dataclasses.replace(
    BERT,
    architecture="RobertaModel",
    model_type="roberta",
    configure=configure_roberta,
    sources=roberta_sources,
    prefixes=("roberta.",),
)
XLM_ROBERTA = dataclasses.replace(ROBERTA, architecture="XLMRobertaModel", model_type="xlm-roberta")
