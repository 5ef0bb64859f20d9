"""Models with recurrent layers."""

from . import FULL, LATENT, LINEAR, LOCAL, WINDOW, Case, CustomCase, layers
from .dense import GRANITE

DELTA = layers(LINEAR, FULL, LINEAR) | {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
OLD_TYPES = layers("mamba", "attention", "mamba")
HYBRID = (
    GRANITE
    | OLD_TYPES
    | {
        "mamba_n_heads": 8,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "shared_intermediate_size": 64,
    }
)
KDA = LATENT | layers(LINEAR, FULL, LINEAR) | {"q_lora_rank": None}
KIMI = {"head_dim": 16, "num_heads": 4, "short_conv_kernel_size": 4, "full_attn_layers": [2]}
LING = KDA | {
    "q_lora_rank": 32,
    "layer_group_size": 2,
    **layers(LINEAR, FULL, LINEAR, FULL),
    "n_group": 2,
    "topk_group": 1,
    "expert_swiglu_limit_list": [0, 0.5, 0, 1],
    "share_expert_swiglu_limit_list": [0, 0, 0.7, 0.3],
}
LING_PUBLISHED = {
    "architectures": ["BailingMoeV3ForCausalLM"],
    "no_kda_lora": True,
    "gated_attention_proj_granularity_type": "head_wise",
    "score_function": "sigmoid",
    "moe_shared_expert_intermediate_size": 64,
    "num_experts": 8,
    "norm_topk_prob": True,
    "n_group": 2,
}
NEMOTRON = {"mamba_num_heads": 6, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2}
NEMOTRON_MOE = NEMOTRON | {
    "hybrid_override_pattern": "ME*EM",
    "moe_shared_expert_intermediate_size": 96,
    "routed_scaling_factor": 2.5,
}
# fmt: off
NEMOTRON_H = NEMOTRON | {
    "architectures": ["NemotronHForCausalLM"], "hybrid_override_pattern": "M*-",
    "num_hidden_layers": 3, "hidden_size": 128, "intermediate_size": 96, "conv_kernel": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "attention_head_dim": 32,
    "layer_norm_epsilon": 1e-5, "max_position_embeddings": 1024,
}
NEMOTRON_H_TENSORS = {
    "{backbone.embeddings,lm_head}.weight": (320, 128), "backbone.norm_f.weight": (128,),
    **{f"backbone.layers.{name}": shape for name, shape in {
        "{0..2}.norm.weight": (128,), "0.mixer.{A_log,D,dt_bias}": (6,),
        "0.mixer.in_proj.weight": (454, 128), "0.mixer.out_proj.weight": (128, 192),
        "0.mixer.conv1d.weight": (256, 1, 4), "0.mixer.conv1d.bias": (256,),
        "0.mixer.norm.weight": (192,),
        "1.mixer.{q,o}_proj.weight": (128, 128), "1.mixer.{k,v}_proj.weight": (64, 128),
        "2.mixer.up_proj.weight": (96, 128), "2.mixer.down_proj.weight": (128, 96),
    }.items()},
}
# fmt: on
LFM3 = WINDOW | layers("conv", FULL, LOCAL, "conv")
JAMBA = {"num_hidden_layers": 4, "attn_layer_period": 4, "attn_layer_offset": 2}
FALCON = {
    "head_dim": 32,
    "mamba_d_ssm": 192,
    "mamba_n_heads": 6,
    "mamba_d_state": 16,
    "mamba_n_groups": 2,
    "mamba_chunk_size": 16,
    "mamba_norm_before_gate": False,
    "embedding_multiplier": 2.0,
    "lm_head_multiplier": 0.7,
    "key_multiplier": 0.6,
    "attention_in_multiplier": 1.2,
    "attention_out_multiplier": 0.8,
    "mlp_multipliers": [0.7, 1.3],
    "ssm_in_multiplier": 1.25,
    "ssm_out_multiplier": 0.5,
    "ssm_multipliers": [0.9, 0.7, 0.5, 1.1, 1.3],
}
MINIMAX = layers(*[LINEAR] * 7, FULL) | {
    "block_size": 16,
    "num_local_experts": 2,
    **{f"{branch}_alpha_factor": 1.5 for branch in ("full_attn", "linear_attn", "mlp")},
}

CASES = {
    "minimax-01": Case(
        "minimax-01", "minimax", MINIMAX, unconverted="it needs the published tokenizer and shards"
    ),
    "bailingmoe3": Case("bailingmoe3", "bailing_hybrid", LING, published=LING_PUBLISHED),
    "nemotron_h": Case(
        "nemotron_h",
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "M-*-M"},
        unconverted="it finds experts in every config that transformers has read",
    ),
    "nemotron_h as published": CustomCase("nemotron_h", NEMOTRON_H, NEMOTRON_H_TENSORS),
    "nemotron_h_moe": Case("nemotron_h_moe", "nemotron_h", NEMOTRON_MOE),
    "nemotron_h_moe, latent": Case(
        "nemotron_h_moe", "nemotron_h", NEMOTRON_MOE | {"moe_latent_size": 32}
    ),
    "lfm2moe": Case("lfm2moe", "lfm2_moe", layers("conv", FULL, "conv") | {"num_dense_layers": 1}),
    "lfm3": Case("lfm3", "lfm3", LFM3),
    "lfm3 without post-norms": Case("lfm3", "lfm3", LFM3 | {"use_sandwich_norm": False}),
    "jamba": Case("jamba", "jamba", JAMBA),
    "falcon-h1": Case("falcon-h1", "falcon_h1", FALCON | {"mamba_rms_norm": True}),
    "falcon-h1, tied": Case(
        "falcon-h1",
        "falcon_h1",
        FALCON | {"tie_word_embeddings": True},
        unconverted="it loses lm_head_multiplier",
    ),
    "kimi-linear": Case(
        "kimi-linear",
        "kimi_linear",
        # transformers saves a dense layer under names that llama.cpp's converter does not know.
        KDA | {"linear_attn_config": KIMI, "first_k_dense_replace": 0},
        published={"num_shared_experts": 1, "moe_router_activation_func": "sigmoid"},
    ),
    "qwen35": Case("qwen35", "qwen3_5_text", DELTA),
    "qwen35moe": Case("qwen35moe", "qwen3_5_moe_text", DELTA),
    "qwen3next": Case("qwen3next", "qwen3_next", DELTA),
    "lfm2": Case("lfm2", "lfm2", layers("conv", FULL, "conv") | {"block_multiple_of": 32}),
    "mamba": Case("mamba", "mamba", {"intermediate_size": 256}),
    "falcon mamba": Case("mamba", "falcon_mamba", {"intermediate_size": 256}),
    "mamba2": Case(
        "mamba2", "mamba2", {"num_heads": 8, "state_size": 16, "n_groups": 1, "chunk_size": 16}
    ),
    "granitehybrid": Case("granitehybrid", "granitemoehybrid", HYBRID, published=OLD_TYPES),
    "granitehybrid, dense": Case(
        "granitehybrid",
        "granitemoehybrid",
        HYBRID | {"num_local_experts": 0, "intermediate_size": 64},
        published=OLD_TYPES,
    ),
    "granitehybrid with RoPE": Case(
        "granitehybrid",
        "granitemoehybrid",
        HYBRID | {"num_local_experts": 0, "position_embedding_type": "rope"},
        unconverted="it ignores position_embedding_type",
    ),
}
