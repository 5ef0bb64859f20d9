"""Mixtures of experts with gated, chunked or mixed attention, and their relatives."""

from . import FULL, LOCAL, WINDOW, YARN, Case, CustomCase, layers, rope
from .experts import ROUTED, TEXT, VISION

FOUR = layers(LOCAL, LOCAL, LOCAL, FULL) | WINDOW
HEADS = {"num_key_value_heads": 2, "head_dim": 32}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0}
GRANITE |= {"attention_multiplier": 0.1}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **YARN}
LLAMA4 = {"num_hidden_layers": 4, "intermediate_size_mlp": 64, "num_experts_per_tok": 1}
STEP = {
    **TEXT,
    **HEADS,
    **ROUTED,
    **layers(FULL, LOCAL, FULL),
    **WINDOW,
    "moe_layers_enum": "1,2",
    "num_sliding_attention_heads": 6,
    "share_expert_dim": 32,
    "moe_router_scaling_factor": 3.0,
    "swiglu_limits": [0, 0.7, 0],
    "swiglu_limits_shared": [1.0, 0, 0.5],
    "rope_parameters": {
        FULL: {"rope_theta": 500.0, "partial_rotary_factor": 0.5, **LLAMA3},
        LOCAL: {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0},
    },
}
PUBLISHED_STEP = {
    "num_attention_groups": 2,
    "attention_other_setting": {"num_attention_heads": 6, "num_attention_groups": 2},
    "moe_num_experts": 8,
    "moe_top_k": 2,
    "norm_expert_weight": True,
    "rope_theta": [500.0, 100.0, 500.0],
    "partial_rotary_factors": [0.5, 1.0, 0.5],
    "rope_scaling": LLAMA3,
}
MIMO = {
    **layers(FULL, LOCAL, FULL),
    **WINDOW,
    "mlp_layer_types": ["sparse", "dense", "sparse"],
    "head_dim": 96,
    "v_head_dim": 64,
}
PUBLISHED_MIMO = {
    "hybrid_layer_pattern": [0, 1, 0],
    "swa_head_dim": 96,
    "swa_v_head_dim": 64,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "topk_method": "noaux_tc",
    "partial_rotary_factor": 0.334,
    "rope_theta": 5e6,
    "swa_rope_theta": 1e4,
    "rope_parameters": {"rope_type": "default"},
}
COHERE = {**layers(FULL, LOCAL, FULL), **WINDOW, "prefix_dense_intermediate_size": 64}
COHERE |= {"mlp_layer_types": ["dense", "sparse", "sparse"]}


def ropes(full=None, **shares):
    """A scaled RoPE for the full attention layers, and a plain one for the others."""
    scaled = {"rope_type": "yarn", "rope_theta": 500.0, **YARN, **shares, **(full or {})}
    return {"rope_parameters": {FULL: scaled, LOCAL: {"rope_type": "default", "rope_theta": 100.0}}}


def custom(architecture, model_class, settings, tensors):
    """Two layers of Llama's sizes. The names of `tensors` lack `model.`."""
    usual = {**TEXT, **HEADS, "num_hidden_layers": 2, "rms_norm_eps": 1e-6, "rope_theta": 500.0}
    shapes = {"lm_head.weight": (320, 128), "model.norm.weight": (128,)}
    shapes["model.layers.{0,1}.{input,post_attention}_layernorm.weight"] = (128,)
    shapes |= {f"model.{name}": shape for name, shape in tensors.items()}
    return CustomCase(architecture, usual | {"architectures": [model_class]} | settings, shapes)


def mixture(among):
    mlp = f"layers.{among}.mlp."
    return {
        mlp + "gate.weight": (8, 128),
        mlp + "experts.{0..7}.{gate,up}_proj.weight": (64, 128),
        mlp + "experts.{0..7}.down_proj.weight": (128, 64),
        mlp + "shared_experts.{gate,up}_proj.weight": (64, 128),
        mlp + "shared_experts.down_proj.weight": (128, 64),
    }


LLAMA_ATTENTION = {
    "embed_tokens.weight": (320, 128),
    "layers.{0,1}.self_attn.{q,o}_proj.weight": (128, 128),
    "layers.{0,1}.self_attn.{k,v}_proj.weight": (64, 128),
}
LING_ATTENTION = {
    "word_embeddings.weight": (320, 128),
    "layers.{0,1}.attention.query_key_value.weight": (256, 128),
    "layers.{0,1}.attention.dense.weight": (128, 128),
}
DENSE = {
    "layers.0.mlp.{gate,up}_proj.weight": (96, 128),
    "layers.0.mlp.down_proj.weight": (128, 96),
}
LING = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LING |= {"num_shared_experts": 1, "norm_topk_prob": True}

