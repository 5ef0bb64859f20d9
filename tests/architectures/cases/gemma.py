"""Gemma and its successors."""

from . import FULL, LOCAL, WINDOW, Case, layers

# llama.cpp's converter writes no pattern of windows, so this is the published one.
GEMMA3 = WINDOW | layers(*[LOCAL] * 5, FULL) | {"query_pre_attn_scalar": 32}
GEMMA4 = WINDOW | {
    "global_head_dim": 64,
    "vocab_size_per_layer_input": 320,
    "final_logit_softcapping": 5.0,
}

CASES = {
    "gemma": Case("gemma", "gemma", {}),
    "gemma2": Case(
        "gemma2",
        "gemma2",
        WINDOW
        | {
            "query_pre_attn_scalar": 32,
            "attn_logit_softcapping": 4.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gemma3": Case(
        "gemma3", "gemma3_text", GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    ),
    "gemma4": Case(
        "gemma4",
        "gemma4_text",
        GEMMA4
        | layers(LOCAL, FULL, LOCAL, FULL)
        | {
            "hidden_size_per_layer_input": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "num_experts": None,
        },
    ),
    "gemma4 with experts": Case(
        "gemma4",
        "gemma4_text",
        GEMMA4
        | layers(LOCAL, FULL)
        | {
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "top_k_experts": 2,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
    ),
}
