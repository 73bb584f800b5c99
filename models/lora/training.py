"""Gives a model LoRA weights to train."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ...utils import checks
from ..layers.adapter import LoRAPair, TrainableAdapter
from ..layers.axes import named_modules
from ..layers.linear import adapters_of
from ..loading.slices import WeightMap, WeightSlice
from ..model import Model
from ..registry import family_of
from .targets import lora_projections

ALL_LINEAR = "all-linear"
# In these families, PEFT takes a bare name of an MLP's projection to mean the experts' too.
_NAMES_EXPERTS = ("qwen3_moe", "qwen3_next", "glm4_moe")
_MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def add_lora(
    model: Model, rank: int, alpha: float, targets: str | Sequence[str] = ALL_LINEAR, *, seed: int = 0
) -> Model:
    """Returns a model with trainable `nnx.LoRAParam`s on the same base arrays, which starts out equal to this one.

    `targets` are the ends of the checkpoint's module names, as in PEFT, such as `["q_proj", "v_proj"]`.
    """
    checks.instance("model", model, Model, "a jax_runner.models.Model")
    rank = checks.integer("rank", rank, 1)
    checks.number("alpha", alpha, 0, math.inf, above_low=True)
    family = family_of(model.config)
    if not model.layer_stacks() or family is None:
        raise ValueError("add_lora needs the built-in layers, from a checkpoint; give your own architecture nnx.LoRA")
    if adapters_of(model):
        raise ValueError("the model has an adapter already; give add_lora the base model")
    by_module = _targeted(lora_projections(WeightMap(model, family)), targets)
    if model.config.routers and family.model_type in _NAMES_EXPERTS:
        _refuse_experts([targets] if isinstance(targets, str) else targets, by_module)
    rng = np.random.default_rng(checks.integer("seed", seed, 0))

    def new_pair(slices: list[WeightSlice]) -> LoRAPair:
        rows, in_size = slices[0].model_shape
        # A and B start as in PEFT. They stay in float32, where small updates aren't rounded away.
        lora_a = rng.uniform(-1, 1, (len(slices), rank, in_size)) / math.sqrt(in_size)
        lora_b = jnp.zeros((len(slices), rows, rank), jnp.float32)
        modules = tuple(weight_slice.module for weight_slice in slices)
        return LoRAPair(jnp.asarray(lora_a, jnp.float32), lora_b, slices[0].start[1], modules)

    adapted: Model = jax.tree.map(lambda array: array, model)
    if (origin := model.config.origin) is not None:
        adapted.origin_digest = f"{origin.digest} {origin.checkpoint.name}"  # `save_adapter` writes this name too
    linears = dict(named_modules(adapted))
    for path, own in by_module.items():
        pairs = {name: new_pair(slices) for name, slices in own.items()}
        linears[path].adapter = TrainableAdapter(pairs, linears[path].weight.shape[-2], rank, float(alpha))
    return adapted


def _refuse_experts(targets: Sequence[str], by_module: dict[str, dict[str, list[WeightSlice]]]) -> None:
    if bare := [target for target in targets if target in _MLP_PROJECTIONS]:
        slices = (weight_slice for own in by_module.values() for weight_slice in own.get(bare[0], ()))
        others = sorted({".".join(weight_slice.name.split(".")[-3:-1]) for weight_slice in slices})
        raise ValueError(
            f"targets has {bare[0]!r}, which in PEFT also means the experts', and adapters can't add to experts; "
            f"for the other MLPs, write {others}"
        )


def _targeted(slices: list[WeightSlice], targets: str | Sequence[str]) -> dict[str, dict[str, list[WeightSlice]]]:
    """Groups the targeted slices by their projection's path, and then by the last part of their module's name."""
    checks.instance("targets", targets, str | list | tuple | set, "a list of module names")
    if not targets:
        raise ValueError(f"targets must name a module, or be {ALL_LINEAR!r}")

    def name_of(weight_slice: WeightSlice) -> str:
        return weight_slice.name.split(".")[-2]

    chosen = set(slices) if targets == ALL_LINEAR else set()
    for target in [] if targets == ALL_LINEAR else [targets] if isinstance(targets, str) else targets:
        matching = {weight_slice for weight_slice in slices if weight_slice.name.endswith(f".{target}.weight")}
        if not matching or any(part.isdecimal() for part in target.split(".")):
            names = ", ".join(sorted(set(map(name_of, slices))))
            raise ValueError(
                f"targets has {checks.brief(target)}; this model's adapters can add to {names}, in all layers alike"
            )
        chosen |= matching
    by_module: dict[str, dict[str, list[WeightSlice]]] = {}
    for weight_slice in slices:
        if weight_slice in chosen:
            by_module.setdefault(weight_slice.path.removesuffix(".weight"), {}).setdefault(
                name_of(weight_slice), []
            ).append(weight_slice)
    return by_module