CASES = {
    "muse-glimmer": Case(
        "muse-glimmer",
        "muse_glimmer",
        {
            "text_config": TEXT | HEADS | FOUR | {"final_logit_softcapping": 0.5},
            "vision_config": VISION,
            "out_hidden_size": 32,
            "projector_hidden_size": 32,
        },
        "MuseGlimmerForConditionalGeneration",
    ),
    "minimax-m2": Case(
        "minimax-m2", "minimax_m2", {"rotary_dim": 16}, published={"scoring_func": "sigmoid"}
    ),
    "llama4": Case(
        "llama4",
        "llama4_text",
        LLAMA4 | {"interleave_moe_layer_step": 2} | rope("llama3", **LLAMA3),
    ),
    "llama4 with short chunks": Case(
        "llama4",
        "llama4_text",
        LLAMA4
        | {
            "attention_chunk_size": 24,
            "floor_scale": 8,
            "attn_scale": 0.5,
            "num_experts_per_tok": 2,
        },
        unlike="its chunks and its temperature are always the published ones",
        unconverted="it writes no key for the chunks or the temperature",
    ),
    "granitemoe": Case(
        "granitemoe", "granitemoeshared", GRANITE | {"shared_intermediate_size": 32}
    ),
    "laguna": Case(
        "laguna",
        "laguna",
        layers(FULL, LOCAL, LOCAL)
        | WINDOW
        | {"num_attention_heads_per_layer": [4, 6, 6], "moe_routed_scaling_factor": 2.5}
        | ropes({"beta_fast": 64.0}, partial_rotary_factor=0.5),
    ),
    "laguna with a gate for each value": Case(
        "laguna",
        "laguna",
        {"gating": "per-element", "sliding_window": 0} | ropes({"attention_factor": 1.0}),
    ),
    "step35": Case(
        "step35",
        "step3p7",
        {"text_config": STEP, "vision_config": VISION | {"image_size": 56}},
        "Step3p7ForConditionalGeneration",
        published=PUBLISHED_STEP,
    ),
    "mimo2": Case("mimo2", "mimo_v2_flash", MIMO, published=PUBLISHED_MIMO),
    "cohere2moe": Case(
        "cohere2moe",
        "cohere2_moe",
        COHERE | {"expert_selection_fn": "sigmoid", "norm_topk_prob": False, "rms_norm_eps": 1e-6},
    ),
    "cohere2moe with shared experts": Case(
        "cohere2moe", "cohere2_moe", COHERE | {"num_shared_experts": 2}
    ),
    "hy_v3": Case("hy_v3", "hy_v3", {"num_hidden_layers": 3, "num_shared_experts": 2}),
    "mellum": Case("mellum", "mellum", FOUR | ropes()),
    "afmoe": Case(
        "afmoe",
        "afmoe",
        FOUR | {"mup_enabled": True, "route_scale": 2.5},
        published={"route_norm": True},
    ),
    "dots1": Case(
        "dots1",
        "dots1",
        {
            "num_key_value_heads": 4,
            "first_k_dense_replace": 1,
            "n_shared_experts": 2,
            "sliding_window": None,
            "routed_scaling_factor": 2.5,
        },
        published={"scoring_func": "sigmoid"},
    ),
    "bailingmoe2": custom(
        "bailingmoe2",
        "BailingMoeV2ForCausalLM",
        LING
        | {"first_k_dense_replace": 1, "score_function": "sigmoid", "routed_scaling_factor": 2.5}
        | {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3},
        LING_ATTENTION
        | DENSE
        | mixture(1)
        | {"layers.{0,1}.attention.{query,key}_layernorm.weight": (32,)}
        | {"layers.1.mlp.gate.expert_bias": (8,)},
    ),
    "bailingmoe": custom(
        "bailingmoe",
        "BailingMoeForCausalLM",
        LING | {"first_k_dense_replace": 0, "norm_head": True},
        LING_ATTENTION | mixture("{0,1}"),
    ),
    "deepseek": custom(
        "deepseek",
        "DeepseekForCausalLM",
        ROUTED | {"first_k_dense_replace": 1, "n_shared_experts": 1},
        LLAMA_ATTENTION | DENSE | mixture(1),
    ),
    "smallthinker": custom(
        "smallthinker",
        "SmallThinkerForCausalLM",
        {"moe_num_primary_experts": 8, "moe_num_active_primary_experts": 2}
        | {"moe_ffn_hidden_size": 96},
        LLAMA_ATTENTION
        | {
            "layers.{0,1}.block_sparse_moe.primary_router.weight": (8, 128),
            "layers.{0,1}.block_sparse_moe.experts.{0..7}.{gate,up}.weight": (96, 128),
            "layers.{0,1}.block_sparse_moe.experts.{0..7}.down.weight": (128, 96),
        },
    ),
}
