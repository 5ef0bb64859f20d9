"""Mixtures of experts."""

from . import LATENT, WINDOW, YARN, Case, rope

TEXT = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 4}
TEXT |= {"max_position_embeddings": 1024, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MISTRAL4 = {"model_type": "mistral4", "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
MISTRAL4 |= {"head_dim": 48} | rope(
    "yarn",
    factor=64.0,
    original_max_position_embeddings=16,
    mscale=1.0,
    mscale_all_dim=1.0,
    llama_4_scaling_beta=0.1,
)

CASES = {
    "mixtral": Case("llama", "mixtral", {}),
    "qwen2moe": Case("qwen2moe", "qwen2_moe", {}),
    "qwen3moe": Case("qwen3moe", "qwen3_moe", {"norm_topk_prob": True}),
    "gpt-oss": Case("gpt-oss", "gpt_oss", WINDOW | rope("default")),
    "gpt-oss with yarn": Case(
        "gpt-oss",
        "gpt_oss",
        WINDOW | rope("yarn", **YARN, truncate=False),
        unlike="it rounds the ends of YaRN's ramp",
    ),
    "deepseek v2": Case(
        "deepseek2",
        "deepseek_v2",
        LATENT | {"q_lora_rank": None} | rope("yarn", **YARN, mscale=0.707, mscale_all_dim=0.707),
    ),
    "deepseek v2 in groups": Case(
        "deepseek2",
        "deepseek_v2",
        LATENT
        | {
            "topk_method": "group_limited_greedy",
            "n_group": 4,
            "topk_group": 2,
            "num_experts_per_tok": 3,
        },
        unlike="it ranks a group by its best two",
    ),
    "deepseek v3": Case(
        "deepseek2",
        "deepseek_v3",
        LATENT
        | {"n_group": 2, "topk_group": 1}
        | rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0),
    ),
    "glm-4.7-flash": Case(
        "deepseek2",
        "glm4_moe_lite",
        LATENT | {"mlp_layer_types": ["dense", "dense", "sparse"]},
        published={"first_k_dense_replace": 2},
    ),
    "kimi k2.5": Case(
        "deepseek2",
        "kimi_k25",
        {
            "text_config": TEXT | LATENT | ROUTED | {"n_group": 1, "topk_group": 1},
            "vision_config": VISION | {"pos_emb_height": 2, "pos_emb_width": 2},
            "projection_hidden_size": 32,
            "tie_word_embeddings": False,
        },
        "Kimi_K25ForConditionalGeneration",
        unconverted="transformers saves it under other names than the published ones",
    ),
    "mistral4": Case(
        "mistral4",
        "mistral3",
        {
            "text_config": TEXT | LATENT | ROUTED | MISTRAL4,
            "vision_config": VISION | {"model_type": "pixtral", "image_size": 28},
            "tie_word_embeddings": False,
        },
        "Mistral3ForConditionalGeneration",
    ),
    "glm4moe": Case(
        "glm4moe",
        "glm4_moe",
        {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5},
    ),
}
