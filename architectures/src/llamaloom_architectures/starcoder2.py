"""StarCoder2."""

from typing import ClassVar

from llamaloom import nn


class Config(nn.LayerNormConfig):
    hf_windows = True
    hf_requires: ClassVar = {"hidden_act": ("gelu_pytorch_tanh",)}


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("Starcoder2ForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer("model.layers.{}.mlp.", ffn_up="c_fc", ffn_down="c_proj"),
    }

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), nn.MLP(c, nn.gelu_tanh))
