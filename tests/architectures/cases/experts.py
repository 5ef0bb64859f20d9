"""Mixtures of experts."""

from . import LATENT, WINDOW, YARN, Case, rope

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
    "glm4moe": Case(
        "glm4moe",
        "glm4_moe",
        {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5},
    ),
}
