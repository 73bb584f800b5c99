"""Reads PEFT's LoRA adapters, and lays them out as the device holds them."""

import dataclasses
import hashlib
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..decoder import Decoder
from ..family import Family
from ..layers.axes import named_modules
from ..layers.linear import Linear, LoRAWeights
from .checkpoint import Checkpoint
from .layout import Piece
from .tensor_files import TensorFiles
from .weights import pieces_of

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "training whole modules",
    "trainable_token_indices": "training embeddings",
    "lora_bias": "training biases",
    "layer_replication": "repeating layers",
    "target_parameters": "adapting bare parameters",
    "alora_invocation_tokens": "Activated LoRA",
    "use_qalora": "QALoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
# These take part of the base weights into the adapter, which is then right only beside what they left.
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    key: bytes  # a hash of its weights
    stacks: Mapping[int, LoRAWeights]  # in NumPy, by the leaf that each adds to, and stacked as that leaf is


def adapted_pieces(shapes: Any, family: Family | None) -> list[Piece]:
    if family is None or type(shapes) is not Decoder:
        raise ValueError("enable_lora needs the built-in decoder, from a family whose checkpoints name its weights")
    linears = [(path, module) for path, module in named_modules(shapes) if isinstance(module, Linear)]
    paths = {f"{path}.weight" for path, linear in linears if linear.takes_lora}
    if not (pieces := [piece for piece in pieces_of(shapes, family) if piece.path in paths]):
        raise ValueError("enable_lora needs attention or MLP projections, and this model has none")
    return pieces


def first_rows(pieces: list[Piece], leaf: int) -> list[int]:
    """Of the checkpoint's modules that are fused in a weight."""
    return sorted({piece.start[1] for piece in pieces if piece.leaf == leaf})


def read_adapter(source: Checkpoint, pieces: list[Piece], leaves: list[Any], family: Family, max_rank: int) -> Adapter:
    config = _read_config(source)

    def bare_name(name: str) -> str:
        return family.bare_name(name.removeprefix(_PEFT_PREFIX)) if name.startswith(_PEFT_PREFIX) else name

    tensors = TensorFiles(source.weight_files(ADAPTER_WEIGHTS), bare_name)
    used = set()
    stacks: dict[int, Any] = {}
    for leaf in dict.fromkeys(piece.leaf for piece in pieces):
        layers, rows, columns = leaves[leaf].shape
        dtype = leaves[leaf].dtype
        width = len(first_rows(pieces, leaf)) * max_rank
        stacks[leaf] = np.zeros((layers, width, columns), dtype), np.zeros((layers, rows, width), dtype)

    for piece in pieces:
        names = [piece.name.removesuffix("weight") + f"lora_{half}.weight" for half in "AB"]
        if not any(name in tensors for name in names):
            continue
        stored = tensors.stored_name(next(name for name in names if name in tensors))
        module = stored.removeprefix(_PEFT_PREFIX).partition(".lora_")[0]
        rank, scale = _rank_and_scale(config, module, max_rank)
        rows, columns = piece.shape[::-1] if piece.transposed else piece.shape
        for name, shape in zip(names, ((rank, columns), (rows, rank)), strict=True):
            tensors.check(name, shape, implied_by=f"{ADAPTER_CONFIG} with this model")
        used.update(names)
        layer, row, _ = piece.start
        shrink, expand = stacks[piece.leaf]
        first = first_rows(pieces, piece.leaf).index(row) * max_rank
        with np.errstate(over="ignore", invalid="ignore"):
            shrink[layer, first : first + rank] = tensors.read(names[0])
            expand[layer, row : row + rows, first : first + rank] = tensors.read(names[1]).astype(np.float32) * scale
        # Other requests multiply it by zero, so it would spoil theirs too.
        if not (np.isfinite(shrink[layer]).all() and np.isfinite(expand[layer]).all()):
            raise ValueError(f"the adapter of {module} is not finite in {shrink.dtype}")

    if unused := [name for name in tensors if name not in used]:
        raise ValueError(
            f"it has the tensor {tensors.stored_name(unused[0])}; only LoRA weights of this model's attention and MLP "
            "projections are supported"
        )
    if not used:
        raise ValueError(f"{ADAPTER_WEIGHTS} holds no tensors")
    digest = hashlib.sha256()
    for halves in stacks.values():
        for half in halves:
            digest.update(half.view(np.uint8).data)
    return Adapter(digest.digest(), {leaf: LoRAWeights(*halves) for leaf, halves in stacks.items()})


def _read_config(source: Checkpoint) -> Mapping[str, Any]:
    if not (source.folder / ADAPTER_CONFIG).is_file():
        raise ValueError(f"it has no {ADAPTER_CONFIG}, so it is not a PEFT adapter")
    config = source.read_json(ADAPTER_CONFIG)
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        raise ValueError(f"{ADAPTER_CONFIG} has peft_type={kind!r}; only LORA is supported")
    for name, feature in _UNSUPPORTED.items():
        if config.get(name):
            raise ValueError(f"{ADAPTER_CONFIG} has {name}={config[name]!r:.80}; {feature} is not supported")
    if (bias := config.get("bias") or "none") != "none":
        raise ValueError(f"{ADAPTER_CONFIG} has bias={bias!r}; training biases is not supported")
    if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE):
        raise ValueError(
            f"{ADAPTER_CONFIG} has init_lora_weights={start!r}, which changes the base weights; "
            "save it as a plain LoRA adapter"
        )
    return config


def _rank_and_scale(config: Mapping[str, Any], module: str, max_rank: int) -> tuple[int, float]:
    def setting(name: str, patterns: str) -> Any:
        try:
            pairs = (config.get(patterns) or {}).items()
            found = [value for pattern, value in pairs if re.fullmatch(rf"(.*\.)?({pattern})", module)]
        except (AttributeError, re.error) as error:
            raise ValueError(f"{ADAPTER_CONFIG} has an unusable {patterns}: {error}") from error
        return found[0] if found else config.get(name, 8)  # PEFT's default for both

    rank = setting("r", "rank_pattern")
    alpha = setting("lora_alpha", "alpha_pattern")
    if type(rank) is not int or rank < 1 or type(alpha) not in (int, float):
        raise ValueError(f"{ADAPTER_CONFIG} has r={rank!r} and lora_alpha={alpha!r}; they must be a rank and a number")
    if rank > max_rank:
        raise ValueError(f"it has rank {rank}, above max_lora_rank={max_rank}")
    return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
