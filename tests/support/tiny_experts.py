"""Tiny checkpoints with experts, gated delta nets, sinks or shared keys, in published spellings and layouts."""

NUM_EXPERTS = 8
BUSY_EXPERT = 5  # where a router has a bias, it gives this one every token
IDLE_EXPERT = 2  # and this one none
_HIDDEN = 64
_EXPERT_SIZE = 24


def configs(family, granite, window):
    """`family` makes a config from a name, a type and its own fields, and `granite` is the dense one's."""
    experts = {"num_experts": NUM_EXPERTS, "num_experts_per_tok": 3, "moe_intermediate_size": _EXPERT_SIZE}
    shared = {"shared_expert_intermediate_size": 40}
    delta = {
        "num_hidden_layers": 3,
        "full_attention_interval": 3,
        "head_dim": 32,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    mrope = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25, "mrope_interleaved": True}
    qwen3_5 = delta | {"rope_parameters": mrope | {"mrope_section": [2, 1, 1]}, "attn_output_gate": True}
    gemma4 = {
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": window + 1,
        "final_logit_softcapping": 6.0,
        "vocab_size_per_layer_input": 300,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500.0},
        },
    }
    sliding, full = "sliding_attention", "full_attention"
    return {
        "qwen3-moe": family("Qwen3Moe", "qwen3_moe", **experts, num_hidden_layers=3, mlp_only_layers=[0], head_dim=24),
        "glm4-moe": family(
            "Glm4Moe",
            "glm4_moe",
            num_hidden_layers=3,
            n_routed_experts=NUM_EXPERTS,
            num_experts_per_tok=3,
            moe_intermediate_size=_EXPERT_SIZE,
            n_shared_experts=2,
            n_group=4,
            topk_group=2,
            routed_scaling_factor=1.5,
            partial_rotary_factor=0.5,
            attention_bias=True,
            use_qk_norm=True,
            num_nextn_predict_layers=1,
        ),
        "granite-moe": granite
        | {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "intermediate_size": _EXPERT_SIZE}
        | {"num_local_experts": NUM_EXPERTS, "num_experts_per_tok": 3},
        "qwen3-next": family("Qwen3Next", "qwen3_next", **delta, **experts, **shared, partial_rotary_factor=0.25),
        "qwen3.5": family("Qwen3_5", "qwen3_5_text", **qwen3_5),
        "qwen3.5-moe": family("Qwen3_5Moe", "qwen3_5_moe_text", **qwen3_5, **experts, **shared),
        # Both the layers that are read and those that read them stand in runs of two.
        "gemma4": family(
            "Gemma4",
            "gemma4_text",
            **gemma4,
            num_hidden_layers=6,
            layer_types=[sliding, sliding, full] * 2,
            num_kv_shared_layers=3,
            use_double_wide_mlp=True,
            hidden_size_per_layer_input=8,
        ),
        "gemma4-moe": family(
            "Gemma4",
            "gemma4_text",
            **gemma4,
            layer_types=[sliding, full],
            hidden_size_per_layer_input=0,
            attention_k_eq_v=True,
            num_global_key_value_heads=1,
            enable_moe_block=True,
            num_experts=NUM_EXPERTS,
            top_k_experts=3,
            moe_intermediate_size=_EXPERT_SIZE,
        ),
        "gemma4-unified": family(
            "Gemma4Unified",
            "gemma4_unified_text",
            **{name: value for name, value in gemma4.items() if "per_layer" not in name},
            layer_types=[sliding, full],
            attention_k_eq_v=True,
            num_global_key_value_heads=1,
        ),
        "gpt-oss": family(
            "GptOss",
            "gpt_oss",
            head_dim=16,
            intermediate_size=_EXPERT_SIZE,
            num_local_experts=NUM_EXPERTS,
            num_experts_per_tok=3,
            sliding_window=window + 1,
            attention_bias=True,
            swiglu_limit=1.5,
            rope_scaling={
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 64,
                "truncate": False,
            },
        ),
    }


def layer_shapes(config, layer, mamba_shapes):
    """Of one layer's tensors, by their names within it."""
    kind = config["model_type"]
    shapes = {f"{name}_layernorm.weight": (_HIDDEN,) for name in ("input", "post_attention")}
    if kind.startswith("gemma4"):
        return shapes | _gemma4(config, layer)
    if kind == "granitemoehybrid" and config["layer_types"][layer] == "mamba":
        shapes |= mamba_shapes
    elif "linear_num_key_heads" in config and (layer + 1) % config["full_attention_interval"]:
        shapes |= _delta(config)
    else:
        shapes |= _attention(config, config.get("head_dim", 16), config["num_key_value_heads"], "qkv")
    return shapes | _feed_forward(config, layer)


def other_shapes(config):
    if not (size := config.get("hidden_size_per_layer_input")):
        return {}
    all_layers = size * config["num_hidden_layers"]
    return {
        "model.embed_tokens_per_layer.weight": (config["vocab_size_per_layer_input"], all_layers),
        "model.per_layer_model_projection.weight": (all_layers, _HIDDEN),
        "model.per_layer_projection_norm.weight": (size,),
    }


