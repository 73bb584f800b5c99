"""Tiny checkpoints that pool or transcribe, and their inputs. The reference script shares it, so it imports no JAX."""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file
from tokenizers import processors

from tests.support import tiny

SAMPLE_RATE = 16_000
WHISPER_START = tiny.BOS
NEW_TOKENS = 24

_BERT = {
    "model_type": "bert",
    "vocab_size": tiny.VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "type_vocab_size": 2,
}
_ROBERTA = _BERT | {"model_type": "xlm-roberta", "type_vocab_size": 1, "pad_token_id": 3, "max_position_embeddings": 68}
_ONE_LABEL = {"id2label": {"0": "relevant"}}
_THREE_LABELS = {"id2label": {"0": "a", "1": "b", "2": "c"}}
_QWEN3 = tiny.CONFIGS["qwen3"]
CONFIGS = {
    "bert": _BERT | {"architectures": ["BertModel"]},
    "bert-reranker": _BERT | _ONE_LABEL | {"architectures": ["BertForSequenceClassification"]},
    "xlm-roberta": _ROBERTA | {"architectures": ["XLMRobertaModel"]},
    "xlm-roberta-classifier": _ROBERTA | _THREE_LABELS | {"architectures": ["XLMRobertaForSequenceClassification"]},
    "qwen3-embedding": _QWEN3 | {"tie_word_embeddings": False},
    "qwen3-classifier": _QWEN3 | _THREE_LABELS | {"architectures": ["Qwen3ForSequenceClassification"]},
    # It hears one second. That is 50 positions, and so three pages and a part.
    "whisper": {
        "architectures": ["WhisperForConditionalGeneration"],
        "model_type": "whisper",
        "vocab_size": tiny.VOCAB_SIZE,
        "num_mel_bins": 20,
        "d_model": 128,
        "encoder_layers": 3,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 96,
        "decoder_layers": 2,
        "decoder_attention_heads": 2,
        "decoder_ffn_dim": 80,
        "max_source_positions": 50,
        "max_target_positions": 64,
        "decoder_start_token_id": WHISPER_START,
        "bos_token_id": tiny.EOS,
        "eos_token_id": tiny.EOS,
        "pad_token_id": tiny.EOS,
        "begin_suppress_tokens": None,
    },
}
# By model: sentence-transformers' pooling flag, and whether it normalises.
SENTENCE_MODULES = {
    "bert": ("mean_tokens", True),
    "xlm-roberta": ("cls_token", False),
    "qwen3-embedding": ("lasttoken", True),
}
POOLING_MODELS = [name for name in CONFIGS if name != "whisper"]

# Their lengths lie around the edges of pages. "$" is the byte whose id is RoBERTa's padding.
TEXTS = ["", "a", "Fourteen bytes", "Fifteen letters", "It costs $4, or $5 with tax.", "é" * 15, "long " * 12 + "ok"]
QUERY = "What is it?"
DOCUMENTS = ["A thing.", "", "Something else, at more length."]
TOO_LONG = ("q" * 40, "d" * 70), ("q" * 70, "d" * 9), ("q" * 50, "d" * 50), ("q" * 51, "d" * 50)


def clip(seed, seconds=1.0, sample_rate=SAMPLE_RATE):
    """Tones that swell and fade. They are the same at any rate that carries them."""
    rng = np.random.RandomState(seed)
    time = np.arange(round(seconds * sample_rate))[:, None] / sample_rate
    tones = np.sin(2 * np.pi * rng.uniform(100, 3500, 12) * time) * np.sin(np.pi * rng.uniform(1, 9, 12) * time) ** 2
    return (tones.sum(axis=1) / 12 * np.sin(np.pi * time[:, 0] / seconds)).astype(np.float32)


def whisper_cases():
    """Each one's prompt, and its clip's seed and seconds. The second and third share over a page of text."""
    shared = [WHISPER_START, *range(40, 60)]
    return [
        ([WHISPER_START], 0, 1.0),
        (shared, 1, 0.6),
        (shared, 2, 0.6),
        (shared[:4], 3, 0.99),
        (shared[:17], 4, 0.02),
    ]


def _biased(modules):
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    return shapes | {f"{name}.bias": shape[:1] for name, shape in modules.items() if "k_proj" not in name}


