"""Phi-1 to Phi-2."""

from typing import ClassVar

from llamaloom import nn


class Config(nn.LayerNormConfig):
    hf_defaults: ClassVar = {"partial_rotary_factor": 0.5}
    hf_requires: ClassVar = {"hidden_act": ("gelu_new",), "qk_layernorm": (False,)}


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("PhiForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.", attn_output="self_attn.dense", ffn_up="mlp.fc1", ffn_down="mlp.fc2"
        ),
        "output_norm": "model.final_layernorm",
    }

    def block(self, c: Config) -> nn.ParallelBlock:
        return nn.ParallelBlock(c, nn.SelfAttention(c, self.rope_freqs), nn.MLP(c, nn.gelu_tanh))
