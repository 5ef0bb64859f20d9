"""A tiny config for each family and each of its variants."""

from typing import NamedTuple

from llamaloom.testing import tiny_config
from llamaloom.testing.checkpoints import save_random_model
from tests.models import converted


class Case(NamedTuple):
    architecture: str
    model_type: str
    settings: dict
    model_class: str | None = None
    unlike: str = ""
    """Why llama.cpp gives other numbers than transformers, if it does."""


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


def layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


def seeing(**settings):
    """Qwen3-VL's two halves."""
    text = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 96, "head_dim": 32}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    vision = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 1}
    vision |= {"out_hidden_size": 128, "deepstack_visual_indexes": [0], "patch_size": 4}
    text |= rope("default", mrope_section=[6, 5, 5], mrope_interleaved=True)
    return {"text_config": text | settings, "vision_config": vision}


LOCAL, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
WINDOW = {"sliding_window": 24}
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
DELTA = layers(LINEAR, FULL, LINEAR) | {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "head_dim": 16,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
    "num_hidden_layers": 3,
}
GEMMA3 = WINDOW | layers(LOCAL, FULL, LOCAL) | {"query_pre_attn_scalar": 32}
GEMMA4 = WINDOW | {
    "global_head_dim": 64,
    "vocab_size_per_layer_input": 320,
    "final_logit_softcapping": 5.0,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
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
FACTORS = {
    "short_factor": [1 + n / 16 for n in range(12)],
    "long_factor": [1.0 + n for n in range(12)],
}
T5 = {"d_ff": 96, "d_kv": 32, "decoder_start_token_id": 0}
RANKS = {"num_labels": 3}
NO_WINDOW = "it leaves the window out"

CASES = {
    "llama": Case("llama", "llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": Case("llama", "mistral", {"sliding_window": None}),
    "mistral with a window": Case("llama", "mistral", WINDOW, unlike=NO_WINDOW),
    "mixtral": Case("llama", "mixtral", {}),
    "mistral3": Case(
        "mistral3",
        "ministral3",
        rope(
            "yarn",
            factor=16.0,
            original_max_position_embeddings=64,
            llama_4_scaling_beta=0.3,
            mscale=1.0,
            mscale_all_dim=1.0,
        ),
    ),
    "qwen2": Case("qwen2", "qwen2", {}),
    "qwen2moe": Case("qwen2moe", "qwen2_moe", {}),
    "qwen3": Case("qwen3", "qwen3", {}),
    "qwen3moe": Case("qwen3moe", "qwen3_moe", {"norm_topk_prob": True}),
    "qwen3vl": Case("qwen3vl", "qwen3_vl", seeing(), "Qwen3VLForConditionalGeneration"),
    "qwen3vlmoe": Case(
        "qwen3vlmoe",
        "qwen3_vl_moe",
        seeing(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32),
        "Qwen3VLMoeForConditionalGeneration",
    ),
    "qwen35": Case("qwen35", "qwen3_5_text", DELTA),
    "qwen35moe": Case("qwen35moe", "qwen3_5_moe_text", DELTA),
    "qwen3next": Case("qwen3next", "qwen3_next", DELTA),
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
    "phi2": Case("phi2", "phi", {}),
    "phi3": Case(
        "phi3",
        "phi3",
        {"original_max_position_embeddings": 64}
        | rope("longrope", **FACTORS, partial_rotary_factor=0.75),
    ),
    "phi3 with a window": Case("phi3", "phi3", WINDOW, unlike=NO_WINDOW),
    "granite": Case("granite", "granite", GRANITE),
    "olmo2": Case("olmo2", "olmo2", {}),
    "olmo3": Case("olmo2", "olmo3", WINDOW | layers(LOCAL, FULL)),
    "smollm3": Case("smollm3", "smollm3", {"num_hidden_layers": 4}),
    "glm4": Case("glm4", "glm4", {}),
    "command-r": Case("command-r", "cohere", {}),
    "command-r+": Case(
        "command-r",
        "cohere",
        {"use_qk_norm": True},
        unlike="it takes these norms only from 64 layers on",
    ),
    "cohere2": Case("cohere2", "cohere2", WINDOW | layers(LOCAL, FULL)),
    "starcoder": Case("starcoder", "gpt_bigcode", {}),
    "starcoder2": Case("starcoder2", "starcoder2", {}),
    "falcon": Case("falcon", "falcon", {}),
    "falcon 40B": Case("falcon", "falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "gptneox": Case("gptneox", "gpt_neox", {}),
    "gptneox in series": Case("gptneox", "gpt_neox", {"use_parallel_residual": False}),
    "gpt2": Case("gpt2", "gpt2", {}),
    "bloom": Case("bloom", "bloom", {"hidden_size": 192, "n_head": 6}),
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
    "bert": Case("bert", "bert", RANKS, "BertForSequenceClassification"),
    "xlm-roberta": Case(
        "bert", "xlm-roberta", RANKS | {"type_vocab_size": 1}, "XLMRobertaForSequenceClassification"
    ),
    "nomic-bert": Case("nomic-bert", "nomic_bert", {}, "NomicBertModel"),
    "modern-bert": Case(
        "modern-bert",
        "modernbert",
        {"local_attention": 32, "num_hidden_layers": 4},
        "ModernBertModel",
    ),
    "modern-bert, ranking": Case(
        "modern-bert",
        "modernbert",
        RANKS | {"local_attention": 32, "classifier_pooling": "mean"},
        "ModernBertForSequenceClassification",
    ),
    "gemma-embedding": Case(
        "gemma-embedding",
        "gemma3_text",
        GEMMA3 | {"use_bidirectional_attention": True},
        "Gemma3TextModel",
    ),
    "t5": Case(
        "t5", "t5", T5 | {"num_decoder_layers": 3}, unlike="it does not scale a tied output"
    ),
    "flan-t5": Case(
        "t5", "t5", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    ),
}


def prepared(name, folder, **sizes):
    """transformers' model, which is saved in folder/checkpoint, and its file."""
    case = CASES[name]
    config = tiny_config(case.model_type, **case.settings | sizes)
    model = save_random_model(config, folder / "checkpoint", case.model_class)
    return model, converted(folder / "checkpoint", folder / "model.gguf")
