"""A tiny GPT-NeoX, laid out as Pythia is published. The reference script shares this file, so it imports no JAX."""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file

from tests.support import tiny

CONFIG = {
    "architectures": ["GPTNeoXForCausalLM"],
    "model_type": "gpt_neox",
    "vocab_size": tiny.VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
    "rotary_pct": 0.25,
    "rotary_emb_base": 500,
    "use_parallel_residual": True,
    "tie_word_embeddings": False,
    "eos_token_id": tiny.EOS,
}


def tensors():
    def draw(name, shape):
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        return (name.endswith("norm.weight") + noise * 1.5 / np.sqrt(shape[-1])).astype(np.float32)

    layer = {"attention.query_key_value": (192, 64), "attention.dense": (64, 64)}
    layer |= {"mlp.dense_h_to_4h": (96, 64), "mlp.dense_4h_to_h": (64, 96)}
    layer |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
    modules = {f"gpt_neox.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    modules["gpt_neox.final_layer_norm"] = (64,)
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    shapes |= dict.fromkeys(("gpt_neox.embed_in.weight", "embed_out.weight"), (tiny.VOCAB_SIZE, 64))
    masks = {f"gpt_neox.layers.0.attention.{name}": np.ones((1, 1, 4, 4), bool) for name in ("bias", "masked_bias")}
    return {name: draw(name, shape) for name, shape in shapes.items()} | masks


def write_checkpoint(folder):
    tiny.write_checkpoint(folder, tiny.CONFIGS["llama"])
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(tensors(), folder / "model.safetensors", {"format": "pt"})
    return folder
