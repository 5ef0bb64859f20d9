"""Decoders that depart from Llama in a few details."""

from . import FULL, LOCAL, WINDOW, Case, CustomCase, layers, rope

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
    "exaone4 with a window": Case(
        "exaone4",
        "exaone4",
        WINDOW | layers(LOCAL, FULL),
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
}
