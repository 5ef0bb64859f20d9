"""Models with several residual streams, and Gemma's with inputs for each layer."""

from . import FULL, LOCAL, WINDOW, YARN, Case, layers, rope
from .hybrids import DELTA

GEMMA3N = WINDOW | {"vocab_size_per_layer_input": 300}
EMBEDDING2 = WINDOW | layers(LOCAL, FULL) | {"vocab_size": 320, "max_position_embeddings": 1024}
EMBEDDING2 |= {"hidden_size": 128, "intermediate_size": 96, "hidden_size_per_layer_input": 32}
EMBEDDING2 |= {"head_dim": 32, "global_head_dim": 64, "embedding_dim": 96}
QWEN4EXP = DELTA | {
    "output_gate_type": "sigmoid",
    **rope("default", partial_rotary_factor=0.5),
    "hc_lowrank": 32,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 48,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 4,
}
CSA, HCA = "compressed_sparse_attention", "heavily_compressed_attention"
DEEPSEEK4 = layers(LOCAL, CSA, HCA) | {
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "num_key_value_heads": 1,
    "head_dim": 128,  # llama.cpp fails if it is the indexer's.
    "partial_rotary_factor": 0.125,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "index_n_heads": 16,
    "index_head_dim": 64,
    "index_topk": 12,
    "swiglu_limit": 1.5,
    "sliding_window": 112,  # The texts then pass a block of 128.
    "rope_theta": 500.0,
    "compress_rope_theta": 2000.0,
    "rope_parameters": {"rope_type": "yarn", **YARN},
}

CASES = {
    # llama.cpp's sizes are fixed, and only in a wide MLP is its estimate of a deviation as ours.
    "gemma3n": Case(
        "gemma3n",
        "gemma3n_text",
        GEMMA3N
        | layers(LOCAL, FULL)
        | {
            "num_kv_shared_layers": 0,
            "activation_sparsity_pattern": [0.95] * 2,
            "intermediate_size": 1024,
        },
    ),
    "gemma3n, shared KV": Case(
        "gemma3n",
        "gemma3n_text",
        GEMMA3N
        | layers(LOCAL, FULL, LOCAL, FULL)
        | {
            "num_kv_shared_layers": 2,
            "activation_sparsity_pattern": [0.6, 0.0, 0.8, 0.0],
            "intermediate_size": [96, 128, 96, 64],
            "hidden_size_per_layer_input": 32,
            "laurel_rank": 32,
            "final_logit_softcapping": 5.0,
        },
        unlike="it takes the published models' sizes, sparsity and sharing, whatever the file says",
    ),
    "gemma-embedding2": Case(
        "gemma-embedding2",
        "embedding_gemma2",
        {"text_config": EMBEDDING2, "vision_config": None, "audio_config": None},
        "EmbeddingGemma2Model",
    ),
    "qwen4exp": Case(
        "qwen4exp",
        "qwen4_exp_text",
        QWEN4EXP,
        # Its converter finds no sparse layer if transformers has read the config.
        published={"model_type": "unknown", "layer_types": DELTA["layer_types"]},
    ),
    "deepseek4": Case(
        "deepseek4",
        "deepseek_v4",
        DEEPSEEK4,
        unconverted="it takes only experts in MXFP4. See test_streams.py",
    ),
}
