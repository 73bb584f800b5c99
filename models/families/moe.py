"""What the families with experts share."""

from typing import Any

from ..family import Source, Sources
from ..layers.activations import GatedActivation
from ..layers.mlp import MLPSpec
from ..layers.moe import ExpertsSpec
from . import fields

_MAX_EXPERTS = 1 << 14


def expert_counts(hf_config: Any, total: str, chosen: str = "num_experts_per_tok") -> dict[str, Any]:
    """Arguments for a router's spec, from the fields of these names."""
    num_experts = fields.size(hf_config, total, _MAX_EXPERTS)
    return {"num_experts": num_experts, "top_k": fields.size(hf_config, chosen, num_experts)}


def gated_experts(hf_config: Any, num_experts: int, size: str, activation: str = "hidden_act") -> ExpertsSpec:
    return ExpertsSpec(
        num_experts=num_experts,
        intermediate_size=fields.size(hf_config, size),
        activation=GatedActivation(fields.activation(hf_config, activation)),
    )


def mlp_of(hf_config: Any, size: str) -> MLPSpec:
    return MLPSpec(
        intermediate_size=fields.size(hf_config, size), activation=fields.activation(hf_config, "hidden_act")
    )


def shared_mlp_sources(name: str) -> Sources:
    return {
        "blocks.moe.shared.up": [Source(f"{name}.gate_proj"), Source(f"{name}.up_proj")],
        "blocks.moe.shared.down": [Source(f"{name}.down_proj")],
    }