def _bert_shapes(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    layer = {f"attention.self.{part}": (hidden, hidden) for part in ("query", "key", "value")}
    layer |= {"attention.output.dense": (hidden, hidden), "attention.output.LayerNorm": (hidden,)}
    layer |= {"intermediate.dense": (inner, hidden), "output.dense": (hidden, inner), "output.LayerNorm": (hidden,)}
    modules = {f"encoder.layer.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    modules["embeddings.LayerNorm"] = (hidden,)
    is_bert = config["model_type"] == "bert"
    if is_bert or "id2label" not in config:
        modules["pooler.dense"] = (hidden, hidden)
    rows = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}
    shapes = _biased(modules) | {f"embeddings.{name}_embeddings.weight": (config[rows[name]], hidden) for name in rows}
    if "id2label" not in config:
        return shapes
    labels = (len(config["id2label"]), hidden)
    head = {"classifier": labels} if is_bert else {"classifier.dense": (hidden, hidden), "classifier.out_proj": labels}
    return {f"{'bert' if is_bert else 'roberta'}.{name}": shape for name, shape in shapes.items()} | _biased(head)


def _whisper_shapes(config):
    hidden = config["d_model"]
    modules = {"encoder.conv1": (hidden, config["num_mel_bins"], 3), "encoder.conv2": (hidden, hidden, 3)}
    for side, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        inner = config[f"{side}_ffn_dim"]
        layer = {"fc1": (inner, hidden), "fc2": (hidden, inner), "final_layer_norm": (hidden,)}
        for name in attentions:
            layer |= {f"{name}.{part}_proj": (hidden, hidden) for part in ("q", "k", "v", "out")}
            layer[f"{name}_layer_norm"] = (hidden,)
        for index in range(config[f"{side}_layers"]):
            modules |= {f"{side}.layers.{index}.{name}": shape for name, shape in layer.items()}
        modules[f"{side}.layer_norm"] = (hidden,)
    shapes = _biased(modules) | {
        "encoder.embed_positions.weight": (config["max_source_positions"], hidden),
        "decoder.embed_positions.weight": (config["max_target_positions"], hidden),
        "decoder.embed_tokens.weight": (config["vocab_size"], hidden),
    }
    return {f"model.{name}": shape for name, shape in shapes.items()}


def tensors(name):
    def draw(name, shape):
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        is_scale = "norm" in name.lower() and name.endswith("weight")
        # Otherwise Whisper would repeat one token, whatever it heard.
        gain = 8 if "decoder.embed_positions" in name else 1.5
        return (is_scale + noise * gain / np.sqrt(np.prod(shape[1:] or shape))).astype(np.float32)

    config = CONFIGS[name]
    if name == "qwen3-embedding":  # as the largest is published: untied, and with no head
        return {key.removeprefix("model."): tensor for key, tensor in tiny.tensors(_QWEN3).items()}
    if name == "qwen3-classifier":
        return tiny.tensors(_QWEN3) | {"score.weight": draw("score.weight", (3, config["hidden_size"]))}
    shapes = _whisper_shapes(config) if name == "whisper" else _bert_shapes(config)
    return {key: draw(key, shape) for key, shape in shapes.items()}


def write_sentence_modules(folder, flag, normalises):
    kinds = ["Transformer", "Pooling", *["Normalize"] * normalises]
    modules = [
        {"idx": index, "name": str(index), "path": f"{index}_{kind}" * bool(index)}
        | {"type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 64, "do_lower_case": False}))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    pooling = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": False, f"pooling_mode_{flag}": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


def write_checkpoint(folder, name):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    save_file(tensors(name), folder / "model.safetensors", {"format": "pt"})
    tokenizer = tiny.byte_tokenizer()
    pair = "<s> $A </s> $B:1 </s>:1" if name.startswith("bert") else "<s> $A </s> </s> $B </s>"
    special = [("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A </s>", pair=pair, special_tokens=special)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"pad_token": "</s>"}))
    if name in SENTENCE_MODULES:
        write_sentence_modules(folder, *SENTENCE_MODULES[name])
    if name == "whisper":
        (folder / "preprocessor_config.json").write_text(json.dumps({"feature_size": 20, "chunk_length": 1}))
    return folder
