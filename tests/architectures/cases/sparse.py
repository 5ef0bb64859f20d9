"""Models with an indexer. It has many heads, or some scores would tie at 0."""

from . import FULL, LATENT, LINEAR, YARN, Case, layers, rope

INDEXED = "indexed_attention"
INDEXER = LATENT | {"index_n_heads": 16, "index_head_dim": 128, "index_topk": 24}
SIZES = {
    "vocab_size": 320,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}


def minimax(top, **options):
    text = SIZES | layers(FULL, INDEXED) | rope("default", partial_rotary_factor=0.5)
    text |= {"num_key_value_heads": 2, "head_dim": 32, "rotary_dim": 16, "num_local_experts": 8}
    text |= {"intermediate_size": 64, "shared_intermediate_size": 64, "dense_intermediate_size": 96}
    text |= {"index_n_heads": 2, "index_head_dim": 32, "index_block_size": 8}
    text |= {"index_topk_blocks": top, "mlp_layer_types": ["dense", "sparse"]}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1}
    sparse = {"num_index_heads": 2, "index_dim": 32, "topk_blocks": top, "block_size": 8}
    sparse |= {"local_block": 1, "attention_freq": [0, 1]}
    published = {"sparse_attention_config": {f"sparse_{k}": v for k, v in sparse.items()}}
    return Case(
        "minimax-m3",
        "minimax_m3_vl",
        {"text_config": text, "vision_config": vision, "projector_hidden_size": 32},
        "MiniMaxM3SparseForConditionalGeneration",
        published=published
        | {"moe_layer_freq": [0, 1], "n_shared_experts": 1, "scoring_func": "sigmoid"},
        **options,
    )


def glm5_next():
    text = SIZES | INDEXER | layers(LINEAR, INDEXED, INDEXED)
    text |= {"indexer_types": ["full", "full", "shared"], "index_kpool": 4}
    text |= {"qk_rope_head_dim": 0, "head_dim": 0, "linear_head_dim": 32, "linear_num_heads": 4}
    text |= {"intermediate_size": 96, "moe_intermediate_size": 64, "n_routed_experts": 8}
    text |= {
        "mlp_layer_types": ["dense", "dense", "sparse"],
        "first_k_dense_replace": 2,
        "swiglu_limit": 1.5,
    }
    vision = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 1}
    vision |= {"out_hidden_size": 128, "projection_intermediate_size": 32}
    linear = {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
    return Case(
        "glm5-next",
        "glm5_next",
        {"text_config": text, "vision_config": vision},
        "Glm5NextForConditionalGeneration",
        published={"linear_attn_config": linear, "mla_use_nope": True},
    )


CASES = {
    "deepseek32": Case(
        "deepseek32",
        "deepseek_v32",
        INDEXER
        | {"n_group": 2, "topk_group": 1, "num_hidden_layers": 2}
        | rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0),
    ),
    "glm-dsa": Case(
        "glm-dsa",
        "glm_moe_dsa",
        INDEXER | {"indexer_types": ["full", "shared", "full"], "first_k_dense_replace": 2},
    ),
    "minimax-m3": minimax(3, unlike="without flash attention, it attends to every token"),
    "minimax-m3, all blocks": minimax(16),
    "glm5-next": glm5_next(),
}
