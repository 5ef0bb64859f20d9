"""Decoders with an MLP in every layer."""

from . import FULL, LOCAL, WINDOW, Case, layers, rope

GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
FACTORS = {
    "short_factor": [1 + n / 16 for n in range(12)],
    "long_factor": [1.0 + n for n in range(12)],
}
NO_WINDOW = "it leaves the window out"


CASES = {
    "llama": Case("llama", "llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": Case("llama", "mistral", {"sliding_window": None}),
    "mistral with a window": Case(
        "llama", "mistral", WINDOW, unlike=NO_WINDOW, unconverted=NO_WINDOW
    ),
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
    "qwen3": Case("qwen3", "qwen3", {}),
    "phi2": Case("phi2", "phi", {"intermediate_size": 512, "num_key_value_heads": 4}),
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
    "cohere2": Case(
        "cohere2",
        "cohere2",
        WINDOW | layers(LOCAL, LOCAL, LOCAL, FULL),
        published={"rotary_pct": 1.0},
    ),
    "starcoder": Case("starcoder", "gpt_bigcode", {}),
    "starcoder2": Case("starcoder2", "starcoder2", {}),
    "falcon": Case("falcon", "falcon", {}, published={"num_kv_heads": 1}),
    "falcon 40B": Case("falcon", "falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "gptneox": Case("gptneox", "gpt_neox", {}, published={"rotary_pct": 0.25}),
    "gptneox in series": Case(
        "gptneox", "gpt_neox", {"use_parallel_residual": False}, published={"rotary_pct": 0.25}
    ),
    "gpt2": Case("gpt2", "gpt2", {}, published={"n_ctx": 1024}),
    "bloom": Case("bloom", "bloom", {"hidden_size": 192, "n_head": 6}),
}