def _attention(config, head_dim, kv_heads, projections):
    kind = config["model_type"]
    size = config["num_attention_heads"] * head_dim
    rows = {"q": 2 * size if "linear_num_key_heads" in config else size, "k": kv_heads * head_dim}
    shapes = {f"{name}_proj.weight": (rows.get(name, rows["k"]), _HIDDEN) for name in projections}
    if config.get("attention_bias"):
        shapes |= {name.replace("weight", "bias"): shape[:1] for name, shape in shapes.items()}
    shapes["o_proj.weight"] = (_HIDDEN, size)
    if kind == "gpt_oss":
        shapes |= {"o_proj.bias": (_HIDDEN,), "sinks": (config["num_attention_heads"],)}
    elif kind != "granitemoehybrid":
        shapes |= {f"{name}_norm.weight": (head_dim,) for name in projections[:2]}
    return _within("self_attn", shapes)


def _delta(config):
    heads = config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    rows = {"qkv": channels, "z": values, "b": heads, "a": heads}
    if config["model_type"] == "qwen3_next":
        rows = {"qkvz": channels + values, "ba": 2 * heads}
    shapes = {f"in_proj_{name}.weight": (count, _HIDDEN) for name, count in rows.items()}
    shapes |= {"conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]), "A_log": (heads,), "dt_bias": (heads,)}
    shapes |= {"norm.weight": (config["linear_value_head_dim"],), "out_proj.weight": (_HIDDEN, values)}
    return _within("linear_attn", shapes)


def _feed_forward(config, layer):
    kind = config["model_type"]
    router = (NUM_EXPERTS, _HIDDEN)
    expert_size = config.get("moe_intermediate_size", config["intermediate_size"])
    if kind == "qwen3_5_text" or (layer == 0 and kind in ("qwen3_moe", "glm4_moe")):
        return _within("mlp", _mlp(config["intermediate_size"]))
    if kind == "granitemoehybrid":
        up, down = _fused_experts(expert_size).values()
        routed = {"input_linear.weight": up, "output_linear.weight": down, "router.layer.weight": router}
        size = config["shared_intermediate_size"]
        shared = {"input_linear.weight": (2 * size, _HIDDEN), "output_linear.weight": (_HIDDEN, size)}
        return _within("block_sparse_moe", routed) | _within("shared_mlp", shared)
    if kind == "gpt_oss":
        shapes = {"router.weight": router, "router.bias": router[:1]}
        for name, (count, rows, columns) in _fused_experts(expert_size).items():
            shapes |= {name: (count, columns, rows), f"{name}_bias": (count, rows)}
        return _within("mlp", shapes)

    shapes = {"gate.weight": router}
    if kind == "qwen3_5_moe_text":
        shapes |= _fused_experts(expert_size)
    else:
        for expert in range(NUM_EXPERTS):
            shapes |= _within(f"experts.{expert}", _mlp(expert_size))
    if kind == "glm4_moe":
        shapes["gate.e_score_correction_bias"] = router[:1]
        shapes |= _within("shared_experts", _mlp(config["n_shared_experts"] * expert_size))
    elif kind != "qwen3_moe":
        shapes["shared_expert_gate.weight"] = (1, _HIDDEN)
        shapes |= _within("shared_expert", _mlp(config["shared_expert_intermediate_size"]))
    return _within("mlp", shapes)


def _gemma4(config, layer):
    is_shared = layer >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
    head_dim = config["head_dim"]
    kv_heads = config["num_key_value_heads"]
    projections = "qkv"
    if config["layer_types"][layer] == "full_attention":
        head_dim = config["global_head_dim"]
        if config.get("attention_k_eq_v"):
            kv_heads = config["num_global_key_value_heads"]
            projections = "qk"
    shapes = _attention(config, head_dim, kv_heads, "q" if is_shared else projections) | {"layer_scalar": (1,)}
    shapes |= _within("mlp", _mlp(config["intermediate_size"] * (2 if is_shared else 1)))
    norms = ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    if size := config.get("hidden_size_per_layer_input"):
        shapes |= {"per_layer_input_gate.weight": (size, _HIDDEN), "per_layer_projection.weight": (_HIDDEN, size)}
        norms.append("post_per_layer_input_norm")
    if config.get("enable_moe_block"):
        router = {"proj.weight": (NUM_EXPERTS, _HIDDEN), "scale": (_HIDDEN,), "per_expert_scale": (NUM_EXPERTS,)}
        shapes |= _within("router", router) | _fused_experts(config["moe_intermediate_size"])
        norms += ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]
    return shapes | {f"{name}.weight": (_HIDDEN,) for name in norms}


def _mlp(size):
    return {"gate_proj.weight": (size, _HIDDEN), "up_proj.weight": (size, _HIDDEN), "down_proj.weight": (_HIDDEN, size)}


def _fused_experts(size):
    return {
        "experts.gate_up_proj": (NUM_EXPERTS, 2 * size, _HIDDEN),
        "experts.down_proj": (NUM_EXPERTS, _HIDDEN, size),
    }


def _within(module, shapes):
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def draw(config, name, noise):
    """A tensor that isn't drawn as the others are, or None."""
    if name.endswith(("router.bias", "e_score_correction_bias")):
        bias = noise / 10
        bias[BUSY_EXPERT] = 9 if config["model_type"] == "gpt_oss" else 3
        bias[IDLE_EXPERT] = -20
        return bias
    if name.endswith(("layer_scalar", "per_expert_scale")):
        return 1 + noise / 5
    if name.endswith("router.scale"):
        return 8 + noise
    if name.endswith("sinks"):
        return 3 + noise
    if "gemma4" in config["model_type"] and name.endswith("norm.weight") and ".self_attn." in name:
        return 0.6 + noise / 10  # its scores have no other scale
    return None
