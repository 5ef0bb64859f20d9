"""RWKV 6 and 7, which transformers lacks."""

from . import CustomCase

WIDTH, SQUARE, SHARE = (128,), (128, 128), (1, 1, 128)
SIZES = {"hidden_size": 128, "num_hidden_layers": 3, "intermediate_size": 96}


def in_layers(prefix, shapes):
    return {f"{prefix}.{{0..2}}.{name}": shape for name, shape in shapes.items()}


# fmt: off
SEVEN = {
    "architectures": ["RWKV7ForCausalLM"], "head_dim": 64, "norm_eps": 1e-5,
    "decay_low_rank_dim": 32, "a_low_rank_dim": 32, "v_low_rank_dim": 64, "gate_low_rank_dim": 32,
}
SEVEN_TENSORS = {
    "{model.embeddings,lm_head}.weight": (320, 128),
    "model.{norm,layers.0.pre_norm}.{weight,bias}": WIDTH,
    "model.layers.{1,2}.attn.v_lora.lora.0.weight": (64, 128),
    "model.layers.{1,2}.attn.v_lora.lora.2.weight": (128, 64),
    "model.layers.{1,2}.attn.v_lora.lora.2.bias": WIDTH,
    **in_layers("model.layers", {
        "{attn_norm,ffn_norm,attn.g_norm}.{weight,bias}": WIDTH,
        "attn.x_{r,w,k,v,a,g}": SHARE, "attn.{k_k,k_a}": WIDTH, "attn.r_k": (2, 64),
        "attn.{r,k,v,o}_proj.weight": SQUARE, "attn.{w,a}_lora.lora.2.bias": WIDTH,
        "attn.{w,a,g}_lora.lora.0.weight": (32, 128), "attn.{w,a,g}_lora.lora.2.weight": (128, 32),
        "ffn.x_k": WIDTH, "ffn.key.weight": (96, 128), "ffn.value.weight": (128, 96),
    }),
}
SIX = {
    "architectures": ["Rwkv6ForCausalLM"], "head_size": 64, "layer_norm_epsilon": 1e-5,
    "rescale_every": 2,
}
SIX_TENSORS = {
    "{rwkv.embeddings,head}.weight": (320, 128),
    "rwkv.{ln_out,blocks.0.pre_ln}.{weight,bias}": WIDTH,
    **in_layers("rwkv.blocks", {
        "{ln1,ln2,attention.ln_x}.{weight,bias}": WIDTH,
        "attention.time_{maa_x,maa_w,maa_k,maa_v,maa_r,maa_g,decay}": SHARE,
        "attention.time_maa_w1": (128, 160), "attention.time_maa_w2": (5, 32, 128),
        "attention.time_decay_w1": (128, 64), "attention.time_decay_w2": (64, 128),
        "attention.time_faaaa": (2, 64),
        "attention.{receptance,key,value,gate,output}.weight": SQUARE,
        "feed_forward.time_maa_{k,r}": SHARE, "feed_forward.receptance.weight": SQUARE,
        "feed_forward.key.weight": (96, 128), "feed_forward.value.weight": (128, 96),
    }),
}
# fmt: on

CASES = {
    "rwkv7": CustomCase("rwkv7", SIZES | SEVEN, SEVEN_TENSORS),
    "rwkv6": CustomCase("rwkv6", SIZES | SIX, SIX_TENSORS),
}
