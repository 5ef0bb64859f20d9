"""Models with recurrent layers."""

from . import FULL, LATENT, LINEAR, Case, layers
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

CASES = {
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
