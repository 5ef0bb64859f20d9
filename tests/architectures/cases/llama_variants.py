"""Decoders that depart from Llama in a few details."""

from . import FULL, LOCAL, WINDOW, Case, CustomCase, layers, rope
from .dense import GRANITE

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
}
LLAMA3 = rope(
    "llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)

MULTIPLIERS = {"scale_emb": 3.0, "scale_depth": 0.9, "dim_model_base": 64}
PRUNED = [
    {
        "attention": {"n_heads_in_group": group, "replace_with_linear": linear},
        "ffn": {"ffn_mult": times},
    }
    for group, linear, times in [
        (2, False, 1.5),
        (None, True, 3.5),
        (None, False, None),
        (None, False, 1.5),
        (4, False, 1.5),
    ]
]


def long_rope(pairs, **settings):
    """As published: all of the context counts as short."""
    short, long = [1 + n / 8 for n in range(pairs)], [1.0 + n for n in range(pairs)]
    options = {"short_factor": short, "long_factor": long, "original_max_position_embeddings": 1024}
    return rope("longrope", rope_theta=1e4, **options, **settings)


def llama_shapes(kv_width=64):
    return {
        "model.embed_tokens.weight": (320, 128),
        "model.norm.weight": (128,),
        "model.layers.{0,1}.{input,post_attention}_layernorm.weight": (128,),
        "model.layers.{0,1}.self_attn.{q,o}_proj.weight": (128, 128),
        "model.layers.{0,1}.self_attn.{k,v}_proj.weight": (kv_width, 128),
        "model.layers.{0,1}.mlp.{gate,up}_proj.weight": (96, 128),
        "model.layers.{0,1}.mlp.down_proj.weight": (128, 96),
    }


UNTIED = {"lm_head.weight": (320, 128)}
SINKS = GRANITE | WINDOW | layers(FULL, LOCAL, LOCAL)

CASES = {
    "olmo": Case("olmo", "olmo", {"clip_qkv": 1.5}),
    "olmoe": Case("olmoe", "olmoe", {"num_key_value_heads": 4}),
    "ernie4_5": Case("ernie4_5", "ernie4_5", {}),
    "ernie4_5-moe": Case(
        "ernie4_5-moe", "ernie4_5_moe", {"intermediate_size": 128, "moe_intermediate_size": 32}
    ),
    "hunyuan-dense": Case(
        "hunyuan-dense",
        "hunyuan_v1_dense",
        rope("dynamic", rope_theta=1e4, alpha=50.0, factor=1.0),
        published={"max_position_embeddings": 32768},
    ),
    "hunyuan-moe": Case(
        "hunyuan-moe",
        "hunyuan_v1_moe",
        {"moe_topk": [2, 2]},
        published={"moe_intermediate_size": [96, 96], "num_shared_expert": [1, 1]},
    ),
    "exaone": CustomCase(  # transformers saves it as a Llama.
        "exaone",
        SIZES | LLAMA3 | {"architectures": ["ExaoneForCausalLM"], "activation_function": "silu"},
        {
            "{transformer.wte,lm_head}.weight": (320, 128),
            "transformer.ln_f.weight": (128,),
            "transformer.h.{0,1}.ln_{1,2}.weight": (128,),
            "transformer.h.{0,1}.attn.attention.{q,out}_proj.weight": (128, 128),
            "transformer.h.{0,1}.attn.attention.{k,v}_proj.weight": (64, 128),
            "transformer.h.{0,1}.mlp.c_fc_{0,1}.weight": (96, 128),
            "transformer.h.{0,1}.mlp.c_proj.weight": (128, 96),
        },
    ),
    "exaone4": Case("exaone4", "exaone4", {"sliding_window": None} | layers(FULL, FULL) | LLAMA3),
    "exaone 4.5": Case(
        "exaone4",
        "exaone4_5",
        {
            "text_config": SIZES
            | WINDOW
            | layers(LOCAL, FULL)
            | {"vocab_size": 320, "model_type": "exaone4"},
            "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32}
            | {"num_heads": 2, "num_key_value_heads": 2, "out_hidden_size": 128},
        },
        "Exaone4_5_ForConditionalGeneration",
        unlike="it takes the window only if there are 64 layers",
    ),
    "exaone-moe": Case(
        "exaone-moe",
        "exaone_moe",
        WINDOW | layers(LOCAL, FULL, LOCAL) | {"n_group": 2, "num_shared_experts": 2},
        published={"scoring_func": "sigmoid", "num_nextn_predict_layers": 1},
    ),
    "nemotron": Case("nemotron", "nemotron", {}),
    "jais2": Case("jais2", "jais2", {}),
    "seed_oss": Case("seed_oss", "seed_oss", {"num_attention_heads": 6}),
    "stablelm": Case("stablelm", "stablelm", {"use_qkv_bias": True}),
    "stablelm 12B": Case(
        "stablelm",
        "stablelm",
        {"qk_layernorm": True, "use_parallel_residual": True},
        unconverted="it fails on the heads' norms",
    ),
    "chatglm": Case(
        "chatglm", "glm", {}, published={"seq_length": 1024, "layernorm_epsilon": 1.5625e-7}
    ),
    "internlm2": CustomCase(
        "internlm2",
        SIZES
        | {
            "architectures": ["InternLM2ForCausalLM"],
            "rope_theta": 500,
            "rope_scaling": {"type": "dynamic", "factor": 2.0},
        },
        {
            "{model.tok_embeddings,output}.weight": (320, 128),
            "model.norm.weight": (128,),
            "model.layers.{0,1}.{attention,ffn}_norm.weight": (128,),
            "model.layers.{0,1}.attention.wqkv.weight": (256, 128),
            "model.layers.{0,1}.attention.wo.weight": (128, 128),
            "model.layers.{0,1}.feed_forward.w{1,3}.weight": (96, 128),
            "model.layers.{0,1}.feed_forward.w2.weight": (128, 96),
        },
    ),
    "dbrx": Case(
        "dbrx",
        "dbrx",
        {
            "attn_config": {"clip_qkv": 1.5, "kv_n_heads": 2, "rope_theta": 500.0},
            "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 8, "moe_top_k": 2},
        }
        | rope("default"),
    ),
    "mpt": Case(
        "mpt",
        "mpt",
        {"hidden_size": 192, "n_heads": 6, "attn_config": {"clip_qkv": 1.5}},
        published={"architectures": ["MPTForCausalLM"]},
    ),
    "apertus": Case("apertus", "apertus", LLAMA3),
    "phimoe": Case(
        "phimoe",
        "phimoe",
        {"attention_bias": True, "lm_head_bias": True, "num_local_experts": 3}
        | long_rope(16, short_mscale=1.0, long_mscale=1.0),
        unlike="it has RMSNorm for LayerNorm, and no SparseMixer",
        published={"architectures": ["PhiMoEForCausalLM"]},
    ),
    "minicpm": CustomCase(
        "minicpm",
        SIZES | MULTIPLIERS | long_rope(16) | {"architectures": ["MiniCPMForCausalLM"]},
        llama_shapes(),
    ),
    "minicpm3": Case(
        "minicpm3",
        "minicpm3",
        {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64, "v_head_dim": 32}
        | {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
        | long_rope(8),
    ),
    "bitnet": Case(
        "bitnet",
        "bitnet",
        {"hidden_act": "silu", "tie_word_embeddings": True},
        unconverted="it makes the weights ternary, which transformers does not",
    ),
    "bitnet 2B4T": Case(
        "bitnet",
        "bitnet",
        {"tie_word_embeddings": True},
        unlike="it has SiLU in place of the squared ReLU",
        unconverted="it makes the weights ternary, which transformers does not",
    ),
    "bitnet with full weights": CustomCase(
        "bitnet",
        SIZES | {"architectures": ["BitnetForCausalLM"], "hidden_act": "silu"},
        llama_shapes()
        | {
            "model.layers.{0,1}.self_attn.inner_attn_ln.weight": (128,),
            "model.layers.{0,1}.mlp.ffn_layernorm.weight": (96,),
        },
    ),
    "granite_swa": Case(
        "granite_swa",
        "granite_swa",
        SINKS | {"layer_rope_theta": [0, 10000.0, 10000.0]},
        published={"no_rope_layers": [0, 1, 1]},
    ),
    "granite_swa with experts": Case(
        "granite_swa", "granitemoe_swa", SINKS | {"shared_intermediate_size": 32}
    ),
    "orion": CustomCase(
        "orion",
        SIZES | {"architectures": ["OrionForCausalLM"]},
        llama_shapes()
        | UNTIED
        | {
            "model.norm.bias": (128,),
            "model.layers.{0,1}.{input,post_attention}_layernorm.bias": (128,),
        },
    ),
    "xverse": CustomCase(
        "xverse",
        SIZES | {"architectures": ["XverseForCausalLM"], "num_key_value_heads": 4},
        llama_shapes(128) | UNTIED,
    ),
    "deci": CustomCase(
        "deci",
        SIZES
        | LLAMA3
        | {"architectures": ["DeciLMForCausalLM"], "num_hidden_layers": 5, "block_configs": PRUNED},
        {
            "{model.embed_tokens,lm_head}.weight": (320, 128),
            "model.norm.weight": (128,),
            "model.layers.{0,1,4}.input_layernorm.weight": (128,),
            "model.layers.{0,1,3,4}.post_attention_layernorm.weight": (128,),
            "model.layers.{0,4}.self_attn.{q,o}_proj.weight": (128, 128),
            "model.layers.0.self_attn.{k,v}_proj.weight": (64, 128),
            "model.layers.4.self_attn.{k,v}_proj.weight": (32, 128),
            "model.layers.1.self_attn.linear_attn.weight": (128, 128),
            "model.layers.{0,3,4}.mlp.{gate,up}_proj.weight": (256, 128),
            "model.layers.{0,3,4}.mlp.down_proj.weight": (128, 256),
            "model.layers.1.mlp.{gate,up}_proj.weight": (512, 128),
            "model.layers.1.mlp.down_proj.weight": (128, 512),
        },
    ),
    "openelm": CustomCase(
        "openelm",
        {"architectures": ["OpenELMForCausalLM"], "model_dim": 128, "num_transformer_layers": 2}
        | {"num_query_heads": [2, 6], "num_kv_heads": [1, 2], "head_dim": 32}
        | {"ffn_multipliers": [0.6, 1.1], "ffn_dim_divisor": 32}
        | {"max_context_length": 1024, "rope_freq_constant": 500},
        {
            "transformer.token_embeddings.weight": (320, 128),
            "transformer.norm.weight": (128,),
            "transformer.layers.{0,1}.{attn,ffn}_norm.weight": (128,),
            "transformer.layers.{0,1}.attn.{q,k}_norm.weight": (32,),
            "transformer.layers.0.attn.qkv_proj.weight": (128, 128),
            "transformer.layers.1.attn.qkv_proj.weight": (320, 128),
            "transformer.layers.0.attn.out_proj.weight": (128, 64),
            "transformer.layers.1.attn.out_proj.weight": (128, 192),
            "transformer.layers.0.ffn.proj_1.weight": (192, 128),
            "transformer.layers.1.ffn.proj_1.weight": (256, 128),
            "transformer.layers.0.ffn.proj_2.weight": (128, 96),
            "transformer.layers.1.ffn.proj_2.weight": (128, 128),
        },
    ),
}
