"""Gives a model LoRA weights to train."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ...utils import checks
from ..decoder import Decoder
from ..layers.adapter import LoRAPair, TrainableAdapter
from ..layers.axes import named_modules
from ..layers.linear import adapters_of
from ..loading.layout import Piece
from ..model import Model
from ..registry import family_of
from .targets import adapted_pieces

ALL_LINEAR = "all-linear"
# In these families, PEFT takes a bare name of an MLP's projection to mean the experts' too.
_NAMES_EXPERTS = ("qwen3_moe", "qwen3_next", "glm4_moe")
_MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def add_lora(
    model: Model, rank: int, alpha: float, targets: str | Sequence[str] = ALL_LINEAR, *, seed: int = 0
) -> Model:
    """A model with trainable `nnx.LoRAParam`s, on the same base arrays. It starts out equal to the one it is given.

    `targets` are the ends of the checkpoint's module names, as in PEFT, such as `["q_proj", "v_proj"]`.
    """
    checks.instance("model", model, Model, "a jax_runner.models.Model")
    rank = checks.integer("rank", rank, 1)
    checks.number("alpha", alpha, 0, math.inf, above_low=True)
    family = family_of(model.config)
    if type(model) is not Decoder or family is None:
        raise ValueError("add_lora needs the built-in decoder, from a checkpoint; give your own architecture nnx.LoRA")
    if adapters_of(model):
        raise ValueError("the model has an adapter already; give add_lora the base model")
    by_module = _targeted(adapted_pieces(model, family), targets)
    if model.config.routers and family.model_type in _NAMES_EXPERTS:
        _refuse_experts([targets] if isinstance(targets, str) else targets, by_module)
    rng = np.random.default_rng(checks.integer("seed", seed, 0))

    def new_pair(pieces: list[Piece]) -> LoRAPair:
        rows, in_size = pieces[0].model_shape
        # As in PEFT. They stay in float32, where small updates aren't rounded away.
        lora_a = rng.uniform(-1, 1, (len(pieces), rank, in_size)) / math.sqrt(in_size)
        lora_b = jnp.zeros((len(pieces), rows, rank), jnp.float32)
        modules = tuple(piece.name.removesuffix(".weight") for piece in pieces)
        return LoRAPair(jnp.asarray(lora_a, jnp.float32), lora_b, pieces[0].start[1], modules)

    adapted: Model = jax.tree.map(lambda array: array, model)
    if (origin := model.config.origin) is not None:
        adapted.origin_digest = f"{origin.digest} {origin.checkpoint.name}"  # `save_adapter` writes this name too
    linears = dict(named_modules(adapted))
    for path, own in by_module.items():
        pairs = {name: new_pair(pieces) for name, pieces in own.items()}
        linears[path].adapter = TrainableAdapter(pairs, linears[path].weight.shape[-2], rank, float(alpha))
    return adapted


def _refuse_experts(targets: Sequence[str], by_module: dict[str, dict[str, list[Piece]]]) -> None:
    if bare := [target for target in targets if target in _MLP_PROJECTIONS]:
        pieces = (piece for own in by_module.values() for piece in own.get(bare[0], ()))
        others = sorted({".".join(piece.name.split(".")[-3:-1]) for piece in pieces})
        raise ValueError(
            f"targets has {bare[0]!r}, which in PEFT also means the experts', and adapters can't add to experts; "
            f"for the other MLPs, write {others}"
        )


def _targeted(pieces: list[Piece], targets: str | Sequence[str]) -> dict[str, dict[str, list[Piece]]]:
    """By the path of a projection, and by the last part of a module's name, the pieces of its stack's layers."""
    checks.instance("targets", targets, str | list | tuple | set, "a list of module names")
    if not targets:
        raise ValueError(f"targets must name a module, or be {ALL_LINEAR!r}")

    def name_of(piece: Piece) -> str:
        return piece.name.split(".")[-2]

    chosen = set(pieces) if targets == ALL_LINEAR else set()
    for target in [] if targets == ALL_LINEAR else [targets] if isinstance(targets, str) else targets:
        matching = {piece for piece in pieces if piece.name.endswith(f".{target}.weight")}
        if not matching or any(part.isdecimal() for part in target.split(".")):
            names = ", ".join(sorted(set(map(name_of, pieces))))
            raise ValueError(
                f"targets has {checks.brief(target)}; this model's adapters can add to {names}, in all layers alike"
            )
        chosen |= matching
    by_module: dict[str, dict[str, list[Piece]]] = {}
    for piece in pieces:
        if piece in chosen:
            by_module.setdefault(piece.path.removesuffix(".weight"), {}).setdefault(name_of(piece), []).append(piece)
    return by_module
