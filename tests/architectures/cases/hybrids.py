"""Models with recurrent layers."""

from . import FULL, LINEAR, Case, layers
from .dense import GRANITE

DELTA = layers(LINEAR, FULL, LINEAR) | {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
HYBRID = (
    GRANITE
    | layers("mamba", "attention", "mamba")
    | {
        "mamba_n_heads": 8,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "shared_intermediate_size": 64,
    }
)

CASES = {
    "qwen35": Case("qwen35", "qwen3_5_text", DELTA),
    "qwen35moe": Case("qwen35moe", "qwen3_5_moe_text", DELTA),
    "qwen3next": Case("qwen3next", "qwen3_next", DELTA),
    "lfm2": Case("lfm2", "lfm2", layers("conv", FULL, "conv") | {"block_multiple_of": 32}),
    "mamba": Case("mamba", "mamba", {"intermediate_size": 256}),
    "falcon mamba": Case("mamba", "falcon_mamba", {"intermediate_size": 256}),
    "mamba2": Case(
        "mamba2", "mamba2", {"num_heads": 8, "state_size": 16, "n_groups": 1, "chunk_size": 16}
    ),
    "granitehybrid": Case("granitehybrid", "granitemoehybrid", HYBRID),
    "granitehybrid, dense": Case(
        "granitehybrid",
        "granitemoehybrid",
        HYBRID | {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
}
