"""Tiny checkpoints with each of sentence-transformers' settings. The reference script shares it, so it has no JAX."""

import json
import shutil
import zlib

import numpy as np
from safetensors.numpy import save_file

from tests.support import tiny_encoders

TEXTS = ["", "Tide", " It costs $4. ", "ΟΔΟΣ <s> <S> end"]
QUERY = "When?"
PROMPTS = {"query": "Ask: ", "document": "Say: ", "other": "So "}
ALL_MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
ACTIVATIONS = ["Sigmoid", "ReLU", "ReLU6", "LeakyReLU", "ELU", "SELU", "GELU", "SiLU", "Mish", "Softplus", "Softmax"]


def pooling(*modes, **settings):
    return "Pooling", {"embedding_dimension": 64, "pooling_mode": list(modes), **settings}


def dense(in_features, out_features, activation=None, **settings):
    named = {} if activation is None else {"activation_function": f"torch.nn.{activation}"}
    return "Dense", {"in_features": in_features, "out_features": out_features, **named, **settings}


_OLDER_POOLING = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
_NORMALIZE = ("Normalize", {})
# By name: the checkpoint under it, its modules, config_sentence_transformers.json and sentence_bert_config.json.
EMBEDDERS = {
    "no modules": ("xlm-roberta", None, {}, {}),
    "everything": (
        "bert",
        [
            pooling(*reversed(ALL_MODES), include_prompt=False),
            dense(384, 48),
            ("Dropout", {"dropout": 0.5}),
            ("LayerNorm", {"dimension": 48}),
            dense(48, 48, "GELU", bias=False, use_residual=True),
            _NORMALIZE,
            dense(48, 20, "Identity", use_residual=True),
            _NORMALIZE,
        ],
        {"prompts": PROMPTS, "default_prompt_name": "other", "truncate_dim": 12, "similarity_fn_name": "dot"},
        {"do_lower_case": True},
    ),
    "older flags": (
        "xlm-roberta",
        [("Pooling", _OLDER_POOLING), dense(128, 8)],
        {"prompts": {"other": "So "}, "default_prompt_name": "other", "similarity_fn_name": "manhattan"},
        {"max_seq_length": 40},
    ),
    "activations": (
        "bert",
        [pooling("cls"), dense(64, 16), *(dense(16, 16, name, use_residual=True) for name in ACTIVATIONS)],
        {"similarity_fn_name": "euclidean"},
        {},
    ),
    "decoder with dense": (
        "qwen3-embedding",
        [pooling("lasttoken"), dense(64, 8, "Identity", bias=False), _NORMALIZE],
        {"prompts": {"query": "Ask: ", "document": ""}},
        {},
    ),
}
_CROSS_ENCODER = {"model_type": "CrossEncoder", "prompts": {"other": "So "}, "default_prompt_name": "other"}
CROSS_ENCODERS = {
    "cross-encoder with a prompt": (
        "bert-reranker",
        [],
        _CROSS_ENCODER | {"activation_fn": "torch.nn.modules.activation.Tanh"},
        {"transformer_task": "sequence-classification"},
    ),
    "cross-encoder of modules": (
        "xlm-roberta",
        [pooling("mean", include_prompt=False), dense(64, 1, "Identity", module_output_name="scores")],
        _CROSS_ENCODER,
        {},
    ),
}


def module_tensors(folder, kind, settings):
    """Returns the weights of the module in this subfolder."""
    shapes = {}
    if kind == "LayerNorm":
        shapes = dict.fromkeys(("norm.weight", "norm.bias"), (settings["dimension"],))
    elif kind == "Dense":
        matrix = (settings["out_features"], settings["in_features"])
        shapes = {"linear.weight": matrix} | ({"linear.bias": matrix[:1]} if settings.get("bias", True) else {})
        shapes |= {"residual.weight": matrix} if settings.get("use_residual") and matrix[0] != matrix[1] else {}

    def draw(name, shape):
        noise = np.random.RandomState(zlib.crc32(f"{folder}/{name}".encode())).standard_normal(shape)
        return (noise / np.sqrt(shape[-1]) + (name == "norm.weight")).astype(np.float32)

    return {name: draw(name, shape) for name, shape in shapes.items()}


def write_modules(folder, modules, model_settings=(), transformer_settings=()):
    """Replaces a checkpoint's sentence-transformers files. With None for `modules`, it is left with none."""
    shutil.rmtree(folder / "1_Pooling", ignore_errors=True)
    for name in ("modules.json", "sentence_bert_config.json"):
        (folder / name).unlink(missing_ok=True)
    if modules is None:
        return folder
    listed = []
    for index, (kind, settings) in enumerate([("Transformer", {}), *modules]):
        path = f"{index}_{kind}" * bool(index)
        listed.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})
        if settings:
            (folder / path).mkdir(exist_ok=True)
            (folder / path / "config.json").write_text(json.dumps(settings))
        if tensors := module_tensors(path, kind, settings):
            save_file(tensors, folder / path / "model.safetensors", {"format": "pt"})
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(dict(model_settings)))
    (folder / "sentence_bert_config.json").write_text(json.dumps(dict(transformer_settings)))
    return folder


def write_checkpoint(folder, name):
    base, *settings = (EMBEDDERS | CROSS_ENCODERS)[name]
    return write_modules(tiny_encoders.write_checkpoint(folder, base), *settings)
